"""Split the kernel among roles, by the kind of each operation.

Each role gets its own operations and a copy of the scalar control flow around them. A tile that
one role writes and another reads becomes a channel.
"""

from collections.abc import Iterator

from tvm import tirx

from ...backend.cuda.warps import (
    STRIP_ROWS,
    SUBTILE_ROW_BYTES,
    WARP_THREADS,
    WARPGROUP_WARPS,
    divide_registers,
    inbox_strips,
)
from ...ir import (
    Code,
    as_operation,
    map_blocks,
    ptx,
    renew_definitions,
    renew_views,
    seq,
    statements,
    variables,
    when,
)
from ...tile_ir.ops import Meet, SumSplits, as_tile_op, is_tile, new_tile, shape
from ...tile_ir.scalars import is_scalar_statement
from ..channels import (
    INBOX,
    STAGING,
    TURN,
    WORK,
    Acquire,
    Channel,
    Drain,
    Publish,
    Release,
    Rendezvous,
    Wait,
)
from ..kernel import Kernel, scope_id
from .handover import Handovers
from .overlap import overlap_dots
from .roles import WarpRole, role_of, warps_by_role
from .work import ping_pong_loop, work_loop

_ANSWER_BYTES = 16  # of cluster launch control


def specialise_warps(func: tirx.PrimFunc) -> tirx.PrimFunc:
    kernel = Kernel.of(func)
    plan = kernel.plan
    *ids, loop = kernel.device
    warps = warps_by_role(kernel)
    warpgroups = -(-sum(warps.values()) // WARPGROUP_WARPS)
    ids += [
        scope_id("warp", warpgroups * WARPGROUP_WARPS, "cta", "warp"),
        scope_id("lane", WARP_THREADS, "warp", "thread"),
    ]
    kernel = kernel.with_device(ids, loop)
    handovers = Handovers(kernel)
    body = handovers.insert(loop.body)

    code: dict[WarpRole, Code] = {
        role: [_role_code(role, loop, body, handovers), _drains(role, handovers)] for role in warps
    }
    consumer, helpers = code.pop(WarpRole.CONSUMER), _dispatch(kernel, warps, code)
    registers = divide_registers(
        kernel.arch, plan.consumers, warpgroups - plan.consumers, WarpRole.COPIER in warps
    )
    if registers.consumer > registers.at_launch:
        consumer = ptx("setmaxnreg.inc.sync.aligned.u32", registers.consumer), consumer
        helpers = ptx("setmaxnreg.dec.sync.aligned.u32", registers.helper), helpers
    kernel = kernel.with_device(
        ids,
        handovers.declarations,
        _other_channels(kernel, sum(warps.values())),
        Rendezvous(cluster=plan.cluster_size > 1),
        when(kernel.warp < warps[WarpRole.CONSUMER], consumer, helpers),
        # A pair frees its tensor memory together, and its leader hears from both until then.
        Rendezvous(cluster=True) if kernel.has_tensor_memory and plan.cluster_size > 1 else None,
    )
    return renew_definitions(kernel.to_func())


def _role_code(role: WarpRole, loop: tirx.For, body: tirx.Stmt, handovers: Handovers) -> Code:
    kernel = handovers.kernel
    if role == WarpRole.SCHEDULER:
        return work_loop(kernel, loop, [Acquire(WORK), Publish(WORK, _ANSWER_BYTES)])
    own: Code = renew_views(_project(body, role, handovers))
    if role in (WarpRole.CONSUMER, WarpRole.MMA):
        own = seq(overlap_dots(seq(own), handovers))
    if role == WarpRole.MMA and kernel.plan.cta_group > 1:
        own = when(kernel.rank == kernel.pair_leader, own)
    if role == WarpRole.CONSUMER and kernel.plan.ping_pong:
        return ping_pong_loop(kernel, loop, own)
    return work_loop(kernel, loop, own)


def _drains(role: WarpRole, handovers: Handovers) -> Iterator[Code]:
    """No CTA may leave while TMA reads its subtiles, or while a peer may signal its barriers."""
    kernel = handovers.kernel
    if role == WarpRole.CONSUMER and kernel.plan.store_stages:
        yield Drain(STAGING)
    if role in (WarpRole.PRODUCER, WarpRole.COPIER) and kernel.peers > 1:
        yield [Drain(name) for name, (filler, _) in handovers.ends.items() if filler == role]


def _project(block: tirx.Stmt, role: WarpRole, handovers: Handovers) -> list[tirx.Stmt]:
    """The role's operations in `block`, with the loops, branches and scalars around them."""
    kept = []
    for stmt in statements(block):
        if owner := _owner(stmt, handovers):
            kept += [stmt] if owner == role else []
        elif is_scalar_statement(stmt):
            kept.append(stmt)
        else:
            inner = map_blocks(stmt, lambda body: _project(body, role, handovers))
            kept += [inner] if _has_work(inner) else []
    used = variables([stmt.value if isinstance(stmt, tirx.Bind) else stmt for stmt in kept])
    return [stmt for stmt in kept if not isinstance(stmt, tirx.Bind) or stmt.var in used]


def _owner(stmt: tirx.Stmt, handovers: Handovers) -> WarpRole | None:
    if isinstance(stmt, tirx.AllocBuffer) and is_tile(stmt.buffer):
        return WarpRole.CONSUMER
    if tile_op := as_tile_op(stmt):
        return role_of(tile_op, handovers.kernel)
    match op := as_operation(stmt):
        case Meet():
            return WarpRole.CONSUMER
        case Acquire() | Publish():
            return handovers.ends[op.channel][0]
        case Wait() | Release():
            return handovers.ends[op.channel][1]
    return None


def _has_work(stmt: tirx.Stmt) -> bool:
    bodies = [stmt.then_case, stmt.else_case] if isinstance(stmt, tirx.IfThenElse) else stmt.body
    return bool(statements(bodies))


def _dispatch(kernel: Kernel, warps: dict[WarpRole, int], code: dict[WarpRole, Code]) -> Code:
    """One chain of branches on the warp's number. Warps past the last role stay idle."""
    chain: Code = None if code else seq()  # The launcher knows the roles by their `else`.
    end = sum(warps.values())
    for role in reversed(code):
        chain = when(kernel.warp < end, code[role], chain)
        end -= warps[role]
    return chain


def _other_channels(kernel: Kernel, working_warps: int) -> Iterator[Code]:
    """The channels that the plan calls for, beyond those of the program's own tiles."""
    plan = kernel.plan

    def ring(channel: Channel, rows: int, row_bytes: int) -> Code:
        tile = new_tile(channel.name, rows, row_bytes, "uint8", "shared")
        return channel, tirx.AllocBuffer(tile, {"channel": channel.name})

    if plan.store_stages:
        rows = plan.consumers * WARPGROUP_WARPS * STRIP_ROWS
        yield ring(Channel(STAGING, plan.store_stages, "threads", "tma"), rows, SUBTILE_ROW_BYTES)
    if summed := [shape(op.tile) for op in kernel.ops if isinstance(op, SumSplits)]:
        rows, columns = summed[0]
        channel = Channel(INBOX, inbox_strips(rows, plan.split_k), "peers", "threads")
        yield ring(channel, len(summed) * (plan.split_k - 1) * STRIP_ROWS, columns * 4)
    if plan.ping_pong:
        yield Channel(TURN, 2, "threads", "threads", fill_warps=WARPGROUP_WARPS)
    if plan.scheduler == "launch_control":
        channel = Channel(WORK, 2, "launch_control", "threads", drain_warps=working_warps)
        yield ring(channel, 1, _ANSWER_BYTES)
