"""The derivatives of `activation(z) * up`, in which `z` and `up` are products that were kept.

`up` is None where there is no gate.
"""

import torch
from torch import Tensor

from ..compat import pytorch as private
from . import programs
from .derivatives import is_differentiated, total
from .kernels import (
    Layout,
    addressable,
    as_rows,
    check,
    compact,
    define,
    dtype_of,
    is_distributed,
    launch,
)

type Products = tuple[Tensor, Tensor | None]


def check_activation(activation: str | None) -> None:
    known = list(programs.ACTIVATIONS)
    check(activation in known, lambda: f"activation must be one of {known}, not {activation!r}")


def may_fuse(gradient: Tensor, *kept: Tensor | None) -> bool:
    """Whether `PRODUCT_GRADIENTS` will do, which has no derivative and cannot be sharded."""
    return not (is_differentiated(gradient, *kept) or is_distributed(gradient))


def product_gradients(
    activation: str | None, gradient: Tensor | None, kept: Products, *own: Tensor | None
) -> list[Tensor]:
    """The gradient of each product, given the result's, and any that each has of its `own`."""
    z, up = kept
    through: tuple[Tensor | None, ...]
    if gradient is None:
        through = None, None
    elif up is None:
        through = (_slope(activation, gradient, z),)
    elif may_fuse(gradient, z, up) and not private.dispatch_stack_depth():
        through = PRODUCT_GRADIENTS(gradient, None, z, up, activation)
    else:  # Under `torch.compile`, these fuse with their neighbours.
        through = _slope(activation, gradient * up, z), gradient * _activated(activation, z)
    sums = (total(*pair) for pair in zip(own, through, strict=False))
    return [torch.zeros_like(z) if x is None else x for x in sums]


def activated_tangents(
    activation: str | None, kept: Products, *tangents: Tensor | None
) -> tuple[Tensor, ...]:
    """The tangent of the result and then of each product, given the latter where there are any."""
    z, up = kept
    dz, *d_up = (torch.zeros_like(z) if x is None else x for x in tangents)
    dy = _slope(activation, dz, z)
    return dy if up is None else dy * up + _activated(activation, z) * d_up[0], dz, *d_up


def _activated(activation: str | None, z: Tensor) -> Tensor:
    if activation == "gelu_tanh":
        return torch.nn.functional.gelu(z, approximate="tanh")
    return getattr(torch.nn.functional, activation)(z) if activation else z


def _slope(activation: str | None, gradient: Tensor, z: Tensor) -> Tensor:
    """The gradient of `z`, given that of `activation(z)`."""
    if activation == "relu":
        return torch.ops.aten.threshold_backward(gradient, z, 0)
    if activation == "silu" and is_differentiated(gradient, z):
        # `silu_backward` has no derivative of its own.
        wide = z.to(torch.promote_types(z.dtype, torch.float32))
        return (gradient * (gate := wide.sigmoid()) * (1 + wide * (1 - gate))).to(z.dtype)
    if activation == "silu":
        return torch.ops.aten.silu_backward(gradient, z)
    form = "tanh" if activation == "gelu_tanh" else "none"
    return torch.ops.aten.gelu_backward(gradient, z, approximate=form) if activation else gradient


def _gradient_outputs(
    gradient: Tensor, weight: Tensor | None, z: Tensor, up: Tensor | None, activation: str | None
) -> tuple[Tensor, Tensor]:
    return z.new_empty(z.shape), z.new_empty(0 if up is None else z.shape)


def _fused_gradients(
    gradient: Tensor, weight: Tensor | None, z: Tensor, up: Tensor | None, activation: str | None
) -> tuple[Tensor, Tensor]:
    """`product_gradients` in one kernel. With a `weight`, the result's is `gradient @ weight.T`."""
    outputs = _gradient_outputs(gradient, weight, z, up, activation)
    if z.numel():
        if weight is None:
            given = [(compact(as_rows(gradient)), Layout(dtype_of(z), False, True))]
        else:
            given = [addressable(as_rows(gradient)), addressable(weight)]
        operands, layouts = zip(*given, strict=True)
        kept = [compact(as_rows(x)) for x in (z, up) if x is not None]
        options = z.shape[-1], gradient.shape[-1], layouts, activation, up is not None
        launch(
            programs.product_gradients,
            options,
            *operands,
            *kept,
            *map(as_rows, outputs[: len(kept)]),
        )
    return outputs


PRODUCT_GRADIENTS = define(
    "product_gradients(Tensor gradient, Tensor? weight, Tensor z, Tensor? up, str? activation) "
    "-> (Tensor, Tensor)",
    _fused_gradients,
    _gradient_outputs,
)
