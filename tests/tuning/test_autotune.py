"""Tuning a user's own constants. With no GPU, llvm runs the kernels, with scripted times."""

import json
import re
import shutil
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest
import tvm
from programs import matmul
from tvm.script import tirx as T

import tvm_tirx
from tvm_tirx import Plan, RecordError, TuningRecord, autotune, tile
from tvm_tirx.tuning import CompilePool, autotuner, tuner
from tvm_tirx.tuning.checker import Checker
from tvm_tirx.tuning.pool import build_library

ARCH, SIZES = "sm_90a", {"M": 6}
M = tvm.tirx.Var("M", "int32")
SPACE = {"block": [64, 128], "rows": [1, 2]}


def row_sums(block, rows=1, width=64):
    """Wrong where `block` is less than `width`."""

    @T.prim_func
    def main(X: T.Buffer((M, width), "float32"), Y: T.Buffer((M,), "float32")):
        for m in T.parallel(T.ceildiv(M, rows)):
            tile.store(Y, [m * rows], tile.sum(tile.load(X, [m * rows, 0], (rows, block)), 1))

    return main


def column_sums(rows, reduce="add"):
    """Adds to Y. With no `reduce` it overwrites Y, so needs all the rows at once."""

    @T.prim_func
    def main(X: T.Buffer((8, 64), "float32"), Y: T.Buffer((64,), "float32")):
        for m in T.parallel(8 // rows):
            tile.store(Y, [0], tile.sum(tile.load(X, [m * rows, 0], (rows, 64)), 0), reduce=reduce)

    return main


def scaled_in_place(block, factor=2.0):
    @T.prim_func
    def main(X: T.Buffer((256,), "float32")):
        for n in T.parallel(256 // block):
            tile.store(X, [n * block], tile.load(X, [n * block], (block,)) * factor)

    return main


class LocalPool:
    """Builds for llvm what the GPU's planner accepts, in this process."""

    def build(self, func, target):
        future = Future()
        try:
            tvm_tirx.explain(func, target)
            future.set_result(build_library(func, "llvm", fallback=False)["main"])
        except ValueError as error:
            future.set_exception(error)
        return future


@pytest.fixture
def on_cpu(monkeypatch):
    """`autotune`, for which the last candidate that is timed wins."""

    def race(launches, **_):
        for launch in launches.values():
            launch()
        order.extend(x for x in launches if x not in order)
        return {x: 100.0 - order.index(x) for x in launches}

    def run(make, space, **options):
        with monkeypatch.context() as patch:
            patch.setattr(tuner, "device_target", lambda: ARCH)
            patch.setattr(tuner, "race", race)
            patch.setattr(autotuner, "notes_of", lambda time: {"microseconds": time})
            patch.setattr(tvm, "cuda", tvm.cpu)
            patch.setattr(CompilePool, "load", Future.result)
            return autotune(make, space, ARCH, pool=LocalPool(), progress=False, **options)

    order = []
    return run


@pytest.fixture
def path(tmp_path):
    return tmp_path / "record.json"


def skipped(recwarn):
    return [str(x.message) for x in recwarn if "Tuning skipped" in str(x.message)]


def test_the_record_gives_the_winner_again_with_no_gpu(on_cpu, path, recwarn, monkeypatch):
    best = on_cpu(row_sums, SPACE, sizes=SIZES, record=path)
    assert best == {"block": 128, "rows": 2} and not skipped(recwarn)
    monkeypatch.setattr(tuner, "device_target", lambda: None)
    reordered = {"rows": [2, 1], "block": [128, 64]}
    assert autotune(row_sums, reordered, "sm_90", sizes=SIZES, record=path) == best
    with pytest.raises(RuntimeError, match="there is none here"):
        autotune(row_sums, SPACE, ARCH, sizes=SIZES, record=path, retune=True)
    lookup = TuningRecord(path).lookup_arguments
    assert lookup(row_sums, SPACE, ARCH, SIZES) == best
    assert lookup(row_sums, SPACE, ARCH, {"M": 7}) is None
    assert lookup(row_sums, SPACE, "sm_100a", SIZES) is None
    assert lookup(row_sums, SPACE | {"rows": [1, 2, 4]}, ARCH, SIZES) is None
    assert lookup(lambda **x: row_sums(**x, width=32), SPACE, ARCH, SIZES) is None


def test_winners_and_plans_share_a_released_record(on_cpu, path):
    shutil.copyfile(Path(__file__).parents[1] / "stored/0.1.0/record.json", path)
    released, record = json.loads(path.read_text()), TuningRecord(path)
    best = on_cpu(scaled_in_place, {"block": [128]}, record=record)
    assert released.items() < json.loads(path.read_text()).items()
    record.store(func := matmul(64, 64, 64), ARCH, plan := Plan(64, 64, 64, 2))
    assert record.lookup(func, ARCH) == plan
    assert record.apply(winner := scaled_in_place(**best), ARCH).same_as(winner)
    assert record.lookup_arguments(scaled_in_place, [best], ARCH) == best
    for winners in ([], {"key": {"arguments": "()"}}):
        path.write_text(json.dumps(released | {"winners": winners}))
        with pytest.raises(RecordError, match="is damaged"):
            TuningRecord(path)


def test_what_is_wrong_or_does_not_build_is_skipped(on_cpu, recwarn):
    best = on_cpu(row_sums, {"block": [32, 64, 128, 0, 2**24]}, sizes=SIZES)
    assert best == {"block": 128}
    wrong, unmade, unbuilt = skipped(recwarn)
    assert re.search(r"\(block=32\): 6 elements of Y differ.*\(block=64\)", wrong)
    assert re.search(r"\(block=0\): making it raises .*must be positive", unmade)
    assert "(block=16777216): it does not build" in unbuilt


def test_a_tie_between_results_has_no_winner(on_cpu, path):
    with pytest.raises(RuntimeError, match=r"no result has a majority.*\n  \(block=32\)\n  \(bl"):
        on_cpu(row_sums, {"block": [32, 64]}, sizes=SIZES, record=path)
    assert not path.exists()


def test_an_update_in_place_is_checked_from_the_same_start(on_cpu, recwarn):
    space = [{"block": 64}, {"block": 128}, {"block": 256, "factor": 3.0}]
    assert on_cpu(scaled_in_place, space) == {"block": 128}
    assert len(skipped(recwarn)) == 1


def test_atomic_updates_start_from_random_values_or_the_given_ones(on_cpu, recwarn):
    space = [{"rows": 8, "reduce": None}, {"rows": 2}, {"rows": 4}]
    on_cpu(column_sums, space, inputs={"Y": np.zeros(64)})
    assert not skipped(recwarn)
    on_cpu(column_sums, space)
    assert re.fullmatch(r".*\(rows=8, reduce=None\): \d+ elements of Y.*", *skipped(recwarn))


def test_a_function_on_the_fallback_is_checked_too():
    @T.prim_func
    def running_sum(X: T.Buffer((8,), "float32")):
        for i in range(7):
            X[i + 1] = X[i + 1] + X[i]

    checker = Checker(running_sum, tvm.cpu())
    checker.expect(kernel := tvm.compile(running_sum, "llvm"))
    assert checker.fault(kernel) is None and "7 elements of X" in checker.fault(lambda _: None)


@pytest.mark.parametrize(
    "make, space, error, complaint",
    [
        (row_sums(64), SPACE, TypeError, "use tune"),
        (lambda block: None, {"block": [1]}, TypeError, r"make\(block=1\) must return a PrimFunc"),
        (row_sums, {"block": 64}, TypeError, r"a list of choices, as \[64\]"),
        (row_sums, [64, 128], TypeError, "or a list of dicts"),
        (row_sums, {"block": []}, ValueError, "no point"),
        (row_sums, {"blok": [64]}, RuntimeError, "unexpected keyword argument 'blok'"),
        (row_sums, {"block": [64], "width": [8, 9]}, ValueError, r"takes float32\[6, 9\]"),
        (row_sums, {"block": [2**24]}, RuntimeError, "All 1 kernels failed"),
    ],
)
def test_a_mistake_is_named(on_cpu, make, space, error, complaint):
    with pytest.raises(error, match=complaint):
        on_cpu(make, space, sizes=SIZES)


@pytest.fixture(scope="module")
def pool():
    with CompilePool(4) as workers:
        yield workers


@pytest.mark.gpu
def test_the_gpu_finds_the_fast_and_the_wrong(path, pool, recwarn):
    space, sizes = {"block": [32, 64, 8192]}, {"M": 1 << 16}
    best = autotune(row_sums, space, sizes=sizes, record=path, pool=pool)
    assert (
        best == {"block": 64} == TuningRecord(path).lookup_arguments(row_sums, space, "cuda", sizes)
    )
    assert re.fullmatch(r".*\(block=32\): \d+ elements of Y.*", *skipped(recwarn))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "make, space", [(column_sums, {"rows": [1, 4]}), (scaled_in_place, {"block": [64, 256]})]
)
def test_the_gpu_tunes_updates(pool, recwarn, make, space):
    assert autotune(make, space, pool=pool).keys() == space.keys()
    assert not skipped(recwarn)
