"""Let the first dot into a tile of zeros overwrite it, so that only dots ever write the tile.

    total = 0
    for k in range(n): total = dot(a, b, total)                    becomes
    for k in range(n): total = dot(a, b, total if k > 0 else 0)

The sum can then stay in tensor memory. Where `n` may be 0, later readers get `total if n else 0`.
A sum in registers keeps its zeros if a branch reads it, as that choice would be held beside it.
"""

from collections.abc import Iterator
from dataclasses import replace

from tvm import tirx

from ...backend.cuda.warps import has_tensor_memory
from ...ir import (
    Code,
    collect,
    map_blocks,
    proves,
    seq,
    simplify,
    statements,
    substitute,
    variables,
)
from ...tile_ir.ops import (
    Dot,
    Elementwise,
    SumSplits,
    as_tile_op,
    elementwise,
    is_zeros,
    tile_like,
    tile_ops,
    written_tile,
)
from ...tile_ir.program import Program
from ...tile_ir.tensors import all_of


def start_sums(program: Program, arch: str) -> tirx.Stmt:
    return seq(_start(program.body, not has_tensor_memory(arch)))


def _start(block: tirx.Stmt, in_registers: bool) -> Iterator[Code]:
    rest = statements(block)
    own = {stmt.buffer for stmt in rest if isinstance(stmt, tirx.AllocBuffer)}
    while rest:
        stmt = rest.pop(0)
        op = as_tile_op(stmt)
        zeroed = op.tile if isinstance(op, Elementwise) and is_zeros(op) else None
        if zeroed in own and (started := _without_zeros(rest, zeroed, in_registers)):
            rest = started
        else:
            yield stmt if op else map_blocks(stmt, lambda body: _start(body, in_registers))


def _without_zeros(
    rest: list[tirx.Stmt], total: tirx.Buffer, in_registers: bool
) -> list[tirx.Stmt] | None:
    loops: list[tirx.For] = []
    place = _first_use(rest, total)
    if place is None or (first := _overwriting(rest[place], total, loops)) is None:
        return None
    before, after = rest[:place], rest[place + 1 :]
    runs = simplify(all_of([loop.extent > 0 for loop in loops]))
    if proves(runs):
        return statements([before, first, after])
    inner = {stmt.var for stmt in collect(first, tirx.Bind)} | {loop.loop_var for loop in loops}
    if inner & variables(runs) or total in set(map(written_tile, tile_ops(seq(after)))):
        return None
    summed, zero = tile_like(total), tirx.const(0, total.dtype)
    or_zero = elementwise(summed, lambda i, j: tirx.Select(runs, total[i, j], zero))
    # The splits of K all run or none does, and they exchange the sums themselves.
    readers = [seq() if isinstance(as_tile_op(stmt), SumSplits) else stmt for stmt in after]
    read = _first_use(readers, total) or 0
    if in_registers and any(isinstance(stmt, tirx.IfThenElse) for stmt in after[read : read + 1]):
        return None
    later = substitute(seq(after[read:]), {total: summed})
    return statements([before, first, after[:read], tirx.AllocBuffer(summed), or_zero, later])


def _first_use(block: list[tirx.Stmt], tile: tirx.Buffer) -> int | None:
    return next((i for i, stmt in enumerate(block) if tile in variables(stmt)), None)


def _overwriting(stmt: tirx.Stmt, total: tirx.Buffer, loops: list[tirx.For]) -> tirx.Stmt | None:
    """`stmt`, if its first use of `total` is a dot that adds, with that dot starting the sum."""
    op = as_tile_op(stmt)
    if isinstance(op, Dot) and proves(op.accumulate) and total not in {op.a, op.b}:
        started = tirx.any(tirx.const(False), *(loop.loop_var > 0 for loop in loops))
        return replace(op, accumulate=simplify(started)).statement()
    if op or not isinstance(stmt, tirx.For):
        return None
    loops.append(stmt)
    body = statements(stmt.body)
    place = _first_use(body, total)
    if place is None or (first := _overwriting(body[place], total, loops)) is None:
        return None
    return map_blocks(stmt, lambda _: [body[:place], first, body[place + 1 :]])
