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
            gate = tile.alloc((128, 64), "float32")
            up = tile.alloc((128, 64), "float32")
            for k in range(T.ceildiv(K, 64)):
                x = tile.alloc((128, 64), "float16")
                w = tile.alloc((64, 64), "float16")
                v = tile.alloc((64, 64), "float16")
                tile.load(x, X, [m * 128, k * 64])
                tile.load(w, W, [column, k * 64])
                tile.load(v, V, [k * 64, column])
                tile.dot(gate, x, w, accumulate=k > 0, transpose_b=True)
                tile.dot(up, x, v, accumulate=k > 0)
            y = tile.alloc((128, 64), "float32")
            for i, j in T.grid(128, 64):
                y[i, j] = T.max(gate[i, j] + bias[column + j], T.float32(0)) * up[i, j]
            tile.store(y, Y, [m * 128, column])


@on_each_machine
@pytest.mark.parametrize("plan", [{}, {"cluster_m": 2, "consumers": 2, "ping_pong": True}])
def test_two_dots_and_an_elementwise_step(machine, plan):
    args = arguments(gated)
    x, w, v, bias, _ = (arg.astype(np.float64) for arg in args)
    poison(args[-1])
    machine.run(gated.with_attr("tvm_tirx.plan", plan), args, check=True)
    np.testing.assert_allclose(args[-1], np.maximum(x @ w.T + bias, 0) * (x @ v), 1e-5, 1e-3)


def spoilt(b_depth=64, b_dtype="float16", reads=0, hoisted=False):
    @T.prim_func
    def main(A: T.Buffer((128, 128), "float16"), C: T.Buffer((128, 64), "float32")):
        total = tile.alloc((128, 64), "float32")
        outer = tile.alloc((128, 64), "float16")
        for k in range(2):
            inner = tile.alloc((128, 64), "float16")
            b = tile.alloc((b_depth, 64), b_dtype)
            tile.load(outer, A, [0, k * 64])
            tile.load(inner, A, [0, k * 64])
            tile.load(b, A, [k * 64, 0])
            tile.dot(total, inner, b, accumulate=k > 0)
            if hoisted:
                tile.dot(total, outer, b, accumulate=True)
        shifted = tile.alloc((128, 64), "float32")
        for i, j in T.grid(128, 64):
            shifted[i, j] = total[i, j + reads]
        tile.store(shifted, C, [0, 0])

    return main


@pytest.mark.parametrize(
    "fault, message",
    [
        ({"b_depth": 32}, "128 x 64 by 32 x 64"),
        ({"b_dtype": "bfloat16"}, "b is bfloat16, but A is float16"),
        ({"reads": 1}, "may read total only where it writes"),
        ({}, "outer is loaded but is no dot's operand"),
        ({"hoisted": True}, "outer is written again after it is read"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(fault, message):
    with pytest.raises(ScheduleError, match=message):
        tvm_tirx.lower(spoilt(**fault), "sm_100a")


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
        total = tile.alloc((128, 64), "float32")
        a0, b0 = tile.alloc((128, 64), "float16"), tile.alloc((64, 64), "float16")
        a1, b1 = tile.alloc((128, 64), "float16"), tile.alloc((64, 64), "float16")
        tile.load(a0, A, [rows[m], 0])
        tile.load(b0, B, [0, 0])
        tile.dot(total, a0, b0, transpose_b=True)
        for k in range(1, 7):
            a, b = tile.alloc((128, 64), "float16"), tile.alloc((64, 64), "float16")
            tile.load(a, A, [rows[m], k * 64])
            tile.load(b, B, [0, k * 64])
            tile.dot(total, a, b, accumulate=True, transpose_b=True)
        tile.load(a1, A, [rows[m], 448])
        tile.load(b1, B, [0, 448])
        tile.dot(total, a1, b1, accumulate=True, transpose_b=True)
        tile.store(total, C, [m * 128 - 8, -1])


@on_each_machine
def test_irregular_loops_and_origins(machine):
    a, b, rows, c = args = arguments(peeled)
    rows[:] = 200, 3, 77
    poison(c)
    machine.run(peeled.with_attr("tvm_tirx.plan", {"cluster_m": 2, "stages": 2}), args, check=True)
    gathered = np.concatenate([a[row : row + 128] for row in rows])
    assert_rounded(c, product_of(gathered, b)[8:, 1:], depth=512)


def looped(first_adds=False, start=0):
    @T.prim_func
    def main(A: T.Buffer((128, 256), "float16"), C: T.Buffer((128, 128), "float32")):
        for k in range(2):
            a, part = tile.alloc((128, 64), "float16"), tile.alloc((128, 128), "float32")
            tile.load(a, A, [0, k * 64 + start])
            tile.dot(part, a, a, accumulate=first_adds, transpose_b=True)
            total = tile.alloc((128, 128), "float32")
            for i, j in T.grid(128, 128):
                total[i, j] = C[i, j] + part[i, j]
            tile.store(total, C, [0, 0])

    return main


@pytest.mark.parametrize(
    "fault, message",
    [
        ({"start": 3}, "multiple of 16 bytes"),
        ({"first_adds": True}, "nothing to add to"),
        ({}, "C is read after a store"),
    ],
)
def test_what_would_give_wrong_numbers_is_refused(fault, message):
    with pytest.raises(ScheduleError, match=message):
        tvm_tirx.lower(looped(**fault), "sm_90a")
