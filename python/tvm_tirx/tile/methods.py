"""Gives `Tile` and `Descriptor` their operators and methods, which are defined after them."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from tvm import ir, tirx

from ..compat.parser import patch_dtypes, patch_scalars
from . import (
    arrays,
    descriptors,
    joins,
    maths,
    products,
    reductions,
    scalars,
    scans,
    sorting,
    spellings,
)
from .source import refuse
from .values import Tile

type Function = Callable[..., Any]

_BINARY: dict[str, Function] = {
    "add": products.add,
    "sub": maths.subtract,
    "mul": maths.multiply,
    "truediv": maths.divide,
    "floordiv": partial(maths.integral, maths.quotient),
    "mod": partial(maths.integral, maths.remainder),
    "lshift": partial(maths.integral, operator.lshift),
    "rshift": partial(maths.integral, operator.rshift),
    "and": partial(maths.bitwise, operator.and_),
    "or": partial(maths.bitwise, operator.or_),
    "xor": partial(maths.bitwise, operator.xor),
    "matmul": products.dot,
}
_NODES = tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE
_COMPARISONS = {node.__name__.lower(): node for node in _NODES}
_METHODS: dict[str, Function] = {
    **{f"__{name}__": function for name, function in _BINARY.items()},
    **{f"__{name}__": partial(maths.comparison, node) for name, node in _COMPARISONS.items()},
    "__neg__": partial(maths.arithmetic, maths.negated),
    "__pos__": lambda x: x,
    "__invert__": partial(maths.bitwise, operator.invert),
    "__abs__": maths.absolute,
    "__pow__": lambda *_: refuse("tiles have no `**`; multiply, or use `tile.exp` and `tile.log`"),
    "__getitem__": arrays.subscript,
    "__tvm_ffi_object__": scalars.for_tvm,
    "to": maths.cast,
    "abs": maths.absolute,
    "trans": arrays.permute,
    "view": arrays.reshape,
}
# The functions that are also methods, by their module.
_NAMED = {
    arrays: "reshape broadcast_to expand_dims permute ravel flip",
    descriptors: "gather",
    joins: "split",
    maths: "astype cast exp exp2 log log2 sqrt rsqrt sin cos tanh erf sigmoid floor ceil",
    reductions: "sum max min argmax argmin softmax",
    scalars: "item",
    scans: "associative_scan reduce cumsum cumprod xor_sum reduce_or",
    sorting: "sort topk histogram",
}
_METHODS |= {name: getattr(x, name) for x, names in _NAMED.items() for name in names.split()}


def install() -> None:
    for name, function in _METHODS.items():
        setattr(Tile, name, _method(function))
    for name, function in _BINARY.items():
        setattr(Tile, f"__r{name}__", _method(function, order=-1))
    Tile.T = property(arrays.transpose)  # type: ignore[attr-defined]
    for name in ("store", "gather", "scatter"):
        setattr(descriptors.Descriptor, name, getattr(descriptors, name))
    for name in (name for name in vars(spellings) if name.startswith("atomic_")):
        setattr(descriptors.Descriptor, name, _method(getattr(spellings, name)))
    patch_scalars([*_BINARY, *_COMPARISONS], Tile, to=_scalar_to)
    patch_dtypes()


def _scalar_to(value: ir.Expr, *args: Any, **options: Any) -> ir.Expr:
    return maths.cast(value, *args, **options).element([])


def _method(function: Function, order: int = 1) -> Function:
    return lambda *operands, **options: function(*operands[::order], **options)
