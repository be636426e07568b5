"""Attention on a batch, on packed sequences and on a paged cache."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...workloads.attention.dropout import SEED_WORDS
from ...workloads.attention.variant import alignment_of
from ..kernels import check, shapes
from ..linear import autocast
from .mods import record
from .operators import ATTENTION

type Mod = Callable[..., Tensor]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    is_causal: bool | str = False,
    scale: float | None = None,
    *,
    attn_mask: Tensor | None = None,
    **options: Any,
) -> Any:
    """As `scaled_dot_product_attention` with `enable_gqa`, on (batch, heads, length, head size).

    Args:
        is_causal: With True, query `i` sees keys 0 to `i`. With "bottom_right", it is the last
            query that sees up to the last key.
        attn_mask: Which keys a query sees, or floats to add to its scores. It broadcasts.
        window: With a causal mask, a query sees only so many of its last keys.
        soft_cap: A scaled score `x` counts as `soft_cap * tanh(x / soft_cap)`.
        score_mod, mask_mod: Functions as FlexAttention takes them.
        sinks: One more score for each head, whose value is zero.
        dropout_p: The share of the probabilities that become zero. The rest grow to make up.
        return_lse: Also return the logarithm of each query's sum, in float32.
    """
    return _attend("batched", (q, k, v), (attn_mask, None, None), is_causal, scale, **options)


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    is_causal: bool | str = False,
    scale: float | None = None,
    **options: Any,
) -> Any:
    """`attention` within each sequence of tensors that are (tokens, heads, head size).

    Sequence `s` has the tokens from `cu_seqlens[s]` up to `cu_seqlens[s + 1]`. Other tokens give
    zeros. A causal mask is "bottom_right" unless it is named, as in FlashAttention.
    """
    fits = q.ndim == k.ndim == v.ndim == 3
    check(fits, lambda: f"{shapes(q, k, v)} must each be (tokens, heads, head size)")
    batch, tables = [x.transpose(0, 1)[None] for x in (q, k, v)], (cu_seqlens_q, cu_seqlens_k)
    found = _attend("packed", batch, (None, *tables), is_causal, scale, **options)
    if isinstance(found, tuple):
        return found[0][0].transpose(0, 1), found[1][0]
    return found[0].transpose(0, 1)


def paged_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    is_causal: bool | str = False,
    scale: float | None = None,
    **options: Any,
) -> Any:
    """`attention` to keys and values that are (pages, heads, page size, head size), maybe in fp8.

    Sequence `b` has the first `lengths[b]` slots of the pages `block_table[b]`. A causal mask is
    "bottom_right" unless it is named, so that the queries are the last tokens.
    """
    tables = None, block_table, lengths
    return _attend("paged", (q, k_pages, v_pages), tables, is_causal, scale, **options)


def _attend(
    layout: str,
    inputs: Any,
    tables: Any,
    is_causal: bool | str,
    scale: float | None,
    *,
    window: int | None = None,
    soft_cap: float | None = None,
    score_mod: Mod | None = None,
    mask_mod: Mod | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
) -> Any:
    causal = alignment_of(is_causal, "top_left" if layout == "batched" else "bottom_right")
    mods, captured = record(score_mod, mask_mod) if score_mod or mask_mod else ("", [])
    inputs = inputs if layout == "paged" else autocast(*inputs)
    learns = any(x is not None and x.requires_grad for x in (*inputs, sinks))
    keeps = return_lse or (learns and torch.is_grad_enabled())
    seed = _new_seed(inputs[0].device) if dropout_p else None
    options = layout, causal, window, scale, soft_cap, dropout_p, mods, keeps
    out, stats = ATTENTION(*inputs, sinks, *tables, seed, captured, *options)
    return (out, stats[0]) if return_lse else out


def _new_seed(device: torch.device) -> Tensor:
    return torch.randint(-(2**31), 2**31 - 1, (SEED_WORDS,), dtype=torch.int32, device=device)
