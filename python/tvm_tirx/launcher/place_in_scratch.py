"""Puts the tensors that a launcher allocates for its kernels in scratch memory.

    T = alloc_buffer(...)          scratch = acquire_scratch(size)
    first(X, T)                    T = decl_buffer(..., data=scratch)
    second(T, Y)                   first(X, T); second(T, Y); release_scratch()

TVM would take them from its workspace, which streams share and which no CUDA graph can own.
"""

from collections.abc import Iterator

import tvm_ffi
from tvm import ir, tirx

from ..ir import Code, collect, constant, map_blocks, op_name, seq, statements, variables
from ..ir.host_queries import Scratch, region, release_scratch
from ..tile_ir.tensors import span

_ALIGNMENT_BYTES = 128
_CPU = {"device_type": tvm_ffi.DLDeviceType.kDLCPU.value, "device_id": 0}
_KERNEL_MARKS = ("thread_extent", "device_scope", "tirx.device_entry")


def place_in_scratch(func: tirx.PrimFunc) -> tirx.PrimFunc:
    target = func.attrs["target"]
    allocated = {stmt.buffer for stmt in collect(func.body, tirx.AllocBuffer)}
    if target.kind.name != "cuda" or target.host is None or not allocated:
        return func
    kernels = list(filter(_is_kernel, collect(func.body, tirx.AttrStmt)))
    on_host = allocated & _accessed_by_host(func.body)
    for buffer in on_host & variables(kernels):
        raise ValueError(
            f"both the host and a kernel use {buffer.name}, and they share no memory; "
            "give the host's calls only the function's scalars and its loop counters"
        )
    tensors = {buffer for buffer in allocated - on_host if buffer.scope() == "global"}
    body = seq(_place(statements(func.body), tensors)) if tensors else func.body
    # TVM allocates what is left, such as a counter of the host's, on the device that these name.
    for key, value in _CPU.items() if on_host else ():
        body = tirx.AttrStmt(0, key, constant(value), body)
    return func.with_body(body)


def _accessed_by_host(body: tirx.Stmt) -> set[tirx.Buffer]:
    """The buffers with a load or a store outside any kernel. To take an address is neither."""
    found = set()

    def visit(node: tirx.Stmt | ir.Expr) -> tvm_ffi.WalkResult:
        if _is_kernel(node) or op_name(node) == "tirx.address_of":
            return tvm_ffi.WalkResult.SKIP
        if isinstance(node, ir.TensorLoad | tirx.BufferStore):
            found.add(node.source if isinstance(node, ir.TensorLoad) else node.buffer)
        return tvm_ffi.WalkResult.ADVANCE

    kinds = tirx.AttrStmt, ir.Call, ir.TensorLoad, tirx.BufferStore
    tvm_ffi.structural_walk(body, (kinds, visit), order="pre")
    return found


def _place(block: list[tirx.Stmt], tensors: set[tirx.Buffer]) -> Iterator[Code]:
    for at, stmt in enumerate(block):
        if _allocates(stmt, tensors):
            yield _in_one_region(block[at:], tensors)
            return
        is_kernel = _is_kernel(stmt)
        yield stmt if is_kernel else map_blocks(stmt, lambda x: _place(statements(x), tensors))


def _in_one_region(block: list[tirx.Stmt], tensors: set[tirx.Buffer]) -> Iterator[Code]:
    """Allocate at once the tensors whose sizes are known at the block's start. The others nest."""
    later = {stmt.var for stmt in block if isinstance(stmt, tirx.Bind)}
    allocations = (stmt for stmt in block if _allocates(stmt, tensors))
    ours = [stmt for stmt in allocations if later.isdisjoint(variables(stmt.buffer.ty))]
    rest = [stmt for stmt in block if stmt not in ours]
    scratch, size, views = region("scratch"), constant(0, "int64"), []
    for slot in _slots([stmt.buffer for stmt in ours], rest):
        start, end = (tirx.Var(name, "int64") for name in ("start", "end"))
        needed = constant(0, "int64")
        for tensor in slot:
            address = tirx.reinterpret(tensor.data.ty, tirx.handle_add_byte_offset(scratch, start))
            views.append(tirx.DeclBuffer(tensor, data=address))
            needed = tirx.max(needed, span(tensor) * max(tensor.dtype.bits * tensor.dtype.lanes, 8))
        padded = tirx.ceildiv(needed, 8 * _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
        yield tirx.Bind(start, size), tirx.Bind(end, start + padded)
        size = end
    yield tirx.Bind(scratch, Scratch(size).call()), views
    yield _place(rest, tensors), release_scratch()


def _slots(tensors: list[tirx.Buffer], block: list[tirx.Stmt]) -> list[list[tirx.Buffer]]:
    """Group the tensors so that those of one slot are never live together."""
    lives: dict[tirx.Buffer, tuple[int, int]] = {}
    for at, stmt in enumerate(block):
        is_view = isinstance(stmt, tirx.DeclBuffer | tirx.Bind)  # which keeps it to the end
        for tensor in variables(stmt).intersection(tensors):
            first, last = lives.get(tensor, (at, at))
            lives[tensor] = first, len(block) if is_view else max(last, at)
    slots: list[list[tirx.Buffer]] = []
    for tensor in sorted(filter(lives.__contains__, tensors), key=lives.__getitem__):
        if free := [slot for slot in slots if lives[slot[-1]][1] < lives[tensor][0]]:
            free[0].append(tensor)
        else:
            slots.append([tensor])
    return slots


def _allocates(stmt: tirx.Stmt, tensors: set[tirx.Buffer]) -> bool:
    return isinstance(stmt, tirx.AllocBuffer) and stmt.buffer in tensors


def _is_kernel(stmt: tirx.Stmt) -> bool:
    return isinstance(stmt, tirx.AttrStmt) and stmt.attr_key in _KERNEL_MARKS
