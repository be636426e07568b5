"""The end of a product's tile program: what it computes from its sums, and stores."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from tvm import ir, tirx
from tvm_ffi import StructuralKey, structural_map

from ..arithmetic.number_formats import HALVES
from ..ir import Code, collect, constant, substitute, variables
from ..problem import Contraction, Output, Problem
from ..tile_ir.ops import Column, Reduce, Row, Store, elementwise
from .activations import are_narrow_floats, with_quick_sigmoids
from .grid import Tiling
from .pixels import Reordered, stores_vectors
from .views import MatrixView, Views

type Results = Mapping[Contraction, tirx.Buffer]

_ARITHMETIC = tirx.Add, tirx.Sub, tirx.Mul


def epilogue(tiling: Tiling, views: Views, results: Results, by_tma: bool) -> Iterator[Code]:
    """Every output is computed before any is stored, since one may read another's old value."""
    problem = tiling.problem
    writer = _EpilogueWriter(problem, tiling, results)
    for step in problem.steps:
        value = step.value.astype("float32") if step.combine else step.value
        tile = writer.tile_of(step.result.name, value)
        writer.steps[step.result] = writer.block_maxima(tile) if step.combine else tile
    outputs = writer.with_shared_reads(problem.outputs)
    stores = [writer.store(*pair) for pair in zip(outputs, views.outputs, strict=True)]
    yield writer.code, stores if by_tma else map(partial(_by_threads, tiling), stores)


def _by_threads(tiling: Tiling, store: Store) -> Store:
    if store.indices:
        return store
    staged = bool(tiling.plan.store_stages) and store.every == 1 and not store.reduce
    return replace(store, mask=tirx.const(True, "bool"), staged=staged)


@dataclass(frozen=True, eq=False)
class _EpilogueWriter:
    problem: Problem
    tiling: Tiling
    results: Results
    steps: dict[ir.Var, tirx.Buffer] = field(default_factory=dict)
    code: list[Code] = field(default_factory=list)

    def tile_of(self, name: str, value: ir.Expr) -> tirx.Buffer:
        for contraction, tile in self.results.items():
            if value.same_as(contraction.result):
                return tile
        if are_narrow_floats(out.target.buffer for out in self.problem.outputs):
            value = with_quick_sigmoids(value)
        tile = self.tiling.new_tile(f"{name}_tile", value.ty.dtype)
        self.code.extend([tirx.AllocBuffer(tile), elementwise(tile, partial(self._element, value))])
        return tile

    def with_shared_reads(self, outputs: Sequence[Output]) -> list[Output]:
        """The outputs, with a step for what several make of a sum and a tensor, such as a bias.

        The tensor is then read once, and ptxas sees what else the outputs have in common.
        """
        each = ({*map(StructuralKey, collect([x.value], _ARITHMETIC))} for x in outputs)
        users = Counter(key for keys in each for key in keys)
        sums, names = {c.result for c in self.results}, dict[StructuralKey, ir.Var]()
        inner = {let.var for let in collect([x.value for x in outputs], tirx.Let)}

        def share(value: ir.Expr) -> ir.Expr:
            if users[key := StructuralKey(value)] < 2 or value.ty != "float32":
                return value
            used = variables([value])
            if used & inner or not (used & sums and collect([value], ir.TensorLoad)):
                return value
            if key not in names:
                names[key] = ir.Var("shared", value.ty)
                self.steps[names[key]] = self.tile_of("shared", value)
            return names[key]

        rules = [(kind, share) for kind in _ARITHMETIC]
        return [replace(x, value=structural_map(x.value, rules)) for x in outputs]

    def block_maxima(self, source: tirx.Buffer) -> tirx.Buffer:
        assert self.problem.blocks is not None
        tile = self.tiling.new_tile("maxima", "float32")
        reduce = Reduce(tile, source, "max", axis=1, block=self.problem.blocks.size)
        self.code.extend([tirx.AllocBuffer(tile), reduce])
        return tile

    def store(self, output: Output, view: MatrixView) -> Store:
        tiling, blocks = self.tiling, self.problem.blocks
        value, starts = unrounded(output.value), tiling.starts
        if isinstance(self.problem, Reordered):
            return self._scatter(self.problem, self.tile_of(view.name, value), view)
        if blocks:
            starts[blocks.axis] = tiling.first_column // blocks.size
        origin = tuple(starts[axis] for axis in view.axes)
        store = tiling.store(self.tile_of(view.name, value), origin, view)
        if blocks and output.by_block:
            return replace(store, every=blocks.size, mask=tirx.const(True, "bool"))
        return replace(store, reduce="add") if output.adds else store

    def _scatter(self, problem: Reordered, tile: tirx.Buffer, view: MatrixView) -> Store:
        tiling, at = self.tiling, self.tiling.starts
        at[tiling.rows] += Row().call()
        at[tiling.columns] += Column().call()
        places, mask = problem.locate(at)
        indices = tuple(places[axis] for axis in view.axes)
        staged = bool(tiling.plan.store_stages) and stores_vectors(problem, view.tensor, view.axes)
        origin = (constant(0),) * len(indices)
        return Store(tile, view.tensor, origin, mask=mask, indices=indices, staged=staged)

    def _element(self, value: ir.Expr, i: ir.Var, j: ir.Var) -> ir.Expr:
        """`value` at one element of the output tile."""
        within = {self.tiling.rows: i, self.tiling.columns: j}
        values = {
            axis.var: constant(start + within.get(axis, 0), "int64")
            for axis, start in self.tiling.starts.items()
        }
        values |= {contraction.result: tile[i, j] for contraction, tile in self.results.items()}
        values |= {result: tile[i, j].astype(result.ty) for result, tile in self.steps.items()}
        return substitute(value, values)


def unrounded(value: ir.Expr) -> ir.Expr:
    """`value` without a last cast that the store makes anyway, two values at a time."""
    if not isinstance(value, tirx.Cast):
        return value
    source, to_fp8 = str(value.value.ty), str(value.ty).startswith("float8")
    rounds = source == "float32" or (to_fp8 and source in HALVES)
    return value.value if rounds else value
