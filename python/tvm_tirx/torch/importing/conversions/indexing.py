"""Gathers and scatters.

A negative index counts from the end. One out of range reads the nearest element, or writes nothing.
Updates of one element apply in order, so results repeat.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from tvm import ir, relax, te, tirx

from ....relax.ops.definition import is_one, replaced
from ....relax.ops.elementwise import maximum, minimum
from ..host import bind
from ..loops import Element, assign, grid, let, store, tensor, when
from ..registry import Result, computes, converts, loops
from ..scalars import cast, dtype_of, integer, is_zero, length, load, opmath, select, unravel
from .creation import filled
from .pointwise import astype
from .reductions import total
from .scans import cumsum, search
from .views import clamped, from_start

aten = torch.ops.aten

type Index = Sequence[ir.Expr]

_MONOIDS = {"sum": operator.add, "prod": operator.mul, "amax": maximum, "amin": minimum}


def _read(x: te.Tensor, index: Index, given: Sequence[int]) -> ir.Expr:
    """An element of `x`, clamped along the axes `given`, whose indices come from data."""
    if any(map(is_zero, x.shape)):
        return cast(0, dtype_of(x))
    at = [clamped(i, x.shape[axis]) if axis in given else i for axis, i in enumerate(index)]
    return select(tirx.all(True, *(x.shape[axis] > 0 for axis in given)), x(*at), 0)


def _advanced(x: Any, indices: list[Any]) -> tuple[list[ir.Expr], Callable[[Index], Index]]:
    """The shape of `x[indices]`, and the element of `x` at each index into that shape."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    rank = max((len(index.shape) for index in given.values()), default=0)
    shared = [integer(1)] * rank
    for index in given.values():
        for axis, size in enumerate(index.shape, rank - len(index.shape)):
            shared[axis] = shared[axis] if is_one(size) else size
    # The indices' axes take the place of the axes that they index if those are adjacent.
    first = min(given) if given and max(given) - min(given) < len(given) else 0
    sliced = [size for axis, size in enumerate(x.shape) if axis not in given]

    def source(index: Index) -> Index:
        inner, rest = index[first : first + rank], iter([*index[:first], *index[first + rank :]])
        return [
            from_start(load(given[axis], inner), size) if axis in given else next(rest)
            for axis, size in enumerate(x.shape)
        ]

    return [*sliced[:first], *shared, *sliced[first:]], source


@computes(aten.index.Tensor)
def _index(out: Result, x: te.Tensor, indices: list[Any]) -> Element:
    _, source = _advanced(x, indices)
    given = [axis for axis, index in enumerate(indices) if index is not None]
    return lambda *index: _read(x, source(index), given)


@computes(aten.gather.default)
def _gather(out: Result, x: te.Tensor, dim: int, places: te.Tensor, sparse_grad: bool) -> Element:
    if not x.ndim:
        return lambda *_: x()

    def element(*index: ir.Expr) -> ir.Expr:
        place = from_start(places(*index), x.shape[dim])
        return _read(x, replaced(index or [0], dim, place), [dim % x.ndim])

    return element


def _scatter(
    out: tirx.Buffer, x: tirx.Buffer, shape: Index, target: Element, value: Element, monoid: Any
) -> None:
    """Starts from `x`, and combines `value(i)` into `target(i)` for each index into `shape`."""
    wide = opmath(dtype_of(out)) if monoid else dtype_of(out)
    if wide == dtype_of(out):
        assign(result := out, lambda *index: load(x, index))
    else:
        result = tensor(out.shape, wide, lambda *index: load(x, index))
    with grid(shape) as index:
        at = target(index)
        axes = zip(at, out.shape, strict=True)
        bounds = (tirx.all(i >= 0, i < n) for i, n in axes if not isinstance(i, ir.Var))
        with when(tirx.all(True, *bounds)):
            new = cast(cast(value(index), dtype_of(out)), wide)
            store(result, at, _MONOIDS[monoid](tirx.BufferLoad(result, at), new) if monoid else new)
    if result is not out:
        assign(out, lambda *index: load(result, index))


@loops(aten.index_put.default)
def _index_put(out: Any, x: Any, indices: list[Any], values: Any, accumulate: bool) -> None:
    shape, target = _advanced(x, indices)
    spare = [0] * len(values.shape)  # The values may have more axes of one.
    monoid = "sum" if accumulate else None
    _scatter(out, x, shape, target, lambda index: load(values, [*spare, *index]), monoid)


@loops(aten.index_copy.default)
def _index_copy(out: Any, x: Any, dim: int, places: Any, source: Any) -> None:
    """No index counts from the end here, so threads can share rows that are plainly distinct."""

    def target(index: Index) -> Index:
        return replaced(index, dim, load(places, [index[dim]])) if index else []

    shape = replaced(list(x.shape), dim, length(places, 0))
    _scatter(out, x, shape, target, lambda index: load(source, [0, *index]), None)


@loops(aten.scatter.src, aten.scatter_reduce.two)
def _scatter_along(
    out: Any, x: Any, dim: int, places: Any, source: Any, monoid: Any = None, with_self: bool = True
) -> None:
    """Scatter along an axis. The decomposition leaves only monoids that include `x`."""

    def target(index: Index) -> Index:
        place = from_start(load(places, [0, *index]), length(x, dim))
        return replaced(index, dim, place) if len(x.shape) else []

    shape = list(places.shape) or [1]
    if not any(map(is_zero, shape)):
        _scatter(out, x, shape, target, lambda index: load(source, index), monoid)
    else:
        assign(out, lambda *index: load(x, index))


@loops()
def _places_of_counts(out: Any, counts: Any, shape: list[ir.Expr], fill: int) -> None:
    """Row r is the index into `shape` at which the running count passes r, or else `fill`."""
    (size,) = counts.shape

    def element(row: ir.Expr, axis: ir.Expr) -> ir.Expr:
        flat = let(search(size, lambda at: load(counts, [at]) <= row))
        value = integer(fill)
        for at, place in enumerate(unravel(flat, shape)):
            value = select(tirx.all(axis == at, flat < size), place, value)
        return value

    assign(out, element)


@computes()
def _flat_flags(out: Result, x: te.Tensor) -> Element:
    return lambda flat: cast(x(*unravel(flat, x.shape)), "bool")


def _running_count(builder: relax.BlockBuilder, x: ir.Expr) -> ir.Expr:
    flat = Result([math.prod(x.ty.shape, start=integer(1))], "int64")
    return cumsum(builder, flat, _flat_flags(builder, flat, x), 0)


@converts(aten.nonzero_static.default)
def _nonzero_static(builder: Any, out: Result, x: ir.Expr, size: Any, fill: int) -> ir.Expr:
    if any(map(is_zero, x.ty.shape)):
        return filled(builder, out, fill)
    return _places_of_counts(builder, out, _running_count(builder, x), list(x.ty.shape), fill)


@converts(aten.nonzero.default)
def _nonzero(builder: relax.BlockBuilder, out: Result, x: ir.Expr) -> ir.Expr:
    flags = astype(builder, astype(builder, x, "bool"), "int64")
    bind(builder, out.shape[0], total(builder, Result([], "int64"), flags))
    return _nonzero_static(builder, out, x, None, 0) if x.ty.ndim else filled(builder, out, 0)
