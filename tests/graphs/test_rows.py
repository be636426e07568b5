"""Norms, scans, and the elementwise kernels that move data."""

import numpy as np
import pytest
from dense import (
    BF16,
    F32,
    INF,
    NAN,
    M,
    N,
    check,
    drawn,
    for_graphs,
    kernels_of,
    legalised,
    program,
    results,
)
from machines import CPU, ON_GPU, SIMULATOR
from tvm import relax, tirx, topi
from tvm.script import tirx as T

import tvm_tirx


def moments(x, axes):
    count = topi.utils.prod([x.shape[n] for n in axes]).astype(F32)
    mean = topi.sum(x, axes, keepdims=True) / count
    return mean, topi.sum((x - mean) * (x - mean), axes, keepdims=True) / count


@for_graphs
@pytest.mark.parametrize(
    "shape, axes",
    [((5, 3, 9, 11), (0, 2, 3)), ((3, 2000), (1,)), ((700, 37), (0,)), ((4, 3, 2, 70), (0, 1, 3))],
)
def test_a_variance_about_a_large_mean(machine, shape, axes):
    func = program(lambda x: moments(x, axes), shape)
    x = np.random.default_rng(0).normal(1e4, 1, shape).astype(F32)
    _, mean, variance = results(machine, func, [x])
    assert set(kernels_of(func)) == {"rows"}
    np.testing.assert_allclose(mean, x.mean(axes, "float64", keepdims=True), 1e-6)
    exact = np.square(x.astype("float64") - mean).mean(axes, keepdims=True)
    np.testing.assert_allclose(variance, exact, 1e-5)


@for_graphs
def test_a_variance_that_is_not_finite(machine):
    func = program(lambda x: moments(x, (0, 2)), (4, 6, 80))
    (x,) = drawn(func, 1)
    x[1, 0, 3], x[2, 1, 0], x[0, 2], x[3, 3, 5], x[:, 4] = NAN, INF, 1e20, 1e25, 2.0**70
    check(machine, func, [x], 1e-5)


def running(
    length, rows=5, dtype="int32", combine=tirx.Add, is_reverse=False, is_exclusive=False, start=3
):
    @T.prim_func
    def main(
        X: T.Buffer((rows, length), dtype),
        Y: T.Buffer((rows, length), dtype),
        Last: T.Buffer((rows,), dtype),
    ):
        for i in range(rows):
            total = T.Cast(dtype, start)
            for step in range(length):
                if is_exclusive:
                    Y[i, length - 1 - step if is_reverse else step] = total
                total = combine(total, X[i, length - 1 - step if is_reverse else step])
                if not is_exclusive:
                    Y[i, length - 1 - step if is_reverse else step] = total
            Last[i] = total

    return main


@for_graphs
@pytest.mark.parametrize(
    "length, rows, is_exclusive, is_reverse",
    [(77, 5, False, False), (77, 5, True, True), (N, M, True, False), (300_001, 1, False, True)],
)
def test_a_running_sum(machine, length, rows, is_exclusive, is_reverse):
    check(
        machine,
        running(length, rows, is_reverse=is_reverse, is_exclusive=is_exclusive),
        1,
        M=3,
        N=5001,
    )


@for_graphs
@pytest.mark.parametrize("combine, dtype", [(tirx.Max, F32), (tirx.Min, BF16)])
def test_a_running_extreme(machine, combine, dtype):
    func = running(77, dtype=dtype, combine=combine, is_reverse=True, start=NAN)
    (x,) = drawn(func, 1)
    x[0], x[1, 60:], x[2, 30], x[3, 40] = NAN, NAN, INF, -INF
    check(machine, func, [x])


@for_graphs
@pytest.mark.parametrize("axis, exclusive", [(1, True), (None, False)])
def test_the_scan_of_topi(machine, axis, exclusive):
    check(
        machine,
        program(lambda x: topi.cumsum(x, axis, exclusive=exclusive), (5, 33, 7), dtype="int32"),
        1,
    )


def pool(kind, **form):
    return lambda x: topi.nn.pool2d(x, (3, 3), (2, 2), (1, 1), (1, 1, 1, 1), kind, **form)


I32 = "int32"
MOVES = {
    "pad": (lambda x: topi.nn.pad(x, (0, 1, 2), (1, 0, 3), 5.0), (3, 7, 25)),
    "concatenate": (lambda *x: topi.concatenate(x, 1), (9, 7), (9, 150), (9, 3)),
    "concatenate symbolic": (lambda *x: topi.concatenate(x, 1), (5, M), (5, N)),
    "stack": (lambda *x: topi.stack(x, 2), (9, 31), (9, 31), (9, 31)),
    "split": (lambda x: topi.split(x, [3, 33], 1), (9, 193)),
    "slice": (lambda x: topi.strided_slice(x, [7, 1], [0, 90], [-2, 3]), (9, 97)),
    "transpose": (lambda x: topi.transpose(x, (2, 0, 1)), (3, 67, 70)),
    "reshape of a transpose": (lambda x: topi.reshape(topi.transpose(x), (14, 45)), (30, 21)),
    "repeat": (lambda x: topi.repeat(x, 3, 1), (5, 32)),
    "rows of a table": (lambda x, i: topi.take(x, i, 0), (10, 30), ((4, 5), I32)),
    "rows of 160": (lambda x, i: topi.take(x, i, 0), (10, 160), ((M,), "int64")),
    "gather": (lambda x, i: topi.gather(x * 2.0, 1, i), (7, 10), ((7, 33), I32)),
    "gather of sums": (lambda x, i: topi.take(topi.sum(x, 1), i, 0), (10, 70), ((33,), I32)),
    "max pool": (pool("max", ceil_mode=True), (2, 3, 14, 15)),
    "average pool": (pool("avg", count_include_pad=False), (2, 3, 13, 13)),
    "symbolic pool": (pool("max"), (1, 2, M, N)),
    "resize": (lambda x: topi.image.resize2d(x, [0.0] * 4, (11, 13)), (1, 3, 5, 7)),
    "depthwise": (
        lambda x, w: topi.nn.depthwise_conv2d_nchw(x, w, 1, 1, 1),
        (2, 3, 9, 9),
        (3, 1, 3, 3),
    ),
    "sum of a pad": (lambda x: topi.sum(topi.nn.pad(x, (0, 3), (0, 2), 1.0), 1), (5, 70)),
    "row and column sums": (lambda x: [topi.sum(x, 0), topi.sum(x, 1), topi.max(x)], (70, 70)),
    "doubly centred": (lambda x: x - topi.sum(x, 0, True) - topi.sum(x, 1, True), (70, 70)),
    "softmax of columns": (lambda x: topi.nn.softmax(x, 1), (3, 70, 5)),
    "log softmax": (topi.nn.log_softmax, (M, N)),
    "group norm": (
        lambda x, g, b: topi.nn.group_norm(x, g, b, 3, 1, [2, 3]),
        (2, 6, 5, 7),
        (6,),
        (6,),
    ),
    "likelihood": (
        lambda x, t, w: topi.nn.nll_loss(x, t, w * w, "mean", 3),
        (33, 10),
        ((33,), I32),
        (10,),
    ),
    "any and all": (
        lambda x: [topi.any(topi.greater(x, 0.95), 1), topi.all(topi.less(x, 0.95), 0)],
        (33, 40),
    ),
    "scalar": (lambda x: x * topi.sum(x * x), ()),
    "matrix by vector": (lambda x, y: topi.einsum("ij,i->j", x, y), (M, N), (M,)),
}


@for_graphs
@pytest.mark.parametrize("name", MOVES)
def test_an_operator_of_topi(machine, name):
    define, *tensors = MOVES[name]
    kinds = check(machine, program(define, *tensors), len(tensors), 1e-5, M=9, N=35)
    assert kinds in (["rows"], ["rows", "rows"])


def padded(x):
    return topi.nn.pad(x, (0, 1, 1), pad_value=5.0)


SHIFTS = {
    "rows of 24": (padded, (5, 6, 22)),
    "rows of 18": (padded, (5, 7, 16)),
    "rows of 17": (padded, (5, 7, 15)),
    "slice": (lambda x: topi.strided_slice(x, [0, 3], [9, 163]), (9, 170)),
    "every third": (lambda x: topi.strided_slice(x, [0, 1], [9, 120], [1, 3]), (9, 121)),
    "reversed": (lambda x: topi.flip(x, 1), (9, 48)),
    "concatenate": (lambda *x: topi.concatenate(x, 1), (9, 13), (9, 147)),
}


@pytest.mark.parametrize("machine", [pytest.param(SIMULATOR, id="sim"), ON_GPU])
@pytest.mark.parametrize("name", SHIFTS)
def test_reads_that_are_shifted_against_their_stores(machine, name):
    define, *tensors = SHIFTS[name]
    plan = {"tile_m": 1, "tile_n": 256, "threads": 32}  # so that each thread has several neighbours
    func = program(define, *tensors, dtype=BF16)
    inputs = drawn(func, len(tensors))
    actual = results(machine, func.with_attr("tvm_tirx.plan", plan), inputs)
    np.testing.assert_array_equal(actual[-1], results(CPU, func, inputs)[-1])


@pytest.mark.parametrize("side", [62, 94, 104])
def test_a_pad_stores_vectors_and_asks_early_for_its_lines(side):
    ptx = tvm_tirx.explain(program(padded, (2048, side, side), dtype=BF16), "sm_90a").ptx
    assert "st.global.v4" in ptx and "st.global.b16" not in ptx
    assert ptx.index("prefetch.global.L2") < ptx.index("griddepcontrol.wait")


@for_graphs
@pytest.mark.parametrize("sizes", [dict(M=0, N=5), dict(M=5, N=0)], ids=str)
@pytest.mark.parametrize("name", ["concatenate symbolic", "matrix by vector"])
def test_sizes_of_zero_and_one(machine, name, sizes):
    define, *tensors = MOVES[name]
    check(machine, program(define, *tensors), len(tensors), 1e-5, **sizes)


@for_graphs
@pytest.mark.parametrize(
    "dtype", ["int8", "uint16", "int64", "uint64", "float16", "bfloat16", "float64"]
)
def test_each_dtype(machine, dtype):
    def define(x):
        return [topi.sum(x, 1), topi.max(x, 1), topi.min(x, 0), topi.transpose(x)]

    x = np.random.default_rng(0).integers(-8, 9, (9, 77))
    x[0], x[1] = -np.abs(x[0]) - 1, 8
    check(machine, program(define, (9, 77), dtype=dtype), [x.astype(dtype)])


@for_graphs
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "bool"])
def test_dtypes_that_are_only_stored(machine, dtype):
    def define(x):
        return [topi.sum(x.astype(F32), 1), topi.transpose(x)]

    check(machine, program(define, (9, 77), dtype=dtype), 1)


@for_graphs
def test_the_batch_norm_of_relax(machine):
    func = legalised(lambda *x: relax.op.nn.batch_norm(*x, axis=1), (4, 6, 9, 11), *[(6,)] * 4)
    assert check(machine, func, 5, 1e-5) == ["rows", "rows"]


@for_graphs
def test_blocks_over_split_loops(machine):
    @T.prim_func(s_tir=True)
    def main(X: T.Buffer((10, N), F32), Y: T.Buffer((10, N), F32)):
        top = T.sblock_alloc_buffer((10,), F32)
        total = T.sblock_alloc_buffer((10,), F32)
        for a, b, c in T.grid(3, 4, N):
            with T.sblock("top"):
                i = T.axis.spatial(10, a * 4 + b)
                j = T.axis.reduce(N, c)
                T.where(a * 4 + b < 10)
                with T.init():
                    top[i] = T.float32(-INF)
                top[i] = T.max(top[i], X[i, j])
        for c, a, d in T.grid(T.ceildiv(N, 8), 10, 8):
            with T.sblock("total"):
                i = T.axis.spatial(10, a)
                j = T.axis.reduce(N, c * 8 + d)
                T.where(c * 8 + d < N)
                with T.init():
                    total[i] = 0.0
                total[i] += T.exp(X[i, j] - top[i])
        for a in range(10 * N):
            with T.sblock("Y"):
                i = T.axis.spatial(10, a // N)
                j = T.axis.spatial(N, a % N)
                Y[i, j] = T.exp(X[i, j] - top[i]) / total[i]

    assert len(check(machine, main, 1, 1e-6, N=77)) <= 2
