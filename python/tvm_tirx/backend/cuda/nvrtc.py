"""Compiles our CUDA source with NVRTC, and leaves everyone else's to TVM.

TVM's compile callback is process-wide and sees nothing but source. So `claim` writes a marker,
which names the arch, into the source of our modules, and `compat/building.py` routes by it.
"""

import functools
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tvm import tirx
from tvm.ir import IRModule, StringImm

from ...cache import store
from ...cache.versions import versions
from ...target import architecture
from ..threads import Threads
from .ptxas import without_hazards
from .spills import assemble_without_spills

_MARKER = "// tvm_tirx compiles this for "
_MARKED_ARCH = re.compile(rf"^{_MARKER}(\w+)$", re.MULTILINE)

# There is no --use_fast_math: division is IEEE's and denormals are kept.
_OPTIONS = (
    "--device-as-default-execution-space",
    "--device-int128",
    "--minimal",
    "--no-cache",  # The driver's cache would start CUDA in this process.
)
_IN_PARALLEL = "--split-compile=0"
_KEEP_STACK_LIMIT = "--modify-stack-limit=false"  # The limit is the whole process's.

_KERNEL = re.compile(r'^extern "C" __global__ [^\n]*\{\n.*?^\}\n', re.MULTILINE | re.DOTALL)
_MMA = re.compile(r"wgmma|tcgen05")
_SYMBOL = re.compile(r"^(?:\.\w+ )?\.(?:entry|func|global|const)\b|^\.shared", re.MULTILINE)
_PTX_HEADING = re.compile(r"^\.(?:version|target|address_size) .*", re.MULTILINE)

# What TVM's source expects of <cuda.h> and <math.h>, which NVRTC lacks.
_PRELUDE = """\
typedef struct alignas(64) CUtensorMap_st { unsigned long long opaque[16]; } CUtensorMap;
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)
"""

# TVM includes libcu++ for these few names, and parsing it takes two thirds of a compile.
_LIBCUXX_LINES = re.compile(
    r"^ +(#include <cuda/std/(cstdint|type_traits)>|using cuda::std::\w+;)$", re.MULTILINE
)
_LIBCUXX_SUBSTITUTE = """\
using int8_t = signed char; using int16_t = short; using int32_t = int; using int64_t = long long;
using uint8_t = unsigned char; using uint16_t = unsigned short; using uint32_t = unsigned;
using uint64_t = unsigned long long;
namespace std {
template <class, class> constexpr bool is_same_v = false;
template <class T> constexpr bool is_same_v<T, T> = true;
}
"""
_NEEDS_LIBCUXX = re.compile(r"std::(?!is_same_v\b)|\b(u?intptr_t|U?INT\d+_M(AX|IN))\b")


@dataclass(frozen=True)
class Binary:
    """The output of a compile. `log` has ptxas's registers, spills and warnings for each kernel."""

    ptx: str = field(repr=False)
    cubin: bytes = field(repr=False)
    log: str


def claim(device_mod: IRModule) -> IRModule:
    """Marks the source of a module's CUDA functions as ours. It must be the last pass."""
    functions = dict(device_mod.functions.items())
    for name, func in functions.items():
        if (target := func.attrs["target"]).kind.name == "cuda":
            mark = StringImm(f"\n{_MARKER}{architecture(target)}\n")
            functions[name] = func.with_body(tirx.AttrStmt(0, "pragma_import_c", mark, func.body))
    return IRModule(functions, attrs=device_mod.attrs)


def is_claimed(source: str) -> bool:
    return _MARKED_ARCH.search(source) is not None


def compile_cuda(source: str, in_parallel: bool = False) -> Binary:
    """Compiles the source of a claimed module. Needs no GPU.

    Several kernels compile sooner `in_parallel`.
    """
    marks = _MARKED_ARCH.findall(source)  # one for each function
    if not marks:
        raise ValueError(
            'This CUDA source names no arch. Build it with pipeline="tvm_tirx", which marks it.'
        )
    return _compile(source, marks[0], in_parallel and len(marks) > 1)


@functools.lru_cache(maxsize=32)
def _compile(source: str, arch: str, in_parallel: bool) -> Binary:
    """NVRTC stops at PTX, which we must mend before ptxas assembles it."""
    source = _PRELUDE + _without_libcuxx(source)
    if entry := store.read(key := store.key_of(source, arch, in_parallel, versions())):
        return Binary(entry["ptx"].decode(), entry["cubin"], entry["log"].decode())
    virtual = f"--gpu-architecture={arch.replace('sm', 'compute')}"
    run, split = (_run_nvrtc_by_kernel, [_IN_PARALLEL]) if in_parallel else (_run_nvrtc, [])
    ptx = without_hazards(run(source, [virtual, *_OPTIONS, *_include_options()]))
    binary = Binary(*assemble_without_spills(ptx, *split))
    entry = {"ptx": binary.ptx.encode(), "cubin": binary.cubin, "log": binary.log.encode()}
    store.write(key, entry)
    return binary


def _without_libcuxx(source: str) -> str:
    lean = _LIBCUXX_LINES.sub("", source)
    return source if _NEEDS_LIBCUXX.search(lean) else _LIBCUXX_SUBSTITUTE + lean


@functools.cache
def _include_options() -> tuple[str, ...]:
    from cuda.pathfinder import find_nvidia_header_directory

    runtime, cccl = find_nvidia_header_directory("cudart"), find_nvidia_header_directory("cccl")
    if runtime is None or cccl is None:
        raise RuntimeError(
            "Cannot find the CUDA runtime and CCCL headers. Run "
            "`pip install 'cuda-toolkit[cudart,cccl,crt]==13.*'`, or set CUDA_HOME to a toolkit."
        )
    # PyTorch installs the runtime's wheel alone. Then crt/ is found beside the toolkit's cccl/.
    return tuple(f"--include-path={folder}" for folder in (runtime, cccl, Path(cccl).parent))


def _run_nvrtc_by_kernel(source: str, options: list[str]) -> str:
    """Compiles each kernel that has MMAs in a thread of its own, and joins the PTX.

    `--split-compile` leaves half of the work on one thread, and makes Blackwell's kernels longer.
    It suits the other kernels, each of which takes about as long as the headers.
    """
    apart = list(filter(_MMA.search, _KERNEL.findall(source)))
    headers = _KERNEL.sub("", source)
    rest = _KERNEL.sub(lambda kernel: "" if kernel[0] in apart else kernel[0], source)
    with Threads() as pool:
        jobs = pool.map(lambda x: _run_nvrtc(headers + x, [*options, _KEEP_STACK_LIMIT]), apart)
        first, others = _run_nvrtc(rest, [*options, _IN_PARALLEL]), list(jobs)
    if any(len(_SYMBOL.findall(ptx)) > 1 for ptx in others):
        return _run_nvrtc(source, options)  # They may share a variable, a table or a function.
    return first + _PTX_HEADING.sub("", "".join(others))


def _run_nvrtc(source: str, options: list[str]) -> str:
    from cuda.bindings import nvrtc

    program = _checked(*nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], []))

    def read(part: str) -> str:
        data = bytearray(_checked(*getattr(nvrtc, f"nvrtcGet{part}Size")(program)))
        _checked(*getattr(nvrtc, f"nvrtcGet{part}")(program, data))
        return data.rstrip(b"\0").decode(errors="replace")

    try:
        flags = [option.encode() for option in options]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        if status:
            log = read("ProgramLog")
            raise RuntimeError(f"NVRTC failed with {status.name} for {options[0]}:\n{log}")
        return read("PTX")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(status: Any, value: Any = None) -> Any:
    if status:
        raise RuntimeError(f"NVRTC failed with {status.name}.")
    return value
