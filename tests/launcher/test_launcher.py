"""A call checks its arguments by name before it writes anything, and never synchronises."""

from itertools import pairwise

import numpy as np
import pytest
import tvm
from machines import GPU, SIMULATOR, assert_rounded, on_each_machine, poison, product_of
from programs import arguments, matmul
from tvm.script import tirx as T

M, N, K = 136, 72, 88


def strided_output(columns, pitch):
    @T.prim_func
    def main(
        A: T.Buffer((M, K), "float16"),
        B: T.Buffer((columns, K), "float16"),
        C: T.Buffer((M, columns), "float16", strides=(pitch, 1)),
    ):
        for i, j in T.grid(M, columns):
            C[i, j] = T.float16(0)
            for k in range(K):
                C[i, j] += A[i, k] * B[j, k]

    return main


@on_each_machine
@pytest.mark.parametrize("columns", [64, 70])
def test_columns_beside_a_strided_output_keep_their_values(machine, columns):
    func = strided_output(columns, pitch=128)
    a, b, _ = arguments(func)
    whole = np.full((M, 128), 7, "float16")
    poison(whole[:, :columns])
    machine.run(func, [a, b, whole[:, :columns]])
    assert_rounded(whole[:, :columns], product_of(a, b), K)
    assert (whole[:, columns:] == 7).all()


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda a, b, c: (a[1:], b, c), r"A\.shape\[0\]"),
        (lambda a, b, c: (a, b.astype("float32"), c), "B must be float16"),
        (lambda a, b, c: (a, b, c.T.copy().T), r"C\.strides"),
        (lambda a, b, c: (a, b), "3 arguments"),
    ],
)
def test_the_simulator_refuses_a_wrong_array_by_name(spoil, message):
    func = matmul(M, N, K, "float16")
    with pytest.raises((TypeError, ValueError), match=message):
        SIMULATOR.run(func, spoil(*arguments(func)))


def test_compiled_host_code_refuses_a_tensor_on_the_cpu():
    func = matmul(M, N, K, "float16")
    host = tvm.tirx.build(func, {"kind": "cuda", "arch": "sm_90a"}, pipeline="tvm_tirx")
    host.clear_imports()  # With no driver, the device module fails every search for a function.
    with pytest.raises(ValueError, match=r"A\.device_type"):
        host["main"](*map(tvm.runtime.tensor, arguments(func)))


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


def square_call(torch, size=256, plan=None):
    func = matmul(size, size, size, "float16").with_attr("tvm_tirx.plan", plan or {})
    a, b, c = (torch.randn(size, size, dtype=torch.float16, device="cuda") for _ in range(3))
    return GPU.build(func), a, b, c


@pytest.mark.gpu
@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda a, b, c: (a[1:], b, c), r"A\.shape"),
        (lambda a, b, c: (a, b.float(), c), r"B\.dtype"),
        (lambda a, b, c: (a, b.cpu(), c), r"B\.device_type"),
        (lambda a, b, c: (a.T, b, c), r"A\.strides"),
        (lambda a, b, c: (c, b, c), "C overlaps the operand A"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name_and_nothing_is_written(torch, spoil, message):
    kernel, a, b, c = square_call(torch)
    before = c.clone()
    with pytest.raises((TypeError, ValueError), match=message):
        kernel(*spoil(a, b, c))
    assert torch.equal(c, before)


@pytest.mark.gpu
@pytest.mark.parametrize("plan", [{}, {"split_k": 2}])
def test_a_chain_of_calls_replays_from_a_graph_on_the_callers_stream(torch, plan):
    """Each launch overlaps the one whose output it reads, so this also tests that it waits."""
    kernel, a, b, c = square_call(torch, 1024, plan)
    b /= 32
    tensors = [a, c, torch.empty_like(c), torch.empty_like(c)]

    def chain():
        for source, target in pairwise(tensors):
            kernel(source, b, target)

    chain()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        chain()
    for _ in range(3):
        a.normal_()
        for tensor in tensors[1:]:
            tensor.fill_(np.nan)
        graph.replay()
        for source, target in pairwise(tensors):
            exact = source.double() @ b.double().T
            torch.testing.assert_close(target.double(), exact, rtol=2**-11, atol=1024 * 2**-21)
