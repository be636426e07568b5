"""Give each value a tile of its own, where a block overwrites a tile that it allocated.

x = load(X, ...); x = x * 2          becomes          x = load(X, ...); x1 = x * 2
"""

from collections.abc import Iterator
from dataclasses import replace

from tvm import tirx

from ...ir import Code, map_blocks, seq, statements, substitute, variables
from ...tile_ir.ops import (
    Dot,
    Elementwise,
    Load,
    Reduce,
    TileOp,
    as_tile_op,
    is_tile,
    tile_like,
    written_tile,
)
from ...tile_ir.program import Program


def separate_values(program: Program, arch: str) -> tirx.Stmt:
    return seq(_separate(program.body))


def _separate(block: tirx.Stmt) -> Iterator[Code]:
    """Each allocation moves down to the first statement that needs it."""
    unused: set[tirx.Buffer] = set()
    current: dict[tirx.Buffer, tirx.Buffer] = {}
    for stmt in statements(block):
        if isinstance(stmt, tirx.AllocBuffer) and is_tile(stmt.buffer):
            unused.add(stmt.buffer)
            current[stmt.buffer] = stmt.buffer
            continue
        op, first_used = as_tile_op(stmt), unused & variables(stmt)
        target = written_tile(op) if op and _overwrites(op) else None
        yield [tirx.AllocBuffer(tile) for tile in current if tile in first_used]
        stmt = substitute(stmt, current)
        if target in current and target not in unused:
            current[target] = tile_like(target)
            yield tirx.AllocBuffer(current[target]), _into(stmt, current[target])
        else:
            yield stmt if op else map_blocks(stmt, _separate)
        unused -= first_used


def _overwrites(op: TileOp) -> bool:
    return op.overwrites if isinstance(op, Dot) else isinstance(op, Load | Elementwise | Reduce)


def _into(stmt: tirx.Stmt, tile: tirx.Buffer) -> tirx.Stmt:
    op = as_tile_op(stmt)
    assert op is not None
    return replace(op, **{"result" if isinstance(op, Dot) else "tile": tile}).statement()
