"""Takes one function down to explicit TIRx, or finds why it must take the fallback."""

from dataclasses import dataclass
from functools import cached_property, reduce

from tvm import tirx

from ..errors import ScheduleError, Unsupported
from ..fallback.tiles import tiles_to_loops
from ..ir import Code, is_explicit_tirx
from ..launcher.argument_checks import argument_checks
from ..launcher.build import join_variants
from ..plan import PLAN_ATTRIBUTE, SCHEDULE_ATTRIBUTE, Plan, requested_fields
from ..planner.describe import describe_problem
from ..planner.search import NoPlan, ranked_plans
from ..planner.variants import Variant, plan_problem, plan_tile_program
from ..problem import Problem, recognise, recognise_any
from ..target import TargetLike, accelerated_arch, resolve_target
from ..transform.normalise import check_precision, is_tile_program, normalise
from ..transform.scaled_dots import lower_scaled_dots
from .partition import Partition, partition
from .passes import PASSES


@dataclass(frozen=True, eq=False)
class Compilation:
    """What became of one function: kernels of ours or its author's, several parts, or a reason."""

    source: tirx.PrimFunc
    variants: tuple[Variant, ...] = ()
    problem: Problem | None = None
    fallback_reason: str | None = None
    written_tiles: tirx.PrimFunc | None = None  # a user's tile program, before it is planned
    partition: Partition | None = None
    parts: tuple["Compilation", ...] = ()
    why_in_parts: str | None = None

    @property
    def is_explicit(self) -> bool:
        """Whether `lowered` is explicit TIRx."""
        return bool(self.variants or self.parts) or is_explicit_tirx(self.source)

    @property
    def main_plan(self) -> Plan | None:
        """The plan for large tensors that TMA can address, in the last part that has one."""
        variants = (variant for part in self.parts or [self] for variant in part.variants)
        plans = [variant.plan for variant in variants if not variant.is_spare]
        return plans[-1] if plans else None

    @cached_property
    def lowered(self) -> tirx.PrimFunc:
        if self.partition:
            return self.partition.launcher()
        if not self.variants:
            return self.source
        kernels = [
            (variant.guard, reduce(lambda func, run: run(func), PASSES, variant.program))
            for variant in self.variants
        ]
        return join_variants(self.checks, kernels).without_attr(PLAN_ATTRIBUTE)

    @property
    def checks(self) -> Code:
        return argument_checks(self.written_tiles or self.variants[-1].program, self.problem)


def compile_function(func: tirx.PrimFunc) -> Compilation:
    """Plan a function that is bound to its target, as one kernel or else as several."""
    whole = _compile_whole(func)
    if not (whole.fallback_reason and _may_be_cut(func)):
        return whole
    cut = partition(func, lambda part: _compile_whole(part).fallback_reason is None)
    if cut is None:
        return whole
    parts = tuple(_compile_whole(part) for part in cut.parts)
    return Compilation(func, partition=cut, parts=parts, why_in_parts=whole.fallback_reason)


def _may_be_cut(func: tirx.PrimFunc) -> bool:
    try:
        accelerated_arch(func.attrs["target"])
    except Unsupported:
        return False
    return "global_symbol" in func.attrs


def _compile_whole(func: tirx.PrimFunc) -> Compilation:
    tiled = is_tile_program(func)
    if tiled and SCHEDULE_ATTRIBUTE in func.attrs:
        raise ScheduleError("a tile program takes a plan, and no schedule")
    if tiled and func.attrs["target"].kind.name == "llvm":
        return Compilation(tiles_to_loops(func), fallback_reason="llvm runs tiles as plain loops")
    try:
        if is_explicit_tirx(func):
            raise Unsupported("it is explicit TIRx, which is compiled as written")
        arch = accelerated_arch(func.attrs["target"])
        if tiled:
            check_precision(func)
            program = normalise(lower_scaled_dots(func, arch))
            return Compilation(func, tuple(plan_tile_program(program, arch)), written_tiles=program)
        if "global_symbol" not in func.attrs:
            raise Unsupported("it is private, so it has no launcher")
        func = _with_scheduled_plan(func, arch)
        problem = (recognise_any if PLAN_ATTRIBUTE in func.attrs else recognise)(func)
        return Compilation(func, tuple(plan_problem(problem, arch)), problem)
    except (Unsupported, NoPlan) as reason:
        steered = {"given a schedule": SCHEDULE_ATTRIBUTE, "given a plan": PLAN_ATTRIBUTE}
        asked = ["a tile program"] * tiled + [x for x in steered if steered[x] in func.attrs]
        if not asked:
            return Compilation(func, fallback_reason=str(reason))
        raise ScheduleError(f"the function is {asked[0]}, but {reason}") from None


def candidate_plans(func: tirx.PrimFunc, target: TargetLike, count: int) -> list[Plan]:
    """The legal plans that the cost model likes best, the default first."""
    if count < 1:
        raise ValueError(f"count is a number of plans, so at least 1, not {count}")
    try:
        arch = accelerated_arch(resolve_target(target))
        problem = recognise(func := _with_scheduled_plan(func, arch))
        work = describe_problem(problem, arch).work
    except Unsupported as reason:
        raise ScheduleError(f"the function has no plans: {reason}") from None
    axes = (*problem.batch, problem.m, problem.n, *(c.k for c in problem.contractions))
    if not all(isinstance(axis.extent, tirx.IntImm) for axis in axes):
        raise ScheduleError("plans are ranked for static sizes; specialise the function first")
    return ranked_plans(work, requested_fields(func), count)


def _with_scheduled_plan(func: tirx.PrimFunc, arch: str) -> tirx.PrimFunc:
    if SCHEDULE_ATTRIBUTE not in func.attrs:
        return func
    from ..schedule import with_scheduled_plan  # Most builds need not pay for loading it.

    return with_scheduled_plan(func, arch)
