import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from machines import GPU, assert_rounded, poison, product_of
from programs import arguments, matmul

from tvm_tirx.cache import store
from tvm_tirx.driver import pipeline

HOPPER = {"kind": "cuda", "arch": "sm_90a"}
KEY = store.key_of("entry")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_TIRX_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("TVM_TIRX_CACHE_MIB")
    return tmp_path / "cache"


@pytest.fixture
def compiles(monkeypatch):
    """Says whether a build had to run the compiler."""
    calls, real = [], pipeline.compile_module
    monkeypatch.setattr(pipeline, "compile_module", lambda mod: calls.append(mod) or real(mod))

    def build(func, target=HOPPER):
        calls.clear()
        tvm.tirx.build(func, target, pipeline="tvm_tirx")
        return bool(calls)

    return build


def test_whatever_changes_the_result_changes_the_key(compiles, monkeypatch):
    def scaled(factor):
        return matmul(64, 64, 64, epilogue=lambda x: x * factor)

    assert compiles(scaled(0.5)) and not compiles(scaled(0.5))
    assert compiles(scaled(0.5000001))
    assert compiles(scaled(0.5).with_attr("global_symbol", "../other"))
    assert compiles(scaled(0.5).with_attr("tvm_tirx.plan", {"stages": 2}))
    assert compiles(scaled(0.5), {"kind": "cuda", "arch": "sm_100a"})
    with tvm.transform.PassContext(config={"tirx.disable_vectorize": True}):
        assert compiles(scaled(0.5))
    monkeypatch.setattr("tvm_tirx.driver.builds.versions", lambda: {"tvm": "later"})
    assert compiles(scaled(0.5))


@pytest.mark.parametrize("config", [{}, {"tirx.disable_assert": True}])
@pytest.mark.parametrize("target", [None, "c", "llvm", HOPPER, HOPPER | {"host": {"kind": "c"}}])
def test_a_build_is_the_one_that_tvm_makes(target, config):
    def sources(library):
        texts = (part.inspect_source() for part in (library, *library.imports))
        return [re.sub(r'!"0x\w+', "", text) for text in texts]  # LLVM's hints hold addresses.

    func, unpatched = matmul(8, 8, 8, "float64"), tvm.tirx.build.__wrapped__
    with tvm.transform.PassContext(config=config):
        ours = sources(tvm.tirx.build(func, target, "tvm_tirx"))
        assert ours == sources(unpatched(func, target, "tvm_tirx"))


def test_a_launcher_that_holds_scratch_memory_is_cached(compiles):
    func = matmul(64, 64, 4096).with_attr("tvm_tirx.plan", {"stream_k": 1})
    assert compiles(func) and not compiles(func)


@pytest.mark.parametrize("target", ["llvm", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_cached_build_computes_the_same(target, compiles):
    func = matmul("m", 72, 136, "float16", "float32")
    assert compiles(func, target) and not compiles(func, target)
    a, b, c = args = arguments(func)
    poison(c)
    kernel = tvm.tirx.build(func, target, pipeline="tvm_tirx")["main"]
    if target == "cuda":
        GPU.call(kernel, args)
    else:
        kernel(*(tensors := [tvm.runtime.tensor(np.ascontiguousarray(x)) for x in args]))
        c = tensors[-1].numpy()
    assert_rounded(c, product_of(a, b), depth=136)


def test_a_second_process_never_loads_the_compiler():
    func = matmul(256, 256, 256)
    source = tvm.tirx.build(func, HOPPER, pipeline="tvm_tirx").imports[0].inspect_source()
    script = f"""if True:
        import sys, tvm, programs
        assert "tvm_tirx.compiler" not in sys.modules
        library = tvm.tirx.build(programs.matmul(256, 256, 256), {HOPPER}, pipeline="tvm_tirx")
        assert "tvm_tirx.compiler" not in sys.modules
        print(library.imports[0].inspect_source(), end="")"""
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert (
        subprocess.check_output([sys.executable, "-c", script], env=variables, text=True) == source
    )


def test_a_damaged_entry_is_built_again(compiles, folder):
    func = matmul(64, 64, 64)
    assert compiles(func)
    for path in folder.iterdir():
        path.write_bytes(path.read_bytes()[:-100])
    assert compiles(func) and not compiles(func)


def test_damage_never_gives_other_contents(folder):
    store.write(KEY, entry := {"host": b"abc" * 9, "0.source": b"xyz"})
    (path,) = folder.iterdir()
    whole = path.read_bytes()

    @settings(max_examples=300)
    @given(st.integers(0, len(whole) - 1), st.binary(max_size=3))
    def check(place, others):
        path.write_bytes(whole[:place] + others + whole[place + 1 :])
        assert store.read(KEY) in (None, entry)

    check()


def test_the_least_recently_used_go_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setenv("TVM_TIRX_CACHE_MIB", "1")
    first, second, third = (store.key_of(number) for number in range(3))
    for age, key in enumerate((first, second)):
        store.write(key, {"data": bytes(400_000)})
        os.utime(folder / f"{key}.entry", (age + 1, age + 1))
    for name in (f"{KEY}.killed.entry", "notes.txt"):
        (folder / name).write_bytes(bytes(500_000))
        os.utime(folder / name, (0, 0))
    assert store.read(first)
    store.write(third, {"data": bytes(400_000)})
    assert {path.stem for path in folder.iterdir()} == {first, third, "notes"}


def test_readers_see_one_writer_whole():
    def write_and_read(number):
        store.write(KEY, dict.fromkeys("ab", bytes([number]) * 100_000))
        return store.read(KEY)

    with ThreadPoolExecutor(8) as pool:
        for entry in pool.map(write_and_read, range(64)):
            assert len(set(entry["a"] + entry["b"])) == 1


def test_a_failed_write_leaves_no_draft(folder):
    (folder / f"{KEY}.entry").mkdir(parents=True)  # which no file can replace
    store.write(KEY, {"host": b"abc"})
    assert [path.name for path in folder.iterdir()] == [f"{KEY}.entry"]


def test_a_hit_with_nowhere_to_unpack_is_built_again(compiles, monkeypatch, tmp_path):
    func = matmul(64, 64, 64)
    assert compiles(func, "llvm")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert compiles(func, "llvm")


@pytest.mark.parametrize("target", ["llvm", HOPPER])
def test_the_key_asks_nothing_of_the_gpu(target, compiles, monkeypatch):
    monkeypatch.setattr(tvm, "cuda", None)
    assert compiles(matmul(64, 64, 64), target) and not compiles(matmul(64, 64, 64), target)


@pytest.mark.gpu
def test_a_cpu_build_and_cuda_can_be_on_either_side_of_a_fork():
    script = """if True:
        import os, sys
        sys.modules["torch"] = None  # with which importing tvm-ffi would itself start CUDA
        import tvm, programs

        def build():
            tvm.tirx.build(programs.matmul(8, 8, 8), "llvm", pipeline="tvm_tirx")

        def use_cuda():
            tvm.runtime.empty((8,), "float32", tvm.cuda())

        for in_parent, in_child in (build, use_cuda), (use_cuda, build):
            in_parent()
            if os.fork() == 0:
                in_child()
                os._exit(0)
            assert os.wait()[1] == 0"""
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], env=variables, check=True)


def test_a_thread_may_build_after_the_main_one_has_ended():
    script = f"""if True:
        import threading, programs, tvm
        def build():
            threading.main_thread().join()
            tvm.tirx.build(programs.matmul(128, 128, 72), {HOPPER}, pipeline="tvm_tirx")
            print("built")
        threading.Thread(target=build).start()"""
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, "-c", script], env=variables) == b"built\n"


def test_a_folder_that_cannot_be_made_costs_only_the_cache(compiles, monkeypatch):
    func = matmul(64, 64, 64)
    with tempfile.NamedTemporaryFile() as file:
        monkeypatch.setenv("TVM_TIRX_CACHE_DIR", file.name)
        assert compiles(func) and compiles(func)
    monkeypatch.setenv("TVM_TIRX_CACHE_MIB", "lots")
    with pytest.raises(ValueError, match="TVM_TIRX_CACHE_MIB"):
        compiles(func)
