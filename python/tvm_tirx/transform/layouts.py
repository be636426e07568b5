"""Where each element of a tile lies, in shared memory and in a consumer's registers."""

from dataclasses import dataclass
from typing import Self

from tvm import ir, tirx

from ..backend.cuda.hardware import SmemLayoutAtom
from ..ir import constant
from ..planner.warps import STRIP_ROWS, WARPGROUP_WARPS, mma_rows
from ..tile.ops import shape
from .kernel import Kernel

_WIDEST_PLAIN_PANEL = 512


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
        return self.atom.span_bytes if self.atom else min(self.row_bytes, _WIDEST_PLAIN_PANEL)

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


@dataclass(frozen=True, eq=False)
class FragmentLayout:
    """wgmma's accumulator layout, which `tcgen05.ld.16x256b` also gives.

    A tile is cut into blocks of one MMA's rows, shared out among the consumers. Each warp holds a
    quarter of each block, in strips of 16 rows. A thread's values are numbered along the strip.
    A single column is repeated in each thread that holds a part of its row.
    """

    kernel: Kernel
    rows: int
    columns: int

    @property
    def block_rows(self) -> int:
        return mma_rows(self.kernel.arch)

    @property
    def blocks(self) -> int:
        """The MMA blocks of one consumer."""
        return self.rows // self.block_rows // self.kernel.plan.cooperating_consumers

    @property
    def strips_per_block(self) -> int:
        return self.block_rows // WARPGROUP_WARPS // STRIP_ROWS

    @property
    def strips(self) -> int:
        return self.blocks * self.strips_per_block

    @property
    def strip_values(self) -> int:
        return max(self.columns // 2, 2)

    def block(self, own_block: ir.Expr) -> ir.Expr:
        """Which of the tile's blocks that one of this consumer's is."""
        if self.kernel.plan.cooperating_consumers == 1:
            return own_block
        return self.kernel.consumer * self.blocks + own_block

    def row_in_block(self, strip: ir.Expr) -> ir.Expr:
        quarter = self.kernel.warp % WARPGROUP_WARPS
        return (quarter * self.strips_per_block + strip % self.strips_per_block) * STRIP_ROWS

    def first_row(self, strip: ir.Expr) -> ir.Expr:
        block = self.block(strip // self.strips_per_block)
        return block * self.block_rows + self.row_in_block(strip)

    def position(self, lane: ir.Expr, value: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
        """The row and column, within its strip, of one of a lane's values."""
        if self.columns == 1:
            return lane // 4 + value * 8, constant(0)
        return lane // 4 + value // 2 % 2 * 8, value // 4 * 8 + lane % 4 * 2 + value % 2
