"""Says how to run a kernel, to a user who calls its `PrimFunc` as Triton's are called."""

from collections.abc import Callable
from typing import Any

from tvm import tirx

from ..compat.parser import patch_functions

_REMEDY = (
    'Build it with `kernel = tvm.compile(func, "cuda", tir_pipeline="tvm_tirx")`, and call '
    "`kernel(*tensors)`."
)


def install() -> None:
    patch_functions(_call, _subscript)


def _call(original: Callable[..., Any], func: tirx.PrimFunc, *args: Any, **options: Any) -> Any:
    if any(hasattr(type(x), "__dlpack__") for x in (*args, *options.values())):
        raise TypeError(f"A PrimFunc is source code, and cannot run on tensors. {_REMEDY}")
    return original(func, *args, **options)


def _subscript(original: Callable[..., Any], func: tirx.PrimFunc, grid: object) -> Any:
    raise TypeError(f"A PrimFunc takes no `[grid]`: its `T.parallel` loops are the grid. {_REMEDY}")
