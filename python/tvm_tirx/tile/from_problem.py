"""Write a problem as a tile program, under a plan."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

import tvm_ffi
from tvm import ir, tirx

from ..ir import Code, constant, proves, seq, serial, simplify, substitute
from ..planner.plan import PLAN_ATTRIBUTE, Plan
from ..problem import Contraction, Problem
from .ops import Dot, Elementwise, Load, Store, SumSplits, new_tile
from .tensors import View, Views


def tile_program(problem: Problem, plan: Plan, by_tma: bool = True) -> tirx.PrimFunc:
    """Without `by_tma`, operands are read element by element, which serves any strides."""
    body = _Writer(problem, plan, by_tma).program()
    return problem.func.with_body(body).without_attr("s_tir").with_attr(PLAN_ATTRIBUTE, plan)


@dataclass(eq=False)
class _Writer:
    problem: Problem
    plan: Plan
    by_tma: bool

    def __post_init__(self) -> None:
        problem, plan = self.problem, self.plan
        self.views = Views(problem)
        self.rows, self.columns = (problem.n, problem.m) if plan.swap else (problem.m, problem.n)
        self.sizes = {axis: 1 for axis in problem.batch}
        self.sizes |= {self.rows: plan.tile_m, self.columns: plan.tile_n}
        names = ["batch"] * len(problem.batch) + ["m", "n"]
        self.indices = {axis: tirx.Var(name, "int32") for axis, name in zip(self.sizes, names)}
        self.starts = {axis: index * self.sizes[axis] for axis, index in self.indices.items()}
        self.split = tirx.Var("split", "int32") if plan.split_k > 1 else constant(0)

    @cached_property
    def results(self) -> dict[Contraction, tirx.Buffer]:
        return {c: self._output_tile("sum", c.result.ty.dtype) for c in self.problem.contractions}

    def program(self) -> tirx.Stmt:
        body = seq(
            map(tirx.AllocBuffer, self.results.values()),
            (self._k_loop(list(group)) for _, group in groupby(self.results, _depth_key)),
            map(SumSplits, self.results.values()) if self.plan.split_k > 1 else None,
            self._epilogue(),
        )
        if self.plan.split_k > 1:
            body = tirx.For(self.split, 0, self.plan.split_k, tirx.ForKind.PARALLEL, body)
        for axis, index in reversed(self.indices.items()):
            tiles = _count(axis.extent, self.sizes[axis])
            body = tirx.For(index, 0, tiles, tirx.ForKind.PARALLEL, body)
        return seq((view.declaration for view in self.views.all), body)

    def _k_loop(self, contractions: list[Contraction]) -> Code:
        """Contractions of one depth share a loop, and load a common operand once."""
        plan = self.plan
        extent = contractions[0].k.extent
        steps = _count(extent, plan.tile_k * plan.split_k)
        known = isinstance(extent, tirx.IntImm) and plan.split_k == 1
        rest = extent.value % plan.tile_k if known else 0

        def step(k: ir.Expr) -> Iterator[Code]:
            tiles: dict[View, tirx.Buffer] = {}
            dots = []
            for contraction in contractions:
                a, b = self.views.operands[contraction][:: -1 if plan.swap else 1]
                for view, eviction in ((a, plan.eviction_a), (b, plan.eviction_b)):
                    if view not in tiles:
                        depth = (self.split * steps + k) * plan.tile_k
                        tiles[view], load = self._load(view, depth, eviction)
                        yield tirx.AllocBuffer(tiles[view]), load
                transposes = a.axes[-1] is self.rows, b.axes[-1] is not self.columns
                dot = Dot(self.results[contraction], tiles[a], tiles[b], k > 0, *transposes)
                dots.append(replace(dot, short=k == steps - 1, short_depth=rest) if rest else dot)
            yield dots

        return serial(steps, step, "k")

    def _load(self, view: View, depth: ir.Expr, eviction: str) -> tuple[tirx.Buffer, Code]:
        rows, columns = (self.sizes.get(axis, self.plan.tile_k) for axis in view.axes[-2:])
        tile = new_tile(f"{view.name}_tile", rows, columns, view.tensor.dtype)
        origin = tuple(self.starts.get(axis, depth) for axis in view.axes)
        if self.by_tma:
            return tile, Load(tile, view.tensor, origin, eviction)
        i, j = tirx.Var("i", "int32"), tirx.Var("j", "int32")
        element = view.tensor[(*origin[:-2], origin[-2] + i, origin[-1] + j)]
        return tile, Elementwise(tile, i, j, element).statement()

    def _epilogue(self) -> Iterator[Code]:
        """Every output is computed before any is stored, since one may read another's old value."""
        stores = []
        for output, view in zip(self.problem.outputs, self.views.outputs, strict=True):
            i, j = tirx.Var("i", "int32"), tirx.Var("j", "int32")
            value = substitute(_unrounded(output.value), self._element(i, j))
            if isinstance(value, ir.TensorLoad) and value.source in set(self.results.values()):
                tile = value.source
            else:
                tile = self._output_tile(f"{output.target.buffer.name}_tile", value.ty.dtype)
                yield tirx.AllocBuffer(tile), Elementwise(tile, i, j, value).statement()
            origin = tuple(self.starts[axis] for axis in view.axes)
            stores.append(Store(tile, view.tensor, origin, transpose=view.axes[-1] is self.rows))
        yield stores

    def _element(self, i: ir.Var, j: ir.Var) -> dict[ir.Var, ir.Expr]:
        """The problem's variables, at one element of the output tile."""
        within = {self.rows: i, self.columns: j}
        values = {
            axis.var: constant(start + within.get(axis, 0), "int64")
            for axis, start in self.starts.items()
        }
        for contraction, tile in self.results.items():
            total = tile[i, j]
            if not proves(contraction.k.extent > 0):
                total = tirx.Select(contraction.k.extent > 0, total, tirx.const(0, tile.dtype))
            values[contraction.result] = total
        return values

    def _output_tile(self, name: str, dtype: str) -> tirx.Buffer:
        return new_tile(name, self.plan.tile_m, self.plan.tile_n, dtype)


def _count(extent: ir.Expr, size: int) -> ir.Expr:
    return simplify(constant(tirx.ceildiv(extent, size)))


def _depth_key(contraction: Contraction) -> tvm_ffi.StructuralKey:
    return tvm_ffi.StructuralKey(contraction.k.extent)


def _unrounded(value: ir.Expr) -> ir.Expr:
    """A store rounds float32 to the tensor's dtype by itself, two values at a time."""
    rounds = isinstance(value, tirx.Cast) and value.value.ty.dtype == "float32"
    return value.value if rounds else value
