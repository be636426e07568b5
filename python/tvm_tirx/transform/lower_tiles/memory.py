"""Ordinary loads and stores of global and shared memory."""

from collections.abc import Sequence

import tvm_ffi
from tvm import ir, tirx

from ...ir import Code, constant, ptx, when
from ...tile import tensors
from ...tile.ops import is_tile
from ..kernel import Kernel


class GlobalMemory:
    """Element accesses, checked against the tensor's edges."""

    def __init__(self, kernel: Kernel) -> None:
        self._data = {s.buffer: s.data for s in kernel.host if isinstance(s, tirx.DeclBuffer)}
        self._flat: dict[tirx.Buffer, tirx.DeclBuffer] = {}

    @property
    def declarations(self) -> list[tirx.Stmt]:
        return list(self._flat.values())

    def data(self, tensor: tirx.Buffer) -> ir.Expr:
        return self._data.get(tensor, tensor.data)

    def read_all(self, value: ir.Expr) -> ir.Expr:
        """`value`, with zero for each element that it reads outside a tensor."""

        def read(load: ir.TensorLoad) -> ir.Expr:
            if is_tile(load.source) or load.source.scope() != "global":
                return load
            inside, offset = _locate(load.source, load.indices)
            element, zero = self._flat_view(load.source)[offset], tirx.const(0, load.source.dtype)
            return tirx.if_then_else(inside, element, zero)

        return tvm_ffi.structural_map(value, (ir.TensorLoad, read))

    def write(self, tensor: tirx.Buffer, indices: Sequence[ir.Expr], value: ir.Expr) -> Code:
        inside, offset = _locate(tensor, indices)
        store = tirx.BufferStore(self._flat_view(tensor), value.astype(tensor.dtype), [offset])
        return when(inside, store)

    def _flat_view(self, tensor: tirx.Buffer) -> tirx.Buffer:
        if tensor not in self._flat:
            flat = tirx.decl_buffer(
                (tensors.span(tensor),), tensor.dtype, f"{tensor.name}_flat", layout=None
            )
            self._flat[tensor] = tirx.DeclBuffer(flat, data=self.data(tensor))
        return self._flat[tensor].buffer


def _locate(tensor: tirx.Buffer, indices: Sequence[ir.Expr]) -> tuple[ir.Expr, ir.Expr]:
    """Whether an element exists, and its offset: in 32 bits if the whole tensor allows it."""
    offset, extents = tensors.element_offset(tensor, indices), tensor.shape
    if all(_fits_int32(size) for size in (tensors.span(tensor), *extents)):
        indices, extents = [constant(i) for i in indices], [constant(size) for size in extents]
        terms = zip(indices, map(constant, tensors.strides(tensor)), strict=True)
        offset = sum((index * stride for index, stride in terms), constant(tensor.elem_offset))
    bounds = [tirx.all(i >= 0, i < size) for i, size in zip(indices, extents, strict=True)]
    return tensors.all_of(bounds), offset


def _fits_int32(size: ir.Expr) -> bool:
    return isinstance(size, tirx.IntImm) and size.value < 2**31


def as_bits(value: ir.Expr) -> ir.Expr:
    """The bits of an 8-, 16- or 32-bit value, in a uint32."""
    return tirx.reinterpret(f"uint{value.ty.dtype.bits}", value).astype("uint32")


def pack(values: Sequence[ir.Expr]) -> ir.Expr:
    """One 32-bit word of narrower values, the first in its lowest bits."""
    word = as_bits(values[0])
    for place, value in enumerate(values[1:], 1):
        word |= as_bits(value) << constant(place * 32 // len(values), "uint32")
    return word


def store_shared(address: ir.Expr, words: Sequence[ir.Expr]) -> Code:
    vector = f".v{len(words)}" if len(words) > 1 else ""
    return ptx(f"st.shared{vector}.b32", address, *words)
