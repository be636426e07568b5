"""Elementwise operators, with PyTorch's type promotion and its fp32 arithmetic on 16 bits."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from tvm import ir, relax, te, tirx

from ....compat.pytorch import schema_of
from ....relax.ops.elementwise import maximum, minimum
from ..loops import Element, assign, fold, let
from ..registry import Result, converts, emit_compute, emit_loops
from ..scalars import (
    DTYPES,
    cast,
    dtype_of,
    integer,
    is_float,
    is_nan,
    libm,
    load,
    opmath,
    rounded,
    select,
)
from .creation import filled

aten, prims = torch.ops.aten, torch.ops.prims

type Formula = Callable[..., ir.Expr]

_PRODUCTS = "mul", "div", "fmod", "remainder"


def overloads(*names: str) -> list[Any]:
    """The functional forms of these operators that take only tensors and numbers."""

    def is_plain(schema: Any) -> bool:
        kinds = {str(x.type) for x in schema.arguments}
        is_tensor = [str(x.type) for x in schema.returns] == ["Tensor"]
        return is_tensor and kinds <= {"Tensor", "number"} and not schema.is_mutable

    packets = [getattr(space, name, None) for name in names for space in (aten, prims)]
    found = [getattr(packet, form) for packet in filter(None, packets) for form in packet]
    return [op for op in found if is_plain(schema_of(op))]


def is_tensor(x: Any) -> bool:
    return isinstance(x, ir.Expr) and isinstance(x.ty, relax.TensorType)


def emit_map(name: str, function: Formula, builder: Any, out: Result, *operands: Any) -> ir.Expr:
    def elementwise(out: Result, *operands: Any) -> Element:
        return _elements(function, operands)

    elementwise.__name__ = name
    return emit_compute(elementwise, builder, out, *operands)


def _elements(function: Formula, operands: Sequence[Any]) -> Element:
    """`function` at each index, of the tensors' broadcast elements and of the numbers."""

    def value(x: Any, index: Sequence[Any]) -> Any:
        return load(x, index) if isinstance(x, te.Tensor) or tirx.is_buffer_var(x) else x

    return lambda *index: function(*(value(x, index) for x in operands))


def astype(builder: relax.BlockBuilder, x: ir.Expr, dtype: str) -> ir.Expr:
    out = Result(list(x.ty.shape), dtype)
    return x if dtype_of(x) == dtype else emit_map("cast", lambda x: x, builder, out, x)


@converts(aten._to_copy.default, prims.convert_element_type.default)
def _to(builder: relax.BlockBuilder, out: Result, x: ir.Expr) -> ir.Expr:
    return astype(builder, x, out.dtype)


@converts(aten.where.self, prims.where.default)
def _where(builder: Any, out: Result, *operands: ir.Expr) -> ir.Expr:
    def choose(condition: ir.Expr, *sides: ir.Expr) -> ir.Expr:
        return tirx.Select(cast(condition, "bool"), *(cast(x, out.dtype) for x in sides))

    return emit_map("where", choose, builder, out, *operands)


def _common_dtype(out: Result, operands: Sequence[Any]) -> str:
    """The type that the operands are promoted to, which is the result's but for a predicate."""

    def example(x: Any) -> Any:
        if is_tensor(x):
            return torch.empty([0] * min(x.ty.ndim, 1), dtype=getattr(torch, dtype_of(x)))
        return rounded(0, dtype_of(x)) if isinstance(x, ir.Expr) else x

    if out.dtype != "bool":
        return out.dtype
    return DTYPES[torch.result_type(example(operands[0]), example(operands[-1]))]


def emit_formula(
    function: Formula, builder: Any, out: Result, *operands: Any, has_loops: bool = False
) -> ir.Expr:
    """Applies a function of scalars to the operands, in the type of PyTorch's arithmetic.

    Tensors are first rounded to the common type. A number is so rounded only to be compared.
    """
    common = _common_dtype(out, operands)
    rounds = [is_tensor(x) or out.dtype == "bool" for x in operands]

    def promoted(*values: Any) -> ir.Expr:
        values = tuple(cast(x, common) if r else x for x, r in zip(values, rounds, strict=True))
        return function(*(cast(x, opmath(common)) for x in values))

    def elementwise(out: tirx.Buffer, *operands: Any) -> None:
        assign(out, _elements(promoted, operands))

    if has_loops:
        return emit_loops(elementwise, builder, out, *operands)
    name = getattr(function, "__name__", "").strip("_<>") or "map"
    return emit_map(name, promoted, builder, out, *operands)


def _emit_product(
    function: Formula, builder: Any, out: Result, *operands: Any, **options: Any
) -> ir.Expr:
    """As `emit_formula`, with a 0 as a tensor. TVM would fold it, and lose NaN or not divide."""
    zero = Result([], out.dtype)
    hidden = (
        filled(builder, zero, x) if isinstance(x, int | float) and x == 0 else x for x in operands
    )
    return emit_formula(function, builder, out, *hidden, **options)


def formula(*names: str, has_loops: bool = False) -> Callable[[Formula], Formula]:
    """Registers a function of scalars, which may use the module `loops` if `has_loops`."""

    def register(function: Formula) -> Formula:
        emit = _emit_product if has_loops or names[0] in _PRODUCTS else emit_formula
        converts(*overloads(*names))(partial(emit, function, has_loops=has_loops))
        return function

    return register


@formula("add")
def _add(a: ir.Expr, b: ir.Expr, alpha: Any = 1) -> ir.Expr:
    return a + b * alpha


@formula("sub")
def _subtract(a: ir.Expr, b: ir.Expr, alpha: Any = 1) -> ir.Expr:
    return a - b * alpha


@converts(*overloads("bitwise_not"))
def _invert(builder: Any, out: Result, x: ir.Expr) -> ir.Expr:
    invert = (lambda x: x == 0) if out.dtype == "bool" else operator.invert
    return emit_formula(invert, builder, out, x)


def _of_floats(function: Formula) -> Formula:
    return lambda x: function(x) if is_float(dtype_of(x)) else x


def _truncated_remainder(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    return libm("fmod", a, b) if is_float(dtype_of(a)) else a - _truncated_quotient(a, b) * b


def _truncated_quotient(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    """`a / b` rounded to zero. It avoids integer divisors of 0 and -1, on which a CPU may trap."""
    if is_float(dtype_of(a)):
        return tirx.trunc(a / b)
    is_minus_one = cast(b, "int64") == -1 if dtype_of(b).startswith("int") else False
    return select(tirx.any(b == 0, is_minus_one), a * b, tirx.truncdiv(a, b))


def _rounds_up(remainder: ir.Expr, b: ir.Expr) -> ir.Expr:
    return tirx.any(tirx.all(remainder < 0, b > 0), tirx.all(remainder > 0, b < 0))


def _is_positive_integer(b: ir.Expr) -> bool:
    return isinstance(b, tirx.IntImm) and b.value > 0


@formula("remainder")
def _floored_remainder(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    if _is_positive_integer(b):
        return tirx.floormod(a, b)
    remainder = _truncated_remainder(a, b)
    return select(_rounds_up(remainder, b), remainder + b, remainder)


def _floored_quotient(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    """Python's `a // b`, which for floats is exact where `floor(a / b)` is not."""
    if _is_positive_integer(b):
        return tirx.floordiv(a, b)
    remainder = _truncated_remainder(a, b)
    correction = cast(_rounds_up(remainder, b), dtype_of(a))
    if not is_float(dtype_of(a)):
        return _truncated_quotient(a, b) - correction
    return select(b == 0, a / b, tirx.nearbyint((a - remainder) / b - correction))


@converts(aten.div.Tensor_mode, aten.div.Scalar_mode)
def _divide(builder: Any, out: Result, a: Any, b: Any, rounding: str | None) -> ir.Expr:
    quotients = {None: operator.truediv, "floor": _floored_quotient, "trunc": _truncated_quotient}
    return _emit_product(quotients[rounding], builder, out, a, b)


def _divide_in_type(builder: Any, out: Result, a: Any, b: Any) -> ir.Expr:
    return _divide(builder, out, a, b, None if is_float(out.dtype) else "trunc")


_POWERS: dict[float, Formula] = {
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: tirx.sqrt,
    -0.5: tirx.rsqrt,
}


@converts(*overloads("pow"))
def _power(builder: Any, out: Result, base: Any, exponent: Any) -> ir.Expr:
    if isinstance(exponent, int | float) and exponent in _POWERS:
        return emit_formula(_POWERS[exponent], builder, out, base)
    if is_float(out.dtype):
        return emit_formula(real_power, builder, out, base, exponent)
    return emit_formula(_integer_power, builder, out, base, exponent, has_loops=True)


def real_power(base: ir.Expr, exponent: ir.Expr) -> ir.Expr:
    """`base ** exponent`, without `tirx.pow`'s warning of a constant exponent."""
    return tirx.call_intrin(dtype_of(base), "tirx.pow", base, exponent)


def _integer_power(base: ir.Expr, exponent: ir.Expr) -> ir.Expr:
    def step(bit: ir.Expr, power: ir.Expr, square: ir.Expr) -> list[ir.Expr]:
        is_set = (cast(exponent, "int64") >> bit) & 1 == 1
        return [select(is_set, power * square, power), square * square]

    power, _ = fold(63, [cast(1, dtype_of(base)), base], step)
    return select(tirx.all(exponent < 0, _absolute(base) != 1), 0, power)


@formula("gcd", has_loops=True)
def _gcd(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    def step(_: ir.Expr, a: ir.Expr, b: ir.Expr) -> list[ir.Expr]:
        return [select(b == 0, a, b), select(b == 0, b, tirx.truncmod(a, b))]

    # Euclid's algorithm is slowest on Fibonacci numbers, of which 92 fit in 63 bits.
    return fold(93, [let(_absolute(a)), let(_absolute(b))], step)[0]


@formula("abs")
def _absolute(x: ir.Expr) -> ir.Expr:
    return tirx.abs(x) if is_float(dtype_of(x)) else tirx.Select(x < 0, _negative(x), x)


@formula("neg")
def _negative(x: ir.Expr) -> ir.Expr:
    return x * -1.0 if is_float(dtype_of(x)) else cast(0, dtype_of(x)) - x


@formula("signbit")
def _signbit(x: ir.Expr) -> ir.Expr:
    dtype = dtype_of(x)
    return (tirx.reinterpret(dtype.replace("float", "int"), x) if is_float(dtype) else x) < 0


@formula("expm1")
def _expm1(x: ir.Expr) -> ir.Expr:
    """Kahan's formula, since a call to the C library would keep it out of an epilogue."""
    u = tirx.exp(x)
    near_zero = tirx.Select(tirx.EQ(u, cast(1, dtype_of(x))), x, (u - 1) * x / tirx.log(u))
    return tirx.Select(tirx.abs(x) < 1, near_zero, u - 1)


def _is_in_width(shift: ir.Expr) -> ir.Expr:
    return tirx.all(shift >= 0, shift < shift.ty.dtype.bits)


_INTRINSICS = """
    exp exp2 log log2 log10 log1p sqrt rsqrt sin cos tanh erf sigmoid
    bitwise_and bitwise_or bitwise_xor
"""
_FORMULAS: dict[str, Formula] = {
    **{name: getattr(operator, name) for name in ["mul", "eq", "ne", "lt", "le", "gt", "ge"]},
    **{name: getattr(tirx, name) for name in _INTRINSICS.split()},
    "div": operator.truediv,
    "isnan": is_nan,
    "maximum": maximum,
    "minimum": minimum,
    "fmax": lambda a, b: select(tirx.any(a > b, is_nan(b)), a, b),
    "fmin": lambda a, b: select(tirx.any(a < b, is_nan(b)), a, b),
    "fmod": _truncated_remainder,
    "reciprocal": lambda x: 1 / x,
    "sign": lambda x: cast(x > 0, dtype_of(x)) - cast(x < 0, dtype_of(x)),
    "floor": _of_floats(tirx.floor),
    "ceil": _of_floats(tirx.ceil),
    "trunc": _of_floats(tirx.trunc),
    "round": _of_floats(tirx.nearbyint),
    "bitwise_left_shift": lambda a, b: select(_is_in_width(b), a << b, 0),
    "bitwise_right_shift": lambda a, b: select(
        _is_in_width(b), a >> b, _negative(cast(a < 0, dtype_of(a)))
    ),
}
# TVM's own forms of these for llvm are series and identities that lose digits.
_IN_LIBM = "tan asin acos atan atan2 sinh cosh asinh acosh atanh hypot copysign erfc lgamma"
for _name, _formula in (_FORMULAS | {x: partial(libm, x) for x in _IN_LIBM.split()}).items():
    formula(_name)(_formula)
converts(prims.div.default)(_divide_in_type)
formula("__lshift__")(_FORMULAS["bitwise_left_shift"])
formula("__rshift__")(_FORMULAS["bitwise_right_shift"])


@converts(*overloads("nextafter"))
def _next_after(builder: Any, out: Result, x: ir.Expr, towards: ir.Expr) -> ir.Expr:
    """Step by one in the bits of the result's own type."""
    bits = f"int{torch.finfo(getattr(torch, out.dtype)).bits}"

    def step(x: ir.Expr, towards: ir.Expr) -> ir.Expr:
        now = cast(tirx.reinterpret(bits, cast(x, out.dtype)), "int64")
        least = cast(towards < 0, "int64") * cast(tirx.min_value(bits), "int64") + 1
        outwards = select(x > 0, x < towards, x > towards)
        moved = select(x == 0, least, now + select(outwards, integer(1), -1))
        after = cast(tirx.reinterpret(out.dtype, cast(moved, bits)), dtype_of(x))
        has_nan = tirx.any(is_nan(x), is_nan(towards))
        return select(x == towards, towards, select(has_nan, x + towards, after))

    return emit_formula(step, builder, out, x, towards)
