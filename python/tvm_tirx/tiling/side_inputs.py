"""Tiles of block scales and of 2:4 positions, in the layouts that the MMA reads.

TMA loads one that memory already holds in that layout. Threads assemble any other.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from operator import or_

import ml_dtypes
import numpy as np
from tvm import ir, tirx

from ..ir import Code, constant, proves, substitute
from ..problem import ProblemAxis, Scale, Sparsity
from ..tile_ir import tensors
from ..tile_ir.ops import SCALE_ROWS, SCALE_WORDS, Load, elementwise, new_tile
from .method import E4M3, MmaScheme
from .views import MatrixView, view_of

type ScaleBits = Callable[[ir.Expr, ir.Expr], ir.Expr]  # as uint32, by row and step of K

SCALES_A_WORD = 4
_EACH_GROUP = 0x11111111  # the lowest bit of each code in a word of positions


@dataclass(frozen=True, eq=False)
class Window:
    """The part of one operand that a step of the K loop takes."""

    batch: Mapping[ProblemAxis, ir.Expr]
    rows: ProblemAxis
    first_row: ir.Expr
    row_count: int
    k: ProblemAxis
    first_k: ir.Expr
    depth: int

    def scale_at(self, scale: Scale, row: ir.Expr | int, k: ir.Expr | int) -> ir.Expr:
        """The scale at a place in the window."""
        place = {axis.var: index for axis, index in self.batch.items()}
        place |= {
            self.rows.var: self.first_row + row,
            scale.index: (self.first_k + k) // scale.block,
        }
        return substitute(scale.value, {var: constant(at, "int64") for var, at in place.items()})

    def indices(
        self, view: MatrixView, row: ir.Expr | int, along: ProblemAxis, index: ir.Expr
    ) -> tuple[ir.Expr, ...]:
        """In a view of the operand's rows, of one of the window's and `index` on the other axis."""
        at = {**self.batch, self.rows: self.first_row + row, along: index}
        return tuple(at[axis] for axis in view.axes)

    def factor(self, scale: Scale, row: ir.Expr | int) -> ir.Expr:
        """A row's scale for the whole window, in float32. Beyond K the program reads none."""
        return tirx.if_then_else(self.has(0), self.scale_at(scale, row, 0).astype("float32"), 0)

    def has(self, k: ir.Expr | int) -> ir.Expr:
        return self.first_k + k < self.k.extent

    def has_row(self, row: ir.Expr) -> ir.Expr:
        return self.first_row + row < self.rows.extent


def scales_load_by_tma(scale: Scale | None, method: MmaScheme, k: ProblemAxis) -> bool:
    """Padding along K must not be loaded: the program never reads it, so it may hold a NaN."""
    return (
        scale is not None
        and scale.tiled is not None
        and scale.block == method.scale_block
        and proves(k.extent % (SCALES_A_WORD * scale.block) == 0)
        and all(
            proves(step % 16 == 0) for step in (scale.tiled.offset, *scale.tiled.strides.values())
        )
    )


def scale_tile(scale: Scale | None, method: MmaScheme, window: Window) -> tuple[tirx.Buffer, Code]:
    if scale is None:
        return scale_words(method, window.row_count, window.depth, lambda *_: unit_scale(method))
    if scales_load_by_tma(scale, method, window.k):
        tile = _new_scale_tile(method, window.row_count, window.depth)
        group_depth = SCALES_A_WORD * method.scale_block
        view = tiled_words(scale, method, window)
        corner = window.first_row // SCALE_ROWS, window.first_k // group_depth * SCALE_WORDS
        origin = (*(window.batch[axis] for axis in view.axes), *corner)
        return tile, [view.declaration, Load(tile, view.tensor, origin)]
    declaration, byte = scale_bits(scale, method, window)
    tile, fill = scale_words(method, window.row_count, window.depth, byte)
    return tile, [declaration, fill]


def scale_bits(scale: Scale, method: MmaScheme, window: Window) -> tuple[Code, ScaleBits]:
    """A declaration, and the scales that it lets threads read. Beyond the operand they are 1."""
    stored = as_bytes(scale.value.source, scale.value.source.data)

    def byte(row: ir.Expr, k: ir.Expr) -> ir.Expr:
        bits = constant(stored.buffer[tuple(window.scale_at(scale, row, k).indices)], "uint32")
        inside = tirx.all(window.has_row(row), window.has(k))
        return tirx.if_then_else(inside, bits, unit_scale(method))

    return stored, byte


def has_negative_scale(word: ir.Expr) -> ir.Expr:
    """Among up to four of e4m3. Zero and NaN are not negative, whatever their signs."""
    each = constant(0x01010101, "uint32")
    size = word & each * 0x7F
    is_nonzero, is_nan = size + each * 0x7F, size + each  # in the top bit of each byte
    return (word & (is_nonzero ^ is_nan) & each * 0x80) != 0


def scale_words(
    method: MmaScheme, rows: int, depth: int, byte: ScaleBits
) -> tuple[tirx.Buffer, Code]:
    """A tile of scales that threads assemble."""

    def word(block: ir.Expr, column: ir.Expr) -> ir.Expr:
        row = row_of_word(block, column)
        first = column // SCALE_WORDS * (SCALES_A_WORD * method.scale_block)
        bits = _join([byte(row, first + i * method.scale_block) for i in range(SCALES_A_WORD)])
        return bits & 0x7F7F7F7F if method.scale_dtype == E4M3 else bits  # which has no sign here

    tile = _new_scale_tile(method, rows, depth)
    return tile, elementwise(tile, word)


def row_of_word(block: ir.Expr, column: ir.Expr) -> ir.Expr:
    """The operand's row whose scales lie at that place of a tile."""
    return block * SCALE_ROWS + column % 4 * 32 + column % SCALE_WORDS // 4


def unit_scale(method: MmaScheme) -> ir.Expr:
    return constant(np.ones((), getattr(ml_dtypes, method.scale_dtype)).tobytes()[0], "uint32")


def _new_scale_tile(method: MmaScheme, rows: int, depth: int) -> tirx.Buffer:
    """A row of the tile is 128 rows of scales: 128 words for each four scales along K."""
    groups = depth // (SCALES_A_WORD * method.scale_block)
    return new_tile("scales", rows // SCALE_ROWS, groups * SCALE_WORDS, "uint32")


def positions_view(
    sparsity: Sparsity, batch: tuple[ProblemAxis, ...], rows: ProblemAxis
) -> MatrixView:
    return view_of(sparsity.positions, batch, rows, sparsity.position_bytes)


def positions_load_by_tma(view: MatrixView, sparsity: Sparsity, tensor_memory: bool) -> bool:
    addressable = all(map(proves, tensors.tma_conditions(view.tensor, written=False).values()))
    return addressable and view.axes[-1] is sparsity.position_bytes and not tensor_memory


def positions_tile(
    sparsity: Sparsity, window: Window, tensor_memory: bool
) -> tuple[tirx.Buffer, Code]:
    """Hopper takes each row's bytes as they are. Tensor memory interleaves rows 8 apart."""
    view = positions_view(sparsity, tuple(window.batch), window.rows)

    def place(row: ir.Expr | int, byte: ir.Expr | int) -> tuple[ir.Expr, ...]:
        return window.indices(view, row, sparsity.position_bytes, window.first_k // 8 + byte)

    def half(row: ir.Expr, number: ir.Expr) -> ir.Expr:
        low, high = (constant(view.tensor[place(row, 2 * number + i)], "uint32") for i in (0, 1))
        return low | high << 8

    def word(lane: ir.Expr, column: ir.Expr) -> ir.Expr:
        row, number = lane // 16 * 16 + lane % 8, column * 2 + lane // 8 % 2
        return _with_legal_codes(_join([half(row, number), half(row + 8, number)]))

    if tensor_memory:
        tile = new_tile("positions", window.row_count, window.depth // 32, "uint32")
        return tile, [view.declaration, elementwise(tile, word)]
    tile = new_tile("positions", window.row_count, window.depth // 8, "uint8")
    if positions_load_by_tma(view, sparsity, tensor_memory):
        return tile, [view.declaration, Load(tile, view.tensor, place(0, 0))]
    return tile, [view.declaration, elementwise(tile, lambda i, j: view.tensor[place(i, j)])]


def _with_legal_codes(word: ir.Expr) -> ir.Expr:
    """Groups of zeros, such as those beyond the matrix, may have codes that the MMA forbids."""
    codes, each = tirx.Var("codes", "uint32"), constant(_EACH_GROUP, "uint32")
    first, second = codes & each * 3, codes >> 2 & each * 3
    increasing = ((second + each * 3 - first) >> 2 & each) * 15
    return tirx.Let(codes, word, codes & increasing | each * 4 & ~increasing)


def tiled_words(scale: Scale, method: MmaScheme, window: Window) -> MatrixView:
    assert scale.tiled is not None
    access = scale.tiled
    batch = tuple(axis for axis in window.batch if axis in access.strides)
    words = window.k.extent // (SCALES_A_WORD * method.scale_block) * SCALE_WORDS
    tensor = tirx.decl_buffer(
        [*(axis.extent for axis in batch), tirx.ceildiv(window.rows.extent, SCALE_ROWS), words],
        "uint32",
        access.buffer.name,
        strides=[*(access.strides[axis] // 4 for axis in batch), words, constant(1, "int64")],
        elem_offset=access.offset // 4,
        layout=None,
    )
    return MatrixView(tirx.DeclBuffer(tensor, data=access.buffer.data), batch)


def as_bytes(tensor: tirx.Buffer, data: ir.Expr) -> tirx.DeclBuffer:
    layout = {"strides": tensors.strides(tensor), "elem_offset": tensor.elem_offset, "layout": None}
    view = tirx.decl_buffer(tensor.shape, "uint8", tensor.name, **layout)
    return tirx.DeclBuffer(view, data=data)


def _join(parts: list[ir.Expr]) -> ir.Expr:
    """One word of equal parts, the first in its lowest bits."""
    width = 32 // len(parts)
    return reduce(or_, (part << constant(i * width, "uint32") for i, part in enumerate(parts)))
