"""Small tile programs, each with a NumPy function that does the same to float64 or int64 copies.

Parameters whose names start with `out` are poisoned, and must stay so where nothing is stored.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import ml_dtypes
import numpy as np
from machines import ALL_CHECKERS, poison
from programs import arguments
from tvm import tirx
from tvm.script import tirx as T

from tvm_tirx import tile

F16, BF16, F32, I32 = "float16", "bfloat16", "float32", "int32"
E4M3, E5M2, E8M0, FP4 = "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "float4_e2m1fn"
ROWS = tirx.Var("rows", "int32")
CASES = {}


@dataclass(frozen=True)
class Case:
    """`error` is allowed beyond each output's own rounding. `inputs` replace random arguments."""

    func: object
    reference: Callable
    error: float
    inputs: dict

    def check(self, machine):
        args, rng = arguments(self.func, {"rows": 150}), np.random.default_rng(1)
        for param, arg in zip(self.func.params, args, strict=True):
            if param.name.startswith("out"):
                poison(arg)
            elif (given := self.inputs.get(param.name)) is not None:
                arg[...] = given(rng, arg.shape) if callable(given) else given
        expected = [wide(arg) for arg in args]
        self.reference(*expected)
        machine.run(self.func, args, check=ALL_CHECKERS)
        for param, arg, exact in zip(self.func.params, args, expected, strict=True):
            if exact.dtype == np.int64:
                np.testing.assert_array_equal(arg, exact, param.name)
            else:
                half_ulp = float(ml_dtypes.finfo(np.asarray(arg).dtype).eps) / 2
                np.testing.assert_allclose(wide(arg), exact, half_ulp, self.error, True, param.name)

    @classmethod
    def of(cls, reference, error=0.0, **inputs):
        def register(func):
            CASES[func.__name__] = cls(func, reference, error, inputs)
            return func

        return register


def gives(reference):
    """A reference that returns the whole of each last parameter."""

    def fill(*args):
        results = reference(*args)
        results = results if isinstance(results, tuple) else (results,)
        for output, result in zip(args[-len(results) :], results, strict=True):
            output[...] = result

    return fill


def wide(array):
    array = np.asarray(array)
    return array.astype(np.float64 if "float" in str(array.dtype) else np.int64)


def rounded(array, dtype):
    return wide(array.astype(F32).astype(dtype))


def window(array, origin, shape, padding=0.0):
    margin = 80
    padded = np.pad(array, margin, constant_values=padding)
    return padded[
        tuple(slice(margin + at, margin + at + n) for at, n in zip(origin, shape, strict=True))
    ]


def between(low, high):
    return lambda rng, shape: rng.integers(low, high, shape)


def powers_of_two(rng, shape):
    return np.exp2(rng.integers(-3, 3, shape))


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


# Dots


@Case.of(gives(lambda a, b, _: a @ b.T), 1e-4)
@T.prim_func
def matmul(
    A: T.Buffer((ROWS, 200), BF16),
    B: T.Buffer((136, 200), BF16),
    out: T.Buffer((ROWS, 136), BF16),
):
    for m in T.parallel(T.ceildiv(ROWS, 128)):
        for n in T.parallel(2):
            total = tile.zeros((128, 128), F32)
            for k in range(4):
                a = tile.load(A, [m * 128, k * 64], (128, 64), eviction="first", cache=256)
                b = tile.load(B, [n * 128, k * 64], (128, 64), eviction="last", cache=0)
                total += tile.dot(a, b.T)
            tile.store(out, [m * 128, n * 128], total.astype(BF16))


@Case.of(gives(lambda a, b, _: (a.T @ b + a @ b + a @ b.T).T), 1e-4)
@T.prim_func
def dots_into_one_accumulator(
    A: T.Buffer((64, 64), F16), B: T.Buffer((64, 64), F16), out: T.Buffer((64, 64), F32)
):
    a, b = tile.load(A, [0, 0], (64, 64)), tile.load(B, [0, 0], (64, 64))
    total = tile.dot(a.T, b)
    total = tile.dot(a, b, total)
    tile.store(out, [0, 0], (total + a @ b.T).T)


@Case.of(
    gives(lambda a, b, c, _: np.maximum(a @ b, 0) @ c), 1e-4, A=between(-2, 3), B=between(-2, 3)
)
@T.prim_func
def a_dot_of_a_dot(
    A: T.Buffer((128, 32), F16),
    B: T.Buffer((32, 64), F16),
    C: T.Buffer((64, 64), F16),
    out: T.Buffer((128, 64), F32),
):
    hidden = tile.maximum(
        tile.dot(tile.load(A, [0, 0], (128, 32)), tile.load(B, [0, 0], (32, 64))), 0
    )
    tile.store(out, [0, 0], tile.dot(hidden.astype(F16), tile.load(C, [0, 0], (64, 64))))


@Case.of(gives(lambda a, b, _: (a - 1) @ (2 * b)), 1e-4, A=between(-9, 9))
@T.prim_func
def computed_operands(
    A: T.Buffer((64, 64), "int8"), B: T.Buffer((64, 64), BF16), out: T.Buffer((64, 64), F32)
):
    a = (tile.load(A, [0, 0], (64, 64)) - 1).astype(BF16)
    tile.store(out, [0, 0], tile.dot(a, 2 * tile.load(B, [0, 0], (64, 64))))


@Case.of(gives(lambda a, b, _: a @ b.T))
@T.prim_func
def integer_dot(
    A: T.Buffer((64, 128), "int8"), B: T.Buffer((64, 128), "int8"), out: T.Buffer((64, 64), I32)
):
    a, b = tile.load(A, [0, 0], (64, 128)), tile.load(B, [0, 0], (64, 128))
    tile.store(out, [0, 0], tile.dot(a, b.T))


@Case.of(gives(lambda a, b, _: a @ b.T), A=between(-3, 4), B=between(-3, 4))
@T.prim_func
def fp8_dot(
    A: T.Buffer((128, 128), E4M3), B: T.Buffer((128, 128), E5M2), out: T.Buffer((128, 128), F32)
):
    a, b = tile.load(A, [0, 0], (128, 128)), tile.load(B, [0, 0], (128, 128))
    tile.store(out, [0, 0], tile.dot(a, b.T))


def scaled_dots(a, a_scale, b, b_scale, c, _):
    a, b = a * a_scale.repeat(32, 1), b * b_scale.repeat(32, 1)
    return a @ b.T + c @ b.T


@Case.of(gives(scaled_dots), 1e-3, A=between(-4, 5), SA=powers_of_two, SB=powers_of_two)
@T.prim_func
def dot_scaled(
    A: T.Buffer((128, 128), E4M3),
    SA: T.Buffer((128, 4), E8M0),
    B: T.Buffer((128, 128), E4M3),
    SB: T.Buffer((128, 4), E8M0),
    C: T.Buffer((128, 128), BF16),
    out: T.Buffer((128, 128), F32),
):
    a, a_scale = tile.load(A, [0, 0], (128, 128)), tile.load(SA, [0, 0], (128, 4))
    b, b_scale = tile.load(B, [0, 0], (128, 128)), tile.load(SB, [0, 0], (128, 4))
    total = tile.dot_scaled(a, a_scale, b.T, b_scale)
    total += tile.dot_scaled(tile.load(C, [0, 0], (128, 128)), None, b.T, b_scale)
    tile.store(out, [0, 0], total)


@Case.of(gives(lambda q, k, v, _: softmax(np.where(np.tri(128), q @ k.T, -np.inf)) @ v), 1e-3)
@T.prim_func
def online_softmax(
    Q: T.Buffer((128, 64), F16),
    K: T.Buffer((128, 64), F16),
    V: T.Buffer((128, 64), F16),
    out: T.Buffer((128, 64), F32),
):
    q, rows = tile.load(Q, [0, 0], (128, 64)), tile.arange(128)
    peak, weight, total = tile.full((128,), -math.inf), tile.zeros((128,)), tile.zeros((128, 64))
    for n in range(2):
        s = tile.dot(q, tile.load(K, [n * 64, 0], (64, 64)).T) * math.log2(math.e)
        s = tile.where(rows[:, None] >= n * 64 + tile.arange(64), s, -math.inf)
        old = peak
        peak = tile.maximum(peak, tile.max(s, 1))
        p, fade = tile.exp2(s - peak[:, None]), tile.exp2(old - peak)
        weight = weight * fade + tile.sum(p, 1)
        total = tile.dot(p.astype(F16), tile.load(V, [n * 64, 0], (64, 64)), total * fade[:, None])
    tile.store(out, [0, 0], total / weight[:, None])


# Copies


@Case.of(gives(lambda x, *_: (window(x, (-3, 8), (64, 64)), window(x, (9, -8), (64, 64), np.nan))))
@T.prim_func
def padding(
    X: T.Buffer((40, 48), F16), out_zero: T.Buffer((64, 64), F16), out_nan: T.Buffer((64, 64), F16)
):
    tile.store(out_zero, [0, 0], tile.load(X, [-3, 8], (64, 64)))
    tile.store(out_nan, [0, 0], tile.load(X, [9, -8], (64, 64), padding="nan"))


def blocks_of_any_rank(x, v, out, out_vector):
    out[1:3, 1, 2:] = x[1:3, :6] + v[3:35]
    out_vector[5:] = v[3:30]


@Case.of(blocks_of_any_rank)
@T.prim_func
def ranks(
    X: T.Buffer((3, 8, 32), I32),
    V: T.Buffer((40,), I32),
    out: T.Buffer((4, 2, 8, 32), I32),
    out_vector: T.Buffer((32,), I32),
):
    v = tile.load(V, [3], (32,))
    tile.store(out, [1, 1, 2, 0], (tile.load(X, [1, 0, 0], (2, 8, 32)) + v)[:, None])
    tile.store(out_vector, [5], v)


def masked(x, out, out_transposed):
    out[x > 0] = rounded(x, F16)[x > 0]
    out_transposed[:20] = x.T[:20]


@Case.of(masked)
@T.prim_func
def masked_stores(
    X: T.Buffer((64, 32), F32),
    out: T.Buffer((64, 32), F16),
    out_transposed: T.Buffer((32, 64), F32),
):
    x = tile.load(X, [0, 0], (64, 32))
    tile.store(out, [0, 0], x, mask=x > 0)
    tile.store(out_transposed, [0, 0], x.T, mask=tile.arange(32)[:, None] < 20)


def combined(x, n, total, low, high, both, either, odd):
    total += x.sum(0)
    for output, function in zip(
        (low, high, both, either, odd),
        ("minimum", "maximum", "bitwise_and", "bitwise_or", "bitwise_xor"),
        strict=True,
    ):
        output[...] = getattr(np, function).reduce([output, *n])


@Case.of(combined, 1e-6)
@T.prim_func
def reducing_stores(
    X: T.Buffer((3, 64, 32), F32),
    N: T.Buffer((3, 64, 32), I32),
    total: T.Buffer((64, 32), F32),
    low: T.Buffer((64, 32), I32),
    high: T.Buffer((64, 32), I32),
    both: T.Buffer((64, 32), I32),
    either: T.Buffer((64, 32), I32),
    odd: T.Buffer((64, 32), I32),
):
    for part in T.parallel(3):
        tile.store(total, [0, 0], tile.load(X, [part, 0, 0], (64, 32)), reduce="add")
        n = tile.load(N, [part, 0, 0], (64, 32))
        tile.store(low, [0, 0], n, reduce="min")
        tile.store(high, [0, 0], n, reduce="max")
        tile.store(both, [0, 0], n, reduce="and")
        tile.store(either, [0, 0], n, reduce="or")
        tile.store(odd, [0, 0], n, reduce="xor")


def moved_rows(x, picks, out):
    inside = (picks >= 0) & (picks < len(x))
    out[::2] = np.where(inside[:, None], x[picks % len(x), 16:80], 0)[:50]


@Case.of(moved_rows, picks=between(-5, 55))
@T.prim_func
def gather_and_scatter(
    X: T.Buffer((50, 96), F16), picks: T.Buffer((64,), I32), out: T.Buffer((100, 64), F16)
):
    rows = tile.gather(X, tile.load(picks, [0], (64,)), 16, 64)
    tile.descriptor(out, (1, 64)).scatter(2 * tile.arange(64), 0, rows)


@Case.of(lambda x, picks, total: np.add.at(total, picks, x), picks=between(0, 10))
@T.prim_func
def scatter_add(
    X: T.Buffer((64, 32), I32), picks: T.Buffer((64,), "int64"), total: T.Buffer((10, 32), I32)
):
    tile.scatter(
        total, tile.load(picks, [0], (64,)), 0, tile.load(X, [0, 0], (64, 32)), reduce="add"
    )


def nearest_tf32(x):
    fraction, exponent = np.frexp(x)
    return np.ldexp(np.round(fraction * 2**11), exponent - 11)


@Case.of(gives(lambda x, _: nearest_tf32(window(x, (1, 0), (64, 32), np.nan)[::2])))
@T.prim_func
def descriptor_options(X: T.Buffer((60, 32), F32), out: T.Buffer((32, 32), F32)):
    source = tile.descriptor(
        X, (32, 32), element_strides=(2, 1), padding="nan", round_f32_to_tf32=True
    )
    tile.descriptor(out, source.block_shape).store([0, 0], source.load([1, 0]))


def windows(x, _):
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    return window(padded[:, 2::2, 0:-2:2].reshape(-1, 64), (5, 0), (64, 64))


@Case.of(gives(windows))
@T.prim_func
def im2col(X: T.Buffer((2, 9, 11, 64), F16), out: T.Buffer((64, 64), F16)):
    images = tile.im2col_descriptor(
        X, (64, 64), lower_corner=(-1, -1), upper_corner=(-1, -1), element_strides=(2, 2)
    )
    tile.store(out, [0, 0], tile.load_im2col(images, 5, 0, (2, 0)))


def ragged(x, starts, out):
    for first, end in pairwise(starts):
        out[first:end] = x[first:end] - x[first:end].max(0).clip(0)


@Case.of(ragged, starts=[3, 40, 51])
@T.prim_func
def made_descriptors(
    X: T.Buffer((64, 64), BF16), starts: T.Buffer((3,), I32), out: T.Buffer((64, 64), F32)
):
    for group in T.parallel(2):
        first = starts[group]
        count = starts[group + 1] - first
        source = tile.make_tensor_descriptor(X.ptr_to([first, 0]), [count, 64], [64, 1], (64, 64))
        target = tile.make_tensor_descriptor(
            out.ptr_to([first, 0]), source.shape, [64, 1], (64, 64)
        )
        count = 0
        x = source.load([0, 0]).astype(F32)
        target.store([0, 0], x - tile.max(x, 0))


def swap(a, b):
    old_a, old_b = (tile.load(x, [0, 0], (64, 32)) for x in (a, b))
    tile.store(a, [0, 0], old_b)
    tile.store(b, [0, 0], old_a)


@Case.of(gives(lambda a, b: (b.copy(), a.copy())))
@T.prim_func
def a_python_function(A: T.Buffer((64, 32), F32), B: T.Buffer((64, 32), F32)):
    swap(A, B)


# Maths


def functions(x, _):
    y = x + 2
    curves = np.exp(x), np.exp2(x), np.log(y), np.log2(y), np.sqrt(y), y**-0.5, np.tanh(x)
    rest = np.vectorize(math.erf)(x), 1 / (1 + np.exp(-x)), np.floor(4 * x), np.ceil(4 * x)
    return np.stack([*curves, *rest, np.minimum(abs(x), -x / y)])


@Case.of(gives(functions), 1e-6)
@T.prim_func
def maths(X: T.Buffer((64, 16), F32), out: T.Buffer((12, 64, 16), F32)):
    x = tile.load(X, [0, 0], (64, 16))
    y = x + 2
    tile.store(out, [0, 0, 0], tile.exp(x))
    tile.store(out, [1, 0, 0], tile.exp2(x))
    tile.store(out, [2, 0, 0], tile.log(y))
    tile.store(out, [3, 0, 0], tile.log2(y))
    tile.store(out, [4, 0, 0], tile.sqrt(y))
    tile.store(out, [5, 0, 0], tile.rsqrt(y))
    tile.store(out, [6, 0, 0], tile.tanh(x))
    tile.store(out, [7, 0, 0], tile.erf(x))
    tile.store(out, [8, 0, 0], tile.sigmoid(x))
    tile.store(out, [9, 0, 0], tile.floor(4 * x))
    tile.store(out, [10, 0, 0], tile.ceil(4 * x))
    tile.store(out, [11, 0, 0], tile.minimum(tile.abs(x), -x / y))


def special(x, _):
    tests = (x != x) + 2 * (x == x) + 4 * (x != 3) + 8 * ~(x < 0)
    return np.stack([np.fmax(x, 1), np.fmin(1, x), np.where(x < -126, 0, np.exp2(x)), tests])


@Case.of(gives(special), 2e-6, X=lambda rng, shape: rng.choice([np.nan, -np.inf, -130, 3], shape))
@T.prim_func
def nan_and_infinity(X: T.Buffer((64, 16), F32), out: T.Buffer((4, 64, 16), F32)):
    x = tile.load(X, [0, 0], (64, 16))
    tile.store(out, [0, 0, 0], tile.maximum(x, 1))
    tile.store(out, [1, 0, 0], tile.minimum(1, x))
    tile.store(out, [2, 0, 0], tile.exp2(x))
    tile.store(out, [3, 0, 0], (x != x) + 2 * (x == x) + 4 * (x != 3) + 8 * ~(x < 0))


def integer_operators(a, b, _):
    with np.errstate(divide="ignore"):
        quotient, remainder = (a // b).astype("int8"), a % b
    bits = ~a & b | (a >> 2) ^ ((b & 3) << 1)
    return np.stack([quotient, remainder, bits, (a * a).astype("int8") // 3, (a > b) ^ (b != 0)])


@Case.of(gives(integer_operators), A=between(-128, 128), B=between(-4, 5))
@T.prim_func
def integers(
    A: T.Buffer((64, 32), "int8"), B: T.Buffer((64, 32), "int8"), out: T.Buffer((5, 64, 32), I32)
):
    a, b = tile.load(A, [0, 0], (64, 32)), tile.load(B, [0, 0], (64, 32))
    tile.store(out, [0, 0, 0], a // b)
    tile.store(out, [1, 0, 0], a % b)
    tile.store(out, [2, 0, 0], ~a & b | (a >> 2) ^ ((b & 3) << 1))
    tile.store(out, [3, 0, 0], a * a // 3)
    tile.store(out, [4, 0, 0], (a > b) ^ (b != 0))


def roundings(x, _):
    half, brain = rounded(x, F16), rounded(x, BF16)
    total = 0 * half
    for _ in range(5):
        total = rounded(total + half, F16)
    narrow = rounded(x, E4M3), rounded(x, E5M2)
    return np.stack([half + brain, rounded(brain * brain, BF16), total, *narrow, np.trunc(64 * x)])


@Case.of(gives(roundings))
@T.prim_func
def casts(X: T.Buffer((64, 32), F32), out: T.Buffer((6, 64, 32), F32)):
    x = tile.load(X, [0, 0], (64, 32))
    half, brain, total = x.astype(F16), x.astype(BF16), tile.zeros((64, 32), F16)
    for _ in range(5):
        total += half
    tile.store(out, [0, 0, 0], half + brain)
    tile.store(out, [1, 0, 0], brain * brain)
    tile.store(out, [2, 0, 0], total)
    tile.store(out, [3, 0, 0], x.astype(E4M3))
    tile.store(out, [4, 0, 0], x.astype(E5M2))
    tile.store(out, [5, 0, 0], (64 * x).astype("int8"))


def reduced(x, n, out_rows, out_columns, out_counts, out_all):
    out_rows[...] = x.sum(1), x.max(1), x.min(1)
    out_columns[...] = x.sum(0), x.max(0), x.min(0)
    out_counts[...] = n.sum(1), (n > 0).sum(1), n.sum(1).astype("int8")
    out_all[...] = n.sum()


@Case.of(reduced, 1e-5)
@T.prim_func
def reductions(
    X: T.Buffer((64, 48), F16),
    N: T.Buffer((64, 32), "int8"),
    out_rows: T.Buffer((3, 64), F32),
    out_columns: T.Buffer((3, 48), F32),
    out_counts: T.Buffer((3, 64), I32),
    out_all: T.Buffer((1,), I32),
):
    x, n = tile.load(X, [0, 0], (64, 48)), tile.load(N, [0, 0], (64, 32))
    tile.store(out_rows, [0, 0], tile.sum(x, 1, dtype=F32))
    tile.store(out_rows, [1, 0], tile.max(x, -1))
    tile.store(out_rows, [2, 0], x.T.min(0))
    tile.store(out_columns, [0, 0], tile.sum(x, 0, keepdims=True, dtype=F32))
    tile.store(out_columns, [1, 0], x.max(0))
    tile.store(out_columns, [2, 0], tile.min(x, 0))
    tile.store(out_counts, [0, 0], tile.sum(n, 1))
    tile.store(out_counts, [1, 0], tile.sum(n > 0, 1))
    tile.store(out_counts, [2, 0], tile.sum(n, 1, dtype="int8"))
    tile.store(out_all, [0], tile.sum(n))


def rearranged(x, *_):
    cube = x.reshape(4, 16, 32)
    grid = np.arange(3, 67)[:, None] * 100 + np.arange(32)
    return cube.transpose(2, 0, 1).reshape(64, 32) + grid, cube.max(1) + x[:4]


@Case.of(gives(rearranged))
@T.prim_func
def shapes(
    X: T.Buffer((64, 32), I32), out: T.Buffer((64, 32), I32), out_middle: T.Buffer((4, 32), I32)
):
    cube = tile.load(X, [0, 0], (64, 32)).reshape(4, -1, 32)
    grid = tile.broadcast_to(tile.arange(3, 67)[:, None] * 100, (64, 32)) + tile.arange(32)
    tile.store(out, [0, 0], tile.reshape(tile.transpose(cube, (2, 0, 1)), (64, 32)) + grid)
    tile.store(out_middle, [0, 0], tile.max(cube, 1) + tile.load(X, [0, 0], (4, 32)))


def taken(x, places, _):
    inside = [(places >= 0) & (places < extent) for extent in x.shape]
    picks = [np.take_along_axis(x, places % x.shape[axis], axis) for axis in (0, 1)]
    return np.where(inside, picks, 0)


@Case.of(gives(taken), places=between(-3, 70))
@T.prim_func
def take_along_axis(
    X: T.Buffer((64, 32), F32), places: T.Buffer((64, 32), I32), out: T.Buffer((2, 64, 32), F32)
):
    x, at = tile.load(X, [0, 0], (64, 32)), tile.load(places, [0, 0], (64, 32))
    tile.store(out, [0, 0, 0], tile.take_along_axis(x, at, 0))
    tile.store(out, [1, 0, 0], tile.take_along_axis(x, at, 1))


# Variables and control flow


def shuffled(x, _):
    a, b = x, x + 1
    for _ in range(3):
        a, b = b, a + b
        a = a.T - a
    return np.stack([a, b, x])


@T.inline
def subtract_from_transpose(x):
    x = x.T - x


@Case.of(gives(shuffled))
@T.prim_func
def aliases(X: T.Buffer((64, 64), I32), out: T.Buffer((3, 64, 64), I32)):
    a = tile.load(X, [0, 0], (64, 64))
    first, b = a, a + 1
    for _ in range(3):
        a, b = b, a + b
        subtract_from_transpose(a)
    tile.store(out, [0, 0, 0], a)
    tile.store(out, [1, 0, 0], b)
    tile.store(out, [2, 0, 0], first)


def steered(x, counts, out):
    for block, count in enumerate(counts):
        total = sum(x[step] * (step if step % 3 else -1) for step in range(count))
        out[block] = total + x[count:0:-2].sum(0)


@Case.of(steered, counts=[5, 0, 2])
@T.prim_func
def run_time_control(
    X: T.Buffer((6, 64, 32), I32), counts: T.Buffer((3,), I32), out: T.Buffer((3, 64, 32), I32)
):
    for block in T.parallel(3):
        total, step = tile.zeros((64, 32), I32), 0
        while step < counts[block]:
            x = tile.load(X, [step, 0, 0], (64, 32))
            if step % 3 == 0:
                total -= x
            else:
                total += step * x
            step += 1
        for other in range(counts[block], 0, -2):
            total += tile.load(X, [other, 0, 0], (64, 32))
        tile.store(out, [block, 0, 0], total)
