"""An estimate of a plan's running time, from its waves, its traffic and its shared memory.

The workload here is already turned the way the plan computes it.
"""

from collections.abc import Mapping
from math import gcd, log2
from typing import Any

from ..backend.cuda.warps import (
    STRIP_ROWS,
    SUBTILE_ROW_BYTES,
    WARPGROUP_WARPS,
    has_tensor_memory,
    mma_rows,
)
from ..plan import Plan
from ..tiling.method import LINE_BYTES, Matrix
from .machines import Machine
from .workload import Workload

_QUANTISING_STEPS = 16  # instructions for one value, most of them an exact division's
_DECODING_STEPS = 4  # and for one that a prologue computes
_COPYING_STEPS = 20  # and the time of one that a single warpgroup copies, latency included


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def cluster_grid(plan: Plan, work: Workload) -> tuple[int, int]:
    """The rows and columns of clusters that cover one output matrix."""
    rows = ceil_div(work.m, plan.tile_m * plan.cluster_m)
    return rows, ceil_div(work.n, plan.tile_n * plan.cluster_n)


def estimate_us(plan: Plan, work: Workload, machine: Machine) -> float:
    """Leaves out the cost of a launch, which every plan pays."""
    rows, columns = cluster_grid(plan, work)
    clusters, resident = work.batch * rows * columns, machine.resident_clusters(plan.cluster_size)
    waves = ceil_div(clusters, resident)
    busy_sms = clusters * plan.cluster_size / waves
    steps = ceil_div(work.steps(plan.tile_k), plan.split_k)

    loop = steps * _step(plan, work, machine, busy_sms, waves)
    epilogue, exposed = _epilogue(plan, work, machine)
    if plan.scheduler == "one_shot":
        tile = loop + epilogue + machine.latency + machine.exchange * (plan.split_k > 1)
    elif plan.ping_pong or plan.accumulators > 1:
        tile = _together(machine, loop, epilogue)
    else:
        tile = loop + exposed
    last = loop + epilogue + machine.exchange * (plan.split_k > 1)
    readers = rows if work.m <= work.n else columns
    reads = _dram_reads(plan, work, machine, waves) / machine.dram_bytes
    reads *= 1 + machine.shared_miss * log2(min(readers, 4))
    running = _together(machine, (waves - 1) * tile + loop, reads)
    filling = _mma(plan, work, machine)
    return filling + running + last - loop + machine.cluster * log2(plan.cluster_size)


def least_us(outline: Mapping[str, Any], work: Workload, machine: Machine) -> float:
    """Quick, and never above the estimate for a plan with these tiles and clusters."""
    m, n, k, split = (outline[name] for name in ("tile_m", "tile_n", "tile_k", "split_k"))
    cluster_m, cluster_n = outline["cluster_m"], outline["cluster_n"]
    size = cluster_m * cluster_n * split
    clusters = work.batch * ceil_div(work.m, m * cluster_m) * ceil_div(work.n, n * cluster_n)
    waves = ceil_div(clusters, machine.resident_clusters(size) or 1)
    macs = m * n * work.results * max(work.a[0].bits, work.b[0].bits) / 16 * work.k / split
    mma = macs / machine.macs / (2 if work.method.sparse_side else 1)
    rows = min(m, work.m) * work.a_bits / cluster_n + min(n, work.n) * work.b_bits / cluster_m
    fetch = rows * work.k / 8 * clusters * cluster_m * cluster_n / machine.l2_load_bytes
    tiles = m * work.a_bits + n * work.b_bits / outline["cta_group"]
    shared = 2 * tiles * work.k / split / 8 / machine.shared_bytes
    steps = work.steps(k) / split * machine.step
    reads = _dram_bytes_once(work) / machine.dram_bytes
    running = _together(machine, waves * mma, fetch, waves * shared, waves * steps, reads)
    return running + machine.exchange * (split > 1) + machine.cluster * log2(size)


def _together(machine: Machine, *times: float) -> float:
    """Things that overlap take a little longer than the longest of them."""
    return sum(time**machine.overlap for time in times) ** (1 / machine.overlap)


def _step(plan: Plan, work: Workload, machine: Machine, busy_sms: float, waves: int) -> float:
    """One stage of the K loop, when the pipeline is full and L2 has the data."""
    a_rows, b_rows = min(plan.tile_m, work.m), min(plan.tile_n, work.n)
    a_bytes = a_rows * sum(_cost_bytes(a, plan.tile_m, plan, machine) for a in work.a)
    a_bytes *= work.a_bits / sum(a.bits for a in work.a)
    b_bytes = b_rows * sum(_cost_bytes(b, plan.tile_n, plan, machine) for b in work.b)
    fetched = a_bytes / plan.cluster_n + b_bytes / plan.cluster_m
    copies = sum(_panels(a, plan.tile_m, plan) for a in work.a)
    copies += sum(_panels(b, plan.tile_n // plan.cta_group, plan) for b in work.b)
    # The tiles at the edges hold up their whole wave.
    beyond = -work.m % plan.tile_m * work.a_bits + -work.n % plan.tile_n * work.b_bits
    zeros = beyond * plan.tile_k / 8 / LINE_BYTES / waves
    mma = _mma(plan, work, machine) + _pause(plan, work, machine)
    # Each block of rows reads all of B's tile again.
    blocks = plan.tile_m // mma_rows(work.arch)
    b_tile = plan.tile_n * work.b_bits / plan.cta_group
    read = (plan.tile_m * work.a_bits + blocks * b_tile) * plan.tile_k / 8
    return _together(
        machine,
        mma,
        _decoding(plan, work, machine, mma),
        (read + _received_bytes(plan, work)) / machine.shared_bytes,
        zeros * machine.zero_row,
        _copied_by_threads(plan, work) * _COPYING_STEPS / machine.fmas,
        fetched * busy_sms / machine.l2_load_bytes,
        (machine.latency + mma) / max(plan.stages - 1, 0.5),
        machine.step + copies * machine.copy,
        machine.latency * _scale_loads(plan, work),
    )


def _copied_by_threads(plan: Plan, work: Workload) -> int:
    """The values of one stage."""
    rows = plan.tile_m * len(work.a) * (plan.copy_a == "plain")
    return (rows + plan.tile_n * len(work.b) * (plan.copy_b == "plain")) * plan.tile_k


def _decoding(plan: Plan, work: Workload, machine: Machine, mma: float) -> float:
    """A consumer computes its A and then waits for its dot, while the others compute theirs."""
    if not work.packs_a:
        return 0
    time = plan.tile_m * plan.tile_k * len(work.a) * _DECODING_STEPS / machine.fmas
    return time + (mma + machine.pause / 2) / plan.cooperating_consumers


def _scale_loads(plan: Plan, work: Workload) -> float:
    """How often in a stage a consumer loads block scales, which it does only one block ahead."""
    if work.method.promotion_depth and any(matrix.scale_rows for matrix in work.a + work.b):
        return plan.tile_k / work.method.promotion_depth
    return 0


def _mma(plan: Plan, work: Workload, machine: Machine) -> float:
    bits = max(work.a[0].bits, work.b[0].bits)
    macs = plan.tile_m * plan.tile_n * plan.tile_k * work.results * bits / 16
    macs /= 2 if work.method.sparse_side else 1
    if plan.split_k == 1:
        macs *= work.k / (work.steps(plan.tile_k) * plan.tile_k)
    return macs / machine.macs * (machine.lone_consumer if plan.cooperating_consumers == 1 else 1)


def _pause(plan: Plan, work: Workload, machine: Machine) -> float:
    """What a stage loses when consumers wait for its dot. They hide that for one another."""
    sparse_wgmma = work.method.sparse_side and not has_tensor_memory(work.arch)
    time = machine.pause if sparse_wgmma or work.method.promotion_depth else 0
    if work.method.promotion_depth:
        # A scale that varies along the tile's rows is loaded for each column.
        by_column = work.scales_by_column(plan.tile_n)
        fmas = plan.tile_m * plan.tile_n * work.results
        time += fmas / machine.fmas * (12 * work.method.parts(plan.tile_k) if by_column else 1)
    return time / plan.cooperating_consumers**2


def _received_bytes(plan: Plan, work: Workload) -> float:
    rows = plan.tile_m * work.a_bits + plan.tile_n * work.b_bits / plan.cta_group
    return rows * plan.tile_k / 8


def _row_bytes(matrix: Matrix, width: int, plan: Plan) -> int:
    """The contiguous extent of an operand's tile."""
    return (width if matrix.transposed else plan.tile_k) * matrix.bits // 8


def _panels(matrix: Matrix, width: int, plan: Plan) -> float:
    row = _row_bytes(matrix, width, plan)
    return row / gcd(row, LINE_BYTES)


def _cost_bytes(matrix: Matrix, width: int, plan: Plan, machine: Machine) -> float:
    """One row of an operand, counted by the lines of L2 that its pieces touch."""
    span = gcd(_row_bytes(matrix, width, plan), LINE_BYTES)
    lines = 1 + max(0, span - matrix.alignment_bytes) / LINE_BYTES
    extra = lines * LINE_BYTES / span - 1
    return plan.tile_k * matrix.bits / 8 * (1 + machine.split_line * extra)


def _epilogue(plan: Plan, work: Workload, machine: Machine) -> tuple[float, float]:
    """The time to store a tile, and the part of it that the consumers must wait through."""
    warps = plan.cooperating_consumers * WARPGROUP_WARPS
    strips = plan.tile_m // STRIP_ROWS / warps / min(plan.split_k, 2)
    subtiles = size = 0.0
    for output in work.outputs:
        subtiles += strips * ceil_div(plan.tile_n * output.bits // 8, SUBTILE_ROW_BYTES)
        row = (STRIP_ROWS if output.transposed else plan.tile_n) * output.bits // 8
        misaligned = gcd(row, output.alignment_bytes, 32) < 32
        awkward = output.transposed + misaligned + 4 * (plan.store_stages == 0)
        real = min(plan.tile_m, work.m) * min(plan.tile_n, work.n) * output.bits / 8
        size += real * (1 + (machine.transposed_store - 1) * awkward)
    staging, draining = subtiles * machine.subtile, size / machine.store_bytes
    if work.block:
        staging += plan.tile_m * plan.tile_n / plan.split_k * _QUANTISING_STEPS / machine.fmas
    if has_tensor_memory(work.arch) or plan.store_stages == 0:
        return staging + draining, staging + draining
    return staging + draining, staging + draining * max(0, 1 - plan.store_stages / subtiles)


def _dram_reads(plan: Plan, work: Workload, machine: Machine, waves: int) -> float:
    """Each operand comes once, unless the waves that share it are too far apart for L2."""
    (a_row, b_row), once = _dram_rows(work), _dram_bytes_once(work)
    if min(work.m * a_row, work.n * b_row) < machine.l2_bytes / 2:
        return once
    wave_side = (machine.sms * plan.tile_m * plan.tile_n) ** 0.5
    return max(once, waves * wave_side * (a_row + b_row))


def _dram_rows(work: Workload) -> tuple[float, float]:
    """The bytes of one row of A, and of B."""
    return work.a_bits * work.k / 8 / work.a[0].reuse, work.b_bits * work.k / 8 / work.b[0].reuse


def _dram_bytes_once(work: Workload) -> float:
    a_row, b_row = _dram_rows(work)
    return work.batch * (work.m * a_row + work.n * b_row)
