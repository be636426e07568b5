"""TVM's launcher sets the device at every call, which costs more than asking whether it must."""

import tvm_ffi
from tvm import ir, tirx

from ..ir import calls_by_name


def set_device_if_needed(func: tirx.PrimFunc) -> tirx.PrimFunc:
    def replace(call: ir.Call) -> ir.Expr:
        is_setter = calls_by_name(call, "__tvm_set_device")
        return tirx.call_packed("tvm_tirx.set_device", call.args[2]) if is_setter else call

    if func.attrs["target"].kind.name == "cuda":
        return func
    return func.with_body(tvm_ffi.structural_map(func.body, (ir.Call, replace)))
