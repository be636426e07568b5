"""What one `nn.attention` asks of the tile programs: its variant, its tiles and its splits."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tvm import ir, relax, sym, tirx

from ... import tile
from ...ir import proves, simplify, variables
from ...workloads.attention.masks import with_mask
from ...workloads.attention.sequences import KEYS
from ...workloads.attention.sizes import Sizes
from ...workloads.attention.tiles import Heads, Tiles
from ...workloads.attention.variant import Mods, Variant
from ..ops.attention import checked_mask, scale_of
from ..ops.definition import dtype_of, is_one

_ALIGNMENTS = {None: None, "TopLeft": "top_left", "BottomRight": "bottom_right"}
_LONG = 8192  # the length that we plan for, if nothing bounds it
_MANY_QUERIES = 128
_LOW = -(2.0**126)


def variant_of(call: relax.Call) -> Variant:
    (q, k, _, *bias), window = call.args, call.attrs.window_size
    scale, causal = scale_of(call.attrs), _ALIGNMENTS[checked_mask(call.attrs)]
    if causal and proves(q.ty.shape[1] == k.ty.shape[1]):
        causal = "top_left"  # Both corners are on one diagonal, so one kernel serves.
    return Variant(
        int(q.ty.shape[3]) ** -0.5 if scale is None else scale,
        causal,
        None if window is None else int(window),
        mods=_adding(*bias) if bias else Mods(),
        shifts_by_distance=True,
    )


def _adding(bias: ir.Expr) -> Mods:
    """The programs take a score below -2^127 for minus infinity, which `finfo.min` is not.

    So scores below -2^126 are drawn towards that, in their order.
    """
    mods: Any = with_mask(Mods(), (dtype_of(bias), tuple(not is_one(x) for x in bias.ty.shape)))

    def score(*arguments: Any) -> Any:
        total = mods.score(*arguments)
        return tile.maximum(total, total * 0.25 + _LOW * 0.75)

    return mods if dtype_of(bias) == "float16" else replace(mods, score=score)


def divided(
    sizes: Sizes, heads: Heads, variant: Variant, arch: str, bounds: Mapping[str, int]
) -> tuple[Tiles, int, ir.Expr]:
    """The tiles, the most splits of the keys, and those of one call. `bounds` limit some symbols.

    We plan for the longest lengths and the smallest batch. Other calls take fewer splits.
    """
    batch, count, key_heads = (x.value if isinstance(x, tirx.IntImm) else 0 for x in sizes[:3])
    queries, keys = (_longest(x, bounds) for x in sizes[3:5])
    # TMA loads the bias of one head's tile, and threads that of a group's.
    may_group = count and key_heads and not (variant.mods.score and queries >= _MANY_QUERIES)
    planned = Sizes(batch or 1, count or 1, key_heads if may_group else count or 1, queries, keys)
    chosen, most = planned.divided(heads, variant, arch)
    is_known = batch and isinstance(sizes.queries, tirx.IntImm)
    most = most if is_known or queries < _MANY_QUERIES else 1  # Every call would join its parts.
    shares = most * planned.batch * planned.heads // tirx.max(sizes.batch * sizes.heads, 1)
    limit = tirx.min(sizes.items(KEYS, chosen.columns), most)  # Relax plans memory by it.
    return chosen, most, simplify(tirx.max(tirx.min(shares, limit), 1))


def _longest(length: ir.Expr, bounds: Mapping[str, int]) -> int:
    if isinstance(length, tirx.IntImm):
        return int(length)
    analyzer = sym.Analyzer()
    for symbol in variables(length):
        analyzer.update(symbol, sym.ConstIntBound(0, bounds.get(symbol.name, _LONG)))
    return max(min(analyzer.const_int_bound(length).max_value, _LONG), 1)
