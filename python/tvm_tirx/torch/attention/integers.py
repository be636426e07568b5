"""Does 64-bit integer arithmetic in 32 bits, where its operands' ranges show that to be exact.

With `i` and `n - 1` from 0 to 2^31 - 1:

    max(min(int64(i), int64(n) - 1), 0)        ->        int64(min(i, n - 1))
"""

from typing import Any

import tvm_ffi
from tvm import ir, tirx

from ...arithmetic.sealed import BINARY, COMPARISONS
from ...ir import dtype_of
from ...ir.intervals import every_value, parts_of, unwrapped
from ...ir.rewrite import is_choice

type Range = tuple[int, int]  # the least value and the greatest


class Ranges(dict[ir.Var, Range]):
    """Those of some variables. Any other integer may have any value of its type."""

    def narrowed(self, expr: ir.Expr) -> ir.Expr:
        """The same value and type. Choices that the ranges decide are made."""
        edits = [(BINARY, self._binary), (tirx.Cast, self._cast), ((tirx.Select, ir.Call), _chosen)]
        return tvm_ffi.structural_map(expr, edits)

    def smallest(self, expr: ir.Expr) -> ir.Expr:
        """An int64 as an int32, if it fits. Anything else as it is."""
        if dtype_of(expr) != "int64" or not _is_within(self.of(expr), every_value("int32")):
            return expr
        if is_choice(expr):
            condition, *sides = parts_of(expr)
            return _choice(expr)(condition, *map(self.smallest, sides))
        is_widened = isinstance(expr, tirx.Cast) and is_integer(expr.value)
        return (expr.value if is_widened else expr).astype("int32")

    def of(self, expr: ir.Expr) -> Range:
        """That of an integer or a boolean. What may wrap has all of its type's."""
        whole = every_value(dtype_of(expr))
        found = self._unwrapped(expr)
        return found if found and _is_within(found, whole) else whole

    def _unwrapped(self, expr: ir.Expr) -> Range | None:
        if isinstance(expr, tirx.IntImm):
            return int(expr.value), int(expr.value)
        if isinstance(expr, ir.Var):
            return self.get(expr)
        return unwrapped(expr, lambda x: self.of(x) if is_integer(x) else None)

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
        fits = isinstance(node, COMPARISONS) or _is_within((least, most), every_value("int32"))
        is_narrow = fits and dtype_of(a) == dtype_of(b) == "int32"
        return type(node)(a, b).astype(dtype) if is_narrow else node


def is_integer(expr: ir.Expr) -> bool:
    return dtype_of(expr).startswith(("int", "uint", "bool"))


def _is_within(inner: Range, outer: Range) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def _choice(like: ir.Expr) -> Any:
    return tirx.Select if isinstance(like, tirx.Select) else tirx.if_then_else


def _chosen(expr: ir.Expr) -> ir.Expr:
    if is_choice(expr) and isinstance((parts := parts_of(expr))[0], tirx.IntImm):
        return parts[1 if parts[0].value else 2]
    return expr
