"""The kernels that only a backward pass runs. They have no derivatives of their own."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..backend.cuda.hardware import TMA
from ..compat import pytorch as private
from ..target import is_accelerated
from ..workloads.column_sums import BAND_ROWS
from ..workloads.hidden_gradients import sums_shape
from . import programs
from .derivatives import has_tangent
from .kernels import HALVES, as_rows, compact, define, dtype_of, is_distributed, launch, target_of


def has_kernels(dy: Tensor, *weights: Tensor) -> bool:
    """Whether TMA and 16-bit dots serve the tensors, and nothing differentiates or shards them."""
    is_differentiated = torch.is_grad_enabled() or has_tangent(dy, *weights)
    if is_differentiated or private.are_transforms_active() or is_distributed(dy):
        return False
    if dy.is_cuda and not _takes_tiles(dy.device):
        return False
    sizes = dy.shape[-1], *(size for weight in weights for size in weight.shape)
    is_aligned = all(size and size * 2 % TMA.alignment_bytes == 0 for size in sizes)
    return dy.dtype in HALVES and is_aligned and all(x.is_contiguous() for x in weights)


@cache
def _takes_tiles(device: torch.device) -> bool:
    return is_accelerated(target_of(device))


def bias_gradient(dz: Tensor) -> Tensor:
    return COLUMN_SUMS(dz) if has_kernels(dz) else as_rows(dz).sum(0)


def hidden_gradients(
    dy: Tensor, down: Tensor | None, kept: Sequence[Tensor], activation: str | None, summed: bool
) -> tuple[list[Tensor], list[Tensor]]:
    """`activations.from_kept` of `dy @ down`, or of `dy` alone, and the gradients of biases.

    If `summed`, those are the first layer's, and then the second's if there is one.
    """
    second = kept[1] if len(kept) > 1 else None
    *products, sums = HIDDEN_GRADIENTS(dy, down, kept[0], second, activation, summed)
    biases = [sums[: kept[0].shape[-1]]] if summed else []
    biases += [sums[-down.shape[0] :]] if summed and down is not None else []
    return products[: len(kept)], biases


def _column_sums(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Sums bands of rows in float32, and then their sums, until one row is left."""
    bands, n = -(-len(matrix) // BAND_ROWS), matrix.shape[1]
    if not bands:
        return matrix.new_zeros(n, dtype=dtype)
    sums = matrix.new_empty(bands, n, dtype=torch.float32 if bands > 1 else dtype)
    launch(programs.column_sums, (n, dtype_of(matrix), dtype_of(sums)), compact(matrix), sums)
    return _column_sums(sums, dtype) if bands > 1 else sums[0]


def _hidden_outputs(dy: Tensor, down: Tensor | None, first: Tensor, *rest: Any) -> list[Tensor]:
    second, _, summed = rest
    columns = sums_shape(0, 0 if down is None else down.shape[0], first.shape[-1])[1]
    sizes = first.shape, 0 if second is None else first.shape, columns if summed else 0
    return [first.new_empty(size) for size in sizes]


def _hidden_gradients(dy: Tensor, down: Tensor | None, first: Tensor, *rest: Any) -> tuple:
    second, activation, summed = rest
    *products, sums = _hidden_outputs(dy, down, first, *rest)
    (rows, n), k = as_rows(first).shape, 0 if down is None else len(down)
    partial = [dy.new_empty(sums_shape(rows, k, n), dtype=torch.float32)] if summed else []
    if rows:
        given = dy, down, first, second, *products[: 1 + (second is not None)], *partial
        options = k, n, dtype_of(dy), activation, second is not None, summed
        tensors = (compact(as_rows(x)) for x in given if x is not None)
        launch(programs.hidden_gradients, options, *tensors)
    return *products, _column_sums(partial[0], dy.dtype) if summed else sums


COLUMN_SUMS = define(
    "column_sums(Tensor x) -> Tensor",
    lambda x: _column_sums(as_rows(x), x.dtype),
    lambda x: x.new_empty(x.shape[-1]),
)
HIDDEN_GRADIENTS = define(
    "hidden_gradients(Tensor dy, Tensor? down, Tensor first, Tensor? second, str? activation, "
    "bool summed) -> (Tensor, Tensor, Tensor)",
    _hidden_gradients,
    _hidden_outputs,
)
