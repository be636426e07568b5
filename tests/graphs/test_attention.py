"""Scores, a softmax and a weighted sum become one kernel, however they are spelled."""

import ml_dtypes
import numpy as np
import pytest
from dense import (
    BF16,
    F16,
    F32,
    INF,
    NAN,
    M,
    N,
    check,
    drawn,
    f32,
    for_graphs,
    kernels_of,
    legalised,
    linear,
    mapped,
    program,
    reduced,
)
from graph_kernels import compiled
from machines import RARELY, SIMULATOR
from tvm import relax, te, tirx, topi
from tvm.script import tirx as T

import tvm_tirx
from tvm_tirx.planner.streams.shape import StreamShape

FUSED = ["rows with 2 dots"]
SIZES = {"M": 70, "N": 200}


def attention(
    rows=M,
    keys=200,
    size=32,
    values=None,
    dtype=BF16,
    heads=(1, 1),
    layout="hsd",
    scale="scores",
    seen=None,
    fill=-INF,
    is_added=False,
    bias=None,
    normalise="before",
    is_rounded=True,
    cap=None,
):
    """`heads` counts those of the queries and of the keys, and `bias` is a mask tensor's dtype."""

    def at(x, h, s, d):
        return x[h, s, d] if layout == "hsd" else x[s, h, d]

    def shape(h, s, d):
        return (h, s, d) if layout == "hsd" else (s, h, d)

    def define(q, k, v, extra=None):
        group, square, factor = heads[0] // heads[1], (heads[0], rows, keys), size**-0.5
        q = mapped(q, lambda x: (f32(x) * factor).astype(dtype)) if scale == "query" else q
        dots = reduced(
            te.sum,
            square,
            size,
            lambda h, i, j, d: f32(at(q, h, i, d)) * f32(at(k, h // group, j, d)),
        )

        def score(h, i, j):
            x = dots[h, i, j]
            if scale == "division":
                x = x / size**0.5
            elif scale != "query":
                x = x * (factor if scale == "scores" else scale)
            x = cap * te.tanh(x / cap) if cap else x
            if bias:
                return tirx.Select(extra[i, j], x, fill) if bias == "bool" else x + f32(extra[i, j])
            if is_added:
                return x + tirx.Select(seen(i, j), 0.0, fill)
            return tirx.if_then_else(seen(i, j), x, fill) if seen else x

        scores = te.compute(square, score, "scores")
        top = reduced(te.max, square[:2], keys, lambda *i: scores[i], "top")
        weights = te.compute(square, lambda *i: te.exp(scores[i] - top[i[:2]]), "weights")
        total = reduced(te.sum, square[:2], keys, lambda *i: weights[i])
        if normalise == "before":
            weights = te.compute(square, lambda *i: weights[i] / total[i[:2]], "probs")
        elif normalise == "inverse":
            weights = te.compute(square, lambda *i: weights[i] * (1 / total[i[:2]]), "probs")
        probs = mapped(weights, lambda x: x.astype(dtype)) if is_rounded else weights
        out = reduced(
            te.sum,
            (*square[:2], values or size),
            keys,
            lambda h, i, d, j: f32(probs[h, i, j]) * f32(at(v, h // group, j, d)),
        )

        def result(h, i, d):
            return (out[h, i, d] / total[h, i] if normalise == "after" else out[h, i, d]).astype(
                dtype
            )

        stored = result if layout == "hsd" else lambda i, h, d: result(h, i, d)
        return te.compute(shape(heads[0], rows, values or size), stored, "Y")

    shapes = [
        shape(heads[0], rows, size),
        shape(heads[1], keys, size),
        shape(heads[1], keys, values or size),
    ]
    return program(define, *shapes, *[((rows, keys), bias)] * bool(bias), dtype=dtype)


def causal(i, j):
    return j <= i


def tolerance_of(func):
    """Both sides round each weight, and the values lie below 1."""
    return float(ml_dtypes.finfo(str(func.params[0].dtype)).eps)


def inputs_of(func, **sizes):
    """With scores large enough that a few keys decide each row."""
    q, *others = drawn(func, len(func.params) - 1, **sizes)
    return [
        (q * 8).astype(q.dtype),
        *(x if x.dtype != bool else np.random.default_rng(1).random(x.shape) < 0.5 for x in others),
    ]


SPELLINGS = {
    "full": dict(rows=70, heads=(2, 2)),
    "fp16": dict(dtype=F16, seen=causal, normalise="inverse"),
    "least float": dict(seen=causal, fill=tirx.min_value(F32)),
    "added mask": dict(seen=causal, is_added=True),
    "flags": dict(bias="bool"),
    "window and cap": dict(
        rows=300, keys=300, seen=lambda i, j: tirx.all(j <= i, j > i - 40), cap=5.0
    ),
    "later keys": dict(rows=300, keys=300, seen=lambda i, j: j >= i, fill=-1e30),
    "no keys for some rows": dict(rows=200, seen=lambda i, j: j < i - 140),
    "only fills in some rows": dict(rows=200, seen=lambda i, j: j < i - 140, fill=-1e30),
    "normalised after": dict(normalise="after", seen=causal),
    "float32 weights": dict(is_rounded=False),
    "float32 weights by fp16": dict(is_rounded=False, dtype=F16, normalise="after"),
    "scaled queries": dict(scale="query"),
    "divided scores": dict(scale="division", seen=causal),
    "rate above 1": dict(scale=2.5, seen=causal),
    "heads inside": dict(layout="shd", heads=(4, 2), seen=causal),
    "keys as many as a head's size": dict(keys=64, size=64),
    "few keys": dict(keys=13),
    "odd head size": dict(size=33, values=24),
    "symbolic": dict(keys=N, seen=lambda i, j: j <= i + N - M, fill=-1e30),
}


@for_graphs
@pytest.mark.parametrize("name", SPELLINGS)
def test_stages_of_te(machine, name):
    func = attention(**SPELLINGS[name])
    assert check(machine, func, inputs_of(func, **SIZES), tolerance_of(func), **SIZES) == FUSED


@for_graphs
@pytest.mark.parametrize("sizes", [(0, 5), (5, 0), (130, 3)])
def test_few_rows_or_keys_at_run_time(machine, sizes):
    func, sizes = attention(**SPELLINGS["symbolic"]), dict(zip("MN", sizes, strict=True))
    check(machine, func, inputs_of(func, **sizes), tolerance_of(func), **sizes)


@for_graphs
@pytest.mark.parametrize(
    "form",
    [dict(rows=1, heads=(32, 4)), dict(rows=4, heads=(8, 8), seen=lambda i, j: j <= i + 1500)],
)
def test_few_queries_share_out_many_keys(machine, form):
    func = attention(keys=5000, **form)
    assert check(machine, func, inputs_of(func), tolerance_of(func)) == [*FUSED, "rows"]


@for_graphs
@pytest.mark.parametrize("normalise", ["before", "after"])
def test_a_bias_that_is_not_finite(machine, normalise):
    func = attention(bias=F32, normalise=normalise)
    *others, bias = inputs_of(func, M=70)
    bias[0], bias[1, :150], bias[2, 50:], bias[3], bias[4] = (
        -INF,
        -INF,
        -INF,
        -1e30,
        np.finfo(F32).min,
    )
    bias[5, 3], bias[6, 199], bias[7, 3], bias[8, 199], bias[9, 130] = INF, INF, NAN, NAN, 3e38
    bias[10, [5, 150]], bias[11, :128] = 1e20, -3e38
    assert check(machine, func, [*others, bias], tolerance_of(func), M=70) == FUSED


def by_rows(length, size):
    @T.prim_func
    def main(
        Q: T.Buffer((2, length, size), F16),
        K: T.Buffer((2, length, size), F16),
        V: T.Buffer((2, length, size), F16),
        Y: T.Buffer((2, length, size), F16),
    ):
        for h, i in T.grid(2, length):
            scores = T.alloc_buffer((length,), F32)
            top = T.float32(-INF)
            total = T.float32(0)
            for j in range(length):
                dot = T.float32(0)
                for d in range(size):
                    dot += f32(Q[h, i, d]) * f32(K[h, j, d])
                scores[j] = T.if_then_else(j <= i, dot / T.sqrt(T.float32(size)), T.float32(-INF))
                top = T.max(top, scores[j])
            for j in range(length):
                scores[j] = T.exp(scores[j] - top)
                total += scores[j]
            for d in range(size):
                out = T.float32(0)
                for j in range(length):
                    out += scores[j] / total * f32(V[h, j, d])
                Y[h, i, d] = T.float16(out)

    return main


def by_triangles(length, size):
    @T.prim_func
    def main(
        Q: T.Buffer((length, size), BF16),
        K: T.Buffer((length, size), BF16),
        V: T.Buffer((length, size), BF16),
        Y: T.Buffer((length, size), BF16),
    ):
        for i in range(length):
            scores = T.alloc_buffer((length,), F32)
            out = T.alloc_buffer((size,), F32)
            top = T.float32(-1e30)
            total = T.float32(0)
            for j in range(i + 1):
                scores[j] = 0
                for d in range(size):
                    scores[j] += f32(Q[i, d]) * f32(K[j, d]) * 0.125
            for j in range(i + 1):
                if scores[j] > top:
                    top = scores[j]
            for d in range(size):
                out[d] = 0
            for j in range(i + 1):
                weight = T.exp(scores[j] - top)
                total += weight
                for d in range(size):
                    out[d] += weight * f32(V[j, d])
            for d in range(size):
                Y[i, d] = T.Cast(BF16, out[d] / total)

    return main


def by_nests(length, size):
    @T.prim_func
    def main(
        Q: T.Buffer((length, size), BF16),
        K: T.Buffer((length, size), BF16),
        V: T.Buffer((length, size), BF16),
        Y: T.Buffer((length, size), F32),
    ):
        S = T.alloc_buffer((length, length), F32)
        top = T.alloc_buffer((length,), F32)
        total = T.alloc_buffer((length,), F32)
        for i, j, d in T.grid(length, length, size):
            if d == 0:
                S[i, j] = 0
            S[i, j] += f32(Q[i, d]) * f32(K[j, d])
        for i, j in T.grid(length, length):
            S[i, j] *= 0.125
            if j > i:
                S[i, j] = -1e30
        for i in range(length):
            top[i] = S[i, 0]
            total[i] = 0
            for j in range(1, length):
                top[i] = T.max(top[i], S[i, j])
            for j in range(length):
                total[i] += T.exp(S[i, j] - top[i])
        for i, d, j in T.grid(length, size, length):
            if j == 0:
                Y[i, d] = 0
            Y[i, d] += T.exp(S[i, j] - top[i]) / total[i] * f32(V[j, d])

    return main


def by_topi(length, size):
    def define(q, k, v):
        scores = topi.nn.batch_matmul(q, k, out_dtype=F32) * 0.125
        probs = topi.nn.softmax(scores).astype(F16)
        return topi.nn.batch_matmul(probs, v, out_dtype=F32, transpose_b=False).astype(F16)

    return program(define, *[(2, length, size)] * 3, dtype=F16)


def by_relax(length, size):
    def define(q, k, v):
        return relax.op.nn.attention(q, k, v, causal_mask="TopLeft")

    return legalised(define, *[(2, length, 8, size)] * 3, dtype=F16)


@for_graphs
@pytest.mark.parametrize("spelling", [by_rows, by_triangles, by_nests, by_topi, by_relax])
def test_other_spellings(machine, spelling):
    func = spelling(200, 32)
    assert check(machine, func, inputs_of(func), tolerance_of(func)) == FUSED


def test_grouped_heads_of_any_length_build():
    func = attention(rows=M, keys=256, size=64, heads=(8, 2))
    assert tvm_tirx.explain(func, "sm_90a").cubin


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_wide_heads_on_each_architecture(arch):
    assert kernels_of(attention(4096, 4096, 256, heads=(32, 8), seen=causal), arch) == FUSED


@pytest.mark.parametrize(
    "form, rows", [({}, 256), ({"is_rounded": False}, 128), ({"bias": F32}, 128)]
)
def test_blackwell_takes_two_blocks_of_rows_where_they_fit(form, rows):
    func = attention(4096, 4096, 128, heads=(32, 8), seen=causal, **form)
    assert compiled(func, "sm_100a").main_plan.tile_m == rows


@RARELY
@pytest.mark.parametrize("seen", [causal, None])
def test_two_blocks_of_rows_in_the_simulator(monkeypatch, seen):
    monkeypatch.setattr(StreamShape, "sms", 1)
    func = attention(500, 256, seen=seen)
    assert compiled(func, "sm_100a").main_plan.tile_m == 256
    check(SIMULATOR, func, inputs_of(func), tolerance_of(func))


@for_graphs
@pytest.mark.parametrize("dtype, scale", [(F16, 4), (BF16, 40)])
def test_a_mask_on_the_weights_hides_larger_scores(machine, dtype, scale):
    def define(q, k, v):
        dots = linear(q, k)
        top = reduced(te.max, (M,), 200, lambda i, j: tirx.Select(j <= i, dots[i, j], -INF))
        weights = te.compute(
            dots.shape, lambda i, j: tirx.Select(j <= i, te.exp(dots[i, j] - top[i]), 0.0)
        )
        return linear(weights.astype(dtype), v) / topi.sum(weights, 1, True)

    func = program(define, (M, 32), (200, 32), (32, 200), dtype=dtype)
    q, k, v = drawn(func, 3, M=70)
    assert (
        check(machine, func, [(q * scale).astype(dtype), k, v], tolerance_of(func), M=70) == FUSED
    )


@for_graphs
@pytest.mark.parametrize("scale", [1e6, 1e-7])
def test_float32_weights_beyond_the_range_of_the_values(machine, scale):
    def define(q, k, v, factors):
        dots = linear(q, k)
        return linear(topi.exp(dots - topi.max(dots, 1, True)) * factors, v) / scale

    func = program(define, (M, 32), (200, 32), (32, 200), ((200,), F32), dtype=F16)
    *others, factors = drawn(func, 4, M=70)
    check(machine, func, [*others, factors * np.float32(scale)], 1e-4, M=70)
