import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import tvm
from machines import CPU, GPU, assert_rounded, poison, product_of
from programs import arguments, matmul
from relax_models import constant, module, normal, on_each_device
from tiny_models import WORDS, judge_of, model_of, static_step

import tvm_tirx
from tvm_tirx.target import device_target

FUNC = matmul("m", 136, 200, "float16", "float32")

# Python cannot import the bindings to NVRTC, and nothing may have loaded it by other means.
RUN = """
import sys
sys.modules["cuda"] = sys.modules["torch"] = None
import numpy as np, tvm, tvm_ffi, tvm_tirx
tvm_ffi.remove_global_func("tvm_callback_cuda_compile")
tensors = [tvm.runtime.tensor(x, tvm.cuda()) for x in np.load("arrays.npz").values()]
tvm_ffi.load_module("./library.so")["main"](*tensors)
np.save("result.npy", tensors[-1].numpy())
loaded = open("/proc/self/maps").read()
assert "nvrtc" not in loaded and "libtvm_compiler" not in loaded
"""


# It decodes the tokens one by one, and can import no PyTorch.
DECODE = """
import sys
sys.modules["cuda"] = sys.modules["torch"] = None
import numpy as np, tvm, tvm_tirx
from tvm.runtime.vm import VirtualMachine
device = tvm.device(sys.argv[1])
machine = VirtualMachine(tvm.runtime.load_module("./model.so"), device)
state, tokens = machine["new_state"](), np.load("tokens.npy")
steps = ([tvm.runtime.tensor(x, device) for x in (tokens[:, [i]], np.array([i]))] for i in range(4))
np.save("logits.npy", np.concatenate([machine["main"](*x, *state).numpy() for x in steps], 1))
loaded = open("/proc/self/maps").read()
assert not any(name in loaded for name in ("nvrtc", "libtvm_compiler", "libtorch"))
"""


def python(folder, script, *arguments, **variables):
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables
    command = [sys.executable, "-c", script, *arguments]
    subprocess.run(command, cwd=folder, env=variables, check=True)


@pytest.mark.filterwarnings("ignore:While compiling, we found certain side effects")
@on_each_device
def test_a_model_decodes_with_no_pytorch_and_no_compiler(device, tmp_path):
    model, tokens = model_of("llama", 64).half(), torch.randint(WORDS, (1, 4))
    target = device_target() if device == "cuda" else "llvm"
    tvm_tirx.export(static_step(model), tmp_path / "model.so", target)
    np.save(tmp_path / "tokens.npy", tokens.numpy())
    python(tmp_path, DECODE, device, TVM_USE_RUNTIME_LIB="1")
    judge_of(model, tokens)(torch.from_numpy(np.load(tmp_path / "logits.npy")), slice(4))


def test_a_model_is_exported_as_cubins_with_no_gpu(tmp_path):
    weight, path = normal(64, 64), tmp_path / "model.so"
    mod = module(lambda x: tvm.relax.op.matmul(x, constant(weight)), normal(256, 64))
    tvm_tirx.export(mod, path, "sm_90a")
    contents = path.read_bytes()
    assert contents.count(b"\x7fELF") == 2 and b"__global__" not in contents
    assert weight.view(torch.uint8).numpy().tobytes() in contents
    with pytest.raises(ValueError, match="one target"):
        tvm_tirx.export(mod, path, "sm_90a", "sm_100a")


def test_a_library_holds_a_cubin_for_each_target_and_no_source(tmp_path):
    tvm_tirx.export(matmul(256, 256, 64), path := tmp_path / "library.so", "sm_90", "sm_100a")
    contents = path.read_bytes()
    assert contents.count(b"\x7fELF") == 3 and b"__global__" not in contents
    assert b"sm_90a" in contents and b"sm_100a" in contents


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float32"])
def test_a_function_passes_its_tensor_on_with_its_dtype(dtype):
    """As a library's does, to the function for the GPU at hand."""
    seen, tensor = [], tvm.tirx.decl_buffer((4,), dtype, "x")
    tvm.register_global_func("tests.take", lambda x: seen.append(str(x.dtype)), override=True)
    call = tvm.tirx.Evaluate(tvm.tirx.call_packed("tests.take", tensor))
    func = tvm.tirx.PrimFunc([tensor], call).with_attr("global_symbol", "main")
    CPU.run(func, [np.zeros(4, dtype)])
    assert seen == [dtype]


def test_a_failed_export_keeps_the_old_library(tmp_path):
    (path := tmp_path / "library.so").write_text("old")
    with pytest.raises(tvm_tirx.ScheduleError):
        tvm_tirx.export(FUNC.with_attr("tvm_tirx.plan", {"stages": 99}), path, "sm_90a")
    with pytest.raises(ValueError, match="at least one target"):
        tvm_tirx.export(FUNC, path)
    assert [x.read_text() for x in tmp_path.iterdir()] == ["old"]


def test_a_library_loads_with_no_compiler_and_no_toolkit(tmp_path):
    """The driver is a stub, with each function that TVM's CUDA runtime is linked to."""
    runtime = (Path(tvm.__file__).parent / "lib/libtvm_runtime_cuda.so").read_bytes()
    names = {name.decode() for name in re.findall(rb"\0(cu[A-Z]\w+)(?=\0)", runtime)}
    (tmp_path / "driver.c").write_text("".join(f"int {x}() {{ return 100; }}" for x in names))
    compile_driver = ["cc", "-shared", "-fPIC", "driver.c", "-o", "libcuda.so.1"]
    subprocess.run(compile_driver, cwd=tmp_path, check=True)
    tvm_tirx.export(matmul(256, 256, 64), tmp_path / "library.so", "sm_90a")
    script = "import tvm_ffi, tvm_tirx; assert tvm_ffi.load_module('./library.so')['main']"
    variables = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "TVM_USE_RUNTIME_LIB": "1"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=variables, check=True)


@pytest.mark.gpu
def test_a_library_built_with_no_gpu_runs_with_no_compiler(tmp_path):
    a, b, c = arguments(FUNC)
    poison(c)
    np.savez(tmp_path / "arrays.npz", a, b, c)
    python(
        tmp_path,
        "import programs, tvm_tirx; func = programs.matmul('m', 136, 200, 'float16', 'float32');"
        "tvm_tirx.export(func, 'library.so', 'sm_100a', 'sm_90a')",
        CUDA_VISIBLE_DEVICES="",
    )
    python(tmp_path, RUN, TVM_USE_RUNTIME_LIB="1")
    assert_rounded(np.load(tmp_path / "result.npy"), product_of(a, b), depth=200)


@pytest.mark.gpu
def test_a_library_for_another_gpu_says_so(tmp_path):
    tvm_tirx.export(func := matmul(64, 64, 64), path := tmp_path / "library.so", "sm_80")
    with pytest.raises(Exception, match="only for sm_80"):
        GPU.call(tvm.runtime.load_module(str(path))["main"], arguments(func))
