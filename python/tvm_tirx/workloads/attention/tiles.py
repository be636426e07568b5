"""Chooses attention's tiles from the room in an SM and from padding, and how to split its keys."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from tvm import DataType

from ...backend.cuda import hardware
from ...backend.cuda.warps import has_tensor_memory, mma_rows
from ...ir.powers import next_power_of_2
from ...planner.machines import machine_of
from ...planner.streams.tiles import chain_tile
from ...planner.work import ceil_div
from .forward import MOST_SPLITS
from .shape import padded

type Pair = tuple[int, int]

WIDEST_SUM = hardware.SM.max_mma_columns  # Wider values are taken in pieces.
_USUAL = 128
_SPARE_BYTES = 3 * 1024  # for barriers, and the gradients' terms
# The time of a score in a tile of so many rows. More consumers hide more of one another's waits.
_BY_ROWS = {64: 1.6, 128: 1.0, 192: 0.9}
_STEP_COLUMNS = 24  # A step's rescaling and waits take as long as so many more keys.
# In steps: a work item's start and end, and a second kernel. A step of few rows waits for memory,
# and takes only a part of that time while other SMs are idle.
_ITEM_STEPS, _JOIN_STEPS, _LONE_STEP = 1.5, 2.0, 0.6
_JOINED_A_STEP = 16_000  # values of the result, by that second kernel on an H200


class Heads(NamedTuple):
    """They are heavy if a score takes more registers than a scaled dot does."""

    head_size: int
    value_size: int
    dtype: str
    is_heavy: bool = False

    @property
    def row_bytes(self) -> Pair:
        """Those of a key and of a value."""
        size = DataType(self.dtype).bits // 8
        return padded(self.head_size) * size, padded(self.value_size) * size


class Tiles(NamedTuple):
    rows: int
    columns: int
    group: int = 1

    @property
    def height(self) -> int:
        """The queries of each head among the rows."""
        return self.rows // next_power_of_2(self.group)


def widest(heads: Heads, arch: str, is_grouped: bool = False) -> Tiles:
    """The forward tiles for long sequences, as large as registers and memories hold."""
    if heads.head_size % 8 or heads.value_size % 8:  # Threads copy such heads, and need room too.
        return Tiles(_USUAL, 64 if max(heads[:2]) < _USUAL else 32)
    rows, columns = chain_tile(heads.value_size, arch)
    if heads.is_heavy:
        rows, columns = _USUAL, 64
    head, value = heads.row_bytes
    staged = 4 * padded(heads.value_size) * is_grouped  # A group's results are stored at once.
    return Tiles(*_fitted(heads, arch, (rows, columns), (head + staged, head + value)))


def forward_tiles(heads: Heads, arch: str, queries: int, keys: int, group: int) -> Tiles:
    """Those that waste least on these lengths. `group` heads of queries could share a tile."""

    def candidates() -> Iterator[tuple[float, Tiles]]:
        for shared, rows in product(dict.fromkeys((1, group)), _BY_ROWS):
            most, members = widest(heads, arch, shared > 1), next_power_of_2(shared)
            if rows <= most.rows and rows % mma_rows(arch) == rows % members == 0:
                items = group // shared * ceil_div(queries * members, rows)
                time = items * rows * _BY_ROWS[rows] * (1 + _STEP_COLUMNS / most.columns)
                yield time, Tiles(rows, most.columns, shared)

    best = min(candidates(), key=lambda x: x[0])[1]
    narrow, wide = (ceil_div(keys, x) * x for x in (_USUAL, best.columns))
    if best.columns > _USUAL and (best.rows < _USUAL or narrow < 0.97 * wide):
        return best._replace(columns=_USUAL)
    return best


@lru_cache(4096)
def splits_for(items: int, steps: int, values: int, tiles: Tiles, arch: str) -> int:
    """How many share the `steps` of each of `items` tiles, whose results have so many `values`."""
    join = _JOIN_STEPS + values / _JOINED_A_STEP
    sms, pace = machine_of(arch).sms, _LONE_STEP if tiles.rows == mma_rows(arch) else 1

    def time(splits: int) -> float:
        waves = ceil_div(items * splits, sms)
        busiest = max(waves * ceil_div(steps, splits) * pace, items * steps / sms)
        return busiest + waves * _ITEM_STEPS + join * (splits > 1)

    return min(range(1, max(min(steps, MOST_SPLITS), 1) + 1), key=time)


def most_splits(splits: int) -> int:
    """Those of the `join` that serves so many. A few kernels serve all."""
    return next(x for x in (4, 16, 64, MOST_SPLITS) if x >= splits)


def query_gradient_tiles(heads: Heads, arch: str) -> Tiles:
    (head, value), size = heads.row_bytes, max(heads[:2])
    columns = 32 if size > _USUAL else 64 if size > 64 else _USUAL
    columns = min(columns, 64) if heads.is_heavy or has_tensor_memory(arch) else columns
    return Tiles(*_fitted(heads, arch, (_USUAL, columns), (head + value, head + value)))


def key_gradient_tiles(heads: Heads, arch: str) -> Tiles:
    (head, value), size = heads.row_bytes, max(heads[:2])
    rows = 32 if size > _USUAL or (heads.is_heavy and size > 64) else 64
    return Tiles(*_fitted(heads, arch, (_USUAL, rows), (head + value, head + value))[::-1])


def holds_both_gradients(heads: Heads) -> bool:
    """Whether one kernel has registers for the gradients of its keys and of its values."""
    return heads.dtype != "float32" and heads.head_size + heads.value_size <= 2 * _USUAL


def _fitted(heads: Heads, arch: str, most: Pair, row_bytes: Pair) -> Pair:
    """A work item's own rows and those of a step, with fewer until shared memory has room.

    If nothing fits, it has none.
    """
    own, step = most
    if heads.dtype == "float32":  # Its operands have three parts, and its sums two.
        own, step = mma_rows(arch), min(step, 32)
    room = hardware.limits(arch).shared_bytes - _SPARE_BYTES
    heights = [x for x in (own, _USUAL, mma_rows(arch)) if x <= own]
    widths = [x for x in (step, _USUAL, 64, 32) if x <= step]
    sizes = *product(heights, widths), (heights[-1], 16)
    fitting = ((x, y) for x, y in sizes if x * row_bytes[0] + 2 * y * row_bytes[1] <= room)
    return next(fitting, (0, 16))
