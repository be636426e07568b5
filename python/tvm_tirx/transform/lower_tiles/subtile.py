"""The subtile: the part of a register tile that one warp works on at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tvm import ir

from ...backend.cuda.warps import SUBTILE_ROW_BYTES, WARP_THREADS
from ...ir import Code, constant, pinned, unrolled
from ..layouts import FragmentLayout

_FEW_COLUMNS = 32  # whose addresses a thread can keep in registers


@dataclass(frozen=True, eq=False)
class Subtile:
    """`width` columns of one of a warp's strips, from `column` on."""

    layout: FragmentLayout
    strip: ir.Expr
    column: ir.Expr
    width: int

    @property
    def values(self) -> int:
        """How many of its elements one thread holds."""
        return max(self.width // 2, 2)

    def register(self, value: ir.Expr | int) -> ir.Expr:
        """The index, in the tile's registers, of the thread's value number `value`."""
        return self.strip * self.layout.strip_values + self.column // 2 + value

    def row_register(self, value: ir.Expr) -> ir.Expr:
        """The index of that value's row, in the registers of a one-column tile."""
        return self.strip * 2 + (value if self.width == 1 else value // 2 % 2)

    def place(self, lane: ir.Expr, value: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
        """The row and the column of one of a lane's values, in the whole tile."""
        row, column = self.layout.position(lane, value)
        return self.layout.first_row(self.strip) + row, self.column + column

    def parts(self, width: int) -> list["Subtile"]:
        """Cut the subtile into pieces of at most `width` columns."""
        return [
            Subtile(self.layout, self.strip, self.column + first, min(width, self.width - first))
            for first in range(0, self.width, width)
        ]

    def pinned_lane(self) -> tuple[Code, ir.Expr]:
        """Code and the lane. Without it, all subtiles' addresses are computed first, and spill."""
        kernel = self.layout.kernel
        pin, lane = pinned("lane", kernel.lane)
        if self.layout.columns > _FEW_COLUMNS:
            return pin, lane
        if kernel.is_crowded and kernel.plan.consumers > 1:
            return pin, lane % WARP_THREADS  # With no bounds, TVM would take a minute to simplify.
        return None, kernel.lane

    def for_each_value(self, body: Callable[[ir.Expr, ir.Expr, ir.Expr], Code]) -> Code:
        """An unrolled loop of `body(value, row, column)` over the thread's values."""
        pin, lane = self.pinned_lane()
        return pin, unrolled(self.values, lambda value: body(value, *self.place(lane, value)))


def subtiles_of(
    layout: FragmentLayout, strip: ir.Expr, bits: int, body: Callable[[Subtile], Code]
) -> Iterator[Code]:
    """Run `body` for each subtile of a strip. `bits` an element sets the subtiles' width."""
    width = SUBTILE_ROW_BYTES * 8 // bits
    whole, rest = divmod(layout.padded_columns, width)
    yield unrolled(whole, lambda i: body(Subtile(layout, strip, i * width, width)), "subtile")
    if rest:
        yield body(Subtile(layout, strip, constant(whole * width), rest))


def every_subtile(layout: FragmentLayout, bits: int, body: Callable[[Subtile], Code]) -> Code:
    """Run `body` for each subtile of each of the warp's strips."""
    return unrolled(layout.strips, lambda strip: subtiles_of(layout, strip, bits, body), "strip")
