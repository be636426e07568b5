"""The tiles of the other side that a work item visits, and which of them need a mask.

A causal mask and a window give a range of them. Any other mask is first looked at, by `survey` and
then `listing`, so that empty tiles are skipped and whole ones pay nothing.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from tvm import ir, tirx
from tvm.script import tirx as T

from ... import tile
from ...plan import PLAN_ATTRIBUTE
from ...tile import Tile
from .intervals import always_and_ever
from .sequences import QUERIES, Span, size
from .shape import Item, Shape
from .variant import Place

EMPTY, WHOLE, CUT = range(3)
_LISTED_AT_ONCE = 128
_SURVEYED_AT_ONCE = 16  # keys, which divide those of any tile


class Steps(NamedTuple):
    """From `first` up to `end`, each step's `entry` names a `block`, which may be cut."""

    first: Any
    end: Any
    entry: Callable[[ir.Expr], ir.Expr]
    block: Callable[[ir.Expr], ir.Expr]
    is_cut: Callable[[ir.Expr], ir.Expr]

    def part(self, split: ir.Expr, splits: ir.Expr | None = None) -> "Steps":
        """Every so many of them, which fall to one of the `splits`."""
        if splits is None:
            return self
        first = self.first + split
        end = tirx.ceildiv(self.end - first, splits)
        return self._replace(first=0, end=end, entry=lambda step: self.entry(first + step * splits))


def lists_of(shape: Shape) -> tuple[tirx.Buffer, ...]:
    """The tensor that `listing` makes, if the variant needs one."""
    sizes = [size(f"listed_{x}") for x in ("batch", "heads", "items", "length")]
    return (tirx.decl_buffer(sizes, "int32", "lists"),) if shape.variant.mods.mask else ()


def steps_of(shape: Shape, lists: Any, item: Item, span: Span, side: int) -> Steps:
    """Those of a work item on its `side`."""
    if lists:
        (listed,) = lists
        by_batch, by_head = shape.variant.mods.mask_axes
        at = item.batch if by_batch else 0, item.head if by_head else 0, item.number
        return Steps(
            0,
            listed[*at, 0],
            lambda step: listed[*at, step + 1],
            lambda entry: entry >> 1,
            lambda entry: entry & 1 == 1,
        )
    band, own, other = shape.band(span), shape.positions(span.block, side), 1 - side
    first, end = band.keys_of(*own) if side == QUERIES else band.queries_of(*own)

    def is_cut(block: ir.Expr) -> ir.Expr:
        others = shape.positions(block, other)
        if side == QUERIES:
            return band.cuts(own, others)
        return tirx.any(band.cuts(others, own), others[1] > band.queries)

    height = shape.height(other)
    return Steps(first // height, tirx.ceildiv(end, height), lambda x: x, lambda x: x, is_cut)


def place_of(shape: Shape, span: Span, head: Any, query_block: Any, key_block: Any) -> Place:
    keys = key_block * shape.columns + tile.arange(shape.columns)[None, :]
    return Place(span.sequence, *shape.heads_and_queries(head, query_block), keys)


def sees(shape: Shape, span: Span, place: Place, key_block: ir.Expr) -> Tile:
    """The mask of a tile that is cut. It is turned if the `place` is."""
    offsets = tile.arange(shape.columns).reshape(place.key.shape)
    return shape.band(span).sees(place, key_block * shape.columns, offsets)


def survey(shape: Shape, side: int) -> tirx.PrimFunc:
    """Finds whether each tile of the other side is empty, whole or cut, for each work item."""
    batches, heads, items, blocks = sizes = [size(x) for x in ("b", "h", "items", "blocks")]
    kinds = tirx.decl_buffer(sizes, "int32", "kinds")
    # These give the sizes, and are not read.
    inputs = shape.inputs[:2]
    # A few keys at a time take few registers, so that an SM holds many tiles' threads at once.
    strip, strips = replace(shape, columns=_SURVEYED_AT_ONCE), shape.columns // _SURVEYED_AT_ONCE

    @T.inline
    def classify(at: list[Any], span: Span, head: Any, m: Any, n: Any) -> None:
        place = T.meta_var(place_of(shape, span, head, m, n))
        exists = T.meta_var(place.query < span.lengths[QUERIES])
        always, ever = T.meta_var(always_and_ever(sees(shape, span, place, n) & exists))
        if always or not ever:
            tile.store(kinds, at, tile.where(always, WHOLE, EMPTY))
        else:
            flags = tile.zeros((shape.rows, strip.columns), "int32")
            for part in range(n * strips, (n + 1) * strips):
                seen = T.meta_var(sees(strip, span, place_of(strip, span, head, m, part), part))
                # A query past the end must be masked only if it would add to a sum.
                flags |= tile.where(exists, 2 - seen.astype("int32"), 2 * (side != QUERIES))
            found = tile.reduce_or(tile.reduce_or(flags, 0), 0)
            tile.store(kinds, at, tile.where(found == 3, CUT, tile.where(found == 1, WHOLE, EMPTY)))

    @T.prim_func(check_well_formed=False)
    def main() -> None:
        for b in T.parallel(batches):
            for head in T.parallel(heads):
                for item in T.parallel(items):
                    for block in T.parallel(blocks):
                        span = T.meta_var(shape.span(b, item, side))
                        m, n = T.meta_var((span.block, block)[:: 1 if side == QUERIES else -1])
                        classify([b, head, item, block], span, head, m, n)

    main = main.with_attr(PLAN_ATTRIBUTE, {"threads": 128, "split_k": 1})
    return shape.function(main, [*inputs, kinds])


def listing() -> tirx.PrimFunc:
    """Each row of `kinds` as a count, and then each block that is not empty: doubled, +1 if cut."""
    items, blocks = size("items"), size("blocks")

    @T.prim_func
    def main(
        kinds: T.Buffer((items, blocks), "int32"), lists: T.Buffer((items, blocks + 1), "int32")
    ) -> None:
        for item in T.parallel(items):
            count = tile.zeros((1,), "int32")
            for first in range(0, blocks, _LISTED_AT_ONCE):
                kind = tile.load(kinds, [item, first], (_LISTED_AT_ONCE,))
                is_listed = (kind != EMPTY).astype("int32")
                entry = (first + tile.arange(_LISTED_AT_ONCE)) * 2 + (kind == CUT).astype("int32")
                tile.store(lists, [item, count + tile.cumsum(is_listed, 0)], entry, kind != EMPTY)
                count += tile.sum(is_listed)
            tile.store(lists, [item, 0], count)

    return main
