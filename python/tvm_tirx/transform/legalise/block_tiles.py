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

from ...descriptors.signature import declared_types
from ...ir import Code, collect, constant, substitute, variables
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
    is_tile,
    shape,
    tile_like,
    tile_ops,
)
from ...tile_ir.program import Program, map_ops, mapped_tensors
from .choose_copies import load_by_threads
from .inline_tiles import inline_tiles

_LONG_ROW = 256


def why_not_blocked(func: tirx.PrimFunc) -> str | None:
    """What the program has that needs TMA or the tensor cores, or asks for them."""
    if declared_types(func):
        return "a descriptor among its parameters"
    if mapped_tensors(func.body):
        return "a tensor map of its own"
    for op in tile_ops(func.body):
        if isinstance(op, Dot | ScaledDot):
            return "a dot"
        if isinstance(op, Load | Store) and (op.box.lower_corner or op.box.swizzle_bytes >= 0):
            return "an im2col or a swizzled copy"
        if isinstance(op, Load | Store) and op.tensor.dtype.bits < 8:
            return f"a copy of {op.tensor.dtype}"
        if isinstance(op, Store) and op.reduce in ("min", "max") and op.tensor.dtype.bits == 16:
            return f"a store of 16 bits with reduce={op.reduce!r}"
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


def pick_by_reduction(program: Program, arch: str) -> tirx.Stmt:
    """Take one element of each long row as a sum, so that the row need not pass through memory.

    `x[i, k]` becomes the sum over `j` of the bits of `x[i, j]` where `j == k`.
    """

    def spell(op: TileOp) -> Code:
        if not isinstance(op, Elementwise):
            return op
        code: list[Code] = []
        bound = {let.var for let in collect([op.value], tirx.Let)}

        def read(load: ir.TensorLoad) -> ir.Expr:
            axis = _picked_axis(op, load) if bound.isdisjoint(variables(load)) else None
            if axis is None:
                return load
            steps, value = _picked(op, load, axis)
            code.append(steps)
            return value

        value = tvm_ffi.structural_map(op.value, (ir.TensorLoad, read))
        return code, replace(op, value=value)

    return map_ops(program.body, spell)


def _picked_axis(op: Elementwise, load: ir.TensorLoad) -> int | None:
    if not is_tile(load.source) or str(load.source.dtype) == "bool" or load.source.dtype.bits < 8:
        return None
    own, size = shape(op.tile), shape(load.source)
    for axis, other in ((1, 0), (0, 1)):
        is_own = own[other] == size[other] and load.indices[other].same_as(
            (op.row, op.column)[other]
        )
        if own[axis] == 1 and size[axis] > _LONG_ROW and (is_own or own[other] == size[other] == 1):
            return axis
    return None


def _picked(op: Elementwise, load: ir.TensorLoad, axis: int) -> tuple[Code, ir.Expr]:
    source, bits = load.source, load.source.dtype.bits
    word, raw = f"int{max(bits, 32)}", f"int{bits}" if bits >= 32 else f"uint{bits}"
    terms, total = tile_like(source, dtype=word), tile_like(source, shape(op.tile), word)

    def term(*place: ir.Expr) -> ir.Expr:
        own = op.at(*(constant(0) if at == axis else x for at, x in enumerate(place)))
        held = tirx.reinterpret(raw, source[place]).astype(word)
        return tirx.Select(
            place[axis] == substitute(load.indices[axis], own), held, constant(0, word)
        )

    code = map(tirx.AllocBuffer, (terms, total)), elementwise(terms, term)
    value = tirx.reinterpret(source.dtype, total[op.row, op.column].astype(raw))
    return (code, Reduce(total, terms, "sum", axis)), value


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
