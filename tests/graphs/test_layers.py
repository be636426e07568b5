"""Each kind of convolution and of gradient gets the kernels meant for it, and PyTorch's answer."""

import random
from typing import NamedTuple

import numpy as np
import pytest
from binaries import assert_lean
from convolutions import from_topi
from graph_kernels import GRAPH_KERNELS, compiled
from machines import (
    ALL_CHECKERS,
    GPU,
    ON_GPU,
    SIMULATOR,
    assert_guards_intact,
    assert_rounded,
    guarded,
    poison,
)
from plans import draw_legal_plan
from programs import arguments
from tvm import te, tirx, topi

import tvm_tirx
from tvm_tirx.problem.problem import TYPICAL_SIZES
from tvm_tirx.workloads.convolution import Convolution, Form, output_size

torch = pytest.importorskip("torch")
ON_CPU = pytest.param(GRAPH_KERNELS, id="cpu")


class Layer(NamedTuple):
    made: str  # "x", "w" or "y"
    layout: str
    channels: int
    filters: int
    sizes: tuple
    taps: int
    stride: int = 1
    groups: int = 1
    dilation: int = 1
    dtype: str = "bfloat16"
    of_images: str = ""  # their layout, if it differs

    @property
    def have_channels_last(self):
        return [x == "last" for x in (self.of_images or self.layout, self.layout, self.layout)]

    def maths(self, images):
        rank, padding = len(self.sizes), (self.taps - 1) // 2 * (self.taps != self.stride)
        geometry = self.stride, padding, self.dilation
        shapes = (
            [images, self.channels, *self.sizes],
            [self.filters, self.channels // self.groups, *[self.taps] * rank],
            [images, self.filters, *(output_size(n, self.taps, *geometry) for n in self.sizes)],
        )
        forms = map(Form, shapes, self.have_channels_last)
        return Convolution(*forms, *([x] * rank for x in geometry), self.groups)

    def program(self, images=None):
        """The sums plus a residual. With no `images`, it is cut as for a large batch."""
        maths = self.maths(images or tirx.Var("images", "int64"))
        forms = {"x": maths.x, "w": maths.w, "y": maths.y}
        shapes = {name: form.compute(lambda _: 0, name).shape for name, form in forms.items()}
        tensors = {name: te.placeholder(x, self.dtype, name) for name, x in shapes.items()}
        residual = tensors.pop(self.made)
        sums = {"x": maths.images, "w": maths.weights, "y": maths.results}[self.made]
        total = sums(*tensors.values())
        out = te.compute(total.shape, lambda *i: (total[i] + residual[i]).astype(self.dtype), "out")
        func = te.create_prim_func([*tensors.values(), residual, out])
        return func.with_attr(TYPICAL_SIZES, {"images": 512})

    def check(self, machine, func, images=2, checkers=ALL_CHECKERS):
        *inputs, residual, out = args = list(map(guarded, arguments(func, {"images": images})))
        poison(out)
        machine.run(func, args, checkers)
        inputs.insert(at := "xwy".index(self.made), residual)
        tensors = [torch.tensor(x.astype("float64"), requires_grad=True) for x in inputs]
        pairs = zip(tensors, self.have_channels_last, strict=True)
        x, w, y = (tensor.movedim(-1, 1) if is_last else tensor for tensor, is_last in pairs)
        maths, none = self.maths(images), [0] * len(self.sizes)
        geometry = maths.stride, maths.padding, maths.dilation, False, none, self.groups
        (exact,) = torch.autograd.grad(
            (torch.convolution(x, w, None, *geometry) * y).sum(), tensors[at]
        )
        depth = y.numel() * w[0].numel() // out.size * self.stride ** len(self.sizes)
        assert_rounded(out, exact.numpy() + residual.astype("float64"), max(depth, 8))
        assert_guards_intact(out)


def kernels(func, arch="sm_90a"):
    """A word for each."""

    def word(part):
        if not part.problem:
            return "runs" if part.planned.stream.is_in_runs else "stream"
        windows = part.problem.contractions[0].windows
        return "product" if not windows else "phases" if windows.phases > 1 else "windows"

    whole = compiled(func, arch)
    return " ".join(map(word, whole.parts or [whole]))


LAYERS = {
    "channels first": (Layer("y", "first", 40, 48, (5, 7), 3), "stream stream windows"),
    "stem": (Layer("y", "last", 3, 32, (17, 20), 7, 2), "runs runs windows"),
    "patches": (Layer("y", "first", 3, 32, (16, 12), 4, 4), "runs product"),
    "groups": (Layer("y", "last", 64, 96, (19,), 3, groups=2), "stream windows"),
    "depthwise": (Layer("y", "last", 24, 24, (9, 13), 5, groups=24), "stream runs"),
    "depthwise, first": (Layer("y", "first", 8, 8, (13, 9), 3, 2, 8, dtype="float32"), "runs"),
    "depthwise, turned": (
        Layer("y", "last", 48, 48, (14, 14), 3, groups=48, of_images="first"),
        "stream stream runs",
    ),
    "flipped": (Layer("x", "last", 32, 40, (5, 6), 3, dilation=2), "windows"),
    "phases": (Layer("x", "last", 32, 40, (7, 10), 3, 2), "phases"),
    "empty phases": (Layer("x", "last", 64, 128, (8, 5, 7), 1, 2), "phases"),
    "phases, first": (Layer("x", "first", 32, 40, (7, 10), 3, 2), "stream stream phases"),
    "few channels": (Layer("y", "first", 16, 64, (16, 24), 1), "product"),
    "depthwise phases": (Layer("x", "last", 16, 16, (12, 11), 5, 2, 16), "stream runs"),
    "weights": (Layer("w", "last", 96, 64, (5, 6), 3, 2), "windows"),
    "weights by image": (Layer("w", "first", 16, 16, (40, 48), 1), "product stream"),
    "depthwise weights": (Layer("w", "last", 32, 32, (20, 21), 3, groups=32), "runs stream"),
}


@pytest.mark.parametrize("machine", [ON_CPU, ON_GPU])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer(machine, name):
    layer, expected = LAYERS[name]
    layer.check(machine, func := layer.program())
    assert kernels(func).startswith(expected)


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["phases", "weights", "channels first", "stem", "depthwise"])
def test_a_layer_on_blackwell(name):
    layer, _ = LAYERS[name]
    layer.check(SIMULATOR, func := layer.program(2 if name in ("phases", "weights") else None))
    assert_lean(tvm_tirx.explain(func, SIMULATOR.arch))


def test_a_deep_gradient_of_one_wave_is_taken_to_read_its_operands_once():
    assert kernels(Layer("w", "last", 512, 256, (28, 28), 1).program(64)) == "product"


@pytest.mark.parametrize("sizes", [(131, 512), (56, 56)])
def test_a_long_depthwise_sum_is_shared_among_threads(sizes):
    func = Layer("w", "last", 32, 32, sizes, 3, groups=32).program(4)
    assert kernels(func).startswith("runs stream")


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_narrow_tiles_of_summed_windows_assemble(dtype):
    func = Layer("w", "last", 72, 8, (96,), 3, dtype=dtype).program(1)
    plan = {"tile_n": 8, "swap": False, "copy_b": "repack"}
    assert_lean(tvm_tirx.explain(func.with_attr("tvm_tirx.plan", plan), "sm_90a"))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(24))
def test_random_layers(seed):
    rng = random.Random(seed)
    rank, groups = rng.choice([1, 2, 2, 3]), rng.choice([1, 1, 1, 2, 40])
    channels, filters = (groups * (1 if groups > 2 else rng.choice([3, 24, 64, 136])) for _ in "ck")
    sizes = tuple(round(2000 ** (1 / rank)) + rng.randint(0, 5) for _ in range(rank))
    window = rng.randint(1, 4), rng.choice([1, 2, 2, 3]), groups, rng.choice([1, 1, 2])
    kinds = "xwy"[seed % 3], rng.choice(["first", "last"])
    dtype = rng.choice(["bfloat16", "float16", "float32"])
    layer, images = Layer(*kinds, channels, filters, sizes, *window, dtype), rng.choice([1, 5])
    layer.check(GPU, layer.program(images), images)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(8))
def test_gradients_under_random_plans(seed):
    layer = Layer("xw"[seed % 2], "last", [64, 96, 40, 128][seed // 2], 72, (21, 18), 3, 2)
    plan = draw_legal_plan(func := layer.program(5), GPU.arch, seed)
    layer.check(GPU, func.with_attr("tvm_tirx.plan", plan), 5)


@pytest.mark.parametrize("machine", [ON_CPU, ON_GPU])
def test_topi_spreads_pads_and_flips_a_transposed_convolution(machine):
    options = (2, 2), 1, "float32", (1, 0)
    func = from_topi(topi.nn.conv2d_transpose_nchw, (4, 64, 9, 8), (64, 32, 3, 3), *options)
    x, w, y = args = arguments(func)
    poison(y)
    machine.run(func, args)
    x, w = (torch.tensor(array.astype("float64")) for array in (x, w))
    assert_rounded(y, torch.conv_transpose2d(x, w, None, 2, 1, (1, 0)).numpy(), 64 * 9)
    assert kernels(func).endswith("phases")


@pytest.mark.parametrize("machine", [ON_CPU, ON_GPU])
def test_what_is_computed_from_the_padding_is_not_taken_for_zero(machine):
    def shifted(x, w):
        padded = topi.nn.pad(x, (0, 0, 1, 1)) + tirx.const(1, x.dtype)
        return topi.nn.conv2d_nchw(padded, w, 1, 0, 1, "float32")

    x, w, y = args = arguments(func := from_topi(shifted, (2, 32, 8, 8), (32, 32, 3, 3)))
    machine.run(func, args)
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]) + np.float16(1)
    exact = torch.conv2d(*(torch.tensor(array.astype("float64")) for array in (padded, w)))
    assert_rounded(y, exact.numpy(), 32 * 9)


@pytest.mark.parametrize("machine", [pytest.param(SIMULATOR, id="sim"), ON_GPU])
def test_an_infinite_pixel_reaches_only_its_own_images_gradient(machine):
    x, dy = (te.placeholder((2, side, side, 64), "bfloat16") for side in (11, 9))
    p, q = (te.reduce_axis((0, 9), name) for name in "pq")

    def element(n, k, r, s, c):
        factors = x[n, p + r, q + s, c], dy[n, p, q, k]
        return te.sum(factors[0].astype("float32") * factors[1].astype("float32"), [p, q])

    func = te.create_prim_func([x, dy, te.compute((2, 64, 3, 3, 64), element)])
    x, dy, dw = arguments(func, {})
    x[1, :2] = np.inf
    poison(dw)
    machine.run(func, [x, dy, dw])
    windows = np.lib.stride_tricks.sliding_window_view(x[0].astype(float), (3, 3), (0, 1))
    assert_rounded(dw[0], np.einsum("pqcrs,pqk->krsc", windows, dy[0].astype(float)), 81)
