"""Reads what a thread needs of shared memory to decode one subtile, each element once.

A thread's columns are `64 * subtile + 8 * run + 2 * quad + half`. For each run and half, what
depends on the column alone is tabulated, and so is found to be constant or to step with the others:

    codes[i, j // 32 * 4 + j % 8 // 2] >> (j % 32 // 8 + j % 2 * 4) * 4

becomes, for run 5 and the upper half, `codes[i, 8 * subtile + 4 + quad] >> 20`. Four runs share
that word, and `ldmatrix` reads such words four at a time.
"""

from collections.abc import Iterator, Sequence
from itertools import batched, groupby
from typing import Any

import numpy as np
import tvm_ffi
from tvm import ir, tirx

from ...backend.cuda.warps import STRIP_ROWS
from ...ir import (
    Code,
    collect,
    constant,
    dtype_of,
    local,
    ptx,
    simplify,
    substitute,
    unrolled,
    variables,
)
from ...ir.numeric import evaluate
from ...tile_ir.ops import Elementwise, is_tile, shape
from .elements import ElementReader
from .memory import from_bits, read_shared
from .shared_addresses import SharedAddresses
from .subtile import Subtile

_QUADS, _RUN = 4, 8  # the lanes that share a row, and the columns of which each holds a pair
_MOST_INDEX = 2**20


class SharedReads:
    """`formula` gives the step's value in `op.row`, which is a thread's `lower` row or not."""

    def __init__(self, op: Elementwise, elements: ElementReader, subtile: Subtile) -> None:
        self.op, self.elements, self.subtile = op, elements, subtile
        self.lane = elements.cores.kernel.lane
        self.lower, self._quad = tirx.Var("lower", "int32"), tirx.Var("quad", "int32")
        self._addresses = SharedAddresses(elements, subtile, self.lower)
        self._held: dict[tvm_ffi.StructuralKey, tirx.Buffer] = {}
        self._tables: dict[ir.Var, tuple[ir.Expr, np.ndarray]] = {}
        self._value = tvm_ffi.structural_mutate(op.value, [(ir.Expr, self._tabulated)])

    def formula(self, run: int, half: int) -> ir.Expr:
        places = {var: self._at(*table, run, half) for var, table in self._tables.items()}
        value = tvm_ffi.structural_map(
            substitute(self._value, places), (ir.TensorLoad, self._from_register)
        )
        return substitute(value, {self._quad: self.lane & _QUADS - 1})

    def row(self, lower: ir.Expr) -> ir.Expr:
        return self.subtile.place(self.lane, lower * 2)[0]

    def code(self) -> Iterator[Code]:
        """The reads of all formulas so far."""
        loads = {held: key.key for key, held in self._held.items()}
        yield map(tirx.AllocBuffer, list(loads))
        matrices = [held for held, load in loads.items() if self._of_matrices(load) is not None]
        for _, of_tile in groupby(matrices, lambda held: tvm_ffi.StructuralKey(loads[held].source)):
            for run in batched(of_tile, 2):
                yield self._read_matrices(run, self._of_matrices(*map(loads.__getitem__, run)))
        yield [self._read(held, load) for held, load in loads.items() if held not in set(matrices)]

    def _tabulated(self, expr: ir.Expr, mutator: Any) -> ir.Expr:
        """A variable in place of each integer that follows from the column."""
        column = self.op.column
        if not ir.is_prim_expr(expr) or variables(expr) != {column}:
            return mutator.default_mutate(expr)
        first, width = self.subtile.column, self.subtile.width
        is_known = isinstance(first, tirx.IntImm)
        starts = [int(first)] if is_known else range(0, shape(self.op.tile)[1] - width + 1, width)
        columns = np.add.outer(starts, np.arange(width)).reshape(len(starts), -1, _QUADS, 2)
        table = evaluate(expr, lambda x: columns if x.same_as(column) else None)
        is_index = dtype_of(expr) in ("int32", "int64") and table is not None
        if not is_index or np.abs(table).max() > _MOST_INDEX:
            return mutator.default_mutate(expr)
        self._tables[var := ir.Var("place", expr.ty)] = expr, table
        return var

    def _at(self, expr: ir.Expr, table: np.ndarray, run: int, half: int) -> ir.Expr:
        """One expression for all runs and halves that have the same values."""
        values, dtype = table[:, run, :, half], dtype_of(expr)  # by subtile and quad
        first, (subtiles, quads) = int(values[0, 0]), np.indices(values.shape)
        by_subtile, by_quad = int(values[1 % len(values), 0]) - first, int(values[0, 1]) - first
        if np.array_equal(values, first + by_subtile * subtiles + by_quad * quads):
            number = self.subtile.column // self.subtile.width
            moving = number * by_subtile + self._quad * by_quad
            return constant(simplify(moving), dtype) + constant(first, dtype)
        run, half = np.argwhere((table == values[:, None, :, None]).all((0, 2)))[0].tolist()
        quad = self._quad if np.ptp(values, 1).any() else 0
        return substitute(
            expr, {self.op.column: self.subtile.column + (run * _RUN + quad * 2 + half)}
        )

    def _from_register(self, load: ir.TensorLoad) -> ir.Expr:
        tile, indices = load.source, list(load.indices)
        later = {let.var for let in collect(self.op.value, tirx.Let)} & variables(indices)
        is_shared = is_tile(tile) and tile.scope() == "shared"
        if not is_shared or later or collect(indices, ir.TensorLoad):
            return load
        if (key := tvm_ffi.StructuralKey(load)) not in self._held:
            self._held[key] = local("held", f"uint{max(tile.dtype.bits, 8)}", 2)
        return from_bits(self._held[key][self.lower], tile.dtype)

    def _of_matrices(self, *loads: ir.TensorLoad) -> ir.TensorLoad | None:
        """What each lane names to `ldmatrix`, if the lanes of a row read aligned runs of words."""
        tile, lane, words = loads[0].source, self.lane, {self._quad: self.lane & _QUADS - 1}
        is_own = all(x.indices[0].same_as(self.op.row) for x in loads)
        if not (is_own and tile.dtype.bits == 32 and self._addresses.layout(tile).atom):
            return None
        starts = [substitute(x.indices[1], {self._quad: constant(0)}) for x in loads]
        for load, start in zip(loads, starts, strict=True):
            is_run = tirx.EQ(substitute(load.indices[1], words), start + words[self._quad])
            if not np.all(self._addresses.values(tirx.all(is_run, start % _QUADS == 0))):
                return None
        row = self.subtile.layout.first_row(self.subtile.strip) + (lane & STRIP_ROWS - 1)
        named = tile[row, tirx.Select(lane < STRIP_ROWS, starts[0], starts[-1])]
        return named if self._addresses.is_inside(named) else None

    def _read_matrices(self, held: Sequence[tirx.Buffer], named: ir.TensorLoad) -> Code:
        """Each eight lanes give the rows of one matrix (PTX ISA, "ldmatrix")."""
        words = [x[lower] for x in held for lower in (0, 1)]
        name = f"ldmatrix.sync.aligned.m8n8.x{len(words)}.shared.b16"
        return ptx(name, *words, self._addresses.of(named))

    def _read(self, held: tirx.Buffer, load: ir.TensorLoad) -> Code:
        place = {self.op.row: self.row(self.lower), self._quad: self.lane & _QUADS - 1}
        address = self._addresses.of(substitute(load, place))

        def read(lower: ir.Expr) -> Code:
            code, bits = read_shared(substitute(address, {self.lower: lower}), held.dtype)
            return code, tirx.BufferStore(held, bits, [lower])

        return unrolled(2, read, "lower")
