"""Translates PyTorch's symbolic sizes, which are SymPy expressions, into TIR expressions."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import sympy
import torch
from tvm import ir, relax, tirx

from ...errors import Unsupported
from ...ir import collect
from .host import require
from .scalars import DTYPES, dtype_of, integer, real


def _floor(x: ir.Expr) -> ir.Expr:
    """`floor` by casts, since Relax allows no call in a shape."""
    return integer(x) - integer(real(integer(x)) > real(x))


def _round(x: ir.Expr) -> ir.Expr:
    """Round to the nearest integer, with ties to even."""
    up = _floor(real(x) + 0.5)
    return up - tirx.Select(tirx.EQ(real(up), real(x) + 0.5), up % 2, integer(0))


def _chained(pair: Callable[..., ir.Expr]) -> Callable[..., ir.Expr]:
    return lambda *terms: reduce(pair, terms)


def _power(base: ir.Expr, exponent: ir.Expr) -> ir.Expr:
    if isinstance(exponent, tirx.IntImm) and exponent.value > 0:
        return reduce(operator.mul, [base] * exponent.value)
    return tirx.pow(real(base), real(exponent))


_FUNCTIONS: dict[str, Callable[..., ir.Expr]] = {  # by the name of the SymPy class
    "Add": _chained(operator.add),
    "Mul": _chained(operator.mul),
    "Max": _chained(tirx.max),
    "Min": _chained(tirx.min),
    "And": tirx.all,
    "Or": tirx.any,
    "Not": tirx.Not,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "Abs": lambda x: tirx.max(x, -x),
    "Identity": lambda x: x,
    "ToFloat": real,
    "TruncToFloat": lambda x: real(integer(x)),
    "TruncToInt": integer,
    "RoundToInt": _round,
    "OpaqueUnaryFn_sqrt": lambda x: tirx.sqrt(real(x)),
    "OpaqueUnaryFn_log2": lambda x: tirx.log2(real(x)),
    "PowByNatural": lambda a, b: _round(tirx.pow(real(a), real(b))),
    "ExprCondPair": lambda *pair: pair,
    "Piecewise": lambda *pairs: reduce(
        lambda x, p: tirx.Select(p[1], p[0], x), pairs[::-1], pairs[-1][0]
    ),
    **dict.fromkeys(["FloorDiv", "CleanDiv"], tirx.floordiv),
    **dict.fromkeys(["Mod", "PythonMod"], tirx.floormod),
    **dict.fromkeys(["Pow", "FloatPow"], _power),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], lambda a, b: real(a) / real(b)),
    **dict.fromkeys(["floor", "FloorToInt"], _floor),
    **dict.fromkeys(["ceiling", "CeilToInt"], lambda x: -_floor(-x)),
}


class Sizes:
    """The TIR expression for each symbol of one program."""

    def __init__(self, builder: relax.BlockBuilder) -> None:
        self._builder = builder
        self._values: dict[sympy.Symbol, ir.Expr] = {}
        self._axes: list[tuple[str, sympy.Expr, ir.Expr]] = []

    @property
    def symbols(self) -> set[sympy.Symbol]:
        return set(self._values)

    def declare(self, name: str, example: torch.Tensor | torch.SymInt) -> ir.Var:
        """A parameter of the function, which defines the symbols that are new in it."""
        if isinstance(example, torch.SymInt):
            return self._declare_size(name, example.node.expr)
        shape = [
            self._declare_size(f"axis {axis} of {name}", size.node.expr)
            if isinstance(size, torch.SymInt)
            else integer(size)
            for axis, size in enumerate(example.shape)
        ]
        return relax.Var(name, relax.TensorType(shape, DTYPES[example.dtype]))

    def declare_symbol(self, symbol: sympy.Symbol) -> ir.Var:
        """A parameter that gives one symbol its value."""
        self._values[symbol] = tirx.Var(f"size{len(self._values)}", "int64")
        return self._values[symbol]

    def check_inputs(self, ranges: dict[sympy.Expr, Any], guards: list[sympy.Basic]) -> None:
        """Emits checks that the inputs' sizes are among those that the program was exported for."""
        for name, expr, size in self._axes:
            holds, rule = [size == self._translate(expr)], str(expr)
            for symbol in expr.free_symbols & ranges.keys():
                low, high = _limits(ranges[symbol])
                holds.append(self._values[symbol] >= low)
                holds += [] if high is None else [self._values[symbol] <= high]
                rule += f" with {low} <= {symbol}" + ("" if high is None else f" <= {high}")
            require(self._builder, tirx.all(*holds), f"{name} was exported as {rule}", [size])
        for guard in dict.fromkeys(guards):
            if guard.free_symbols <= self._values.keys():
                where = ", ".join(f"{name} is {expr}" for name, expr, _ in self._axes)
                rule = f"the program was exported for sizes with {guard}, where {where}"
                require(self._builder, self._translate(guard), rule)

    def bounds(self, ranges: dict[sympy.Expr, Any]) -> dict[str, dict[str, int]]:
        """The function's attributes by which Relax plans memory for the largest inputs."""
        limits = {
            value.name: _limits(ranges[symbol])
            for symbol, value in self._values.items()
            if symbol in ranges and any(value.same_as(size) for *_, size in self._axes)
        }
        lower = {name: low for name, (low, _) in limits.items()}
        upper = {name: high for name, (_, high) in limits.items() if high is not None}
        found = {"tir_var_lower_bound": lower, "tir_var_upper_bound": upper}
        return {key: value for key, value in found.items() if value}

    def shape(self, example: torch.Tensor) -> list[ir.Expr]:
        shape = [integer(self.number(size)) for size in example.shape]
        if collect(shape, ir.Call):
            raise Unsupported(f"Relax cannot compute the shape {example.shape}. Export it fixed.")
        return shape

    def number(self, example: Any) -> Any:
        """A Python number if the value is known, or else a TIR expression."""
        if not isinstance(example, torch.types.py_sym_types):
            return example
        expr = example.node.expr
        if not expr.free_symbols:
            return example.node.pytype(expr)
        for symbol in expr.free_symbols - self._values.keys():
            self._values[symbol] = _read_from_data(symbol, example.node.shape_env)
        value = self._translate(expr)
        return real(value) if isinstance(example, torch.SymFloat) else value

    def _declare_size(self, name: str, expr: sympy.Expr) -> ir.Expr:
        new = expr.free_symbols - self._values.keys()
        if not new:
            return self._translate(expr)
        (symbol,) = new
        size = tirx.Var(str(symbol) if expr == symbol else f"size_{symbol}", "int64")
        # Export allows a size to be derived from one symbol, as factor * symbol + offset.
        offset, factor = int(expr.subs(symbol, 0)), int(expr.coeff(symbol))
        self._values[symbol] = (size - offset) // factor
        self._axes.append((name, expr, size))
        return size

    def _translate(self, expr: sympy.Basic) -> ir.Expr:
        if expr.is_Symbol:
            return self._values[expr]
        if expr.is_Integer:
            return integer(int(expr))
        if expr.is_Number:
            return tirx.const(float(expr), "float64")
        if expr in (sympy.true, sympy.false):
            return tirx.const(bool(expr), "bool")
        if type(expr).__name__ not in _FUNCTIONS:
            raise Unsupported(f"the size {expr} has no conversion. Export it as a fixed size.")
        terms = [self._translate(term) for term in expr.args]
        if any(isinstance(x, ir.Expr) and dtype_of(x) == "float64" for x in terms):
            terms = [real(x) if dtype_of(x) == "int64" else x for x in terms]
        return tirx.convert(_FUNCTIONS[type(expr).__name__](*terms))


def _limits(allowed: Any) -> tuple[int, int | None]:
    """A size's least and greatest value. PyTorch traces from 2, and then allows 0 and 1 too."""
    low = int(allowed.lower) if allowed.lower > 2 else 0
    return low, int(allowed.upper) if allowed.upper.is_Integer else None


def _read_from_data(symbol: sympy.Symbol, shape_env: Any) -> ir.Expr:
    """The variables for a value that a tensor holds, which `host.bind` defines.

    Relax takes shape variables to be non-negative integers. So a signed value is the difference of
    two, and a float is made from its bits.
    """
    if symbol.is_integer and shape_env.bound_sympy(symbol).lower >= 0:
        return tirx.Var(str(symbol), "int64")
    signed = tirx.Var(f"{symbol}_plus", "int64") - tirx.Var(f"{symbol}_minus", "int64")
    return signed if symbol.is_integer else tirx.reinterpret("float64", signed)
