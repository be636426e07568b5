"""The operator: its checks, and the kernels that it launches."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...backend.cuda.warps import has_tensor_memory
from ...target import architecture, is_accelerated
from ...workloads.quantised_experts import Projection, experts_shape
from ..activations import check_activation
from ..grouped import counts_of, plan_for
from ..kernels import (
    FP8,
    HALVES,
    as_rows,
    check,
    check_halves,
    compact,
    define,
    dtype_of,
    form_of,
    launch,
    memo_for,
    target_of,
)
from ..linear import autocast, in_turn
from . import programs
from .weight import Layout, QuantisedWeight

_FP4 = torch.float4_e2m1fn_x2
_NARROW = {"mxfp4": (_FP4, *FP8), "nvfp4": (_FP4,), "int4": ()}
_FEW_ROWS, _LONGEST_ROW = 16, 2**16  # to give an SM each, and to fit in one


def quantised_linear(
    x: Tensor,
    weight: QuantisedWeight,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    *,
    up: QuantisedWeight | None = None,
    up_bias: Tensor | None = None,
    sizes: Tensor | None = None,
    x_scales: Tensor | None = None,
    x_factor: Tensor | None = None,
) -> Tensor:
    """`activation(x @ weight.T + bias) + residual`, rounded once.

    Args:
        up, up_bias: The activation is multiplied by `x @ up.T + up_bias`, as in SwiGLU.
        sizes: For stacked experts, how many rows of `x` each takes, as in `grouped_matmul`.
        x_scales, x_factor: `x` is fp4 or fp8, with block scales like the weight's, and perhaps a
            float32 for all. The result is bfloat16.
    """
    for name, given in ("weight", weight), ("up", weight if up is None else up):
        if not isinstance(given, QuantisedWeight):
            raise TypeError(
                f"{name} must come from load_quantised, not be a {type(given).__name__}"
            )
    if x_scales is None:
        x, bias, residual, up_bias = autocast(x, bias, residual, up_bias)
    second = ([], []) if up is None else up.arguments()
    rest = up_bias, sizes, x_scales, x_factor
    return QUANTISED_LINEAR(x, *weight.arguments(), bias, activation, residual, *second, *rest)


class _Call(NamedTuple):
    """The operator's arguments."""

    x: Tensor
    weight: Sequence[Tensor]
    layout: Sequence[int]
    bias: Tensor | None
    activation: str | None
    residual: Tensor | None
    up: Sequence[Tensor]
    up_layout: Sequence[int]
    up_bias: Tensor | None
    sizes: Tensor | None
    x_scales: Tensor | None
    x_factor: Tensor | None

    def projections(self) -> list[tuple[Sequence[Tensor], Layout, Tensor | None]]:
        both = (self.weight, self.layout, self.bias), (self.up, self.up_layout, self.up_bias)
        return [(tensors, Layout(*numbers), bias) for tensors, numbers, bias in both if tensors]


def _output(*arguments: Any) -> Tensor:
    """Check the arguments, and allocate the output."""
    call = _Call(*arguments)
    x, layout = call.x, Layout(*call.layout)
    check_activation(call.activation)
    check(call.up or call.up_bias is None, lambda: "up_bias needs up")
    for name, (tensors, own, _) in zip(("weight", "up"), call.projections(), strict=False):
        own.check(tensors, name)
        if (there := tensors[0].device) != x.device:
            raise ValueError(f"{name} is on {there} and x on {x.device}; move it with .to()")
        forms = [(y.coding.kind, *y.stack, y.n, y.k, y.is_plain) for y in (layout, own)]
        check(forms[0] == forms[1], lambda: f"weight and up must be alike, not {forms}")  # noqa: B023
    if x.ndim == 0 or x.shape[-1] * (2 if x.dtype == _FP4 else 1) != layout.k:
        raise ValueError(f"a weight of {(layout.n, layout.k)} does not fit x of {tuple(x.shape)}")
    if call.x_scales is None and call.x_factor is None:
        check_halves(x=x)
    else:
        _check_narrow(call, layout)
    out = x.new_empty(*x.shape[:-1], layout.n, dtype=x.dtype if x.dtype in HALVES else HALVES[1])
    biases = (*layout.stack, layout.n)
    for name, shape in ("bias", biases), ("up_bias", biases), ("residual", tuple(out.shape)):
        _expect(name, getattr(call, name), [out.dtype], shape, x)
    if layout.experts or call.sizes is not None:
        check(layout.experts, lambda: "sizes needs a weight of stacked experts")
        check(call.sizes is not None, lambda: f"a weight of {layout.experts} experts needs sizes")
        _expect("sizes", call.sizes, [torch.int32, torch.int64], layout.stack, call.sizes)
    return out


def _check_narrow(call: _Call, layout: Layout) -> None:
    x, kind = call.x, layout.coding.kind
    if x.dtype not in _NARROW[kind] or call.x_scales is None:
        raise ValueError(
            f"with a weight of {kind}, x is one of {HALVES} and has no scales, or one of "
            f"{_NARROW[kind]} and has x_scales; it is {x.dtype}"
        )
    dtypes = getattr(torch, programs.SCALE_DTYPES[kind]), torch.uint8
    _expect("x_scales", call.x_scales, dtypes, (*x.shape[:-1], layout.k // layout.group), x)
    _expect("x_factor", call.x_factor, [torch.float32], (), x)


def _expect(name: str, x: Any, dtypes: Sequence[torch.dtype], shape: tuple, beside: Any) -> None:
    if x is not None and (x.dtype not in dtypes or x.shape != shape or x.device != beside.device):
        raise ValueError(
            f"{name} must be {' or '.join(map(str, dtypes))} of {shape} on {beside.device}, not "
            f"{x.dtype} of {tuple(x.shape)} on {x.device}"
        )


def _run(*arguments: Any) -> Tensor:
    call = _Call(*arguments)
    tensors = [y for x in arguments for y in (x if isinstance(x, list) else [x])]
    memo = memo_for(*(form_of(x) if isinstance(x, Tensor) else x for x in tensors))
    if "checked" not in memo:
        memo["checked"] = (out := _output(*arguments)).shape, out.dtype, _form_of(call, out)
    shape, dtype, form = memo["checked"]
    out = call.x.new_empty(*shape, dtype=dtype)
    if not out.numel():
        return out
    x = compact(as_rows(call.x)) if form.narrow or call.x_scales is None else _widened(call)
    sizes = None if call.sizes is None else counts_of(call.sizes, x)
    inputs, weights = dict[int, Tensor](), list[Tensor]()
    for own, layout, bias in call.projections():
        if layout.order not in inputs:
            inputs[layout.order] = _reordered(x, own[-1], sizes) if layout.order else x
        own = list(map(compact, own[:-1] if layout.order else own))
        if layout.is_plain:
            own[:2] = own[0].view(_FP4), _as_scales(own[1], layout)
        if call.x_factor is not None:
            own[-1] = (own[-1].view(torch.float32) * call.x_factor).view(torch.int32)
        weights += own if bias is None else [*own, compact(bias)]
    operands = list(inputs.values())
    if form.narrow and call.x_scales is not None:
        operands.append(_as_scales(compact(as_rows(call.x_scales)), layout))
    operands += weights if call.residual is None else [*weights, compact(as_rows(call.residual))]
    if sizes is None:
        launch(programs.linear, (form,), *operands, as_rows(out))
    else:
        grouped = experts_shape(len(sizes), form.projections, form.dtype, bool(form.activation))
        options = form, grouped, plan_for(grouped, x)
        launch(programs.experts, options, *operands, sizes, as_rows(out))
    return out


def _form_of(call: _Call, out: Tensor) -> programs.Form:
    layouts, target = [layout for _, layout, _ in call.projections()], target_of(out.device)
    projections = tuple(
        Projection(layout.coding, dtype_of(tensors[1]), bias is not None)
        for tensors, layout, bias in call.projections()
    )
    # That MMA takes one product, and beside fp8 it needs whole rows of padded fp4.
    has_mma = not is_accelerated(target) or has_tensor_memory(architecture(target))
    fits = layouts[0].is_plain and layouts[0].k % (32 if call.x.dtype == _FP4 else 128) == 0
    is_narrow = call.x_scales is not None and has_mma and fits and not call.up
    narrow = dtype_of(call.x).removesuffix("_x2") if is_narrow else ""
    epilogue = call.activation, call.residual is not None
    return programs.Form(
        projections, dtype_of(out), *epilogue, len({x.order for x in layouts}), narrow
    )


def _as_scales(bits: Tensor, layout: Layout) -> Tensor:
    return bits.view(getattr(torch, programs.SCALE_DTYPES[layout.coding.kind]))


def _widened(call: _Call) -> Tensor:
    """A narrow input times its block scales, which bfloat16 holds exactly."""
    assert call.x_scales is not None
    x, layout = compact(as_rows(call.x).view(torch.uint8)), Layout(*call.layout)
    scales = compact(as_rows(call.x_scales).view(torch.uint8))
    out = x.new_empty(len(x), layout.k, dtype=torch.bfloat16)
    launch(programs.widened, (layout.coding, dtype_of(call.x)), x, scales, out)
    return out


def _reordered(x: Tensor, order: Tensor, sizes: Tensor | None) -> Tensor:
    out = torch.empty_like(x)
    if sizes is None:
        by_rows = len(x) > _FEW_ROWS and x.shape[1] <= _LONGEST_ROW
        program = programs.reordered_by_rows if by_rows else programs.reordered
        launch(program, (x.shape[1], dtype_of(x)), x, compact(order), out)
        return out
    rows = torch.arange(len(x), device=x.device)
    experts = torch.searchsorted(sizes.clamp(min=0).cumsum(0), rows, right=True)
    return torch.gather(x, 1, order[experts.clamp(max=len(sizes) - 1)].long(), out=out)


QUANTISED_LINEAR = define(
    "quantised_linear(Tensor x, Tensor[] weight, int[] layout, Tensor? bias, str? activation, "
    "Tensor? residual, Tensor[] up, int[] up_layout, Tensor? up_bias, Tensor? sizes, "
    "Tensor? x_scales, Tensor? x_factor) -> Tensor",
    _run,
    _output,
)
torch.library.register_vmap(QUANTISED_LINEAR, partial(in_turn, QUANTISED_LINEAR))
