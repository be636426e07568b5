"""The private names of Dynamo's, AOTAutograd's and Inductor's that our backend uses."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import Graph, Node

try:
    from torch._functorch import config as aot_config
    from torch._guards import detect_fake_mode, tracing
    from torch._inductor import config, list_mode_options
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.config import joint_custom_post_pass, post_grad_custom_pre_pass
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees
    from torch._inductor.custom_graph_pass import CustomGraphPass
    from torch._inductor.fx_passes.post_grad import remove_noop_ops
    from torch._inductor.inductor_prims import force_stride_order
    from torch._inductor.pattern_matcher import stable_topological_sort
    from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
    from torch.fx._lazy_graph_module import _use_lazy_graph_module
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis
except ImportError as error:
    raise ImportError(
        f'backend="tvm_tirx" needs PyTorch 2.11, but {torch.__version__} lacks a part: {error}'
    ) from error


@contextmanager
def outside_the_compilation() -> Iterator[None]:
    """So that a backend can trace and export a function of its own."""
    with unset_fake_temporarily(), tracing(None), _use_lazy_graph_module(False):
        yield


def call_functionally(
    graph: Graph, operator: Any, name: str, updated: list[Node], others: dict[str, Any]
) -> Node:
    """Call an operator on copies of the list that it updates. That gives None, and then those."""
    places = {f"_{name}_{at}_base_index": at for at in range(len(updated))}
    given = others | places | {f"_{name}_length": len(updated), "_all_bases": updated}
    return graph.call_function(torch.ops.higher_order.auto_functionalized_v2, (operator,), given)
