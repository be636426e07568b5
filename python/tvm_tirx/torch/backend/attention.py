"""Puts our attention in the place of PyTorch's, in the joint graph of both passes."""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import (
    has_free_symbols,
    has_free_unbacked_symbols,
    statically_known_true,
    sym_eq,
)

from ...compat.inductor import stable_topological_sort
from ...workloads.attention.tiles import WIDEST_SUM
from ..attention.arguments import Arguments
from ..attention.operators import ATTENTION, GRADIENTS, LISTED, LISTS
from ..kernels import HALVES
from . import claims
from .nodes import (
    RESHAPES,
    arguments_of,
    aten,
    call,
    is_call,
    is_update,
    memory_order,
    path_to,
    value_of,
)
from .report import Report

_KERNELS = "flash_attention", "efficient_attention", "cudnn_attention", "flash_attention_for_cpu"
_FORWARDS, _BACKWARDS = (
    [getattr(aten, f"_scaled_dot_product_{name}{suffix}") for name in _KERNELS]
    for suffix in ("", "_backward")
)
_TAGS = "recompute", "ac_graph_id"  # of activation checkpointing


def claim_attention(graph: Graph, report: Report) -> None:
    stable_topological_sort(graph)  # Inductor's patterns put both passes where the first was.
    calls = [x for x in graph.nodes if x.target is not operator.getitem]
    backwards = {x: path_to(arguments_of(x)["out"])[-1] for x in calls if is_call(x, *_BACKWARDS)}
    for node in [x for x in calls if is_call(x, *_FORWARDS)]:
        own = [x for x, out in backwards.items() if out in node.users]
        report.add("attention", [node], reason := _objection(node, own))
        if not reason:
            _replace(graph, node, own)
    graph.eliminate_dead_code()


def share_lists(graph: Graph) -> None:
    """Calls of one form with one mask find once which of its tiles are empty."""
    families, updates = defaultdict[str, list[Node]](list), 0
    for node in graph.nodes:
        updates += is_update(node)
        if node.target is ATTENTION and _has_lists(given := Arguments(*node.args)):
            forms = [(x.shape, x.dtype) for x in map(value_of, given[:3])]
            families[repr((updates, forms, bool(given.sinks), given[4:]))].append(node)
    for family in (x for x in families.values() if len(x) > 1):
        with graph.inserting_before(family[0]):
            lists = call(graph, LISTS, *family[0].args)
        for node in family:
            with graph.inserting_before(node):
                node.replace_all_uses_with(call(graph, LISTED, *node.args, lists))
            graph.erase_node(node)


def _has_lists(nodes: Arguments) -> bool:
    given = Arguments(*torch.fx.map_arg(tuple(nodes), value_of))
    is_masked = given.attn_mask is not None and given.attn_mask.dtype == torch.bool
    if not is_masked or given.mods or given.layout != "batched":
        return False
    if has_free_symbols([*given[:3], given.attn_mask]):
        return False
    return bool(given.has_keys and given.q.numel()) and given.v.shape[3] <= WIDEST_SUM


def inputs_objection(tensors: list[torch.Tensor], has_backward: bool) -> str | None:
    q, _, v = tensors
    if reason := claims.device_objection(q.device):
        return reason
    if not all(isinstance(x, int) for x in (q.shape[3], v.shape[3])):
        return "its heads have a dynamic size"
    if has_free_unbacked_symbols(tensors):
        return "its sizes depend on data"
    if has_backward and (q.dtype not in HALVES or max(q.shape[3], v.shape[3]) > WIDEST_SUM):
        return f"our backward pass is for 16-bit heads of up to {WIDEST_SUM}"
    return None


def _objection(node: Node, backwards: list[Node]) -> str | None:
    given = arguments_of(node)
    tensors = [value_of(given[x]) for x in ("query", "key", "value")]
    if reason := inputs_objection(tensors, bool(backwards)):
        return reason
    if given["dropout_p"]:
        return "our dropout would drop other probabilities"
    if any(_result(x, 3) for x in backwards):
        return "its mask needs a gradient"
    others = (x for x in node.users if x.args[1] != 0)
    if not _result(node, 0) or any(_is_read_beyond(x, backwards) for x in others):
        return "its statistics are read"
    try:
        Arguments(*torch.fx.map_arg(_arguments(node, given, False), value_of)).check()
    except ValueError as reason:
        return str(reason)
    return None


def _is_read_beyond(node: Node, readers: list[Node]) -> bool:
    users = (x for x in node.users if x not in readers)
    return any(not is_call(x, aten.alias) or _is_read_beyond(x, readers) for x in users)


def _arguments(node: Node, given: dict[str, Any], keeps_stats: bool) -> Arguments:
    mask = _as_booleans(given.get("attn_bias") or given.get("attn_mask"))
    # FlashAttention aligns its mask with the last key, and the others with the first.
    is_flash = is_call(node, aten._scaled_dot_product_flash_attention)
    causal = ("bottom_right" if is_flash else "top_left") if given["is_causal"] else None
    tensors = given["query"], given["key"], given["value"], None, mask, None, None, None
    options = "batched", causal, None, given["scale"], None, 0.0, "", keeps_stats
    return Arguments(*tensors, [], *options)


def _as_booleans(mask: Node | None) -> Node | None:
    """The booleans that PyTorch has made the mask of, by which our kernel can skip tiles."""
    source: Any = mask
    while is_call(source, aten.expand, aten.alias):
        source = source.args[0]
    if not is_call(source, aten.where):
        return mask
    seen, *sides = source.args
    numbers = [x.args[0] if is_call(x, aten.scalar_tensor) else _fill(x) for x in sides]
    return seen if numbers == [0, -torch.inf] else mask


def _fill(node: Node) -> Any:
    return node.args[1] if is_call(node, aten.full) and not value_of(node).ndim else None


def _replace(graph: Graph, node: Node, backwards: list[Node]) -> None:
    added, tags = node.prev, {name: node.meta[name] for name in _TAGS if name in node.meta}
    with graph.inserting_before(node):
        given = arguments_of(node)
        repeated = [_repeated(given[x]) for x in ("key", "value")]
        results = {x: [_result(x, at) for at in range(3)] for x in backwards}
        if all(repeated) and _is_same(*(value_of(x).shape[:4] for x in repeated)):
            sums = {x: [dq, *map(_group_sum, rest, repeated)] for x, (dq, *rest) in results.items()}
            if all(list(map(bool, sums[x])) == list(map(bool, results[x])) for x in backwards):
                heads = (call(graph, aten.select.int, x, 2, 0) for x in repeated)
                given, results = given | dict(zip(("key", "value"), heads, strict=True)), sums
        arguments = _arguments(node, given, bool(backwards))
        both = call(graph, ATTENTION, *arguments)
        out, stats = (call(graph, operator.getitem, both, at) for at in range(2))
        old = _result(node, 0)
        old.replace_all_uses_with(_laid_out_as(graph, out, value_of(old)))
    while (added := added.next) is not node:
        added.meta |= tags
    for backward, olds in results.items():
        with graph.inserting_before(backward):
            d_out, needs = backward.args[0], [bool(x) for x in olds]
            news = call(graph, GRADIENTS, *arguments, out, stats, d_out, None, needs)
            for at, old in enumerate(olds):
                if old:
                    new = call(graph, operator.getitem, news, at)
                    is_sum = is_call(old, aten.sum)
                    old.replace_all_uses_with(
                        call(graph, aten.unsqueeze.default, new, 2) if is_sum else new
                    )
        _erase(graph, backward)
    _erase(graph, node)


def _repeated(keys: Node) -> Node | None:
    """The keys as (batch, heads, group, length, size), if they are a copy of each for its group."""
    source = keys
    while is_call(source, *RESHAPES, aten.clone) and value_of(source).ndim in (4, 5):
        source, x = source.args[0], value_of(source.args[0])
        if x.ndim == 5 and statically_known_true(x.stride(2) == 0):
            merged = x.shape[0], x.shape[1] * x.shape[2], *x.shape[3:]
            return source if _is_same(merged, value_of(keys).shape) else None
    return None


def _group_sum(gradient: Node | None, repeated: Node) -> Node | None:
    """The sum over each group of heads, if nothing else is made of the gradient."""
    while gradient and len(gradient.users) == 1:
        (gradient,) = gradient.users
        if is_call(gradient, aten.sum):
            is_of_groups = _is_same(value_of(gradient.args[0]).shape, value_of(repeated).shape)
            return gradient if is_of_groups and gradient.args[1:] == ([2], True) else None
        if not is_call(gradient, *RESHAPES, aten.clone):
            break
    return None


def _is_same(first: Any, second: Any) -> bool:
    return len(first) == len(second) and statically_known_true(sym_eq(tuple(first), tuple(second)))


def _result(node: Node, at: int) -> Any:
    return next((x for x in node.users if x.args[1] == at and x.users), None)


def _laid_out_as(graph: Graph, node: Node, example: torch.Tensor) -> Node:
    """Code beyond the graph may rely on the strides of PyTorch's result."""
    axes = zip(example.shape, example.stride(), value_of(node).stride(), strict=True)
    if all(statically_known_true(n == 1) or _is_same([a], [b]) for n, a, b in axes):
        return node
    order = memory_order(example)
    node = call(graph, aten.permute.default, node, order)
    node = call(graph, aten.clone.default, node, memory_format=torch.contiguous_format)
    return call(graph, aten.permute.default, node, list(map(order.index, range(example.ndim))))


def _erase(graph: Graph, node: Node) -> None:
    """PyTorch's attention counts as random, so it would never be found dead."""
    for user in list(node.users):
        _erase(graph, user)
    graph.erase_node(node)
