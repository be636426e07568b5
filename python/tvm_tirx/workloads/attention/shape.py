"""One attention's tensors and tiles, which all of its programs share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from tvm import ir, tirx
from tvm.script import tirx as T

from ... import tile
from ...backend.cuda.hardware import TMA
from ...ir import seq
from ...ir.host_queries import check
from ...ir.powers import next_power_of_2
from ...plan import PLAN_ATTRIBUTE
from ...tile import Tile
from ...tile_ir.program import READ_WITHIN
from ...tile_ir.tensors import SECTOR_BYTES
from ...tiling.activations import with_quick_tanh
from .sequences import KEYS, QUERIES, Batched, Loader, Packed, Span
from .variant import Band, Variant

_PANEL = 32  # TMA and the MMA are far slower on a tile whose swizzle spans fewer 16-bit values.
# The planes of `stats`. The last two give a probability exactly, however large its score.
LOG_SUM_EXP, ROW_MAX, INVERSE_SUM = range(3)


class Item(NamedTuple):
    """A work item. Among queries, its `head` counts groups."""

    split: Any
    batch: Any
    head: Any
    number: Any


@dataclass(frozen=True, eq=False)
class Shape:
    """A step multiplies `rows` of queries by `columns` keys.

    With a `group` of more than 1, the rows are a few queries of each of the heads that share their
    keys. That many heads are padded to a power of two. A row keeps its running maximum until a
    score is more than `lag` above it, in base two, so that few steps rescale (arXiv 2603.05451).
    """

    head_size: int
    value_size: int
    dtype: str
    variant: Variant
    sequences: Batched
    rows: int
    columns: int
    group: int = 1
    lag: int = 0

    @cached_property
    def inputs(self) -> tuple[tirx.Buffer, tirx.Buffer, tirx.Buffer]:
        return (
            self.tensor("q", QUERIES, self.head_size),
            self.tensor("k", KEYS, self.head_size),
            self.tensor("v", KEYS, self.value_size),
        )

    @property
    def tables(self) -> tuple[tirx.Buffer, ...]:
        """What each program takes ahead of its own tensors."""
        seeds = [self.variant.dropout.seed] if self.variant.dropout else []
        return *self.sequences.tables, *self.variant.mods.captured, *seeds

    @property
    def heads(self) -> Any:
        heads, key_heads = self.sequences.heads
        return key_heads * self.group if self.group > 1 else heads

    @property
    def widths(self) -> tuple[int, int]:
        """Those of the tiles of keys and of values. A load gives zeros past a head's end."""
        return padded(self.head_size), padded(self.value_size)

    def tensor(self, name: str, side: int, width: int) -> tirx.Buffer:
        return self.sequences.tensor(name, (*self.axes(side), width), self.dtype)

    def axes(self, side: int) -> tuple[Any, ...]:
        """Those of a tensor but its last. Queries in groups have an axis for their members."""
        sequences = self.sequences
        if side == QUERIES and self.group > 1:
            return sequences.batch, sequences.heads[KEYS], self.group, sequences.rows[side]
        return sequences.batch, sequences.heads[side], sequences.rows[side]

    def by_query(self, name: str, *outer: Any) -> tirx.Buffer:
        """A float32 for each batch, head and query, after some `outer` axes."""
        inner = self.sequences.batch, self.heads, self.sequences.rows[QUERIES]
        return tirx.decl_buffer((*outer, *inner), "float32", name)

    def height(self, side: int) -> int:
        """The positions of a tile."""
        return self.rows // next_power_of_2(self.group) if side == QUERIES else self.columns

    def positions(self, block: ir.Expr, side: int) -> tuple[ir.Expr, ir.Expr]:
        """The first query or key of a tile, and the one after its last."""
        return block * self.height(side), (block + 1) * self.height(side)

    def span(self, batch: ir.Expr, number: ir.Expr, side: int) -> Span:
        return self.sequences.span(batch, number, side, self.height(side))

    def band(self, span: Span) -> Band:
        return Band(self.variant, *span.lengths)

    def key_head(self, head: ir.Expr) -> ir.Expr:
        heads, key_heads = self.sequences.heads
        return head if self.group > 1 else head * key_heads // heads

    def heads_and_queries(self, head: ir.Expr, block: ir.Expr) -> tuple[Any, Any]:
        """Those of a tile's rows, as columns. A row of padding has a query past any length."""
        row: Any = tile.arange(self.rows)[:, None]
        if self.group == 1:
            return head, block * self.rows + row
        height = self.height(QUERIES)
        member, query = row // height, block * height + row % height
        beyond = self.sequences.rows[QUERIES]
        return head * self.group + member, tile.where(member < self.group, query, beyond)

    def loader(self, x: tirx.Buffer, batch: Any, span: Span, side: int) -> Loader:
        """What loads a step's tile, given its head and its number."""
        height, width = self.height(side), padded(int(x.shape[-1]))
        load = self.sequences.loader(x, batch, span, side, (height, width))
        return lambda head, block: load(head, block * height).astype(self.dtype)

    def load(self, x: tirx.Buffer, batch: Any, head: Any, span: Span, side: int) -> Any:
        """The work item's own tile. Rows past its sequence may hold anything: none is stored."""
        height, width = self.height(side), padded(int(x.shape[-1]))
        first = span.starts[side] + span.block * height
        if side == QUERIES and self.group > 1:
            box = self.rows // height, height, width
            return tile.load(x, [batch, head, 0, first, 0], box).reshape(-1, width)
        return tile.load(x, [batch, head, first, 0], (height, width))

    def store(self, x: tirx.Buffer, batch: Any, head: Any, span: Span, side: int, y: Any) -> None:
        """Stores the work item's own tile."""
        height = self.height(side)
        if side == QUERIES and self.group > 1:
            box = y.reshape(-1, height, y.shape[1])
            tile.store(x, [batch, head, 0, span.block * height, 0], box)
        else:
            self.sequences.store(x, [batch, head], span, side, span.block * height, y)

    def part(self, item: Item, is_split: bool) -> Any:
        """The first index of a work item's results, in their tensor or else in its `parts_of`."""
        first = tirx.max(item.split * self.sequences.batch, 0)  # TMA stores at no negative index.
        return first + item.batch if is_split else item.batch

    def copy_column(self, copy: Any, x: Any, at: list[Any], span: Span, *value: Tile) -> Any:
        """`tile.load` or `tile.store` of a work item's part of a tensor `by_query`.

        `at` has the outer indices and then its head.
        """
        heads, queries = self.heads_and_queries(at[-1], span.block)
        indices = [*at[:-1], heads, span.starts[QUERIES] + queries]
        return copy(x, indices, *value, mask=queries < span.lengths[QUERIES])

    def program(
        self, work: Callable[..., None], side: int, tensors: Iterable[Any], splits: Any = 1
    ) -> tirx.PrimFunc:
        """Runs `work(item, span)` on each tile of one side, `splits` times."""
        sequences, heads, key_heads = self.sequences, self.heads, self.sequences.heads[KEYS]

        @T.prim_func(check_well_formed=False)
        def main() -> None:
            assert heads == heads // T.max(key_heads, 1) * key_heads, "k's heads must divide q's."
            for split in T.parallel(splits):
                for b in T.parallel(sequences.batch):
                    for head in T.parallel(self.axes(side)[1]):
                        for number in T.parallel(sequences.tiles(side, self.height(side))):
                            span = T.meta_var(self.span(b, number, side))
                            if sequences.holds(span, side, self.height(side)):
                                work(Item(split, b, head, number), span)

        plan: dict[str, Any] = {"occupancy": 1} if side == KEYS else {}  # Its sums fill registers.
        # The planner cannot tell here. Most masks are causal, and this order harms no other.
        is_hidden = isinstance(splits, tirx.Var) or isinstance(sequences, Packed)
        if self.variant.mods.mask or (self.variant.causal and is_hidden):
            plan["longest"] = "first" if side == KEYS else "last"
        main = main.with_attr(PLAN_ATTRIBUTE, plan) if plan else main
        return self.function(main, tensors)

    def function(self, main: tirx.PrimFunc, tensors: Iterable[Any]) -> tirx.PrimFunc:
        """The body of `main`, for the tables and tensors that TMA can address.

        That spares a second kernel.
        """
        params = [*self.tables, *tensors]
        buffers = filter(tirx.is_buffer_var, params)
        steps = [
            (x, TMA.alignment_bytes * 8 // y.dtype.bits) for y in buffers for x in y.strides[:-1]
        ]
        aligned = [tirx.all(step % unit == 0, step >= 0) for step, unit in steps]
        checks = [check(x, "A stride is no multiple of 16 bytes.") for x in aligned]
        body = main.body if self.dtype == "float32" else with_quick_tanh(main.body)
        func = tirx.PrimFunc(params, seq(checks, body), attrs=main.attrs)
        clamped = [x.name for x in self.variant.mods.clamped]
        return func.with_attr(READ_WITHIN, clamped) if clamped else func


def parts_of(x: tirx.Buffer, splits: tirx.Var | None = None) -> tirx.Buffer:
    """Any `splits` of a tensor, in float32 and one after another."""
    if splits is None:
        return x
    return tirx.decl_buffer((splits * x.shape[0], *x.shape[1:]), "float32", f"{x.name}_parts")


def padded(size: int) -> int:
    """Rows that straddle L2's sectors cost more in narrow panels than the zeros of wide ones do."""
    panel = 2 * _PANEL if size > 2 * _PANEL and size * 2 % SECTOR_BYTES else _PANEL
    return -(-size // panel) * panel
