"""Elementwise operators, fills and reductions that are short formulas of others."""

import math
from typing import Any

import torch
from torch import Tensor

from ....compat.pytorch import clamp, vector_norm
from .rules import decomposes, widened

aten = torch.ops.aten


@decomposes(aten.full_like.default)
def _full_like(x: Tensor, value: Any, *, dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
    return torch.full(x.shape, value, dtype=dtype or x.dtype, device=device or x.device)


@decomposes(aten.clamp.default)
def _clamp(x: Tensor, low: Any = None, high: Any = None) -> Any:
    """PyTorch's own formula is of nested choices, which hide the range of an index."""
    is_index = x.dtype in (torch.int32, torch.int64)
    limits = [(f, n) for f, n in ((torch.maximum, low), (torch.minimum, high)) if n is not None]
    if not (is_index and all(type(n) is int and abs(n) < 2**31 for _, n in limits)):
        return clamp(x, low, high)
    for limited, number in limits:
        x = limited(x, x.new_full((), number))
    return x


@decomposes(aten.angle.default)
def _angle(x: Tensor) -> Tensor:
    x = x * 1.0
    return torch.where(x.isnan(), x, (x < 0).to(x.dtype) * math.pi)


@decomposes(aten.frexp.Tensor)
def _frexp(x: Tensor) -> Any:
    if x.dtype == torch.float64:
        return NotImplemented
    # No narrower float is subnormal in float64.
    exponent = (x.double().view(torch.int64) >> 52 & 0x7FF) - 1022
    exponent = torch.where(x.isfinite() & (x != 0), exponent, 0)
    return (x.double() * torch.exp2(-exponent.double())).to(x.dtype), exponent.int()


@decomposes(aten.any.default, aten.any.dim, aten.any.dims)
def _any(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    found = x != 0 if dim == [] else (x != 0).sum(dim, keepdim) > 0
    return found.to(torch.uint8) if x.dtype == torch.uint8 else found


@decomposes(aten.var_mean.correction)
def _var_mean(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    return aten.var.correction(x, dim, correction=correction, keepdim=keepdim), x.mean(dim, keepdim)


@decomposes(aten.linalg_vector_norm.default)
def _vector_norm(x: Tensor, p: Any = 2, dims: Any = None, *args: Any, **options: Any) -> Tensor:
    """PyTorch's decomposition, given axes from the front: it keeps a negative axis of size 1."""
    return vector_norm(x, p, dims and [dim % max(x.ndim, 1) for dim in dims], *args, **options)


def _norm(x: Tensor, p: float) -> Tensor:
    return torch.linalg.vector_norm(x, p, -1) if x.shape[-1] else x.sum(-1)


@decomposes(aten._cdist_forward.default)
def _cdist(a: Tensor, b: Tensor, p: float, compute_mode: Any) -> Tensor:
    return _norm(widened(a).unsqueeze(-2) - widened(b).unsqueeze(-3), p).to(a.dtype)


@decomposes(aten._pdist_forward.default)
def _pdist(x: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(x.shape[0], x.shape[0], 1, device=x.device)
    return _norm(widened(x[first]) - widened(x[second]), p).to(x.dtype)


@decomposes(aten.rrelu_with_noise_functional.default)
def _rrelu(
    x: Tensor,
    noise: Tensor,
    lower: Any = 1 / 8,
    upper: Any = 1 / 3,
    training: bool = False,
    *_: Any,
) -> Any:
    return NotImplemented if training else (aten.leaky_relu(x, (lower + upper) / 2), noise.clone())


def _evenly_spaced(start: Any, end: Any, steps: Any, dtype: torch.dtype, device: Any) -> Tensor:
    """`linspace` in float64, from the nearer end. For an integer type the ends are truncated."""
    places = torch.arange(steps, dtype=torch.float64, device=device)
    start, end = (places.new_zeros([]) + x for x in (start, end))
    if not dtype.is_floating_point:
        start, end = start.trunc(), end.trunc()
    step = (end - start) / torch.sym_max(steps - 1, 1)
    is_early = places < torch.sym_max(steps // 2, 1)
    return torch.where(is_early, start + step * places, end - step * (steps - 1 - places))


def _functional(packet: Any) -> list[Any]:
    return [getattr(packet, name) for name in packet if "out" not in name]


@decomposes(*_functional(aten.linspace))
def _linspace(
    start: Any, end: Any, steps: Any, *, dtype: Any = None, device: Any = None, **_: Any
) -> Tensor:
    dtype = dtype or torch.get_default_dtype()
    return _evenly_spaced(start, end, steps, dtype, device).to(dtype)


@decomposes(*_functional(aten.logspace))
def _logspace(
    start: Any, end: Any, steps: Any, base: float = 10.0, *, dtype: Any = None, **options: Any
) -> Tensor:
    dtype = dtype or torch.get_default_dtype()
    powers = base ** _evenly_spaced(start, end, steps, dtype, options.get("device"))
    if not dtype.is_floating_point:  # CUDA's power may fall just short of a whole number.
        is_whole = (powers - powers.round()).abs() < 2**-50 * powers
        powers = torch.where(is_whole, powers.round(), powers)
    return powers.to(dtype)
