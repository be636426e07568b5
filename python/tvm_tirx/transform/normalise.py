"""Check a user's tile program, and bring its loops and scalars to the form that passes expect.

for m in parallel(1, 9):               becomes      for m, unit in parallel(8, 1):
    row = m * 64                                        for k in range(4):
    for k in range(0, 256, 64):                             load(a, A, ((1 + m) * 64, k * 64))
        load(a, A, (row, k))
"""

from dataclasses import replace
from functools import partial

import tvm_ffi
from tvm import ir, tirx

from ..errors import ScheduleError
from ..ir import Code, collect, constant, map_blocks, proves, seq, statements, substitute, variables
from ..ir.loops import counted
from ..tile_ir.hazards import accesses
from ..tile_ir.ops import (
    Load,
    Store,
    as_tile_op,
    is_tile,
    mistake,
    tile_ops,
    written_tiles,
)
from ..tile_ir.program import Program, mapped_tensors
from ..tile_ir.scalars import is_scalar_statement, resolve_scalars
from ..tile_ir.tensors import saturated
from .find_blocks import find_blocks
from .remove_jumps import remove_jumps


def is_tile_program(func: tirx.PrimFunc) -> bool:
    return any(stmt.buffer.scope() == "tile" for stmt in collect(func.body, tirx.AllocBuffer))


def normalise(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Views and assertions, then parallel loops from zero: batches, rows of tiles, and columns."""
    top, mapped = statements(resolve_scalars(func.body)), mapped_tensors(func.body)
    views = [s for s in top if isinstance(s, tirx.DeclBuffer) and s.buffer not in mapped]
    views += [stmt for stmt in top if isinstance(stmt, tirx.AssertStmt)]
    body, grid = seq(stmt for stmt in top if stmt not in views), []
    while _is_parallel(loop := statements(body)[-1] if statements(body) else body):
        index, before = tirx.Var(loop.loop_var.name, "int32"), statements(body)[:-1]
        _check_repeatable(before, loop)
        grid.append(_parallel(index, _at_least_zero(loop.extent, func)))
        body = seq(
            before,
            substitute(loop.body, {loop.loop_var: loop.min + index.astype(loop.loop_var.ty)}),
        )
        if {outer.loop_var for outer in grid} & variables([loop.min, loop.extent]):
            raise _at(loop, "a parallel loop's range may not depend on an outer one; use a branch")
    body = with_saturated_origins(seq(_plain_block(resolve_scalars(remove_jumps(body)))))
    if not any(isinstance(op, Store) for op in tile_ops(body)):
        raise ScheduleError("the tile program stores nothing")
    grid += [_parallel(tirx.Var("unit", "int32"), 1) for _ in range(len(grid), 2)]
    program = Program(func, views, grid, body)
    _check_scalars(body, program.stored_by(body))
    return replace(program, body=find_blocks(program)).to_func()


def with_saturated_origins(body: tirx.Stmt) -> tirx.Stmt:
    """A 64-bit origin far beyond a tensor must not wrap round into it."""

    def saturate(stmt: tirx.Evaluate) -> tirx.Stmt:
        if not isinstance(op := as_tile_op(stmt), Load | Store):
            return stmt
        origin = tuple(map(saturated, op.origin))
        return tirx.Evaluate(replace(op, origin=origin).call(), stmt.span)

    return tvm_ffi.structural_map(body, (tirx.Evaluate, saturate))


def _is_parallel(stmt: tirx.Stmt) -> bool:
    return isinstance(stmt, tirx.For) and stmt.kind == tirx.ForKind.PARALLEL and stmt.step is None


def _at_least_zero(extent: ir.Expr, func: tirx.PrimFunc) -> ir.Expr:
    """The product of two negative extents would count work items."""
    sizes = variables([x.shape for x in func.params if tirx.is_buffer_var(x)])
    least = substitute(extent, {size: tirx.max(size, 0) for size in sizes})
    return extent if proves(least >= 0) else tirx.max(extent, 0)


def _parallel(index: tirx.Var, extent: object) -> tirx.For:
    return tirx.For(index, 0, constant(extent), tirx.ForKind.PARALLEL, seq())


def _check_repeatable(before: list[tirx.Stmt], loop: tirx.For) -> None:
    """What stands before a parallel loop moves into it, and so runs for each of its items."""
    made = {
        s.var if isinstance(s, tirx.Bind) else s.buffer
        for s in collect(before, (tirx.Bind, tirx.AllocBuffer))
    }
    changed = {store.buffer for store in collect(loop, tirx.BufferStore)}
    changed |= {tile for op in tile_ops(loop) for tile in written_tiles(op)}
    if any(isinstance(op, Store) for op in tile_ops(seq(before))):
        raise _at(loop, "one kernel has one nest of parallel loops, with all its stores inside")
    if shared := made & changed:
        raise _at(loop, f"the items of a parallel loop all assign {shared.pop().name}; use `range`")
    if made & variables([loop.min, loop.extent]) or collect(loop.extent, ir.TensorLoad):
        raise _at(
            loop,
            "a parallel loop's extent must be known at launch, so it may not read a tensor; "
            "loop up to a bound, and branch inside",
        )


def _plain_block(block: tirx.Stmt) -> list[Code]:
    """The block with each loop counting in ones."""
    plain: list[Code] = []
    for stmt in statements(block):
        makes_tile = isinstance(stmt, tirx.AllocBuffer) and is_tile(stmt.buffer)
        if makes_tile or as_tile_op(stmt) or is_scalar_statement(stmt):
            plain.append(stmt)
        elif isinstance(stmt, tirx.IfThenElse | tirx.While):
            plain.append(map_blocks(stmt, _plain_block))
        elif isinstance(stmt, tirx.For) and stmt.kind in _SEQUENTIAL:
            plain.append(in_ones(map_blocks(stmt, _plain_block)))
        else:
            raise _at(
                stmt,
                "inside its parallel loops a tile program may have only tile operations, scalars, "
                f"`range` and `while` loops and branches; `tile.store` writes even one element. "
                f"It has:\n{stmt}",
            )
    return plain


_SEQUENTIAL = tirx.ForKind.SERIAL, tirx.ForKind.UNROLLED


def in_ones(loop: tirx.For) -> tirx.Stmt:
    """The loop as a serial one that counts from zero."""
    if isinstance(loop.step, tirx.IntImm) and loop.step.value == 0:
        raise _at(loop, "a loop's step may not be zero")
    head = loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL
    return resolve_scalars(counted(tirx.For(*head, loop.body, step=loop.step), "int32"))


def _check_scalars(block: tirx.Stmt, outputs: set[tirx.Buffer]) -> Code:
    """Refuse a scalar that is read from an output, since each warp does that in its own time."""
    for stmt in statements(block):
        if op := as_tile_op(stmt):
            read = variables(op.origin if isinstance(op, Load | Store) else [])
        else:
            head = map_blocks(stmt, partial(_check_scalars, outputs=outputs))
            read = {access.tensor for access in accesses(head)}
        if racing := outputs & read:
            raise _at(
                stmt,
                f"{racing.pop().name} is stored to, so it cannot give a scalar, which each warp "
                "reads in its own time; load a tile instead",
            )
    return None


def _at(stmt: tirx.Stmt, reason: str) -> ScheduleError:
    """An error at the statement's line, or else at that of its first tile."""
    tiles = [var for var in collect(stmt, ir.Var) if is_tile(var) and var.span]
    return mistake(stmt if stmt.span or not tiles else tiles[0], reason)
