"""Keeps irregular indices from the simplifier of TVM's `FlattenBuffer`, which gets them wrong.

    X[(i % 4 + 2) // 4]      ->      X[(i % 4 + 2) // 4 + exact_bitwiseand((i % 4 + 2) // 4, 0)]

It would read that index as `(i + 2) % 4 // 4`. It is right where each division takes a digit of a
sum of counters, and it leaves alone an index in which a counter is passed to a call.
"""

import tvm_ffi
from tvm import ir, tirx

from ..ir import Access, collect, dtype_of, map_accesses, variables
from .sealed import DIVISIONS, sealed


def seal_irregular_indices(func: tirx.PrimFunc) -> tirx.Stmt:
    """The function's body, with a sealed `division & 0` added to each such index."""
    sizes = variables([func.params, [param.ty for param in func.params]])
    offsets = sizes | {bind.var for bind in collect(func.body, tirx.Bind)}

    def is_sum(expr: ir.Expr) -> bool:
        match expr:
            case tirx.Cast():
                return is_sum(expr.value)
            case tirx.Add():
                return is_sum(expr.a) and is_sum(expr.b)
            case tirx.Mul(b=tirx.IntImm() as factor):
                return factor.value > 0 and is_sum(expr.a)
        return isinstance(expr, ir.Var) and expr not in offsets

    def is_digit(expr: ir.Expr) -> bool:
        if isinstance(expr, tirx.Cast):
            return is_digit(expr.value)
        return is_digit(expr.a) if isinstance(expr, DIVISIONS) else is_sum(expr)

    def is_irregular(division: ir.Expr) -> bool:
        return not is_digit(division) and not all(
            var in sizes or tirx.is_buffer_var(var) for var in variables(division)
        )

    def protect(buffer: tirx.Buffer, indices: list[ir.Expr]) -> Access | None:
        irregular = [x for x in collect(indices, DIVISIONS) if is_irregular(x)]
        if not irregular:
            return None
        *outer, last = indices
        dtype = dtype_of(last)
        for division in irregular:
            zero = sealed(tirx.BitwiseAnd, dtype, division.astype(dtype), tirx.const(0, dtype))
            last = tirx.Add(last, zero)
        return buffer, [*outer, last]

    return map_accesses(func.body, protect)


def seal_address_divisions(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Keep TVM from widening an int32 division with its address, which takes four times as long."""

    def narrow(division: tirx.Div | tirx.Mod) -> ir.Expr:
        is_shift = isinstance(division.b, tirx.IntImm) and division.b.value.bit_count() == 1
        if is_shift or dtype_of(division) != "int32":
            return division
        return sealed(type(division), "int32", division.a, division.b)

    def protect(buffer: tirx.Buffer, indices: list[ir.Expr]) -> Access | None:
        if buffer.scope() != "global":
            return None
        return buffer, [tvm_ffi.structural_map(x, ((tirx.Div, tirx.Mod), narrow)) for x in indices]

    return func.with_body(map_accesses(func.body, protect))
