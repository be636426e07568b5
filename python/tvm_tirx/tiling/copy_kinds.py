"""The copies that take an input to where it is used."""

from collections.abc import Callable
from dataclasses import replace

from tvm import ir, tirx

from ..ir import Code
from ..plan import Plan
from ..tile_ir.copies import loaded_value
from ..tile_ir.ops import (
    MATRICES,
    PACKED_SLOTS,
    SLOTS,
    VECTORS,
    Dot,
    Load,
    elementwise,
    new_tile,
    shape,
    tile_like,
)

type Element = Callable[[ir.Expr, ir.Expr], ir.Expr]


def copied_in(load: Load, plan: Plan, side: str, by_tma: bool = True) -> tuple[Code, tirx.Buffer]:
    """Code that makes the load into shared memory, and its tile, which the copy may transpose."""
    copy_kind, tile = plan.copy_kind(side), load.tile
    if by_tma and copy_kind.copy == "tma":
        box, eviction = (
            replace(load.box, swizzle_bytes=copy_kind.swizzle),
            vars(plan)[f"eviction_{side}"],
        )
        return (tirx.AllocBuffer(tile), replace(load, box=box, eviction=eviction)), tile
    order = -1 if copy_kind.transpose else 1
    rows, columns = shape(tile)[::order]
    tile = tile_like(tile, (rows, columns), scope="shared")
    fill = elementwise(tile, lambda *place: loaded_value(load, *place[::order]))
    return (tirx.AllocBuffer(tile, {VECTORS: 1} if copy_kind.copy == "vector" else {}), fill), tile


def read_in(tile: tirx.Buffer, element: Element, kind: str) -> Code:
    """Code that fills a tile of registers from shared memory."""
    notes = {SLOTS: PACKED_SLOTS} if tile.scope() == "packed" else {}
    notes |= {MATRICES: 1} if kind == "ldmatrix" else {}
    return tirx.AllocBuffer(tile, notes), elementwise(tile, element)


def elements_of_a(dot: Dot) -> Element:
    """By row and column, whichever way its tile lies."""
    return lambda i, j: dot.a[(j, i) if dot.transpose_a else (i, j)]


def packed_like(dot: Dot, depth: int) -> tirx.Buffer:
    """A tile for that much of the dot's A, as threads hand it to the MMA."""
    return new_tile("a", shape(dot.result)[0], depth, dot.b.dtype, "packed")
