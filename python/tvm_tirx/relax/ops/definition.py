"""Helpers for defining a Relax operator with `te` or with plain loops."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import DataType, ir, relax, te, tirx

from ...arithmetic.number_formats import HALVES
from ...ir import Code, seq

type Legaliser = Callable[[relax.BlockBuilder, relax.Call], ir.Expr]
type Index = Sequence[ir.Expr]
type Shape = Sequence[ir.Expr]
type Element = Callable[[Index], ir.Expr]


@dataclass(frozen=True)
class OpCall:
    """One call: its attributes, and the shape and dtype of its first result."""

    attrs: Any
    shape: Shape
    dtype: str

    def result(self, element: Element) -> te.Tensor:
        return tensor(self.shape, lambda at: element(at).astype(self.dtype), "result")


def defined_by(define: Callable[..., Any]) -> Legaliser:
    """The legaliser for `define(op, *arguments)`, which takes and returns `te` tensors."""

    def legalise(builder: relax.BlockBuilder, call: relax.Call) -> ir.Expr:
        first = call.ty.fields[0] if isinstance(call.ty, ir.TupleType) else call.ty
        return builder.call_te(
            lambda shape, *rest: define(OpCall(call.attrs, shape, str(first.dtype)), *rest),
            first.shape,
            *(_unpacked(builder, argument) for argument in call.args),
            primfunc_name_hint=call.op.name.rpartition(".")[2],
        )

    return legalise


def tvm_legaliser(builder: relax.BlockBuilder, call: relax.Call) -> ir.Expr:
    return call.op.get_attr("FLegalize")(builder, call)


def in_float32(builder: relax.BlockBuilder, call: relax.Call) -> ir.Expr:
    """TVM's own definition, with 16-bit tensors widened before it and its result rounded once."""
    if str(call.ty.dtype) not in HALVES:
        return tvm_legaliser(builder, call)
    halves = {x for x in call.args if isinstance(x.ty, relax.TensorType) and dtype_of(x) in HALVES}
    arguments = [relax.op.astype(x, "float32") if x in halves else x for x in call.args]
    return relax.op.astype(relax.Call(call.op, arguments, call.attrs), dtype_of(call))


def _unpacked(builder: relax.BlockBuilder, argument: ir.Expr) -> Any:
    if not isinstance(argument.ty, ir.TupleType):
        return argument
    return [builder.emit(relax.TupleGetItem(argument, i)) for i in range(len(argument.ty.fields))]


def dtype_of(value: ir.Expr) -> str:
    return str(value.ty.dtype)


def bits_of(value: ir.Expr) -> int:
    return DataType(dtype_of(value)).bits


def is_float(value: ir.Expr) -> bool:
    return "float" in dtype_of(value)


def wide_dtype(dtype: object) -> str:
    is_narrow = "float" in str(dtype) and DataType(str(dtype)).bits < 32
    return "float32" if is_narrow else str(dtype)


def wide(value: ir.Expr) -> ir.Expr:
    """The value in float32 if it is a narrower float."""
    return value.astype(wide_dtype(dtype_of(value)))


def like(value: ir.Expr, number: float) -> ir.Expr:
    """`number` in the dtype of `value`."""
    return tirx.const(number, dtype_of(value))


def int64(value: ir.Expr | int) -> ir.Expr:
    return tirx.const(value, "int64") if isinstance(value, int) else value.astype("int64")


def is_one(size: ir.Expr) -> bool:
    return isinstance(size, tirx.IntImm) and size.value == 1


def count(sizes: Iterable[ir.Expr]) -> ir.Expr:
    return math.prod(sizes, start=int64(1))


def replaced(index: Sequence[Any], axis: int, *values: Any) -> list[Any]:
    """The index or shape with `values` in the place of one axis. That of a scalar stays empty."""
    return [*index[:axis], *values, *index[axis:][1:]] if index else []


def broadcast(shape: Shape, at: Index) -> list[ir.Expr]:
    """The index into a tensor of `shape` that NumPy's broadcasting pairs with `at`."""
    own = at[len(at) - len(shape) :]
    return [int64(0) if is_one(size) else i for size, i in zip(shape, own, strict=True)]


def tensor(shape: Shape, element: Element, name: str) -> te.Tensor:
    return te.compute(shape, lambda *at: element(at), name)


def written_by(
    write: Callable[..., Code], inputs: Sequence[te.Tensor], shape: Shape, *dtypes: str
) -> Any:
    """Tensors that the loops `write(*inputs, *outputs)` fill, one for each dtype."""

    def buffer(shape: Shape, dtype: object, name: str) -> tirx.Buffer:
        return tirx.decl_buffer(shape, str(dtype), name, layout=None)

    return te.extern(
        [list(shape)] * len(dtypes),
        list(inputs),
        lambda given, made: seq(write(*given, *made)),
        name=write.__name__,
        dtype=list(dtypes),
        in_buffers=[buffer(x.shape, x.dtype, x.op.name) for x in inputs],
        out_buffers=[buffer(shape, dtype, write.__name__) for dtype in dtypes],
    )


def loops(shape: Shape, body: Callable[[Index], Code]) -> tirx.Stmt:
    at = [tirx.Var(f"i{axis}", "int64") for axis in range(len(shape))]
    nest = seq(body(at))
    for var, size in reversed(list(zip(at, shape, strict=True))):
        nest = tirx.For(var, int64(0), int64(size), tirx.ForKind.SERIAL, nest)
    return nest
