"""The tiles, consumers, clusters and splits that are worth weighing for a product."""

from collections.abc import Iterator, Sequence
from itertools import product as every
from math import ceil, inf, log2
from typing import Any

from ...backend.cuda.hardware import SM, limits
from ...backend.cuda.warps import SUBTILE_BYTES, WARPGROUP_WARPS, has_tensor_memory, mma_rows
from ...plan import MAX_SLOTS
from ...tile_ir.registers import SPARE_REGISTERS
from ...transform.work_sources import division_of
from ..cost import combine_us, exchange_us
from ..machines import machine_of
from ..work import Fields, ceil_div, options
from .product import ProductShape

WIDTHS = range(8, SM.max_mma_columns + 1, 8)
_MOST_STREAMED_WAVES = 8  # After so many, the last one matters little.
_MOST_WAVES_IN_PARTS = 3  # Pieces share no loads, and float32's parts outgrow L2 soon.
_MOST_VALUES = SM.warpgroup_warps * SM.warp_threads * (SM.max_thread_registers - SPARE_REGISTERS)


def outlines(
    product: ProductShape, fixed: Fields, widths: Sequence[int]
) -> Iterator[dict[str, Any]]:
    sms = machine_of(product.arch).sms
    waves = _MOST_WAVES_IN_PARTS if product.scheme.in_parts else _MOST_STREAMED_WAVES
    for consumers, (cluster_m, cluster_n, cta_group) in every(
        _consumer_arrangements(product, fixed), _clusters(product, fixed)
    ):
        rows = ceil_div(product.m, consumers["tile_m"] * cluster_m) * cluster_m
        if not fixed and _has_idle_rows(product, consumers, cluster_m):
            continue
        for tile_n in options(fixed, "tile_n", _widths(widths, product.n, cluster_n)):
            tiles = product.batch * rows * ceil_div(product.n, tile_n * cluster_n) * cluster_n
            # Splitting K pays only while it puts idle SMs to work.
            splits = [1] + [
                s for s in (2, 3, 4, 6, 8) if sms / 3 < tiles * s <= sms or s == 8 < sms / tiles
            ]
            if consumers["ping_pong"]:
                splits = [1] if tiles > sms or fixed else []  # It needs a second tile to turn to.
            for split_k, tile_k in every(
                options(fixed, "split_k", splits),
                options(fixed, "tile_k", _depths(product, tiles, fixed)),
            ):
                outline = consumers | {
                    "tile_n": tile_n,
                    "tile_k": tile_k,
                    "cluster_m": cluster_m,
                    "cluster_n": cluster_n,
                    "cta_group": cta_group,
                    "split_k": split_k,
                }
                yield outline | {"stream_k": fixed.get("stream_k", 0)}
                if split_k == 1 and may_stream(fixed, cluster_m * cluster_n):
                    gain, size = least_gain(outline, product), cluster_m * cluster_n
                    last_wave = tiles % sms // size, product.steps(tile_k), sms // size
                    if tiles < waves * sms and division_of(*last_wave, gain):
                        yield outline | {"stream_k": gain}


def may_stream(fixed: Fields, cluster_size: int) -> bool:
    """Whether it is ours to choose. Whoever fixes `split_k` has said how K is divided.

    Clusters of more than two do not all fit at once, though the launcher takes them to.
    """
    return cluster_size <= 2 and "stream_k" not in fixed and "split_k" not in fixed


def least_gain(outline: Fields, product: ProductShape) -> int:
    """The steps that stream-K's combine is worth."""
    m, n, k = outline["tile_m"], outline["tile_n"], outline["tile_k"]
    machine = machine_of(product.arch)
    loads = (m * product.a_bits + n * product.b_bits) * k / 8 / machine.shared_bytes
    step = max(m * n * k * product.macs_a_value / machine.macs, 2 * loads, machine.step)
    return ceil(combine_us(m * n * product.results * 4, machine) / step)


def least_us(outline: Fields, product: ProductShape) -> float:
    """A quick time that is never above the cost model's for a plan with this outline."""
    m, n, k, split = outline["tile_m"], outline["tile_n"], outline["tile_k"], outline["split_k"]
    machine, promoted = machine_of(product.arch), bool(product.scheme.promotion_depth)
    cooperating = 1 if outline["ping_pong"] else outline["consumers"]
    sums = promoted + (0 if has_tensor_memory(product.arch) else product.scheme.parts(k))
    if sums * m * n * product.results > cooperating * _MOST_VALUES:
        return inf
    down, across, pair = outline["cluster_m"], outline["cluster_n"], outline["cta_group"]
    rows, columns = ceil_div(product.m, m * down), ceil_div(product.n, n * across)
    clusters = product.batch * rows * columns
    resident = machine.resident_clusters(size := down * across * split) or 1
    left, gain = clusters % resident, outline.get("stream_k", 0)
    streamers, runs, tail = division_of(left, product.steps(k), resident, gain) or (0, 1, 0)
    waves = ceil_div(clusters, resident) - 1 + (1 - tail / product.steps(k)) / runs
    depth, steps = waves * product.k / split, waves * product.steps(k) / split
    a_bytes, b_bytes, ctas = product.a_bits / 8, product.b_bits / 8, clusters * size
    fetched = min(m, product.m) * a_bytes / across**machine.multicast
    fetched += min(n, product.n) * b_bytes / down**machine.multicast
    cold = min(m, product.m) * a_bytes / across / product.a[0].reuse / columns**machine.shared_miss
    cold += min(n, product.n) * b_bytes / down / product.b[0].reuse / rows**machine.shared_miss
    loading = depth * (fetched / machine.fetched_bytes + cold / machine.cold_bytes)
    loading *= 1 if 2 * max(ctas, streamers * size) > machine.sms else machine.uncrowded
    shared = 2 * m * a_bytes + (1 + m // mma_rows(product.arch)) * n * b_bytes / pair
    mma = m * n * product.macs_a_value / machine.macs
    pause = promoted * (machine.pause + m * n / machine.fmas) / cooperating**2
    stage_bytes = k * (m * a_bytes + n * b_bytes / pair)
    most_stages = min(limits(product.arch).shared_bytes / stage_bytes, MAX_SLOTS)
    loops = machine.together(
        depth * mma + steps * pause,
        loading,
        depth * shared / machine.shared_bytes,
        (steps > most_stages) * (steps * machine.latency + loading) / max(most_stages - 0.5, 0.5),
        steps * (machine.step + 2 * machine.copy),
    )
    stored = sum([output.bits for output in product.outputs]) / 8
    running = machine.sharing(
        loops,
        (product.operand_bytes + product.batch * product.m * product.n * stored)
        / machine.dram_bytes,
        clusters * down * across * product.k * shared / machine.powered_bytes
        + product.batch
        * product.m
        * product.n
        * product.k
        * product.macs_a_value
        / machine.powered_macs,
    )
    sum_bytes = m * n * product.results * 4
    ending = exchange_us(sum_bytes, split, machine)
    ending += (
        m
        * n
        * stored
        / SUBTILE_BYTES
        / (cooperating * WARPGROUP_WARPS * min(split, 2))
        * machine.subtile
    )
    if streamers:
        ending += combine_us(sum_bytes, machine)
    return machine.launch + machine.cluster * log2(size) + running + ending


def _has_idle_rows(product: ProductShape, consumers: Fields, cluster_m: int) -> bool:
    """Whether one of a cluster's consumers would never have a row of the matrix."""
    sharers = cluster_m * (1 if consumers["ping_pong"] else consumers["consumers"])
    return consumers["tile_m"] * cluster_m // sharers * (sharers - 1) >= product.m


def _consumer_arrangements(product: ProductShape, fixed: Fields) -> Iterator[dict[str, Any]]:
    on_blackwell = has_tensor_memory(product.arch)
    for ping_pong in options(fixed, "ping_pong", [False] if on_blackwell else [False, True]):
        usual = [2] if ping_pong else [1] if on_blackwell and "tile_m" not in fixed else [1, 2, 3]
        for consumers in options(fixed, "consumers", usual):
            rows = mma_rows(product.arch) * (1 if ping_pong else consumers)
            # Windows come from L2, not DRAM, so narrow tiles gain from sharing B more widely.
            blocks = (1, 2, 4) if product.a[0].reuse > 1 else (1, 2)
            heights = [rows]
            if not on_blackwell and consumers < 3:
                heights = [rows * count for count in blocks if rows * (count // 2) < product.m]
            for tile_m in options(fixed, "tile_m", heights):
                yield {"tile_m": tile_m, "consumers": consumers, "ping_pong": ping_pong}


def _clusters(product: ProductShape, fixed: Fields) -> Iterator[tuple[int, int, int]]:
    pairs = [1, 2] if has_tensor_memory(product.arch) else [1]
    for cta_group in options(fixed, "cta_group", pairs):
        for cluster_m in options(fixed, "cluster_m", [*range(cta_group, 3)]):
            for cluster_n in options(fixed, "cluster_n", [1, 2] if cluster_m == 1 else [1]):
                yield cluster_m, cluster_n, cta_group


def _widths(widths: Sequence[int], n: int, cluster_n: int) -> list[int]:
    """Widths that every MMA has, and the narrowest one for each number of tiles."""
    narrowest = {ceil_div(n, width * cluster_n): width for width in reversed(widths)}
    return sorted({*narrowest.values(), 32, 64, 128, 256})


def _depths(product: ProductShape, tiles: int, fixed: Fields) -> list[int]:
    """One swizzle span of K, or two where tiles are few, and so likely small, or are promoted."""
    span = product.span_depth
    deeper_pays = tiles <= 4 * machine_of(product.arch).sms
    if product.scheme.promotion_depth:  # On Blackwell the ring of sums overlaps the scaling.
        deeper_pays = not has_tensor_memory(product.arch)
    depths = [span, 2 * span] if product.channels > span and deeper_pays else [span]
    # Each tap ends in a step that is partly zeros, which a shallower step spares.
    shallow = [depth for depth in (span // 2, span // 4) if -product.channels % span >= depth]
    if product.scheme.in_parts:
        return depths
    if product.packs_a(fixed.get("read_a", "none")):  # Its tiles take registers.
        return [span, span // 2, span // 4]
    return depths + shallow if product.taps > 1 else depths
