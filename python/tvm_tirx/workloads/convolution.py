"""Convolutions and their gradients as plain maths, from which the compiler derives the kernels.

The images `x`, the weights `w` and the results `y` of a convolution each follow from the other two:
`y` by the convolution, `x` by its transpose, and `w` by the gradient of the weights.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tvm import ir, te, tirx

from .. import tile
from ..arithmetic.number_formats import HALVES, is_narrow
from ..errors import ScheduleError
from ..ir import constant, variables
from ..plan import PLAN_ATTRIBUTE
from ..schedule import define_tensor
from ..tile.values import converted

type PerAxis = int | Sequence[int]
type Size = int | ir.Expr
type Index = Sequence[ir.Expr]


class Form(NamedTuple):
    """A tensor's `sizes`: images or filters, channels, and then spatial ones, however it lies."""

    sizes: Sequence[Size]
    has_channels_last: bool

    def stored[T](self, axes: Sequence[T]) -> list[T]:
        return [axes[0], *axes[2:], axes[1]] if self.has_channels_last else list(axes)

    def compute(self, element: Callable[[Index], ir.Expr], name: str) -> te.Tensor:
        def at(*index: ir.Expr) -> ir.Expr:
            return element([index[0], index[-1], *index[1:-1]] if self.has_channels_last else index)

        return te.compute(self.stored([constant(x, "int64") for x in self.sizes]), at, name)


@dataclass(frozen=True)
class Convolution:
    """Each method takes two of the tensors, and gives the third's sums in at least 32 bits.

    Attributes:
        padding: The zeros before each spatial axis. Those after it follow from the sizes.
    """

    x: Form
    w: Form
    y: Form
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int = 1

    def results(self, x: te.Tensor, w: te.Tensor) -> te.Tensor:
        channel, *taps = steps = _steps(self.w.sizes[1:])

        def element(at: Index) -> ir.Expr:
            pixel = self._pixel(x, at[0], at[1], channel, at[2:], taps)
            weight = w[*self.w.stored([at[1], channel, *taps])]
            return te.sum(_wide(pixel) * _wide(weight), steps)

        return self.y.compute(element, "total")

    def weights(self, x: te.Tensor, y: te.Tensor) -> te.Tensor:
        image, *places = steps = _steps([self.y.sizes[0], *self.y.sizes[2:]])

        def element(at: Index) -> ir.Expr:
            pixel = self._pixel(x, image, at[0], at[1], places, at[2:])
            result = y[*self.y.stored([image, at[0], *places])]
            return te.sum(_wide(result) * _wide(pixel), steps)

        return self.w.compute(element, "total")

    def images(self, w: te.Tensor, y: te.Tensor) -> te.Tensor:
        filters, channels = self.w.sizes[0] // self.groups, self.w.sizes[1]
        within, *taps = steps = _steps([filters, *self.w.sizes[2:]])

        def element(at: Index) -> ir.Expr:
            group, channel = (
                (at[1] // channels, at[1] % channels) if self.groups > 1 else (0, at[1])
            )
            ways = zip(at[2:], taps, self.padding, self.dilation, strict=True)
            reach = [place + pad - tap * gap for place, tap, pad, gap in ways]
            pairs = list(zip(reach, self.stride, strict=True))
            exact = [position % step == 0 for position, step in pairs if step > 1]
            index = [at[0], group * filters + within, *(x // step for x, step in pairs)]
            weight = w[*self.w.stored([index[1], channel, *taps])]
            return te.sum(_wide(_padded(y, self.y, index, exact)) * _wide(weight), steps)

        return self.x.compute(element, "total")

    def _pixel(
        self, x: te.Tensor, image: Size, result: Size, channel: Size, places: Index, taps: Index
    ) -> ir.Expr:
        """What the filter of a `result` meets."""
        group = result // (self.w.sizes[0] // self.groups) if self.groups > 1 else 0
        ways = zip(places, taps, self.stride, self.padding, self.dilation, strict=True)
        at = (place * step + tap * gap - pad for place, tap, step, pad, gap in ways)
        return _padded(x, self.x, [image, group * self.w.sizes[1] + channel, *at], [])


def _steps(sizes: Sequence[Size]) -> list[tirx.IterVar]:
    return [te.reduce_axis((constant(0, "int64"), constant(x, "int64")), "r") for x in sizes]


def _padded(x: te.Tensor, form: Form, index: Index, conditions: Index) -> ir.Expr:
    spatial = zip(index[2:], form.sizes[2:], strict=True)
    inside = tirx.all(*conditions, *(tirx.all(at >= 0, at < size) for at, size in spatial))
    return tirx.if_then_else(inside, x[*form.stored(index)], tirx.const(0, x.dtype))


def _wide(value: ir.Expr) -> ir.Expr:
    value = tirx.convert(value)
    return value.astype("float32") if str(value.ty) in HALVES or is_narrow(str(value.ty)) else value


def convolution(
    input_shape: Sequence[int],
    weight_shape: Sequence[int],
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    dtype: str = "bfloat16",
    bias: bool = False,
    activation: Callable[[tile.Tile], tile.Tile] = lambda y: y,
    block: tuple[int, int] | None = None,
) -> tirx.PrimFunc:
    """`y = activation(convolve(x, w) + bias)`, called as `(x, w, y)` or `(x, w, bias, y)`.

    `x` is (images, 1 to 3 spatial axes, channels), and `w` is (filters, taps on each axis,
    channels). `activation` is elementwise. `block` fixes the pixels and the filters of one tile.
    """
    (images, *sizes, channels), (filters, *taps, depth) = input_shape, weight_shape
    strides, pads, gaps = (per_axis(given, len(sizes)) for given in (stride, padding, dilation))
    if len(taps) != len(sizes) or depth != channels:
        raise ValueError(f"weights of {weight_shape} do not go with an input of {input_shape}")
    if min(strides + gaps, default=1) < 1:
        raise ValueError(f"stride {stride} and dilation {dilation} must be at least 1")
    outputs = list(map(output_size, sizes, taps, strides, pads, gaps))
    if min(outputs, default=0) < 1:
        raise ValueError(
            f"a filter of {taps} dilated by {gaps} does not fit in {sizes} padded by {pads}"
        )
    shapes = (images, channels, *sizes), (filters, channels, *taps), (images, filters, *outputs)
    of_x, of_w, of_y = (Form(shape, has_channels_last=True) for shape in shapes)
    maths = Convolution(of_x, of_w, of_y, strides, pads, gaps)
    x, w = define_tensor(input_shape, dtype, "x"), define_tensor(weight_shape, dtype, "w")
    biases, total = [define_tensor((filters,), dtype, "bias")] * bias, maths.results(x, w)

    def element(*at: ir.Var) -> ir.Expr:
        value = sum((_wide(b[at[-1]]) for b in biases), _wide(total[at]))
        return _activated(activation, value, dtype)

    func = te.create_prim_func([x, w, *biases, te.compute(total.shape, element, "y")])
    plan = block and {"tile_m": block[0], "tile_n": block[1], "swap": False}
    return func.with_attr(PLAN_ATTRIBUTE, plan) if plan else func


def _activated(activation: Callable[[tile.Tile], tile.Tile], value: ir.Expr, dtype: str) -> ir.Expr:
    """What it makes of one element. The tile has others, so that any use of them shows."""
    place = tuple(tirx.Var(name, "int32") for name in "ij")
    rule = "activation must be elementwise; do anything else in a kernel of its own"

    def element(indices: Index) -> ir.Expr:
        if not all(own.same_as(at) for own, at in zip(place, indices, strict=True)):
            raise ScheduleError("it reads another element")
        return value

    try:
        result = converted(activation(tile.Tile((2, 2), str(value.ty), element)), dtype)
        activated = result.element(place[: result.ndim])
    except ScheduleError as error:
        raise ValueError(f"{rule} ({error})") from error
    if not variables(activated).isdisjoint(place):
        raise ValueError(f"{rule} (it depends on the element's place)")
    return activated


def output_size(size: int, taps: int, stride: int, padding: int, dilation: int) -> int:
    return (size + 2 * padding - dilation * (taps - 1) - 1) // stride + 1


def per_axis(given: PerAxis, axes: int) -> list[int]:
    values = [given] * axes if isinstance(given, int) else list(given)
    if len(values) != axes:
        raise ValueError(f"{given} must have a number for each of the {axes} spatial axes")
    return values
