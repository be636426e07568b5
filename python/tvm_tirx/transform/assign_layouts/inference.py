"""Chooses the blocked layouts of a kernel's tiles, so that few of them need converting.

A read such as `x[i, 0]`, `x[j, i]` or `x[i, 2 * j + 1]` links axes of two tiles. The largest tile
is spread first, and hands the spread of each axis on to all that are linked with it. Then the
largest that is left is spread, and so on. Of the ways to spread the first, the cheapest is taken.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from fractions import Fraction
from math import gcd, prod

import numpy as np
from tvm import ir, tirx

from ...backend.cuda.warps import WARP_THREADS
from ...ir import collect, dtype_of, variables
from ...ir.numeric import evaluate
from ...ir.powers import next_power_of_2
from ...tile_ir.ops import (
    Elementwise,
    ReduceWith,
    Scan,
    Store,
    TileOp,
    is_tile,
    read_tiles,
    shape,
    tile_ops,
    written_tiles,
)
from ...tile_ir.program import looped_ops
from ...tile_ir.tensors import LINE_BYTES, SECTOR_BYTES
from ..blocked_layout import BlockedLayout, Spread
from ..tensor_runs import Alignment, TensorRun, formulas, runs_of

type Axis = tuple[tirx.Buffer, int]
type Layouts = dict[tirx.Buffer, BlockedLayout]

_LEAST_SHARE = 4  # A slice that is so many times shorter than its tile is better converted.
_LOOP_WEIGHT = 8
# In the time of simple instructions: a shuffle, a line of L1, and passing through shared memory.
_SHUFFLE, _LINE, _EXCHANGE = 4, 4, 30
_SIMPLE = tirx.Add, tirx.Sub, tirx.Mul, tirx.Min, tirx.Max, tirx.Select, tirx.Cast, tirx.BitwiseXor
_LONG, _LONG_INSTRUCTIONS = (ir.Call, tirx.Div), 8


class Dataflow:
    """What does not depend on the number of threads: the links, and the accesses to tensors."""

    def __init__(self, body: tirx.Stmt, alignment: Alignment) -> None:
        self.ops = list(tile_ops(body))
        self.looped = set(looped_ops(body))
        self.runs = {op: [(run, alignment.width(run)) for run in runs_of(op)] for op in self.ops}
        self.accesses: dict[tirx.Buffer, list[tuple[TensorRun, int]]] = defaultdict(list)
        self.links: dict[Axis, dict[Axis, Fraction]] = defaultdict(dict)
        for op in self.ops:
            for one, other, scale in _links(op):
                self.links[one].setdefault(other, scale)
                self.links[other].setdefault(one, 1 / scale)
            if isinstance(op, Elementwise | Store):
                self.accesses[op.tile] += [x for x in self.runs[op] if x[0].along is not None]
        tiles = dict.fromkeys(x for op in self.ops for x in (*written_tiles(op), *read_tiles(op)))
        self.tiles = sorted(tiles, key=lambda x: (-prod(shape(x)), not self.accesses[x]))
        self._in_loops = {x for op in self.looped for x, _ in self.runs[op]}
        self._arithmetic = {op: _arithmetic(op) for op in self.ops}
        self._linked: dict[Axis, dict[Axis, Fraction]] = {}

    def layouts(self, threads: int) -> Layouts:
        def cost(layouts: Layouts) -> float:
            weights = (_LOOP_WEIGHT if op in self.looped else 1 for op in self.ops)
            return sum(
                x * self.instructions(op, layouts) for x, op in zip(weights, self.ops, strict=True)
            )

        widest = threads.bit_length() if min(shape(self.tiles[0])) > 1 else 1
        return min((self._from_first(threads, threads >> n) for n in range(widest)), key=cost)

    def instructions(self, op: TileOp, layouts: Layouts) -> float:
        """About how long one thread takes over the operation."""
        if isinstance(op, ReduceWith | Scan):
            layout, combine = layouts[op.sources[0]], self._arithmetic[op]
            spread, other = layout.axes[op.axis], layout.axes[1 - op.axis]
            rounds = (spread.threads - 1).bit_length() * (
                spread.repeats if isinstance(op, Scan) else 1
            )
            shared = _EXCHANGE * (spread.threads > spread.lanes)
            across = rounds * (combine + _SHUFFLE * len(op.sources)) + shared
            return layout.values * combine * (1 + isinstance(op, Scan)) + other.values * across
        if not isinstance(op, Elementwise | Store):
            return 0
        layout = layouts[op.tile]
        accesses = (_access_time(layout, *access) for access in self.runs[op])
        return layout.values * self._arithmetic[op] + sum(accesses)

    def _from_first(self, threads: int, minor_threads: int) -> Layouts:
        """The layouts that follow if the first tile has so many threads along its minor axis."""
        offered: dict[Axis, Spread] = {}
        layouts: Layouts = {}
        for tile in self.tiles:
            given = [
                Spread(1) if n == 1 else offered.get((tile, a)) for a, n in enumerate(shape(tile))
            ]
            layout = self._completed(tile, given, threads, threads if layouts else minor_threads)
            if layouts and not self._suits(tile, layout, layouts[self.tiles[0]].values):
                layout = self._completed(tile, [None, None], threads, threads)
            layouts[tile] = layout
            for axis in (axis for axis in (0, 1) if given[axis] is None):
                spread = layout.axes[axis]
                for (other, own), scale in self._linked_with((tile, axis)).items():
                    if (vector := spread.vector * scale).denominator == 1:
                        handed = Spread(
                            shape(other)[own], int(vector), spread.threads, spread.stride
                        )
                        offered.setdefault((other, own), handed)
        return layouts

    def _completed(
        self, tile: tirx.Buffer, given: list[Spread | None], threads: int, minor_threads: int
    ) -> BlockedLayout:
        """Spread the axes not given over the threads that are left, the minor one first."""
        spreads, extents = list(given), shape(tile)
        minor = self._minor_axis(tile) if None in given else 0
        for axis in (axis for axis in (minor, 1 - minor) if spreads[axis] is None):
            other = spreads[1 - axis]
            stride, free = 1, min(threads, minor_threads) if axis == minor else threads
            if other and other.mask:
                above = other.threads * other.stride
                stride, free = max((1, other.stride), (above, threads // above), key=lambda x: x[1])
            enough = 1 << max(prod(extents) // threads, 1).bit_length() - 1
            vector = (
                min(self._vector((tile, axis)), enough, next_power_of_2(extents[axis]))
                if axis == minor
                else 1
            )
            count = min(free, next_power_of_2(-(-extents[axis] // vector)))
            spreads[axis] = Spread(extents[axis], vector, count, stride if count > 1 else 1)
        return BlockedLayout(*filter(None, spreads))

    def _suits(self, tile: tirx.Buffer, layout: BlockedLayout, first_values: int) -> bool:
        """Whether the axes keep to their own threads, use enough, and let accesses coalesce."""
        if layout.rows.mask & layout.columns.mask or layout.values > 2 * first_values:
            return False
        return not any(
            _adjoining(layout.axes[run.along or 0]) * run.element_bytes < SECTOR_BYTES
            and _adjoining(layout.axes[run.along or 0]) < run.extents[run.along or 0]
            and _adjoining(layout.axes[1 - (run.along or 0)]) > 1
            for run, _ in self.accesses[tile]
            if len(run.axes) == 2
        )

    def _minor_axis(self, tile: tirx.Buffer) -> int:
        """That along which its own elements adjoin in a tensor, or else most of those linked."""
        for run in (x for x, _ in self.accesses[tile] if len(x.axes) == 2):
            return run.along or 0
        moved = [self._traffic((tile, axis)).total() + (shape(tile)[axis] > 1) for axis in (0, 1)]
        return int(moved[1] >= moved[0])

    def _vector(self, axis: Axis) -> int:
        traffic = self._traffic(axis)
        return max(traffic, key=lambda width: (traffic[width], -width), default=1)

    def _traffic(self, axis: Axis) -> Counter[int]:
        """The bytes that are loaded or stored along the axis, by the vector that suits them."""
        moved = Counter[int]()
        for (tile, own), scale in self._linked_with(axis).items():
            for run, width in (x for x in self.accesses[tile] if x[0].along == own):
                weight = _LOOP_WEIGHT if run in self._in_loops else 1
                moved[max(int(width / scale), 1)] += weight * run.size_bytes
        return moved

    def _linked_with(self, first: Axis) -> dict[Axis, Fraction]:
        """The axes that it reaches, each with its elements for one of the first's."""
        if first not in self._linked:
            found, queue = {first: Fraction(1)}, [first]
            for axis in queue:
                fresh = {x: found[axis] * s for x, s in self.links[axis].items() if x not in found}
                found |= fresh
                queue += fresh
            self._linked[first] = found
        return self._linked[first]


def _links(op: TileOp) -> Iterator[tuple[Axis, Axis, Fraction]]:
    """Pairs of axes, with the second's elements for one of the first's."""
    if isinstance(op, ReduceWith | Scan):
        first, *others = (*op.sources, *op.tiles)
        for other in others:
            alike = (axis for axis in (0, 1) if shape(other)[axis] == shape(first)[axis] > 1)
            yield from (((first, axis), (other, axis), Fraction(1)) for axis in alike)
    elif isinstance(op, Elementwise | Store):
        place, values = formulas(op)
        own = {x: axis for axis, x in enumerate(place) if shape(op.tile)[axis] > 1}
        for read in (x for x in collect(values, ir.TensorLoad) if is_tile(x.source)):
            for axis, (index, extent) in enumerate(
                zip(read.indices, shape(read.source), strict=True)
            ):
                if len(used := variables([index]) & own.keys()) == 1 and extent > 1:
                    count = shape(op.tile)[own[variable := used.pop()]]
                    if scale := _scale(index, variable, count, extent):
                        yield (op.tile, own[variable]), (read.source, axis), scale


def _scale(index: ir.Expr, variable: ir.Var, count: int, extent: int) -> Fraction | None:
    """The usual step of an index below `extent`, as its variable goes up to `count`."""
    scale = Fraction(1)
    if count != extent:
        taken = evaluate(index, {variable: np.arange(max(count, 3))}.get)
        steps = Counter(abs(taken[2:] - taken[:-2]).tolist() if np.ndim(taken) else ())
        scale = Fraction(next((step for step, _ in steps.most_common() if step), 0), 2)
    is_close = extent <= _LEAST_SHARE * count * scale <= _LEAST_SHARE**2 * extent
    return scale if scale in (0.5, 1, 2) and is_close else None


def _arithmetic(op: TileOp) -> int:
    """The instructions for one element, or to combine two."""
    if isinstance(op, ReduceWith | Scan):
        return len(collect(list(op.combiner.results), _SIMPLE))
    if not isinstance(op, Elementwise):
        return int(isinstance(op, Store))
    indices = [x.indices for x in collect([op.value], ir.TensorLoad)]

    def weight(node: ir.Expr) -> int:
        is_long = isinstance(node, _LONG) and "float" in dtype_of(node)
        return _LONG_INSTRUCTIONS if is_long else 1

    whole, unpaid = (sum(map(weight, collect(x, _SIMPLE + _LONG))) for x in ([op.value], indices))
    return whole - unpaid


def _access_time(layout: BlockedLayout, run: TensorRun, width: int) -> float:
    """L1 takes a warp's access a line at a time, and a part of a line takes nearly as long."""
    values = layout.along(run.axes).values
    if run.along is None:
        return values * _LINE * prod(layout.axes[axis].lanes for axis in run.axes)
    spread = layout.axes[run.along]
    width, adjoining = gcd(width, spread.vector), _adjoining(spread)
    pieces = WARP_THREADS * spread.vector / adjoining
    return values / width * _LINE * pieces * -(-adjoining * run.element_bytes // LINE_BYTES)


def _adjoining(spread: Spread) -> int:
    """The neighbouring elements that a warp holds at once."""
    return spread.vector * (spread.lanes if spread.stride == 1 else 1)
