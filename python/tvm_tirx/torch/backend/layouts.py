"""Gives convolutions' results their channels last, and carries that on to what is made of them."""

import operator

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from ...compat.pytorch import tree_leaves
from . import claims
from .nodes import aten, evaluated, is_call, is_free, is_fusible, prims, tensors_of, value_of

_POOLS = prims._low_memory_max_pool_with_offsets, aten.avg_pool2d, aten.avg_pool3d
_BY_STRIDES = aten.as_strided, aten.as_strided_scatter, aten.set_, aten.resize, aten.sym_stride
_REINTERPRETING = aten.view.dtype, aten.view_as_complex.default


def put_channels_last(graph: Graph) -> None:
    """Only example values change. Inductor restores the strides that others rely on."""
    if any(is_call(x, *_BY_STRIDES) or x.target in _REINTERPRETING for x in graph.nodes):
        return
    if _saves_dynamic_strides(graph.output_node()):
        return
    changed: set[Node] = set()
    for node in graph.nodes:
        if is_call(node, aten.convolution) and not claims.product_objection(node):
            x = value_of(node)
            with x.fake_mode:
                order = 0, *range(2, x.ndim), 1
                new = torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device)
            node.meta["val"] = new
            changed.add(node)
        elif changed.intersection(node.all_input_nodes) and _follows_its_input(node):
            del node.meta["val"]
            changed.add(evaluated(node))


def _saves_dynamic_strides(output: Node) -> bool:
    """A backward graph takes a saved tensor's changed strides to be those of the first call."""
    visible = output.meta.get("user_visible_output_idxs", ())
    saved = (x for at, x in enumerate(tree_leaves(output.args)) if at not in visible)
    tensors = (x for node in saved if isinstance(node, Node) for x in tensors_of(node))
    return any(has_free_symbols(x.stride()) for x in tensors)


def _follows_its_input(node: Node) -> bool:
    is_plain = is_free(node) or is_fusible(node) or is_call(node, *_POOLS)
    return is_plain or node.target is operator.getitem
