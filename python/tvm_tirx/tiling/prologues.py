"""Compute an operand from its stored integers, in registers."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from math import gcd

from tvm import ir, tirx

from ..ir import Code, constant, substitute
from ..problem import Prologue, Scale
from ..tile_ir.ops import Dot, elementwise, new_tile, tile_like
from .copy_kinds import elements_of_a, packed_like, read_in
from .side_inputs import Window
from .weights import weight_of

type Columns = Mapping[ir.Var, list[tirx.Buffer]]  # each one's values, for equal parts of a window

_PIECE_DEPTH = 128


@dataclass(frozen=True, eq=False)
class WeightDecoder:
    """Writes a prologue into a K loop whose `first` window is given. `ragged` ones overhang K."""

    prologue: Prologue
    first: Window
    ragged: bool
    tensor_memory: bool

    @cached_property
    def _ahead(self) -> Columns:
        """The scales and offsets are fetched a step ahead, to hide the latency."""

        def columns(var: ir.Var, scale: Scale) -> list[tirx.Buffer]:
            count = self.first.depth // gcd(self.first.depth, scale.block)
            return [new_tile(var.name, self.first.row_count, 1, var.ty.dtype) for _ in range(count)]

        return {var: columns(var, scale) for var, scale in self.prologue.groups.items()}

    def start(self) -> Code:
        tiles = (tile for columns in self._ahead.values() for tile in columns)
        return map(tirx.AllocBuffer, tiles), self._fetch(self.first)

    def dots(self, dot: Dot, window: Window, following: Window) -> Iterator[Code]:
        """`dot` has the stored integers as A. A wgmma runs while the next piece is computed."""
        groups = {var: list(map(tile_like, columns)) for var, columns in self._ahead.items()}
        for var, columns in groups.items():
            yield list(map(_copy, self._ahead[var], columns))
        yield self._fetch(following)
        depth = window.depth if self.tensor_memory else gcd(window.depth, _PIECE_DEPTH)
        for first in range(0, window.depth, depth):
            tile = packed_like(dot, depth)
            yield read_in(tile, partial(self._weight, dot, groups, window, first), "plain")
            adds = True if first else dot.accumulate
            yield Dot(dot.result, tile, dot.b, adds, False, dot.transpose_b, first_k=first)

    def _weight(
        self, dot: Dot, groups: Columns, window: Window, first: int, i: ir.Expr, j: ir.Expr
    ) -> ir.Expr:
        prologue, k = self.prologue, first + j
        values = {var: _pick(columns, i, k, window.depth) for var, columns in groups.items()}
        values[prologue.element] = elements_of_a(dot)(i, k // prologue.packing)
        values[prologue.place] = constant(j % prologue.packing, "int64")
        where = {**window.batch, window.rows: window.first_row + i}
        values |= {axis.var: constant(index, "int64") for axis, index in where.items()}
        value = substitute(weight_of(prologue, str(dot.b.dtype)), values)
        # Beyond K the other operand is zero, but the prologue might make a NaN of zeros.
        zero = tirx.const(0, dot.b.dtype)
        return tirx.Select(window.has(k), value, zero) if self.ragged else value

    def _fetch(self, window: Window) -> Code:
        def fetch(tile: tirx.Buffer, scale: Scale, k: int) -> Code:
            return elementwise(tile, lambda i, _: window.scale_at(scale, i, k))

        return [
            fetch(tile, self.prologue.groups[var], number * window.depth // len(columns))
            for var, columns in self._ahead.items()
            for number, tile in enumerate(columns)
        ]


def _copy(source: tirx.Buffer, tile: tirx.Buffer) -> Code:
    return tirx.AllocBuffer(tile), elementwise(tile, lambda i, j: source[i, j])


def _pick(columns: list[tirx.Buffer], i: ir.Expr, j: ir.Expr, depth: int) -> ir.Expr:
    value = columns[-1][i, 0]
    for number in reversed(range(len(columns) - 1)):
        value = tirx.Select(j < (number + 1) * depth // len(columns), columns[number][i, 0], value)
    return value
