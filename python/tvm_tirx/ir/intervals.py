"""The rules of interval arithmetic on integers and booleans.

An interval's ends are Python's numbers if they are known now, and otherwise expressions of int64.
"""

import operator
from collections.abc import Callable
from functools import reduce
from itertools import product
from typing import Any

import numpy as np
from tvm import ir, tirx

from . import constant, dtype_of
from .rewrite import is_choice

type Interval = tuple[Any, Any]  # the least value and the greatest

# While the other operand is fixed, each of these only rises or only falls.
_MONOTONE: dict[type, Callable[[int, int], int]] = {
    **{tirx.Add: operator.add, tirx.Sub: operator.sub, tirx.Mul: operator.mul},
    **{tirx.Min: min, tirx.Max: max, tirx.FloorDiv: operator.floordiv},
    **{tirx.LT: operator.lt, tirx.LE: operator.le, tirx.GT: operator.gt, tirx.GE: operator.ge},
}
_OF_FLAGS = dict.fromkeys((tirx.And, tirx.BitwiseAnd), tirx.Min)
_OF_FLAGS |= dict.fromkeys((tirx.Or, tirx.BitwiseOr), tirx.Max)
_BITWISE = tirx.BitwiseAnd, tirx.BitwiseOr, tirx.BitwiseXor


def every_value(dtype: str) -> tuple[int, int]:
    return (0, 1) if dtype == "bool" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def unwrapped(expr: ir.Expr, of: Callable[[ir.Expr], Interval | None]) -> Interval | None:
    """The interval of an operation's results, had they as many bits as they need.

    `of` gives that of an operand. None stands for one that cannot be told.
    """
    if isinstance(expr, tirx.Cast):
        return of(expr.value)
    if isinstance(expr, tirx.Not):
        return _hull([1 - end for end in of(expr.a) or ()])
    if is_choice(expr):
        holds, *sides = (of(part) or () for part in parts_of(expr))
        return _hull([_chosen(x, *ends) for x in holds for ends in zip(*sides, strict=True)])
    kind = _OF_FLAGS.get(type(expr), type(expr)) if _is_flag(expr) else type(expr)
    if kind not in (*_MONOTONE, *_BITWISE, tirx.FloorMod):
        return None
    if not (a := of(expr.a)) or not (b := of(expr.b)):
        return None
    if kind in _BITWISE:
        is_known = all(isinstance(end, int) and end >= 0 for end in (*a, *b))
        return (0, 2 ** max(a[1], b[1]).bit_length() - 1) if is_known else None
    if kind in (tirx.FloorDiv, tirx.FloorMod) and not (isinstance(b[0], int) and b[0] > 0):
        return None
    if kind is tirx.FloorMod:
        return 0, b[1] - 1
    return _hull([_applied(kind, *pair) for pair in product(a, b[: 1 if b[0] is b[1] else 2])])


def parts_of(choice: ir.Expr) -> list[ir.Expr]:
    """Its condition and its two sides."""
    if isinstance(choice, tirx.Select):
        return [choice.condition, choice.true_value, choice.false_value]
    return list(choice.args)


def _is_flag(expr: ir.Expr) -> bool:
    """Whether it is 0 or 1."""
    if isinstance(expr, tirx.BitwiseAnd | tirx.BitwiseOr):
        return _is_flag(expr.a) and _is_flag(expr.b)
    return dtype_of(expr.value if isinstance(expr, tirx.Cast) else expr) == "bool"


def _applied(kind: type, x: Any, y: Any) -> Any:
    if isinstance(x, int) and isinstance(y, int):
        return int(_MONOTONE[kind](x, y))
    return constant(kind(constant(x, "int64"), constant(y, "int64")), "int64")


def _chosen(flag: Any, *sides: Any) -> Any:
    if isinstance(flag, int):
        return sides[1 - flag]
    return tirx.Select(flag > 0, *(constant(side, "int64") for side in sides))


def _hull(ends: list[Any]) -> Interval | None:
    def extreme(kind: type) -> Any:
        return reduce(lambda x, y: _applied(kind, x, y), ends)

    return (extreme(tirx.Min), extreme(tirx.Max)) if ends else None
