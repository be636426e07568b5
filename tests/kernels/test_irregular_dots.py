"""Dots in the places and shapes that a plain product never has. Small integers make all exact."""

import numpy as np
import pytest
from binaries import assert_lean
from machines import ALL_CHECKERS, CPU, ON_GPU, SIMULATOR, poison
from tvm.script import tirx as T

import tvm_tirx
from tvm_tirx import ScheduleError, tile

F16, F32, E4M3 = "float16", "float32", "float8_e4m3fn"
ITEMS = 300  # more than a GPU has SMs


def odd_shapes(items):
    """No MMA is 20 x 12 x 24, and Hopper's fp8 one takes only a transposed B."""

    @T.prim_func
    def main(
        A: T.Buffer((items, 20, 24), F16),
        B: T.Buffer((24, 12), F16),
        X: T.Buffer((64, 32), E4M3),
        Y: T.Buffer((32, 48), E4M3),
        small: T.Buffer((items, 20, 12), F32),
        narrow: T.Buffer((items, 64, 48), F32),
    ):
        for i in T.parallel(items):
            a, b = tile.load(A, [i, 0, 0], (20, 24)), tile.load(B, [0, 0], (24, 12))
            tile.store(small, [i, 0, 0], tile.dot(a, b, tile.dot(a, b)))
            product = tile.dot(tile.load(X, [0, 0], (64, 32)), tile.load(Y, [0, 0], (32, 48)))
            tile.store(narrow, [i, 0, 0], product + i)

    return main, lambda a, b, x, y: (2 * a @ b, x @ y + np.arange(items)[:, None, None])


def steered(items):
    """Each item sums as many products as its count says, and halves the count to find each."""

    @T.prim_func
    def main(
        A: T.Buffer((8, 128, 64), F16),
        B: T.Buffer((64, 64), F16),
        counts: T.Buffer((items,), "int32"),
        out: T.Buffer((items, 128, 64), F32),
    ):
        for i in T.parallel(items):
            b = tile.load(B, [0, 0], (64, 64))
            total = tile.zeros((128, 64), F32)
            left = counts[i] * 2 + 3
            while left > 0:
                if left != 2:
                    total += tile.dot(tile.load(A, [left, 0, 0], (128, 64)), b)
                left = left // 2
            tile.store(out, [i, 0, 0], total)

    def reference(a, b, counts):
        picks = {-2: [], -1: [1], 0: [3, 1], 1: [5, 1], 2: [7, 3, 1]}
        return (np.stack([a[picks[count]].sum(0) @ b for count in counts]),)

    return main, reference


def chained(items):
    """The second dot needs the first, so the loop is skewed. It runs from 0 to 4 times."""

    @T.prim_func
    def main(
        Q: T.Buffer((128, 32), F16),
        K: T.Buffer((4, 64, 32), F16),
        V: T.Buffer((4, 64, 16), F16),
        counts: T.Buffer((items,), "int32"),
        out: T.Buffer((items, 128, 16), F32),
    ):
        for i in T.parallel(items):
            q = tile.load(Q, [0, 0], (128, 32)) * 2
            total, peak = tile.zeros((128, 16), F32), tile.zeros((128,), F32)
            for n in range(counts[i] + 2):
                scores = tile.dot(q, tile.load(K, [n, 0, 0], (64, 32)).T)
                total += tile.dot(scores.astype(F16), tile.load(V, [n, 0, 0], (64, 16)))
                peak = tile.maximum(peak, tile.max(scores, 1))
            tile.store(out, [i, 0, 0], total + peak[:, None])

    def reference(q, k, v, counts):
        scores = 2 * q @ k.swapaxes(1, 2)
        peaks = [scores[:n].max((0, 2), initial=0)[:, None] for n in range(5)]
        return (np.stack([(scores @ v)[:n].sum(0) + peaks[n] for n in counts + 2]),)

    return main, reference


def recurrent(items):
    """A running sum is stored, and is the next dot's B, while dots still add to it."""

    @T.prim_func
    def main(
        K: T.Buffer((3, 16, 128), F16),
        V: T.Buffer((3, 16, 32), F16),
        Q: T.Buffer((128, 128), F16),
        states: T.Buffer((items, 3, 128, 32), F16),
        out: T.Buffer((items, 3, 128, 32), F32),
    ):
        for i in T.parallel(items):
            state = tile.zeros((128, 32), F32)
            for n in range(3):
                k, v = tile.load(K, [n, 0, 0], (16, 128)), tile.load(V, [n, 0, 0], (16, 32))
                state += tile.dot(k.T, v)
                tile.store(states, [i, n, 0, 0], state)
                q = tile.load(Q, [0, 0], (128, 128))
                tile.store(out, [i, n, 0, 0], tile.dot(q, state.astype(F16)))

    def reference(k, v, q):
        states = np.cumsum(k.swapaxes(1, 2) @ v, 0)
        return [np.broadcast_to(x, (items, *x.shape)) for x in (states, q @ states)]

    return main, reference


def check(machine, case, items, plan, checkers=False):
    func, reference = case(items)
    rng = np.random.default_rng(0)
    args = [
        rng.integers(-2, 3, [int(n) for n in p.shape]).astype(str(p.dtype)) for p in func.params
    ]
    count = reference.__code__.co_argcount
    exact = reference(*(arg if arg.dtype == "int32" else arg.astype(float) for arg in args[:count]))
    for output in args[count:]:
        poison(output)
    machine.run(func.with_attr("tvm_tirx.plan", plan), args, checkers)
    for output, expected in zip(args[count:], exact, strict=True):
        np.testing.assert_array_equal(output.astype(float), expected)


CASES = [odd_shapes, steered, chained, recurrent]


@pytest.mark.parametrize(
    "machine", [pytest.param(CPU, id="cpu"), pytest.param(SIMULATOR, id="sim")]
)
@pytest.mark.parametrize("case", CASES)
def test_without_a_gpu(machine, case):
    check(machine, case, 9, {}, checkers=ALL_CHECKERS)


@pytest.mark.parametrize("machine", [ON_GPU])
@pytest.mark.parametrize("plan", [{}, {"consumers": 1, "stages": 2}, {"store_stages": 0}])
@pytest.mark.parametrize("case", CASES)
def test_on_a_gpu(machine, case, plan):
    check(machine, case, ITEMS, plan)


@pytest.mark.parametrize("case", CASES)
def test_hopper_runs_each_dot_asynchronously(case):
    assert_lean(tvm_tirx.explain(case(ITEMS)[0], "sm_90a"))


@pytest.mark.parametrize("machine", [pytest.param(SIMULATOR, id="sim"), ON_GPU])
def test_threads_transpose_in_place(machine):
    """TMA cannot address these rows, so no warp may store before all have read."""

    @T.prim_func
    def main(X: T.Buffer((127, 127), F16)):
        tile.store(X, [0, 0], tile.load(X, [0, 0], (127, 127)).T)

    x = np.random.default_rng(0).standard_normal((127, 127)).astype(F16)
    expected = x.T.copy()
    machine.run(main, [x], ALL_CHECKERS)
    np.testing.assert_array_equal(x, expected)


@T.prim_func
def overwriting(X: T.Buffer((3, 128, 64), F32), Y: T.Buffer((200, 64), F32)):
    for n in range(3):
        tile.store(Y, [n * 36, 0], tile.load(X, [n, 0, 0], (128, 64)))


@pytest.mark.parametrize("machine", [pytest.param(SIMULATOR, id="sim"), ON_GPU])
def test_a_later_store_wins(machine):
    x, y = np.random.default_rng(0).standard_normal((3, 128, 64), F32), np.empty((200, 64), F32)
    poison(y)
    machine.run(overwriting, [x, y], ALL_CHECKERS)
    np.testing.assert_array_equal(y, np.concatenate([x[0, :36], x[1, :36], x[2]]))


def test_only_stores_that_may_overlap_leave_tma():
    def stores_by_tma(func):
        return "bulk_group" in tvm_tirx.lower(func, "sm_90a").script()

    assert stores_by_tma(recurrent(4)[0]) and not stores_by_tma(overwriting)


def test_float32_is_not_silently_tf32():
    @T.prim_func
    def main(A: T.Buffer((128, 32), F32), C: T.Buffer((128, 128), F32)):
        a = tile.load(A, [0, 0], (128, 32))
        tile.store(C, [0, 0], tile.dot(a, a.T))

    assert "tf32" not in tvm_tirx.explain(main, "sm_90a").cuda
    assert "tf32" in tvm_tirx.explain(main.with_attr("tvm_tirx.allow_tf32", True), "sm_90a").cuda


@pytest.mark.parametrize(
    "plan, message",
    [
        ({"consumers": 3}, "a multiple of 192 rows"),
        ({"ping_pong": True}, "no tile that passes between threads"),
        ({"cta_group": 2}, "every operand to be loaded by TMA"),
        ({"tile_m": 256}, "the tile program has tile_m=128"),
        ({"eviction_a": "first"}, "the tile program has eviction_a=normal"),
    ],
)
def test_a_plan_that_the_program_cannot_follow_is_refused(plan, message):
    with pytest.raises(ScheduleError, match=message):
        tvm_tirx.lower(chained(4)[0].with_attr("tvm_tirx.plan", plan), "sm_100a")
