"""The derivatives of `activation(z)` and of `activation(z) * up`, where both are products.

For its backward pass, a layer keeps the result's slope in each product, which its forward kernel
has at hand: `activation'(z)`, or if gated `activation'(z) * up` and `activation(z)`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import programs
from .derivatives import has_tangent
from .kernels import check


def check_activation(activation: str | None) -> None:
    known = list(programs.ACTIVATIONS)
    check(activation in known, lambda: f"activation must be one of {known}, not {activation!r}")


def from_kept(activation: str | None, gradient: Tensor, kept: Sequence[Tensor]) -> list[Tensor]:
    """The gradient of each product, given the result's and what the layer has kept."""
    # ReLU stops even an infinite gradient.
    through = torch.where(kept[-1] == 0, 0, gradient) if activation == "relu" else gradient
    return [through * kept[0], *(gradient * x for x in kept[1:])]


def from_products(activation: str | None, gradient: Tensor, z: Tensor, up: Tensor) -> list[Tensor]:
    """The same for a gated layer, in a form that can be differentiated."""
    return [slope(activation, gradient * up, z), gradient * activated(activation, z)]


def gated_tangent(
    activation: str | None, z: Tensor, up: Tensor, dz: Tensor, d_up: Tensor
) -> Tensor:
    return slope(activation, dz, z) * up + activated(activation, z) * d_up


def activated(activation: str | None, z: Tensor) -> Tensor:
    if activation == "gelu_tanh":
        return torch.nn.functional.gelu(z, approximate="tanh")
    return getattr(torch.nn.functional, activation)(z) if activation else z


def slope(activation: str | None, gradient: Tensor, z: Tensor) -> Tensor:
    """The gradient of `z`, given that of `activation(z)`."""
    if activation == "relu":
        return torch.ops.aten.threshold_backward(gradient, z, 0)
    if activation == "silu" and (torch.is_grad_enabled() or has_tangent(gradient, z)):
        # `silu_backward` has no derivative of its own.
        wide = z.to(torch.promote_types(z.dtype, torch.float32))
        return (gradient * (gate := wide.sigmoid()) * (1 + wide * (1 - gate))).to(z.dtype)
    if activation == "silu":
        return torch.ops.aten.silu_backward(gradient, z)
    form = "tanh" if activation == "gelu_tanh" else "none"
    return torch.ops.aten.gelu_backward(gradient, z, approximate=form) if activation else gradient
