"""Schedules plain functions as far as they need, and sends them down TVM's block pipeline."""

import tvm_ffi
from tvm import s_tir, tirx
from tvm.ir import Call, Expr, GlobalVar, IRModule, Op
from tvm.support.nvcc import get_target_compute_version, have_fp8
from tvm.target import Target
from tvm.tirx import PrimFunc

from tvm_tirx.ir.rewrite import collect
from tvm_tirx.stock import syntax
from tvm_tirx.stock.dlight import schedule_with_dlight
from tvm_tirx.stock.helpers import add_device_copies, device_helpers
from tvm_tirx.stock.kernels import Splitter
from tvm_tirx.stock.loops import aliased_buffers, to_plain_loops
from tvm_tirx.stock.narrow_types import remove_narrow_types
from tvm_tirx.stock.placement import place_buffers, share_large_buffers, widen_offsets
from tvm_tirx.stock.sums import carry_sums


def is_explicit_tirx(func: PrimFunc) -> bool:
    """Whether it is a hand-written kernel, which belongs in the `tirx` pipeline."""
    attributes = collect(func.body, tirx.AttrStmt)
    return any(attribute.attr_key == "tirx.device_entry" for attribute in attributes)


def lower_stock(mod: IRModule) -> IRModule:
    """Lowers functions with bound targets to the stage before the host and device finalizers."""
    block_pipeline, _, _ = tirx.get_tir_pipeline("s_tir")
    lowered = block_pipeline(schedule_stock(mod))
    if any(map(_may_alias, mod.functions.values())):
        # TVM marks every pointer of every kernel `__restrict__`.
        return tirx.transform.Apply(lambda func: func.without_attr("tirx.noalias"))(lowered)
    return lowered


def schedule_stock(mod: IRModule) -> IRModule:
    """Binds each unscheduled GPU function to threads. The result is TVM's to lower."""
    helpers = device_helpers(mod)
    scheduled = {name: _schedule(func, helpers) for name, func in mod.functions.items()}
    with_helpers = add_device_copies(scheduled, helpers)
    return s_tir.transform.ConvertSSA()(IRModule(with_helpers, attrs=mod.attrs))


def _schedule(func: PrimFunc, helpers: set[GlobalVar]) -> PrimFunc:
    target = func.attrs["target"]
    if syntax.launches_threads(func.body):
        return func if _has_native_fp8(target) else remove_narrow_types(func)
    if "gpu" in target.keys and target.host is not None and _touches_tensors(func):
        func = schedule_with_dlight(func) or _bind_plainly(func, helpers)
    elif all(loop.kind == tirx.ForKind.SERIAL for loop in collect(func.body, tirx.For)):
        func = to_plain_loops(func)
        func = func.with_body(carry_sums(func.body, aliased_buffers(func)))
    return _with_fp32_maths(remove_narrow_types(func))


def _bind_plainly(func: PrimFunc, helpers: set[GlobalVar]) -> PrimFunc:
    func = to_plain_loops(func)
    aliased = aliased_buffers(func)
    body = Splitter(aliased, helpers).launch_all(share_large_buffers(func.body))
    body = carry_sums(place_buffers(body, aliased), aliased)
    return func.with_body(widen_offsets(body))


def _may_alias(func: PrimFunc) -> bool:
    """Whether it may reach the same memory under two names."""
    return bool(aliased_buffers(func)) or syntax.passes_pointers(func.body)


def _has_native_fp8(target: Target) -> bool:
    return target.kind.name == "cuda" and have_fp8(get_target_compute_version(target))


def _touches_tensors(func: PrimFunc) -> bool:
    """False for a function that only computes with scalars and calls packed functions."""
    own = syntax.defined(func.body) - aliased_buffers(func)
    calls = collect(func.body, Call)
    return any(buffer not in own for buffer, _ in syntax.accesses(func.body)) or any(
        isinstance(call.op, GlobalVar) and syntax.passes_pointers(call) for call in calls
    )


def _with_fp32_maths(func: PrimFunc) -> PrimFunc:
    """CUDA lacks most maths functions in 16 bits, and approximates the rest."""

    def widen(call: Call) -> Expr:
        dtypes = {syntax.dtype_of(expr) for expr in (call, *call.args)}
        if not isinstance(call.op, Op) or dtypes not in ({"float16"}, {"bfloat16"}):
            return call
        args = [arg.astype("float32") for arg in call.args]
        return Call(call.op, args, ret_ty="float32").astype(dtypes.pop())

    return func.with_body(tvm_ffi.structural_map(func.body, (Call, widen)))
