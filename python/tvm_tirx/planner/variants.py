"""The kernels that one function needs, each with the sizes and alignments that it serves."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from math import inf, prod
from typing import Any

from tvm import ir, tirx

from ..errors import ScheduleError
from ..ir import constant, proves, simplify, variables
from ..ir.host_queries import MaxCluster
from ..ir.rewrite import map_operations
from ..plan import PLAN_ATTRIBUTE, Plan, requested_fields
from ..problem import Problem
from ..problem.problem import HAS_IMAGES
from ..tile_ir.ops import Dot, OwnSteps, ScaledDot, tile_ops
from ..tile_ir.program import Program
from ..tile_ir.tensors import all_of
from ..tiling.pixels import in_tile_order
from ..tiling.products import product_program
from ..tiling.row_kernels import row_kernel_program
from ..transform.legalise import legalise
from ..transform.legalise.avoid_tma import avoid_tma, tma_needs
from .blocked import BlockedSpace, is_blocked, with_aligned_sizes
from .portfolio import Choice, Sample, Span, portfolio
from .products import ProductSpace
from .products.describe import describe
from .products.product import ProductShape
from .row_kernels import RowSpace
from .search import Candidate, NoPlan, best_plan, ranked_plans
from .streams.variants import StreamKernel, Tiled
from .tile_programs import TileSpace
from .work import Fields, PlanSpace, Sizes, estimate

type Source = Problem | StreamKernel | tirx.PrimFunc  # the last a user's tile program, normalised

_SURE_CLUSTER = 2  # CTAs: no part of a GPU is smaller than one pair of SMs
_ALWAYS = tirx.const(True, "bool")


@dataclass(frozen=True, eq=False)
class Variant:
    """A plain tile program with its plan. The launcher runs the first variant whose guard holds."""

    guard: ir.Expr
    plan: Plan
    program: tirx.PrimFunc
    is_spare: bool = False  # It runs only where the main ones cannot.


def space_of(source: Source, arch: str, sizes: Sizes, fixed: Fields) -> PlanSpace:
    if isinstance(source, Problem):
        if source.contractions:
            return ProductSpace(describe(source, arch, sizes))
        return RowSpace(source, arch, sizes)
    source = source.at(sizes, arch) if isinstance(source, StreamKernel) else source
    program, tiles = _tiled(source, arch, fixed)
    if is_blocked(program, fixed):
        return BlockedSpace(with_aligned_sizes(program, arch)[1], arch, sizes, tiles)
    return TileSpace(_main_program(program, arch), arch, sizes)


def fixed_fields(source: Source) -> Fields:
    return requested_fields(source if isinstance(source, tirx.PrimFunc) else source.func)


def plan_variants(source: Source, arch: str) -> list[Variant]:
    fixed = fixed_fields(source)
    if isinstance(source, StreamKernel) and not fixed:
        return _by_classes(source, arch)
    if not isinstance(source, Problem):
        return _program_variants(source, arch, fixed)
    space = space_of(source, arch, {}, fixed)
    if isinstance(space, ProductSpace):
        return _product_variants(source, space.product, fixed)
    plan = best_plan(space, fixed)
    assert isinstance(space, RowSpace)
    variants = [Variant(space.guard(plan), plan, row_kernel_program(source, plan))]
    if not proves(variants[0].guard):
        direct = {"copy_a": "none", "copy_b": "none", "store_stages": 0}
        plan = best_plan(space, direct | {"dependent_launch": plan.dependent_launch})
        variants.append(Variant(_ALWAYS, plan, row_kernel_program(source, plan), is_spare=True))
    return variants


def _by_classes(kernel: StreamKernel, arch: str) -> list[Variant]:
    """Only the shortest and the longest rows have spares, which serve those between too."""
    classes = list(kernel.classes(arch))
    found = []
    for number, (guard, one) in enumerate(classes):
        variants = _program_variants(one, arch, {}, has_spares=number in (0, len(classes) - 1))
        found += [replace(x, guard=simplify(all_of([guard, x.guard]))) for x in variants]
    return found


def _program_variants(
    source: StreamKernel | tirx.PrimFunc, arch: str, fixed: Fields, has_spares: bool = True
) -> list[Variant]:
    tiled = _tiled(source, arch, fixed)
    if is_blocked(tiled.program, fixed):
        return _blocked_variants(source, tiled, arch, fixed, has_spares)
    return _tile_variants(_main_program(tiled.program, arch), arch)


def _tiled(source: StreamKernel | tirx.PrimFunc, arch: str, fixed: Fields) -> Tiled:
    return source.tiled(arch, fixed) if isinstance(source, StreamKernel) else Tiled(source, {})


def _main_program(func: tirx.PrimFunc, arch: str) -> tirx.PrimFunc:
    """A user's program for every call in which TMA can address its symbolic sizes and strides."""
    if not any(isinstance(op, Dot | ScaledDot) for op in tile_ops(func.body)):
        return func
    return avoid_tma(
        func, arch, {x for x, need in tma_needs(func).items() if proves(tirx.Not(need))}
    )


def _tile_variants(func: tirx.PrimFunc, arch: str) -> list[Variant]:
    def planned(program: tirx.PrimFunc, fixed: Fields) -> Variant:
        plan = best_plan(TileSpace(program, arch, {}), fixed)
        return Variant(_ALWAYS, plan, program.with_attr(PLAN_ATTRIBUTE, plan))

    main = planned(func, requested_fields(func))
    own = Program.of(func).owners
    needs = tma_needs(legalise(main.program))
    if not (doubts := {x: need for x, need in needs.items() if x in own and not proves(need)}):
        return [main]
    try:
        # Copies by threads need registers, of which ping-pong leaves few.
        fixed = {"dependent_launch": main.plan.dependent_launch, "ping_pong": False}
        spare = planned(avoid_tma(func, arch, set(doubts)), fixed)
    except (NoPlan, ScheduleError):  # Then the launcher refuses what TMA cannot address.
        return [main]
    return [replace(main, guard=all_of([*doubts.values()])), replace(spare, is_spare=True)]


def _blocked_variants(
    source: StreamKernel | tirx.PrimFunc, blocked: Tiled, arch: str, fixed: Fields, has_spares: bool
) -> list[Variant]:
    """One for sizes that suit 16-byte accesses, and spares for others and for a part of a GPU."""

    def best(program: tirx.PrimFunc, tiles: Fields, fields: Fields) -> Candidate:
        return ranked_plans(BlockedSpace(program, arch, {}, tiles), fields, 1)[0]

    def variant(guard: ir.Expr, program: tirx.PrimFunc, plan: Plan, is_spare: bool) -> Variant:
        return Variant(guard, plan, program.with_attr(PLAN_ATTRIBUTE, plan), is_spare)

    aligned, main = with_aligned_sizes(blocked.program, arch)
    variants = [variant(aligned, main, best(main, blocked.fields, fixed).plan, False)]
    if has_spares and not proves(aligned):
        variants.append(variant(_ALWAYS, blocked.program, best(*blocked, fixed).plan, True))
    if not any(_needs_room(x.plan, fixed) for x in variants):
        return variants
    small = {**fixed, "split_k": _SURE_CLUSTER}
    with suppress(NoPlan):  # A tile that two CTAs cannot hold has no such spare.
        spare = _tiled(source, arch, small)
        if not (found := best(*spare, small)).spilled_registers:
            variants = [_if_it_has_room(x, fixed) for x in variants]
            variants.append(variant(_ALWAYS, spare.program, found.plan, True))
    return variants


def _product_variants(problem: Problem, product: ProductShape, fixed: Fields) -> list[Variant]:
    problem = in_tile_order(problem)
    sizes = {"m": problem.m.extent, "n": problem.n.extent}
    if len(problem.contractions) == 1 == product.taps:
        sizes["k"] = problem.contractions[0].k.extent
    sizes["batch"] = prod((axis.extent for axis in problem.batch), start=constant(1, "int64"))
    # The launcher chooses by the first symbolic size. Any others are taken to be typical.
    name, size = next((x for x in sizes.items() if variables(x[1])), ("", None))
    if name:
        is_quantised = any(x.decoding and x.bits < 16 for x in product.a + product.b)
        sample = Sample.of_decoding() if is_quantised else _sample(problem.func, size)
        choices = portfolio(partial(_space_at, product, name), fixed, sample)
    else:
        choices = [Choice(best_plan(ProductSpace(product), fixed), [], [])]

    def variant(guard: ir.Expr, plan: Plan, is_spare: bool = False) -> Variant:
        program = product_program(problem, plan, product.arch, product.stores_by_tma)
        return Variant(guard, plan, program, is_spare)

    def chosen(choice: Choice, condition: ir.Expr) -> Variant:
        made = variant(all_of([aligned, condition]), choice.plan)
        gain = tirx.Select(_within(size, choice.unstreamed), 0, choice.plan.stream_k)
        return _with_least_gain(made, gain) if choice.unstreamed else made

    # Threads cannot stand in for TMA on operands narrower than a byte. The launcher checks those.
    whole_bytes = all(m.buffer.dtype.bits >= 8 for c in problem.contractions for m in (c.a, c.b))
    loads_aligned = product.loads_aligned if whole_bytes else _ALWAYS
    aligned = simplify(tirx.all(loads_aligned, product.stores_aligned))
    conditions = [*(_within(size, choice.spans) for choice in choices[:-1]), _ALWAYS]
    variants, last_fixed = list(map(chosen, choices, conditions)), dict(fixed)
    if not proves(aligned):
        product = replace(product, loads_by_tma=proves(loads_aligned), stores_by_tma=False)
        last_fixed = {"cluster_m": 1, "cluster_n": 1, "stream_k": 0}
        last_fixed["dependent_launch"] = choices[-1].plan.dependent_launch
        variants.append(variant(_ALWAYS, best_plan(ProductSpace(product), last_fixed), True))
    if _needs_room(variants[-1].plan, fixed):
        unsplit = best_plan(ProductSpace(product), last_fixed | {"split_k": 1})
        variants.append(variant(_ALWAYS, unsplit, True))
    return [*(_if_it_has_room(variant, fixed) for variant in variants[:-1]), variants[-1]]


def _sample(func: tirx.PrimFunc, size: ir.Expr) -> Sample:
    (symbol, *others), tensors = variables(size), filter(tirx.is_buffer_var, func.params)
    counts_images = any(len(x.shape) > 2 and symbol in variables(x.shape[0]) for x in tensors)
    if others or not (HAS_IMAGES in func.attrs and counts_images):
        return Sample()
    return Sample.of_images(lambda images: estimate(size, {symbol.name: images}, 1))


def _space_at(product: ProductShape, name: str, size: Any) -> ProductSpace:
    return ProductSpace(replace(product, **{name: size}))


def _within(size: ir.Expr, spans: list[Span]) -> ir.Expr:
    def holds(span: Span) -> ir.Expr:
        above = [size > int(span.after)] if span.after > -inf else []
        return all_of([*above, *([size <= int(span.last)] if span.last < inf else [])])

    return tirx.any(tirx.const(False), *map(holds, spans))


def _with_least_gain(variant: Variant, gain: ir.Expr) -> Variant:
    """The launcher computes what stream-K must gain, in place of the plan's constant."""
    body = map_operations(
        variant.program.body, OwnSteps, lambda op: replace(op, least_gain=gain).call()
    )
    return replace(variant, program=variant.program.with_body(body))


def _needs_room(plan: Plan, fixed: Fields) -> bool:
    """Whether we chose a cluster that a green context or a MIG instance may be too small for."""
    return plan.cluster_size > _SURE_CLUSTER and plan.split_k > 1 and "split_k" not in fixed


def _if_it_has_room(variant: Variant, fixed: Fields) -> Variant:
    if not _needs_room(variant.plan, fixed):
        return variant
    has_room = MaxCluster().call() >= variant.plan.cluster_size
    return replace(variant, guard=all_of([variant.guard, has_room]))
