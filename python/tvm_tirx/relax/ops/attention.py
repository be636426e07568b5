"""`nn.attention`: our fused kernel where it suits, or else two products around a softmax."""

import math
from typing import Any

from tvm import ir, relax, te, tirx
from tvm.target import Target
from tvm_ffi import structural_equal

from ... import workloads
from ...arithmetic.number_formats import HALVES
from ...backend.cuda.hardware import SM
from ...ir import proves, substitute
from ...target import is_accelerated
from ..graphs import transposed
from ..linking import Functions
from .definition import Index, OpCall, broadcast, dtype_of, int64, like, tensor, wide, wide_dtype
from .reductions import Rows, largest_number

_MASKS = None, "TopLeft", "BottomRight"
_HEAD_SIZES = range(8, SM.max_mma_columns + 1, 8)


def lower_attention(
    kernels: Functions, target: Target, builder: relax.BlockBuilder, call: relax.Call
) -> ir.Expr:
    """Lower one call. If it takes the fused kernel, add that to `kernels`."""
    mask, window = call.attrs.causal_mask, call.attrs.window_size
    if mask not in _MASKS:
        raise ValueError(f"attention's causal_mask is one of {_MASKS}, not {mask!r}")
    if window is not None and mask is None:
        raise ValueError(f"attention's window of {window} keys needs a causal_mask to end it")
    func = _fused(call, target) if is_accelerated(target) else None
    if func is None:
        return _unfused(builder, call)
    operands = [_as_it_lies(builder, x) for x in call.args]
    func = _with_heads_inside(func, [is_inside for _, is_inside in operands] + [True])
    same = (name for name, known in kernels.items() if structural_equal(known, func))
    kernels.setdefault(symbol := next(same, f"tvm_tirx_attention_{len(kernels)}"), func)
    return relax.call_dps_packed(symbol, relax.Tuple([x for x, _ in operands]), call.ty)


def _scale(attrs: Any) -> float | None:
    return None if attrs.scale is None else attrs.scale.value


def _fused(call: relax.Call, target: Target) -> tirx.PrimFunc | None:
    (q, k, v, *bias), mask = (x.ty for x in call.args), call.attrs.causal_mask
    if mask == "BottomRight" and proves(q.shape[1] == k.shape[1]):
        mask = "TopLeft"
    if mask == "BottomRight" and proves(q.shape[1] == 1):
        mask = None
    size, *other_sizes = {getattr(x.shape[-1], "value", 0) for x in (q, k, v)}
    plain = not bias and call.attrs.window_size is None and mask != "BottomRight"
    if not plain or other_sizes or size not in _HEAD_SIZES or str(q.dtype) not in HALVES:
        return None
    options = size, mask is not None, str(q.dtype), _scale(call.attrs)
    return workloads.attention(*options, target=target)


def _as_it_lies(builder: relax.BlockBuilder, x: ir.Expr) -> tuple[ir.Expr, bool]:
    """The tensor to pass for `x`, which spares a transpose, and whether its heads are inside."""
    source, axes = transposed(builder, x)
    return (source, False) if axes == [0, 2, 1, 3] else (x, True)


def _with_heads_inside(func: tirx.PrimFunc, which: list[bool]) -> tirx.PrimFunc:
    """The same function, with those of its tensors as (batch, length, heads, head size)."""
    params, views, inner = [], [], {}
    for old, is_inside in zip(func.params, which, strict=True):
        if not is_inside:
            params.append(old)
            continue
        batch, heads, length, size = old.shape
        params.append(tirx.decl_buffer((batch, length, heads, size), old.dtype, old.name))
        pitch = heads.astype("int64") * size
        steps = length * pitch, size, pitch, 1
        inner[old] = tirx.decl_buffer(old.shape, old.dtype, old.name, strides=steps, layout=None)
        views.append(tirx.DeclBuffer(inner[old], data=params[-1].data))
    body = tirx.SeqStmt([*views, substitute(func.body, inner)])
    return tirx.PrimFunc(params, body, attrs=func.attrs)


def _unfused(builder: relax.BlockBuilder, call: relax.Call) -> ir.Expr:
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
            score, scale = scores(*at), _scale(call.attrs)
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
    if attrs.causal_mask is None:
        return tirx.const(True)
    last = query + (tirx.abs(keys - queries) if attrs.causal_mask == "BottomRight" else 0)
    if attrs.window_size is None:
        return key <= last
    return tirx.all(key <= last, key > last - int(attrs.window_size))
