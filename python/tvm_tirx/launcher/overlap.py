"""Conditions, checked at each call, that an output shares memory with no other tensor."""

from collections.abc import Iterator, Sequence
from itertools import combinations

from tvm import ir, tirx

from ..arithmetic.sealed import sealed
from ..ir import Code, constant, proves
from ..ir.host_queries import Address, require
from ..tile_ir import tensors


def outputs_apart(outputs: Sequence[tirx.Buffer]) -> Iterator[Code]:
    for output in (output for output in outputs if output.strides):
        yield require(_distinct_elements(output), f"The output {output.name} overlaps itself.")
    for first, second in combinations(outputs, 2):
        yield require(_apart(first, second), f"The outputs {first.name} and {second.name} overlap.")


def inputs_apart(
    output: tirx.Buffer, source: tirx.Buffer, may_be_same: bool = False, remedy: str = ""
) -> Code:
    """Check that the two do not overlap, or with `may_be_same` that they are one tensor."""
    allowed = _apart(output, source)
    if may_be_same:
        same_start = tirx.EQ(Address(output.data).call(), Address(source.data).call())
        allowed = tirx.any(allowed, tirx.all(same_start, same_layout(output, source)))
    return require(
        allowed,
        f"The output {output.name} overlaps the operand {source.name}, which would be "
        f"overwritten while it is still being read. Pass a separate output.{remedy}",
    )


def same_layout(first: tirx.Buffer, second: tirx.Buffer) -> ir.Expr:
    """Whether equal indices mean equal offsets from the start of the data."""
    if (len(first.shape), first.dtype.bits) != (len(second.shape), second.dtype.bits):
        return tirx.const(False, "bool")
    start = tirx.EQ(*(constant(tensor.elem_offset, "int64") for tensor in (first, second)))
    axes = zip(first.shape, tensors.strides(first), tensors.strides(second), strict=True)
    return tensors.all_of([start, *(tirx.any(tirx.EQ(a, b), n <= 1) for n, a, b in axes)])


def _apart(first: tirx.Buffer, second: tirx.Buffer) -> ir.Expr:
    (a, a_end), (b, b_end) = _address_range(first), _address_range(second)
    reasons = [a_end <= b, b_end <= a, *(extent == 0 for extent in (*first.shape, *second.shape))]
    strided = first if first.strides else second
    steps = [x for x in tensors.strides(strided) if strided.strides and not proves(x == 1)]
    periods = (tirx.max(tirx.abs(step) * strided.dtype.bits, 8) for step in steps)
    return tirx.any(*reasons, *(_interleave(first, second, period) for period in periods))


def _interleave(first: tirx.Buffer, second: tirx.Buffer, period: ir.Expr) -> ir.Expr:
    """Whether each keeps to its own part of every `period` of bits, as views of one tensor may."""

    def within(x: ir.Expr) -> ir.Expr:
        if isinstance(x, tirx.IntImm) and isinstance(period, tirx.IntImm):
            return x % period
        return sealed(tirx.FloorMod, "int64", x, period)  # TVM takes minutes over the signs.

    def length(tensor: tirx.Buffer) -> ir.Expr:
        bits, axes = tensor.dtype.bits, zip(tensor.shape, tensors.strides(tensor), strict=True)
        return sum(
            ((extent - 1) * within(step * bits) for extent, step in axes), constant(bits, "int64")
        )

    addresses = Address(second.data).call() - Address(first.data).call()
    gap = within(addresses * 8 + _offset_bits(second) - _offset_bits(first))
    return tirx.all(length(first) <= gap, gap + length(second) <= period)


def _offset_bits(tensor: tirx.Buffer) -> ir.Expr:
    return constant(tensor.elem_offset, "int64") * tensor.dtype.bits


def _address_range(tensor: tirx.Buffer) -> tuple[ir.Expr, ir.Expr]:
    """A tensor's first byte and the one after its last."""
    first = last = _offset_bits(tensor)
    for extent, step in zip(tensor.shape, tensors.strides(tensor), strict=True):
        reach = (extent - 1) * step * tensor.dtype.bits
        if tensor.strides:
            first, last = first + tirx.min(reach, 0), last + tirx.max(reach, 0)
        else:
            last += reach
    start = Address(tensor.data).call()
    return start + first // 8, start + (last + tensor.dtype.bits + 7) // 8


def _distinct_elements(tensor: tirx.Buffer) -> ir.Expr:
    """Whether each axis steps over all that the axes with no larger strides reach."""
    axes = list(zip(tensor.shape, map(tirx.abs, tensors.strides(tensor)), strict=True))
    nested = []
    for axis, (extent, step) in enumerate(axes):
        others = axes[:axis] + axes[axis + 1 :]
        reaches = (tirx.Select(s <= step, (n - 1) * s, constant(0, "int64")) for n, s in others)
        nested.append(tirx.any(extent <= 1, step > sum(reaches)))
    return tirx.any(tensors.all_of(nested), tirx.Not(tensors.has_elements(tensor)))
