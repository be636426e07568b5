"""Tensors that mods read, and an explicit mask as one more mod."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tvm import tirx

from ... import tile
from .variant import Mods

type Captured = tuple[str, tuple[bool, ...]]  # a dtype, and whether each axis is longer than 1


def captured_buffer(name: str, dtype: str, known: Sequence[int | None]) -> tirx.Buffer:
    """An axis whose size is not `known` may have any."""
    sizes = [x or tirx.Var(f"{name}_size{i}", "int32") for i, x in enumerate(known)]
    return tirx.decl_buffer(sizes, dtype, name)


def with_mask(mods: Mods, form: Captured) -> Mods:
    """The mods and then an `attn_mask`, which hides keys or else is added to the scores."""
    dtype, is_long = form
    mask = captured_buffer("attn_mask", dtype, [None if x else 1 for x in is_long])

    def value(*place: Any) -> Any:
        *outer, key = (x if y else 0 for x, y in zip(place, is_long, strict=True))
        return tile.load(mask, [*outer, key if is_long[-1] else tile.zeros((1, 1), "int32")])

    def score(scores: Any, *place: Any) -> Any:
        return (mods.score(scores, *place) if mods.score else scores) + value(*place)

    def sees(*place: Any) -> Any:
        return mods.mask(*place) & (value(*place) != 0) if mods.mask else value(*place) != 0

    both = replace(mods, captured=(*mods.captured, mask))
    if dtype != "uint8":
        return replace(both, score=score)
    by_batch, by_head = mods.mask_axes if mods.mask else (False, False)
    return replace(both, mask=sees, mask_axes=(by_batch or is_long[0], by_head or is_long[1]))
