"""Where each element of a tile lies, in shared memory and in a consumer's registers."""

from dataclasses import dataclass
from math import gcd
from typing import Self

from tvm import ir, tirx

from ..backend.cuda.hardware import SmemLayoutAtom
from ..backend.cuda.warps import STRIP_ROWS, WARPGROUP_WARPS, mma_rows
from ..ir import constant
from ..tile_ir.ops import shape
from ..tile_ir.tensors import all_of
from .kernel import Kernel

_WIDEST_PLAIN_PANEL = 512
_SWIZZLE_ROWS = 8


@dataclass(frozen=True)
class SharedLayout:
    """Rows cut into panels one swizzle span wide: `[panel][row][span]`, then swizzled.

    With no atom, panels are plain and up to 512 bytes wide, which suits TMA but not the MMA.
    """

    rows: int
    columns: int
    bits: int
    atom: SmemLayoutAtom | None

    @classmethod
    def of(cls, allocation: tirx.AllocBuffer) -> Self:
        notes, tile = allocation.annotations, allocation.buffer
        atom = SmemLayoutAtom[str(notes["atom"])] if "atom" in notes else None
        return cls(*shape(tile), int(notes.get("bits", tile.dtype.bits)), atom)

    @property
    def row_bytes(self) -> int:
        return self.columns * self.bits // 8

    @property
    def size_bytes(self) -> int:
        return self.rows * self.row_bytes

    @property
    def alignment_bytes(self) -> int:
        return max(128, self.atom.period_bytes) if self.atom else 128

    @property
    def slot_bytes(self) -> int:
        return -(-self.size_bytes // self.alignment_bytes) * self.alignment_bytes

    @property
    def span_bytes(self) -> int:
        if self.atom:
            return self.atom.span_bytes
        whole = self.row_bytes <= _WIDEST_PLAIN_PANEL
        return self.row_bytes if whole else gcd(self.row_bytes, _WIDEST_PLAIN_PANEL)

    @property
    def panel_columns(self) -> int:
        return self.span_bytes * 8 // self.bits

    @property
    def panel_bytes(self) -> int:
        return self.rows * self.span_bytes

    @property
    def swizzle(self) -> int:
        return self.atom.swizzle if self.atom else 0

    def offset(self, row: ir.Expr | int, column: ir.Expr | int) -> ir.Expr:
        """Bytes before the swizzle, which TMA and the MMA apply by themselves."""
        panel, within = column // self.panel_columns, column % self.panel_columns
        return panel * self.panel_bytes + row * self.span_bytes + within * self.bits // 8

    def swizzled_offset(self, row: ir.Expr, column: ir.Expr) -> ir.Expr:
        offset = self.offset(row, column)
        if not self.swizzle or self.atom is None:
            return offset
        mask, shift = self.atom.xor
        return offset ^ (((offset >> 7) & mask) << shift)

    def factored_offset(self, row: ir.Expr, column: ir.Expr) -> ir.Expr:
        """The same, with all that the swizzle leaves alone added last.

        A thread's elements then differ by constants from a few addresses, which share registers.
        """
        if self.rows % _SWIZZLE_ROWS:
            return self.swizzled_offset(row, column)
        count = 128 // max(self.bits, 8)
        line, chunk = row % _SWIZZLE_ROWS, column % self.panel_columns // count * count
        rest = self.offset(row // _SWIZZLE_ROWS * _SWIZZLE_ROWS, column - chunk)
        return self.swizzled_offset(line, chunk) + rest


@dataclass(frozen=True, eq=False)
class FragmentLayout:
    """wgmma's accumulator layout, which `tcgen05.ld.16x256b` also gives.

    A tile is cut into blocks of one MMA's rows. Each warp of a consumer holds a quarter of a block,
    in strips of 16 rows, and the consumers share out the strips. A thread's values are numbered
    along the strip. A single column is repeated in each thread that holds a part of its row.
    Any other tile is padded to whole strips, and to a multiple of 8 columns.
    """

    kernel: Kernel
    rows: int
    columns: int

    @property
    def block_rows(self) -> int:
        return mma_rows(self.kernel.arch)

    @property
    def strips_per_block(self) -> int:
        return self.block_rows // WARPGROUP_WARPS // STRIP_ROWS

    @property
    def strips(self) -> int:
        """Of one warp."""
        in_all = -(-self.rows // self.block_rows) * self.strips_per_block
        return -(-in_all // self.kernel.plan.cooperating_consumers)

    @property
    def padded_rows(self) -> int:
        return self.strips * self.kernel.plan.cooperating_consumers * WARPGROUP_WARPS * STRIP_ROWS

    @property
    def padded_columns(self) -> int:
        return 1 if self.columns == 1 else -(-self.columns // 8) * 8

    @property
    def strip_values(self) -> int:
        return max(self.padded_columns // 2, 2)

    def block(self, strip: ir.Expr) -> ir.Expr:
        return self._among_consumers(strip) // self.strips_per_block

    def row_in_block(self, strip: ir.Expr) -> ir.Expr:
        first = self.kernel.warp % WARPGROUP_WARPS * self.strips_per_block
        return (first + self._among_consumers(strip) % self.strips_per_block) * STRIP_ROWS

    def first_row(self, strip: ir.Expr) -> ir.Expr:
        return self.block(strip) * self.block_rows + self.row_in_block(strip)

    def holds(self, row: ir.Expr, column: ir.Expr) -> ir.Expr:
        """Whether a place is part of the tile, and not of its padding."""
        axes = (row, self.rows, self.padded_rows), (column, self.columns, self.padded_columns)
        return all_of([at < size for at, size, padded in axes if size < padded])

    def _among_consumers(self, strip: ir.Expr) -> ir.Expr:
        if self.kernel.plan.cooperating_consumers == 1:
            return strip
        return self.kernel.consumer * self.strips + strip

    def position(self, lane: ir.Expr, value: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
        """The row and column, within its strip, of one of a lane's values."""
        if self.columns == 1:
            return lane // 4 + value * 8, constant(0)
        return lane // 4 + value // 2 % 2 * 8, value // 4 * 8 + lane % 4 * 2 + value % 2
