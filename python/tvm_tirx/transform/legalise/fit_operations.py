"""Spell each dot and reduction with those that the hardware has, padding and transposing tiles."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from tvm import ir, tirx

from ...backend.cuda import hardware
from ...backend.cuda.instruction import check_mma
from ...backend.cuda.warps import mma_rows
from ...errors import DescriptorError
from ...ir import Code
from ...tile_ir.ops import Dot, Reduce, TileOp, elementwise, mistake, shape, tile_like
from ...tile_ir.program import Program, map_ops

_WIDTH_OF_EVERY_MMA = 16


def fit_operations(program: Program, arch: str) -> tirx.Stmt:
    def fit(op: TileOp) -> Code:
        if isinstance(op, Dot) and not op.side_inputs:
            return _fit_dot(op, arch)
        return _by_rows(op) if isinstance(op, Reduce) and op.axis == 0 else op

    return map_ops(program.body, fit)


def _by_rows(op: Reduce) -> Iterator[Code]:
    rows, columns = shape(op.source)
    turned, reduced = tile_like(op.source, (columns, rows)), tile_like(op.tile, (columns, 1))
    yield tirx.AllocBuffer(turned), elementwise(turned, lambda i, j: op.source[j, i])
    yield tirx.AllocBuffer(reduced), Reduce(reduced, turned, op.combine, axis=1)
    yield elementwise(op.tile, lambda _, j: reduced[j, 0])


def _fit_dot(dot: Dot, arch: str) -> Iterator[Code]:
    rows, columns = shape(dot.result)
    width, transpose_a, transpose_b, unit = _nearest_mma(dot, arch)
    height, depth = _round_up(rows, mma_rows(arch)), _round_up(dot.depth, unit)
    make_a, a = _operand(dot.a, dot.transpose_a, transpose_a, (height, depth))
    make_b, b = _operand(dot.b, dot.transpose_b, transpose_b, (depth, width))
    fitted = replace(dot, a=a, b=b, transpose_a=transpose_a, transpose_b=transpose_b)
    yield make_a, make_b
    yield fitted if (height, width) == (rows, columns) else through_partial(fitted, (height, width))


def through_partial(dot: Dot, size: tuple[int, int]) -> Iterator[Code]:
    """The dot into a fresh tile of that size, which threads then add to its result."""
    partial = tile_like(dot.result, size)

    def updated(i: ir.Var, j: ir.Var) -> ir.Expr:
        if dot.overwrites:
            return partial[i, j]
        return tirx.if_then_else(dot.accumulate, dot.result[i, j] + partial[i, j], partial[i, j])

    yield tirx.AllocBuffer(partial), replace(dot, result=partial, accumulate=False)
    yield elementwise(dot.result, updated)


def _nearest_mma(dot: Dot, arch: str) -> tuple[int, bool, bool, int]:
    """The width, the transposes and the depth of the MMA that needs the fewest copies."""
    columns, dtypes = (
        shape(dot.result)[1],
        (str(dot.result.dtype), str(dot.a.dtype), str(dot.b.dtype)),
    )
    for transpose_a, transpose_b, width in product(
        (dot.transpose_a, False),
        (dot.transpose_b, True),
        (columns, _round_up(columns, _WIDTH_OF_EVERY_MMA)),
    ):
        try:
            check_mma(arch, dtypes, (transpose_a, not transpose_b), width)
            return width, transpose_a, transpose_b, hardware.mma_depth(arch, *dtypes[1:])
        except DescriptorError as error:
            refusal = error
    raise mistake(dot.result, f"{arch} has no MMA for this dot: {refusal}")


def _operand(
    tile: tirx.Buffer, transposed: bool, to_transpose: bool, size: tuple[int, int]
) -> tuple[Code, tirx.Buffer]:
    """The operand as a matrix of that size, filled out with zeros."""
    size = size[::-1] if to_transpose else size
    if (size, to_transpose) == (shape(tile), transposed):
        return None, tile
    fitted, (rows, columns) = tile_like(tile, size), shape(tile)

    def element(i: ir.Var, j: ir.Var) -> ir.Expr:
        i, j = (i, j) if transposed == to_transpose else (j, i)
        return tirx.if_then_else(
            tirx.all(i < rows, j < columns), tile[i, j], tirx.const(0, tile.dtype)
        )

    return (tirx.AllocBuffer(fitted), elementwise(fitted, element)), fitted


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
