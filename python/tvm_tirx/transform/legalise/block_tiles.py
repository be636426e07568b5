"""Spell a kernel with no dot as its threads will run it, in the blocked layout.

    x = load(X, [m, 0])            becomes            x[i, j] = X[m + i, j]
    s = sum(x, 1)                                     s = reduce_with(x, add, 1)
    store(X, [m, 0], x.T)                             y = x; meet(); store(X, [m, 0], y.T)

A store has a tile of its own, whose layout can suit the tensor. Where that is the layout of what is
stored, the copy costs nothing.
"""

from collections.abc import Iterator
from dataclasses import replace

import tvm_ffi
from tvm import ir, tirx

from ...ir import Code, collect, variables
from ...tile_ir.hazards import accesses
from ...tile_ir.ops import (
    COMBINERS,
    EVICTION,
    Combiner,
    Dot,
    Elementwise,
    Load,
    Reduce,
    ReduceWith,
    ScaledDot,
    Store,
    SyncConsumers,
    Term,
    TileOp,
    elementwise,
    shape,
    tile_like,
    tile_ops,
)
from ...tile_ir.program import Program, map_ops, mapped_tensors
from .choose_copies import load_by_threads
from .inline_tiles import inline_tiles


def why_not_blocked(func: tirx.PrimFunc) -> str | None:
    """What the program has that only TMA or the tensor cores can do."""
    if mapped_tensors(func.body):
        return "a tensor map of its own"
    for op in tile_ops(func.body):
        if isinstance(op, Dot | ScaledDot):
            return "a dot"
        if isinstance(op, Load | Store) and (op.box.lower_corner or op.box.swizzle_bytes >= 0):
            return "an im2col or a swizzled copy"
        if isinstance(op, Load | Store) and op.tensor.dtype.bits < 8:
            return f"a copy of {op.tensor.dtype}"
    return None


def load_to_registers(program: Program, arch: str) -> tirx.Stmt:
    loads = (op for op in tile_ops(program.body) if isinstance(op, Load))
    hints = {op.tile: {EVICTION: op.eviction} for op in loads if op.eviction != "normal"}

    def noted(stmt: tirx.AllocBuffer) -> tirx.Stmt:
        return tirx.AllocBuffer(stmt.buffer, hints[stmt.buffer]) if stmt.buffer in hints else stmt

    body = map_ops(program.body, lambda op: load_by_threads(op) if isinstance(op, Load) else op)
    return tvm_ffi.structural_map(body, (tirx.AllocBuffer, noted))


def inline_indices(program: Program, arch: str) -> tirx.Stmt:
    """Inline ranges and masks, but keep each loaded tile, so that it is read once.

    A read that repeats a loaded tile's rows, as a broadcast among three axes does, loads again.
    """

    def is_wanted(step: Elementwise, read: ir.TensorLoad) -> bool:
        loads = collect([step.value], ir.TensorLoad)
        if variables([x.indices for x in loads]).isdisjoint((step.row, step.column)):
            return True
        row, column = read.indices
        return isinstance(row, tirx.FloorDiv | tirx.FloorMod) and isinstance(
            column, ir.Var | tirx.IntImm
        )

    return inline_tiles(program, arch, is_wanted)


def block_operations(program: Program, arch: str) -> tirx.Stmt:
    owners, contested = program.owners, program.contested
    read = {owners.get(x.tensor) for x in accesses(program.body) if not x.written}

    def spell(op: TileOp) -> Iterator[Code]:
        if isinstance(op, Reduce):
            terms = (Term(right, 0, str(op.tile.dtype)).call() for right in (False, True))
            combiner = Combiner((COMBINERS[op.combine](*terms),))
            op = ReduceWith((op.tile,), (op.source,), combiner, op.axis)
        if isinstance(op, Store) and min(shape(op.tile)) > 1:
            source, op = op.tile, replace(op, tile=tile_like(op.tile))
            yield tirx.AllocBuffer(op.tile), elementwise(op.tile, lambda i, j: source[i, j])
        if isinstance(op, Store) and op.tensor in contested and owners[op.tensor] in read:
            yield SyncConsumers()  # Another thread may still have to read the old value.
        yield op

    return map_ops(program.body, spell)
