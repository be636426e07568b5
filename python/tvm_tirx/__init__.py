"""Compiles plain TVMScript into TMA and tensor-core kernels for Hopper and Blackwell."""


def _autoload() -> None:
    """TVM's `tvm.backends` hook. Importing this package registers everything, so it is empty.

    It precedes the imports because they load TVM, which looks it up before they finish.
    """


from tvm_tirx.backend.cuda.op import (  # noqa: E402
    TCGen05InstrDescriptorAttrs,
    TCGen05InstrDescriptorBlockScaledAttrs,
    TensorMapEncodeIm2ColAttr,
    TensorMapEncodeTiledAttr,
)
from tvm_tirx.errors import DescriptorError, ScheduleError  # noqa: E402

__all__ = [
    "DescriptorError",
    "ScheduleError",
    "TCGen05InstrDescriptorAttrs",
    "TCGen05InstrDescriptorBlockScaledAttrs",
    "TensorMapEncodeIm2ColAttr",
    "TensorMapEncodeTiledAttr",
]
