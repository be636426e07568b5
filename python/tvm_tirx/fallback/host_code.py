"""Refuses a GPU function whose host or kernels are left with work that only the other can do."""

import tvm_ffi
from tvm import ir, tirx

from ..ir import collect, dtype_of, op_name
from . import syntax


def check_host_code(body: tirx.Stmt, params: list[ir.Var]) -> None:
    """`body` has launched its kernels."""
    kernels = [x for x in collect(body, tirx.AttrStmt) if x.attr_key == "thread_extent"]
    returned = [x.value for x in collect(kernels, tirx.Return)]
    if any(not (isinstance(x, tirx.IntImm) and x.value == 0) for x in returned):
        raise ValueError(
            "the returned value needs a kernel, since it reads a tensor or has 16-bit floats, but "
            "a kernel returns nothing; store it to a tensor"
        )

    def without_kernel(stmt: tirx.AttrStmt) -> tirx.Stmt:
        return tirx.Evaluate(0) if stmt.attr_key == "thread_extent" else stmt

    def without_element(call: ir.Call) -> ir.Expr:
        is_address = op_name(call) == "tirx.address_of"
        return ir.Var("address", call.ty) if is_address else call

    host = tvm_ffi.structural_map(
        body, [(tirx.AttrStmt, without_kernel), (ir.Call, without_element)]
    )
    for tensor in syntax.accesses(host).keys() & set(params):
        raise ValueError(
            f"the host would touch {tensor.name}, which is on the GPU, in a statement that calls "
            "a host function; make the call's arguments, loops and conditions of scalars alone"
        )
    values = [x for x in collect(host, ir.Expr) if not isinstance(x, tirx.FloatImm)]
    if "bfloat16" in (dtype_of(x) for x in values if not tirx.is_buffer_var(x)):
        raise ValueError(
            "the host would compute in bfloat16, in a statement that calls a host function; "
            "use float32 there"
        )
