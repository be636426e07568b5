"""Exported host code, calling the run-time functions with a fake driver and no compiler."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import tvm
from tvm import tirx
from tvm.script import tirx as T

from tvm_tirx import TensorMapEncodeIm2ColAttr, TensorMapEncodeTiledAttr
from tvm_tirx.backend.cuda import native
from tvm_tirx.ir import seq
from tvm_tirx.ir.host_queries import require
from tvm_tirx.transform.lower_descriptors import lower_descriptors

TILED = TensorMapEncodeTiledAttr("bfloat16", 2, swizzle=3, l2_promotion=2, oob_fill=1)
IM2COL = TensorMapEncodeIm2ColAttr(
    "float16",
    4,
    swizzle=2,
    lower_corner=[-1, -2],
    upper_corner=[-3, -4],
    channels_per_pixel=32,
    pixels_per_column=128,
)


@T.prim_func
def tiled(out: T.handle, address: T.handle, rows: T.int64):
    T.tvm_tirx.encode_tensor_map(TILED, out, address, (100, rows), (256,), (64, 8), (1, 2), "X")


@T.prim_func
def im2col(out: T.handle, address: T.handle, batch: T.int32):
    T.tvm_tirx.encode_tensor_map(
        IM2COL, out, address, (32, 10, 20, batch), (64, 640, 12800), (), (1, 2, 3, 1)
    )


PRELUDE = """
import ctypes, sys
sys.modules["torch"] = None  # tvm-ffi would import it, and it would meet the fake driver
import tvm_ffi
tvm_ffi.load_module({native!r}).register_runtime()
ctypes.CDLL({tvm_runtime!r})  # exported code finds packed functions through this
library = tvm_ffi.load_module({exported!r})
assert "tvm" not in sys.modules
sm_count = tvm_ffi.get_global_func("tvm_tirx.sm_count")

def encode(name, address, size):
    out = ctypes.create_string_buffer(b"U" * 128, 128)
    try:
        library[name](ctypes.c_void_p(ctypes.addressof(out)), ctypes.c_void_p(address), size)
    except Exception as error:
        print(error)
    return int.from_bytes(out.raw, "little")

ONES = 2**1024 - 1
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runtime")
    source = Path(__file__).parents[1] / "fake_driver.c"
    for driver, flags in {"13.0": [], "13.5": ["-DHAS_ALLOCATION_CLASSES"]}.items():
        (folder / driver).mkdir()
        output = folder / driver / "libcuda.so.1"
        subprocess.run(["cc", "-shared", "-fPIC", *flags, source, "-o", output], check=True)
    module = tvm.IRModule({"tiled": lower_descriptors(tiled), "im2col": lower_descriptors(im2col)})
    exported = str(folder / "exported.so")
    tvm.compile(module, "llvm", tir_pipeline="tirx").export_library(exported)
    tvm_runtime = str(Path(tvm.__file__).parent / "lib" / "libtvm_runtime.so")
    prelude = PRELUDE.format(
        native=str(native.LIBRARY_PATH), tvm_runtime=tvm_runtime, exported=exported
    )

    def run(program, major=9, driver="13.0", **variables):
        variables |= {"LD_LIBRARY_PATH": str(folder / driver), "FAKE_COMPUTE_MAJOR": str(major)}
        command = [sys.executable, "-u", "-c", prelude + program]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    return run


def test_the_driver_gets_each_argument_in_its_place(run):
    assert run("assert encode('tiled', 4096, 7) == encode('im2col', 4096, 50) == ONES") == [
        "tiled 9 100 7 256 64 8 1 2 0 3 2 1",
        "im2col 6 32 10 20 50 64 640 12800 -1 -2 -3 -4 32 128 1 2 3 1 0 2 0 0",
    ]


def test_a_map_is_encoded_again_only_if_an_input_differs(run):
    calls = [(4096, 7), (4096, 7), (4096, 8), (8192, 7), (4096, 7)]
    lines = run(f"assert all(encode('tiled', *call) == ONES for call in {calls})")
    assert [line.split()[3] for line in lines] == ["7", "8", "7"]


def test_a_broken_rule_names_the_tensor_and_never_reaches_the_driver(run):
    assert run("encode('tiled', 4100, 7); encode('tiled', 4096, 2**32 + 1)") == [
        "tensor X: address = 0x1004: TMA needs a multiple of 16 bytes; "
        "copy the tensor to an aligned allocation",
        "tensor X: dims[1] = 4294967297: a dimension has 1 to 2^32 elements; reshape the tensor",
    ]


def test_an_empty_tensor_gets_the_map_of_a_small_one(run):
    assert run("encode('tiled', None, 0); encode('im2col', 4100, 0)") == [
        "tiled 9 128 1 0 64 8 1 2 0 3 2 1",
        "im2col 6 128 10 20 1 0 0 0 -1 -2 -3 -4 32 128 1 2 3 1 0 2 0 0",
    ]


def test_small_tensors_lose_the_faulty_bit_on_blackwell(run):
    run(
        "assert encode('tiled', 4096, 512) == ONES - 2**85\n"
        "assert encode('tiled', 4096, 513) == ONES",
        major=10,
    )


def test_small_im2col_tensors_lose_it_on_hopper_too(run):
    run("assert encode('im2col', 4096, 5) == ONES - 2**85")


def test_a_driver_that_has_allocation_classes_is_asked_for_the_small_one(run):
    program = """
assert encode('tiled', 4096, 1024) == encode('tiled', 4096, 1025) == ONES
assert encode('im2col', 4096, 5) == ONES
"""
    lines = [line.split()[:2] for line in run(program, major=10, driver="13.5")]
    assert lines == [
        ["tiled", "9"],
        ["class", "1"],
        ["tiled", "9"],
        ["im2col", "6"],
        ["class", "1"],
    ]


def test_an_old_driver_is_told_which_release_it_needs(run):
    assert run("encode('tiled', 4096, 7)", FAKE_CUDA="12080") == [
        "the NVIDIA driver is for CUDA 12.8, and our kernels need CUDA 13; "
        "install release 580 or later"
    ]


def test_a_thread_without_a_context_borrows_one(run):
    lines = run("assert encode('tiled', 4096, 7) == ONES", FAKE_NO_CONTEXT="1")
    assert [line.split()[0] for line in lines] == ["retain", "tiled", "release"]


def test_sms_are_counted_once(run):
    program = """
assert sm_count(0) == sm_count(0) == 132
try:
    sm_count(-1)
except RuntimeError as error:
    print(error)
"""
    assert run(program) == ["count SMs", "cuDeviceGet failed with FAKE_ERROR (101)"]


def test_the_largest_cluster_is_that_of_the_streams_context(run):
    program = """
for stream in (5, 9, 5):
    with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda:0"), stream):
        print(tvm_ffi.get_global_func("tvm_tirx.max_cluster")(0))
"""
    assert run(program) == ["8", "2", "8"]


def test_the_device_is_set_only_if_the_thread_is_not_on_it(run):
    program = """
tvm_ffi.register_global_func("__tvm_set_device", lambda *given: print(*given), override=True)
for device in (0, 1):
    tvm_ffi.get_global_func("tvm_tirx.set_device")(device)
"""
    assert run(program) == ["2 1"]
    assert run(program, FAKE_NO_CONTEXT="1") == ["2 0", "2 1"]


SCRATCH = """
acquire, release, set_allocator = (
    tvm_ffi.get_global_func(f"tvm_tirx.{name}")
    for name in ("acquire_scratch", "release_scratch", "set_allocator")
)

def launch(stream, size):
    with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda:0"), stream):
        try:
            print("launch", getattr(acquire(0, size), "value", None))
            release()
        except Exception as error:
            print(str(error).rpartition(", but ")[2])
"""


def test_scratch_memory_is_freed_on_its_stream_and_a_graph_owns_its_own(run):
    assert run(SCRATCH + "launch(7, 512); launch(5, 256); launch(6, 1); launch(6, 0)") == [
        *("allocate 512 7", "launch 2048", "free 2048 7"),
        *("pool 1 0 1 0", f"set 99 4 {2**28}", "set 99 3 0"),
        *("take 256 99 5", "launch 1024", "free 1024 5"),
        *("take 128 99 6", "launch 512", "free 512 6"),
        "launch None",
    ]


COUNTERS = """
import os

def count(stream, capture=0, words=8):
    os.environ["FAKE_CAPTURE"] = str(capture)
    with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda:0"), stream):
        print("at", tvm_ffi.get_global_func("tvm_tirx.acquire_counters")(0, words).value)
        release()
"""


def test_each_stream_and_each_live_graph_has_counters_that_are_cleared_once(run):
    program = """
count(5); count(6); count(5); count(7, 1); count(7, 1); count(7, 2)
ctypes.CDLL("libcuda.so.1").destroy_graph(1)
count(7, 3); count(7, 2)
"""
    assert run(SCRATCH + COUNTERS + program) == [
        *("keep 65536", "fill 1 0 16384 5", "at 1", "keep 65536", "fill 2 0 16384 6", "at 2"),
        *("at 1", "keep 65536", "fill 3 0 16384 7", "at 3", "at 3"),
        *("keep 65536", "fill 4 0 16384 7", "at 4", "fill 3 0 16384 7", "at 3", "at 4"),
    ]


def test_past_its_limits_a_launch_clears_counters_of_its_own(run):
    lines = run(SCRATCH + COUNTERS + "for i in range(300): count(100 + i)\ncount(100, words=20000)")
    assert lines.count("keep 65536") == 256
    assert lines[-8:] == [
        *("take 128 99 399", "fill 512 0 8 399", "at 512", "free 512 399"),
        *("take 80000 99 100", "fill 320000 0 20000 100", "at 320000", "free 320000 100"),
    ]


def test_a_failed_free_raises_and_the_capture_mode_is_restored(run):
    program = """
launch(13, 256)
ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode := ctypes.c_int()))
print(mode.value)
"""
    assert run(SCRATCH + program)[-2:] == [
        "freeing scratch memory failed with FAKE_ERROR (400)",
        "0",
    ]


def test_a_launcher_that_does_not_enter_leaks_one_region_at_most(run):
    lines = run(SCRATCH + "acquire(0, 256); acquire(0, 512); release(); release()")
    assert lines[3:] == ["take 256 99 0", "free 1024 0", "take 512 99 0", "free 2048 0"]


def holding(name, size_bytes, work):
    """A launcher that holds two regions, of `size_bytes` and of twice that, around `work(n)`."""
    n, body = tirx.Var("n", "int32"), []
    for size in (size_bytes, 2 * size_bytes):
        body.append(tirx.call_packed("tvm_tirx.acquire_scratch", 0, size))
    release = tirx.call_packed("tvm_tirx.release_scratch")
    func = tirx.PrimFunc([n], seq(body, work(n), release, release))
    return func.with_attr("global_symbol", name)


def test_scratch_memory_nests_and_is_freed_when_a_launcher_raises(run, tmp_path):
    outer = holding("outer", 200, lambda n: tirx.call_cpacked("inner", n))
    inner = holding("inner", 1000, lambda n: require(n > 0, "n is too small"))
    built = tirx.build(tvm.IRModule({"outer": outer, "inner": inner}), "llvm", pipeline="tvm_tirx")
    built.export_library(path := str(tmp_path / "nested.so"))
    program = f"""
outer = tvm_ffi.load_module({path!r}).outer
for n, stream in (1, 5), (0, 5), (0, 13):
    with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda:0"), stream):
        try:
            outer(n)
        except ValueError as error:
            print(error)
"""
    lines = [" ".join(x.split()[:2]) for x in run(program) if not x.startswith(("pool", "set"))]
    takes = ["take 200", "take 400", "take 1000", "take 2000"]
    failure = [*takes, "free 4000", "free 8000", "free 800", "free 1600", "n is"]
    assert lines == [*takes, "free 8000", "free 4000", "free 1600", "free 800", *failure * 2]


def test_a_users_allocator_is_asked_and_checked(run):
    program = """
import numpy as np
memory = np.zeros(1024, np.uint8)
aligned = memory[-memory.ctypes.data % 128 :]
for given in (None, aligned[:255], aligned[:512:2], aligned[16:], aligned):
    set_allocator(lambda *asked: given if asked == (256, 128, 5) else 1 / 0)
    launch(5, 256)
launch(6, 256)
set_allocator(None)
launch(7, 256)
"""
    *refusals, raised, restored, _, _ = run(SCRATCH + program)
    seen = "no DLPack tensor", "255 bytes", "strides [2]", "one at 0x", "one on kDLCPU 0"
    assert all(part in line for part, line in zip(seen, refusals, strict=True))
    assert (raised, restored) == ("division by zero", "allocate 256 7")


@T.prim_func
def product(
    A: T.Buffer((2, 64, 32), "float16"),
    B: T.Buffer((16, 32), "float16"),
    C: T.Buffer((2, 64, 16), "float16", strides=(8192, 64, 1)),
):
    for n, i, j, k in T.grid(2, 64, 16, 32):
        C[n, i, j] += A[n, i, k] * B[j, k]


LAUNCH = """
import numpy as np
tvm_ffi.register_global_func("tvm_tirx.set_device", lambda *_: 0, override=True)
tvm_ffi.register_global_func("product_kernel", lambda *_: print("launch") or 0)
get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)

def on_gpu(array, address):
    capsule = array.__dlpack__()
    fields = (ctypes.c_int64 * 2).from_address(get_pointer(capsule, b"dltensor"))
    fields[:] = address, 2  # the device's type is CUDA
    return tvm_ffi.from_dlpack(capsule)

arrays = np.zeros((2, 64, 32), "f2"), np.zeros((16, 32), "f2"), np.zeros((2, 128, 64), "f2")
with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda:0"), 7):
    tvm_ffi.load_module({host!r}).product(*map(on_gpu, (*arrays[:2], arrays[2][:, :64, :16]), {at}))
"""


def test_only_a_misaligned_tensor_is_copied_and_only_its_elements_return(run, tmp_path):
    built = tvm.tirx.build(product, {"kind": "cuda", "arch": "sm_90a"}, pipeline="tvm_tirx")
    built.write_to_file(str(tmp_path / "host.ll"))
    tvm.runtime.load_module(tmp_path / "host.ll").export_library(host := str(tmp_path / "host.so"))

    def calls(*addresses):
        lines = run(LAUNCH.format(host=host, at=addresses))
        return [line for line in lines if not line.startswith(("tiled", "count"))]

    assert calls(100000, 200000, 300000) == ["launch"]
    assert calls(100000, 200002, 300006) == [
        *("allocate 1024 7", "copy 2048 200002 1024", "allocate 24480 7", "copy 2048 300006 24480"),
        *("launch", "rows 300006 2048 32 64 128", "rows 316390 18432 32 64 128"),
        *("free 2048 7", "free 2048 7"),
    ]
