"""Sizes, strides and ways of calling on which kernels tend to go wrong without a sign."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tvm
from machines import (
    GPU,
    assert_rounded,
    check_matmul,
    mostly_on_the_gpu,
    on_each_machine,
    poison,
    product_of,
)
from plans import OPTIONS, PLAIN
from programs import arguments, matmul
from tvm.script import tirx as T

import tvm_tirx
from tvm_tirx import tile


@on_each_machine
def test_threads_copy_only_the_operand_that_tma_cannot_address(machine):
    shape, plan = (136, 72, 511), {"swap": False, "copy_a": "plain"}
    func = matmul(*shape, trans_b=False).with_attr("tvm_tirx.plan", plan)
    chosen = tvm_tirx.explain(func, machine.arch).plan
    assert (chosen.copy_a, chosen.copy_b) == ("plain", "tma") and chosen.store_stages
    check_matmul(machine, shape, plan, trans_b=False)


def test_a_plan_cannot_give_tma_what_it_cannot_address():
    func = matmul(64, 64, 511).with_attr("tvm_tirx.plan", {"copy_b": "tma"})
    with pytest.raises(tvm_tirx.ScheduleError, match="copy_b must be 'repack' or 'plain'"):
        tvm_tirx.explain(func, "sm_90a")


@pytest.mark.gpu
@pytest.mark.parametrize("trans_b", [False, True])
@pytest.mark.parametrize(
    "shape", [(300, 50257, 72), (300, 264, 511), (1752, 4720, 584), (9, 8, 24)]
)
def test_no_nan_leaks_in_from_beside_an_operand(shape, trans_b):
    check_matmul(GPU, shape, trans_b=trans_b)


@mostly_on_the_gpu
@pytest.mark.parametrize("dtype, columns", [("int8", 466), ("float16", 470)])
def test_a_store_ends_where_its_row_does(machine, dtype, columns):
    @T.prim_func
    def main(
        A: T.Buffer((32, 16), "float16"),
        B: T.Buffer((columns, 16), "float16"),
        C: T.Buffer((32, columns), dtype, strides=(512, 1)),
    ):
        for i, j in T.grid(32, columns):
            total: T.float32 = 0.0
            for k in range(16):
                total += T.float32(A[i, k]) * T.float32(B[j, k])
            C[i, j] = T.Cast(dtype, total)

    assert tvm_tirx.explain(main, machine.arch).plan
    a, b = (np.round(2 * array) for array in arguments(main)[:2])
    whole = np.full((32, 512), 111, dtype)
    machine.run(main, [a, b, whole[:, :columns]])
    assert (whole[:, :columns] == product_of(a, b)).all() and (whole[:, columns:] == 111).all()


@mostly_on_the_gpu
@pytest.mark.parametrize("is_static", [False, True])
def test_empty_work(machine, is_static):
    if is_static and machine is not GPU:
        pytest.skip("it takes the fallback")
    kernels = {}
    for empty in ("batch", "m", "n", "k"):
        sizes = {"batch": 2, "m": 24, "n": 16, "k": 8} | {empty: 0}
        batch, *shape = sizes.values() if is_static else sizes
        func = matmul(*shape, batch=(batch,), epilogue=lambda total: total + 3)
        *_, c = args = arguments(func, sizes)
        poison(c)
        if machine is GPU:
            key = (batch, *shape)
            kernels[key] = kernels.get(key) or GPU.build(func)
            GPU.call(kernels[key], args)
        else:
            machine.run(func, args)
        assert (c == 3).all() and bool(c.size) == (empty == "k")


@mostly_on_the_gpu
@pytest.mark.parametrize("name", OPTIONS)
def test_an_epilogue_that_reads_its_output(machine, name):
    m, n, k = (3208, 2120, 200) if machine is GPU else (248, 120, 200)

    @T.prim_func
    def main(
        A: T.Buffer((m, k), "float16"),
        B: T.Buffer((n, k), "float16"),
        C: T.Buffer((m, n), "float32"),
    ):
        for i, j, r in T.grid(m, n, k):
            C[i, j] += T.float32(A[i, r]) * T.float32(B[j, r])

    a, b, c = args = arguments(main)
    exact = product_of(a, b) + c
    machine.run(main.with_attr("tvm_tirx.plan", PLAIN | OPTIONS[name]), args)
    assert_rounded(c, exact, k)


@pytest.mark.gpu
@pytest.mark.parametrize("n, k", [(8, 7168), (7168, 16)], ids=["operand", "output"])
def test_more_than_two_billion_elements(n, k):
    import torch

    m = 300_032
    a, b = (torch.rand(rows, k, dtype=torch.float16, device="cuda").sub_(0.5) for rows in (m, n))
    c = torch.full((m, n), np.nan, dtype=torch.float16, device="cuda")
    GPU.build(matmul(m, n, k, "float16"))(a, b, c)
    for rows, result in zip(a.split(8192), c.split(8192), strict=True):
        exact = rows.double() @ b.double().T
        torch.testing.assert_close(result.double(), exact, rtol=2**-11, atol=k * 2**-21)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "plan", [{}, {"split_k": 4}, {"stream_k": 1}, {"ping_pong": True, "cluster_m": 2}]
)
def test_ten_thousand_launches_from_two_threads_repeat_bit_for_bit(plan):
    import torch

    kernel = GPU.build(matmul(520, 264, 1000, "float16").with_attr("tvm_tirx.plan", plan))
    inputs = [[torch.rand(rows, 1000).sub(0.5).half().cuda() for rows in (520, 264)] for _ in "ab"]

    def product(a, b):
        kernel(a, b, c := torch.full((520, 264), np.nan, dtype=a.dtype, device=a.device))
        return c

    first = [product(*pair) for pair in inputs]
    for (a, b), c in zip(inputs, first, strict=True):
        assert_rounded(c.cpu().numpy(), product_of(a.cpu().numpy(), b.cpu().numpy()), 1000)

    def differences(start):
        with torch.cuda.stream(torch.cuda.Stream()):
            turns = (turn % 2 for turn in range(start, start + 5000))
            return int(sum((product(*inputs[i]) != first[i]).sum() for i in turns))

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(differences, (0, 1))) == [0, 0]


@pytest.mark.parametrize("name", ["a b", "x*/\n#error", "größe", "int", "9", "blockIdx"])
def test_any_name_stays_a_name(name):
    a, b = (tvm.te.placeholder((64, 64), "float16", name) for _ in "ab")
    product = tvm.topi.matmul(a, b)
    func = tvm.te.create_prim_func([a, b, product]).with_attr("global_symbol", name)
    report = tvm_tirx.explain(func, "sm_90a")
    assert report.plan and report.cubin.startswith(b"\x7fELF")


@pytest.mark.gpu
def test_a_function_is_called_by_its_own_odd_name():
    func = matmul(64, 64, 64).with_attr("global_symbol", name := "a b/größe")
    a, b, c = args = arguments(func)
    poison(c)
    GPU.call(tvm.tirx.build(func, "cuda", pipeline="tvm_tirx")[name], args)
    assert_rounded(c, product_of(a, b), 64)


@mostly_on_the_gpu
def test_a_short_last_step_with_a_in_registers(machine):
    check_matmul(machine, (256, 64, 96), PLAIN | {"consumers": 1, "read_a": "ldmatrix"})


@mostly_on_the_gpu
def test_a_long_sum_of_fp8_tiles_keeps_its_small_terms(machine):
    @T.prim_func
    def main(
        A: T.Buffer((128, 2048), "float8_e4m3fn"),
        B: T.Buffer((64, 2048), "float8_e4m3fn"),
        C: T.Buffer((128, 64), "float32"),
    ):
        total = tile.zeros((128, 64), "float32")
        for k in range(16):
            a, b = tile.load(A, [0, k * 128], (128, 128)), tile.load(B, [0, k * 128], (64, 128))
            total += tile.dot(a, b.T)
        tile.store(C, [0, 0], total)

    # Small integers, but for a first step that makes the sum too long for 14 bits.
    a, b, c = arguments(main)
    a, b = (np.round(2 * x.astype("float32")).astype(x.dtype) for x in (a, b))
    a[:, :128] = b[:, :128] = 64
    poison(c)
    machine.run(main, [a, b, c])
    np.testing.assert_array_equal(c, product_of(a, b))
