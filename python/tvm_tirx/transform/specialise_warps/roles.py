"""Which warps do which kind of operation."""

from enum import StrEnum

from ...backend.cuda.warps import GATHERING_WARPS, WARPGROUP_WARPS
from ...tile_ir.addressing import gathered_by_threads
from ...tile_ir.ops import Dot, Load, Store, TileOp, is_copied_in
from ..kernel import Kernel


class Role(StrEnum):
    """In the order of their warps. Whole warpgroups come first, to keep their alignment."""

    CONSUMER = "consumer"
    COPIER = "copier"  # fills operands that TMA cannot
    PRODUCER = "producer"
    GATHERER = "gatherer"
    MMA = "mma"
    STORER = "storer"  # stores whole tiles from shared memory
    SCHEDULER = "scheduler"


def role_of(op: TileOp, kernel: Kernel) -> Role:
    match op:
        case Load() if gathered_by_threads(op, kernel.arch, kernel.mapped):
            return Role.GATHERER
        case Load():
            return Role.PRODUCER
        case Dot() if kernel.has_tensor_memory:
            return Role.MMA
        case Store() if op.tile.scope() == "shared":
            return Role.STORER
    return Role.COPIER if is_copied_in(op) else Role.CONSUMER


def warps_by_role(kernel: Kernel) -> dict[Role, int]:
    needed = {Role.CONSUMER, *(role_of(op, kernel) for op in kernel.ops)}
    if kernel.plan.scheduler == "launch_control":
        needed.add(Role.SCHEDULER)
    return {role: warps_of(role, kernel.plan.consumers) for role in Role if role in needed}


def warps_of(role: Role, consumers: int) -> int:
    return {
        Role.CONSUMER: consumers * WARPGROUP_WARPS,
        Role.COPIER: WARPGROUP_WARPS,
        Role.GATHERER: GATHERING_WARPS,
    }.get(role, 1)
