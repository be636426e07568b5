"""The `tvm_tirx` pipeline: sorts a module's functions, lowers each kind and merges the results."""

from collections.abc import Callable

import tvm
from tvm import IRModule, ir, tirx
from tvm.target import Target
from tvm.tirx import compilation_pipeline

from ..arithmetic import seal, unseal
from ..arithmetic.addresses import hide_hazardous_indices
from ..arithmetic.indices import seal_address_divisions
from ..backend.cuda import nvrtc
from ..descriptors.signature import record_descriptors
from ..errors import ScheduleError
from ..ir.host_queries import lower_host_queries
from ..ir.loops import allocate_before_whiles
from ..launcher.aligned_copies import use_aligned_copies
from ..launcher.borrow_addresses import borrow_addresses
from ..launcher.descriptor_arguments import accept_descriptors
from ..launcher.guard_scratch import guard_scratch
from ..launcher.identifiers import as_identifiers, name_kernels
from ..launcher.packed_arguments import accept_packed_arguments
from ..launcher.parameters import accept_any_address, accept_empty_tensors, honour_strides
from ..launcher.place_in_scratch import place_in_scratch
from ..launcher.restrict import unrestrict_updates
from ..launcher.set_device import set_device_if_needed
from ..target import TargetLike, architecture, is_accelerated, resolve_target
from ..transform.legalise import legalise
from ..transform.lower_descriptors import lower_descriptors
from . import NAME
from .compiler import Compilation, compile_function

NO_FALLBACK = f"{NAME}.no_fallback"  # A function with this attribute raises instead, on a GPU.
_ENTRY = "tirx.is_entry_func"

type Program = tirx.PrimFunc | IRModule
type Functions = dict[ir.GlobalVar, tirx.PrimFunc]
type Finalizer = Callable[[], tvm.transform.Pass]


def lower(func: Program, target: TargetLike) -> IRModule:
    """The module with each function that we accelerate as explicit TIRx, and the rest unchanged."""
    mod = bind_target(func, target)
    return IRModule(
        {**mod.functions, **{name: done.lowered for name, done in compile_module(mod).items()}},
        attrs=mod.attrs,
    )


def bind_target(func: Program, target: TargetLike) -> IRModule:
    """What `tvm.build` does before it runs a pipeline."""
    mod = IRModule.from_expr(func) if isinstance(func, tirx.PrimFunc) else func
    return tirx.transform.BindTarget(_hosted(resolve_target(target)))(mod)


def compile_module(mod: IRModule) -> dict[ir.GlobalVar, Compilation]:
    compilations = {}
    for name, func in mod.functions_items():
        if isinstance(func, tirx.PrimFunc):
            target = resolve_target(func.attrs["target"])
            if len(mod.functions) == 1 and "global_symbol" not in func.attrs:
                # A function taken out of a Relax module is private, but is built to be called.
                func, target = func.with_attr("global_symbol", name.name_hint), _hosted(target)
            func = honour_strides(record_descriptors(func))
            compilations[name] = done = compile_function(func.with_attr("target", target))
            for part in done.parts:
                compilations[ir.GlobalVar(part.source.attrs["global_symbol"])] = part
    return compilations


def entry_of(compilations: dict[str, Compilation]) -> Compilation:
    first, *others = compilations.values()
    if len(others) == len(first.parts):
        return first
    if "main" not in compilations:
        raise ValueError(f"the module has no `main`; pass one of {', '.join(compilations)}")
    return compilations["main"]


def _hosted(target: Target) -> Target:
    return target.with_host(target.host or Target("llvm"))


def passes() -> tuple[tvm.transform.Pass, Finalizer, Finalizer]:
    """The pipeline as TVM takes it: its pass, and its finalizers of host and device code."""

    def finalize_device() -> tvm.transform.Pass:
        claim = _as_pass(nvrtc.claim, f"{NAME}.claim")
        edits = map(tirx.transform.Apply, (unseal, hide_hazardous_indices, as_identifiers))
        return tvm.transform.Sequential(
            [compilation_pipeline.finalize_device_passes(), *edits, claim]
        )

    def finalize_host() -> tvm.transform.Pass:
        theirs = compilation_pipeline.finalize_host_passes()
        before, after = map(tirx.transform.Apply, (allocate_before_whiles, unseal))
        return tvm.transform.Sequential([before, theirs, after])

    return _as_pass(_lower_module, NAME), finalize_host, finalize_device


def _as_pass(run: Callable[[IRModule], IRModule], name: str) -> tvm.transform.Pass:
    return tvm.transform.module_pass(lambda mod, _: run(mod), 0, name)


def _lower_module(mod: IRModule) -> IRModule:
    generated: Functions = {}
    handwritten: Functions = {}
    fallback: Functions = {}
    for name, done in compile_module(mod).items():
        if done.is_explicit:
            arch = architecture(done.source.attrs["target"])
            kind, func = handwritten, done.lowered
            if done.variants:
                kind, func = generated, use_aligned_copies(func, legalise(done.variants[0].program))
                func = seal_address_divisions(func)
            kind[name] = seal(
                lower_descriptors(borrow_addresses(place_in_scratch(func)), arch=arch)
            )
        elif NO_FALLBACK in done.source.attrs and is_accelerated(done.source.attrs["target"]):
            raise ScheduleError(done.fallback_reason)
        else:
            fallback[name] = done.source
    merged = IRModule(attrs=mod.attrs)
    for functions, lowering in (
        (generated, _lower_generated),
        (handwritten, _lower_explicit),
        (fallback, _lower_fallback),
    ):
        if functions:
            merged.update(lowering(IRModule(functions, attrs=mod.attrs)))
    return _finished(_with_entry_of(mod, merged))


def _with_entry_of(source: IRModule, merged: IRModule) -> IRModule:
    """TVM takes a function that is lowered alone for the entry, even if it is a part of another."""
    marked = tirx.transform.AnnotateEntryFunc()(source).functions_items()
    entries = {name.name_hint for name, func in marked if _ENTRY in func.attrs}
    for name, func in merged.functions_items():
        is_entry = name.name_hint in entries
        merged[name] = func.with_attr(_ENTRY, True) if is_entry else func.without_attr(_ENTRY)
    return merged


def lower_by_fallback(mod: IRModule) -> IRModule:
    """As the pipeline, but with no tensor cores, which makes an independent reference."""
    return _finished(_lower_fallback(mod))


def _finished(merged: IRModule) -> IRModule:
    for edit in (
        accept_any_address,
        accept_empty_tensors,
        accept_packed_arguments,
        accept_descriptors,
        set_device_if_needed,
        unrestrict_updates,
    ):
        merged = tirx.transform.Apply(edit)(merged)
    return guard_scratch(name_kernels(merged))


def _lower_fallback(mod: IRModule) -> IRModule:
    from ..fallback.lower import lower_fallback  # Many builds need not pay for loading it.

    return tirx.transform.Apply(lower_host_queries)(lower_fallback(mod))


def _lower_explicit(mod: IRModule) -> IRModule:
    tirx_pipeline, _, _ = tirx.get_tir_pipeline("tirx")
    return tirx.transform.Apply(lower_host_queries)(tirx_pipeline(mod))


def _lower_generated(mod: IRModule) -> IRModule:
    # NVRTC unrolls loops and shares subexpressions anyway, in a fraction of the time.
    config = {"tirx.UnrollLoop": {"explicit_unroll": False}}
    with tvm.transform.PassContext(config=config, disabled_pass=["tirx.CommonSubexprElim"]):
        lowered = _lower_explicit(mod)
    # `__restrict__` gives loads that may pass a dependent launch's wait for the kernel before it.
    return tirx.transform.Apply(lambda func: func.without_attr("tirx.noalias"))(lowered)
