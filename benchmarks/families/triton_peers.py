"""The Triton kernels that `tiles` is measured against, each tuned over a few configurations.

Sizes are compile-time constants, as they are for ours and for `torch.compile`.
"""

from contextlib import suppress
from functools import partial
from itertools import product

import torch
import triton
import triton.language as tl
from triton import cdiv, next_power_of_2
from triton.runtime.errors import OutOfResources
from triton.testing import do_bench

from ..contenders import Contender

_WIDEST_TILE = 32768
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


def _tuned(run, space):
    """The quickest `run(*inputs, **constants)`. Triton's interpreter takes the first."""

    def build(*inputs):
        calls, times = [partial(run, **constants) for constants in space], {}
        if not inputs[0].is_cuda:
            return calls[0]
        for call in calls:
            with suppress(OutOfResources):
                times[call] = do_bench(partial(call, *inputs), 2, 8, return_mode="median")
        return min(times, key=times.get)

    return Contender(build, tunes=True)


def _space(**choices):
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]


def _tiles(width):
    """Tiles of rows so wide, with 8 to 64 elements a thread."""
    block = next_power_of_2(width)
    return [
        {"ROWS": rows, "BLOCK": block, "num_warps": warps}
        for rows in sorted({max(size // block, 1) for size in (1024, 4096)})
        for warps in sorted({min(max(rows * block // (32 * n), 1), 32) for n in (8, 16, 32, 64)})
    ]


def _row_space(width):
    """Whole rows where they fit a tile, and blocks of long ones."""
    blocks = [{"ROWS": 1, "BLOCK": n, "num_warps": min(n // 256, 32)} for n in (4096, 16384)]
    whole = _tiles(width) if width <= _WIDEST_TILE else []
    return whole + [x for x in blocks if x["BLOCK"] < width]


@triton.jit
def _block(M: tl.constexpr, N: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, m, n):
    """The offsets of a block of a matrix, and which of them are inside it."""
    rows, columns = m * ROWS + tl.arange(0, ROWS)[:, None], n + tl.arange(0, BLOCK)[None, :]
    return rows * N + columns, (rows < M) & (columns < N)


@triton.jit
def _add(X, Y, Z, N: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Z + at, tl.load(X + at, at < N) + tl.load(Y + at, at < N), at < N)


def vector_add():
    def run(x, y, **c):
        _add[(cdiv(len(x), c["BLOCK"]),)](x, y, z := torch.empty_like(x), len(x), **c)
        return z

    return _tuned(run, _space(BLOCK=[1024, 4096], num_warps=[4, 8]))


@triton.jit
def _dropout(X, Seed, Y, P: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + at, at < N).to(tl.float32)
    tl.store(Y + at, tl.where(tl.rand(tl.load(Seed), at) > P, x * (1 / (1 - P)), 0), at < N)


def dropout(p):
    def run(x, seed, **c):
        _dropout[(cdiv(len(x), c["BLOCK"]),)](x, seed, y := torch.empty_like(x), p, len(x), **c)
        return y

    return _tuned(run, _space(BLOCK=[1024, 4096], num_warps=[4, 8]))


@triton.jit
def _cumsum(X, Y, M: tl.constexpr, N: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    before = tl.zeros((ROWS, 1), tl.float32)
    for n in range(0, N, BLOCK):
        at, inside = _block(M, N, ROWS, BLOCK, tl.program_id(0), n)
        x = tl.load(X + at, inside, 0).to(tl.float32)
        tl.store(Y + at, before + tl.cumsum(x, 1), inside)
        before += tl.sum(x, 1)[:, None]


def cumsum(width):
    def run(x, **c):
        _cumsum[(cdiv(len(x), c["ROWS"]),)](x, y := torch.empty_like(x), *x.shape, **c)
        return y

    return _tuned(run, _row_space(width))


@triton.jit
def _router(
    Logits, Weights, Chosen,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    at, inside = _block(M, N, ROWS, BLOCK, tl.program_id(0), 0)
    logits = tl.load(Logits + at, inside, -float("inf"))
    best, chosen = tl.zeros((ROWS, K), tl.float32), tl.zeros((ROWS, K), tl.int32)
    for k in tl.static_range(K):
        value, place = tl.max(logits, 1, return_indices=True)
        logits = tl.where(tl.arange(0, BLOCK)[None, :] == place[:, None], -float("inf"), logits)
        best = tl.where(tl.arange(0, K)[None, :] == k, value[:, None], best)
        chosen = tl.where(tl.arange(0, K)[None, :] == k, place[:, None], chosen)
    at, inside = _block(M, K, ROWS, K, tl.program_id(0), 0)
    probs = tl.exp(best - tl.max(best, 1)[:, None])
    tl.store(Weights + at, probs / tl.sum(probs, 1)[:, None], inside)
    tl.store(Chosen + at, chosen, inside)


def router(experts, k):
    def run(x, **c):
        weights, chosen = _floats(x, len(x), k), x.new_empty(len(x), k, dtype=torch.int32)
        _router[(cdiv(len(x), c["ROWS"]),)](x, weights, chosen, *x.shape, k, **c)
        return weights, chosen

    return _tuned(run, _tiles(experts))


@triton.jit
def _softmax(X, Y, M: tl.constexpr, N: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    m = tl.program_id(0)
    if BLOCK >= N:
        at, inside = _block(M, N, ROWS, BLOCK, m, 0)
        x = tl.load(X + at, inside, -float("inf")).to(tl.float32)
        probs = tl.exp(x - tl.max(x, 1)[:, None])
        tl.store(Y + at, probs / tl.sum(probs, 1)[:, None], inside)
    else:
        row_max, row_sum = tl.full((ROWS,), _LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)
        for n in range(0, N, BLOCK):
            at, inside = _block(M, N, ROWS, BLOCK, m, n)
            x = tl.load(X + at, inside, -float("inf")).to(tl.float32)
            new_max = tl.maximum(row_max, tl.max(x, 1))
            row_sum = row_sum * tl.exp(row_max - new_max) + tl.sum(tl.exp(x - new_max[:, None]), 1)
            row_max = new_max
        for n in range(0, N, BLOCK):
            at, inside = _block(M, N, ROWS, BLOCK, m, n)
            x = tl.load(X + at, inside).to(tl.float32)
            tl.store(Y + at, tl.exp(x - row_max[:, None]) / row_sum[:, None], inside)


def softmax(width):
    def run(x, **c):
        _softmax[(cdiv(len(x), c["ROWS"]),)](x, y := torch.empty_like(x), *x.shape, **c)
        return y

    return _tuned(run, _row_space(width))


@triton.jit
def _affine(x, W, B, n, N: tl.constexpr, BLOCK: tl.constexpr):
    at = n + tl.arange(0, BLOCK)[None, :]
    return x * tl.load(W + at, at < N).to(tl.float32) + tl.load(B + at, at < N).to(tl.float32)


@triton.jit
def _layer_norm(
    X, W, B, Y, Mean, Rstd,
    M: tl.constexpr, N: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    m = tl.program_id(0)
    if BLOCK >= N:
        at, inside = _block(M, N, ROWS, BLOCK, m, 0)
        x = tl.load(X + at, inside, 0).to(tl.float32)
        mean = tl.sum(x, 1) / N
        x = tl.where(inside, x - mean[:, None], 0)
        rstd = tl.rsqrt(tl.sum(x * x, 1) / N + 1e-5)
        tl.store(Y + at, _affine(x * rstd[:, None], W, B, 0, N, BLOCK), inside)
    else:
        total, squares = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
        for n in range(0, N, BLOCK):
            at, inside = _block(M, N, ROWS, BLOCK, m, n)
            x = tl.load(X + at, inside, 0).to(tl.float32)
            total, squares = total + x, squares + x * x
        mean = tl.sum(total, 1) / N
        rstd = tl.rsqrt(tl.sum(squares, 1) / N - mean * mean + 1e-5)
        for n in range(0, N, BLOCK):
            at, inside = _block(M, N, ROWS, BLOCK, m, n)
            x = (tl.load(X + at, inside).to(tl.float32) - mean[:, None]) * rstd[:, None]
            tl.store(Y + at, _affine(x, W, B, n, N, BLOCK), inside)
    rows = m * ROWS + tl.arange(0, ROWS)
    tl.store(Mean + rows, mean, rows < M)
    tl.store(Rstd + rows, rstd, rows < M)


def layer_norm(width):
    def run(x, w, b, **c):
        outputs = torch.empty_like(x), *(_floats(x, len(x)) for _ in "mr")
        _layer_norm[(cdiv(len(x), c["ROWS"]),)](x, w, b, *outputs, *x.shape, **c)
        return outputs

    return _tuned(run, _row_space(width))


@triton.jit
def _layer_norm_backward(
    DY, X, W, Mean, Rstd, DX, Shares,
    M: tl.constexpr, N: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    share, shares, columns = tl.program_id(0), tl.num_programs(0), tl.arange(0, BLOCK)
    w = tl.load(W + columns, columns < N, 0).to(tl.float32)[None, :]
    dw, db = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    for m in range(share, tl.cdiv(M, ROWS), shares):
        at, inside = _block(M, N, ROWS, BLOCK, m, 0)
        rows = m * ROWS + tl.arange(0, ROWS)[:, None]
        dy, rstd = tl.load(DY + at, inside, 0).to(tl.float32), tl.load(Rstd + rows, rows < M, 0)
        x = (tl.load(X + at, inside, 0).to(tl.float32) - tl.load(Mean + rows, rows < M, 0)) * rstd
        along = x * tl.sum(dy * w * x, 1)[:, None] + tl.sum(dy * w, 1)[:, None]
        tl.store(DX + at, (dy * w - along / N) * rstd, inside)
        dw, db = dw + dy * x, db + dy
    tl.store(Shares + share * N + columns, tl.sum(dw, 0), columns < N)
    tl.store(Shares + (shares + share) * N + columns, tl.sum(db, 0), columns < N)


@triton.jit
def _add_shares(Shares, Out, SHARES: tl.constexpr, N: tl.constexpr, ROWS: tl.constexpr):
    which, n = tl.program_id(1), tl.program_id(0) * 32
    at, inside = _block(SHARES, N, ROWS, 32, 0, n)
    total = tl.sum(tl.load(Shares + which * SHARES * N + at, inside, 0), 0)
    tl.store(Out + which * N + n + tl.arange(0, 32), total, n + tl.arange(0, 32) < N)


def layer_norm_backward(width):
    def run(dy, x, w, mean, rstd, most, **c):
        count = min(cdiv(len(x), c["ROWS"]), most)
        dx, shares, sums = torch.empty_like(x), _floats(x, 2, count, width), x.new_empty(2, width)
        _layer_norm_backward[(count,)](dy, x, w, mean, rstd, dx, shares, *x.shape, **c)
        _add_shares[cdiv(width, 32), 2](shares, sums, count, width, next_power_of_2(count))
        return dx, sums

    return _tuned(run, [c | {"most": most} for c in _tiles(width) for most in (132, 264, 528)])


@triton.jit
def _rope(
    X, Cos, Sin, Y, M: tl.constexpr, HEADS: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr
):
    rows, columns = (
        tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None],
        tl.arange(0, HALF)[None, :],
    )
    at, angle, inside = rows * 2 * HALF + columns, rows // HEADS * HALF + columns, rows < M
    cos, sin = tl.load(Cos + angle, inside), tl.load(Sin + angle, inside)
    first, second = tl.load(X + at, inside), tl.load(X + at + HALF, inside)
    tl.store(Y + at, first * cos - second * sin, inside)
    tl.store(Y + at + HALF, second * cos + first * sin, inside)


def rope():
    def run(x, cos, sin, **c):
        (tokens, heads, size), y = x.shape, torch.empty_like(x)
        grid = (cdiv(tokens * heads, c["ROWS"]),)
        _rope[grid](x, cos, sin, y, tokens * heads, heads, size // 2, **c)
        return y

    return _tuned(run, _space(ROWS=[16, 64], num_warps=[4, 8]))


@triton.jit
def _add_rows(
    DY, Ids, DW, M: tl.constexpr, N: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    m, n = tl.program_id(0), tl.program_id(1) * BLOCK
    at, inside = _block(M, N, ROWS, BLOCK, m, n)
    rows = m * ROWS + tl.arange(0, ROWS)[:, None]
    there = tl.load(Ids + rows, rows < M) * N + n + tl.arange(0, BLOCK)[None, :]
    tl.atomic_add(DW + there, tl.load(DY + at, inside).to(tl.float32), inside, sem="relaxed")


def embedding_backward(vocabulary):
    def run(dy, ids, **c):
        (m, n), total = dy.shape, _floats(dy, vocabulary, dy.shape[1]).zero_()
        _add_rows[cdiv(m, c["ROWS"]), cdiv(n, c["BLOCK"])](dy, ids, total, m, n, **c)
        return total

    return _tuned(run, _space(ROWS=[2, 8], BLOCK=[64, 512]))


@triton.jit
def _paged_decode(
    Q, K, V, Table, Lengths, Out,
    GROUP: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, MOST: tl.constexpr,
):  # fmt: skip
    b, h, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    own, inside = _block(GROUP, SIZE, 16, SIZE, 0, 0)
    own += (b * heads + h) * GROUP * SIZE
    q, length = tl.load(Q + own, inside, 0), tl.load(Lengths + b)
    row_max, row_sum = tl.full((16,), _LOWEST, tl.float32), tl.zeros((16,), tl.float32)
    total, within = tl.zeros((16, SIZE), tl.float32), _block(PAGE, SIZE, PAGE, SIZE, 0, 0)[0]
    for n in range(tl.cdiv(length, PAGE)):
        at = (tl.load(Table + b * MOST + n) * heads + h) * PAGE * SIZE + within
        scores = tl.dot(q, tl.load(K + at).T) * (1.4426950408889634 / SIZE**0.5)
        scores = tl.where(n * PAGE + tl.arange(0, PAGE)[None, :] < length, scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        probs, correction = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * correction + tl.sum(probs, 1)
        total = tl.dot(probs.to(q.dtype), tl.load(V + at), total * correction[:, None])
    tl.store(Out + own, total / row_sum[:, None], inside)


def paged_decode():
    def run(q, k, v, table, lengths, **c):
        out, sizes = torch.empty_like(q), (*q.shape[2:], k.shape[2], table.shape[1])
        _paged_decode[q.shape[:2]](q, k, v, table, lengths, out, *sizes, **c)
        return out

    return _tuned(run, _space(num_warps=[2, 4], num_stages=[3, 5]))


@triton.jit
def _summarise(
    X, W, Target, Sums, Picked,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    m, n = tl.program_id(0), tl.program_id(1)
    logits = tl.zeros((128, BLOCK), tl.float32)
    for k in range(0, K, 64):
        x_at, in_x = _block(M, K, 128, 64, m, k)
        w_at, in_w = _block(N, K, BLOCK, 64, n, k)
        logits = tl.dot(tl.load(X + x_at, in_x, 0), tl.load(W + w_at, in_w, 0).T, logits)
    rows, columns = m * 128 + tl.arange(0, 128), n * BLOCK + tl.arange(0, BLOCK)[None, :]
    target = tl.load(Target + rows, rows < M, -1)
    picked = tl.sum(tl.where(columns == target[:, None], logits, 0), 1)
    tl.store(Picked + rows, picked, (rows < M) & (target // BLOCK == n))
    sums = _log_sum_exp(tl.where(columns < N, logits, -float("inf")))
    tl.store(Sums + rows * tl.num_programs(1) + n, sums, rows < M)


@triton.jit
def _log_sum_exp(x):
    row_max = tl.max(x, 1)
    return row_max + tl.log(tl.sum(tl.exp(x - row_max[:, None]), 1))


@triton.jit
def _join(Sums, Picked, Loss, M: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr):
    at, inside = _block(M, N, 8, BLOCK, tl.program_id(0), 0)
    rows, sums = tl.program_id(0) * 8 + tl.arange(0, 8), tl.load(Sums + at, inside, _LOWEST)
    tl.store(Loss + rows, _log_sum_exp(sums) - tl.load(Picked + rows, rows < M), rows < M)


def linear_cross_entropy():
    def run(x, w, target, **c):
        m, parts = len(x), cdiv(len(w), c["BLOCK"])
        sums, picked, loss = _floats(x, m, parts), _floats(x, m), _floats(x, m)
        _summarise[cdiv(m, 128), parts](x, w, target, sums, picked, m, *w.shape, **c)
        _join[(cdiv(m, 8),)](sums, picked, loss, m, parts, next_power_of_2(parts))
        return loss

    wide, narrow = _space(BLOCK=[256], num_warps=[8]), _space(BLOCK=[128], num_warps=[4, 8])
    return _tuned(run, [c | {"num_stages": 3} for c in wide + narrow])


def _floats(like, *shape):
    return like.new_empty(shape, dtype=torch.float32)
