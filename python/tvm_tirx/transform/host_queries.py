"""What a launcher asks at run time, and can spell only once TVM has unpacked its arguments."""

import tvm_ffi
from tvm import ir, tirx

from ..ir import Operation, as_operation, collect


class SmCount(Operation):
    """The SMs of the device that holds the arguments."""

    result_dtype = "int32"


class Address(Operation):
    """A pointer as a number. TVM's storage legalisation would fail on the cast itself."""

    result_dtype = "int64"
    pointer: ir.Expr


def lower_host_queries(func: tirx.PrimFunc) -> tirx.PrimFunc:
    def answer(call: ir.Call) -> ir.Expr:
        match query := as_operation(call):
            case SmCount():
                attributes = collect(func.body, tirx.AttrStmt)
                device = next(s.value for s in attributes if s.attr_key == "device_id")
                return tirx.call_packed("tvm_tirx.sm_count", device)
            case Address():
                return tirx.reinterpret("uint64", query.pointer).astype("int64")
        return call

    return func.with_body(tvm_ffi.structural_map(func.body, (ir.Call, answer)))
