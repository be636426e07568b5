"""Dots with fewer rows than an MMA has. Small integers make all exact."""

import numpy as np
import pytest
from binaries import assert_lean
from machines import ALL_CHECKERS, ON_GPU, SIMULATOR, assert_guards_intact, guarded, poison
from tvm.script import tirx as T

import tvm_tirx
from tvm_tirx import tile

F16, F32, ITEMS = "float16", "float32", 3


def chained(rows, items=ITEMS):
    """As in decoding. Each item's rows lie between those of its neighbours."""

    @T.prim_func
    def main(
        Q: T.Buffer((items * rows, 64), F16),
        K: T.Buffer((3, 64, 64), F16),
        Bias: T.Buffer((rows, 64), F32),
        Out: T.Buffer((items * rows, 64), F32),
    ):
        for i in T.parallel(items):
            q = tile.load(Q, [i * rows, 0], (rows, 64))
            total, bias = tile.zeros((rows, 64), F32), tile.load(Bias, [0, 0], (rows, 64))
            for n in range(3):
                scores = tile.dot(q, tile.load(K, [n, 0, 0], (64, 64)).T) + bias
                scores -= tile.max(scores, 1, keepdims=True)
                total = tile.dot(scores.astype(F16), tile.load(K, [n, 0, 0], (64, 64)), total * 2)
            tile.store(Out, [i * rows, 0], total)

    def reference(q, k, bias):
        scores = q @ k.swapaxes(1, 2) + np.tile(bias, (items, 1))
        return np.tensordot([4, 2, 1], (scores - scores.max(2, keepdims=True)) @ k, 1)

    return main, reference


def across_rows(rows):
    """The added rows must reach no sum over rows, no transpose and no B."""

    @T.prim_func
    def main(
        A: T.Buffer((rows, 32), F16),
        Turned: T.Buffer((32, rows), F16),
        B: T.Buffer((32, 16), F16),
        Out: T.Buffer((ITEMS, 16, 16), F32),
    ):
        for i in T.parallel(ITEMS):
            b = tile.load(B, [0, 0], (32, 16))
            x = tile.dot(tile.load(A, [0, 0], (rows, 32)), b) + i
            y = tile.dot(tile.load(Turned, [0, 0], (32, rows)).T, b).astype(F16)
            tile.store(Out, [i, 0, 0], tile.dot(y.T, x.astype(F16)) + tile.sum(x, 0))

    def reference(a, turned, b):
        x = a @ b + np.arange(ITEMS)[:, None, None]
        return (turned.T @ b).T @ x + x.sum(1, keepdims=True)

    return main, reference


@pytest.mark.parametrize("rows", [1, 4, 16, 80])
@pytest.mark.parametrize("case", [chained, across_rows])
@pytest.mark.parametrize("machine", [SIMULATOR, ON_GPU], ids=["sim", "gpu"])
def test_added_rows_change_nothing(machine, case, rows):
    check(machine, *case(rows))


@pytest.mark.parametrize("machine", [ON_GPU])
@pytest.mark.parametrize("occupancy", [2, 3])
def test_ctas_that_share_an_sm(machine, occupancy):
    func, reference = chained(4, items=1000)
    plan = {"occupancy": occupancy} if machine.arch == "sm_90a" else {}
    check(machine, func.with_attr("tvm_tirx.plan", plan), reference)


def test_only_many_items_on_hopper_share_an_sm():
    def occupancy(items, arch):
        return tvm_tirx.explain(chained(4, items)[0], arch).plan.occupancy

    assert occupancy(1000, "sm_90a") > occupancy(100, "sm_90a") == occupancy(1000, "sm_100a") == 1


def check(machine, func, reference):
    rng = np.random.default_rng(0)
    *inputs, out = (
        guarded(rng.integers(-2, 3, list(map(int, x.shape))).astype(str(x.dtype)))
        for x in func.params
    )
    poison(out)
    machine.run(func, [*inputs, out], ALL_CHECKERS)
    np.testing.assert_array_equal(out, reference(*(x.astype("float64") for x in inputs)))
    assert_guards_intact(out)


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_few_rows_stay_in_registers(arch, rows):
    report = tvm_tirx.explain(chained(rows)[0], arch)
    assert "exchange" not in report.details()
    assert_lean(report)
