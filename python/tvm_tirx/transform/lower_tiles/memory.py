"""Ordinary loads and stores of global and shared memory."""

from collections.abc import Sequence

import tvm_ffi
from tvm import ir, tirx

from ...ir import Code, constant, ptx, when
from ...tile import tensors
from ...tile.ops import is_tile
from ..kernel import Kernel


class GlobalMemory:
    """Element accesses, checked against the tensor's edges and with offsets in 64 bits."""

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
            element = self._flat_view(load.source)[
                tensors.element_offset(load.source, load.indices)
            ]
            zero = tirx.const(0, load.source.dtype)
            return tirx.if_then_else(_inside(load.source, load.indices), element, zero)

        return tvm_ffi.structural_map(value, (ir.TensorLoad, read))

    def write(self, tensor: tirx.Buffer, indices: Sequence[ir.Expr], value: ir.Expr) -> Code:
        offset = tensors.element_offset(tensor, indices)
        store = tirx.BufferStore(self._flat_view(tensor), value.astype(tensor.dtype), [offset])
        return when(_inside(tensor, indices), store)

    def _flat_view(self, tensor: tirx.Buffer) -> tirx.Buffer:
        if tensor not in self._flat:
            flat = tirx.decl_buffer(
                (tensors.span(tensor),), tensor.dtype, f"{tensor.name}_flat", layout=None
            )
            self._flat[tensor] = tirx.DeclBuffer(flat, data=self.data(tensor))
        return self._flat[tensor].buffer


def _inside(tensor: tirx.Buffer, indices: Sequence[ir.Expr]) -> ir.Expr:
    bounds = zip(indices, tensor.shape, strict=True)
    return tensors.all_of([tirx.all(index >= 0, index < extent) for index, extent in bounds])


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
