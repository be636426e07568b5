"""The planner's plans are legal and fit, and an illegal one is refused with its need and limit."""

import dataclasses
import pickle

import pytest
from binaries import assert_lean
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from plans import PLAIN, draw_legal_plan
from programs import matmul
from tvm import tirx
from tvm.script import tirx as T

import tvm_tirx
from tvm_tirx import Plan, ScheduleError, tile
from tvm_tirx.backend.cuda.warps import mma_rows

ARCHS = st.sampled_from(["sm_90a", "sm_100a"])
FORMATS = st.sampled_from(["bfloat16", "float8_e4m3fn"])
ALIGNED = st.integers(1, 4096).map(lambda eighths: 8 * eighths)


@settings(max_examples=25)
@given(st.integers(1, 20000), ALIGNED, ALIGNED, st.booleans(), ARCHS)
def test_the_default_plan_of_any_shape_lowers(m, n, k, trans_b, arch):
    func = matmul(m, n, k, trans_b=trans_b)
    (plan,) = tvm_tirx.candidate_plans(func, arch, 1)
    assert plan == tvm_tirx.explain(func, arch).plan
    assert "tirx.device_entry" in tvm_tirx.lower(func, arch).script()


@settings(max_examples=20)
@given(st.integers(1, 20000), ALIGNED, ALIGNED, st.sampled_from(["bfloat16", "int8"]), ARCHS)
def test_the_search_passes_over_no_better_plan(m, n, k, dtype, arch):
    func = matmul(m, n, 2 * k, dtype)
    every = tvm_tirx.candidate_plans(func, arch, 10**6)
    assert tvm_tirx.candidate_plans(func, arch, 3) == every[:3]


@settings(max_examples=25)
@given(st.integers(0, 2**32), ARCHS)
def test_a_plan_that_the_planner_accepts_fits_when_it_is_lowered(seed, arch):
    func = matmul(1000, 1000, 1000, out_dtype="float32")
    func = func.with_attr("tvm_tirx.plan", draw_legal_plan(func, arch, seed))
    assert "tirx.device_entry" in tvm_tirx.lower(func, arch).script()


@pytest.mark.parametrize(
    "arch, fields, message",
    [
        ("sm_90a", {"stages": 12}, r"needs \d+ bytes of shared memory, and the limit is 232448"),
        ("sm_90a", {"tile_m": 256, "tile_n": 256, "consumers": 2}, "needs 288 registers.*is 232"),
        ("sm_90a", {"tile_m": 192, "tile_n": 256, "consumers": 3}, "needs 154 registers.*is 128"),
        ("sm_100a", {"tile_n": 256, "accumulators": 3}, "needs 768 columns.*limit is 512"),
        ("sm_90a", {"cluster_m": 4, "split_k": 4}, "cluster of 16 CTAs, and the limit is 8"),
        ("sm_90a", {"tile_m": 96}, "tile_m=96 must be a multiple of 64"),
        ("sm_90a", {"tile_n": 20}, "tile_n=20"),
        ("sm_90a", {"tile_k": 24}, "tile_k=24 must be a multiple of the MMA's depth, 16"),
        ("sm_90a", {"stages": 1}, "needs 2 stages"),
        ("sm_90a", {"cluster_n": 3}, "128 rows to divide into 3"),
        ("sm_90a", {"cta_group": 2, "cluster_m": 2}, "needs Blackwell"),
        ("sm_90a", {"scheduler": "launch_control"}, "needs Blackwell"),
        ("sm_100a", {"cta_group": 2}, "even cluster_m"),
        ("sm_100a", {"ping_pong": True, "consumers": 1}, "needs 2 consumers"),
        ("sm_100a", {"split_k": 2, "scheduler": "persistent"}, "one_shot"),
        ("sm_90a", {"tiles": 3}, "no field 'tiles'"),
        ("sm_90a", {"stages": "4"}, "stages must be of type int"),
        ("sm_90a", {"band": 0}, "band must be from 1"),
        ("sm_90a", {"eviction_a": "soon"}, "eviction_a must be one of"),
    ],
)
def test_an_illegal_plan_is_refused(arch, fields, message):
    func = matmul(1024, 1024, 1024).with_attr("tvm_tirx.plan", PLAIN | fields)
    with pytest.raises(ScheduleError, match=message):
        tvm_tirx.lower(func, arch)


def test_a_plan_is_a_value_that_prints_as_its_constructor():
    plan = Plan(128, 72, 64, 4, consumers=2, ping_pong=True, eviction_b="first")
    assert eval(str(plan)) == plan == pickle.loads(pickle.dumps(plan))
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.stages = 2
    func = matmul(1024, 1024, 1024).with_attr("tvm_tirx.plan", plan)
    assert tvm_tirx.explain(func, "sm_90a").plan == plan


def test_a_small_output_with_a_deep_sum_splits_k():
    plan = tvm_tirx.explain(matmul(64, 192, 20000), "sm_90a").plan
    assert plan.split_k > 1 or plan.stream_k


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
@pytest.mark.parametrize("shape", [(64, 64, 16384), ("m", 64, 16384), (64, 64, "k")])
def test_a_large_cluster_has_a_spare_kernel_unless_it_was_asked_for(shape, arch):
    assert tvm_tirx.explain(matmul(*shape), arch).plans[-1].cluster_size <= 2
    asked = matmul(*shape[:2], 16384).with_attr("tvm_tirx.plan", {"split_k": 4})
    assert {plan.split_k for plan in tvm_tirx.explain(asked, arch).plans} == {4}


def test_thor_is_not_planned_as_a_b200():
    """32 tiles of 128 x 128 leave most of 148 SMs idle, but fill 20."""
    func = matmul(512, 1024, 8192)
    b200, thor = (tvm_tirx.explain(func, arch).plan for arch in ("sm_100a", "sm_110a"))
    assert b200.split_k > 1 == thor.split_k


def tiled(m, rows, columns, dtype="bfloat16"):
    m = tirx.Var(m, "int32") if isinstance(m, str) else m

    @T.prim_func
    def main(
        A: T.Buffer((m, 1024), dtype),
        B: T.Buffer((4096, 1024), dtype),
        C: T.Buffer((m, 4096), "float32"),
    ):
        for i in T.parallel(T.ceildiv(m, rows)):
            for j in T.parallel(T.ceildiv(4096, columns)):
                total = tile.zeros((rows, columns), "float32")
                for k in range(8):
                    a = tile.load(A, [i * rows, k * 128], (rows, 128))
                    total += tile.dot(a, tile.load(B, [j * columns, k * 128], (columns, 128)).T)
                tile.store(C, [i * rows, j * columns], total)

    return main


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_a_tile_program_has_candidates_that_keep_its_tiles(arch):
    func = tiled(4096, 128, 128)
    plans = tvm_tirx.candidate_plans(func, arch, 32)
    assert len(set(plans)) == len(plans) > 4
    assert plans[0] == tvm_tirx.explain(func, arch).plan
    assert {(plan.tile_m, plan.tile_n, plan.tile_k) for plan in plans} == {(128, 128, 128)}
    for plan in plans:
        assert tvm_tirx.explain(func.with_attr("tvm_tirx.plan", plan), arch).plan == plan


@settings(max_examples=8)
@given(st.sampled_from([64, 128, 192, 256]), st.sampled_from([64, 128]), FORMATS, ARCHS)
def test_the_default_plan_of_a_tile_program_does_not_spill(rows, columns, dtype, arch):
    """Each of these has a plan that does not, but for 256 x 128 of fp8 on Hopper."""
    assume(rows % mma_rows(arch) == 0)
    assume((rows * columns, dtype, arch) != (256 * 128, "float8_e4m3fn", "sm_90a"))
    assert_lean(tvm_tirx.explain(tiled(8192, rows, columns, dtype), arch))


@pytest.mark.parametrize("program", [lambda m: matmul(m, 4096, 1024), lambda m: tiled(m, 128, 128)])
@pytest.mark.parametrize("size", [40, 5000])
def test_an_example_size_is_planned_as_that_size(program, size):
    expected = tvm_tirx.candidate_plans(program(size), "sm_90a", 3)
    assert tvm_tirx.candidate_plans(program("m"), "sm_90a", 3, {"m": size}) == expected


@pytest.mark.parametrize(
    "sizes, message",
    [
        (None, "give examples, as sizes={'m'"),
        ({"m": 8, "n": 8}, "not 'n' to 8"),
        ({"m": 0}, "to 0"),
        ({"m": True}, "to True"),
        ({"m": 8, "A": 8}, "not 'A'"),
    ],
)
def test_each_symbolic_size_needs_an_example(sizes, message):
    with pytest.raises(ValueError, match=message):
        tvm_tirx.candidate_plans(matmul("m", 64, 64), "sm_90a", 1, sizes)


def test_the_barriers_of_many_small_rings_are_counted():
    @T.inline
    def add(total, A, m, first):
        for k in range(first, first + 800, 16):
            total += tile.dot(tile.load(A, [m * 64, k], (64, 16)), tile.load(A, [0, k], (32, 16)).T)

    @T.prim_func
    def main(A: T.Buffer((4096, 4096), "float16"), C: T.Buffer((4096, 32), "float32")):
        for m in T.parallel(64):
            total = tile.zeros((64, 32), "float32")
            add(total, A, m, 0)
            add(total, A, m, 800)
            add(total, A, m, 1600)
            add(total, A, m, 2400)
            add(total, A, m, 3200)
            tile.store(C, [m * 64, 0], total)

    assert "tirx.device_entry" in tvm_tirx.lower(main, "sm_90a").script()
