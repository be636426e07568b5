"""Elementwise functions. Floats of 16 bits or fewer are computed in float32, then rounded."""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tvm import ir, tirx

from ..ir import dtype_of
from ..ir.scalars import MOST_COPIED_NODES
from ..tile_ir.ops import Exp2
from . import dtypes
from .source import flag, one_of, refuse
from .storage import copied
from .values import Operand, Tile, common_dtype, converted, mapped

type Function = Callable[..., ir.Expr]

_MOST_NODES_WITHOUT_AXES = 2048  # A scan's combining function must stay one expression.


def astype(x: Tile, dtype: object) -> Tile:
    """Convert to `dtype`. Floats round to nearest even, and truncate to integers."""
    result = converted(x, dtypes.checked(dtype))
    rounds = x.dtype == "float32" != result.dtype and dtypes.is_float(result.dtype)
    return replace(result, unrounded=x) if rounds else result


def cast(
    input: Operand, dtype: object, fp_downcast_rounding: str | None = None, bitcast: bool = False
) -> Tile:
    """Triton's conversion: `astype`, or with `bitcast` the same bits as another dtype."""
    one_of("fp_downcast_rounding", fp_downcast_rounding, (None, "rtne"))
    convert = reinterpreted if flag("bitcast", bitcast) else astype
    return convert(converted(input, common_dtype(input)), dtype)


def reinterpreted(x: Tile, dtype: object) -> Tile:
    if (wanted := dtypes.checked(dtype)) == x.dtype:
        return x
    bits = [1 if kind == "bool" else dtypes.bits(kind) for kind in (x.dtype, wanted)]
    if bits[0] != bits[1] or bits[0] < 8:
        refuse(
            f"a bit cast needs two dtypes of the same number of bytes, but {x.dtype} has "
            f"{bits[0]} bits and {wanted} has {bits[1]}; use `astype` and shifts"
        )
    if x.dtype in dtypes.INTEGERS and wanted in dtypes.INTEGERS:
        return converted(x, wanted)
    if bits[0] < 32 and (word := f"uint{bits[0]}") not in (x.dtype, wanted):
        return reinterpreted(reinterpreted(x, word), wanted)  # the one form that every target has
    return _step(partial(tirx.reinterpret, wanted), wanted, x)


def where(condition: Operand, a: Operand, b: Operand) -> Tile:
    """`a` where `condition` holds, else `b`."""
    dtype = common_dtype(a, b)
    return _step(tirx.Select, dtype, as_mask(condition), converted(a, dtype), converted(b, dtype))


def as_mask(condition: Operand) -> Tile:
    if (dtype := common_dtype(condition)) != "bool":
        refuse(f"a condition must be bool, not {dtype}; compare it with zero")
    return converted(condition, "bool")


def maximum(a: Operand, b: Operand) -> Tile:
    return arithmetic(tirx.Max, a, b)


def minimum(a: Operand, b: Operand) -> Tile:
    return arithmetic(tirx.Min, a, b)


def absolute(x: Operand) -> Tile:
    return arithmetic(tirx.abs, x)


def clamp(x: Operand, min: Operand, max: Operand) -> Tile:
    return minimum(maximum(x, min), max)


def subtract(a: Operand, b: Operand) -> Tile:
    return arithmetic(unfolded(tirx.Sub, operator.sub), a, b)


def multiply(a: Operand, b: Operand) -> Tile:
    return arithmetic(unfolded(tirx.Mul, operator.mul), a, b)


def divide(a: Operand, b: Operand) -> Tile:
    return real(tirx.Div, a, b)


def fdiv(x: Operand, y: Operand, ieee_rounding: bool = False) -> Tile:
    return divide(x, y)


def fma(x: Operand, y: Operand, z: Operand) -> Tile:
    """`x * y + z`, with the product not rounded."""

    def fused(a: ir.Expr, b: ir.Expr, c: ir.Expr) -> ir.Expr:
        is_float = dtypes.is_float(dtype_of(a))
        return tirx.call_intrin(a.ty, "tirx.fma", a, b, c) if is_float else a * b + c

    return arithmetic(fused, x, y, z)


def umulhi(x: Operand, y: Operand) -> Tile:
    """The high half of the product of two 32-bit words, taken as unsigned."""
    if (dtype := common_dtype(x, y)) not in ("int32", "uint32"):
        refuse(f"umulhi takes int32 or uint32, not {dtype}")
    words = (converted(converted(converted(a, dtype), "uint32"), "uint64") for a in (x, y))
    return converted(integral(operator.rshift, multiply(*words), 32), dtype)


def arithmetic(function: Function, *operands: Operand) -> Tile:
    dtype = common_dtype(*operands)
    return _computed(function, "int32" if dtype == "bool" else dtype, operands)


def real(function: Function, *operands: Operand) -> Tile:
    """Apply a floating-point function. Integers are first converted to float32."""
    dtype = common_dtype(*operands)
    return _computed(function, dtype if dtypes.is_float(dtype) else "float32", operands)


def integral(function: Function, *operands: Operand) -> Tile:
    _require_integers(operands)
    return arithmetic(function, *operands)


def bitwise(function: Function, *operands: Operand) -> Tile:
    dtype = _require_integers(operands)
    return _computed(_LOGIC[function] if dtype == "bool" else function, dtype, operands)


def comparison(function: Function, a: Operand, b: Operand) -> Tile:
    dtype = common_dtype(a, b)
    wide = dtypes.widened(dtype)
    return mapped(function, "bool", *(converted(converted(x, dtype), wide) for x in (a, b)))


def unfolded(node: Function, of_integers: Function) -> Function:
    """A binary operator that builds `node` for floats, with no constant folding.

    TVM's own operators would fold `x * 0` to 0, which is wrong for NaN.
    """
    return lambda a, b: (node if dtypes.is_float(dtype_of(a)) else of_integers)(a, b)


def negated(x: ir.Expr) -> ir.Expr:
    dtype = dtype_of(x)
    if dtype.startswith("u"):
        return ~x + 1  # TVM refuses to fold `0 - x`
    return x * -1.0 if dtypes.is_float(dtype) else tirx.const(0, dtype) - x


def quotient(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    return _without_traps(tirx.floordiv, a, b, by_minus_one=negated(a))


def remainder(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    return _without_traps(tirx.floormod, a, b, by_minus_one=tirx.const(0, dtype_of(a)))


def _without_traps(divide: Function, a: ir.Expr, b: ir.Expr, by_minus_one: ir.Expr) -> ir.Expr:
    """Divide so that a zero divisor gives zero, as in NumPy, and -1 gives `by_minus_one`.

    A CPU would trap on a zero divisor, and on `INT_MIN // -1`.
    """
    if isinstance(b, tirx.IntImm) and b.value > 0:
        return divide(a, b)
    zero, one = (tirx.const(value, dtype_of(a)) for value in (0, 1))
    traps = tirx.EQ(b, zero)
    if not dtype_of(a).startswith("u"):
        traps = tirx.Or(traps, tirx.EQ(b, -one))
    special = tirx.Select(b == zero, zero, by_minus_one)
    return tirx.Select(traps, special, divide(a, tirx.Select(traps, one, b)))


def _require_integers(operands: tuple[Operand, ...]) -> str:
    if dtypes.is_float(dtype := common_dtype(*operands)):
        refuse(f"`//`, `%`, shifts and bitwise operators need integers, not {dtype}")
    return dtype


def _computed(function: Function, dtype: str, operands: tuple[Operand, ...]) -> Tile:
    """Apply `function` in at least 32 bits, and round its result to `dtype`."""
    wide = dtype if dtype == "bool" else dtypes.widened(dtype)
    tiles = (converted(converted(x, dtype), wide) for x in operands)
    return astype(_step(function, wide, *tiles), dtype)


def _step(function: Function, dtype: str, *operands: Tile) -> Tile:
    """Apply `function`, with large operands first put in buffers to keep expressions small."""

    def kept(x: Tile) -> Tile:
        is_large = x.weight > (MOST_COPIED_NODES if x.shape else _MOST_NODES_WITHOUT_AXES)
        return copied(x, "step") if is_large else x

    return mapped(function, dtype, *map(kept, operands))


def _of_floats(function: Function) -> Callable[[Operand], Tile]:
    return lambda x: real(function, x)


_LOGIC: dict[Function, Function] = {
    operator.and_: tirx.And,
    operator.or_: tirx.Or,
    operator.xor: lambda a, b: tirx.NE(a.astype("int32"), b.astype("int32")),
    operator.invert: tirx.Not,
}

exp = _of_floats(tirx.exp)
exp2 = _of_floats(lambda x: Exp2(x).call() if dtype_of(x) == "float32" else tirx.exp2(x))
log = _of_floats(tirx.log)
log2 = _of_floats(tirx.log2)
sqrt = _of_floats(tirx.sqrt)
rsqrt = _of_floats(tirx.rsqrt)
sin = _of_floats(tirx.sin)
cos = _of_floats(tirx.cos)
tanh = _of_floats(tirx.tanh)
erf = _of_floats(tirx.erf)
sigmoid = _of_floats(tirx.sigmoid)
floor = _of_floats(tirx.floor)
ceil = _of_floats(tirx.ceil)
