"""Finds the loop in which Blackwell's consumers can each take their own block of rows in turn.

`transform/specialise_warps/alternate.py` orders its dots, and the planner counts its tensor memory.
"""

from typing import NamedTuple

from tvm import tirx

from ..backend.cuda.warps import has_tensor_memory, mma_rows
from ..ir import collect, seq, statements, variables
from ..ir.rewrite import operations
from .ops import Dot, Elementwise, SyncConsumers, as_tile_op, is_copied_in, shape, tile_ops
from .scalars import reads_mutable_scalar

# The largest tiles of a chain of two dots, for which two consumers have room in tensor memory.
TURN_ROWS, TURN_WIDTH = 256, 128


class Turns(NamedTuple):
    """A loop whose `first` dots give threads the `fresh` tiles, from which they make later A's.

    `tiles` has all that pass between one consumer and the tensor cores in each iteration.
    """

    first: int
    fresh: set[tirx.Buffer]
    tiles: set[tirx.Buffer]


def turns_of(body: tirx.Stmt, arch: str, consumers: int, stages: int) -> Turns | None:
    """Those of a legalised program whose dots lie in one loop, and have a block for each consumer.

    The later dots will run an iteration late, so their loads need a second stage.
    """
    if not has_tensor_memory(arch) or consumers < 2 or stages < 2:
        return None
    dots, rows = operations(body, Dot), consumers * mma_rows(arch)
    if not dots or any(shape(dot.result)[0] != rows or dot.side_inputs for dot in dots):
        return None
    for loop in collect(body, tirx.For):
        own = statements(loop.body)
        if sum(isinstance(as_tile_op(stmt), Dot) for stmt in own) == len(dots):
            return _of_loop(own) if _is_independent(loop, dots) else None
    return None


def _is_independent(loop: tirx.For, dots: list[Dot]) -> bool:
    """Whether no consumer waits for another, and no dot reads a scalar that the loop changes."""
    steps = (op for op in tile_ops(loop) if isinstance(op, Elementwise) and not is_copied_in(op))
    conditions = [x for dot in dots for x in (dot.accumulate, dot.short)]
    return not (
        any(step.tile.scope() == "shared" for step in steps)
        or operations(loop, SyncConsumers)
        or reads_mutable_scalar([conditions, loop.min, loop.extent])
        or variables(conditions) & {bind.var for bind in collect(loop, tirx.Bind)}
    )


def _of_loop(body: list[tirx.Stmt]) -> Turns | None:
    local = {stmt.buffer for stmt in body if isinstance(stmt, tirx.AllocBuffer)}
    packed = {tile for tile in local if tile.scope() == "packed"}
    dots = [(i, op) for i, op in enumerate(map(as_tile_op, body)) if isinstance(op, Dot)]
    first = next((n for n, (_, dot) in enumerate(dots) if dot.a in packed), 0)
    if not first:
        return None
    fresh, sums = ({dot.result for _, dot in part} for part in (dots[:first], dots[first:]))
    middle, late, end = dots[first - 1][0] + 1, dots[first][0], dots[-1][0]

    def touched(block: list[tirx.Stmt], by_dots: bool) -> set[tirx.Buffer]:
        ops = (op for op in tile_ops(seq(block)) if isinstance(op, Dot) == by_dots)
        return variables([op.statement() for op in ops])

    can_be_late = (
        fresh <= local
        and sums.isdisjoint(local)
        and local.isdisjoint(touched(body[:middle], True) & touched(body[late:], True))
        and packed.isdisjoint(touched(body[:middle], False))
        and fresh.isdisjoint(touched(body[late:], False))
        and sums.isdisjoint(touched(body[late:end], False))
    )
    return (
        Turns(first, fresh, fresh | packed | sums & touched(body, False)) if can_be_late else None
    )
