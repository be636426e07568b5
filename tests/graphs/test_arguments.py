"""Several outputs, and tensors that are both read and written."""

import numpy as np
import pytest
import tvm
from dense import (
    F32,
    INF,
    M,
    N,
    check,
    drawn,
    for_graphs,
    program,
    results,
)
from graph_kernels import compiled
from machines import GPU
from tvm import te, tirx, topi
from tvm.script import tirx as T

from tvm_tirx.ir import seq
from tvm_tirx.ir.host_queries import lower_host_queries


def adam(m, n):
    @T.prim_func
    def main(
        P: T.Buffer((m, n), F32),
        G: T.Buffer((m, n), F32),
        A: T.Buffer((m, n), F32),
        B: T.Buffer((m, n), F32),
    ):
        for i, j in T.grid(m, n):
            A[i, j] = 0.9 * A[i, j] + 0.1 * G[i, j]
            B[i, j] = 0.99 * T.abs(B[i, j]) + 0.01 * G[i, j] * G[i, j]
            P[i, j] -= A[i, j] / (T.sqrt(B[i, j]) + 0.1)

    return main


def swap(m, n):
    @T.prim_func
    def main(A: T.Buffer((m, n), F32), B: T.Buffer((m, n), F32)):
        for i, j in T.grid(m, n):
            old = A[i, j]
            A[i, j] = B[i, n - 1 - j]
            B[i, n - 1 - j] = old

    return main


def reversed_in_place(m, n):
    @T.prim_func
    def main(A: T.Buffer((m, n), F32)):
        old = T.alloc_buffer((m, n), F32)
        for i, j in T.grid(m, n):
            old[i, j] = A[i, j]
        for i, j in T.grid(m, n):
            A[i, j] = old[m - 1 - i, n - 1 - j]

    return main


def residual_norm(m, n):
    @T.prim_func
    def main(X: T.Buffer((m, n), F32), R: T.Buffer((m, n), F32), Scale: T.Buffer((m,), F32)):
        for i in range(m):
            total = T.float32(0)
            for j in range(n):
                R[i, j] += X[i, j]
                total += R[i, j] * R[i, j]
            for j in range(n):
                X[i, j] = R[i, j] * T.rsqrt(total / n + 1) * Scale[i]
            Scale[i] = total / (n + 1)

    return main


def softmax_in_place(m, n):
    @T.prim_func
    def main(X: T.Buffer((m, n), F32)):
        for i in range(m):
            top = T.float32(-INF)
            total = T.float32(0)
            for j in range(n):
                top = T.max(top, X[i, j])
            for j in range(n):
                X[i, j] = T.exp(X[i, j] - top)
                total += X[i, j]
            for j in range(n):
                X[i, j] = X[i, j] / total * n

    return main


def less_the_first(m, n):
    @T.prim_func
    def main(X: T.Buffer((m, n), F32)):
        for i in range(m):
            first = X[i, 0]
            for j in range(n):
                X[i, j] -= first

    return main


def scaled_and_counted(m, n):
    @T.prim_func
    def main(X: T.Buffer((m, n), F32), Scale: T.Buffer((m,), F32), Step: T.Buffer((1,), F32)):
        for i, j in T.grid(m, n):
            X[i, j] = X[i, j] * Scale[i] + Step[0]
        for i in range(m):
            Scale[i] *= 2
        Step[0] += 1

    return main


def scan_in_place(m, n):
    @T.prim_func
    def main(X: T.Buffer((m, n), "int32")):
        for i in range(m):
            for j in range(1, n):
                X[i, j] += X[i, j - 1]

    return main


def rotated_halves(m, n):
    @T.prim_func
    def main(X: T.Buffer((m, n), F32), Angle: T.Buffer((m, n), F32)):
        for i, j in T.grid(m, n // 2):
            a = X[i, j]
            b = X[i, j + n // 2]
            X[i, j] = a * T.cos(Angle[i, j]) - b * T.sin(Angle[i, j])
            X[i, j + n // 2] = b * T.cos(Angle[i, j]) + a * T.sin(Angle[i, j])

    return main


def rotated_pairs(m, n):
    @T.prim_func
    def main(X: T.Buffer((m, n), F32), Angle: T.Buffer((m, n), F32)):
        for i, j in T.grid(m, n // 2):
            a = X[i, 2 * j]
            b = X[i, 2 * j + 1]
            X[i, 2 * j] = a * T.cos(Angle[i, j]) - b * T.sin(Angle[i, j])
            X[i, 2 * j + 1] = b * T.cos(Angle[i, j]) + a * T.sin(Angle[i, j])

    return main


def interior(m, n):
    @T.prim_func
    def main(X: T.Buffer((m, n), F32), Y: T.Buffer((m, n), F32)):
        for i, j in T.grid(m - 2, n - 2):
            Y[i + 1, j + 1] = X[i, j + 1] + X[i + 2, j + 1] + X[i + 1, j] + X[i + 1, j + 2]

    return main


def cleared_then_filled(m, n):
    @T.prim_func
    def main(X: T.Buffer((m, n), F32), Y: T.Buffer((m, n), F32)):
        for i, j in T.grid(m, n):
            Y[i, j] = 0
        for i, j in T.grid(m - 2, n - 2):
            Y[i + 1, j + 1] = X[i, j]

    return main


def only_where_positive(m, n):
    @T.prim_func
    def main(X: T.Buffer((m, n), F32), Y: T.Buffer((m, n), F32)):
        for i, j in T.grid(m, n):
            if X[i, j] > 0 and j >= i:
                Y[i, j] = X[i, j]

    return main


def running_statistics(m, n):
    @T.prim_func
    def main(X: T.Buffer((m, n), F32), Mean: T.Buffer((n,), F32)):
        for j in range(n):
            total = T.float32(0)
            for i in range(m):
                total += X[i, j]
            for i in range(m):
                X[i, j] -= Mean[j]
            Mean[j] = 0.9 * Mean[j] + 0.1 * total / (m + 1)

    return main


UPDATES = [
    adam,
    swap,
    reversed_in_place,
    residual_norm,
    softmax_in_place,
    less_the_first,
    scaled_and_counted,
    scan_in_place,
    rotated_halves,
    rotated_pairs,
    interior,
    cleared_then_filled,
    only_where_positive,
    running_statistics,
]


@for_graphs
@pytest.mark.parametrize("update", UPDATES)
def test_an_update_of_rows_longer_than_a_tile(machine, update):
    func = update(3, 70002)
    check(machine, func, len(func.params), 1e-4)


@for_graphs
@pytest.mark.parametrize("sizes", [dict(M=1, N=1), dict(M=0, N=5), dict(M=5, N=0)], ids=str)
@pytest.mark.parametrize("update", [interior, scaled_and_counted])
def test_an_update_of_few_elements(machine, update, sizes):
    func = update(M, N)
    check(machine, func, len(func.params), 1e-5, **sizes)


def checks_only():
    lower, *finalizers = tvm.tirx.get_tir_pipeline("tirx")
    queries = tvm.tirx.transform.Apply(lower_host_queries)
    return tvm.transform.Sequential([lower, queries]), *finalizers


tvm.tirx.register_tir_pipeline("checks_only", checks_only)


def checks_of(func):
    """The launcher's checks alone, which run on the CPU."""
    whole = compiled(func, "sm_90a")
    checks = tirx.PrimFunc(whole.source.params, seq((whole.parts or [whole])[0].graph.checks()))
    return tvm.tirx.build(checks.with_attr("global_symbol", "main"), "llvm", "checks_only").main


IN_PLACE = {"doubled": lambda x: x * 2.0, "softmax": topi.nn.softmax}
APART = {
    "flipped": lambda x: topi.flip(x, 1),
    "less the first": lambda x: te.compute(x.shape, lambda i, j: x[i, j] - x[i, 0]),
}


@pytest.mark.parametrize("name", IN_PLACE | APART)
def test_which_input_may_be_the_output(name):
    checks = checks_of(program((IN_PLACE | APART)[name], (2, 70002)))
    memory = np.zeros((4, 70002), F32)
    checks(x := memory[:2], memory[2:])
    if name in IN_PLACE:
        checks(x, x)
    for overlapping in [memory[1:3], *[x] * (name in APART)]:
        with pytest.raises(ValueError, match="overlaps the operand A"):
            checks(x, overlapping)


@pytest.mark.gpu
@pytest.mark.parametrize("name", IN_PLACE)
def test_an_input_that_is_the_output(name):
    import torch

    func = program(IN_PLACE[name], (2, 70002))
    x, expected = results(GPU, func, drawn(func, 1))
    there = torch.from_numpy(x).cuda()
    GPU.build(func)(there, there)
    np.testing.assert_array_equal(there.cpu().numpy(), expected)
