"""Spells sealed operations, and constants, so that one code generator gives their exact results.

exact_add(a, b), of int32      ->      for CUDA: int32(uint32(a) + uint32(b))
"""

import math
from functools import partial

import numpy as np
import tvm_ffi
from tvm import ir, tirx
from tvm.script import tirx as T

from ..ir import collect, dtype_of, op_name, shared
from ..ir.lets import without_lets
from ..ir.rewrite import is_choice
from .sealed import COMPARISONS, DIVISIONS, EXTREMES, ToBfloat16, kind_of

_WRAPPING = (tirx.Add, tirx.Sub, tirx.Mul, tirx.LShift)
_EQUALITIES = (tirx.EQ, tirx.NE, tirx.LE, tirx.GE)
_C_FLOATS = {"float32": ("float", 32, "f"), "float64": ("double", 64, "d")}
_HIDE = """
__forceinline__ __device__ {c_type} tvm_tirx_hide_{c_type}({c_type} value) {{
  asm("mov.b{bits} %0, %0;" : "+{constraint}"(value));
  return value;
}}
"""


def unseal(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """The function for its target's code generator. No pass of TVM's may follow."""
    kind = func.attrs["target"].kind.name
    edits: list[tuple[type, object]] = [(ir.Call, partial(_spell, target=kind))]
    if kind == "cuda":
        edits.append((tirx.FloatImm, _cuda_constant))
    body = tvm_ffi.structural_map(func.body, edits)
    body = tvm_ffi.structural_map(body, (tirx.Select, partial(_branching, target=kind)))
    # TVM's generator for LLVM simplifies the value of each `Let`, in exponential time.
    return func.with_body(without_lets(body) if kind == "llvm" else body)


def _branching(choice: tirx.Select, target: str) -> ir.Expr:
    """A branch, where the side that is not chosen would otherwise read memory.

    TVM simplifies each side as if it were chosen, and so may have dropped a load's check of bounds.
    LLVM computes both sides. C computes one, but gets their lets and branches ahead of the choice.
    """
    sides = computed = [choice.true_value, choice.false_value]
    if target != "llvm":
        computed = [*collect(sides, tirx.Let), *filter(is_choice, collect(sides, ir.Call))]
    is_safe = all(x.source.scope() == "local" for x in collect(computed, ir.TensorLoad))
    if is_safe or dtype_of(choice.condition) != "bool":
        return choice
    return tirx.if_then_else(choice.condition, *sides)


def _spell(call: ir.Call, target: str) -> ir.Expr:
    is_llvm, is_cuda = target == "llvm", target == "cuda"
    if is_cuda and op_name(call) == "tirx.isnan" and dtype_of(call.args[0]) in _C_FLOATS:
        return shared(lambda x: _on_cuda(tirx.NE, x, x), call.args[0])
    if (kind := kind_of(call)) is None:
        return call
    dtype = dtype_of(call)
    if kind is ToBfloat16 and dtype.startswith("float32"):
        return shared(_nearest_bfloat16, call.args[0])
    if kind in (tirx.Cast, ToBfloat16):
        return _as(call.args[0], dtype)
    if kind in COMPARISONS:  # TVM may have narrowed a loop variable among the operands.
        dtype = dtype_of(max(call.args, key=lambda operand: operand.ty.dtype.bits))
    operands = [_as(operand, dtype) for operand in call.args]
    if "float" in dtype:
        spell = {"llvm": _on_llvm, "cuda": _on_cuda}.get(target)
        return spell(kind, *operands) if spell else kind(*operands)
    if kind in EXTREMES and dtype == "int32" and not is_llvm:
        operands = [tvm_ffi.structural_map(x, (tirx.IntImm, _cuda_integer)) for x in operands]
    if kind in _WRAPPING:
        return _wrapped(kind, is_llvm, *operands)
    if kind in DIVISIONS:
        return shared(partial(_divided, kind, is_llvm), *operands)
    return kind(*operands)


def _on_llvm(kind: type, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    """Spell an operation on floats for LLVM. TVM's `!=`, `min` and `max` are wrong with NaN."""
    if kind in EXTREMES:
        return tirx.call_llvm_pure_intrin(dtype_of(a), f"llvm.{kind.__name__.lower()}num", a, b)
    return tirx.Not(tirx.EQ(a, b)) if kind is tirx.NE else kind(a, b)


def _on_cuda(kind: type, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    """Spell an operation on floats for NVRTC.

    It does not fold a constant such as `0.0f / 0.0f`, but then takes that NaN to equal itself. Its
    optimiser may make a constant of any value, so one side of a test of equality is hidden from it.
    """
    dtype, has_number = dtype_of(b), any(isinstance(x, tirx.FloatImm) for x in (a, b))
    if kind in _EQUALITIES and dtype in _C_FLOATS and not has_number:
        c_type, bits, constraint = _C_FLOATS[dtype]
        source = _HIDE.format(c_type=c_type, bits=bits, constraint=constraint)
        b = T.cuda.func_call(f"tvm_tirx_hide_{c_type}", b, source_code=source, return_type=dtype)
    return kind(a, b)


def _wrapped(kind: type, is_llvm: bool, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    """Spell an operation so that it wraps. C and LLVM assume that no signed one overflows."""
    bits = a.ty.dtype.bits
    types = [f"int{bits}", f"int{2 * bits}"] if is_llvm else [f"uint{bits}"]
    dtype = dtype_of(a)
    for step in types:
        a, b = (_as(operand, _with_lanes_of(operand, step)) for operand in (a, b))
    return _as(kind(a, b), dtype)


def _divided(kind: type, is_llvm: bool, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    """Divide, with zero for a divisor of zero as in NumPy. A CPU would trap, as on `min // -1`."""
    dtype, is_quotient = dtype_of(a), kind in (tirx.Div, tirx.FloorDiv)
    zero, one = (tirx.const(value, dtype) for value in (0, 1))
    is_signed = dtype.startswith("int")

    def divide(b: ir.Expr) -> ir.Expr:
        quotient, remainder = tirx.Div(a, b), tirx.Mod(a, b)
        if kind in (tirx.Div, tirx.Mod) or not is_signed:
            return quotient if is_quotient else remainder
        is_short = tirx.And(tirx.NE(remainder, zero), tirx.LT(tirx.BitwiseXor(remainder, b), zero))
        if is_quotient:
            return tirx.Sub(quotient, tirx.Select(is_short, one, zero))
        return tirx.Add(remainder, tirx.Select(is_short, b, zero))

    if isinstance(b, tirx.IntImm) and b.value > 0:
        if b.value.bit_count() > 1 or kind in (tirx.Div, tirx.Mod):
            return divide(b)
        power, mask = (tirx.const(x, dtype) for x in (b.value.bit_length() - 1, b.value - 1))
        return tirx.RShift(a, power) if is_quotient else tirx.BitwiseAnd(a, mask)
    traps, special = tirx.EQ(b, zero), zero
    if is_signed:
        if is_quotient:
            special = tirx.Select(traps, zero, _wrapped(tirx.Sub, is_llvm, zero, a))
        traps = tirx.Or(traps, tirx.EQ(b, tirx.const(-1, dtype)))
    return tirx.Select(traps, special, shared(divide, tirx.Select(traps, one, b)))


def _nearest_bfloat16(x: ir.Expr) -> ir.Expr:
    """The float32 of the nearest bfloat16, with ties to even."""
    word = _with_lanes_of(x, "uint32")
    one, half, sixteen = (tirx.const(value, word) for value in (1, 0x7FFF, 16))
    is_number = tirx.EQ(x, x)
    bits = tirx.Select(is_number, tirx.reinterpret(word, x), tirx.const(0x7FC00000, word))

    def rounded(n: ir.Expr) -> ir.Expr:
        return tirx.reinterpret(x.ty, (n + (n >> sixteen & one) + half) >> sixteen << sixteen)

    return shared(rounded, bits)


def _cuda_constant(constant: tirx.FloatImm) -> ir.Expr:
    """Writes as bits the constants that TVM misprints or that NVRTC misreads."""
    dtype, value = dtype_of(constant), constant.value
    if dtype == "float64":
        bits = tirx.const(np.float64(value).view(np.int64).item(), "int64")
        return tirx.call_pure_extern(dtype, "__longlong_as_double", bits)
    is_subnormal = 0 < abs(value) < np.finfo(np.float32).smallest_normal
    if not is_subnormal and (math.isfinite(value) or dtype in ("float16", "float32")):
        return constant
    bits = tirx.const(np.float32(value).view(np.int32).item(), "int32")
    return _as(tirx.call_pure_extern("float32", "__int_as_float", bits), dtype)


def _cuda_integer(constant: tirx.IntImm) -> ir.Expr:
    """Cast the least int32. C takes `-2147483648` for a long, which no `max` mixes with an int."""
    if constant.value != -(2**31) or dtype_of(constant) != "int32":
        return constant
    return tirx.Cast("int32", tirx.const(constant.value, "int64"))


def _as(value: ir.Expr, dtype: str) -> ir.Expr:
    """A cast that is not folded."""
    return value if dtype_of(value) == dtype else tirx.Cast(dtype, value)


def _with_lanes_of(value: ir.Expr, dtype: str) -> str:
    lanes = value.ty.dtype.lanes
    return dtype if lanes == 1 else f"{dtype}x{lanes}"
