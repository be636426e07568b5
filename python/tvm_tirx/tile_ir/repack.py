"""Repacks: copies of an operand that a launcher makes ahead of a kernel, for TMA to load."""

from tvm import ir, tirx

from ..backend.cuda.hardware import TMA
from ..ir import Operation, constant, simplify
from .tensors import LINE_BYTES

REPACK = "repack"  # as a load's `copy`


class Repack(Operation):
    """Fill `copies` from `source`. One has its values, and three have its bfloat16 parts.

    It stands among a tile program's views.
    """

    source: tirx.Buffer
    copies: tuple[tirx.Buffer, ...]


def repacked(tensor: tirx.Buffer, dtype: str = "") -> tirx.Buffer:
    """A new tensor of that shape, whose rows start on lines of L2, or if short on 16 bytes."""
    dtype, (*outer, columns) = dtype or str(tensor.dtype), tensor.shape
    bits = tirx.const(0, dtype).ty.dtype.bits
    unit = row_alignment_bytes(columns, bits) * 8 // bits
    steps = [constant(1, "int64"), tirx.ceildiv(constant(columns, "int64"), unit) * unit]
    for extent in reversed(outer[1:]):
        steps.append(steps[-1] * constant(extent, "int64"))
    strides = [simplify(step) for step in reversed(steps)]
    shape = [constant(extent, "int64") for extent in tensor.shape]
    return tirx.decl_buffer(shape, dtype, f"{tensor.name}_repacked", strides=strides, layout=None)


def row_alignment_bytes(columns: ir.Expr, bits: int) -> int:
    is_short = isinstance(columns, tirx.IntImm) and columns.value * bits <= 8 * LINE_BYTES
    return TMA.alignment_bytes if is_short else LINE_BYTES
