"""The places where a kernel can run, behind one interface, and how results are judged."""

import os

import ml_dtypes
import numpy as np
import pytest
import tvm
from programs import SIZES, arguments, matmul
from tvm.tirx.build import split_host_device_mods, tir_to_runtime

import tvm_tirx
from tvm_tirx.descriptors.host import HostDescriptor
from tvm_tirx.driver.pipeline import bind_target, lower_by_fallback
from tvm_tirx.formats import pack, unpack
from tvm_tirx.target import architecture, device_target

# The checkers triple a case's time, so by default only some plans and formats get them.
ALL_CHECKERS = "TVM_TIRX_ALL_CHECKERS" in os.environ
_GUARD = 256


class Simulator:
    arch = "sm_100a"

    def run(self, func, args, check=False):
        tvm_tirx.simulate(func, self.arch, *args, check=check, sm_count=4)


class Gpu:
    @property
    def arch(self):
        return architecture(device_target())

    def build(self, func):
        return tvm.tirx.build(func, device_target(), pipeline="tvm_tirx")["main"]

    def run(self, func, args, check=False):
        self.call(self.build(func), args)

    def call(self, kernel, args):
        """Copy each array's whole allocation there and back, so that stray writes show."""
        import torch

        copies, passed = [], []
        for arg in args:
            kind = arg.type if isinstance(arg, HostDescriptor) else None
            arg = arg.as_array() if kind else arg
            if not isinstance(arg, np.ndarray):
                passed.append(arg)
                continue
            name = str(arg.dtype)
            if name == "float4_e2m1fn":  # as an input
                arg, name = pack(arg), "float4_e2m1fn_x2"
            memory = allocation_of(arg).reshape(-1).view(np.uint8)
            there = torch.from_numpy(memory).cuda()
            strides = [stride // arg.itemsize for stride in arg.strides]
            offset = (arg.ctypes.data - memory.ctypes.data) // arg.itemsize
            dtype = getattr(torch, name)
            if arg.size:
                passed.append(there.view(dtype).as_strided(arg.shape, strides, offset))
            else:
                passed.append(torch.empty(arg.shape, dtype=dtype, device="cuda"))
            if kind:
                passed[-1] = kind.from_tensor(passed[-1])
            copies.append((memory, there))
        kernel(*passed)
        torch.cuda.synchronize()
        for memory, there in copies:
            memory[...] = there.cpu().numpy()


def build_by_fallback(program, target):
    """With none of our kernels, even where they could serve."""
    mod = program if isinstance(program, tvm.IRModule) else tvm.IRModule({"main": program})
    exposed = mod["main"].with_attr("global_symbol", "main")
    mod = tvm.IRModule({**mod.functions, mod.get_global_var("main"): exposed})
    _, finalize_host, finalize_device = tvm.tirx.get_tir_pipeline("tvm_tirx")
    host, devices = split_host_device_mods(lower_by_fallback(bind_target(mod, target)))
    devices = {target: finalize_device()(mod) for target, mod in devices.items()}
    return tir_to_runtime(finalize_host()(host), devices, tvm.target.Target("llvm"))


class GpuByFallback(Gpu):
    def build(self, func):
        return build_by_fallback(func, self.arch)["main"]


class Cpu:
    """Takes descriptors and contiguous arrays."""

    arch = "llvm"

    def build(self, func):
        return tvm.tirx.build(func, self.arch, pipeline="tvm_tirx")["main"]

    def run(self, func, args, check=False):
        self.call(self.build(func), args)

    def call(self, kernel, args):
        copies, passed = [], []
        for arg in args:
            if isinstance(arg, np.ndarray):
                dtype = str(arg.dtype)
                is_packed = dtype.startswith(("float4_", "float6_"))
                there = tvm.runtime.tensor((pack(arg) if is_packed else arg).ravel().view(np.uint8))
                copies.append((arg, there, is_packed))
                arg = there._create_view(arg.shape, dtype)
            passed.append(arg)
        kernel(*passed)
        for arg, there, is_packed in copies:
            data = there.numpy().reshape(
                *arg.shape[:-1], -1 if arg.size else arg.shape[-1] * arg.itemsize
            )
            arg[...] = unpack(data, str(arg.dtype)) if is_packed else data.view(arg.dtype)


def in_fragments(func):
    """The layout that a tile program would have if it had a dot."""
    return func.with_attr("tvm_tirx.plan", {"threads": 0})


class InFragments:
    def __init__(self, machine):
        self.machine = machine

    def run(self, func, args, check=False):
        planned = "tvm_tirx.plan" in func.attrs
        self.machine.run(func if planned else in_fragments(func), args, check)


SIMULATOR, GPU, CPU = Simulator(), Gpu(), Cpu()
ON_GPU = pytest.param(GPU, id="gpu", marks=pytest.mark.gpu)
ON_GPU_BY_FALLBACK = pytest.param(GpuByFallback(), id="gpu-fallback", marks=pytest.mark.gpu)
on_each_machine = pytest.mark.parametrize("machine", [pytest.param(SIMULATOR, id="sim"), ON_GPU])
RARELY = pytest.mark.skipif(not ALL_CHECKERS, reason="runs with `./dev test --all`")
mostly_on_the_gpu = pytest.mark.parametrize(
    "machine", [pytest.param(SIMULATOR, id="sim", marks=RARELY), ON_GPU]
)


def allocation_of(array):
    owner = array
    while getattr(array, "base", None) is not None:
        array = array.base
        owner = array if isinstance(array, np.ndarray) else owner
    return owner


def guarded(array, shift=0):
    """A copy with poison on each side of it, which `assert_guards_intact` looks at."""
    room = np.empty(array.size + 2 * _GUARD + shift, array.dtype)
    poison(room)
    room[_GUARD + shift : -_GUARD] = array.ravel()
    return room[_GUARD + shift : -_GUARD].reshape(array.shape)


def assert_guards_intact(array):
    room = allocation_of(array)
    guards = np.concatenate([room[: -_GUARD - array.size], room[-_GUARD:]])
    poison(expected := np.empty_like(guards))
    assert guards.tobytes() == expected.tobytes()


def poison(array):
    array[...] = 111 if "int" in str(array.dtype) else np.nan


def assert_rounded(actual, exact, depth):
    """Allow the output's own rounding, and fp32's on a sum of `depth` products below 1."""
    half_ulp = float(ml_dtypes.finfo(actual.dtype).eps) / 2
    np.testing.assert_allclose(
        actual.astype(np.float64), exact, rtol=half_ulp, atol=depth * 2.0**-21, equal_nan=False
    )


def product_of(a, b, trans_a=False, trans_b=True, **_):
    a, b = a.astype(np.float64), b.astype(np.float64)
    return (a.swapaxes(-1, -2) if trans_a else a) @ (b.swapaxes(-1, -2) if trans_b else b)


def check_matmul(machine, shape, plan=None, sizes=SIZES, check=False, **form):
    """Run `matmul(*shape, **form)` as one of our kernels and compare every element."""
    func = matmul(*shape, **form).with_attr("tvm_tirx.plan", plan or {})
    a, b, c = args = [guarded(array) for array in arguments(func, sizes)]
    poison(c)
    exact = product_of(a, b, **form)
    machine.run(func, args, check)
    assert_rounded(c, exact, depth=sizes.get(shape[2], shape[2]))
    assert_guards_intact(c)
