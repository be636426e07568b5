"""Functions of several steps, and the kernels that they are cut into."""

import numpy as np
import pytest
from machines import ALL_CHECKERS, GPU, on_each_machine, poison
from programs import arguments, f32
from tvm import te, tirx
from tvm.script import tirx as T

import tvm_tirx

M = tirx.Var("m", "int32")
NARROW, WIDE = (72, 136), (264, 520)  # the widths of an MLP's input and of its hidden layer


def linear(x, w):
    r = te.reduce_axis((0, w.shape[1]), "r")
    return te.compute((x.shape[0], w.shape[0]), lambda i, j: te.sum(x[i, r] * f32(w[j, r]), r))


def each(formula, *tensors):
    return te.compute(tensors[0].shape, lambda i, j: formula(*(x[i, j] for x in tensors)))


def mlp(m, normalised=False, widths=WIDE):
    shapes = {"X": (m, widths[0]), "gate": widths[::-1], "up": widths[::-1], "down": widths}
    x, gate, up, down = inputs = [te.placeholder(s, "float16", name) for name, s in shapes.items()]
    h = x
    if normalised:
        r = te.reduce_axis((0, widths[0]), "r")
        peak = te.compute((m,), lambda i: te.max(x[i, r], r))
        h = te.compute(x.shape, lambda i, j: x[i, j] - peak[i])
    h = each(f32, h)
    hidden = each(lambda g, u: (T.max(g, 0) * u).astype("float16"), linear(h, gate), linear(h, up))
    y = each(lambda total, residual: total + f32(residual), linear(each(f32, hidden), down), x)
    return te.create_prim_func([*inputs, y])


def exact_arguments(func, m):
    """Small integers, on which every step is exact."""
    *inputs, y = arguments(func, {"m": m})
    poison(y)
    return [*(np.round(array * 0.6) for array in inputs), y]


def expected(x, gate, up, down, normalised=False):
    h = (x - x.max(1, keepdims=True) if normalised else x).astype("float64")
    hidden = (np.maximum(h @ gate.T, 0) * (h @ up.T)).astype("float16")
    return hidden.astype("float64") @ down.T + x


@on_each_machine
@pytest.mark.parametrize(
    "widths, normalised, kernels", [(NARROW, False, 1), (NARROW, True, 1), (WIDE, False, 2)]
)
def test_an_mlp_is_cut_only_if_it_is_wide(machine, widths, normalised, kernels):
    func = mlp(150, normalised, widths)
    heading, *parts = repr(tvm_tirx.explain(func, machine.arch)).splitlines()
    assert heading.count(", then ") == kernels - 1
    assert not any("left to TVM" in line for line in [heading, *parts])
    machine.run(func, args := exact_arguments(func, 150), ALL_CHECKERS)
    np.testing.assert_array_equal(args[-1], expected(*args[:-1], normalised))


def test_each_part_is_built_and_explained():
    report = tvm_tirx.explain(mlp(150, normalised=True), "sm_90a")
    assert report.fallback_reason is None and "left to TVM" not in str(report)
    assert "main_kernel_0, then main_kernel_1, then main_kernel_2, which are cut" in str(report)
    assert str(report).count("Plan(") == len(report.plans) == report.ptx.count(".entry ")
    assert "wgmma" in report.ptx


@pytest.mark.gpu
@pytest.mark.parametrize("normalised", [False, True])
@pytest.mark.parametrize("widths", [NARROW, WIDE])
def test_one_build_serves_every_batch(normalised, widths):
    kernel = GPU.build(func := mlp(M, normalised, widths))
    for m in (1, 150, 3000) if normalised else (0, 1, 150, 3000):
        GPU.call(kernel, args := exact_arguments(func, m))
        np.testing.assert_array_equal(args[-1], expected(*args[:-1], normalised))


@pytest.mark.gpu
def test_a_chain_replays_in_a_graph():
    import torch
    import tvm
    import tvm_ffi

    lib = tvm.compile(func := mlp(150), "cuda", tir_pipeline="tvm_tirx")
    tensors = [torch.from_numpy(array).cuda() for array in exact_arguments(func, 150)]
    lib(*tensors)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()), tvm_ffi.use_torch_stream():
        lib(*tensors)
    tensors[0].neg_()
    graph.replay()
    *inputs, y = (tensor.cpu().numpy() for tensor in tensors)
    np.testing.assert_array_equal(y, expected(*inputs))


@T.prim_func
def bare_loops(
    X: T.Buffer((64, 64), "float16"), W: T.Buffer((64, 64), "float16"), Y: T.Buffer((64, 64))
):
    """Two products, with a recurrence between them that no graph holds."""
    H = T.alloc_buffer((64, 64), "float16")
    for i, j in T.grid(64, 64):
        H[i, j] = T.float16(0)
    for i, j, k in T.grid(64, 64, 64):
        H[i, j] += X[i, k] * W[j, k]
    for i, j in T.grid(64, 63):
        H[i, j + 1] = T.max(H[i, j] - T.float16(1), H[i, j + 1])
    for i, j in T.grid(64, 64):
        Y[i, j] = 0.0
        for k in range(64):
            Y[i, j] += f32(H[i, k]) * f32(W[j, k])


def test_only_a_sequential_nest_is_left_to_the_fallback():
    report = tvm_tirx.explain(bare_loops, "sm_90a")
    assert report.fallback_reason is None and len(report.plans) == 2
    assert str(report).count("left to TVM") == 1 and "cut from" not in str(report)
    assert report.ptx.count(".entry ") == 3 and "wgmma" in report.ptx


@pytest.mark.gpu
def test_our_kernels_and_the_fallback_pass_a_tensor_on():
    x, w, y = args = exact_arguments(bare_loops, 64)
    GPU.run(bare_loops, args)
    h, steps = x.astype("float64") @ w.T, np.arange(64)
    np.testing.assert_array_equal(y, (np.maximum.accumulate(h + steps, 1) - steps) @ w.T)


def test_a_plan_is_for_one_kernel():
    with pytest.raises(tvm_tirx.ScheduleError, match="given a plan"):
        tvm_tirx.explain(bare_loops.with_attr("tvm_tirx.plan", {"stages": 2}), "sm_90a")
