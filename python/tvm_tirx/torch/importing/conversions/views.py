"""Operators that move elements without changing them."""

from typing import Any

import torch
import tvm_ffi
from tvm import ir, relax, te, tirx

from ....errors import Unsupported
from ....ir import variables
from ....relax.ops.definition import is_one, replaced
from ..host import bind
from ..loops import Element, assign, grid, store
from ..registry import Result, computes, converts, loops
from ..scalars import cast, dtype_of, integer, is_zero, length, load, select, unravel
from .creation import filled
from .pointwise import astype

aten = torch.ops.aten

_MOST_PARTS = 128  # of a concatenation in one kernel, which takes each as a parameter


@converts(aten.alias.default, aten.clone.default, aten.lift_fresh_copy.default)
def _same(builder: relax.BlockBuilder, out: Result, x: ir.Expr) -> ir.Expr:
    return x


def _has_shape(x: ir.Expr, shape: list[ir.Expr]) -> bool:
    return tvm_ffi.structural_equal(list(x.ty.shape), shape)


@converts(aten.view.default, aten.squeeze.dims, aten.squeeze.dim, aten.unsqueeze.default)
def _reshape(builder: relax.BlockBuilder, out: Result, x: ir.Expr, _: Any) -> ir.Expr:
    return x if _has_shape(x, out.shape) else relax.op.reshape(x, relax.ShapeExpr(out.shape))


@computes(aten.view.dtype)
def _reinterpret(out: Result, x: te.Tensor) -> Element:
    sizes = [getattr(torch, dtype).itemsize for dtype in (dtype_of(x), out.dtype)]
    if sizes[0] != sizes[1] or "bool" in (dtype_of(x), out.dtype):
        raise Unsupported(
            f"a view keeps the width of a number, and {x.dtype} to {out.dtype} does not."
        )
    return lambda *index: tirx.reinterpret(out.dtype, x(*index))


@converts(aten.permute.default)
def _permute(builder: relax.BlockBuilder, out: Result, x: ir.Expr, dims: list[int]) -> ir.Expr:
    return relax.op.permute_dims(x, [dim % len(dims) for dim in dims]) if dims else x


@computes()
def _broadcast(out: Result, x: te.Tensor) -> Element:
    return lambda *index: load(x, index)


def copy(builder: relax.BlockBuilder, x: ir.Expr) -> ir.Expr:
    return _broadcast(builder, Result(list(x.ty.shape), dtype_of(x)), x)


def overwrite(builder: relax.BlockBuilder, target: ir.Var, value: ir.Expr) -> None:
    """Emits a copy into a tensor that exists, as a call with a side effect."""

    def overwrite(x: te.Tensor) -> te.Tensor:
        return te.compute(x.shape, lambda *index: x(*index))

    function, arguments = builder.call_te(overwrite, value).args
    builder.emit(function(*arguments.fields, target))


@converts(aten.expand.default)
def expand(builder: relax.BlockBuilder, out: Result, x: ir.Expr, *_: Any) -> ir.Expr:
    """Uses Relax's own operator, which attention sees through, where Relax can check the sizes."""
    if _has_shape(x, out.shape):
        return x
    pairs = zip(list(x.ty.shape)[::-1], out.shape[::-1], strict=False)
    is_plain = all(is_one(own) or tvm_ffi.structural_equal(own, whole) for own, whole in pairs)
    if is_plain and x.ty.ndim == len(out.shape):
        return builder.emit(relax.op.broadcast_to(x, relax.ShapeExpr(out.shape)))
    return _broadcast(builder, out, x)


@converts(aten.copy.default)
def _copy_into(builder: relax.BlockBuilder, out: Result, _: ir.Expr, source: ir.Expr) -> ir.Expr:
    return expand(builder, out, astype(builder, source, out.dtype))


@computes(aten.repeat.default)
def _repeat(out: Result, x: te.Tensor, repeats: Any) -> Element:
    return lambda *index: x(
        *(i % n for i, n in zip(index[len(index) - x.ndim :], x.shape, strict=True))
    )


@computes(aten.flip.default)
def _flip(out: Result, x: te.Tensor, dims: list[int]) -> Element:
    axes = {dim % max(x.ndim, 1) for dim in dims}
    return lambda *index: x(*(x.shape[a] - 1 - i if a in axes else i for a, i in enumerate(index)))


def from_start(index: Any, size: ir.Expr) -> ir.Expr:
    """The index as one from the start. A negative one counts from the end."""
    index = integer(index)
    if isinstance(index, tirx.IntImm):
        return index + size if index.value < 0 else index
    return tirx.Select(index < 0, index + size, index)


def clamped(index: ir.Expr, size: ir.Expr) -> ir.Expr:
    return tirx.max(tirx.min(index, size - 1), 0)


def _first(start: Any, size: ir.Expr) -> ir.Expr:
    return tirx.max(from_start(0 if start is None else start, size), 0)


@computes()
def _strided(out: Result, x: te.Tensor, dim: int, start: Any, step: Any) -> Element:
    first = _first(start, x.shape[dim])
    return lambda *index: x(*replaced(index, dim, first + index[dim] * step))


@converts(aten.slice.Tensor)
def _slice(builder: Any, out: Result, x: ir.Expr, dim: int, start: Any, end: Any, step: Any) -> Any:
    size, whole = out.shape[dim], x.ty.shape[dim]
    bounds = [bound for bound in (start, end) if isinstance(bound, ir.Expr)]
    if variables(size) - variables([whole, *bounds]):  # PyTorch could only name it.
        last = whole if end is None else tirx.min(from_start(end, whole), whole)
        value = tirx.max(last - _first(start, whole) + step - 1, 0) // step
        bind(builder, size, filled(builder, Result([], "int64"), value))
    return x if _has_shape(x, out.shape) else _strided(builder, out, x, dim, start, step)


@computes(aten.select.int)
def _select(out: Result, x: te.Tensor, dim: int, index: Any) -> Element:
    dim %= x.ndim
    at = clamped(from_start(index, x.shape[dim]), x.shape[dim])
    return lambda *rest: x(*rest[:dim], at, *rest[dim:])


@computes()
def _piece(out: Result, x: te.Tensor, dim: int, first: te.Tensor, step: int) -> Element:
    def element(*index: ir.Expr) -> ir.Expr:
        at = [*index[:dim], *[integer(0)] * (x.ndim - len(index)), *index[dim:]]
        return x(*replaced(at, dim, clamped(first() + at[dim] * step, x.shape[dim])))

    return element


def piece(builder: Any, out: Result, x: ir.Expr, dim: int, start: int, *rest: int) -> ir.Expr:
    """`select` or `slice` with its start in a tensor, so that all pieces share one function."""
    first, step = _first(start, x.ty.shape[dim]), rest[-1] if rest else 1
    return _piece(builder, out, x, dim % x.ty.ndim, relax.const(int(first), "int64"), step)


@computes(aten.slice_scatter.default)
def _slice_scatter(
    out: Result, x: te.Tensor, source: te.Tensor, dim: int, start: Any, end: Any, step: Any
) -> Element:
    def element(*index: ir.Expr) -> ir.Expr:
        offset = index[dim] - _first(start, x.shape[dim])
        inside = tirx.all(offset >= 0, offset % step == 0, offset // step < source.shape[dim])
        new = cast(source(*replaced(index, dim, offset // step)), out.dtype)
        return select(inside, new, x(*index))

    return element


@loops()
def written_slice(out: Any, x: Any, source: Any, dim: int, start: Any, end: Any, step: Any) -> None:
    """`slice_scatter` as a copy and then a write, so that the pipeline can leave the copy out."""
    assign(out, lambda *index: load(x, index))
    with grid(source.shape) as index:
        at = _first(start, x.shape[dim]) + index[dim] * step
        store(out, replaced(index, dim, at), load(source, index))


@computes(aten.unfold.default)
def _unfold(out: Result, x: te.Tensor, dim: int, size: Any, step: Any) -> Element:
    if not x.ndim:
        return lambda _: x()
    return lambda *index: x(*replaced(index[:-1], dim, index[:-1][dim] * step + index[-1]))


@computes(aten.diagonal.default)
def _diagonal(out: Result, x: te.Tensor, offset: int, dim1: int, dim2: int) -> Element:
    starts = {dim1 % x.ndim: max(-offset, 0), dim2 % x.ndim: max(offset, 0)}

    def element(*index: ir.Expr) -> ir.Expr:
        rest = iter(index)
        return x(*(index[-1] + starts[a] if a in starts else next(rest) for a in range(x.ndim)))

    return element


@computes()
def _joined(out: Result, parts: list[te.Tensor], dim: int) -> Element:
    def element(parts: list[te.Tensor], index: Any) -> ir.Expr:
        if len(parts) == 1:
            return cast(parts[0](*index), out.dtype)
        first, second = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        size = sum(x.shape[dim] for x in first)
        later = replaced(index, dim, index[dim] - size)
        return select(index[dim] < size, element(first, index), element(second, later))

    return lambda *index: element(parts, index)


@converts(aten.cat.default)
def _cat(builder: relax.BlockBuilder, out: Result, tensors: list[ir.Expr], dim: int) -> ir.Expr:
    parts = [x for x in tensors if not any(map(is_zero, x.ty.shape))]
    if len(parts) == 1:
        return astype(builder, parts[0], out.dtype)
    while len(parts) > _MOST_PARTS:
        group, rest = parts[:_MOST_PARTS], parts[_MOST_PARTS:]
        shape = replaced(out.shape, dim, sum(x.ty.shape[dim] for x in group))
        parts = [_joined(builder, Result(shape, out.dtype), group, dim), *rest]
    return _joined(builder, out, parts, dim)


@computes(aten.constant_pad_nd.default)
def _pad(out: Result, x: te.Tensor, pad: list[Any], value: Any) -> Element:
    before = [0] * (x.ndim - len(pad) // 2) + pad[::2][::-1]

    def element(*index: ir.Expr) -> ir.Expr:
        at = [i - shift for i, shift in zip(index, before, strict=True)]
        padded = range(x.ndim - len(pad) // 2, x.ndim)
        inside = tirx.all(True, *(tirx.all(at[a] >= 0, at[a] < length(x, a)) for a in padded))
        return select(inside, x(*at), value)

    return element


@computes(aten.as_strided.default)
def _as_strided(out: Result, x: te.Tensor, size: Any, strides: list[Any], offset: Any) -> Element:
    """Read `x` as flat storage, which is how the decomposition has laid it out."""

    def element(*index: ir.Expr) -> ir.Expr:
        flat = sum((i * step for i, step in zip(index, strides, strict=True)), integer(offset or 0))
        return x(*unravel(flat, x.shape))

    return element
