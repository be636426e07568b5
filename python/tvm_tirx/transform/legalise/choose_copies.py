"""Decide which copies TMA makes. Threads make the rest, one element at a time."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from tvm import ir, tirx

from ...backend.cuda.warps import STAGED_DTYPES, STRIP_ROWS
from ...ir import Code
from ...tile_ir.addressing import tma_refusal
from ...tile_ir.copies import Copy, at_element, block_of, loaded_value
from ...tile_ir.ops import (
    Box,
    Column,
    Dot,
    Load,
    Row,
    Store,
    TileOp,
    elementwise,
    mistake,
    shape,
    tile_like,
    tiles_in,
)
from ...tile_ir.program import Program, Uses, map_ops, mapped_tensors
from ...tile_ir.registers import has_room_for_both_copiers
from ...tile_ir.scalars import knowing_scalars
from ...tile_ir.tensors import MAX_EXTENT

_ALWAYS = tirx.const(True, "bool")
_LEAST_BYTES_FOR_TMA = 2048


def read_vectors(program: Program, arch: str) -> tirx.Stmt:
    """A row or a column, of biases or of indices, is not worth a channel."""
    uses, mapped = Uses(program.body), mapped_tensors(program.body)

    def read(op: TileOp) -> Code:
        if not isinstance(op, Load) or op.tensor in mapped or op.tile.dtype.bits < 8:
            return op
        rows, columns = shape(op.tile)
        small = (
            min(rows, columns) == 1
            or rows * columns * op.tile.dtype.bits < 8 * _LEAST_BYTES_FOR_TMA
        )
        hinted = op.eviction != "normal" or op.box.swizzle_bytes >= 0
        operand = any(isinstance(reader, Dot) for reader in uses.readers[op.tile])
        return _load_by_threads(op) if small and not (hinted or operand) else op

    return map_ops(program.body, read)


def choose_copies(program: Program, arch: str) -> tirx.Stmt:
    """Afterwards a store has a mask just where threads make it."""
    analyzer, mapped = knowing_scalars(program.nest), mapped_tensors(program.body)
    ops = Uses(program.body).ops
    dots = [op for op in ops if isinstance(op, Dot)]
    operands = {tile for dot in dots for tile in (dot.a, dot.b)}
    loads = (op for op in ops if isinstance(op, Load) and op.tile in operands)
    needs_threads = any(tma_refusal(load, arch, analyzer) for load in loads)
    only_threads = needs_threads and not has_room_for_both_copiers(dots, arch)

    def choose(op: TileOp) -> Code:
        if not isinstance(op, Load | Store):
            return op
        whole = isinstance(op, Store) and (op.tensor in mapped or not is_plain(op))
        refusal = _refusal(op, whole) or tma_refusal(op, arch, analyzer)
        if refusal and (op.tensor in mapped or op.tensor.dtype.bits < 8):
            raise mistake(
                op.tile, f"only TMA can make this copy of {op.tensor.name}, but {refusal}"
            )
        if isinstance(op, Load):
            is_free = op.tensor not in mapped and op.tensor.dtype.bits >= 8
            return _load_by_threads(op) if refusal or (only_threads and is_free) else op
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


def is_plain(store: Store) -> bool:
    """Whether a tile covers a rectangle of a matrix, so that each warp can store its own part."""
    *outer, _, _ = block_of(store) if len(store.origin) > 1 else (0, 0, 0)
    strided = any(step != 1 for step in store.box.element_strides)
    options = replace(store.box, block=(), element_strides=(), padding="zero", round_to_tf32=False)
    return (
        all(size == 1 for size in outer)
        and store.rows is None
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


def _load_by_threads(load: Load) -> Code:
    return elementwise(load.tile, partial(loaded_value, load))


def _store_by_threads(store: Store) -> Iterator[Code]:
    """Each thread holds what the mask and the rows are for its own elements."""
    rows, columns = shape(store.tile)
    held = {"mask": _ALWAYS if store.mask is None else store.mask, "rows": store.rows}
    for name, width in (("mask", columns), ("rows", 1)):
        if tiles_in(value := held[name]):
            tile = tile_like(store.tile, (rows, width), value.ty.dtype)
            yield tirx.AllocBuffer(tile), elementwise(tile, partial(at_element, value))
            held[name] = tile[Row().call(), Column().call() if width > 1 else 0]
    yield replace(store, **held)


def _as_the_tensor_has_it(store: Store) -> Iterator[Code]:
    dtype, size = store.tensor.dtype, shape(store.tile)
    tile = tile_like(store.tile, size[::-1] if store.transpose else size, dtype)

    def element(i: ir.Var, j: ir.Var) -> ir.Expr:
        return store.tile[(j, i) if store.transpose else (i, j)].astype(dtype)

    yield tirx.AllocBuffer(tile), elementwise(tile, element)
    yield replace(store, tile=tile, transpose=False)
