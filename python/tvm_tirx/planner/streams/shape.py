"""What a stream's tiles depend on: how long its loops are, and which way its tensors lie."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from ...problem.graph.passes import passes_of
from ...problem.graph.stages import count_of, extent_of, typical
from ...problem.graph.streams import Stream
from ...problem.index import Index, Loop
from ...problem.value import Element, Reduction
from ...tiling.streams import Tiles
from ..machines import machine_of
from ..work import ceil_div

LARGE_CLUSTER = 8
_LARGE_TENSOR, _LONGEST_KEYS = 1 << 24, 1 << 14  # where only a launch can tell


def step_along(load: Element, loop: Loop) -> int | None:
    """How far its address moves, if that is a constant."""
    address = load.address.lightest()
    return (address.substitute({loop: Index.of(loop) + 1}) - address).lightest().constant


@dataclass(frozen=True, eq=False)
class StreamShape:
    """A stream on some GPU.

    Attributes:
        limits: The most that symbolic columns may be.
        cluster: The most CTAs that a tile may span, or 0 if work items are to share the rows.
    """

    stream: Stream
    arch: str
    limits: Mapping[Loop, int] = field(default_factory=dict)
    cluster: int = LARGE_CLUSTER

    @property
    def sms(self) -> int:
        return machine_of(self.arch).sms

    @property
    def is_divided(self) -> bool:
        return bool(self.stream.part) or not self.cluster

    @property
    def outer(self) -> list[Loop]:
        return [loop for loop in self.stream.outer if loop is not self.stream.part]

    def length(self, loop: Loop) -> int:
        """A symbolic axis that is reduced is taken to be long if the rows may be few."""
        if loop in self.limits or loop.extent.constant is not None:
            return self.limits.get(loop) or typical(loop.extent)
        are_few = self.is_turned or extent_of(self.outer).constant is not None
        if loop not in self.stream.bound or not are_few:
            return typical(loop.extent) if self.outer else _LARGE_TENSOR
        length = max(_LARGE_TENSOR // count_of(self.outer), typical(loop.extent))
        return min(length, _LONGEST_KEYS) if self.stream.dots else length

    def is_within(self, column: Loop, most: int) -> bool:
        """Whether a tile so wide can hold all of it."""
        is_known = column.extent.constant is not None or column in self.limits
        return is_known and self.length(column) <= most and column is not self.stream.divided

    def items(self, tiles: Tiles) -> int:
        batches = count_of(x for x in self.stream.outer if x not in tiles.rows)
        blocks = ceil_div(self.length(tiles.spread), tiles.span) if tiles.spread else 1
        return batches * ceil_div(count_of(tiles.rows), tiles.height) * blocks

    @cached_property
    def row(self) -> Loop | None:
        """The loop that neighbouring rows of a tile differ in."""
        if self.stream.dots:
            shared = frozenset().union(*(dot.b.loops for dot in self.stream.dots))
            own = (loop for loop in self.outer[::-1] if loop not in shared)
            return max(own, key=lambda loop: typical(loop.extent), default=None)
        return max(self.outer[::-1], key=self._traffic.__getitem__, default=None)

    @cached_property
    def is_turned(self) -> bool:
        """Whether much of what it reads is contiguous along the rows of its tiles."""
        along_columns = sum(self._traffic[x] for x in self.stream.columns)
        return 2 * self._traffic[self.row] > along_columns if self.row else False

    @cached_property
    def is_read_again(self) -> bool:
        """Whether a column that took several steps would be walked more than once."""
        passes = [one.column for one in passes_of(self.stream, lambda _: False)]
        stored = set(map(self.stream.column_of, self.stream.targets))
        return any(passes.count(column) + (column in stored) > 1 for column in passes)

    @cached_property
    def matrices(self) -> list[Element]:
        """The loads that vary with both a tile's row and its column."""
        loads = filter(self.stream.column_of, self.stream.loads)
        return [load for load in loads if not self.row or self.row in load.loops]

    @cached_property
    def has_products(self) -> bool:
        """Whether rows share what an element's own loop reads along the column."""
        stream = self.stream
        own = {loop for x in stream.nodes if isinstance(x, Reduction) for loop in x.over}
        loads = [x for x in stream.loads if own & x.loops and self.row]
        is_shared = any(self.row not in x.loops and stream.column_of(x) for x in loads)
        return is_shared and not all(map(stream.column_of, loads))

    def is_scattered(self, access: Element) -> bool:
        """Whether each element along its column needs an address of its own."""
        column = self.stream.column_of(access)
        return column is not None and step_along(access, column) is None

    def is_window(self, load: Element) -> bool:
        """Whether it follows a loop of one element's own."""
        return not load.loops <= {*self.stream.outer, *self.stream.columns}

    @cached_property
    def has_scattered_taps(self) -> bool:
        taps = ((x, self.stream.column_of(x)) for x in self.stream.loads if self.is_window(x))
        return any(column and step_along(x, column) not in (0, 1, -1) for x, column in taps)

    @cached_property
    def has_many_loads(self) -> bool:
        """Whether it is a map that loads each element by itself, or a window for each."""
        is_map = self.stream.is_elementwise and not self.has_products
        return is_map and any(self.is_scattered(x) or self.is_window(x) for x in self.matrices)

    @cached_property
    def _traffic(self) -> Counter[Loop]:
        """The bits that are read in runs along each loop."""
        moved = Counter[Loop]()
        for load in filter(self.stream.column_of, self.stream.loads):
            for loop in (x for x in load.loops if step_along(load, x) in (1, -1)):
                moved[loop] += count_of(load.loops) * load.bits
        return moved
