"""Which plans are legal, decided before any code exists.

The workload here is already turned the way the plan computes it.
"""

from collections.abc import Iterable, Iterator
from math import gcd

from ..backend.cuda import hardware
from ..backend.cuda.warps import (
    STRIP_ROWS,
    SUBTILE_BYTES,
    WARP_THREADS,
    WARPGROUP_WARPS,
    has_tensor_memory,
    inbox_strips,
    mma_rows,
)
from ..plan import MAX_SLOTS, TMA_COPY, CopyKind, Plan
from ..tile_ir.ops import PACKED_SLOTS, SCALE_ROWS
from ..tile_ir.registers import wgmma_fits
from ..tiling.method import Matrix, MmaScheme, mma_verdict
from ..transform.multicast import multicast_group
from .workload import Workload

BOOKKEEPING_BYTES = 1024  # barriers, mailboxes and the padding between rings
_SPARE_REGISTERS = 32  # for addresses, cursors and the epilogue
_STEP_REGISTERS = 16  # for each step of the epilogue; a direct store counts as two
_SUBTILE_REGISTERS = 32
_SCALE_REGISTERS = 8


def violation(plan: Plan, work: Workload) -> str | None:
    """The first rule that the plan breaks, with its need and its limit."""
    for rules in (_copies, _copy_kinds, _format, _shape, _resources):
        for broken in rules(plan, work):
            return broken
    return None


def stage_bytes(plan: Plan, work: Workload) -> int:
    rows = plan.tile_m * work.a_bits + plan.tile_n // plan.cta_group * work.b_bits
    return rows * plan.tile_k // 8 + _scales(plan, work)


def _scales(plan: Plan, work: Workload) -> int:
    """How many the MMA reads in one stage."""
    block = work.method.scale_block
    return (plan.tile_m + plan.tile_n) * plan.tile_k // block if block else 0


def store_stage_bytes(plan: Plan) -> int:
    return plan.consumers * WARPGROUP_WARPS * SUBTILE_BYTES


def shared_bytes(plan: Plan, work: Workload) -> int:
    messages = (plan.split_k - 1) * work.results * inbox_strips(plan.tile_m, plan.split_k)
    return (
        plan.stages * stage_bytes(plan, work)
        + plan.store_stages * store_stage_bytes(plan)
        + messages * STRIP_ROWS * plan.tile_n * 4
        + BOOKKEEPING_BYTES
    )


def tensor_memory_columns(plan: Plan, work: Workload, accumulators: int) -> int:
    blocks = plan.tile_m // mma_rows(work.arch)
    positions = blocks * plan.tile_k // 32 if work.method.sparse_side else 0
    results = blocks * plan.tile_n * work.results * work.method.parts(plan.tile_k)
    packed = PACKED_SLOTS * blocks * plan.tile_k // 2 * len(work.a) if work.packs_a else 0
    return accumulators * results + _scales(plan, work) // SCALE_ROWS + positions + packed


def _consumer_registers(plan: Plan, work: Workload) -> int:
    threads = plan.cooperating_consumers * WARPGROUP_WARPS * WARP_THREADS
    results = plan.tile_m * plan.tile_n * work.results // threads
    dots = results * work.method.parts(plan.tile_k)
    if has_tensor_memory(work.arch):
        dots = min(_SUBTILE_REGISTERS, plan.tile_n // 2) * work.results
    epilogue = _STEP_REGISTERS * min(work.epilogue_steps + 2 * (not plan.store_stages), 3)
    if work.block:  # Subtiles are twice as wide, and wait for their maxima.
        epilogue = _SUBTILE_REGISTERS * (3 if has_tensor_memory(work.arch) else 2)
    if not work.method.promotion_depth:
        return _SPARE_REGISTERS + dots + max(epilogue, _prologue_registers(plan, work))
    scales = _SCALE_REGISTERS * any(matrix.scale_rows for matrix in work.a + work.b)
    if work.scales_by_column(plan.tile_n):
        scales += plan.tile_n // 4  # A thread holds a quarter of the columns.
    return (
        _SPARE_REGISTERS + results + max(dots + scales + _prologue_registers(plan, work), epilogue)
    )


def _prologue_registers(plan: Plan, work: Workload) -> int:
    """A packed in pairs, and for two rows of each strip, this step's groups and the next one's."""
    if not work.packs_a:
        return 0
    strips = plan.tile_m // (plan.cooperating_consumers * WARPGROUP_WARPS * STRIP_ROWS)
    groups = sum(plan.tile_k // gcd(plan.tile_k, size) for a in work.a for size in a.groups)
    return _STEP_REGISTERS + strips * (len(work.a) * plan.tile_k // 4 + 4 * groups)


def arrangement(plan: Plan, arch: str) -> Iterator[str]:
    """The rules that hold whatever the program is."""
    if not has_tensor_memory(arch):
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
    if plan.ping_pong and plan.consumers != 2:
        yield f"ping_pong needs 2 consumers, not {plan.consumers}"
    if plan.split_k > 1 and (plan.ping_pong or plan.scheduler != "one_shot"):
        yield "split_k needs one tile to a cluster: scheduler='one_shot' and no ping_pong"


def _copies(plan: Plan, work: Workload) -> Iterator[str]:
    yield from arrangement(plan, work.arch)
    if plan.cta_group > 1 and not work.loads_by_tma:
        yield "cta_group=2 needs operands that TMA can address"
    if plan.store_stages and not work.stores_by_tma:
        yield "store_stages must be 0, since TMA cannot address the output"


def _copy_kinds(plan: Plan, work: Workload) -> Iterator[str]:
    if plan.fold > 1:
        yield "only a row kernel folds its rows"
    if plan.eviction_c != "normal" and not plan.store_stages:
        yield "only a TMA store takes a hint, which needs store_stages of at least 1"
    if work.packs_a and (plan.cta_group > 1 or (plan.ping_pong and has_tensor_memory(work.arch))):
        yield "an A that threads write to tensor memory needs cta_group=1 and no ping_pong"
    for field in work.plain_copies:
        if getattr(plan, field) != "plain":
            yield f"{field} must be 'plain', since TMA cannot address that operand"
    if work.copy_kinds == (TMA_COPY, TMA_COPY):
        return
    if not takes_copy_kinds(work.method, work.a + work.b):
        yield "only dense, unscaled 16-bit operands can be copied by other means than TMA"
    if plan.read_b != "none":
        yield f"only the MMA's A can come from registers, which needs swap={not plan.swap}"
    if plan.cta_group > 1 and work.copies_side_inputs:
        yield "cta_group=2 needs TMA to copy both operands"
    sides = (work.a, plan.tile_m), (work.b, plan.tile_n // plan.cta_group)
    for copy_kind, (matrices, width) in zip(work.copy_kinds, sides, strict=True):
        if copy_kind.copy == "none":
            yield "the MMA cannot read global memory, so an operand needs a copy"
        for matrix in matrices:
            yield from copy_kind_fits(copy_kind, (width if matrix.transposed else plan.tile_k) * 2)


def takes_copy_kinds(method: MmaScheme, operands: Iterable[Matrix]) -> bool:
    return method == MmaScheme() and all(matrix.bits == 16 for matrix in operands)


def copy_kind_fits(copy_kind: CopyKind, row_bytes: int) -> Iterator[str]:
    if copy_kind.transpose and copy_kind.copy != "plain":
        yield f"only a plain copy can transpose, and this one is {copy_kind.copy}"
    if copy_kind.swizzle >= 0 and copy_kind.copy != "tma":
        yield f"only a TMA copy takes a swizzle, and this one is {copy_kind.copy}"
    if copy_kind.swizzle > 0 and row_bytes % copy_kind.swizzle:
        yield f"a swizzle of {copy_kind.swizzle} bytes must divide the tile's rows of {row_bytes}"


def _format(plan: Plan, work: Workload) -> Iterator[str]:
    method = work.method
    if method.sparse_side == "b":
        yield f"the sparse operand must be the MMA's A, which needs swap={not plan.swap}"
    if method.decoded_side == "b":
        yield f"the computed operand must be the MMA's A, which needs swap={not plan.swap}"
    if (depth := method.promotion_depth) % plan.tile_k and plan.tile_k % depth:
        yield f"tile_k={plan.tile_k} must divide, or be a multiple of, a partial sum's {depth}"
    if method.scale_dtype and plan.tile_n % SCALE_ROWS:
        yield f"tile_n={plan.tile_n} must be a multiple of {SCALE_ROWS}, as tiles of scales are"
    if work.block and plan.swap:
        yield "a maximum must run along the MMA's columns, which needs swap=False"
    if work.block and plan.tile_n % work.block:
        yield f"tile_n={plan.tile_n} must hold whole blocks of a maximum's {work.block} columns"
    if plan.tile_k % (unit := depth_unit(work)):
        yield f"tile_k={plan.tile_k} must be a multiple of {unit} in this format"


def depth_unit(work: Workload) -> int:
    """Padded rows, rows of positions, words of scales and 16 bytes of codes each come whole."""
    padded = any(m.dtype.startswith(("float4", "float6")) and m.bits == 8 for m in work.a + work.b)
    if work.method.decoded_side:
        return max(16 * 8 // matrix.bits for matrix in work.a + work.b)
    return 128 if padded or work.method.sparse_side else max(1, 4 * work.method.scale_block)


def _shape(plan: Plan, work: Workload) -> Iterator[str]:
    unit = mma_rows(work.arch) * plan.cooperating_consumers
    if plan.tile_m % unit:
        yield (
            f"tile_m={plan.tile_m} must be a multiple of {unit}: each of "
            f"{plan.cooperating_consumers} consumers needs blocks of {mma_rows(work.arch)} rows"
        )
    for a in work.a:
        for b in work.b:
            depth, refusal = mma_verdict(work.arch, work.method, a, b, plan.tile_n, plan.cta_group)
            if refusal:
                yield f"tile_n={plan.tile_n} is not an MMA's width: {refusal}"
            if plan.tile_k % depth:
                yield f"tile_k={plan.tile_k} must be a multiple of the MMA's depth, {depth}"
    shared = (work.a, "n", plan.tile_m), (work.b, "m", plan.tile_n // plan.cta_group)
    for (matrices, axis, width), copy_kind in zip(shared, work.copy_kinds, strict=True):
        multicast = multicast_group(plan, axis)
        for matrix in matrices:
            rows, columns = (plan.tile_k, width) if matrix.transposed else (width, plan.tile_k)
            row_bytes = columns * matrix.bits // 8
            if not multicast.can_share(
                rows, row_bytes if copy_kind.swizzle < 0 else copy_kind.swizzle or 16
            ):
                yield (
                    f"cluster_{axis} needs {rows} rows to divide into {multicast.size} aligned runs"
                )
    for output in work.outputs:
        if plan.store_stages and not output.transposed and plan.tile_n * output.bits % 128:
            yield f"a TMA store needs rows of 16 bytes; tile_n={plan.tile_n} needs store_stages=0"


def _resources(plan: Plan, work: Workload) -> Iterator[str]:
    limits, registers = hardware.limits(work.arch), work.registers(plan.consumers)
    if (need := _consumer_registers(plan, work)) > registers.consumer:
        yield f"a consumer's thread needs {need} registers, and the limit is {registers.consumer}"
    if has_tensor_memory(work.arch):
        need = tensor_memory_columns(plan, work, plan.accumulators)
        if need > (limit := limits.tensor_memory_columns):
            yield f"it needs {need} columns of tensor memory, and the limit is {limit}"
    else:
        yield from wgmma_fits(plan.tile_n, registers)
    if (need := shared_bytes(plan, work)) > limits.shared_bytes:
        yield f"it needs {need} bytes of shared memory, and the limit is {limits.shared_bytes}"
