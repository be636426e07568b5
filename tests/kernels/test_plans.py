"""Every option of a plan leaves the result as it is."""

import numpy as np
import pytest
from machines import ALL_CHECKERS, GPU, SIMULATOR, check_matmul, on_each_machine, poison
from plans import OPTIONS, PAIR, PLAIN, draw_legal_plan
from programs import arguments, matmul
from tvm import tirx
from tvm.script import tirx as T

from tvm_tirx import explain, tile

BLACKWELL_OPTIONS = {
    "launch_control": {"scheduler": "launch_control"},
    "launch_control_pairs": PAIR | {"scheduler": "launch_control", "accumulators": 3},
    "pairs_multicast": {"cta_group": 2, "cluster_m": 4, "stages": 1, "accumulators": 1},
    "pairs_split_k": PAIR | {"split_k": 2, "tile_n": 48},
}


def shape_for(machine, plan):
    """Ragged, with several tiles to an SM."""
    if machine is GPU:
        return 3208, 2120, 456
    if plan["split_k"] == 1 and plan.get("scheduler") != "one_shot":
        return 392, 200, 264
    # Here each tile has its own CTAs, and the checkers take minutes on more than eight of them.
    rows, columns = plan["cluster_m"], plan["cluster_n"]
    clusters = 2 if rows * columns * plan["split_k"] <= 4 else 1
    sides = plan["tile_m"] * rows - 8, plan["tile_n"] * columns * clusters - 8
    return *(sides[::-1] if plan["swap"] else sides), 264


@on_each_machine
@pytest.mark.parametrize("name", [*OPTIONS, *BLACKWELL_OPTIONS])
def test_option(machine, name):
    if name in BLACKWELL_OPTIONS and machine.arch == "sm_90a":
        pytest.skip("Hopper lacks it")
    plan = PLAIN | (OPTIONS | BLACKWELL_OPTIONS)[name]
    check = ALL_CHECKERS or name in ("ping_pong", "launch_control_pairs", "pairs_split_k")
    check_matmul(machine, shape_for(machine, plan), plan, check=check)


def check_random_plan(machine, seed):
    form = {
        "trans_a": seed % 2 == 1,
        "trans_b": seed % 4 < 2,
        "out_dtype": ["bfloat16", "float16", "float32"][seed % 3],
    }
    plan = draw_legal_plan(matmul(*shape_for(machine, PLAIN), **form), machine.arch, seed)
    check_matmul(machine, shape_for(machine, vars(plan)), plan, check=ALL_CHECKERS, **form)


@pytest.mark.parametrize("seed", range(6))
def test_random_legal_plans_in_the_simulator(seed):
    check_random_plan(SIMULATOR, seed)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(60))
def test_random_legal_plans_on_the_gpu(seed):
    check_random_plan(GPU, seed)


@pytest.mark.gpu
def test_split_k_repeats_bit_for_bit():
    func = matmul(200, 264, 4096, out_dtype="float32")
    kernel = GPU.build(func.with_attr("tvm_tirx.plan", PLAIN | {"split_k": 8}))
    inputs = [arguments(func, seed=seed) for seed in (0, 1)]
    first = {}
    for run in range(40):
        args = inputs[run % 2]
        poison(args[2])
        GPU.call(kernel, args)
        assert np.array_equal(args[2], first.setdefault(run % 2, args[2].copy()))


def triangle(is_growing):
    """Each work item counts its steps, of which those at one end of a row have the most."""
    rows, columns = tirx.Var("rows", "int32"), tirx.Var("columns", "int32")

    @T.prim_func
    def main(A: T.Buffer((136, 16), "float16"), C: T.Buffer((rows, columns, 128, 16), "float32")):
        for m in T.parallel(rows):
            for n in T.parallel(columns):
                total = tile.zeros((128, 16), "float32")
                for _ in range(n + 1 if is_growing else columns - n):
                    a = tile.load(A, [m % 2, 0], (128, 16))
                    total += tile.dot(a, tile.load(A, [m % 2, 0], (16, 16)))
                tile.store(C, [m, n, 0, 0], total, reduce="add")

    return main


@on_each_machine
@pytest.mark.parametrize("is_growing", [True, False])
def test_the_longest_tiles_go_first_and_each_runs_once(machine, is_growing):
    func = triangle(is_growing)
    assert explain(func, machine.arch).plan.longest == ("last" if is_growing else "first")
    for rows, columns in [(1, 1), (11, 3), (2, 13), (7, 5)] + [(300, 7)] * (machine is GPU):
        counts = np.zeros((rows, columns, 128, 16), "float32")
        machine.run(func, [np.ones((136, 16), "float16"), counts])
        steps = np.arange(1, columns + 1)[:: 1 if is_growing else -1]
        assert (counts == 16 * steps[:, None, None]).all()


def test_any_bound_of_a_loop_has_an_order():
    rows, depth = tirx.Var("rows", "int32"), tirx.Var("depth", "int32")

    @T.prim_func
    def main(A: T.Buffer((rows, depth), "float16"), C: T.Buffer((rows, 64), "float32"), on: T.bool):
        for m in T.parallel(rows // 128):
            total = tile.zeros((128, 64), "float32")
            for k in range(T.Select(on, m + 1, (m + 1) * depth // (rows - depth))):
                a = tile.load(A, [m * 128, k * 64], (128, 64))
                total += tile.dot(a, tile.load(A, [0, k * 64], (64, 64)).T)
            tile.store(C, [m * 128, 0], total)

    assert explain(main, "sm_90a").plan
