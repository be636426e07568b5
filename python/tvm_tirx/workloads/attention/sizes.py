"""The sizes of one call, and what follows from them: its tiles, its splits and its grids."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from ...backend.cuda.warps import mma_rows
from ...planner.machines import machine_of
from ...planner.work import ceil_div
from .cost import Work, estimate_us
from .forward import MOST_SPLITS
from .sequences import KEYS, QUERIES, tile_count
from .shape import padded
from .tiles import Heads, Tiles, forward_tiles, key_gradient_tiles, resident_ctas
from .variant import Mods, Variant

_KEY_STEP = 16  # A cache that grows by a token at a time is planned for once in so many.
_TYPICAL_MASK = 1024  # keys that a mask leaves to each of many queries
_GROUPED = 1.03  # Heads that share a tile have less room for their keys.
_SPLIT_GRADIENTS = 22  # microseconds more than the model gives, as measured on short sequences


class Sizes(NamedTuple):
    """Numbers or expressions. With `packed`, the queries and keys are of so many sequences."""

    batch: Any
    heads: Any
    key_heads: Any
    queries: Any
    keys: Any
    packed: Any = None

    def length(self, side: int) -> Any:
        return self.keys if side == KEYS else self.queries

    def items(self, side: int, height: int) -> Any:
        """The work items along one side, for each batch and head."""
        return tile_count(self.length(side), height, self.packed)

    def surveyed(self, mods: Mods, chosen: Tiles, side: int) -> tuple[Any, ...]:
        """The shape of the `kinds` that `steps.survey` finds for the work items of one side."""
        (by_batch, by_head), heights = mods.mask_axes, (chosen.height, chosen.columns)
        outer = self.batch if by_batch else 1, self.heads // chosen.group if by_head else 1
        blocks = tile_count(self.length(1 - side), heights[1 - side])
        return *outer, self.items(side, heights[side]), blocks

    def divided(
        self, heads: Heads, variant: Variant, arch: str, is_gathered: bool = False
    ) -> tuple[Tiles, int]:
        """The forward tiles, and the work items that share the keys of each. It needs numbers."""
        near = self._replace(keys=-(-self.keys // _KEY_STEP) * _KEY_STEP)
        return _divided(near, heads, _Reach.of(variant), arch, is_gathered)

    def by_keys(self, heads: Heads, variant: Variant, arch: str, wanted: Any) -> tuple[Tiles, int]:
        """The same for the `wanted` ones of the gradients of keys and values."""
        most, (head, value) = key_gradient_tiles(heads, arch, wanted[0]), map(padded, heads[:2])
        stored = head * wanted[0] + value * wanted[1]
        depth, group = head + value * wanted[0] + stored, self.heads // self.key_heads

        def candidates() -> Iterator[tuple[float, Tiles, int]]:
            for own in range(most.columns, 0, -mma_rows(arch)):
                items = self.batch * self.key_heads * self.items(KEYS, own)
                steps, longest = _Reach.of(variant).steps(self._of_one, KEYS, own, most.rows)
                values = self.batch * self.key_heads * self.keys * stored
                loop = items, own, most.rows, steps * group, longest * group
                work = Work(*loop, depth, sum(heads.row_bytes), stored, 0, values)
                for splits in _splits(self, items, longest, arch):
                    time = estimate_us(work, splits, machine_of(arch))
                    time += _SPLIT_GRADIENTS * (splits > 1)
                    yield time, most._replace(columns=own), splits

        return min(candidates(), key=lambda x: x[0], default=(0, most, 1))[1:]

    @property
    def _of_one(self) -> tuple[int, int]:
        """A sequence's queries and keys. Those of packed ones are unknown, but for their means."""
        count = max(self.packed or 1, 1)
        return max(self.queries // count, 1), max(self.keys // count, 1)


class _Reach(NamedTuple):
    """What the host knows of the keys that a query sees."""

    causal: str | None
    window: int | None
    has_mask: bool

    @classmethod
    def of(cls, variant: Variant) -> "_Reach":
        return cls(variant.causal, variant.window, bool(variant.mods.mask))

    def steps(self, lengths: tuple[int, int], side: int, own: int, step: int) -> tuple[float, int]:
        """The mean and the most, for work items with `own` positions of one side."""
        queries, keys = lengths
        length = min(keys, queries) if self.causal == "top_left" else keys
        length = length if side == QUERIES else queries
        window = self.window or (_TYPICAL_MASK if self.has_mask and queries > _TYPICAL_MASK else 0)
        length = min(length, window + own + step // 2) if window else length
        longest = ceil_div(length, step)
        if not self.causal or window or lengths[side] <= own:
            return longest, longest
        shortest = ceil_div(max(length - min(lengths), 0) + own, step)
        return min((shortest + longest) / 2, longest), longest


@lru_cache(4096)
def _divided(
    sizes: Sizes, heads: Heads, reach: _Reach, arch: str, is_gathered: bool
) -> tuple[Tiles, int]:
    head, value = map(padded, heads[:2])
    loaded, rows = sum(heads.row_bytes), sizes.batch * sizes.heads * sizes.queries
    size_bytes = (rows + sizes.batch * sizes.key_heads * sizes.keys) * loaded
    group = sizes.heads // sizes.key_heads if sizes.packed is None else 1

    def candidates() -> Iterator[tuple[float, Tiles, int]]:
        for chosen in forward_tiles(heads, arch, group):
            items = sizes.batch * sizes.heads // chosen.group * sizes.items(QUERIES, chosen.height)
            steps, longest = reach.steps(sizes._of_one, QUERIES, chosen.height, chosen.columns)
            resident = resident_ctas(heads, arch, chosen)
            each = head + value, loaded, value, size_bytes, rows * value, resident, is_gathered
            work = Work(items, chosen.rows, chosen.columns, steps, longest, *each)
            for splits in _splits(sizes, items, work.longest, arch, is_gathered):
                time = estimate_us(work, splits, machine_of(arch))
                yield time * (_GROUPED if chosen.group > 1 else 1), chosen, splits

    return min(candidates(), key=lambda x: x[0])[1:]


def _splits(
    sizes: Sizes, items: int, steps: int, arch: str, is_gathered: bool = False
) -> list[int]:
    """The counts that are worth comparing: a few, and those that give each SM a few work items."""
    shares = (0.5, 1, 2) if is_gathered else (0.5, 1, 2, 3)  # Three that gather slow one another.
    filling = (int(machine_of(arch).sms * x / max(items, 1)) for x in shares)
    most = min(steps, MOST_SPLITS) if sizes.packed is None else 1
    return sorted({max(min(x, most), 1) for x in (1, 2, 3, 4, *filling)})
