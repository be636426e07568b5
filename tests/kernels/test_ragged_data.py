"""What tile programs over ragged data rely on: shared scans, masked rows, and turns in a branch."""

import numpy as np
import pytest
from binaries import assert_lean, sass_of
from machines import ALL_CHECKERS, GPU, SIMULATOR, on_each_machine, poison
from tvm.script import tirx as T

import tvm_tirx
from tvm_tirx import tile


def locating(count):
    """Item `i` stores the last run that starts by row `i`, its start, and the rows of all runs."""

    @T.prim_func
    def main(sizes: T.Buffer((count,), "int32"), out: T.Buffer((40, 3), "int64")):
        for i in T.parallel(40):
            run, start, end = -1, T.int64(-1), T.int64(3)
            for g in range(count):
                if end <= T.int64(i * 5):
                    run = g
                    start = end
                end += T.int64(sizes[g])
            tile.store(out, [i, 0], tile.full((1, 1), T.int64(run), "int64"))
            tile.store(out, [i, 1], tile.full((1, 1), start, "int64"))
            tile.store(out, [i, 2], tile.full((1, 1), end, "int64"))

    return main


@pytest.mark.parametrize(
    "machine, count",
    [(SIMULATOR, 70), *(pytest.param(GPU, n, marks=pytest.mark.gpu) for n in (5, 70, 1000))],
)
def test_a_scan_that_lanes_share_gives_what_the_loop_does(machine, count):
    sizes = np.random.default_rng(count).integers(-2, 2 + 400 // count, count, "int32")
    sizes[-2:] = 2**31 - 1
    poison(out := np.empty((40, 3), "int64"))
    machine.run(locating(count), [sizes, out])
    starts = np.cumsum([3, *sizes], dtype="int64")
    for i, row in enumerate(out):
        run = max(np.flatnonzero(starts[:-1] <= i * 5), default=-1)
        assert list(row) == [run, starts[run] if run >= 0 else -1, starts[-1]]


def first(count):
    return tile.arange(128)[:, None] < count


def leading_rows(dtype, turned):
    """Each item multiplies 128 rows, and stores as many of them as its count says."""

    @T.prim_func
    def main(
        A: T.Buffer((600, 64), "float16"),
        B: T.Buffer((120, 64), "float16"),
        counts: T.Buffer((5,), "int32"),
        C: T.Buffer((600, 120), dtype),
    ):
        for m in T.parallel(5):
            count = counts[m]
            if count > 0:
                a, b = tile.load(A, [m * 128, 0], (128, 64)), tile.load(B, [0, 0], (128, 64))
                total = tile.dot(b, a.T) if turned else tile.dot(a, b.T)
                if count >= 128:
                    tile.store(C, [m * 128, 0], total.T if turned else total)
                else:
                    tile.store(C, [m * 128, 0], total.T if turned else total, mask=first(count))

    return main


@on_each_machine
@pytest.mark.parametrize("dtype, turned", [("float16", True), ("float32", False)])
def test_masked_rows_are_stored_in_vectors_and_in_turns(machine, dtype, turned):
    rng, counts = np.random.default_rng(0), np.array([37, 0, 128, 1, 127], "int32")
    a, b = (rng.integers(-3, 4, (rows, 64)).astype("float16") for rows in (600, 120))
    poison(c := np.empty((600, 120), dtype))
    func = leading_rows(dtype, turned).with_attr("tvm_tirx.plan", {"ping_pong": True})
    machine.run(func, [a, b, counts, c], check=ALL_CHECKERS)
    kept = (np.arange(128) < counts[:, None]).reshape(-1, 1)[:600]
    np.testing.assert_array_equal(c, np.where(kept, a.astype("float64") @ b.T, np.nan))


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_the_scan_is_shared_and_the_stores_are_vectors(arch):
    assert "REDUX" in sass_of(tvm_tirx.explain(locating(70), arch))
    func = leading_rows("float16", True).with_attr("tvm_tirx.plan", {"ping_pong": True})
    assert_lean(report := tvm_tirx.explain(func, arch))
    assert "STG.E.128" in sass_of(report) and "STG.E.U16" not in sass_of(report)
