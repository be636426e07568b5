"""Builds libraries, and remembers them. A pipeline ends before code generation, so cannot do that.

An entry has the host's LLVM IR and, for each CUDA module, its source and its kernels with no
bodies. TVM makes a module only from kernels, so a hit generates those, and swaps in the source.
"""

import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import IRModule, tirx
from tvm.target import Target
from tvm.tirx.build import codegen_build, split_host_device_mods

from ..backend.threads import Threads
from ..cache import store
from ..cache.versions import own_files, versions
from ..compat.building import is_source_edited, module_with_source
from ..ir import is_explicit_tirx
from . import NAME


def cached_build(program: tirx.PrimFunc | IRModule, target: Any) -> tvm.runtime.Module:
    """The library of the program for the target, from the disk cache if it is there."""
    mod = IRModule.from_expr(program) if isinstance(program, tirx.PrimFunc) else program
    if not isinstance(mod, IRModule):
        raise TypeError(f"only a PrimFunc or an IRModule can be built, not a {type(mod).__name__}")
    # A CUDA target that names no arch takes the GPU's here. No other starts CUDA.
    target = Target.current() if target is None else Target(target)
    key = _key(mod, target) if store.limit_bytes() else None
    if key and (entry := store.read(key)):
        with suppress(OSError):  # With no room for its temporary file, a hit is a miss.
            return _restored(entry)
    library, devices = _built(mod, target)
    if key and library.kind == "llvm" and all(part.kind == "cuda" for part in library.imports):
        store.write(key, _entry(library, devices))
    return library


def _built(mod: IRModule, target: Target | None) -> tuple[tvm.runtime.Module, list[IRModule]]:
    """The library and its devices' functions. As `tirx.build`, with the host's code on a thread."""
    host_target = _host_target(mod, target)
    lower, finalize_host, finalize_device = tirx.get_tir_pipeline(NAME)
    bind = tirx.transform.BindTarget((target or Target("llvm")).with_host(host_target))
    host, devices = split_host_device_mods(lower(bind(mod)))
    host, config = finalize_host()(host), tvm.transform.PassContext.current().config
    if not devices:
        return codegen_build(host, host_target), []

    def build_host() -> tvm.runtime.Module:
        with tvm.transform.PassContext(config=config):  # Each thread has its own.
            return codegen_build(host, host_target)

    with Threads(1) as pool:
        hosted = pool.submit(build_host)
        finalized = list(map(finalize_device(), devices.values()))
        parts = list(map(codegen_build, finalized, devices))
    for part in parts:
        hosted.result().import_module(part)
    return hosted.result(), finalized


def _host_target(mod: IRModule, target: Target | None) -> Target:
    """The host that `tirx.build` chooses. With no target, it goes by the first function's."""
    own = (func.attrs.get("target") for func in mod.functions.values())
    target = target or next(filter(None, own), Target("llvm"))
    is_cpu = target.get_target_device_type() == tvm_ffi.DLDeviceType.kDLCPU
    return target.host or (target if is_cpu else Target("llvm"))


def _key(mod: IRModule, target: Target | None) -> str | None:
    """None where the build depends on code of the user's."""
    context = tvm.transform.PassContext.current()
    if context.instruments or is_source_edited():
        return None
    if {"external_mods", "const_name_to_constant"} & {*(mod.attrs or {}).keys()}:
        return None  # Relax's libraries cannot be printed, and its weights are too large to.
    functions = list(mod.functions.values())
    if not all(isinstance(f, tirx.PrimFunc) and not is_explicit_tirx(f) for f in functions):
        return None
    passes = context.opt_level, context.required_pass, context.disabled_pass, context.config
    # The text has the names, and the hash has whatever printing rounds or leaves out.
    structure = mod.script(show_meta=True), tvm_ffi.structural_hash(mod, map_free_vars=True)
    return store.key_of(structure, str(target), str(passes), versions(), own_files())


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
