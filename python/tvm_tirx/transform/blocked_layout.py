"""The blocked layout: which of a work item's threads holds each element of a tile, and where.

Along each axis a thread holds a `vector` of neighbours, the next threads hold the next vectors, and
that repeats to the axis's end. For 24 columns, with a vector of 4 and 4 threads:

    thread    0 0 0 0  1 1 1 1  2 2 2 2  3 3 3 3  0 0 0 0  1 1 1 1  (2 and 3 hold padding)
    value     0 1 2 3  0 1 2 3  0 1 2 3  0 1 2 3  4 5 6 7  4 5 6 7

Each axis has its own bits of a thread's number, which counts lanes, then warps, then a cluster's
CTAs. Threads that differ only in other bits hold copies. Triton's `BlockedLayout` is much the same.
"""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from tvm import ir, tirx
from tvm_ffi import structural_equal

from ..backend.cuda.warps import WARP_THREADS
from ..ir import collect
from ..ir.numeric import evaluate

SPREADS = "spreads"  # a note on a tile's allocation. In shared memory, it is of those who write it.

type Place = Sequence[ir.Var]  # the variables for an element's row and column
type Number = Any  # an int, an array of them, or an expression


@dataclass(frozen=True)
class Spread:
    """One axis. `threads` and `stride`, the step between their numbers, are powers of two."""

    extent: int
    vector: int = 1
    threads: int = 1
    stride: int = 1

    @property
    def repeats(self) -> int:
        return -(-self.extent // (self.vector * self.threads))

    @property
    def values(self) -> int:
        return self.repeats * self.vector

    @property
    def is_padded(self) -> bool:
        return self.values * self.threads > self.extent

    @property
    def mask(self) -> int:
        """Its bits of a thread's number."""
        return (self.threads - 1) * self.stride

    @property
    def lanes(self) -> int:
        """How many of its threads are in one warp."""
        return max(1, min(self.threads, WARP_THREADS // self.stride))

    def digit(self, thread: Number) -> Number:
        """Which of its threads that is."""
        return thread // self.stride % self.threads if self.mask else 0

    def index(self, thread: Number, repeat: Number, within: Number) -> Number:
        return (repeat * self.threads + self.digit(thread)) * self.vector + within

    def holder(self, index: Number) -> Number:
        """Its bits of the number of each thread that holds the index."""
        return index // self.vector % self.threads * self.stride

    def value(self, index: Number) -> Number:
        return index // (self.vector * self.threads) * self.vector + index % self.vector


@dataclass(frozen=True)
class BlockedLayout:
    rows: Spread
    columns: Spread

    @classmethod
    def of(cls, allocation: tirx.AllocBuffer) -> Self:
        spreads = allocation.annotations[SPREADS]
        return cls(*(Spread(*map(int, numbers)) for numbers in spreads))

    @property
    def notes(self) -> dict[str, object]:
        return {SPREADS: astuple(self)}

    @property
    def axes(self) -> tuple[Spread, Spread]:
        return self.rows, self.columns

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.extent, self.columns.extent

    @property
    def values(self) -> int:
        """Of one thread."""
        return self.rows.values * self.columns.values

    @property
    def mask(self) -> int:
        return self.rows.mask | self.columns.mask

    def with_axis(self, axis: int, spread: Spread) -> Self:
        return type(self)(self.rows, spread) if axis else type(self)(spread, self.columns)

    def along(self, axes: Sequence[int]) -> Self:
        """The layout of what varies along those axes alone."""
        return type(self)(*(x if axis in axes else Spread(1) for axis, x in enumerate(self.axes)))

    def register(self, row_value: Number, column_value: Number) -> Number:
        return row_value * self.columns.values + column_value


def own_axes(
    read: ir.TensorLoad, source: BlockedLayout, place: Place, reader: BlockedLayout
) -> list[int | None] | None:
    """The reader's axis that goes with each of the source's, if they are plainly spread alike."""
    found: list[int | None] = []
    for index, spread in zip(read.indices, source.axes, strict=True):
        axis = next((axis for axis, own in enumerate(place) if own.same_as(index)), None)
        if spread.extent > 1 and (axis is None or reader.axes[axis] != spread):
            return None
        found.append(axis if spread.extent > 1 else None)
    return found


class Route(NamedTuple):
    """How every thread of a warp gets what it reads of a tile, with no shared memory.

    Attributes:
        sample: A thread whose own indices give the register that all must read.
        shuffle: The mode of `shfl.sync`, or none if each thread holds what it reads. With `bfly`,
            the lanes of all differ from their holders' as the sample's does.
    """

    sample: int
    shuffle: str = ""


def route_of(
    read: ir.TensorLoad, source: BlockedLayout, place: Place, reader: BlockedLayout, within: object
) -> Route | None:
    """Find it by trying every thread and value. `within` has the expressions that make the read."""
    thread = np.arange(1 << (reader.mask | source.mask).bit_length()).reshape(-1, 1, 1)
    own, matters = {}, np.array(True)
    for variable, spread, shape in zip(place, reader.axes, ((-1, 1), (1, -1)), strict=True):
        own[variable] = spread.index(
            thread, *divmod(np.arange(spread.values).reshape(shape), spread.vector)
        )
        matters = matters & (own[variable] < spread.extent)
    for condition in _conditions(read, within):
        holds = evaluate(condition, own.get)
        matters = matters if holds is None else np.logical_and(matters, holds)
    values, holder = [], thread & ~source.mask
    for index, spread in zip(read.indices, source.axes, strict=True):
        if (wanted := evaluate(index, own.get)) is None:
            return None
        at = np.clip(wanted, 0, spread.extent - 1)
        matters, holder = matters & (at == wanted), holder + spread.holder(at)
        values.append(spread.value(at))
    register, moved, matters = np.broadcast_arrays(
        source.register(*values), holder ^ thread, matters
    )

    def agree(table: np.ndarray, sample: int) -> bool:
        return bool(((table == table[sample]) | ~matters).all())

    sample = int(matters.sum((1, 2)).argmax())
    farthest = moved[matters].max(initial=0)
    if farthest >= WARP_THREADS or not agree(register, sample):
        return None
    return Route(sample, "" if not farthest else "bfly" if agree(moved, sample) else "idx")


def _conditions(read: ir.TensorLoad, within: object) -> list[ir.Expr]:
    """Those of the choices around every copy of the read, outside which its value goes unused."""

    def copies(node: object) -> int:
        loads = collect([node], ir.TensorLoad)
        return sum(x.source.same_as(read.source) and structural_equal(x, read) for x in loads)

    if copies([x.indices for x in collect([within], ir.TensorLoad)]):
        return []  # One load may serve many elements, of which only some choose it.
    total = copies(within)
    return [
        condition
        for choice in collect([within], tirx.Select)
        for condition, side in (
            (choice.condition, choice.true_value),
            (tirx.Not(choice.condition), choice.false_value),
        )
        if copies(side) == total
    ]
