"""The plans of a row kernel with roles, whose schedule stages its tensors in shared memory.

Memory bounds it, so its tiles need only keep DRAM busy. Without roles it is a stream.
"""

from collections.abc import Iterator
from functools import cache
from itertools import product
from math import gcd, prod
from typing import Any

from tvm import ir, tirx

from ..backend.cuda.hardware import TMA
from ..backend.cuda.warps import STRIP_ROWS, divide_registers
from ..errors import Unsupported
from ..ir import proves, simplify
from ..plan import DEFAULTS, FOLDS, PRODUCT_FIELDS, Plan
from ..problem import Problem
from ..tile_ir import tensors
from ..tile_ir.registers import CONSUMER_ROWS
from ..tile_ir.repack import REPACK
from ..tiling.row_kernels import Folded, fold_of
from ..tiling.views import MatrixView
from .products.describe import check_sizes, grid_sizes, may_stage
from .resources import copy_kind_violations, slot_bytes
from .work import Fields, Sizes, Transfer, Work, options

_STEP_COLUMNS, _LEAST_FOLDED_COLUMNS = 64, 128
_MOST_STEP_VALUES = 64  # of one tile, in one thread
_ONLY_FOR_DOTS = [
    *PRODUCT_FIELDS,
    "ping_pong",
    "cluster_m",
    "cluster_n",
    "cta_group",
    "accumulators",
    "occupancy",
]


def _check(problem: Problem) -> None:
    check_sizes(problem)
    if problem.steps and not isinstance(problem.n.extent, tirx.IntImm):
        raise Unsupported("the rows that it reduces have a symbolic length")


class RowSpace:
    is_lenient = False

    def __init__(self, problem: Problem, arch: str, sizes: Sizes) -> None:
        _check(problem)
        self.problem, self.arch, self.sizes = problem, arch, sizes
        self._views = cache(self._folded_views)

    def _views_of(self, plan: Plan) -> tuple[Folded, dict[str, list[MatrixView]]]:
        return self._views(fold_of(self.problem, plan.tile_n))

    def _folded_views(self, fold: int) -> tuple[Folded, dict[str, list[MatrixView]]]:
        """The inputs of sides `a` and `b`, and the outputs as `c`."""
        folded, views = Folded(self.problem, fold), {side: list[MatrixView]() for side in "ab"}
        for read in self.problem.reads:
            views[folded.side(read)].append(folded.view(read.access))
        return folded, views | {"c": [folded.view(x.target, True) for x in self.problem.outputs]}

    def outlines(self, fixed: Fields) -> Iterator[tuple[Fields, float]]:
        """The last ones need no shared memory, and so always fit."""
        problem, widths = self.problem, [128, 64]
        if problem.steps:
            length = int(problem.n.extent)
            widths = [length // f for f in FOLDS[:0:-1] if length % (8 * f) == 0]
            widths = [n for n in widths if n >= _LEAST_FOLDED_COLUMNS] + [length]
        for staged, tile_n, consumers in product(
            ("ab", "a", ""), options(fixed, "tile_n", widths), options(fixed, "consumers", [2, 1])
        ):
            fold = fold_of(problem, tile_n)
            steps = (c for c in (_STEP_COLUMNS, 32, 16) if problem.steps or tile_n % c == 0)
            tiles = {"tile_m": consumers * CONSUMER_ROWS // fold, "tile_k": next(steps, 16)}
            outline = {"consumers": consumers, "tile_n": tile_n} | tiles
            outline |= {name: DEFAULTS[name] for name in ("band", "band_axis")}
            try:
                yield outline | self._copies(fold, staged, fixed), 0
            except Unsupported:
                yield outline, 0  # `violations` gives the reason.

    def _copies(self, fold: int, staged: str, fixed: Fields) -> dict[str, Any]:
        folded, views = self._views(fold)
        chosen: dict[str, Any] = {"store_stages": 2 * all(may_stage(x.tensor) for x in views["c"])}
        for side in "ab":
            may_load = side in staged and views[side] and all(map(_may_load, views[side]))
            chosen[f"copy_{side}"] = copy = fixed.get(f"copy_{side}", "tma" if may_load else "none")
            turned = fixed.get(f"transpose_{side}", False)
            matrices = all(_has_matrices(view, folded, side, turned) for view in views[side])
            matrices &= side == "a" or fold >= STRIP_ROWS  # or else a matrix would repeat rows
            if copy != "none":
                chosen[f"read_{side}"] = "ldmatrix" if matrices else "plain"
        return chosen

    def violations(self, plan: Plan) -> Iterator[str]:
        problem, fold = self.problem, fold_of(self.problem, plan.tile_n)
        rows = plan.tile_m * fold
        for name in (name for name in _ONLY_FOR_DOTS if getattr(plan, name) != DEFAULTS[name]):
            yield f"{name}={getattr(plan, name)} needs a contraction"
        if plan.threads:
            yield f"threads={plan.threads} needs whole rows, and tensors of whole bytes"
        if problem.steps and plan.tile_n * fold != (length := problem.n.extent.value):
            yield f"rows of {length} are reduced, so tile_n must be that over one of {FOLDS}"
        if rows % STRIP_ROWS or plan.tile_k % 16:
            yield f"a step must be a multiple of 16 x 16, not {rows} x {plan.tile_k}"
        if not problem.steps and plan.tile_n % plan.tile_k:
            yield f"tile_n={plan.tile_n} must be a multiple of a step's {plan.tile_k} columns"
        strips = -(-rows // 128) * 2 // plan.consumers or 1
        if (need := strips * plan.tile_k // 2) > _MOST_STEP_VALUES:
            yield f"a thread needs {need} values of a step, and the limit is {_MOST_STEP_VALUES}"
        try:
            outputs = self._views(fold)[1]["c"]
        except Unsupported as reason:
            yield str(reason)
        for side in "ab":
            yield from self._copy_violations(plan, side)
        if plan.store_stages and not all(may_stage(view.tensor) for view in outputs):
            yield "store_stages must be 0, since TMA cannot address the output"

    def _copy_violations(self, plan: Plan, side: str) -> Iterator[str]:
        kind, (folded, views) = plan.copy_kind(side), self._views_of(plan)
        if kind.copy == REPACK:
            yield f"copy_{side}='repack' needs a contraction"
        if kind.copy == "none" and (kind.read != "none" or kind.swizzle >= 0 or kind.transpose):
            yield f"with copy_{side}='none' there is no tile in shared memory to lay out or read"
        for view in views[side] if kind.copy != "none" else ():
            if not _may_load(view):
                yield f"{view.name} cannot be copied as a tile, since TMA could not address it"
            (rows, columns), size = folded.size(view, plan), view.tensor.dtype.bits // 8
            yield from copy_kind_violations(kind, columns * size)
            if any(n * size % TMA.alignment_bytes for n in (columns, rows * kind.transpose)):
                yield f"the rows of {view.name}'s tile must be a multiple of 16 bytes"
            span = gcd(columns * size, 128 if kind.swizzle < 0 else kind.swizzle or 16)
            if rows * span % TMA.shared_alignment_bytes:
                yield f"the {rows} rows of {view.name}'s tile do not make boxes of 128 bytes"
            if kind.read == "ldmatrix" and not _has_matrices(view, folded, side, kind.transpose):
                yield f"ldmatrix needs rows of 16-bit values, and {view.name} has none"

    def work(self, plan: Plan) -> Work:
        folded, views = self._views_of(plan)
        copies = [(x, side, plan.copy_kind(side).copy) for side in "ab" for x in views[side]]
        staged = [view for view, _, copy in copies if copy != "none"]
        rows, columns = plan.tile_m * folded.fold, plan.tile_n

        def load(view: MatrixView, side: str, copy: str) -> Transfer:
            """With no copy, each thread reads its own values in each pass along the rows."""
            size = (rows, columns) if copy == "none" else folded.size(view, plan)
            times = 1 + len(self.problem.steps) * (copy == "none")
            traits = view.tensor.dtype.bits, "mn" if side == "a" else "n"
            return Transfer(*size, *traits, times=times, by_threads=copy != "tma")

        batch, m, n = grid_sizes(self.problem, self.sizes)
        return Work(
            batch,
            m,
            n // folded.fold,
            tuple(load(*copy) for copy in copies),
            tuple(Transfer(rows, columns, view.tensor.dtype.bits) for view in views["c"]),
            divide_registers(self.arch, plan.consumers, 1, False),
            stage_bytes=sum(
                slot_bytes(prod(folded.size(x, plan)), x.tensor.dtype.bits) for x in staged
            ),
        )

    def guard(self, plan: Plan) -> ir.Expr:
        """The condition at launch on which TMA can make the plan's copies."""
        views = self._views_of(plan)[1]
        copies = [(x, False) for s in "ab" if plan.copy_kind(s).copy != "none" for x in views[s]]
        copies += [(view, True) for view in views["c"] if plan.store_stages]
        needs = (tensors.tma_conditions(view.tensor, written) for view, written in copies)
        return simplify(tensors.all_of([holds for need in needs for holds in need.values()]))


def _has_matrices(view: MatrixView, folded: Folded, side: str, turned: bool) -> bool:
    """Whether ldmatrix can read the view's tile."""
    upright = view.axes[-1] is folded.columns and not turned
    return view.tensor.dtype.bits == 16 and (side == "a" or upright)


def _may_load(view: MatrixView) -> bool:
    conditions = tensors.tma_conditions(view.tensor, written=False).values()
    possible = not any(proves(tirx.Not(holds)) for holds in conditions)
    return possible and view.tensor.dtype.bits in (8, 16, 32) and str(view.tensor.dtype) != "bool"
