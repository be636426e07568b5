"""Cuts a graph into kernels, by the cost model.

Each stage and output starts as a kernel of its own. A beam search then merges kernels, for as long
as that saves time. So the order of the source's loop nests plays no part.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from graphlib import CycleError, TopologicalSorter
from itertools import combinations, islice
from math import inf
from typing import NamedTuple, TypeGuard

from tvm import tirx

from ..errors import Unsupported
from ..ir import variables
from ..problem import Problem
from ..problem.graph.convolutions import with_convolutions
from ..problem.graph.layers import Layer
from ..problem.graph.online import online
from ..problem.graph.operands import is_large_product, is_summed_by_threads, sides_of, with_operands
from ..problem.graph.products import as_product
from ..problem.graph.stages import (
    TYPICAL_EXTENT,
    Graph,
    Output,
    Stage,
    count_of,
    loads_in,
    stages_in,
)
from ..problem.graph.streams import Stream, as_streams
from ..problem.problem import HAS_IMAGES, TYPICAL_SIZES
from ..problem.value import Element, Sum
from ..tile.dtypes import FLOATS, INTEGERS
from .machines import machine_of
from .products import ProductSpace
from .products.describe import describe
from .products.product import ProductShape
from .search import NoPlan, ranked_plans
from .streams.cost import moved_bytes
from .streams.divide import kernels_of
from .work import ceil_div

type Node = Stage | Output
type Group = frozenset[Node]

_BEAM, _FEW_NODES = 4, 12  # the cuts that are followed at once, in a graph of at most so many nodes
_MMA_SHARE = 0.85  # of the tensor cores' rate, that a product reaches
_TILE_US = 0.4  # the least time of a product's tile
_MOST_SLOWDOWN = 2  # of one kernel that is asked for, beside the best cut
_SLACK = 1.2  # by which the plan that is weighed may miss the best
_GATHERING_STEPS = 80
_MOST_THREAD_MACS = 1 << 22  # of a convolution that the tensor cores can take
_PARTS = 6  # the dots of a float32 product
_MOST_SUMS = 2  # of one product's kernel, before its tiles must be narrower


class Way(NamedTuple):
    """To run a group of stages."""

    microseconds: float
    kernels: list[Problem] | list[Stream]

    @property
    def is_in_runs(self) -> bool:
        return any(isinstance(x, Stream) and x.is_in_runs for x in self.kernels)


def rewritten(graph: Graph, arch: str) -> Graph:
    """The graph with every rewrite that it can be cut after."""

    def is_product(stage: Stage) -> bool:
        return _product(graph, {stage}, [(stage.element, stage.element)], arch) is not None

    def microseconds(graph: Graph, stage: Stage) -> float:
        outputs: list[Output] = [(stage.element, stage.element)]
        if sides_of(stage.value) and not _is_depthwise(stage):
            return (_product(graph, {stage}, outputs, arch) or Way(inf, [])).microseconds
        streams = _streams(graph, {stage}, outputs)
        ways = [Way(*kernels_of(x, arch, graph.table)) for x in streams if not x.dots]
        way = _quickest([Way(inf, []), *ways])
        return way.microseconds + (0 if way.is_in_runs else _gathering_us(stage, arch))

    graph = with_convolutions(online(graph), microseconds)
    return with_operands(graph, is_product, set(filter(_is_depthwise, graph.stages)))


def _gathering_us(stage: Stage, arch: str) -> float:
    """What it adds to a copy of windows that each element's place takes divisions."""
    indices = (index for load in stage.value.find(Element) for index in load.indices)
    if not (stage.is_map and any(stage.axes[-1] in x.loops and not x.affine() for x in indices)):
        return 0
    machine = machine_of(arch)
    return count_of(stage.axes) * _GATHERING_STEPS / machine.fmas / machine.sms


def _is_depthwise(stage: Stage) -> bool:
    return bool((layer := Layer.of(stage)) and layer.is_depthwise)


def cut(graph: Graph, arch: str, has_chains: bool, is_one: bool) -> list[Problem | Stream]:
    """The kernels, in an order in which they can run.

    With `has_chains`, a stream may have dots. With `is_one`, there must be only one kernel.
    """
    cutter = _Cutter(graph, arch, has_chains, may_divide=not is_one)
    groups = cutter.best_groups()
    if is_one:
        best, groups = groups, [_union(groups)]
        cutter.check(groups[0])
        if cutter.time(groups) > _MOST_SLOWDOWN * cutter.time(best):
            raise Unsupported(f"it runs far better as {len(best)} kernels than as one")
    for group in groups:
        cutter.check(group)
    return [kernel for group in cutter.ordered(groups) for kernel in cutter.way(group).kernels]


class _Cutter:
    def __init__(self, graph: Graph, arch: str, has_chains: bool, may_divide: bool) -> None:
        self.graph, self.arch = graph, arch
        self.has_chains, self.may_divide = has_chains, may_divide
        self.nodes: list[Node] = [*graph.stages, *graph.outputs]
        values = {x: x.value if isinstance(x, Stage) else x[1] for x in self.nodes}
        self.readers: dict[object, list[Node]] = defaultdict(list)
        for node, value in values.items():
            for tensor in dict.fromkeys(load.tensor for load in loads_in(value)):
                self.readers[tensor].append(node)
        self.earlier: dict[Node, list[Node]] = {x: [*stages_in(values[x])] for x in self.nodes}
        for output in graph.outputs:  # What reads a parameter comes before what overwrites it.
            self.earlier[output] += [
                x for x in self.readers[output[0].tensor] if isinstance(x, Stage)
            ]
        self.way = cache(self._best_way)

    def best_groups(self) -> list[Group]:
        beam = [best := [frozenset([x]) for x in self.nodes]]
        width = _BEAM if len(self.nodes) <= _FEW_NODES else 1
        while beam:
            found = {frozenset(x): x for old in beam for x in islice(self._merged(old), width)}
            beam = sorted(found.values(), key=self.time)[:width]
            best = min([best, *beam], key=self.time)
        return best

    def _merged(self, groups: list[Group]) -> Iterator[list[Group]]:
        """Each way to save time by one merging, the best first."""
        gains = {x: self.time(x) - self.time([_union(x)]) for x in self._choices(groups)}
        for choice in sorted((x for x in gains if gains[x] > 0), key=lambda x: -gains[x]):
            with suppress(CycleError):
                yield self.ordered([_union(choice), *(x for x in groups if x not in choice)])

    def ordered(self, groups: list[Group]) -> list[Group]:
        homes = {node: group for group in groups for node in group}
        before: dict[Group, dict[Group, None]] = {homes[node]: {} for node in self.nodes}
        for node in self.nodes:
            before[homes[node]] |= {
                homes[x]: None for x in self.earlier[node] if x not in homes[node]
            }
        return list(TopologicalSorter(before).static_order())

    def check(self, group: Group) -> None:
        if self.way(group).kernels:
            return
        for stage in filter(_is_large_product, group):
            raise Unsupported(f"the tensor cores cannot take the large product for {stage}")
        raise Unsupported("its graph, or a part of it, fits no one kernel")

    def time(self, groups: Iterable[Group]) -> float:
        return sum(min(self.way(group).microseconds, 1e30) for group in groups)

    def _choices(self, groups: list[Group]) -> Iterator[tuple[Group, ...]]:
        """Any two that share a tensor, all that share one, and all."""
        homes = {node: group for group in groups for node in group}
        for tensor, readers in self.readers.items():
            sharing = tuple(dict.fromkeys(homes[x] for x in [tensor, *readers] if x in homes))
            yield from combinations(sharing[:8], 2)
            yield from [sharing] * (len(sharing) > 2)
        yield from [tuple(groups)] * (len(groups) > 1)

    def _must_be_product(self, stage: Stage) -> bool:
        """Whether it is a convolution that the tensor cores take, and too large for threads."""
        if HAS_IMAGES not in self.graph.func.attrs or not isinstance(stage.value, Sum):
            return False
        is_large = count_of(stage.value.term.loops) > _MOST_THREAD_MACS
        return is_large and Problem in map(type, self.way(frozenset([stage])).kernels)

    def _best_way(self, group: Group) -> Way:
        members = {node for node in group if isinstance(node, Stage)}
        outputs = [
            (node.element, node.element) if isinstance(node, Stage) else node
            for node in self.nodes
            if node in group
            and not (isinstance(node, Stage) and group.issuperset(self.readers[node]))
        ]
        ways = [_product(self.graph, members, outputs, self.arch) or Way(inf, [])]
        table = self.graph.table if self.may_divide else None
        streams = list(_streams(self.graph, members, outputs))
        # A stream takes all the dots that it can, or none.
        counts = {0} if all(_suits_threads(x, group) for x in group) else set()
        if self.has_chains and not ways[0].kernels:
            counts |= {max((len(x.dots) for x in streams), default=0)} - {0}
        if len(group) > 1 and any(map(self._must_be_product, members)):
            counts = set()
        for stream in streams:
            if len(stream.dots) in counts:
                with suppress(Unsupported):
                    ways.append(Way(*kernels_of(stream, self.arch, table)))
        alone = (self.way(frozenset([x])) for x in members if len(group) > 1 and _is_depthwise(x))
        return _quickest(ways, needs_runs=any(way.is_in_runs for way in alone))


def _quickest(ways: list[Way], needs_runs: bool = False) -> Way:
    """The first is no stream. Where threads can take runs, no other stream does as well."""
    runs = [way for way in ways if way.is_in_runs]
    return min([ways[0], *runs] if runs or needs_runs else ways, key=lambda way: way.microseconds)


def _union(groups: Iterable[Group]) -> Group:
    return frozenset().union(*groups)


def _streams(graph: Graph, members: set[Stage], outputs: list[Output]) -> Iterator[Stream]:
    with suppress(Unsupported):
        yield from filter(_has_tile_dtypes, as_streams(graph, members, outputs))


def _has_tile_dtypes(stream: Stream) -> bool:
    """Whether threads can load, compute and store each of its values."""
    values = (x for x in (*stream.targets, *stream.nodes) if x.dtype != "bool")
    return all(x.bits >= 8 and x.dtype in (*INTEGERS, *FLOATS) for x in values)


def _is_large_product(node: Node) -> TypeGuard[Stage]:
    return isinstance(node, Stage) and is_large_product(node.value)


def _suits_threads(node: Node, group: Group) -> bool:
    """A large product does only if tensor cores cannot sum it, and its operands are in memory."""
    if not _is_large_product(node):
        return True
    return is_summed_by_threads(node.value) and group.isdisjoint(stages_in(node.value))


def _typical_sizes(graph: Graph) -> dict[str, int]:
    given = graph.func.attrs.get(TYPICAL_SIZES, {})
    sizes = variables([x.shape for x in graph.func.params if tirx.is_buffer_var(x)])
    return {x.name: int(given.get(x.name, TYPICAL_EXTENT)) for x in sizes}


def _planned_us(shape: ProductShape) -> float:
    """A convolution's spellings differ in ways that only a plan shows."""
    return ranked_plans(ProductSpace(shape), {}, 1, _SLACK)[0].microseconds


def _product(graph: Graph, members: set[Stage], outputs: list[Output], arch: str) -> Way | None:
    sums = [(x.axes, x.value) for x in members if isinstance(x.value, Sum)]
    if not any(sides_of(total) for _, total in sums):
        return None
    try:
        problem = as_product(graph, members, outputs)
        if HAS_IMAGES in graph.func.attrs:
            return Way(_planned_us(describe(problem, arch, _typical_sizes(graph))), [problem])
        shape = describe(problem, arch, {})
    except (Unsupported, NoPlan):
        return None
    values = [*(stage.value for stage in members), *(x for output in outputs for x in output)]
    inner = members - {target.tensor for target, _ in outputs}
    accesses = {x for value in values for x in loads_in(value) if x.tensor not in inner}
    macs = sum(count_of([*axes, *total.over]) for axes, total in sums) / _MMA_SHARE
    macs *= _PARTS if shape.scheme.in_parts else 1
    macs *= max(len(problem.contractions) / _MOST_SUMS, 1)
    tiles = ceil_div(count_of(outputs[0][0].loops), min(shape.m, 128) * min(shape.n, 256))
    machine = machine_of(arch)
    busy = (time / machine.sms for time in (macs / machine.macs, tiles * _TILE_US))
    running = machine.sharing(*busy, moved_bytes(accesses) / machine.dram_bytes)
    return Way(machine.launch + machine.latency + _TILE_US + running, [problem])
