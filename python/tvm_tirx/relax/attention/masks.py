"""Computes a bias that depends only on constants, and drops it if a causal mask says as much.

attention(q, k, v, bias=where(j <= i, 0, -inf))    ->    attention(q, k, v, causal_mask="TopLeft")
"""

from functools import cache

import numpy as np
import tvm_ffi
from tvm import IRModule, ir, relax

from ..folding import value_of
from ..graphs import graphs, is_call

type Mask = tuple[str | None, int | None]  # attention's `causal_mask` and `window_size`

_HIDDEN = -1e30  # Beside a key with no bias, one with this gets no weight.


def without_plain_biases(mod: IRModule) -> IRModule:
    @cache
    def mask_of(bias: ir.Expr, lengths: tuple[int | None, ...]) -> Mask | None:
        values = value_of(mod, bias)
        return None if values is None else _as_mask(values.numpy(), lengths)

    def plain(binding: relax.VarBinding) -> relax.VarBinding:
        if not is_call(call := binding.value, "nn.attention_bias"):
            return binding
        (q, k, v, bias), own = call.args, (call.attrs.causal_mask, call.attrs.window_size)
        mask = mask_of(bias, tuple(getattr(x.ty.shape[1], "value", None) for x in (q, k)))
        if mask is None or (any(mask) and own != (None, None)):
            return binding
        call = relax.op.nn.attention(q, k, v, None, call.attrs.scale, *(mask if any(mask) else own))
        return relax.VarBinding(binding.var, relax.BlockBuilder().normalize(call))

    edited = mod.clone()
    for name, func in graphs(mod).items():
        edited[name] = tvm_ffi.structural_map(func, (relax.VarBinding, plain))
    return edited


def _as_mask(bias: np.ndarray, lengths: tuple[int | None, ...]) -> Mask | None:
    """The mask that hides what the bias does, if that adds nothing to the other scores."""
    if not bias.any():
        return None, None
    if bias.shape[-2:] != lengths:
        return None
    first = bias.reshape(-1, *bias.shape[-2:])[0]
    seen = first == 0
    is_mask = (seen | (first.astype("float64") <= _HIDDEN)).all() and seen.any(1).all()
    if not (is_mask and (bias == first).all()):
        return None
    (queries, keys), window = seen.shape, int(seen.sum(1).max())
    for corner, shift in ("TopLeft", 0), ("BottomRight", abs(keys - queries)):
        causal = np.tri(queries, keys, shift, bool)
        if (seen == causal).all():
            return corner, None
        if (seen == causal & ~np.tri(queries, keys, shift - window, bool)).all():
            return corner, window
    return None
