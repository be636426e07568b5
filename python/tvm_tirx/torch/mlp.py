"""Whole MLPs. In their backward, one kernel applies the slope and sums for both biases."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat import pytorch as private
from .backward import has_kernels, hidden_gradients
from .derivatives import Derivatives, Gradients
from .kernels import define, is_distributed
from .linear import (
    GATED_LINEAR,
    GATED_LINEAR_KEEPING,
    LINEAR,
    LINEAR_KEEPING,
    autocast,
    first_gated_gradients,
    first_gradients,
    gated_gradients,
    gated_linear,
    gated_linear_tangent,
    is_autocast,
    linear,
    linear_gradients,
    linear_tangent,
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
    if not (activation and _fuses(x, up, up_bias)):
        return linear(linear(x, up, up_bias, activation), down, down_bias, residual=residual)
    return _fused(x, None, up, up_bias, down, down_bias, activation=activation, residual=residual)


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
    return _fused(x, gate, up, None, down, None, activation=activation, residual=residual)


def _fuses(x: Tensor, *weights: Tensor | None) -> bool:
    """Whether the first layer gets a gradient, in a way that can use the fused kernel."""
    is_needed = any(y is not None and y.requires_grad for y in (x, *weights))
    is_plain = not (private.are_transforms_active() or is_distributed(x))
    return torch.is_grad_enabled() and is_needed and is_plain


def _fused(*tensors: Any, activation: str | None, residual: Tensor | None) -> Tensor:
    if residual is not None and is_autocast(tensors[0]):  # which would not round a residual
        return MLP(*autocast(*tensors), activation, None) + residual
    return MLP(*autocast(*tensors), activation, residual)


def _first_arguments(arguments: Sequence[Any], gated: bool) -> tuple[Any, ...]:
    """The first layer's, from those of `MLP`. It picks tangents alike."""
    x, gate, up, up_bias, _, _, activation, _ = arguments
    return (x, gate, up, activation) if gated else (x, up, up_bias, activation, None)


def _second_arguments(arguments: Sequence[Any], hidden: Tensor) -> tuple[Any, ...]:
    return hidden, *arguments[4:6], None, arguments[7]


def _hidden(arguments: Sequence[Any]) -> Tensor:
    gated = arguments[1] is not None
    return (GATED_LINEAR if gated else LINEAR)(*_first_arguments(arguments, gated))


def _run(*arguments: Any) -> Tensor:
    return LINEAR(*_second_arguments(arguments, _hidden(arguments)))


def _keeping(*arguments: Any) -> Sequence[Tensor]:
    gated = arguments[1] is not None
    first = GATED_LINEAR_KEEPING if gated else LINEAR_KEEPING
    hidden, *kept = first(*_first_arguments(arguments, gated))
    return LINEAR(*_second_arguments(arguments, hidden)), hidden, *kept


def _gradients(dy: Tensor, kept: Sequence[Tensor], *arguments: Any) -> Gradients:
    x, gate, up, up_bias, down, _, activation, _ = arguments
    gated, sums = gate is not None, list[Tensor]()
    if kept and has_kernels(dy, down):
        summed = up_bias is not None and down.shape[0] <= down.shape[1]
        products, sums = hidden_gradients(dy, down, kept[1:], activation, summed)
        first = (
            first_gated_gradients(products[0], products[1], x, gate, up)
            if gated
            else first_gradients(products[0], x, up, sums)
        )
    else:
        of_layer = gated_gradients if gated else linear_gradients
        first = of_layer(LINEAR(dy, down.T), kept[1:], *_first_arguments(arguments, gated))
    _, *second = first_gradients(dy, kept[0] if kept else _hidden(arguments), down, sums[1:])
    weights = (*first[1:3], None) if gated else (None, *first[1:3])
    return first[0], *weights, *second, None, lambda: dy


def _tangent(tangents: Sequence[Tensor | None], *arguments: Any) -> Tensor:
    gated = arguments[1] is not None
    of_layer = gated_linear_tangent if gated else linear_tangent
    d_hidden = of_layer(_first_arguments(tangents, gated), *_first_arguments(arguments, gated))
    second = _second_arguments(arguments, _hidden(arguments))
    return linear_tangent(_second_arguments(tangents, d_hidden), *second)


MLP = define(
    "mlp(Tensor x, Tensor? gate, Tensor up, Tensor? up_bias, Tensor down, Tensor? down_bias, "
    "str? activation, Tensor? residual) -> Tensor",
    _run,
    _run,
    Derivatives(_gradients, _tangent, slice(6), _keeping),
)
