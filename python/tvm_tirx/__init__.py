"""Compiles plain TVMScript into TMA and tensor-core kernels for Hopper and Blackwell."""

import importlib
import os
from typing import Any

# Each name's module is loaded when the name is first used, which keeps `import tvm` quick.
_MODULES = {
    "DescriptorError": "errors",
    "Plan": "plan",
    "ProtocolError": "errors",
    "RecordError": "tuning",
    "Schedule": "schedule",
    "ScheduleError": "errors",
    "SmemLayoutAtom": "backend.cuda.hardware",
    "TCGen05InstrDescriptorAttrs": "backend.cuda.op",
    "TCGen05InstrDescriptorBlockScaledAttrs": "backend.cuda.op",
    "TensorDescriptor": "descriptors",
    "TensorDescriptorIm2Col": "descriptors",
    "TensorMapEncodeIm2ColAttr": "backend.cuda.op",
    "TensorMapEncodeTiledAttr": "backend.cuda.op",
    "TuningRecord": "tuning",
    "candidate_plans": "driver.compiler",
    "decode_instr_descriptor": "backend.cuda.op",
    "define_function": "schedule",
    "define_scalar": "schedule",
    "define_tensor": "schedule",
    "explain": "report",
    "export": "deployment",
    "lower": "driver.pipeline",
    "mma": "backend.cuda",
    "set_allocator": "backend.cuda.scratch",
    "simulate": "simulation",
    "tune": "tuning",
}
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


if os.environ.get("TVM_USE_RUNTIME_LIB") == "1":  # TVM's own switch for running with no compiler
    import tvm_tirx.backend.cuda.native
    import tvm_tirx.backend.cuda.runtime
else:
    importlib.import_module("tvm.backend.loader").load("cuda")  # even if autoloading is off
    import tvm_tirx.backend.cuda.runtime
    import tvm_tirx.registration

    tvm_tirx.registration.register()
tvm_tirx.backend.cuda.runtime.load()
