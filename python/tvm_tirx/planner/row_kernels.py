"""The plan of a row kernel, by rule. Memory bounds it, so its tiles need only keep DRAM busy."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from math import gcd, prod
from typing import Any

from tvm import ir, tirx

from ..backend.cuda import hardware
from ..backend.cuda.warps import STRIP_ROWS, WARPGROUP_WARPS
from ..errors import Unsupported
from ..ir import proves, simplify
from ..plan import DEFAULTS, Plan
from ..problem import Problem
from ..tile_ir import tensors
from ..tiling.row_kernels import Folded
from ..tiling.views import MatrixView
from . import rules
from .describe import check_sizes, may_stage
from .search import NoPlan

type Fields = Mapping[str, Any]

_CONSUMER_ROWS = STRIP_ROWS * WARPGROUP_WARPS
_STEP_COLUMNS, _LEAST_FOLDED_COLUMNS = 64, 128
_MOST_STEP_VALUES = 64  # of one tile, in one thread
_MOST_STAGES = 4
_ALIGNMENT_BYTES = 1024
_ONLY_FOR_DOTS = (
    "swap",
    "ping_pong",
    "cluster_m",
    "cluster_n",
    "cta_group",
    "split_k",
    "accumulators",
)


def plan_for_row_kernel(problem: Problem, fixed: Fields, arch: str) -> tuple[Plan, ir.Expr]:
    """The first legal plan with the fixed fields, and the condition at launch on which it runs."""
    check_sizes(problem)
    if problem.steps and not isinstance(problem.n.extent, tirx.IntImm):
        raise Unsupported("the rows that it reduces have a symbolic length")
    refusal = None
    for row_kernel in _outlines(problem, fixed, arch):
        try:
            plan = row_kernel.completed(fixed)
            broken = next(row_kernel.violations(plan), None)
        except Unsupported as reason:
            plan, broken = row_kernel.outline, str(reason)
        if broken is None:
            return plan, row_kernel.guard(plan)
        refusal = refusal or f"{plan} is illegal for {arch}: {broken}"
    raise NoPlan(refusal)


def _outlines(problem: Problem, fixed: Fields, arch: str) -> Iterator["_RowKernel"]:
    """The best first. The last ones need no shared memory, and so always fit."""
    folds, widths = [1], [128, 64]
    if problem.steps:
        widths = [length := int(problem.n.extent)]
        folds = [f for f in (16, 8, 4, 2) if length % (8 * f) == 0]
        folds = [f for f in folds if length // f >= _LEAST_FOLDED_COLUMNS] + [1]
    direct: list[dict[str, Any]] = [{}, {"copy_b": "none"}, {"copy_a": "none", "copy_b": "none"}]
    for copies, fold, consumers, tile_n in product(direct, folds, (2, 1), widths):
        fold, consumers = fixed.get("fold", fold), fixed.get("consumers", consumers)
        tile_n = fixed.get("tile_n", tile_n)
        steps = (c for c in (_STEP_COLUMNS, 32, 16) if problem.steps or tile_n % c == 0)
        tiles = {"tile_m": consumers * _CONSUMER_ROWS // fold, "tile_k": next(steps, 16)}
        chosen = {"fold": fold, "consumers": consumers, "tile_n": tile_n, "stages": 2} | tiles
        yield _RowKernel(Folded(problem, fold), Plan(**chosen | copies | dict(fixed)), arch)


@dataclass(frozen=True, eq=False)
class _RowKernel:
    folded: Folded
    outline: Plan
    arch: str

    def inputs(self, side: str) -> list[MatrixView]:
        reads = (read for read in self.folded.problem.reads if self.folded.side(read) == side)
        return [self.folded.view(read.access) for read in reads]

    @property
    def outputs(self) -> list[MatrixView]:
        return [self.folded.view(out.target, True) for out in self.folded.problem.outputs]

    def completed(self, fixed: Fields) -> Plan:
        plan, chosen = self.outline, dict[str, Any]()
        for side in "ab":
            staged = plan.copy_kind(side).copy != "none"
            views = self.inputs(side) if staged else []
            if not (views and all(map(_may_load, views))):
                chosen[f"copy_{side}"] = "none"
            if (chosen | dict(fixed)).get(f"copy_{side}") != "none" and staged:
                repeats_rows = side == "b" and plan.fold < STRIP_ROWS
                matrices = not repeats_rows and all(self._has_matrices(x, side) for x in views)
                chosen[f"read_{side}"] = "ldmatrix" if matrices else "plain"
        by_tma = all(may_stage(view.tensor) for view in self.outputs)
        chosen["store_stages"] = 2 * by_tma
        plan = replace(plan, **chosen | dict(fixed))
        spare = hardware.limits(self.arch).shared_bytes - self._shared_bytes(plan)
        more = max(0, spare) // max(1, self._stage_bytes(plan))
        return replace(plan, stages=fixed.get("stages", min(plan.stages + more, _MOST_STAGES)))

    def violations(self, plan: Plan) -> Iterator[str]:
        problem, rows = self.folded.problem, plan.tile_m * plan.fold
        for name in (name for name in _ONLY_FOR_DOTS if getattr(plan, name) != DEFAULTS[name]):
            yield f"{name}={getattr(plan, name)} needs a contraction"
        yield from rules.arrangement(plan, self.arch)
        if problem.steps and plan.tile_n != problem.n.extent.value:
            yield f"a tile must hold whole rows of {problem.n.extent.value}, which are reduced"
        if plan.fold > 1 and (not problem.steps or plan.tile_n % plan.fold):
            yield f"fold={plan.fold} must divide the length of rows that are reduced"
        if rows % STRIP_ROWS or plan.tile_k % 16:
            yield f"a step must be a multiple of 16 x 16, not {rows} x {plan.tile_k}"
        if not problem.steps and plan.tile_n % plan.tile_k:
            yield f"tile_n={plan.tile_n} must be a multiple of a step's {plan.tile_k} columns"
        strips = -(-rows // 128) * 2 // plan.consumers or 1
        if (need := strips * plan.tile_k // 2) > _MOST_STEP_VALUES:
            yield f"a thread needs {need} values of a step, and the limit is {_MOST_STEP_VALUES}"
        for side in "ab":
            yield from self._copy_kind_violations(plan, side)
        if plan.store_stages and not all(may_stage(view.tensor) for view in self.outputs):
            yield "store_stages must be 0, since TMA cannot address the output"
        if plan.eviction_c != "normal" and not plan.store_stages:
            yield "only a TMA store takes a hint, which needs store_stages of at least 1"
        if (need := self._shared_bytes(plan)) > (limit := hardware.limits(self.arch).shared_bytes):
            yield f"it needs {need} bytes of shared memory, and the limit is {limit}"

    def _copy_kind_violations(self, plan: Plan, side: str) -> Iterator[str]:
        copy_kind = plan.copy_kind(side)
        if copy_kind.copy == "none" and (
            copy_kind.read != "none" or copy_kind.swizzle >= 0 or copy_kind.transpose
        ):
            yield f"with copy_{side}='none' there is no tile in shared memory to lay out or read"
        for view in self.inputs(side) if copy_kind.copy != "none" else ():
            if not _may_load(view):
                yield f"{view.name} cannot be copied as a tile, since TMA could not address it"
            rows, columns = self.folded.size(view, plan)
            row_bytes = columns * view.tensor.dtype.bits // 8
            yield from rules.copy_kind_fits(copy_kind, row_bytes)
            if row_bytes % 16 or (copy_kind.transpose and rows * view.tensor.dtype.bits % 128):
                yield f"the rows of {view.name}'s tile must be a multiple of 16 bytes"
            if (
                rows
                * gcd(row_bytes, 128 if copy_kind.swizzle < 0 else copy_kind.swizzle or 16)
                % 128
            ):
                yield f"the {rows} rows of {view.name}'s tile do not make boxes of 128 bytes"
            if copy_kind.read == "ldmatrix" and not self._has_matrices(view, side):
                yield f"ldmatrix needs rows of 16-bit values, and {view.name} has none"

    def guard(self, plan: Plan) -> ir.Expr:
        staged = [
            v for side in "ab" if plan.copy_kind(side).copy != "none" for v in self.inputs(side)
        ]
        copies = [(view, False) for view in staged]
        copies += [(view, True) for view in self.outputs if plan.store_stages]
        needs = (tensors.tma_conditions(view.tensor, written) for view, written in copies)
        return simplify(tensors.all_of([holds for need in needs for holds in need.values()]))

    def _has_matrices(self, view: MatrixView, side: str) -> bool:
        upright = (
            view.axes[-1] is self.folded.columns and not self.outline.copy_kind(side).transpose
        )
        return view.tensor.dtype.bits == 16 and (side == "a" or upright)

    def _stage_bytes(self, plan: Plan) -> int:
        views = [
            v for side in "ab" if plan.copy_kind(side).copy != "none" for v in self.inputs(side)
        ]
        sizes = (prod(self.folded.size(v, plan)) * v.tensor.dtype.bits // 8 for v in views)
        return sum(-(-size // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES for size in sizes)

    def _shared_bytes(self, plan: Plan) -> int:
        staging = plan.store_stages * rules.store_stage_bytes(plan)
        return plan.stages * self._stage_bytes(plan) + staging + rules.BOOKKEEPING_BYTES


def _may_load(view: MatrixView) -> bool:
    conditions = tensors.tma_conditions(view.tensor, written=False).values()
    possible = not any(proves(tirx.Not(holds)) for holds in conditions)
    return possible and view.tensor.dtype.bits in (8, 16, 32) and str(view.tensor.dtype) != "bool"
