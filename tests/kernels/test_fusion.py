"""What follows a contraction stays in its kernel, and is as accurate as the output's type."""

import math
import random
import re
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from binaries import assert_lean, sass_of
from machines import GPU, SIMULATOR, mostly_on_the_gpu, poison, product_of
from programs import arguments, f32
from tvm import te, tirx
from tvm.script import tirx as T

import tvm_tirx

M, N, K = 72, 136, 88

# Each formula takes one of these, so it is both the program and its reference.
SYMBOLS = SimpleNamespace(
    max=tirx.max, where=tirx.Select, erf=tirx.erf, tanh=tirx.tanh, sigmoid=tirx.sigmoid
)
NUMBERS = SimpleNamespace(
    max=np.maximum,
    where=np.where,
    erf=np.vectorize(math.erf),
    tanh=np.tanh,
    sigmoid=lambda x: 1 / (1 + np.exp(-x)),
)
ACTIVATIONS = {
    "silu": lambda f, x: x * f.sigmoid(x),
    "gelu": lambda f, x: 0.5 * x * (1 + f.erf(x * math.sqrt(0.5))),
    "tanh_gelu": lambda f, x: (
        0.5 * x * (1 + f.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    ),
}


def linear(a, b):
    k = te.reduce_axis((0, a.shape[1]), "k")
    shape = a.shape[0], b.shape[0]
    return te.compute(shape, lambda i, j: te.sum(f32(a[i, k]) * f32(b[j, k]), k), "total")


def output(like, dtype, element, name="Y"):
    return te.compute(like.shape, lambda i, j: element(i, j).astype(dtype), name)


def matrices(**shapes):
    return [te.placeholder(shape, "bfloat16", name) for name, shape in shapes.items()]


def halves(func, seed=0):
    """Multiples of a half, on which float32's sums and products are exact."""
    arrays = filter(np.ndim, arguments(func, seed=seed))
    return [(np.round(array * 2) / 2).astype(array.dtype) for array in arrays]


def assert_accurate(actual, exact, slack):
    """Within the output's rounding and `slack`, with NaN and infinity just where they belong."""
    kind, seen = ml_dtypes.finfo(actual.dtype), actual.astype(np.float64)
    rounded = exact.astype(actual.dtype).astype(np.float64)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(seen[~finite], rounded[~finite])
    half_ulp = np.maximum(np.abs(exact) * float(kind.eps), float(kind.smallest_subnormal)) / 2
    np.testing.assert_array_less(np.abs(seen - exact)[finite], (half_ulp + slack)[finite])


def slack_of(name, x, exact):
    """What the source loses in float32: 1 + erf and 1 + tanh cancel, and exp overflows."""
    lost = 2.0**-120 if name == "silu" else 2.0**-22 * np.clip(-x, 0, 8)
    return 2.0**-21 * np.abs(exact) + lost


def random_graph(seed):
    """A formula for three outputs, which share steps. It takes a sum and the other inputs."""
    steps = [
        lambda f, x, y, z: x + y,
        lambda f, x, y, z: y - x * z,
        lambda f, x, y, z: f.max(x, y) + z,
        lambda f, x, y, z: f.where(y < z, x, -x),
    ]

    def formula(f, total, *inputs):
        rng, values = random.Random(seed), [total]
        for z in rng.sample(inputs * 2, 2 * len(inputs)):
            values.append(rng.choice(steps)(f, values[-1], rng.choice([*values, *inputs]), z))
        return values[-1], *rng.sample(values[:-1], 2)

    return formula


def graph_program(seed):
    a, b, row, full = matrices(A=(M, K), B=(N, K), row=(N,), full=(M, N))
    column, total = te.placeholder((M,), "float32", "column"), linear(a, b)

    def values(i, j):
        return random_graph(seed)(SYMBOLS, total[i, j], f32(row[j]), column[i], f32(full[i, j]))

    outputs = [
        output(total, dtype, lambda i, j, at=at: values(i, j)[at], f"Y{at}")
        for at, dtype in enumerate(["bfloat16", "float32", "float16"])
    ]
    return te.create_prim_func([a, b, row, column, full, *outputs])


@T.prim_func(s_tir=True)
def in_place(
    A: T.Buffer((M, K), "bfloat16"),
    B: T.Buffer((N, K), "bfloat16"),
    C: T.Buffer((M, N), "float32"),
    alpha: T.float32,
    beta: T.float32,
):
    for i, j in T.grid(M, N):
        C[i, j] = beta * C[i, j]
        for k in range(K):
            C[i, j] += alpha * f32(A[i, k]) * f32(B[j, k])


def gated(activation):
    x, w_gate, w_up = matrices(X=(M, K), Wgate=(N, K), Wup=(N, K))
    gate, up = linear(x, w_gate), linear(x, w_up)
    y = output(up, "bfloat16", lambda i, j: activation(SYMBOLS, gate[i, j]) * up[i, j])
    return te.create_prim_func([x, w_gate, w_up, y])


def sum_of_contractions():
    operands = matrices(A=(M, K), B=(N, K), C=(M, 16), D=(N, 16), E=(M, 200), F=(N, 200))
    first, second, third = map(linear, operands[::2], operands[1::2])
    y = output(first, "float32", lambda i, j: first[i, j] + 2 * second[i, j] - third[i, j])
    return te.create_prim_func([*operands, y])


def activations(dtype):
    a, b = matrices(A=(256, 16), B=(16, 16))
    total = linear(a, b)
    outputs = [
        output(total, dtype, lambda i, j, formula=formula: formula(SYMBOLS, total[i, j]), name)
        for name, formula in ACTIVATIONS.items()
    ]
    return te.create_prim_func([a, b, *outputs])


PROGRAMS = {
    "graph": lambda: graph_program(0),
    "in_place": lambda: in_place,
    "swiglu": lambda: gated(ACTIVATIONS["silu"]),
    "geglu": lambda: gated(ACTIVATIONS["gelu"]),
    "sum_of_contractions": sum_of_contractions,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_is_one_lean_kernel(name):
    report = tvm_tirx.explain(PROGRAMS[name](), "sm_90a")
    spares = str(report).count("max_cluster")  # for a part of a GPU
    assert report.ptx.count(".entry ") == 1 + spares and "wgmma" in report.ptx
    assert_lean(report)


@mostly_on_the_gpu
@pytest.mark.parametrize("seed", range(6))
def test_any_elementwise_graph(machine, seed):
    func = graph_program(seed)
    assert tvm_tirx.explain(func, machine.arch).ptx.count(".entry ") == 1
    a, b, row, column, full, *outputs = args = halves(func, seed)
    inputs = (x.astype(np.float64) for x in (row, column[:, None], full))
    expected = random_graph(seed)(NUMBERS, product_of(a, b), *inputs)
    for actual in outputs:
        poison(actual)
    machine.run(func, args)
    for actual, exact in zip(outputs, expected, strict=True):
        rounded = exact.astype(actual.dtype)
        np.testing.assert_array_equal(actual.astype(np.float64), rounded.astype(np.float64))


@mostly_on_the_gpu
def test_an_output_updated_in_place(machine):
    a, b, c, alpha, beta = args = [*halves(in_place), 1.5, -2.5]
    exact = alpha * product_of(a, b) + beta * c
    machine.run(in_place, args)
    np.testing.assert_array_equal(c, exact)


@mostly_on_the_gpu
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_two_contractions_that_share_an_operand(machine, name):
    func = gated(ACTIVATIONS[name])
    x, w_gate, w_up, y = args = halves(func)
    gate, up = product_of(x, w_gate), product_of(x, w_up)
    active = ACTIVATIONS[name](NUMBERS, gate)
    poison(y)
    machine.run(func, args)
    assert_accurate(y, active * up, slack_of(name, gate, active) * np.abs(up))


def test_splits_of_k_exchange_sums_of_different_depths_at_once():
    func = sum_of_contractions().with_attr("tvm_tirx.plan", {"split_k": 2})
    waits_for_the_inbox = r"mbarrier_wait\(.*, 0\)\n"
    assert len(re.findall(waits_for_the_inbox, tvm_tirx.lower(func, "sm_100a").script())) == 1


@mostly_on_the_gpu
@pytest.mark.parametrize("split_k", [1, 2])
def test_a_sum_of_contractions(machine, split_k):
    func = sum_of_contractions().with_attr("tvm_tirx.plan", {"split_k": split_k})
    *operands, y = args = halves(func)
    first, second, third = map(product_of, operands[::2], operands[1::2])
    poison(y)
    machine.run(func, args)
    np.testing.assert_array_equal(y, first + 2 * second - third)


def check_activations(run, dtype, seed):
    """Each sum is one exact product: tiny, huge, near where the curves bend, or not finite."""
    rng = np.random.default_rng(seed)
    a, b, *outputs = args = arguments(activations(dtype))
    wide = rng.choice([-1, 1], 100) * 2 ** rng.uniform(-100, 126, 100)
    special = [np.nan, np.inf, -np.inf, 0, -60, -88, 60000]
    a[...] = b[...] = 0
    a[:, 0], b[:, 0] = [*wide, *special, *rng.normal(0, 3, 149)], rng.uniform(1, 2, 16)
    for actual in outputs:
        actual[...] = 111  # NaN is among the right answers.
    run(args)
    with np.errstate(all="ignore"):
        x = np.outer(a[:, 0].astype(np.float64), b[:, 0].astype(np.float64))
        for actual, (name, formula) in zip(outputs, ACTIVATIONS.items(), strict=True):
            exact = formula(NUMBERS, x)
            assert_accurate(actual, exact, slack_of(name, x, exact))


def test_activations_are_accurate_in_the_simulator():
    check_activations(lambda args: SIMULATOR.run(activations("bfloat16"), args), "bfloat16", 0)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_activations_are_accurate_on_the_gpu(dtype):
    kernel = GPU.build(activations(dtype))
    for seed in range(20):
        check_activations(lambda args: GPU.call(kernel, args), dtype, seed)


def test_outputs_share_the_activation_of_a_sum_and_a_bias():
    a, b, bias = matrices(A=(M, K), B=(N, K), bias=(N,))
    total = linear(a, b)

    def gate(i, j):
        return tirx.sigmoid(total[i, j] + f32(bias[j]))

    gates = output(total, "bfloat16", gate, "gates")
    gated = output(total, "bfloat16", lambda i, j: gate(i, j) * total[i, j], "gated")
    func = te.create_prim_func([a, b, bias, gates, gated])
    plan = {"tile_m": 64, "tile_n": 64, "consumers": 1, "split_k": 1}
    report = tvm_tirx.explain(func.with_attr("tvm_tirx.plan", plan), "sm_90a")
    assert sass_of(report).count("MUFU.EX2") == 32  # the values of one thread
