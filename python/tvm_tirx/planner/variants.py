"""The kernels that one function needs, each with the sizes and alignments that it serves."""

from dataclasses import dataclass, replace

from tvm import ir, tirx

from ..errors import ScheduleError
from ..ir import proves, simplify
from ..problem import Problem
from ..tile.from_problem import tile_program
from ..tile.ops import Dot, shape, tile_ops
from .describe import describe_problem, describe_tile_program
from .plan import PLAN_ATTRIBUTE, Plan, requested_fields
from .search import ranked_plans

_SIZE_CLASSES = (16, 128, 768)  # the largest M of each, where M is known only at launch
_ALWAYS = tirx.const(True, "bool")


@dataclass(frozen=True, eq=False)
class Variant:
    """The launcher runs the first variant whose guard holds."""

    guard: ir.Expr
    plan: Plan
    program: tirx.PrimFunc
    for_any_strides: bool = False


def plan_problem(problem: Problem, arch: str) -> list[Variant]:
    described, fixed = describe_problem(problem, arch), requested_fields(problem.func)
    work = described.work
    plans = [(_ALWAYS, ranked_plans(work, fixed)[0])]
    if not isinstance(problem.m.extent, tirx.IntImm):
        for size in reversed(_SIZE_CLASSES):
            plan = ranked_plans(replace(work, m=size), fixed)[0]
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
    if not proves(aligned):
        by_tma = proves(loads_aligned)
        alone = {"cluster_m": 1, "cluster_n": 1, "dependent_launch": plans[0][1].dependent_launch}
        if not by_tma:
            alone["consumers"] = 1  # which leaves the copying threads all the registers they want
        plan = ranked_plans(replace(work, loads_by_tma=by_tma, stores_by_tma=False), alone)[0]
        program = tile_program(problem, plan, arch, by_tma)
        variants.append(Variant(_ALWAYS, plan, program, for_any_strides=True))
    return variants


def plan_tile_program(program: tirx.PrimFunc, arch: str) -> list[Variant]:
    """The program has fixed its tiles, and the planner chooses the rest."""
    dots = [op for op in tile_ops(program.body) if isinstance(op, Dot)]
    tile_m, tile_n = shape(dots[0].result)
    given = {"tile_m": tile_m, "tile_n": tile_n, "tile_k": max(dot.depth for dot in dots)}
    fixed = requested_fields(program)
    for name, value in (given | {"swap": False, "split_k": 1}).items():
        if fixed.setdefault(name, value) != value:
            raise ScheduleError(
                f"the tile program has {name}={value}, but its plan says {fixed[name]}"
            )
    # Only the author knows whether neighbouring tiles run in step and share operands.
    fixed.setdefault("cluster_m", fixed.get("cta_group", 1))
    fixed.setdefault("cluster_n", 1)
    plan = ranked_plans(describe_tile_program(program, arch), fixed)[0]
    return [Variant(_ALWAYS, plan, program.with_attr(PLAN_ATTRIBUTE, plan))]
