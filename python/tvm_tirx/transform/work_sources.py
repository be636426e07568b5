"""Where a cluster's work items come from: the grid's tiles in some order, or pieces of them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import NamedTuple

from tvm import ir, tirx

from ..backend.cuda import native
from ..ir import Code, Operation, as_operation, constant, divide, seq, simplify, statements
from ..ir.host_queries import Counters, Once, Scratch, SmCount, StreamingClusters, TailSteps, region
from ..plan import Plan
from ..tile_ir.ops import OwnSteps, Piece, SumSplits, shape, tile_ops
from ..tile_ir.program import map_ops
from ..tile_ir.stream_k import counters_a_tile
from .kernel import defined_id, scope_id

PARTIALS, COUNTERS = "partials", "counters"  # the names of stream-K's regions of scratch memory
# With fewer, the clusters of a causal product end 10% apart and not 6%. More would overfill L2.
_SECTION_WAVES = 3


class Pinned(Operation):
    """`value`, computed here and now. The compilers would sink its divisions into the K loop."""

    result_dtype = "int32"
    value: ir.Expr


class Division(NamedTuple):
    """How stream-K cuts each tile of the last wave: into `runs`, and perhaps a `tail` of steps."""

    clusters: int
    runs: int
    tail: int


@lru_cache(maxsize=4096)  # The search asks about the same waves again and again.
def division_of(tiles: int, steps: int, resident: int, least_gain: int) -> Division | None:
    """What a launcher finds for those values, or None if it leaves the tiles whole."""
    wave = tiles, steps, resident, least_gain
    clusters = native.call("streaming_clusters", *wave) if tiles and least_gain else 0
    return (
        Division(clusters, clusters // tiles, native.call("tail_steps", *wave))
        if clusters
        else None
    )


class WorkSource:
    """Each work item is one of the grid's `tiles`, the one that `tile` numbers."""

    def __init__(self, tiles: ir.Expr, body: tirx.Stmt, plan: Plan) -> None:
        self.tiles, self.body, self.plan = tiles, body, plan
        self.clusters, self.work = _variables("clusters", "work")
        self.cta = scope_id("cta", self.clusters * plan.cluster_size, "kernel", "cta")
        self.tile = self.work

    @property
    def resident(self) -> ir.Expr:
        return divide(SmCount().call() * self.plan.occupancy, self.plan.cluster_size)[0]

    def host(self) -> Code:
        strides = self.plan.scheduler == "persistent"
        return tirx.Bind(
            self.clusters, tirx.min(self.tiles, self.resident) if strides else self.tiles
        )

    def device(self, indices: Code) -> Code:
        """The loop over the work items. `indices` finds the grid's indices from `tile`."""
        return self.cta, self._loop(self.tiles, indices, self.body)

    def _loop(self, items: ir.Expr, *body: Code) -> tirx.Stmt:
        return tirx.For(self.work, 0, items, tirx.ForKind.PARALLEL, seq(body))


class LongestFirst(WorkSource):
    """Tiles whose time grows or falls along each row of `columns`, dealt so that all end together.

    A section is the rows of a few waves, whose operands stay in L2. It is walked a column at a time
    from the long end, and every other wave is dealt backwards. The last takes the rows left over.
    """

    def __init__(self, rows: ir.Expr, columns: ir.Expr, body: tirx.Stmt, plan: Plan) -> None:
        super().__init__(simplify(rows * columns), body, plan)
        self.rows, self.columns = rows, tirx.max(columns, 1)
        self.tile, self.waves = _variables("tile", "waves")
        self.height, self.last = _variables("height", "last_section")

    def host(self) -> Iterator[Code]:
        yield super().host()
        for var, value in (
            (self.height, divide(_SECTION_WAVES * self.resident - 1, self.columns)[0] + 1),
            (self.last, tirx.max(divide(self.rows, self.height)[0] - 1, 0)),
            (self.waves, divide(self.tiles - 1, tirx.max(self.clusters, 1))[0] + 1),
        ):
            yield tirx.Bind(var, Once(value).call())

    def device(self, indices: Code) -> Code:
        place, top = _variables("place", "top")
        wave, seat = divide(self.work, self.clusters)
        is_backwards = divide(self.waves - wave, 2)[1] == 0  # The last may be partial, so is not.
        dealt = self.work + tirx.Select(is_backwards, self.clusters - 1 - 2 * seat, 0)
        section = tirx.min(divide(place, self.height * self.columns)[0], self.last)
        height = tirx.Select(top < self.last * self.height, self.height, self.rows - top)
        column, row = divide(place - top * self.columns, height)
        column = self.columns - 1 - column if self.plan.longest == "last" else column
        tile = (top + row) * self.columns + column
        pins = _pin(place, dealt), _pin(top, section * self.height), _pin(self.tile, tile)
        return super().device((pins, indices))


class StreamK(WorkSource):
    """The `whole` tiles come first. The K loops of the `left` ones are all cut at the same steps.

                      <-------- runs -------->  tail
        whole + 0:   | cluster 0 | cluster 1 |   6   |
        whole + 1:   | cluster 2 | cluster 3 |   7   |
        whole + 2:   | cluster 4 | cluster 5 |   6   |

    So neighbouring tiles read their common operands at the same time.
    """

    def __init__(self, tiles: ir.Expr, body: tirx.Stmt, plan: Plan) -> None:
        super().__init__(tiles, body, plan)
        self.tile, self.whole, self.left = _variables("tile", "whole", "left")
        self.runs, self.head, self.helpers = _variables("runs", "head", "helpers")
        binds = (stmt for stmt in statements(body) if isinstance(stmt, tirx.Bind))
        asked = {stmt: as_operation(stmt.value) for stmt in binds}
        self.asked = {stmt: op for stmt, op in asked.items() if isinstance(op, OwnSteps)}
        self.loop = next(iter(self.asked.values()))

    @property
    def count(self) -> ir.Expr:
        """The pieces of a tile."""
        return self.runs + tirx.min(self.helpers, 1)

    def host(self) -> Iterator[Code]:
        resident, streamers, tail = _variables("resident", "streamers", "tail")
        last_wave = divide(self.tiles, resident)[1]
        wave = last_wave, self.loop.steps, resident, self.loop.least_gain
        yield tirx.Bind(resident, self.resident)
        yield tirx.Bind(streamers, StreamingClusters(*wave).call())
        yield tirx.Bind(tail, TailSteps(*wave).call())
        runs, helpers = divide(streamers, tirx.max(self.left, 1))
        for var, value in (
            (self.left, tirx.Select(streamers > 0, last_wave, 0)),
            (self.whole, self.tiles - self.left),
            (self.runs, tirx.max(runs, 1)),
            (self.helpers, helpers),
            (self.head, self.loop.steps - tail),
            (self.clusters, tirx.max(tirx.min(self.whole, resident), streamers)),
        ):
            yield tirx.Bind(var, Once(value).call())
        sums = [shape(op.tile) for op in tile_ops(self.body) if isinstance(op, SumSplits)]
        pieces = constant(self.left * self.count * self.plan.cluster_size, "int64")
        yield tirx.Bind(region(PARTIALS), Scratch(pieces * 4 * sum(map(prod, sums))).call())
        counters = self.left * self.plan.cluster_size * counters_a_tile(*sums[0])
        yield tirx.Bind(region(COUNTERS), Counters(counters).call())

    def device(self, indices: Code) -> Iterator[Code]:
        cluster, _ = divide(defined_id(self.cta), self.plan.cluster_size)
        helper, (items,) = cluster - self.left * self.runs, _variables("items")
        tails, _ = divide(self.left - helper + self.helpers - 1, tirx.max(self.helpers, 1))
        pieces = tirx.if_then_else(
            helper < 0, 1, tirx.if_then_else(helper < self.helpers, tails, 0)
        )
        yield self.cta, _pin(items, self.whole + pieces * self.clusters)

        turn, _ = divide(self.work - self.whole, self.clusters)
        own = tirx.if_then_else(
            helper < 0, divide(cluster, self.runs)[0], helper + turn * self.helpers
        )
        tile = self.tile - self.whole
        piece = Piece(tile, tirx.min(cluster - tile * self.runs, self.runs), self.count, self.runs)
        first, end = (divide(x * self.head, self.runs)[0] for x in (piece.number, piece.number + 1))
        count = tirx.Select(helper < 0, end, self.loop.steps) - first
        is_whole = self.work < self.whole
        first, count = (
            tirx.if_then_else(is_whole, *x) for x in ((0, first), (self.loop.steps, count))
        )
        rest = seq(stmt for stmt in statements(self.body) if stmt not in self.asked)
        yield self._loop(
            items,
            _pin(self.tile, tirx.if_then_else(is_whole, self.work, self.whole + own)),
            [_pin(bind.var, first if op.first else count) for bind, op in self.asked.items()],
            indices,
            map_ops(rest, lambda op: replace(op, piece=piece) if isinstance(op, SumSplits) else op),
        )


def _pin(var: ir.Var, value: ir.Expr) -> tirx.Stmt:
    return tirx.Bind(var, Pinned(value).call())


def _variables(*names: str) -> list[ir.Var]:
    return [tirx.Var(name, "int32") for name in names]
