"""On Hopper, compute a deep A in pieces, so that a wgmma runs while threads compute the next.

a: packed[64, 256] = decode(q[i, j])       a0: packed[64, 128] = decode(q[i, j])
total += dot(a, b)                         total += dot(a0, b)
                                           a1: packed[64, 128] = decode(q[i, 128 + j])
                                           total += dot(a1, b, first_k=128)
"""

from collections.abc import Iterator
from dataclasses import replace
from math import gcd

from tvm import tirx

from ...backend.cuda.warps import has_tensor_memory
from ...ir import Code, map_blocks, seq, statements, substitute
from ...tile_ir.ops import (
    Dot,
    Elementwise,
    TileOp,
    as_tile_op,
    is_decoded,
    shape,
    tile_like,
    tiles_in,
)
from ...tile_ir.program import Program, Uses

_PIECE_DEPTH, _LEAST_DEPTH = 128, 32


def pack_in_pieces(program: Program, arch: str) -> tirx.Stmt:
    if has_tensor_memory(arch):
        return program.body
    uses = Uses(program.body)
    steps = (op for op in uses.ops if isinstance(op, Elementwise) and is_decoded(op))
    alone = ((op, uses.readers[op.tile][0]) for op in steps if len(uses.readers[op.tile]) == 1)
    deep = {op.tile for op, dot in alone if shape(op.tile)[1] > _PIECE_DEPTH or _halves(op, dot)}
    return seq(_cut(program.body, deep)) if deep else program.body


def _halves(step: Elementwise, dot: TileOp) -> bool:
    """Whether it decodes integers for a running sum, and is deep enough for two pieces."""
    from_codes = any("int" in str(tile.dtype) for tile in tiles_in(step.value))
    adds = isinstance(dot, Dot) and not dot.overwrites
    return from_codes and adds and shape(step.tile)[1] % (2 * _LEAST_DEPTH) == 0


def _cut(block: tirx.Stmt, deep: set[tirx.Buffer]) -> list[tirx.Stmt]:
    """Where a deep tile's allocation, its step and its dot stand together."""
    code: list[tirx.Stmt] = []
    for stmt in statements(block):
        dot, step = as_tile_op(stmt), code and as_tile_op(code[-1])
        if isinstance(dot, Dot) and isinstance(step, Elementwise) and {dot.a} & {step.tile} & deep:
            code[-2:] = statements(_pieces(step, dot, code[-2].annotations))
        else:
            code.append(stmt if dot else map_blocks(stmt, lambda body: _cut(body, deep)))
    return code


def _pieces(step: Elementwise, dot: Dot, notes: dict[str, object]) -> Iterator[Code]:
    rows, depth = shape(dot.a)
    for first in range(
        0, depth, size := gcd(depth if depth > _PIECE_DEPTH else depth // 2, _PIECE_DEPTH)
    ):
        piece = tile_like(dot.a, (rows, size), scope="packed")
        value = substitute(step.value, {step.column: step.column + first})
        yield tirx.AllocBuffer(piece, notes), replace(step, tile=piece, value=value)
        adds, filled = True if first else dot.accumulate, min(max(dot.short_depth - first, 0), size)
        yield replace(dot, a=piece, accumulate=adds, short_depth=filled, first_k=first)
