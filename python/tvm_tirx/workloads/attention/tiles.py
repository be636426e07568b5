"""The tiles for which an SM has room, in each of attention's kernels."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

from tvm import DataType

from ...backend.cuda import hardware
from ...backend.cuda.warps import has_tensor_memory, mma_rows
from ...ir.powers import next_power_of_2
from ...planner.streams.tiles import chain_tile
from ...tile_ir.registers import CONSUMER_ROWS
from ...tile_ir.turns import TURN_ROWS, TURN_WIDTH
from .shape import padded

type Pair = tuple[int, int]

WIDEST_SUM = hardware.SM.max_mma_columns  # Wider values are taken in pieces.
_USUAL = 128
_SPARE_BYTES = 3 * 1024  # for barriers, and the gradients' terms
_LAG = 8  # With float16's probabilities up to 2^8, a further 2^4 of rounding still fits.


class Heads(NamedTuple):
    """They are heavy if a score takes more registers than a scaled dot does."""

    head_size: int
    value_size: int
    dtype: str
    is_heavy: bool = False
    mask_bytes: int = 0  # of each score in an explicit mask, whose tiles TMA loads too
    gathers: bool = False  # Mods read a value for each score, and those take registers too.
    mask_gathers: bool = False

    @property
    def row_bytes(self) -> Pair:
        """Those of a key and of a value."""
        size = DataType(self.dtype).bits // 8
        return padded(self.head_size) * size, padded(self.value_size) * size


class Tiles(NamedTuple):
    rows: int
    columns: int
    group: int = 1
    lag: int = 0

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
        is_tight = has_tensor_memory(arch) or (heads.gathers and heads.value_size > 64)
        is_tight |= heads.mask_gathers
        rows, columns = _USUAL, min(columns, 64 if is_tight else _USUAL)
    elif _USUAL < heads.value_size <= 192 and not has_tensor_memory(arch):
        columns = 96
    head, value = heads.row_bytes
    staged = 4 * padded(heads.value_size) * is_grouped  # A group's results are stored at once.
    fitted = partial(_fitted, heads, arch, row_bytes=(head + staged, head + value))
    if not has_tensor_memory(arch) or heads.dtype == "float32":
        return Tiles(*fitted((rows, columns)))
    is_plain = max(heads[:2]) <= TURN_WIDTH and not (heads.is_heavy or is_grouped)
    takes_turns = is_plain and fitted((TURN_ROWS, columns)) == (TURN_ROWS, columns)
    return Tiles(*fitted((TURN_ROWS if takes_turns else rows, columns)), lag=_LAG)


def forward_tiles(heads: Heads, arch: str, group: int) -> Iterator[Tiles]:
    """Those to choose from, if `group` heads of queries could share a tile."""
    is_full = heads.dtype == "float32" and has_tensor_memory(arch) and max(heads[:2]) > 64
    for shared in dict.fromkeys((1, 1 if is_full else group)):  # The parts take a group's room.
        most, unit = widest(heads, arch, shared > 1), mma_rows(arch)
        # Lower tiles share an SM's registers, which a mask that gathers cannot spare.
        for rows in [most.rows] if heads.mask_gathers else range(most.rows, 0, -unit):
            narrower = [] if has_tensor_memory(arch) else [_USUAL, 64]
            widths = {most.columns, *(x for x in narrower if x < most.columns)}
            for columns in sorted(widths, reverse=True):
                if rows % next_power_of_2(shared) == 0 and (rows == most.rows or columns <= _USUAL):
                    yield most._replace(rows=rows, columns=columns, group=shared)


def resident_ctas(heads: Heads, arch: str, tiles: Tiles) -> int:
    """How many the planner puts on one SM. Only those with a single consumer share it."""
    if tiles.rows > CONSUMER_ROWS or heads.dtype == "float32":
        return 1
    head, value = heads.row_bytes
    size_bytes = tiles.rows * head + 2 * tiles.columns * (head + value) + 3 * _SPARE_BYTES
    by_registers = 3 if tiles.columns + padded(heads.value_size) <= _USUAL else 2
    return max(min(hardware.limits(arch).shared_bytes // size_bytes, by_registers), 1)


def most_splits(splits: int) -> int:
    """Those of the `join` that serves so many. A few kernels serve all."""
    return max(next_power_of_2(splits), 4)


def query_gradient_tiles(heads: Heads, arch: str) -> Tiles:
    (head, value), size = heads.row_bytes, max(heads[:2])
    is_tight = heads.mask_gathers or (heads.is_heavy and size > 64)
    columns = 32 if size > 192 else 64 if size > _USUAL else _USUAL
    columns = min(columns, 64) if is_tight or has_tensor_memory(arch) else columns
    return Tiles(*_fitted(heads, arch, (_USUAL, columns), (head + value, head + value)))


def key_gradient_tiles(heads: Heads, arch: str, of_keys: bool = True) -> Tiles:
    """The values' gradient alone needs no values."""
    (head, value), size = heads.row_bytes, max(heads[:2])
    rows = 32 if of_keys and size > (64 if heads.mask_gathers else 192) else 64
    row_bytes = head + value * of_keys, head + value
    return Tiles(*_fitted(heads, arch, (_USUAL, rows), row_bytes)[::-1])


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
    (own_bytes, step_bytes), each = row_bytes, heads.mask_bytes
    fitting = ((x, y) for x, y in sizes if x * own_bytes + 2 * y * (step_bytes + x * each) <= room)
    return next(fitting, (0, 16))
