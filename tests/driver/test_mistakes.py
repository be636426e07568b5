"""What a build or a call says to a user who has made a first-day mistake with a tile kernel."""

import warnings

import numpy as np
import pytest
import tvm
from tvm.script import tirx as T

from tvm_tirx import ScheduleError, tile
from tvm_tirx.driver import pipeline

HOPPER = {"kind": "cuda", "arch": "sm_90a"}


def copy(loop):
    @T.prim_func
    def move(X: T.Buffer((64,), "float32"), Y: T.Buffer((64,), "float32")):
        for i in loop(2):
            tile.store(Y, [i * 32], tile.load(X, [i * 32], (32,)))

    return move


@pytest.mark.parametrize("target", ["llvm", HOPPER], ids=["llvm", "cuda"])
def test_a_forgotten_pipeline_is_named(target):
    func = copy(T.parallel)
    for build in (
        lambda: tvm.compile(func, target),
        lambda: tvm.tirx.build(tvm.IRModule({"move": func}), target, pipeline="tirx"),
    ):
        with pytest.raises(ScheduleError, match=r'move uses tiles.*tir_pipeline="tvm_tirx"'):
            build()


def test_a_failure_with_no_tiles_stays_tvms_own():
    @T.prim_func
    def plain(X: T.Buffer((4,), "float32")):
        X[0] = T.float32(0)

    with pytest.raises(ValueError, match="Unknown pre-built pipeline"):
        tvm.compile(plain, "llvm", tir_pipeline="missing")


def test_a_kernel_with_no_parallel_loop_warns_even_from_the_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TVM_TIRX_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("TVM_TIRX_CACHE_MIB")
    for _ in range(2):
        with pytest.warns(UserWarning, match=r"move has no parallel loop.*T\.parallel") as caught:
            tvm.compile(copy(T.serial), HOPPER, tir_pipeline="tvm_tirx")
        assert [warning.filename for warning in caught] == [__file__]
        monkeypatch.setattr(pipeline, "compile_module", None)


@pytest.mark.parametrize("loop, target", [(T.parallel, HOPPER), (T.serial, "llvm")])
def test_a_grid_or_a_cpu_needs_no_warning(loop, target):
    with warnings.catch_warnings(action="error", category=UserWarning):
        tvm.compile(copy(loop), target, tir_pipeline="tvm_tirx")


def test_llvm_refuses_the_overlaps_that_a_gpu_refuses():
    kernel = tvm.compile(copy(T.parallel), "llvm", tir_pipeline="tvm_tirx")
    memory = np.arange(128, dtype="float32")
    for output in (memory[:64], memory[63:127]):
        with pytest.raises(ValueError, match="output Y overlaps the operand X"):
            kernel(memory[:64], output)
    kernel(memory[:64], memory[64:])
    np.testing.assert_array_equal(memory, np.arange(128) % 64)

    @T.prim_func
    def in_place(X: T.Buffer((64,), "float32")):
        for i in T.parallel(2):
            tile.store(X, [i * 32], tile.load(X, [i * 32 + 1], (32,)))

    with pytest.raises(ValueError, match="may read a part of X that another one stores"):
        tvm.compile(in_place, "llvm", tir_pipeline="tvm_tirx")(memory[:64])
