"""Gives each intermediate buffer a home once the kernels are known: a register, or workspace."""

import math

import tvm_ffi
from tvm import tirx
from tvm.ir import Expr, TensorLoad
from tvm.tirx import AllocBuffer, AttrStmt, Buffer, BufferStore, Stmt

from tvm_tirx.ir.rewrite import collect, substitute, variables
from tvm_tirx.stock import syntax

_MOST_ELEMENTS_PER_THREAD = 4096


def share_large_buffers(body: Stmt) -> Stmt:
    """Allocates up front what is too large, or too dynamic, for each thread to have its own."""
    varying = syntax.defined(body)
    hoisted = []

    def hoist(allocation: AllocBuffer) -> Stmt:
        buffer = allocation.buffer
        fits = is_small(buffer) and math.prod(map(int, buffer.shape)) <= _MOST_ELEMENTS_PER_THREAD
        if fits or not syntax.is_invariant(buffer.shape, varying):
            return allocation
        hoisted.append(allocation)
        return tirx.Evaluate(0)

    body = tvm_ffi.structural_map(body, (AllocBuffer, hoist))
    return syntax.sequence([*hoisted, body])


def place_buffers(body: Stmt, aliased: set[Buffer]) -> Stmt:
    """Chooses the scope of each allocation in a body whose kernels have been launched."""
    kernels = _kernels(body)
    private = syntax.defined(kernels)
    for allocation in collect(body, AllocBuffer):
        buffer = allocation.buffer
        if buffer in private:
            body = _rescope(body, buffer, "local")
        elif buffer not in aliased and _is_one_element_per_thread(body, buffer):
            body = _move_to_register(body, buffer)
        elif buffer in variables(kernels):
            body = _rescope(body, buffer, "global")
    return body


def widen_offsets(body: Stmt) -> Stmt:
    """Indexes in int64 any buffer that may hold 2^31 elements or more."""

    def wide(buffer: Buffer, indices: list[Expr]) -> list[Expr]:
        return indices if is_small(buffer) else [index.astype("int64") for index in indices]

    def load(old: TensorLoad) -> Expr:
        return tirx.BufferLoad(old.source, wide(old.source, old.indices))

    def store(old: BufferStore) -> Stmt:
        return BufferStore(old.buffer, old.value, wide(old.buffer, old.indices))

    return tvm_ffi.structural_map(body, [(TensorLoad, load), (BufferStore, store)])


def is_small(buffer: Buffer) -> bool:
    """Whether it is compact, of a static size, and within reach of an int32 offset."""
    static = all(isinstance(size, tirx.IntImm) for size in buffer.shape)
    return static and not buffer.strides and math.prod(map(int, buffer.shape)) < 2**31


def _kernels(body: Stmt) -> list[AttrStmt]:
    return [
        attribute
        for attribute in collect(body, AttrStmt)
        if attribute.attr_key == "thread_extent" and attribute.node.thread_tag == "threadIdx.x"
    ]


def _is_one_element_per_thread(body: Stmt, buffer: Buffer) -> bool:
    """Whether one launch alone uses the buffer, and each thread only an element of its own."""
    users = [kernel for kernel in _kernels(body) if buffer in variables(kernel)]
    if len(users) != 1 or syntax.passes_pointers(body):
        return False
    if any(users[0] in _kernels(loop) for loop in collect(body, tirx.For)):
        return False
    work = users[0].body.then_case
    coordinates = {stmt.var for stmt in tirx.stmt_list(work) if isinstance(stmt, tirx.Bind)}
    first, *others = [indices for used, indices in syntax.accesses(body) if used.same_as(buffer)]
    return syntax.is_invariant(first, syntax.defined(work) - coordinates) and all(
        tvm_ffi.structural_equal(first, other) for other in others
    )


def _move_to_register(body: Stmt, buffer: Buffer) -> Stmt:
    scalar = tirx.decl_buffer((1,), buffer.dtype, buffer.name, scope="local", layout=None)

    def load(old: TensorLoad) -> Expr:
        return tirx.BufferLoad(scalar, [0]) if old.source.same_as(buffer) else old

    def store(old: BufferStore) -> Stmt:
        return BufferStore(scalar, old.value, [0]) if old.buffer.same_as(buffer) else old

    def declare(old: AttrStmt) -> Stmt:
        if old not in _kernels(old) or scalar not in variables(old):
            return old
        work = syntax.sequence([AllocBuffer(scalar), old.body.then_case])
        guarded = tirx.IfThenElse(old.body.condition, work, None)
        return AttrStmt(old.node, old.attr_key, old.value, guarded)

    def drop(old: AllocBuffer) -> Stmt:
        return tirx.Evaluate(0) if old.buffer.same_as(buffer) else old

    return tvm_ffi.structural_map(
        body, [(TensorLoad, load), (BufferStore, store), (AttrStmt, declare), (AllocBuffer, drop)]
    )


def _rescope(body: Stmt, buffer: Buffer, scope: str) -> Stmt:
    if buffer.scope() == scope:
        return body
    moved = tirx.decl_buffer(
        buffer.shape, buffer.dtype, buffer.name, strides=buffer.strides, scope=scope, layout=None
    )
    return substitute(body, {buffer: moved})
