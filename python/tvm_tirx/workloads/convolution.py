"""Convolution as a product whose rows are output pixels, and whose depth is taps and channels."""

from collections.abc import Callable, Sequence
from math import prod

from tvm import tirx
from tvm.script import tirx as T

from .. import tile
from ..tile_ir.copies import digits

type PerAxis = int | Sequence[int]
type Epilogue = Callable[[tile.Tile, tirx.Var], tile.Tile]  # of a tile and its first filter

_CHANNELS = 64  # of one step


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
    channels). `block` is the pixels and the filters of one tile.
    """
    (images, *sizes, channels), (filters, *taps, depth) = input_shape, weight_shape
    strides, pads, gaps = (_per_axis(given, len(sizes)) for given in (stride, padding, dilation))
    if len(taps) != len(sizes) or depth != channels:
        raise ValueError(f"weights of {weight_shape} do not go with an input of {input_shape}")
    if min(strides + gaps, default=1) < 1:
        raise ValueError(f"stride {stride} and dilation {dilation} must be at least 1")
    lower = [-pad for pad in pads]
    upper = [pad - (count - 1) * gap for pad, count, gap in zip(pads, taps, gaps, strict=True)]
    reach = zip(sizes, lower, upper, strides, strict=True)
    outputs = [(size + high - low - 1) // step + 1 for size, low, high, step in reach]
    if min(outputs, default=0) < 1:
        raise ValueError(
            f"a filter of {taps} dilated by {gaps} does not fit in {sizes} padded by {pads}"
        )
    pixels, blocks = images * prod(outputs), -(-channels // _CHANNELS)
    # K is short, so a tile is small enough for one consumer, whose epilogue another can hide.
    rows, columns = block or (128, -(-filters // -(-filters // 128) // 16) * 16)
    output_shape = images, *outputs, filters

    @T.inline
    def convolve(x: tirx.Buffer, w: tirx.Buffer, y: tirx.Buffer, finish: Epilogue) -> None:
        by_tap = T.decl_buffer((filters, prod(taps), channels), dtype, data=w.data)
        by_pixel = T.decl_buffer((pixels, filters), dtype, data=y.data)
        windows = tile.im2col_descriptor(
            x, (rows, _CHANNELS), lower_corner=lower, upper_corner=upper, element_strides=strides
        )
        for m in T.parallel(T.ceildiv(pixels, rows)):
            for n in T.parallel(T.ceildiv(filters, columns)):
                first = n * columns
                total = tile.zeros((rows, columns), "float32")
                for step in range(prod(taps) * blocks):
                    tap, channel = step // blocks, step % blocks * _CHANNELS
                    patch = windows.load(m * rows, channel, _offsets(tap, taps, gaps))
                    weights = tile.load(by_tap, [first, tap, channel], (columns, 1, _CHANNELS))
                    total += tile.dot(patch, weights.reshape(columns, _CHANNELS).T)
                tile.store(by_pixel, [m * rows, first], activation(finish(total, first)))

    @T.prim_func
    def plain(
        x: T.Buffer(input_shape, dtype),
        w: T.Buffer(weight_shape, dtype),
        y: T.Buffer(output_shape, dtype),
    ) -> None:
        convolve(x, w, y, lambda total, _: total)

    @T.prim_func
    def biased(
        x: T.Buffer(input_shape, dtype),
        w: T.Buffer(weight_shape, dtype),
        bias: T.Buffer((filters,), dtype),
        y: T.Buffer(output_shape, dtype),
    ) -> None:
        convolve(x, w, y, lambda total, at: total + tile.load(bias, [at], (columns,))[None, :])

    return (biased if bias else plain).with_attr("global_symbol", "main")


def _per_axis(given: PerAxis, axes: int) -> list[int]:
    values = [given] * axes if isinstance(given, int) else list(given)
    if len(values) != axes:
        raise ValueError(f"{given} must have a number for each of the {axes} spatial axes")
    return values


def _offsets(tap: tirx.Var, taps: list[int], gaps: list[int]) -> list[tirx.Var]:
    return [place * gap for place, gap in zip(digits(tap, taps), gaps, strict=True)]
