"""Gives convolutions' results their channels last, and carries that on to what is made of them."""

import operator

import torch
from torch.fx import Graph, Node

from . import claims
from .nodes import aten, evaluated, is_call, is_free, is_fusible, prims, value_of

_POOLS = prims._low_memory_max_pool_with_offsets, aten.avg_pool2d, aten.avg_pool3d
_BY_STRIDES = aten.as_strided, aten.as_strided_scatter, aten.set_, aten.resize


def put_channels_last(graph: Graph) -> None:
    """Only example values change. Inductor restores the strides that others rely on."""
    if any(is_call(node, *_BY_STRIDES) for node in graph.nodes):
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


def _follows_its_input(node: Node) -> bool:
    is_plain = is_free(node) or is_fusible(node) or is_call(node, *_POOLS)
    return is_plain or node.target is operator.getitem
