"""Fold the launcher, which the simulator cannot run, down to the one kernel that it picks."""

from collections.abc import Iterator

import numpy as np
import tvm_ffi
from tvm import ir, tirx

from ..backend.cuda import op
from ..ir import Code, as_operation, constant, seq, simplify, statements, substitute
from ..ir.host_queries import (
    Counters,
    MaxCluster,
    Once,
    Scratch,
    SmCount,
    StreamingClusters,
    lower_host_queries,
)
from .arguments import aligned


def for_one_launch(func: tirx.PrimFunc, sizes: dict[ir.Var, ir.Expr], sms: int) -> tirx.PrimFunc:
    """Fold the launcher, given a constant in `sizes` for each symbolic size and scalar."""

    def count(call: ir.Call) -> ir.Expr:
        match as_operation(call):
            case SmCount():
                return constant(sms)
            case MaxCluster():  # The simulator runs a cluster of any size.
                return constant(2**16)
        return call

    tensors = [param for param in func.params if param not in sizes]
    body = tvm_ffi.structural_map(func.body, (ir.Call, count))
    func = substitute(tirx.PrimFunc(tensors, body, attrs=func.attrs), sizes)
    return func.with_body(seq(_fold(func.body)))


def bind_scratch(
    kernel: tirx.PrimFunc, arrays: dict[str, np.ndarray]
) -> tuple[tirx.PrimFunc, dict[str, np.ndarray]]:
    """Make each region of a folded launcher one more array, as the simulator has no allocator."""
    regions, rest = {}, []
    for stmt in statements(kernel.body):
        match as_operation(stmt.value) if isinstance(stmt, tirx.Bind) else None:
            case Scratch(size_bytes=size):
                regions[stmt.var] = np.full(max(simplify(size).value, 1), 0xFF, np.uint8)
            case Counters(count=count):
                regions[stmt.var] = np.zeros(max(simplify(count).value, 1), np.uint32)
            case _:
                rest.append(stmt)
    tensors = {
        var: tirx.decl_buffer(memory.shape, memory.dtype.name, f"tvm_tirx_{var.name}")
        for var, memory in regions.items()
    }
    body = seq(rest[: len(rest) - len(regions)])  # The last ones free them.
    body = substitute(body, {var: tensor.data for var, tensor in tensors.items()})
    kernel = tirx.PrimFunc([*kernel.params, *tensors.values()], body, attrs=kernel.attrs)
    added = {tensors[var].name: aligned(memory) for var, memory in regions.items()}
    return lower_host_queries(kernel), arrays | added


def launches(func: tirx.PrimFunc) -> Iterator[tirx.PrimFunc]:
    """A function for each kernel of a folded launcher: any repack, and then the main one."""
    host: list[tirx.Stmt] = []
    for stmt in statements(func.body):
        if isinstance(stmt, tirx.AttrStmt):
            yield func.with_body(seq(host, stmt))
        else:
            host.append(stmt)


def _fold(block: tirx.Stmt) -> Iterator[Code]:
    values: dict[ir.Var, ir.Expr] = {}
    for stmt in statements(block):
        stmt = substitute(stmt, values)
        match stmt:
            case tirx.Bind() if ir.is_prim_expr(stmt.value):
                values[stmt.var] = _value_of(stmt.value)
            case tirx.IfThenElse():
                taken = stmt.then_case if simplify(stmt.condition) else stmt.else_case
                yield _fold(seq(taken))
            case tirx.AssertStmt():
                # What depends on an address is left to the simulator's own checks.
                holds = simplify(stmt.condition)
                if isinstance(holds, tirx.IntImm) and not holds.value:
                    raise ValueError("".join(part.value for part in stmt.message_parts))
            case tirx.Evaluate(value=ir.Call() as call):
                arguments = [simplify(a) if ir.is_prim_expr(a) else a for a in call.args]
                yield _never_empty(ir.Call(call.op, arguments, call.attrs, ret_ty=call.ty))
            case _:
                yield stmt


def _value_of(value: ir.Expr) -> ir.Expr:
    if isinstance(query := as_operation(value), StreamingClusters):
        ask = tvm_ffi.get_global_func(query.op_name)
        return constant(ask(*(simplify(x).value for x in value.args)))
    return simplify(once.value if isinstance(once := as_operation(value), Once) else value)


def _never_empty(call: ir.Call) -> ir.Call:
    """Give an empty tensor a map of one element. No kernel uses it, but NumSim checks it."""
    if not isinstance(call.attrs, op.TensorMapEncodeTiledAttr):
        return call
    operands = op.operands_of(call)
    if all(extent.value for extent in operands["dims"]):
        return call
    operands.update(dims=[1] * call.attrs.rank, strides=[32] * (call.attrs.rank - 1))
    return op.encode_tensor_map(call.attrs, **operands)
