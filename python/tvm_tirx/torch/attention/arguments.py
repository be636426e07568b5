"""The arguments of the attention operators, their checks, and the form that decides the kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...workloads.attention.dropout import Dropout
from ...workloads.attention.limits import HEAD_UNIT, widest_head
from ...workloads.attention.variant import Variant
from ..kernels import FP8, HALVES, check, check_alike, dtype_of, form_of, memo_for, shapes

SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? attn_mask, Tensor? q_table, "
    "Tensor? k_table, Tensor? seed, Tensor[] captured, str layout, str? causal, int? window, "
    "float? scale, float? soft_cap, float dropout_p, str mods, bool keeps_stats"
)
_DTYPES = *HALVES, torch.float32


class Arguments(NamedTuple):
    """The tables are the cumulative lengths if the `layout` is "packed".

    If it is "paged", they are the block table and the lengths.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    attn_mask: Tensor | None
    q_table: Any
    k_table: Any
    seed: Tensor | None
    captured: list[Tensor]
    layout: str
    causal: str | None
    window: int | None
    scale: float | None
    soft_cap: float | None
    dropout_p: float
    mods: str
    keeps_stats: bool

    @property
    def variant(self) -> Variant:
        """But for its mods."""
        scale = int(self.q.shape[3]) ** -0.5 if self.scale is None else self.scale
        options = self.causal, self.window, self.soft_cap, self.sinks is not None
        return Variant(scale, *options, dropout=Dropout(self.dropout_p) if self.dropout_p else None)

    @property
    def keys(self) -> int:
        """The most that a sequence may have."""
        return self.k.shape[2] * (self.q_table.shape[1] if self.layout == "paged" else 1)

    @property
    def has_keys(self) -> bool:
        has_sequences = self.layout != "packed" or len(self.q_table) > 1
        return bool(self.k.numel() and self.keys and has_sequences)

    @property
    def memo(self) -> dict[Any, Any]:
        return memo_for(*map(form_of, (*self[:8], *self.captured)), *self[9:])

    def check(self) -> None:
        q, k, v, sinks, mask, *tables = self[:7]
        is_paged = self.layout == "paged"
        check_alike(k=k, v=v, q=None if is_paged and k.dtype in FP8 else q)
        check(q.dtype in _DTYPES, lambda: f"q must be one of {_DTYPES}, not {q.dtype}")
        devices = {x.device for x in (q, k, sinks, mask, *tables) if x is not None}
        check(len(devices) == 1, lambda: f"the tensors must be on one device, not on {devices}")
        fits = q.ndim == k.ndim == v.ndim == 4 and k.shape[:3] == v.shape[:3]
        fits = fits and q.shape[3] == k.shape[3] and (is_paged or q.shape[0] == k.shape[0])
        fits = fits and (not q.shape[1] or (k.shape[1] and q.shape[1] % k.shape[1] == 0))
        check(fits, lambda: f"{shapes(q, k, v)} are no queries, keys and values")
        unit = HEAD_UNIT * (2 if k.dtype in FP8 else 1)
        most = widest_head(dtype_of(q))
        for x in k, v:
            is_head = x.shape[3] % unit == 0 and 0 < x.shape[3] <= most
            check(is_head, lambda: f"{shapes(q, k, v)} need heads of {unit} * n, up to {most}")
        _ = self.variant  # which checks the options
        if sinks is not None:
            is_each = sinks.shape == q.shape[1:2] and sinks.is_floating_point()
            check(is_each, lambda: f"sinks must be a float for each head, not {shapes(sinks)}")
        if mask is not None:
            _check_mask(mask, (*q.shape[:3], k.shape[2]))
        if self.layout != "batched":
            _check_tables(self.q_table, self.k_table, q.shape[0] if is_paged else None)


def _check_mask(mask: Tensor, scores: tuple[int, ...]) -> None:
    is_typed = mask.dtype in (torch.bool, *_DTYPES)
    check(is_typed, lambda: f"attn_mask must be bool or one of {_DTYPES}, not {mask.dtype}")
    pairs = zip(mask.shape[::-1], scores[::-1], strict=False)
    fits = mask.ndim <= len(scores) and all(own == 1 or own == whole for own, whole in pairs)
    check(fits, lambda: f"an attn_mask of {shapes(mask)} does not broadcast to {scores}")


def _check_tables(first: Tensor, second: Tensor, batch: int | None) -> None:
    """With a `batch` they are those of pages."""
    dtypes = first.dtype, second.dtype
    is_index = all(x in (torch.int32, torch.int64) for x in dtypes)
    check(is_index, lambda: f"lengths and tables must be int32 or int64, not {dtypes}")
    if batch is None:
        fits = first.ndim == 1 and first.shape == second.shape and first.shape[0] > 0
        wanted = "cu_seqlens_q and cu_seqlens_k must each have one more entry than the sequences"
    else:
        fits = first.ndim == 2 and first.shape[0] == batch and second.shape == (batch,)
        wanted = f"block_table and lengths must be ({batch}, pages) and ({batch},)"
    check(fits, lambda: f"{wanted}, not {shapes(first, second)}")
