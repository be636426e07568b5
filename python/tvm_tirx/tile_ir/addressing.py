"""Which copies TMA can do, and how it cuts a tile into boxes.

A tile lies in shared memory in panels, each one swizzle wide. A box is a run of one panel's rows.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import gcd, prod

from tvm import ir, sym, tirx

from ..backend.cuda import hardware, op
from ..backend.cuda.hardware import TMA
from ..errors import DescriptorError
from ..ir import Operation, simplify
from . import tensors
from .copies import Copy, block_of, steps_of
from .ops import Box, Load, Store, shape, tiles_in

_VECTOR_BITS = 8 * TMA.alignment_bytes


class TensorMap(Operation):
    """The address of a map of `tensor` whose boxes are `rows` by `columns`.

    Attributes:
        swizzle: The driver's number.
        padded: Each value takes a byte in shared memory.
        box: Its `block`, if it has one, is that of one box.
        last: Its boxes have only the rows that are left for the last of them in the tensor.
    """

    result_dtype = "uint64"
    tensor: tirx.Buffer
    rows: int
    columns: int
    swizzle: int
    written: bool
    padded: bool = False
    box: Box = Box()
    cache: int = 0
    last: bool = False

    @property
    def attrs(self) -> op.TensorMapAttrs:
        dtype = self.tensor.dtype
        fields = {
            "descriptor_dtype": "uint8" if dtype.bits == 8 else dtype,
            "rank": len(self.tensor.shape),
            "swizzle": self.swizzle,
            "l2_promotion": hardware.L2_PROMOTION_BYTES.index(self.cache),
            "oob_fill": int(self.box.padding == "nan" and not self.written),
        }
        if dtype.bits == 4:
            fp4 = "16U4_ALIGN16B" if self.padded else "16U4_ALIGN8B"
            fields["force_cu_dtype"] = hardware.TMA_DATA_TYPES.index(fp4)
        elif self.box.round_to_tf32 and not self.written and str(dtype) == "float32":
            fields["force_cu_dtype"] = hardware.TMA_DATA_TYPES.index("TFLOAT32")
        if not self.box.lower_corner:
            return op.TensorMapEncodeTiledAttr(**fields)
        return op.TensorMapEncodeIm2ColAttr(
            **fields,
            lower_corner=self.box.lower_corner[::-1],
            upper_corner=self.box.upper_corner[::-1],
            channels_per_pixel=self.columns,
            pixels_per_column=self.rows,
        )

    @property
    def sizes(self) -> dict[str, list[ir.Expr | int]]:
        """What encoding takes besides the attrs and the address, innermost first."""
        tensor, rank = self.tensor, len(self.tensor.shape)
        steps = self.box.element_strides or (1,) * rank
        block = self.box.block or (*[1] * rank, self.rows, self.columns)[-rank:]
        reach = [min(count * step, TMA.max_box) for count, step in zip(block, steps, strict=True)]
        if self.last:
            reach[-2] = simplify((tensor.shape[-2] - 1) % self.rows + 1)
        strides = [simplify(step * tensor.dtype.bits // 8) for step in tensors.strides(tensor)]
        return {
            "dims": list(tensor.shape)[::-1],
            "strides": strides[-2::-1],
            "box": [] if self.box.lower_corner else [self.columns, *reach[-2::-1]],
            "element_strides": list(steps[::-1]),
        }

    @property
    def box_bytes(self) -> int:
        """As a barrier counts them, with no padding."""
        return int(self.rows * self.columns * self.tensor.dtype.bits // 8)

    @property
    def conditions(self) -> dict[str, ir.Expr]:
        return tensors.tma_conditions(self.tensor, self.written, self.padded)


def panel_bytes(copy: Copy) -> int:
    """The swizzle that the box asks for, or else the widest that divides the tile's rows.

    Without a swizzle, the MMA takes panels of 16 bytes. No panel spans two taps of a window.
    """
    tap = int(copy.tensor.shape[-1]) * shared_bits(copy) // 8 if has_taps(copy) else 0
    if copy.box.swizzle_bytes >= 0:
        return gcd(copy.box.swizzle_bytes or _VECTOR_BITS // 8, tap)
    return gcd(_extents(copy)[1] * shared_bits(copy) // 8, hardware.SWIZZLE_BYTES[-1], tap)


def has_taps(copy: Copy) -> bool:
    return isinstance(copy, Load) and bool(copy.taps)


def row_parts(load: Load, parts: int) -> bool:
    """Whether `parts` CTAs can each fetch an equal run of the tile's rows."""
    return cut(load, _panel_columns(load), shared_bits(load), parts=parts) is not None


def cut(copy: Copy, columns: int, bits: int, swizzle: int = 0, parts: int = 1) -> TensorMap | None:
    """The map with the largest boxes that divide each of `parts` runs of the tile's rows.

    Panels are `columns` wide, at `bits` a value. None means that no box would lie aligned.
    """
    rows, width = _extents(copy)
    for run, box in _boxes(copy):
        issued = TMA.gathered_rows if copy.rows is not None else run
        alone = (issued, columns) == (rows, width)
        aligned = issued * columns * bits // 8 % TMA.shared_alignment_bytes == 0
        if rows % (issued * parts) == 0 and (alone or aligned):
            written, cache = (False, copy.cache) if isinstance(copy, Load) else (True, 0)
            padded = bits > copy.tensor.dtype.bits
            return TensorMap(copy.tensor, run, columns, swizzle, written, padded, box, cache)
    return None


def tma_refusal(copy: Copy, arch: str, analyzer: sym.Analyzer) -> str | None:
    """Why TMA cannot do this copy. What only a launch can tell is left to the launcher."""
    try:
        return next(_refusals(copy, arch, analyzer), None)
    except DescriptorError as error:
        return str(error)


def _boxes(copy: Copy) -> Iterator[tuple[int, Box]]:
    """Each run of rows that one box can hold, the longest first."""
    box, steps = copy.box, steps_of(copy)
    if copy.rows is not None:
        yield 1, replace(box, block=(), element_strides=())
    elif box.lower_corner:
        box = replace(box, block=(), element_strides=(1, *steps[1:-1], 1))
        yield from ((run, box) for run in range(TMA.max_box, 0, -1))
    else:
        *outer, columns = block_of(copy)
        for block in _blocks(outer, steps):
            used = [step if count > 1 else 1 for count, step in zip(block, steps, strict=False)]
            yield prod(block), replace(box, block=(*block, columns), element_strides=(*used, 1))


def _blocks(outer: list[int], steps: tuple[int, ...]) -> Iterator[list[int]]:
    """Rows are consecutive if a block takes part of one axis, and all of those inside it."""
    for axis, extent in enumerate(outer):
        for count in (n for n in range(min(extent, TMA.max_box), 1, -1) if extent % n == 0):
            block = [*[1] * axis, count, *outer[axis + 1 :]]
            if all((n - 1) * step < TMA.max_box for n, step in zip(block, steps, strict=False)):
                yield block
    yield [1] * len(outer)


def _refusals(copy: Copy, arch: str, analyzer: sym.Analyzer) -> Iterator[str]:
    """Only the first counts, so each check may rely on those before it."""
    if isinstance(copy, Store) and copy.indices:
        yield "each element has its own place"
    bits = shared_bits(copy)
    padded = bits > copy.tensor.dtype.bits
    unit = TMA.padded_row_values if padded else _VECTOR_BITS // bits
    if _extents(copy)[1] % unit or _extents(copy)[1] % _panel_columns(copy):
        yield f"the tile's rows are not a multiple of {max(unit, _panel_columns(copy))} values"
    if not analyzer.can_prove(copy.origin[-1] % unit == 0):
        yield f"its first column may not be a multiple of {unit}"
    if steps_of(copy)[-1] != 1:
        yield "it skips columns"
    if isinstance(copy, Store):
        yield from _store_refusals(copy, arch, analyzer)
    elif copy.box.lower_corner:
        yield from _im2col_refusals(copy, analyzer)
    if copy.rows is not None:
        yield from _row_refusals(copy, arch)
    tensor_map = cut(copy, _panel_columns(copy), bits)
    if tensor_map is None:
        yield f"its boxes would not start on multiples of {TMA.shared_alignment_bytes} bytes"
        return
    for breach, holds in tensor_map.conditions.items():
        if analyzer.can_prove(tirx.Not(holds)):
            yield breach
    tensor_map.attrs.check(arch)
    op.encode_tensor_map(tensor_map.attrs, 0, 0, **tensor_map.sizes, name="")


def _store_refusals(store: Store, arch: str, analyzer: sym.Analyzer) -> Iterator[str]:
    if store.mask is not None:
        yield "it has a mask"
    if shared_bits(store) > store.tensor.dtype.bits:
        yield "its values are padded"
    origin = store.origin if store.rows is None else store.origin[1:]
    if not all(analyzer.can_prove(index >= 0) for index in origin):
        yield "it may start at a negative index"
    if store.rows is not None and (store.reduce or not has_gather4(arch)):
        yield "only Blackwell scatters rows, and it does not reduce them"
    if store.reduce:
        hardware.check_tma_reduction(store.reduce, store.tensor.dtype)


def _im2col_refusals(load: Load, analyzer: sym.Analyzer) -> Iterator[str]:
    offsets = load.offsets or ()
    limit = 1 << TMA.im2col_offset_bits // len(offsets)
    if not analyzer.can_prove(load.origin[0] >= 0):
        yield "its first pixel may be negative"
    if not all(analyzer.can_prove(at >= 0) and analyzer.can_prove(at < limit) for at in offsets):
        yield f"its offsets may not be from 0 to {limit - 1}"


def _row_refusals(copy: Copy, arch: str) -> Iterator[str]:
    if tiles_in(copy.rows):
        yield "its rows' numbers come from a tile"
    if not has_gather4(arch) and panel_bytes(copy) % TMA.shared_alignment_bytes:
        yield f"its rows are not a multiple of {TMA.shared_alignment_bytes} bytes"


def gathered_by_threads(load: Load, arch: str, mapped: set[tirx.Buffer]) -> bool:
    """Whether it is a gather that the target's TMA would take row by row, and threads can make."""
    as_it_lies = load.box.padding == "zero" and not load.box.round_to_tf32
    plain = as_it_lies and load.tensor not in mapped and load.eviction == "normal"
    return load.rows is not None and not load.run and plain and not has_gather4(arch)


def has_gather4(arch: str) -> bool:
    return hardware.limits(arch).tensor_memory_columns > 0


def _extents(copy: Copy) -> tuple[int, int]:
    """The tile's rows and columns, as the tensor sees them."""
    rows, columns = shape(copy.tile)
    return (columns, rows) if isinstance(copy, Store) and copy.transpose else (rows, columns)


def shared_bits(copy: Copy) -> int:
    bits: int = copy.tensor.dtype.bits
    return 8 if bits in (1, 6) or (bits == 4 and copy.box.padded_fp4) else bits


def _panel_columns(copy: Copy) -> int:
    return max(panel_bytes(copy) * 8 // shared_bits(copy), 1)
