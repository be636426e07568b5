"""Products that quantise their output or dequantise their weights, against NumPy."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from binaries import assert_lean, early_uses_of_sums, sass_of
from machines import (
    ALL_CHECKERS,
    GPU,
    SIMULATOR,
    assert_rounded,
    mostly_on_the_gpu,
    on_each_machine,
    poison,
    product_of,
)
from programs import arguments
from quantised_programs import CODES, E4M3, E8M0, f32, quantised_output, quantised_weights
from tvm import te, tirx

import tvm_tirx

ALONE = {"cta_group": 1, "cluster_m": 1, "cluster_n": 1, "split_k": 1}


def check_output(machine, shape, plan, block=128, scale_dtype="float32", **form):
    """The inputs make every sum exact in any order, so the outputs must match bit for bit."""
    func = quantised_output(*shape, block, scale_dtype, **form)
    func = func if plan is None else func.with_attr("tvm_tirx.plan", plan)
    args = arguments(func)
    count = 2 + form.get("bias", False)
    (a, b, *bias), (s, q, *kept) = args[:count], args[count:]
    for array in (a, b, *bias):
        array[...] = np.round(array.astype("float32") * 32) / 16
    a[len(a) // 2] = 0
    for array in (s, q, *kept):
        poison(array)
    machine.run(func, args, ALL_CHECKERS)

    y = a.astype("float32") @ b.astype("float32").T + sum(bias)
    peak = abs(y).reshape(len(y), -1, block).max(2)
    scales = (np.maximum(peak, np.float32(1e-4)) / np.float32(448)).astype(scale_dtype)
    codes = (y / scales.astype("float32").repeat(block, 1)).clip(-448, 448).astype(E4M3)
    for actual, expected in zip((s, q, *kept), (scales, codes, y), strict=False):
        np.testing.assert_array_equal(actual.astype("float32"), expected.astype("float32"))


@on_each_machine
def test_fp8_output(machine):
    shape = (136, 384, 72) if machine is SIMULATOR else (2100, 2176, 328)
    check_output(machine, shape, ALONE | {"tile_n": 256} if machine is SIMULATOR else {})


@mostly_on_the_gpu
@pytest.mark.parametrize(
    "plan, form",
    [
        ({}, {"block": 32, "scale_dtype": E8M0, "bias": True}),
        ({"tile_n": 256, "tile_m": 128}, {"keeps_y": True}),
        ({"stream_k": 1, "tile_n": 160}, {"block": 32}),
        ({"split_k": 2, "tile_n": 96}, {"block": 16, "scale_dtype": "bfloat16"}),
        ({"store_stages": 0}, {"block": 64}),
    ],
)
def test_other_fp8_outputs(machine, plan, form):
    shape, few_ctas = ((1100, 384, 200), {}) if machine is GPU else ((100, 384, 200), ALONE)
    check_output(machine, shape, few_ctas | plan, **form)


def test_fp8_output_is_converted_in_pairs_and_stored_by_tma():
    report = tvm_tirx.explain(quantised_output(4096, 14336, 4096), "sm_90a")
    assert_lean(report)
    assert "cvt.rn.satfinite.e4m3x2.f32" in report.cuda and "UTMASTG" in sass_of(report)


def test_a_plan_must_hold_whole_blocks():
    func = quantised_output(256, 256, 64)
    for plan, reason in (({"tile_n": 64}, "whole blocks"), ({"swap": True}, "swap=False")):
        with pytest.raises(tvm_tirx.ScheduleError, match=reason):
            tvm_tirx.explain(func.with_attr("tvm_tirx.plan", plan), "sm_90a")


@on_each_machine
def test_a_block_of_another_length_is_a_row_of_its_own(machine):
    report = tvm_tirx.explain(quantised_output(64, 96, 64, block=24), machine.arch)
    assert "max over column < 24" in repr(report)
    check_output(machine, (64, 96, 64), None, block=24)


def check_weights(machine, shape, plan, codes="int4", group=128, **form):
    func = quantised_weights(*shape, codes, group, **form).with_attr("tvm_tirx.plan", plan)
    x, q, s, *zeros, y = args = arguments(func, {"m": 19})
    q[...] = np.frombuffer(np.random.default_rng(0).bytes(q.nbytes), q.dtype).reshape(q.shape)
    s[...] = s / 128
    poison(y)
    machine.run(func, args, ALL_CHECKERS)

    q, s, *zeros = (array.T if form.get("k_first") else array for array in (q, s, *zeros))
    _, packing, code_of = CODES[codes]
    r = np.arange(shape[2])
    code = code_of(SimpleNamespace(Select=np.where), q[:, r // packing].astype(int), r % packing)
    code -= sum(z[:, r // group] for z in zeros)
    w = (code * s[:, r // group].astype("float64")).astype(form.get("computed_in", x.dtype))
    assert_rounded(y, product_of(x, w), shape[2])


@on_each_machine
def test_int4_weights(machine):
    shape = (19, 136, 384) if machine is SIMULATOR else (16, 2600, 4096)
    check_weights(machine, shape, {"tile_k": 64, "split_k": 1} if machine is SIMULATOR else {})


WEIGHTS = [
    *(({}, {"codes": codes}) for codes in CODES),
    ({}, {"zeros": True, "group": 32, "dtype": "float16"}),
    ({}, {"zeros": True, "codes": "int4 in words", "k_first": True}),
    ({}, {"computed_in": "float32"}),
    ({}, {"computed_in": "float32", "codes": "int8", "group": 64, "dtype": "float16"}),
    ({"stream_k": 1, "tile_k": 64}, {"group": 48}),
    ({"split_k": 3, "tile_k": 64}, {"group": 48}),
    ({"cluster_n": 2, "tile_m": 256}, {"codes": "int8", "group": 4096}),
    ({"cluster_m": 2, "tile_n": 128}, {}),
]


@mostly_on_the_gpu
@pytest.mark.parametrize("plan, form", WEIGHTS, ids=str)
def test_other_weights(machine, plan, form):
    shape, few_ctas = ((300, 264, 448), {}) if machine is GPU else ((8, 136, 448), ALONE)
    check_weights(machine, shape, few_ctas | plan, **form)


@pytest.mark.gpu
def test_weights_serve_any_batch():
    check_weights(GPU, (tirx.Var("m", "int32"), 264, 512), {})


@pytest.mark.parametrize("codes, converts", [("int4", 0), ("signed int4", 0), ("int8", 1)])
def test_weights_are_computed_in_registers(codes, converts):
    report = tvm_tirx.explain(quantised_weights(16, 14336, 4096, codes), "sm_90a")
    assert_lean(report)
    assert re.search(r"HGMMA\S+ R\d+, R\d+, gdesc", sass := sass_of(report))
    assert ("I2F" in sass, "lop3" in report.cuda) == (converts, not converts)


def test_no_sum_is_copied_while_its_last_dot_runs():
    """ptxas does that after this loop, if a dot with A in registers is left running."""
    func = quantised_weights(300, 264, 448, group=48)
    plan = {"stream_k": 1, "tile_m": 128, "tile_n": 8, "tile_k": 64, "ping_pong": False}
    assert not early_uses_of_sums(tvm_tirx.explain(func.with_attr("tvm_tirx.plan", plan), "sm_90a"))


def test_a_weight_is_never_rounded_unasked():
    x, q = te.placeholder((16, 256), "bfloat16", "X"), te.placeholder((128, 256), "int8", "Q")
    r = te.reduce_axis((0, 256), "r")
    y = te.compute((16, 128), lambda i, j: te.sum(f32(x[i, r]) * (f32(q[j, r]) + 0.3), r))
    report = tvm_tirx.explain(func := te.create_prim_func([x, q, y]), "sm_90a")
    assert report.plan.threads and "wgmma" not in report.ptx
    with pytest.raises(tvm_tirx.ScheduleError, match="would round it to bfloat16"):
        tvm_tirx.explain(func.with_attr("tvm_tirx.plan", {"stages": 2}), "sm_90a")


@mostly_on_the_gpu
def test_gptq_packs_its_zero_points_along_n(machine):
    shapes = ((24, 256), "float16"), ((32, 136), "int32"), ((2, 17), "int32"), ((2, 136), "float16")
    x, q, z, s = inputs = [te.placeholder(*declared) for declared in shapes]

    def code(q, z, j, r):
        return (q[r // 8, j] >> r % 8 * 4 & 15) - ((z[r // 128, j // 8] >> j % 8 * 4 & 15) + 1)

    w = te.compute((136, 256), lambda j, r: code(q, z, j, r).astype("float16") * s[r // 128, j])
    r = te.reduce_axis((0, 256), "r")
    y = te.compute((24, 136), lambda i, j: te.sum(f32(x[i, r]) * f32(w[j, r]), r))
    func = te.create_prim_func([*inputs, y]).with_attr("tvm_tirx.plan", ALONE)
    x, q, z, s, y = args = arguments(func)
    for words in (q, z):
        words[...] = np.random.default_rng(0).integers(-(2**31), 2**31, words.shape)
    poison(y)
    machine.run(func, args, ALL_CHECKERS)
    j, r = np.ogrid[:136, :256]
    assert_rounded(y, product_of(x, code(q, z, j, r).astype("float16") * s[r // 128, j]), 4096)
