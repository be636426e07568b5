"""The kernels that one function needs, each with the sizes and alignments that it serves."""

from dataclasses import dataclass, replace

from tvm import ir, tirx

from ..ir import proves, simplify
from ..ir.host_queries import MaxCluster
from ..plan import PLAN_ATTRIBUTE, Plan, requested_fields
from ..problem import Problem
from ..tiling.from_problem import tile_program
from ..tiling.row_kernels import row_kernel_program
from ..transform.legalise import legalise
from .describe import describe_problem
from .row_kernels import plan_for_row_kernel
from .search import Fields, ranked_plans
from .tile_programs import plan_for_tiles

_SIZE_CLASSES = (16, 128, 768)  # the largest M of each, where M is known only at launch
_SURE_CLUSTER = 2  # CTAs: no part of a GPU is smaller than one pair of SMs
_ALWAYS = tirx.const(True, "bool")


@dataclass(frozen=True, eq=False)
class Variant:
    """The launcher runs the first variant whose guard holds."""

    guard: ir.Expr
    plan: Plan
    program: tirx.PrimFunc
    is_spare: bool = False  # It runs only where the main ones cannot.


def plan_problem(problem: Problem, arch: str) -> list[Variant]:
    if not problem.contractions:
        return _plan_row_kernel(problem, arch)
    described, fixed = describe_problem(problem, arch), requested_fields(problem.func)
    work = described.work
    plans = [(_ALWAYS, ranked_plans(work, fixed, 1)[0])]
    if not isinstance(problem.m.extent, tirx.IntImm):
        for size in reversed(_SIZE_CLASSES):
            plan = ranked_plans(replace(work, m=size), fixed, 1)[0]
            if plan != plans[0][1]:
                plans.insert(0, (problem.m.extent <= size, plan))

    # Threads cannot stand in for TMA on operands narrower than a byte. The launcher checks those.
    whole_bytes = all(m.buffer.dtype.bits >= 8 for c in problem.contractions for m in (c.a, c.b))
    loads_aligned = described.loads_aligned if whole_bytes else _ALWAYS
    aligned = simplify(tirx.all(loads_aligned, described.stores_aligned))
    variants = [
        Variant(simplify(tirx.all(aligned, serves)), plan, tile_program(problem, plan, arch))
        for serves, plan in plans
    ]
    by_tma, last_fixed = True, fixed
    if not proves(aligned):
        by_tma = proves(loads_aligned)
        work = replace(work, loads_by_tma=by_tma, stores_by_tma=False)
        last_fixed = {
            "cluster_m": 1,
            "cluster_n": 1,
            "dependent_launch": plans[0][1].dependent_launch,
        }
        if not by_tma:
            last_fixed["consumers"] = (
                1  # which leaves the copying threads all the registers they want
            )
        plan = ranked_plans(work, last_fixed, 1)[0]
        program = tile_program(problem, plan, arch, by_tma)
        variants.append(Variant(_ALWAYS, plan, program, is_spare=True))
    if _needs_room(variants[-1].plan, fixed):
        plan = ranked_plans(work, {**last_fixed, "split_k": 1}, 1)[0]
        variants.append(Variant(_ALWAYS, plan, tile_program(problem, plan, arch, by_tma), True))
    return [*(_if_it_has_room(variant, fixed) for variant in variants[:-1]), variants[-1]]


def _needs_room(plan: Plan, fixed: Fields) -> bool:
    """Whether we chose a cluster that a green context or a MIG instance may be too small for."""
    return plan.cluster_size > _SURE_CLUSTER and plan.split_k > 1 and "split_k" not in fixed


def _if_it_has_room(variant: Variant, fixed: Fields) -> Variant:
    if not _needs_room(variant.plan, fixed):
        return variant
    has_room = MaxCluster().call() >= variant.plan.cluster_size
    return replace(variant, guard=simplify(tirx.all(variant.guard, has_room)))


def _plan_row_kernel(problem: Problem, arch: str) -> list[Variant]:
    plan, aligned = plan_for_row_kernel(problem, requested_fields(problem.func), arch)
    variants = [Variant(aligned, plan, row_kernel_program(problem, plan))]
    if not proves(aligned):
        direct = {"copy_a": "none", "copy_b": "none", "store_stages": 0}
        plan, _ = plan_for_row_kernel(
            problem, direct | {"dependent_launch": plan.dependent_launch}, arch
        )
        variants.append(Variant(_ALWAYS, plan, row_kernel_program(problem, plan), is_spare=True))
    return variants


def plan_tile_program(program: tirx.PrimFunc, arch: str) -> list[Variant]:
    program = legalise(program, arch)
    plan = plan_for_tiles(program, arch)
    return [Variant(_ALWAYS, plan, program.with_attr(PLAN_ATTRIBUTE, plan))]
