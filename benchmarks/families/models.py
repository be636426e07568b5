"""Blocks of well-known models in bf16. Their weights are random, and rotate like any input."""

from functools import partial

import torch
from torch.nn import functional

import tvm_tirx.torch as ops

from ..cases import Case, kind, normal, weights
from ..contenders import operators, pytorch, relax

_HEAD_SIZE = 128
_ROUNDINGS = 12  # A block rounds about this often on the way from an input to an output.


class _PyTorch:
    """PyTorch's counterparts of our operators."""

    @staticmethod
    def linear(x, weight, bias=None, activation=None, residual=None):
        y = functional.linear(x, weight, bias)
        y = getattr(functional, activation)(y) if activation else y
        return y if residual is None else y + residual

    @staticmethod
    def gated_linear(x, gate, up):
        return functional.silu(functional.linear(x, gate)) * functional.linear(x, up)

    @staticmethod
    def attention(q, k, v, is_causal):
        return functional.scaled_dot_product_attention(
            q, k, v, is_causal=is_causal, enable_gqa=True
        )

    @staticmethod
    def convolution(x, weight, bias, stride, padding, activation=None):
        y = functional.conv2d(x, weight, bias, stride, padding)
        return getattr(functional, activation)(y) if activation else y


def _case(block, inputs):
    """`block(library, *inputs)` takes its operators from `library`."""
    peer = partial(block, _PyTorch)
    ours = {**operators(partial(block, ops), _ROUNDINGS), "Relax": relax(peer, _ROUNDINGS)}
    return Case(inputs, peer, ours, pytorch(peer))


def _draw_layer(draw):
    return draw.size(1, 4096), draw.size(512, 4096, 512)


def _heads(x):
    return x.view(1, len(x), -1, _HEAD_SIZE).transpose(1, 2)


def _attended(library, q, k, v):
    return library.attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)[0]


def _mlp(library, x, norm, gate, up, down):
    hidden = library.gated_linear(functional.rms_norm(x, norm.shape, norm, 1e-5), gate, up)
    return library.linear(hidden, down, residual=x)


def _norm(*shape):
    return 1 + normal(*shape) / 8


def _mlp_weights(width):
    hidden = width * 7 // 2
    return [_norm(width), weights(hidden, width), weights(hidden, width), weights(width, hidden)]


@kind((16, 4096), (4096, 4096), draw=_draw_layer)
def llama(tokens, width):
    """At a width of 4096, a layer of Llama 3 8B."""

    def block(library, x, cos, sin, norm, wq, wk, wv, out, *mlp):
        def rotated(x):
            low, high = x.chunk(2, -1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)

        h = functional.rms_norm(x, norm.shape, norm, 1e-5)
        q, k, v = (_heads(library.linear(h, w)) for w in (wq, wk, wv))
        x = library.linear(_attended(library, rotated(q), rotated(k), v), out, residual=x)
        return _mlp(library, x, *mlp)

    angles = torch.arange(tokens)[:, None] * 500_000 ** -torch.linspace(0, 1, _HEAD_SIZE // 2)
    inputs = [normal(tokens, width), angles.cos(), angles.sin(), _norm(width)]
    inputs += [weights(rows, width) for rows in (width, width // 4, width // 4, width)]
    return _case(block, inputs + _mlp_weights(width))


@kind((2048, 2048), draw=_draw_layer)
def gpt2(tokens, width):
    def block(library, x, norms, shifts, qkv, out, up, down, b_qkv, b_out, b_up, b_down):
        h = functional.layer_norm(x, (width,), norms[0], shifts[0])
        heads = _heads(library.linear(h, qkv, b_qkv)).chunk(3, 1)
        x = library.linear(_attended(library, *heads), out, b_out, residual=x)
        h = functional.layer_norm(x, (width,), norms[1], shifts[1])
        return library.linear(library.linear(h, up, b_up, "gelu"), down, b_down, residual=x)

    shapes = (3 * width, width), (width, width), (4 * width, width), (width, 4 * width)
    inputs = [normal(tokens, width), _norm(2, width), normal(2, width) / 4]
    inputs += [weights(*shape) for shape in shapes] + [normal(rows) / 4 for rows, _ in shapes]
    return _case(block, inputs)


@kind(
    (32, 28, 128), draw=lambda draw: (draw.size(1, 64), draw.size(14, 56), draw.size(32, 256, 32))
)
def resnet(images, side, channels):
    """ResNet's basic block where it halves the image, channels first, with its norms folded."""

    def block(library, x, first, second, shortcut, b_first, b_second, b_shortcut):
        h = library.convolution(x, first, b_first, 2, 1, activation="relu")
        h = library.convolution(h, second, b_second, 1, 1)
        return (h + library.convolution(x, shortcut, b_shortcut, 2, 0)).relu()

    shapes = (channels, 3, 3), (2 * channels, 3, 3), (channels, 1, 1)
    inputs = [normal(images, channels, side, side), *(weights(2 * channels, *s) for s in shapes)]
    return _case(block, inputs + [normal(2 * channels) for _ in shapes])
