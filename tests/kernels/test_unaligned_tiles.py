"""Tile programs on rows that TMA cannot address. Small integers make all exact."""

import numpy as np
import pytest
import tvm
from binaries import assert_lean
from machines import ALL_CHECKERS, GPU, ON_GPU, SIMULATOR, assert_guards_intact, guarded, poison
from tvm.script import tirx as T

import tvm_tirx
from tvm_tirx import tile

F16 = "float16"
SYMBOLS = [tvm.tirx.Var(name, "int32") for name in "BMNK"]


def linear(batch, M, N, K, multiple=1):
    @T.prim_func
    def main(
        X: T.Buffer((batch, M, K), F16),
        W: T.Buffer((N, K), F16),
        R: T.Buffer((M, N), F16),
        Y: T.Buffer((batch, M, N), F16),
    ):
        assert N % multiple == 0 and K % multiple == 0, "rows are padded"
        for b in T.parallel(batch):
            for m in T.parallel(T.ceildiv(M, 128)):
                for n in T.parallel(T.ceildiv(N, 128)):
                    total = tile.zeros((128, 128), "float32")
                    for k in range(0, K, 64):
                        x = tile.load(X, [b, m * 128, k], (128, 64))
                        total += tile.dot(x, tile.load(W, [n * 128, k], (128, 64)).T)
                    total += tile.load(R, [m * 128, n * 128], (128, 128))
                    tile.store(Y, [b, m * 128, n * 128], total)

    return main


def check(machine, func, batch, m, n, k):
    rng, shapes = np.random.default_rng(0), [(batch, m, k), (n, k), (m, n), (batch, m, n)]
    x, w, r, y = args = [guarded(rng.integers(-2, 3, shape).astype(F16)) for shape in shapes]
    poison(y)
    machine.run(func, args, ALL_CHECKERS)
    np.testing.assert_array_equal(y, x.astype("float64") @ w.T + r)
    assert_guards_intact(y)


@pytest.mark.parametrize("machine", [SIMULATOR, ON_GPU], ids=["sim", "gpu"])
def test_symbolic_sizes_need_not_suit_tma(machine):
    check(machine, linear(*SYMBOLS), 2, 130, 131, 71)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sizes", [(2, 300, 50257, 64), (1, 1, 1, 1), (3, 257, 264, 511), (2, 9, 8, 8)]
)
@pytest.mark.parametrize("is_static", [False, True])
def test_each_size_gets_a_kernel_that_suits_it(sizes, is_static):
    check(GPU, linear(*(sizes if is_static else SYMBOLS)), *sizes)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_static_rows_are_repacked_and_staged(arch):
    report = tvm_tirx.explain(linear(2, 4096, 50257, 511), arch)
    assert len(report.plans) == 1 and report.plan.store_stages and "W_repacked" in report.cuda
    assert_lean(report)


def test_only_sizes_in_doubt_cost_a_second_kernel():
    def kernels(*arguments):
        return len(tvm_tirx.explain(linear(*arguments), "sm_90a").plans)

    assert kernels(*SYMBOLS) == 2
    assert kernels(*SYMBOLS[:2], 256, 64) == kernels(*SYMBOLS, 8) == 1
