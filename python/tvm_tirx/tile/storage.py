"""Materialises lazy tiles: allocates their buffers, and emits the operations that fill them."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import tvm_ffi
from tvm import ir, sym, tirx
from tvm.script.ir_builder import IRBuilder

from ..ir import collect
from ..tile_ir import ops
from . import shapes
from .shapes import Indices, Shape
from .source import current_span, emit
from .values import Tile


@dataclass(eq=False)
class Storage:
    """A tile's buffer, or a pending operation that gets its buffer when the result is first used.
    Attributes:
        operation: Makes the operation, given the buffer for its result.
        initial: What that buffer must hold beforehand.
    """

    matrix: tuple[int, int]
    dtype: str
    name: str = ""
    operation: Callable[[tirx.Buffer], Any] | None = None
    initial: Tile | None = None
    buffer: tirx.Buffer = None
    span: ir.Span = field(default_factory=current_span)

    @property
    def is_pending(self) -> bool:
        return self.buffer is None

    def settled(self) -> tirx.Buffer:
        """The buffer, after emitting the operation if it is still pending."""
        if self.is_pending:
            buffer = allocate(self.name, self.matrix, self.dtype, self.span)
            self.run_into(buffer)
            self.buffer = buffer
        return self.buffer

    def run_into(self, buffer: tirx.Buffer) -> None:
        assert self.operation
        if self.initial is not None:
            write(buffer, self.initial)
        emit(self.operation(buffer))
        _loads.waiting.pop(self, None)

    def tile(self, shape: Shape) -> Tile:
        def element(indices: Indices) -> ir.Expr:
            return self.settled()[tuple(shapes.reshaped(indices, shape, self.matrix))]

        return Tile(shape, self.dtype, element, self, as_column=self.matrix[1] == 1)


class _Loads(threading.local):
    def __init__(self) -> None:
        self.waiting: dict[Storage, IRBuilder] = {}


_loads = _Loads()


def before_any_store(load: Storage) -> Storage:
    """Register a pending load, so that it is emitted before the next store.

    A plain Python function may load, store, and only then use what it loaded.
    """
    _loads.waiting[load] = IRBuilder.current()
    return load


def settle_loads() -> None:
    """Emit every load that is still pending."""
    waiting, _loads.waiting = _loads.waiting, {}
    for load, builder in waiting.items():
        if builder.same_as(IRBuilder.current()):  # else its parse has failed
            load.settled()


def allocate(name: str, matrix: tuple[int, int], dtype: str, span: ir.Span = None) -> tirx.Buffer:
    buffer = ops.new_tile(name, *matrix, dtype, span=span or current_span())
    emit(tirx.AllocBuffer(buffer))
    return buffer


def copied(value: Tile, name: str, matrix: tuple[int, int] | None = None) -> Tile:
    """Write the value to a new buffer, and return the tile that reads it."""
    buffer = allocate(name, matrix or value.matrix, value.dtype)
    write(buffer, value)
    return tile_of(buffer, value.shape)


def tile_of(buffer: tirx.Buffer, shape: Shape | None = None) -> Tile:
    matrix = ops.shape(buffer)
    return Storage(matrix, str(buffer.dtype), buffer=buffer).tile(
        matrix if shape is None else shape
    )


def stored(value: Tile) -> Tile:
    """The value in a buffer, from here on, for what reads it often or at other places."""
    if value.storage is None:
        return copied(value, "source")
    value.storage.settled()
    return value


def overwrite(held: Tile, value: Tile) -> None:
    """Change a tile that `copied` has made."""
    assert held.storage
    write(held.storage.buffer, value)


def buffer_of(value: Tile, name: str, matrix: tuple[int, int]) -> tirx.Buffer:
    """A buffer that holds the value now: its own, if it has one of this shape."""
    if value.storage is None or value.storage.matrix != matrix:
        value = copied(value, name, matrix)
    assert value.storage
    return value.storage.settled()


def write(buffer: tirx.Buffer, value: Tile) -> None:
    """`buffer = value`, through a temporary if the value reads what it would overwrite."""
    matrix, storage = ops.shape(buffer), value.storage
    if storage and storage.is_pending and storage.matrix == matrix:
        assert storage.operation
        if buffer not in ops.read_tiles(storage.operation(buffer)):
            return storage.run_into(buffer)
    elif storage and buffer.same_as(storage.buffer):
        return None
    step = elements(value, buffer)
    place = step.row, step.column
    loads = (x for x in collect([step.value], ir.TensorLoad) if x.source.same_as(buffer))
    axes = (axis for x in loads for axis in zip(x.indices, place, matrix, strict=True))
    if any(extent > 1 and not index.same_as(own) for index, own, extent in axes):
        step = elements(copied(value, f"new_{buffer.name}", matrix), buffer)
    return emit(step.statement())


def elements(value: Tile, buffer: tirx.Buffer) -> ops.Elementwise:
    """The step that would write the value to the buffer."""
    matrix, own = ops.shape(buffer), (tirx.Var("i", "int32"), tirx.Var("j", "int32"))
    element = value.element(shapes.reshaped(own, matrix, value.shape))
    analyzer = sym.Analyzer()
    for index, extent in zip(own, matrix, strict=True):
        analyzer.bind(index, ir.Range(extent))

    def simplified(load: ir.TensorLoad) -> ir.Expr:
        if not ops.is_tile(load.source):
            return load
        return load.source[tuple(analyzer.simplify(index) for index in load.indices)]

    return ops.Elementwise(
        buffer, *own, tvm_ffi.structural_map(element, (ir.TensorLoad, simplified))
    )


def reads(value: Tile) -> set[tirx.Buffer]:
    """The buffers that writing the value would read."""
    unused, storage = ops.new_tile("unused", *value.matrix, value.dtype), value.storage
    if not (storage and storage.is_pending and storage.operation):
        return set(ops.tiles_in(elements(value, unused).value))
    initial = set() if storage.initial is None else reads(storage.initial)
    return {*ops.read_tiles(storage.operation(unused)), *initial}
