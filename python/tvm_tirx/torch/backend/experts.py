"""Puts our grouped products in the place of `_grouped_mm`, which a mixture of experts calls."""

import torch
from torch.fx import Graph, Node

from ..grouped import GROUPED_MATMUL, WEIGHT_GRADIENT
from ..kernels import HALVES
from . import claims
from .nodes import arguments_of, aten, call, value_of
from .report import Report


def claim_experts(graph: Graph, report: Report) -> None:
    for node in graph.find_nodes(op="call_function", target=aten._grouped_mm.default):
        a, b, ends, bias, _ = arguments_of(node).values()
        report.add("experts", [node], reason := _objection(node, a, b, ends, bias))
        if reason:
            continue
        with graph.inserting_before(node):
            starts = call(graph, aten.constant_pad_nd.default, ends, [1, -1])
            sizes = call(graph, aten.sub.Tensor, ends, starts)
            if value_of(b).ndim == 3:
                new = call(graph, GROUPED_MATMUL, a, _transposed(b), sizes)
            else:
                new = call(graph, WEIGHT_GRADIENT, _transposed(a), b, sizes)
        node.replace_all_uses_with(new)
        graph.erase_node(node)


def _objection(node: Node, a: Node, b: Node, ends: Node | None, bias: Node | None) -> str | None:
    result: torch.Tensor = value_of(node)
    if reason := claims.device_objection(result.device):
        return reason
    if ends is None or bias is not None or value_of(a).ndim != 2:
        return "its groups are not of rows, or it has a bias"
    if result.dtype not in HALVES or {value_of(x).dtype for x in (a, b)} != {result.dtype}:
        return "it is not in 16 bits"
    return None if result.is_contiguous() else "its result has padded rows"


def _transposed(node: Node) -> Node:
    *outer, rows, columns = range(value_of(node).ndim)
    return call(node.graph, aten.permute.default, node, [*outer, columns, rows])
