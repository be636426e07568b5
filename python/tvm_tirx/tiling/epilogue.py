"""What a problem's tile program does with its sums."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import tvm_ffi
from tvm import ir, tirx

from ..arithmetic.number_formats import encode
from ..ir import Code, constant, proves, substitute
from ..problem import Contraction, Output, Problem
from ..tile_ir.ops import Reduce, Store, elementwise
from ..transform.narrow_tiles import decode_quickly
from .activations import with_quick_sigmoids
from .grid import Tiling
from .method import E8M0
from .side_inputs import as_bytes
from .views import MatrixView, Views

type Results = Mapping[Contraction, tirx.Buffer]


def epilogue(problem: Problem, tiling: Tiling, views: Views, results: Results) -> Iterator[Code]:
    """Every output is computed before any is stored, since one may read another's old value."""
    writer = _Writer(problem, tiling, results)
    for step in problem.steps:
        value = step.value.astype("float32") if step.combine else step.value
        tile = writer.tile_of(step.result.name, value)
        writer.steps[step.result] = writer.block_maxima(tile) if step.combine else tile
    stores = [writer.store(*pair) for pair in zip(problem.outputs, views.outputs, strict=True)]
    yield writer.code, stores


@dataclass(frozen=True, eq=False)
class _Writer:
    problem: Problem
    tiling: Tiling
    results: Results
    steps: dict[ir.Var, tirx.Buffer] = field(default_factory=dict)
    code: list[Code] = field(default_factory=list)

    def tile_of(self, name: str, value: ir.Expr) -> tirx.Buffer:
        for contraction, tile in self.results.items():
            if value.same_as(contraction.result) and proves(contraction.k.extent > 0):
                return tile
        if all(_is_narrow_float(out.target.buffer) for out in self.problem.outputs):
            value = with_quick_sigmoids(value)
        tile = self.tiling.new_tile(f"{name}_tile", value.ty.dtype)
        value = _with_own_e8m0(value) if self.problem.blocks else value
        self.code.extend([tirx.AllocBuffer(tile), elementwise(tile, partial(self._element, value))])
        return tile

    def block_maxima(self, source: tirx.Buffer) -> tirx.Buffer:
        assert self.problem.blocks is not None
        tile = self.tiling.new_tile("maxima", "float32")
        reduce = Reduce(tile, source, "max", axis=1, block=self.problem.blocks.size)
        self.code.extend([tirx.AllocBuffer(tile), reduce])
        return tile

    def store(self, output: Output, view: MatrixView) -> Store:
        tiling, blocks = self.tiling, self.problem.blocks
        value, tensor, starts = unrounded(output.value), view.tensor, tiling.starts
        if blocks and str(tensor.dtype) == E8M0:
            self.code.append(codes := as_bytes(tensor, view.declaration.data))
            value, tensor = tirx.reinterpret("uint8", output.value), codes.buffer
        if blocks:
            starts[blocks.axis] = tiling.first_column // blocks.size
        origin = tuple(starts[axis] for axis in view.axes)
        store = tiling.store(self.tile_of(view.name, value), tensor, origin, view)
        if blocks and output.by_block:
            return replace(store, every=blocks.size, mask=tirx.const(True, "bool"))
        return store

    def _element(self, value: ir.Expr, i: ir.Var, j: ir.Var) -> ir.Expr:
        """`value` at one element of the output tile."""
        within = {self.tiling.rows: i, self.tiling.columns: j}
        values = {
            axis.var: constant(start + within.get(axis, 0), "int64")
            for axis, start in self.tiling.starts.items()
        }
        for contraction, tile in self.results.items():
            total = tile[i, j]
            if not proves(contraction.k.extent > 0):
                total = tirx.Select(contraction.k.extent > 0, total, tirx.const(0, tile.dtype))
            values[contraction.result] = total
        values |= {result: tile[i, j].astype(result.ty) for result, tile in self.steps.items()}
        return substitute(value, values)


def _is_narrow_float(tensor: tirx.Buffer) -> bool:
    return bool(tensor.dtype.bits <= 16 and "float" in str(tensor.dtype))


def unrounded(value: ir.Expr) -> ir.Expr:
    """A store rounds float32 to the tensor's dtype by itself, two values at a time."""
    if not isinstance(value, tirx.Cast):
        return value
    source, to_fp8 = str(value.value.ty), str(value.ty).startswith("float8")
    rounds = source == "float32" or (to_fp8 and source in ("float16", "bfloat16"))
    return value.value if rounds else value


def _with_own_e8m0(value: ir.Expr) -> ir.Expr:
    """CUDA's conversion does not round to the nearest, as a cast does on every other path."""

    def convert(expr: tirx.Cast | ir.Call | tirx.Let) -> ir.Expr:
        if isinstance(expr, tirx.Let):
            if str(expr.var.ty) != E8M0:
                return expr
            return _with_own_e8m0(substitute(expr.body, {expr.var: expr.value}))
        if isinstance(expr, ir.Call):
            is_round_trip = _reinterprets(expr, "uint8") and _is_code(expr.args[0])
            return expr.args[0].args[0] if is_round_trip else expr
        if str(expr.ty) == E8M0:
            code = encode(E8M0, expr.value.astype("float32"))
            return tirx.reinterpret(E8M0, code.astype("uint8"))
        if _is_code(expr.value):
            return decode_quickly(E8M0, expr.value.args[0].astype("int32") & 255).astype(expr.ty)
        return expr

    return tvm_ffi.structural_map(value, ((tirx.Cast, ir.Call, tirx.Let), convert))


def _is_code(value: ir.Expr) -> bool:
    return _reinterprets(value, E8M0) and str(value.args[0].ty) == "uint8"


def _reinterprets(value: ir.Expr, dtype: str) -> bool:
    name = getattr(value.op, "name", "") if isinstance(value, ir.Call) else ""
    return name == "tirx.reinterpret" and str(value.ty) == dtype
