"""What shares a kernel in a Relax graph on Hopper, and that those kernels are right."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from machines import RARELY, SIMULATOR
from relax_models import (
    assert_close,
    check,
    constant,
    launches_of,
    lowered,
    module,
    normal,
    with_kernels,
)
from tvm import ir, relax
from tvm.relax import op

from tvm_tirx.ir import collect

WIDTH, SWAP = 128, [0, 2, 1, 3]
WEIGHTS = [normal(n, WIDTH, seed=i) / 11 for i, n in enumerate((128, 64, 64, 256, 256))]
BIASES = [normal(len(x), seed=i) for i, x in enumerate(WEIGHTS)]


def linear(x, number, has_bias=True):
    total = op.linear(x, constant(WEIGHTS[number]), None, "float32")
    total = total + constant(BIASES[number].float()) if has_bias else total
    return total.astype("bfloat16")


def exact_linear(x, number, has_bias=True):
    return F.linear(x, WEIGHTS[number].double(), BIASES[number].double() * has_bias)


def gate(x):
    h = op.nn.rms_norm(x, constant(BIASES[0]))
    return op.nn.silu(linear(h, 3)) * linear(h, 4)


def exact_gate(x):
    h = F.rms_norm(x, [WIDTH], BIASES[0].double(), 1e-5).bfloat16().double()
    return F.silu(exact_linear(h, 3)) * exact_linear(h, 4)


def written_out(q, k, v):
    q, k, v = (op.permute_dims(x, SWAP) for x in (q, k, v))
    scores = op.matmul(q, op.permute_dims(k, [0, 1, 3, 2]), "float32") * relax.const(0.125)
    return op.permute_dims(op.matmul(op.nn.softmax(scores).astype("bfloat16"), v), SWAP)


def exact_attention(q, k, v, mask=None):
    heads = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(*heads, mask, enable_gqa=True).transpose(1, 2)


def merged(x, has_bias=(True, True, True)):
    rows = list(x.ty.shape)[:2]
    layers = (linear(x, *pair) for pair in enumerate(has_bias))
    heads = (op.reshape(y, [*rows, n, 32]) for y, n in zip(layers, (4, 2, 2), strict=True))
    return op.nn.attention(*heads)


def exact_merged(x, has_bias=(True, True, True)):
    layers = (exact_linear(x, *pair).bfloat16().double() for pair in enumerate(has_bias))
    return exact_attention(*(y.unflatten(2, (-1, 32)) for y in layers))


def norm_of_sum(x, y):
    total = x + y
    wide = total.astype("float32")
    return relax.Tuple([total, wide * op.rsqrt(op.mean(wide * wide, -1, True))])


def exact_norm_of_sum(x, y):
    total = (x + y).bfloat16().double()
    return x + y, total * total.square().mean(-1, True).rsqrt()


FILTERS, TAPS = normal(64, 64, 3, 3) / 24, normal(64, 1, 3, 3) / 3
HEADS = [(2, 200, 2, 64)] * 3
GRAPHS = {  # the graph, its reference, its inputs' shapes, the symbolic sizes, and its kernels
    "a norm ahead of one row": (gate, exact_gate, [(1, WIDTH)], [], "stream"),
    "a gate": (gate, exact_gate, [(3000, WIDTH)], [3000], "stream product"),
    "written-out attention": (written_out, exact_attention, HEADS, [], "stream"),
    "merged layers": (merged, exact_merged, [(2, 150, WIDTH)], [], "product attention"),
    "of any length": (merged, exact_merged, [(3, 150, WIDTH)], [3, 150], "product attention"),
    "for one query": (merged, exact_merged, [(5, 1, WIDTH)], [], "product attention"),
    "one without a bias": (
        lambda x: merged(x, (True, False, True)),
        lambda x: exact_merged(x, (True, False, True)),
        [(2, 150, WIDTH)],
        [150],
        "stream attention",
    ),
    "a reshaped result": (
        lambda x: op.reshape(op.max(x, 1, keepdims=True), (7, 10)),
        lambda x: x.amax(1).reshape(7, 10),
        [(70, 200)],
        [],
        "stream",
    ),
    "running sums of many rows": (
        lambda x: op.cumsum(x, 1),
        lambda x: x.cumsum(1),
        [(4096, 300)],
        [],
        "stream",
    ),
    "a depthwise layer alone": (
        lambda x: op.nn.conv2d(x, constant(TAPS), groups=64, out_dtype="float32").astype(
            "bfloat16"
        ),
        lambda x: F.conv2d(x, TAPS.double(), groups=64),
        [(2, 64, 12, 14)],
        [],
        "stream",
    ),
    "a row kernel": (norm_of_sum, exact_norm_of_sum, [(70, 200)] * 2, [70], "stream"),
}


@with_kernels
@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_and_its_kernels(name, device):
    body, reference, shapes, symbolic, kinds = GRAPHS[name]
    inputs = [normal(*shape, seed=i) for i, shape in enumerate(shapes)]
    assert launches_of(module(body, *inputs, symbolic=symbolic)) == kinds.split()
    check(body, reference, inputs, device, 8 if body is not norm_of_sum else 1, symbolic)


@with_kernels
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_constant_with_odd_rows_is_padded_once(is_transposed, device):
    x, weight = normal(70, 72 + is_transposed), normal(72 + is_transposed, 203) / 8

    def body(x):
        return op.linear(x, constant(weight.T)) if is_transposed else op.matmul(x, constant(weight))

    held = collect(lowered(module(body, x))[0]["main"].body, ir.GenericConst)
    assert [x.value.shape for x in held if isinstance(x.ty, relax.TensorType)] == [
        (203, 80) if is_transposed else (72, 208)
    ]
    check(body, lambda x: x @ weight.double(), [x], device)


@with_kernels
@pytest.mark.parametrize("shape", [(4, 8, 2048), (1, 256, 16, 16)])
def test_a_convolution_stores_its_channels_first_for_a_reshape(shape, device):
    def body(x):
        y = op.nn.conv2d(op.permute_dims(x, [0, 3, 1, 2]), constant(FILTERS), out_dtype="float32")
        return op.nn.softmax(op.reshape(y, shape)).astype("bfloat16")

    def reference(x):
        return F.conv2d(x.permute(0, 3, 1, 2), FILTERS.double()).reshape(shape).softmax(-1)

    mod = module(body, x := normal(4, 18, 18, 64))
    names = [name.name_hint for name in lowered(mod)[0].functions]
    assert ["conv2d" in name for name in names if "transpose" in name] == [True]
    assert launches_of(mod) == ["product", "stream"]
    check(body, reference, [x], device)


@with_kernels
def test_a_convolution_of_a_concatenation_keeps_the_tensor_cores(device):
    def body(*parts):
        image, weight = op.nn.relu(op.concat(parts, 3)), constant(FILTERS.permute(0, 2, 3, 1))
        layouts = {"data_layout": "NHWC", "kernel_layout": "OHWI", "out_dtype": "float32"}
        return op.nn.conv2d(image, weight, padding=1, **layouts).astype("bfloat16")

    def reference(*parts):
        image = torch.cat(parts, 3).relu().permute(0, 3, 1, 2)
        return F.conv2d(image, FILTERS.double(), padding=1).permute(0, 2, 3, 1)

    parts = [normal(4, 16, 16, 32, seed=i) for i in range(2)]
    assert launches_of(module(body, *parts)) == ["stream", "product"]
    check(body, reference, parts, device)


BEHIND = torch.arange(24)[:, None] - torch.arange(40)
MASKS = {  # what each query sees, and whether the kernel needs a bias for that
    "all": (BEHIND < 99, False),
    "causal": (BEHIND >= 0, False),
    "a window at the end": ((BEHIND >= -16) & (BEHIND < -9), False),
    "a band": (BEHIND.abs() < 4, True),
    "two kinds": (torch.stack([BEHIND >= 0, BEHIND >= -16]), True),
    "an empty row": (BEHIND > 0, True),
}


@with_kernels
@pytest.mark.parametrize("name", MASKS)
def test_a_constant_mask_needs_no_bias_if_it_is_causal(name, device):
    (seen, has_bias), inputs = MASKS[name], [normal(1, n, 2, 16, seed=n) for n in (24, 40, 40)]
    seen = seen.reshape(1, -1, 24, 40)

    def body(q, k, v):
        sides = (constant(torch.tensor(x).bfloat16()) for x in (0, -math.inf))
        return op.nn.attention(q, k, v, op.where(constant(seen), *sides))

    _, programs = lowered(module(body, *inputs))
    assert [len(x.params) for x in programs.values()] == [4 + has_bias]
    check(body, lambda *x: exact_attention(*x, seen), inputs, device, 4)


@RARELY
def test_attention_reads_merged_rows_in_the_simulator():
    _, programs = lowered(module(merged, normal(2, 150, WIDTH)), "sm_100a")
    (program,), rows = programs.values(), normal(2, 150, 256)
    given = rows.float().numpy().astype(ml_dtypes.bfloat16)
    out = np.full((2, 150, 4, 32), np.nan, ml_dtypes.bfloat16)
    SIMULATOR.run(program, [given, given, given, out])
    exact = exact_attention(*rows.double().unflatten(2, (8, 32)).split([4, 2, 2], 2))
    assert_close(torch.from_numpy(out.astype("float32")).bfloat16(), exact, 4)


@with_kernels
@pytest.mark.parametrize("offset", [0, 3000])
def test_the_moments_of_a_long_row_are_joined_from_those_of_its_runs(offset, device):
    def body(x, ones):
        return relax.Tuple([op.nn.layer_norm(x, ones, ones, [1, 2]), op.variance(x, [1, 2])])

    def reference(x, ones):
        return F.layer_norm(x, ones.shape, ones, ones), x.var((1, 2), correction=0)

    x = normal(2, 70, 4000, dtype=torch.float32) + normal(2, 70, 1, dtype=torch.float32) + offset
    assert len(launches_of(module(lambda x: op.variance(x, [1, 2]), x))) <= 2
    check(body, reference, [x, torch.ones(70, 4000)], device)
