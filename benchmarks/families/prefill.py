"""Attention in bf16 with as many queries as keys, against each SDPA backend and FlexAttention."""

from functools import partial

import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import tvm_tirx.torch as ops
from tvm_tirx import workloads

from ..cases import Case, kind, normal
from ..contenders import Contender, eager, kernel, operators, relax, torch_compile
from .training import step

_BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "FlashAttention": SDPBackend.FLASH_ATTENTION,
    "efficient attention": SDPBackend.EFFICIENT_ATTENTION,
}
TOLERANCE = 2**-5  # The probabilities are rounded to bfloat16.
_ROUNDINGS = 8  # on the way from an input to a gradient
_NARROW_STEPS = {"fwd_BLOCK_N": 64}


def _causal(b, h, i, j):
    return i >= j


def by_heads(q, k, v, score_mod=None, mask_mod=None):
    """The definition, a head at a time. The mods must not depend on the batch."""
    i, j = (torch.arange(x.shape[2], device=q.device) for x in (q, k))

    def one(head):
        key_head, place = head * k.shape[1] // q.shape[1], (0, i.new_tensor(head), i[:, None], j)
        scores = q[:, head] @ k[:, key_head].mT * q.shape[3] ** -0.5
        scores = score_mod(scores, *place) if score_mod else scores
        scores = scores.where(mask_mod(*place), -torch.inf) if mask_mod else scores
        return scores.softmax(-1) @ v[:, key_head]

    return torch.stack([checkpoint(one, x, use_reentrant=False) for x in range(q.shape[1])], 1)


def flex(q, k, v, score_mod=None, mask_mod=None, kernel_options=None):
    """Compiled FlexAttention for such inputs, given its block mask."""
    sizes = None, None, q.shape[2], k.shape[2], q.device
    mask = flex_attention.create_block_mask(mask_mod, *sizes) if mask_mod else None
    function = torch_compile(flex_attention.flex_attention)
    options = {"enable_gqa": True, "kernel_options": kernel_options}
    return partial(function, score_mod=score_mod, block_mask=mask, **options)


def backends(group, causal):
    """Each of SDPA's, as a function of the inputs."""

    def run(backend, *inputs):
        with sdpa_kernel(backend):
            return _sdpa(group, causal, *inputs)

    return {name: partial(run, backend) for name, backend in _BACKENDS.items()}


def _sdpa(group, causal, q, k, v):
    options = {"is_causal": bool(causal), "enable_gqa": group > 1}
    return functional.scaled_dot_product_attention(q, k, v, **options)


def inputs_of(batch, key_heads, group, queries, keys, head_size):
    q = normal(batch, key_heads * group, queries, head_size)
    return [q, *(normal(batch, key_heads, keys, head_size) for _ in "kv")]


def attention_case(batch, key_heads, group, queries, keys, head_size, causal):
    """`group` heads of queries share each head of keys."""
    mask_mod = _causal if causal else None
    ours = {
        "tiles": kernel(workloads.attention, head_size, bool(causal)),
        **operators(lambda q, k, v: ops.attention(q, k, v, bool(causal))),
        "Relax": relax(partial(_sdpa, group, causal)),
    }
    peers = {name: eager(peer) for name, peer in backends(group, causal).items()}
    peers["FlexAttention"] = Contender(partial(flex, mask_mod=mask_mod))
    inputs = inputs_of(batch, key_heads, group, queries, keys, head_size)
    flash = backends(group, causal)["FlashAttention"]
    return Case(
        inputs, partial(by_heads, mask_mod=mask_mod), ours, peers, TOLERANCE, yardstick=flash
    )


def _draw(draw):
    length, head_size = draw.size(128, 16384), draw.choice([64, 128, draw.size(40, 256, 8)])
    heads = draw.size(1, max(8192 // length, 1)), draw.size(2, 8), draw.choice([1, 4])
    return *heads, length, head_size, draw.choice([0, 1])


@kind(
    (2, 32, 1, 8192, 128, 0),
    (2, 8, 4, 2048, 128, 1),
    (2, 32, 1, 8192, 64, 1),
    (64, 12, 1, 197, 64, 0),
    draw=_draw,
)
def attention(batch, key_heads, group, length, head_size, causal):
    return attention_case(batch, key_heads, group, length, length, head_size, causal)


@kind((2, 16, 1, 4096, 128, 1), (4, 16, 1, 2048, 64, 0), draw=_draw)
def backward(batch, key_heads, group, length, head_size, causal):
    """Forward and backward.

    Where one key takes most of a row, the result's rounding is large in its query's gradient.
    """
    inputs = inputs_of(batch, key_heads, group, length, length, head_size)
    attend = partial(ops.attention, is_causal=bool(causal))
    ours = {"operators": eager(partial(step, attend), _ROUNDINGS)}
    peers = {name: eager(partial(step, peer)) for name, peer in backends(group, causal).items()}
    reference = partial(step, partial(by_heads, mask_mod=_causal if causal else None))
    inputs, flash = [normal(*inputs[0].shape), *inputs], backends(group, causal)["FlashAttention"]
    options = {"measures_memory": True, "yardstick": partial(step, flash)}
    return Case(inputs, reference, ours, peers, TOLERANCE, **options)


def _variants(heads, length):
    starts = np.random.default_rng(0).random(length) < 1 / 512
    documents = torch.tensor(starts.cumsum(), dtype=torch.int32)
    slopes = torch.exp2(-8 * (torch.arange(heads) + 1) / heads)
    biases = torch.tensor(np.random.default_rng(0).normal(size=(heads, 257)), dtype=torch.float32)

    def near(b, h, i, j):
        return ((i // 64 - j // 64).abs() <= 6) & ((i % 64 - j % 64).abs() <= 6)

    return {
        "neighbourhood": (None, near),
        "dilated": (None, lambda b, h, i, j: ((i - j).abs() <= 512) & ((i - j) % 2 == 0)),
        "relative_bias": (
            lambda x, b, h, i, j: x + biases[h, (i - j).clamp(-128, 128) + 128],
            None,
        ),
        "window": (None, lambda b, h, i, j: (i >= j) & (i - j < 512)),
        "prefix": (None, lambda b, h, i, j: (i >= j) | (j < length // 4)),
        "documents": (None, lambda b, h, i, j: (documents[i] == documents[j]) & (i >= j)),
        "alibi": (lambda x, b, h, i, j: x + slopes[h] * (j - i), _causal),
        "soft_cap": (lambda x, b, h, i, j: 30 * torch.tanh(x / 30), _causal),
    }


def _mods(heads, length, name):
    return dict(zip(("score_mod", "mask_mod"), _variants(heads, length)[name], strict=True))


def _flex_variant(mods, name, head_size):
    """Its own tiles for heads of 64 leave no shared memory for a table's values."""
    options = _NARROW_STEPS if (name, head_size) == ("relative_bias", 64) else None
    return partial(flex, **mods, kernel_options=options)


def _draw_variant(draw):
    sizes = draw.size(1, 4), draw.size(8, 32), draw.size(512, 8192), draw.choice([64, 128])
    return *sizes, draw.choice(list(_variants(1, 1)))


@kind(*((2, 16, 4096, 128, name) for name in _variants(1, 1)), draw=_draw_variant)
def variant(batch, heads, length, head_size, name):
    """With a `score_mod` and a `mask_mod`. We look at the mask in each call, and the peer once."""
    mods = _mods(heads, length, name)
    ours = {"operators": eager(partial(ops.attention, **mods))}
    peers = {"FlexAttention": Contender(_flex_variant(mods, name, head_size))}
    inputs = inputs_of(batch, heads, 1, length, length, head_size)
    return Case(inputs, partial(by_heads, **mods), ours, peers, TOLERANCE)


@kind(*((2, 16, 4096, 128, name) for name in _variants(1, 1)), draw=_draw_variant)
def variant_backward(batch, heads, length, head_size, name):
    """Forward and backward."""
    mods = _mods(heads, length, name)
    ours = {"operators": eager(partial(step, partial(ops.attention, **mods)), _ROUNDINGS)}
    peer = _flex_variant(mods, name, head_size)
    peers = {"FlexAttention": Contender(lambda _, *inputs: partial(step, peer(*inputs)))}
    inputs = inputs_of(batch, heads, 1, length, length, head_size)
    reference = partial(step, partial(by_heads, **mods))
    inputs = [normal(*inputs[0].shape), *inputs]
    theirs = partial(step, peer(*inputs[1:])) if inputs[0].is_cuda else None
    return Case(inputs, reference, ours, peers, TOLERANCE, yardstick=theirs)
