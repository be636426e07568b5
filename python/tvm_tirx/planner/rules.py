"""Which plans are legal, decided before any code exists.

The workload here is already turned the way the plan computes it.
"""

from collections.abc import Iterator
from functools import cache

from ..backend.cuda import hardware
from ..backend.cuda.op import TCGen05InstrDescriptorAttrs
from ..errors import DescriptorError
from .plan import Plan
from .warps import (
    SLAB_BYTES,
    STRIP_ROWS,
    WARP_THREADS,
    WARPGROUP_WARPS,
    divide_registers,
    has_tensor_memory,
    inbox_strips,
    mma_rows,
)
from .workload import Matrix, Workload

MAX_SLOTS = 16  # of one ring; more hides no more latency
_BOOKKEEPING_BYTES = 1024  # barriers, mailboxes and the padding between rings
_SPARE_REGISTERS = 32  # for addresses, cursors and the epilogue
_WGMMA_SPARE_REGISTERS = 26


def violation(plan: Plan, work: Workload) -> str | None:
    """The first rule that the plan breaks, with its need and its limit."""
    for rules in (_arrangement, _shape, _resources):
        for broken in rules(plan, work):
            return broken
    return None


def stage_bytes(plan: Plan, work: Workload) -> int:
    rows = plan.tile_m * work.a_bits + plan.tile_n // plan.cta_group * work.b_bits
    return rows * plan.tile_k // 8


def store_stage_bytes(plan: Plan) -> int:
    return plan.consumers * WARPGROUP_WARPS * SLAB_BYTES


def shared_bytes(plan: Plan, work: Workload) -> int:
    messages = (plan.split_k - 1) * len(work.results) * inbox_strips(plan.tile_m, plan.split_k)
    return (
        plan.stages * stage_bytes(plan, work)
        + plan.store_stages * store_stage_bytes(plan)
        + messages * STRIP_ROWS * plan.tile_n * 4
        + _BOOKKEEPING_BYTES
    )


def accumulator_columns(plan: Plan, work: Workload) -> int:
    """The tensor memory that one slot of the accumulator ring takes."""
    return plan.tile_m // mma_rows(work.arch) * plan.tile_n * len(work.results)


def _arrangement(plan: Plan, work: Workload) -> Iterator[str]:
    if not has_tensor_memory(work.arch):
        for name, only in (("cta_group", 1), ("accumulators", 1)):
            if getattr(plan, name) != only:
                yield f"{name}={getattr(plan, name)} needs Blackwell; the limit on {work.arch} is 1"
        if plan.scheduler == "launch_control":
            yield f"cluster launch control needs Blackwell, and the target is {work.arch}"
        if plan.stages < 2:
            yield "wgmma frees a stage under the next one's dots, so it needs 2 stages, not 1"
    for name in ("stages", "accumulators", "store_stages"):
        if getattr(plan, name) > MAX_SLOTS:
            yield f"{name}={getattr(plan, name)}, and the limit is {MAX_SLOTS}"
    if plan.cluster_size > (limit := hardware.limits(work.arch).max_cluster):
        yield (
            f"cluster_m x cluster_n x split_k needs a cluster of {plan.cluster_size} CTAs, "
            f"and the limit is {limit}"
        )
    if plan.cluster_m % plan.cta_group:
        yield f"cta_group=2 needs an even cluster_m, not {plan.cluster_m}"
    if plan.ping_pong and plan.consumers != 2:
        yield f"ping_pong needs 2 consumers, not {plan.consumers}"
    if plan.split_k > 1 and (plan.ping_pong or plan.scheduler != "one_shot"):
        yield "split_k needs one tile to a cluster: scheduler='one_shot' and no ping_pong"
    if plan.cta_group > 1 and not work.loads_by_tma:
        yield "cta_group=2 needs operands that TMA can address"
    if plan.store_stages and not work.stores_by_tma:
        yield "store_stages must be 0, since TMA cannot address the output"


def _shape(plan: Plan, work: Workload) -> Iterator[str]:
    unit = mma_rows(work.arch) * plan.cooperating_consumers
    if plan.tile_m % unit:
        yield (
            f"tile_m={plan.tile_m} must be a multiple of {unit}: each of "
            f"{plan.cooperating_consumers} consumers needs blocks of {mma_rows(work.arch)} rows"
        )
    for a in work.a:
        for b in work.b:
            depth, refusal = mma_verdict(
                work.arch, work.results[0], a, b, plan.tile_n, plan.cta_group
            )
            if refusal:
                yield f"tile_n={plan.tile_n} is not an MMA's width: {refusal}"
            if plan.tile_k % depth:
                yield f"tile_k={plan.tile_k} must be a multiple of the MMA's depth, {depth}"
    for output in work.outputs:
        if plan.store_stages and not output.transposed and plan.tile_n * output.bits % 128:
            yield f"a TMA store needs rows of 16 bytes; tile_n={plan.tile_n} needs store_stages=0"


def _resources(plan: Plan, work: Workload) -> Iterator[str]:
    limits = hardware.limits(work.arch)
    if has_tensor_memory(work.arch):
        need = accumulator_columns(plan, work) * plan.accumulators
        if need > limits.tensor_memory_columns:
            yield (
                f"the accumulators need {need} columns of tensor memory, and the limit is "
                f"{limits.tensor_memory_columns}"
            )
    else:
        threads = plan.cooperating_consumers * WARPGROUP_WARPS * WARP_THREADS
        need = plan.tile_m * plan.tile_n * len(work.results) // threads + _SPARE_REGISTERS
        registers = divide_registers(work.arch, plan.consumers, helpers=1)
        if need > registers.consumer:
            yield f"a consumer's thread needs {need} registers, and the limit is {registers.consumer}"
        # ptxas wants any one instruction to fit in the registers that the kernel starts with.
        if (need := plan.tile_n // 2 + _WGMMA_SPARE_REGISTERS) > registers.at_launch:
            yield f"one wgmma needs {need} registers, and the limit is {registers.at_launch}"
    if (need := shared_bytes(plan, work)) > limits.shared_bytes:
        yield f"the kernel needs {need} bytes of shared memory, and the limit is {limits.shared_bytes}"


@cache
def mma_verdict(
    arch: str, result: str, a: Matrix, b: Matrix, columns: int, ctas: int
) -> tuple[int, str | None]:
    """The depth of this MMA, and why the hardware refuses it if it does."""
    try:
        depth = hardware.mma_depth(arch, a.dtype, b.dtype)
        if has_tensor_memory(arch):
            shape = {"M": mma_rows(arch) * ctas, "N": columns, "K": depth, "n_cta_groups": ctas}
            TCGen05InstrDescriptorAttrs(
                d_dtype=result,
                a_dtype=a.dtype,
                b_dtype=b.dtype,
                trans_a=a.transposed,
                trans_b=b.transposed,
                **shape,
            ).check(arch)
        else:
            hardware.check_wgmma(result, a.dtype, b.dtype, columns, a.transposed, b.transposed)
        if b.transposed:
            hardware.choose_atom(b.dtype, columns // ctas * b.bits // 8, mn_major=True)
    except DescriptorError as error:
        return 1, str(error)
    return depth, None
