"""Per-thread loads and stores of global and shared memory, and moves of bits between lanes."""

from collections.abc import Sequence
from functools import partial

import tvm_ffi
from tvm import ir, tirx

from ...errors import ScheduleError
from ...ir import collect, variables
from ...ir.build import Code, constant, local, ptx, ptx_result, shared, when
from ...tile_ir import tensors
from ...tile_ir.ops import Elementwise, is_tile
from ...tile_ir.program import READ_WITHIN
from ..channels import held_offset
from ..kernel import Kernel
from ..layouts import SharedLayout

_WIDE_UNSIGNED = "uint32", "uint64"  # A `reinterpret` marks what is read as data, not an index.
_FEW_READS = 4
PAIR_TYPES = {"float16": "f16x2", "bfloat16": "bf16x2"}
_INTEGERS = {"int32": "s32", "uint32": "u32", "int64": "s64", "uint64": "u64"}
_SUMS = {"float16": "noftz.f16", "bfloat16": "noftz.bf16", "float32": "f32", "float64": "f64"}


class GlobalMemory:
    """Lowers accesses to elements of tensors, with bounds checks, through flat views."""

    def __init__(self, kernel: Kernel) -> None:
        self._data = {s.buffer: s.data for s in kernel.host if isinstance(s, tirx.DeclBuffer)}
        steps = [op.value for op in kernel.ops if isinstance(op, Elementwise)]
        self._read = {x.source for x in collect(steps, ir.TensorLoad) if not is_tile(x.source)}
        self._within = set(map(str, kernel.func.attrs.get(READ_WITHIN, ())))
        self._flat: dict[tirx.Buffer, tirx.DeclBuffer] = {}

    @property
    def declarations(self) -> list[tirx.Stmt]:
        return list(self._flat.values())

    def data(self, tensor: tirx.Buffer) -> ir.Expr:
        return self._data.get(tensor, tensor.data)

    def is_read(self, tensor: tirx.Buffer) -> bool:
        """Whether threads read it, under any of its names."""
        return bool(variables([self.data(tensor)]) & variables([*map(self.data, self._read)]))

    def read_all(self, value: ir.Expr) -> ir.Expr:
        """Lower each tensor read in `value`. A read outside its tensor gives zero."""

        def read(load: ir.TensorLoad) -> ir.Expr:
            if is_tile(load.source) or load.source.scope() != "global":
                return load
            # A check repeats its index, so gathers by gathers would grow with each level.
            is_nested = any(len(collect([x], ir.TensorLoad)) > _FEW_READS for x in load.indices)
            checked = partial(self._checked_read, load.source)
            return shared(checked, *load.indices) if is_nested else checked(*load.indices)

        return tvm_ffi.structural_map(value, (ir.TensorLoad, read))

    def _checked_read(self, tensor: tirx.Buffer, *indices: ir.Expr) -> ir.Expr:
        inside, offset = _locate(tensor, indices)
        element, zero = self._flat_view(tensor)[offset], tirx.const(0, tensor.dtype)
        return element if tensor.name in self._within else tirx.if_then_else(inside, element, zero)

    def read_bits(self, register: ir.TensorLoad, element: ir.TensorLoad) -> Code:
        """Load an element's bits, or zero if outside, with no branch so that loads overlap."""
        indices = [*map(self.read_all, element.indices)]
        inside, offset = _locate(element.source, indices)
        address = self._flat_view(element.source).ptr_to([offset])
        zero = tirx.BufferStore(register.source, tirx.const(0, register.ty), register.indices)
        load = f"ld.global.b{element.source.dtype.bits}"
        return zero, ptx(load, register, address, pred=inside, preserve_dst=True)

    def pointer(self, element: ir.TensorLoad) -> ir.Expr:
        return self.address(element.source, self.offset(element))

    def offset(self, element: ir.TensorLoad) -> ir.Expr:
        return _locate(element.source, element.indices)[1]

    def address(self, tensor: tirx.Buffer, offset: ir.Expr) -> ir.Expr:
        """Of the element so many from the start of the tensor's data."""
        return self._flat_view(tensor).ptr_to([offset])

    def write(
        self, tensor: tirx.Buffer, indices: Sequence[ir.Expr], value: ir.Expr, reduce: str = ""
    ) -> Code:
        inside, offset = _locate(tensor, indices)
        flat, value = self._flat_view(tensor), value.astype(tensor.dtype)
        if reduce:
            return when(inside, _reduce_globally(flat.ptr_to([offset]), value, reduce))
        return when(inside, tirx.BufferStore(flat, value, [offset]))

    def _flat_view(self, tensor: tirx.Buffer) -> tirx.Buffer:
        if tensor not in self._flat:
            shape = (tensors.span(tensor),)
            flat = tirx.decl_buffer(shape, tensor.dtype, f"{tensor.name}_flat", layout=None)
            self._flat[tensor] = tirx.DeclBuffer(flat, data=self.data(tensor))
        return self._flat[tensor].buffer


def _reduce_globally(address: ir.Expr, value: ir.Expr, combine: str) -> Code:
    """Update one element atomically (PTX ISA, "red")."""
    dtype, bits = str(value.ty.dtype), value.ty.dtype.bits
    signed, unsigned = (tirx.reinterpret(f"{kind}{bits}", value) for kind in ("int", "uint"))

    def red(operation: str, operand: ir.Expr) -> Code:
        return ptx(f"red.relaxed.gpu.global.{operation}", address, operand)

    if dtype in _INTEGERS and combine in ("min", "max"):
        return red(f"{combine}.{_INTEGERS[dtype]}", value)
    if dtype in _INTEGERS:
        return red(f"{combine}.{'u' if combine == 'add' else 'b'}{bits}", unsigned)
    if dtype in _SUMS and combine == "add":
        return red(f"add.{_SUMS[dtype]}", unsigned if bits == 16 else value)
    if dtype in _SUMS and bits >= 32 and combine in ("min", "max"):
        # As bits, positive floats sort like signed integers, and negative ones in reverse.
        opposite = "max" if combine == "min" else "min"
        return when(
            signed >= 0, red(f"{combine}.s{bits}", signed), red(f"{opposite}.u{bits}", unsigned)
        )
    raise ScheduleError(
        f"threads cannot store {dtype} with reduce={combine!r}; use a 32-bit tensor, or an aligned "
        f"tile with no mask, which TMA stores"
    )


def _locate(tensor: tirx.Buffer, indices: Sequence[ir.Expr]) -> tuple[ir.Expr, ir.Expr]:
    """Whether an element is in bounds, and its offset, in int32 if the whole tensor fits."""
    offset, extents = tensors.element_offset(tensor, indices), tensor.shape
    sizes = tensors.span(tensor), *extents
    fits = all(isinstance(size, tirx.IntImm) and size.value < 2**31 for size in sizes)
    if fits and not any(map(tensors.may_exceed_int32, indices)):
        indices, extents = [constant(i) for i in indices], [constant(size) for size in extents]
        terms = zip(indices, map(constant, tensors.strides(tensor)), strict=True)
        offset = sum((index * stride for index, stride in terms), constant(tensor.elem_offset))
    bounds = [tirx.all(i >= 0, i < size) for i, size in zip(indices, extents, strict=True)]
    return tensors.all_of(bounds), offset


def bits_of(value: ir.Expr) -> ir.Expr:
    """The value as an unsigned integer of its own width."""
    value = value.astype("uint8") if str(value.ty.dtype) == "bool" else value
    return tirx.reinterpret(f"uint{value.ty.dtype.bits}", value)


def from_bits(bits: ir.Expr, dtype: tvm_ffi.dtype) -> ir.Expr:
    """The reverse of `bits_of`."""
    if str(dtype) in _WIDE_UNSIGNED:
        bits = tirx.reinterpret(f"int{dtype.bits}", bits)
    return bits != 0 if str(dtype) == "bool" else tirx.reinterpret(dtype, bits)


def as_bits(value: ir.Expr) -> ir.Expr:
    """The bits of an 8-, 16- or 32-bit value, in a uint32."""
    return bits_of(value).astype("uint32")


def pack(values: Sequence[ir.Expr]) -> ir.Expr:
    """Pack narrow values into one 32-bit word, the first in its lowest bits."""
    word = as_bits(values[0])
    for place, value in enumerate(values[1:], 1):
        word |= as_bits(value) << constant(place * 32 // len(values), "uint32")
    return word


def shared_element(
    kernel: Kernel, tile: tirx.Buffer, row: ir.Expr, column: ir.Expr, filling: bool
) -> ir.Expr:
    """The address of an element, in the slot of `tile` that the filler or the drainer holds."""
    layout = SharedLayout.of(kernel.allocations[tile])
    within = (layout.factored_offset if kernel.is_crowded else layout.swizzled_offset)(row, column)
    return kernel.shared_address(held_offset(kernel, tile, filling) + within)


def store_shared(address: ir.Expr, words: Sequence[ir.Expr]) -> Code:
    vector = f".v{len(words)}" if len(words) > 1 else ""
    kind = "f32" if words[0].ty.dtype == "float32" else "b32"
    return ptx(f"st.shared{vector}.{kind}", address, *words)


def pack_pair(word: ir.TensorLoad, low: ir.Expr, high: ir.Expr, dtype: str) -> Code:
    """Set `word` to two values, rounded to a 16-bit float."""
    if low.ty.dtype == dtype:
        return tirx.BufferStore(word.source, pack([low, high]), word.indices)
    convert = f"cvt.rn.{PAIR_TYPES[str(dtype)]}.f32"
    return ptx(convert, word, high.astype("float32"), low.astype("float32"))


def halves_of(word: ir.Expr, dtype: str) -> list[ir.Expr]:
    """The two 16-bit values in a word, the lower first."""
    halves = (word >> constant(shift, "uint32") for shift in (0, 16))
    return [tirx.reinterpret(dtype, half.astype("uint16")) for half in halves]


def read_shared(address: ir.Expr, dtype: tvm_ffi.dtype) -> tuple[Code, ir.Expr]:
    """Code that loads one element, and its value."""
    bits = max(dtype.bits, 8)
    load, word = ptx_result("element", f"uint{bits}", f"ld.shared.b{bits}", address)
    return load, from_bits(word, dtype)


def write_shared(address: ir.Expr, value: ir.Expr) -> Code:
    return ptx(f"st.shared.b{value.ty.dtype.bits}", address, bits_of(value))


def from_lane(
    value: ir.Expr, mode: str, lane: ir.Expr | int, among: int = 32
) -> tuple[Code, ir.Expr]:
    """Fetch `value` from another lane in a group of `among`: the shuffle, and its result."""
    dtype = value.ty.dtype
    if dtype.bits < 32:
        shuffle, word = from_lane(as_bits(value), mode, lane, among)
        return shuffle, from_bits(word.astype(f"uint{dtype.bits}"), dtype)
    bits = bits_of(value)
    words = local("words", "uint32", dtype.bits // 32)
    code: list[Code] = [tirx.AllocBuffer(words)]
    joined, last = constant(0, bits.ty.dtype), 0 if mode == "up" else 31
    for i in range(dtype.bits // 32):
        shift = constant(32 * i, bits.ty.dtype)
        lanes = (constant(number, "uint32") for number in (lane, 32 - among << 8 | last, 2**32 - 1))
        word = constant(bits >> shift, "uint32")
        code.append(ptx(f"shfl_sync.{mode}.b32", words[i], word, *lanes))
        joined |= constant(words[i], bits.ty.dtype) << shift
    return code, from_bits(joined, dtype)
