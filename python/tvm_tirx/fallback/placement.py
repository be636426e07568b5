"""Gives each intermediate buffer a home: registers, or scratch memory.

    T = alloc(n)
    kernel: T[i] = X[i] * 2; Y[i] = T[i]      ->      kernel: T = X[i] * 2; Y[i] = T

A buffer that two kernels share, or that is large, stays in global memory.
"""

import math

import tvm_ffi
from tvm import ir, sym, tirx
from tvm.ir import Expr, TensorLoad
from tvm.tirx import AllocBuffer, AttrStmt, Buffer, BufferStore, Stmt

from ..ir import Access, collect, map_accesses, seq, substitute, variables
from . import syntax
from .grid import new_buffer
from .speculation import speculated

_MOST_ELEMENTS_PER_THREAD = 4096


def share_large_buffers(body: Stmt) -> Stmt:
    """Allocates up front what is too large, or too dynamic, for each thread to have its own."""
    body = _with_fixed_shapes(body)
    varying = syntax.defined(body)
    hoisted, moved = [], {}

    def hoist(allocation: AllocBuffer) -> Stmt:
        buffer = allocation.buffer
        if buffer.scope() not in ("global", "local"):  # It is the kernels that choose a memory.
            moved[buffer] = _in_scope(buffer, "global")
        fits = is_small(buffer) and math.prod(map(int, buffer.shape)) <= _MOST_ELEMENTS_PER_THREAD
        if fits or not syntax.is_invariant(buffer.shape, varying):
            return allocation
        if not tvm_ffi.structural_equal(shape := speculated(buffer.shape), list(buffer.shape)):
            moved[buffer] = _in_scope(buffer, "global", shape)
        hoisted.append(allocation)
        return tirx.Evaluate(0)

    body = tvm_ffi.structural_map(body, (AllocBuffer, hoist))
    return substitute(seq(*hoisted, body), moved)


def _with_fixed_shapes(body: Stmt) -> Stmt:
    """Gives a buffer whose shape varies with the loops the largest shape that it takes."""
    varying, analyzer, larger = syntax.defined(body), sym.Analyzer(), {}
    ranges = {x.loop_var: sym.IntervalSet(x.min, x.extent - 1) for x in collect(body, tirx.For)}
    looped = syntax.defined(collect(body, (tirx.For, tirx.While)))
    for buffer in (x.buffer for x in collect(body, AllocBuffer) if x.buffer in looped):
        if syntax.is_invariant(buffer.shape, varying):
            continue
        shape = [analyzer.int_set(extent, ranges).max_value for extent in buffer.shape]
        if not (syntax.is_invariant(shape, varying) and variables(shape) <= variables(body)):
            raise ValueError(
                f"a GPU cannot allocate {buffer.name} in a loop, since its shape {buffer.shape} "
                "has no bound that is known at launch; allocate the largest shape before the loop"
            )
        larger[buffer] = new_buffer(buffer.name, shape, buffer.dtype, buffer.scope())
    return substitute(body, larger)


def with_own_elements(work: Stmt, temporaries: set[Buffer]) -> Stmt:
    """The work of one iteration, with a scalar for each temporary of which it uses one element."""
    varying, scalars = syntax.defined(work), {}
    for buffer, (first, *_) in syntax.accesses(work).items():
        is_one = buffer in temporaries and syntax.only_accesses(work, buffer, first)
        if is_one and syntax.is_invariant(first, varying) and not syntax.passes_pointers(work):
            scalars[buffer] = new_buffer(buffer.name, [1], buffer.dtype, "local")
    work = map_accesses(work, lambda x, _: (scalars[x], [0]) if x in scalars else None)
    return seq(*map(AllocBuffer, scalars.values()), work)


def place_buffers(body: Stmt) -> Stmt:
    """Chooses the scope of each allocation in a body whose kernels have been launched."""
    kernels = [x for x in collect(body, AttrStmt) if x.attr_key == "thread_extent"]
    private = syntax.defined(kernels)
    used = variables([kernels, collect(body, (tirx.DeclBuffer, tirx.Bind))])
    moved = {}
    for buffer in (allocation.buffer for allocation in collect(body, AllocBuffer)):
        if buffer in private and buffer.scope() == "global":
            moved[buffer] = _in_scope(buffer, "local")
        elif buffer in used - private and buffer.scope() != "global":
            moved[buffer] = _in_scope(buffer, "global")
    mentioned = variables(collect(body, (TensorLoad, BufferStore, ir.Call)))

    def if_needed(allocation: AllocBuffer) -> Stmt:
        return allocation if allocation.buffer in mentioned else tirx.Evaluate(0)

    return substitute(tvm_ffi.structural_map(body, (AllocBuffer, if_needed)), moved)


def widen_offsets(body: Stmt) -> Stmt:
    """Indexes in int64 any buffer that may hold 2^31 elements or more."""

    def widen(buffer: Buffer, indices: list[Expr]) -> Access | None:
        return None if is_small(buffer) else (buffer, [x.astype("int64") for x in indices])

    return map_accesses(body, widen)


def is_small(buffer: Buffer) -> bool:
    """Whether it is compact, of a static size, and within reach of an int32 offset."""
    static = all(isinstance(size, tirx.IntImm) for size in buffer.shape)
    return static and not buffer.strides and math.prod(map(int, buffer.shape)) < 2**31


def _in_scope(buffer: Buffer, scope: str, shape: list[Expr] | None = None) -> Buffer:
    return tirx.decl_buffer(
        shape or buffer.shape,
        buffer.dtype,
        buffer.name,
        strides=buffer.strides,
        scope=scope,
        layout=None,
    )
