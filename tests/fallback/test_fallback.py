"""Each case is checked on the CPU with its threads run backwards, by NVRTC, and on a GPU."""

import numpy as np
import pytest
import tvm
from fallback_programs import CASES, already_scheduled, histogram, random
from machines import build_by_fallback
from serial_threads import build_with_serial_threads, scheduled
from tvm import tirx
from tvm.script import tirx as T

from tvm_tirx.backend.cuda import nvrtc
from tvm_tirx.ir import is_explicit_tirx
from tvm_tirx.ir.rewrite import collect
from tvm_tirx.target import architecture, device_target


def exposed(program):
    is_module = isinstance(program, tvm.IRModule)
    return program if is_module else program.with_attr("global_symbol", "main")


def launches(program):
    """The number of threads in each kernel of a static program."""
    body = scheduled(program)["main"].body
    grids = [a for a in collect(body, tirx.AttrStmt) if a.attr_key == "thread_extent"][::2]
    return [int(grid.value) * int(grid.body.value) for grid in grids]


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]()


def skip_if_a_helper_returns(case):
    if collect(case.program, tirx.Return):
        pytest.skip("TVM's CPU code generator cannot return a value from a private function")


def test_threads_in_any_order_give_the_result(case):
    skip_if_a_helper_returns(case)
    case.check(build_with_serial_threads(case.program), tvm.cpu())


def test_on_the_cpu(case):
    skip_if_a_helper_returns(case)
    if any(loop.thread_binding is not None for loop in collect(case.program, tirx.For)):
        pytest.skip("the program names GPU threads")
    case.check(build_by_fallback(case.program, "llvm"), tvm.cpu())


def test_kernels_assemble(case):
    for device_module in build_by_fallback(case.program, "sm_90a").imports:
        assert nvrtc.compile_cuda(device_module.inspect_source()).cubin


def test_the_default_pipeline_takes_it_too(case):
    """Most are dense, and so get our own kernels."""
    hopper = {"kind": "cuda", "arch": "sm_90a"}
    for device_module in tirx.build(exposed(case.program), hopper, pipeline="tvm_tirx").imports:
        assert nvrtc.compile_cuda(device_module.inspect_source()).cubin


@pytest.mark.gpu
def test_the_default_pipeline_gives_the_result(case):
    case.check(tirx.build(exposed(case.program), device_target(), pipeline="tvm_tirx"), tvm.cuda())


@pytest.mark.parametrize("arch", ["sm_80", "sm_100a", "sm_120"])
@pytest.mark.parametrize("name", ["fp16", "bf16_sum", "fp8", "to_float6_e2m3fn"])
def test_other_architectures_assemble(name, arch):
    [device_module] = build_by_fallback(CASES[name]().program, arch).imports
    assert f".target {arch}\n" in nvrtc.compile_cuda(device_module.inspect_source()).ptx


@pytest.mark.gpu
def test_on_the_gpu(case):
    case.check(build_by_fallback(case.program, architecture("cuda")), tvm.cuda())


@pytest.mark.parametrize(
    ("name", "threads"),
    [
        ("sum_outermost", [256]),
        ("shared_scalar", [30 * 1024]),
        ("guarded_tiles", [64 * 128]),
        ("scan_in_blocks", [256]),
        ("running_scalar", [1, 1]),
        ("histogram", [256, 1]),
        ("time_steps", [512, 512]),
        ("private_functions", [512]),
    ],
)
def test_independent_loops_become_threads(name, threads):
    assert launches(CASES[name]().program) == threads


@pytest.mark.parametrize("name", ["fp32", "int8", "bf16_sum", "epilogue", "softmax", "row_sums"])
def test_threads_share_long_reductions(name):
    [device_module] = build_by_fallback(CASES[name]().program, "sm_90a").imports
    assert "__shared__" in device_module.inspect_source()


@pytest.mark.parametrize("name", ["epilogue", "epilogue_symbolic", "bf16_sum", "sum_outermost"])
def test_a_matmul_needs_no_scratch_memory(name):
    lib = build_by_fallback(CASES[name]().program, "sm_90a")
    assert "acquire_scratch" not in lib.inspect_source()


@pytest.mark.parametrize(
    ("name", "restricted"),
    [
        ("shift_through_a_view", False),
        ("two_views_of_a_temporary", False),
        ("mxfp8", False),
        ("int4", True),
    ],
)
def test_pointers_are_restricted_only_if_they_cannot_alias(name, restricted):
    """Nor where a kernel with a barrier reads what it writes, as that of mxfp8 does."""
    source = build_by_fallback(CASES[name]().program, "sm_90a").imports[0].inspect_source()
    signatures = [line for line in source.splitlines() if "__global__" in line]
    assert {"__restrict__" in signature for signature in signatures} == {restricted}


def strided_sum(strides, as_blocks):
    @T.prim_func
    def loops(a: T.handle, c: T.handle):
        A = T.match_buffer(a, (5, 7), "float32", strides=strides)
        C = T.match_buffer(c, (5,), "float32", strides=(3,))
        for i, j in T.grid(5, 7):
            C[i] = C[i] + A[i, j]

    @T.prim_func(s_tir=True)
    def blocks(a: T.handle, c: T.handle):
        A = T.match_buffer(a, (5, 7), "float32", strides=strides)
        C = T.match_buffer(c, (5,), "float32", strides=(3,))
        for i, j in T.grid(5, 7):
            with T.sblock("sum"):
                vi, vj = T.axis.remap("SR", [i, j])
                C[vi] = C[vi] + A[vi, vj]

    return exposed(blocks if as_blocks else loops)


def run_strided_sum(kernel, window, to_tensor):
    a, c = to_tensor(random((16, 16))), to_tensor(random(15))
    expected = np.array(c.tolist())
    expected[::3] += window(np.array(a.tolist())).sum(1)
    kernel(window(a), c[::3])
    np.testing.assert_array_equal(c.tolist(), expected)


each_stride = pytest.mark.parametrize(
    ("strides", "window"),
    [
        ((16, 1), lambda a: a[:5, :7]),
        ((2, 16), lambda a: a.T[:10:2, :7]),
        ((tirx.Var("pitch", "int32"), 1), lambda a: a[:10:2, :7]),
        ((tirx.Var("pitch", "int32"), tirx.Var("step", "int32")), lambda a: a.T[:5, :14:2]),
    ],
)


@each_stride
@pytest.mark.parametrize("as_blocks", [False, True])
def test_declared_strides_are_followed(strides, window, as_blocks):
    program = strided_sum(strides, as_blocks)
    run_strided_sum(build_with_serial_threads(program)["main"], window, np.asarray)
    run_strided_sum(tirx.build(program, "llvm", pipeline="tvm_tirx")["main"], window, np.asarray)


@pytest.mark.gpu
@each_stride
def test_declared_strides_are_followed_on_the_gpu(strides, window):
    import torch

    lib = tirx.build(strided_sum(strides, False), device_target(), pipeline="tvm_tirx")
    run_strided_sum(lib["main"], window, lambda array: torch.from_numpy(array).cuda())


def test_offsets_past_2_to_the_31_are_64_bit():
    @T.prim_func
    def main(A: T.Buffer((65536, 65536), "int8"), C: T.Buffer((65536,), "int8")):
        for i in range(65536):
            C[i] = A[i, 7]

    source = build_by_fallback(main, "sm_90a").imports[0].inspect_source()
    assert "(int64_t)" in next(line for line in source.splitlines() if "= A" in line)


def test_a_host_only_function_stays_on_the_host():
    @T.prim_func
    def main(n: T.int32) -> T.int32:
        return n * 2

    lib = build_by_fallback(main, "sm_90a")
    assert not lib.imports
    assert lib["main"](5) == 10


def test_explicit_kernels_are_told_apart():
    @T.prim_func
    def kernel(A: T.Buffer((32,), "float32")):
        T.device_entry()
        T.cta_id([1])
        i = T.thread_id([32])
        A[i] = T.float32(0)

    assert is_explicit_tirx(kernel)
    assert not is_explicit_tirx(already_scheduled().program)
    assert not is_explicit_tirx(histogram().program)
