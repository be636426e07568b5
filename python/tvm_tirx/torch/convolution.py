"""Convolutions, plain and transposed, and their derivatives.

Of a convolution's images, weights and results, `CONVOLUTION_TERM` makes any one from the other two.
It is bilinear, so each of its derivatives is one more call of it.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from tvm import ir, tirx
from tvm.target import Target

from ..problem.problem import TYPICAL_SIZES
from ..schedule import define_function, define_tensor
from ..workloads.convolution import Convolution, Form, PerAxis, output_size
from .activations import activated, check_activation, slope
from .backward import bias_gradient
from .derivatives import Derivatives, Gradients, bilinear_tangent
from .kernels import (
    FLOATS,
    check,
    check_alike,
    compact,
    define,
    dtype_of,
    form_of,
    launch,
    memo_for,
    shapes,
)
from .linear import autocast
from .programs import ACTIVATIONS

_IMAGES, _WEIGHTS, _RESULTS = range(3)
_TYPICAL_BATCH = 32


class _Geometry(NamedTuple):
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int


def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    activation: str | None = None,
    groups: int = 1,
    transposed: bool = False,
    output_padding: PerAxis = 0,
) -> Tensor:
    """As `conv1d` to `conv3d`, or `conv_transpose1d` and so on, and then the activation.

    In memory, the result has its channels last. A gradient lies as its tensor does.
    """
    check(not isinstance(padding, str), lambda: f"padding must be in pixels, not {padding!r}")
    options = stride, padding, dilation, output_padding
    *lists, extra = ([n] * (weight.ndim - 2) if isinstance(n, int) else list(n) for n in options)
    return CONVOLUTION(*autocast(x, weight, bias), *lists, activation, groups, transposed, extra)


def _output(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    activation: str | None,
    groups: int = 1,
    transposed: bool = False,
    output_padding: Sequence[int] = (),
) -> Tensor:
    """Check the arguments, and allocate the output."""
    check_alike(x=x, weight=weight, bias=bias)
    check(x.dtype in FLOATS, lambda: f"x must be one of {FLOATS}, not {x.dtype}")
    check_activation(activation)
    extra = list(output_padding) or [0] * len(stride)
    ranks = {x.ndim - 2, weight.ndim - 2, *map(len, (stride, padding, dilation, extra))}
    check(
        ranks in ({1}, {2}, {3}),
        lambda: (
            f"x and weight, {shapes(x, weight)}, and each option need the same 1 to 3 spatial axes"
        ),
    )
    check(
        min(*stride, *dilation, groups) > 0 <= min(padding),
        lambda: (
            f"stride {stride}, dilation {dilation} and groups {groups} must be positive, "
            f"and padding {padding} not negative"
        ),
    )
    channels, filters = (weight.shape[1] * groups, weight.shape[0])[:: -1 if transposed else 1]
    check(
        x.shape[1] == channels and weight.shape[0] % groups == 0 and 0 not in weight.shape[2:],
        lambda: f"x and weight, {shapes(x, weight)}, do not agree on channels in {groups} groups",
    )
    if bias is not None and bias.shape != (filters,):
        raise ValueError(f"bias must have the shape {(filters,)}, not {tuple(bias.shape)}")
    limits = [max(pair) if transposed else 1 for pair in zip(stride, dilation, strict=True)]
    check(
        all(0 <= n < limit for n, limit in zip(extra, limits, strict=True)),
        lambda: f"output_padding {extra} needs transposed=True, and to be below stride or dilation",
    )
    ways = x.shape[2:], weight.shape[2:], stride, padding, dilation
    sizes = list(map(_transposed_size, *ways, extra) if transposed else map(output_size, *ways))
    check(
        all(size > 0 for size in sizes),
        lambda: f"x and weight, {shapes(x, weight)}, leave no output with padding {padding}",
    )
    return _empty(x, [x.shape[0], filters, *sizes], has_channels_last=True)


def _transposed_size(size: int, taps: int, step: int, pad: int, gap: int, extra: int) -> int:
    return (size - 1) * step - 2 * pad + gap * (taps - 1) + 1 + extra


def _empty(like: Tensor, shape: Sequence[int], has_channels_last: bool) -> Tensor:
    if not has_channels_last:
        return like.new_empty(shape)
    return like.new_empty(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


def _has_channels_last(x: Tensor) -> bool:
    return bool(x.movedim(1, -1).is_contiguous() or (x.stride(1) == 1 and not x.is_contiguous()))


def _parsed(options: Sequence[Any]) -> tuple[_Geometry, str | None, int]:
    """The operator's geometry, its activation, and which of the three tensors it makes."""
    stride, padding, dilation, activation, *given = options  # Defaults may be left out.
    made = _IMAGES if any(given[1:2]) else _RESULTS
    return _geometry(stride, padding, dilation, *given[:1]), activation, made


def _geometry(stride: list[int], padding: list[int], gaps: list[int], groups: int = 1) -> _Geometry:
    return _Geometry(tuple(stride), tuple(padding), tuple(gaps), groups)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    geometry, activation, made = _parsed(options)
    out = _output(x, weight, bias, *options)
    tensors = (x, weight, out) if made == _RESULTS else (out, weight, x)
    _fill(tensors, made, geometry, bias, activation)
    return out


def _fill(
    tensors: Sequence[Tensor],
    made: int,
    geometry: _Geometry,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> None:
    """Compute one of the images, the weights and the results."""
    out = tensors[made]
    if not all(x.numel() for x in tensors):
        start = out.new_zeros(()) if bias is None else bias
        out.movedim(1, -1).copy_(activated(activation, start))
        return
    memo = memo_for(*map(form_of, tensors), made, geometry, activation, bias is None)
    if "options" not in memo:
        forms = tuple(Form(tuple(x.shape[1:]), _has_channels_last(x)) for x in tensors)
        counts = len(tensors[_IMAGES]) == 1, len(tensors[_WEIGHTS])
        memo["options"] = forms, *counts, made, geometry, dtype_of(out)
    pairs = zip(tensors, memo["options"][0], strict=True)
    stored = [x.movedim(1, -1) if form.has_channels_last else x for x, form in pairs]
    result = stored.pop(made)
    inputs = map(compact, stored if bias is None else [*stored, bias])
    launch(program, (*memo["options"], bias is not None, activation), *inputs, result)


def program(
    _: Target,
    forms: tuple[Form, ...],
    is_one_image: bool,
    filters: int,
    made: int,
    geometry: _Geometry,
    dtype: str,
    has_bias: bool,
    activation: str | None,
) -> tirx.PrimFunc:
    """For one image, which is best cut otherwise, or else any number. `forms` lack that size."""
    images = 1 if is_one_image else tirx.Var("images", "int64")
    firsts = images, filters, images
    x, w, y = whole = [
        Form([first, *form.sizes], form.has_channels_last)
        for first, form in zip(firsts, forms, strict=True)
    ]
    maths, form = Convolution(x, w, y, *geometry), whole[made]
    named = zip(whole, ("x", "weight", "y"), strict=True)
    given = [define_tensor(x.stored(x.sizes), dtype, name) for x, name in named if x is not form]
    total = (maths.images, maths.weights, maths.results)[made](*given)
    biases = [define_tensor(form.sizes[1:2], dtype, "bias")] * has_bias

    def element(at: Sequence[ir.Expr]) -> ir.Expr:
        z = sum((b[at[1]].astype(total.dtype) for b in biases), total[*form.stored(at)].asobject())
        return ACTIVATIONS[activation](tirx, z).astype(dtype)

    func = define_function(*given, *biases, form.compute(element, "out"))
    return func.with_attr(TYPICAL_SIZES, {"images": _TYPICAL_BATCH})


def _term_output(a: Tensor, _: Tensor, made: int, shape: list[int], last: bool, *__: Any) -> Tensor:
    return _empty(a, shape, last)


def _term(a: Tensor, b: Tensor, made: int, shape: list[int], last: bool, *options: Any) -> Tensor:
    tensors = [a, b]
    tensors.insert(made, _empty(a, shape, last))
    _fill(tensors, made, _geometry(*options))
    return tensors[made]


def _of_others(tensors: Sequence[Tensor], made: int, geometry: Sequence[Any]) -> Tensor:
    """A new tensor in the place, the shape and the layout of one of the three."""
    like, others = tensors[made], [x for at, x in enumerate(tensors) if at != made]
    return CONVOLUTION_TERM(*others, made, like.shape, _has_channels_last(like), *geometry)


def _term_gradients(dy: Tensor, _: Any, a: Tensor, b: Tensor, made: int, *rest: Any) -> Gradients:
    tensors = [a, b]
    tensors.insert(made, dy)
    makers = (partial(_of_others, tensors, at, rest[2:]) for at in range(3) if at != made)
    return *makers, None, *[None] * len(rest)


def _term_tangent(tangents: Sequence[Tensor | None], a: Tensor, b: Tensor, *rest: Any) -> Tensor:
    return bilinear_tangent(lambda x, y: CONVOLUTION_TERM(x, y, *rest), a, b, *tangents)


def _before_activation(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    return CONVOLUTION(x, weight, bias, *options[:3], None, *options[4:])


def _gradients(dy: Tensor, kept: Sequence[Tensor], *arguments: Any) -> Gradients:
    (x, weight, _, *options), dz = arguments, dy
    geometry, activation, made = _parsed(options)
    if activation:
        dz = slope(activation, dy, kept[0] if kept else _before_activation(*arguments))
    tensors = (x, weight, dz) if made == _RESULTS else (dz, weight, x)

    def of_bias() -> Tensor:
        return (
            bias_gradient(dz.movedim(1, -1))
            if _has_channels_last(dz)
            else dz.sum([0, *range(2, dz.ndim)])
        )

    makers = (partial(_of_others, tensors, at, geometry) for at in (_RESULTS - made, _WEIGHTS))
    return *makers, of_bias, *[None] * len(options)


def _keeping(*arguments: Any) -> Sequence[Tensor]:
    """The slope of a ReLU shows in its result."""
    return (CONVOLUTION(*arguments),) * 2 if arguments[6] == "relu" else ()


def _tangent(tangents: Sequence[Tensor | None], *arguments: Any) -> Tensor:
    (x, weight, _, *options), d_bias = arguments, tangents[2]
    dz = bilinear_tangent(
        lambda a, b: _before_activation(a, b, None, *options), x, weight, *tangents
    )
    dz = dz if d_bias is None else dz + d_bias.reshape(-1, *[1] * (dz.ndim - 2))
    return slope(options[3], dz, _before_activation(*arguments)) if options[3] else dz


CONVOLUTION = define(
    "convolution(Tensor x, Tensor weight, Tensor? bias, int[] stride, int[] padding, "
    "int[] dilation, str? activation, int groups=1, bool transposed=False, "
    "int[] output_padding=[]) -> Tensor",
    _convolve,
    _output,
    Derivatives(_gradients, _tangent, slice(3), _keeping),
)
CONVOLUTION_TERM = define(
    "convolution_term(Tensor a, Tensor b, int made, SymInt[] shape, bool has_channels_last, "
    "int[] stride, int[] padding, int[] dilation, int groups) -> Tensor",
    _term,
    _term_output,
    Derivatives(_term_gradients, _term_tangent, slice(2)),
)
