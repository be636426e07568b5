"""Point each load that asks for a repack at a copy of its tensor, in scratch memory.

                                                 copy = scratch(...); repack(A, copy)
    for m, n in parallel(...):           ->      for m, n in parallel(...):
        a = load(A, ..., copy="repack")              a = load(copy, ..., copy="tma")

`launcher/repack.py` writes the kernel that fills the copies.
"""

from dataclasses import replace
from functools import cache

from tvm import ir, tirx

from ...ir import Code, constant, simplify, statements, substitute
from ...ir.host_queries import Scratch, region
from ...ir.rewrite import operations
from ...tile_ir.ops import Load, TileOp
from ...tile_ir.program import Program, map_ops
from ...tile_ir.repack import REPACK, Repack, repacked
from ...tile_ir.tensors import LINE_BYTES


def repack_operands(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """It also finds memory for the repacks that `split_float32` has asked for."""
    program = Program.of(func)
    repacks = operations(program.views, Repack)
    views = [stmt for stmt in program.views if not operations(stmt, Repack)]

    @cache
    def copy_of(tensor: tirx.Buffer) -> tirx.Buffer:
        repacks.append(Repack(tensor, (copy := repacked(tensor),)))
        return copy

    def redirect(op: TileOp) -> Code:
        if isinstance(op, Load) and op.copy == REPACK:
            return replace(op, tensor=copy_of(op.tensor), copy="tma")
        return op

    body = map_ops(program.body, redirect)
    if not repacks:
        return func
    memory, placed = _in_one_region([copy for repack in repacks for copy in repack.copies])
    program = replace(program, views=statements([views, memory, repacks]), body=body)
    return substitute(program.to_func(), placed)


def _in_one_region(copies: list[tirx.Buffer]) -> tuple[Code, dict[tirx.Buffer, tirx.Buffer]]:
    """Declarations, and each copy with its offset in the region."""
    memory, size, placed = region("repacked"), constant(0, "int64"), {}
    for copy in copies:
        place = {"strides": copy.strides, "elem_offset": simplify(size // (copy.dtype.bits // 8))}
        placed[copy] = tirx.decl_buffer(copy.shape, copy.dtype, copy.name, layout=None, **place)
        size = simplify(size + _size_bytes(copy))
    views = [tirx.DeclBuffer(x, data=tirx.reinterpret(x.data.ty, memory)) for x in placed.values()]
    return (tirx.Bind(memory, Scratch(size).call()), views), placed


def _size_bytes(copy: tirx.Buffer) -> ir.Expr:
    size = copy.shape[0] * copy.strides[0] * (copy.dtype.bits // 8)
    return tirx.ceildiv(size, LINE_BYTES) * LINE_BYTES
