"""The layers of five networks and their gradients, in bf16, against cuDNN with `benchmark=True`.

`layout` says whether channels come "first" or "last". From loops, every tensor has that layout. The
result of `ops.convolution` always has its channels last.
"""

from functools import partial

import torch
from tvm import te, tirx

import tvm_tirx.torch as ops
from tvm_tirx.torch.convolution import CONVOLUTION_TERM
from tvm_tirx.workloads.convolution import Convolution, Form, output_size

from ..cases import Case, kind, normal, weights
from ..contenders import eager, kernel, pytorch, relax
from ..programs import DTYPE, function

# Each layer is its channels, filters, side, taps, stride, groups and spatial axes.


def _resnet():
    """ResNet-50."""
    yield 3, 64, 224, 7, 2, 1, 2
    for width, side, channels in (64, 56, 64), (128, 28, 256), (256, 14, 512), (512, 7, 1024):
        stride = 1 if width == 64 else 2
        yield channels, width, side * stride, 1, 1, 1, 2
        yield width, width, side * stride, 3, stride, 1, 2
        yield channels, 4 * width, side * stride, 1, stride, 1, 2
        yield width, 4 * width, side, 1, 1, 1, 2
        yield 4 * width, width, side, 1, 1, 1, 2
        yield width, width, side, 3, 1, 1, 2


def _convnext():
    """ConvNeXt-T, with its MLPs as convolutions."""
    for width, side in (96, 56), (192, 28), (384, 14), (768, 7):
        channels, patch = (3, 4) if width == 96 else (width // 2, 2)
        yield channels, width, side * patch, patch, patch, 1, 2
        yield width, width, side, 7, 1, width, 2
        yield width, 4 * width, side, 1, 1, 1, 2
        yield 4 * width, width, side, 1, 1, 1, 2


def _mobilenet():
    """MobileNetV3-Large. A block is its taps, its middle's width, its own, and its stride."""
    yield 3, 16, 224, 3, 2, 1, 2
    channels, side = 16, 112
    for taps, middle, width, stride in (
        *((3, 16, 16, 1), (3, 64, 24, 2), (3, 72, 24, 1), (5, 72, 40, 2), (5, 120, 40, 1)),
        *((3, 240, 80, 2), (3, 200, 80, 1), (3, 184, 80, 1), (3, 480, 112, 1), (3, 672, 112, 1)),
        *((5, 672, 160, 2), (5, 960, 160, 1)),
    ):
        yield channels, middle, side, 1, 1, 1, 2
        yield middle, middle, side, taps, stride, middle, 2
        channels, side = width, side // stride
        yield middle, width, side, 1, 1, 1, 2


def _unet():
    """Stable Diffusion's, on latents of 64 x 64."""
    yield from ((4, 320, 64, 3, 1, 1, 2), (320, 4, 64, 3, 1, 1, 2))
    for width, side, below in (320, 64, 640), (640, 32, 1280), (1280, 16, 1280), (1280, 8, 1280):
        yield width, width, side, 3, 1, 1, 2
        yield width + below, width, side, 3, 1, 1, 2
        yield width + below, width, side, 1, 1, 1, 2
        yield from [(width, width, side, 3, 2, 1, 2)] * (side > 8)


def _volumes():
    """nnU-Net in three dimensions, on patches of 48."""
    for channels, width, side in (1, 32, 48), (32, 64, 24), (64, 128, 12), (128, 256, 6):
        stride = 1 if channels == 1 else 2
        yield channels, width, side * stride, 3, stride, 1, 3
        yield width, width, side, 3, 1, 1, 3
        yield 2 * width, width, side, 3, 1, 1, 3


_NETWORKS = _resnet, _convnext, _mobilenet, _unet, _volumes


def _drawn(networks, draw, least_channels=1):
    layers = (x for x in dict.fromkeys(draw.choice(networks)()) if x[0] >= least_channels)
    layer = draw.among(sorted(layers, key=lambda x: _multiplications(*x)))
    return draw.choice(["first", "last"]), draw.among([1, 64]), *layer


def _multiplications(channels, filters, side, taps, stride, groups, axes):
    return channels * filters // groups * (side // stride * taps) ** axes


def _maths(layout, images, channels, filters, side, taps, stride, groups, axes):
    padding = 0 if taps == stride else (taps - 1) // 2
    size = output_size(side, taps, stride, padding, 1)
    shapes = (images, channels, side), (filters, channels // groups, taps), (images, filters, size)
    forms = (Form([a, b, *[n] * axes], layout == "last") for a, b, n in shapes)
    return Convolution(*forms, [stride] * axes, [padding] * axes, [1] * axes, groups)


def _case(maths, sums, given, made, peer, ours, others=()):
    """`peer` and `ours` take the `given` tensors as PyTorch does, and the loops as they lie."""
    is_last = made.has_channels_last

    def lying(compute):
        if not is_last:
            return compute
        return lambda *inputs: compute(*(x.movedim(-1, 1) for x in inputs)).movedim(1, -1)

    def loops():
        shapes = ([tirx.const(n, "int64") for n in x.stored(x.sizes)] for x in given)
        inputs = [
            te.placeholder(shape, DTYPE, name) for shape, name in zip(shapes, "AB", strict=True)
        ]
        return function(inputs, sums(*inputs))

    inputs = [(weights if x is maths.w else normal)(*x.stored(x.sizes)) for x in given]
    contenders = {"tvm.compile": kernel(loops), "operators": eager(lying(ours))}
    contenders |= {name: make(lying(peer)) for name, make in others}
    return Case(inputs, lying(peer), contenders, pytorch(lying(peer)))


def _options(maths, transposed=False):
    rank = len(maths.stride)
    return maths.stride, maths.padding, maths.dilation, transposed, [0] * rank, maths.groups


def _forward(layout, images, channels, filters, side, taps, stride, groups, axes):
    maths = _maths(layout, images, channels, filters, side, taps, stride, groups, axes)
    ours = partial(ops.convolution, stride=stride, padding=maths.padding, groups=groups)

    def peer(x, w):
        return torch.convolution(x, w, None, *_options(maths))

    others = [("Relax", relax)] * (layout == "first")
    return _case(maths, maths.results, (maths.x, maths.w), maths.y, peer, ours, others)


def _network(network, *layers):
    fixed = ((*way, *x) for x in layers for way in (("last", 64), ("first", 1)))
    return kind(*fixed, draw=partial(_drawn, [network]))(_forward)


resnet = _network(_resnet, (3, 64, 224, 7, 2, 1, 2), (256, 256, 14, 3, 1, 1, 2))
convnext = _network(_convnext, (3, 96, 224, 4, 4, 1, 2), (192, 192, 28, 7, 1, 192, 2))
mobilenet = _network(_mobilenet, (72, 72, 56, 3, 1, 72, 2), (112, 672, 14, 1, 1, 1, 2))
unet = _network(_unet, (640, 640, 32, 3, 1, 1, 2))
volumes = _network(_volumes, (64, 64, 24, 3, 1, 1, 3))


def _gradient(of, maths):
    """`of` is 0 for the images, and 1 for the weights."""
    made, kept = (maths.x, maths.w)[:: -1 if of else 1]
    layouts = {2: torch.channels_last, 3: torch.channels_last_3d} if made.has_channels_last else {}
    layout = layouts.get(len(maths.stride), torch.contiguous_format)

    def peer(other, dy):
        like = torch.empty(made.sizes, dtype=dy.dtype, device=dy.device, memory_format=layout)
        pair, wanted = (like, other)[:: -1 if of else 1], [not of, bool(of), False]
        return torch.ops.aten.convolution_backward(dy, *pair, None, *_options(maths), wanted)[of]

    def ours(other, dy):
        """What the backward pass of `ops.convolution` calls."""
        geometry = maths.stride, maths.padding, maths.dilation, maths.groups
        return CONVOLUTION_TERM(other, dy, of, made.sizes, made.has_channels_last, *geometry)

    return _case(maths, maths.weights if of else maths.images, (kept, maths.y), made, peer, ours)


_TRAINED = ("last", 64, 128, 128, 56, 3, 2, 1, 2), ("first", 64, 384, 384, 14, 7, 1, 384, 2)


@kind(*_TRAINED, draw=partial(_drawn, _NETWORKS, least_channels=5))
def data_gradient(layout, images, channels, filters, side, taps, stride, groups, axes):
    """Of any layer but a network's first."""
    return _gradient(0, _maths(layout, images, channels, filters, side, taps, stride, groups, axes))


@kind(*_TRAINED, draw=partial(_drawn, _NETWORKS))
def weight_gradient(layout, images, channels, filters, side, taps, stride, groups, axes):
    return _gradient(1, _maths(layout, images, channels, filters, side, taps, stride, groups, axes))


def _draw_transposed(draw):
    axes = draw.choice([2, 2, 3])
    width, side = draw.size(32, 512, 32), draw.size(4, 32 // (axes - 1))
    return draw.choice(["first", "last"]), draw.size(1, 32), width, side, draw.choice([2, 4]), axes


@kind(("last", 32, 256, 16, 4, 2), ("first", 2, 128, 12, 2, 3), draw=_draw_transposed)
def transposed(layout, images, channels, side, taps, axes):
    """A decoder's layer, which doubles each side and halves the channels."""
    maths = _maths(layout, images, channels // 2, channels, 2 * side, taps, 2, 1, axes)

    def peer(w, y):
        return torch.convolution(y, w, None, *_options(maths, transposed=True))

    def ours(w, y):
        return ops.convolution(y, w, stride=2, padding=maths.padding, transposed=True)

    return _case(maths, maths.images, (maths.w, maths.y), maths.x, peer, ours)


def _draw_grouped(draw):
    layout, groups = draw.choice(["first", "last"]), draw.size(2, 32, 2)
    return layout, draw.size(1, 64), groups * draw.size(4, 64, 4), draw.size(7, 56), groups


@kind(("last", 64, 256, 14, 32), ("first", 8, 128, 28, 2), draw=_draw_grouped)
def grouped(layout, images, channels, side, groups):
    return _forward(layout, images, channels, channels, side, 3, 1, groups, 2)
