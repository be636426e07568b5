"""An estimate of a plan's running time, from its waves, its traffic and its shared memory."""

from math import gcd, log2, prod
from typing import NamedTuple

from ..backend.cuda.warps import STRIP_ROWS, SUBTILE_ROW_BYTES, WARPGROUP_WARPS
from ..plan import Plan
from ..tile_ir.stream_k import RECEIVED_VALUES
from ..tile_ir.tensors import LINE_BYTES, SECTOR_BYTES
from ..transform.work_sources import division_of
from .machines import Machine
from .work import Transfer, Work, ceil_div

_COPYING_STEPS = 32  # the time of a value that a single warpgroup copies, in instructions
_RECEIVED_COLUMNS = 2 * RECEIVED_VALUES  # of one piece, that a warp loads at once
_STREAMED_SUBTILE = 1.5  # Branches between its subtiles keep them from overlapping.
_CROWDING = 0.5  # the part of a neighbour's work that a CTA waits for
_REPACK_LAUNCH = 1.0  # what one more kernel and its scratch memory add
_REPACK_SHARE = 0.8  # of `dram_bytes`, that a repack reaches


def estimate_us(plan: Plan, work: Work, machine: Machine) -> float:
    """The microseconds that a call takes, in a stream of calls whose tensors are not in L2."""
    rows, columns = work.cluster_grid(plan)
    clusters = work.batch * rows * columns
    resident = machine.resident_clusters(plan.cluster_size) * plan.occupancy
    waves, left = ceil_div(clusters, resident), clusters % resident
    steps = ceil_div(work.steps, plan.split_k)
    streamers, runs, tail = division_of(left, steps, resident, plan.stream_k) or (0, 1, 0)
    last_steps = ceil_div(steps - tail, runs)
    at_once = max(min(clusters, resident), streamers) * plan.cluster_size
    all_steps = clusters * plan.cluster_size * steps

    traffic = _traffic(plan, work, machine, rows, columns)
    step = _step(plan, work, machine, traffic, at_once, refills=waves * steps > plan.stages)
    loop, (epilogue, exposed) = steps * step, _epilogue(plan, work, machine)
    ending = epilogue + exchange_us(work.sum_bytes, plan.split_k, machine)
    dram_bytes = _dram_reads(plan, work, machine, waves) + _dram_writes(plan, work)
    if streamers:
        pieces = runs + bool(tail)
        ending += combine_us(work.sum_bytes, machine) + bool(tail) * machine.tail
        ending += pieces * min(1, work.mma_width / _RECEIVED_COLUMNS) * machine.piece
        dram_bytes += (pieces - 1) * left * plan.cluster_size * work.sum_bytes
    if plan.scheduler == "one_shot":
        tile = loop + ending + machine.latency
    elif plan.ping_pong or plan.accumulators > 1:
        tile = machine.together(loop, epilogue)
    else:
        tile = loop + exposed
    macs = work.macs * work.steps * work.batch * work.m / plan.tile_m * work.n / plan.tile_n
    running = machine.sharing(
        (waves - 1) * tile + last_steps * step,
        dram_bytes / machine.dram_bytes * (1 + machine.idle * max(1 - at_once / machine.sms, 0)),
        all_steps * traffic.split_bytes / machine.split_bytes,
        all_steps * traffic.shared_bytes / machine.powered_bytes + macs / machine.powered_macs,
    )
    starting = machine.launch + machine.cluster * log2(plan.cluster_size)
    return starting + repack_us(work.repacked_bytes, machine) + running + ending


def exchange_us(sum_bytes: float, splits: int, machine: Machine) -> float:
    """The time for a cluster's splits of K to pass on the sums of a tile."""
    return sum_bytes * (1 - 1 / splits) / machine.exchanged_bytes


def combine_us(sum_bytes: float, machine: Machine) -> float:
    """That for stream-K's pieces, at the least."""
    return machine.combine + sum_bytes / machine.partial_bytes


class _Traffic(NamedTuple):
    """What one CTA moves in a step.

    Attributes:
        fetched_bytes: From L2, counting more for rows that straddle lines, and less if multicast.
        cold_bytes: Those that it waits for DRAM to bring, for itself or for another CTA.
        split_bytes: Those in rows that straddle lines, and again those that straddle sectors.
        zero_bytes: What TMA fills in beyond the tensors' edges, on average over the CTAs.
        shared_bytes: Into shared memory, and out of it to the tensor cores.
        copies, copied_values: TMA's instructions, and the values that threads copy.
    """

    fetched_bytes: float
    cold_bytes: float
    split_bytes: float
    zero_bytes: float
    shared_bytes: float
    copies: float
    copied_values: float


def _traffic(plan: Plan, work: Work, machine: Machine, rows: int, columns: int) -> _Traffic:
    """`rows` and `columns` count the grid's clusters."""
    fetched = cold = split = zeros = received = copies = by_threads = 0.0
    for load in work.loads:
        size, span = load.size_bytes, gcd(load.row_bytes, LINE_BYTES)
        straddling = max(0, span - load.alignment_bytes) / LINE_BYTES
        lines = (1 + straddling) * LINE_BYTES / span
        down, across = "m" in load.axes, "n" in load.axes
        sharers = (1 if down else plan.cluster_m) * (1 if across else plan.cluster_n)
        readers = (1 if down else rows) * (1 if across else columns)
        filled = size
        for extent, tile in _extents(load, plan, work):
            filled *= min(1, extent / tile)
            zeros += 0 if load.clipped else size * (-extent % tile) / (extent + -extent % tile)
        fetched += filled * (1 + machine.split_line * (lines - 1)) / sharers**machine.multicast
        cold += filled / sharers / load.reuse / readers**machine.shared_miss
        cuts = (LINE_BYTES - load.alignment_bytes) / LINE_BYTES
        cuts += load.alignment_bytes < SECTOR_BYTES
        split += filled * cuts * (1 + machine.narrow_box * (span < LINE_BYTES)) / sharers**2
        received += size if down else size / plan.cta_group
        copies += load.times * load.row_bytes / span
        by_threads += load.times * load.rows * load.columns * load.by_threads
    return _Traffic(fetched, cold, split, zeros, work.mma_bytes + received, copies, by_threads)


def _step(
    plan: Plan, work: Work, machine: Machine, traffic: _Traffic, ctas: int, refills: bool
) -> float:
    """One step of the loop when the pipeline is full, while so many `ctas` run."""
    # Consumers that wait for their dots hide that for one another.
    pause = machine.pause * work.waits + work.after_dot / machine.fmas
    mma = work.macs * (work.used if plan.split_k == 1 else 1) / machine.macs
    mma += pause / plan.cooperating_consumers**2
    if work.decoding:
        mma += work.decoding / machine.fmas + machine.handover * (plan.cooperating_consumers == 1)
    # One computes its A and then waits for its dot, while the others compute theirs.
    decoding = work.before_dot / machine.fmas
    decoding += bool(decoding) * (mma + machine.handover) / plan.cooperating_consumers
    loading = (
        traffic.fetched_bytes / machine.fetched_bytes + traffic.cold_bytes / machine.cold_bytes
    )
    loading *= 1 if 2 * ctas > machine.sms else machine.uncrowded
    loading += traffic.zero_bytes * ctas / machine.zero_bytes
    # The consumers hold one stage, or two if they decode by turns.
    in_flight = max(plan.stages - 1 - bool(work.decoding), 0.5)
    crowd = ceil_div(ctas, machine.sms)  # The CTAs of an SM share its units, but wait together.
    neighbour = max(work.macs / machine.macs, work.after_dot / machine.fmas)
    return machine.together(
        mma + (crowd - 1) * neighbour * _CROWDING,
        decoding,
        crowd * traffic.shared_bytes / machine.shared_bytes,
        crowd * loading,
        copying_us(traffic.copied_values, machine),
        (machine.latency + loading) / in_flight if refills else 0,
        machine.step + traffic.copies * machine.copy,
        machine.fetch * work.fetches,
    )


def repack_us(size_bytes: float, machine: Machine) -> float:
    """Half of the bytes are writes, and those that stay in L2 cost nothing."""
    moved = size_bytes - min(size_bytes, machine.l2_bytes) / 2
    return _REPACK_LAUNCH + moved / machine.dram_bytes / _REPACK_SHARE if size_bytes else 0


def copying_us(values: float, machine: Machine) -> float:
    return values * _COPYING_STEPS / machine.fmas


def _epilogue(plan: Plan, work: Work, machine: Machine) -> tuple[float, float]:
    """The time to store a tile, and the part of it that the consumers must wait through."""
    subtiles = size = 0.0
    warps = plan.cooperating_consumers * WARPGROUP_WARPS
    for store in work.stores:
        strips = store.times * store.rows / STRIP_ROWS / warps / min(plan.split_k, 2)
        subtiles += strips * ceil_div(store.row_bytes, SUBTILE_ROW_BYTES)
        row_bytes = STRIP_ROWS * store.bits // 8 if store.turned else store.row_bytes
        misaligned = gcd(row_bytes, store.alignment_bytes, SECTOR_BYTES) < SECTOR_BYTES
        awkward = store.turned / 2 + misaligned + 2 * (plan.store_stages == 0 or store.by_threads)
        slowdown = 1 + machine.partial_sector * awkward
        size += store.size_bytes * _filled(store, plan, work) * slowdown
    staging = subtiles * machine.subtile * (_STREAMED_SUBTILE if plan.stream_k else 1)
    staging += work.epilogue / plan.split_k / machine.fmas
    draining = size / plan.split_k / machine.store_bytes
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
    side = (machine.sms * plan.tile_m * plan.tile_n) ** 0.5  # of the square that a wave covers
    a_wave = by_axes["m"] * min(side / work.m, 1) + by_axes["n"] * min(side / work.n, 1)
    return max(once, waves * a_wave)


def _dram_writes(plan: Plan, work: Work) -> float:
    tiles = work.batch * work.m / plan.tile_m * work.n / plan.tile_n
    return tiles * sum([store.size_bytes for store in work.stores])


def _extents(transfer: Transfer, plan: Plan, work: Work) -> list[tuple[int, int]]:
    """The extent and the tile's size along each axis on which the tile moves."""
    return [(work.m, plan.tile_m) if x == "m" else (work.n, plan.tile_n) for x in transfer.axes]


def _filled(transfer: Transfer, plan: Plan, work: Work) -> float:
    """The share of the first tile that lies within its tensor."""
    return prod(min(1, extent / tile) for extent, tile in _extents(transfer, plan, work))
