"""float32 products run on the tensor cores, and lose nothing of float32's precision or range."""

from dataclasses import replace

import numpy as np
import pytest
from binaries import assert_lean, sass_of
from convolutions import convolution, convolved
from machines import (
    ALL_CHECKERS,
    GPU,
    assert_guards_intact,
    guarded,
    mostly_on_the_gpu,
    on_each_machine,
    poison,
    product_of,
)
from programs import arguments, matmul
from tvm import te, tirx
from tvm.script import tirx as T

import tvm_tirx
from tvm_tirx import tile
from tvm_tirx.errors import Unsupported
from tvm_tirx.planner.portfolio import portfolio
from tvm_tirx.planner.products import ProductSpace
from tvm_tirx.planner.products.describe import describe
from tvm_tirx.problem import recognise
from tvm_tirx.tile_ir.float32 import COMPENSATED_COLUMNS, FEW_ROWS

F32, LIMITS = "float32", np.finfo(np.float32)
TILES = {"tile_m": 128, "tile_k": 32, "split_k": 1, "stream_k": 0, "swap": False}
PLANS = {
    "narrow_and_split_in_the_kernel": TILES | {"tile_n": 16, "copy_b": "tma"},
    "repacked": TILES | {"tile_n": 48, "copy_b": "repack"},
}
INPUTS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "positive": lambda rng, shape: rng.uniform(size=shape),
    "wide": lambda rng, shape: rng.normal(size=shape) * 2 ** rng.uniform(-12, 12, shape),
}


def run(machine, func, *inputs, check=False):
    *_, output = func.params
    poison(c := guarded(np.empty([int(size) for size in output.shape], F32)))
    machine.run(func, [*(guarded(x.astype(F32)) for x in inputs), c], check)
    assert_guards_intact(c)
    return c


def products(machine, pairs, plan, check=False):
    """The product of each pair of matrices, from one call."""
    a, b = (np.stack(side) for side in zip(*pairs, strict=True))
    func = matmul(a.shape[1], *b.shape[1:], F32, batch=(len(a),))
    return run(machine, func.with_attr("tvm_tirx.plan", plan), a, b, check=check)


def in_float32(a, b):
    """The sum in order, with one rounding for each term."""
    total, a, b = np.zeros((len(a), len(b)), F32), a.astype(np.float64), b.astype(np.float64)
    with np.errstate(all="ignore"):
        for column, row in zip(a.T, b.T, strict=True):
            total = (total + np.outer(column, row)).astype(F32)
    return total


def assert_as_float32(actual, a, b, **form):
    """Each element is within a few of float32's roundings of the terms' sizes."""
    error = np.abs(actual - product_of(a, b, **form))
    assert (error <= 4 * LIMITS.eps * product_of(np.abs(a), np.abs(b), **form)).all()


def assert_no_worse(actual, a, b):
    exact = product_of(a, b)
    scale = np.sqrt(product_of(a * a, b * b)) + np.abs(exact)  # so that every element counts
    ours, theirs = (np.linalg.norm((x - exact) / scale) for x in (actual, in_float32(a, b)))
    assert ours <= theirs


def drawn(kind, m, n, k):
    rng = np.random.default_rng(0)
    return [INPUTS[kind](rng, (rows, k)).astype(F32) for rows in (m, n)]


@mostly_on_the_gpu
@pytest.mark.parametrize("k", [3, 12, 16, 40, 256, 8192])
def test_the_error_is_no_more_than_that_of_float32(machine, k):
    pairs = [drawn(kind, 128, 96, k) for kind in INPUTS]
    for c, (a, b) in zip(products(machine, pairs, {}), pairs, strict=True):
        assert_no_worse(c, a, b)


@mostly_on_the_gpu
def test_with_few_columns_the_error_does_not_grow_with_k(machine):
    """cuBLAS sums such products as a tree, which is far more exact than a loop."""
    pairs = [drawn(kind, 128, 8, 8192) for kind in ("normal", "positive")]
    for c, pair in zip(products(machine, pairs, TILES | {"tile_n": 8}), pairs, strict=True):
        exact = product_of(*pair)
        assert np.linalg.norm(c - exact) < 0.75 * LIMITS.eps * np.linalg.norm(exact)


@mostly_on_the_gpu
@pytest.mark.parametrize("division", [{"split_k": 8}, {"stream_k": 1}], ids=["split", "streamed"])
def test_dividing_k_adds_no_error(machine, division):
    """Only the pieces' own roundings are added, and those are smaller than the whole's."""
    a, b = pair = drawn("positive", 128, 8, 6144)
    a[5, 5] = np.inf
    plan = TILES | {"tile_n": 8, "cluster_m": 1, "cluster_n": 1}
    whole, divided = (products(machine, [pair], plan | fields)[0] for fields in ({}, division))
    exact, finite = product_of(a, b), np.arange(128) != 5
    errors = [np.linalg.norm(c[finite] - exact[finite]) for c in (whole, divided)]
    assert errors[1] < 1.3 * errors[0] and (divided[5] == np.inf).all()


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
@pytest.mark.parametrize("n, k", [(16384, 1024), (512, 16384)])
def test_few_rows_get_a_compensated_kernel(arch, n, k):
    product = describe(recognise(matmul("m", n, k, F32)), arch, {})
    choices = portfolio(lambda m: ProductSpace(replace(product, m=m)), {})
    (first,) = (x for x in choices if x.spans[0].after < 1)
    assert first.plan.tile_n <= COMPENSATED_COLUMNS and first.spans[0].last >= FEW_ROWS


def with_special_values(x, first):
    nan = np.array(0x7FFFFFFF, np.uint32).view(F32)  # which rounding its bits would carry out of
    special = np.inf, -np.inf, nan, LIMITS.max, -LIMITS.max, LIMITS.smallest_subnormal, 0
    for i, value in enumerate(special):
        x[first + 9 * i, 7 * i] = x[first + 9 * i + 1, 0] = value
    x[first + 2 : first + 5] *= np.array([[1e-39], [1e18], [1e-21]], F32)
    return x


@on_each_machine
@pytest.mark.parametrize("name", PLANS)
def test_precision_and_range(machine, name):
    """One call takes ordinary values, special ones, and the identity on each side."""
    rng, identity = np.random.default_rng(0), np.eye(size := 72, dtype=F32)
    # Any finite values, any that the parts can hold, and subnormal ones.
    bits = rng.integers(0, [[[0x7F800000]], [[0x5F000000]], [[0x00800000]]], (3, size, size))
    kept = (bits | rng.integers(0, 2, bits.shape) << 31).astype(np.uint32).view(F32)
    wide = drawn("wide", size, size, size)
    a, b = map(with_special_values, drawn("normal", size, size, size), (0, 5))
    pairs = [wide, (a, b), *((x, identity) for x in kept), *((identity, x.T) for x in kept)]
    of_wide, c, *copies = products(machine, pairs, PLANS[name], ALL_CHECKERS)

    assert_no_worse(of_wide, *wide)
    np.testing.assert_array_equal(copies, [*kept, *kept])
    expected = in_float32(a, b)
    finite = np.isfinite(expected)
    assert np.isnan(expected).any() and np.isinf(expected).any() and finite.mean() > 0.5
    np.testing.assert_array_equal(c[~finite], expected[~finite])
    with np.errstate(invalid="ignore"):
        bound = 4 * LIMITS.eps * product_of(np.abs(a), np.abs(b)) + 4 * LIMITS.smallest_subnormal
        assert (np.abs(c - product_of(a, b)) <= bound)[finite].all()


OPTIONS = {
    "chosen": {},
    "repacked": {"copy_b": "repack", "swap": False},
    "in_the_kernel_swapped": {"copy_b": "tma", "swap": True},
    "deep_and_split": {"tile_k": 64, "split_k": 3, "copy_b": "repack"},
    "narrow": {"tile_n": 16, "tile_k": 64, "copy_b": "tma"},
    "multicast": {"cluster_m": 2, "copy_b": "repack"},
    "streamed": {"stream_k": 1, "tile_m": 128, "tile_n": 72},
}


@mostly_on_the_gpu
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("trans_a, trans_b", [(False, True), (True, False)])
def test_layouts_and_plans(machine, trans_a, trans_b, name):
    form = {"trans_a": trans_a, "trans_b": trans_b}
    func = matmul(264, 136, 200, F32, batch=(2,), **form).with_attr("tvm_tirx.plan", OPTIONS[name])
    a, b, _ = arguments(func)
    a[1, 5, 5] = 2.0**120  # which the parts cannot hold
    assert_as_float32(run(machine, func, a, b, check=ALL_CHECKERS), a, b, **form)


@pytest.mark.gpu
@pytest.mark.parametrize("trans_b", [False, True])
def test_one_build_serves_any_sizes(trans_b):
    kernel = GPU.build(func := matmul("m", "n", "k", F32, trans_b=trans_b))
    for sizes in (1, 8, 4), (7, 333, 511), (100, 264, 1024), (1500, 1028, 260), (9, 3, 0):
        a, b, c = args = list(map(guarded, arguments(func, dict(zip("mnk", sizes, strict=True)))))
        poison(c)
        GPU.call(kernel, args)
        assert_as_float32(c, a, b, trans_b=trans_b)
        assert_guards_intact(c)


@mostly_on_the_gpu
@pytest.mark.parametrize("copy", ["tma", "repack"])
def test_two_products_and_an_epilogue(machine, copy):
    shapes = {"X": (200, 136), "gate": (72, 136), "up": (72, 136), "bias": (72,)}
    x, gate, up, bias = inputs = [te.placeholder(s, F32, name) for name, s in shapes.items()]

    def linear(w):
        r = te.reduce_axis((0, 136), "r")
        return te.compute((200, 72), lambda i, j: te.sum(x[i, r] * w[j, r], r))

    g, u = linear(gate), linear(up)
    y = te.compute((200, 72), lambda i, j: tirx.max(g[i, j] + bias[j], 0) * u[i, j])
    func = te.create_prim_func([*inputs, y]).with_attr("tvm_tirx.plan", {"copy_b": copy})
    x, gate, up, bias, _ = arguments(func)
    exact = np.maximum(product_of(x, gate) + bias, 0) * product_of(x, up)
    actual = run(machine, func, x, gate, up, bias, check=ALL_CHECKERS)
    np.testing.assert_allclose(actual, exact, rtol=0, atol=4 * LIMITS.eps * np.abs(exact).max())


@mostly_on_the_gpu
@pytest.mark.parametrize("channels", [3, 40])
def test_a_convolution(machine, channels):
    func = convolution((2, 13, 9, channels), (24, 3, 3, channels), F32, padding=1)
    x, w, _ = arguments(func)
    x[1, 4, 4, 2] = 2.0**120
    y = run(machine, func.with_attr("tvm_tirx.plan", {}), x, w)
    bound = 4 * LIMITS.eps * convolved(np.abs(x), np.abs(w), padding=1)
    assert (np.abs(y - convolved(x, w, padding=1)) <= bound).all()


@T.prim_func
def loop_of_dots(A: T.Buffer((128, 200)), B: T.Buffer((200, 64)), C: T.Buffer((128, 64))):
    total = tile.zeros((128, 64), F32)
    for k in range(0, 200, 64):
        total += tile.dot(tile.load(A, [0, k], (128, 64)), tile.load(B, [k, 0], (64, 64)))
    tile.store(C, [0, 0], total)


@T.prim_func
def computed_operands(A: T.Buffer((20, 44)), B: T.Buffer((44, 12)), C: T.Buffer((20, 12))):
    a, b = tile.load(A, [0, 0], (20, 44)) * 0.5, tile.load(B, [0, 0], (44, 12))
    tile.store(C, [0, 0], tile.dot(a, b, tile.dot(a, b)))


@mostly_on_the_gpu
@pytest.mark.parametrize("func", [loop_of_dots, computed_operands], ids=["loop", "computed"])
def test_a_tile_program(machine, func):
    a, b, _ = arguments(func)
    a[3, 5], b[40, 7] = 2.0**120, 2.0**-140
    assert_as_float32(run(machine, func, a, b, check=ALL_CHECKERS), a, b, trans_b=False)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_a_large_product_is_repacked_and_lean(arch):
    report = tvm_tirx.explain(matmul(4096, 4096, 4096, F32), arch)
    assert report.plan.copy_b == "repack" and "tf32" not in report.cuda
    assert_lean(report)
    assert ("HGMMA" if arch == "sm_90a" else "UTCHMMA") in sass_of(report)


@pytest.mark.parametrize("shape", [(16, 16, 16), ("m", 512, 3)])
def test_threads_sum_tiny_matrices_and_short_sums(shape):
    report = tvm_tirx.explain(func := matmul(*shape, F32, batch=(1000,)), "sm_90a")
    assert report.plan.threads and "wgmma" not in report.ptx
    with pytest.raises(Unsupported, match="too small"):
        describe(recognise(func), "sm_90a", {})
