"""What users stored with each release still opens, and still gives the product."""

import json
from pathlib import Path

import numpy as np
import pytest
import samples
import tvm
from machines import CPU, GPU, assert_rounded, poison, product_of
from programs import arguments

import tvm_tirx

pytestmark = pytest.mark.parametrize(
    "folder", sorted(Path(__file__).parent.glob("*.*.*/")), ids=lambda folder: folder.name
)


def load(folder, name):
    return tvm.ir.load_json((folder / f"{name}.json").read_text())


def check(run):
    a, b, y = arguments(samples.loops)
    poison(y)
    run([a, b, y])
    assert_rounded(y, product_of(a, b), depth=64)
    assert np.abs(y).max() > 1


def test_a_tuning_record(folder):
    planned = tvm_tirx.TuningRecord(folder / "record.json").apply(samples.loops, "sm_90a")
    assert tvm_tirx.explain(planned, "sm_90a").plan == tvm_tirx.Plan(**samples.PLAN)


def test_a_schedule(folder):
    stored = (folder / "schedule.json").read_text()
    schedule = tvm_tirx.Schedule(samples.loops).replay(stored)
    assert len(schedule.steps) == len(json.loads(stored)["steps"]) > 0
    assert tvm_tirx.explain(schedule.func, "sm_90a").cubin


def test_attrs(folder):
    tvm.ir.assert_structural_equal(load(folder, "attrs"), tvm.runtime.convert(samples.attrs()))


def test_a_tile_program(folder):
    func = load(folder, "tiles").with_attr("global_symbol", "main")
    check(lambda arrays: CPU.run(func, arrays))


def test_lowered_ir_assembles(folder):
    assert b"tiles_kernel" in tvm_tirx.explain(load(folder, "lowered"), "sm_90a").cubin


def test_a_library_finds_the_functions_that_it_calls(folder):
    names = (folder / "library.so").read_bytes().split(b"\0")
    called = {name.decode() for name in names if name.startswith(b"tvm_tirx.")}
    assert "tvm_tirx.acquire_scratch" in called
    assert all(tvm.get_global_func(name, allow_missing=True) for name in called)


@pytest.mark.gpu
def test_a_library_runs(folder):
    kernel = tvm.runtime.load_module(str(folder / "library.so"))["tiles"]
    check(lambda arrays: GPU.call(kernel, arrays))


@pytest.mark.gpu
def test_lowered_ir_runs(folder):
    if GPU.arch != "sm_90a":
        pytest.skip("it was lowered for Hopper")
    check(
        lambda arrays: GPU.run(load(folder, "lowered").with_attr("global_symbol", "main"), arrays)
    )
