"""Functions that are no single kernel, and so become several."""

import numpy as np
import pytest
from machines import ALL_CHECKERS, GPU, on_each_machine, poison
from programs import arguments, f32
from tvm import te, tirx
from tvm.script import tirx as T

import tvm_tirx

M = tirx.Var("m", "int32")


def linear(x, w):
    r = te.reduce_axis((0, w.shape[1]), "r")
    return te.compute((x.shape[0], w.shape[0]), lambda i, j: te.sum(x[i, r] * f32(w[j, r]), r))


def each(formula, *tensors):
    return te.compute(tensors[0].shape, lambda i, j: formula(*(x[i, j] for x in tensors)))


def mlp(m, normalised=False):
    shapes = {"X": (m, 72), "gate": (136, 72), "up": (136, 72), "down": (72, 136)}
    x, gate, up, down = inputs = [te.placeholder(s, "float16", name) for name, s in shapes.items()]
    h = x
    if normalised:
        r = te.reduce_axis((0, 72), "r")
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
    return (np.maximum(h @ gate.T, 0) * (h @ up.T)) @ down.T + x


@on_each_machine
def test_an_mlp_is_two_kernels(machine):
    func = mlp(150)
    heading, *parts = str(tvm_tirx.explain(func, machine.arch)).splitlines()
    assert heading.count(", then ") == 1 and not any("left to TVM" in line for line in parts)
    machine.run(func, args := exact_arguments(func, 150), ALL_CHECKERS)
    np.testing.assert_array_equal(args[-1], expected(*args[:-1]))


def test_each_part_is_built_and_explained():
    report = tvm_tirx.explain(mlp(150, normalised=True), "sm_90a")
    assert report.fallback_reason is None and len(report.plans) == 2
    assert "It is not one kernel, because" in str(report)
    assert str(report).count("left to TVM") == 1 and str(report).count("Plan(") == 2
    assert report.ptx.count(".entry ") >= 3 and "wgmma" in report.ptx


@pytest.mark.gpu
@pytest.mark.parametrize("normalised", [False, True])
def test_one_build_serves_every_batch(normalised):
    kernel = GPU.build(func := mlp(M, normalised))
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
    H = T.alloc_buffer((64, 64), "float16")
    for i, j in T.grid(64, 64):
        H[i, j] = T.float16(0)
    for i, j, k in T.grid(64, 64, 64):
        H[i, j] += X[i, k] * W[j, k]
    for i, j in T.grid(64, 64):
        Y[i, j] = 0.0
        for k in range(64):
            Y[i, j] += f32(H[i, k]) * f32(W[j, k])


def test_bare_loops_are_cut_too():
    assert len(tvm_tirx.explain(bare_loops, "sm_90a").plans) == 2


def test_a_plan_is_for_one_kernel():
    with pytest.raises(tvm_tirx.ScheduleError, match="given a plan"):
        tvm_tirx.explain(bare_loops.with_attr("tvm_tirx.plan", {"stages": 2}), "sm_90a")
