"""Finds the gathers whose rows lie in evenly spaced runs, so that one TMA box can take each run.

j = 128 * k + row
where(j < n, table[j // 16] * 64 + j % 16, -1)        has runs of 16 rows, a step of 1 apart
"""

from dataclasses import replace

import tvm_ffi
from tvm import ir, sym, tirx

from ..backend.cuda.hardware import TMA
from ..ir import constant, variables
from ..ir.rewrite import is_choice
from .addressing import panel_bytes
from .copies import at_element
from .ops import Load, shape

SHORTEST_RUN = 8  # rows, which fill one repeat of a swizzle
_LENGTHS = 256, 128, 64, 32, 16, SHORTEST_RUN
_LONGEST_STEP = 8  # of a tensor map's element strides


def with_runs(load: Load, analyzer: sym.Analyzer) -> Load:
    """The gather with the longest runs that can be proved, if it has any."""
    if panel_bytes(load) % TMA.shared_alignment_bytes:  # A box could not start at any row.
        return load
    present, number = _guarded(load.rows)
    row, run = tirx.Var("row", "int32"), tirx.Var("run", "int32")
    if not _ends_once(at_element(present, row, constant(0)), _Progression(row, 1, analyzer)):
        return load
    for length in (x for x in _LENGTHS if shape(load.tile)[0] % x == 0):
        within = at_element(number, run * length + row, constant(0))
        found = _Progression(row, length, analyzer).of(within)
        if found and fits_a_box(length, found[1]):
            return replace(load, run=length, run_step=found[1], present=present)
    return load


def fits_a_box(length: int, step: int) -> bool:
    """Whether TMA takes a run of so many rows, a `step` apart."""
    return length in _LENGTHS and 0 < step <= _LONGEST_STEP and length * step <= TMA.max_box


def _guarded(rows: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
    """When a row is wanted, and its number then. Otherwise its number is negative."""
    match rows:
        case tirx.Select():
            wanted, number, otherwise = rows.condition, rows.true_value, rows.false_value
        case ir.Call() if is_choice(rows):
            wanted, number, otherwise = rows.args
        case _:
            return tirx.const(True, "bool"), rows
    is_absent = isinstance(otherwise, tirx.IntImm) and otherwise.value < 0
    return (wanted, number) if is_absent else (tirx.const(True, "bool"), rows)


def _ends_once(condition: ir.Expr, rows: "_Progression") -> bool:
    """Whether the rows for which it holds come before those for which it does not."""
    match condition:
        case _ if rows.index not in variables(condition):
            return True
        case tirx.And():
            return _ends_once(condition.a, rows) and _ends_once(condition.b, rows)
        case tirx.LT() | tirx.LE():
            found = rows.of(tirx.Sub(condition.a, condition.b))
        case tirx.GT() | tirx.GE():
            found = rows.of(tirx.Sub(condition.b, condition.a))
        case _:
            return False
    return found is not None and found[1] >= 0


class _Progression:
    """Writes expressions as `first + step * index`, for an `index` from 0 to below `length`.

    A `length` of 1 stands for any, of which no quotient is known.
    """

    def __init__(self, index: ir.Var, length: int, analyzer: sym.Analyzer) -> None:
        self.index, self.length, self.analyzer = index, length, analyzer

    def of(self, expr: ir.Expr) -> tuple[ir.Expr, int] | None:
        """Its first value and its step, if it has that form."""
        if self.index not in variables(expr):
            return expr, 0
        match expr:
            case ir.Var():
                return constant(0), 1
            case tirx.Add() | tirx.Sub() if (a := self.of(expr.a)) and (b := self.of(expr.b)):
                sign = 1 if isinstance(expr, tirx.Add) else -1
                return type(expr)(a[0], b[0]), a[1] + sign * b[1]
            case tirx.Mul() if isinstance(expr.a, tirx.IntImm):
                return self.of(tirx.Mul(expr.b, expr.a))
            case tirx.Mul() if isinstance(expr.b, tirx.IntImm) and (a := self.of(expr.a)):
                return a[0] * expr.b, a[1] * expr.b.value
            case tirx.FloorDiv() | tirx.FloorMod() if found := self._divided(expr):
                return found
        return self._unchanging(expr)

    def _divided(self, expr: tirx.FloorDiv | tirx.FloorMod) -> tuple[ir.Expr, int] | None:
        """The index carries nothing into the quotient, if all else is a multiple of its length."""
        found, divisor = self.of(expr.a), expr.b
        if not (found and found[1] == 1 and isinstance(divisor, tirx.IntImm) and self.length > 1):
            return None
        is_aligned = divisor.value > 0 and divisor.value % self.length == 0
        if not (is_aligned and self.analyzer.can_prove(found[0] % self.length == 0)):
            return None
        return type(expr)(found[0], divisor), int(isinstance(expr, tirx.FloorMod))

    def _unchanging(self, expr: ir.Expr) -> tuple[ir.Expr, int] | None:
        """Any other expression, such as a read, must depend on the index only by such quotients."""

        def quotient(part: tirx.FloorDiv) -> ir.Expr:
            return found[0] if (found := self._divided(part)) else part

        first = tvm_ffi.structural_map(expr, (tirx.FloorDiv, quotient))
        return None if self.index in variables(first) else (first, 0)
