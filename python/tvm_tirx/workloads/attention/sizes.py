"""The sizes of one call, and what follows from them: its tiles, its splits and its grids."""

from typing import Any, NamedTuple

from .sequences import KEYS, QUERIES, tile_count
from .tiles import Heads, Tiles, forward_tiles, splits_for
from .variant import Mods, Variant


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

    def divided(self, heads: Heads, variant: Variant, arch: str) -> tuple[Tiles, int]:
        """The forward tiles, and the work items that share the keys of each. It needs numbers."""
        queries, keys = self.queries, self.keys
        if self.packed is not None:  # Their lengths are unknown here, but for their means.
            count = max(self.packed, 1)
            return forward_tiles(heads, arch, queries // count, keys // count, 1), 1
        keys = min(keys, queries) if variant.causal == "top_left" else keys
        keys = min(keys, variant.window + queries) if variant.window else keys
        chosen = forward_tiles(heads, arch, queries, keys, self.heads // self.key_heads)
        items = self.batch * self.heads // chosen.group * self.items(QUERIES, chosen.height)
        values = self.batch * self.heads * queries * heads.value_size
        return chosen, splits_for(items, tile_count(keys, chosen.columns), values, chosen, arch)
