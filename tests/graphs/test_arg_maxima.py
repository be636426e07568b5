"""Each spelling of an arg-max keeps its own choice among ties and NaN."""

from itertools import cycle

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
    f32,
    for_graphs,
    program,
)
from tvm import tirx, topi
from tvm.script import tirx as T


def tied_rows(length, dtype=F32):
    x = np.random.default_rng(length).integers(-3, 4, (14, length)).astype(F32)
    if "float" in dtype and length:
        x[0], x[1], x[2], x[3] = NAN, -INF, INF, np.finfo(F32).min
        x[4, 0], x[5, -1], x[6, length // 2], x[7, ::3], x[8, :-1] = (NAN,) * 5
        x[9, -1], x[10, 0], x[11] = 9, 9, -np.abs(x[11]) - 1
    with np.errstate(over="ignore"):
        return x.astype(dtype)


def by_loops(takes, length=N, start=-INF, dtype=F32):
    """With no `start`, the first element is one."""
    first = int(start is None)

    @T.prim_func
    def main(
        X: T.Buffer((14, length), dtype),
        Best: T.Buffer((14,), dtype),
        Place: T.Buffer((14,), "int64"),
    ):
        for i in range(14):
            Best[i] = X[i, 0] if start is None else T.Cast(dtype, start)
            Place[i] = first - 1
            for j in range(first, length):
                if takes(X[i, j], Best[i]):
                    Best[i] = X[i, j]
                    Place[i] = j

    return main


TESTS = {
    "first greatest": lambda x, best: x > best,
    "last greatest": lambda x, best: x >= best,
    "first least": lambda x, best: x < best,
    "unless less": lambda x, best: tirx.Not(x < best),
    "unless at most": lambda x, best: tirx.Not(x <= best),
    "last nan": lambda x, best: tirx.any(x > best, tirx.isnan(x)),
    "first nan": lambda x, best: tirx.all(
        tirx.Not(tirx.isnan(best)), tirx.any(x > best, tirx.isnan(x))
    ),
    "skips nan": lambda x, best: tirx.any(x > best, tirx.isnan(best)),
}


@for_graphs
@pytest.mark.parametrize("name, start", list(zip(TESTS, cycle([None, -INF, 0.0]))))
def test_a_loop(machine, name, start):
    assert check(machine, by_loops(TESTS[name], 77, start), [tied_rows(77)]) == ["rows"]


@for_graphs
@pytest.mark.parametrize("length", [0, 9001])
def test_a_symbolic_length(machine, length):
    check(machine, by_loops(TESTS["last greatest"]), [tied_rows(length)], N=length)


@for_graphs
@pytest.mark.parametrize("name", ["first greatest", "unless less"])
def test_rows_that_are_divided(machine, name):
    assert len(check(machine, by_loops(TESTS[name], N, None), [tied_rows(70_003)], N=70_003)) > 1


@for_graphs
@pytest.mark.parametrize(
    "axis, is_last, dtype",
    [(1, False, BF16), (0, True, F32), (1, True, "uint8"), (None, False, F32)],
)
def test_topi(machine, axis, is_last, dtype):
    func = program(
        lambda x: [find(x, axis, False, is_last) for find in (topi.argmax, topi.argmin)],
        (14, 77),
        dtype=dtype,
    )
    check(machine, func, [tied_rows(77, dtype)])


@for_graphs
def test_a_masked_loop(machine):
    @T.prim_func
    def main(X: T.Buffer((14, 77), F32), Place: T.Buffer((14,), "int32")):
        for i in range(14):
            best = T.float32(-INF)
            Place[i] = -1
            for j in range(77):
                if j <= 5 * i and X[i, j] > best:
                    best = X[i, j]
                    Place[i] = j

    check(machine, main, [tied_rows(77)])


@for_graphs
def test_a_maximum_beside_the_condition(machine):
    @T.prim_func
    def main(
        X: T.Buffer((14, 77), F32),
        W: T.Buffer((77,), F32),
        Y: T.Buffer((14,), F32),
        Place: T.Buffer((14,), "int32"),
    ):
        for i in range(14):
            best = T.float32(-INF)
            Place[i] = -1
            Y[i] = 7
            for j in range(77):
                Place[i] = T.Select(X[i, j] > best, 76 - j, Place[i])
                Y[i] = T.Select(X[i, j] > best, W[j], Y[i])
                best = T.max(best, X[i, j])

    check(machine, main, [tied_rows(77), np.resize(np.float32([NAN, -INF, 1, 2, -5]), 77)])


def nearest(rows, count, size, takes):
    @T.prim_func
    def main(
        X: T.Buffer((rows, size), BF16),
        C: T.Buffer((count, size), BF16),
        Norms: T.Buffer((count,), F32),
        Place: T.Buffer((rows,), "int32"),
    ):
        for i in range(rows):
            best = T.float32(INF)
            Place[i] = -1
            for j in range(count):
                dot = T.float32(0)
                for d in range(size):
                    dot += f32(X[i, d]) * f32(C[j, d])
                if takes(Norms[j] - 2 * dot, best):
                    best = Norms[j] - 2 * dot
                    Place[i] = j

    return main


@for_graphs
@pytest.mark.parametrize(
    "takes, count",
    [(tirx.LT, 5), (tirx.LT, 4099), (tirx.LE, 1001), (lambda x, y: tirx.Not(x >= y), 131)],
)
def test_the_nearest_centroid(machine, takes, count):
    rng = np.random.default_rng(0)
    x, c = (rng.integers(-1, 2, (n, 24)).astype(BF16) for n in (70, count))
    x[0], x[1, 0], x[2, 0], x[3] = 0, NAN, INF, -c[-1]
    norms = np.square(c.astype(F32)).sum(1) // 4 + 100
    assert (
        check(machine, nearest(M, count, 24, takes), [x, c, norms], M=70)[0] == "rows with 1 dots"
    )
