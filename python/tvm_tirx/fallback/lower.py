"""Schedules plain functions as far as they need, and lowers them with TVM's passes."""

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.ir import Call, GlobalVar, IRModule
from tvm.support.nvcc import get_target_compute_version, have_fp8
from tvm.target import Target
from tvm.tirx import PrimFunc

from ..arithmetic import seal
from ..ir import collect, seq
from ..ir.scalars import bindings_in_registers
from ..launcher.place_in_scratch import place_in_scratch
from ..launcher.restrict import unrestrict_updates
from . import syntax
from .helpers import add_device_copies, device_helpers
from .host_code import check_host_code
from .kernels import Splitter, has_halves
from .loops import aliased_buffers, count_loops, to_plain_loops
from .narrow_types import remove_narrow_types
from .overlap import overlap_checks
from .passed_dtypes import hide_passed_dtypes, restore_passed_dtypes
from .placement import place_buffers, share_large_buffers, widen_offsets
from .speculation import with_movable_bounds
from .sums import carry_sums, sums_in_16_bits
from .temporaries import inline_temporaries

_AS_WRITTEN = "tvm_tirx.as_written"  # on a function that its author has scheduled


def lower_fallback(mod: IRModule) -> IRModule:
    """Lowers functions with bound targets to the stage before the host and device finalizers."""
    # TVM's other passes either serve schedules, or do what LLVM and NVRTC do more carefully.
    passes = [
        tirx.transform.Apply(_lower_function),
        tirx.transform.Apply(place_in_scratch),
        tirx.transform.FlattenBuffer(),
        tirx.transform.BF16ComputeLegalize(),
        tirx.transform.NarrowDataType(32),
        tirx.transform.StmtSimplify(),
        *_module_passes(),
        tirx.transform.Apply(restore_passed_dtypes),
    ]
    if any(map(_may_alias, mod.functions.values())):
        passes.append(tirx.transform.Apply(lambda func: unrestrict_updates(func, may_alias=True)))
    scheduled = schedule_fallback(tirx.transform.Apply(hide_passed_dtypes)(mod))
    return tvm.transform.Sequential(passes)(scheduled)


def schedule_fallback(mod: IRModule) -> IRModule:
    """Binds each unscheduled GPU function to threads. The result is TVM's to lower."""
    helpers = device_helpers(mod)
    scheduled = {name: _schedule(func, helpers) for name, func in mod.functions.items()}
    with_helpers = add_device_copies(scheduled, helpers)
    return s_tir.transform.ConvertSSA()(IRModule(with_helpers, attrs=mod.attrs))


def _schedule(func: PrimFunc, helpers: set[GlobalVar]) -> PrimFunc:
    target = func.attrs["target"]
    is_for_gpu = _is_gpu_entry(func) and _touches_tensors(func)
    is_serial = all(loop.kind == tirx.ForKind.SERIAL for loop in collect(func.body, tirx.For))
    is_rewritten = is_for_gpu or is_serial or sums_in_16_bits(func.body)
    if syntax.launches_threads(func.body) or not is_rewritten:
        func = func.with_body(count_loops(func.body)).with_attr(_AS_WRITTEN, True)
        return func if _has_native_fp8(target) else remove_narrow_types(func)
    func = to_plain_loops(func)
    aliased = aliased_buffers(func)
    func = func.with_body(inline_temporaries(func.body, aliased))
    if is_for_gpu:
        body = share_large_buffers(bindings_in_registers(func.body, has_halves))
        body = place_buffers(Splitter(aliased, helpers).launch_all(with_movable_bounds(body)))
        check_host_code(body, func.params)
    else:
        body = carry_sums(with_movable_bounds(func.body), aliased)
    body = seq(overlap_checks(func, aliased), widen_offsets(body))
    return remove_narrow_types(func.with_body(body))


def _lower_function(func: PrimFunc) -> PrimFunc:
    """Seal a function's arithmetic, and run TVM's passes on it if its author scheduled it."""
    mod, target = IRModule({"main": func}), func.attrs["target"]
    is_hosted = _is_gpu_entry(func) and not _touches_tensors(func)
    if is_hosted and has_halves(func.body) and not syntax.launches_threads(func.body):
        # No kernel will run, so its 16-bit floats must be those of a CPU.
        hosted = IRModule({"main": _lower_function(func.with_attr("target", target.host))})
        return tirx.transform.BF16ComputeLegalize()(hosted)["main"].with_attr("target", target)
    if _AS_WRITTEN not in func.attrs:
        return seal(s_tir.transform.RewriteUnsafeSelect()(mod)["main"], has_counters=False)
    # TVM finds the operator of a reduction across threads by its pattern, so that comes first.
    first = s_tir.transform.CanonicalizeLoop(), s_tir.transform.LowerCrossThreadReduction()
    mod = tvm.transform.Sequential([*first, *map(tirx.transform.Apply, (seal, _unvectorize))])(mod)
    context, later = tvm.transform.PassContext.current(), [p.info.name for p in _module_passes()]
    options = {"disabled_pass": [*context.disabled_pass, *later], "config": context.config}
    with tvm.transform.PassContext(context.opt_level, **options):
        return tirx.get_tir_pipeline("s_tir")[0](mod)["main"]


def _unvectorize(func: PrimFunc) -> PrimFunc:
    """Make serial each vectorised loop with a scalar, which TVM would have all lanes share."""

    def in_turn(loop: tirx.For) -> tirx.For:
        has_scalar = loop.kind == tirx.ForKind.VECTORIZED and collect(loop, tirx.AllocBuffer)
        return syntax.in_order(loop) if has_scalar else loop

    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.For, in_turn)))


def _module_passes() -> list[tvm.transform.Pass]:
    """The end of TVM's pipeline, which must see all the functions together."""
    return [
        tirx.transform.VerifyMemory(),
        tirx.transform.AnnotateEntryFunc(),
        tirx.transform.SplitHostDevice(),
        tirx.transform.MakePackedAPI(),
        tirx.transform.FP8StorageLegalize(),
        tirx.transform.BF16StorageLegalize(),
    ]


def _may_alias(func: PrimFunc) -> bool:
    """Whether it may reach the same memory under two names."""
    return bool(aliased_buffers(func)) or syntax.passes_pointers(func.body)


def _has_native_fp8(target: Target) -> bool:
    return target.kind.name == "cuda" and have_fp8(get_target_compute_version(target))


def _is_gpu_entry(func: PrimFunc) -> bool:
    """Whether it is for a GPU and is called from the host."""
    target = func.attrs["target"]
    return "gpu" in target.keys and target.host is not None


def _touches_tensors(func: PrimFunc) -> bool:
    """Whether it does more than compute with scalars and call packed functions."""
    own = syntax.defined(func.body) - aliased_buffers(func)
    calls = collect(func.body, Call)
    return not own.issuperset(syntax.accesses(func.body)) or any(
        isinstance(call.op, GlobalVar) and syntax.passes_pointers(call) for call in calls
    )
