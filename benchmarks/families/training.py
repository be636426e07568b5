"""Forward and backward of an MLP or a loss, in bf16. The result and every gradient are checked."""

from functools import partial

import torch
from torch.nn import functional

import tvm_tirx.torch as ops

from ..cases import Case, kind, normal, weights
from ..contenders import eager, torch_compile

_ROUNDINGS = 12  # on the way from an input to a gradient
_MOST_LOGITS = 2**30  # of a drawn case. Eager PyTorch takes 12 bytes for each.
_REFERENCE_TOKENS = 1024


def step(forward, dy, *inputs):
    """The result, and the gradient of each input of floats."""
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    y = forward(*inputs)
    return y.detach(), *torch.autograd.grad(y, [x for x in inputs if x.requires_grad], dy)


def _ways(step, forward, *names):
    steps = (partial(step, f) for f in (forward, torch_compile(forward)))
    return {name: eager(f, _ROUNDINGS) for name, f in zip(names, steps, strict=True)}


def _case(inputs, peer, whole, apart):
    ways = partial(_ways, step)
    contenders = ways(whole, "operators", "operators, compiled")
    contenders |= ways(apart, "two operators", "two operators, compiled")
    return Case(inputs, partial(step, peer), contenders, ways(peer, "eager", "torch.compile"))


def _draw(draw):
    return draw.size(128, 16384), draw.size(256, 4096, 256)


@kind((4096, 4096), (8192, 1024), draw=_draw)
def gated_mlp(tokens, width):
    """Llama's."""

    def peer(x, gate, up, down):
        hidden = functional.silu(functional.linear(x, gate)) * functional.linear(x, up)
        return functional.linear(hidden, down)

    def apart(x, gate, up, down):
        return ops.linear(ops.gated_linear(x, gate, up), down)

    hidden, inputs = width * 7 // 2, [normal(tokens, width), normal(tokens, width)]
    inputs += [weights(hidden, width), weights(hidden, width), weights(width, hidden)]
    return _case(inputs, peer, ops.gated_mlp, apart)


@kind((8192, 768), draw=_draw)
def mlp(tokens, width):
    """GPT-2's."""

    def peer(x, up, down, up_bias, down_bias):
        hidden = functional.gelu(functional.linear(x, up, up_bias), approximate="tanh")
        return functional.linear(hidden, down, down_bias)

    def apart(x, up, down, up_bias, down_bias):
        return ops.linear(ops.linear(x, up, up_bias, "gelu_tanh"), down, down_bias)

    inputs = [normal(tokens, width), normal(tokens, width)]
    inputs += [weights(4 * width, width), weights(width, 4 * width)]
    inputs += [normal(4 * width) / 4, normal(width) / 4]
    return _case(inputs, peer, partial(ops.mlp, activation="gelu_tanh"), apart)


def _draw_loss(draw):
    def size(least, most, multiple):
        """Sizes below the least are drawn again. Only the tests' draws are always that small."""
        sizes = (draw.size(least // 24, most, multiple) for _ in range(100))
        return next((x for x in sizes if x >= least), least // 24)

    classes = size(32000, 152000, draw.choice([1, 128]))
    return size(4096, min(_MOST_LOGITS // classes, 32768), 512), classes, size(768, 4096, 256)


@kind((16384, 50257, 768), (8192, 128256, 2048), (32768, 32000, 4096), draw=_draw_loss)
def linear_cross_entropy(tokens, classes, width):
    """A language model's mean loss."""

    def peer(x, weight, target):
        return functional.cross_entropy(functional.linear(x, weight).float(), target)

    def loss_last(forward, *inputs):
        """The check takes its unit of rounding from the first output."""
        loss, *gradients = step(forward, None, *inputs)
        return *gradients, loss

    def reference(x, weight, target):
        dx, d_weight, loss = [], torch.zeros_like(weight), 0
        for rows, wanted in zip(*(y.split(_REFERENCE_TOKENS) for y in (x, target)), strict=True):
            logits = (rows @ weight.T).requires_grad_()
            part = functional.cross_entropy(logits, wanted, reduction="sum") / tokens
            (dz,) = torch.autograd.grad(part, logits)
            dx.append(dz @ weight)
            d_weight.addmm_(dz.T, rows)
            loss += part.detach()
        return torch.cat(dx), d_weight, loss

    inputs = [normal(tokens, width), weights(classes, width), torch.randint(classes, (tokens,))]
    ours = _ways(loss_last, ops.linear_cross_entropy, "operators", "operators, compiled")
    peers = _ways(loss_last, peer, "eager", "torch.compile")
    return Case(inputs, reference, ours, peers, measures_memory=True)
