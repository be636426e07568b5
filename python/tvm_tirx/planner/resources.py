"""What a plan needs of an SM, and the rules that hold for every kernel."""

from collections.abc import Iterator

from ..backend.cuda import hardware
from ..backend.cuda.warps import SUBTILE_BYTES, WARP_THREADS, WARPGROUP_WARPS, has_tensor_memory
from ..plan import MAX_SLOTS, CopyKind, Plan
from ..tile_ir.registers import wgmma_registers
from ..tile_ir.stream_k import MOST_SUBTILES, counters_a_tile
from .machines import machine_of
from .work import Work

_BOOKKEEPING_BYTES = 1024  # barriers, mailboxes and the padding between rings
_RESERVED_BYTES = 1024
_MOST_PARTIAL_BYTES = 64 << 20
_SLOT_ALIGNMENT_BYTES = hardware.SmemLayoutAtom.K_SW128.period_bytes


def slot_bytes(values: int, bits: int) -> int:
    """The most that a tile takes in a ring."""
    return -(-values * bits // 8 // _SLOT_ALIGNMENT_BYTES) * _SLOT_ALIGNMENT_BYTES


def store_stage_bytes(plan: Plan) -> int:
    return plan.consumers * WARPGROUP_WARPS * SUBTILE_BYTES


def shared_bytes(plan: Plan, work: Work) -> int:
    rings = plan.stages * work.stage_bytes + plan.store_stages * store_stage_bytes(plan)
    return rings + work.other_bytes + _BOOKKEEPING_BYTES


def shared_limit(plan: Plan, arch: str) -> int:
    """Of one CTA. The driver keeps some for each further one of an SM."""
    reserved = (plan.occupancy - 1) * _RESERVED_BYTES
    return (hardware.limits(arch).shared_bytes - reserved) // plan.occupancy


def register_violations(work: Work, arch: str) -> Iterator[str]:
    if work.registers > (limit := work.budget.consumer):
        yield f"a consumer's thread needs {work.registers} registers, and the limit is {limit}"
    need, limit = wgmma_registers(work.mma_width), work.budget.at_launch
    if need > limit and not has_tensor_memory(arch):
        yield f"one wgmma needs {need} registers, and the limit is {limit}"


def memory_violations(plan: Plan, work: Work, arch: str) -> Iterator[str]:
    limits, need = hardware.limits(arch), plan.accumulators * work.ring_columns + work.other_columns
    if need > (limit := limits.tensor_memory_columns) > 0:
        yield f"it needs {need} columns of tensor memory, and the limit is {limit}"
    if (need := shared_bytes(plan, work)) > (limit := shared_limit(plan, arch)):
        yield f"it needs {need} bytes of shared memory, and the limit is {limit}"
    need = 2 * machine_of(arch).sms * work.sum_bytes * bool(plan.stream_k)
    if need > (limit := _MOST_PARTIAL_BYTES):
        yield f"stream_k may need {need} bytes of scratch memory, and the limit is {limit}"


def violations(plan: Plan, arch: str) -> Iterator[str]:
    """The rules that the plan breaks whatever the kernel is."""
    if plan.threads:
        yield from _team_violations(plan)
    elif plan.items > 1 or plan.lookahead:
        yield "items and lookahead need the blocked layout, and so threads"
    elif not has_tensor_memory(arch):
        for name, only in (("cta_group", 1), ("accumulators", 1)):
            if getattr(plan, name) != only:
                yield f"{name}={getattr(plan, name)} needs Blackwell; the limit on {arch} is 1"
        if plan.scheduler == "launch_control":
            yield f"cluster launch control needs Blackwell, and the target is {arch}"
        if plan.stages < 2:
            yield "wgmma frees a stage under the next one's dots, so it needs 2 stages, not 1"
    for name in ("stages", "accumulators", "store_stages"):
        if getattr(plan, name) > MAX_SLOTS:
            yield f"{name}={getattr(plan, name)}, and the limit is {MAX_SLOTS}"
    if plan.cluster_size > (limit := hardware.limits(arch).max_cluster):
        yield (
            f"cluster_m x cluster_n x split_k needs a cluster of {plan.cluster_size} CTAs, "
            f"and the limit is {limit}"
        )
    if plan.cluster_m % plan.cta_group:
        yield f"cta_group=2 needs an even cluster_m, not {plan.cluster_m}"
    is_lone = plan.consumers == plan.cluster_size == 1 and not has_tensor_memory(arch)
    if plan.occupancy > 1 and not is_lone:
        yield f"occupancy={plan.occupancy} needs Hopper, one consumer and no cluster"
    if plan.ping_pong and plan.consumers != 2:
        yield f"ping_pong needs 2 consumers, not {plan.consumers}"
    if plan.split_k > 1 and (plan.ping_pong or plan.scheduler != "one_shot"):
        yield "split_k needs one tile to a cluster: scheduler='one_shot' and no ping_pong"
    if plan.stream_k:
        yield from _stream_violations(plan)
    if plan.eviction_c != "normal" and not plan.store_stages:
        yield "only a TMA store takes a hint, which needs store_stages of at least 1"


def _team_violations(plan: Plan) -> Iterator[str]:
    threads, limit = plan.threads * plan.items, hardware.SM.max_threads
    if not WARP_THREADS <= threads <= limit:
        yield f"threads x items is {threads}, and a CTA has from {WARP_THREADS} to {limit} threads"
    if plan.split_k > 1 and (plan.items > 1 or plan.split_k.bit_count() > 1):
        yield f"split_k={plan.split_k} must be a power of two, and needs items=1"


def _stream_violations(plan: Plan) -> Iterator[str]:
    if plan.split_k > 1 or plan.scheduler != "persistent":
        yield "stream_k needs scheduler='persistent' and split_k=1"
    if plan.longest != "none":
        yield "stream_k needs longest='none'"
    warps = plan.cooperating_consumers * WARPGROUP_WARPS
    if (subtiles := counters_a_tile(plan.tile_m, plan.tile_n) // warps) > MOST_SUBTILES:
        yield f"stream_k gives a warp {subtiles} subtiles, and the limit is {MOST_SUBTILES}"


def copy_kind_violations(kind: CopyKind, row_bytes: int) -> Iterator[str]:
    if kind.transpose and kind.copy != "plain":
        yield f"only a plain copy can transpose, and this one is {kind.copy}"
    if kind.swizzle >= 0 and kind.copy != "tma":
        yield f"only a TMA copy takes a swizzle, and this one is {kind.copy}"
    if kind.swizzle > 0 and row_bytes % kind.swizzle:
        yield f"a swizzle of {kind.swizzle} bytes must divide the tile's rows of {row_bytes}"
