"""Attention with an online softmax, as in FlashAttention-3 (arXiv 2407.08608)."""

import math
from typing import Any

import numpy as np
from tvm import tirx
from tvm.script import tirx as T

from .. import tile
from ..backend.cuda.hardware import mma_depth
from ..planner.streams.tiles import chain_tile
from ..target import TargetLike, architecture, device_target

_MMA_DEPTH = mma_depth("sm_90a", "float16", "float16")
_LEAST_LATE_SCALE = 2.0**-64
_HUGE = 2.0**27  # Neighbouring floats are at least 8 apart here, and their `probs` 2^8 times.
_LOWEST = float(np.finfo("float32").min)  # A row of minus infinity must not subtract that.


def attention(
    head_size: int,
    causal: bool = False,
    dtype: str = "bfloat16",
    scale: float | None = None,
    block: tuple[int, int] | None = None,
    target: TargetLike | None = None,
    *,
    window: int | None = None,
    soft_cap: float | None = None,
) -> tirx.PrimFunc:
    """`out = softmax(q @ k.T * scale) @ v`, on tensors of (batch, heads, length, `head_size`).

    `k` and `v` may have fewer heads, each serving a run of the queries' heads. If `causal`, query
    `i` sees keys 0 to `i`, or with a `window` only so many of the last. With a `soft_cap`, a scaled
    score `x` counts as `soft_cap * tanh(x / soft_cap)`. `block` is the queries and the keys of one
    step. By default it suits `target`, or else this machine's GPU, or else any.
    """
    scale = head_size**-0.5 if scale is None else scale
    if not math.isfinite(scale):
        raise ValueError(f"scale must be finite, not {scale}")
    if window is not None and not (causal and window > 0):
        raise ValueError(f"a window needs causal=True and at least one key, not {window}")
    if soft_cap is not None and not 0 < soft_cap < math.inf:
        raise ValueError(f"soft_cap must be positive and finite, not {soft_cap}")
    capped_scale, scale = (
        (float(np.float32(scale / soft_cap)), soft_cap) if soft_cap else (1, scale)
    )
    has_window = window is not None
    # A positive scale keeps the scores' order, so it can wait for the exponent's multiply-add.
    scale_waits = scale > _LEAST_LATE_SCALE
    early_scale = float(np.float32(scale))
    to_base_two = (scale if scale_waits else 1) * math.log2(math.e)
    # The maximum's product is rounded and the scores' is not, so in a huge row even the largest
    # score would miss it by far. There only that score counts, whatever the factor, and we
    # take the next power of two, whose products are exact.
    exact_factor = 2.0 ** math.ceil(math.log2(to_base_two))
    rows, columns = block or _block(head_size, target or device_target())
    width = -(-head_size // _MMA_DEPTH) * _MMA_DEPTH  # A load gives zeros past a head's end.
    batch, heads, key_heads, queries, keys = (
        tirx.Var(name, "int32") for name in ("batch", "heads", "key_heads", "queries", "keys")
    )

    def scaled_early(scores: Any) -> Any:
        scores = tile.tanh(scores * capped_scale) if soft_cap else scores
        return scores if scale_waits else scores * early_scale

    def factor_for(exponent: Any) -> Any:
        return tile.where(tile.abs(exponent) < _HUGE, to_base_two, exact_factor)

    @T.prim_func
    def main(
        q: T.Buffer((batch, heads, queries, head_size), dtype),
        k: T.Buffer((batch, key_heads, keys, head_size), dtype),
        v: T.Buffer((batch, key_heads, keys, head_size), dtype),
        out: T.Buffer((batch, heads, queries, head_size), dtype),
    ) -> None:
        assert heads == heads // T.max(key_heads, 1) * key_heads, "k's heads must divide q's."
        for b in T.parallel(batch):
            for head in T.parallel(heads):
                for m in T.parallel(T.ceildiv(queries, rows)):
                    key_head = head * key_heads // heads
                    first = m * rows
                    seen_by_all = T.min(first + 1, keys) if causal else keys
                    seen_by_any = T.min(first + rows, keys) if causal else keys
                    seen = (
                        tile.minimum(first + 1 + tile.arange(rows), keys)
                        if causal
                        else tile.full((rows,), keys)
                    )

                    query = tile.load(q, [b, head, first, 0], (rows, width))
                    row_max = tile.full((rows,), _LOWEST, "float32")
                    row_sum = tile.zeros((rows,), "float32")
                    total = tile.zeros((rows, width), "float32")
                    start = T.max(first + 1 - window, 0) // columns if has_window else 0
                    for n in range(start, T.ceildiv(seen_by_any, columns)):
                        key = tile.load(k, [b, key_head, n * columns, 0], (columns, width))
                        value = tile.load(v, [b, key_head, n * columns, 0], (columns, width))
                        scores = scaled_early(tile.dot(query, key.T))
                        if (n + 1) * columns > seen_by_all:
                            visible = tile.arange(columns)[None, :] < (seen - n * columns)[:, None]
                            scores = tile.where(visible, scores, -math.inf)
                        if n * columns < first + rows - window if has_window else False:
                            behind = first - n * columns + tile.arange(rows)[:, None]
                            is_near = behind - tile.arange(columns) < (window or 0)
                            scores = tile.where(is_near, scores, -math.inf)
                        best = tile.max(scores, 1)
                        new_max = tile.maximum(row_max, best * factor_for(best * to_base_two))
                        probs = tile.exp2(scores * factor_for(new_max)[:, None] - new_max[:, None])
                        correction = tile.exp2(row_max - new_max)
                        row_max = new_max
                        row_sum = row_sum * correction + tile.sum(probs, 1)
                        total = tile.dot(probs.astype(dtype), value, total * correction[:, None])
                    inverse_sum = tile.where(row_sum == 0, 0.0, 1 / row_sum)
                    tile.store(out, [b, head, first, 0], total * inverse_sum[:, None])

    return main


def _block(head_size: int, target: TargetLike | None) -> tuple[int, int]:
    """The queries and keys of a step, as many as tensor memory or Hopper's registers hold."""
    if head_size % 8:  # Threads copy such heads, and need registers and shared memory of their own.
        return 128, 64 if head_size < 128 else 32
    return chain_tile(head_size, "sm_100a" if target is None else architecture(target))
