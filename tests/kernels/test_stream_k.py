"""Stream-K divides the last wave's K loops among the clusters, and sums them in a fixed order."""

import re

import numpy as np
import pytest
from binaries import assert_lean, sass_of
from hypothesis import given
from hypothesis import strategies as st
from machines import ALL_CHECKERS, GPU, SIMULATOR, check_matmul, on_each_machine, poison
from plans import PAIR, PLAIN
from programs import arguments, matmul
from tvm import te

import tvm_tirx
from tvm_tirx.transform.lower_tiles import combine
from tvm_tirx.transform.work_sources import division_of
from tvm_tirx.workloads import attention

STREAMED = PLAIN | {"stream_k": 1}
PLANS = {
    "narrow_swapped": {"tile_n": 24, "swap": True},
    "ragged_subtile": {"tile_n": 136, "store_stages": 0},
    "multicast": {"cluster_m": 2, "tile_k": 32},
    "ping_pong": {"consumers": 2, "ping_pong": True},
    "two_consumers": {"tile_m": 256, "tile_n": 96, "consumers": 2},
}


@given(st.integers(0, 147), st.integers(0, 2**27), st.integers(1, 148), st.integers(0, 64))
def test_no_piece_is_empty_and_the_longest_saves_the_gain(tiles, steps, resident, gain):
    tiles %= resident
    if division := division_of(tiles, steps, resident, gain):
        clusters, runs, tail = division
        assert tiles < clusters <= resident and bool(tail) == bool(clusters % tiles)
        assert runs <= steps - tail and (runs + 1) * steps < 2**31
        assert steps - (run := -(-(steps - tail) // runs)) >= gain > 0
        assert not tail or -(-tiles // (clusters % tiles)) * tail <= run


@pytest.mark.parametrize(
    "tiles, division",
    [(1, (32, 32, 0)), (44, (132, 3, 0)), (50, (125, 2, 12)), (88, (132, 1, 20)), (128, None)],
)
def test_the_clusters_left_over_take_the_tails(tiles, division):
    assert division_of(tiles, 64, 132, 4) == division


@on_each_machine
@pytest.mark.parametrize("name", PLANS)
def test_plan(machine, name):
    """With one tile, with a part of a wave, and with that after whole waves."""
    small = (520, 56) if name in ("multicast", "two_consumers") else (264, 56)
    for m, n in [(40, 56), (900, 1000), (3208, 2120)] if machine is GPU else [small]:
        form = {"out_dtype": "float32" if name == "ping_pong" else "bfloat16"}
        check_matmul(
            machine,
            (m, n, 1096 if machine is GPU else 328),
            STREAMED | PLANS[name],
            check=ALL_CHECKERS,
            **form,
        )


@on_each_machine
def test_an_output_of_64_bits_has_a_counter_for_each_subtile(machine):
    check_matmul(machine, (256, 64, 264), STREAMED, out_dtype="float64")


def test_only_a_product_of_plain_loops_can_stream():
    x = te.placeholder((256, 256))
    for func in te.create_prim_func([x, te.compute(x.shape, lambda *i: x[i] * 2)]), attention(64):
        with pytest.raises(tvm_tirx.ScheduleError, match="stream_k"):
            tvm_tirx.explain(func.with_attr("tvm_tirx.plan", {"stream_k": 1}), "sm_90a")


def test_pairs_of_ctas_after_a_whole_wave():
    check_matmul(SIMULATOR, (520, 56, 264), STREAMED | PAIR, check=ALL_CHECKERS)


@on_each_machine
@pytest.mark.parametrize("depth", [0, 8, 520])
def test_a_symbolic_depth(machine, depth):
    check_matmul(machine, (72, 56, "k"), STREAMED, {"k": depth})


@on_each_machine
@pytest.mark.parametrize("patience", [0, combine._PATIENCE])
def test_whoever_is_last_finishes_with_no_race(machine, patience, monkeypatch):
    monkeypatch.setattr(combine, "_PATIENCE", patience)
    check_matmul(machine, (128, 64, 264), STREAMED, check=True)


@pytest.mark.gpu
def test_it_repeats_bit_for_bit_whoever_finishes(monkeypatch):
    func = matmul(1000, 712, 4096, out_dtype="float32").with_attr("tvm_tirx.plan", STREAMED)
    kernels = [GPU.build(func)]
    monkeypatch.setattr(combine, "_PATIENCE", 1)
    kernels.append(GPU.build(func))
    inputs, first = [arguments(func, seed=seed) for seed in (0, 1)], {}
    for run in range(40):
        args = inputs[run % 2]
        poison(args[2])
        GPU.call(kernels[run // 2 % 2], args)
        assert np.array_equal(args[2], first.setdefault(run % 2, args[2].copy()))


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
@pytest.mark.parametrize("tile_n", [16, 256])
def test_it_neither_spills_nor_stalls_the_dots(arch, tile_n):
    plan = {"tile_m": 128, "tile_n": tile_n, "stream_k": 8}
    report = tvm_tirx.explain(matmul(1000, 4096, 4096).with_attr("tvm_tirx.plan", plan), arch)
    assert_lean(report)
    assert not re.search(r"HGMMA.*R2UR.*HGMMA", sass_of(report), re.DOTALL)
