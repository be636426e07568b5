"""The dtypes of tiles: which exist, how they are promoted, and how casts and literals work."""

import math

import ml_dtypes
import numpy as np
from tvm import ir, tirx

from ..ir import dtype_of
from ..tile_ir.tensors import FP4
from .source import refuse

INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
NARROW_OPERANDS = ("float8_e4m3fn", "float8_e5m2", "float6_e2m3fn", "float6_e3m2fn", FP4)
FLOATS = ("float64", "float32", "float16", "bfloat16", *NARROW_OPERANDS, "float8_e8m0fnu")

type Literal = bool | int | float


def checked(dtype: object) -> str:
    """The name of a dtype, given as a string, a `DataType` or the likes of `T.float32`."""
    name = str(dtype().ty.dtype if callable(dtype) and not isinstance(dtype, type) else dtype)
    if name not in ("bool", *INTEGERS, *FLOATS):
        refuse(f"a tile's dtype is bool, {', '.join(INTEGERS + FLOATS)}; not {name}")
    return name


def bits(dtype: str) -> int:
    return int(ir.PrimType(dtype).dtype.bits)


def is_float(dtype: str) -> bool:
    return dtype in FLOATS


def common(a: str, b: str) -> str:
    """The dtype to which two typed operands are promoted."""
    if a == b or "bool" in (a, b):
        return b if a == "bool" else a
    if is_float(a) and is_float(b):
        return "float64" if "float64" in (a, b) else "float32"
    return max(a, b, key=lambda dtype: (is_float(dtype), bits(dtype), dtype.startswith("u")))


def with_literal(dtype: str, value: Literal) -> str:
    """The result dtype of an operand and a literal: the operand's, unless of a lower kind."""
    if isinstance(value, float) and not is_float(dtype):
        return "float32"
    return "int32" if dtype == "bool" and not isinstance(value, bool) else dtype


def computed_in(dtype: str) -> str:
    return "float32" if is_float(dtype) and bits(dtype) < 32 else dtype


def widened(dtype: str) -> str:
    """The dtype of at least 32 bits that holds every value of `dtype`."""
    if is_float(dtype) or bits(dtype) >= 32:
        return computed_in(dtype)
    return "uint32" if dtype.startswith("u") else "int32"


def cast(value: ir.Expr, dtype: str) -> ir.Expr:
    if dtype_of(value) == dtype:
        return value
    if isinstance(value, tirx.IntImm) and dtype in INTEGERS:  # which TVM would refuse to wrap
        least = int(np.iinfo(dtype).min)
        return tirx.const((value.value - least) % 2 ** bits(dtype) + least, dtype)
    value = value.astype(computed_in(dtype_of(value)))
    if dtype == "bool":
        return tirx.NE(value, tirx.const(0, dtype_of(value)))
    return value.astype(computed_in(dtype)).astype(dtype)


def zero_bits(dtype: str) -> ir.Expr:
    """The value whose bits are all zero, which pads tensors. In e8m0 that is 2^-127."""
    return literal(2.0**-127 if dtype == "float8_e8m0fnu" else 0, dtype)


def literal(value: Literal, dtype: str) -> ir.Expr:
    if not _fits(value, dtype):
        refuse(f"the literal {value} does not fit {dtype}; use `astype` to widen the tile first")
    if not is_float(dtype):
        return tirx.const(int(value), dtype)
    wide = tirx.const(_rounded(value, dtype), computed_in(dtype))
    return wide if dtype_of(wide) == dtype else tirx.Cast(dtype, wide)


def _fits(value: Literal, dtype: str) -> bool:
    """Whether `value` converts to `dtype` without overflow, truncation or underflow to zero."""
    if not is_float(dtype):
        low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return low <= value <= high and value == int(value)
    rounded = _rounded(value, dtype)
    if not math.isfinite(value):
        return repr(rounded) == repr(value)
    info = ml_dtypes.finfo(dtype)
    in_range = abs(value) <= float(info.max) * (1 + float(info.eps) / 4)
    return in_range and math.isfinite(rounded) and (rounded == 0) == (value == 0)


def _rounded(value: Literal, dtype: str) -> float:
    with np.errstate(all="ignore"):
        return float(np.array(value, np.float64).astype(dtype))
