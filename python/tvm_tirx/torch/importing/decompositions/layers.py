"""Layers of networks, in terms of the forms that have conversions."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from .rules import along, decomposes, widened

aten = torch.ops.aten


@decomposes(aten.native_group_norm.default)
def _group_norm(
    x: Tensor,
    weight: Any,
    bias: Any,
    batch: Any,
    channels: Any,
    pixels: Any,
    groups: int,
    eps: float,
) -> Any:
    rows = widened(x).reshape(batch, groups, channels // groups, pixels)
    y, mean, scale = torch.native_layer_norm(rows, rows.shape[2:], None, None, eps)
    y = y.reshape(x.shape)
    y = y if weight is None else y * along(weight, 1, x.ndim)
    y = y if bias is None else y + along(bias, 1, x.ndim)
    return y.to(x.dtype), *(z.squeeze((2, 3)).to(x.dtype) for z in (mean, scale))


@decomposes(aten.scaled_dot_product_attention.default)
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Gives every operand the same batch and heads, and makes the mask one that is added.

    TVM's own pipeline gets grouped heads wrong, so the keys are repeated. Ours undoes that.
    """
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    masks = [] if attn_mask is None else [attn_mask]
    batch = torch.broadcast_shapes(*(x.shape[:-2] for x in (q, k, v, *masks)))
    is_plain = all(
        x.ndim == 4 and statically_known_true(sym_eq(x.shape[:2], batch)) for x in (q, k, v)
    )
    if is_plain and not enable_gqa and all(x.ndim == 4 and x.dtype != torch.bool for x in masks):
        return NotImplemented

    def with_four_axes(x: Tensor) -> Tensor:
        heads = batch[-1] if batch else 1
        return x.expand(*batch, -1, -1).reshape(math.prod(batch[:-1]), heads, *x.shape[-2:])

    for mask in masks:
        if mask.dtype == torch.bool:
            mask = torch.where(mask, q.new_zeros([]), -math.inf)
        mask = mask.reshape([1] * (4 - mask.ndim) + list(mask.shape))
        attn_mask = mask if len(batch) <= 2 else with_four_axes(mask)
    operands = map(with_four_axes, (q, k, v))
    result = aten.scaled_dot_product_attention(
        *operands, attn_mask, dropout_p, is_causal, scale=scale
    )
    return result.reshape(*batch, *result.shape[-2:])


@decomposes(aten.addbmm.default)
def _addbmm(bias: Tensor, a: Tensor, b: Tensor, **factors: Any) -> Tensor:
    return torch.addmm(bias, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **factors)


@decomposes(aten.mv.default, aten.dot.default, aten.vdot.default)
def _vector_product(a: Tensor, b: Tensor) -> Tensor:
    return (widened(a) * widened(b)).sum(-1).to(a.dtype)


@decomposes(aten.bilinear.default)
def _bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    pairs = (widened(a).unsqueeze(-1) * widened(b).unsqueeze(-2)).flatten(-2)
    flat = widened(weight).flatten(1)
    return F.linear(pairs, flat, None if bias is None else widened(bias)).to(a.dtype)


@decomposes(aten.max_pool2d_with_indices_backward.default)
def _max_pool_backward(gradient: Tensor, x: Tensor, *options: Any) -> Tensor:
    places, zeros = options[-1].flatten(-2), torch.zeros_like(x).flatten(-2)
    return zeros.scatter_add(-1, places, gradient.flatten(-2)).view(x.shape)


@decomposes(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def _embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> Any:
    """Reduce each bag's rows. The other three results serve only the gradient, and are empty."""
    count = offsets.shape[0] - int(include_last_offset)
    places = torch.arange(indices.shape[0], device=indices.device)
    bags = torch.searchsorted(offsets, places, right=True) - 1
    bags = torch.where(indices == padding_idx, count, bags)  # Our scatter drops these.
    rows = widened(weight[indices])
    rows = rows if per_sample_weights is None else rows * per_sample_weights.unsqueeze(1)
    zeros, targets = rows.new_zeros([count, weight.shape[1]]), bags.unsqueeze(1).expand(rows.shape)
    reduce = ("sum", "mean", "amax")[mode]
    result = zeros.scatter_reduce(0, targets, rows, reduce, include_self=False)
    return result.to(weight.dtype), *(offsets.new_empty([0]) for _ in range(3))


def _triangle(x: Tensor) -> Tensor:
    return (1 - x).clamp(min=0)


def _cubic(x: Tensor) -> Tensor:
    """Keys's kernel with a = -1/2."""
    outer = torch.where(x < 2, ((5 - x) * x - 8) * x / 2 + 2, 0)
    return torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, outer)


def _antialiased(
    kernel: Any, x: Tensor, size: list[Any], align_corners: bool, *scales: float | None
) -> Any:
    """Resamples each axis by a matrix, whose rows are the kernel stretched by the step."""
    if not x.is_floating_point():
        return NotImplemented
    y = widened(x)
    for new, scale in zip(size, (*scales, None, None), strict=False):
        old = y.shape[-2]
        if align_corners:
            step = (old - 1) / (new - 1) if new > 1 else 0.0
        else:
            step = 1 / scale if scale else old / new
        source, target = (torch.arange(n, device=x.device, dtype=y.dtype) + 0.5 for n in (old, new))
        weights = kernel((source[:, None] - target * step).abs() / torch.sym_max(step, 1.0))
        y = y.mT @ (weights / weights.sum(0))
    return y.to(x.dtype)


decomposes(aten._upsample_bilinear2d_aa.default)(partial(_antialiased, _triangle))
decomposes(aten._upsample_bicubic2d_aa.default)(partial(_antialiased, _cubic))


def _source_coordinate(at: Tensor, size: Any, padding: int, align_corners: bool) -> Tensor:
    """From [-1, 1] to pixels. The padding is 0 for zeros, 1 for the border and 2 for reflection."""
    low, span = (0, size - 1) if align_corners else (-0.5, size)
    at = (at + 1) / 2 * span
    if padding == 2:
        at = at.abs() % torch.sym_max(2 * span, 1)
        at = at.minimum(2 * span - at)  # Exact, where `span - |at - span|` would round.
    return (at + low).clamp(0, size - 1) if padding else at + low


@decomposes(aten.grid_sampler_3d.default)
def _sample_volume(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    """Sums over the corners around each point: two on each axis, or one for the nearest."""
    places, weights = [], widened(grid).new_ones([])
    # A weight is a coordinate's fraction, of which float32 keeps few bits far along an axis.
    grid = widened(grid) if mode else grid.double()
    for axis, size in enumerate(x.shape[2:]):
        at = _source_coordinate(grid[..., 2 - axis], size, padding, align_corners)
        at = at[..., None, None, None]
        if mode:
            corners = at.round()
        else:
            corners = at.floor() + along(torch.arange(2, device=x.device), axis, 3)
            weights = weights * (1 - (at - corners).abs()).to(weights.dtype)
        weights = torch.where((corners >= 0) & (corners < size), weights, 0)
        places.append(corners.long().clamp(0, size - 1))
    images = along(torch.arange(x.shape[0], device=x.device), 0, 7)
    values = aten.index(x.movedim(1, -1), [images, *places])
    return (values * weights.unsqueeze(-1)).sum((4, 5, 6)).movedim(-1, 1).to(x.dtype)
