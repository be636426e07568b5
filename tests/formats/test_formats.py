"""The data-format helpers, against references that work one element or one bit at a time."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm.script import tirx as T

from tvm_tirx import formats

PACKED = ["float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"]
# The largest value and the largest exponent of each element type, from the MX specification.
LIMITS = {
    "float8_e4m3fn": (448, 8),
    "float8_e5m2": (57344, 15),
    "float6_e2m3fn": (7.5, 2),
    "float6_e3m2fn": (28, 4),
    "float4_e2m1fn": (6, 2),
    "int8": (127, 6),
}
SCALE_DTYPES = ["float32", "float8_e8m0fnu", "float8_e4m3fn"]

quick = settings(max_examples=40)
generators = st.integers(0, 2**32).map(np.random.default_rng)
sizes = st.integers(0, 9)
blocks = st.tuples(st.integers(1, 4), st.integers(1, 5)) | st.sampled_from(["tensor", "row"])


def codes(rng, shape, dtype):
    return rng.integers(0, 2 ** ml_dtypes.finfo(dtype).bits, shape, np.uint8).view(dtype)


def nearest(number, dtype):
    """By search. Of two that are equally near, the one with the even code."""
    every = np.arange(2 ** tvm.DataType(dtype).bits, dtype=np.uint8).view(dtype).astype(float)
    legal = np.flatnonzero(abs(every) <= LIMITS[dtype][0])
    number = np.clip(float(number), -1e6, 1e6)
    return every[legal[np.lexsort((legal % 2, abs(every[legal] - number)))[0]]]


def reference_scale(largest, dtype, scale_dtype):
    top, top_exponent = LIMITS[dtype]
    if largest == 0:
        return 1
    if scale_dtype == "float8_e8m0fnu":
        return 2.0 ** max(math.floor(math.log2(largest)) - top_exponent, -127)
    ideal = largest / np.float32(top)
    return (
        max(ideal, 2.0**-126)
        if scale_dtype == "float32"
        else max(nearest(ideal, scale_dtype), 2**-9)
    )


@settings(max_examples=120)
@given(
    generators, sizes, sizes, blocks, st.sampled_from(list(LIMITS)), st.sampled_from(SCALE_DTYPES),
    st.sampled_from([-140, -12, 0, 7, 100]),
)  # fmt: skip
def test_quantise_follows_the_rules(rng, rows, columns, block, dtype, scale_dtype, exponent):
    x = rng.integers(-40, 40, (rows, columns)) * 2.0 ** rng.integers(-6, 3, (rows, columns))
    x = (x * (rng.random(x.shape) < 0.7) * 2.0**exponent).astype("float32")
    values, scales = formats.quantise(x, dtype, block, scale_dtype)
    restored = formats.dequantise(values, scales, block)
    height, width = {"tensor": (99, 99), "row": (1, 99)}.get(block, block)
    assert (values.dtype, values.shape, scales.dtype) == (dtype, x.shape, scale_dtype)
    assert scales.shape == (math.ceil(rows / height), math.ceil(columns / width))
    for i, j in np.ndindex(x.shape):
        members = x[i - i % height :, j - j % width :][:height, :width]
        scale = np.float32(reference_scale(abs(members).max(), dtype, scale_dtype))
        assert float(scales[i // height, j // width]) == scale
        assert float(values[i, j]) == nearest(x[i, j] / scale, dtype)
        assert restored[i, j] == np.float32(values[i, j]) * scale


def test_each_matrix_of_a_batch_has_its_own_blocks():
    x = np.random.default_rng(0).standard_normal((3, 5, 7))
    together = formats.quantise(x, "int8", (2, 4))
    for at in range(3):
        for whole, part in zip(together, formats.quantise(x[at], "int8", (2, 4)), strict=True):
            np.testing.assert_array_equal(whole[at], part)
    assert formats.quantise(x, "int8")[1].shape == (1, 1, 1)


@pytest.mark.parametrize("scale_dtype", SCALE_DTYPES)
@pytest.mark.parametrize("dtype", LIMITS)
@pytest.mark.filterwarnings("error")
def test_non_finite_input_spoils_only_its_block(dtype, scale_dtype):
    x = np.array([[np.nan, 1, -np.inf, 1, 0, 0, 4, -2]])
    restored = formats.dequantise(*formats.quantise(x, dtype, (1, 2), scale_dtype), (1, 2))
    np.testing.assert_allclose(restored, [[np.nan] * 4 + [0, 0, 4, -2]], 0.15, equal_nan=True)


@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
def test_nvfp4_keeps_its_accuracy_at_any_size(size):
    x = np.random.default_rng(0).standard_normal((8, 64)) * size
    x[0, 0] = np.inf
    second = formats.tensor_scale_for(x)
    assert second == pytest.approx(abs(x.ravel()[1:]).max() / (6 * 448), rel=1e-6, abs=0)
    values, scales = formats.quantise(x[1:], "float4_e2m1fn", (1, 16), "float8_e4m3fn", second)
    error = formats.dequantise(values, scales, (1, 16), second) - x[1:]
    assert np.linalg.norm(error) < 0.12 * np.linalg.norm(x[1:])


@quick
@given(generators, st.sampled_from(PACKED), sizes, sizes)
def test_rows_are_packed_low_bits_first(rng, dtype, rows, groups):
    values, bits = codes(rng, (groups * 4, rows), dtype).T, ml_dtypes.finfo(dtype).bits
    packed = formats.pack(values)
    assert packed.shape == (rows, groups * bits // 2)
    for row, row_bytes in zip(values.view(np.uint8), packed, strict=True):
        number = sum(int(code) << at * bits for at, code in enumerate(row))
        assert row_bytes.tobytes() == number.to_bytes(len(row_bytes), "little")
    assert formats.unpack(packed, dtype).tobytes() == values.tobytes()


@quick
@given(generators, st.sampled_from([*PACKED, "float8_e8m0fnu", "float8_e5m2"]), sizes, sizes)
def test_a_tensor_comes_back_from_the_device(rng, dtype, rows, columns):
    values = codes(rng, (columns, rows), dtype).T
    back = formats.from_device(formats.to_device(values, tvm.cpu()))
    assert (back.dtype, back.shape, back.tobytes()) == (dtype, values.shape, values.tobytes())


@pytest.mark.parametrize("dtype", [*PACKED, "bfloat16"])
def test_a_built_function_reads_what_was_put_on_the_device(dtype):
    @T.prim_func
    def main(A: T.Buffer((3, 7), dtype), C: T.Buffer((3, 7), "float32")):
        for i, j in T.grid(3, 7):
            C[i, j] = T.Cast("float32", A[i, j])

    values = np.random.default_rng(0).uniform(-6, 6, (3, 7)).astype(dtype)
    result = np.full((3, 7), np.nan, "float32")
    lib = tvm.tirx.build(main, "llvm", pipeline="tvm_tirx")
    lib["main"](formats.to_device(values, tvm.cpu()), result)
    np.testing.assert_array_equal(result, values.astype("float32"))


@quick
@given(generators, st.integers(1, 300), st.integers(1, 9))
def test_scales_are_tiled_as_cublas_has_them(rng, rows, count):
    scales = rng.integers(1, 255, (2, rows, count), np.uint8)
    padded = np.pad(scales, [(0, 0), (0, -rows % 128), (0, -count % 4)])
    tiles = padded.reshape(2, -1, 4, 32, padded.shape[2] // 4, 4).transpose(0, 1, 4, 3, 2, 5)
    tiled = formats.tile_scales(scales.view("float8_e8m0fnu"))
    np.testing.assert_array_equal(tiled.view(np.uint8), tiles.reshape(2, -1))


def test_a_program_loads_tiled_scales():
    @T.prim_func
    def main(tiled: T.handle, plain: T.handle):
        rows, count = T.int32(), T.int32()
        C = T.match_buffer(plain, (rows, count), "float32")
        S = T.match_buffer(tiled, (formats.tiled_scale_count(rows, count),), "float32")
        for i, j in T.grid(rows, count):
            C[i, j] = S[formats.tiled_scale_index(i, j, count)]

    scales = np.random.default_rng(0).random((200, 7), "float32")
    result = np.zeros_like(scales)
    tvm.tirx.build(main, "llvm", pipeline="tvm_tirx")["main"](formats.tile_scales(scales), result)
    np.testing.assert_array_equal(result, scales)


def sparse_matrix(rng, shape, dtype):
    patterns = [mask for mask in itertools.product((0, 1), repeat=4) if sum(mask) <= 2]
    mask = rng.choice(patterns, (*shape[:-1], shape[-1] // 4)).reshape(shape)
    return (mask * rng.choice([-3.0, -1, 2, 5], shape)).astype(dtype)


@quick
@given(generators, sizes, sizes, st.sampled_from(["bfloat16", "float16", "float8_e4m3fn", "int8"]))
def test_a_2_4_matrix_is_compressed(rng, rows, length, dtype):
    matrix = sparse_matrix(rng, (2, rows, length * 8), dtype)
    values, positions = formats.compress_2_4(matrix)
    assert (values.dtype, positions.dtype, positions.shape) == (dtype, "uint8", (2, rows, length))
    assert {*(positions & 15).flat, *(positions >> 4).flat} <= {0x4, 0x8, 0xC, 0x9, 0xD, 0xE}
    rebuilt = np.zeros_like(matrix)
    for *row, r in np.ndindex(values.shape):
        within_group = int(positions[*row, r // 4]) // 4 ** (r % 4) % 4
        rebuilt[*row, r // 2 * 4 + within_group] = values[*row, r]
    assert (rebuilt == matrix).all()
    assert (formats.expand_2_4(values, positions) == matrix).all()


def test_a_program_places_sparse_values():
    @T.prim_func
    def main(
        V: T.Buffer((3, 160), "float32"),
        P: T.Buffer((3, 40), "uint8"),
        C: T.Buffer((3, 320), "float32"),
    ):
        for i, r in T.grid(3, 160):
            C[i, formats.sparse_index(P[i, r // 4], r)] = V[i, r]

    matrix = sparse_matrix(np.random.default_rng(0), (3, 320), "float32")
    result = np.zeros_like(matrix)
    tvm.tirx.build(main, "llvm", pipeline="tvm_tirx")["main"](*formats.compress_2_4(matrix), result)
    np.testing.assert_array_equal(result, matrix)


ONES = np.ones((2, 8), "float32")
CROWDED = np.array([[0] * 8, [1, 0, 0, 1, 1, np.nan, 0, 1], [1] * 8])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: formats.quantise(ONES, "float16"), "dtype must be one of .* not float16"),
        (lambda: formats.quantise(ONES, "int8", "row", "e8m0"), "scale_dtype must be one of"),
        (lambda: formats.quantise(ONES, "int8", (0, 4)), r"block must be .* not \(0, 4\)"),
        (lambda: formats.quantise(ONES, "int8", 32), "block must be .* not 32"),
        (lambda: formats.quantise(ONES[0], "int8", (1, 4)), "needs a matrix"),
        (lambda: formats.quantise(ONES, "int8", tensor_scale=0), "positive and finite"),
        (lambda: formats.dequantise(ONES, ONES, (1, 4)), r"scales of shape \(2, 2\), not"),
        (lambda: formats.pack(ONES), "not float32"),
        (lambda: formats.pack(ONES[:, :6].astype("float6_e2m3fn")), "multiple of 4 float6"),
        (lambda: formats.unpack(ONES, "float4_e2m1fn"), "uint8, not float32"),
        (lambda: formats.unpack(ONES.astype("uint8"), "float6_e2m3fn"), "multiple of 3 bytes"),
        (lambda: formats.tile_scales(ONES[0]), r"\[rows, blocks\]"),
        (lambda: formats.compress_2_4(ONES[:, :4]), "multiple of 8 columns"),
        (lambda: formats.compress_2_4(CROWDED), r"group \[1, 4:8\] has 3 non-zeros"),
        (lambda: formats.expand_2_4(ONES, ONES.astype("uint8")), "a byte for every four"),
        (lambda: formats.expand_2_4(ONES[0], np.uint8([0x44, 0x54])), r"\[12:16\] do not increase"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
