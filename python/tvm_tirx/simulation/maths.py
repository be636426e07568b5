"""Rewrites the maths functions and the uses of fp8 that the simulator lacks. A GPU has its own."""

import math
from collections.abc import Callable
from functools import reduce

import numpy as np
import tvm_ffi
from tvm import ir, tirx

from ..arithmetic.number_formats import code_of, decode
from ..ir import constant, op_name, shared
from ..ir.lets import without_lets


def with_simulated_maths(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Put in the formulas, and then remove each `Let`, which the simulator lacks too."""

    def replace(call: ir.Call) -> ir.Expr:
        if op_name(call) == "tirx.fabs" and str(call.ty) == "float64":
            magnitude = tirx.reinterpret("int64", call.args[0]) & constant(2**63 - 1, "int64")
            return tirx.reinterpret("float64", magnitude)
        formula = _FORMULAS.get(op_name(call).partition(".")[2])
        if formula is None:
            return call
        return shared(formula, *(x.astype("float32") for x in call.args)).astype(call.ty)

    return func.with_body(without_lets(tvm_ffi.structural_map(func.body, (ir.Call, replace))))


def _erf(x: ir.Expr) -> ir.Expr:
    """erf by its Taylor series, in float64 since the terms cancel. Past 4, it is 1 in float32."""
    wide = x.astype("float64")
    terms = [
        2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(58)
    ]
    coefficients = (tirx.const(term, "float64") for term in reversed(terms))
    series = wide * reduce(lambda total, c: total * (wide * wide) + c, coefficients)
    return tirx.Select(x > 4, 1.0, tirx.Select(x < -4, -1.0, series.astype("float32")))


def _tanh(x: ir.Expr) -> ir.Expr:
    series = x * (1 - x * x / 3 + 2 * x * x * x * x / 15)
    return tirx.Select(x * x < 0.01, series, 1 - 2 / (tirx.exp(2 * x) + 1))


def _sine(x: ir.Expr, quarter_turns: int = 0) -> ir.Expr:
    """By its Taylor series over one turn, in float64. It is for angles below 2^31 turns."""

    def series(turns: ir.Expr) -> ir.Expr:
        angle = (turns - constant(turns).astype("float64")) * tirx.const(math.tau, "float64")
        terms = [(-1) ** n / math.factorial(2 * n + 1) for n in range(20)]
        coefficients = (tirx.const(term, "float64") for term in reversed(terms))
        return shared(lambda a: a * reduce(lambda s, c: s * (a * a) + c, coefficients), angle)

    scale, shift = (tirx.const(value, "float64") for value in (1 / math.tau, quarter_turns / 4))
    return shared(series, x.astype("float64") * scale + shift).astype("float32")


def _floor(x: ir.Expr) -> ir.Expr:
    whole = constant(x).astype("float32")
    return tirx.Select(x * x < 2.0**48, tirx.Select(whole > x, whole - 1, whole), x)


def _nearest(x: ir.Expr) -> ir.Expr:
    """Round to the nearest whole number, with ties to even."""
    below = _floor(x)
    tie = tirx.all(x - below == 0.5, constant(below) % 2 == 1)
    return tirx.Select(tirx.any(x - below > 0.5, tie), below + 1, below)


_FORMULAS: dict[str, Callable[..., ir.Expr]] = {
    "isnan": lambda x: tirx.reinterpret("int32", x) & 0x7FFFFFFF > 0x7F800000,
    "fabs": tirx.abs,  # The simulator has it in float32 alone.
    "erf": _erf,
    "tanh": _tanh,
    "sin": _sine,
    "cos": lambda x: _sine(x, 1),
    "sqrt": lambda x: 1 / tirx.rsqrt(x),
    "exp2": lambda x: tirx.exp(x * math.log(2)),
    "floor": _floor,
    "nearbyint": _nearest,
    "ceil": lambda x: -_floor(-x),
}


def with_decoded_fp8(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Rewrite each choice between two fp8 values, and each reinterpret of one."""

    def convert(cast: tirx.Cast) -> ir.Expr:
        return _converted(cast.value, cast.ty) if str(cast.value.ty).startswith("float8") else cast

    def take_bits(call: ir.Call) -> ir.Expr:
        of_fp8 = op_name(call) == "tirx.reinterpret" and str(call.args[0].ty).startswith("float8")
        return _bits(call.args[0]) if of_fp8 and str(call.ty) == "uint8" else call

    def keep(store: tirx.BufferStore) -> tirx.Stmt:
        value = store.value
        is_lacking = op_name(value) in ("prim.if_then_else", "tirx.reinterpret")
        if not (str(value.ty).startswith("float8") and is_lacking):
            return store
        exact = _converted(value, ir.PrimType("float32")).astype(value.ty)
        return tirx.BufferStore(store.buffer, exact, store.indices)

    edits = [(tirx.Cast, convert), (ir.Call, take_bits), (tirx.BufferStore, keep)]
    return func.with_body(tvm_ffi.structural_map(func.body, edits))


def _converted(value: ir.Expr, result: ir.PrimType) -> ir.Expr:
    match op_name(value):
        case "tirx.reinterpret":
            return decode(str(value.ty), value.args[0].astype("int32") & 255).astype(result)
        case "prim.if_then_else":
            condition, *either = value.args
            return tirx.if_then_else(condition, *(_converted(one, result) for one in either))
    return value.astype(result)


def _bits(value: ir.Expr) -> ir.Expr:
    if op_name(value) == "prim.if_then_else":
        return tirx.if_then_else(value.args[0], *map(_bits, value.args[1:]))
    if isinstance(value, tirx.FloatImm):
        return tirx.const(np.array(value.value, str(value.ty)).view("uint8").item(), "uint8")
    if isinstance(value, ir.TensorLoad) and value.source.scope() == "local":
        return code_of(str(value.ty), value.astype("float32")).astype("uint8")
    source = value.args[0] if op_name(value) == "tirx.reinterpret" else value
    return tirx.reinterpret("uint8", source)
