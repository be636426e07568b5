"""Loads the Rust library, which owns the hardware's rules and the run-time functions."""

import functools
from pathlib import Path
from typing import Any

import tvm_ffi

import tvm_tirx.errors  # noqa: F401  Rust raises DescriptorError by its registered name.

LIBRARY_PATH = Path(__file__).parents[2] / "_native" / "lib_native.so"

if not LIBRARY_PATH.exists():
    raise ImportError(f"{LIBRARY_PATH} is missing; build it with `pip install -e .`")

library = tvm_ffi.load_module(str(LIBRARY_PATH))
library.register_runtime()


def call(name: str, *arguments: Any) -> Any:
    """Calls the function that Rust registered as `tvm_tirx.<name>`."""
    return function(name)(*arguments)


@functools.cache
def function(name: str) -> tvm_ffi.Function:
    register_compiler()
    return tvm_ffi.get_global_func(f"tvm_tirx.{name}")


def register_compiler() -> None:
    """Registers the attrs and the hardware queries. Unlike the run time, they need TVM."""
    import tvm  # noqa: F401

    library.register_compiler()
