"""Quicker sigmoids and exponentials, for outputs too narrow to show their last few bits."""

import math
from collections.abc import Iterable

import tvm_ffi
from tvm import ir, tirx

from ..ir import shared
from ..tile_ir.ops import Exp2, Reciprocal

_HEADROOM_BITS = 24  # which reach from the least normal float32 to below the least subnormal one
_LINEAR_TANH = 2.0**-7  # Below it, tanh(x) is nearer to x than to a difference from 1.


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
    """Also `1 + tanh(x)`, as in GELU, which is twice the sigmoid of `2 * x`."""

    def sigmoid(call: ir.Call) -> ir.Expr:
        return _sigmoid(call.args[0], 1) if _calls(call, "sigmoid") else call

    def shifted_tanh(total: tirx.Add) -> ir.Expr:
        for one, other in ((total.a, total.b), (total.b, total.a)):
            if isinstance(one, tirx.FloatImm) and one.value == 1 and _calls(other, "tanh"):
                return _sigmoid(other.args[0], 2)
        return total

    return tvm_ffi.structural_map(value, [(ir.Call, sigmoid), (tirx.Add, shifted_tanh)])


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


def _calls(expr: ir.Expr, name: str) -> bool:
    return isinstance(expr, ir.Call) and expr.op.name == f"tirx.{name}" and expr.ty == "float32"
