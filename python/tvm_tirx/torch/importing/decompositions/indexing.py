"""Gathers, scatters and strided views, in terms of the few that have conversions."""

import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

from ....compat.pytorch import get_decompositions
from .rules import along, decomposes, widened

aten = torch.ops.aten

_MONOIDS = {"add": "sum", "multiply": "prod"}
_SEGMENT_REDUCTIONS = {
    "sum": ("sum", 0),
    "mean": ("sum", 0),
    "prod": ("prod", 1),
    "max": ("amax", -math.inf),
    "min": ("amin", math.inf),
}


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _without_masks(indices: list[Any]) -> list[Any]:
    return [i for x in indices for i in (x.nonzero().unbind(1) if _is_mask(x) else [x])]


@decomposes(aten.index.Tensor)
def _index(x: Tensor, indices: list[Any]) -> Any:
    return aten.index(x, _without_masks(indices)) if any(map(_is_mask, indices)) else NotImplemented


@decomposes(aten.index_put.default)
def _index_put(x: Tensor, indices: list[Any], values: Tensor, accumulate: bool = False) -> Any:
    if not any(map(_is_mask, indices)):
        return NotImplemented
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) > 1 or not statically_known_true(values.numel() == 1):
        return aten.index_put(x, _without_masks(indices), values, accumulate)
    # One value for a whole mask needs no count of its elements.
    ((axis, mask),) = given
    mask = mask.bool().reshape([*mask.shape, *[1] * (x.ndim - axis - mask.ndim)])
    value = values.reshape([]).to(x.device, x.dtype)
    return torch.where(mask, x + value if accumulate else value, x)


@decomposes(aten.select_scatter.default)
def _select_scatter(x: Tensor, source: Tensor, dim: int, index: Any) -> Tensor:
    """As a slice, which an update in place can write alone. PyTorch's rule writes all."""
    start = index if statically_known_true(index >= 0) else index % x.shape[dim]
    if has_free_unbacked_symbols([x, start]):
        return get_decompositions([aten.select_scatter])[aten.select_scatter.default](
            x, source, dim, index
        )
    return aten.slice_scatter(x, source.unsqueeze(dim), dim, start, start + 1)


@decomposes(aten.embedding.default)
def _embedding(weight: Tensor, indices: Tensor, *for_gradients: Any, **_: Any) -> Tensor:
    return aten.index(weight, [indices])


@decomposes(aten.index_select.default)
def _index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return aten.index(x, [*[None] * (dim % x.ndim), index.reshape(-1)]) if x.ndim else x.clone()


@decomposes(aten.take.default)
def _take(x: Tensor, index: Tensor) -> Tensor:
    return aten.index(x.reshape(-1), [index])


@decomposes(aten.masked_select.default)
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    """Index by the mask's nonzeros. `x` may not broadcast: export bounds the result by its size."""
    if math.prod(torch.broadcast_shapes(x.shape, mask.shape)) != x.numel():
        raise ValueError("masked_select cannot broadcast its input. Expand it first.")
    x, mask = (part.reshape(-1) for part in torch.broadcast_tensors(x, mask))
    return aten.index(x, [mask.nonzero()[:, 0]])


@decomposes(aten.masked_scatter.default)
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    if statically_known_true(source.numel() == 0):
        return x.clone()
    places = mask.reshape(-1).cumsum(0) - 1
    return torch.where(mask, source.reshape(-1)[places].reshape(x.shape), x)


@decomposes(aten.put.default)
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    flat = aten.index_put(x.reshape(-1), [index.reshape(-1)], source.reshape(-1), accumulate)
    return flat.reshape(x.shape)


@decomposes(aten.scatter.value, aten.scatter.value_reduce, aten.scatter.reduce)
def _scatter(x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: Any = None) -> Tensor:
    source = source if isinstance(source, Tensor) else x.new_full(index.shape, source)
    if reduce is None:
        return x.scatter(dim, index, source)
    return x.scatter_reduce(dim, index, source, _MONOIDS[reduce])


@decomposes(aten.scatter_add.default)
def _scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return x.scatter_reduce(dim, index, source, "sum")


@decomposes(aten.scatter_reduce.two)
def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    if reduce == "mean":
        ones = torch.ones_like(x, dtype=torch.int64), torch.ones_like(source, dtype=torch.int64)
        total, count = (
            start.scatter_reduce(dim, index, terms, "sum", include_self=include_self)
            for start, terms in ((widened(x), widened(source)), ones)
        )
        rounding = None if x.is_floating_point() else "floor"
        return total.div(count, rounding_mode=rounding).to(x.dtype)
    if include_self:
        return NotImplemented
    # Any of its terms is as good a start for an extreme as infinity is.
    start = {"sum": 0, "prod": 1}.get(reduce, source)
    return x.scatter(dim, index, start).scatter_reduce(dim, index, source, reduce)


@decomposes(aten.index_reduce.default)
def _index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, *args: Any, **options: Any
) -> Tensor:
    places = along(index, dim, source.ndim).expand(source.shape) if source.ndim else index
    return x.scatter_reduce(dim, places.long(), source, *args, **options)


@decomposes(aten.segment_reduce.default)
def _segment_reduce(
    x: Tensor,
    reduce: str,
    *,
    lengths: Any = None,
    offsets: Any = None,
    axis: int = 0,
    **options: Any,
) -> Tensor:
    offsets = F.pad(lengths.cumsum(-1), (1, 0)) if offsets is None else offsets
    count, rest = offsets.shape[-1] - 1, [1] * (x.ndim - axis - 1)
    places = torch.arange(x.shape[axis], device=x.device).expand(*offsets.shape[:-1], -1)
    segments = torch.searchsorted(offsets, places, right=True) - 1
    segments = torch.where(segments < 0, count, segments)  # Our scatter drops these.
    monoid, start = _SEGMENT_REDUCTIONS[reduce]
    initial = options.get("initial")
    shape = [*x.shape[:axis], count, *x.shape[axis + 1 :]]
    result = widened(x).new_full(shape, start if initial is None else initial)
    segments = segments.reshape(*segments.shape, *rest).expand(x.shape)
    result = result.scatter_reduce(axis, segments, widened(x), monoid)
    if reduce == "mean":
        sizes = (offsets[..., 1:] - offsets[..., :-1]).reshape(*offsets.shape[:-1], count, *rest)
        result = result / (sizes if initial is None else sizes.clamp(min=1))
    return result.to(x.dtype)


@decomposes(aten.repeat_interleave.Tensor)
def _repeat_interleave(repeats: Tensor, *, output_size: Any = None) -> Tensor:
    size = repeats.sum().item() if output_size is None else output_size
    torch._check(size >= 0)
    places = torch.arange(size, device=repeats.device)
    return torch.searchsorted(repeats.cumsum(0), places, right=True).to(repeats.dtype)


@decomposes(aten.diagonal_scatter.default)
def _diagonal_scatter(
    x: Tensor, source: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    places = torch.arange(x.numel(), device=x.device).view(x.shape).diagonal(offset, dim1, dim2)
    return _put(x, places, source.to(x.dtype))


@decomposes(aten.split_with_sizes.default)
def _split(x: Tensor, sizes: list[Any], dim: int = 0) -> list[Tensor]:
    ends = itertools.accumulate(sizes)
    return [aten.slice(x, dim, end - size, end) for end, size in zip(ends, sizes, strict=True)]


@decomposes(aten.view.default)
def _view(x: Tensor, size: list[Any]) -> Any:
    """Copy `x` first if a decomposition has given it strides that the view cannot take."""
    try:
        with disable_proxy_modes_tracing():
            x.view(size)
    except (RuntimeError, ValueError):
        return x.clone(memory_format=torch.contiguous_format).view(size)
    return NotImplemented


@decomposes(aten.as_strided.default)
def _as_strided(x: Tensor, size: list[Any], stride: list[Any], offset: Any = None) -> Any:
    """Reads from a contiguous tensor that is laid out as the storage of `x` is."""
    offset = x.storage_offset() if offset is None else offset
    storage, start = _storage(x, size, stride, offset)
    return NotImplemented if storage is x else aten.as_strided(storage, size, stride, start)


@decomposes(aten.as_strided_scatter.default)
def _as_strided_scatter(
    x: Tensor, source: Tensor, size: Any, stride: Any, offset: Any = None
) -> Any:
    if not x.is_contiguous() or x.storage_offset() != 0:
        return NotImplemented
    places = torch.arange(x.numel(), device=x.device).as_strided(size, stride, offset)
    return _put(x, places, source)


def _storage(x: Tensor, size: list[Any], stride: list[Any], offset: Any) -> tuple[Tensor, Any]:
    """The part of the storage that holds all of a strided view, and where the view starts in it."""
    last = offset + sum((n - 1) * step for n, step in zip(size, stride, strict=True))
    for owner in (x, x._base) if x._base is not None else (x,):
        dense = owner
        if not owner.is_contiguous():
            dense = owner.permute(sorted(range(owner.ndim), key=owner.stride, reverse=True))
        first = owner.storage_offset()
        covers = math.prod(size) == 0 or first <= offset <= last < first + owner.numel()
        if covers and dense.is_contiguous():
            return (dense if first == 0 else dense.clone()), offset - first
    raise ValueError(
        f"as_strided({size}, {stride}, {offset}) reads memory that is "
        "not a dense part of its tensor. Call contiguous() first, and keep within the tensor."
    )
