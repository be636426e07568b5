"""Split the kernel's warps into roles, such as producer and consumer, by kind of operation.

Each role gets its own operations, and a copy of the control flow around them. A tile that one role
writes and another reads goes into a channel. Before, for Hopper (abridged):

    for work in T.parallel(2):
        for k in range(4):
            load(a, A, ...); load(b, B, ...); dot(acc, a, b)
        store(acc, C, ...)

After, where each `while` runs over the CTA's work items:

    channel("operands", 7, "tma", "wgmma"); channel("staging", ...); rendezvous()
    if warp < 4:
        while next_work < 2:
            for k in range(4):
                wait("operands"); dot(acc, a, b); release("operands")
            store(acc, C, ...)
        drain("staging")
    elif warp < 5:
        while next_work < 2:
            for k in range(4):
                acquire("operands"); load(a, A, ...); load(b, B, ...); publish("operands", 16384)

`roles.py` picks the roles, `handover.py` the channels, and `work.py` writes the `while`.
`overlap.py` and `alternate.py` order a loop's dots. Channels are like the asynchronous references
of Tawa (Chen et al., arXiv 2510.14719).
"""

from collections.abc import Iterator

from tvm import tirx

from ...backend.cuda.hardware import SM
from ...backend.cuda.warps import (
    STRIP_ROWS,
    SUBTILE_ROW_BYTES,
    WARP_THREADS,
    WARPGROUP_WARPS,
    divide_registers,
    inbox_strips,
)
from ...ir.build import Code, ptx, seq, when
from ...ir.operation import as_operation
from ...ir.rewrite import map_blocks, renew_definitions, renew_views, statements, variables
from ...tile_ir.ops import SumSplits, SyncConsumers, as_tile_op, is_tile, new_tile, shape
from ...tile_ir.scalars import is_scalar_statement
from .. import channels
from ..channels import INBOX, STAGING, TURN, WORK, Channel, Drain, Rendezvous
from ..kernel import Kernel, scope_id
from .alternate import alternate
from .handover import Handovers
from .one_role import with_one_role
from .overlap import overlap_dots
from .prefetch import prefetches
from .roles import WarpRole, role_of, warps_by_role
from .work import ping_pong_loop, work_loop


def specialise_warps(func: tirx.PrimFunc) -> tirx.PrimFunc:
    kernel = Kernel.of(func)
    plan = kernel.plan
    if plan.threads:
        return with_one_role(kernel).to_func()
    warps = warps_by_role(kernel)
    warpgroups = -(-sum(warps.values()) // WARPGROUP_WARPS)
    kernel = kernel.with_preamble(
        scope_id("warp", warpgroups * WARPGROUP_WARPS, "cta", "warp"),
        scope_id("lane", WARP_THREADS, "warp", "thread"),
    )
    *definitions, loop = kernel.device
    handovers = Handovers(kernel)
    body = handovers.insert(loop.body)

    code: dict[WarpRole, Code] = {
        role: [_role_code(role, loop, body, handovers), _drains(role, handovers)] for role in warps
    }
    consumer, helpers = code.pop(WarpRole.CONSUMER), _dispatch(kernel, warps, code)
    registers = divide_registers(
        kernel.arch,
        plan.consumers,
        warpgroups - plan.consumers,
        WarpRole.COPIER in warps,
        plan.occupancy,
    )
    if registers.consumer > registers.at_launch:
        consumer = ptx("setmaxnreg.inc.sync.aligned.u32", registers.consumer), consumer
        helpers = ptx("setmaxnreg.dec.sync.aligned.u32", registers.helper), helpers
    kernel = kernel.with_device(
        definitions,
        handovers.declarations,
        _other_channels(kernel, sum(warps.values())),
        prefetches(kernel, loop, warps[WarpRole.CONSUMER]),
        Rendezvous(cluster=plan.cluster_size > 1),
        when(kernel.warp < warps[WarpRole.CONSUMER], consumer, helpers),
        # Both CTAs of a pair signal the leader's barriers until they free tensor memory together.
        Rendezvous(cluster=True) if kernel.has_tensor_memory and plan.cluster_size > 1 else None,
    )
    return renew_definitions(kernel.to_func())


def _role_code(role: WarpRole, loop: tirx.For, body: tirx.Stmt, handovers: Handovers) -> Code:
    kernel = handovers.kernel
    if role == WarpRole.SCHEDULER:
        ask = channels.Acquire(WORK), channels.Publish(WORK, SM.launch_control_bytes)
        return work_loop(kernel, loop, ask)
    own: Code = renew_views(_project(body, role, handovers))
    if role == WarpRole.MMA and handovers.turns:
        own = seq(alternate(seq(own), handovers))
    elif role in (WarpRole.CONSUMER, WarpRole.MMA):
        own = seq(overlap_dots(seq(own), handovers))
    if role == WarpRole.MMA and kernel.plan.cta_group > 1:
        own = when(kernel.rank == kernel.pair_leader, own)
    if role == WarpRole.CONSUMER and kernel.plan.ping_pong:
        return ping_pong_loop(kernel, loop, own)
    return work_loop(kernel, loop, own)


def _drains(role: WarpRole, handovers: Handovers) -> Iterator[Code]:
    """The role's final waits, since a CTA must not exit while TMA or a peer uses its memory."""
    kernel = handovers.kernel
    if role == WarpRole.CONSUMER and kernel.plan.store_stages:
        yield Drain(STAGING)
    if role in (WarpRole.PRODUCER, WarpRole.COPIER) and kernel.peers > 1:
        yield [Drain(name) for name, (filler, _) in handovers.ends.items() if filler == role]


def _project(block: tirx.Stmt, role: WarpRole, handovers: Handovers) -> list[tirx.Stmt]:
    """Keep only the role's operations in `block`, with the control flow and scalars they need."""
    kept = []
    for stmt in statements(block):
        if owner := _owner(stmt, handovers):
            kept += [stmt] if owner in (role, WarpRole.EVERY) else []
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
        case SyncConsumers():
            return WarpRole.CONSUMER
        case channels.Acquire() | channels.Reclaim() | channels.Publish():
            return handovers.ends[op.channel][0]
        case channels.Wait() | channels.Release():
            return handovers.ends[op.channel][1]
    return None


def _has_work(stmt: tirx.Stmt) -> bool:
    bodies = [stmt.then_case, stmt.else_case] if isinstance(stmt, tirx.IfThenElse) else stmt.body
    return bool(statements(bodies))


def _dispatch(kernel: Kernel, warps: dict[WarpRole, int], code: dict[WarpRole, Code]) -> Code:
    """Branch on the warp's number to each role's code. Warps past the last role stay idle."""
    chain: Code = None if code else seq()  # `build_launcher` finds this branch by its `else`.
    end = sum(warps.values())
    for role in reversed(code):
        chain = when(kernel.warp < end, code[role], chain)
        end -= warps[role]
    return chain


def _other_channels(kernel: Kernel, working_warps: int) -> Iterator[Code]:
    """Declare the channels for store staging, split K, ping-pong turns and launch control."""
    plan = kernel.plan

    def ring(channel: Channel, rows: int, row_bytes: int) -> Code:
        tile = new_tile(channel.name, rows, row_bytes, "uint8", "shared")
        return channel, tirx.AllocBuffer(tile, {"channel": channel.name})

    if plan.store_stages:
        rows = plan.consumers * WARPGROUP_WARPS * STRIP_ROWS
        yield ring(Channel(STAGING, plan.store_stages, "threads", "tma"), rows, SUBTILE_ROW_BYTES)
    if plan.split_k > 1:
        summed = [shape(op.tile) for op in kernel.ops if isinstance(op, SumSplits)]
        rows, columns = summed[0]
        channel = Channel(INBOX, inbox_strips(rows, plan.split_k), "peers", "threads")
        yield ring(channel, len(summed) * (plan.split_k - 1) * STRIP_ROWS, columns * 4)
    if plan.ping_pong:
        yield Channel(TURN, 2, "threads", "threads", fill_warps=WARPGROUP_WARPS)
    if plan.scheduler == "launch_control":
        channel = Channel(WORK, 2, "launch_control", "threads", drain_warps=working_warps)
        yield ring(channel, 1, SM.launch_control_bytes)
