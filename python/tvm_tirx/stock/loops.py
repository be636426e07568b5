"""Rewrites a function, in any spelling, as plain serial loops from zero."""

from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.ir import IRModule, TensorLoad, Var
from tvm.tirx import AllocBuffer, Bind, Buffer, BufferStore, For, PrimFunc, Stmt

from tvm_tirx.ir.rewrite import collect, substitute, variables
from tvm_tirx.stock import syntax


def to_plain_loops(func: PrimFunc) -> PrimFunc:
    passes = [
        s_tir.transform.CanonicalizeLoop(),
        s_tir.transform.LowerInitBlock(),
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.LowerMatchBuffer(),
        s_tir.transform.LowerOpaqueBlock(),
    ]
    func = tvm.transform.Sequential(passes)(IRModule({"main": func}))["main"]
    body = _sink_scalars(_inline_bindings(func.body))
    return func.with_body(
        tvm_ffi.structural_map(body, (For, lambda loop: syntax.wrap([loop], loop.body)))
    )


def aliased_buffers(func: PrimFunc) -> set[Buffer]:
    """The views that a function declares, and the buffers that they may look into."""
    views = collect(func.body, tirx.DeclBuffer)
    sources = {var for view in views for var in collect(view.data, Var)}
    if not all(tirx.is_buffer_var(var) or var in func.params for var in sources):
        sources = variables(func.body)
    return {view.buffer for view in views} | set(filter(tirx.is_buffer_var, sources))


def _inline_bindings(body: Stmt) -> Stmt:
    """Puts values that cannot change in the place of their names, so that indices can be read."""
    values: dict[Var, Any] = {}
    changing = syntax.written(body)
    if syntax.passes_pointers(body):
        changing |= {buffer for buffer, _ in syntax.accesses(body)}

    def inline(binding: Bind) -> Stmt:
        sources = {load.source for load in collect(binding.value, TensorLoad)}
        if collect(binding.value, tvm.ir.Call) or not changing.isdisjoint(sources):
            return binding
        values[binding.var] = binding.value
        return tirx.Evaluate(0)

    # Buffer types may mention a bound name, so those that shape a buffer stay.
    shaping = {var for buffer, _ in syntax.accesses(body) for var in _shape_vars(buffer)}
    return tvm_ffi.structural_map(
        body,
        [
            (Bind, lambda binding: binding if binding.var in shaping else inline(binding)),
            (Var, lambda var: values.get(var, var)),
            (tirx.SeqStmt, lambda stmts: syntax.sequence(stmts.seq)),
        ],
    )


def _shape_vars(buffer: Buffer) -> list[Var]:
    return collect([buffer.shape, buffer.strides, buffer.elem_offset], Var)


def _sink_scalars(body: Stmt) -> Stmt:
    """Gives each iteration its own copy of a scalar that is declared once and reset each time."""
    if syntax.passes_pointers(body):
        return body
    for allocation in collect(body, AllocBuffer):
        scalar = allocation.buffer
        if all(isinstance(size, tirx.IntImm) and size.value == 1 for size in scalar.shape):
            sunk = _sink(body, scalar)
            if not any(load.source.same_as(scalar) for load in collect(sunk, TensorLoad)):
                body = _drop(sunk, scalar)
    return body


def _sink(body: Stmt, scalar: Buffer) -> Stmt:
    def privatise(loop: For) -> Stmt:
        if not _starts_by_setting(loop.body, scalar):
            return loop
        own = tirx.decl_buffer(scalar.shape, scalar.dtype, scalar.name, scope="local", layout=None)
        work = [AllocBuffer(own), substitute(loop.body, {scalar: own})]
        return syntax.wrap([loop], syntax.sequence(work))

    return tvm_ffi.structural_map(body, (For, privatise))


def _starts_by_setting(body: Stmt, scalar: Buffer) -> bool:
    first = next((stmt for stmt in tirx.stmt_list(body) if scalar in variables(stmt)), None)
    return isinstance(first, BufferStore) and scalar not in variables([first.value, first.indices])


def _drop(body: Stmt, unread: Buffer) -> Stmt:
    def drop(stmt: AllocBuffer | BufferStore) -> Stmt:
        return tirx.Evaluate(0) if stmt.buffer.same_as(unread) else stmt

    return tvm_ffi.structural_map(body, ((AllocBuffer, BufferStore), drop))
