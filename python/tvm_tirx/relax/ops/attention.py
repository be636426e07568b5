"""`nn.attention` as two products around a softmax, for the calls that no tile program takes."""

import math
from typing import Any

from tvm import ir, relax, te, tirx

from ...ir import proves
from .definition import Index, OpCall, broadcast, dtype_of, int64, like, tensor, wide, wide_dtype
from .reductions import Rows, largest_number

OPERATORS = "nn.attention", "nn.attention_bias"
_MASKS = None, "TopLeft", "BottomRight"


def checked_mask(attrs: Any) -> str | None:
    mask, window = attrs.causal_mask, attrs.window_size
    if mask not in _MASKS:
        raise ValueError(f"attention's causal_mask is one of {_MASKS}, not {mask!r}")
    if window is not None and mask is None:
        raise ValueError(f"attention's window of {window} keys needs a causal_mask to end it")
    return mask


def scale_of(attrs: Any) -> float | None:
    return None if attrs.scale is None else attrs.scale.value


def _attention(builder: relax.BlockBuilder, call: relax.Call) -> ir.Expr:
    """Attention in three functions. As in the kernel, scores are float32, and `probs` as `v`."""
    q, k, v, *bias = call.args

    def attention_scores(q: te.Tensor, k: te.Tensor) -> te.Tensor:
        (batch, queries, heads, size), (_, keys, key_heads, _) = q.shape, k.shape
        step, dtype = te.reduce_axis((0, size), "k"), wide_dtype(q.dtype)

        def score(at: Index) -> ir.Expr:
            b, head, i, j = at
            key = k(b, j, _key_head(head, heads, key_heads), step.var)
            return te.sum(q(b, i, head, step.var).astype(dtype) * key.astype(dtype), step)

        return tensor([batch, heads, queries, keys], score, "scores")

    def attention_weights(size: ir.Expr, scores: te.Tensor, *bias: te.Tensor) -> list[te.Tensor]:
        rows = Rows.of(scores.shape, 3)

        def logit(at: Index) -> ir.Expr:
            score, scale = scores(*at), scale_of(call.attrs)
            factor = tirx.rsqrt(size.astype(score.ty)) if scale is None else like(score, scale)
            value = sum((wide(x(*broadcast(x.shape, at))) for x in bias), score * factor)
            hidden = like(score, -math.inf)
            return tirx.Select(_sees(call.attrs, *at[2:], *scores.shape[2:]), value, hidden)

        # Were they computed anew for each use, a fused multiply-add could round them differently.
        logits = tensor(scores.shape, logit, "logits")
        row_max = rows.reduce(largest_number, lambda at: logits(*at), "row_max")

        def prob(at: Index) -> ir.Expr:
            finite_max = tirx.max(row_max(at), tirx.min_value(str(scores.dtype)))
            return tirx.exp(logits(*at) - finite_max).astype(dtype_of(v))

        probs = tensor(scores.shape, prob, "probs")
        row_sum = rows.reduce(te.sum, lambda at: wide(probs(*at)), "row_sum")
        return [probs, tensor(scores.shape[:3], lambda at: row_sum([*at, int64(0)]), "sums")]

    def attention_values(probs: te.Tensor, sums: te.Tensor, v: te.Tensor) -> te.Tensor:
        (batch, heads, queries, keys), (*_, key_heads, size) = probs.shape, v.shape
        step = te.reduce_axis((0, keys), "k")

        def total(at: Index) -> ir.Expr:
            b, i, head, d = at
            value = v(b, step.var, _key_head(head, heads, key_heads), d)
            return te.sum(wide(probs(b, head, i, step.var)) * wide(value), step)

        def average(at: Index) -> ir.Expr:
            """Divide by the row's sum, which is 0 if the row sees nothing, and else at least 1."""
            row_sum = sums(at[0], at[2], at[1])
            return totals(*at) / tirx.max(row_sum, like(row_sum, 1))

        totals = tensor([batch, queries, heads, size], total, "totals")
        return OpCall(call.attrs, totals.shape, str(v.dtype)).result(average)

    scores = builder.emit_te(attention_scores, q, k)
    weights = builder.emit_te(attention_weights, q.ty.shape[3], scores, *bias)
    probs, sums = (builder.emit(weights[i]) for i in range(2))
    return builder.call_te(attention_values, probs, sums, v)


def _key_head(head: ir.Expr, heads: ir.Expr, key_heads: ir.Expr) -> ir.Expr:
    return head if proves(heads == key_heads) else head // (heads // key_heads)


def _sees(attrs: Any, query: ir.Expr, key: ir.Expr, queries: ir.Expr, keys: ir.Expr) -> ir.Expr:
    """Whether `query` sees `key`. Relax's "BottomRight" shifts by the lengths' distance."""
    if checked_mask(attrs) is None:
        return tirx.const(True)
    last = query + (tirx.abs(keys - queries) if attrs.causal_mask == "BottomRight" else 0)
    if attrs.window_size is None:
        return key <= last
    return tirx.all(key <= last, key > last - int(attrs.window_size))


LEGALISERS = dict.fromkeys(OPERATORS, _attention)
