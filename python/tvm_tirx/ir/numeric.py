"""Evaluates an integer expression for many values of its variables at once."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import ir, tirx

from .rewrite import dtype_of

_OPERATORS: dict[str, Any] = {
    **{"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul},
    **{"Div": lambda a, b: (a - np.fmod(a, b)) // b, "FloorDiv": operator.floordiv},
    **{"Mod": np.fmod, "FloorMod": operator.mod, "Min": np.minimum, "Max": np.maximum},
    **{"EQ": np.equal, "NE": np.not_equal, "LT": np.less, "LE": np.less_equal},
    **{"GT": np.greater, "GE": np.greater_equal, "And": np.logical_and, "Or": np.logical_or},
    **{"BitwiseAnd": operator.and_, "BitwiseOr": operator.or_, "BitwiseXor": operator.xor},
    **{"LShift": operator.lshift, "RShift": operator.rshift},
}


def evaluate(expr: ir.Expr, leaf: Callable[[ir.Expr], Any]) -> Any:
    """`leaf` gives the values of a variable, read or call. If one is None, so is the result."""
    kind = type(expr).__name__
    if isinstance(expr, tirx.IntImm):
        return int(expr.value)
    if "float" in (dtype := dtype_of(expr)):
        return None
    function: Callable[..., Any]
    if isinstance(expr, tirx.Cast):
        function, parts = (lambda x: np.asarray(x).astype(dtype).astype("int64")), [expr.value]
    elif isinstance(expr, tirx.Select):
        function, parts = np.where, [expr.condition, expr.true_value, expr.false_value]
    elif isinstance(expr, tirx.Not):
        function, parts = np.logical_not, [expr.a]
    elif kind in _OPERATORS:
        function, parts = _OPERATORS[kind], [expr.a, expr.b]
    else:
        return leaf(expr)
    values = [evaluate(part, leaf) for part in parts]
    if any(value is None for value in values):
        return None
    with np.errstate(all="ignore"):
        result = function(*map(np.asarray, values))
    return result.astype(dtype).astype("int64") if "int" in dtype else result
