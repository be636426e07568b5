"""Functions that the simulator lacks, from those it has. A GPU runs CUDA's own."""

import math
from collections.abc import Callable
from functools import reduce

import tvm_ffi
from tvm import ir, tirx

from ..ir import constant


def with_simulated_maths(func: tirx.PrimFunc) -> tirx.PrimFunc:
    def expand(call: ir.Call) -> ir.Expr:
        formula = _FORMULAS.get(getattr(call.op, "name", ""))
        if formula is None:
            return call
        x = tirx.Var("x", "float64")
        return tirx.Let(x, call.args[0].astype("float64"), formula(x)).astype(call.ty)

    return func.with_body(tvm_ffi.structural_map(func.body, (ir.Call, expand)))


def _real(value: float) -> ir.Expr:
    return tirx.const(value, "float64")


def _polynomial(x: ir.Expr, coefficients: list[float]) -> ir.Expr:
    """Lowest power first."""
    return reduce(lambda total, c: total * x + c, map(_real, reversed(coefficients)))


def _erf(x: ir.Expr) -> ir.Expr:
    """The series of positive terms, which does not cancel. Past 4, it is 1 in float32."""
    terms = [2**n / math.prod(range(1, 2 * n + 2, 2)) for n in range(52)]
    series = _real(2 / math.sqrt(math.pi)) * x * tirx.exp(-x * x) * _polynomial(x * x, terms)
    return tirx.Select(x > 4, _real(1), tirx.Select(x < -4, _real(-1), series))


def _tanh(x: ir.Expr) -> ir.Expr:
    return tirx.Select(x * x < _real(1e-8), x, 1 - 2 / (tirx.exp(2 * x) + 1))


def _sqrt(x: ir.Expr) -> ir.Expr:
    return tirx.exp(tirx.log(x) / 2)


def _floor(x: ir.Expr) -> ir.Expr:
    whole = constant(x, "int64").astype("float64")
    return tirx.Select(x * x < _real(2.0**104), tirx.Select(whole > x, whole - 1, whole), x)


_FORMULAS: dict[str, Callable[[ir.Expr], ir.Expr]] = {
    "tirx.erf": _erf,
    "tirx.tanh": _tanh,
    "tirx.sqrt": _sqrt,
    "tirx.exp2": lambda x: tirx.exp(x * _real(math.log(2))),
    "tirx.floor": _floor,
    "tirx.ceil": lambda x: -_floor(-x),
}
