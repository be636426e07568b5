"""Times that the cost model's cannot be below, for all of a product's outlines at once.

The search weighs outlines in this order, and stops at the first that cannot win.
"""

from collections.abc import Sequence
from operator import itemgetter

import numpy as np

from ...backend.cuda.hardware import SM, limits
from ...backend.cuda.warps import SUBTILE_BYTES, WARPGROUP_WARPS, has_tensor_memory, mma_rows
from ...plan import MAX_SLOTS
from ...tile_ir.registers import SPARE_REGISTERS
from ...transform.work_sources import division_of
from ..cost import combine_us, exchange_us
from ..machines import machine_of
from ..work import Fields
from .product import ProductShape

_MOST_VALUES = SM.warpgroup_warps * SM.warp_threads * (SM.max_thread_registers - SPARE_REGISTERS)
_FIELDS = itemgetter(
    *("tile_m", "tile_n", "tile_k", "consumers", "ping_pong"),
    *("cluster_m", "cluster_n", "cta_group", "split_k", "stream_k"),
)


def least_us(outlines: Sequence[Fields], product: ProductShape) -> list[float]:
    """It is infinite for an outline whose sums cannot fit in registers."""
    if not outlines:
        return []
    machine, scheme = machine_of(product.arch), product.scheme
    m, n, k, consumers, ping_pong, down, across, pair, split, gain = np.array(
        list(map(_FIELDS, outlines))
    ).T
    cooperating, size = np.where(ping_pong, 1, consumers), down * across * split
    rows, columns = -(-product.m // (m * down)), -(-product.n // (n * across))
    clusters, all_steps = product.batch * rows * columns, product.taps * -(-product.channels // k)
    resident = np.array([machine.resident_clusters(x) or 1 for x in size.tolist()])
    last_waves = np.array([clusters % resident, all_steps, resident, gain]).T.tolist()
    divisions = [(wave[-1] and division_of(*wave)) or (0, 1, 0) for wave in last_waves]
    streamers, runs, tail = np.array(divisions).T
    waves = -(-clusters // resident) - 1 + (1 - tail / all_steps) / runs
    depth, steps = waves * product.k / split, waves * all_steps / split

    a_bytes, b_bytes = product.a_bits / 8, product.b_bits / 8
    a, b = np.minimum(m, product.m) * a_bytes, np.minimum(n, product.n) * b_bytes
    fetched = a / across**machine.multicast + b / down**machine.multicast
    cold = a / across / product.a[0].reuse / columns**machine.shared_miss
    cold += b / down / product.b[0].reuse / rows**machine.shared_miss
    loading = depth * (fetched / machine.fetched_bytes + cold / machine.cold_bytes)
    loading[2 * np.maximum(clusters, streamers) * size <= machine.sms] *= machine.uncrowded
    shared = 2 * m * a_bytes + (1 + m // mma_rows(product.arch)) * n * b_bytes / pair
    pause = bool(scheme.promotion_depth) * (machine.pause + m * n / machine.fmas) / cooperating**2
    stages = limits(product.arch).shared_bytes / (k * (m * a_bytes + n * b_bytes / pair))
    stages = np.clip(stages, 1, MAX_SLOTS)
    loops = machine.together(
        depth * m * n * product.macs_a_value / machine.macs + steps * pause,
        loading,
        depth * shared / machine.shared_bytes,
        (steps > stages) * (steps * machine.latency + loading) / np.maximum(stages - 1, 0.5),
        steps * (machine.step + 2 * machine.copy),
    )

    outputs = product.batch * product.m * product.n
    stored = sum(output.bits for output in product.outputs) / 8
    power = shared * product.k * clusters * down * across / machine.powered_bytes
    power += outputs * product.k * product.macs_a_value / machine.powered_macs
    dram = (product.operand_bytes + outputs * stored) / machine.dram_bytes
    sum_bytes, subtiles = m * n * product.results * 4, m * n * stored / SUBTILE_BYTES
    ending = exchange_us(sum_bytes, split, machine)
    ending += (streamers > 0) * combine_us(sum_bytes, machine)
    ending += subtiles / (cooperating * WARPGROUP_WARPS * np.minimum(split, 2)) * machine.subtile
    starting = machine.launch + machine.cluster * np.log2(size)

    sums = np.full_like(m, bool(scheme.promotion_depth))
    if not has_tensor_memory(product.arch):
        sums += np.array(list(map(scheme.parts, k.tolist())))
    fits = sums * m * n * product.results <= cooperating * _MOST_VALUES
    times = starting + machine.sharing(loops, dram, power) + ending
    return list(np.where(fits, times, np.inf).tolist())
