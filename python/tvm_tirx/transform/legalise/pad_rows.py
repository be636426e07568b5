"""Give a dot of few rows those of an MMA, along with every tile that shares its rows.

    q: [4, 128] = load(Q, ...)                  q: [64, 128] = load(Q, ...)
    for n in ...:                               for n in ...:
        s: [4, 64] = dot(q, k.T)         ->         s: [64, 64] = dot(q, k.T)
        o: [4, 128] += dot(exp(s), v)               o: [64, 128] += dot(exp(s), v)
    store(O, ..., o)                            store(O, ..., o, mask=row < 4)

The loop then stays in registers, where padding each dot alone would copy its operand and its result
through shared memory every time. The added rows hold anything, since no row depends on another. An
operation that does join rows gets a copy without them.
"""

from collections.abc import Iterator
from dataclasses import replace

import tvm_ffi
from tvm import ir, tirx

from ...backend.cuda.warps import STRIP_ROWS, has_tensor_memory, mma_rows
from ...ir import Code, collect, proves, substitute
from ...tile_ir.copies import is_matrix
from ...tile_ir.ops import (
    Dot,
    Elementwise,
    Load,
    Reduce,
    Row,
    Store,
    TileOp,
    elementwise,
    is_check,
    is_tile,
    read_tiles,
    shape,
    tile_like,
    written_tiles,
)
from ...tile_ir.program import Program, Uses, map_ops, mapped_tensors
from .fit_operations import round_up

type Tiles = dict[tirx.Buffer, tirx.Buffer]


def pad_rows(program: Program, arch: str) -> tirx.Stmt:
    uses, unit = Uses(program.body), mma_rows(arch)
    dots = [op for op in uses.ops if isinstance(op, Dot)]
    found = {dot.result for dot in dots if shape(dot.result)[0] % unit}
    if not found or any(dot.side_inputs for dot in dots):
        return program.body
    # Threads can read a loaded tile where it lies, at any size.
    loaded = {op.tile for op in uses.ops if isinstance(op, Load)}
    loaded = {tile for tile in loaded if len(uses.writers[tile]) == 1}
    groups = [_sharing_rows(op, loaded) for op in uses.ops]
    while fresh := set().union(*(group for group in groups if group & found)) - found:
        found |= fresh
    padded = {x: tile_like(x, (round_up(shape(x)[0], unit), shape(x)[1])) for x in found}
    mapped = mapped_tensors(program.body)

    def pad(op: TileOp) -> Code:
        match op:
            case Elementwise() if op.tile not in padded:
                return op  # It reads only rows that there were.
            case Elementwise() if not is_check(op):
                return _step(op, padded)
            case Reduce() if _sharing_rows(op, loaded):
                return op
            case Dot():
                return _dot(op, padded)
            case Load() if op.tile in padded and op.tensor not in mapped | program.contested:
                is_operand = all(isinstance(x, Dot) for x in uses.readers[op.tile])
                if is_matrix(op) and not op.box.block and is_operand:
                    is_last = proves(op.origin[-2] + shape(op.tile)[0] == op.tensor.shape[-2])
                    return replace(op, clipped=is_last and not has_tensor_memory(arch))
            case Store() if op.tile in padded and op.tensor not in mapped:
                if (store := _store(op)) is not None:
                    return store
        return _on_copies(op, padded)

    return substitute(map_ops(program.body, pad), padded)


def _sharing_rows(op: TileOp, loaded: set[tirx.Buffer]) -> set[tirx.Buffer]:
    """The tiles between which the operation works row by row."""
    match op:
        case Dot():
            return {op.result} if op.transpose_a else {op.result, op.a}
        case Reduce() if op.axis == 1 and op.fold == 1:
            return {op.tile, op.source}
        case Elementwise() if not is_check(op):
            loads = collect([op.value], ir.TensorLoad)
            return {op.tile, *(load.source for load in loads if _is_own_row(op, load))} - loaded
    return set()


def _is_own_row(step: Elementwise, load: ir.TensorLoad) -> bool:
    if not is_tile(load.source) or shape(load.source)[0] != (rows := shape(step.tile)[0]):
        return False
    return rows == 1 or load.indices[0].same_as(step.row)


def _step(step: Elementwise, padded: Tiles) -> Code:
    """The step over the padded tile's rows. A single row may have been named by a constant."""

    def read(load: ir.TensorLoad) -> ir.Expr:
        if not _is_own_row(step, load):
            return load
        last = shape(step.tile)[0] - 1
        row = step.row if load.source in padded else tirx.min(step.row, last)
        return load.source[row, load.indices[1]]

    value = tvm_ffi.structural_map(step.value, (ir.TensorLoad, read))
    return replace(step, tile=padded[step.tile], value=value)


def _dot(dot: Dot, padded: Tiles) -> Iterator[Code]:
    """The rows of B, and those of a transposed A, are summed over or become columns."""
    code, cropped = _cropped([dot.b, dot.a] if dot.transpose_a else [dot.b], padded)
    a = cropped.get(dot.a, dot.a) if dot.transpose_a else dot.a
    yield code
    if dot.transpose_a and dot.result in padded:
        turned = tile_like(a, (shape(padded[dot.result])[0], shape(a)[0]))
        yield tirx.AllocBuffer(turned), _copy(turned, a, transpose=True)
        a, dot = turned, replace(dot, transpose_a=False)
    yield replace(dot, a=a, b=cropped.get(dot.b, dot.b))


def _store(store: Store) -> Store | None:
    """The store of the padded tile, unless that would take it from TMA or move its elements."""
    if store.box.block or store.transpose or store.staged or len(store.origin) < 2:
        return None
    rows, is_scattered = shape(store.tile)[0], store.rows is not None or store.indices
    if not (is_scattered or store.box.element_strides) and proves(
        store.origin[-2] + rows >= store.tensor.shape[-2]
    ):
        return store
    if store.mask is None and rows % STRIP_ROWS == 0:
        return None
    own = Row().call() < rows
    return replace(store, mask=own if store.mask is None else tirx.all(own, store.mask))


def _cropped(tiles: list[tirx.Buffer], padded: Tiles) -> tuple[Code, Tiles]:
    """Code that copies the first rows of each padded tile, and those copies."""
    copies = {tile: tile_like(tile) for tile in tiles if tile in padded}
    return [(tirx.AllocBuffer(copy), _copy(copy, tile)) for tile, copy in copies.items()], copies


def _copy(target: tirx.Buffer, source: tirx.Buffer, transpose: bool = False) -> tirx.Stmt:
    """Any rows that the source lacks repeat its last."""
    order = -1 if transpose else 1
    last = shape(source)[::order][0] - 1
    return elementwise(target, lambda i, j: source[(tirx.min(i, last), j)[::order]])


def _on_copies(op: TileOp, padded: Tiles) -> Iterator[Code]:
    """The operation on tiles of their own sizes, which are copied from and to the padded ones."""
    code, copies = _cropped(read_tiles(op), padded)
    written = [tile for tile in written_tiles(op) if tile in padded]
    fresh = {tile: tile_like(tile) for tile in written if tile not in copies}
    copies |= fresh
    yield code, map(tirx.AllocBuffer, fresh.values()), substitute(op.statement(), copies)
    yield [_copy(padded[tile], copies[tile]) for tile in written]
