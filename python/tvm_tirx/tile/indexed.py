"""Loads and stores in which each element has its own place, which tiles of indices give."""

import operator
from collections.abc import Sequence
from typing import Any

from tvm import ir, tirx

from ..tile_ir.copies import is_inside
from . import dtypes, maths, values
from .arrays import broadcast
from .source import refuse
from .storage import Storage, before_any_store, elements
from .values import Operand, Tile, common_dtype, converted, mapped


def has_axes(place: object) -> bool:
    """Whether a copy is given indices, and no origin."""
    return any(isinstance(x, Tile) and x.shape for x in listed(place))


def listed(place: Any) -> Sequence[Any]:
    """One tile stands for a list of one."""
    return place if isinstance(place, Sequence) else [place]


def indices_in(tensor: tirx.Buffer, place: object) -> list[Tile]:
    """An int32 tile for each of the tensor's axes. An index that overflows becomes -1."""
    if len(given := listed(place)) != (rank := len(tensor.shape)):
        refuse(f"{tensor.name} needs {rank} indices, one for each of its axes, not {len(given)}")
    return [narrowed(index, f"an index of {tensor.name}") for index in given]


def narrowed(index: Operand, name: str) -> Tile:
    if isinstance(index, slice) or (dtype := common_dtype(index)) not in dtypes.INTEGERS:
        refuse(f"{name} must be an integer, or a tile of integers, not {index}")
    narrow = converted(index, "int32")
    if dtypes.bits(dtype) < 64:
        return narrow
    return maths.where(maths.comparison(tirx.EQ, converted(narrow, dtype), index), narrow, -1)


def picked(tensor: tirx.Buffer, place: object, mask: Operand | None, other: Operand | None) -> Tile:
    """The tensor's elements at these indices, or `other` where masked or beyond its edges."""
    indices, dtype = indices_in(tensor, place), str(tensor.dtype)
    wanted = maths.as_mask(True if mask is None else mask)
    if needs_filling(other):
        inside = mapped(lambda *at: is_inside(tensor, at), "bool", *indices)
        wanted = inside if mask is None else maths.bitwise(operator.and_, wanted, inside)

    def read(is_wanted: ir.Expr, fill: ir.Expr, *at: ir.Expr) -> ir.Expr:
        return tirx.if_then_else(is_wanted, tensor[at], fill)

    value = mapped(read, dtype, wanted, filling(other, dtype), *indices)
    storage = Storage(value.matrix, dtype, f"{tensor.name}_tile", lambda x: elements(value, x))
    return before_any_store(storage).tile(value.shape)


def needs_filling(other: Operand | None) -> bool:
    """Whether `other` may differ from the zero that a load reads beyond the edges."""
    return other is not None and repr(values.scalar(other)) not in ("0", "0.0", "False")


def filling(other: Operand | None, dtype: str) -> Tile:
    return converted(dtypes.zero_bits(dtype) if other is None else other, dtype)


def placed(
    tensor: tirx.Buffer, place: object, value: Tile, mask: Operand | None, reduce: str | None
) -> tuple[Tile, ...]:
    """A store's value, mask and indices, all in one shape."""
    wanted = maths.as_mask(True if mask is None else mask)
    if reduce in ("min", "max") and dtypes.is_float(value.dtype):  # which ignore NaN
        wanted = maths.bitwise(operator.and_, wanted, maths.comparison(tirx.EQ, value, value))
    return broadcast(value, wanted, *indices_in(tensor, place))
