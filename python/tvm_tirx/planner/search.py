"""Rank the legal plans of a workload, keeping whatever fields the user has fixed."""

from bisect import insort
from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from typing import Any

from ..backend.cuda import hardware
from ..backend.cuda.warps import has_tensor_memory, mma_rows
from ..errors import ScheduleError
from ..plan import MAX_SLOTS, Plan
from ..tiling.method import LINE_BYTES
from . import rules
from .cost import ceil_div, cluster_grid, estimate_us, least_us
from .machines import machine_of
from .workload import Workload

type Fields = Mapping[str, Any]

_WIDTHS = range(8, 257, 8)
_SWIZZLE_BITS = 1024
_DEPTH_IN_FLIGHT = 896


class NoPlan(ScheduleError):
    """No legal plan has the fixed fields."""


def ranked_plans(work: Workload, fixed: Fields, count: int) -> list[Plan]:
    """At most `count` legal plans, the fastest by the cost model first."""
    machine, outlines = machine_of(work.arch), []
    for swap in _options(fixed, "swap", (False, True)):
        turned = (work.swapped if swap else work).with_copy_kinds(fixed)
        if turned.method.decoded_side != "b" or "swap" in fixed:
            outlines += [(outline, turned, swap) for outline in _outlines(turned, fixed)]
    bounds = [least_us(outline, turned, machine) for outline, turned, _ in outlines]
    best: list[tuple[float, int, Plan]] = []
    refusals = {}
    for number in sorted(range(len(outlines)), key=bounds.__getitem__):
        if len(best) == count and bounds[number] > best[-1][0]:
            break
        outline, turned, swap = outlines[number]
        plan = _completed({**outline, **turned.plain_copies, "swap": swap}, turned, fixed)
        if broken := rules.violation(plan, turned):
            refusals[number] = plan, broken
        else:
            insort(best, (estimate_us(plan, turned, machine), number, plan))
            del best[count:]
    if not best:
        plan, broken = refusals[0]
        raise NoPlan(f"{plan} is illegal for {work.arch}: {broken}")
    return [plan for _, _, plan in best]


def _options[T](fixed: Fields, name: str, usual: Iterable[T]) -> list[T]:
    return [fixed[name]] if name in fixed else list(usual)


def _outlines(work: Workload, fixed: Fields) -> Iterator[dict[str, Any]]:
    """The choices that the cost model weighs."""
    sms = machine_of(work.arch).sms
    for consumers, (cluster_m, cluster_n, cta_group) in product(
        _consumer_arrangements(work, fixed), _clusters(work, fixed)
    ):
        rows = ceil_div(work.m, consumers["tile_m"] * cluster_m) * cluster_m
        if not fixed and _has_idle_rows(work, consumers, cluster_m):
            continue
        for tile_n in _options(fixed, "tile_n", _widths(work.n, cluster_n)):
            tiles = work.batch * rows * ceil_div(work.n, tile_n * cluster_n) * cluster_n
            # Splitting K pays only while it puts idle SMs to work.
            splits = [1] + [
                s for s in (2, 3, 4, 6, 8) if sms / 3 < tiles * s <= sms or s == 8 < sms / tiles
            ]
            if consumers["ping_pong"]:
                splits = [1] if tiles > sms or fixed else []  # It needs a second tile to turn to.
            for split_k, tile_k in product(
                _options(fixed, "split_k", splits), _options(fixed, "tile_k", _depths(work, tiles))
            ):
                yield consumers | {
                    "tile_n": tile_n,
                    "tile_k": tile_k,
                    "cluster_m": cluster_m,
                    "cluster_n": cluster_n,
                    "cta_group": cta_group,
                    "split_k": split_k,
                }


def _has_idle_rows(work: Workload, consumers: Fields, cluster_m: int) -> bool:
    """Whether one of a cluster's consumers would never have a row of the matrix."""
    sharers = cluster_m * (1 if consumers["ping_pong"] else consumers["consumers"])
    return consumers["tile_m"] * cluster_m // sharers * (sharers - 1) >= work.m


def _consumer_arrangements(work: Workload, fixed: Fields) -> Iterator[dict[str, Any]]:
    on_blackwell = has_tensor_memory(work.arch)
    for ping_pong in _options(fixed, "ping_pong", [False] if on_blackwell else [False, True]):
        usual = [2] if ping_pong else [1] if on_blackwell and "tile_m" not in fixed else [1, 2, 3]
        for consumers in _options(fixed, "consumers", usual):
            rows = mma_rows(work.arch) * (1 if ping_pong else consumers)
            # Windows come from L2, not DRAM, so narrow tiles gain from sharing B more widely.
            blocks = (1, 2, 4) if work.a[0].reuse > 1 else (1, 2)
            heights = [rows]
            if not on_blackwell and consumers < 3:
                heights = [rows * count for count in blocks if rows * (count // 2) < work.m]
            for tile_m in _options(fixed, "tile_m", heights):
                yield {"tile_m": tile_m, "consumers": consumers, "ping_pong": ping_pong}


def _clusters(work: Workload, fixed: Fields) -> Iterator[tuple[int, int, int]]:
    pairs = [1, 2] if has_tensor_memory(work.arch) else [1]
    for cta_group in _options(fixed, "cta_group", pairs):
        for cluster_m in _options(fixed, "cluster_m", range(cta_group, 3)):
            for cluster_n in _options(fixed, "cluster_n", [1, 2] if cluster_m == 1 else [1]):
                yield cluster_m, cluster_n, cta_group


def _widths(n: int, cluster_n: int) -> list[int]:
    """Widths that every MMA has, and the narrowest one for each number of tiles."""
    narrowest = {ceil_div(n, width * cluster_n): width for width in reversed(_WIDTHS)}
    return sorted({*narrowest.values(), 32, 64, 128, 256})


def _depths(work: Workload, tiles: int) -> list[int]:
    """One swizzle span of K, or two where tiles are few, and so likely small, or are promoted."""
    span = max(_SWIZZLE_BITS // min(m.bits for m in work.a + work.b), rules.depth_unit(work))
    deeper_pays = tiles <= 4 * machine_of(work.arch).sms or work.method.promotion_depth
    depths = [span, 2 * span] if work.channels > span and deeper_pays else [span]
    # Each tap ends in a step that is partly zeros, which a shallower step spares.
    shallow = [depth for depth in (span // 2, span // 4) if -work.channels % span >= depth]
    if work.packs_a:  # Its tiles take registers, and B's are far larger.
        return [span, span // 2, span // 4]
    return depths + shallow if work.taps > 1 else depths


def _completed(outline: dict[str, Any], work: Workload, fixed: Fields) -> Plan:
    """Fill in the fields that follow from the outline."""
    limits = hardware.limits(work.arch)
    least = {"stages": 1, "store_stages": 1 if work.stores_by_tma else 0}
    plan = Plan(**{**outline, **least, **fixed})

    # The operand ring takes what it can use, and output subtiles take what is left.
    spare = max(0, limits.shared_bytes - rules.shared_bytes(plan, work))
    stages, store_stages = plan.stages, plan.store_stages
    if "stages" not in fixed:
        # More than hides the latency only crowds DRAM, and takes longer to set up.
        enough = min(max(_DEPTH_IN_FLIGHT // plan.tile_k, 7), MAX_SLOTS)
        stages = max(2, min(1 + spare // max(1, rules.stage_bytes(plan, work)), enough))
        spare = max(0, spare - (stages - 1) * rules.stage_bytes(plan, work))
    if "store_stages" not in fixed and store_stages:
        store_stages = min(1 + spare // rules.store_stage_bytes(plan), 4)

    ring_fits = (
        rules.tensor_memory_columns(plan, work, accumulators=2) <= limits.tensor_memory_columns
    )
    derived = _locality(plan, work, fixed) | {
        "stages": stages,
        "store_stages": store_stages,
        "accumulators": 2 if ring_fits else 1,
        "scheduler": "one_shot" if plan.cluster_size > 2 or plan.split_k > 1 else "persistent",
    }
    return Plan(**{**outline, **derived, **fixed})


def _locality(plan: Plan, work: Workload, fixed: Fields) -> dict[str, Any]:
    """Bands lie across the shorter axis, and the operand of the longer one streams past."""
    rows, columns = cluster_grid(plan, work)
    band_axis = fixed.get("band_axis", "m" if work.m <= work.n else "n")
    if band_axis == "m":
        across, unit, streamed, field = rows, plan.tile_m * plan.cluster_m, work.b, "eviction_b"
    else:
        across, unit, streamed, field = columns, plan.tile_n * plan.cluster_n, work.a, "eviction_a"
    # A wave of tiles reads least when it covers a square of the output.
    wave_side = (machine_of(work.arch).sms * plan.tile_m * plan.tile_n) ** 0.5
    bands = max(1, round(across * unit / wave_side))
    # Under a single band, all that read a line do so at once, unless it straddles two steps of K.
    read_at_once = across == 1 or (bands == 1 and streamed[0].alignment_bytes == LINE_BYTES)
    read_at_once &= streamed[0].reuse == 1
    outweighs_output = work.k >= min(work.m, work.n)
    eviction = "first" if read_at_once and outweighs_output else "normal"
    return {"band": ceil_div(across, bands), "band_axis": band_axis, field: eviction}
