"""Write a problem as a tile program, under a plan."""

from collections import defaultdict

import tvm_ffi
from tvm import tirx

from ..backend.cuda.warps import has_tensor_memory
from ..ir import collect, constant, seq
from ..plan import PLAN_ATTRIBUTE, Plan
from ..problem import Contraction, Problem
from ..tile_ir.ops import SumSplits
from ..tile_ir.tensors import tile_count
from .epilogue import epilogue
from .grid import Tiling
from .method import method_for
from .products import KLoop
from .views import Views


def tile_program(problem: Problem, plan: Plan, arch: str, by_tma: bool = True) -> tirx.PrimFunc:
    """Without `by_tma`, operands are read element by element, which serves any strides."""
    rows, columns = (problem.n, problem.m) if plan.swap else (problem.m, problem.n)
    batch = {axis: tirx.Var("batch", "int32") for axis in problem.batch}
    m, n, split = (tirx.Var(name, "int32") for name in ("m", "n", "split"))
    grid = {index: constant(axis.extent) for axis, index in batch.items()}
    grid |= {m: tile_count(rows.extent, plan.tile_m), n: tile_count(columns.extent, plan.tile_n)}
    if plan.split_k > 1:
        grid[split] = constant(plan.split_k)
    part = split if plan.split_k > 1 else constant(0)
    tiling = Tiling(plan, batch, rows, columns, m * plan.tile_m, n * plan.tile_n, part)

    views, method = Views(problem), method_for(problem, arch)
    results = {c: tiling.new_tile("sum", c.result.ty.dtype) for c in problem.contractions}
    by_depth: dict[object, dict[Contraction, tirx.Buffer]] = defaultdict(dict)
    for contraction, tile in results.items():
        by_depth[contraction.taps, tvm_ffi.StructuralKey(contraction.channels)][contraction] = tile
    loops = (
        KLoop(tiling, views, method, group, has_tensor_memory(arch), by_tma).code()
        for group in by_depth.values()
    )
    body = seq(
        map(tirx.AllocBuffer, results.values()),
        loops,
        map(SumSplits, results.values()) if plan.split_k > 1 else None,
        epilogue(problem, tiling, views, results),
    )
    declarations = [view.declaration for view in views.all] + collect(body, tirx.DeclBuffer)
    body = tvm_ffi.structural_map(body, (tirx.DeclBuffer, lambda _: seq()))
    for index, extent in reversed(grid.items()):
        body = tirx.For(index, 0, extent, tirx.ForKind.PARALLEL, body)
    program = problem.func.with_body(seq(declarations, body))
    return program.without_attr("s_tir").with_attr(PLAN_ATTRIBUTE, plan)
