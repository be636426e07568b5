"""The loop in which a role takes its cluster's work items.

A cluster takes one item, or every n-th, or takes over those of clusters that have not started (PTX
ISA, "clusterlaunchcontrol.try_cancel").
"""

from itertools import takewhile

from tvm import tirx

from ...ir.build import Code, divide, local, when
from ...ir.operation import as_operation
from ...ir.rewrite import collect, map_blocks, operations, statements, variables
from ...tile_ir.ops import Dot, as_tile_op
from ...tile_ir.scalars import is_scalar_statement
from ..channels import WORK, PassTurn, ReadWork, Release, Skip, TakeTurn, Wait
from ..kernel import Kernel


def work_loop(kernel: Kernel, loop: tirx.For, body: Code) -> Code:
    """Run `body` on each of this cluster's iterations of `loop`."""
    first, _ = divide(kernel.names["cta"], kernel.plan.cluster_size)
    if kernel.plan.scheduler == "one_shot":
        return tirx.Bind(loop.loop_var, first), body
    work = local("next_work", "int32")
    advance: Code
    if kernel.plan.scheduler == "persistent":
        advance = tirx.BufferStore(work, work[0] + kernel.names["clusters"], [0])
    else:
        advance = Wait(WORK), ReadWork(work, otherwise=loop.extent), Release(WORK)
    step = statements([tirx.Bind(loop.loop_var, work[0]), body, advance])
    return (
        tirx.AllocBuffer(work),
        tirx.BufferStore(work, first, [0]),
        tirx.While(work[0] < loop.extent, tirx.SeqStmt(step)),
    )


def ping_pong_loop(kernel: Kernel, loop: tirx.For, body: Code) -> Code:
    """The work loop of two consumers that take alternate items.

    They take turns to run their dots, so one's epilogue overlaps the other's main loop.
    """
    owner = local("owner", "int32")
    scalars = list(takewhile(_is_scalar_work, statements(body)))
    own = statements(body)[len(scalars) :]
    mine = TakeTurn(), _passing_turn(own)
    item = (
        scalars,
        when(owner[0] == kernel.consumer, mine, _skip(own)),
        tirx.BufferStore(owner, 1 - owner[0], [0]),
    )
    return tirx.AllocBuffer(owner), tirx.BufferStore(owner, 0, [0]), work_loop(kernel, loop, item)


def _passing_turn(block: Code) -> Code:
    """`block`, which passes the turn after the last dot of whichever branch it takes."""
    own = statements(block)
    last = max((i for i, stmt in enumerate(own) if operations(stmt, Wait | Dot)), default=None)
    if last is None:
        return PassTurn(), own
    if isinstance(stmt := own[last], tirx.IfThenElse):
        ending = when(stmt.condition, _passing_turn(stmt.then_case), _passing_turn(stmt.else_case))
        return own[:last], ending, own[last + 1 :]
    return own[: last + 1], PassTurn(), own[last + 1 :]


def _is_scalar_work(stmt: tirx.Stmt) -> bool:
    """Whether it has only scalars in it, and so need not wait for a turn."""
    if isinstance(stmt, tirx.For | tirx.While | tirx.IfThenElse) and not as_tile_op(stmt):
        is_branch = isinstance(stmt, tirx.IfThenElse)
        inner = statements([stmt.then_case, stmt.else_case] if is_branch else stmt.body)
        return all(map(_is_scalar_work, inner))
    return is_scalar_statement(stmt)


def _skip(block: Code) -> list[tirx.Stmt]:
    """Reduce `block` to its control flow, with a `Skip` in place of each wait for a slot."""
    skipped: list[Code] = []
    for stmt in statements(block):
        op = as_operation(stmt)
        if isinstance(op, Wait):
            skipped.append(Skip(op.channel, 1))
        elif is_scalar_statement(stmt):
            skipped.append(stmt)
        elif isinstance(stmt, tirx.For | tirx.While | tirx.IfThenElse) and not as_tile_op(stmt):
            skipped.append(_in_one_step(map_blocks(stmt, _skip)))
    return statements(skipped)


def _in_one_step(stmt: tirx.Stmt) -> Code:
    """Replace a loop that only skips a fixed number of slots with one larger skip."""
    if not isinstance(stmt, tirx.For):
        return stmt
    ops = [as_operation(x) for x in statements(stmt.body) if not isinstance(x, tirx.Bind)]
    skips = [op for op in ops if isinstance(op, Skip)]
    defined = {stmt.loop_var, *(bind.var for bind in collect(stmt, tirx.Bind))}
    if len(skips) < len(ops) or defined & variables([skip.count for skip in skips]):
        return stmt
    trips = tirx.max(stmt.extent, 0).astype("int32")
    return [Skip(skip.channel, skip.count * trips) for skip in skips]
