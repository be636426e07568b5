"""Bounds a tile of integers or booleans by interval arithmetic, without computing its elements.

i - j < 512, for i from a to b and j from c to d:   always if b - c < 512, ever if a - d < 512
"""

from itertools import product

import numpy as np
from tvm import ir, tirx

from ...ir import constant, dtype_of, variables
from ...tile import Tile
from ...tile.source import emit
from ...tile_ir.ops import is_tile

type Interval = tuple[ir.Expr, ir.Expr]  # the least value and the greatest, in int64

_NARROW = "bool", "int8", "uint8", "int16", "uint16", "int32"  # whose products int64 holds
_AS_EXTREMES = dict.fromkeys((tirx.And, tirx.BitwiseAnd), tirx.Min)
_AS_EXTREMES |= dict.fromkeys((tirx.Or, tirx.BitwiseOr), tirx.Max)
# While the other operand is fixed, each of these only rises or only falls.
_MONOTONE = tirx.Add, tirx.Sub, tirx.Mul, tirx.Min, tirx.Max, tirx.LT, tirx.LE, tirx.GT, tirx.GE


def always_and_ever(mask: Tile) -> tuple[ir.Expr, ir.Expr]:
    """A condition that suffices for all of its elements to hold, and one that any needs."""
    axes = {tirx.Var("at", "int32"): _numbers(0, extent - 1) for extent in mask.shape}
    least, most = _of(mask.element(tuple(axes)), axes) or _numbers(0, 1)
    return least > 0, most > 0


def _of(expr: ir.Expr, axes: dict[ir.Var, Interval]) -> Interval | None:
    """What may wrap, or cannot be told, has any value of its type. Only narrow types have one."""
    if (dtype := dtype_of(expr)) not in _NARROW:
        return None
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if not (found := _unwrapped(expr, axes)):
        return _numbers(low, high)
    least, most = map(_named, found)
    fits = tirx.all(least >= low, most <= high)
    ends = zip((least, most), _numbers(low, high), strict=True)
    least, most = (_named(tirx.Select(fits, *end)) for end in ends)
    return least, most


def _unwrapped(expr: ir.Expr, axes: dict[ir.Var, Interval]) -> Interval | None:
    if not (variables(expr) & axes.keys() or any(map(is_tile, variables(expr)))):
        return (constant(expr, "int64"),) * 2
    if isinstance(expr, ir.Var):
        return axes[expr]
    if isinstance(expr, tirx.Cast) and dtype_of(expr) != "bool":
        return _of(expr.value, axes)
    if isinstance(expr, tirx.Not) and (inner := _of(expr.a, axes)):
        return 1 - inner[1], 1 - inner[0]
    if isinstance(expr, tirx.Select):
        parts = expr.condition, expr.true_value, expr.false_value
        holds, *sides = (_of(part, axes) or () for part in parts)
        return _hull(
            [tirx.Select(x > 0, *ends) for x in holds for ends in zip(*sides, strict=True)]
        )
    kind = _AS_EXTREMES.get(type(expr), type(expr)) if _is_flag(expr) else type(expr)
    is_by_number = kind is tirx.FloorDiv and isinstance(expr.b, tirx.IntImm) and expr.b.value > 0
    if (kind in _MONOTONE or is_by_number) and (a := _of(expr.a, axes)):
        b = [constant(int(expr.b), "int64")] if is_by_number else _of(expr.b, axes) or ()
        return _hull([constant(kind(*pair), "int64") for pair in product(a, b)])
    return None


def _is_flag(expr: ir.Expr) -> bool:
    """Whether it is 0 or 1."""
    if isinstance(expr, tirx.BitwiseAnd | tirx.BitwiseOr):
        return _is_flag(expr.a) and _is_flag(expr.b)
    return dtype_of(expr.value if isinstance(expr, tirx.Cast) else expr) == "bool"


def _hull(ends: list[ir.Expr]) -> Interval:
    least, most = ends[0], ends[0]
    for end in ends[1:]:
        least, most = tirx.min(least, end), tirx.max(most, end)
    return least, most


def _numbers(least: int, most: int) -> Interval:
    return constant(int(least), "int64"), constant(int(most), "int64")


def _named(value: ir.Expr) -> ir.Expr:
    emit(tirx.Bind(name := tirx.Var("bound", "int64"), value))
    return name
