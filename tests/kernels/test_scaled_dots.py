"""`tile.dot_scaled` and tiles of fp4, against a dequantisation in NumPy."""

import ml_dtypes
import numpy as np
import pytest
from binaries import assert_lean, sass_of
from machines import ALL_CHECKERS, CPU, GPU, ON_GPU, SIMULATOR, poison
from tvm.script import tirx as T

import tvm_tirx
from tvm_tirx import ScheduleError, tile
from tvm_tirx.tile_ir.ops import Dot, tile_ops
from tvm_tirx.transform.legalise import legalise_formats
from tvm_tirx.transform.normalise import normalise

FP4, E4M3, E5M2, E8M0 = "float4_e2m1fn", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"
BF16, FP16 = "bfloat16", "float16"
M, N, K = 136, 120, 384
NO_SCALE = None


class Decomposed:
    """Runs on the CPU what Hopper would compute."""

    def run(self, func, args, check=False):
        CPU.run(legalise_formats(normalise(func), "sm_90a"), args)


def scaled_matmul(a_dtype, a_scale, b_dtype, b_scale, block=32, depth=128, columns=128):
    """An absent scale is still a parameter."""
    blocks = depth // block

    def scales(tensor, dtype, row, k, rows):
        return tile.load(tensor, [row, k * blocks], (rows, blocks)) if dtype else None

    @T.prim_func
    def main(
        A: T.Buffer((M, K), a_dtype),
        B: T.Buffer((N, K), b_dtype),
        SA: T.Buffer((M, K // block), a_scale or E8M0),
        SB: T.Buffer((N, K // block), b_scale or E8M0),
        C: T.Buffer((M, N), "float32"),
    ):
        for m in T.parallel(T.ceildiv(M, 128)):
            for n in T.parallel(T.ceildiv(N, columns)):
                total = tile.zeros((128, columns), "float32")
                for k in range(T.ceildiv(K, depth)):
                    a = tile.load(A, [m * 128, k * depth], (128, depth))
                    b = tile.load(B, [n * columns, k * depth], (columns, depth))
                    total += tile.dot_scaled(
                        a,
                        scales(SA, a_scale, m * 128, k, 128),
                        b.T,
                        scales(SB, b_scale, n * columns, k, columns),
                    )
                tile.store(C, [m * 128, n * columns], total)

    return main


def operand(rng, rows, dtype, scale_dtype, block, extreme):
    """The stored values and scales, and what they stand for. The first rows are special."""
    values = (2 * rng.standard_normal((rows, K))).clip(-6, 6).astype(dtype)
    stored = E8M0 if scale_dtype in (None, "uint8") else scale_dtype
    scales = np.exp2(rng.uniform(-6, 6, (rows, K // block))).astype(stored)
    values[0] = 0
    if dtype != BF16:  # whose subnormals float32 cannot hold once they are multiplied
        values[1] = ml_dtypes.finfo(dtype).smallest_subnormal * rng.integers(-1, 2, K)
    if dtype != FP4:
        values[2, 5] = np.nan
    scales[3, 1] = np.nan
    if stored == E4M3:
        scales[4], scales[5] = 0, ml_dtypes.finfo(E4M3).smallest_subnormal
    elif extreme:  # The least scale is a subnormal of bfloat16 and of float32.
        values[4], scales[4] = values[4].astype("float32").round(), 2.0**-127
    else:
        scales[4] = 2.0**100
    factors = scales.astype(np.float64).repeat(block, 1) if scale_dtype else 1
    return values, scales.view(scale_dtype or E8M0), values.astype(np.float64) * factors


def check(machine, a_dtype, a_scale, b_dtype, b_scale, block=32, **tiles):
    rng = np.random.default_rng(0)
    a, sa, exact_a = operand(rng, M, a_dtype, a_scale, block, extreme=True)
    b, sb, exact_b = operand(rng, N, b_dtype, b_scale, block, extreme=False)
    func, c = (
        scaled_matmul(a_dtype, a_scale, b_dtype, b_scale, block, **tiles),
        np.empty((M, N), "f"),
    )
    c[...] = 111  # Some results are NaN.
    machine.run(func, [a, b, sa, sb, c], check=ALL_CHECKERS)
    exact = exact_a @ exact_b.T
    np.testing.assert_array_equal(np.isnan(c), np.isnan(exact))
    # The rounding of K additions in float32, and its loss of what is too small for it.
    allowed = K * 2.0**-24 * (abs(exact_a) @ abs(exact_b).T) + K * 2.0**-126
    assert not (abs(c - exact) > allowed).any(), np.nanmax(abs(c - exact) / allowed)


def lowered_dot(arch, *formats, **tiles):
    func = legalise_formats(normalise(scaled_matmul(*formats, **tiles)), arch)
    (dot,) = (op for op in tile_ops(func.body) if isinstance(op, Dot))
    return str(dot.a.dtype), str(dot.b.dtype), dot.scale_dtype


# The formats, the type of the decomposed dot, and whether Blackwell needs it too.
PAIRINGS = [
    ((FP4, E8M0, FP4, E8M0), BF16, False),
    ((FP4, E4M3, FP4, E4M3, 16), BF16, False),
    ((FP4, NO_SCALE, FP4, E4M3, 16), BF16, False),
    ((E4M3, "uint8", FP4, "uint8"), BF16, False),
    ((E5M2, E8M0, E4M3, NO_SCALE), BF16, False),
    ((E4M3, NO_SCALE, E5M2, NO_SCALE), BF16, False),
    ((FP4, NO_SCALE, E5M2, NO_SCALE), BF16, False),
    ((FP4, E4M3, FP4, E8M0, 16), BF16, True),
    ((BF16, NO_SCALE, FP4, E8M0), BF16, True),
    ((BF16, E8M0, E5M2, E8M0), BF16, True),
    ((FP4, E4M3, FP16, NO_SCALE, 16), FP16, True),
    ((E4M3, E8M0, FP16, NO_SCALE), "float32", True),
    ((FP16, E8M0, FP16, E8M0), "float32", True),
    ((FP16, NO_SCALE, BF16, NO_SCALE), "float32", True),
]
each_pairing = pytest.mark.parametrize(
    "formats, wide, always", PAIRINGS, ids=["-".join(map(str, p[0])) for p in PAIRINGS]
)


@each_pairing
def test_the_mma_that_each_pairing_gets(formats, wide, always):
    a, a_scale, b, b_scale = formats[:4]
    scale = (a_scale or b_scale or "").replace("uint8", E8M0)
    assert lowered_dot("sm_90a", *formats) == (wide, wide, "")
    assert lowered_dot("sm_100a", *formats) == ((wide, wide, "") if always else (a, b, scale))


@pytest.mark.parametrize("tiles", [{"depth": 64}, {"columns": 64}])
def test_blackwell_decomposes_tiles_that_its_scales_do_not_fit(tiles):
    assert lowered_dot("sm_100a", FP4, E8M0, FP4, E8M0, **tiles) == (BF16, BF16, "")


@pytest.mark.gpu
@each_pairing
def test_each_pairing(formats, wide, always):
    check(GPU, *formats, depth=64 if wide == "float32" else 128)


@pytest.mark.parametrize(
    "formats", [(FP4, E4M3, FP4, E8M0, 16), (E4M3, "uint8", FP16, None), (FP16, E8M0, BF16, E8M0)]
)
def test_decomposing_is_exact(formats):
    check(Decomposed(), *formats)


@pytest.mark.parametrize("formats", [(E4M3, "uint8", FP4, "uint8"), (FP4, E4M3, FP16, None, 16)])
def test_on_llvm(formats):
    check(CPU, *formats)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "formats",
    [(FP4, E4M3, FP4, E4M3, 16), (E4M3, "uint8", FP4, NO_SCALE), (E5M2, E8M0, FP4, E4M3, 16)],
)
def test_on_blackwell(formats):
    check(SIMULATOR, *formats)
    assert_lean(tvm_tirx.explain(scaled_matmul(*formats), "sm_100a"))
    assert "HGMMA" in sass_of(tvm_tirx.explain(scaled_matmul(*formats), "sm_90a"))


def test_on_blackwell_a_negative_scale_gives_nan_in_its_row_alone():
    rng = np.random.default_rng(0)
    (a, sa, exact_a), (b, sb, exact_b) = (operand(rng, n, FP4, E4M3, 16, False) for n in (M, N))
    sa[9, 7], exact_a[9], c = -1, np.nan, np.zeros((M, N), "f")
    SIMULATOR.run(scaled_matmul(FP4, E4M3, FP4, E4M3, 16), [a, b, sa, sb, c])
    np.testing.assert_array_equal(np.isnan(c), np.isnan(exact_a @ exact_b.T))


def test_only_fp4_takes_scales_of_e4m3():
    with pytest.raises(ScheduleError, match=r"test_scaled_dots.py:\d+: only fp4 takes scales"):
        tvm_tirx.lower(scaled_matmul(E4M3, E4M3, E4M3, None, 16), "sm_90a")


def reading_fp4(width):
    @T.prim_func
    def main(
        A: T.Buffer((60, width), FP4),
        S: T.Buffer((60, 16), E8M0),
        C: T.Buffer((4, 64, 64), "float32"),
    ):
        for _ in T.parallel(1):
            a = tile.load(A, [0, 64], (64, 64))
            scales = tile.load(S, [0, 0], (64, 1)).astype("float32")
            tile.store(C, [0, 0, 0], a.astype("bfloat16") * scales)
            flipped = a.T
            tile.store(C, [1, 0, 0], flipped)
            tile.store(C, [2, 0, 0], tile.load(A, [0, -3], (64, 64)).astype("float32"))
            tile.store(C, [3, 0, 0], (a.astype("float32") * 0.5).astype(FP4))

    return main


@pytest.mark.parametrize(
    "machine",
    [pytest.param(Decomposed(), id="decoded"), pytest.param(SIMULATOR, id="sim"), ON_GPU],
)
def test_threads_read_tiles_of_fp4(machine):
    rng = np.random.default_rng(0)
    a = rng.integers(0, 16, (60, 96), np.uint8).view(FP4)
    scales, c = np.exp2(rng.integers(-9, 9, (60, 16))).astype(E8M0), np.empty((4, 64, 64), "f")
    poison(c)
    machine.run(reading_fp4(96), [a, scales, c], check=ALL_CHECKERS)
    padded = np.pad(a.astype("float32"), ((0, 4), (3, 32)))
    factors, window = np.pad(scales[:, :1].astype("float32"), ((0, 4), (0, 0))), padded[:, 67:]
    halved = (window / 2).astype(FP4).astype("float32")
    np.testing.assert_array_equal(c, [window * factors, window.T, padded[:, :64], halved])


def test_rows_of_fp4_are_whole_bytes():
    with pytest.raises(ScheduleError, match="A holds fp4, so each of its rows"):
        tvm_tirx.lower(reading_fp4(95), "sm_90a")
