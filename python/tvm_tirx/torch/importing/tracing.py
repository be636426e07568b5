"""Traces an exported program again, through the decompositions and without updates in place.

`ExportedProgram.run_decompositions` does the same, but loses the constants that tracing makes, and
so fails on any model that starts a `transformers` cache.
"""

from collections.abc import Container
from traceback import FrameSummary
from typing import Any, NamedTuple

import sympy
import torch
from torch.export.graph_signature import InputSpec, OutputKind
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ...compat.pytorch import (
    FakeTensorMode,
    ShapeGuard,
    aot_export_module,
    detect_fake_mode_from_gm,
    ignore_backend_decomps,
    is_composite,
    override_composite_implicit_decomp,
)
from .conversions import CONVERSIONS
from .decompositions import RULES, decompositions


class Traced(NamedTuple):
    module: GraphModule
    inputs: list[tuple[Node, InputSpec]]
    outputs: list[int]  # The places of the user's among the graph's.
    updates: dict[int, Node]  # By the place of an output, the placeholder that it overwrites.
    guards: list[Any]  # What PyTorch has assumed of the sizes.


def trace(program: torch.export.ExportedProgram, custom: Container[str]) -> Traced:
    """Decompose the program. Operators whose names are in `custom` stay whole."""
    table = {op: rule for op, rule in decompositions().items() if op.__name__ not in custom}
    named = [x.target for x in program.graph.nodes if getattr(x.target, "__name__", "") in custom]
    # The dispatcher would expand these before tracing saw them.
    composite = {
        op: table.pop(op, lambda *args, **kwargs: NotImplemented)
        for op in {*CONVERSIONS, *RULES, *named}
        if is_composite(op)
    }
    mode = detect_fake_mode_from_gm(program.graph_module) or FakeTensorMode(shape_env=ShapeEnv())
    with mode, ignore_backend_decomps(), override_composite_implicit_decomp(composite):
        examples = list(map(_example, program.graph.find_nodes(op="placeholder")))
        try:
            module, signature = aot_export_module(
                program.graph_module,
                examples,
                decompositions=table,
                trace_joint=False,
            )
        except Exception as error:  # Its message ends with the node, and that node's source.
            raise NotImplementedError(f"to_relax cannot decompose the program: {error}") from error

    placeholders = module.graph.find_nodes(op="placeholder")[len(signature.input_tokens) :]
    inputs = list(zip(placeholders, program.graph_signature.input_specs, strict=True))
    for node, spec in inputs:
        node.target = spec.target or spec.arg.name  # For messages.
    by_name, by_target = ({getattr(x, key): x for x in placeholders} for key in ("name", "target"))
    updated = [by_name[name] for name in signature.user_inputs_to_mutate.values()]
    first = len(signature.output_tokens)
    updates, outputs = dict(enumerate(updated, first)), []
    for at, spec in enumerate(program.graph_signature.output_specs, first + len(updated)):
        if spec.kind.name.endswith("MUTATION"):
            updates[at] = by_target[spec.target]
        elif spec.kind != OutputKind.TOKEN:
            outputs.append(at)
    guards = [x.expr for x in (mode.shape_env.guards if mode.shape_env else ()) if _matters(x)]
    return Traced(module, inputs, outputs, updates, guards)


def _example(placeholder: Node) -> Any:
    """One that nothing reads gets memory of its own, since it may be an updated tensor's alias."""
    x = placeholder.meta.get("val")
    return x.detach().clone() if isinstance(x, torch.Tensor) and not placeholder.users else x


def _matters(guard: ShapeGuard) -> bool:
    """Whether a guard does more than choose strides, or the way to round a positive quotient."""
    frame = guard.sloc.framework_loc
    if not isinstance(frame, FrameSummary) or not frame.filename.startswith(torch.__path__[0]):
        return True
    return frame.name != "div_rtn" and not isinstance(guard.expr, sympy.Ne)
