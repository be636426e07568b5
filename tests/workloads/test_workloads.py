"""The package's own tile programs, against references in float64."""

import operator
import re
from functools import partial
from itertools import pairwise, product

import ml_dtypes
import numpy as np
import pytest
from binaries import assert_lean, sass_of
from machines import ALL_CHECKERS, CPU, GPU, ON_GPU, RARELY, SIMULATOR, assert_rounded, poison
from tvm.script import tirx as T

import tvm_tirx
from tvm_tirx import tile, workloads
from tvm_tirx.tile_ir.ops import Load, tile_ops
from tvm_tirx.workloads.column_sums import BAND_ROWS, column_sums
from tvm_tirx.workloads.hidden_gradients import hidden_gradients, sums_shape


def on_machines(cases, simulated, on_cpu=None):
    """Every case on a GPU, and the first few in the simulator. The CPU has all, or `on_cpu`."""
    return pytest.mark.parametrize(
        "machine, case",
        [pytest.param(CPU, case, id=f"cpu-{i}") for i, case in enumerate(cases[:on_cpu])]
        + [pytest.param(SIMULATOR, case, id=f"sim-{i}") for i, case in enumerate(cases[:simulated])]
        + [
            pytest.param(GPU, case, id=f"gpu-{i}", marks=pytest.mark.gpu)
            for i, case in enumerate(cases)
        ],
    )


def target_of(machine):
    return "sm_90a" if machine is CPU else machine.arch


def drawn(dtype, *shapes):
    rng = np.random.default_rng(0)
    return [rng.uniform(-1, 1, shape).astype(dtype) for shape in shapes]


def poisoned(dtype, shape):
    poison(array := np.empty(shape, dtype))
    return array


def wide(array):
    return array.astype(np.float64)


@on_machines(
    [  # causal, head size, dtype, batch, heads, key heads, queries, keys
        (True, 128, "bfloat16", 1, 2, 1, 260, 260),
        (False, 64, "float16", 1, 1, 1, 70, 300),
        (True, 120, "bfloat16", 1, 2, 1, 70, 200),
        (False, 100, "float16", 1, 2, 2, 140, 70),
        (True, 8, "float16", 2, 2, 1, 200, 200),
        (True, 200, "bfloat16", 1, 2, 1, 200, 200),
        (False, 128, "bfloat16", 2, 6, 2, 129, 640),
        (True, 64, "float16", 3, 4, 4, 515, 515),
        (True, 128, "float16", 1, 2, 2, 300, 100),
        (True, 64, "bfloat16", 1, 2, 2, 100, 300),
        (False, 128, "bfloat16", 1, 300, 1, 1, 1),
        (False, 64, "bfloat16", 1, 2, 1, 5, 0),
    ],
    simulated=3,
)
def test_attention(machine, case):
    causal, size, dtype, batch, heads, key_heads, queries, keys = case
    q, k, v = drawn(dtype, (batch, heads, queries, size), *[(batch, key_heads, keys, size)] * 2)
    q *= 8  # so that the weights are far from even, and the maximum keeps moving
    check_attention(machine, q, k, v, causal, check=ALL_CHECKERS or causal)


def check_attention(machine, q, k, v, causal=False, scale=None, check=False):
    dtype, size = str(q.dtype), q.shape[3]
    func = workloads.attention(size, causal, dtype, scale, target=target_of(machine))
    machine.run(func, [q, k, v, out := poisoned(dtype, q.shape)], check=check)

    k, v = (wide(x).repeat(q.shape[1] // k.shape[1], axis=1) for x in (k, v))
    scores = wide(q) @ k.swapaxes(2, 3) * (size**-0.5 if scale is None else scale)
    scores = np.where(np.tri(*scores.shape[2:]), scores, -np.inf) if causal else scores
    probs = np.exp(scores - scores.max(3, keepdims=True, initial=-1e300))
    probs /= np.maximum(probs.sum(3, keepdims=True), 1)
    # Each weight is rounded to the dtype before its product, and so is the result.
    bound = (probs @ abs(v) + abs(probs @ v)) * 2.0 ** (-8 if dtype == "bfloat16" else -11)
    np.testing.assert_array_less(abs(wide(out) - probs @ v), bound + 1e-5)


@on_machines(
    [("bfloat16", None), ("float16", None), ("bfloat16", 1.0), ("float16", 1e-3)], simulated=1
)
def test_attention_on_huge_scores_and_minus_infinity(machine, case):
    """Small integers times powers of two give exact scores. Each row has its own magnitude."""
    dtype, scale = case
    rng, most = np.random.default_rng(0), 50 if dtype == "bfloat16" else 13
    q, k = (rng.integers(-3, 4, (1, 3, length, 64)) for length in (96, 300))
    q = (q * 2.0 ** np.linspace(-most, most, 96).round()[:, None]).astype(dtype)
    k = (k * 2.0**10).astype(dtype)
    q[:, 1:, :, 0], k[:, 1, :200, 0], k[:, 1, 200:, 0], k[:, 2, :, 0] = 1, -np.inf, 0, -np.inf
    check_attention(machine, q, k, *drawn(dtype, k.shape), scale=scale)


@pytest.mark.parametrize("machine", [pytest.param(SIMULATOR, id="sim", marks=RARELY), ON_GPU])
def test_attention_on_scores_that_climb(machine):
    """From one tile of keys to the next, rows gain up to 12 in base two. float16 ends at 2^16."""
    q, k, v = drawn("float16", (1, 1, 256, 64), *[(1, 1, 640, 64)] * 2)
    q[..., 0], k[..., 0] = np.linspace(-1, 12, 256) * np.log(2), np.arange(640) // 128 * 8
    check_attention(machine, q, k, v, check=True)


@on_machines([(-0.25, True), (0.0, True), (0.0, False), (1e-50, False)], simulated=1)
def test_attention_takes_any_scale(machine, case):
    scale, causal = case
    q, k, v = drawn("bfloat16", (1, 1, 140, 64), *[(1, 1, 150, 64)] * 2)
    q *= 8
    check_attention(machine, q, k, v, causal, scale)


def test_attention_refuses_heads_that_do_not_divide():
    q, k, v, out = drawn("bfloat16", *[(1, heads, 8, 64) for heads in (3, 2, 2, 3)])
    with pytest.raises(ValueError, match="heads must divide"):
        SIMULATOR.run(workloads.attention(64), [q, k, v, out])


def convolved(x, w, stride, padding, dilation):
    x = np.pad(wide(x), [(0, 0), *((pad, pad) for pad in padding), (0, 0)])
    taps, total = w.shape[1:-1], 0
    for tap in product(*map(range, taps)):
        axes = zip(tap, taps, x.shape[1:-1], stride, dilation, strict=True)
        window = [slice(t * d, size - (n - 1 - t) * d, s) for t, n, size, s, d in axes]
        total = total + x[:, *window] @ wide(w[:, *tap]).T
    return total


@on_machines(
    [  # input, weights, stride, padding, dilation, with a bias and a ReLU
        ((3, 13, 11, 72), (40, 3, 2, 72), (1, 2), (2, 1), (2, 1), True),
        ((2, 300, 16), (136, 5, 16), (3,), (4,), (2,), False),
        ((2, 6, 7, 8, 64), (64, 2, 3, 3, 64), (2, 1, 1), (0, 1, 1), (1, 1, 2), True),
        ((40, 14, 14, 128), (520, 3, 3, 128), (1, 1), (1, 1), (1, 1), False),
        ((2, 20, 20, 3), (10, 7, 7, 3), (2, 2), (3, 3), (1, 1), True),
    ],
    simulated=1,
)
def test_convolution(machine, case):
    *shapes, stride, padding, dilation, fused = case
    x, w, bias = drawn("bfloat16", *shapes, shapes[1][:1])
    exact = convolved(x, w, stride, padding, dilation)
    epilogue = {"bias": True, "activation": lambda y: tile.maximum(y, 0)} if fused else {}
    func = workloads.convolution(*shapes, stride, padding, dilation, **epilogue)
    y = poisoned("bfloat16", exact.shape)
    machine.run(func, [x, w, *[bias] * fused, y], check=ALL_CHECKERS)
    assert_rounded(y, np.maximum(exact + wide(bias), 0) if fused else exact, depth=w[0].size)


@pytest.mark.parametrize(
    "activation",
    [
        lambda y: y - tile.max(y, axis=1)[:, None],
        lambda y: y - y[:, 0][:, None],
        lambda y: y + tile.arange(y.shape[1])[None, :],
    ],
)
def test_the_activation_of_a_convolution_is_elementwise(activation):
    with pytest.raises(ValueError, match="activation must be elementwise"):
        workloads.convolution((1, 6, 16), (16, 3, 16), activation=activation)


def test_a_convolution_of_fp8_sums_in_float32():
    x, w = drawn("float8_e4m3fn", (1, 6, 32), (8, 3, 32))
    y = poisoned("float8_e4m3fn", (1, 4, 8))
    CPU.run(workloads.convolution(x.shape, w.shape, dtype="float8_e4m3fn"), [x, w, y])
    assert_rounded(y, convolved(x, w, [1], [0], [1]), depth=w[0].size)


GROUPS = [  # sizes, rows, n, k
    ([194, 0, 3, 0], 210, 136, 72),
    ([162, 0, 2577, 446, 0, 83], 3268, 512, 200),
    ([0, 0], 300, 256, 64),
    ([320, -5, 160], 480, 1024, 512),
    ([7], 0, 8, 8),
    ([3, 2**31 - 1, 2**31 - 1, 2**31 - 1, 9], 150, 64, 64),
]


def spans(sizes, rows):
    return [
        slice(*ends) for ends in pairwise(np.minimum(np.cumsum([0, *np.maximum(sizes, 0)]), rows))
    ]


@pytest.mark.parametrize("gathered", [False, True])
@on_machines([*GROUPS, ([160], 160, 72, 100), ([3, 170], 200, 261, 7)], simulated=1)
def test_grouped_products(machine, case, gathered):
    sizes, rows, n, k = case
    x, w = drawn("bfloat16", (50 if gathered else rows, k), (len(sizes), n, k))
    tokens = np.random.default_rng(1).integers(-1, 51, rows, "int32")
    y, exact = poisoned("bfloat16", (rows, n)), np.zeros((rows, n))
    inputs = np.concatenate([wide(x), np.zeros((1, k))])[tokens] if gathered else wide(x)
    for group, span in enumerate(spans(sizes, rows)):
        exact[span] = inputs[span] @ wide(w[group]).T
    if not gathered:
        x[spans(sizes, rows)[-1].stop :] = np.nan
    program = workloads.expert_layer if gathered else workloads.grouped_matmul
    func = program(len(sizes), n, k, target=target_of(machine))
    machine.run(func, [x, w, np.array(sizes, "int32"), *[tokens] * gathered, y], check=ALL_CHECKERS)
    assert_rounded(y, exact, depth=k)


def uneven(groups, rows):
    """Sizes that leave every third group empty, and a twentieth of the rows over."""
    weights = np.random.default_rng(0).exponential(size=groups) * (np.arange(groups) % 3 != 1)
    return np.random.default_rng(1).multinomial(rows * 19 // 20, weights / weights.sum())


E4M3 = "float8_e4m3fn"
GATED = {"gated": True, "activation": lambda z: z * tile.sigmoid(z)}


@on_machines(
    [  # groups, rows, n, k, dtype, options
        (35, 50, 72, 72, "float16", GATED | {"keep_products": True, "transposed": True}),
        (3, 300, 200, 272, E4M3, {}),
        (300, 40, 136, 136, "bfloat16", {}),
        (10, 200, 136, 272, E4M3, GATED | {"gathered": True, "out_dtype": "float32"}),
        (33, 1100, 520, 72, "bfloat16", GATED | {"gathered": True}),
        (4, 4200, 776, 72, "float16", {"transposed": True, "activation": GATED["activation"]}),
    ],
    simulated=2,
    on_cpu=4,
)
def test_grouped_options(machine, case):
    """Small integers and powers of two, so that every product is exact."""
    groups, rows, n, k, dtype, options = case
    rng, sizes, count = np.random.default_rng(0), uneven(groups, rows), 1 + ("gated" in options)
    forms = (rows, k), *[(groups, n, k)] * count
    values = [(rng.integers(-3, 4, size) / 4).astype(dtype) for size in forms]
    blocks = [(rows, -(-k // 128)), *[(groups, -(-n // 128), -(-k // 128))] * count]
    scales = [rng.choice([-2, 0.5, 1], x).astype("float32") for x in blocks if dtype == E4M3]
    x, *weights = map(wide, values)
    if scales:
        x = x * scales[0].repeat(128, 1)[:, :k]
        whole = (scale.repeat(128, 1).repeat(128, 2)[:, :n, :k] for scale in scales[1:])
        weights = [w * scale for w, scale in zip(weights, whole, strict=True)]
    picks = [rng.permutation(rows).astype("int32")] * ("gathered" in options)
    x, products = x[*picks], np.zeros((count, rows, n))
    for group, span in enumerate(spans(sizes, rows)):
        products[:, span] = [x[span] @ w[group].T for w in weights]
    result = products.prod(0) / (1 + np.exp(-products[0]) if "activation" in options else 1)
    if "transposed" in options:
        values[1:] = [w.swapaxes(1, 2).copy() for w in values[1:]]

    func = workloads.grouped_matmul(groups, n, k, dtype, target_of(machine), rows=rows, **options)
    expected = [result, *products][: 1 + count * ("keep_products" in options)]
    outputs = [poisoned(str(func.params[-1].dtype), (rows, n)) for _ in expected]
    machine.run(func, [*values, *scales, sizes.astype("int32"), *picks, *outputs], ALL_CHECKERS)
    for actual, exact in zip(outputs, expected, strict=True):
        unit = float(ml_dtypes.finfo(actual.dtype).eps) / 2 + 2.0**-16  # and the sigmoid's error
        np.testing.assert_allclose(wide(actual), exact, rtol=unit, atol=2.0**-24, equal_nan=False)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_tiles_grow_with_the_groups(arch):
    def height(mean):
        func = workloads.grouped_matmul(64, 2048, 2048, target=arch, rows=64 * mean)
        loads = (op for op in tile_ops(func.body) if isinstance(op, Load))
        return next(op.tile.shape[0].value for op in loads if op.tensor.name == "x")

    assert height(1) <= 16 < height(32) < height(4096)


@on_machines([*GROUPS, (list(uneven(70, 900)), 900, 136, 72)], simulated=1)
def test_grouped_weight_gradient(machine, case):
    sizes, rows, n, k = case
    dy, x = drawn("bfloat16", (rows, n), (rows, k))
    exact = np.stack([wide(dy[span]).T @ wide(x[span]) for span in spans(sizes, rows)])
    x[spans(sizes, rows)[-1].stop :] = np.nan
    dw = poisoned("bfloat16", exact.shape)
    func = workloads.grouped_weight_gradient(len(sizes), n, k)
    machine.run(func, [dy, x, np.array(sizes, "int32"), dw], check=ALL_CHECKERS)
    assert_rounded(dw, exact, depth=min(max(sizes), rows))


@on_machines([(130, 136, 72, 2), (4100, 2056, 136, 2), (4100, 2056, 72, 1)], simulated=1, on_cpu=0)
def test_hidden_gradients(machine, case):
    rows, n, k, count = case
    dy, down, *kept = drawn("bfloat16", (rows, k), (k, n), *[(rows, n)] * count)
    through = [lambda total, *x: total * x[0] + x[-1], lambda total, *x: total * x[-1]][:count]
    outputs = [poisoned("bfloat16", (rows, n)) for _ in through]
    func = hidden_gradients(k, n, "bfloat16", through)
    machine.run(func, [dy, down, *kept, *outputs], check=ALL_CHECKERS)
    for function, actual in zip(through, outputs, strict=True):
        assert_rounded(actual, function(wide(dy) @ wide(down), *map(wide, kept)), depth=k)


def sums_of_bands(matrix, rows):
    return np.add.reduceat(matrix, range(0, len(matrix), rows))


@on_machines([(131, 200, 72), (131, 136, 0), (4100, 2056, 520), (1, 8, 8)], simulated=1, on_cpu=2)
def test_hidden_gradients_with_sums_for_biases(machine, case):
    rows, n, k = case
    dy, down, kept = drawn("bfloat16", (rows, k or n), (k, n), (rows, n))
    dz, sums = poisoned("bfloat16", (rows, n)), poisoned("float32", sums_shape(rows, k, n))
    func = hidden_gradients(k, n, "bfloat16", [operator.mul], summed=True)
    machine.run(func, [dy, *[down] * bool(k), kept, dz, sums], check=ALL_CHECKERS)
    exact = (wide(dy) @ wide(down) if k else wide(dy)) * wide(kept)
    assert_rounded(dz, exact, depth=k)
    assert_rounded(sums[:, :n], sums_of_bands(exact, 128), depth=k + 128)
    if k:
        assert_rounded(sums[:, -k:], sums_of_bands(wide(dy), 128), depth=128)


@on_machines(
    [(BAND_ROWS + 131, 72, "bfloat16", "float32"), (3, 4100, "float32", "float16")],
    simulated=2 * ALL_CHECKERS,
)
def test_column_sums(machine, case):
    rows, n, dtype, out_dtype = case
    (matrix,) = drawn(dtype, (rows, n))
    exact = sums_of_bands(wide(matrix), BAND_ROWS)
    sums = poisoned(out_dtype, exact.shape)
    machine.run(column_sums(n, dtype, out_dtype), [matrix, sums], check=ALL_CHECKERS)
    assert_rounded(sums, exact, depth=min(rows, BAND_ROWS))


def test_the_sums_for_biases_cause_no_spills():
    func = hidden_gradients(768, 3072, "bfloat16", [operator.mul], summed=True)
    assert_lean(report := tvm_tirx.explain(func.with_attr("global_symbol", "main"), "sm_90a"))
    assert report.plan.ping_pong


@pytest.mark.parametrize("arch, mma", [("sm_90a", "[HQ]GMMA"), ("sm_100a", "UTC[HQ]MMA")])
@pytest.mark.parametrize(
    "program",
    [
        partial(workloads.attention, 128, causal=True),
        lambda target: workloads.convolution((8, 14, 14, 256), (256, 3, 3, 256)),
        partial(workloads.grouped_matmul, 8, 4096, 4096),
        partial(workloads.expert_layer, 8, 4096, 4096),
        partial(workloads.grouped_matmul, 256, 2048, 7168, E4M3, rows=65536),
        partial(workloads.grouped_matmul, 64, 1408, 2048, rows=65536, keep_products=True, **GATED),
    ],
)
@pytest.mark.sampled
def test_each_assembles_with_no_spills(arch, mma, program):
    report = tvm_tirx.explain(program(target=arch), arch)
    assert_lean(report)
    assert all(re.search(name, sass_of(report)) for name in (mma, "UTMALDG", "UTMASTG"))


@T.prim_func
def wide_tiles(
    A: T.Buffer((200, 100), "float16"),
    B: T.Buffer((100, 256), "float16"),
    C: T.Buffer((200, 256), "float16"),
):
    for m in T.parallel(2):
        total = tile.zeros((128, 256), "float32")
        for k in range(2):
            a = tile.load(A, [m * 128, k * 64], (128, 64))
            total += a @ tile.load(B, [k * 64, 0], (64, 256))
        tile.store(C, [m * 128, 0], total)


@pytest.mark.gpu
def test_a_large_tile_with_one_operand_that_tma_cannot_load():
    a, b = drawn("float16", (200, 100), (100, 256))
    GPU.run(wide_tiles, [a, b, c := poisoned("float16", (200, 256))])
    assert_rounded(c, wide(a) @ wide(b), depth=100)


@pytest.mark.parametrize(
    "func",
    [
        workloads.grouped_matmul(2, 72, 100),
        workloads.expert_layer(2, 7, 7),
        workloads.attention(120, target="sm_90a"),
        workloads.attention(100, target="sm_90a"),
        wide_tiles,
    ],
    ids=["grouped", "experts", "heads of 120", "heads of 100", "one odd operand"],
)
def test_odd_sizes_have_a_default_plan_on_hopper(func):
    assert "HGMMA" in sass_of(tvm_tirx.explain(func, "sm_90a"))


def test_grouped_formats_that_no_dot_takes_are_named():
    with pytest.raises(ValueError, match=r"dtype must be one of .* not 'int8'"):
        workloads.grouped_matmul(2, 64, 64, "int8")
    with pytest.raises(ValueError, match="not transposed"):
        workloads.grouped_matmul(2, 64, 64, E4M3, transposed=True)


def test_no_cluster_straddles_two_groups():
    func = workloads.grouped_matmul(8, 4096, 4096, target="sm_100a", rows=16384)
    assert tvm_tirx.explain(func, "sm_100a").plan.cluster_m == 2
    with pytest.raises(tvm_tirx.ScheduleError, match="must run in step"):
        tvm_tirx.lower(func.with_attr("tvm_tirx.plan", {"cluster_n": 2}), "sm_90a")
