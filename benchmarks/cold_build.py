"""Measures the first build of a fresh process, from the function to a cubin: with an empty disk
cache, and then with a full one. Needs no GPU.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tvm
from suite import Shape
from tvm_program import matmul_program

from tvm_tirx.backend.cuda.nvrtc import compile_cuda

PRODUCTS = {
    "256 cubed": ("256x256x256", "static"),
    "4096 cubed": ("4096x4096x4096", "static"),
    "32768 cubed": ("32768x32768x32768", "static"),
    "Mx4096x4096, M symbolic": ("1x4096x4096", "symbolic"),
}


def measure_cold_builds(arch: str) -> dict[str, dict[str, float]]:
    with tempfile.TemporaryDirectory() as cache:
        cold, cached = (_build_each(arch, cache) for _ in range(2))
    return {name: cold[name] | {"cached_seconds": cached[name]["seconds"]} for name in PRODUCTS}


def _build_each(arch: str, cache: str) -> dict[str, dict[str, float]]:
    """The processes run side by side, so that their imports do not add up."""
    command = [sys.executable, __file__, arch]
    variables = os.environ | {"TVM_TIRX_CACHE_DIR": cache, "TVM_TIRX_CACHE_MIB": ""}
    processes = {
        name: subprocess.Popen(
            [*command, *product], stdout=subprocess.PIPE, text=True, env=variables
        )
        for name, product in PRODUCTS.items()
    }
    outputs = {name: process.communicate()[0] for name, process in processes.items()}
    if failed := [name for name, process in processes.items() if process.returncode]:
        raise RuntimeError(f"the cold build failed for {failed}")
    return {name: json.loads(output.splitlines()[-1]) for name, output in outputs.items()}


def _build_once(arch: str, shape: str, kind: str) -> dict[str, float]:
    func = matmul_program(Shape.parse(shape), symbolic_m=kind == "symbolic")
    imports_mib, start = _peak_mib(), time.perf_counter()
    lib = tvm.tirx.build(func, {"kind": "cuda", "arch": arch}, pipeline="tvm_tirx")
    # With a GPU, the build has done this already.
    compile_cuda(lib.imports[0].inspect_source(), in_parallel=True)
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "peak_mib": _peak_mib(), "imports_mib": imports_mib}


def _peak_mib() -> float:
    """Unlike `getrusage`, this does not count the process that started us."""
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


if __name__ == "__main__":
    print(json.dumps(_build_once(*sys.argv[1:])))
