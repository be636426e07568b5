"""Keeps the dtype of a tensor that is passed to a packed function.

TVM gives it as a zero of that dtype, which the passes for narrow floats would retype as float32.

    tvm_stack_make_array(A.data, shape, 0, 2, bfloat16(0), 0)    <->    (..., "bfloat16", 0)
"""

from collections.abc import Callable

import tvm_ffi
from tvm import ir, tirx

from ..ir import dtype_of, op_name

_ZERO = 4  # its place among the arguments


def hide_passed_dtypes(func: tirx.PrimFunc) -> tirx.PrimFunc:
    return _with_zeros(func, lambda zero: ir.StringImm(dtype_of(zero)))


def restore_passed_dtypes(func: tirx.PrimFunc) -> tirx.PrimFunc:
    return _with_zeros(func, lambda name: tirx.const(0, name.value))


def _with_zeros(func: tirx.PrimFunc, edit: Callable[[ir.Expr], ir.Expr]) -> tirx.PrimFunc:
    def array(call: ir.Call) -> ir.Expr:
        if op_name(call) != "tirx.tvm_stack_make_array":
            return call
        arguments = [edit(x) if n == _ZERO else x for n, x in enumerate(call.args)]
        return ir.Call(call.op, arguments, ret_ty=call.ty)

    return func.with_body(tvm_ffi.structural_map(func.body, (ir.Call, array)))
