"""Linear layers, plain and gated, and their derivatives."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..backend.cuda.hardware import TMA
from . import programs
from .activations import check_activation, from_kept, from_products, gated_tangent, slope
from .backward import bias_gradient, has_kernels, hidden_gradients
from .derivatives import Derivatives, Gradients, bilinear_tangent
from .kernels import (
    FLOATS,
    Layout,
    addressable,
    as_rows,
    check,
    check_alike,
    compact,
    define,
    dtype_of,
    form_of,
    launch,
    memo_for,
)

_FREE_ROWS = 256  # Fewer take as long, while the weights are read.
_MOST_MACS_IN_ONE_KERNEL = 2**33  # of each product of a gated input gradient, by timings on Hopper


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(x @ weight.T + bias) + residual`, rounded once."""
    if views_are_free(x) and (residual is None or residual.shape[:-1] == x.shape[:-1]):
        added = None if residual is None else as_rows(residual)
        return linear(as_rows(x), weight, bias, activation, added).unflatten(0, x.shape[:-1])
    if residual is not None and is_autocast(x):  # which would not round a residual
        return linear(x, weight, bias, activation) + residual
    return LINEAR(*autocast(x, weight, bias), activation, residual)


def gated_linear(x: Tensor, gate: Tensor, up: Tensor, activation: str | None = "silu") -> Tensor:
    """`activation(x @ gate.T) * (x @ up.T)`, as in SwiGLU and GeGLU."""
    if views_are_free(x):
        return gated_linear(as_rows(x), gate, up, activation).unflatten(0, x.shape[:-1])
    return GATED_LINEAR(*autocast(x, gate, up), activation)


def views_are_free(x: Tensor) -> bool:
    """Whether to flatten `x` here, where `torch.compile` folds the view, not in the operator."""
    return x.ndim > 2 and torch.compiler.is_compiling() and type(x) is Tensor


def is_autocast(x: Tensor) -> bool:
    """Whether autocast is on and applies to `x`. It leaves float64 and integers alone."""
    is_on = (x.is_cuda or x.is_cpu) and torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")
    return is_on and x.is_floating_point() and x.dtype != torch.float64


def autocast(*tensors: Tensor | None) -> list[Tensor | None]:
    return [
        x.to(torch.get_autocast_dtype(x.device.type)) if x is not None and is_autocast(x) else x
        for x in tensors
    ]


def linear_output(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    up: Tensor | None = None,
    kept: Sequence[Tensor] = (),
) -> Tensor:
    """Check the arguments, and allocate the output."""
    return x.new_empty(check_linear(x, weight, bias, activation, residual, up))


def check_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    up: Tensor | None = None,
) -> tuple[int, ...]:
    """Check the arguments, and return the output's shape."""
    check_alike(x=x, weight=weight, bias=bias, residual=residual, up=up)
    check(x.dtype in FLOATS, lambda: f"x must be one of {FLOATS}, not {x.dtype}")
    check_activation(activation)
    fits = x.ndim > 0 and weight.ndim == 2 and x.shape[-1] == weight.shape[1]
    check(fits, lambda: f"a weight of {tuple(weight.shape)} does not fit x of {tuple(x.shape)}")
    shape = *x.shape[:-1], weight.shape[0]
    wanted = ("bias", bias, shape[-1:]), ("residual", residual, shape), ("up", up, weight.shape)
    for name, given, size in wanted:
        if given is not None and given.shape != size:
            raise ValueError(f"{name} must have the shape {tuple(size)}, not {tuple(given.shape)}")
    return shape


def run_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    up: Tensor | None = None,
    kept: Sequence[Tensor] = (),
) -> Tensor:
    """Returns the output, and fills any tensors `kept` for the backward pass."""
    forms = form_of(x), form_of(weight), form_of(up), form_of(bias), form_of(residual)
    memo = memo_for(*forms, activation, len(kept))
    if known := memo.get("without copies"):
        shape, kernel = known
        out = x.new_empty(*shape)  # PyTorch parses separate integers faster than a shape.
        extras = [y for y in (up, bias) if y is not None]
        extras += [] if residual is None else [as_rows(residual)]
        kernel(as_rows(x), weight, *extras, as_rows(out), *map(as_rows, kept))
        return out
    out = linear_output(x, weight, bias, activation, residual, up)
    if not out.numel():
        return out
    (n, k), matrices = weight.shape, [as_rows(x), weight, *([] if up is None else [up])]
    operands, layouts = zip(*map(_operand, matrices), strict=True)
    # The number of tokens varies. It is K in a weight's gradient, where both lie by columns.
    sums_tokens = all(layout.by_columns for layout in layouts)
    m = len(operands[0])
    sizes = (m, n, "k") if sums_tokens else (1 if m == 1 and _suits_threads(weight) else "m", n, k)
    others = [compact(bias)] if bias is not None else []
    others += [compact(as_rows(residual))] if residual is not None else []
    options = sizes, layouts, activation, bias is not None, residual is not None, bool(kept)
    kernel = launch(programs.linear, options, *operands, *others, *map(as_rows, (out, *kept)))
    given = (y for y in (x, weight, up, bias, residual) if y is not None)
    pairs = zip([*operands, *others], given, strict=True)
    if k and all(passed.data_ptr() == own.data_ptr() for passed, own in pairs):
        memo["without copies"] = out.shape, kernel
    return out


def _suits_threads(weight: Tensor) -> bool:
    """Whether one token gets its own kernel, since the tensor cores need a split or a copy."""
    row_bytes = weight.shape[1] * weight.element_size()
    return weight.dtype == torch.float32 or row_bytes % TMA.alignment_bytes != 0


def _operand(matrix: Tensor) -> tuple[Tensor, Layout]:
    """A contiguous matrix goes as it is, since the kernel repacks unaligned rows where it pays."""
    if matrix.numel() and matrix.stride() == (matrix.shape[1], 1):
        return compact(matrix), Layout(dtype_of(matrix), False, True)
    return addressable(matrix)


def _keeping(
    run: Callable[..., Tensor], count: int, x: Tensor, weight: Tensor, *rest: Any, **others: Any
) -> tuple[Tensor, ...]:
    """The output, and `count` tensors to keep for the backward pass."""
    kept = [x.new_empty(x.shape[:-1] + weight.shape[:1]) for _ in range(count)]
    return run(x, weight, *rest, **others, kept=kept), *kept


def _of_weight(dz: Tensor, x: Tensor) -> Tensor:
    return LINEAR(as_rows(dz).contiguous().T, as_rows(x).contiguous().T)


def first_gradients(
    dz: Tensor, x: Tensor, weight: Tensor, sums: Sequence[Tensor] = ()
) -> Gradients:
    """Those of `x`, the weight and the bias, given that of `x @ weight.T + bias`.

    `sums` starts with the bias's, if the kernel that made or read `dz` has found it.
    """
    return (
        lambda: LINEAR(dz, weight.T),
        lambda: _of_weight(dz, x),
        lambda: sums[0] if sums else bias_gradient(dz),
    )


def first_gated_gradients(d_gate: Tensor, d_up: Tensor, x: Tensor, *weights: Tensor) -> Gradients:
    """Those of `x` and both weights, given those of both products."""

    def of_x() -> Tensor:
        is_plain = has_kernels(d_gate, *weights) and has_kernels(d_up)
        return (GATED_INPUT_GRADIENT if is_plain else _in_two_kernels)(d_gate, d_up, *weights)

    return of_x, lambda: _of_weight(d_gate, x), lambda: _of_weight(d_up, x)


def _in_two_kernels(d_gate: Tensor, d_up: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return LINEAR(d_up, up.T, None, None, LINEAR(d_gate, gate.T))


def _gated_input_gradient(d_gate: Tensor, d_up: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    """`d_gate @ gate + d_up @ up`. One kernel saves a launch, but its two sums halve its tiles."""
    rows = len(as_rows(d_gate))
    if not rows or max(rows, _FREE_ROWS) * gate.numel() > _MOST_MACS_IN_ONE_KERNEL:
        return _in_two_kernels(d_gate, d_up, gate, up)
    dx = linear_output(d_gate, gate.T)
    tensors = [compact(as_rows(x)) for x in (d_gate, d_up)] + [compact(x).T for x in (gate, up)]
    launch(programs.gated_input_gradient, (*gate.shape, dtype_of(dx)), *tensors, as_rows(dx))
    return dx


def linear_gradients(dy: Tensor, kept: Sequence[Tensor], *arguments: Any) -> Gradients:
    x, weight, bias, activation, _ = arguments
    dz, sums = dy, list[Tensor]()
    if kept and bias is not None and has_kernels(dy):
        (dz,), sums = hidden_gradients(dy, None, kept, activation, summed=True)
    elif kept:
        (dz,) = from_kept(activation, dy, kept)
    elif activation:
        dz = slope(activation, dy, LINEAR(x, weight, bias))
    return *first_gradients(dz, x, weight, sums), None, lambda: dy


def gated_gradients(dy: Tensor, kept: Sequence[Tensor], *arguments: Any) -> Gradients:
    x, gate, up, activation = arguments
    if kept:
        d_gate, d_up = from_kept(activation, dy, kept)
    else:
        d_gate, d_up = from_products(activation, dy, LINEAR(x, gate), LINEAR(x, up))
    return *first_gated_gradients(d_gate, d_up, x, gate, up), None


def linear_tangent(tangents: Sequence[Tensor | None], *arguments: Any) -> Tensor:
    x, weight, bias, activation, _ = arguments
    dx, d_weight, d_bias, _activation, d_residual = tangents
    dz = bilinear_tangent(LINEAR, x, weight, dx, d_weight)
    dz = dz if d_bias is None else dz + d_bias
    dy = slope(activation, dz, LINEAR(x, weight, bias)) if activation else dz
    return dy if d_residual is None else dy + d_residual


def gated_linear_tangent(tangents: Sequence[Tensor | None], *arguments: Any) -> Tensor:
    (x, gate, up, activation), (dx, d_gate, d_up, _) = arguments, tangents
    each = (bilinear_tangent(LINEAR, x, w, dx, dw) for w, dw in ((gate, d_gate), (up, d_up)))
    return gated_tangent(activation, LINEAR(x, gate), LINEAR(x, up), *each)


def _batched(operator: Any, info: Any, axes: Sequence[int | None], *arguments: Any) -> Any:
    """The rule for `vmap`. A batch of `x` alone is more rows; any other is a call for each."""
    x, *rest = arguments
    has_residual = len(arguments) > 4
    if all(axis is None for axis in axes[1:]) and not has_residual:
        return operator(x.movedim(axes[0], 0), *rest), 0
    return in_turn(operator, info, axes, *arguments)


def in_turn(operator: Any, info: Any, axes: Sequence[int | None], *arguments: Any) -> Any:
    """A rule for `vmap` that makes a call for each member of the batch."""

    def members(x: Any, axis: Any) -> Sequence[Any]:
        if isinstance(axis, list):
            parts = [*map(members, x, axis)]
            return [[part[at] for part in parts] for at in range(info.batch_size)]
        return [x] * info.batch_size if axis is None else x.unbind(axis)

    check(info.batch_size, lambda: f"{operator} cannot be mapped over an empty axis")
    results = list(map(operator, *map(members, arguments, axes)))
    if isinstance(results[0], Tensor):
        return torch.stack(results), 0
    return tuple(map(torch.stack, zip(*results, strict=True))), 0


def _gated(run: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, gate, up, activation: run(x, gate, activation=activation, up=up)


_PLAIN = "(Tensor x, Tensor weight, Tensor? bias=None, str? activation=None, Tensor? residual=None)"
_GATED = "(Tensor x, Tensor gate, Tensor up, str? activation)"
# These two also return what `activations.py` says is kept.
LINEAR_KEEPING = define(
    f"linear_keeping{_PLAIN} -> (Tensor, Tensor)",
    partial(_keeping, run_linear, 1),
    partial(_keeping, linear_output, 1),
)
GATED_LINEAR_KEEPING = define(
    f"gated_linear_keeping{_GATED} -> (Tensor, Tensor, Tensor)",
    _gated(partial(_keeping, run_linear, 2)),
    _gated(partial(_keeping, linear_output, 2)),
)
LINEAR = define(
    f"linear{_PLAIN} -> Tensor",
    run_linear,
    linear_output,
    Derivatives(
        linear_gradients,
        linear_tangent,
        saved=slice(3),
        keeping=lambda *arguments: LINEAR_KEEPING(*arguments) if arguments[3] else (),
    ),
)
GATED_LINEAR = define(
    f"gated_linear{_GATED} -> Tensor",
    _gated(run_linear),
    _gated(linear_output),
    Derivatives(gated_gradients, gated_linear_tangent, slice(3), GATED_LINEAR_KEEPING),
)
GATED_INPUT_GRADIENT = define(
    "gated_input_gradient(Tensor d_gate, Tensor d_up, Tensor gate, Tensor up) -> Tensor",
    _gated_input_gradient,
    lambda d_gate, _, gate, __: linear_output(d_gate, gate.T),
)
torch.library.register_vmap(LINEAR, partial(_batched, LINEAR))
torch.library.register_vmap(GATED_LINEAR, partial(_batched, GATED_LINEAR))
