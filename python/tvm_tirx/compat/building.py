"""Patches TVM's builds where a pipeline has no hook: at a build, and at its CUDA source."""

import threading
from collections.abc import Callable
from functools import wraps
from typing import Any

import tvm
import tvm_ffi
from tvm import IRModule, tirx

from ..backend.cuda import nvrtc

_COMPILER = "tvm_callback_cuda_compile"
_EDITOR = "tvm_callback_cuda_postproc"
_editing = threading.Lock()


def patch_build(
    name: str, ours: Callable[[Any, Any], tvm.runtime.Module], failed: Callable[[Any, Any], None]
) -> None:
    """Has `tirx.build` call `ours(mod, target)` for the pipeline of that name alone.

    When another pipeline raises, `failed(mod, pipeline)` may raise a better error.
    """
    build = tirx.build

    @wraps(build)
    def patched(mod: Any, target: Any = None, pipeline: Any = "default") -> tvm.runtime.Module:
        if pipeline == name:
            return ours(mod, target)
        try:
            return build(mod, target, pipeline)
        except Exception:
            failed(mod, pipeline)
            raise

    tirx.build = patched


def patch_cuda_compiler() -> None:
    """Sends the source that we have marked to our NVRTC, and all other to the callback in place."""
    previous = tvm_ffi.get_global_func(_COMPILER)

    def compile_source(source: str) -> Any:
        is_ours = nvrtc.is_claimed(source)
        return nvrtc.compile_cuda(source, in_parallel=True).cubin if is_ours else previous(source)

    tvm_ffi.register_global_func(_COMPILER, compile_source, override=True)


def is_source_edited() -> bool:
    """Whether the user has a callback that changes CUDA source."""
    with _editing:
        return tvm_ffi.get_global_func(_EDITOR, allow_missing=True) is not None


def module_with_source(hollow: IRModule, source: str) -> tvm.runtime.Module:
    """Build a CUDA module from `hollow`, whose kernels are empty, with `source` as its code."""
    target, ours = next(iter(hollow.functions.values())).attrs["target"], threading.get_ident()

    def edit(generated: str, *_: object) -> str:
        return source if threading.get_ident() == ours else generated

    with _editing:
        tvm_ffi.register_global_func(_EDITOR, edit)
        try:
            return tvm.get_global_func("target.build.cuda")(hollow, target)
        finally:
            tvm_ffi.remove_global_func(_EDITOR)
