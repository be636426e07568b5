"""A recognised convolution is right under any plan, and so is a look-alike."""

import random

import numpy as np
import pytest
from binaries import assert_lean, sass_of
from convolutions import convolution, convolved, from_topi
from graph_kernels import GRAPH_KERNELS
from machines import ALL_CHECKERS, GPU, ON_GPU, assert_rounded, on_each_machine, poison
from plans import PLAIN, draw_legal_plan
from programs import arguments
from serial_threads import THREADS
from tvm import tirx, topi

import tvm_tirx
from tvm_tirx.errors import Unsupported
from tvm_tirx.problem import recognise

N, H, W, C = (tirx.Var(name, "int32") for name in "nhwc")
UNEVEN = {"stride": (2, 1), "dilation": (1, 2), "padding": [(1, 0), (2, 3)]}
# The shapes of X and W, the rest of the program, and the plan.
CASES = {
    "uneven_and_fused": (
        *((2, 13, 9, 72), (2, 2, 72, 40), UNEVEN | {"filters_last": True, "fused": True}),
        PLAIN | {"cluster_m": 2},
    ),
    "volumes_swapped_and_multicast": (
        *((2, 3, 4, 5, 16), (136, 2, 2, 2, 16), {"padding": 1, "stride": (1, 2, 1)}),
        PLAIN | {"tile_k": 16, "tile_n": 80, "swap": True, "cluster_m": 2},
    ),
    "sequences_split_unevenly": (
        *((2, 190, 136), (24, 3, 136), {"padding": (4, 0), "dilation": 2, "stride": 3}),
        PLAIN | {"tile_n": 24, "split_k": 2},
    ),
}
LAYERS = [(128, 56, 64), (128, 28, 128), (128, 14, 256), (16, 64, 512)]


def check(machine, func, sizes=None, checkers=False, fused=False, dtype=None, **form):
    *inputs, y = args = arguments(func, sizes or {})
    poison(y)
    machine.run(func, args, checkers)
    depth = inputs[1].size // y.shape[-1]
    assert_rounded(y, convolved(*inputs, **form), depth)


def planned(x, w, form, plan):
    """With a plan, a program that is not accelerated raises."""
    return convolution(x, w, **form).with_attr("tvm_tirx.plan", plan)


@on_each_machine
@pytest.mark.parametrize("name", CASES)
def test_case(machine, name):
    check(machine, planned(*CASES[name]), checkers=ALL_CHECKERS, **CASES[name][2])


@on_each_machine
def test_topi_with_the_default_plan(machine):
    func = from_topi(topi.nn.conv2d_nhwc, (2, 8, 7, 32), (3, 3, 32, 16), 1, 1, 1)
    func = func.with_attr("tvm_tirx.plan", {})
    check(machine, func, checkers=True, filters_last=True, padding=1)


@on_each_machine
@pytest.mark.parametrize("channels", [24, 5], ids=["by_tma", "repacked"])
def test_symbolic_sizes(machine, channels):
    form = {"padding": 1, "stride": 2}
    func = planned((N, H, W, C), (16, 3, 3, C), form, PLAIN | {"tile_n": 16})
    check(machine, func, {"n": 3, "h": 11, "w": 18, "c": channels}, checkers=ALL_CHECKERS, **form)


@pytest.mark.parametrize("machine", [ON_GPU])
@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn", "float32"])
def test_other_formats(machine, dtype):
    func = planned((4, 19, 17, 144), (72, 3, 3, 144), {"dtype": dtype, "padding": 1}, {})
    x, w, y = arguments(func)
    rng = np.random.default_rng(0)
    x[...], w[...] = (rng.integers(-2, 3, array.shape) for array in (x, w))  # so sums are exact
    poison(y)
    machine.run(func.with_attr("tvm_tirx.allow_tf32", True), [x, w, y])
    np.testing.assert_array_equal(y, convolved(x, w, padding=1))


def check_random(machine, seed, pixels):
    rng = random.Random(seed)
    rank, channels, filters = rng.randint(1, 3), 8 * rng.randint(1, 20), 8 * rng.randint(1, 40)
    sizes = [round(pixels ** (1 / rank)) + rng.randint(2, 5) for _ in range(rank)]
    taps = [rng.randint(2, 3), *(rng.randint(1, 3) for _ in sizes[1:])]
    form = {
        "stride": [rng.randint(1, 3) for _ in sizes],
        "dilation": [rng.randint(1, 2) for _ in sizes],
        "padding": [(rng.randint(1, 2), rng.randint(0, 2)) for _ in sizes],
        "filters_last": rng.random() < 0.5,
        "fused": rng.random() < 0.5,
        "dtype": rng.choice(["float16", "bfloat16"]),
    }
    w = (*taps, channels, filters) if form["filters_last"] else (filters, *taps, channels)
    func = convolution((rng.randint(1, 4), *sizes, channels), w, **form)
    assert tvm_tirx.candidate_plans(func, machine.arch, 1)  # or the drawing would never end
    plan = draw_legal_plan(func, machine.arch, seed) if seed % 3 else {}
    check(machine, func.with_attr("tvm_tirx.plan", plan), **form)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(18))
def test_random_convolutions_and_plans(seed):
    check_random(GPU, seed, pixels=4000)


@pytest.mark.parametrize(("batch", "side", "channels"), LAYERS)
def test_a_layer_assembles_with_im2col_loads(batch, side, channels):
    func = convolution((batch, side, side, channels), (channels, 3, 3, channels), padding=1)
    report = tvm_tirx.explain(func, "sm_90a")
    assert_lean(report)
    assert "IM2COL" in sass_of(report)


@pytest.mark.parametrize(
    ("x", "w", "form", "reason"),
    [
        ((1, 20, 20, 8), (8, 3, 3, 8), {"stride": 9}, "element_strides"),
        ((1, 2, 2, 2, 8), (8, 3, 1, 1, 8), {"padding": [(17, 0), (0, 0), (0, 0)]}, "lower_corner"),
        ((1, 9, 2, 2, 8), (8, 2, 1, 1, 8), {"padding": [(16, 16)], "dilation": 32}, "offsets"),
        ((1, 3, 3, 3, 3, 8), (8, 2, 2, 2, 2, 8), {}, "4 spatial axes"),
    ],
    ids=["stride", "padding", "dilation", "rank"],
)
@pytest.mark.parametrize("machine", [pytest.param(GRAPH_KERNELS, id="cpu"), ON_GPU])
def test_windows_that_tma_cannot_load_are_read_by_threads(machine, x, w, form, reason):
    with pytest.raises(tvm_tirx.ScheduleError, match=reason):
        tvm_tirx.explain(planned(x, w, form, {"stages": 2}), "sm_90a")
    report = tvm_tirx.explain(func := convolution(x, w, **form), "sm_90a")
    assert "IM2COL" not in sass_of(report)
    check(machine, func, **form)


def channels_first(x, w):
    return np.moveaxis(x, 1, -1), np.moveaxis(w, 1, -1), lambda y: np.moveaxis(y, -1, 1)


def depthwise(x, w):
    return x, np.einsum("rsc,ck->krsc", w[..., 0], np.eye(w.shape[2])), lambda y: y


LOOK_ALIKES = {
    "channels-last": (topi.nn.conv2d_nchw, (2, 8, 7, 6), (16, 8, 3, 3), channels_first),
    "depthwise": (topi.nn.depthwise_conv2d_nhwc, (2, 7, 6, 8), (3, 3, 8, 1), depthwise),
}


@pytest.mark.parametrize("machine", [THREADS, GRAPH_KERNELS, ON_GPU], ids=["fallback", "cpu", None])
@pytest.mark.parametrize("reason", LOOK_ALIKES)
def test_a_look_alike_from_topi_goes_through_its_graph(machine, reason):
    operator, x_shape, w_shape, as_dense = LOOK_ALIKES[reason]
    func = from_topi(operator, x_shape, w_shape, 1, 1, 1, out_dtype="float32")
    report = tvm_tirx.explain(func, "sm_90a")
    assert report.plan and report.cubin
    with pytest.raises(Unsupported, match=reason):
        recognise(func)
    x, w, y = args = arguments(func)
    poison(y)
    machine.run(func, args)
    *operands, as_written = as_dense(x, w)
    np.testing.assert_allclose(y, as_written(convolved(*operands, padding=1)), 1e-5, 1e-5)
