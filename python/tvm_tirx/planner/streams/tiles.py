"""Chooses a stream's tiles, from the way that its tensors lie and the room in an SM."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from ...backend.cuda.hardware import SM
from ...backend.cuda.warps import has_tensor_memory
from ...ir.powers import next_power_of_2
from ...problem.graph.passes import passes_of
from ...problem.graph.stages import Scan, count_of, extent_of, typical
from ...problem.graph.streams import MOST_POSITIONS, Stream
from ...problem.index import Index, Loop
from ...problem.value import Element, Reduction
from ...tile_ir.registers import CONSUMER_ROWS
from ...tile_ir.tensors import LINE_BYTES, SECTOR_BYTES
from ...tiling.streams import Tiles
from ..blocked import MOST_CTA_ELEMENTS
from ..machines import machine_of
from ..work import ceil_div

# In elements: the least and the usual tile, a step along a long row, and a row that is read once.
_LEAST, _USUAL, _STEP, _MOST_READ_ONCE = 256, 2048, 4096, 8192
_SQUARE, _FEW_ROWS = 64, 4  # rows of a tile that is transposed, and of one that is not
_LARGE_CLUSTER = 8
_LARGE_TENSOR, _LONGEST_KEYS = 1 << 24, 1 << 14  # where only a launch can tell
_MMA_DEPTH, _DEPTH_STEP, _WIDTH_STEP = 16, 64, 128


def step_along(load: Element, loop: Loop) -> int | None:
    """How far its address moves, if that is a constant."""
    address = load.address.lightest()
    return (address.substitute({loop: Index.of(loop) + 1}) - address).lightest().constant


def chain_tile(width: int, arch: str) -> tuple[int, int]:
    """The rows and columns of a dot that feeds sums so wide, as many as an SM's memories hold."""
    if width > 128:
        return 128, 64
    if has_tensor_memory(arch):
        return 128, 128
    # Narrow sums leave more to the threads for each product, so a third consumer finds work.
    return (192, 128) if width <= 64 else (128, 176)


@dataclass(frozen=True, eq=False)
class Tiler:
    """`limits` has the most that symbolic columns may be. No tile spans more than `cluster` CTAs."""

    stream: Stream
    arch: str
    limits: Mapping[Loop, int] = field(default_factory=dict)
    cluster: int = _LARGE_CLUSTER

    @cached_property
    def tiles(self) -> Tiles:
        return self._spread(self._for_dots() if self.stream.dots else self._blocked())

    def length(self, loop: Loop) -> int:
        """A symbolic axis that is reduced is taken to be long if the rows may be few."""
        if loop in self.limits or loop.extent.constant is not None:
            return self.limits.get(loop) or typical(loop.extent)
        are_few = self.is_turned or extent_of(self._outer).constant is not None
        if loop not in self.stream.bound or not are_few:
            return typical(loop.extent) if self._outer else _LARGE_TENSOR
        length = max(_LARGE_TENSOR // count_of(self._outer), typical(loop.extent))
        return min(length, _LONGEST_KEYS) if self.stream.dots else length

    def items(self, tiles: Tiles) -> int:
        batches = count_of(x for x in self.stream.outer if x not in tiles.rows)
        blocks = ceil_div(self.length(tiles.spread), tiles.span) if tiles.spread else 1
        return batches * ceil_div(count_of(tiles.rows), tiles.height) * blocks

    @cached_property
    def is_turned(self) -> bool:
        """Whether much of what it reads is contiguous along the rows of its tiles."""
        along_columns = sum(self._traffic[x] for x in self.stream.columns)
        return 2 * self._traffic[self._row] > along_columns if self._row else False

    @cached_property
    def _traffic(self) -> Counter[Loop | None]:
        """The bits that are read in runs along each loop."""
        moved = Counter[Loop | None]()
        for load in (x for x in self.stream.loads if self.stream.column_of(x)):
            for loop in (x for x in load.loops if step_along(load, x) in (1, -1)):
                moved[loop] += count_of(load.loops) * load.bits
        return moved

    @property
    def _outer(self) -> list[Loop]:
        return [loop for loop in self.stream.outer if loop is not self.stream.part]

    @cached_property
    def _row(self) -> Loop | None:
        if self.stream.dots:
            shared = frozenset().union(*(dot.b.loops for dot in self.stream.dots))
            own = (loop for loop in self._outer[::-1] if loop not in shared)
            return max(own, key=lambda loop: typical(loop.extent), default=None)
        return max(self._outer[::-1], key=self._traffic.__getitem__, default=None)

    @property
    def _sms(self) -> int:
        return machine_of(self.arch).sms

    def _is_within(self, column: Loop, most: int) -> bool:
        is_known = column.extent.constant is not None or column in self.limits
        return is_known and self.length(column) <= most and column is not self.stream.divided

    def _blocked(self) -> Tiles:
        stream, rows = self.stream, count_of(self._outer)
        main = max(stream.columns, key=self.length, default=None)
        length = self.length(main) if main else 1
        # A small problem has small tiles, so that each SM gets some.
        elements = min(max(next_power_of_2(rows * length // (4 * self._sms) + 1), _LEAST), _USUAL)
        if self.is_turned:
            height = self._turned_height()
            most = _STEP * (4 if self._is_read_again else 1) // height if stream.bound else _SQUARE
            step = _STEP // height if stream.bound else _SQUARE
        elif main in stream.bound:
            most, step = self._longest_row(), _STEP
            height = max(elements // length, 1) if self._is_within(main, most) else 1
        else:
            height = max(min(rows, _FEW_ROWS, elements // _LEAST), elements // length, 1)
            height = _SQUARE // 2 if self._has_products else height
            most = step = max(elements // next_power_of_2(height + 1) * 2, 1)
            most = max(most, length if height * length <= elements else 0)
            if not main or (main.extent.constant is None and rows > 1):
                step = min(step, _LEAST)
        whole = {
            x
            for x in stream.columns
            if self._is_within(
                x, most if x is main or x not in stream.bound else max(most, _USUAL // height)
            )
        }
        widths = {x: self.length(x) if x in whole else step for x in stream.columns}
        widths |= {stream.divided: stream.step} if stream.divided in widths else {}
        digits = [self._row] if self._row else []
        for loop in (x for x in self._outer[::-1] if x is not self._row):
            if (
                count_of(digits) < height
                and not self.is_turned
                and extent_of([loop, *digits]).is_nonnegative
                and (extent_of([loop, *digits]).constant or 0) <= MOST_POSITIONS
            ):
                digits.insert(0, loop)
        if extent_of(digits).constant is not None:
            height = min(height, count_of(digits))
        return Tiles(tuple(digits), height, widths, frozenset(whole))

    def _turned_height(self) -> int:
        """A line of each row, or a sector where that gives the SMs enough work items."""
        assert self._row
        loads = (x for x in self.stream.loads if step_along(x, self._row) in (1, -1))
        size = max(min(load.bits for load in loads) // 8, 1)
        if not self.stream.bound:
            return _SQUARE
        elements = count_of(self._outer) * max(map(self.length, self.stream.bound))
        is_small = elements <= _STEP * 4 * self._sms and not self.stream.part
        is_few = count_of(self._outer) * size < LINE_BYTES * self._sms
        height = (SECTOR_BYTES if is_small and is_few else LINE_BYTES) // size
        return min(height, next_power_of_2(typical(self._row.extent)))

    def _longest_row(self) -> int:
        """Registers keep a row that is read again, unless only a band of it counts."""
        if not self._is_read_again:
            return _MOST_READ_ONCE
        loads = [
            x
            for x in self.stream.loads
            if self.stream.column_of(x) and (self._row in x.loops or not self._row)
        ]
        return max(
            MOST_CTA_ELEMENTS * self.cluster // next_power_of_2(max(len(loads), 1)), _MOST_READ_ONCE
        )

    @cached_property
    def _is_read_again(self) -> bool:
        stream = self.stream
        passes = [one.column for one in passes_of(stream, lambda _: False)]
        stored = {stream.column_of(target) for target in stream.targets}
        return any(passes.count(column) + (column in stored) > 1 for column in passes)

    @cached_property
    def _has_products(self) -> bool:
        """Whether rows share what an element's own loop reads along the column."""
        own = {loop for x in self.stream.nodes if isinstance(x, Reduction) for loop in x.over}
        loads = [x for x in self.stream.loads if own & x.loops and self._row]
        is_shared = any(self._row not in x.loops and self.stream.column_of(x) for x in loads)
        return is_shared and any(not self.stream.column_of(x) for x in loads)

    def _for_dots(self) -> Tiles:
        stream = self.stream
        results, depths = {x.column for x in stream.dots}, {x.over[0] for x in stream.dots}
        limits = {
            x: _WIDTH_STEP if x in results & depths else SM.max_mma_columns for x in stream.columns
        }
        whole = {x for x in stream.columns if self._is_within(x, limits[x])}
        widths = {x: ceil_div(self.length(x), _MMA_DEPTH) * _MMA_DEPTH for x in whole}
        sums = sum(
            widths[x.column]
            for x in stream.dots
            if x.column in whole and x.over[0] not in whole and x.over[0] in results
        )
        height, width = chain_tile(sums, self.arch) if sums else (2 * CONSUMER_ROWS, _WIDTH_STEP)
        for column in set(stream.columns) - whole:
            widths[column] = width if column in results else _DEPTH_STEP
        widths |= {stream.divided: stream.step} if stream.divided in widths else {}
        tiles = Tiles(tuple(filter(None, [self._row])), height, widths, frozenset(whole))
        rows = count_of(tiles.rows)
        while tiles.height > CONSUMER_ROWS and (
            rows <= tiles.height - CONSUMER_ROWS
            or (2 * self.items(tiles) <= self._sms and not stream.part)
        ):
            tiles = replace(tiles, height=tiles.height - CONSUMER_ROWS)
        return tiles

    def _spread(self, tiles: Tiles) -> Tiles:
        """Work items divide the outputs' column, unless each would repeat much of the others' work."""
        stream = self.stream
        columns = (
            {stream.column_of(x) for x in stream.targets} - {None, stream.divided} - tiles.whole
        )
        written = {target.tensor for target in stream.targets}
        if len(columns) != 1 or not (column := columns.pop()):
            return tiles
        is_scanned = any(isinstance(x, Scan) and x.along is column for x in stream.nodes)
        updates = [x for x in stream.loads if x.tensor in written]
        if is_scanned or (
            updates and (column in stream.bound or any(column not in x.loops for x in updates))
        ):
            return tiles
        width, steps = tiles.widths[column], ceil_div(self.length(column), tiles.widths[column])
        repeated = sum(
            self.length(x)
            for x in stream.bound
            if any(
                isinstance(y, Reduction) and y.over == (x,) and column not in y.loops
                for y in stream.nodes
            )
        )
        if repeated <= width // _FEW_ROWS and not stream.dots:
            return replace(tiles, spread=column, span=width)
        blocks = min(self._sms // self.items(tiles), steps)
        if blocks < 2 or (column in stream.bound and not stream.dots):
            return tiles
        return replace(tiles, spread=column, span=ceil_div(steps, blocks) * width)
