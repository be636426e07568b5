"""Check a hand-written tile program, and bring it to the form that the passes expect."""

from collections.abc import Iterator
from typing import NoReturn

from tvm import ir, tirx

from ..errors import ScheduleError
from ..ir import Code, collect, constant, map_blocks, proves, seq, statements, substitute, variables
from .ops import (
    Dot,
    Elementwise,
    Load,
    Store,
    SumSplits,
    TileOp,
    as_tile_op,
    is_tile,
    read_tiles,
    shape,
    tile_ops,
    written_tile,
)

_EVICTIONS = ("normal", "first", "last")


def is_tile_program(func: tirx.PrimFunc) -> bool:
    return any(stmt.buffer.scope() == "tile" for stmt in collect(func.body, tirx.AllocBuffer))


def normalise(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Views, then parallel loops from zero (batches, rows of tiles, columns), and no scalars."""
    top = statements(_inline_scalars(func.body))
    views = [stmt for stmt in top if isinstance(stmt, tirx.DeclBuffer)]
    body = seq(stmt for stmt in top if not isinstance(stmt, tirx.DeclBuffer))
    grid = []
    while isinstance(body, tirx.For) and body.kind == tirx.ForKind.PARALLEL:
        index = tirx.Var(body.loop_var.name, "int32")
        grid.append((index, constant(body.extent)))
        body = substitute(body.body, {body.loop_var: body.min + index.astype(body.loop_var.ty)})
    _check_block(body)
    _check_flow(list(tile_ops(body)))
    _check_reads_of_outputs(body, set())
    grid += [(tirx.Var("unit", "int32"), constant(1)) for _ in range(len(grid), 2)]
    for index, extent in reversed(grid):
        body = tirx.For(index, 0, extent, tirx.ForKind.PARALLEL, body)
    return func.with_body(seq(views, body))


def _inline_scalars(block: tirx.Stmt) -> Iterator[Code]:
    values: dict[ir.Var, ir.Expr] = {}
    for stmt in statements(block):
        stmt = substitute(stmt, values)
        if isinstance(stmt, tirx.Bind):
            values[stmt.var] = stmt.value
        else:
            yield map_blocks(stmt, _inline_scalars)


def _check_block(block: tirx.Stmt) -> Code:
    for stmt in statements(block):
        if op := as_tile_op(stmt):
            _check_op(op)
        elif isinstance(stmt, tirx.IfThenElse) or _is_plain_loop(stmt):
            map_blocks(stmt, _check_block)
        elif not (isinstance(stmt, tirx.AllocBuffer) and stmt.buffer.scope() == "tile"):
            _refuse(
                "inside its parallel loops it may have only tiles, their operations, `T.let` "
                f"scalars, `range` loops and branches, not:\n{stmt}"
            )
    return None


def _is_plain_loop(stmt: tirx.Stmt) -> bool:
    return isinstance(stmt, tirx.For) and stmt.kind == tirx.ForKind.SERIAL and stmt.step is None


def _check_op(op: TileOp) -> None:
    match op:
        case Load() | Store() if not 2 <= len(op.origin) == len(op.tensor.shape) <= 5:
            _refuse(f"{op.tensor.name} needs 2 to 5 dimensions, and an origin with one index each")
        case Load() if op.tile.dtype != op.tensor.dtype:
            _refuse(f"{op.tile.name} is {op.tile.dtype}, but {op.tensor.name} is {op.tensor.dtype}")
        case Load() if not proves(op.origin[-1] * op.tile.dtype.bits % 128 == 0):
            _refuse(f"TMA needs each load of {op.tensor.name} to start on a multiple of 16 bytes")
        case Load() if op.eviction not in _EVICTIONS:
            _refuse(f"eviction must be one of {_EVICTIONS}, not {op.eviction!r}")
        case Dot():
            rows, depth = shape(op.a)[:: -1 if op.transpose_a else 1]
            b_depth, columns = shape(op.b)[:: -1 if op.transpose_b else 1]
            if depth != b_depth or (rows, columns) != shape(op.result):
                _refuse(
                    f"a dot of {rows} x {depth} by {b_depth} x {columns} does not give "
                    f"{op.result.name}, which is {shape(op.result)}"
                )
        case Elementwise():
            for load in collect(op.value, ir.TensorLoad):
                if is_tile(load.source) and list(load.indices) != [op.row, op.column]:
                    _refuse(f"an elementwise step may read {load.source.name} only where it writes")
        case SumSplits():
            _refuse("only the compiler splits K")


def _check_flow(ops: list[TileOp]) -> None:
    dots = [op for op in ops if isinstance(op, Dot)]
    if not dots or not any(isinstance(op, Store) for op in ops):
        _refuse("it needs a dot and a store")
    operands = {tile for dot in dots for tile in (dot.a, dot.b)}
    written: set[tirx.Buffer | None] = set()
    for op in ops:
        for tile in read_tiles(op):
            if tile not in written:
                _refuse(f"{tile.name} is read before it is written")
        if isinstance(op, Dot) and op.result not in written and proves(op.accumulate):
            _refuse(f"the first dot into {op.result.name} has nothing to add to; use `k > 0`")
        tile = written_tile(op)
        held = tile is not None and tile not in operands and not isinstance(op, Load)
        if held and shape(tile) != shape(dots[0].result):
            _refuse(
                f"{tile.name} must have the shape of the dots' results, {shape(dots[0].result)}"
            )
        written.add(tile)


def _check_reads_of_outputs(block: tirx.Stmt, stored: set[tirx.Buffer]) -> Code:
    """A store completes at no set time, so nothing after it may read its tensor."""
    for stmt in statements(block):
        op = as_tile_op(stmt)
        if op is None and isinstance(stmt, tirx.For):
            stored.update(inner.tensor for inner in tile_ops(stmt) if isinstance(inner, Store))
        if op is None:
            map_blocks(stmt, lambda body: _check_reads_of_outputs(body, stored))
        elif isinstance(op, Store):
            stored.add(op.tensor)
        elif stale := stored & variables(stmt):
            _refuse(f"{stale.pop().name} is read after a store to it, which may not have finished")
    return None


def _refuse(reason: str) -> NoReturn:
    raise ScheduleError(f"cannot compile this tile program: {reason}")
