"""Decide which copies TMA makes. Threads make the rest, one element at a time.

    a = load(A, [i0, j0])        becomes, where A's rows are not a multiple of 16 bytes,
    a[i, j] = A[i0 + i, j0 + j]

A load that names its `copy` keeps it, and a gather notes any runs among its rows.
TMA's rules are in `tile_ir/addressing.py`.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import tvm_ffi
from tvm import ir, tirx

from ...backend.cuda.warps import STAGED_DTYPES, STRIP_ROWS
from ...ir import Code, substitute, variables
from ...tile_ir.addressing import tma_refusal
from ...tile_ir.copies import Copy, at_element, block_of, loaded_value
from ...tile_ir.ops import (
    MATRICES,
    VECTORS,
    Box,
    Column,
    Dot,
    Elementwise,
    Load,
    Row,
    Store,
    TileOp,
    elementwise,
    mistake,
    shape,
    tile_like,
    tile_ops,
    tiles_in,
)
from ...tile_ir.program import Program, Uses, map_ops, mapped_tensors
from ...tile_ir.registers import sums_fit
from ...tile_ir.runs import with_runs
from ...tile_ir.scalars import knowing_scalars
from ...tile_ir.tensors import MAX_EXTENT

_ALWAYS = tirx.const(True, "bool")
_LEAST_BYTES_FOR_TMA = 2048


def read_vectors(program: Program, arch: str) -> tirx.Stmt:
    """Let threads read a row or a column, such as a bias, which is not worth a channel."""
    uses, mapped = Uses(program.body), mapped_tensors(program.body)

    def read(op: TileOp) -> Code:
        if not isinstance(op, Load) or op.tensor in mapped or op.tile.dtype.bits < 8:
            return op
        rows, columns = shape(op.tile)
        small = (
            min(rows, columns) == 1
            or rows * columns * op.tile.dtype.bits < 8 * _LEAST_BYTES_FOR_TMA
        )
        hinted = op.copy or op.eviction != "normal" or op.box.swizzle_bytes >= 0
        operand = any(isinstance(reader, Dot) for reader in uses.readers[op.tile])
        return load_by_threads(op) if small and not (hinted or operand) else op

    return map_ops(program.body, read)


def choose_copies(program: Program, arch: str) -> tirx.Stmt:
    """Afterwards a store has a mask just where threads make it."""
    ops, mapped = list(tile_ops(program.body)), mapped_tensors(program.body)
    stored = {op.tensor for op in ops if isinstance(op, Store)} & program.owners.keys()
    analyzer = knowing_scalars(program.nest, stored)
    outputs, dots = program.stored_by(program.body), [op for op in ops if isinstance(op, Dot)]
    operands = {tile for dot in dots for tile in (dot.a, dot.b)}
    loads = (op for op in ops if isinstance(op, Load) and op.tile in operands and not op.copy)
    needs_threads = any(tma_refusal(load, arch, analyzer) for load in loads)
    # Threads copy everything if a warpgroup for TMA beside them would leave too few registers.
    only_threads = needs_threads and not all(sums_fit([x.result], arch, True) for x in dots)

    def choose(op: TileOp) -> Code:
        if not isinstance(op, Load | Store) or (isinstance(op, Load) and op.copy):
            return op
        whole = isinstance(op, Store) and (op.tensor in mapped or not is_plain(op))
        refusal = _refusal(op, whole) or tma_refusal(op, arch, analyzer)
        if refusal and (op.tensor in mapped or op.tensor.dtype.bits < 8):
            raise mistake(
                op.tile, f"only TMA can make this copy of {op.tensor.name}, but {refusal}"
            )
        if isinstance(op, Load):
            is_free = op.tensor not in mapped and op.tensor.dtype.bits >= 8
            if refusal or (only_threads and is_free):
                return load_by_threads(op)
            may_run = op.rows is not None and is_free and outputs.isdisjoint(variables(op.rows))
            return with_runs(op, analyzer) if may_run else op
        if refusal:
            return _store_by_threads(op)
        # A part of the tile must not start beyond 2^31, which TMA would take to be negative.
        limited = (
            at if analyzer.can_prove(at <= MAX_EXTENT) else tirx.min(at, MAX_EXTENT)
            for at in op.origin
        )
        op = replace(op, origin=tuple(limited))
        return _as_the_tensor_has_it(op) if whole else op

    return map_ops(program.body, choose)


def follow_hints(program: Program, arch: str) -> tirx.Stmt:
    """Make each load in the way that it names, now that its tile is in shared memory."""
    loads = {op.tile: op for op in tile_ops(program.body) if isinstance(op, Load) and op.copy}
    if all((op.copy, op.read) == ("tma", "none") for op in loads.values()):
        return program.body
    turned = {x: tile_like(x, shape(x)[::-1], scope="shared") for x in loads if loads[x].turned}
    notes = {tile: VECTORS for tile, load in loads.items() if load.copy == "vector"}

    def read(load: ir.TensorLoad) -> ir.Expr:
        return turned[load.source][tuple(load.indices)[::-1]] if load.source in turned else load

    def follow(op: TileOp) -> Code:
        match op:
            case Load() if op.turned:
                return elementwise(turned[op.tile], lambda j, i: loaded_value(op, i, j))
            case Load() if op.copy in ("vector", "plain"):
                return load_by_threads(op)
            case Dot():
                flips = op.transpose_a != (op.a in turned), op.transpose_b != (op.b in turned)
                return replace(op, transpose_a=flips[0], transpose_b=flips[1])
            case Elementwise():
                source = op.value.source if isinstance(op.value, ir.TensorLoad) else None
                if source in loads and loads[source].read == "ldmatrix":
                    notes[op.tile] = MATRICES
                return replace(op, value=tvm_ffi.structural_map(op.value, (ir.TensorLoad, read)))
        return op

    def annotate(stmt: tirx.AllocBuffer) -> tirx.Stmt:
        added = {notes[stmt.buffer]: 1} if stmt.buffer in notes else {}
        return tirx.AllocBuffer(stmt.buffer, {**stmt.annotations, **added})

    body = tvm_ffi.structural_map(map_ops(program.body, follow), (tirx.AllocBuffer, annotate))
    return substitute(body, turned)


def is_plain(store: Store) -> bool:
    """Whether a tile covers a rectangle of a matrix, so that each warp can store its own part."""
    *outer, _, _ = block_of(store) if len(store.origin) > 1 else (0, 0, 0)
    strided = any(step != 1 for step in store.box.element_strides)
    options = replace(store.box, block=(), element_strides=(), padding="zero", round_to_tf32=False)
    return (
        all(size == 1 for size in outer)
        and store.rows is None
        and not store.indices
        and not strided
        and vars(options) == vars(Box())
    )


def _refusal(copy: Copy, whole: bool) -> str | None:
    if tiles_in(copy.rows):
        return "its rows are computed from tiles"
    if isinstance(copy, Store) and not whole:
        rows, columns = shape(copy.tile)
        if rows % STRIP_ROWS or columns % 8 or str(copy.tensor.dtype) not in STAGED_DTYPES:
            return "a warp cannot stage its part"
    return None


def load_by_threads(load: Load) -> Code:
    return elementwise(load.tile, partial(loaded_value, load))


def _store_by_threads(store: Store) -> Iterator[Code]:
    """Each thread holds what the mask, the rows and the indices are for its own elements."""
    (rows, columns), steps = shape(store.tile), list[Code]()

    def held(value: ir.Expr, width: int = columns) -> ir.Expr:
        if not tiles_in(value):
            return value
        tile = tile_like(store.tile, (rows, width), value.ty.dtype)
        steps.append((tirx.AllocBuffer(tile), elementwise(tile, partial(at_element, value))))
        return tile[Row().call(), Column().call() if width > 1 else 0]

    mask = held(_ALWAYS if store.mask is None else store.mask)
    indices = store.indices and tuple(map(held, store.indices))
    store = replace(store, mask=mask, rows=held(store.rows, 1), indices=indices)
    yield steps, store


def _as_the_tensor_has_it(store: Store) -> Iterator[Code]:
    dtype, size = store.tensor.dtype, shape(store.tile)
    tile = tile_like(store.tile, size[::-1] if store.transpose else size, dtype)

    def element(i: ir.Var, j: ir.Var) -> ir.Expr:
        return store.tile[(j, i) if store.transpose else (i, j)].astype(dtype)

    yield tirx.AllocBuffer(tile), elementwise(tile, element)
    yield replace(store, tile=tile, transpose=False)
