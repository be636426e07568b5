"""The tile kernels of `examples`, in bf16, against tuned Triton kernels and `torch.compile`.

`formats` has block-scaled ones.
"""

import math
from dataclasses import replace

import torch
from examples import cumsum as cumsum_example
from examples import dropout as dropout_example
from examples import embedding_backward as embedding_example
from examples import layer_norm as layer_norm_example
from examples import linear_cross_entropy as loss_example
from examples import paged_decode as decode_example
from examples import rope as rope_example
from examples import router as router_example
from examples import softmax as softmax_example
from examples import vector_add as add_example
from torch.nn import functional
from tvm.script import tirx as T

from tvm_tirx import tile

from ..cases import Case, kind, normal, weights
from ..contenders import compiled, device_copy, kernel, kernels, pytorch
from ..programs import DTYPE
from . import triton_peers

_FEWEST, _MOST = 2**15, 2**27  # elements of a drawn tensor


def _matrix(draw, widest=262_144):
    """Rows and columns. A quarter of the widths are any number, and a quarter powers of two."""
    multiple = draw.choice([1, 8, 64, None])
    columns = draw.size(64, widest, multiple or 1)
    columns = columns if multiple else 2 ** round(math.log2(columns))
    return max(draw.size(_FEWEST, _MOST) // columns, 1), columns


def _case(inputs, function, ours, triton, moved_bytes=0, reference=None):
    """A case that moves `moved_bytes`, and does little else, is also set beside a copy.

    It has a `reference` of its own where PyTorch's result would fail the check.
    """
    pytorch_peer = replace(compiled(function), is_checked=reference is None)
    peers = {"Triton": triton, "torch.compile": pytorch_peer}
    peers |= device_copy(moved_bytes) if moved_bytes else {}
    return Case(inputs, reference or function, {"tiles": ours}, peers)


def _matmul(M, N, K):
    @T.prim_func
    def main(A: T.Buffer((M, K), DTYPE), B: T.Buffer((N, K), DTYPE), C: T.Buffer((M, N), DTYPE)):
        for m in T.parallel(T.ceildiv(M, 128)):
            for n in T.parallel(T.ceildiv(N, 256)):
                total = tile.zeros((128, 256), "float32")
                for k in range(T.ceildiv(K, 64)):
                    a = tile.load(A, [m * 128, k * 64], (128, 64))
                    b = tile.load(B, [n * 256, k * 64], (256, 64))
                    total += tile.dot(a, b.T)
                tile.store(C, [m * 128, n * 256], total)

    return main


@kind((4096, 4096, 4096), draw=lambda draw: tuple(draw.size(512, 8192, 8) for _ in "mnk"))
def matmul(m, n, k):
    inputs, ours = [normal(m, k), normal(n, k)], {"tiles": kernel(_matmul, m, n, k)}
    return Case(inputs, functional.linear, ours, pytorch(functional.linear))


_vector = kind((2**26,), draw=lambda draw: (draw.size(_FEWEST, _MOST, draw.choice([1, 1024])),))


@_vector
def vector_add(n):
    ours = kernel(add_example.vector_add, n, DTYPE)
    return _case([normal(n), normal(n)], torch.add, ours, triton_peers.vector_add(), 6 * n)


def _philox(seed, count):
    """The uniform numbers of Philox4x32-10 (Salmon et al., SC 2011), from its first words."""
    low, (a, b, c, d) = 2**32 - 1, (torch.arange(count, device=seed.device), 0, 0, 0)
    keys = seed & low, seed >> 32
    for _ in range(10):
        left, right = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (right >> 32 ^ b ^ keys[0]) & low, right & low, left >> 32 ^ d, left & low
        c, keys = (c ^ keys[1]) & low, (keys[0] + 0x9E3779B9, keys[1] + 0xBB67AE85)
    return torch.minimum(a, low - a).float() * 4.6566127342e-10


@_vector
def dropout(n, p=0.25):
    def reference(x, seed):
        return torch.where(_philox(seed, n) > p, x / (1 - p), 0)

    ours, inputs = kernel(dropout_example.dropout, n, p, DTYPE), [normal(n), torch.tensor([2024])]
    return _case(
        inputs,
        lambda x, _: functional.dropout(x, p),
        ours,
        triton_peers.dropout(p),
        4 * n,
        reference,
    )


@kind((16384, 4096), draw=_matrix)
def cumsum(m, n):
    ours = kernel(cumsum_example.cumsum, m, n, DTYPE)
    return _case([normal(m, n)], lambda x: x.cumsum(1), ours, triton_peers.cumsum(n), 4 * m * n)


@kind(
    (16384, 128, 8),
    draw=lambda draw: (
        draw.size(16, 65536),
        draw.choice([16, 64, 128, 256]),
        draw.choice([2, 4, 8]),
    ),
)
def router(tokens, experts, k):
    def peer(logits):
        best, chosen = logits.topk(k)
        return best.softmax(-1), chosen.int()

    def reference(logits):
        weights, chosen = peer(logits)
        return weights, chosen.double()

    # No two of a row are equal, since either order would then be right.
    logits = torch.rand(tokens, experts).argsort() * (8 / experts) - 4
    logits += torch.rand(tokens, experts) * (4 / experts)
    ours, triton = (
        kernel(router_example.router, tokens, experts, k),
        triton_peers.router(experts, k),
    )
    case = _case([logits], peer, ours, triton)
    return replace(case, reference=reference)


def _softmax(make, m, n):
    ours, peer = kernel(make, m, n, DTYPE), triton_peers.softmax(n)
    return _case([normal(m, n)], lambda x: x.softmax(-1), ours, peer, 4 * m * n)


@kind((16384, 4096), (2**20, 64), (256, 262_144), draw=_matrix)
def softmax(m, n):
    return _softmax(softmax_example.softmax, m, n)


@kind((4096, 16384), (64, 32000), draw=_matrix)
def online_softmax(m, n):
    return _softmax(softmax_example.online_softmax, m, n)


def _layer_norm(x, w, b):
    wide = x if x.dtype == torch.float64 else x.float()
    y, mean, rstd = torch.native_layer_norm(wide, w.shape, w.to(wide), b.to(wide), 1e-5)
    return y.to(x.dtype), mean[:, 0], rstd[:, 0]


@kind((16384, 4096), draw=_matrix)
def layer_norm(m, n):
    inputs = [normal(m, n) + 1, normal(n), normal(n)]
    ours = kernel(layer_norm_example.layer_norm, m, n, DTYPE)
    return _case(inputs, _layer_norm, ours, triton_peers.layer_norm(n), 4 * m * n)


@kind((16384, 4096), draw=lambda draw: _matrix(draw, 16384))
def layer_norm_backward(m, n):
    def peer(dy, x, w, mean, rstd):
        normal, dy = (x - mean[:, None]) * rstd[:, None], dy.to(mean.dtype)
        along = (dy * w * normal).mean(1, keepdim=True) * normal + (dy * w).mean(1, keepdim=True)
        sums = torch.stack([(dy * normal).sum(0), dy.sum(0)])
        return ((dy * w - along) * rstd[:, None]).to(x.dtype), sums.to(x.dtype)

    def run(backward, add_shares, *inputs):
        dx, shares = backward(*inputs)
        return dx, *add_shares(shares)

    x, w = normal(m, n), normal(n)
    inputs = [normal(m, n), x, w, *(y.contiguous() for y in _layer_norm(x, w, w)[1:])]
    ours = kernels(run, lambda: layer_norm_example.layer_norm_backward(m, n, DTYPE))
    return _case(inputs, peer, ours, triton_peers.layer_norm_backward(n), 6 * m * n)


@kind(
    (8192, 32, 128),
    draw=lambda draw: (draw.size(16, 16384), draw.size(2, 64, 2), draw.choice([64, 128, 256])),
)
def rope(tokens, heads, size):
    def peer(x, cos, sin):
        (first, second), cos, sin = x.chunk(2, -1), cos[:, None], sin[:, None]
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)

    x, angles = normal(tokens, heads, size), 100 * normal(tokens, size // 2, dtype="float32")
    ours, moved = kernel(rope_example.rope, *x.shape, DTYPE), 2 * (x.nbytes + angles.nbytes)
    return _case([x, angles.cos(), angles.sin()], peer, ours, triton_peers.rope(), moved)


@kind(
    (16384, 32000, 1024),
    draw=lambda draw: (draw.size(64, 32768), draw.size(256, 50257), draw.size(64, 2048, 64)),
)
def embedding_backward(tokens, vocabulary, width):
    def peer(dy, ids):
        total = dy.new_zeros(vocabulary, width, dtype=torch.promote_types(dy.dtype, torch.float32))
        return total.index_add_(0, ids, dy.to(total.dtype))

    def run(add_rows, dy, ids):
        add_rows(dy, ids, total := dy.new_zeros(vocabulary, width, dtype=torch.float32))
        return total

    inputs = [normal(tokens, width), torch.randint(vocabulary, (tokens,), dtype=torch.int32)]
    make = embedding_example.embedding_backward
    ours = kernels(run, lambda: [make(tokens, vocabulary, width, DTYPE)])
    return _case(inputs, peer, ours, triton_peers.embedding_backward(vocabulary))


def _decode(draw):
    sizes = draw.size(4, 128), draw.size(2, 8, 2), draw.choice([1, 4, 4, 8])
    return *sizes, draw.choice([64, 128]), draw.size(128, 4096, 64)


@kind((64, 8, 4, 128, 2048), draw=_decode)
def paged_decode(batch, heads, group, size, longest, page=64):
    """The lengths are from half of `longest` up to it."""

    def peer(q, k, v, table, lengths):
        keys, values = (x[table].transpose(1, 2).flatten(2, 3) for x in (k, v))
        is_key = torch.arange(longest, device=q.device) < lengths[:, None, None, None]
        return functional.scaled_dot_product_attention(q, keys, values, is_key)

    pages = batch * (most := longest // page)
    table = torch.randperm(pages, dtype=torch.int32).view(batch, most)
    lengths = torch.randint(longest // 2, longest + 1, (batch,), dtype=torch.int32)
    k, v = (normal(pages, heads, page, size) for _ in "kv")
    ours = kernel(decode_example.paged_decode, batch, heads, group, size, pages, page, most, DTYPE)
    inputs = [normal(batch, heads, group, size), k, v, table, lengths]
    return _case(inputs, peer, replace(ours, roundings=2), triton_peers.paged_decode())


def _loss(draw):
    return (
        draw.size(128, 8192),
        draw.size(1000, 65536, draw.choice([1, 64])),
        draw.size(256, 4096, 64),
    )


@kind((4096, 50257, 768), draw=_loss)
def linear_cross_entropy(m, n, k):
    def peer(x, w, target):
        logits = functional.linear(x, w).to(torch.promote_types(x.dtype, torch.float32))
        return functional.cross_entropy(logits, target.long(), reduction="none")

    def run(summarise, join, *inputs):
        return join(*summarise(*inputs))

    inputs = [normal(m, k), weights(n, k), torch.randint(n, (m,), dtype=torch.int32)]
    ours = kernels(run, lambda: loss_example.linear_cross_entropy(m, n, k, DTYPE))
    # PyTorch rounds the logits to bf16, which the check of a float32 result does not allow for.
    return _case(inputs, peer, ours, triton_peers.linear_cross_entropy(), reference=peer)
