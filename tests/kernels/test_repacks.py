"""Operands that TMA cannot address are repacked, and such outputs are stored along their rows."""

import numpy as np
import pytest
from binaries import assert_lean
from convolutions import convolution, convolved
from machines import (
    ALL_CHECKERS,
    GPU,
    assert_guards_intact,
    assert_rounded,
    check_matmul,
    guarded,
    mostly_on_the_gpu,
    on_each_machine,
    poison,
    product_of,
)
from programs import arguments, matmul
from tvm.script import tirx as T

import tvm_tirx

BOTH = {"copy_a": "repack", "copy_b": "repack"}


@on_each_machine
def test_every_size_is_odd(machine):
    check_matmul(machine, (137, 77, 523), BOTH | {"swap": False, "split_k": 1}, check=ALL_CHECKERS)


@mostly_on_the_gpu
@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize(
    "shape, form",
    [
        ((67, 261, 9), {"trans_a": True, "trans_b": False, "batch": (3,)}),
        ((300, 1031, 1027), {"batch": (2,), "broadcast_b": True, "out_dtype": "float32"}),
        ((5, 75, 2051), {"dtype": "float16"}),
    ],
)
def test_layouts_and_batches(machine, shape, form, swap):
    check_matmul(machine, shape, BOTH | {"swap": swap}, check=ALL_CHECKERS, **form)


@mostly_on_the_gpu
@pytest.mark.parametrize(
    "dtype, out_dtype",
    [("int8", "int32"), ("float8_e4m3fn", "float8_e4m3fn"), ("float32", "float32")],
)
def test_other_formats(machine, dtype, out_dtype):
    func = matmul(137, 77, 131, dtype, out_dtype)
    assert tvm_tirx.explain(func, machine.arch).plan.copy_a == "repack"
    rng, (a, b, c) = np.random.default_rng(0), (guarded(x) for x in arguments(func))
    a[...], b[...] = (rng.integers(-2, 3, x.shape) for x in (a, b))  # so sums are exact
    poison(c)
    machine.run(func, [a, b, c])
    np.testing.assert_array_equal(c, product_of(a, b).astype(out_dtype))
    assert_guards_intact(c)


@mostly_on_the_gpu
@pytest.mark.parametrize("trans_b", [False, True])
def test_threads_copy_one_side_and_the_other_is_repacked(machine, trans_b):
    """Some of B's tiles lie inside it, and others over each edge."""
    plan = {"copy_a": "repack", "copy_b": "plain", "swap": False, "tile_n": 64, "split_k": 1}
    check_matmul(machine, (19, 141, 715), plan, check=ALL_CHECKERS, trans_b=trans_b)


@mostly_on_the_gpu
def test_any_strides_and_start(machine):
    @T.prim_func
    def main(
        A: T.Buffer((70, 45), "float16", strides=(200, 3)),
        B: T.Buffer((41, 46), "float16"),
        C: T.Buffer((70, 41), "float32"),
    ):
        for i, j in T.grid(70, 41):
            C[i, j] = 0.0
            for k in range(45):
                C[i, j] += T.float32(A[i, k]) * T.float32(B[40 - j, k + 1])

    a, b, c = arguments(main)
    b, c = guarded(b, shift=1), guarded(c, shift=1)
    poison(c)
    machine.run(main.with_attr("tvm_tirx.plan", BOTH), [a, b, c])
    assert_rounded(c, product_of(a, b[::-1, 1:]), 45)
    assert_guards_intact(c)


@mostly_on_the_gpu
def test_a_convolution_of_three_channels(machine):
    form = {"padding": 3, "stride": 2}
    func = convolution((2, 21, 19, 3), (24, 7, 7, 3), **form).with_attr("tvm_tirx.plan", {})
    x, w, y = args = arguments(func)
    poison(y)
    machine.run(func, args)
    assert_rounded(y, convolved(x, w, **form), 147)


@pytest.mark.gpu
def test_a_repack_replays_in_graphs_on_two_streams():
    import torch
    import tvm_ffi

    kernel = GPU.build(matmul("m", 1031, 1027, "float16").with_attr("tvm_tirx.plan", BOTH))
    runs = []
    for m in 700, 1300:
        a, b = (torch.zeros(rows, 1027, dtype=torch.half, device="cuda") for rows in (m, 1031))
        c = torch.full((m, 1031), np.nan, dtype=torch.half, device="cuda")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()), tvm_ffi.use_torch_stream():
            kernel(a, b, c)
            kernel(a, b, c)
        runs.append((a.uniform_(-1, 1), b.uniform_(-1, 1), c, graph, torch.cuda.Stream()))
    torch.cuda.synchronize()
    for *_, graph, stream in runs * 10:
        with torch.cuda.stream(stream):
            graph.replay()
    torch.cuda.synchronize()
    for a, b, c in (map(lambda x: x.cpu().numpy(), run[:3]) for run in runs):
        assert_rounded(c, product_of(a, b), 1027)


def test_a_large_product_with_odd_sizes_is_repacked():
    report = tvm_tirx.explain(matmul(4096, 4099, 4095), "sm_90a")
    assert (report.plan.copy_a, report.plan.copy_b) == ("repack", "repack")
    assert report.plan.store_stages
    assert_lean(report)
