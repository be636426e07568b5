"""Products that take a reduction's result, or feed another product."""

import numpy as np
import pytest
from dense import (
    BF16,
    F32,
    M,
    N,
    check,
    drawn,
    f32,
    for_graphs,
    is_float,
    linear,
    mapped,
    program,
    reduced,
)
from graph_kernels import compiled
from machines import poison
from tvm import te, tirx, topi

import tvm_tirx


def rounded(x, dtype=BF16):
    return mapped(x, lambda value: value.astype(dtype), "rounded")


def normed(x, gain):
    squares = reduced(
        te.sum, x.shape[:1], x.shape[1], lambda i, j: f32(x[i, j]) * f32(x[i, j]), "squares"
    )
    return te.compute(
        x.shape,
        lambda i, j: (
            f32(x[i, j]) * te.rsqrt(squares[i] / x.shape[1] + 1e-5) * f32(gain[j])
        ).astype(x.dtype),
        "normed",
    )


def norm_linear(m, n, k, dtype=BF16):
    return program(
        lambda x, gain, w: rounded(linear(normed(x, gain), w), dtype),
        (m, k),
        (k,),
        (n, k),
        dtype=dtype,
    )


@for_graphs
@pytest.mark.parametrize(
    "shape", [(5, 1001, 777), (16, 2048, 512), (M, 136, 72), (200, 72, 72)], ids=str
)
def test_a_norm_and_a_linear_layer(machine, shape):
    assert len(check(machine, norm_linear(*shape), 3, 2**-7, M=37)) <= 2


def low_rank(m, n, k, rank, has_base=False):
    def define(x, down, up, w=None):
        update = linear(rounded(linear(x, down)), up)
        return rounded(linear(x, w) + update * 0.5 if has_base else update)

    return program(define, (m, k), (rank, k), (n, rank), *[(n, k)] * has_base, dtype=BF16)


def small_integers(func, count, **sizes):
    """Their sums are exact in any order."""
    arrays = drawn(func, count, **sizes)
    return [np.round(x.astype(F32) * 2).astype(x.dtype) if is_float(x) else x for x in arrays]


@for_graphs
@pytest.mark.parametrize(
    "shape, has_base",
    [((M, 1000, 520, 16), False), ((M, 333, 333, 5), True), ((M, N, N, 16), False)],
    ids=str,
)
def test_a_narrow_middle(machine, shape, has_base):
    func = low_rank(*shape, has_base)
    inputs = small_integers(func, 3 + has_base, M=70, N=200)
    assert check(machine, func, inputs, M=70, N=200) == [f"rows with {2 + has_base} dots"]


def relu(x):
    return rounded(mapped(x, lambda v: te.max(v, 0.0)))


def quantised(x, w):
    top = reduced(te.max, x.shape[:1], x.shape[1], lambda i, j: te.abs(f32(x[i, j])))
    q = te.compute(x.shape, lambda i, j: te.round(f32(x[i, j]) * 64 / top[i]).astype("int8"))
    dots = reduced(
        te.sum,
        (x.shape[0], w.shape[0]),
        x.shape[1],
        lambda i, j, r: q[i, r].astype("int32") * w[j, r].astype("int32"),
    )
    return te.compute(dots.shape, lambda i, j: f32(dots[i, j]) * top[i])


def picked(x, w, labels):
    dots = linear(x, w)
    return [te.compute(x.shape[:1], lambda i: dots[i, labels[i]]), topi.max(dots, 1)]


CHAINS = {
    "shifted middle": (
        lambda x, a, b: linear(rounded(linear(x, a) + 3.0), b),
        (M, 40),
        (20, 40),
        (300, 20),
    ),
    "three layers": (
        lambda x, a: linear(relu(linear(relu(linear(x, a)), a)), a),
        (M, 24),
        (24, 24),
    ),
    "gated": (
        lambda x, a, b, c: linear(rounded(linear(x, a) * linear(x, b)), c),
        (M, 24),
        (150, 24),
        (150, 24),
        (24, 150),
    ),
    "middle is an output": (
        lambda x, a, b: [(h := relu(linear(x, a))), linear(h, b)],
        (M, 40),
        (24, 40),
        (300, 24),
    ),
    "row minima": (lambda x, w: topi.min(linear(x, w) + 500.0, 1), (M, 40), (1001, 40)),
    "column maxima": (lambda x, w: topi.max(linear(x, w) - 500.0, 0), (M, 40), (1001, 40)),
    "centred": (lambda x, w: (y := linear(x, w)) - topi.max(y, 1, True), (M, 40), (301, 40)),
    "scanned": (lambda x, w: topi.cumsum(linear(x, w), 1), (M, 40), (301, 40)),
    "product and statistics": (
        lambda x, w: [(y := linear(x, w)), topi.sum(y * y, 1)],
        (M, 40),
        (301, 40),
    ),
    "quantised": (quantised, (M, 64), ((80, 64), "int8")),
    "picked": (picked, (M, 40), (301, 40), ((M,), "int32")),
    "gathered rows": (
        lambda t, i, w: linear(topi.take(t, i, 0), w),
        (10, 72),
        ((M,), "int32"),
        (80, 72),
    ),
    "joined operand": (
        lambda x, y, w: linear(topi.concatenate([x, y], 1), w),
        (M, 40),
        (M, 33),
        (80, 73),
    ),
    "linear attention": (
        lambda q, k, v: linear(rounded(topi.trilu(linear(q, k), tirx.const(0), False)), v),
        (M, 24),
        (M, 24),
        (24, M),
    ),
}


@for_graphs
@pytest.mark.parametrize("name", CHAINS)
def test_a_chain(machine, name):
    define, *tensors = CHAINS[name]
    func = program(define, *tensors, dtype=BF16)
    assert len(check(machine, func, small_integers(func, len(tensors), M=150), M=150)) <= 2


def test_explain_shows_the_graph_and_its_cuts():
    text = str(tvm_tirx.explain(norm_linear(512, 512, 512), "sm_90a"))
    assert "main_kernel_0, then main_kernel_1, which are cut from" in text
    assert "squares[i0] = sum over k0 < 512 of (float32(A[i0, k0]) * float32(A[i0, k0]))" in text


def test_explain_shows_the_dots_and_the_rewrites():
    func = program(
        lambda q, k, v: linear(rounded(topi.nn.softmax(linear(q, k))), v),
        (M, 32),
        (300, 32),
        (32, 300),
        dtype=BF16,
    )
    text = str(tvm_tirx.explain(func, "sm_90a"))
    assert text.count("dot over") == 2
    assert "runs online, beside the maximum that it subtracts" in text


@for_graphs
@pytest.mark.parametrize("dtype", ["float64", "int32"])
def test_threads_sum_a_large_product_that_tensor_cores_cannot(machine, dtype):
    def define(x, w):
        total = reduced(te.sum, (70, 66), 65, lambda i, j, k: x[i, k] * w[j, k])
        return [total, topi.max(total, 1)]

    func = program(define, (70, 65), (66, 65), dtype=dtype)
    assert not any(part.fallback_reason for part in compiled(func, "sm_90a").parts)
    x, w = (np.random.default_rng(n).integers(-99, 99, (n, 65)).astype(dtype) for n in (70, 66))
    poison(y := np.empty((70, 66), dtype))
    poison(best := np.empty(70, dtype))
    machine.run(func, [x, w, y, best])
    np.testing.assert_array_equal(y, x @ w.T)
    np.testing.assert_array_equal(best, y.max(1))
