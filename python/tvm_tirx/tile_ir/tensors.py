"""Tensors in global memory: where their elements lie, and what TMA needs of them."""

from collections.abc import Sequence
from functools import reduce
from math import gcd, lcm

import tvm_ffi
from tvm import ir, sym, tirx

from ..backend.cuda.hardware import TMA
from ..ir import collect, constant, proves, simplify

FP4 = "float4_e2m1fn"
LINE_BYTES = 128  # of L2
SECTOR_BYTES = 32  # the least part of a line that L2 moves
MAX_EXTENT = 2**31 - 2**16  # TMA takes 32-bit coordinates, and a tile may overhang


def strides(tensor: tirx.Buffer) -> list[ir.Expr]:
    """Strides in elements, as int64, whether declared or implied by the shape."""
    if tensor.strides:
        return [constant(stride, "int64") for stride in tensor.strides]
    steps = [constant(1, "int64")]
    for extent in reversed(tensor.shape[1:]):
        steps.insert(0, steps[0] * constant(extent, "int64"))
    return steps[: len(tensor.shape)]


def row_alignment(tensor: tirx.Buffer) -> int:
    """That of its rows' starts in bytes, up to a line of L2. A symbolic pitch counts as aligned."""
    pitches = (x.value for x in strides(tensor)[-2:-1] if isinstance(x, tirx.IntImm))
    return gcd(LINE_BYTES, *(pitch * tensor.dtype.bits // 8 for pitch in pitches))


def element_offset(tensor: tirx.Buffer, indices: Sequence[ir.Expr | int]) -> ir.Expr:
    """Where an element lies from the start of the tensor's data, as int64."""
    terms = (constant(i, "int64") * step for i, step in zip(indices, strides(tensor), strict=True))
    return sum(terms, constant(tensor.elem_offset, "int64"))


def span(tensor: tirx.Buffer) -> ir.Expr:
    """Elements from the start of the data to just past the last one of a non-empty tensor."""
    reversed_axes = (proves(tirx.Not(_may_ascend(step))) for step in strides(tensor))
    last = [0 if x else extent - 1 for extent, x in zip(tensor.shape, reversed_axes, strict=True)]
    return simplify(element_offset(tensor, last) + 1)


def has_elements(tensor: tirx.Buffer) -> ir.Expr:
    return simplify(all_of([extent > 0 for extent in tensor.shape]))


def tma_conditions(tensor: tirx.Buffer, written: bool, padded: bool = False) -> dict[str, ir.Expr]:
    """What TMA needs of a tensor, by the words for a breach. `padded` widens values to a byte."""
    size = TMA.alignment(padded)
    unit = lcm(size * 8, tensor.dtype.bits) // tensor.dtype.bits
    *outer, inner = strides(tensor)
    conditions = {
        "neither of its matrix axes has a stride of 1": inner == 1,
        f"it does not start on a multiple of {size} bytes": tensor.elem_offset % unit == 0,
        f"its strides are not non-negative multiples of {size} bytes": all_of(
            [tirx.all(step % unit == 0, ascends) for step, ascends in _ascents(tensor, outer)]
        ),
    }
    if written:
        # A TMA store runs on to the next 16 bytes, over whatever lies beside the tensor.
        conditions["its rows do not end on a multiple of 16 bytes"] = tensor.shape[-1] % unit == 0
    elif tensor.dtype.bits < 8:
        values = TMA.padded_row_values if padded else 2
        conditions[f"its rows are not a multiple of {values} values"] = (
            tensor.shape[-1] % values == 0
        )
    return {breach: simplify(tirx.convert(holds)) for breach, holds in conditions.items()}


def may_exceed_int32(index: ir.Expr) -> bool:
    """Whether it comes from a 64-bit value, rather than from narrower ones that were widened."""
    leaves = filter(ir.is_prim_expr, collect([index], (ir.Var, ir.TensorLoad)))
    return any(leaf.ty.dtype.bits == 64 for leaf in leaves)


def saturated(index: ir.Expr) -> ir.Expr:
    """An int32 cast of an origin, such that one far beyond a tensor does not wrap round into it."""
    is_wide = isinstance(index, tirx.Cast) and may_exceed_int32(index.value)
    return clamped(index.value) if is_wide else index


def clamped(wide: ir.Expr) -> ir.Expr:
    """An index as an int32 that is beyond a tensor's edges if the index is."""
    if wide.ty.dtype.bits <= 32:
        return constant(wide)
    least = 0 if str(wide.ty).startswith("uint") else -MAX_EXTENT
    low, high = (constant(limit, wide.ty.dtype) for limit in (least, MAX_EXTENT))
    return constant(tirx.min(tirx.max(wide, low), high))


def tile_count(extent: ir.Expr, size: int) -> ir.Expr:
    return simplify(constant(tirx.ceildiv(extent, size)))


def all_of(conditions: Sequence[ir.Expr]) -> ir.Expr:
    distinct = {tvm_ffi.StructuralKey(condition): condition for condition in conditions}
    return reduce(tirx.all, distinct.values(), tirx.const(True, "bool"))


def _ascents(tensor: tirx.Buffer, steps: list[ir.Expr]) -> list[tuple[ir.Expr, ir.Expr]]:
    """Each step with `_may_ascend`, decided if it follows from no size being negative."""
    analyzer, pairs = sym.Analyzer(), [(step, _may_ascend(step)) for step in steps]
    with analyzer.constraint_scope(all_of([simplify(size >= 0) for size in tensor.shape])):
        return [(step, tirx.const(True) if analyzer.can_prove(x) else x) for step, x in pairs]


def _may_ascend(step: ir.Expr) -> ir.Expr:
    """False for reversed rows. Their step is 0 if they are empty, which would make a size 0."""
    match simplify(step):
        case tirx.Mul(b=tirx.IntImm() as factor) if factor.value < 0:
            return tirx.const(False)
    return step >= 0
