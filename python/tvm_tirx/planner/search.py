"""Complete a kernel's outlines to plans and rank them, keeping any fixed fields."""

from bisect import insort
from dataclasses import replace
from itertools import chain
from math import prod
from typing import Any, NamedTuple

from ..backend.cuda import hardware
from ..errors import ScheduleError
from ..plan import MAX_SLOTS, Plan
from ..tile_ir.tensors import LINE_BYTES
from . import resources
from .cost import estimate_us
from .machines import machine_of
from .team_cost import estimate_team_us, lookahead, spilled_registers
from .work import Fields, PlanSpace, TeamWork, Work, ceil_div

# More in flight than hides the latency only crowds DRAM, and takes longer to set up.
_DEPTH_IN_FLIGHT, _BYTES_IN_FLIGHT = 896, 96 << 10  # with dots, and without
_MOST_STORE_STAGES = 4
# The wait for the previous kernel also waits for the prefetches, and no load overlaps it.
_PREFETCHED_BYTES, _PREFETCHED_SHARE = 64 << 10, 0.25  # of one CTA, and of its loop


class NoPlan(ScheduleError):
    """No legal plan has the fixed fields."""


class Candidate(NamedTuple):
    """Candidates sort best first: those that fit, then that spill least, then the fastest."""

    is_overfull: bool
    spilled_registers: int
    microseconds: float
    number: int
    plan: Plan


def best_plan(space: PlanSpace, fixed: Fields) -> Plan:
    return ranked_plans(space, fixed, 1)[0].plan


def ranked_plans(space: PlanSpace, fixed: Fields, count: int, slack: float = 1) -> list[Candidate]:
    """At most `count` legal plans, the fastest by the cost model first.

    With more `slack` it ends sooner, and may miss a plan that is better by up to that factor.
    """
    outlines = list(space.outlines(fixed))
    best: list[Candidate] = []
    refusals: dict[int, tuple[Plan, str]] = {}
    for number, (outline, bound) in sorted(enumerate(outlines), key=lambda item: item[1][1]):
        if len(best) == count and (False, 0, bound * slack) > best[-1][:3]:
            break
        found = _candidate(space, {**outline, **fixed}, number)
        if isinstance(found, Candidate):
            insort(best, found)
            del best[count:]
        else:
            refusals[number] = found
    if not best:
        plan, broken = refusals[0]
        raise NoPlan(f"{plan} is illegal for {space.arch}: {broken}")
    return best


def _candidate(space: PlanSpace, chosen: Fields, number: int) -> Candidate | tuple[Plan, str]:
    """The plan that has the chosen fields, with its cost or with the first rule that it breaks."""
    arch, least = space.arch, dict[str, Any](stages=2, store_stages=1)
    plan = Plan(**least | dict(chosen))
    is_one_shot = plan.split_k > 1 or (plan.cluster_size > 2 and not plan.stream_k)
    if "scheduler" not in chosen and is_one_shot:
        plan = replace(plan, scheduler="one_shot")
    for broken in chain(resources.violations(plan, arch), space.violations(plan)):
        return plan, broken
    work = space.work(plan)
    if isinstance(work, TeamWork):
        spills = spilled_registers(plan, work, arch)
        time = estimate_team_us(plan, work, machine_of(arch), arch)
        ahead = chosen.get("lookahead", lookahead(plan, work, machine_of(arch), arch))
        return Candidate(False, spills, time, number, replace(plan, lookahead=ahead))
    derived = _rings(plan, work, space, chosen) | _order(plan, work, arch, chosen)
    derived |= _prefetch(plan, work)
    plan = replace(plan, **{name: value for name, value in derived.items() if name not in chosen})
    overfull = list(resources.memory_violations(plan, work, arch))
    for broken in chain(
        resources.register_violations(work, arch), overfull * (not space.is_lenient)
    ):
        return plan, broken
    spills = max(0, work.wanted_registers - work.budget.consumer)
    time = estimate_us(plan, work, machine_of(arch))
    return Candidate(bool(overfull), spills, time, number, plan)


def _rings(plan: Plan, work: Work, space: PlanSpace, chosen: Fields) -> dict[str, Any]:
    """The loads take the shared memory that they can use, and output subtiles take what is left."""
    limits, stage_bytes = hardware.limits(space.arch), max(work.stage_bytes, 1)
    enough = min(max(_DEPTH_IN_FLIGHT // plan.tile_k, 7), MAX_SLOTS)
    enough = enough if work.macs else min(max(_BYTES_IN_FLIGHT // stage_bytes, 4), 7)
    if work.macs and _has_one_item(plan, work, space.arch):  # The next kernel may fit beside it.
        enough = min(enough, max(ceil_div(work.steps, plan.split_k), plan.stages))
    spare = resources.shared_limit(plan, space.arch) - resources.shared_bytes(plan, work)
    least = 0 if work.macs or not work.stage_bytes else -1  # With no dot, one stage will do.
    added = 0 if "stages" in chosen else min(max(spare // stage_bytes, least), enough - plan.stages)
    subtiles = 1 + (spare - added * work.stage_bytes) // resources.store_stage_bytes(plan)
    two_fit = 2 * work.ring_columns + work.other_columns <= limits.tensor_memory_columns
    return {
        "stages": plan.stages + added,
        "store_stages": min(max(subtiles, 0 if space.is_lenient else 1), _MOST_STORE_STAGES),
        "accumulators": 2 if work.ring_columns and two_fit else 1,
    }


def _has_one_item(plan: Plan, work: Work, arch: str) -> bool:
    clusters = work.batch * prod(work.cluster_grid(plan))
    return clusters <= machine_of(arch).resident_clusters(plan.cluster_size)


def _prefetch(plan: Plan, work: Work) -> dict[str, int]:
    """As many first tiles as DRAM can bring while the previous kernel ends."""
    axis, side = work.prefetched_axis, "a" if work.prefetched_axis == "m" else "b"
    if not (axis and plan.dependent_launch and plan.copy_kind(side).copy == "tma"):
        return {}
    step_bytes = sum(load.size_bytes for load in work.loads if load.axes == axis)
    steps = min(_PREFETCHED_BYTES / step_bytes, work.steps / plan.split_k * _PREFETCHED_SHARE)
    return {f"prefetch_{side}": int(steps)}


def _order(plan: Plan, work: Work, arch: str, chosen: Fields) -> dict[str, Any]:
    """Bands lie across the shorter axis, and the operand of the longer one streams past."""
    looped = [load for load in work.loads if load.times > 0.5]
    shared = {axis for axis in "mn" for load in looped if axis not in load.axes}
    if len(shared) < 2:  # Then neighbours along the one axis that shares run together.
        if "m" in shared:
            return {"band": 1, "band_axis": "n"}
        longest = "none" if chosen.keys() & {"band", "band_axis"} else work.longest
        return {"band": 1, "band_axis": "m", "longest": longest}
    if work.uneven_axis:  # A wide band would deal its empty items unevenly to the SMs.
        return {"band": 2, "band_axis": work.uneven_axis}
    rows, columns = work.cluster_grid(plan)
    axis = chosen.get("band_axis", "m" if work.m <= work.n else "n")
    across, unit, field = rows, plan.tile_m * plan.cluster_m, "eviction_b"
    if axis == "n":
        across, unit, field = columns, plan.tile_n * plan.cluster_n, "eviction_a"
    streamed = next(load for load in looped if axis not in load.axes)
    # A wave of tiles reads least when it covers a square of the output.
    wave_side = (machine_of(arch).sms * plan.tile_m * plan.tile_n) ** 0.5
    bands = max(1, round(across * unit / wave_side))
    # Under a single band, all that read a line do so at once, unless it straddles two steps of K.
    read_at_once = across == 1 or (bands == 1 and streamed.alignment_bytes == LINE_BYTES)
    outweighs_output = round(work.steps * work.used * plan.tile_k) >= min(work.m, work.n)
    eviction = "first" if read_at_once and streamed.reuse == 1 and outweighs_output else "normal"
    return {"band": ceil_div(across, bands), "band_axis": axis, field: eviction}
