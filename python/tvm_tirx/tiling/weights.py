"""The operand that a prologue computes from stored integers, in the 16 bits that the MMA takes."""

import tvm_ffi
from tvm import ir, sym, tirx

from ..errors import Unsupported
from ..ir import inlined
from ..problem import Prologue
from ..tile_ir.mma import E4M3
from ..tile_ir.tensors import FP4

# Every integer up to this one is exact.
_EXACT_INTEGERS = {"bfloat16": 2**8, "float16": 2**11, "float32": 2**24}


def weight_of(prologue: Prologue, dtype: str) -> ir.Expr:
    """The prologue's exact value in `dtype`. Small whole floats become quick integers."""
    value = tvm_ffi.structural_map(prologue.value, (tirx.Let, inlined))
    value = tvm_ffi.structural_map(value, ((tirx.Cast, tirx.Add, tirx.Sub), _narrowed))
    if (weight := _exactly(value, dtype)) is None:
        raise Unsupported(
            f"an operand is computed in {value.ty}, and the MMA would round it to {dtype}; "
            f"cast it to {dtype} in the source"
        )
    return weight


def _narrowed(expr: tirx.Cast | tirx.Add | tirx.Sub) -> ir.Expr:
    dtype = str(expr.ty)
    if dtype not in _EXACT_INTEGERS:
        return expr
    if not isinstance(expr, tirx.Cast):
        a, b = _as_integer(expr.a), _as_integer(expr.b)
        whole = None if a is None or b is None else _exactly(type(expr)(a, b), dtype)
        return expr if whole is None else whole
    if isinstance(product := expr.value, tirx.Mul) and str(product.ty) == "float32":
        # float32 holds the product of two 16-bit floats, so it is rounded once either way.
        a, b = _exactly(product.a, dtype), _exactly(product.b, dtype)
        return expr if a is None or b is None else tirx.Mul(a, b)
    same = _exactly(expr.value, dtype)
    return expr if same is None else same


def _exactly(value: ir.Expr, dtype: str) -> ir.Expr | None:
    if str(value.ty) == dtype:
        return value
    if (integer := _as_integer(value)) is not None:
        return tirx.Cast(dtype, integer) if _fits(integer, dtype) else None
    if str(value.ty) in (FP4, E4M3):
        return tirx.Cast(dtype, value)
    widened = isinstance(value, tirx.Cast) and str(value.ty) == "float32"
    return value.value if widened and str(value.value.ty) == dtype else None


def _as_integer(value: ir.Expr) -> ir.Expr | None:
    """As an int32, if the value is sure to be a small one."""
    dtype = str(value.ty)
    if "int" in dtype:
        return value.astype("int32") if _fits(value, "float32") else None
    if isinstance(value, tirx.FloatImm) and value.value.is_integer() and abs(value.value) <= 2**8:
        return tirx.const(int(value.value), "int32")
    if isinstance(value, tirx.Cast) and dtype in _EXACT_INTEGERS:
        inner = _as_integer(value.value)
        return inner if inner is not None and _fits(inner, dtype) else None
    return None


def _fits(integer: ir.Expr, dtype: str) -> bool:
    bound = sym.Analyzer().const_int_bound(integer)
    return bool(max(-bound.min_value, bound.max_value) <= _EXACT_INTEGERS[dtype])
