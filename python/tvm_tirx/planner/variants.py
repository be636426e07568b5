"""The kernels that one function needs, each with the sizes and alignments that it serves."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import gcd, prod

from tvm import ir, tirx

from ..errors import ScheduleError, Unsupported
from ..ir import collect, simplify
from ..problem import Problem
from ..tile import tensors
from ..tile.from_problem import tile_program
from ..tile.ops import Dot, Load, Store, shape, tile_ops, written_tile
from ..tile.tensors import View, Views
from .plan import PLAN_ATTRIBUTE, Plan, requested_fields
from .rules import mma_verdict
from .search import ranked_plans
from .workload import LINE_BYTES, Matrix, Workload

ALLOW_TF32 = "tvm_tirx.allow_tf32"

_TYPICAL_EXTENT, _TYPICAL_BATCH = 4096, 8  # stand in for sizes known only at launch
_SIZE_CLASSES = (16, 64, 256, 1024)  # the largest M of each, where M is known only at launch
_STAGED_DTYPES = {"float16", "bfloat16", "float32", "int32", "int8", "uint8"}
_ALWAYS = tirx.const(True, "bool")


@dataclass(frozen=True, eq=False)
class Variant:
    """The launcher runs the first variant whose guard holds."""

    guard: ir.Expr
    plan: Plan
    program: tirx.PrimFunc
    for_any_strides: bool = False


def plan_problem(problem: Problem, arch: str) -> list[Variant]:
    work, aligned = workload_of(problem, arch)
    fixed = requested_fields(problem.func)
    plans = [(_ALWAYS, ranked_plans(work, fixed)[0])]
    if not isinstance(problem.m.extent, tirx.IntImm):
        for size in reversed(_SIZE_CLASSES):
            plan = ranked_plans(replace(work, m=size), fixed)[0]
            if plan != plans[0][1]:
                plans.insert(0, (problem.m.extent <= size, plan))
    variants = [
        Variant(simplify(tirx.all(aligned, serves)), plan, tile_program(problem, plan))
        for serves, plan in plans
    ]
    if not isinstance(aligned, tirx.IntImm):
        anyhow = replace(work, loads_by_tma=False, stores_by_tma=False)
        alone = {"cluster_m": 1, "cluster_n": 1, "dependent_launch": plans[0][1].dependent_launch}
        plan = ranked_plans(anyhow, alone)[0]
        program = tile_program(problem, plan, by_tma=False)
        variants.append(Variant(_ALWAYS, plan, program, for_any_strides=True))
    return variants


def plan_tile_program(program: tirx.PrimFunc, arch: str) -> list[Variant]:
    """The program has fixed its tiles, and the planner chooses the rest."""
    ops = list(tile_ops(program.body))
    dots = [op for op in ops if isinstance(op, Dot)]
    stores = [op for op in ops if isinstance(op, Store)]
    tile_m, tile_n = shape(dots[0].result)
    given = {"tile_m": tile_m, "tile_n": tile_n, "tile_k": max(dot.depth for dot in dots)}
    given |= {"swap": False, "split_k": 1}
    fixed = requested_fields(program)
    for name, value in given.items():
        if fixed.setdefault(name, value) != value:
            raise ScheduleError(
                f"the tile program has {name}={value}, but its plan says {fixed[name]}"
            )
    # Only the author knows whether neighbouring tiles run in step and share operands.
    fixed.setdefault("cluster_m", fixed.get("cta_group", 1))
    fixed.setdefault("cluster_n", 1)
    grid = [loop for loop in collect(program.body, tirx.For) if loop.kind == tirx.ForKind.PARALLEL]
    *batch, rows, columns = (_estimate(loop.extent, _TYPICAL_BATCH) for loop in grid)
    work = Workload(
        arch,
        prod(batch),
        rows * tile_m,
        columns * tile_n,
        _TYPICAL_EXTENT,
        a=tuple({dot.a: Matrix(str(dot.a.dtype), dot.transpose_a) for dot in dots}.values()),
        b=tuple({dot.b: Matrix(str(dot.b.dtype), not dot.transpose_b) for dot in dots}.values()),
        results=tuple({dot.result: str(dot.result.dtype) for dot in dots}.values()),
        outputs=tuple(Matrix(str(op.tensor.dtype), op.transpose) for op in stores),
        loads_by_tma=all(
            isinstance(op, Load) for op in ops if written_tile(op) in {d.b for d in dots}
        ),
        stores_by_tma=all(_may_stage(op.tensor) for op in stores),
    )
    plan = ranked_plans(work, fixed)[0]
    return [Variant(_ALWAYS, plan, program.with_attr(PLAN_ATTRIBUTE, plan))]


def workload_of(problem: Problem, arch: str) -> tuple[Workload, ir.Expr]:
    """The workload if TMA serves where it may, and the condition at launch on which it does."""
    views = Views(problem)
    for axis in (*problem.batch, problem.m, problem.n, *(c.k for c in problem.contractions)):
        if isinstance(axis.extent, tirx.IntImm) and not 0 < axis.extent.value <= tensors.MAX_EXTENT:
            raise Unsupported(f"an axis has {axis.extent.value} elements, outside TMA's range")
    stores_by_tma = all(_may_stage(view.tensor) for view in views.outputs)
    conditions = list(_load_conditions(views))
    for view in views.outputs if stores_by_tma else []:
        conditions += tensors.tma_conditions(view.tensor, written=True).values()

    def operand(view: View) -> Matrix:
        return _matrix(view.tensor, view.axes[-1] in (problem.m, problem.n))

    for contraction, (a, b) in views.operands.items():
        _check_format(problem, arch, str(contraction.result.ty.dtype), operand(a), operand(b))
    work = Workload(
        arch,
        prod(_estimate(axis.extent, _TYPICAL_BATCH) for axis in problem.batch),
        _estimate(problem.m.extent, _TYPICAL_EXTENT),
        _estimate(problem.n.extent, _TYPICAL_EXTENT),
        max(_estimate(c.k.extent, _TYPICAL_EXTENT) for c in problem.contractions),
        a=tuple(operand(view) for view in views.inputs if problem.m in view.axes),
        b=tuple(operand(view) for view in views.inputs if problem.n in view.axes),
        results=tuple(str(c.result.ty.dtype) for c in problem.contractions),
        outputs=tuple(_matrix(v.tensor, v.axes[-1] is problem.m) for v in views.outputs),
        stores_by_tma=stores_by_tma,
    )
    return work, simplify(tensors.all_of(conditions))


def _load_conditions(views: Views) -> Iterator[ir.Expr]:
    for view in views.inputs:
        for breach, holds in tensors.tma_conditions(view.tensor, written=False).items():
            if isinstance(holds, tirx.IntImm) and not holds.value:
                raise Unsupported(f"TMA cannot address {view.name}: {breach}")
            yield holds


def _check_format(problem: Problem, arch: str, result: str, a: Matrix, b: Matrix) -> None:
    if {a.dtype, b.dtype} - {"float16", "bfloat16"}:
        raise Unsupported(f"the operands are {a.dtype} and {b.dtype}, not float16 or bfloat16")
    _, refusal = mma_verdict(arch, result, a, b, columns=128, ctas=1)
    if refusal:
        raise Unsupported(f"{arch} has no MMA for these operands: {refusal}")


def _matrix(tensor: tirx.Buffer, transposed: bool) -> Matrix:
    pitch = tensors.strides(tensor)[-2]
    pitch_bytes = pitch.value * tensor.dtype.bits // 8 if isinstance(pitch, tirx.IntImm) else 0
    return Matrix(str(tensor.dtype), transposed, gcd(pitch_bytes, LINE_BYTES))


def _may_stage(output: tirx.Buffer) -> bool:
    """Whether a TMA store may be able to write the output."""
    conditions = tensors.tma_conditions(output, written=True).values()
    possible = all(not isinstance(holds, tirx.IntImm) or holds.value for holds in conditions)
    return possible and str(output.dtype) in _STAGED_DTYPES


def _estimate(extent: ir.Expr, typical: int) -> int:
    return max(1, extent.value) if isinstance(extent, tirx.IntImm) else typical
