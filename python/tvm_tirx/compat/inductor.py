"""The private names of Dynamo's, AOTAutograd's and Inductor's that our backend uses."""

from typing import Any

import torch
from torch.fx import Graph, Node

try:
    from torch._functorch import config as aot_config
    from torch._guards import detect_fake_mode
    from torch._inductor import config, list_mode_options
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.config import joint_custom_post_pass, post_grad_custom_pre_pass
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees
    from torch._inductor.custom_graph_pass import CustomGraphPass
    from torch._inductor.fx_passes.post_grad import remove_noop_ops
    from torch._inductor.inductor_prims import force_stride_order
    from torch._inductor.pattern_matcher import stable_topological_sort
    from torch._subclasses.fake_tensor import FakeTensor
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis
except ImportError as error:
    raise ImportError(
        f'backend="tvm_tirx" needs PyTorch 2.11, but {torch.__version__} lacks a part: {error}'
    ) from error


def call_functionally(
    graph: Graph, operator: Any, name: str, updated: list[Node], others: dict[str, Any]
) -> Node:
    """Call an operator on copies of the list that it updates. That gives None, and then those."""
    places = {f"_{name}_{at}_base_index": at for at in range(len(updated))}
    given = others | places | {f"_{name}_length": len(updated), "_all_bases": updated}
    return graph.call_function(torch.ops.higher_order.auto_functionalized_v2, (operator,), given)
