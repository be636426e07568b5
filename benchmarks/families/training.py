"""An MLP's forward and backward, in bf16. The result and every gradient are checked."""

from functools import partial

import torch
from torch.nn import functional

import tvm_tirx.torch as ops

from ..cases import Case, kind, normal, weights
from ..contenders import eager, torch_compile

_ROUNDINGS = 12  # on the way from an input to a gradient


def step(forward, dy, *inputs):
    """The result, and the gradient of each input of floats."""
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    y = forward(*inputs)
    return y.detach(), *torch.autograd.grad(y, [x for x in inputs if x.requires_grad], dy)


def _case(inputs, peer, whole, apart):
    def ways(forward, *names):
        steps = (partial(step, f) for f in (forward, torch_compile(forward)))
        return {name: eager(f, _ROUNDINGS) for name, f in zip(names, steps, strict=True)}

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
