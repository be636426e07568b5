"""Loops that are dense, though they are not spelt as plain reductions over fixed ranges."""

import numpy as np
import pytest
import tvm
from dense import F16, F32, INF, NAN, N, check, f32, for_graphs, linear, program, reduced
from tvm import te, tirx, topi
from tvm.script import tirx as T


def tied(*shape):
    """Few values, so many ties. The first slices are special throughout, or hold some NaN."""
    x = np.random.default_rng(0).integers(-3, 4, shape).astype(F32)
    rows = x.reshape(shape[0], -1)
    rows[0], rows[1], rows[2], rows[3] = NAN, -INF, INF, np.finfo(F32).min
    rows[4, 0], rows[5, -1], rows[6, 9], rows[7, ::3], rows[8, :-1] = (NAN,) * 5
    return x


def split(func, block, axes, factor=16):
    schedule = tvm.s_tir.Schedule(func)
    for loop in [schedule.get_loops(block)[axis] for axis in axes]:
        schedule.split(loop, [None, factor])
    return schedule.mod["main"]


@for_graphs
@pytest.mark.parametrize("axes", [[0], [1], [0, 1]])
@pytest.mark.parametrize("reducer", [te.sum, te.max])
def test_a_reduction_with_ragged_splits(machine, reducer, axes):
    func = program(lambda x: reduced(reducer, (21,), 77, lambda i, r: x[i, r] - 2), (21, 77))
    check(machine, split(func, "total", axes), 1, 1e-5)


@for_graphs
@pytest.mark.parametrize("axes", [[0], [2], [0, 1, 2]])
def test_a_product_with_ragged_splits(machine, axes):
    func = program(linear, (70, 72), (72, 72), dtype=F16)
    assert check(machine, split(func, "dots", axes), 2, 1e-5) == ["product"]


@for_graphs
@pytest.mark.parametrize("length", [0, 77])
def test_a_split_of_a_symbolic_length(machine, length):
    func = program(lambda x: reduced(te.sum, (21,), N, lambda i, r: x[i, r]), (21, N))
    check(machine, split(func, "total", [1]), 1, 1e-5, N=length)


PREDICATES = {
    "skips the init": lambda i, j, k: k >= 2,
    "skips some inits": lambda i, j, k: (i + k) % 3 != 0,
    "triangle": lambda i, j, k: k < i,
    "some outputs": lambda i, j, k: tirx.all(i % 2 == 0, j > 3),
    "a tail": lambda i, j, k: k < 17,
}


@for_graphs
@pytest.mark.parametrize("name", PREDICATES)
def test_a_predicate_leaves_what_it_skips(machine, name):
    holds = PREDICATES[name]

    @T.prim_func(s_tir=True)
    def main(A: T.Buffer((9, 24), F16), B: T.Buffer((8, 24), F16), C: T.Buffer((9, 8), F32)):
        for i, j, k in T.grid(9, 8, 24):
            with T.sblock("C"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                T.where(holds(i, j, k))
                with T.init():
                    C[vi, vj] = T.float32(5)
                C[vi, vj] += f32(A[vi, vk]) * f32(B[vj, vk])

    check(machine, main, 3, 1e-5)


@for_graphs
@pytest.mark.parametrize(
    "shape, axes, is_last",
    [((12, 5, 7), (1, 2), False), ((12, 3, 5, 7), (1, 2, 3), True), ((12, 5, 7), (0, 2), True)],
)
def test_an_arg_max_over_several_axes(machine, shape, axes, is_last):
    func = program(
        lambda x: [find(x, axes, False, is_last) for find in (topi.argmax, topi.argmin)], shape
    )
    check(machine, func, [tied(*shape)])


@for_graphs
@pytest.mark.parametrize("takes", [tirx.GT, tirx.LE, lambda x, y: tirx.Not(x < y)])
def test_the_row_and_the_column_of_the_best(machine, takes):
    @T.prim_func
    def main(X: T.Buffer((12, 5, 7), F32), Place: T.Buffer((12, 2), "int32")):
        for n in range(12):
            best = X[n, 0, 0]
            Place[n, 0] = -1
            Place[n, 1] = -1
            for i, j in T.grid(5, 7):
                if takes(X[n, i, j], best):
                    best = X[n, i, j]
                    Place[n, 0] = i
                    Place[n, 1] = j

    check(machine, main, [tied(12, 5, 7)])


@for_graphs
@pytest.mark.parametrize("kind", ["avg", "max"])
@pytest.mark.parametrize("size", [(3, 4), (7, 1), (12, 5)])
def test_adaptive_pooling_with_uneven_windows(machine, kind, size):
    x = np.random.default_rng(0).uniform(-2, 0, (2, 3, 10, 13)).astype(F32)
    x[0, 0, 4, 7], x[0, 1, 7, 4] = NAN, INF
    check(machine, program(lambda x: topi.nn.adaptive_pool(x, size, kind), x.shape), [x], 1e-6)


@for_graphs
@pytest.mark.parametrize(
    "takes, first", [(tirx.GT, 1), (tirx.LE, 0), (lambda x, y: tirx.Not(x < y), 1)]
)
@pytest.mark.parametrize("length", [0, 1, 77])
def test_an_arg_max_that_keeps_only_the_place(machine, takes, first, length):
    @T.prim_func
    def main(X: T.Buffer((12, N), F32), Place: T.Buffer((12,), "int32")):
        for i in range(12):
            Place[i] = 0
            for j in range(first, N):
                if takes(X[i, j], X[i, Place[i]]):
                    Place[i] = j

    check(machine, main, [tied(12, 77)[:, :length].copy()], N=length)
