"""Products, convolutions and attention, which stay whole so that the tensor cores can take them.

16-bit operands keep their type. Their sum is float32, and is rounded once, after the bias.
"""

from itertools import batched, chain
from typing import Any

import torch
from tvm import ir, relax, tirx

from ....errors import Unsupported
from ..registry import Result, converts
from ..scalars import cast, is_zero, opmath
from .creation import zeros
from .pointwise import astype, emit_map

aten, R = torch.ops.aten, relax.op


def _finish(
    builder: Any, out: Result, total: ir.Expr, bias: Any = None, beta: Any = 1, alpha: Any = 1
) -> ir.Expr:
    """`alpha * total + beta * bias`, rounded. A `beta` of 0 hides even a NaN in the bias."""
    total, wide = builder.emit(total), opmath(out.dtype)
    if not isinstance(total.ty.shape, relax.ShapeExpr):
        total = builder.match_cast(total, relax.TensorType(out.shape, wide))
    terms = [(total, alpha), *([] if bias is None or beta == 0 else [(bias, beta)])]
    if len(terms) == 1 and alpha == 1:
        return astype(builder, total, out.dtype)

    def weighted(*values: Any) -> ir.Expr:
        return sum(cast(x, wide) * cast(factor, wide) for x, factor in batched(values, 2))

    return emit_map("bias", weighted, builder, out, *chain(*terms))


@converts(aten.matmul.default, aten.mm.default, aten.bmm.default)
def _matmul(builder: relax.BlockBuilder, out: Result, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    return _finish(builder, out, R.matmul(a, b, opmath(out.dtype)))


@converts(aten.addmm.default, aten.baddbmm.default)
def _addmm(builder: Any, out: Result, bias: Any, a: Any, b: Any, beta: Any, alpha: Any) -> ir.Expr:
    return _finish(builder, out, R.matmul(a, b, opmath(out.dtype)), bias, beta, alpha)


@converts(aten.linear.default)
def _linear(builder: Any, out: Result, x: ir.Expr, weight: ir.Expr, bias: Any) -> ir.Expr:
    weight = R.permute_dims(weight, [1, 0]) if weight.ty.ndim == 2 else weight
    return _finish(builder, out, R.matmul(x, weight, opmath(out.dtype)), bias)


@converts(aten.convolution.default)
def _convolution(builder: Any, out: Result, x: Any, weight: Any, bias: Any, *options: Any) -> Any:
    *window, transposed, extra, groups = options
    window.append(extra)
    rank, wide = x.ty.ndim - 2, opmath(out.dtype)
    if not all(isinstance(n, int) for n in (groups, *(n for option in window for n in option))):
        raise Unsupported("its stride, padding, dilation and groups must be fixed numbers.")
    stride, padding, dilation, extra = (list(option) * (rank // len(option)) for option in window)
    if any(map(is_zero, x.ty.shape)):
        total = zeros(builder, Result(out.shape, wide))
    elif transposed:  # Relax's own output padding must be below the stride.
        padding += [before - more for before, more in zip(padding, extra, strict=True)]
        convolve = getattr(R.nn, f"conv{rank}d_transpose")
        total = convolve(x, weight, stride, padding, [0] * rank, dilation, groups, out_dtype=wide)
    else:
        convolve = getattr(R.nn, f"conv{rank}d")
        total = convolve(x, weight, stride, padding, dilation, groups, out_dtype=wide)
    if bias is not None:
        bias = builder.emit(R.expand_dims(bias, [0, *range(2, rank + 2)]))
    return _finish(builder, out, total, bias)


@converts(aten.scaled_dot_product_attention.default)
def _attention(builder: Any, out: Result, q: Any, k: Any, v: Any, *options: Any) -> ir.Expr:
    """Convert scaled_dot_product_attention to `relax.nn.attention`.

    The decomposition leaves four axes, as many heads of keys as of queries, and a float mask.
    """
    mask, dropout, is_causal, scale, _ = options
    if dropout:
        raise Unsupported(f"dropout_p={dropout} draws random numbers. Call eval() on the model.")
    if isinstance(scale, ir.Expr):
        raise Unsupported("its scale must be a fixed number. Multiply the queries instead.")
    result = R.nn.attention(
        *(R.permute_dims(x, [0, 2, 1, 3]) for x in (q, k, v)),
        bias=mask,
        scale=None if scale is None else tirx.FloatImm(out.dtype, scale),
        causal_mask="TopLeft" if is_causal else None,
    )
    return R.permute_dims(result, [0, 2, 1, 3])
