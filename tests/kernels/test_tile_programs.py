"""Tile programs written by hand go through the same passes as those that we derive."""

import numpy as np
import pytest
from machines import assert_rounded, on_each_machine, poison, product_of
from programs import arguments
from tvm.script import tirx as T

import tvm_tirx
from tvm_tirx import ScheduleError, tile

M, N, K = 264, 136, 200


@T.prim_func
def gated(
    X: T.Buffer((M, K), "float16"),
    W: T.Buffer((N, K), "float16"),
    V: T.Buffer((K, N), "float16"),
    bias: T.Buffer((N,), "float32"),
    Y: T.Buffer((M, N), "float32"),
):
    for m in T.parallel(T.ceildiv(M, 128)):
        for n in T.parallel(T.ceildiv(N, 64)):
            column: T.let = n * 64
            gate, up = tile.zeros((128, 64)), tile.zeros((128, 64))
            for k in range(T.ceildiv(K, 64)):
                x = tile.load(X, [m * 128, k * 64], (128, 64))
                gate += tile.dot(x, tile.load(W, [column, k * 64], (64, 64)).T)
                up += tile.dot(x, tile.load(V, [k * 64, column], (64, 64)))
            y = tile.maximum(gate + tile.load(bias, [column], (64,)), 0) * up
            tile.store(Y, [m * 128, column], y)


@on_each_machine
@pytest.mark.parametrize("plan", [{}, {"cluster_m": 2, "consumers": 2, "ping_pong": True}])
def test_two_dots_and_an_elementwise_step(machine, plan):
    args = arguments(gated)
    x, w, v, bias, _ = (arg.astype(np.float64) for arg in args)
    poison(args[-1])
    machine.run(gated.with_attr("tvm_tirx.plan", plan), args, check=True)
    np.testing.assert_allclose(args[-1], np.maximum(x @ w.T + bias, 0) * (x @ v), 1e-5, 1e-3)


def test_a_target_without_tensor_cores_is_refused():
    with pytest.raises(ScheduleError, match="sm_80 has neither"):
        tvm_tirx.lower(gated, "sm_80")


@T.prim_func
def peeled(
    A: T.Buffer((400, 512), "float16"),
    B: T.Buffer((64, 512), "float16"),
    rows: T.Buffer((3,), "int32"),
    C: T.Buffer((376, 63), "float32"),
):
    """Loads on both sides of a loop, rows from a table, and a store that starts outside C."""
    for m in T.parallel(3):
        a, b = tile.load(A, [rows[m], 0], (128, 64)), tile.load(B, [0, 0], (64, 64))
        total = tile.dot(a, b.T)
        for k in range(64, 448, 64):
            total += tile.load(A, [rows[m], k], (128, 64)) @ tile.load(B, [0, k], (64, 64)).T
        a, b = tile.load(A, [rows[m], 448], (128, 64)), tile.load(B, [0, 448], (64, 64))
        tile.store(C, [m * 128 - 8, -1], tile.dot(a, b.T, total))


@on_each_machine
def test_irregular_loops_and_origins(machine):
    a, b, rows, c = args = arguments(peeled)
    rows[:] = 200, 3, 77
    poison(c)
    machine.run(peeled.with_attr("tvm_tirx.plan", {"cluster_m": 2, "stages": 2}), args, check=True)
    gathered = np.concatenate([a[row : row + 128] for row in rows])
    assert_rounded(c, product_of(gathered, b)[8:, 1:], depth=512)
