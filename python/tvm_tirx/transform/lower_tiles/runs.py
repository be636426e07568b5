"""Gathers rows that lie in runs, with a TMA box for each run. `tile_ir/runs.py` finds them.

Each lane looks up where one run starts. A run of absent rows is a box beyond the tensor, which
gives zeros. The run in which the absent rows start takes a few smaller boxes: with 11 of its 16
rows present, 8, 2 and 1 rows come from the tensor, and 4 and 1 from beyond it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import gcd

from tvm import ir, tirx

from ...backend.cuda.hardware import TMA
from ...backend.cuda.warps import WARP_THREADS
from ...ir.build import Code, assign, constant, elected, local, when
from ...tile_ir.addressing import TensorMap
from ...tile_ir.copies import at_element
from ...tile_ir.ops import Load
from ...tile_ir.tensors import MAX_EXTENT
from .combine import ballot
from .memory import from_lane


@dataclass(frozen=True, eq=False)
class Runs:
    """Those of so many `rows` of a load's tile, from `first_row` on.

    Attributes:
        tensor_map: That of single rows.
        copy: Copies a box in each panel, given its place among the `rows`, its map and its number.
    """

    load: Load
    first_row: ir.Expr
    rows: int
    tensor_map: TensorMap
    copy: Callable[[ir.Expr, ir.Expr, ir.Expr], Code]

    @property
    def length(self) -> int:
        return gcd(self.load.run, self.rows)

    def gathered(self, lane: ir.Expr) -> Iterator[Code]:
        """One lane issues all boxes unless a run is cut, since lanes could only take turns."""
        for first in range(0, self.rows, WARP_THREADS * self.length):
            row, number = first + lane * self.length, tirx.Var("number", "int32")
            is_cut, cut_lanes = tirx.Var("is_cut", "bool"), local("cut_lanes", "uint32")
            is_own, ends = row < self.rows, tirx.Not(self._is_present(row + self.length - 1))
            yield tirx.Bind(number, self._number(row))
            yield tirx.Bind(is_cut, tirx.all(is_own, self._is_present(row), ends))
            yield tirx.AllocBuffer(cut_lanes), ballot(cut_lanes, is_cut)
            own = when(is_cut, self._cut(row, number), self._box(row, self.length, number))
            yield when(cut_lanes[0] == 0, self._by_one_lane(first, number), when(is_own, own))

    def _by_one_lane(self, first: int, number: ir.Expr) -> Iterator[Code]:
        boxes = []
        for lane, row in enumerate(range(first, self.rows, self.length)[:WARP_THREADS]):
            shuffle, fetched = from_lane(number, "idx", lane)
            boxes.append(self._box(constant(row), self.length, fetched))
            yield shuffle
        yield elected(boxes)

    def _cut(self, row: ir.Expr, number: ir.Expr) -> Iterator[Code]:
        """Halve the part in which the absent rows start. The other half is one box each time.

        A register holds each decision, since TVM's simplifier takes minutes over a chain of names.
        """
        length, start, step = self.length, row, self.load.run_step
        while length := length // 2:
            held, next_start = local("is_kept", "bool"), tirx.Var("start", "int32")
            yield tirx.AllocBuffer(held), assign(held, self._is_present(start + length))
            is_kept = held[0]
            source = tirx.Select(is_kept, number + (start - row) * step, MAX_EXTENT)
            yield self._box(tirx.Select(is_kept, start, start + length), length, source)
            yield tirx.Bind(next_start, tirx.Select(is_kept, start + length, start))
            start = next_start
        yield self._box(start, 1, number + (start - row) * step)

    def _box(self, row: ir.Expr, length: int, number: ir.Expr) -> Code:
        """Load so many rows of the tile from `row` on, and of the tensor from `number` on."""
        block, step = (length, self.tensor_map.columns), self.load.run_step if length > 1 else 1
        box = replace(self.tensor_map.box, block=block, element_strides=(step, 1))
        return self.copy(row, replace(self.tensor_map, rows=length, box=box).call(), number)

    def _is_present(self, row: ir.Expr) -> ir.Expr:
        return at_element(self.load.present, self.first_row + row, constant(0))

    def _number(self, row: ir.Expr) -> ir.Expr:
        """Unlike a single row, a run may start below zero and reach into the tensor."""
        number = at_element(self.load.rows, self.first_row + row, constant(0))
        within = tirx.min(tirx.max(number, -TMA.max_box), MAX_EXTENT)
        return tirx.Select(self._is_present(row), within, MAX_EXTENT)
