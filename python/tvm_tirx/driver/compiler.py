"""Takes one function down to explicit TIRx, or finds why it must take the fallback."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property, reduce

from tvm import tirx

from ..descriptors.signature import record_descriptors
from ..errors import ScheduleError, Unsupported
from ..fallback.tiles import tiles_to_loops
from ..ir import Code, collect, is_explicit_tirx, seq, variables
from ..launcher.argument_checks import argument_checks, race_checks
from ..launcher.build import join_variants
from ..plan import PLAN_ATTRIBUTE, SCHEDULE_ATTRIBUTE, Plan
from ..planner.search import NoPlan, ranked_plans
from ..planner.variants import Source, Variant, fixed_fields, plan_variants, space_of
from ..planner.work import Sizes
from ..problem import Problem, recognise, recognise_any
from ..target import TargetLike, accelerated_arch, resolve_target
from ..tile_ir.tensors import MAX_EXTENT
from ..transform.normalise import is_tile_program, normalise
from .partition import Partition, partition
from .passes import PASSES


@dataclass(frozen=True, eq=False)
class Compilation:
    """What became of one function: kernels of ours or its author's, several parts, or a reason."""

    source: tirx.PrimFunc
    variants: tuple[Variant, ...] = ()
    problem: Problem | None = None
    fallback_reason: str | None = None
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
        return argument_checks(self.variants[-1].program, self.problem)


def compile_function(func: tirx.PrimFunc) -> Compilation:
    """Plan a function that is bound to its target, as one kernel or else as several."""
    whole = _compile_whole(func)
    if not (whole.fallback_reason and _may_be_cut(func)):
        return whole
    compile_once = cache(_compile_whole)
    cut = partition(func, lambda part: compile_once(part).fallback_reason is None)
    if cut is None:
        return whole
    parts = tuple(map(compile_once, cut.parts))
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
        return Compilation(_as_loops(func), fallback_reason="llvm runs tiles as plain loops")
    try:
        if is_explicit_tirx(func):
            raise Unsupported("it is explicit TIRx, which is compiled as written")
        arch = accelerated_arch(func.attrs["target"])
        if not tiled and "global_symbol" not in func.attrs:
            raise Unsupported("it is private, so it has no launcher")
        source = _source(func, arch)
        problem = source if isinstance(source, Problem) else None
        return Compilation(
            problem.func if problem else func, tuple(plan_variants(source, arch)), problem
        )
    except (Unsupported, NoPlan) as reason:
        steered = {"given a schedule": SCHEDULE_ATTRIBUTE, "given a plan": PLAN_ATTRIBUTE}
        asked = ["a tile program"] * tiled + [x for x in steered if steered[x] in func.attrs]
        if not asked:
            return Compilation(func, fallback_reason=str(reason))
        raise ScheduleError(f"the function is {asked[0]}, but {reason}") from None


def _as_loops(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """A tile program for llvm, which refuses the arguments on which a GPU's work items race."""
    loops = tiles_to_loops(func)
    try:
        return loops.with_body(seq(race_checks(normalise(func)), loops.body))
    except ScheduleError:  # No GPU takes the program at all.
        return loops


def candidate_plans(
    func: tirx.PrimFunc, target: TargetLike, count: int, sizes: Sizes | None = None
) -> list[Plan]:
    """The legal plans that the cost model likes best, the default first.

    `sizes` gives an example value for each symbolic size, by name.
    """
    if count < 1:
        raise ValueError(f"count is a number of plans, so at least 1, not {count}")
    check_examples(func, sizes or {})
    try:
        arch = accelerated_arch(resolved := resolve_target(target))
        source = _source(record_descriptors(func).with_attr("target", resolved), arch)
        fixed = fixed_fields(source)
        ranked = ranked_plans(space_of(source, arch, sizes or {}, fixed), fixed, count)
    except Unsupported as reason:
        raise ScheduleError(f"the function has no plans: {reason}") from None
    return [candidate.plan for candidate in ranked]


def check_examples(func: tirx.PrimFunc, sizes: Sizes) -> None:
    """Refuse example sizes that are missing, unknown or not positive."""
    if not isinstance(sizes, Mapping):
        raise TypeError(f"sizes is a dict from names to integers, not {sizes!r}")
    tensors = set(filter(tirx.is_buffer_var, func.params))
    scalars = set(func.params) - tensors
    needed = variables([tensor.shape for tensor in tensors])
    needed |= scalars & variables([loop.extent for loop in collect(func.body, tirx.For)])
    if missing := sorted({var.name for var in needed} - sizes.keys()):
        wanted = dict.fromkeys(missing, 1024)
        raise ScheduleError(f"plans are ranked for known sizes; give examples, as sizes={wanted}")
    for name, value in sizes.items():
        is_size = type(value) is int and 0 < value <= MAX_EXTENT
        if not is_size or name not in {var.name for var in needed | scalars}:
            raise ValueError(
                f"sizes maps a symbolic size of the function to an int from 1 to {MAX_EXTENT}, "
                f"not {name!r} to {value!r}"
            )


def _source(func: tirx.PrimFunc, arch: str) -> Source:
    """What the planner starts from: a normalised tile program, or else the function's problem."""
    if is_tile_program(func):
        return normalise(func)
    if SCHEDULE_ATTRIBUTE in func.attrs:
        from ..schedule import with_scheduled_plan  # Most builds need not pay for loading it.

        func = with_scheduled_plan(func, arch)
    return (recognise_any if PLAN_ATTRIBUTE in func.attrs else recognise)(func)
