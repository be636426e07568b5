"""Lowers `nn.attention`."""

import tvm
from tvm import ir, relax, tirx
from tvm.target import Target

from ..ir import substitute
from ..target import is_accelerated
from ..workloads import attention
from .linking import Functions

_HEAD_SIZES = 64, 128


def lower_attention(
    ours: Functions, target: Target, _: relax.BlockBuilder, call: relax.Call
) -> ir.Expr:
    """Any other form is returned as it is, for TVM's own legalisation."""
    (q, k, v), options = (argument.ty for argument in call.args), call.attrs
    sizes = {getattr(x.shape[-1], "value", None) for x in (q, k, v)}
    plain = options.window_size is None and options.causal_mask in (None, "TopLeft")
    scale = None if options.scale is None else options.scale.value
    suits = str(q.dtype) in ("float16", "bfloat16") and len(sizes) == 1 and q.ndim == 4
    if not (
        plain and suits and (size := sizes.pop()) in _HEAD_SIZES and (scale is None or scale > 0)
    ):
        return call
    if not is_accelerated(target):
        return call
    symbol = f"tvm_tirx_attention_{len(ours)}"
    func = attention(size, options.causal_mask is not None, str(q.dtype), scale, target=target)
    same = (name for name, x in ours.items() if tvm.ir.structural_equal(x, _heads_inside(func)))
    ours.setdefault(symbol := next(same, symbol), _heads_inside(func))
    return relax.call_dps_packed(symbol, relax.Tuple(call.args), call.ty)


def _heads_inside(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """The same function, on tensors of (batch, length, heads, head size)."""
    params, views, inner = [], [], {}
    for old in func.params:
        batch, heads, length, size = old.shape
        params.append(tirx.decl_buffer((batch, length, heads, size), old.dtype, old.name))
        pitch = heads.astype("int64") * size
        steps = length * pitch, size, pitch, 1
        inner[old] = tirx.decl_buffer(old.shape, old.dtype, old.name, strides=steps, layout=None)
        views.append(tirx.DeclBuffer(inner[old], data=params[-1].data))
    body = tirx.SeqStmt([*views, substitute(func.body, inner)])
    return tirx.PrimFunc(params, body, attrs=func.attrs)
