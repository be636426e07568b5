"""Divides many of a thread's values by one divisor, as a softmax does, with one reciprocal.

With `r = 1 / b` and `q = a * r`, the sum `q - (b * q - a) * r` of two fused multiply-adds is
`a / b` correctly rounded, by the method of Markstein. That holds where nothing overflows or
underflows, so a thread that has other values divides as usual.
"""

from collections.abc import Iterator

import tvm_ffi
from tvm import tirx

from ....ir import Code, collect, dtype_of, local, variables, when
from ....ir.build import assign, ptx_result
from ...blocked_layout import Spread
from .elements import Element, Reader

_LEAST_SHARED = 4  # values for a reciprocal
_DIVISOR_RANGE, _DIVIDEND_RANGE = 2.0**40, 2.0**80


def stage_quotients(reader: Reader) -> Iterator[Code]:
    bound = {let.var for let in collect(reader.formulas, tirx.Let)}
    for division in collect(reader.formulas, tirx.Div, "post"):
        is_free = dtype_of(division) == "float32" and bound.isdisjoint(variables(division))
        axes = [axis for axis in (0, 1) if reader.place[axis] not in variables([division.b])]
        axis = max(axes, key=lambda axis: reader.layout.axes[axis].values, default=None)
        is_new = is_free and tvm_ffi.StructuralKey(division) not in reader.staged
        if is_new and axis is not None and reader.layout.axes[axis].values >= _LEAST_SHARED:
            yield _stage(division, reader, axis)


def _stage(division: tirx.Div, reader: Reader, axis: int) -> Code:
    layout = reader.layout
    values, divisor = local("quotients", "float32", layout.values), local("divisor", "float32", 2)
    is_plain, b, reciprocal = local("is_plain", "bool"), divisor[0], divisor[1]

    def take(element: Element) -> Iterator[Code]:
        code, (dividend,) = reader.evaluate([division.a], element)
        yield code, tirx.BufferStore(values, dividend, [element.register])
        a = values[element.register]
        is_large = tirx.any(tirx.abs(a) >= 1 / _DIVIDEND_RANGE, a == 0.0)
        fits = tirx.all(is_large, tirx.abs(a) <= _DIVIDEND_RANGE)
        yield assign(is_plain, tirx.all(is_plain[0], tirx.any(fits, tirx.Not(element.is_held))))

    def multiply(element: Element) -> Iterator[Code]:
        a = values[element.register]
        first, q = ptx_result("quotient", "float32", "mul.rn.f32", a, reciprocal)
        second, error = ptx_result("error", "float32", "fma.rn.f32", b, q, a * -1.0)
        third, result = ptx_result("exact", "float32", "fma.rn.f32", error * -1.0, reciprocal, q)
        yield first, second, third, tirx.BufferStore(values, result, [element.register])

    def divide(element: Element) -> Code:
        return tirx.BufferStore(values, tirx.Div(values[element.register], b), [element.register])

    def line(start: Element) -> Iterator[Code]:
        first = Element(layout, start.thread, start.repeats, start.within)
        code, (value,) = reader.evaluate([division.b], first)
        yield code, tirx.BufferStore(divisor, value, [0])
        yield tirx.BufferStore(divisor, tirx.Div(tirx.const(1.0, "float32"), b), [1])
        # A negative divisor would lose the sign of a zero.
        yield assign(is_plain, tirx.all(b >= 1 / _DIVISOR_RANGE, b <= _DIVISOR_RANGE))
        yield first.along(axis, take)
        yield when(is_plain[0], first.along(axis, multiply), first.along(axis, divide))

    code = reader.team.each(layout.with_axis(axis, Spread(1)), line)
    reader.stage(division, values)
    return list(map(tirx.AllocBuffer, (values, divisor, is_plain))), code
