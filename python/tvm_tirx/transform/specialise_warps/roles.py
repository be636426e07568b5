"""Which warps do which kind of operation."""

from enum import StrEnum

from ...planner.warps import WARPGROUP_WARPS
from ...tile.ops import Dot, Elementwise, Load, TileOp
from ..kernel import Kernel


class Role(StrEnum):
    """In the order of their warps. Whole warpgroups come first, to keep their alignment."""

    CONSUMER = "consumer"
    COPIER = "copier"  # fills operands that TMA cannot
    PRODUCER = "producer"
    MMA = "mma"
    SCHEDULER = "scheduler"


def role_of(op: TileOp, kernel: Kernel) -> Role:
    match op:
        case Load():
            return Role.PRODUCER
        case Dot() if kernel.has_tensor_memory:
            return Role.MMA
        case Elementwise() if op.tile.scope() == "shared":
            return Role.COPIER
    return Role.CONSUMER


def warps_by_role(kernel: Kernel) -> dict[Role, int]:
    needed = {role_of(op, kernel) for op in kernel.ops}
    if kernel.plan.scheduler == "launch_control":
        needed.add(Role.SCHEDULER)
    warpgroups = {Role.CONSUMER: kernel.plan.consumers, Role.COPIER: 1}
    return {
        role: warpgroups[role] * WARPGROUP_WARPS if role in warpgroups else 1
        for role in Role
        if role in needed
    }
