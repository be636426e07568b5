"""Remembers whole builds. A pipeline ends before code generation, so this goes around all of it.

An entry has the host's LLVM IR and, for each CUDA module, its source and its kernels with no
bodies. TVM makes a module only from kernels, so a hit generates those, and swaps in the source.
"""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import IRModule, tirx
from tvm.target import Target

from ..cache import store
from ..cache.versions import own_files, versions
from ..compat.building import is_source_edited, module_with_source
from ..ir import is_explicit_tirx

_device_modules: ContextVar[list[IRModule] | None] = ContextVar("device_modules", default=None)


def cached_build(
    build: Callable[[], tvm.runtime.Module], mod: Any, target: Any
) -> tvm.runtime.Module:
    """What `build` makes of the module for the target, from the disk cache if it is there."""
    key = _key(mod, target) if store.limit_bytes() else None
    if key is None:
        return build()
    if entry := store.read(key):
        with suppress(OSError):  # With no room for its temporary file, a hit is a miss.
            return _restored(entry)
    token = _device_modules.set(devices := list[IRModule]())
    try:
        library = build()
    finally:
        _device_modules.reset(token)
    if library.kind == "llvm" and all(part.kind == "cuda" for part in library.imports):
        store.write(key, _entry(library, devices))
    return library


def note_device_module(mod: IRModule) -> IRModule:
    if (found := _device_modules.get()) is not None and mod.functions:
        found.append(mod)
    return mod


def _key(program: Any, target: Any) -> str | None:
    """None where the build depends on code of the user's."""
    mod = IRModule.from_expr(program) if isinstance(program, tirx.PrimFunc) else program
    context = tvm.transform.PassContext.current()
    if not isinstance(mod, IRModule) or context.instruments or is_source_edited():
        return None
    if {"external_mods", "const_name_to_constant"} & {*(mod.attrs or {}).keys()}:
        return None  # Relax's libraries cannot be printed, and its weights are too large to.
    functions = list(mod.functions.values())
    if not all(isinstance(f, tirx.PrimFunc) and not is_explicit_tirx(f) for f in functions):
        return None
    # A CUDA target that names no arch takes the GPU's here. No other starts CUDA.
    where = Target.current() if target is None else Target(target)
    passes = context.opt_level, context.required_pass, context.disabled_pass, context.config
    # The text has the names, and the hash has whatever printing rounds or leaves out.
    structure = mod.script(show_meta=True), tvm_ffi.structural_hash(mod, map_free_vars=True)
    return store.key_of(structure, str(where), str(passes), versions(), own_files())


def _entry(library: tvm.runtime.Module, devices: list[IRModule]) -> store.Entry:
    # TVM marks even a private function for export, which LLVM refuses to read back.
    host = library.inspect_source("ll").replace("define private dllexport ", "define private ")
    entry = {"host": host.encode()}
    for number, (mod, built) in enumerate(zip(devices, library.imports, strict=True)):
        hollow = tirx.transform.Apply(lambda func: func.with_body(tirx.Evaluate(0)))(mod)
        entry[f"{number}.kernels"] = tvm.ir.save_json(hollow).encode()
        entry[f"{number}.source"] = built.inspect_source("cuda").encode()
    return entry


def _restored(entry: store.Entry) -> tvm.runtime.Module:
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "host.ll")).write_bytes(entry["host"])
        library = tvm.runtime.load_module(str(path))
    for number in range(len(entry) // 2):
        hollow = tvm.ir.load_json(entry[f"{number}.kernels"].decode())
        library.import_module(module_with_source(hollow, entry[f"{number}.source"].decode()))
    return library
