"""Functions with no contraction, and problems stated with `define_tensor`."""

import json

import numpy as np
import pytest
from machines import ALL_CHECKERS, GPU, assert_rounded, mostly_on_the_gpu, poison
from programs import arguments, f32
from schedulable import PROGRAMS, check, softmax, transposed_sum
from tvm import te, tirx

import tvm_tirx
from tvm_tirx import Schedule, define_function, define_scalar, define_tensor

M = tirx.Var("m", "int64")


@mostly_on_the_gpu
@pytest.mark.parametrize(
    "name, func, sizes",
    [
        ("transpose", lambda: transposed_sum(131, 203), {}),
        ("transpose", lambda: transposed_sum(dtype="float32"), {}),
        ("transpose", lambda: transposed_sum(M), {"m": 136}),
        ("transpose", lambda: transposed_sum(M), {"m": 37}),
        ("softmax", lambda: softmax(M, 4096), {"m": 19}),
        ("softmax", lambda: softmax(M, 4096), {"m": 0}),
        ("softmax", lambda: softmax(9, 1001), {}),
        ("softmax", lambda: softmax(200, 72, "float32"), {}),
        ("softmax", lambda: softmax(9, 2**16 + 8), {}),
    ],
)
def test_any_size_with_no_step(machine, name, func, sizes):
    check(machine, Schedule(func()).func, PROGRAMS[name][1], ALL_CHECKERS, sizes)


def test_a_stored_fold_opens(tmp_path):
    """Release 0.1.0 had the field, and a `tile_n` that was the whole row."""
    func, path = softmax(), tmp_path / "record.json"
    schedule = Schedule(func)
    schedule["max"].rfactor(schedule["max"].split("n", 4, False)[0])
    tvm_tirx.TuningRecord(path).store(func, "sm_90a", plan := schedule.plan("sm_90a"))
    document = json.loads(path.read_text())
    ((_, entry),) = document["entries"].items()
    old = {name: x for name, x in entry["plan"].items() if name not in ("threads", "items")}
    entry["plan"] = old = old | {"fold": 4, "tile_n": 640}
    path.write_text(json.dumps(document))
    assert tvm_tirx.TuningRecord(path).lookup(func, "sm_90a") == plan
    assert tvm_tirx.explain(func.with_attr("tvm_tirx.plan", old), "sm_90a").plan == plan
    with pytest.raises(tvm_tirx.ScheduleError, match="no field 'fold'"):
        tvm_tirx.explain(func.with_attr("tvm_tirx.plan", {"fold": 4}), "sm_90a")


def test_a_row_kernel_is_ours_with_or_without_a_schedule():
    x, r = define_tensor((512, 256), name="X"), te.reduce_axis((0, 256), "r")
    squares = te.compute((512,), lambda i: te.sum(f32(x[i, r]) * f32(x[i, r]), r))
    func = define_function(x, te.compute(x.shape, lambda i, j: f32(x[i, j]) / squares[i]))
    assert tvm_tirx.explain(func, "sm_90a").plan.threads
    assert tvm_tirx.explain(Schedule(func).func, "sm_90a").plan.threads


@pytest.mark.gpu
def test_a_transpose_may_not_overwrite_its_input():
    import torch

    x = define_tensor((256, 256), name="X")
    func = Schedule(define_function(x, te.compute(x.shape, lambda i, j: x[j, i], "Y"))).func
    with pytest.raises(ValueError, match="Y overlaps the operand X"):
        GPU.build(func)(*[torch.zeros(256, 256, dtype=torch.bfloat16, device="cuda")] * 2)


@pytest.mark.parametrize(
    "options, strides",
    [
        ({}, []),
        ({"stride_order": (2, 0, 1)}, ["48", "1", "6"]),
        ({"contiguity": (False, True, True)}, ["X_stride0", "8", "1"]),
        ({"contiguity": (True, None, True)}, ["8", "0", "1"]),
        ({"strides": (100, "pitch", 1)}, ["100", "pitch", "1"]),
    ],
)
def test_declared_strides(options, strides):
    x = define_tensor((-1, 6, 8), name="X", **options)
    func = define_function(x, te.compute(x.shape, lambda *i: x[i]))
    assert [str(getattr(step, "value", step)) for step in func.params[0].strides] == strides


@pytest.mark.parametrize(
    "shape, options, reason",
    [
        ((4, 4), {"stride_order": (0, 0)}, "each of 0 to 1"),
        ((4, 4), {"contiguity": (True,)}, "has 2 axes"),
        ((4, 4), {"strides": (4, 1), "contiguity": True}, "has strides"),
        ((4, -2), {}, "X_size1 is -2"),
        ((4,), {"is_cpu": True}, r"must be \(\)"),
    ],
)
def test_a_bad_declaration_is_refused(shape, options, reason):
    with pytest.raises(ValueError, match=reason):
        define_tensor(shape, name="X", **options)


def test_pairs_of_fp4_are_declared_as_values():
    x = define_tensor((4, 64), "float4_e2m1fn_x2")
    assert (x.dtype, int(x.shape[1])) == ("float4_e2m1fn", 128)


@mostly_on_the_gpu
def test_a_defined_problem_runs(machine):
    a = define_tensor(("m", 88), np.float16, "A", contiguity=(False, True))
    b = define_tensor((136, 88), "float16", "B", stride_order=(0, 1))
    bias = define_tensor(("m", 136), "float32", "bias", contiguity=(None, True))
    alpha, beta = define_scalar(name="alpha"), define_tensor((), "float32", "beta", is_cpu=True)
    r = te.reduce_axis((0, 88), "r")
    total = te.compute(bias.shape, lambda i, j: te.sum(f32(a[i, r]) * f32(b[j, r]), r))
    c = te.compute(bias.shape, lambda i, j: alpha * total[i, j] + beta * bias[i, j], "C")
    schedule = Schedule(define_function(a, b, bias, alpha, beta, c))
    schedule["C"].split("n", 72)
    a, b, bias, alpha, beta, c = args = arguments(schedule.func, {"m": 200, "A_stride0": 96})
    poison(c)
    machine.run(schedule.func, args)
    assert_rounded(c, alpha * (a.astype("float64") @ b.T) + beta * bias, depth=88)
