"""Brings loops to the forms that passes and code generators expect."""

import tvm_ffi
from tvm import ir, tirx

from .build import constant, seq
from .rewrite import dtype_of, statements, substitute, variables


def counted(loop: tirx.For, dtype: str) -> tirx.Stmt:
    """The loop with a counter of `dtype`, after bindings of its range, which Python reads once."""
    own = dtype_of(loop.loop_var)
    first, step, index = tirx.Var("first", own), tirx.Var("step", own), loop.loop_var.name
    trips, index = tirx.Var("trips", dtype), tirx.Var(index, dtype)
    given = constant(1 if loop.step is None else loop.step, own)
    value = index.astype(own) * (given if isinstance(given, tirx.IntImm) else step)
    if not (isinstance(loop.min, tirx.IntImm) and loop.min.value == 0):
        value = first + value
    body = substitute(loop.body, {loop.loop_var: value})
    return seq(
        tirx.Bind(first, loop.min),
        tirx.Bind(step, given),
        tirx.Bind(trips, _trip_count(loop.extent, given).astype(dtype)),
        tirx.For(index, constant(0, dtype), trips, loop.kind, body, None, loop.annotations),
    )


def allocate_before_whiles(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Move allocations out of `while` loops. On a CPU, TVM would free them after the loop."""

    def hoist(loop: tirx.While) -> tirx.Stmt:
        body = statements(loop.body)
        bound = {stmt.var for stmt in body if isinstance(stmt, tirx.Bind)}
        made = (stmt for stmt in body if isinstance(stmt, tirx.AllocBuffer))
        moved = [stmt for stmt in made if bound.isdisjoint(variables(stmt.buffer.ty))]
        rest = seq(stmt for stmt in body if stmt not in moved)
        return seq(moved, tirx.While(loop.condition, rest)) if moved else loop

    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.While, hoist)))


def _trip_count(extent: ir.Expr, step: ir.Expr) -> ir.Expr:
    """The number of iterations. It may be negative for an empty loop, and is 0 for step 0."""
    if isinstance(step, tirx.IntImm) and step.value:
        size = abs(step.value)
        return ((extent if step.value > 0 else 0 - extent) + (size - 1)) // size
    zero, span = constant(0, dtype_of(extent)), tirx.Select(step < 0, 0 - extent, extent)
    trips = tirx.truncdiv(span - 1, tirx.max(tirx.abs(step), 1)) + 1
    return tirx.Select(tirx.all(step != 0, span > 0), trips, zero)
