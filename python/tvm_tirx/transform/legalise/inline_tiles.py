"""Compute index ranges, masks and plain reads of tensors where they are used, and drop dead tiles.

    bias = B[n * 64 + j]; y = total + bias        becomes        y = total + B[n * 64 + j]

Such a tile then takes no registers, may be read at any place, and is known to every role.
"""

from collections.abc import Callable

import tvm_ffi
from tvm import ir, tirx

from ...ir import Code, Operation, seq, substitute, variables
from ...ir.rewrite import operations
from ...ir.scalars import MOST_COPIED_NODES, node_count
from ...tile_ir.ops import (
    Elementwise,
    Extract,
    TileOp,
    is_check,
    is_tile,
    tiles_in,
    written_tile,
    written_tiles,
)
from ...tile_ir.program import Program, Uses, map_ops
from ...tile_ir.scalars import reads_mutable_scalar

type Choice = Callable[[Elementwise, ir.TensorLoad], bool]  # of a tile's formula, and a read of it


def inline_tiles(program: Program, arch: str, is_wanted: Choice = lambda *_: True) -> tirx.Stmt:
    uses = Uses(program.body)
    outputs = program.stored_by(program.body)
    formulas: dict[tirx.Buffer, Elementwise] = {}

    def read(load: ir.TensorLoad) -> ir.Expr:
        step = formulas.get(load.source)
        return substitute(step.value, step.at(*load.indices)) if step else load

    def read_if_wanted(load: ir.TensorLoad) -> ir.Expr:
        step = formulas.get(load.source)
        return read(load) if step and is_wanted(step, load) else load

    for op in uses.ops:
        if isinstance(op, Elementwise) and len(uses.writers[op.tile]) == 1:
            if any(map(is_check, uses.readers[op.tile])):
                continue  # A check branches, which would keep its reads from overlapping.
            value = tvm_ffi.structural_map(op.value, (ir.TensorLoad, read))
            changes = tiles_in(value) or reads_mutable_scalar(value) or outputs & variables(value)
            if not changes and node_count(value) <= MOST_COPIED_NODES:
                formulas[op.tile] = Elementwise(op.tile, op.row, op.column, value)

    def extract(op: TileOp) -> Code:
        """Each role can compute a formula for itself, and need not wait for the consumers."""
        if not (isinstance(op, Extract) and op.tile in formulas):
            return op
        value = read(op.tile[0, 0])
        return op if operations(value, Operation) else tirx.BufferStore(op.scalar, value, [0])

    body = tvm_ffi.structural_map(program.body, (ir.TensorLoad, read_if_wanted))
    has_scalars = any(isinstance(op, Extract) for op in uses.ops)
    return without_dead_tiles(map_ops(body, extract) if has_scalars else body)


def without_dead_tiles(body: tirx.Stmt) -> tirx.Stmt:
    uses = Uses(body)
    live = {None, *map(written_tile, filter(is_check, uses.ops))}

    def is_live(op: TileOp) -> bool:
        return not live.isdisjoint(written_tiles(op) or [None])

    while fresh := {
        tile
        for tile, readers in uses.readers.items()
        if tile not in live and any(map(is_live, readers))
    }:
        live |= fresh
    live.update(*map(written_tiles, filter(is_live, uses.ops)))

    def if_needed(allocation: tirx.AllocBuffer) -> tirx.Stmt:
        return seq() if is_tile(allocation.buffer) and allocation.buffer not in live else allocation

    body = tvm_ffi.structural_map(body, (tirx.AllocBuffer, if_needed))
    return map_ops(body, lambda op: op if is_live(op) else None)
