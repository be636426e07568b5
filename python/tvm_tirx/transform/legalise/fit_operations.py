"""Spell each dot and reduction with those that the hardware has, padding and transposing tiles.

c: [40, 20] = dot(a: [40, 24], b: [24, 20])    becomes, on Hopper,
partial: [64, 32] = dot(a padded to [64, 32], b padded to [32, 32]); c = partial[:40, :20]
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from tvm import ir, tirx
from tvm_ffi import structural_equal

from ...backend.cuda.warps import mma_rows
from ...ir import Code, collect, map_blocks, seq, simplify, statements
from ...tile_ir.copies import is_matrix, steps_of
from ...tile_ir.mma import MmaScheme, mma_verdict
from ...tile_ir.ops import (
    Dot,
    Load,
    Reduce,
    TileOp,
    as_tile_op,
    elementwise,
    mistake,
    shape,
    tile_like,
    tile_ops,
    written_tile,
)
from ...tile_ir.program import Program, map_ops, mapped_tensors
from .promote_sums import through_partial

WIDTH_OF_EVERY_MMA = 16


def fit_operations(program: Program, arch: str) -> tirx.Stmt:
    def fit(op: TileOp) -> Code:
        if isinstance(op, Dot) and not op.side_inputs:
            return _fit_dot(op, arch)
        return _by_rows(op) if isinstance(op, Reduce) and op.axis == 0 else op

    return map_ops(program.body, fit)


def trim_dots(program: Program, arch: str) -> tirx.Stmt:
    """Mark where both operands of a dot overhang the end of K, so that it skips their zeros."""
    mapped = mapped_tensors(program.body)

    def trim(block: tirx.Stmt) -> Iterator[Code]:
        loads: dict[tirx.Buffer, Load] = {}
        for stmt in statements(block):
            op = as_tile_op(stmt)
            if isinstance(op, Dot) and {op.a, op.b} <= loads.keys():
                a = _overhang(loads[op.a], op.transpose_a, op.depth)
                b = _overhang(loads[op.b], not op.transpose_b, op.depth)
                if a and b and structural_equal(a, b):
                    stmt = replace(op, short=a[0], short_depth=a[1]).statement()
            for changed in tile_ops(stmt):
                loads.pop(written_tile(changed), None)
            if isinstance(op, Load) and op.tensor not in mapped:
                loads[op.tile] = op
            yield stmt if op else map_blocks(stmt, trim)

    return seq(trim(program.body))


def _overhang(load: Load, k_first: bool, depth: int) -> tuple[ir.Expr, int] | None:
    """When the operand's tile is zero from some step of K on, and that step."""
    if load.box.padding != "zero" or steps_of(load)[-1] != 1:
        return None
    if k_first and not is_matrix(load):
        return None
    axis = -2 if k_first else -1
    extent, start, size = load.tensor.shape[axis], load.origin[axis], shape(load.tile)[axis]
    if not isinstance(extent, tirx.IntImm) or collect(start, ir.TensorLoad):
        return None
    rest = extent.value % size
    is_last = simplify(start >= extent.value - rest)
    return (is_last, rest * depth // size) if rest else None


def _by_rows(op: Reduce) -> Iterator[Code]:
    rows, columns = shape(op.source)
    turned, reduced = tile_like(op.source, (columns, rows)), tile_like(op.tile, (columns, 1))
    yield tirx.AllocBuffer(turned), elementwise(turned, lambda i, j: op.source[j, i])
    yield tirx.AllocBuffer(reduced), Reduce(reduced, turned, op.combine, axis=1)
    yield elementwise(op.tile, lambda _, j: reduced[j, 0])


def _fit_dot(dot: Dot, arch: str) -> Iterator[Code]:
    rows, columns = shape(dot.result)
    width, transpose_a, transpose_b, unit = _nearest_mma(dot, arch)
    height, depth = round_up(rows, mma_rows(arch)), round_up(dot.depth, unit)
    make_a, a = _operand(dot.a, dot.transpose_a, transpose_a, (height, depth))
    make_b, b = _operand(dot.b, dot.transpose_b, transpose_b, (depth, width))
    fitted = replace(dot, a=a, b=b, transpose_a=transpose_a, transpose_b=transpose_b)
    yield make_a, make_b
    yield fitted if (height, width) == (rows, columns) else through_partial(fitted, (height, width))


def _nearest_mma(dot: Dot, arch: str) -> tuple[int, bool, bool, int]:
    """The width, the transposes and the depth of the MMA that needs the fewest copies."""
    columns, scheme = shape(dot.result)[1], MmaScheme(str(dot.result.dtype))
    for transpose_a, transpose_b, width in product(
        (dot.transpose_a, False),
        (dot.transpose_b, True),
        (columns, round_up(columns, WIDTH_OF_EVERY_MMA)),
    ):
        dtypes, majors = (str(dot.a.dtype), str(dot.b.dtype)), (transpose_a, not transpose_b)
        depth, refusal = mma_verdict(arch, scheme, dtypes, majors, width)
        if not refusal:
            return width, transpose_a, transpose_b, depth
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


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
