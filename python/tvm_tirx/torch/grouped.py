"""The products of a mixture of experts, over groups of rows, and their derivatives."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ..backend.cuda.hardware import TMA
from ..plan import Plan
from ..target import architecture
from ..workloads.grouped_plans import SCALE_BLOCK, GroupedShape, grouped_plan
from . import programs
from .activations import check_activation, from_kept, from_products, gated_tangent
from .derivatives import Derivatives, Gradients, bilinear_tangent
from .kernels import (
    FP8,
    HALVES,
    check,
    check_alike,
    check_halves,
    compact,
    define,
    dtype_of,
    launch,
    shapes,
    target_of,
)

_PLANNED_BITS = 4  # Numbers of rows that differ only in lower bits share a plan.


def grouped_matmul(x: Tensor, weight: Tensor, sizes: Tensor) -> Tensor:
    """`x[r] @ weight[g].T` for each row `r` of group `g`. `sizes` stays on the device."""
    return GROUPED_MATMUL(x, weight, sizes)


def gated_grouped_matmul(
    x: Tensor, gate: Tensor, up: Tensor, sizes: Tensor, activation: str | None = "silu"
) -> Tensor:
    """`activation(x[r] @ gate[g].T) * (x[r] @ up[g].T)` for each row `r` of group `g`."""
    return GATED_GROUPED_MATMUL(x, gate, up, sizes, activation)


def scaled_grouped_matmul(
    x: Tensor,
    weight: Tensor,
    scale_x: Tensor,
    scale_weight: Tensor,
    sizes: Tensor,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """`grouped_matmul` in fp8, with a scale for each 1 x 128 of `x` and 128 x 128 of a weight."""
    return SCALED_GROUPED_MATMUL(x, weight, scale_x, scale_weight, sizes, out_dtype)


def _output(x: Tensor, weight: Tensor, sizes: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    fits = (x.ndim, weight.ndim) == (2, 3) and x.shape[1] == weight.shape[2]
    fits = fits and sizes.shape == weight.shape[:1] and sizes.dtype in (torch.int32, torch.int64)
    wanted = "(rows, K), (groups, N, K) and integer sizes"
    check(fits, lambda: f"it takes {wanted}, not {shapes(x, weight, sizes)}")
    return x.new_empty(x.shape[0], weight.shape[1], dtype=dtype)


def _plain_output(x: Tensor, weight: Tensor, sizes: Tensor) -> Tensor:
    check_halves(x=x, weight=weight)
    return _output(x, weight, sizes)


def _gated_outputs(
    count: int, x: Tensor, gate: Tensor, up: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    sizes, activation = rest
    check_halves(x=x, gate=gate, up=up)
    check_activation(activation)
    check(
        up.shape == gate.shape, lambda: f"gate and up must have one shape, not {shapes(gate, up)}"
    )
    return tuple(_output(x, gate, sizes) for _ in range(count))


def _scaled_output(
    x: Tensor, weight: Tensor, scale_x: Tensor, scale_weight: Tensor, *rest: Any
) -> Tensor:
    sizes, dtype = rest
    check_alike(x=x, weight=weight)
    check(x.dtype in FP8, lambda: f"x must be one of {FP8}, not {x.dtype}")
    known = *HALVES, torch.float32
    check(dtype in known, lambda: f"out_dtype must be one of {known}, not {dtype}")
    out = _output(x, weight, sizes, dtype)
    blocks = [(size + SCALE_BLOCK - 1) // SCALE_BLOCK for size in weight.shape[1:]]
    for name, scale, shape in (
        ("scale_x", scale_x, (x.shape[0], blocks[1])),
        ("scale_weight", scale_weight, (weight.shape[0], *blocks)),
    ):
        if (scale.dtype, scale.shape) != (torch.float32, shape):
            given = f"{scale.dtype} of {shapes(scale)}"
            raise ValueError(f"{name} must be torch.float32 of {shape}, not {given}")
    return out


def _multiply(
    x: Tensor,
    weights: Sequence[Tensor],
    sizes: Tensor,
    outputs: Sequence[Tensor],
    activation: str | None = None,
    scales: Sequence[Tensor] = (),
) -> Any:
    """Fills the outputs, and returns them."""
    if not (x.numel() and weights[0].numel()):
        return tuple(out.zero_() for out in outputs)
    transposed = not scales and all(w.stride(1) == 1 != w.stride(2) for w in weights)
    operands = [_addressed(w.mT if transposed else w) for w in weights]
    formats = dtype_of(x), dtype_of(outputs[0]), transposed
    traits = False, activation is not None, len(weights), len(outputs)
    shape = GroupedShape(*weights[0].shape, *formats, *traits)  # type: ignore[call-arg]
    plan = plan_for(shape, x)
    strides = tuple(() if w.is_contiguous() else w.stride() for w in operands)
    inputs = compact(x), *operands, *map(compact, scales), counts_of(sizes, x)
    launch(programs.grouped_matmul, (shape, activation, plan, strides), *inputs, *outputs)
    return outputs


def plan_for(shape: GroupedShape, x: Tensor) -> Plan:
    dropped = max(len(x).bit_length() - _PLANNED_BITS, 0)
    return grouped_plan(shape, len(x) >> dropped << dropped, _architecture(x.device))


@cache
def _architecture(device: torch.device) -> str:
    return architecture(programs.for_tiles(target_of(device)))


def _addressed(weight: Tensor) -> Tensor:
    """The weight if TMA can address it, as it can half of a fused gate and up, or else a copy."""
    *outer, inner = weight.stride()
    places = weight.data_ptr(), *(step * weight.element_size() for step in outer)
    is_aligned = not any(place % TMA.alignment_bytes for place in places)
    is_apart = outer[1] >= weight.shape[2] and outer[0] >= outer[1] * weight.shape[1]
    return weight if inner == 1 and is_aligned and is_apart else compact(weight)


def counts_of(sizes: Tensor, x: Tensor) -> Tensor:
    sizes = sizes if sizes.dtype == torch.int32 else sizes.clamp(0, len(x)).int()
    return compact(sizes.to(x.device))


def _plain(x: Tensor, weight: Tensor, sizes: Tensor) -> Tensor:
    return _multiply(x, [weight], sizes, [_plain_output(x, weight, sizes)])[0]


def _gated(count: int, x: Tensor, gate: Tensor, up: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    sizes, activation = rest
    return _multiply(x, [gate, up], sizes, _gated_outputs(count, x, gate, up, *rest), activation)


def _scaled(x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    *scales, sizes, _ = rest
    return _multiply(x, [weight], sizes, [_scaled_output(x, weight, *rest)], scales=scales)[0]


def _weight_output(dy: Tensor, x: Tensor, sizes: Tensor) -> Tensor:
    return x.new_empty(sizes.shape[0], dy.shape[1], x.shape[1])


def _of_weight(dy: Tensor, x: Tensor, sizes: Tensor) -> Tensor:
    """`dy[rows of g].T @ x[rows of g]` for each group `g`."""
    unit = TMA.alignment_bytes // x.element_size()
    if any(padding := [-y.shape[1] % unit for y in (dy, x)]):  # Only TMA can stop at a group's end.
        left, right = (
            torch.nn.functional.pad(y, (0, n)) for y, n in zip((dy, x), padding, strict=True)
        )
        return _of_weight(left, right, sizes)[:, : dy.shape[1], : x.shape[1]].contiguous()
    out = _weight_output(dy, x, sizes)
    if not (out.numel() and len(x)):
        return out.zero_()
    inputs = compact(dy), compact(x), counts_of(sizes, x)
    launch(programs.grouped_weight_gradient, (*out.shape, dtype_of(x)), *inputs, out)
    return out


def _gradients(dy: Tensor, _: object, x: Tensor, weight: Tensor, sizes: Tensor) -> Gradients:
    return lambda: GROUPED_MATMUL(dy, weight.mT, sizes), lambda: WEIGHT_GRADIENT(dy, x, sizes), None


def _gradients_of_weight_gradient(dw: Tensor, _: object, *arguments: Tensor) -> Gradients:
    dy, x, sizes = arguments
    return lambda: GROUPED_MATMUL(x, dw, sizes), lambda: GROUPED_MATMUL(dy, dw.mT, sizes), None


def _gated_gradients(dy: Tensor, kept: Sequence[Tensor], *arguments: Any) -> Gradients:
    x, gate, up, sizes, activation = arguments
    if kept:
        d_gate, d_up = from_kept(activation, dy, kept)
    else:
        products = (GROUPED_MATMUL(x, weight, sizes) for weight in (gate, up))
        d_gate, d_up = from_products(activation, dy, *products)
    return (
        lambda: GROUPED_MATMUL(d_gate, gate.mT, sizes) + GROUPED_MATMUL(d_up, up.mT, sizes),
        lambda: WEIGHT_GRADIENT(d_gate, x, sizes),
        lambda: WEIGHT_GRADIENT(d_up, x, sizes),
        None,
        None,
    )


def _tangent(operator: Any, tangents: Sequence[Tensor | None], *arguments: Any) -> Tensor:
    a, b, sizes = arguments
    return bilinear_tangent(lambda a, b: operator(a, b, sizes), a, b, *tangents)


def _gated_tangent(tangents: Sequence[Tensor | None], *arguments: Any) -> Tensor:
    (x, *weights, sizes, activation), dx = arguments, tangents[0]
    pairs = zip(weights, tangents[1:], strict=False)
    each = (_tangent(GROUPED_MATMUL, (dx, dw), x, w, sizes) for w, dw in pairs)
    return gated_tangent(activation, *(GROUPED_MATMUL(x, w, sizes) for w in weights), *each)


GROUPED_MATMUL: Any = define(
    "grouped_matmul(Tensor x, Tensor weight, Tensor sizes) -> Tensor",
    _plain,
    _plain_output,
    Derivatives(_gradients, lambda *all_: _tangent(GROUPED_MATMUL, *all_), saved=slice(3)),
)
WEIGHT_GRADIENT: Any = define(
    "grouped_weight_gradient(Tensor dy, Tensor x, Tensor sizes) -> Tensor",
    _of_weight,
    _weight_output,
    Derivatives(
        _gradients_of_weight_gradient,
        lambda *all_: _tangent(WEIGHT_GRADIENT, *all_),
        saved=slice(3),
    ),
)
_GATED = "(Tensor x, Tensor gate, Tensor up, Tensor sizes, str? activation)"
# It also returns what `activations.py` says is kept.
GATED_GROUPED_MATMUL_KEEPING = define(
    f"gated_grouped_matmul_keeping{_GATED} -> (Tensor, Tensor, Tensor)",
    partial(_gated, 3),
    partial(_gated_outputs, 3),
)
GATED_GROUPED_MATMUL = define(
    f"gated_grouped_matmul{_GATED} -> Tensor",
    lambda *arguments: _gated(1, *arguments)[0],
    lambda *arguments: _gated_outputs(1, *arguments)[0],
    Derivatives(_gated_gradients, _gated_tangent, slice(4), GATED_GROUPED_MATMUL_KEEPING),
)
SCALED_GROUPED_MATMUL = define(
    "scaled_grouped_matmul(Tensor x, Tensor weight, Tensor scale_x, Tensor scale_weight, "
    "Tensor sizes, ScalarType out_dtype) -> Tensor",
    _scaled,
    _scaled_output,
)
