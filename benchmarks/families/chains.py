"""Products that feed reductions or other products, and the reverse, from plain maths in bf16."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from tvm import te, tirx

from tvm_tirx import workloads

from ..cases import Case, kind, normal, weights
from ..contenders import eager, kernel, pytorch
from ..programs import f32, function, linear, placeholders, reduced, rounded

_WINDOW, _CAP = 512, 30.0


def attention_program(batch, heads, length, size, mask):
    """Scores, a softmax and a weighted sum. With `window`, the scores also have a soft cap."""
    q, k, v = placeholders(**dict.fromkeys("QKV", (batch, heads, length, size)))
    rows, square = q.shape[:3], (*q.shape[:3], length)
    dots = reduced(
        te.sum, square, (size,), lambda b, h, i, j, d: f32(q[b, h, i, d]) * f32(k[b, h, j, d])
    )

    def score(b, h, i, j):
        value = dots[b, h, i, j] * size**-0.5
        if mask == "window":
            value = _CAP * te.tanh(dots[b, h, i, j] * (size**-0.5 / _CAP))
        seen = tirx.all(j <= i, j > i - _WINDOW) if mask == "window" else j <= i
        return value if mask == "full" else tirx.if_then_else(seen, value, -math.inf)

    scores = te.compute(square, score, "scores")
    top = reduced(te.max, rows, (length,), lambda *i: scores[i])
    total = reduced(te.sum, rows, (length,), lambda *i: te.exp(scores[i] - top[i[:3]]))
    probs = rounded(square, lambda *i: te.exp(scores[i] - top[i[:3]]) / total[i[:3]], "probs")
    out = reduced(
        te.sum,
        q.shape,
        (length,),
        lambda b, h, i, d, j: f32(probs[b, h, i, j]) * f32(v[b, h, j, d]),
    )
    return function([q, k, v], out)


def _attention(q, k, v, mask):
    scores = q @ k.mT * q.shape[-1] ** -0.5
    i, j = (
        torch.arange(q.shape[2], device=q.device)[:, None],
        torch.arange(q.shape[2], device=q.device),
    )
    if mask == "window":
        scores = (_CAP * torch.tanh(scores / _CAP)).masked_fill(j <= i - _WINDOW, -math.inf)
    return (scores if mask == "full" else scores.masked_fill(j > i, -math.inf)).softmax(-1) @ v


def _draw_attention(draw):
    length, mask = draw.size(256, 8192), draw.choice(["full", "causal", "window"])
    return (
        draw.size(1, 4),
        draw.size(4, max(32 * 1024 // length, 4)),
        length,
        draw.choice([64, 128]),
        mask,
    )


@kind(*[(2, 16, 4096, 128, mask) for mask in ("full", "causal", "window")], draw=_draw_attention)
def attention(batch, heads, length, size, mask):
    """The peer is the tile kernel that an expert would write."""

    def reference(q, k, v):
        return torch.cat(
            [_attention(*(x[:, [h]] for x in (q, k, v)), mask) for h in range(heads)], 1
        )

    inputs = [normal(batch, heads, length, size) for _ in "qkv"]
    ours = {"tvm.compile": kernel(attention_program, batch, heads, length, size, mask)}
    options = {"window": _WINDOW, "soft_cap": _CAP} if mask == "window" else {}
    peers = {"tiles": kernel(partial(workloads.attention, **options), size, mask != "full")}
    return Case(inputs, reference, ours, peers, tolerance=2**-6)


@kind((1, 32, 4096, 128, "full"), (1, 32, 4096, 128, "causal"), draw=_draw_attention)
def attention_beside_pytorch(batch, heads, length, size, mask):
    """The peer is the better of PyTorch's kernels. They take no window, so that is causal."""

    def peer(backend, *inputs):
        with sdpa_kernel(backend):
            return functional.scaled_dot_product_attention(*inputs, is_causal=mask != "full")

    case = attention.make(batch, heads, length, size, "full" if mask == "full" else "causal")
    backends = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention": SDPBackend.FLASH_ATTENTION}
    return replace(case, peers={name: eager(partial(peer, x)) for name, x in backends.items()})


@kind(
    (8192, 32768, 512),
    draw=lambda x: (x.size(256, 16384), x.size(2048, 65536, 8), x.size(64, 1024, 8)),
)
def linear_log_sum_exp(m, n, k):
    def program():
        x, w = placeholders(X=(m, k), W=(n, k))
        logits = linear(x, w)
        top = reduced(te.max, (m,), (n,), lambda i, j: logits[i, j])
        total = reduced(te.sum, (m,), (n,), lambda i, j: te.exp(logits[i, j] - top[i]))
        return te.create_prim_func([x, w, rounded((m,), lambda i: top[i] + te.log(total[i]))])

    def peer(x, w):
        return functional.linear(x, w).logsumexp(1)

    return Case(
        [normal(m, k), weights(n, k)], peer, {"tvm.compile": kernel(program)}, pytorch(peer)
    )


def _least(kept, new):
    """As TVM's tutorials write it."""
    return tuple(tirx.Select(kept[1] <= new[1], *pair) for pair in zip(kept, new, strict=True))


def _none_yet(index, value):
    return tirx.const(-1, index), tirx.max_value(value)


@kind((65536, 64), draw=lambda draw: (draw.size(2048, 131072), draw.size(16, 128, 16)))
def nearest_centroid(m, k, centroids=8192):
    """It gives the least of `norm - 2 * dot`, and where that is. The distance there is checked."""

    def program():
        x, c = placeholders(X=(m, k), C=(centroids, k))
        (norms,), dots = placeholders("float32", norms=(centroids,)), linear(x, c)
        argmin = te.comm_reducer(_least, _none_yet)
        place, least = reduced(
            argmin, (m,), (centroids,), lambda i, j: (j, norms[j] - 2 * dots[i, j])
        )
        return te.create_prim_func([x, c, norms, te.compute((m,), lambda i: least[i]), place])

    def peer(x, c, norms):
        return list((norms - 2 * functional.linear(x, c)).min(1))

    def decode(least, place):
        exact = inputs[2][place] - 2 * (inputs[0].double() * inputs[1][place].double()).sum(1)
        return torch.stack([least.double(), exact])

    def reference(x, c, norms):
        return torch.cat([peer(rows, c, norms)[0] for rows in x.split(8192)]).expand(2, m)

    inputs = [normal(m, k), points := normal(centroids, k), points.float().square().sum(1)]
    peers = {name: replace(x, is_checked=False) for name, x in pytorch(peer).items()}
    return Case(inputs, reference, {"tvm.compile": kernel(program)}, peers, decode=decode)


@kind(
    (4, 6144, 4096), draw=lambda x: (x.size(1, 16), x.size(1024, 16384, 8), x.size(1024, 8192, 8))
)
def norm_linear(m, n, k):
    def program():
        x, gain, w = placeholders(X=(m, k), gain=(k,), W=(n, k))
        squares = reduced(te.sum, (m,), (k,), lambda i, j: f32(x[i, j]) * f32(x[i, j]))
        normed = rounded(
            (m, k),
            lambda i, j: f32(x[i, j]) * te.rsqrt(squares[i] / k + 1e-5) * f32(gain[j]),
            "normed",
        )
        return function([x, gain, w], linear(normed, w))

    def peer(x, gain, w):
        return functional.linear(functional.rms_norm(x, (k,), gain, 1e-5), w)

    inputs = [normal(m, k), normal(k), weights(n, k)]
    return Case(inputs, peer, {"tvm.compile": kernel(program)}, pytorch(peer), tolerance=2**-6)


@kind((8192, 4096, 4096, 16), draw=lambda x: (*x.mnk(most=8192), x.choice([8, 16, 32, 64])))
def low_rank(m, n, k, rank):
    def program():
        x, down, up = placeholders(X=(m, k), A=(rank, k), B=(n, rank))
        middle = linear(x, down)
        return function(
            [x, down, up], linear(rounded((m, rank), lambda *i: middle[i], "middle"), up)
        )

    def peer(x, down, up):
        return functional.linear(functional.linear(x, down), up)

    inputs = [normal(m, k), weights(rank, k), weights(n, rank)]
    return Case(inputs, peer, {"tvm.compile": kernel(program)}, pytorch(peer), tolerance=2**-5)
