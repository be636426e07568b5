"""Write a row kernel as a tile program, under a plan with roles.

For a softmax, it writes:

    x = load(X, [m * 8, 0])                                  # whole rows
    for step in range(...): running = maximum(running, x[:, step])
    row_max = max(running, axis=1)                           # and the sum likewise
    for step in range(...): store(Y, [m * 8, step], exp(x[:, step] - row_max) / row_sum)

Each pass goes along the rows in steps, so that few values are in registers at once.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from tvm import ir, tirx

from ..errors import Unsupported
from ..ir import Code, constant, proves, seq, serial, substitute, variables
from ..plan import FOLDS, Plan
from ..problem import Access, Problem, ProblemAxis, Read
from ..problem.problem import EpilogueStep
from ..tile_ir.ops import COMBINERS, Reduce, elementwise, new_tile, tile_like
from .epilogue import unrounded
from .grid import Tiling
from .pixels import Tap
from .views import MatrixView, view_of

type Element = Callable[[ir.Expr, ir.Expr], ir.Expr]


def fold_of(problem: Problem, tile_n: int) -> int:
    """The rows of a tile that hold one row of the problem, which is reduced."""
    parts = problem.n.extent.value // tile_n if problem.steps and not problem.contractions else 1
    return parts if parts in FOLDS else 1


@dataclass(frozen=True, eq=False)
class Folded:
    """A row kernel's matrices, with each row cut into `fold` shorter ones."""

    problem: Problem
    fold: int

    @cached_property
    def rows(self) -> ProblemAxis:
        return replace(self.problem.m, extent=self.problem.m.extent * self.fold)

    @cached_property
    def columns(self) -> ProblemAxis:
        return replace(self.problem.n, extent=self.problem.n.extent // self.fold)

    @cached_property
    def pieces(self) -> ProblemAxis:
        """The rows of an input that is the same for all of M."""
        return replace(self.problem.m, extent=constant(self.fold, "int64"))

    def side(self, read: Read) -> str:
        return "a" if self.problem.m in read.access.strides else "b"

    def view(self, access: Access, is_output: bool = False) -> MatrixView:
        m, n = self.problem.m, self.problem.n
        down, along = access.strides.get(m), access.strides.get(n, constant(1, "int64"))
        if self.fold > 1 and down is not None and not proves(down == along * n.extent):
            raise Unsupported(f"the rows of {access.buffer.name} must adjoin to be folded")
        rows = self.pieces if down is None and not is_output else self.rows
        pitch = down if self.fold == 1 and down is not None else along * self.columns.extent
        steps = {**access.strides, rows: pitch, self.columns: along}
        return view_of(replace(access, strides=steps), self.problem.batch, rows, self.columns)

    def size(self, view: MatrixView, plan: Plan) -> tuple[int, int]:
        """The shape of the tile that holds an input."""
        width = -(-plan.tile_n // plan.tile_k) * plan.tile_k
        extents = {self.rows: plan.tile_m * self.fold, self.pieces: self.fold, self.columns: width}
        return extents[view.axes[-2]], extents[view.axes[-1]]


def row_kernel_program(problem: Problem, plan: Plan) -> tirx.PrimFunc:
    folded = Folded(problem, fold_of(problem, plan.tile_n))
    tiling = Tiling(problem, plan, folded.rows, folded.columns, fold=folded.fold)
    writer = _RowWriter(folded, tiling)
    body = seq(
        map(writer.stage, problem.reads),
        map(writer.reduce, problem.steps),
        writer.outputs(),
    )
    return tiling.program(writer.views, body)


@dataclass(frozen=True, eq=False)
class _RowWriter:
    folded: Folded
    tiling: Tiling
    views: list[MatrixView] = field(default_factory=list)
    staged: dict[Read, Element] = field(default_factory=dict)
    reduced: dict[ir.Var, Element] = field(default_factory=dict)

    @property
    def steps(self) -> int:
        return -(-self.tiling.plan.tile_n // self.tiling.plan.tile_k)

    def stage(self, read: Read) -> Code:
        """Load an input's whole tile, unless each step is to read its own part of the tensor."""
        folded, plan, side = self.folded, self.tiling.plan, self.folded.side(read)
        if plan.copy_kind(side).copy == "none":
            return None
        self.views.append(view := folded.view(read.access))
        tile = new_tile(f"{view.name}_tile", *folded.size(view, plan), view.tensor.dtype)
        starts = self.tiling.starts | {folded.pieces: constant(0)}
        load = view.load(tile, starts, Tap(constant(0)), constant(0))
        order = 1 if view.axes[-1] is folded.columns else -1
        self.staged[read] = lambda i, j: tile[(i if side == "a" else i % folded.fold, j)[::order]]
        return tirx.AllocBuffer(tile), self.tiling.hinted(load, side)

    def reduce(self, step: EpilogueStep) -> Iterator[Code]:
        dtype = "int32" if "int" in str(step.result.ty) else "float32"
        combine = COMBINERS[step.combine]
        nothing = tirx.const(0 if step.combine == "sum" else -float("inf"), dtype)
        running, width = self._new_tile("running", dtype), self.folded.columns.extent

        def take(first: ir.Expr) -> Code:
            fetch, value = self._values([step.value], first)

            def updated(i: ir.Expr, j: ir.Expr) -> ir.Expr:
                term = value(step.value, i, j).astype(dtype)
                if not proves(width % self.tiling.plan.tile_k == 0):
                    term = tirx.Select(first + j < constant(width), term, nothing)
                return combine(running[i, j], term) if self.steps > 1 else term

            return fetch, elementwise(running, updated)

        yield tirx.AllocBuffer(running)
        yield elementwise(running, lambda _, __: nothing) if self.steps > 1 else None
        yield self._along(take)
        result = tile_like(running, (int(running.shape[0]), 1))
        yield tirx.AllocBuffer(result)
        yield Reduce(result, running, step.combine, axis=1, fold=self.folded.fold)
        self.reduced[step.result] = lambda i, _: combine(nothing, result[i, 0])

    def outputs(self) -> Iterator[Code]:
        outputs = self.folded.problem.outputs
        self.views.extend(views := [self.folded.view(out.target, True) for out in outputs])

        def store(first: ir.Expr) -> Iterator[Code]:
            values = [unrounded(output.value) for output in outputs]
            fetch, value = self._values(values, first)
            starts = self.tiling.starts | {self.folded.columns: self.tiling.first_column + first}
            yield fetch
            stores = []
            for formula, view in zip(values, views, strict=True):
                tile = self._new_tile(f"{view.name}_tile", formula.ty.dtype)
                yield tirx.AllocBuffer(tile), elementwise(tile, partial(value, formula))
                origin = tuple(starts[axis] for axis in view.axes)
                stores.append(self.tiling.store(tile, origin, view))
            yield stores

        yield self._along(store)

    def _new_tile(self, name: str, dtype: str) -> tirx.Buffer:
        plan = self.tiling.plan
        return new_tile(name, plan.tile_m * self.folded.fold, plan.tile_k, dtype)

    def _along(self, body: Callable[[ir.Expr], Code]) -> Code:
        """`body(first column)` for each step along the tile."""
        return serial(self.steps, lambda step: body(step * self.tiling.plan.tile_k), "step")

    def _values(
        self, formulas: list[ir.Expr], first: ir.Expr
    ) -> tuple[Code, Callable[[ir.Expr, ir.Expr, ir.Expr], ir.Expr]]:
        """Code that reads what the formulas need of one step, and `value(formula, row, column)`."""
        problem, tiling, fold = self.folded.problem, self.tiling, self.folded.fold
        held: dict[ir.Var, tirx.Buffer] = {}
        reads = [read for read in problem.reads if read.result in variables(formulas)]
        fetch: list[Code] = []
        for read in (read for read in reads if read in self.staged):
            held[read.result] = tile = self._new_tile(read.result.name, read.result.ty.dtype)
            element = partial(self._staged_element, read, first)
            fetch += [tirx.AllocBuffer(tile), elementwise(tile, element)]

        def value(formula: ir.Expr, i: ir.Expr, j: ir.Expr) -> ir.Expr:
            row, column = tiling.first_row + i, tiling.first_column + first + j
            column += row % fold * constant(self.folded.columns.extent) if fold > 1 else 0
            place = {**tiling.batch, problem.m: row // fold, problem.n: column}
            named = {read.result: read.load for read in problem.reads}
            named |= {var: tile[i, j] for var, tile in held.items()}
            named |= {var: result(i, j).astype(var.ty) for var, result in self.reduced.items()}
            indices = {axis.var: constant(at, "int64") for axis, at in place.items()}
            return substitute(substitute(formula, named), indices)

        return fetch, value

    def _staged_element(self, read: Read, first: ir.Expr, i: ir.Expr, j: ir.Expr) -> ir.Expr:
        return self.staged[read](i, first + j)
