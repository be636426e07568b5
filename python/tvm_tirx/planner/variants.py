"""The kernels that one function needs, each with the sizes and alignments that it serves."""

from dataclasses import dataclass, replace

from tvm import ir, tirx

from ..ir import proves, simplify
from ..ir.host_queries import MaxCluster
from ..plan import PLAN_ATTRIBUTE, Plan, requested_fields
from ..problem import Problem
from ..tiling.products import product_program
from ..tiling.row_kernels import row_kernel_program
from .products import ProductSpace
from .products.describe import describe
from .row_kernels import RowSpace
from .search import best_plan
from .tile_programs import TileSpace
from .work import Fields, PlanSpace, Sizes

type Source = Problem | tirx.PrimFunc  # the latter a user's tile program, normalised

_SIZE_CLASSES = (16, 128, 768)  # the largest M of each, where M is known only at launch
_SURE_CLUSTER = 2  # CTAs: no part of a GPU is smaller than one pair of SMs
_ALWAYS = tirx.const(True, "bool")


@dataclass(frozen=True, eq=False)
class Variant:
    """A plain tile program with its plan. The launcher runs the first variant whose guard holds."""

    guard: ir.Expr
    plan: Plan
    program: tirx.PrimFunc
    is_spare: bool = False  # It runs only where the main ones cannot.


def space_of(source: Source, arch: str, sizes: Sizes) -> PlanSpace:
    if not isinstance(source, Problem):
        return TileSpace(source, arch, sizes)
    if not source.contractions:
        return RowSpace(source, arch, sizes)
    return ProductSpace(describe(source, arch, sizes))


def fixed_fields(source: Source) -> Fields:
    return requested_fields(source.func if isinstance(source, Problem) else source)


def plan_variants(source: Source, arch: str) -> list[Variant]:
    space, fixed = space_of(source, arch, {}), fixed_fields(source)
    plan = best_plan(space, fixed)
    if not isinstance(source, Problem):
        return [Variant(_ALWAYS, plan, source.with_attr(PLAN_ATTRIBUTE, plan))]
    if isinstance(space, ProductSpace):
        return _product_variants(source, space, plan, fixed)
    assert isinstance(space, RowSpace)
    variants = [Variant(space.guard(plan), plan, row_kernel_program(source, plan))]
    if not proves(variants[0].guard):
        direct = {"copy_a": "none", "copy_b": "none", "store_stages": 0}
        plan = best_plan(space, direct | {"dependent_launch": plan.dependent_launch})
        variants.append(Variant(_ALWAYS, plan, row_kernel_program(source, plan), is_spare=True))
    return variants


def _product_variants(
    problem: Problem, space: ProductSpace, usual: Plan, fixed: Fields
) -> list[Variant]:
    product, plans = space.product, [(_ALWAYS, usual)]
    if not isinstance(problem.m.extent, tirx.IntImm):
        for size in reversed(_SIZE_CLASSES):
            if (plan := best_plan(ProductSpace(replace(product, m=size)), fixed)) != plans[0][1]:
                plans.insert(0, (problem.m.extent <= size, plan))

    def variant(guard: ir.Expr, plan: Plan, is_spare: bool = False) -> Variant:
        program = product_program(problem, plan, product.arch, product.stores_by_tma)
        return Variant(simplify(guard), plan, program, is_spare)

    # Threads cannot stand in for TMA on operands narrower than a byte. The launcher checks those.
    whole_bytes = all(m.buffer.dtype.bits >= 8 for c in problem.contractions for m in (c.a, c.b))
    loads_aligned = product.loads_aligned if whole_bytes else _ALWAYS
    aligned = simplify(tirx.all(loads_aligned, product.stores_aligned))
    variants, last_fixed = [variant(tirx.all(aligned, x), plan) for x, plan in plans], dict(fixed)
    if not proves(aligned):
        product = replace(product, loads_by_tma=proves(loads_aligned), stores_by_tma=False)
        last_fixed = {"cluster_m": 1, "cluster_n": 1, "dependent_launch": usual.dependent_launch}
        variants.append(variant(_ALWAYS, best_plan(ProductSpace(product), last_fixed), True))
    if _needs_room(variants[-1].plan, fixed):
        unsplit = best_plan(ProductSpace(product), last_fixed | {"split_k": 1})
        variants.append(variant(_ALWAYS, unsplit, True))
    return [*(_if_it_has_room(variant, fixed) for variant in variants[:-1]), variants[-1]]


def _needs_room(plan: Plan, fixed: Fields) -> bool:
    """Whether we chose a cluster that a green context or a MIG instance may be too small for."""
    return plan.cluster_size > _SURE_CLUSTER and plan.split_k > 1 and "split_k" not in fixed


def _if_it_has_room(variant: Variant, fixed: Fields) -> Variant:
    if not _needs_room(variant.plan, fixed):
        return variant
    has_room = MaxCluster().call() >= variant.plan.cluster_size
    return replace(variant, guard=simplify(tirx.all(variant.guard, has_room)))
