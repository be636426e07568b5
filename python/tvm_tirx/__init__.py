"""Compiles plain TVMScript into TMA and tensor-core kernels for Hopper and Blackwell."""

import importlib
import os
from typing import Any

# A module is loaded when one of its names is first used, which keeps `import tvm` quick.
_NAMES = {
    "backend.cuda": ["mma"],
    "backend.cuda.hardware": ["SmemLayoutAtom"],
    "backend.cuda.op": [
        "TCGen05InstrDescriptorAttrs",
        "TCGen05InstrDescriptorBlockScaledAttrs",
        "TensorMapEncodeIm2ColAttr",
        "TensorMapEncodeTiledAttr",
        "decode_instr_descriptor",
    ],
    "backend.cuda.runtime": ["set_allocator"],
    "deployment": ["export"],
    "descriptors": ["TensorDescriptor", "TensorDescriptorIm2Col"],
    "driver.compiler": ["candidate_plans"],
    "driver.pipeline": ["lower"],
    "errors": ["DescriptorError", "ProtocolError", "ScheduleError"],
    "plan": ["Plan"],
    "report": ["explain"],
    "schedule": ["Schedule", "define_function", "define_scalar", "define_tensor"],
    "simulation": ["simulate"],
    "tuning": ["RecordError", "TuningRecord", "autotune", "tune"],
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = [*_MODULES, "formats", "tile", "workloads"]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    if name in (*__all__, "torch"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


def _autoload() -> None:
    """TVM's `tvm.backends` hook. Importing this package registers everything, so it is empty.

    It precedes the imports because they load TVM, which looks it up before they finish.
    """


if os.environ.get("TVM_USE_RUNTIME_LIB") != "1":  # TVM's own switch for running with no compiler
    importlib.import_module("tvm.backend.loader").load("cuda")  # even if autoloading is off
    importlib.import_module(f"{__name__}.registration").register()
importlib.import_module(f"{__name__}.backend.cuda.runtime").load()
