"""The operators that have no backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import programs
from .kernels import (
    FP8,
    addressable,
    check,
    check_halves,
    compact,
    define,
    dtype_of,
    launch,
    shapes,
)

type PerAxis = int | Sequence[int]

_SCALE_BLOCK = 128


def scaled_matmul(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out_dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    """`(a * scale_a) @ (b * scale_b).T`, of fp8 matrices.

    A scale is a float32 tensor: one value, or a matrix. Along each axis that has one value for all,
    one for each 128, or along the rows one for each.
    """
    return SCALED_MATMUL(a, b, scale_a, scale_b, out_dtype)


def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    activation: str | None = None,
) -> Tensor:
    """As `conv1d`, `conv2d` or `conv3d`. In memory, the result has its channels last."""
    check(not isinstance(padding, str), lambda: f"padding must be in pixels, not {padding!r}")
    axes = weight.ndim - 2
    lists = ([x] * axes if isinstance(x, int) else list(x) for x in (stride, padding, dilation))
    return CONVOLUTION(x, weight, bias, *lists, activation)


def _scaled_output(a: Tensor, b: Tensor, sa: Tensor, sb: Tensor, dtype: torch.dtype) -> Tensor:
    check(a.dtype in FP8 and b.dtype in FP8, lambda: f"a and b must each be one of {FP8}")
    check(sa.dtype == sb.dtype == torch.float32, lambda: "the scales must be float32")
    fits = a.ndim > 1 and b.ndim == 2 and a.shape[-1] == b.shape[1]
    check(fits, lambda: f"a and b must be (..., K) and (N, K), not {shapes(a, b)}")
    return a.new_empty((*a.shape[:-1], len(b)), dtype=dtype)


def _scaled(a: Tensor, b: Tensor, sa: Tensor, sb: Tensor, dtype: torch.dtype) -> Tensor:
    out = _scaled_output(a, b, sa, sb, dtype)
    if not (a.numel() and b.numel()):
        return out.zero_()
    matrices = a.flatten(0, -2), b
    scales = [compact(s.flatten(0, -2) if s.ndim > 1 else s.reshape(-1, 1)) for s in (sa, sb)]
    operands, layouts = zip(*(addressable(x, by_columns=False) for x in matrices), strict=True)
    options = *b.shape, layouts, tuple(map(_blocks, matrices, scales)), dtype_of(out)
    launch(programs.scaled_matmul, options, *operands, *scales, out.flatten(0, -2))
    return out


def _blocks(matrix: Tensor, scales: Tensor) -> tuple[int, int]:
    """The rows and the steps of K that share a scale, with 0 for all."""
    (rows, k), (down, along) = matrix.shape, scales.shape
    heights = {-(-rows // _SCALE_BLOCK): _SCALE_BLOCK, rows: 1, 1: 0}
    widths = {-(-k // _SCALE_BLOCK): _SCALE_BLOCK, 1: 0}
    fits = down in heights and along in widths
    check(fits, lambda: f"a matrix and its scales do not fit: {shapes(matrix, scales)}")
    return heights[down], widths[along]


def _convolution_output(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    stride, padding, dilation, activation = rest
    check_halves(x=x, weight=weight, bias=bias)
    check(activation in programs.ACTIVATIONS, lambda: f"there is no activation {activation!r}")
    axes = {x.ndim - 2, weight.ndim - 2, len(stride), len(padding), len(dilation)}
    fits = axes in ({1}, {2}, {3}) and x.shape[1] == weight.shape[1] and min(stride + dilation) > 0
    fits = fits and (bias is None or bias.shape == weight.shape[:1])
    check(fits, lambda: f"{shapes(x, weight)} are no convolution with these options and bias")
    geometry = zip(x.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
    sizes = [
        (n + 2 * pad - gap * (taps - 1) - 1) // step + 1 for n, taps, step, pad, gap in geometry
    ]
    check(all(size > 0 for size in sizes), lambda: f"the filter is too large: {shapes(x, weight)}")
    return x.new_empty(x.shape[0], *sizes, weight.shape[0]).movedim(-1, 1)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    out = _convolution_output(x, weight, bias, *rest)
    if out.numel():
        *geometry, activation = (tuple(item) if isinstance(item, list) else item for item in rest)
        inputs = [compact(tensor.movedim(1, -1)) for tensor in (x, weight)]
        sizes = (tuple(tensor.shape) for tensor in inputs)
        options = *sizes, *geometry, dtype_of(x), bias is not None, activation
        biases = [] if bias is None else [compact(bias)]
        launch(programs.convolution, options, *inputs, *biases, out.movedim(1, -1))
    return out


SCALED_MATMUL = define(
    "scaled_matmul(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, ScalarType out_dtype) "
    "-> Tensor",
    _scaled,
    _scaled_output,
)
CONVOLUTION = define(
    "convolution(Tensor x, Tensor weight, Tensor? bias, int[] stride, int[] padding, "
    "int[] dilation, str? activation) -> Tensor",
    _convolve,
    _convolution_output,
)
