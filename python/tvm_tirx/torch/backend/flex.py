"""Puts our attention in the place of FlexAttention, in Dynamo's graph."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from ...compat.inductor import outside_the_compilation
from ..attention.arguments import Arguments
from ..attention.launches import translate_mods
from ..attention.mods import record
from ..attention.operators import ATTENTION
from .attention import inputs_objection
from .nodes import are_plain, memory_order, value_of
from .report import Report

_PARTIAL, _FULL = 1, 2
_WHOLE = 1 << 30  # the size of the one block of a call that has no block mask


def claim_flex_attention(module: GraphModule, report: Report) -> None:
    target = torch.ops.higher_order.flex_attention
    for node in module.graph.find_nodes(op="call_function", target=target):
        if not are_plain(node.all_input_nodes):
            continue
        try:
            with value_of(node)[0].fake_mode:
                reason = _claim(module, node)
        except Exception as error:  # Whatever a mod does, Inductor can still compile it.
            reason = str(error).partition("\n")[0]
        report.add("attention", [node], reason)


def _claim(module: GraphModule, node: Node) -> str | None:
    """Change the node, or else return why not."""
    *inputs, score, block_mask, scale, _, of_score, of_mask = node.args
    lengths, lists, (*_, height, width, mask) = block_mask[:2], block_mask[2:6], block_mask
    out, (q, k, v) = value_of(node)[0], map(value_of, inputs)
    q, k, v = (x.to(out.dtype) for x in (q, k, v))  # as autocast does
    learns = any(x.requires_grad for x in map(value_of, inputs)) and out.requires_grad
    if reason := inputs_objection([q, k, v], learns):
        return reason
    tensors = [*of_score, *of_mask]
    if not all(torch.is_tensor(value_of(x)) for x in tensors) or Node in map(
        type, (scale, height, width)
    ):
        return "a mod, its scale or its blocks take a dynamic number"
    if out.requires_grad and any(value_of(x).requires_grad for x in tensors):
        return "a tensor of a mod needs a gradient"
    if any(x.args[1] == 2 and x.users for x in node.users):
        return "its maxima are read"
    examples = {x: value_of(x).detach() for x in tensors}
    score_mod, mask_mod = (
        partial(_with_captured, getattr(module, x.target), [examples[y] for y in own])
        for x, own in ((score, of_score), (mask, of_mask))
    )
    blocks, kinds = (lists, width), None
    if (*lengths, height, width) != (1, 1, _WHOLE, _WHOLE):
        kinds = _block_kinds(k, *map_arg(blocks, value_of))
        sizes = zip(kinds.shape, q.shape[:2], strict=False)
        if kinds.ndim != 4 or not all(own == 1 or own == whole for own, whole in sizes):
            return "its block mask does not broadcast"
    seen = None if kinds is None else partial(_seen, mask_mod, kinds, height, width)
    mods = None if _gives_score(module, score) else score_mod, seen
    text, captured = record(*mods) if any(mods) else ("", [])
    keeps_stats = learns or any(x.args[1] == 1 and x.users for x in node.users)
    options = "batched", None, None, scale, None, 0.0, text, keeps_stats
    given = Arguments(q, k, v, None, None, None, None, None, captured, *options)
    given.check()
    with outside_the_compilation():
        for is_backward in {False, learns}:
            translate_mods(given, is_backward)
    nodes = {id(y): x for x, y in examples.items()}
    layout = out.dtype, memory_order(out)
    node.target = _attend
    node.args = (
        inputs,
        [nodes.get(id(x)) for x in captured],
        None if kinds is None else blocks,
        options,
        *layout,
    )
    return None


def _gives_score(module: GraphModule, score: Node) -> bool:
    graph = getattr(module, score.target).graph
    return graph.output_node().args[0] is next(iter(graph.nodes))


def _with_captured(mod: GraphModule, captured: list[Tensor], *place: Any) -> Any:
    return mod.forward(*place, *captured)


def _block_kinds(k: Tensor, lists: Any, width: int) -> Tensor:
    """For each block, whether the mask leaves it out, or lists it as partial or as full."""
    blocks = (k.shape[2] + width - 1) // width
    kinds = lists[0].new_zeros(*lists[0].shape, blocks + 1)
    for kind, counts, numbers in zip((_PARTIAL, _FULL), lists[::2], lists[1::2], strict=True):
        if counts is not None:
            is_listed = torch.arange(numbers.shape[-1], device=k.device) < counts[..., None]
            kinds = kinds.scatter(
                -1, numbers.where(is_listed, blocks).clamp(0, blocks).long(), kind
            )
    return kinds


def _seen(mask_mod: Any, kinds: Tensor, height: int, width: int, *place: Any) -> Any:
    """Compiled FlexAttention goes by the lists of blocks, and asks the mod only in partial ones."""
    outer = (x if size != 1 else 0 for x, size in zip(place[:2], kinds.shape, strict=False))
    kind = kinds[*outer, place[2] // height, place[3] // width]
    return (kind == _FULL) | ((kind == _PARTIAL) & mask_mod(*place))


def _attend(
    inputs: list[Tensor],
    captured: list[Any],
    blocks: Any,
    options: tuple,
    dtype: torch.dtype,
    order: list[int],
) -> tuple[Tensor, Tensor | None, None]:
    """None among the `captured` stands for the blocks' kinds. The result lies in that `order`."""
    q, k, v = (x.to(dtype) for x in inputs)
    captured = [_block_kinds(k, *blocks) if x is None else x.detach() for x in captured]
    out, stats = ATTENTION(q, k, v, *[None] * 5, captured, *options)
    out = out.permute(order).contiguous().permute(list(map(order.index, range(4))))
    return out, stats[0] / math.log(2) if options[-1] else None, None
