"""`torch.compile(model, backend="tvm_tirx")`: Inductor, but for the regions that we claim."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from ...cache.store import key_of
from ...cache.versions import own_files, versions
from ...compat import inductor
from .attention import claim_attention
from .flex import claim_flex_attention
from .losses import claim_losses
from .replace import claim_regions
from .report import Report

_HOOKS = {"joint_custom_post_pass": claim_attention, "post_grad_custom_pre_pass": claim_regions}


@dataclass
class _Pass(inductor.CustomGraphPass):
    claim: Callable[[Graph, Report], None]
    report: Report | None
    theirs: Callable[[Graph], None] | None  # the user's own pass at this place

    def __call__(self, graph: Graph) -> None:
        if self.theirs:
            self.theirs(graph)
        self.claim(graph, self.report or Report())

    def uuid(self) -> str | None:
        """Part of the key of Inductor's cache. A report needs the pass to run, and so has none."""
        return None if self.report or self.theirs else key_of(versions(), own_files())


@dataclass(eq=False)
class Backend:
    """What `torch.compile` calls. `mode` and `options` are Inductor's."""

    report: Report | None = None

    def __call__(
        self, module: GraphModule, inputs: list[Any], mode: str | None = None, options: Any = None
    ) -> Any:
        given = {name.replace("-", "_"): value for name, value in (options or {}).items()}
        config = inductor.list_mode_options(mode or "default") | given
        for hook, claim in _HOOKS.items():
            theirs = config.get(hook, getattr(inductor.config, hook))
            config[hook] = _Pass(claim, self.report, theirs)
        for claim_call in claim_losses, claim_flex_attention:
            claim_call(module, self.report or Report())
        module.recompile()
        return inductor.compile_fx(module, inputs, config_patches=config)

    def reset(self) -> None:
        inductor.reset_cudagraph_trees()


BACKEND = Backend()


def explain(model: Callable[..., Any], *args: Any, **kwargs: Any) -> Report:
    """Compile and call the model, and return what was claimed, what was left, and why."""
    with inductor.aot_config.patch(force_non_lazy_backward_lowering=True):
        torch.compile(model, backend=Backend(report := Report()))(*args, **kwargs)
    return report
