"""The grid of a generated tile program, and where one work item's tiles lie in the problem."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import tvm_ffi
from tvm import ir, tirx

from ..ir import Code, collect, constant, proves, seq, substitute
from ..plan import PLAN_ATTRIBUTE, Plan
from ..problem import Problem, ProblemAxis, Scale
from ..tile_ir.ops import Load, OwnSteps, Store, new_tile
from ..tile_ir.program import OWN_ELEMENTS, Program
from ..tile_ir.tensors import tile_count
from .views import MatrixView


class Tiling:
    """One work item. `rows` and `columns` are its tiles' axes, and so follow a swap or a fold."""

    def __init__(
        self,
        problem: Problem,
        plan: Plan,
        rows: ProblemAxis,
        columns: ProblemAxis,
        *,
        fold: int = 1,
    ):
        self.problem, self.plan, self.rows, self.columns = problem, plan, rows, columns
        self.batch = {axis: tirx.Var("batch", "int32") for axis in problem.batch}
        m, n, split = (tirx.Var(name, "int32") for name in ("m", "n", "split"))
        down, across = (problem.n, problem.m) if plan.swap else (problem.m, problem.n)
        self.grid = {index: constant(axis.extent) for axis, index in self.batch.items()}
        self.grid[m] = tile_count(down.extent, plan.tile_m)
        self.grid[n] = tile_count(across.extent, plan.tile_n * fold)
        if plan.split_k > 1:
            self.grid[split] = constant(plan.split_k)
        self.split = split if plan.split_k > 1 else constant(0)
        self.first_row, self.first_column = m * plan.tile_m * fold, n * plan.tile_n

    @property
    def starts(self) -> dict[ProblemAxis, ir.Expr]:
        return {**self.batch, self.rows: self.first_row, self.columns: self.first_column}

    def program(self, views: Iterable[MatrixView], code: Code) -> tirx.PrimFunc:
        """The function that runs `code` for each work item, with all declarations moved ahead."""
        body = seq(code)
        declarations = [view.declaration for view in views] + collect(body, tirx.DeclBuffer)
        body = tvm_ffi.structural_map(body, (tirx.DeclBuffer, lambda _: seq()))
        loops = [tirx.For(x, 0, n, tirx.ForKind.PARALLEL, seq()) for x, n in self.grid.items()]
        func = Program(self.problem.func, declarations, loops, body).to_func().without_attr("s_tir")
        return func.with_attr(OWN_ELEMENTS, True).with_attr(PLAN_ATTRIBUTE, self.plan)

    def share_of(self, steps: ir.Expr) -> tuple[Code, ir.Expr, ir.Expr]:
        """Definitions, the first of the `steps` that this work item takes, and their number."""
        if not self.plan.stream_k:
            count = tile_count(steps, self.plan.split_k)
            return None, self.split * count, count
        first, count = (tirx.Var(name, "int32") for name in ("first_step", "steps"))
        asked = partial(OwnSteps, constant(steps), constant(self.plan.stream_k))
        binds = tirx.Bind(first, asked(True).call()), tirx.Bind(count, asked(False).call())
        # No piece is empty unless K is, and the passes gain from knowing that.
        return binds, first, tirx.max(count, 1) if proves(steps > 0) else count

    def new_tile(self, name: str, dtype: str) -> tirx.Buffer:
        return new_tile(name, self.plan.tile_m, self.plan.tile_n, dtype)

    def hinted(self, load: Load, side: str) -> Load:
        """The load with what the plan says of that side's copies."""
        kind, eviction = self.plan.copy_kind(side), vars(self.plan)[f"eviction_{side}"]
        load = replace(load, box=replace(load.box, swizzle_bytes=kind.swizzle), eviction=eviction)
        return replace(load, copy=kind.copy, read=kind.read, turned=kind.transpose)

    def store(self, tile: tirx.Buffer, origin: tuple[ir.Expr, ...], view: MatrixView) -> Store:
        store = Store(tile, view.tensor, origin, transpose=view.axes[-1] is self.rows)
        return replace(store, eviction=self.plan.eviction_c, matrices=self.plan.stmatrix)


@dataclass(frozen=True, eq=False)
class Window:
    """The part of one operand that a dot takes."""

    batch: Mapping[ProblemAxis, ir.Expr]
    rows: ProblemAxis
    first_row: ir.Expr
    row_count: int
    k: ProblemAxis
    first_k: ir.Expr
    depth: int

    def scale_at(self, scale: Scale, row: ir.Expr | int, k: ir.Expr | int) -> ir.Expr:
        """The scale at a place in the window."""
        place = {axis.var: index for axis, index in self.batch.items()}
        place[self.rows.var] = self.first_row + row
        place[scale.index] = (self.first_k + k) // scale.block
        return substitute(scale.value, {var: constant(at, "int64") for var, at in place.items()})

    def indices(
        self, view: MatrixView, row: ir.Expr | int, along: ProblemAxis, index: ir.Expr
    ) -> tuple[ir.Expr, ...]:
        """The indices in `view` of one of the window's rows, at `index` on the other axis."""
        at = {**self.batch, self.rows: self.first_row + row, along: index}
        return tuple(at[axis] for axis in view.axes)

    def has(self, k: ir.Expr | int) -> ir.Expr:
        return self.first_k + k < self.k.extent

    def has_row(self, row: ir.Expr) -> ir.Expr:
        return self.first_row + row < self.rows.extent
