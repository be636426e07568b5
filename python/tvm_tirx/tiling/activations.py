"""Quicker sigmoids and exponentials, for outputs too narrow to show their last few bits."""

import math
from collections.abc import Iterable
from functools import reduce

import tvm_ffi
from tvm import ir, tirx

from ..ir import shared
from ..tile_ir.ops import Exp2, Reciprocal

_HEADROOM_BITS = 24  # which reach from the least normal float32 to below the least subnormal one
_LINEAR_TANH = 2.0**-7  # Below it, tanh(x) is nearer to x than to a difference from 1.
# The terms of log2(erfc(x)) from the first power on, fitted to within 2^-25 of erfc for x >= 0.
_ERFC = (
    *(-1.6279097795, -0.9183955193, -0.1486005336, 0.0285598431),
    *(-1.178080449e-3, -1.208889647e-3, 3.481505264e-4, -3.215044126e-5),
)


def are_narrow_floats(tensors: Iterable[tirx.Buffer]) -> bool:
    return all(x.dtype.bits <= 16 and "float" in str(x.dtype) for x in tensors)


def with_quick_exponentials(value: ir.Expr) -> ir.Expr:
    """In three instructions, as the square of `exp(x / 2)`, so that small results are kept."""

    def exponential(call: ir.Call) -> ir.Expr:
        if not _calls(call, "exp"):
            return call
        return shared(lambda x: tirx.Mul(x, x), Exp2(call.args[0] * (math.log2(math.e) / 2)).call())

    return tvm_ffi.structural_map(value, (ir.Call, exponential))


def with_quick_sigmoids(value: ir.Expr) -> ir.Expr:
    """Also GELU's `1 + erf(x)`, and its `1 + tanh(x)`, which is twice the sigmoid of `2 * x`."""

    def sigmoid(call: ir.Call) -> ir.Expr:
        return _sigmoid(call.args[0], 1) if _calls(call, "sigmoid") else call

    def shifted(total: tirx.Add) -> ir.Expr:
        for one, other in ((total.a, total.b), (total.b, total.a)):
            is_one = isinstance(one, tirx.FloatImm) and one.value == 1
            if is_one and _calls(other, "tanh"):
                return _sigmoid(other.args[0], 2)
            if is_one and _calls(other, "erf"):
                return shared(_shifted_erf, other.args[0])
        return total

    return tvm_ffi.structural_map(value, [(ir.Call, sigmoid), (tirx.Add, shifted)])


def with_quick_tanh[Node](node: Node) -> Node:
    """In seven instructions, to within 2^-14 of the result, and 2^-21 of 1."""

    def of(x: ir.Expr) -> ir.Expr:
        large = 1 - 2 * Reciprocal(Exp2(x * (2 * math.log2(math.e))).call() + 1).call()
        return tirx.Select(tirx.abs(x) < _LINEAR_TANH, x, large)

    def tanh(call: ir.Call) -> ir.Expr:
        return shared(of, call.args[0]) if _calls(call, "tanh") else call

    return tvm_ffi.structural_map(node, (ir.Call, tanh))


def _sigmoid(x: ir.Expr, scale: int) -> ir.Expr:
    """`scale * sigmoid(scale * x)`, with both terms so small that their reciprocal stays normal."""
    power = Exp2(x * (-scale * math.log2(math.e)) - _HEADROOM_BITS).call()
    return Reciprocal(power + 2.0**-_HEADROOM_BITS).call() * (scale * 2.0**-_HEADROOM_BITS)


def _shifted_erf(x: ir.Expr) -> ir.Expr:
    """`1 + erf(x)`, which is `erfc(-x)` and also `2 - erfc(x)`."""
    size = tirx.abs(x)
    exponent = reduce(lambda total, term: (total + term) * size, _ERFC[-2::-1], size * _ERFC[-1])
    return shared(lambda tail: tirx.Select(x < 0, tail, 2 - tail), Exp2(exponent).call())


def _calls(expr: ir.Expr, name: str) -> bool:
    return isinstance(expr, ir.Call) and expr.op.name == f"tirx.{name}" and expr.ty == "float32"
