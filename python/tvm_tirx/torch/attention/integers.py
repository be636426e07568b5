"""Does 64-bit integer arithmetic in 32 bits, where its operands' ranges show that to be exact.

With `i` and `n - 1` from 0 to 2^31 - 1:

    max(min(int64(i), int64(n) - 1), 0)        ->        int64(min(i, n - 1))
"""

import operator
from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
import tvm_ffi
from tvm import ir, tirx

from ...arithmetic.sealed import BINARY, COMPARISONS
from ...ir import dtype_of
from ...ir.rewrite import is_choice

type Range = tuple[int, int]  # the least value and the greatest

# While the other operand is fixed, each of these only rises or only falls.
_MONOTONE: dict[type, Callable[[int, int], int]] = {
    **{tirx.Add: operator.add, tirx.Sub: operator.sub, tirx.Mul: operator.mul},
    **{tirx.Min: min, tirx.Max: max},
    **{tirx.LT: operator.lt, tirx.LE: operator.le, tirx.GT: operator.gt, tirx.GE: operator.ge},
}


class Ranges(dict[ir.Var, Range]):
    """Those of some variables. Any other integer may have any value of its type."""

    def narrowed(self, expr: ir.Expr) -> ir.Expr:
        """The same value and type. Choices that the ranges decide are made."""
        edits = [(BINARY, self._binary), (tirx.Cast, self._cast), ((tirx.Select, ir.Call), _chosen)]
        return tvm_ffi.structural_map(expr, edits)

    def smallest(self, expr: ir.Expr) -> ir.Expr:
        """An int64 as an int32, if it fits. Anything else as it is."""
        if dtype_of(expr) != "int64" or not _is_within(self.of(expr), _whole("int32")):
            return expr
        if is_choice(expr):
            condition, *sides = _parts(expr)
            return _choice(expr)(condition, *map(self.smallest, sides))
        is_widened = isinstance(expr, tirx.Cast) and is_integer(expr.value)
        return (expr.value if is_widened else expr).astype("int32")

    def of(self, expr: ir.Expr) -> Range:
        """That of an integer or a boolean. What may wrap has all of its type's."""
        whole = _whole(dtype_of(expr))
        found = self._unwrapped(expr)
        return found if found and _is_within(found, whole) else whole

    def _unwrapped(self, expr: ir.Expr) -> Range | None:
        if isinstance(expr, tirx.IntImm):
            return int(expr.value), int(expr.value)
        if isinstance(expr, ir.Var):
            return self.get(expr)
        if isinstance(expr, tirx.Cast) and is_integer(expr.value):
            return self.of(expr.value)
        if is_choice(expr):
            ends = [x for side in _parts(expr)[1:] for x in self.of(side)]
            return min(ends), max(ends)
        if isinstance(expr, BINARY) and is_integer(expr.a):
            return _combined(type(expr), self.of(expr.a), self.of(expr.b))
        return None

    def _cast(self, cast: tirx.Cast) -> ir.Expr:
        return self.smallest(cast.value).astype(dtype_of(cast))

    def _binary(self, node: ir.Expr) -> ir.Expr:
        if not is_integer(node.a):
            return node
        (least, most), dtype = self.of(node), dtype_of(node)
        if least == most:
            return tirx.const(least, dtype)
        if isinstance(node, tirx.Min | tirx.Max):
            for low, high in (node.a, node.b), (node.b, node.a):
                if self.of(low)[1] <= self.of(high)[0]:
                    return low if isinstance(node, tirx.Min) else high
        a, b = self.smallest(node.a), self.smallest(node.b)
        fits = isinstance(node, COMPARISONS) or _is_within((least, most), _whole("int32"))
        is_narrow = fits and dtype_of(a) == dtype_of(b) == "int32"
        return type(node)(a, b).astype(dtype) if is_narrow else node


def is_integer(expr: ir.Expr) -> bool:
    return dtype_of(expr).startswith(("int", "uint", "bool"))


def _combined(kind: type, a: Range, b: Range) -> Range | None:
    """The range of an operation's results, had they as many bits as they need."""
    is_division = kind is tirx.FloorDiv and b[0] > 0
    if function := operator.floordiv if is_division else _MONOTONE.get(kind):
        corners = [int(function(*x)) for x in product(a, b)]
        return min(corners), max(corners)
    if kind is tirx.FloorMod and b[0] > 0:
        return 0, b[1] - 1
    if kind in (tirx.BitwiseAnd, tirx.BitwiseOr, tirx.BitwiseXor) and min(a[0], b[0]) >= 0:
        return 0, 2 ** max(a[1], b[1]).bit_length() - 1
    return None


def _whole(dtype: str) -> Range:
    return (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _is_within(inner: Range, outer: Range) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def _parts(choice: ir.Expr) -> list[ir.Expr]:
    if isinstance(choice, tirx.Select):
        return [choice.condition, choice.true_value, choice.false_value]
    return list(choice.args)


def _choice(like: ir.Expr) -> Any:
    return tirx.Select if isinstance(like, tirx.Select) else tirx.if_then_else


def _chosen(expr: ir.Expr) -> ir.Expr:
    if is_choice(expr) and isinstance((parts := _parts(expr))[0], tirx.IntImm):
        return parts[1 if parts[0].value else 2]
    return expr
