"""An expression means the same in loops, in an epilogue and in tiles, on every machine."""

import math
import re
import subprocess
import sys

import numpy as np
import pytest
import tvm
from binaries import sass_of
from graph_kernels import GRAPH_KERNELS
from machines import CPU, GPU, ON_GPU, SIMULATOR, in_fragments, on_each_machine, poison
from tvm import tirx
from tvm.script import tirx as T

import tvm_tirx
from tvm_tirx import tile
from tvm_tirx.backend.cuda import nvrtc

for_loops = pytest.mark.parametrize(
    "machine", [CPU, GRAPH_KERNELS, ON_GPU], ids=["llvm", "graph", None]
)

SIDE = 64
FLOATS = [0, -0.0, 1, -2.75, 2.75, 0.1, 257, 1e-38, -1e-40, 3e38, np.inf, -np.inf, np.nan]
INTEGERS = [0, 1, -1, 7, 8, 100, -100, 127, -128, 200, 30000, 2**31 - 1, -(2**31)]
NUMPY = {"where": np.where, "max": np.fmax, "not": np.logical_not}
LOOPS = {"where": T.Select, "max": T.max, "not": tirx.Not}
TILES = {"where": tile.where, "max": tile.maximum, "not": lambda mask: ~mask}

# Each takes a library, a value, and a function that makes a constant of the value's type.
FORMULAS = {
    "is_nan": ("float32", lambda lib, x, c: lib["where"](x != x, c(7), x)),
    "not_below": ("float32", lambda lib, x, c: lib["where"](lib["not"](x < c(0)), c(1), c(2))),
    "difference": ("float32", lambda lib, x, c: x - x),
    "quotient": ("float32", lambda lib, x, c: x / x),
    "rounding": ("float32", lambda lib, x, c: (x + c(12582912)) - c(12582912)),
    "bf16_rounding": ("bfloat16", lambda lib, x, c: (x + c(384)) - c(384)),
    "fp16_rounding": ("float16", lambda lib, x, c: (x + c(1536)) - c(1536)),
    "tiny_constant": ("float32", lambda lib, x, c: x * c(1e-38)),
    "every_digit": ("float64", lambda lib, x, c: x * c(math.e / 2) * c(1e-20)),
    "signed_zero": ("float32", lambda lib, x, c: c(1) / lib["where"](x > c(1), c(0), c(-0.0))),
    "max_of_nan": ("float16", lambda lib, x, c: lib["max"](c(2), x) + lib["max"](x, c(4))),
    "wrapping": ("int8", lambda lib, x, c: (x + x) // c(2)),
    "nibble": ("int8", lambda lib, x, c: (x << c(4)) >> c(4)),
    "complement": ("uint16", lambda lib, x, c: ~(x * x) >> c(3)),
    "overflow": ("int32", lambda lib, x, c: (x ^ (x >> c(3))) * c(5) >> c(3)),
    "cancelling": ("int32", lambda lib, x, c: x * c(4) // c(4)),
    "by_zero": ("int32", lambda lib, x, c: c(-7) // x + c(7) % x),
    "negations": ("int32", lambda lib, x, c: lib["max"](lib["max"](-x, -(x >> c(1))), x >> c(2))),
    "a hidden negation": (
        "int32",
        lambda lib, x, c: lib["max"](lib["max"](x, x - ((x >> c(1)) + x)), x >> c(3)),
    ),
}


def in_loops(dtype, formula):
    @T.prim_func
    def main(X: T.Buffer((SIDE, SIDE), dtype), Y: T.Buffer((SIDE, SIDE), "float64")):
        for i, j in T.grid(SIDE, SIDE):
            x: T.let = X[i, j]
            Y[i, j] = T.float64(formula(LOOPS, x, lambda value: tirx.const(value, dtype)))

    return main, []


def in_an_epilogue(dtype, formula):
    @T.prim_func
    def main(
        A: T.Buffer((SIDE, SIDE), "float16"),
        C: T.Buffer((SIDE, SIDE), "float32"),
        X: T.Buffer((SIDE, SIDE), dtype),
        Y: T.Buffer((SIDE, SIDE), "float64"),
    ):
        for i, j in T.grid(SIDE, SIDE):
            for k in range(SIDE):
                C[i, j] += T.float32(A[i, k]) * T.float32(A[j, k])
            Y[i, j] = T.float64(formula(LOOPS, X[i, j], lambda value: tirx.const(value, dtype)))

    assert tvm_tirx.explain(main, "sm_90a").plan
    return main, [np.ones((SIDE, SIDE), kind) for kind in ("float16", "float32")]


def in_tiles(dtype, formula):
    @T.prim_func
    def main(X: T.Buffer((SIDE, SIDE), dtype), Y: T.Buffer((SIDE, SIDE), "float64")):
        x = tile.load(X, [0, 0], (SIDE, SIDE))
        tile.store(Y, [0, 0], formula(TILES, x, lambda value: tile.full((1,), value, dtype)))

    return main, []


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize(
    ("machine", "spelled"),
    [
        *((CPU, spelled) for spelled in (in_loops, in_tiles)),
        *(pytest.param(GPU, x, marks=ON_GPU.marks) for x in (in_loops, in_an_epilogue, in_tiles)),
    ],
    ids=["llvm-loops", "llvm-tiles", "gpu-loops", "gpu-epilogue", "gpu-tiles"],
)
def test_an_expression_means_what_it_says(machine, spelled, name):
    dtype, formula = FORMULAS[name]
    func, operands = spelled(dtype, formula)
    with np.errstate(all="ignore"):
        x = np.resize(np.array(INTEGERS if "int" in dtype else FLOATS).astype(dtype), (SIDE, SIDE))
        expected = formula(NUMPY, x, np.dtype(dtype).type)
    poison(y := np.empty((SIDE, SIDE)))
    y[np.isnan(expected)] = 111
    machine.run(func, [*operands, x, y])
    np.testing.assert_array_equal(y, expected.astype("float64"))


@pytest.mark.parametrize("machine", [CPU, SIMULATOR, ON_GPU], ids=["llvm", "sim", None])
def test_the_extremes_of_nothing_but_nan_are_nan(machine):
    @T.prim_func
    def main(X: T.Buffer((SIDE, SIDE), "float32"), Y: T.Buffer((3, SIDE), "float32")):
        x = tile.load(X, [0, 0], (SIDE, SIDE))
        tile.store(Y, [0, 0], tile.max(x, 1))
        tile.store(Y, [1, 0], tile.min(x, 0))
        tile.store(Y, [2, 0], tile.max(x * 0, 0))

    x, y = np.random.default_rng(0).standard_normal((SIDE, SIDE), "f4"), np.full((3, SIDE), 7, "f4")
    x[5], x[:, 9], x[:, 11] = np.nan, np.nan, np.inf
    x[5, 11] = np.nan
    machine.run(main, [x, y])
    with np.errstate(invalid="ignore"):
        expected = np.fmax.reduce(x, 1), np.fmin.reduce(x, 0), np.fmax.reduce(x * 0, 0)
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("machine", [CPU, SIMULATOR, ON_GPU], ids=["llvm", "sim", None])
def test_a_sigmoid_reaches_the_subnormal_numbers(machine):
    @T.prim_func
    def main(
        A: T.Buffer((SIDE, SIDE), "float16"),
        B: T.Buffer((SIDE, SIDE), "float16"),
        Y: T.Buffer((SIDE, SIDE), "bfloat16"),
    ):
        for i, j in T.grid(SIDE, SIDE):
            total: T.float32 = 0.0
            for k in range(SIDE):
                total += T.float32(A[i, k]) * T.float32(B[j, k])
            Y[i, j] = T.bfloat16(T.sigmoid(total) * 2.0**40)

    a = np.linspace(-110, 30, SIDE * SIDE).astype("float16").reshape(SIDE, SIDE)
    poison(y := np.empty_like(a, "bfloat16"))
    machine.run(main, [a, np.eye(SIDE, dtype="float16"), y])
    exact = 2.0**40 / (1 + np.exp(-a.astype("float64")))
    np.testing.assert_allclose(
        y.astype("float64"), exact, rtol=2**-8 + 2**-16, atol=2.0 ** (40 - 149)
    )


@on_each_machine
def test_the_sum_of_one_and_erf_is_accurate_for_any_number(machine):
    @T.prim_func
    def main(X: T.Buffer((2**16,), "bfloat16"), Y: T.Buffer((2**16,), "float16")):
        for i in range(2**16):
            Y[i] = T.float16((1.0 + T.erf(T.float32(X[i]))) * 1024.0)

    x = np.arange(2**16, dtype="uint16").view("bfloat16")
    poison(y := np.empty_like(x, "float16"))
    machine.run(main, [x, y])
    exact = [1024 * math.erfc(-float(value)) for value in x]
    np.testing.assert_allclose(y.astype("float64"), exact, rtol=2**-11 + 2**-16, atol=2**-14)


@for_loops
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_functions_are_accurate_near_zero_and_far_from_it(machine, dtype):
    names = "tan tanh atanh sinh cosh asinh atan log1p exp2".split()  # noqa: SIM905

    def each(x, at):
        return sum(
            T.Select(at == i, getattr(T, name)(x), tirx.const(0, dtype))
            for i, name in enumerate(names)
        )

    @T.prim_func
    def main(X: T.Buffer((8,), dtype), Y: T.Buffer((len(names), 8), dtype)):
        for i, j in T.grid(len(names), 8):
            Y[i, j] = each(X[j], i)

    x = np.array([1e-20, -1e-7, 1e-3, -0.5, 0.999, 20, -80, np.nan], dtype)
    machine.run(main, [x, y := np.full((len(names), 8), 7, dtype)])
    with np.errstate(invalid="ignore"):
        exact = [getattr(np, name)(x.astype("float64")) for name in names]
    np.testing.assert_allclose(y, exact, rtol=6 * np.finfo(dtype).eps)


@for_loops
@pytest.mark.parametrize("spelled", ["loops", "tiles"])
def test_narrow_scalar_parameters(machine, spelled):
    @T.prim_func
    def loops(Y: T.Buffer((16,), "float32"), a: T.int8, b: T.float16, c: T.bool):
        for i in range(16):
            Y[i] = T.float32(a + a) + T.Select(c, T.float32(b), 0.0)

    @T.prim_func
    def tiles(Y: T.Buffer((16,), "float32"), a: T.int8, b: T.float16, c: T.bool):
        tile.store(Y, [0], tile.full((16,), a + a).astype("float32") + tile.where(c, b, 0))

    func = {"loops": loops, "tiles": tiles}[spelled]
    machine.run(func, [y := np.full(16, np.nan, "float32"), 100, 0.5, True])
    assert (y == -55.5).all()
    [module] = tirx.build(func, {"kind": "cuda", "arch": "sm_90a"}, "tvm_tirx").imports
    assert re.findall(r"(\w+) [abc]_\d*[,)]", module.inspect_source())[:3] == [
        "int",
        "float",
        "int",
    ]


def cuda_of(func):
    [module] = tirx.build(func, {"kind": "cuda", "arch": "sm_90a"}, "tvm_tirx").imports
    return nvrtc.compile_cuda(module.inspect_source())


def test_ptxas_gets_no_integer_negation():
    binary = cuda_of(in_tiles(*FORMULAS["negations"])[0])
    assert "{ not.b32" in binary.ptx and not re.search(r"\bneg\.s", binary.ptx)
    assert "0 bytes spill stores" in binary.log and "ignored" not in binary.log


@pytest.mark.parametrize("name", ["negations", "a hidden negation"])
def test_ptxas_merges_no_integer_extremes(name):
    code = sass_of(cuda_of(in_loops(*FORMULAS[name])[0]))
    assert "VIMNMX" in code and "VIMNMX3" not in code


def test_the_least_int32_is_an_int_to_cuda():
    func, _ = in_loops("int32", lambda lib, x, c: lib["max"](c(-(2**31)), x))
    assert cuda_of(func).cubin


def chain(head, step, tail, steps=200):
    lines = [head, *(step.format(i + 1, i) for i in range(steps)), tail.format(steps)]
    signature = 'def main(X: T.Buffer((16, 16), "{0}"), Y: T.Buffer((16, 16), "{0}")):'
    text = "\n    ".join([signature.format("int32" if "^" in step else "float32"), *lines])
    return tvm.script.from_source(f"@T.prim_func\n{text}", {"T": T, "tile": tile, "mix": mix})


def mix(x, steps=1):
    for _ in range(steps):
        x = (x ^ (x >> 3)) * 5
    return x


def square(x, steps):
    for _ in range(steps):
        x = x * x + np.float32(0.25)
    return x


GRID, LOAD = "for i, j in T.grid(16, 16):\n        ", "x0 = tile.load(X, [0, 0], (16, 16))"
STORE, HASH = "tile.store(Y, [0, 0], x{})", "x{0} = (x{1} ^ (x{1} >> 3)) * 5"
RAMP = np.arange(256, dtype="int32").reshape(16, 16)
CHAINS = {
    "let": (
        (GRID + "x0: T.let = X[i, j]", "    x{0}: T.let = x{1} * x{1} + 0.25", "    Y[i, j] = x{}"),
        lambda x: square(x, 200),
    ),
    "scalars": (
        (GRID + "x0 = i * 16 + j", "    " + HASH, "    Y[i, j] = x{}"),
        lambda _: mix(RAMP, 200),
    ),
    "tiles": ((LOAD, HASH, STORE), lambda x: mix(x, 200)),
    "ramp": (
        ("x0 = tile.arange(256).reshape(16, 16)", HASH, STORE),
        lambda _: mix(RAMP, 200),
    ),
    "helper": ((LOAD, "x{0} = mix(x{1}, 200)  # ^", STORE, 1), lambda x: mix(x, 200)),
    "tile_scalars": (
        ("x0 = X[0, 1]", HASH, 'tile.store(Y, [0, 0], tile.full((16, 16), x{}, "int32"))'),
        lambda x: np.full_like(x, mix(x, 200)[0, 1]),
    ),
}


@for_loops
@pytest.mark.parametrize("name", CHAINS)
def test_a_long_chain_of_steps(machine, name):
    """Were each step copied into the two uses of its result, this would never end."""
    text, expected = CHAINS[name]
    func = chain(*text)
    x = (RAMP - 128 if func.params[0].dtype == "int32" else (RAMP - 128) / 256).astype(
        str(func.params[0].dtype)
    )
    poison(y := np.empty_like(x))
    machine.run(func, [x, y])
    np.testing.assert_allclose(y, expected(x), rtol=1e-5 * (y.dtype == "float32"))
    assert machine is GPU or cuda_of(func).cubin


@for_loops
def test_scalar_parameters_wrap(machine):
    @T.prim_func
    def main(Y: T.Buffer((3,), "int32"), a: T.int32):
        Y[0] = a * 4 // 4
        Y[1] = T.Select(a + a > a, 1, 0)
        Y[2] = (a + a) // 2

    machine.run(main, [y := np.full(3, 111, "int32"), 2**30 + 1])
    assert y.tolist() == [1, 0, 1 - 2**30]


@pytest.mark.parametrize("machine", [CPU, SIMULATOR, ON_GPU], ids=["llvm", "sim", None])
def test_dropout_by_a_hash_of_the_place_and_a_seed(machine):
    rows = tirx.Var("rows", "int32")

    @T.prim_func
    def main(
        A: T.Buffer((rows, SIDE), "float16"),
        B: T.Buffer((SIDE, SIDE), "float16"),
        Y: T.Buffer((rows, SIDE), "float32"),
        seed: T.int32,
    ):
        for i, j in T.grid(rows, SIDE):
            total: T.float32 = 0.0
            for k in range(SIDE):
                total += T.float32(A[i, k]) * T.float32(B[j, k])
            if (i * SIDE + j + seed) * 1103515245 % 1000 < 500:
                Y[i, j] = total + T.float32((seed * 31 + j) % 1000)
            else:
                Y[i, j] = 0.0

    assert tvm_tirx.explain(main, "sm_90a").plan
    a = np.random.default_rng(0).integers(-4, 5, (SIDE, SIDE)).astype("float16")
    poison(y := np.empty_like(a, "float32"))
    machine.run(main, [a, np.eye(SIDE, dtype="float16"), y, 2**30])
    (i, j), seed = np.indices(a.shape, "int32"), np.array([2**30], "int32")
    kept = (i * SIDE + j + seed) * 1103515245 % 1000 < 500
    np.testing.assert_array_equal(y, kept * (a + (seed * 31 + j) % 1000))


@for_loops
@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "int64"])
def test_counts_of_bits(machine, dtype):
    @T.prim_func
    def main(X: T.Buffer((5,), dtype), Y: T.Buffer((5,), "int32")):
        for i in range(5):
            Y[i] = T.int32(T.popcount(X[i])) * 100 + T.clz(X[i])

    x, y = np.array([0, 1, -1, 100, -128]).astype(dtype), np.full(5, -1, "int32")
    machine.run(main, [x, y])
    words = x.view(f"u{x.itemsize}").tolist()
    assert y.tolist() == [w.bit_count() * 100 + 8 * x.itemsize - w.bit_length() for w in words]
    assert machine is GPU or cuda_of(main).cubin


def comparisons_of_a_constant_nan(dtype, make):
    """A loop of one iteration leaves its index a constant, which TVM has not folded."""

    @T.prim_func
    def main(Y: T.Buffer((5,), "int32")):
        for i in range(1):
            nan = T.meta_var(make(T.Cast(dtype, i), tirx.const(float(np.finfo(dtype).max), dtype)))
            Y[0] = T.Select(nan <= nan, 7, 5)
            Y[1] = T.Select(nan == nan, 7, 5)
            Y[2] = T.Select(nan != nan, 5, 7)
            Y[3] = T.Select(nan >= nan, 7, 5)
            Y[4] = T.Select(T.isnan(nan), 5, 7)

    return main


CONSTANT_NANS = {
    "quotient": lambda zero, _: zero / zero,
    "overflow": lambda zero, most: (zero + most) * most * zero,
}


@pytest.mark.parametrize("machine", [pytest.param(CPU, id="cpu"), ON_GPU])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", CONSTANT_NANS)
def test_a_nan_of_constants_is_unordered(machine, dtype, name):
    func, y = comparisons_of_a_constant_nan(dtype, CONSTANT_NANS[name]), np.zeros(5, "int32")
    machine.run(func, [y])
    assert y.tolist() == [5] * 5
    assert tvm_tirx.explain(func, "sm_90a").ptx.count("setp") >= 4  # None is decided early.


@pytest.mark.parametrize("machine", [CPU, SIMULATOR, ON_GPU], ids=["llvm", "sim", None])
def test_a_small_index_of_64_bits_may_be_shifted_far(machine):
    """Philox takes the upper half of its offsets, which here are computed and then loaded."""

    @T.prim_func
    def main(X: T.Buffer((32,), "int64"), Y: T.Buffer((5, 32), "uint32"), seed: T.int32):
        offsets = (tile.arange(32) * 3 + tile.full((4, 32), 1, "int32")).astype("int64") % 23 - 2
        tile.store(Y, [0, 0], tile.randint(seed, offsets))
        tile.store(Y, [4, 0], tile.randint(seed, tile.load(X, [0], (32,))))

    assert cuda_of(main)  # The simulator runs before TVM narrows integers.
    poison(y := np.empty((5, 32), "uint32"))
    machine.run(main, [(np.arange(32) * 3 + 1) % 23 - 2, y, 7])
    np.testing.assert_array_equal(y[:4], y[[4] * 4])
    assert len(set(y[0])) == 23


@pytest.mark.parametrize("machine", [CPU, SIMULATOR, ON_GPU], ids=["llvm", "sim", None])
def test_places_that_are_a_narrowed_hash(machine):
    @T.prim_func
    def main(Y: T.Buffer((32,), "int32")):
        places = (tile.arange(32) * 1103515245).astype("int8") % 23
        for step in range(3):
            tile.atomic_add(Y, [places], tile.arange(32) + step)

    machine.run(main, [y := np.zeros(32, "int32")])
    places = (np.arange(32) * 1103515245).astype("int8") % 23
    np.testing.assert_array_equal(y, np.bincount(places, 3 * np.arange(32) + 3, 32))


@pytest.mark.parametrize("machine", [CPU, ON_GPU], ids=["llvm", None])
def test_conditions_within_conditions(machine):
    """TVM alone would take hours over them."""

    def flipped(choose, x, steps=24):
        value = x
        for step in range(steps):
            value = choose(value < step, x + step, x - step)
        return value

    @T.prim_func
    def main(X: T.Buffer((64,), "int32"), Y: T.Buffer((64,), "int32")):
        for i in range(64):
            Y[i] = flipped(T.if_then_else, X[i]) + flipped(T.Select, X[63 - i])

    x = np.arange(-32, 32, dtype="int32")
    poison(y := np.empty_like(x))
    machine.run(main, [x, y])
    np.testing.assert_array_equal(y, flipped(np.where, x) + flipped(np.where, x[::-1]))


@for_loops
def test_a_large_multiple_of_an_index_wraps_where_it_is_stored(machine):
    @T.prim_func
    def main(Y: T.Buffer((40,), "int32")):
        for i in range(40):
            Y[i] = i * 715827882 // 715827882

    poison(y := np.empty(40, "int32"))
    machine.run(main, [y])
    np.testing.assert_array_equal(y, np.arange(40, dtype="int32") * 715827882 // 715827882)


@for_loops
def test_indices_beside_data_in_a_condition_wrap_and_divide_by_zero(machine):
    @T.prim_func
    def main(X: T.Buffer((40,), "int32"), Y: T.Buffer((2, 40), "int32")):
        for i, j in T.grid(40, 1):
            if X[i] > i // j:
                Y[0, i] = 1
            if X[i] < i * 715827882 // 715827882:
                Y[1, i] = 1

    x, y = np.arange(40, dtype="int32") % 7 - 3, np.zeros((2, 40), "int32")
    machine.run(main, [x, y])
    wrapped = np.arange(40, dtype="int32") * 715827882 // 715827882
    np.testing.assert_array_equal(y, [x > 0, x < wrapped])


@on_each_machine
def test_an_index_over_itself_is_zero_at_zero(machine):
    """Each thread holds one value, in a register like those that hold indices."""

    @T.prim_func
    def main(X: T.Buffer((8,), "int64"), Y: T.Buffer((8,), "int64")):
        for i in range(8):
            Y[i] = T.int64(i) // T.int64(i) * X[i] + T.int64(i + 5) % T.int64(i)

    poison(y := np.empty(8, "int64"))
    machine.run(main, [x := np.arange(-9, -1), y])
    np.testing.assert_array_equal(y, [0, *(x[i] + (i + 5) % i for i in range(1, 8))])


GUARDED_BY_A_CHOICE = """
import ctypes, mmap, numpy as np, tvm
from tvm.script import tirx as T

@T.prim_func
def main(X: T.Buffer((1024,), "int32"), Y: T.Buffer((1025,), "int32"), n: T.int32):
    for i in range(n):
        Y[i] = T.Select(i < 1024, T.if_then_else(i < 1024, X[i], 0) + 1, 5)

pages = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), "int32")
end = pages.ctypes.data + mmap.PAGESIZE
assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(end), mmap.PAGESIZE, 0) == 0
x, y = pages[: len(pages) // 2][-1024:], tvm.runtime.tensor(np.zeros(1025, "int32"))
tvm.compile(main, "llvm", tir_pipeline="tvm_tirx")(tvm.runtime.from_dlpack(x), y, 1025)
assert y.numpy().tolist() == [1] * 1024 + [5]
"""


def test_a_load_stays_guarded_in_a_choice_on_llvm(tmp_path):
    (script := tmp_path / "script.py").write_text(GUARDED_BY_A_CHOICE)
    subprocess.run([sys.executable, script], check=True)


def test_a_scan_reads_nothing_ahead_of_its_tensor():
    @T.prim_func
    def main(X: T.Buffer((40, 48), "uint8"), Y: T.Buffer((40, 32), "uint8")):
        for m in T.parallel(3):
            places = tile.load(X, [m * 16, 0], (16, 32), other=7).astype("int8") % 23
            terms = tile.load(X, [m * 16 + tile.arange(16)[:, None], places])
            tile.store(Y, [m * 16, 0], tile.associative_scan(terms, 1, lambda a, b: a + b))

    # The first step reads the column before, with no check of its own that there is one.
    assert "if (1 <= " in tvm_tirx.explain(in_fragments(main), "sm_90a").cuda
