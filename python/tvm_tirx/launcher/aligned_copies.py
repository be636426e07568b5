"""Give TMA, and 16-byte accesses, an aligned copy of each tensor whose address they cannot take.

    encode(map, C.data); kernel(map)      C_start = make_stand_in(C) if misaligned(C) else C.data
                                      ->  encode(map, C_start); kernel(map)
                                          if misaligned(C): copy_back(C); release_stand_ins()

Only a launch can tell, and a second kernel for the purpose would double the time of every build.
"""

from collections.abc import Iterator

import tvm_ffi
from tvm import ir, tirx

from ..backend.cuda import op
from ..backend.cuda.hardware import TMA
from ..ir import Code, collect, constant, map_blocks, seq, statements, variables, when
from ..ir.host_queries import Address, Device
from ..tile_ir import tensors
from ..tile_ir.ops import VECTORS, Elementwise, Load, Store, tile_ops
from ..tile_ir.program import mapped_tensors
from ..transform.kernel import DEVICE_ENTRY, plan_of
from ..transform.tensor_runs import vector_tensors


def use_aligned_copies(func: tirx.PrimFunc, program: tirx.PrimFunc) -> tirx.PrimFunc:
    """Rewrite the launcher `func`, which has the parameters of the tile `program` it came from."""
    behind = _parameters_behind(program, func)
    ops, views = list(tile_ops(program.body)), mapped_tensors(program.body)
    outputs = {x for step in ops if isinstance(step, Store) for x in behind[step.tensor]}
    # These need what TMA does, with no map of the launcher's to show it.
    views |= {step.tensor for step in ops if isinstance(step, Load) and step.rows is not None}
    views |= {x.tensor for x in ops if isinstance(x, Store) and x.staged and x.indices}
    allocations = collect(program.body, tirx.AllocBuffer)
    by_vectors = {x.buffer for x in allocations if VECTORS in x.annotations}
    views |= {x.value.source for x in ops if isinstance(x, Elementwise) and x.tile in by_vectors}
    if plan_of(program).threads:
        views |= vector_tensors(program)

    def rewrite(block: tirx.Stmt) -> Code:
        body = statements(block)
        if not any(getattr(stmt, "attr_key", "") == DEVICE_ENTRY for stmt in body):
            return [map_blocks(stmt, rewrite) for stmt in body]
        calls = (stmt.value for stmt in body if isinstance(stmt, tirx.Evaluate))
        needy = variables([x.args[1] for x in calls if op.ENCODE_TENSOR_MAP.same_as(x.op)])
        needy.update(*(behind[view] for view in views))
        mapped = [x for x in func.params if x in needy and tirx.is_buffer_var(x)]
        return _around_launch(body, mapped, outputs) if mapped else block

    return func.with_body(seq(rewrite(func.body)))


def _parameters_behind(
    program: tirx.PrimFunc, func: tirx.PrimFunc
) -> dict[tirx.Buffer, set[tirx.Buffer]]:
    """For each of the program's tensors, the launcher's parameters that it may point into."""
    behind = {own: {x} for own, x in zip(program.params, func.params, strict=True)}
    for stmt in collect(program.body, (tirx.DeclBuffer, tirx.Bind)):
        is_view = isinstance(stmt, tirx.DeclBuffer)
        name, start = (stmt.buffer, stmt.data) if is_view else (stmt.var, stmt.value)
        behind[name] = set().union(*(behind.get(x, ()) for x in _pointed_into(start)))
    return behind


def _pointed_into(pointer: ir.Expr) -> Iterator[ir.Var]:
    """The variables that a pointer starts from. Tensors that only supply an offset are left out."""
    if isinstance(pointer, ir.Var):
        yield pointer
    elif isinstance(pointer, ir.Call) and pointer.args:
        first = pointer.args[0]
        is_element = pointer.op.name.endswith(".address_of")
        yield from _pointed_into(first.source if is_element else first)


def _around_launch(
    body: list[tirx.Stmt], mapped: list[tirx.Buffer], outputs: set[tirx.Buffer]
) -> Iterator[Code]:
    pointers = {tensor: tirx.Var(f"{tensor.name}_start", tensor.data.ty) for tensor in mapped}

    def redirect(call: ir.Call) -> ir.Expr:
        if len(call.args) != 1 or (tensor := call.args[0]) not in pointers:
            return call
        return pointers[tensor] if tvm_ffi.structural_equal(call, tensor.data) else call

    yield [stmt for stmt in body if isinstance(stmt, tirx.AssertStmt)]
    yield [tirx.Bind(pointer, _aligned_start(tensor)) for tensor, pointer in pointers.items()]
    launch = seq(stmt for stmt in body if not isinstance(stmt, tirx.AssertStmt))
    yield tvm_ffi.structural_map(launch, (ir.Call, redirect))
    for tensor in filter(outputs.__contains__, mapped):
        axes = zip(tensor.shape, tensors.strides(tensor), strict=True)
        layout = tensor.dtype.bits, tensor.elem_offset, *(size for axis in axes for size in axis)
        places = Device().call(), tensor.data, pointers[tensor]
        yield when(_is_misaligned(tensor), tirx.call_packed("tvm_tirx.copy_back", *places, *layout))
    any_copied = tirx.any(*map(_is_misaligned, mapped))
    yield when(any_copied, tirx.call_packed("tvm_tirx.release_stand_ins"))


def _is_misaligned(tensor: tirx.Buffer) -> ir.Expr:
    is_off = Address(tensor.data).call() % TMA.alignment(padded=tensor.dtype.bits < 8) != 0
    return tirx.all(is_off, tensors.has_elements(tensor))


def _aligned_start(tensor: tirx.Buffer) -> ir.Expr:
    size_bytes = tirx.ceildiv(tensors.span(tensor) * tensor.dtype.bits, 8)
    make = tirx.call_packed("tvm_tirx.make_stand_in", Device().call(), tensor.data, size_bytes)
    aligned_copy = Address(ir.Call(make.op, make.args, ret_ty="handle")).call()
    start = tirx.if_then_else(_is_misaligned(tensor), aligned_copy, Address(tensor.data).call())
    return tirx.reinterpret(tensor.data.ty, constant(start, "uint64"))
