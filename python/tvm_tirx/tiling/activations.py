"""Sigmoids in five instructions, for outputs too narrow to show their last few bits."""

import math

import tvm_ffi
from tvm import ir, tirx

from ..tile_ir.ops import Exp2, Reciprocal

_HEADROOM_BITS = 24  # which reach from the least normal float32 to below the least subnormal one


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


def _sigmoid(x: ir.Expr, scale: int) -> ir.Expr:
    """`scale * sigmoid(scale * x)`, with both terms so small that their reciprocal stays normal."""
    power = Exp2(x * (-scale * math.log2(math.e)) - _HEADROOM_BITS).call()
    return Reciprocal(power + 2.0**-_HEADROOM_BITS).call() * (scale * 2.0**-_HEADROOM_BITS)


def _calls(expr: ir.Expr, name: str) -> bool:
    return isinstance(expr, ir.Call) and expr.op.name == f"tirx.{name}" and expr.ty == "float32"
