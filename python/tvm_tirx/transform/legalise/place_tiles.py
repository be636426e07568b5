"""Give each tile one home, by copying or loading it again for a reader that needs it elsewhere.

    k = load(K, ...)                   k: shared = load(K, ...)
    s = dot(q, k.T)                    s = dot(q, k.T)
    p = exp(s); o = dot(p, v)          p: packed = exp(s); o = dot(p, v)
    t = s.T                            copy: shared = s; t = copy.T

Shared memory holds what TMA or an MMA touches, and what threads read beyond their own elements.
A dot's A may stay `packed` in registers, or in tensor memory. The other tiles remain fragments.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count

import tvm_ffi
from tvm import ir, tirx

from ...backend.cuda.warps import has_tensor_memory
from ...ir import Code, map_blocks, statements, variables
from ...tile_ir.ops import (
    EXCHANGE,
    PACKED_SLOTS,
    SLOTS,
    Dot,
    Elementwise,
    Extract,
    Load,
    Recompute,
    Reduce,
    Store,
    SumSplits,
    SyncConsumers,
    TileOp,
    as_tile_op,
    elementwise,
    is_copied_in,
    is_decoded,
    is_tile,
    mistake,
    read_tiles,
    shape,
    tile_like,
    tile_ops,
    tiles_in,
    written_tile,
)
from ...tile_ir.program import Program, Uses, looped_ops, map_ops, mapped_tensors
from .choose_copies import is_plain
from .inline_tiles import without_dead_tiles
from .promote_sums import through_partial

_ONE_SLOT = {SLOTS: 1}
_MOST_COLUMNS = 4096  # Four threads hold a row, and its code is unrolled.


def place_tiles(program: Program, arch: str) -> tirx.Stmt:
    outputs = program.contested
    body = _one_kind_of_writer(program.body, outputs, has_tensor_memory(arch))
    placement = _TileHomes(body := _read_before_stored(body, outputs))
    body = map_ops(map_ops(body, placement.supply), placement.write)
    body = without_dead_tiles(body)
    for tile in filter(is_tile, Uses(body).writers):
        if tile.scope() != "shared" and (columns := shape(tile)[1]) > _MOST_COLUMNS:
            reason = f"has rows of {columns} elements, and the limit is {_MOST_COLUMNS}"
            raise mistake(tile, f"{tile.name} {reason}; loop over narrower tiles")
    return _with_short_rings(body)


def _one_kind_of_writer(
    body: tirx.Stmt, outputs: set[tirx.Buffer], tensor_memory: bool
) -> tirx.Stmt:
    """Threads copy from a fresh tile where TMA or tensor memory would have to take turns.

    They also copy what is loaded from an output, so that the load ends before they store to it.
    """
    uses, settled = Uses(body), _written_then_read(body)

    def separate(op: TileOp) -> Code:
        writers = uses.writers[written_tile(op)]
        if isinstance(op, Load) and (len(writers) > 1 or op.tensor in outputs):
            loaded = tile_like(op.tile)
            copy = elementwise(op.tile, lambda i, j: loaded[i, j])
            return tirx.AllocBuffer(loaded), replace(op, tile=loaded), copy
        if isinstance(op, Dot) and tensor_memory:
            stays = op.result in settled and all(_run_in_order(op, other) for other in writers)
            stays = stays or _changes_in_place(op, uses)
            return op if stays else through_partial(op, shape(op.result))
        return op

    return map_ops(body, separate)


def _changes_in_place(dot: Dot, uses: Uses) -> bool:
    """Whether threads change the dot's sum in tensor memory, rather than add up fresh tiles.

    The dots must then wait for the threads, which costs nothing if those supply an operand anyway.
    """

    def is_computed(tile: tirx.Buffer) -> bool:
        return any(read_tiles(op) for op in uses.writers[tile] if not isinstance(op, Load))

    def suits(op: TileOp) -> bool:
        if not isinstance(op, Dot):
            return isinstance(op, Elementwise | Load)
        return _run_in_order(dot, op) and not op.overwrites and any(map(is_computed, (op.a, op.b)))

    is_split = any(isinstance(op, SumSplits) for op in uses.ops)
    writers = uses.writers[dot.result]
    return dot.result in uses.changed_sums and all(map(suits, writers)) and not is_split


def _run_in_order(dot: Dot, other: TileOp) -> bool:
    """tcgen05 keeps the order of the MMAs into one sum only if they are of one kind."""

    def kind(op: Dot) -> tuple[int, str, int]:
        return max(op.a.dtype.bits, 8), op.scale_dtype, op.scale_block

    return isinstance(other, Dot) and kind(dot) == kind(other)


def _read_before_stored(body: tirx.Stmt, outputs: set[tirx.Buffer]) -> tirx.Stmt:
    """Threads that read an output all finish before any goes on to store it."""

    def meet(op: TileOp) -> Code:
        if not isinstance(op, Elementwise) or outputs.isdisjoint(variables(op.value)):
            return op
        read = tile_like(op.tile)
        copy = elementwise(op.tile, lambda i, j: read[i, j])
        return tirx.AllocBuffer(read), replace(op, tile=read), SyncConsumers(), copy

    return map_ops(body, meet) if outputs else body


def _written_then_read(block: tirx.Stmt) -> set[tirx.Buffer]:
    """The tiles whose own block reads them only after the last statement that writes them."""
    found: set[tirx.Buffer] = set()
    read: set[tirx.Buffer] = set()
    for stmt in statements(block):
        if isinstance(stmt, tirx.AllocBuffer):
            found.add(stmt.buffer)
        ops = list(tile_ops(stmt))
        read.update(tile for op in ops for tile in read_tiles(op))
        found.difference_update(read & set(map(written_tile, ops)))
        if not as_tile_op(stmt):
            map_blocks(stmt, lambda body: found.update(_written_then_read(body)))
    return found


class _TileHomes:
    def __init__(self, body: tirx.Stmt) -> None:
        self.uses, self.mapped, self.steps = Uses(body), mapped_tensors(body), count()
        # The tiles that take the place of one, by the kind of reader that each serves.
        self.twins: dict[tirx.Buffer, dict[object, tirx.Buffer]] = defaultdict(dict)
        self.packed: dict[tirx.Buffer, tirx.Buffer] = {}

    def supply(self, op: TileOp) -> Code:
        """The operation, reading each tile where it can, after any copies that this takes."""
        copies: list[Code] = []
        match op:
            case Dot():
                op = self._through_registers(op, copies)
                names = [name for name in _DOT_INPUTS if getattr(op, name) is not None]
                names = names[op.a.scope() == "packed" :]
                op = replace(op, **{name: self._for_dot(op, name, copies) for name in names})
            case Elementwise():
                own = partial(_is_own_element, op)
                op = replace(op, value=self._for_threads(op.value, own, copies))
            case Recompute():
                a, b = self._for_threads(ir.Tuple([op.a, op.b]), lambda _: False, copies).fields
                op = replace(op, a=a, b=b)
            case Reduce():
                op = replace(op, source=self._in_registers(op.source, copies))
            case Extract():  # Every role reads it.
                held, shared = (
                    self._in_registers(op.tile, copies),
                    tile_like(op.tile, scope="shared"),
                )
                op = replace(op, tile=_copied(held, shared, _ONE_SLOT, copies))
            case Store() if op.mask is None and (op.tensor in self.mapped or not is_plain(op)):
                # Consumers fill it, so that it follows whatever they have read of the tensor.
                staged = tile_like(op.tile, scope="shared")
                op = replace(op, tile=_copied(op.tile, staged, _ONE_SLOT, copies))
            case Store():
                op = replace(op, tile=self._in_registers(op.tile, copies))
        return copies, op

    def write(self, op: TileOp) -> Iterator[Code]:
        """The operation, once for each twin of its tile."""
        if not isinstance(op, Load | Elementwise) or op.tile not in self.twins:
            yield op
            return
        for reader, twin in self.twins[op.tile].items():
            by_consumers = isinstance(op, Elementwise) and tiles_in(op.value)
            yield tirx.AllocBuffer(twin, _ONE_SLOT if by_consumers else {})
            if isinstance(op, Load) and reader != "threads" and str(twin.dtype) == "float32":
                # The MMA would cut float32 short, where TMA can round it.
                yield replace(op, tile=twin, box=replace(op.box, round_to_tf32=True))
            else:
                yield replace(op, tile=twin)

    def _is_loaded(self, tile: tirx.Buffer) -> bool:
        if not self.uses.writers[tile]:
            raise mistake(tile, f"{tile.name} is read, but never written")
        return isinstance(self.uses.writers[tile][0], Load)

    def _twin(self, tile: tirx.Buffer, reader: object, scope: str) -> tirx.Buffer:
        if reader == "threads" and tile.dtype.bits < 8:
            raise mistake(tile, f"only a dot can read {tile.name}, which is {tile.dtype}")
        return self.twins[tile].setdefault(reader, tile_like(tile, scope=scope))

    def _through_registers(self, dot: Dot, copies: list[Code]) -> Dot:
        """The dot with A read into registers, if A's load asks for that."""
        load = self.uses.writers[dot.a][0] if self._is_loaded(dot.a) else None
        if not isinstance(load, Load) or load.read == "none":
            return dot
        if dot.a not in self.packed:
            order, shared = -1 if dot.transpose_a else 1, self._twin(dot.a, "threads", "shared")
            size = shape(dot.result)[0], dot.depth
            tile = self.packed[dot.a] = tile_like(dot.a, size, scope="packed")
            copies += tirx.AllocBuffer(tile), elementwise(tile, lambda *at: shared[at[::order]])
        return replace(dot, a=self.packed[dot.a], transpose_a=False)

    def _for_dot(self, dot: Dot, name: str, copies: list[Code]) -> tirx.Buffer:
        tile = getattr(dot, name)
        reader = name, getattr(dot, f"transpose_{name}", None)
        if self._is_loaded(tile):  # 16 bits lie alike whichever way round a dot takes them.
            return self._twin(tile, name if tile.dtype.bits == 16 else reader, "shared")
        packs = reader == ("a", False) and tile.dtype.bits == 16 and not dot.side_inputs
        writer, *others = self.uses.writers[tile]
        if isinstance(writer, Elementwise) and not others:
            if not tiles_in(writer.value):
                return self._twin(tile, reader, "shared")
            if all(_reads_alike(dot, other, name) for other in self.uses.readers[tile]):
                return self._twin(tile, reader, "packed" if packs else "shared")
        return _copied(
            tile, tile_like(tile, scope="packed" if packs else "shared"), _ONE_SLOT, copies
        )

    def _in_registers(self, tile: tirx.Buffer, copies: list[Code]) -> tirx.Buffer:
        if not self._is_loaded(tile):
            return tile
        return _copied(self._twin(tile, "threads", "shared"), tile_like(tile), {}, copies)

    def _for_threads(
        self, value: ir.Expr, is_own: Callable[[ir.TensorLoad], bool], copies: list[Code]
    ) -> ir.Expr:
        notes, exchanged = _ONE_SLOT | {EXCHANGE: next(self.steps)}, {}

        def read(load: ir.TensorLoad) -> ir.Expr:
            tile = load.source
            if is_tile(tile) and self._is_loaded(tile):
                return self._twin(tile, "threads", "shared")[tuple(load.indices)]
            if not is_tile(tile) or is_own(load):
                return load
            if tile not in exchanged:
                exchanged[tile] = _copied(tile, tile_like(tile, scope="shared"), notes, copies)
            return exchanged[tile][tuple(load.indices)]

        return tvm_ffi.structural_map(value, (ir.TensorLoad, read))


_DOT_INPUTS = "a", "b", "positions", "scales_a", "scales_b"


def _reads_alike(dot: Dot, other: TileOp, name: str) -> bool:
    """Whether `other` is a dot that has that input once and in the same way."""
    tile, turn = getattr(dot, name), f"transpose_{name}"
    return (
        isinstance(other, Dot)
        and read_tiles(other).count(tile) == 1
        and tile.same_as(getattr(other, name))
        and getattr(other, turn, None) == getattr(dot, turn, None)
        and bool(other.side_inputs) == bool(dot.side_inputs)
    )


def _copied(
    tile: tirx.Buffer, copy: tirx.Buffer, notes: dict[str, int], code: list[Code]
) -> tirx.Buffer:
    code += tirx.AllocBuffer(copy, notes), elementwise(copy, lambda i, j: tile[i, j])
    return copy


def _is_own_element(step: Elementwise, load: ir.TensorLoad) -> bool:
    """Whether the thread that computes an element holds what it reads for it."""
    (rows, columns), (row, column) = shape(load.source), load.indices
    own_row = rows == shape(step.tile)[0] and (rows == 1 or row.same_as(step.row))
    own_column = columns == shape(step.tile)[1] and column.same_as(step.column)
    return own_row and (columns == 1 or own_column)


def _with_short_rings(body: tirx.Stmt) -> tirx.Stmt:
    """One slot serves a tile filled once beside a loop of loads, or that cannot be made ahead."""
    uses = Uses(body)
    looped = {written_tile(op) for op in looped_ops(body)}
    loads = (op for op in uses.ops if isinstance(op, Load) or is_copied_in(op))
    streams = any(written_tile(op) in looped for op in loads)
    steps = [op for op in uses.ops if isinstance(op, Elementwise) and tiles_in(op.value)]
    slots = {step.tile: PACKED_SLOTS for step in steps if is_decoded(step)}
    awaited = {step.tile for step in steps} & looped - slots.keys()
    dots = (op for op in uses.ops if isinstance(op, Dot))
    slots |= {dot.result: 1 for dot in dots if awaited & set(read_tiles(dot))}
    slots |= dict.fromkeys(uses.changed_sums, 1)

    def note(allocation: tirx.AllocBuffer) -> tirx.Stmt:
        tile = allocation.buffer
        if streams and tile.scope() in ("shared", "packed") and tile not in looped:
            slots[tile] = 1
        notes = {SLOTS: slots[tile]} if tile in slots else {}
        return tirx.AllocBuffer(tile, {**allocation.annotations, **notes})

    return tvm_ffi.structural_map(body, (tirx.AllocBuffer, note))
