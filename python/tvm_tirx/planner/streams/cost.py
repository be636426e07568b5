"""A rough estimate of a stream's time, good enough to choose among the ways to cut a graph."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import prod

from tvm import tirx

from ...problem.graph.passes import passes_of
from ...problem.graph.stages import Scan, count_of, typical
from ...problem.graph.streams import Dot
from ...problem.index import Loop
from ...problem.value import Apply, Element, Gather, Reduction, Value
from ...tile_ir.tensors import SECTOR_BYTES
from ...tiling.streams import Tiles
from ...tiling.streams.masks import loads_as_matrix
from ..machines import machine_of
from ..work import ceil_div
from .shape import StreamShape, step_along
from .tiles import tiles_of

_CALL_INSTRUCTIONS = 8  # of an element
# Of a row's threads: in one warp, in a turned tile's many, and with the stores that wait for those.
_JOIN_INSTRUCTIONS = 100, 600, 4000
_ADDRESS_INSTRUCTIONS = 16  # of an element that is loaded or stored by itself
_MMA_SHARE = 0.8  # of the tensor cores' rate that a chain of dots reaches
_SM_BYTES = 80e3  # that one SM loads in a microsecond
_LOAD, _DOT_STEP, _TAP = 0.6, 0.15, 0.06  # microseconds, of one step that waits for each of those
_DOT_ITEM = 1.0  # microseconds, in which a work item with dots starts and ends
_CTAS, _CTA_ELEMENTS = 8, 4096  # of one SM, and the least of a row that is one CTA's of a cluster
_SHORT = 64  # An axis no longer, if it has digits, is scattered.
_JOINED_STORES = 1.3  # the slowdown of a map whose work items each reduce a turned tile first
_LATE_READ = 0.5  # the share of a long row's later reads that miss L2


def moved_bytes(accesses: Iterable[Element | Gather]) -> float:
    """What DRAM moves for them. Windows that overlap are read once."""
    sizes = defaultdict[object, float](float)
    for access in accesses:
        whole = prod(map(typical, access.tensor.shape))
        size = sizes[access.tensor] + count_of(access.loops) * access.bits / 8
        sizes[access.tensor] = min(size, whole * access.bits / 8)
    return sum(sizes.values())


def estimate_stream_us(shape: StreamShape) -> float:
    stream, tiles, machine = shape.stream, tiles_of(shape), machine_of(shape.arch)
    item, items = _Item(shape, tiles), shape.items(tiles)
    widest = max((tiles.widths[x] for x in tiles.whole & stream.bound), default=1)
    cluster = 1 if stream.dots else widest * tiles.height // _CTA_ELEMENTS
    cluster = max(min(cluster, shape.cluster), 1)
    busy = ceil_div(items * cluster, machine.sms) / cluster
    busy *= machine.together(
        item.macs / (machine.macs * _MMA_SHARE),
        item.instructions / machine.fmas,
        item.loaded_bytes / _SM_BYTES,
    )
    waves = ceil_div(items * cluster, machine.sms * (1 if stream.dots else _CTAS))
    waiting = item.waits * waves
    accesses = [*stream.targets, *(x for x in stream.nodes if isinstance(x, Element | Gather))]
    memory = (moved_bytes(accesses) + item.reread_bytes * _LATE_READ) / machine.dram_bytes
    starting = machine.launch + waves * _DOT_ITEM * bool(stream.dots)
    slowdown = _JOINED_STORES if shape.is_turned and stream.bound and stream.free_column else 1
    return starting + machine.sharing(busy, waiting, memory) * slowdown


class _Item:
    """The work of one work item. `reread_bytes` are those of all."""

    def __init__(self, shape: StreamShape, tiles: Tiles) -> None:
        self.shape, self.stream, self.tiles = shape, shape.stream, tiles
        self.columns = {dot.across: dot.column for dot in self.stream.dots}
        self.macs = self.instructions = self.loaded_bytes = self.reread_bytes = self.waits = 0.0
        self.seen, self.is_storing = set[Value](), False
        passes = passes_of(self.stream, self.tiles.whole.__contains__)
        self.totals = {total for one in passes for total in one.totals}
        for one in passes:
            self._run(one.totals)
        self.is_storing = True
        self._run([part for output in self.stream.outputs for part in output])

    def _run(self, roots: Sequence[Value]) -> None:
        """One pass, or the stores."""
        stream, widths = self.stream, self.tiles.widths
        nodes = self._nodes(roots, () if self.is_storing else roots)
        terms = set(self._nodes([y for x in nodes if isinstance(x, Dot) for y in (x.a, x.b)]))
        stepped = (x for x in widths if x not in self.tiles.whole)
        steps = {x: self._length(x, self.is_storing) // widths[x] for x in stepped}
        for node in nodes:
            times = prod(steps.get(loop, 1) for loop in node.loops)
            if node not in self.seen or stream.column_of(node) in steps:
                self._add(node, 1, is_term=node in terms)
                is_large = node.loops >= set(self.tiles.rows) and not stream.dots
                if isinstance(node, Element) and is_large and node in self.seen:
                    self.reread_bytes += moved_bytes([node])
            if isinstance(node, Dot) and node not in self.totals and node.over[0] in steps:
                for part in self._nodes([node.a]):
                    self._add(part, times - 1, is_term=True)
                depth = self._length(node.over[0]) // widths[node.over[0]]
                self.waits += times * depth * self._wait(node)
            elif isinstance(node, Reduction) and node.over[0] not in widths:
                self.waits += times * count_of(node.over) * _TAP
        used = set(map(stream.column_of, nodes))
        wait = max((self._wait(x) for x in nodes if isinstance(x, Dot)), default=_LOAD)
        wait = _DOT_STEP if stream.dots and self.is_storing else wait
        self.waits += wait * max((steps[x] for x in steps if x in used), default=self.is_storing)
        self.seen.update(nodes)

    def _wait(self, dot: Dot) -> float:
        """TMA runs ahead of the steps, but what threads load is waited for."""
        return _DOT_STEP if loads_as_matrix(dot, self.tiles) or dot.a.find(Dot) else _LOAD

    def _nodes(self, roots: Sequence[Value], running: Sequence[Value] = ()) -> list[Value]:
        """Without the terms of other passes, nor the multiplications of a dot."""

        def children(node: Value) -> Sequence[Value]:
            if node in self.totals and node not in running:
                return ()
            return (node.a, node.b) if isinstance(node, Dot) else node.children

        return list(dict.fromkeys(node for root in roots for node in root.nodes(children)))

    def _length(self, loop: Loop, is_stored: bool = False) -> int:
        """How much of it the item takes, in whole tiles."""
        loop, tiles = self.columns.get(loop, loop), self.tiles
        size = tiles.span if is_stored and loop is tiles.spread else self.shape.length(loop)
        if loop is self.stream.divided and self.stream.part:
            size = ceil_div(size, count_of([self.stream.part]))
        width = tiles.widths.get(loop, 1)
        return ceil_div(size, width) * width

    def _add(self, node: Value, times: float, is_term: bool) -> None:
        """A dot's term runs along all of its depth, even if that column is spread."""
        points = times * prod(map(self._length, getattr(node, "over", ())))
        for loop in node.loops.difference(self.stream.outer):
            points *= self._length(loop, self.is_storing and (loop in self.columns or not is_term))
        if isinstance(node, Element | Gather):
            rows = 1 if node.loops.isdisjoint(self.tiles.rows) else self.tiles.height
            self.loaded_bytes += points * rows * min(self._gap(node) * node.bits / 8, SECTOR_BYTES)
        if isinstance(node, Element) and self.shape.is_scattered(node):
            self.instructions += points * self.tiles.height * _ADDRESS_INSTRUCTIONS
        if isinstance(node, Dot):
            self.macs += points * self.tiles.height
        else:
            self.instructions += points * self.tiles.height * _instructions(node)
            is_by_threads = isinstance(node, Reduction) and node.over[0] in self.tiles.widths
            is_turned = self.shape.is_turned and not self.stream.dots
            joining = _JOIN_INSTRUCTIONS[is_turned * (1 + bool(self.stream.free_column))]
            self.instructions += is_by_threads * self.tiles.height * joining

    def _gap(self, load: Element | Gather) -> int:
        """The elements from one to the nearest other of its tile."""
        if isinstance(load, Gather):
            return 1
        axes = [x for x in load.loops if self.columns.get(x, x) in self.tiles.widths]
        axes += [x for x in self.tiles.rows[-1:] if x in load.loops and self.tiles.height > 1]
        steps = ((step_along(load, axis), self._length(axis)) for axis in axes)
        return min((abs(x or (1 if n > _SHORT else n)) for x, n in steps), default=1)


def _instructions(node: Value) -> int:
    is_call = isinstance(node, Apply) and str(node.operator).startswith("tirx.")
    is_slow = (is_call or node.is_a(tirx.Div)) and "float" in node.dtype
    return _CALL_INSTRUCTIONS if is_slow or isinstance(node, Scan) else bool(node.children)
