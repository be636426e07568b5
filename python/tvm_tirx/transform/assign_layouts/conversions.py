"""Passes through shared memory what the warps of a blocked kernel need of one another.

    y = x.T          becomes    copy: shared = x; meet(); y = copy.T
    s = sum(x, 1)    becomes    parts: [1, 4] = each warp's sum(x, 1)
                                copy: shared = parts; meet(); terms = copy; s = sum(terms, 1)

Afterwards each read of a register tile has a `Route`, and each reduction or scan stays in a warp.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from math import prod

import tvm_ffi
from tvm import ir, tirx

from ...ir import Code, as_operation, constant, map_blocks, seq, statements
from ...ir.powers import next_power_of_2
from ...tile_ir.copies import at_element
from ...tile_ir.ops import (
    EXCHANGE,
    Elementwise,
    ReduceWith,
    Scan,
    Store,
    SyncConsumers,
    TileOp,
    as_tile_op,
    elementwise,
    is_tile,
    shape,
    tile_like,
    tile_ops,
)
from ...tile_ir.program import looped_ops, map_ops
from ..blocked_layout import BlockedLayout, Spread, own_axes, route_of
from ..channels import INBOX, Receive
from ..tensor_runs import formulas
from .inference import Layouts

_MOST_PRIVATE_BYTES = 1024  # Larger exchanges take turns in one place, which costs a barrier more.


def with_conversions(body: tirx.Stmt, layouts: Layouts, is_cluster: bool) -> tirx.Stmt:
    """`layouts` gains the new tiles."""
    once = set(tile_ops(body)) - set(looped_ops(body)) if is_cluster else set()
    return seq(_with_turns(map_ops(body, _Converter(layouts, once).convert), is_looped=False))


class _Converter:
    """A cluster's barrier is slow, so the operations that run `once` use the inbox instead."""

    def __init__(self, layouts: Layouts, once: set[TileOp]) -> None:
        self.layouts, self.once, self.steps, self.slots = layouts, once, count(), count()
        self.may_send = False

    def convert(self, op: TileOp) -> Code:
        self.may_send = op in self.once
        if isinstance(op, ReduceWith | Scan):
            layout = self.layouts[op.sources[0]]
            code, sources = self._in_layout(op.sources, layout)
            if isinstance(op, Scan):
                return code, list(self._scan(replace(op, sources=sources), layout))
            return code, list(self._reduce(replace(op, sources=sources), layout))
        return self._exchanging(op) if isinstance(op, Elementwise | Store) else op

    def _exchanging(self, op: Elementwise | Store) -> Code:
        """The operation, reading from shared memory each tile to which it has no route."""
        (place, values), reader = formulas(op), self.layouts[op.tile]
        copies: dict[tirx.Buffer, tirx.Buffer] = {}

        def redirect(load: ir.TensorLoad) -> ir.Expr:
            if not is_tile(tile := load.source):
                return load
            read = at_element(load, *place), self.layouts[tile], place, reader
            if own_axes(*read) is not None or route_of(*read, values):
                return load
            copy = copies.setdefault(tile, tile_like(tile, scope="shared"))
            self.layouts[copy] = self.layouts[tile]
            return copy[tuple(load.indices)]

        stmt = tvm_ffi.structural_map(op.statement(), (ir.TensorLoad, redirect))
        return self._exchange(copies), stmt

    def _exchange(self, copies: dict[tirx.Buffer, tirx.Buffer]) -> Code:
        sizes = [prod(shape(tile)) * tile.dtype.bits // 8 for tile in copies]
        steps = [elementwise(copy, partial(_element, tile)) for tile, copy in copies.items()]
        is_private = sum(sizes) <= _MOST_PRIVATE_BYTES
        if self.may_send and is_private and all(tile.dtype.bits >= 32 for tile in copies):
            slots = {copy: next(self.slots) for copy in copies.values()}
            allocations = [tirx.AllocBuffer(copy, {INBOX: slot}) for copy, slot in slots.items()]
            arrivals = zip(slots.values(), sizes, strict=True)
            return allocations, steps, [Receive(INBOX, constant(x), size) for x, size in arrivals]
        notes = {} if is_private else {EXCHANGE: next(self.steps)}
        allocations = [tirx.AllocBuffer(copy, notes) for copy in copies.values()]
        return (allocations, steps, SyncConsumers()) if copies else None

    def _new(
        self, like: Sequence[tirx.Buffer], layout: BlockedLayout, scope: str = "tile"
    ) -> tuple[tirx.Buffer, ...]:
        tiles = tuple(tile_like(tile, layout.shape, scope=scope) for tile in like)
        self.layouts |= dict.fromkeys(tiles, layout)
        return tiles

    def _step(self, tile: tirx.Buffer, value: partial[ir.Expr]) -> Code:
        step = as_tile_op(elementwise(tile, value))
        assert isinstance(step, Elementwise)
        return self._exchanging(step)

    def _in_layout(
        self, tiles: Sequence[tirx.Buffer], layout: BlockedLayout
    ) -> tuple[Code, tuple[tirx.Buffer, ...]]:
        if all(self.layouts[tile] == layout for tile in tiles):
            return None, tuple(tiles)
        return self._picked(tiles, layout)

    def _picked(
        self,
        tiles: Sequence[tirx.Buffer],
        layout: BlockedLayout,
        axis: int = 0,
        step: int = 1,
        first: int = 0,
    ) -> tuple[Code, tuple[tirx.Buffer, ...]]:
        """New tiles with every `step`th element along the axis, from `first` on."""

        def element(tile: tirx.Buffer, *place: ir.Expr) -> ir.Expr:
            return _element(
                tile, *(x * step + first if a == axis else x for a, x in enumerate(place))
            )

        made = self._new(tiles, layout)
        steps = [
            self._step(new, partial(element, old)) for old, new in zip(tiles, made, strict=True)
        ]
        return (list(map(tirx.AllocBuffer, made)), steps), made

    def _across_warps(
        self, tiles: Sequence[tirx.Buffer], layout: BlockedLayout
    ) -> tuple[Code, tuple[tirx.Buffer, ...]]:
        """Convert several tiles behind one barrier."""
        copies = self._new(tiles, self.layouts[tiles[0]], "shared")
        reads, made = self._new_from_shared(copies, layout)
        return (self._exchange(dict(zip(tiles, copies, strict=True))), reads), made

    def _new_from_shared(
        self, copies: Sequence[tirx.Buffer], layout: BlockedLayout
    ) -> tuple[Code, tuple[tirx.Buffer, ...]]:
        made = self._new(copies, layout)
        pairs = zip(copies, made, strict=True)
        return [
            (tirx.AllocBuffer(x), elementwise(x, partial(_element, copy))) for copy, x in pairs
        ], made

    def _reduce(self, op: ReduceWith, layout: BlockedLayout) -> Iterator[Code]:
        spread, terms = layout.axes[op.axis], op.sources
        if spread.threads > spread.lanes:
            by_warps = _by_warps(spread)
            by_warps = replace(by_warps, extent=min(by_warps.extent, by_warps.threads))
            parts = self._new(op.tiles, layout.with_axis(op.axis, by_warps))
            yield list(map(tirx.AllocBuffer, parts)), replace(op, tiles=parts, by_warps=True)
            code, terms = self._across_warps(
                parts, layout.with_axis(op.axis, _by_lanes(spread, by_warps.extent))
            )
            yield code
        results = self._new(op.tiles, layout.with_axis(op.axis, Spread(1)))
        yield list(map(tirx.AllocBuffer, results)), replace(op, tiles=results, sources=terms)
        yield [self._step(x, partial(_element, y)) for x, y in zip(op.tiles, results, strict=True)]

    def _scan(self, op: Scan, layout: BlockedLayout) -> Iterator[Code]:
        """Each warp scans its runs, and the scan of their totals gives what comes before each."""
        spread, own = layout.axes[op.axis], self._new(op.tiles, layout)
        size, runs = spread.vector * spread.lanes, _by_warps(spread)
        yield list(map(tirx.AllocBuffer, own)), replace(op, tiles=own, by_warps=True)
        if runs.extent == 1:
            yield [self._step(x, partial(_element, y)) for x, y in zip(op.tiles, own, strict=True)]
            return
        # The run that comes last gives no total. Going forwards, it may end in padding.
        counted = replace(runs, extent=runs.extent - (not op.reverse))
        by_runs = layout.with_axis(op.axis, counted)
        code, totals = self._picked(own, by_runs, op.axis, size, 0 if op.reverse else size - 1)
        yield code
        together = layout.with_axis(
            op.axis, _by_lanes(spread if runs.mask else runs, counted.extent)
        )
        code, totals = (self._across_warps if runs.mask else self._picked)(totals, together)
        running = self._new(totals, together)
        yield code, list(map(tirx.AllocBuffer, running))
        yield replace(op, tiles=running, sources=totals, by_warps=True)
        by_runs = layout.with_axis(op.axis, runs)
        code, before = self._picked(running, by_runs, op.axis, 1, 1 if op.reverse else -1)

        def element(number: int, *place: ir.Expr) -> ir.Expr:
            run = [x // size if axis == op.axis else x for axis, x in enumerate(place)]
            left, right = [_element(x, *run) for x in before], [_element(x, *place) for x in own]
            is_first = run[op.axis] == (runs.extent - 1 if op.reverse else 0)
            return tirx.Select(is_first, right[number], op.combiner.apply(left, right)[number])

        yield code, [self._step(tile, partial(element, n)) for n, tile in enumerate(op.tiles)]


def _element(tile: tirx.Buffer, row: ir.Expr, column: ir.Expr) -> ir.Expr:
    return tile[row, column]


def _by_warps(spread: Spread) -> Spread:
    """The spread of one value for each run of the axis that lies in one warp."""
    runs, warps = (
        -(-spread.extent // (spread.vector * spread.lanes)),
        spread.threads // spread.lanes,
    )
    return Spread(runs, 1, warps, spread.stride * spread.lanes if warps > 1 else 1)


def _by_lanes(spread: Spread, extent: int) -> Spread:
    """One run of that extent, over the lanes of the axis."""
    lanes = min(spread.lanes, next_power_of_2(extent))
    return Spread(extent, -(-extent // lanes), lanes, spread.stride if lanes > 1 else 1)


def _with_turns(block: tirx.Stmt, is_looped: bool) -> Iterator[Code]:
    """No thread may fill a place in shared memory while another still reads what it held.

    A place of its own is safe outside a loop, or if the loop passes another exchange's barrier.
    """
    stmts = statements(block)
    barriers = sum(isinstance(as_operation(stmt), SyncConsumers) for stmt in stmts)
    was_shared = False
    for stmt in stmts:
        is_shared = isinstance(stmt, tirx.AllocBuffer) and stmt.buffer.scope() == "shared"
        if (
            is_shared
            and not was_shared
            and (EXCHANGE in stmt.annotations or (is_looped and barriers == 1))
        ):
            yield SyncConsumers()
        was_shared = is_shared
        repeats = is_looped or not isinstance(stmt, tirx.IfThenElse)
        yield (
            stmt if as_tile_op(stmt) else map_blocks(stmt, partial(_with_turns, is_looped=repeats))
        )
