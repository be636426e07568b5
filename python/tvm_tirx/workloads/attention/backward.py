"""Attention's gradients, from probabilities that are computed again a tile at a time.

One program has a tile of queries for a work item, and the other a tile of keys. So each sum belongs
to one work item, and repeats bit for bit.
"""

import math
from dataclasses import replace
from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from ... import tile
from ...tile_ir.program import BESIDE_PREVIOUS
from .sequences import KEYS, QUERIES, Span, size
from .shape import INVERSE_SUM, ROW_MAX, Item, Shape, parts_of
from .steps import lists_of, place_of, sees, steps_of

TERM_ROWS = 128  # A sequence's terms fill whole tiles of so many, which all other tiles divide.
_LARGEST, _LOG_SUM, _DELTA = range(3)
_ADDED_AT_ONCE = 1024  # values


def row_terms(shape: Shape, has_d_lse: bool) -> tirx.PrimFunc:
    """What the gradients need of each query. It takes `k`, `stats`, `d_out`, `out`, any `d_lse`.

    Its `terms` are the largest score, the logarithm of the sum relative to that, and the mean of
    the probabilities' gradients. Those past a sequence's end make every probability zero.
    """
    shape = replace(shape, rows=TERM_ROWS)
    k, variant, (d_out, terms) = shape.inputs[1], shape.variant, _common(shape)
    out = shape.tensor("out", QUERIES, shape.value_size)
    stats, d_lse = shape.by_query("stats", 3), shape.by_query("d_lse")

    @T.inline
    def summarise(item: Item, span: Span) -> None:
        b, head, m = T.meta_var((item.batch, item.head, span.block))
        d_result = shape.load(d_out, b, head, span, QUERIES).astype("float32")
        delta = tile.sum(d_result * shape.load(out, b, head, span, QUERIES), 1)[:, None]
        if has_d_lse:
            delta -= shape.copy_column(tile.load, d_lse, [b, head], span)
        row_max = shape.copy_column(tile.load, stats, [ROW_MAX, b, head], span)
        inverse_sum = shape.copy_column(tile.load, stats, [INVERSE_SUM, b, head], span)
        factor = variant.factor(row_max)
        largest = tile.where(inverse_sum == 0, 0.0, row_max / factor)
        log_sum = -tile.fma(largest, factor, -row_max) - tile.log2(inverse_sum)
        tile.store(terms, [b, head, item.number, _LARGEST, 0], largest.ravel())
        tile.store(terms, [b, head, item.number, _LOG_SUM, 0], log_sum.ravel())
        exists = T.meta_var(shape.heads_and_queries(head, m)[1] < span.lengths[QUERIES])
        tile.store(terms, [b, head, item.number, _DELTA, 0], tile.where(exists, delta, 0).ravel())

    return shape.program(summarise, QUERIES, [k, stats, d_out, out, *[d_lse] * has_d_lse, terms])


def query_gradient(shape: Shape) -> tirx.PrimFunc:
    """It takes `q`, `k`, `v`, any lists, `d_out`, `terms` and `dq`."""
    (q, k, v), variant, lists = shape.inputs, shape.variant, lists_of(shape)
    (d_out, terms), dq = _common(shape), shape.tensor("dq", QUERIES, shape.head_size)

    @T.inline
    def differentiate(item: Item, span: Span) -> None:
        b, head, m = T.meta_var((item.batch, item.head, span.block))
        steps = T.meta_var(steps_of(shape, lists, item, span, QUERIES))
        keys = T.meta_var(shape.loader(k, b, span, KEYS))
        values = T.meta_var(shape.loader(v, b, span, KEYS))
        query = shape.load(q, b, head, span, QUERIES)
        d_result = shape.load(d_out, b, head, span, QUERIES)
        largest = tile.load(terms, _term(shape, span, b, head, m, _LARGEST), (shape.rows,))[:, None]
        log_sum = tile.load(terms, _term(shape, span, b, head, m, _LOG_SUM), (shape.rows,))[:, None]
        delta = tile.load(terms, _term(shape, span, b, head, m, _DELTA), (shape.rows,))[:, None]
        total = tile.zeros((shape.rows, shape.widths[0]), "float32")
        for step in range(steps.first, steps.end):
            entry = steps.entry(step)
            n = steps.block(entry)
            key = keys(shape.key_head(head), n)
            value = values(shape.key_head(head), n)
            place = T.meta_var(place_of(shape, span, head, m, n))
            dots = tile.dot(query, key.T)
            d_probs = tile.dot(d_result, value.T)
            scores = variant.scores(dots, place)
            d_dots = T.meta_var(variant.d_dots(d_probs, delta, dots, place))
            if steps.is_cut(entry):
                scores = tile.where(sees(shape, span, place, n), scores, -math.inf)
            probs = tile.exp2((scores - largest) * variant.to_base_two - log_sum)
            total = tile.dot(d_dots(probs).astype(shape.dtype), key, total)
        shape.store(dq, b, head, span, QUERIES, total * variant.scale)

    return shape.program(differentiate, QUERIES, [q, k, v, *lists, d_out, terms, dq])


def key_gradients(
    shape: Shape, of_keys: bool, of_values: bool, is_split: bool = False, is_beside: bool = False
) -> tirx.PrimFunc:
    """It takes `q`, `k`, `v`, any lists, `d_out`, `terms`, and `dk` or `dv` or both.

    Its scores are transposed, so that they and their gradients are the left operands of the sums.
    If it `is_split`, a count follows the terms, and so many parts each take a share of the queries.
    If it `is_beside` the kernel of another gradient, it takes each SM as that one leaves it.
    """
    (q, k, v), variant, lists = shape.inputs, shape.variant, lists_of(shape)
    d_out, terms = _common(shape)
    dk, dv = shape.tensor("dk", KEYS, shape.head_size), shape.tensor("dv", KEYS, shape.value_size)
    splits = [size("splits")] * is_split
    dk, dv = (parts_of(x, *splits) for x in (dk, dv))
    group = q.shape[1] // tirx.max(k.shape[1], 1)

    @T.inline
    def differentiate(item: Item, span: Span) -> None:
        b, n = T.meta_var((item.batch, span.block))
        key = shape.load(k, b, item.head, span, KEYS)
        if of_keys:
            value = shape.load(v, b, item.head, span, KEYS)
            d_key = tile.zeros((shape.columns, shape.widths[0]), "float32")
        if of_values:
            d_value = tile.zeros((shape.columns, shape.widths[1]), "float32")
        queries = T.meta_var(shape.loader(q, b, span, QUERIES))
        d_results = T.meta_var(shape.loader(d_out, b, span, QUERIES))
        for head in range(item.head * group, (item.head + 1) * group):
            every = T.meta_var(steps_of(shape, lists, item._replace(head=head), span, KEYS))
            steps = T.meta_var(every.part(item.split, *splits))
            for step in range(steps.first, steps.end):
                entry = steps.entry(step)
                m = steps.block(entry)
                query = queries(head, m)
                d_result = d_results(head, m)
                # The hint has TMA load them ahead. Threads would hold them through the dots.
                origin = T.meta_var(_term(shape, span, b, head, m, 0))
                own = tile.load(terms, origin, (4, shape.rows), eviction="last")
                place = T.meta_var(place_of(shape, span, head, m, n).turned())
                dots = tile.dot(key, query.T)
                if of_keys:
                    d_probs = tile.dot(value, d_result.T)
                scores = variant.scores(dots, place)
                if of_keys:
                    d_dots = T.meta_var(variant.d_dots(d_probs, own[_DELTA], dots, place))
                if steps.is_cut(entry):
                    seen = sees(shape, span, place, n) & (place.query < span.lengths[QUERIES])
                    scores = tile.where(seen, scores, -math.inf)
                probs = tile.exp2((scores - own[_LARGEST]) * variant.to_base_two - own[_LOG_SUM])
                if of_keys:
                    d_scores = d_dots(probs).astype(shape.dtype)
                if of_values:
                    weights = variant.survivors(probs, place).astype(shape.dtype)
                    d_value = tile.dot(weights, d_result, d_value)
                if of_keys:
                    d_key = tile.dot(d_scores, query, d_key)
        part = T.meta_var(shape.part(item, is_split))
        if of_keys:
            shape.store(dk, part, item.head, span, KEYS, d_key * variant.scale)
        if of_values:
            shape.store(dv, part, item.head, span, KEYS, d_value * variant.gain)

    tensors = q, k, v, *lists, d_out, terms, *splits, *[dk] * of_keys, *[dv] * of_values
    func = shape.program(differentiate, KEYS, tensors, *splits)
    return func.with_attr(BESIDE_PREVIOUS, True) if is_beside else func


def sum_of_parts(shape: Shape, *widths: int) -> tirx.PrimFunc:
    """It takes the gradients of such `widths`, a count, and so many parts of each."""
    splits, rows = size("splits"), max(_ADDED_AT_ONCE // max(widths), 1)
    wholes = [shape.tensor(f"d{i}", KEYS, width) for i, width in enumerate(widths)]
    parts, (batch, heads, keys, _) = [parts_of(x, splits) for x in wholes], wholes[0].shape

    @T.inline
    def add(part: tirx.Buffer, whole: tirx.Buffer, b: Any, *at: Any) -> None:
        total = tile.zeros((rows, int(whole.shape[3])), "float32")
        for split in range(splits):
            total += tile.load(part, [split * batch + b, *at, 0], total.shape)
        tile.store(whole, [b, *at, 0], total)

    def add_each(*at: Any) -> None:
        for pair in zip(parts, wholes, strict=True):
            add(*pair, *at)

    @T.prim_func(check_well_formed=False)
    def main() -> None:
        for b in T.parallel(batch):
            for head in T.parallel(heads):
                for n in T.parallel(T.ceildiv(keys, rows)):
                    add_each(b, head, n * rows)

    return shape.function(main, [*wholes, splits, *parts])


def _common(shape: Shape) -> tuple[tirx.Buffer, tirx.Buffer]:
    """`d_out` and `terms`."""
    sizes = shape.sequences.batch, shape.heads, size("term_tiles"), 3, TERM_ROWS
    terms = tirx.decl_buffer(sizes, "float32", "terms")
    return shape.tensor("d_out", QUERIES, shape.value_size), terms


def _term(shape: Shape, span: Span, batch: Any, head: Any, block: Any, which: int) -> list[Any]:
    """Where one of the terms of a tile of queries starts."""
    first, blocks = shape.sequences.first_tile(span, QUERIES, TERM_ROWS), TERM_ROWS // shape.rows
    return [batch, head, first + block // blocks, which, block % blocks * shape.rows]
