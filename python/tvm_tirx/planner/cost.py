"""An estimate of a plan's running time, from its waves, its traffic and its shared memory."""

from math import gcd, log2, prod

from ..backend.cuda.warps import STRIP_ROWS, SUBTILE_ROW_BYTES, WARPGROUP_WARPS
from ..plan import Plan
from ..transform.work_sources import streaming_clusters
from .machines import Machine
from .work import LINE_BYTES, Transfer, Work, ceil_div

_COPYING_STEPS = 20  # the time of a value that a single warpgroup copies, in instructions
_REPACK_LAUNCH = 2.5  # what one more kernel and its scratch memory add


def estimate_us(plan: Plan, work: Work, machine: Machine) -> float:
    """The time in microseconds, less the cost of a launch, which every plan pays."""
    rows, columns = work.cluster_grid(plan)
    clusters, resident = work.batch * rows * columns, machine.resident_clusters(plan.cluster_size)
    waves = ceil_div(clusters, resident)
    steps, left = ceil_div(work.steps, plan.split_k), clusters % resident
    streamers = streaming_clusters(left, steps, resident, plan.stream_k) if plan.stream_k else 0
    last_steps = ceil_div(left * steps, streamers) if streamers else steps
    busy_sms = clusters * steps * plan.cluster_size / ((waves - 1) * steps + last_steps)

    step = _step(plan, work, machine, busy_sms, waves)
    loop = steps * step
    epilogue, exposed = _epilogue(plan, work, machine)
    ending = epilogue + machine.exchange * (plan.split_k > 1)
    if streamers:
        ending += combine_us(work.sum_bytes, machine) * (1 + bool(streamers % left) / 2)
    if plan.scheduler == "one_shot":
        tile = loop + ending + machine.latency
    elif plan.ping_pong or plan.accumulators > 1:
        tile = machine.together(loop, epilogue)
    else:
        tile = loop + exposed
    readers = rows if work.m <= work.n else columns
    reads = _dram_reads(plan, work, machine, waves) / machine.dram_bytes
    reads *= 1 + machine.shared_miss * log2(min(readers, 4))
    running = machine.together((waves - 1) * tile + last_steps * step, reads)
    filling = _mma(plan, work, machine) + repack_us(work.repacked_bytes, machine)
    return filling + running + ending + machine.cluster * log2(plan.cluster_size)


def combine_us(sum_bytes: float, machine: Machine) -> float:
    """The time for stream-K's pieces to pass on the sums of a tile."""
    return machine.combine + sum_bytes / machine.partial_bytes


def _step(plan: Plan, work: Work, machine: Machine, busy_sms: float, waves: int) -> float:
    """One step of the loop, when the pipeline is full and L2 has the data."""
    fetched = received = zeros = copies = by_threads = 0.0
    sharers = {"m": plan.cluster_m, "n": plan.cluster_n}
    for load in work.loads:
        halves = 1 if "m" in load.axes else plan.cta_group
        span = gcd(load.row_bytes, LINE_BYTES)
        lines = (1 + max(0, span - load.alignment_bytes) / LINE_BYTES) * LINE_BYTES / span
        size = load.size_bytes * _filled(load, plan, work) * (1 + machine.split_line * (lines - 1))
        fetched += size / prod(count for axis, count in sharers.items() if axis not in load.axes)
        received += load.size_bytes / halves
        # The tiles at the edges hold up their whole wave.
        overhang = sum(-extent % tile / tile for extent, tile in _extents(load, plan, work))
        zeros += load.size_bytes * overhang / LINE_BYTES / waves
        copies += load.times * load.row_bytes / span
        by_threads += load.times * load.rows * load.columns * load.by_threads
    # Consumers that wait for their dots hide that for one another.
    pause = machine.pause * work.waits + work.after_dot / machine.fmas
    mma = _mma(plan, work, machine) + pause / plan.cooperating_consumers**2
    # One computes its A and then waits for its dot, while the others compute theirs.
    decoding = work.before_dot / machine.fmas
    decoding += bool(decoding) * (mma + machine.pause / 2) / plan.cooperating_consumers
    return machine.together(
        mma,
        decoding,
        (work.mma_bytes + received) / machine.shared_bytes,
        zeros * machine.zero_row,
        copying_us(by_threads, machine),
        fetched * busy_sms / machine.l2_load_bytes,
        (machine.latency + mma) / max(plan.stages - 1, 0.5),
        machine.step + copies * machine.copy,
        machine.latency * work.fetches,
    )


def repack_us(size_bytes: float, machine: Machine) -> float:
    return _REPACK_LAUNCH + size_bytes / machine.dram_bytes if size_bytes else 0


def copying_us(values: float, machine: Machine) -> float:
    return values * _COPYING_STEPS / machine.fmas


def _mma(plan: Plan, work: Work, machine: Machine) -> float:
    macs = work.macs * (work.used if plan.split_k == 1 else 1)
    return macs / machine.macs * (machine.lone_consumer if plan.cooperating_consumers == 1 else 1)


def _epilogue(plan: Plan, work: Work, machine: Machine) -> tuple[float, float]:
    """The time to store a tile, and the part of it that the consumers must wait through."""
    subtiles = size = 0.0
    warps = plan.cooperating_consumers * WARPGROUP_WARPS
    for store in work.stores:
        strips = store.times * store.rows / STRIP_ROWS / warps / min(plan.split_k, 2)
        subtiles += strips * ceil_div(store.row_bytes, SUBTILE_ROW_BYTES)
        row_bytes = STRIP_ROWS * store.bits // 8 if store.turned else store.row_bytes
        misaligned = gcd(row_bytes, store.alignment_bytes, 32) < 32
        awkward = store.turned + misaligned + 4 * (plan.store_stages == 0 or store.by_threads)
        slowdown = 1 + (machine.transposed_store - 1) * awkward
        size += store.size_bytes * _filled(store, plan, work) * slowdown
    staging = subtiles * machine.subtile + work.epilogue / plan.split_k / machine.fmas
    draining = size / machine.store_bytes
    hidden = 0 if machine.has_tensor_memory else min(1, plan.store_stages / (subtiles or 1))
    return staging + draining, staging + draining * (1 - hidden)


def _dram_reads(plan: Plan, work: Work, machine: Machine, waves: int) -> float:
    """Each tensor comes once, unless the waves that share it are too far apart for L2."""
    by_axes = dict.fromkeys(("", "m", "n", "mn"), 0.0)  # the bytes of one batch
    for load in work.loads:
        tiles = prod(extent / tile for extent, tile in _extents(load, plan, work))
        by_axes[load.axes] += tiles * load.size_bytes * work.steps * work.used / load.reuse
    once = work.batch * sum(by_axes.values())
    if min(by_axes["m"], by_axes["n"]) < machine.l2_bytes / 2:
        return once
    wave_side = (machine.sms * plan.tile_m * plan.tile_n) ** 0.5
    return max(once, waves * wave_side * (by_axes["m"] / work.m + by_axes["n"] / work.n))


def _extents(transfer: Transfer, plan: Plan, work: Work) -> list[tuple[int, int]]:
    """The extent and the tile's size along each axis on which the tile moves."""
    return [(work.m, plan.tile_m) if x == "m" else (work.n, plan.tile_n) for x in transfer.axes]


def _filled(transfer: Transfer, plan: Plan, work: Work) -> float:
    """The share of the first tile that lies within its tensor."""
    return prod(min(1, extent / tile) for extent, tile in _extents(transfer, plan, work))
