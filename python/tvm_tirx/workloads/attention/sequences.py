"""How sequences lie in memory: in a batch, packed end to end, or with their keys in pages.

Each gives a work item its `Span`, and then copies tiles of one head's rows. Beyond a sequence's end
a step's load gives zeros, whatever the memory holds, and a store writes nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import gcd
from typing import Any, NamedTuple

from tvm import DataType, ir, tirx
from tvm.script import tirx as T

from ... import tile
from ...backend.cuda.hardware import TMA
from ...ir.build import assign, local, seq, when
from ...tile import Tile
from ...tile.source import emit
from ...tile.values import mapped
from ...tile_ir.runs import SHORTEST_RUN, fits_a_box

QUERIES, KEYS = 0, 1  # the two sides

type Shape = tuple[int, int]
type Loader = Callable[[Any, Any], Tile]  # of a head and a place along it


class Span(NamedTuple):
    """A work item's sequence, which of its tiles it has, and each side's first row and length."""

    sequence: Any
    block: Any
    starts: tuple[Any, Any]
    lengths: tuple[Any, Any]


def size(name: str) -> tirx.Var:
    return tirx.Var(name, "int32")


def tile_count(rows: Any, height: int, packed: Any = None) -> Any:
    """The tiles of so many `rows`, which may hold that many `packed` sequences.

    Each of those has a spare tile, so that it may start one of its own.
    """
    return (rows + (height - 1)) // height if packed is None else rows // height + packed


class Batched:
    """Tensors are (batch, heads, length, head size). If `strided`, only their last stride is 1."""

    def __init__(self, strided: bool = False) -> None:
        self.strided, self.batch = strided, size("batch")
        self.heads: tuple[Any, Any] = size("heads"), size("key_heads")
        self.rows: tuple[Any, Any] = size("queries"), size("keys")
        self.tables: tuple[tirx.Buffer, ...] = ()

    def tensor(self, name: str, shape: tuple[Any, ...], dtype: str) -> tirx.Buffer:
        steps = [size(f"{name}_stride{axis}") for axis in range(len(shape) - 1)]
        return tirx.decl_buffer(shape, dtype, name, strides=[*steps, 1] if self.strided else None)

    def tiles(self, side: int, height: int) -> ir.Expr:
        """The work items along one side, for each batch and head. Each has `height` rows."""
        return tile_count(self.rows[side], height)

    def span(self, batch: ir.Expr, item: ir.Expr, side: int, height: int) -> Span:
        return Span(batch, item, (0, 0), self.rows)

    def first_tile(self, span: Span, side: int, height: int) -> Any:
        """The number of the work item that has the sequence's first rows."""
        return 0

    def holds(self, span: Span, side: int, height: int) -> Any:
        """Whether a work item's tile has any of its sequence's rows."""
        return True

    def loader(self, x: tirx.Buffer, batch: Any, span: Span, side: int, shape: Shape) -> Loader:
        """What loads a head's tile from a row on."""
        return lambda head, row: tile.load(x, [batch, head, row, 0], shape)

    def store(
        self, x: tirx.Buffer, at: list[Any], span: Span, side: int, row: Any, y: Tile
    ) -> None:
        tile.store(x, [*at, row, 0], y)


class Packed(Batched):
    """A batch of one, which each side's cumulative lengths cut into sequences."""

    def __init__(self) -> None:
        super().__init__(strided=True)
        cuts = (size("cuts"),)
        self.tables = tuple(tirx.decl_buffer(cuts, "int32", f"cu_seqlens_{x}") for x in "qk")

    def tiles(self, side: int, height: int) -> ir.Expr:
        return tile_count(self.rows[side], height, self.tables[side].shape[0] - 1)

    def span(self, batch: ir.Expr, item: ir.Expr, side: int, height: int) -> Span:
        sequence = _owner(self.tables[side], item, height)
        (q_start, queries), (k_start, keys) = (
            _rows_of(*x, sequence) for x in zip(self.tables, self.rows, strict=True)
        )
        span = Span(sequence, None, (q_start, k_start), (queries, keys))
        block, beyond = item - self.first_tile(span, side, height), self.rows[side] // height + 1
        block = tirx.max(tirx.Select(block < 0, beyond, block), 0)
        return span._replace(block=_named("block", block))

    def first_tile(self, span: Span, side: int, height: int) -> Any:
        return span.starts[side] // height + span.sequence

    def holds(self, span: Span, side: int, height: int) -> Any:
        return span.block * height < span.lengths[side]

    def loader(self, x: tirx.Buffer, batch: Any, span: Span, side: int, shape: Shape) -> Loader:
        start, sizes = x.ptr_to([batch, 0, span.starts[side], 0]), list(x.shape)[1:]
        sizes[1] = span.lengths[side]
        rows = tile.make_tensor_descriptor(start, sizes, list(x.strides)[1:], (1, *shape))
        return lambda head, row: rows.load([head, row, 0]).reshape(shape)

    def store(
        self, x: tirx.Buffer, at: list[Any], span: Span, side: int, row: Any, y: Tile
    ) -> None:
        _store_rows(x, [*at, span.starts[side] + row, 0], y, span.lengths[side] - row)


@dataclass(frozen=True)
class Pages:
    """The keys or the values, as a matrix whose rows are a `pitch` apart. Strides count rows."""

    dtype: str
    pitch: int
    page_stride: int
    head_stride: int
    slot_stride: int

    def suit_tma(self, slots: int, width: int) -> bool:
        """Whether TMA takes runs of a page's slots. Otherwise it goes by rows, or threads do."""
        is_wide = width * DataType(self.dtype).bits // 8 % TMA.shared_alignment_bytes == 0
        return is_wide and fits_a_box(gcd(slots, SHORTEST_RUN), self.slot_stride)


class Paged(Batched):
    """A table gives each sequence's pages of so many `slots`. Its length is read too."""

    def __init__(self, slots: int, heads: tuple[int, int], keys: Pages, values: Pages) -> None:
        super().__init__(strided=True)
        self.slots, self.pages, most = slots, {"k": keys, "v": values}, size("most_pages")
        self.heads = heads
        self.rows = self.rows[QUERIES], most * slots
        self.tables = (
            tirx.decl_buffer((self.batch, most), "int32", "block_table"),
            tirx.decl_buffer((self.batch,), "int32", "lengths"),
        )

    def tensor(self, name: str, shape: tuple[Any, ...], dtype: str) -> tirx.Buffer:
        if name not in self.pages:
            return super().tensor(name, shape, dtype)
        pages, matrix = self.pages[name], (size(f"{name}_rows"), shape[-1])
        return tirx.decl_buffer(matrix, pages.dtype, name, strides=[pages.pitch, 1])

    def span(self, batch: ir.Expr, item: ir.Expr, side: int, height: int) -> Span:
        keys = _named("keys", tirx.min(tirx.max(self.tables[1][batch], 0), self.rows[KEYS]))
        return Span(batch, item, (0, 0), (self.rows[QUERIES], keys))

    def loader(self, x: tirx.Buffer, batch: Any, span: Span, side: int, shape: Shape) -> Loader:
        pages = self.pages[x.name]

        def row_of(head: ir.Expr, key: ir.Expr) -> ir.Expr:
            page, slot = key // self.slots, key % self.slots
            row = self.tables[0][batch, page] * pages.page_stride + slot * pages.slot_stride
            return tirx.if_then_else(key < span.lengths[KEYS], row + head * pages.head_stride, -1)

        def load(head: ir.Expr, first: ir.Expr) -> Tile:
            rows = mapped(
                lambda offset: row_of(head, first + offset), "int32", tile.arange(shape[0])
            )
            return tile.gather(x, rows, 0, shape[1])

        return load


def _store_rows(x: tirx.Buffer, origin: list[Any], value: Tile, count: ir.Expr) -> None:
    """Each branch computes the value as it stores it, so that it is never held whole."""
    with T.If(count >= value.shape[0]):
        with T.Then():
            tile.store(x, origin, value)
        with T.Else():
            tile.store(x, origin, value, tile.arange(value.shape[0])[:, None] < count)


def _named(name: str, value: ir.Expr) -> ir.Expr:
    """The value, computed here and once."""
    emit(tirx.Bind(var := size(name), value))
    return var


def _owner(starts: tirx.Buffer, item: ir.Expr, height: int) -> ir.Expr:
    """The last sequence whose first tile is no later than `item`, by bisection."""
    low, high = local("low", "int32"), local("high", "int32")
    middle = size("middle")
    is_reached = tirx.max(starts[middle], 0) // height <= item - middle
    step = (
        tirx.Bind(middle, (low[0] + high[0]) >> 1),
        when(is_reached, assign(low, middle), assign(high, middle)),
    )
    emit(map(tirx.AllocBuffer, (low, high)), assign(low, 0), assign(high, starts.shape[0] - 1))
    emit(tirx.While(low[0] + 1 < high[0], seq(step)))
    return _named("sequence", low[0])


def _rows_of(starts: tirx.Buffer, rows: ir.Expr, sequence: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
    """A sequence's first row and its length, both within the tensor."""
    start = _named("start", tirx.min(tirx.max(starts[sequence], 0), rows))
    return start, _named("length", tirx.min(tirx.max(starts[sequence + 1], start), rows) - start)
