"""An estimate of a plan's running time, from waves, traffic and shared memory."""

from dataclasses import dataclass

from .plan import Plan
from .warps import has_tensor_memory
from .workload import Workload


@dataclass(frozen=True)
class Machine:
    sms: int
    l2_bytes: float
    macs: float


HOPPER = Machine(132, 50e6, 2048 * 1.6e3)
BLACKWELL = Machine(148, 126e6, 4096 * 1.6e3)


def machine_of(arch: str) -> Machine:
    return BLACKWELL if has_tensor_memory(arch) else HOPPER


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def estimate_us(plan: Plan, work: Workload) -> float:
    machine = machine_of(work.arch)
    clusters = (
        work.batch
        * ceil_div(work.m, plan.tile_m * plan.cluster_m)
        * ceil_div(work.n, plan.tile_n * plan.cluster_n)
    )
    waves = ceil_div(
        clusters,
        machine.sms // plan.cluster_size if plan.cluster_size <= 2 else 120 // plan.cluster_size,
    )
    depth = ceil_div(work.k, plan.tile_k * plan.split_k) * plan.tile_k
    mma = plan.tile_m * max(plan.tile_n, 64) * depth / machine.macs
    fetched = (
        (plan.tile_m * work.a_bits / plan.cluster_n + plan.tile_n * work.b_bits / plan.cluster_m)
        * depth
        / 8
    )
    received = (plan.tile_m * work.a_bits + plan.tile_n * work.b_bits / plan.cta_group) * depth / 8
    dram = work.batch * (work.m * work.a_bits + work.n * work.b_bits) * work.k / 8 / 2.8e6
    hidden = plan.ping_pong or plan.accumulators > 1
    epilogue = plan.tile_m * plan.tile_n / 32768 * 1.5 * (2 if work.outputs[0].transposed else 1)
    busy = (
        waves
        * (mma**4 + (fetched / 45e3) ** 4 + (received / 90e3) ** 4) ** 0.25
        * (1 + 0.5 / plan.stages**2)
    )
    return (
        3
        + (busy**4 + dram**4) ** 0.25
        + epilogue * (1 if hidden else waves)
        + 0.7 * (plan.split_k > 1)
        + 0.3 * (plan.cluster_size > 1)
    )
