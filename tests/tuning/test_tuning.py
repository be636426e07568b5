import json
import os
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import combinations, pairwise

import numpy as np
import pytest
import tvm
from format_programs import scaled_matmul, sparse_matmul
from programs import added_to_the_output, matmul, symbolic_sizes_and_stride

import tvm_tirx
from tvm_tirx import Plan, ScheduleError, cli
from tvm_tirx.formats import from_device
from tvm_tirx.target import architecture
from tvm_tirx.tuning import CompilePool, RecordError, TuningRecord, measure_plans, tune, tuner
from tvm_tirx.tuning import tensor_kernels as kernels
from tvm_tirx.tuning.checker import Checker, require_plain_tensors
from tvm_tirx.tuning.pool import build_library
from tvm_tirx.tuning.timing import order_of_round, race
from tvm_tirx.workloads import grouped_matmul

PLAN = Plan(tile_m=64, tile_n=40, tile_k=64, stages=3)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
ENVIRONMENT = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "record.json"


@pytest.fixture(scope="module")
def pool():
    with CompilePool(min(8, len(os.sched_getaffinity(0)))) as workers:
        yield workers


def test_a_recorded_plan_steers_a_later_build(path):
    TuningRecord(path).store(matmul(256, 320, 128), "sm_90", PLAN)
    planned = TuningRecord(path).apply(matmul(256, 320, 128), "sm_90a")
    assert tvm_tirx.explain(planned, "sm_90a").plan == PLAN


def test_entries_are_told_apart_by_structure_and_arch_but_not_by_name(path):
    record, func = TuningRecord(path), matmul(256, 320, 128)
    record.store(func, "sm_90a", PLAN)
    assert record.lookup(func.with_attr("global_symbol", "renamed"), "sm_90a") == PLAN
    assert record.lookup(func, "sm_100a") is None
    for other in (
        matmul(256, 320, 192),
        matmul(256, 320, 128, "float16"),
        matmul(256, 320, 128, epilogue=lambda x: x * 2),
        func.with_attr("tvm_tirx.plan", {"stages": 5}),
    ):
        assert record.lookup(other, "sm_90a") is None


def test_a_module_gets_the_plans_that_are_recorded(path):
    record = TuningRecord(path)
    record.store(matmul(256, 320, 128), "sm_90a", replace(PLAN, stages=2))
    record.store(matmul(256, 320, 128), "sm_90a", PLAN)
    mod = tvm.IRModule({"known": matmul(256, 320, 128), "other": matmul(64, 64, 64)})
    planned = record.apply(mod, "sm_90a")
    assert planned["known"].attrs["tvm_tirx.plan"]["stages"] == 3
    assert "tvm_tirx.plan" not in planned["other"].attrs
    assert "tvm_tirx.plan" not in mod["known"].attrs


def test_concurrent_processes_agree_on_keys_and_lose_nothing(path):
    script = (
        "import sys; from programs import matmul; from tvm_tirx import Plan\n"
        "from tvm_tirx.tuning import TuningRecord\n"
        "record, first = TuningRecord(sys.argv[1]), int(sys.argv[2])\n"
        "for m in range(first, 60, 2): record.store(matmul(m, 64, 64), 'sm_90a', Plan(m, 8, 8, 2))"
    )

    def write(first):
        command = [sys.executable, "-c", script, path, str(first)]
        subprocess.run(command, check=True, env=ENVIRONMENT)

    with ThreadPoolExecutor() as threads:
        list(threads.map(write, (1, 2)))
    record = TuningRecord(path)
    assert [record.lookup(matmul(m, 64, 64), "sm_90a").tile_m for m in range(1, 60)] == [
        *range(1, 60)
    ]
    assert os.listdir(path.parent) == [path.name]


def document(**changes):
    return json.dumps({"format": "tvm_tirx tuning record", "version": 1, "entries": {}} | changes)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "damaged"),
        (document()[:-5], "damaged"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        ("[1, 2]", "not a tuning record"),
        ('{"name": "my-package"}', "not a tuning record"),
        (document(version=2), "version 2"),
        (document(entries=[]), "no table of entries"),
        (document(entries={"key": {"plan": {"tile_m": 64}}}), "key holds no plan"),
        (document(entries={"key": {"plan": vars(PLAN) | {"stages": "3"}}}), "stages must be"),
    ],
)
def test_a_bad_record_is_reported_and_left_alone(path, text, complaint):
    opened_earlier = TuningRecord(path)
    path.write_text(text)
    for use in (
        lambda: TuningRecord(path),
        lambda: opened_earlier.store(matmul(64, 64, 64), "sm_90a", PLAN),
        lambda: tune(matmul(64, 64, 64), "sm_90a", record=path),
    ):
        with pytest.raises(RecordError, match=complaint):
            use()
    assert path.read_text() == text


@pytest.mark.parametrize("field", ["version", "stages", "note"])
def test_nesting_of_any_depth_gives_no_other_error(path, field):
    """Python's JSON reader, its writer and `repr` each give up at a depth of their own."""
    entry = {"plan": vars(PLAN) | {"stages": "@stages"}, "note": "@note"}
    outline, refusals = document(version="@version", entries={"key": entry}), 0
    for depth in (900, 1200, 1490, 3000, 20000):
        values = {"version": "1", "stages": "3", "note": "0", field: "[" * depth + "]" * depth}
        path.write_text(re.sub(r'"@(\w+)"', lambda x, values=values: values[x[1]], outline))
        try:
            TuningRecord(path).store(matmul(64, 64, 64), "sm_90a", PLAN)
        except RecordError:
            refusals += 1
    assert refusals and list(path.parent.iterdir()) == [path]


def test_a_mistyped_path_is_reported(path):
    with pytest.raises(RecordError, match="no record at"):
        TuningRecord(path).apply(matmul(64, 64, 64), "sm_90a")
    with pytest.raises(RecordError, match="create the folder"):
        tune(matmul(64, 64, 64), "sm_90a", record=path / "nested.json")


@pytest.mark.parametrize(
    ("present", "complaint"), [(None, "there is none here"), ("sm_100a", "this GPU is sm_100a")]
)
def test_the_gpu_must_match_the_target(monkeypatch, present, complaint):
    monkeypatch.setattr(tuner, "device_target", lambda: present)
    with pytest.raises(RuntimeError, match=complaint):
        tune(matmul(64, 64, 64), "sm_90a")


def test_strided_tensors_are_refused_by_name():
    with pytest.raises(ScheduleError, match="Cannot tune with A"):
        require_plain_tensors(symbolic_sizes_and_stride(), {}, {})


def test_each_contender_takes_each_place_and_follows_both_neighbours():
    rounds = [order_of_round(list("abc"), number) for number in range(6)]
    assert set(Counter(pair for order in rounds for pair in enumerate(order)).values()) == {2}
    assert len({pair for order in rounds for pair in pairwise(order)}) == 6


def test_the_final_decides_and_the_default_plan_is_in_it(monkeypatch):
    heats, finals = dict(zip("abcdefgh", range(8, 0, -1), strict=True)), []

    def scripted(launches, **_):
        finals.append(set(launches))
        return heats if len(finals) == 1 else dict.fromkeys(launches, 10.0) | {"a": 9.0}

    monkeypatch.setattr(tuner, "race", scripted)
    assert next(iter(tuner.rank(dict.fromkeys(heats)))) == "a"
    assert finals[1] == set("adefgh")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float8_e4m3fn"])
def test_random_fills_are_standard_normal_and_follow_the_seed(device, dtype):
    def filled(seed):
        tensor = tvm.runtime.empty((300, 1001), dtype, tvm.device(device))
        kernels.fill_random(tensor, seed)
        assert kernels.root_mean_square(tensor) == pytest.approx(1, 0.02)
        return tensor.numpy().view(dtype).astype("float64").ravel()

    first, again, other = filled(1), filled(1), filled(2)
    assert np.array_equal(first, again)
    assert abs(first.mean()) < 0.01
    assert abs(np.mean(first * other)) < 0.01
    assert abs(np.mean(first[1:] * first[:-1])) < 0.01


@pytest.mark.parametrize("device", DEVICES)
def test_every_kind_of_mismatch_is_counted(device):
    nan, inf = np.nan, np.inf
    alike = [(1, 1.005), (0, 0.05), (nan, nan), (inf, inf)]
    unlike = [(100, 102), (0, 0.2), (nan, 1), (1, nan), (1, inf), (inf, 1), (inf, -inf)]
    pairs = np.array([(0, 0)] * 200_000 + alike + unlike, "float32")
    actual, expected = (tvm.runtime.tensor(column, tvm.device(device)) for column in pairs.T)
    assert kernels.count_mismatches(actual, expected, 0.01, 0.1) == len(unlike)
    finite = np.nan_to_num(pairs[:, 1], posinf=0, neginf=0)
    assert kernels.root_mean_square(expected) == pytest.approx(np.sqrt(np.mean(finite**2)))


def on_cpu(func):
    return build_library(func, "llvm", fallback=True)["main"]


def test_the_checker_makes_positions_and_scales_that_blackwell_takes():
    _, positions, *_ = Checker(sparse_matmul(64, 64, 128, "float16"), tvm.cpu()).arguments
    codes = np.stack(divmod(positions.numpy(), 16))
    assert set(codes.ravel()) == {
        first | second << 2 for first, second in combinations(range(4), 2)
    }
    nvfp4 = scaled_matmul(64, 64, 256, "float4_e2m1fn", "float4_e2m1fn", "float8_e4m3fn", 16)
    for scales in Checker(nvfp4, tvm.cpu()).arguments[2:4]:
        values = from_device(scales).astype("float32")
        assert values.min() >= 0 and values.std() > 0.5


@pytest.mark.parametrize("program", [lambda: matmul(24, 40, 512), added_to_the_output])
def test_the_checker_finds_one_wrong_or_unwritten_element(program):
    kernel, checker = on_cpu(program()), Checker(program(), tvm.cpu())

    def with_last_element(change):
        def launch(*args):
            before = args[-1].numpy()
            kernel(*args)
            result = args[-1].numpy()
            result[-1, -1] = change(before[-1, -1], result[-1, -1])
            args[-1].copyfrom(result)

        return launch

    checker.expect(kernel)
    assert checker.fault(kernel) is None
    assert checker.fault(with_last_element(lambda old, new: new * 1.001)) is None
    assert "1 elements" in checker.fault(with_last_element(lambda old, new: new + 3))
    assert "1 elements" in checker.fault(with_last_element(lambda old, new: old))
    assert checker.fault(kernel) is None


def test_workers_build_and_a_failed_build_is_a_failed_trial(pool):
    func = matmul(24, 40, 64)
    checker = Checker(func, tvm.cpu())
    [trial] = tuner.build_and_check(func, "llvm", [PLAN], pool, checker, False)
    assert "neither wgmma nor tcgen05" in trial.failure
    assert checker.fault(pool.load(pool.build(func, "llvm"))) is None


def test_workers_export_kernels_of_ours(pool):
    build = pool.build(matmul(256, 320, 128).with_attr("tvm_tirx.plan", PLAN), "sm_90a")
    with open(build.result(), "rb") as library:
        assert b"main_kernel" in library.read()


def test_a_script_needs_no_main_guard(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "from tvm_tirx.tuning import CompilePool\n"
        "print('started')\n"
        "with CompilePool(1) as pool: print(pool.submit(abs, -7).result())"
    )
    output = subprocess.check_output([sys.executable, script], text=True, env=ENVIRONMENT)
    assert output.split() == ["started", "7"]


@pytest.mark.gpu
def test_a_race_tells_large_from_small():
    small, large = (tvm.runtime.empty((size,), "float32", tvm.cuda()) for size in (1, 1 << 27))
    times = race(
        {"small": lambda: kernels.fill_poison(small), "large": lambda: kernels.fill_poison(large)},
        seconds=0.02,
    )
    assert 0 < 2 * times["small"] < times["large"]


@pytest.mark.gpu
def test_tuning_stores_the_winner(path, pool, recwarn):
    func = matmul(500, 1032, 1024)
    winner = tune(func, record=path, count=6, pool=pool)
    assert winner in tvm_tirx.candidate_plans(func, "cuda", 6)
    assert TuningRecord(path).lookup(func, "cuda") == winner
    assert not [warning for warning in recwarn if "skipped" in str(warning.message)]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "func, examples",
    [
        (matmul("m", 1032, 1024), {"sizes": {"m": 160}}),
        (grouped_matmul(3, 512, 256), {"sizes": {"rows": 700}, "inputs": {"sizes": [90, 0, 600]}}),
    ],
    ids=["symbolic", "tiles"],
)
def test_a_record_carries_the_winner_at_example_sizes(path, pool, recwarn, func, examples):
    winner = tune(func, record=path, count=4, pool=pool, **examples)
    assert winner in tvm_tirx.candidate_plans(func, "cuda", 4, examples["sizes"])
    assert tvm_tirx.explain(TuningRecord(path).apply(func, "cuda"), "cuda").plan == winner
    assert not [warning for warning in recwarn if "skipped" in str(warning.message)]


@pytest.mark.gpu
def test_the_commands_tune_and_bench_a_tile_program(path, tmp_path, capsys):
    script = tmp_path / "kernel.py"
    script.write_text("import tvm_tirx\nmain = tvm_tirx.workloads.attention(64)")
    sizes = {"batch": 2, "heads": 4, "key_heads": 2, "queries": 300, "keys": 500}
    options = [str(script), "--record", str(path), *(f"--size={x}={n}" for x, n in sizes.items())]
    assert cli.main(["tune", *options, "--count", "2"]) == cli.main(["bench", *options]) == 0
    winner, timed = capsys.readouterr().out.splitlines()
    assert timed.endswith(f" us with {winner}")


def test_a_tile_program_is_checked_on_the_given_sizes_and_inputs():
    func, sizes = grouped_matmul(2, 16, 64), {"rows": 9}
    checker = Checker(func, tvm.cpu(), sizes, {"sizes": [4, 5]})
    x, _, counts, y = checker.arguments
    assert (x.shape, y.shape, list(counts.numpy())) == ((9, 64), (9, 16), [4, 5])
    checker.expect(kernel := tvm.tirx.build(func, "llvm", "tvm_tirx"))
    assert checker.fault(kernel) is None
    assert "144 elements of y" in checker.fault(lambda *_: None)
    with pytest.raises(ValueError, match=r"has the shape \(3,\), not \(2,\)"):
        require_plain_tensors(func, sizes, {"sizes": [1, 2, 3]})
    with pytest.raises(ValueError, match="values that int32 cannot hold"):
        require_plain_tensors(func, sizes, {"sizes": [1.5, 2]})


@pytest.mark.gpu
def test_an_illegal_plan_fails_alone(pool):
    func, arch = matmul(512, 512, 512), architecture("cuda")
    [legal] = tvm_tirx.candidate_plans(func, arch, 1)
    best, failed = measure_plans(func, arch, [replace(legal, stages=999), legal], pool=pool)
    assert best.plan == legal
    assert best.microseconds > 0
    assert "does not build" in failed.failure
