"""The tiles, consumers, clusters and splits that are worth weighing for a product."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product as every
from math import ceil
from typing import Any

from ...backend.cuda.hardware import SM
from ...backend.cuda.warps import has_tensor_memory, mma_rows
from ...transform.work_sources import division_of
from ..cost import combine_us
from ..machines import machine_of
from ..work import Fields, ceil_div, options
from .product import ProductShape

_WIDTHS = range(8, SM.max_mma_columns + 1, 8)
_CLUSTER = "cluster_m", "cluster_n", "cta_group"
_FEW_WAVES = 4
_MOST_STREAMED_WAVES = 8  # After so many, the last one matters little.
_MOST_WAVES_IN_PARTS = 3  # float32's parts outgrow L2 soon.


def outlines(product: ProductShape, fixed: Fields) -> Iterator[dict[str, Any]]:
    sms = machine_of(product.arch).sms
    waves = _MOST_WAVES_IN_PARTS if product.scheme.in_parts else _MOST_STREAMED_WAVES
    clusters = list(_clusters(product, fixed))
    narrowest = {
        across: list(filter(product.suits_few_rows, _widths(product, across)))
        for _, across, _ in clusters
    }
    depths = [options(fixed, "tile_k", _depths(product, few, fixed)) for few in (False, True)]
    for consumers, shape in every(_consumer_arrangements(product, fixed), clusters):
        cluster_m, cluster_n, _ = shape
        rows = ceil_div(product.m, consumers["tile_m"] * cluster_m) * cluster_m
        if not fixed and _has_idle_rows(product, consumers, cluster_m):
            continue
        size, cluster = cluster_m * cluster_n, dict(zip(_CLUSTER, shape, strict=True))
        for tile_n in options(fixed, "tile_n", narrowest[cluster_n]):
            tiles = product.batch * rows * ceil_div(product.n, tile_n * cluster_n) * cluster_n
            splits = _splits(tiles, sms, bool(product.decoded_side))
            if consumers["ping_pong"]:
                splits = [1] if tiles > sms or fixed else []  # It needs a second tile to turn to.
            for split_k, tile_k in every(
                options(fixed, "split_k", splits), depths[tiles <= _FEW_WAVES * sms]
            ):
                sizes = {"tile_n": tile_n, "tile_k": tile_k, "split_k": split_k}
                outline = consumers | cluster | sizes
                yield outline | {"stream_k": fixed.get("stream_k", 0)}
                if split_k == 1 and tiles < waves * sms and may_stream(fixed, size):
                    last_wave = tiles % sms // size, product.steps(tile_k), sms // size
                    if division_of(*last_wave, gain := least_gain(outline, product)):
                        yield outline | {"stream_k": gain}


@lru_cache(maxsize=1024)
def _splits(tiles: int, sms: int, decodes: bool) -> list[int]:
    """Splitting K pays only while it puts idle SMs to work. One that decodes needs them all."""
    counts = range(2, 9) if decodes else (2, 3, 4, 6, 8)
    return [1, *(s for s in counts if sms / 3 < tiles * s <= sms or s == 8 < sms / tiles)]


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


def _widths(product: ProductShape, cluster_n: int) -> list[int]:
    """Widths that every MMA has, and the narrowest one for each number of tiles.

    Each tile decodes its weights again, so one a little short of a round size costs too much.
    """
    widths = [x for x in _WIDTHS if x <= 128 or x % 32 == 0] if product.decoded_side else _WIDTHS
    narrowest = {ceil_div(product.n, width * cluster_n): width for width in reversed(widths)}
    return sorted({*narrowest.values(), 32, 64, 128, 256})


def _depths(product: ProductShape, are_few: bool, fixed: Fields) -> list[int]:
    """One swizzle span of K, or two where tiles are few, and so likely small, or are promoted."""
    span = product.span_depth
    deeper_pays = are_few
    if product.scheme.promotion_depth:  # On Blackwell the ring of sums overlaps the scaling.
        deeper_pays = not has_tensor_memory(product.arch)
    depths = [span, 2 * span] if product.channels > span and deeper_pays else [span]
    # Each tap ends in a step that is partly zeros, which a shallower step spares.
    shallow = [depth for depth in (span // 2, span // 4) if -product.channels % span >= depth]
    if product.scheme.in_parts:
        return depths
    if product.packs_a(fixed.get("read_a", "none")):  # Its tiles take registers.
        return [span, span // 2, span // 4]
    if product.has_images and product.takes_copy_kinds and product.k <= span // 2:
        return [min(x for x in shallow if x >= product.channels)]  # TMA is slow to fill in zeros.
    return depths + shallow if product.taps > 1 else depths
