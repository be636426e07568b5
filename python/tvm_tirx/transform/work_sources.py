"""Where a cluster's work items come from: the grid's tiles, or also pieces of their K loops."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import prod

from tvm import ir, tirx

from ..backend.cuda import native
from ..ir import Code, Operation, as_operation, constant, divide, seq, simplify, statements
from ..ir.host_queries import Counters, Once, Scratch, SmCount, StreamingClusters, region
from ..plan import Plan
from ..tile_ir.ops import OwnSteps, Piece, SumSplits, TileOp, shape, tile_ops
from ..tile_ir.program import map_ops
from ..tile_ir.stream_k import counters_a_tile
from .kernel import defined_id, scope_id

PARTIALS, COUNTERS = "partials", "counters"  # the names of stream-K's regions of scratch memory


class Pinned(Operation):
    """`value`, computed here and now. The compilers would sink its divisions into the K loop."""

    result_dtype = "int32"
    value: ir.Expr


def streaming_clusters(tiles: int, steps: int, resident: int, least_gain: int) -> int:
    """What `StreamingClusters` gives for those values."""
    count: int = native.call("streaming_clusters", tiles, steps, resident, least_gain)
    return count


class WorkSource:
    """Each work item is one of the grid's `tiles`, the one that `tile` numbers."""

    def __init__(self, tiles: ir.Expr, body: tirx.Stmt, plan: Plan) -> None:
        self.tiles, self.body, self.plan = tiles, body, plan
        self.clusters, self.work = _variables("clusters", "work")
        self.cta = scope_id("cta", self.clusters * plan.cluster_size, "kernel", "cta")
        self.tile = self.work

    @property
    def resident(self) -> ir.Expr:
        return divide(SmCount().call(), self.plan.cluster_size)[0]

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


class StreamK(WorkSource):
    """The `whole` tiles come first. The K loops of the rest are laid end to end, and cut in runs.

        tiles:     |   whole + 0   |   whole + 1   |   whole + 2   |
        clusters:  |     0     |     1     |     2     |     3     |

    A run is no longer than a loop, so a cluster has at most two pieces: its last two items.
    """

    def __init__(self, tiles: ir.Expr, body: tirx.Stmt, plan: Plan) -> None:
        super().__init__(tiles, body, plan)
        self.tile, self.whole = _variables("tile", "whole")
        self.streamers, self.length = _variables("streamers", "length")
        binds = (stmt for stmt in statements(body) if isinstance(stmt, tirx.Bind))
        asked = {stmt: as_operation(stmt.value) for stmt in binds}
        self.asked = {stmt: op for stmt, op in asked.items() if isinstance(op, OwnSteps)}
        self.loop = next(iter(self.asked.values()))
        self.steps = simplify(tirx.max(self.loop.steps, 1))

    def host(self) -> Iterator[Code]:
        resident, left = _variables("resident", "left")
        last_wave = divide(self.tiles, resident)[1]
        streamers = StreamingClusters(last_wave, self.loop.steps, resident, self.loop.least_gain)
        yield tirx.Bind(resident, self.resident), tirx.Bind(self.streamers, streamers.call())
        for var, value in (
            (left, tirx.Select(self.streamers > 0, last_wave, 0)),
            (self.whole, self.tiles - left),
            (self.length, tirx.max(left * self.steps, 1)),
            (self.clusters, tirx.max(tirx.min(self.whole, resident), self.streamers)),
        ):
            yield tirx.Bind(var, Once(value).call())
        sums = [shape(op.tile) for op in tile_ops(self.body) if isinstance(op, SumSplits)]
        pieces = constant((self.streamers + left) * self.plan.cluster_size, "int64")
        yield tirx.Bind(region(PARTIALS), Scratch(pieces * 4 * sum(map(prod, sums))).call())
        counters = left * self.plan.cluster_size * counters_a_tile(*sums[0])
        yield tirx.Bind(region(COUNTERS), Counters(counters).call())

    def device(self, indices: Code) -> Iterator[Code]:
        cluster, _ = divide(defined_id(self.cta), self.plan.cluster_size)
        start, end, first_tile, items = _variables("run_start", "run_end", "first_tile", "items")
        streams, steps = cluster < self.streamers, self.steps
        yield self.cta
        yield _pin(start, tirx.if_then_else(streams, self._start_of(cluster), 0))
        yield _pin(end, tirx.if_then_else(streams, self._start_of(cluster + 1), 0))
        yield _pin(first_tile, divide(start, steps)[0])
        pieces = divide(end + steps - 1, steps)[0] - first_tile
        yield _pin(items, self.whole + pieces * self.clusters)

        is_whole, is_second = self.work < self.whole, self.work >= self.whole + self.clusters
        streamed = self.whole + first_tile + tirx.Select(is_second, 1, 0)
        origin = (self.tile - self.whole) * steps
        first = tirx.Select(is_whole, 0, tirx.max(start - origin, 0))
        count = tirx.Select(is_whole, self.loop.steps, tirx.min(end - origin, steps) - first)
        rest = seq(stmt for stmt in statements(self.body) if stmt not in self.asked)
        yield self._loop(
            items,
            _pin(self.tile, tirx.Select(is_whole, self.work, streamed)),
            [_pin(bind.var, first if op.first else count) for bind, op in self.asked.items()],
            indices,
            map_ops(rest, partial(self._with_piece, cluster)),
        )

    def _start_of(self, cluster: ir.Expr) -> ir.Expr:
        return divide(cluster * self.length, tirx.max(self.streamers, 1))[0]

    def _cluster_at(self, step: ir.Expr) -> ir.Expr:
        return divide((step + 1) * self.streamers - 1, self.length)[0]

    def _with_piece(self, cluster: ir.Expr, op: TileOp) -> Code:
        if not isinstance(op, SumSplits):
            return op
        tile = self.tile - self.whole
        start, end = tile * self.steps, (tile + 1) * self.steps
        sharers = map(self._cluster_at, (start, end - 1, end))
        return replace(op, piece=Piece(tile, cluster, *sharers))


def _pin(var: ir.Var, value: ir.Expr) -> tirx.Stmt:
    return tirx.Bind(var, Pinned(value).call())


def _variables(*names: str) -> list[ir.Var]:
    return [tirx.Var(name, "int32") for name in names]
