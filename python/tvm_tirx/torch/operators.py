"""The operators that have no backward."""

import torch
from torch import Tensor

from . import programs
from .kernels import (
    FP8,
    addressable,
    check,
    compact,
    define,
    dtype_of,
    launch,
    shapes,
)

_SCALE_BLOCK = 128


def scaled_matmul(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out_dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    """`(a * scale_a) @ (b * scale_b).T`, of fp8 matrices.

    A scale is a float32 tensor: one value, or a matrix. Along each axis that has one value for all,
    one for each 128, or along the rows one for each.
    """
    return SCALED_MATMUL(a, b, scale_a, scale_b, out_dtype)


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


SCALED_MATMUL = define(
    "scaled_matmul(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, ScalarType out_dtype) "
    "-> Tensor",
    _scaled,
    _scaled_output,
)
