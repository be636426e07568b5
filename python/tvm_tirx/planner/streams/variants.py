"""The tile programs of one stream: for each class of a symbolic row's length, and for a plan."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf
from typing import NamedTuple

from tvm import ir, tirx

from ...problem.emit import size_of
from ...problem.graph.streams import Stream
from ...problem.index import Loop
from ...tile_ir.tensors import MAX_EXTENT
from ...tiling.streams import Tiles, stream_program
from ..search import NoPlan
from ..work import Fields, Sizes, ceil_div, estimate
from .shape import LARGE_CLUSTER, StreamShape
from .tiles import threads_of, tiles_of
from .turns import with_turns

_CLASSES = 256, 1024, 4096  # the most elements of a symbolic row that a kernel keeps whole


class Tiled(NamedTuple):
    """A program, with the fields of a plan that describe its tiles."""

    program: tirx.PrimFunc
    fields: Fields


@dataclass(frozen=True, eq=False)
class StreamKernel:
    """`func` has its parameters and attributes."""

    func: tirx.PrimFunc
    stream: Stream
    limit: int = 0  # of the length of its symbolic row, if any

    @cached_property
    def symbolic_row(self) -> Loop | None:
        rows = [
            x for x in self.stream.columns if x in self.stream.bound and x.extent.constant is None
        ]
        return rows[0] if len(rows) == 1 and not (self.stream.dots or self.stream.part) else None

    def classes(self, arch: str) -> Iterator[tuple[ir.Expr, "StreamKernel"]]:
        """Each with the condition on which it runs, unless an earlier one does."""
        if (row := self.symbolic_row) and not StreamShape(self.stream, arch).is_turned:
            yield from ((size_of(row.extent) <= x, replace(self, limit=x)) for x in _CLASSES)
        yield tirx.const(True), self

    def at(self, sizes: Sizes, arch: str) -> "StreamKernel":
        """The one that serves the example sizes."""
        if self.limit or not (row := self.symbolic_row):
            return self
        length = estimate(size_of(row.extent), sizes, _CLASSES[-1] + 1)
        return next(x for _, x in self.classes(arch) if not x.limit or length <= x.limit)

    def tiled(self, arch: str, fixed: Fields) -> Tiled:
        limits = {self.symbolic_row: self.limit} if self.limit and self.symbolic_row else {}
        shape = StreamShape(self.stream, arch, limits, fixed.get("split_k", LARGE_CLUSTER))
        main, tiles = max(self.stream.columns, key=shape.length, default=None), tiles_of(shape)
        if self.stream.dots:
            tiles = with_turns(shape, tiles, fixed)
        else:
            tiles = replace(tiles, height=fixed.get("tile_m", tiles.height))
            if main and fixed.keys() & {"tile_n", "tile_k"}:
                tiles = _as_asked(self.stream, tiles, main, fixed)
        span = width = tiles.widths[main] if main else 1
        if main:
            span = tiles.span if tiles.spread is main else main.extent.constant or width
        fields = {"tile_m": tiles.height, "tile_n": min(span, MAX_EXTENT), "tile_k": width}
        fields["threads"] = threads_of(shape, tiles)
        return Tiled(stream_program(self.func, self.stream, tiles), fields)


def _as_asked(stream: Stream, tiles: Tiles, main: Loop, fixed: Fields) -> Tiles:
    """A work item takes `tile_n` columns, in steps of `tile_k`. Reduced rows are taken whole."""
    if main in stream.bound or len(stream.columns) > 1:
        span, width = 0, fixed.get("tile_k", tiles.widths[main])
    else:
        width = fixed.get("tile_k") or fixed["tile_n"]
        span = fixed.get("tile_n", ceil_div(tiles.span or tiles.widths[main], width) * width)
        if span % width:
            raise NoPlan(f"tile_n={span} must be a multiple of a step's {width} columns")
    is_whole = not span and width >= (main.extent.constant or inf)
    whole, widths = tiles.whole | {main} if is_whole else tiles.whole - {main}, {main: width}
    spread = main if span else None
    return replace(tiles, widths={**tiles.widths, **widths}, whole=whole, spread=spread, span=span)
