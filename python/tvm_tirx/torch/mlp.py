"""Whole MLPs. Their backward applies the activation's slope in the second layer's own kernel."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..compat import pytorch as private
from .activations import PRODUCT_GRADIENTS, may_fuse, product_gradients
from .derivatives import Derivatives, Gradients
from .kernels import as_rows, define, is_distributed
from .linear import (
    GATED_LINEAR_KEEPING,
    LINEAR,
    LINEAR_KEEPING,
    autocast,
    gated_linear,
    is_autocast,
    linear,
    linear_gradients,
    linear_output,
    linear_tangent,
    run_linear,
    views_are_free,
)


def mlp(
    x: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str | None = "gelu",
    residual: Tensor | None = None,
) -> Tensor:
    """`linear(linear(x, up, up_bias, activation), down, down_bias, residual=residual)`."""
    if not _fuses(x, up, up_bias):
        return linear(linear(x, up, up_bias, activation), down, down_bias, residual=residual)
    hidden, z = LINEAR_KEEPING(*autocast(_flattened(x), up, up_bias), activation)
    return _second_layer(x, hidden, down, z, None, activation, down_bias, residual)


def gated_mlp(
    x: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    activation: str | None = "silu",
    residual: Tensor | None = None,
) -> Tensor:
    """`linear(gated_linear(x, gate, up, activation), down, residual=residual)`."""
    if not _fuses(x, gate, up):
        return linear(gated_linear(x, gate, up, activation), down, residual=residual)
    hidden, *products = GATED_LINEAR_KEEPING(*autocast(_flattened(x), gate, up), activation)
    return _second_layer(x, hidden, down, *products, activation, None, residual)


def _fuses(x: Tensor, *weights: Tensor | None) -> bool:
    """Whether the first layer gets a gradient, in a way that can use the fused kernel."""
    is_needed = any(y is not None and y.requires_grad for y in (x, *weights))
    is_plain = not (private.are_transforms_active() or is_distributed(x))
    return torch.is_grad_enabled() and is_needed and is_plain


def _flattened(x: Tensor) -> Tensor:
    return as_rows(x) if views_are_free(x) else x


def _second_layer(x: Tensor, hidden: Tensor, down: Tensor, *rest: Any) -> Tensor:
    z, up, activation, bias, residual = rest
    shape, (weight, bias) = (*x.shape[:-1], len(down)), autocast(down, bias)
    if residual is not None and residual.shape != shape:
        raise ValueError(f"residual must have the shape {shape}, not {tuple(residual.shape)}")
    is_late = residual is not None and is_autocast(x)  # which would not round a residual
    added = None if residual is None or is_late else residual.reshape(*z.shape[:-1], len(down))
    y = SECOND_LAYER(hidden, weight, z, up, activation, bias, added)
    y = y.unflatten(0, x.shape[:-1]) if views_are_free(x) else y
    return y + residual if is_late else y


def _gradients(dy: Tensor, hidden: Tensor, weight: Tensor, *rest: Any) -> Gradients:
    """`hidden` gets none. Its gradient goes straight on to the products that it is made of."""
    z, up, activation, _, _ = rest
    _, of_weight, of_bias, _, of_residual = linear_gradients(dy, hidden, weight)

    @cache
    def of_products() -> Sequence[Tensor]:
        if may_fuse(dy, weight, z, up):
            return PRODUCT_GRADIENTS(dy, weight.T, z, up, activation)
        own = [None] * (1 + (up is not None))
        return product_gradients(activation, LINEAR(dy, weight.T), (z, up), *own)

    of_z, of_up = (lambda: of_products()[0]), (lambda: of_products()[1])
    return None, of_weight, of_z, of_up, None, of_bias, of_residual


def _tangent(tangents: Sequence[Tensor | None], hidden: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return linear_tangent([*tangents[:2], *tangents[-2:]], hidden, weight)


SECOND_LAYER = define(
    "second_layer(Tensor hidden, Tensor weight, Tensor z, Tensor? up, str? activation, "
    "Tensor? bias, Tensor? residual) -> Tensor",
    lambda hidden, weight, *rest: run_linear(hidden, weight, rest[-2], None, rest[-1]),
    lambda hidden, weight, *rest: linear_output(hidden, weight, rest[-2], None, rest[-1]),
    Derivatives(_gradients, _tangent, saved=slice(4)),
)
