"""Which warps do which kind of operation."""

from enum import StrEnum

from ...backend.cuda.warps import GATHERING_WARPS, WARPGROUP_WARPS
from ...tile_ir.addressing import gathered_by_threads
from ...tile_ir.ops import Dot, Extract, Load, Store, TileOp, is_copied_in
from ..kernel import Kernel


class WarpRole(StrEnum):
    """What a warp does, in the order of the warps. Whole warpgroups come first, to align."""

    CONSUMER = "consumer"  # computes on register tiles, and on Hopper issues wgmma
    COPIER = "copier"  # fills operands that TMA cannot
    PRODUCER = "producer"  # issues TMA loads
    GATHERER = "gatherer"  # copies gathered rows on Hopper
    MMA = "mma"  # issues tcgen05.mma on Blackwell
    STORER = "storer"  # stores whole tiles from shared memory
    SCHEDULER = "scheduler"  # asks cluster launch control for work
    EVERY = "every"  # stands for all of those but the scheduler, where each needs a scalar


def role_of(op: TileOp, kernel: Kernel) -> WarpRole:
    match op:
        case Load() if gathered_by_threads(op, kernel.arch, kernel.mapped):
            return WarpRole.GATHERER
        case Load():
            return WarpRole.PRODUCER
        case Extract():
            return WarpRole.EVERY
        case Dot() if kernel.has_tensor_memory:
            return WarpRole.MMA
        case Store() if op.tile.scope() == "shared":
            return WarpRole.STORER
    return WarpRole.COPIER if is_copied_in(op) else WarpRole.CONSUMER


def warps_by_role(kernel: Kernel) -> dict[WarpRole, int]:
    needed = {WarpRole.CONSUMER, *(role_of(op, kernel) for op in kernel.ops)} - {WarpRole.EVERY}
    if kernel.plan.scheduler == "launch_control":
        needed.add(WarpRole.SCHEDULER)
    return {role: warps_of(role, kernel.plan.consumers) for role in WarpRole if role in needed}


def warps_of(role: WarpRole, consumers: int) -> int:
    return {
        WarpRole.CONSUMER: consumers * WARPGROUP_WARPS,
        WarpRole.COPIER: WARPGROUP_WARPS,
        WarpRole.GATHERER: GATHERING_WARPS,
    }.get(role, 1)
