"""Takes one function down to explicit TIRx, or finds why it must take the fallback."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, reduce

from tvm import tirx

from ..descriptors.signature import record_descriptors
from ..errors import ScheduleError, Unsupported
from ..fallback.tiles import tiles_to_loops
from ..ir import Code, collect, is_explicit_tirx, seq, variables
from ..launcher.argument_checks import argument_checks, race_checks
from ..launcher.build import join_variants
from ..launcher.graph_checks import length_checks
from ..plan import PLAN_ATTRIBUTE, SCHEDULE_ATTRIBUTE, Plan
from ..planner.graphs import CutGraph, one_kernel_of
from ..planner.search import NoPlan, ranked_plans
from ..planner.streams.variants import StreamKernel
from ..planner.variants import Source, Variant, fixed_fields, plan_variants, space_of
from ..planner.work import Sizes
from ..problem import Problem, recognise
from ..problem.graph.layers import may_be_convolution
from ..target import TargetLike, accelerated_arch, resolve_target
from ..tile_ir.tensors import MAX_EXTENT
from ..transform.normalise import is_tile_program, normalise
from .partition import Partition, as_part, partition
from .passes import PASSES


@dataclass(frozen=True, eq=False)
class Compilation:
    """What became of one function: kernels of ours or its author's, several parts, or a reason."""

    source: tirx.PrimFunc
    variants: tuple[Variant, ...] = ()
    planned: Source | None = None
    fallback_reason: str | None = None
    parts: tuple["Compilation", ...] = ()
    graph: CutGraph | None = None  # of which this is the first kernel

    @property
    def problem(self) -> Problem | None:
        return self.planned if isinstance(self.planned, Problem) else None

    @cached_property
    def partition(self) -> Partition | None:
        return Partition(self.source, [x.source for x in self.parts]) if self.parts else None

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
        overlaps = self.graph.checks() if self.graph else None
        if isinstance(self.planned, StreamKernel):
            return length_checks(self.planned.stream), overlaps
        return argument_checks(self.variants[-1].program, self.problem), overlaps


def compile_function(func: tirx.PrimFunc) -> Compilation:
    """Plan a function that is bound to its target, as one kernel or else as several."""
    whole = _compile_whole(func)
    if not (whole.fallback_reason and _may_be_cut(func)):
        return whole
    runs = map(_compile_whole, partition(func, _is_dense))
    parts = tuple(part for run in runs for part in run.parts or [run])
    return Compilation(func, parts=parts) if any(part.variants for part in parts) else whole


def _is_dense(func: tirx.PrimFunc) -> bool:
    try:
        return bool(CutGraph.of(func, accelerated_arch(func.attrs["target"])))
    except Unsupported:
        return False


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
        if tiled:
            return replace(_one_kernel(*_source(func, arch), arch), source=func)
        if {SCHEDULE_ATTRIBUTE, PLAN_ATTRIBUTE} & set(func.attrs.keys()):
            return _one_kernel(*_source(func, arch), arch)
        return _unsteered(func, arch)
    except (Unsupported, NoPlan) as reason:
        steered = {"given a schedule": SCHEDULE_ATTRIBUTE, "given a plan": PLAN_ATTRIBUTE}
        asked = ["a tile program"] * tiled + [x for x in steered if steered[x] in func.attrs]
        if not asked:
            return Compilation(func, fallback_reason=str(reason))
        raise ScheduleError(f"the function is {asked[0]}, but {reason}") from None


def _unsteered(func: tirx.PrimFunc, arch: str) -> Compilation:
    """One product if that has a plan, and otherwise the kernels of the function's graph.

    A convolution may run better in another layout, which its graph weighs.
    """
    try:
        if may_be_convolution(problem := recognise(func)):
            with suppress(Unsupported, NoPlan):
                return _by_its_graph(func, arch)
        return _one_kernel(problem, None, arch)
    except (Unsupported, NoPlan) as no_product:
        try:
            return _by_its_graph(func, arch)
        except Unsupported as no_graph:
            reasons = dict.fromkeys(map(str, (no_product, no_graph)))
            raise Unsupported(", and ".join(reasons)) from None


def _one_kernel(source: Source, graph: CutGraph | None, arch: str) -> Compilation:
    func = source if isinstance(source, tirx.PrimFunc) else source.func
    return Compilation(func, tuple(plan_variants(source, arch)), source, graph=graph)


def _by_its_graph(func: tirx.PrimFunc, arch: str, has_chains: bool = True) -> Compilation:
    graph = CutGraph.of(func, arch, has_chains)
    sources, parts = list(graph.sources()), []
    for number, source in enumerate(sources):
        if len(sources) > 1:
            source = replace(source, func=as_part(source.func, f"kernel_{number}"))
        try:
            parts.append(_one_kernel(source, None if number else graph, arch))
            if has_chains and isinstance(source, StreamKernel) and source.stream.dots:
                _ = parts[-1].lowered  # Only that shows whether its tiles fit an SM.
        except ScheduleError as reason:
            if not has_chains:
                raise Unsupported(str(reason)) from None
            return _by_its_graph(func, arch, has_chains=False)
    is_alone = len(parts) == 1
    return parts[0] if is_alone else Compilation(func, parts=tuple(parts))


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
        source, _ = _source(record_descriptors(func).with_attr("target", resolved), arch)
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


def _source(func: tirx.PrimFunc, arch: str) -> tuple[Source, CutGraph | None]:
    """What the planner starts from, for a function that is to be one kernel, and any graph."""
    if is_tile_program(func):
        return normalise(func), None
    if SCHEDULE_ATTRIBUTE in func.attrs:
        from ..schedule import with_scheduled_plan  # Most builds need not pay for loading it.

        func = with_scheduled_plan(func, arch)
    return one_kernel_of(func, arch)
