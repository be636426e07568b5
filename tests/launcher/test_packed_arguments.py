"""An fp4 parameter takes single values, or pairs with half as many columns."""

import ctypes

import numpy as np
import pytest
import tvm
import tvm_ffi
from format_programs import mixed_matmul
from tvm.script import tirx as T

from tvm_tirx import formats
from tvm_tirx.backend.cuda import nvrtc
from tvm_tirx.driver.pipeline import bind_target
from tvm_tirx.fallback.lower import lower_fallback
from tvm_tirx.launcher.packed_arguments import accept_packed_arguments
from tvm_tirx.target import device_target

FP4 = "float4_e2m1fn"
RNG = np.random.default_rng(0)


def fp4(*shape):
    return RNG.integers(0, 16, shape, np.uint8).view(FP4)


def pairs(packed):
    """A view of a uint8 array, with its strides, as PyTorch exports `float4_e2m1fn_x2`."""
    capsule = packed.__dlpack__()
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    dtype_offset, code_bits_lanes = 20, bytes([tvm.DataType(FP4).type_code, 4, 2, 0])
    ctypes.memmove(tensor + dtype_offset, code_bits_lanes, 4)
    return tvm_ffi.from_dlpack(capsule)


def singles(values):
    return formats.to_device(values, tvm.cpu())


def build(func, target="llvm"):
    return tvm.tirx.build(func, target, pipeline="tvm_tirx")


@T.prim_func
def widen_view(a: T.handle, c: T.handle):
    m, k, pitch, step = T.int32(), T.int32(), T.int32(), T.int32()
    A = T.match_buffer(a, (m, k), FP4, strides=(pitch, step))
    C = T.match_buffer(c, (m, k), "float32")
    for i, j in T.grid(m, k):
        C[i, j] = T.Cast("float32", A[i, j])


@T.prim_func
def copy_in_a_kernel(A: T.Buffer((4, 64), FP4), C: T.Buffer((4, 32), "uint8")):
    T.device_entry()
    i = T.cta_id([4])
    j = T.thread_id([32])
    packed = T.decl_buffer((4, 32), "uint8", data=A.data)
    C[i, j] = packed[i, j]


@pytest.fixture(scope="module")
def product():
    return build(mixed_matmul("m", 5, 16, FP4, FP4, "float32"))["main"]


@pytest.fixture(scope="module")
def widen():
    return build(widen_view)["widen_view"]


@pytest.mark.parametrize("a_in_pairs", [False, True])
@pytest.mark.parametrize("b_in_pairs", [False, True])
def test_each_argument_may_be_of_either_kind(product, a_in_pairs, b_in_pairs):
    a, b, c = fp4(3, 16), fp4(5, 16), np.full((3, 5), np.nan, "float32")
    product(
        pairs(formats.pack(a)) if a_in_pairs else singles(a),
        pairs(formats.pack(b)) if b_in_pairs else singles(b),
        c,
    )
    np.testing.assert_array_equal(c, a.astype(float) @ b.astype(float).T)


@pytest.mark.parametrize(
    ("window", "columns"), [(np.s_[::2, 1:4], np.s_[2:8]), (np.s_[:, 1::9], np.s_[2:4])]
)
def test_symbolic_extents_and_strides_count_values(widen, window, columns):
    values = fp4(6, 20)
    expected = values[window[0], columns].astype("float32")
    result = np.full(expected.shape, np.nan, "float32")
    widen(pairs(formats.pack(values)[window]), result)
    np.testing.assert_array_equal(result, expected)


def test_an_output_may_be_pairs():
    @T.prim_func
    def main(A: T.Buffer((2, 3, 4), "float32"), C: T.Buffer((2, 3, 4), FP4)):
        for b, i, j in T.grid(2, 3, 4):
            C[b, i, j] = T.Cast(FP4, A[b, i, j])

    values, result = fp4(2, 3, 4), np.zeros((2, 3, 2), np.uint8)
    build(main)["main"](values.astype("float32"), pairs(result))
    np.testing.assert_array_equal(result, formats.pack(values))


def zeros(*shape):
    return np.zeros(shape, np.uint8)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda: pairs(zeros(5, 16)), r"B\.(shape\[1\]|strides)"),
        (lambda: pairs(zeros(5, 8)[:, :7]), r"B\.shape\[1\]"),
        (lambda: pairs(zeros(10, 8)), r"B\.shape\[0\]"),
        (lambda: pairs(zeros(5, 9)[:, :8]), r"B\.strides"),
        (lambda: pairs(zeros(40)), r"B\.ndim"),
        (lambda: pairs(zeros(8, 5).T), "B holds fp4 pairs"),
        (lambda: singles(fp4(5, 8)), r"B\.(shape\[1\]|strides)"),
        (lambda: zeros(5, 8), r"B\.dtype"),
        (lambda: tvm.runtime.empty((5, 4), f"{FP4}x4"), r"B\.dtype"),
        (lambda: tvm.runtime.empty((5, 8), "float16x2"), r"B\.dtype"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(product, wrong, message):
    with pytest.raises((TypeError, ValueError), match=message):
        product(singles(fp4(3, 16)), wrong(), np.zeros((3, 5), "float32"))


def test_pairs_with_gaps_are_refused_even_if_any_stride_is_declared(widen):
    with pytest.raises(ValueError, match="A holds fp4 pairs"):
        widen(pairs(zeros(3, 8)[:, ::2]), np.zeros((3, 8), "float32"))


@pytest.mark.parametrize("dtype", ["float6_e2m3fn", "float8_e4m3fn", "int8"])
def test_other_functions_are_untouched(dtype):
    func = mixed_matmul(3, 5, 16, dtype, dtype, "float32")
    lowered = lower_fallback(bind_target(func, "llvm"))["main"]
    assert accept_packed_arguments(lowered).same_as(lowered)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_an_explicit_kernel_takes_pairs(arch):
    """With no GPU, a tensor that passes the checks of dtype and rank fails that of its device."""
    lib = build(copy_in_a_kernel, {"kind": "cuda", "arch": arch})
    assert nvrtc.compile_cuda(lib.imports[0].inspect_source()).cubin
    with pytest.raises(ValueError, match=r"A\.device_type"):
        lib["copy_in_a_kernel"](pairs(zeros(4, 32)), zeros(4, 32))


@pytest.mark.gpu
def test_pytorch_passes_pairs():
    import torch

    def on_gpu(values):
        return torch.from_numpy(formats.pack(values)).cuda().view(torch.float4_e2m1fn_x2)

    a, b, c = fp4(128, 256), fp4(256, 256), torch.full((128, 256), torch.nan, device="cuda")
    lib = build(mixed_matmul(128, 256, 256, FP4, FP4, "float32"), device_target())
    lib["main"](on_gpu(a), on_gpu(b), c)
    np.testing.assert_array_equal(c.cpu().numpy(), a.astype(float) @ b.astype(float).T)

    copy = torch.zeros((4, 32), dtype=torch.uint8, device="cuda")
    build(copy_in_a_kernel, device_target())["copy_in_a_kernel"](on_gpu(a[:4, :64]), copy)
    np.testing.assert_array_equal(copy.cpu().numpy(), formats.pack(a[:4, :64]))
