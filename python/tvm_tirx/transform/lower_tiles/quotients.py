"""Divides many of a thread's values by a few divisors, as a softmax does, with a reciprocal each.

With `r = 1 / b` and `q = a * r`, the sum `q - (b * q - a) * r` of two fused multiply-adds is
`a / b` correctly rounded, by the method of Markstein. That holds where nothing overflows or
underflows, so a thread that has other values divides as usual.
"""

import math
from collections.abc import Callable, Iterator, Sequence

from tvm import ir, tirx

from ...ir import Code, collect, dtype_of, local, unrolled, variables, when
from ...ir.build import assign, ptx_result

# Given a value's number, its dividend and divisor, and whether it is used, this gives code.
type Take = Callable[[ir.Expr, Sequence[ir.Expr], ir.Expr], Code]

_DIVISOR_RANGE, _DIVIDEND_RANGE = 2.0**40, 2.0**80
_ZERO = tirx.const(0.0, "float32")


def divisions(formulas: Sequence[ir.Expr]) -> Iterator[tirx.Div]:
    """Those of float32 that can be made ahead of the formulas, the inner ones first."""
    bound = {let.var for let in collect(formulas, tirx.Let)}
    for division in collect(formulas, tirx.Div, "post"):
        # NVRTC multiplies by the reciprocal of a power of two.
        is_exact = isinstance(division.b, tirx.FloatImm) and math.frexp(division.b.value)[0] == 0.5
        is_free = bound.isdisjoint(variables(division))
        if dtype_of(division) == "float32" and is_free and not is_exact:
            yield division


def quotients(count: int, each: Callable[[Take], Code]) -> tuple[Code, tirx.Buffer]:
    """Code that divides the values that `each` takes, and the registers that it leaves them in.

    NVRTC shares the reciprocals, and the checks, of equal divisors.
    """
    values, divisors = (local(name, "float32", count) for name in ("quotients", "divisors"))
    is_plain = local("is_plain", "bool")

    def take(number: ir.Expr, operands: Sequence[ir.Expr], is_used: ir.Expr) -> Iterator[Code]:
        yield tirx.BufferStore(values, operands[0], [number])
        yield tirx.BufferStore(divisors, operands[1], [number])
        size, b = tirx.abs(values[number]), divisors[number]
        # These operators take no branch. A negative divisor would lose the sign of a zero.
        fits = ((size >= 1 / _DIVIDEND_RANGE) | tirx.EQ(size, _ZERO)) & (size <= _DIVIDEND_RANGE)
        divides = (b >= 1 / _DIVISOR_RANGE) & (b <= _DIVISOR_RANGE)
        yield assign(is_plain, is_plain[0] & (fits & divides | tirx.Not(is_used)))

    def multiply(number: ir.Expr) -> Code:
        a, b = values[number], divisors[number]
        reciprocal = tirx.Div(tirx.const(1.0, "float32"), b)
        first, q = ptx_result("quotient", "float32", "mul.rn.f32", a, reciprocal)
        second, error = ptx_result("error", "float32", "fma.rn.f32", b, q, a * -1.0)
        third, result = ptx_result("exact", "float32", "fma.rn.f32", error * -1.0, reciprocal, q)
        return first, second, third, tirx.BufferStore(values, result, [number])

    def divide(number: ir.Expr) -> Code:
        return tirx.BufferStore(values, tirx.Div(values[number], divisors[number]), [number])

    start = list(map(tirx.AllocBuffer, (values, divisors, is_plain))), assign(is_plain, 1)
    finish = when(is_plain[0], unrolled(count, multiply), unrolled(count, divide))
    return (start, each(take), finish), values
