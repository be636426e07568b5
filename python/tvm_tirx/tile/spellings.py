"""Triton's names for what has another spelling here, and what to write for those we lack."""

from functools import partial
from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from . import dtypes, maths
from .descriptors import NO_RESULT, Source, store
from .products import add
from .source import refuse
from .values import Operand, Tile

DTYPES = {name: name for name in (*dtypes.INTEGERS, *dtypes.FLOATS)} | {
    "int1": "bool",
    "float8e4nv": "float8_e4m3fn",
    "float8e5": "float8_e5m2",
}
_GRID = "the grid is the outer loops, so write `for pid in T.parallel(count):`"
_BLOCKS = "pass the tensor and an origin to `tile.load`, or use `tile.make_tensor_descriptor`"
_NO_OLD_VALUE = "an atomic update returns nothing, so there are no locks; use `tile.atomic_add`"
_PRINTS = "store the tile to an extra parameter, and build for llvm"
_REMEDIES = {
    "program_id": _GRID,
    "num_programs": f"{_GRID}, and use `count`",
    "swizzle2d": "the compiler orders the grid, so nest two `T.parallel` loops",
    "constexpr": "use a Python value from outside the kernel, or `T.meta_var(...)` within it",
    "make_block_ptr": _BLOCKS,
    "advance": _BLOCKS,
    "atomic_cas": _NO_OLD_VALUE,
    "atomic_xchg": _NO_OLD_VALUE,
    "device_print": _PRINTS,
    "device_assert": _PRINTS,
    "static_print": "Python's `print` runs as the kernel is defined",
    "debug_barrier": "the compiler places every barrier, so leave it out",
    "math": "its functions are those of `tile` itself, such as `tile.exp2`",
    "extra": "write libdevice's functions with those of `tile`",
    "inline_asm_elementwise": "a kernel also runs on llvm, so use operators and bit casts",
    "PropagateNan": "`maximum` and `minimum` ignore NaN; keep it with `tile.where(x != x, x, y)`",
    "bitonic_merge": "use `tile.sort`",
}
_TENSORS = "`tile.load` takes a tensor and an origin or indices, and `X[i]` reads a scalar"
# By a part of TVM's message.
_HINTS = {
    "'Var' object has no attribute 'stride'": f"there are no pointers; {_TENSORS}",
    "'Var' object has no attribute 'type'": "the dtype of a tensor or a tile is `X.dtype`",
    "load() missing 1 required positional argument": _TENSORS,
    "'Tile' object has no attribute": "`x.to(dtype)` converts; docs/tiles.md lists the methods",
    "Cannot use and / or / not": "for Python's `min` and `max`, write `T.min` and `T.max`",
    "Type annotation required": 'write `X: T.Buffer((M, N), "float16")`, or `n: T.int32`',
}


def with_hint(message: str) -> str:
    """The parser's message, and a remedy if it is one that a habit from Triton leads to."""
    reason = message.partition("\n")[0]
    return message + "".join(f"\nhint: {hint}" for part, hint in _HINTS.items() if part in reason)


def missing(name: str) -> AttributeError:
    remedy = _REMEDIES.get(name, "docs/tiles.md lists what there is")
    return AttributeError(f"`tile` has no `{name}`: {remedy}")


def cdiv(x: Any, div: Any) -> Any:
    """Divide, rounding up. Python's integers give one, and scalars a scalar."""
    if isinstance(x, Tile) or isinstance(div, Tile):
        return maths.integral(maths.quotient, maths.subtract(add(x, div), 1), div)
    return -(-x // div) if isinstance(x, int) and isinstance(div, int) else tirx.ceildiv(x, div)


def loop_range(start: Any, end: Any = None, step: Any = None, **hints: Any) -> Any:
    """A loop like Python's `range`. Hints such as `num_stages` are left to the plan."""
    return T.serial(start, end, step=step)


def unchanged[Value](input: Value, values: object) -> Value:
    """A hint about alignment, which the compiler works out for itself."""
    return input


def assume(cond: object) -> None:
    """A hint that changes nothing."""


def static_assert(cond: object, msg: str = "") -> None:
    if not isinstance(cond, bool):
        refuse(f"a static assertion needs a Python bool, not `{cond}`")
    if not cond:
        refuse(f"a static assertion failed: {msg}".rstrip(": "))


def _atomic(
    reduce: str,
    target: Source,
    origin: Any,
    val: Operand,
    mask: Operand | None = None,
    sem: str | None = None,
    scope: str | None = None,
) -> object:
    """`store` with `reduce`. It is relaxed and of the whole GPU, since no work item reads it."""
    store(target, origin, val, mask=mask, reduce=reduce)
    return NO_RESULT


atomic_add, atomic_max, atomic_min, atomic_and, atomic_or, atomic_xor = (
    partial(_atomic, reduce) for reduce in ("add", "max", "min", "and", "or", "xor")
)
