"""Attention with an online softmax, as in FlashAttention-3 (arXiv 2407.08608)."""

import math
from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from ... import tile
from ...tile import Tile
from ...tile.storage import stored
from .sequences import KEYS, QUERIES, Span, size
from .shape import INVERSE_SUM, LOG_SUM_EXP, ROW_MAX, Item, Shape, parts_of
from .steps import lists_of, place_of, sees, steps_of
from .variant import LOWEST, Variant

MOST_SPLITS = 128
_JOINED_AT_ONCE = 2048  # values


def forward(shape: Shape, keeps_stats: bool = False, is_split: bool = False) -> tirx.PrimFunc:
    """It takes `q`, `k`, `v`, any lists, any sinks, any `stats`, and `out`.

    If it `is_split`, each of several parts takes a share of the keys, and `join` adds them up. The
    parts are a first axis of `stats`, and lie one after another in a float32 `out`.
    """
    (q, k, v), variant, lists = shape.inputs, shape.variant, lists_of(shape)
    splits, sinks = (
        [size("splits")] * is_split,
        tirx.decl_buffer((shape.heads,), "float32", "sinks"),
    )
    stats, out = shape.by_query("stats", *splits, 3), shape.tensor("out", QUERIES, shape.value_size)
    out = parts_of(out, *splits)

    def sink_of(item: Item, span: Span) -> Tile:
        """Each row's, as one of its scores. Only the first split counts it."""
        head, query = shape.heads_and_queries(item.head, span.block)
        sink: Any = tile.load(sinks, [head + tile.zeros_like(query)]).ravel()
        return tile.where(item.split == 0, sink / variant.late_scale, -math.inf)

    def store(item: Item, span: Span, total: Any, row_max: Tile, row_sum: Tile) -> None:
        part, found = [item.split] * is_split, _stats(variant, row_max, row_sum)
        batch = shape.part(item, is_split)
        factor = stored(found[INVERSE_SUM] * variant.gain)
        shape.store(out, batch, item.head, span, QUERIES, total * factor[:, None])
        for plane, x in found.items() if keeps_stats or is_split else ():
            at = [*part, plane, item.batch, item.head]
            shape.copy_column(tile.store, stats, at, span, x[:, None])

    @T.inline
    def attend(item: Item, span: Span) -> None:
        steps = T.meta_var(steps_of(shape, lists, item, span, QUERIES).part(item.split, *splits))
        keys = T.meta_var(shape.loader(k, item.batch, span, KEYS))
        values = T.meta_var(shape.loader(v, item.batch, span, KEYS))
        query = shape.load(q, item.batch, item.head, span, QUERIES)
        row_max = tile.full((shape.rows,), LOWEST, "float32")
        row_sum = tile.zeros((shape.rows,), "float32")
        if variant.has_sinks:
            sink = sink_of(item, span)
            row_max = tile.maximum(row_max, variant.exponent(sink))
            row_sum = tile.exp2(sink * variant.factor(row_max) - row_max)
        total = tile.zeros((shape.rows, shape.widths[1]), "float32")
        for step in range(steps.first, steps.end):
            entry = steps.entry(step)
            n = steps.block(entry)
            key = keys(shape.key_head(item.head), n)
            value = values(shape.key_head(item.head), n)
            place = T.meta_var(place_of(shape, span, item.head, span.block, n))
            scores = variant.scores(tile.dot(query, key.T), place)
            if steps.is_cut(entry):
                scores = tile.where(sees(shape, span, place, n), scores, -math.inf)
            new_max = tile.maximum(row_max, variant.exponent(tile.max(scores, 1)))
            if shape.lag > 0:
                new_max = tile.where(new_max - row_max > shape.lag, new_max, row_max)
            probs = tile.exp2(scores * variant.factor(new_max)[:, None] - new_max[:, None])
            correction = tile.exp2(row_max - new_max)
            row_max = new_max
            row_sum = row_sum * correction + tile.sum(probs, 1)
            weights = variant.survivors(probs, place).astype(shape.dtype)
            total = tile.dot(weights, value, total * correction[:, None])
        store(item, span, total, row_max, row_sum)

    optional = [sinks] * variant.has_sinks + [stats] * (keeps_stats or is_split)
    return shape.program(attend, QUERIES, [q, k, v, *lists, *optional, out], *splits)


def join(shape: Shape, keeps_stats: bool, most_splits: int = MOST_SPLITS) -> tirx.PrimFunc:
    """Adds up the parts of a `forward` that is split, in a fixed order.

    No load waits for another, so a work item takes one trip to memory.
    """
    splits, width = size("splits"), min(shape.value_size, _JOINED_AT_ONCE // most_splits)
    stats, out = shape.by_query("stats", 3), shape.tensor("out", QUERIES, shape.value_size)
    of_parts = shape.by_query("of_parts", splits, 3)
    parts = tirx.decl_buffer((splits, *out.shape), "float32", "parts")

    def add_up(at: list[Any], first: Any) -> None:
        split = tile.arange(most_splits)[:, None]
        part = tile.load(parts, [0, *at, first], (most_splits, 1, 1, 1, width))
        own = tile.load(of_parts, [split, ROW_MAX, *at], other=LOWEST)
        inverse = tile.load(of_parts, [split, INVERSE_SUM, *at])
        row_max = stored(tile.max(own))
        sums = stored(tile.where(inverse == 0, 0.0, tile.exp2(own - row_max) / inverse))
        found = _stats(shape.variant, row_max, stored(tile.sum(sums)))
        total = tile.sum(part.reshape(most_splits, width) * sums, 0)
        tile.store(out, [*at, first], total * found[INVERSE_SUM])
        for plane, x in found.items() if keeps_stats else ():
            tile.store(stats, [plane, *at], x, mask=first == 0)

    @T.prim_func(check_well_formed=False)
    def main() -> None:
        assert splits <= most_splits, "There are more parts than the kernel joins."
        for b in T.parallel(out.shape[0]):
            for head in T.parallel(out.shape[1]):
                for i in T.parallel(out.shape[2]):
                    for block in T.parallel(T.ceildiv(shape.value_size, width)):
                        add_up([b, head, i], block * width)

    return shape.function(main, [of_parts, parts, *[stats] * keeps_stats, out])


def _stats(variant: Variant, row_max: Any, row_sum: Any) -> dict[int, Any]:
    largest = row_max / variant.factor(row_max) * variant.late_scale
    inverse_sum = tile.where(row_sum == 0, 0.0, 1 / row_sum)
    return {LOG_SUM_EXP: largest + tile.log(row_sum), ROW_MAX: row_max, INVERSE_SUM: inverse_sum}
