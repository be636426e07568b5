"""Checks a layer's tensors as each format of checkpoint stores them, and unpacks their codes."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ir.powers import next_power_of_2
from ...problem.scales import LEAST_GROUP
from ..kernels import check
from .weight import Layer, QuantisedWeight

_WORDS, _BYTES = (torch.int32,), (torch.uint8, torch.float4_e2m1fn_x2)
_SCALES = torch.float16, torch.bfloat16, torch.float32
_INDICES = torch.int32, torch.int64
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight columns, in their word


def load_quantised(
    format: str, /, *, narrow_inputs: bool = False, **tensors: Any
) -> QuantisedWeight:
    """A layer's 4-bit weight, repacked for `quantised_linear`, on the device of its codes.

    Args:
        format: `awq`, `gptq`, `gptq_v2`, `compressed-tensors`, `mxfp4` or `nvfp4`.
        narrow_inputs: Keep fp4 as Blackwell's block-scaled MMA takes it, for inputs that are
            quantised too. It is then slower with 16-bit inputs.
        tensors: By the names in the checkpoint. With one more axis, they are stacked experts.
    """
    check(format in _FORMATS, lambda: f"format must be one of {list(_FORMATS)}, not {format!r}")
    given = {name: value for name, value in tensors.items() if value is not None}
    read = _reader_of(format, given)
    for name, value in given.items():
        if not isinstance(value, Tensor) and name != "group_size":
            raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    with torch.no_grad():
        return QuantisedWeight.of(read(**given), narrow_inputs)


def _reader_of(format: str, given: dict[str, Any]) -> Callable[..., Layer]:
    """The maker's reader whose names are those given."""
    complaints = []
    for read in _FORMATS[format]:
        names = inspect.signature(read).parameters
        needed = [name for name, x in names.items() if x.default is x.empty]
        missing, extra = [x for x in needed if x not in given], [x for x in given if x not in names]
        if not (missing or extra):
            return read
        problems = [f"{x} is missing" for x in missing] + [f"it has no {x}" for x in extra]
        complaints.append((len(problems), f"takes {', '.join(names)}, so {' and '.join(problems)}"))
    raise ValueError(f"{format} {min(complaints)[1]}")


def _awq(qweight: Tensor, qzeros: Tensor, scales: Tensor, group_size: int | None = None) -> Layer:
    *experts, k, words = _sizes("qweight", qweight, _WORDS, "K, N / 8")
    groups = _expect("scales", scales, _SCALES, experts, {"groups": None, "N": words * 8})[-2]
    _expect("qzeros", qzeros, _WORDS, experts, {"groups": groups, "N / 8": words})

    def unpacked(x: Tensor) -> Tensor:
        return _nibbles(x).unflatten(-1, (words, 8))[..., _AWQ_PLACES].flatten(-2).mT

    group = _group_size("scales", k, groups, group_size)
    return Layer("int4", unpacked(qweight), _finite("scales", scales).mT, group, unpacked(qzeros))


def _gptq(
    offset: int,
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    g_idx: Tensor | None = None,
    group_size: int | None = None,
) -> Layer:
    *experts, words, n = _sizes("qweight", qweight, _WORDS, "K / 8, N")
    groups = _expect("scales", scales, _SCALES, experts, {"groups": None, "N": n})[-2]
    _expect("qzeros", qzeros, _WORDS, experts, {"groups": groups, "N / 8": -(-n // 8)})
    codes, zeros = _nibbles(qweight.mT), _nibbles(qzeros)[..., :n].mT + offset
    group, order = _grouping("g_idx", g_idx, "scales", experts, words * 8, groups, group_size)
    return Layer("int4", codes, _finite("scales", scales).mT, group, zeros, order)


def _compressed_tensors(
    weight_packed: Tensor,
    weight_scale: Tensor,
    weight_zero_point: Tensor | None = None,
    weight_g_idx: Tensor | None = None,
    weight_shape: Tensor | None = None,
    group_size: int | None = None,
) -> Layer:
    if weight_packed.dtype in _BYTES and weight_zero_point is weight_g_idx is None:
        return _packed_mxfp4(weight_packed, weight_scale)
    *experts, n, words = _sizes("weight_packed", weight_packed, _WORDS, "N, K / 8")
    k, zeros = words * 8, None
    if weight_shape is not None:
        is_listed = weight_shape.ndim and weight_shape.shape[-1] >= 2
        sizes = weight_shape[..., -2:].reshape(-1, 2).unique(dim=0).tolist() if is_listed else []
        if len(sizes) != 1 or (sizes[0][0], -(-sizes[0][1] // 8)) != (n, words):
            raise ValueError(
                f"weight_shape must end in N = {n} and a K that fills {words} words, as "
                f"weight_packed has, not {weight_shape.tolist()}. Only 4-bit weights can be loaded."
            )
        k = int(sizes[0][1])
    groups = _expect("weight_scale", weight_scale, _SCALES, experts, {"N": n, "groups": None})[-1]
    if weight_zero_point is not None:
        axes = {"N / 8": -(-n // 8), "groups": groups}
        _expect("weight_zero_point", weight_zero_point, _WORDS, experts, axes)
        zeros = _nibbles(weight_zero_point.mT)[..., :n].mT
    if weight_g_idx is not None and (weight_g_idx == -1).all():  # which stands for none
        weight_g_idx = None
    grouping = experts, k, groups, group_size
    group, order = _grouping("weight_g_idx", weight_g_idx, "weight_scale", *grouping)
    scales = _finite("weight_scale", weight_scale)
    return Layer("int4", _nibbles(weight_packed)[..., :k], scales, group, zeros, order)


def _gpt_oss(blocks: Tensor, scales: Tensor) -> Layer:
    *experts, n, groups, _ = _sizes("blocks", blocks, _BYTES, "N, K / 32, 16")
    _expect("blocks", blocks, _BYTES, experts, {"N": n, "K / 32": groups, "16": 16})
    return _fp4("mxfp4", "blocks", blocks.view(torch.uint8).flatten(-2), "scales", scales)


def _packed_mxfp4(weight_packed: Tensor, weight_scale: Tensor) -> Layer:
    return _fp4("mxfp4", "weight_packed", weight_packed, "weight_scale", weight_scale)


def _model_optimizer(
    weight: Tensor, weight_scale: Tensor, weight_scale_2: Tensor, input_scale: Tensor | None = None
) -> Layer:
    layer = _fp4("nvfp4", "weight", weight, "weight_scale", weight_scale)
    return layer._replace(factor=_second_scale("weight_scale_2", weight_scale_2, layer))


def _packed_nvfp4(
    weight_packed: Tensor,
    weight_scale: Tensor,
    weight_global_scale: Tensor,
    input_global_scale: Tensor | None = None,
) -> Layer:
    layer = _fp4("nvfp4", "weight_packed", weight_packed, "weight_scale", weight_scale)
    divisor = _second_scale("weight_global_scale", weight_global_scale, layer)
    return layer._replace(factor=_finite("1 / weight_global_scale", 1 / divisor))


def _fp4(kind: str, name: str, codes: Tensor, scale_name: str, scales: Tensor) -> Layer:
    group, dtype = (32, torch.float8_e8m0fnu) if kind == "mxfp4" else (16, torch.float8_e4m3fn)
    *experts, n, size = _sizes(name, codes, _BYTES, "N, K / 2")
    check(
        2 * size % group == 0,
        lambda: f"a row of {name} must hold a multiple of {group} values, not {2 * size}",
    )
    axes = {"N": n, f"K / {group}": 2 * size // group}
    _expect(scale_name, scales, (dtype, torch.uint8), experts, axes)
    _finite(scale_name, scales.view(dtype).float())
    return Layer(kind, _nibbles(codes), scales.view(torch.uint8), group)


def _second_scale(name: str, scale: Tensor, layer: Layer) -> Tensor:
    """One for each row, from one for each expert, or for all."""
    *experts, n, _ = layer.codes.shape
    counts = sorted({1, *experts})
    if scale.dtype not in _SCALES or scale.numel() not in counts:
        raise ValueError(
            f"{name} must be {' or '.join(map(str, counts))} of {_SCALES}, one for each matrix, "
            f"not {scale.dtype} of {tuple(scale.shape)}"
        )
    scale = _finite(name, scale).to(layer.codes.device, torch.float64).reshape(-1, 1)
    return scale.expand(*experts or [1], n).reshape(*experts, n)


def _grouping(
    name: str,
    indices: Tensor | None,
    scales: str,
    experts: Sequence[int],
    k: int,
    groups: int,
    size: int | None,
) -> tuple[int, Tensor | None]:
    """The size of a group, and any order of K that brings each group together."""
    if indices is None or not indices.numel():
        return _group_size(scales, k, groups, size), None
    _expect(name, indices, _INDICES, experts, {"K": k})
    ordered, order = indices.sort(stable=True)
    steps, first = torch.arange(k, device=order.device), int((indices == 0).sum(-1).max())
    if not first or -(-k // first) != groups or not (ordered == steps // first).all():
        raise ValueError(
            f"{name} must put equally many steps of K in each of the {groups} groups of {scales}, "
            f"but for the last. It has values from {int(ordered.min())} to {int(ordered.max())}, "
            f"and {first} zeros. Load the whole layer, and not a shard along K."
        )
    check(
        size in (None, first) or groups == 1,
        lambda: f"group_size must be {first}, as in {name}, not {size}. Leave it out.",
    )
    return _group_size(name, k, groups, first), None if (order == steps).all() else order


def _group_size(name: str, k: int, groups: int, size: int | None) -> int:
    """Where K is no multiple of it, it is taken to be a power of two."""
    if size is None:
        even, size = k // groups, next_power_of_2(-(-k // groups))
        if k % groups == 0 and even % LEAST_GROUP == 0:
            if groups > 1 and even != size and -(-k // size) == groups:
                raise ValueError(
                    f"{name} has {groups} groups for K = {k}, which may be of {even} steps, or of "
                    f"{size} with a short last one. Pass the checkpoint's group_size."
                )
            size = even
    size = k if size == -1 else size
    if size < 1 or -(-k // size) != groups or (groups > 1 and size % LEAST_GROUP):
        raise ValueError(
            f"{name} must divide K = {k} into groups of a multiple of {LEAST_GROUP}, or have one "
            f"for the whole row, but it has {groups}, for groups of {size}. Check that the "
            "checkpoint has 4 bits, and pass its group_size if the last group is short."
        )
    return size


def _sizes(name: str, x: Tensor, dtypes: Sequence[torch.dtype], axes: str) -> torch.Size:
    """The shape of a layer's first tensor, from which the others' follow."""
    if x.dtype not in dtypes or x.ndim - axes.count(",") not in (1, 2) or not x.numel():
        raise ValueError(
            f"{name} must be {_either(dtypes)} of ({axes}) or (experts, {axes}), and not empty, "
            f"but it is {x.dtype} of {tuple(x.shape)}. Pass it as the checkpoint has it."
        )
    return x.shape


def _expect(
    name: str,
    x: Tensor,
    dtypes: Sequence[torch.dtype],
    experts: Sequence[int],
    axes: dict[str, Any],
) -> torch.Size:
    """Check a tensor's dtype and shape. An axis of None may have any size but 0."""
    axes = {"experts": experts[0], **axes} if experts else axes
    sizes = zip(axes.values(), x.shape, strict=False)
    fits = x.ndim == len(axes) and x.numel() and all(a in (None, b) for a, b in sizes)
    if x.dtype not in dtypes or not fits:
        wanted = ", ".join(str(axis if size is None else size) for axis, size in axes.items())
        raise ValueError(
            f"{name} must be {_either(dtypes)} of ({', '.join(axes)}), which is ({wanted}) here, "
            f"not {x.dtype} of {tuple(x.shape)}. Check the format, and that it has 4 bits."
        )
    return x.shape


def _either(dtypes: Sequence[torch.dtype]) -> str:
    return " or ".join(map(str, dtypes))


def _finite(name: str, scales: Tensor) -> Tensor:
    count = int((~scales.isfinite()).sum())
    check(not count, lambda: f"{name} must be finite, but {count} are not. Check the file.")
    return scales


def _nibbles(packed: Tensor) -> Tensor:
    """A byte for each four bits along the last axis, the lowest first."""
    data = packed.flatten().contiguous()[:, None].view(torch.uint8)
    return torch.stack([data & 15, data >> 4], -1).reshape(*packed.shape[:-1], -1)


_FORMATS: dict[str, list[Callable[..., Layer]]] = {
    "awq": [_awq],
    "gptq": [partial(_gptq, 1)],
    "gptq_v2": [partial(_gptq, 0)],
    "compressed-tensors": [_compressed_tensors, _packed_nvfp4],
    "mxfp4": [_gpt_oss, _packed_mxfp4],
    "nvfp4": [_model_optimizer, _packed_nvfp4],
}
