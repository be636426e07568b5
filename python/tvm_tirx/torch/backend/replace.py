"""Replaces the regions that we claim, in a forward or a backward graph, by calls of our kernels."""

import operator
from collections import defaultdict
from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.fx.proxy import GraphAppendingTracer

from ...compat.inductor import (
    PythonReferenceAnalysis,
    call_functionally,
    force_stride_order,
    remove_noop_ops,
    stable_topological_sort,
    sympy_interp,
)
from ..kernels import dtype_of, target_of
from . import claims
from .attention import share_lists
from .experts import claim_experts
from .gradients import split_convolution_gradients
from .launches import REGION, REGION_INTO, as_text, build_all
from .layouts import put_channels_last
from .nodes import (
    aten,
    call,
    evaluated,
    is_call,
    is_ours,
    is_pointwise,
    is_update,
    is_view,
    value_of,
)
from .parts import Parts
from .programs import key_of, program_of, symbols_of, tensor_inputs
from .regions import Region, chained, joined, products_of, rows_of, writes_after
from .report import Report

type Sizes = dict[Any, Node]  # the first node that gives each size
type Moves = list[tuple[Node, Node]]  # each output, and the node to take its place

_MOST_PREPARATIONS = 16  # in one kernel


def claim_regions(graph: Graph, report: Report) -> None:
    remove_noop_ops(graph)
    _share_views(graph)
    share_lists(graph)
    claim_experts(graph, report)
    split_convolution_gradients(graph, report)
    put_channels_last(graph)
    sizes = {value_of(x).node.expr: x for x in reversed(graph.nodes) if _is_size(x)}
    keys = {region: key_of(region) for region in _offered(graph, report)}
    texts: dict[Hashable, str] = {}
    parts: dict[Hashable, Parts | None] = {}
    reasons: dict[Hashable, str | None] = {}
    examples = {key: region for region, key in keys.items()}
    for key, region in examples.items():
        try:
            func, parts[key] = program_of(region, sizes)
            texts[key] = as_text(func)
        except Exception as reason:  # Whatever it is, Inductor can still compile the region.
            reasons[key] = str(reason)
    devices = {key: value_of(examples[key].outputs[0]).device for key in texts}
    failures = build_all([(texts[key], target_of(devices[key])) for key in texts])
    reasons |= zip(texts, failures, strict=True)
    for region, key in keys.items():
        report.add(region.kind, region.steps, reasons[key])
    moves = []
    for region, key in keys.items():
        if not reasons[key]:
            insert = _insert_with_writes if region.writes else partial(_insert, sizes=sizes)
            with graph.inserting_before(region.steps[-1]):
                moves += insert(region, texts[key], list(parts[key] or ()))
    for old, new in moves:
        old.replace_all_uses_with(new)
    stable_topological_sort(graph)
    graph.eliminate_dead_code()
    _store_once(graph)


def _store_once(graph: Graph) -> None:
    """Inductor would compute a cheap tensor anew for each kernel of ours that reads it."""

    def readers(node: Node) -> list[Node]:
        return [y for x in node.users for y in (readers(x) if is_view(x) else [x])]

    for node in list(graph.nodes):
        x = value_of(node)
        if not (is_pointwise(node) or is_call(node, aten.embedding, aten.cat)):
            continue
        ours = set(filter(is_ours, readers(node)))
        if len(ours) > 1 and torch.is_tensor(x) and not has_free_symbols(x.stride()):
            with graph.inserting_after(node):
                stored = call(graph, force_stride_order, node, list(x.stride()))
            for user in [y for y in node.users if y.op == "call_function" and y is not stored]:
                user.replace_input_with(node, stored)


def _share_views(graph: Graph) -> None:
    """Equal views become one, so that two products can share an operand's loads."""
    firsts: dict[str, Node] = {}
    for node in filter(is_view, list(graph.nodes)):
        first = firsts.setdefault(repr((node.target, node.args, node.kwargs)), node)
        if first is not node and graph.output_node() not in node.users:
            node.replace_all_uses_with(first)
            graph.erase_node(node)


def _offered(graph: Graph, report: Report) -> list[Region]:
    def is_claimed(product: Node) -> bool:
        if reason := claims.product_objection(product):
            report.add("product", [product], reason)
        return not reason

    regions = products_of(graph, is_claimed)
    regions += writes_after(graph, regions)
    ours = {x for region in regions for x in region.steps}
    preparations = defaultdict[Hashable, list[Region]](list)
    for region in rows_of(graph, regions):
        if claims.is_preparation(region, ours):
            preparations[key_of(region)].append(region)
        elif reason := claims.row_objection(region, ours):
            report.add("rows", region.steps, reason)
        else:
            regions.append(region)
    regions += (x for equal in preparations.values() for x in joined(equal, _MOST_PREPARATIONS))
    updates, offered = list(filter(is_update, graph.nodes)), []
    for region in chained(regions):
        if any(region.nodes[0] < x < region.nodes[-1] for x in updates):
            report.add(region.kind, region.steps, "a tensor is updated between its steps")
        elif region.outputs:
            offered.append(region)
    return offered


def _is_size(node: Node) -> bool:
    return isinstance(value_of(node), torch.SymInt)


def _size_node(graph: Graph, size: int | torch.SymInt, sizes: Sizes) -> Node | int:
    if isinstance(size, int):
        return size
    tracer, expr = GraphAppendingTracer(graph), size.node.expr
    symbols = {x: Proxy(sizes[x], tracer) for x in expr.free_symbols}
    found = sympy_interp(PythonReferenceAnalysis, symbols, expr)
    return evaluated(found.node) if isinstance(found, Proxy) else int(found)


def _insert(region: Region, program: str, parts: list[int], sizes: Sizes) -> Moves:
    """Call the region's program."""
    graph, results = region.steps[0].graph, list(map(region.declared, region.outputs))

    def shaped(node: Node, like: torch.Tensor) -> Node:
        if value_of(node).ndim == like.ndim:
            return node
        shape = [_size_node(graph, n, sizes) for n in like.shape]
        return call(graph, aten.reshape.default, node, shape)

    symbols = [sizes[x] for x in symbols_of(region)]
    inputs = [shaped(x, region.declared(x)) for x in tensor_inputs(region)]
    strides = [_size_node(graph, n, sizes) for x in inputs for n in value_of(x).stride()]
    layouts = [_size_node(graph, n, sizes) for x in results for n in (*x.shape, *x.stride())]
    forms = [dtype_of(x) for x in results], [x.ndim for x in results], layouts
    node = call(graph, REGION, program, symbols, inputs, strides, *forms, parts)
    made = (call(graph, operator.getitem, node, at) for at in range(len(results)))
    return [(x, shaped(y, value_of(x))) for x, y in zip(region.outputs, made, strict=True)]


def _insert_with_writes(region: Region, program: str, parts: list[int]) -> Moves:
    """The call is functional, and Inductor finds that it can work in place."""
    graph, inputs = region.steps[0].graph, tensor_inputs(region)

    def empty(x: torch.Tensor) -> Node:
        layout = list(x.shape), list(x.stride())
        with x.fake_mode:
            return call(graph, aten.empty_strided.default, *layout, dtype=x.dtype, device=x.device)

    outputs = [x.args[0] if x in region.writes else empty(value_of(x)) for x in region.outputs]
    strides = [n for x in (*inputs, *outputs) for n in value_of(x).stride()]
    given = {"program": program, "inputs": inputs, "strides": strides, "parts": parts}
    given["written"] = [x in region.writes for x in region.outputs]
    node = evaluated(call_functionally(graph, REGION_INTO, "outputs", outputs, given))
    return [(x, call(graph, operator.getitem, node, at)) for at, x in enumerate(region.outputs, 1)]
