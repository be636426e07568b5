"""Stores a staged subtile to a tensor that TMA cannot address, a lane to each element of a row.

A fragment's own order would touch eight lines of memory with each instruction.
"""

from collections.abc import Iterator
from itertools import batched, product

from tvm import ir, tirx
from tvm.script import tirx as T

from ...backend.cuda.warps import WARP_THREADS
from ...ir.build import Code, constant, local, pinned, ptx, ptx_result
from ...ir.powers import next_power_of_2
from ...tile_ir.copies import indices_of
from ...tile_ir.ops import Store
from ...tile_ir.tensors import element_offset, strides
from ..layouts import SharedLayout
from .memory import GlobalMemory
from .subtile import Subtile

_IN_FLIGHT = 16  # elements, each in a register


def store_along_rows(
    op: Store, memory: GlobalMemory, subtile: Subtile, staged: SharedLayout, start: ir.Expr
) -> Iterator[Code]:
    """The warp has just put the subtile at `start`. The origin is one of a generated program."""
    kernel, bits, order = subtile.layout.kernel, op.tensor.dtype.bits, -1 if op.transpose else 1
    lanes = min(WARP_THREADS, next_power_of_2(staged.columns))  # along one row
    rows, columns = range(0, staged.rows, WARP_THREADS // lanes), range(0, staged.columns, lanes)
    places, (pin, lane) = list(product(rows, columns)), pinned("lane", kernel.lane)
    down, along = within = lane >> lanes.bit_length() - 1, lane & lanes - 1
    top, left = within[::order]
    corner = indices_of(op, subtile.layout.first_row(subtile.strip) + top, subtile.column + left)

    # With these in registers, each element's address and bounds take only constants.
    find_first, first = ptx_result("first", "int64", "mov.b64", element_offset(op.tensor, corner))
    height, width = (constant(op.tensor.shape[axis] - corner[axis]) for axis in (-2, -1))
    find_height, height = pinned("height", height)
    find_width, width = pinned("width", tirx.min(width, staged.columns - along))
    values, (pitch, step) = local("values", f"uint{bits}", _IN_FLIGHT), strides(op.tensor)[-2:]
    yield pin, find_first, find_height, find_width, tirx.AllocBuffer(values)

    def read(i: int, row: int, column: int) -> Code:
        offset = staged.swizzled_offset(row + down, tirx.min(column + along, staged.columns - 1))
        return ptx(f"ld.shared.b{bits}", values[i], kernel.shared_address(start + offset))

    def write(i: int, row: int, column: int) -> Code:
        address = memory.address(op.tensor, first + (row * pitch + column * step))
        inside = tirx.all(row < height, column < width)
        return ptx(f"st.global.u{bits}", address, values[i], pred=inside)

    yield T.cuda.warp_sync()
    for batch in batched(places, _IN_FLIGHT):
        yield [move(i, *place) for move in (read, write) for i, place in enumerate(batch)]
    yield T.cuda.warp_sync()
