"""Narrow, block-scaled and sparse operands, against a dequantisation in NumPy."""

import ml_dtypes
import numpy as np
import plans
import pytest
from binaries import assert_lean
from format_programs import mixed_matmul, scaled_matmul, sparse_matmul, tiled_offset
from graph_kernels import GRAPH_KERNELS
from machines import ALL_CHECKERS, CPU, GPU, ON_GPU, SIMULATOR, on_each_machine, poison
from programs import matmul
from tvm import runtime, te, tirx

import tvm_tirx
from tvm_tirx.tile_ir.ops import elementwise, new_tile
from tvm_tirx.tile_ir.scale_words import negative_scales
from tvm_tirx.tiling import products

E4M3, E5M2, E8M0 = "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"
FP4, E2M3, E3M2 = "float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"
STREAM = {"stream_k": 1}
ALONE = {"cta_group": 1, "cluster_m": 1, "cluster_n": 1, "split_k": 1}
PAIR = ALONE | plans.PAIR
one_and_two_ctas = pytest.mark.parametrize("ctas", [ALONE, PAIR], ids=["alone", "pair"])
rng = None


@pytest.fixture(autouse=True)
def seeded():
    global rng
    rng = np.random.default_rng(0)


def values(shape, dtype):
    if "int" in dtype:
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return (2 * rng.standard_normal(shape)).clip(-6, 6).astype(dtype)


def scales(shape, dtype):
    """Each its own, over twelve binades."""
    return np.exp2(rng.uniform(-6, 6, shape)).astype(dtype)


def wide(array):
    return array.astype(np.float64)


def run(machine, func, plan, inputs, a, b, check=True, term_error=0.0):
    """Compare with `a @ b.T`, allowing each element an error in proportion to its own terms."""
    check = check and (ALL_CHECKERS or plan is PAIR)
    if plan is PAIR and machine.arch == "sm_90a":
        plan = ALONE | {"cluster_m": 2}
    func = func.with_attr("tvm_tirx.plan", plan)
    c = np.empty((len(a), len(b)), str(func.params[-1].dtype))
    poison(c)
    machine.run(func, [*inputs, c], check)
    assert_lean(tvm_tirx.explain(func, machine.arch))
    if "int" in str(c.dtype):
        return np.testing.assert_array_equal(c, a @ b.T)
    allowed = (2.0**-19 + term_error) * (abs(a) @ abs(b).T)
    allowed += float(ml_dtypes.finfo(c.dtype).eps) / 2 * abs(a @ b.T)
    assert (abs(wide(c) - a @ b.T) <= allowed).all(), np.nanmax(abs(wide(c) - a @ b.T) / allowed)


def summing_error(machine, dtype):
    """Hopper's fp8 MMA aligns its terms to 14 bits. Any other sums in full fp32."""
    return 2.0**-12 if machine.arch == "sm_90a" and "float8" in dtype else 0.0


def shape_for(machine, k):
    return (264, 200, k) if machine is SIMULATOR else (1544, 1800, 2 * k)


def check_unscaled(machine, plan, a_dtype, b_dtype, k):
    m, n, k = shape_for(machine, k)
    a, b = values((m, k), a_dtype), values((n, k), b_dtype)
    func = mixed_matmul(m, n, k, a_dtype, b_dtype, "int32" if "int" in a_dtype else "float32")
    run(machine, func, plan, [a, b], wide(a), wide(b), term_error=summing_error(machine, a_dtype))


@on_each_machine
@pytest.mark.parametrize(
    "a_dtype, b_dtype, plan",
    [(E4M3, E4M3, ALONE), (E5M2, E4M3, PAIR), ("int8", "int8", ALONE), ("uint8", "int8", PAIR)],
)
def test_bytes(machine, a_dtype, b_dtype, plan):
    check_unscaled(machine, plan, a_dtype, b_dtype, k=336)


def test_integer_tiles_on_hopper_are_no_wider_than_tvm_can_spell():
    func = mixed_matmul(4096, 4096, 4096, "int8", "int8", "int32")
    assert tvm_tirx.explain(func, "sm_90a").cubin
    with pytest.raises(tvm_tirx.ScheduleError, match="at most 224 columns"):
        tvm_tirx.explain(func.with_attr("tvm_tirx.plan", {"tile_n": 256, "swap": False}), "sm_90a")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "plan", [{}, {"split_k": 3}, {"swap": True}, {"ping_pong": True}, {"tile_k": 256}, STREAM]
)
@pytest.mark.parametrize("dtypes", [(E5M2, E5M2), (E4M3, E5M2), ("uint8", "uint8")])
def test_bytes_under_other_plans(dtypes, plan):
    check_unscaled(GPU, plan, *dtypes, k=656)


@pytest.mark.parametrize(
    "a_dtype, b_dtype, plan", [(FP4, FP4, ALONE), (E2M3, E3M2, PAIR), (E4M3, FP4, PAIR)]
)
def test_unscaled_fp6_and_fp4(a_dtype, b_dtype, plan):
    check_unscaled(SIMULATOR, plan, a_dtype, b_dtype, k=256)


@on_each_machine
@one_and_two_ctas
def test_tf32(machine, ctas):
    m, n, k = shape_for(machine, 100)
    a, b = values((m, k), "float32"), values((n, k), "float32")
    func = matmul(m, n, k, "float32").with_attr("tvm_tirx.allow_tf32", True)
    run(machine, func, ctas, [a, b], wide(a), wide(b), term_error=2.0**-10)


@on_each_machine
@pytest.mark.parametrize("scaling", ["tensor", "row"])
def test_scales_outside_the_sum(machine, scaling):
    m, n, k = shape_for(machine, 160)
    a, b = values((m, k), E4M3), values((n, k), E4M3)
    sa, sb = (scales(rows if scaling == "row" else 1, "float32") for rows in (m, n))
    func = mixed_matmul(m, n, k, E4M3, E4M3, "bfloat16", scaling)
    exact = wide(a) * sa[:, None], wide(b) * sb[:, None]
    run(
        machine,
        func,
        {},
        [a, b, sa, sb],
        *exact,
        check=False,
        term_error=summing_error(machine, E4M3),
    )


def check_scaled(
    machine, plan, dtypes, scale_dtype, block, k, b_rows=1, tiled=False, padding=np.nan, edit=None
):
    m, n, k = shape_for(machine, k)
    blocks = -(-k // block)
    operands, stored, exact = [], [], []
    for rows, dtype, sharing in zip((m, n), dtypes, (1, b_rows), strict=True):
        operand, scale = (
            values((rows, k), dtype),
            scales((-(-rows // sharing), blocks), scale_dtype),
        )
        if edit:
            edit(len(stored), scale)
        if summing_error(machine, dtype):
            # It sums a block of small whole numbers exactly, which leaves only fp32's error.
            operand = wide(operand).round().astype(dtype)
        spread = wide(scale).repeat(sharing, 0).repeat(block, 1)[:rows, :k]
        if tiled:
            # The padding must not reach the result.
            flat = np.full(-(-rows // 128) * -(-blocks // 4) * 512, padding).astype(scale_dtype)
            flat[tiled_offset(*np.indices(scale.shape), blocks)] = scale
            scale = flat
        operands.append(operand), stored.append(scale), exact.append(wide(operand) * spread)
    func = scaled_matmul(m, n, k, *dtypes, scale_dtype, block, b_rows=b_rows, tiled=tiled)
    run(machine, func, plan, operands + stored, *exact)


@on_each_machine
@pytest.mark.parametrize("b_rows, plan", [(128, PAIR), (1, ALONE | {"tile_n": 64, "tile_k": 128})])
def test_fp32_block_scales(machine, b_rows, plan):
    check_scaled(machine, plan, (E4M3, E4M3), "float32", 128, k=336, b_rows=b_rows)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "plan", [{}, {"split_k": 4}, {"swap": True}, {"tile_k": 64}, {"tile_k": 256}, STREAM]
)
@pytest.mark.parametrize("dtypes", [(E4M3, E5M2), ("int8", "int8")])
def test_fp32_block_scales_under_other_plans(dtypes, plan):
    check_scaled(GPU, plan, dtypes, "float32", 128, k=320, b_rows=128)


MICROSCALED = {
    "mxfp8": ((E4M3, E5M2), E8M0, 32),
    "mxfp4": ((FP4, FP4), E8M0, 32),
    "nvfp4": ((FP4, FP4), E4M3, 16),
    "mxfp8_mxfp4": ((E4M3, FP4), E8M0, 32),
}


@pytest.mark.sampled
@one_and_two_ctas
@pytest.mark.parametrize("name", MICROSCALED)
def test_microscaled_with_tiled_scales(name, ctas):
    plan = ctas | {"tile_n": 256 if ctas is PAIR else 128}
    check_scaled(SIMULATOR, plan, *MICROSCALED[name], k=512, tiled=True)


@pytest.mark.parametrize(
    "name, k, tiled, plan", [("mxfp8", 288, True, PAIR), ("nvfp4", 352, False, ALONE)]
)
def test_microscaled_with_scales_that_threads_gather(name, k, tiled, plan):
    check_scaled(SIMULATOR, plan, *MICROSCALED[name], k=k, tiled=tiled)


@pytest.fixture
def check_signs(monkeypatch):
    """Hides the scales from the simulator's MMA, which would object to a sign by itself."""

    def ones(scheme, block, scale, window):
        tile = new_tile("ones", window.row_count, window.depth // block, E4M3)
        return (tirx.AllocBuffer(tile), elementwise(tile, lambda *_: tirx.const(1, E4M3))), tile

    monkeypatch.setattr(products, "scale_tile", ones)

    def check(k, plan, negated=None):
        def edit(side, scale):
            scale[...] = 1
            if negated and side == negated[0]:
                scale[negated[1:]] = -1

        check_scaled(SIMULATOR, plan, *MICROSCALED["nvfp4"], k=k, tiled=True, padding=-1, edit=edit)

    return check


by_tma_and_by_threads = pytest.mark.parametrize(
    "k, plan", [(1280, ALONE | {"tile_n": 256}), (352, PAIR | {"swap": True})]
)


@by_tma_and_by_threads
@pytest.mark.parametrize("place", [(0, 0, 0), (0, -1, -1), (0, 255, -2), (1, 131, 9), (1, -1, -1)])
def test_blackwell_refuses_a_negative_scale(check_signs, k, plan, place):
    with pytest.raises(ValueError, match="scale is negative"):
        check_signs(k, plan, place)


@by_tma_and_by_threads
def test_the_padding_of_scales_may_be_negative(check_signs, k, plan):
    check_signs(k, plan)


def test_which_scales_are_negative():
    codes = rng.integers(256, size=(2**14, 4), dtype="uint8")
    words = te.placeholder(codes.shape[:1], "uint32")
    found = te.compute(words.shape, lambda i: (negative_scales(words[i]) != 0).astype("int32"))
    out = runtime.tensor(np.full(len(codes), 111, "int32"))
    kernel = tirx.build(te.create_prim_func([words, found]), "llvm")
    kernel(runtime.tensor(codes.view("uint32").ravel()), out)
    np.testing.assert_array_equal(out.numpy(), (codes.view(E4M3) < 0).any(1))


def check_sparse(machine, plan, dtype, side, k, dense_k_major=True, edit=None):
    m, n, k = shape_for(machine, k)
    rows, others = (m, n) if side == "a" else (n, m)
    kept, dense = values((rows, k // 2), dtype), values((others, k), dtype)
    places = np.sort(rng.random((rows, k // 4, 4)).argsort()[..., :2]).reshape(rows, -1)
    if edit:
        edit(kept, places)
    positions = (places.reshape(rows, -1, 4) << [0, 2, 4, 6]).sum(-1).astype("uint8")
    expanded, columns = np.zeros((rows, k)), np.arange(k // 2) // 2 * 4 + places
    np.add.at(expanded, (np.arange(rows)[:, None], columns), wide(kept))
    func = sparse_matmul(m, n, k, dtype, side, dense_k_major)
    inputs = [kept, positions, dense if dense_k_major else dense.T.copy()]
    run(machine, func, plan, inputs, *(expanded, wide(dense))[:: 1 if side == "a" else -1])


sparse_forms = pytest.mark.parametrize(
    "form", [(PAIR, "float16", "a", 256, True), (ALONE, "bfloat16", "b", 208, False)]
)


@on_each_machine
@sparse_forms
def test_sparse(machine, form):
    def give_zeros_any_positions(kept, places):
        kept[7:20, 6:], places[7:20, 6:] = 0, rng.integers(4, size=places[7:20, 6:].shape)

    check_sparse(machine, *form, edit=give_zeros_any_positions)


@pytest.mark.gpu
@sparse_forms
def test_hopper_takes_positions_in_any_order_and_repeated(form):
    """The ISA leaves a repeated one undefined, so only this says that both values are summed."""
    if GPU.arch != "sm_90a":
        pytest.skip("Blackwell refuses them")

    def shuffle(_, places):
        places[...] = rng.integers(4, size=places.shape)

    check_sparse(GPU, *form, edit=shuffle)


@sparse_forms
@pytest.mark.parametrize("row, first, pair", [(0, 0, (0, 0)), (130, 42, (3, 1)), (-1, -2, (2, 2))])
def test_blackwell_refuses_positions_that_do_not_increase(form, row, first, pair):
    def edit(_, places):
        places[row, [first, first + 1]] = pair

    with pytest.raises(ValueError, match="do not increase"):
        check_sparse(SIMULATOR, *form, edit=edit)


@pytest.mark.gpu
@pytest.mark.parametrize("plan", [{}, {"split_k": 2}, {"tile_m": 256}, {"tile_k": 256}, STREAM])
def test_sparse_under_other_plans(plan):
    check_sparse(GPU, plan, "bfloat16", "a", k=576)


@pytest.mark.parametrize(
    "func, arch, reason",
    [
        (mixed_matmul(64, 64, 64, "int8", "int8", "int32"), "sm_103a", "no integer MMA"),
        (mixed_matmul(64, 64, 128, FP4, FP4, "float32"), "sm_90a", "4-bit"),
        (mixed_matmul(64, 64, 64, FP4, FP4, "float32"), "sm_100a", "128 values"),
    ],
)
def test_a_format_that_the_target_lacks_takes_the_fallback(func, arch, reason):
    report = tvm_tirx.explain(func, arch)
    assert reason in report.fallback_reason
    assert report.cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize("machine", [pytest.param(GRAPH_KERNELS, id="graph"), ON_GPU])
@pytest.mark.parametrize(
    "func",
    [
        mixed_matmul(64, 64, 64, "float32", "float16", "float32"),
        mixed_matmul(64, 64, 64, E4M3, E4M3, "float32", trans_b=False),
        scaled_matmul(64, 64, 128, E4M3, E4M3, E8M0, 32),
    ],
)
def test_operands_that_no_mma_takes_are_converted_first(machine, func):
    """Sums of these small powers of two are exact."""
    rng, results = np.random.default_rng(0), []
    shapes = [([int(n) for n in x.shape], str(x.dtype)) for x in func.params]
    choices = {x: [1, 2, 4] if x == E8M0 else [-2, -1, 0, 1, 2] for _, x in shapes}
    inputs = [rng.choice(choices[x], shape).astype("float32").astype(x) for shape, x in shapes[:-1]]
    for runner in machine, CPU:
        results.append(np.full(shapes[-1][0], np.nan, shapes[-1][1]))
        runner.run(func, [*inputs, results[-1]])
    np.testing.assert_array_equal(*results)
    assert np.isfinite(results[0]).all() and results[0].any()
    assert tvm_tirx.explain(func, "sm_90a").fallback_reason is None
