"""Build a shared library of real cubins, for one or several architectures. Needs no GPU."""

import io
import os
import re
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path

import tvm
from tvm import IRModule, ir, tirx

from .backend.cuda import nvrtc
from .descriptors.signature import DESCRIPTORS_ATTRIBUTE, record_descriptors
from .driver import NAME
from .driver.pipeline import Program, bind_target
from .ir import Code, collect, seq, when
from .ir.host_queries import ComputeCapability, require
from .target import TargetLike, architecture, resolve_target

type Functions = dict[str, tirx.PrimFunc]

_count = struct.Struct("<Q").pack


def export(program: Program, path: str | os.PathLike[str], *targets: TargetLike) -> None:
    """Write a library whose functions each run the kernels for the GPU that holds the arguments.

    A Relax model takes one target, and its library is for Relax's virtual machine.
    """
    if not targets:
        raise ValueError('name at least one target, as in export(func, "lib.so", "sm_90a")')
    if Path(path).suffix != ".so":
        raise ValueError(f"a library's name must end in .so, and {path} does not")
    mod = IRModule.from_expr(program) if isinstance(program, tirx.PrimFunc) else program
    is_model = any(not isinstance(func, tirx.PrimFunc) for func in mod.functions.values())
    library = _model(mod, *targets) if is_model else _functions(mod, *targets)
    # A failure leaves any earlier library as it was.
    with tempfile.TemporaryDirectory(dir=Path(path).parent) as scratch:
        library.export_library(draft := Path(scratch, "library.so"), fpack_imports=_pack_cubins)
        draft.replace(path)


def _model(mod: IRModule, target: TargetLike, *others: TargetLike) -> tvm.runtime.Module:
    if others:
        raise ValueError("a Relax model is fused for one target, so export a library for each")
    return tvm.compile(mod, resolve_target(target), relax_pipeline=NAME, tir_pipeline=NAME).mod


def _functions(mod: IRModule, *targets: TargetLike) -> tvm.runtime.Module:
    for name, func in mod.functions_items():
        if collect(func.body, ir.GlobalVar):
            raise ValueError(
                f"only a PrimFunc that calls no other can be exported, not {name.name_hint}"
            )
    archs = {int(re.sub(r"\D", "", arch)): arch for arch in map(architecture, targets)}
    functions: Functions = {}
    for name, func in mod.functions_items():
        symbol = str(func.attrs.get("global_symbol", name.name_hint))
        functions |= _with_dispatch(symbol, func, archs, is_entry=len(mod.functions) == 1)
    return tirx.build(IRModule(functions), "llvm", pipeline=NAME)


def _with_dispatch(
    symbol: str, func: tirx.PrimFunc, archs: dict[int, str], is_entry: bool
) -> Functions:
    """A copy of `func` for each arch, and under its `symbol` a function that picks one."""
    func, found = record_descriptors(func).without_attr("tirx.is_entry_func"), {}
    built_for = ", ".join(archs.values())
    choice: Code = require(tirx.const(False), f"This library has {symbol} only for {built_for}.")
    capability = tirx.Var("capability", "int32")
    for number, arch in archs.items():
        name = f"{symbol}_{arch}"
        found[name] = _bound(func.without_attr(DESCRIPTORS_ATTRIBUTE), name, arch)
        choice = when(capability == number, tirx.call_cpacked(name, *func.params), choice)
    body = seq(tirx.Bind(capability, ComputeCapability().call()), choice)
    descriptors = {key: x for key, x in func.attrs.items() if key == DESCRIPTORS_ATTRIBUTE}
    attrs = ir.make_node("ir.DictAttrs", **descriptors, **{"tirx.is_entry_func": is_entry})
    dispatcher = tirx.PrimFunc(func.params, body, attrs=attrs)
    return found | {symbol: _bound(dispatcher, symbol, next(iter(archs.values())))}


def _bound(func: tirx.PrimFunc, symbol: str, arch: str) -> tirx.PrimFunc:
    named = func.without_attr("target").with_attr("global_symbol", symbol)
    (bound,) = bind_target(named, arch).functions.values()
    return bound


def _pack_cubins(library: tvm.runtime.Module, _: bool, prefix: str, folder: str) -> str:
    """Write the file that TVM embeds in a library, with a cubin for each CUDA source.

    It is assembly that includes the bytes, since a C compiler would take minutes over weights.
    """
    packed = tvm.get_global_func("runtime.ModulePackImportsToTensor")(library).numpy().tobytes()
    blob = _sized(b"".join(_with_cubins(io.BytesIO(packed[8:]))))
    symbol = prefix + tvm.get_global_func("runtime.ModuleImportsBlobName")()
    (data := Path(folder, "imports.bin")).write_bytes(blob)
    lines = [
        ".section .rodata",
        f".globl {symbol}",
        ".balign 64",
        f"{symbol}:",
        f'.incbin "{data}"',
    ]
    lines.append('.section .note.GNU-stack,"",%progbits')  # Else its stack must be executable.
    (path := Path(folder, "imports.s")).write_text("\n".join([*lines, ""]))
    return str(path)


def _with_cubins(stream: io.BytesIO) -> Iterator[bytes]:
    """TVM's serialised modules, with each CUDA source compiled.

    Two vectors give the modules' tree. Then each has its kind and, but for the host, its bytes.
    """
    for _ in range(2):
        yield _count(len(vector := _take(stream, unit=8)) // 8) + vector
    while stream.tell() < len(stream.getvalue()):
        yield _sized(kind := _take(stream))
        if kind != b"_lib":
            yield _sized(_compiled(_take(stream)) if kind == b"cuda" else _take(stream))


def _compiled(module: bytes) -> bytes:
    """A serialised CUDA module (a format, a table of kernels, the code) with a cubin as code."""
    stream = io.BytesIO(module)
    if _take(stream) != b"cuda":
        return module
    rest = stream.read()
    end = next(i for i in range(len(rest)) if rest[i : i + 8] == _count(len(rest) - i - 8))
    binary = nvrtc.compile_cuda(rest[end + 8 :].decode(), in_parallel=True)
    return _sized(b"cubin") + rest[:end] + _sized(binary.cubin)


def _take(stream: io.BytesIO, unit: int = 1) -> bytes:
    return stream.read(struct.unpack("<Q", stream.read(8))[0] * unit)


def _sized(data: bytes) -> bytes:
    return _count(len(data)) + data
