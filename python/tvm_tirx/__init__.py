"""Compiles plain TVMScript into TMA and tensor-core kernels for Hopper and Blackwell."""


def _autoload() -> None:
    """TVM's `tvm.backends` hook. Importing this package registers everything, so it is empty.

    It precedes the imports because they load TVM, which looks it up before they finish.
    """


from tvm_tirx.backend.cuda import script as _script  # noqa: E402, F401
from tvm_tirx import pipeline, tile  # noqa: E402
from tvm_tirx.backend.cuda.op import (  # noqa: E402
    TCGen05InstrDescriptorAttrs,
    TCGen05InstrDescriptorBlockScaledAttrs,
    TensorMapEncodeIm2ColAttr,
    TensorMapEncodeTiledAttr,
)
from tvm_tirx.errors import DescriptorError, ScheduleError  # noqa: E402
from tvm_tirx.compiler import candidate_plans  # noqa: E402
from tvm_tirx.explain import explain  # noqa: E402
from tvm_tirx.pipeline import lower  # noqa: E402
from tvm_tirx.planner.plan import Plan  # noqa: E402
from tvm_tirx.simulation import ProtocolError, simulate  # noqa: E402

pipeline.register()

__all__ = [
    "DescriptorError",
    "Plan",
    "ProtocolError",
    "ScheduleError",
    "TCGen05InstrDescriptorAttrs",
    "TCGen05InstrDescriptorBlockScaledAttrs",
    "TensorMapEncodeIm2ColAttr",
    "TensorMapEncodeTiledAttr",
    "candidate_plans",
    "explain",
    "lower",
    "simulate",
    "tile",
]
