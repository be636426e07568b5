"""Lowers a tile program to plain serial loops, which give its meaning and run on a CPU.

a = tile.load(A, [m, 0], (64, 32))   ->   for i, j in grid(64, 32):
                                              a[i, j] = A[m + i, j] if inside(A) else 0
"""

import operator
from collections.abc import Callable

import tvm_ffi
from tvm import ir, tirx

from ..arithmetic.number_formats import HALVES
from ..ir.build import Code, constant, divide, seq, serial, shared, when
from ..ir.operation import as_operation
from ..ir.rewrite import collect, dtype_of, map_operations, op_name, substitute
from ..ir.scalars import in_a_register
from ..tile.dtypes import cast, computed_in, zero_bits
from ..tile_ir import ops
from ..tile_ir.copies import at_element, indices_of, is_inside, loaded_value
from ..tile_ir.tensors import element_offset
from ..transform.legalise.promote_sums import scale_value
from ..transform.normalise import in_ones, with_saturated_origins
from ..transform.remove_jumps import remove_jumps
from . import syntax

_LEAST_NORMAL_POWER = -126.0
_COMBINE: dict[str, Callable[[ir.Expr, ir.Expr], ir.Expr]] = {
    "add": operator.add,
    "sum": operator.add,
    "min": tirx.Min,
    "max": tirx.Max,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}


def tiles_to_loops(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Lower each tile operation. Tiles go on the heap, since they may not fit the stack."""
    tiles = [stmt.buffer for stmt in collect(func.body, tirx.AllocBuffer)]
    arrays = {
        tile: tirx.decl_buffer(tile.shape, tile.dtype, tile.name, layout=None)
        for tile in filter(ops.is_tile, tiles)
    }
    body = with_saturated_origins(remove_jumps(func.body))
    body = tvm_ffi.structural_map(body, (tirx.Stmt, _lower))
    body = seq(map(tirx.AllocBuffer, arrays.values()), substitute(body, arrays))
    body = map_operations(body, ops.Reciprocal, lambda op: 1.0 / op.value)
    edits = [(ir.Call, _by_byte_offset), (tirx.Cast, _kept_rounding)]
    return func.with_body(tvm_ffi.structural_map(map_operations(body, ops.Exp2, _flushed), edits))


def _flushed(op: ops.Exp2) -> ir.Expr:
    """Lower `Exp2` with subnormal results flushed to zero, as a GPU's quick one has them."""
    return shared(lambda x: tirx.Select(x < _LEAST_NORMAL_POWER, 0.0, tirx.exp2(x)), op.power)


def _kept_rounding(rounding: tirx.Cast) -> ir.Expr:
    """Hides a sum of 16-bit tiles from the fallback, which would carry it in float32."""
    if dtype_of(rounding) not in HALVES:
        return rounding
    return shared(lambda x: tirx.Cast(rounding.ty, x), rounding.value)


def _by_byte_offset(call: ir.Call) -> ir.Expr:
    """Spell `address_of` as an offset, or `narrow_types` would take its element for a read."""
    if op_name(call) != "tirx.address_of":
        return call
    tensor, indices = call.args[0].source, call.args[0].indices
    offset = element_offset(tensor, indices) * tensor.dtype.bits // 8
    return tirx.reinterpret(call.ty, tirx.handle_add_byte_offset(tensor.data, offset))


def _lower(stmt: tirx.Stmt) -> tirx.Stmt:
    if isinstance(stmt, tirx.For) and stmt.step is not None:
        return in_ones(stmt)
    if isinstance(stmt, tirx.For) and stmt.kind == tirx.ForKind.PARALLEL:
        return syntax.in_order(stmt)
    if isinstance(stmt, tirx.AllocBuffer) and ops.is_tile(stmt.buffer):
        return seq()
    match op := ops.as_tile_op(stmt) or as_operation(stmt):
        case ops.Elementwise():
            return ops.Elementwise(op.tile, op.row, op.column, _padded(op.value)).statement()
        case ops.Load():
            return ops.elementwise(op.tile, lambda i, j: _padded(loaded_value(op, i, j)))
        case ops.Store():
            return when(op.enabled, _each(op.tile, lambda i, j: _store(op, i, j)))
        case ops.Dot() | ops.ScaledDot():
            return seq(_dot(op))
        case ops.Reduce():
            return _each(op.source, lambda i, j: _reduce(op, i, j))
        case ops.Scan() | ops.ReduceWith():
            return _each(op.sources[0], lambda i, j: _combine(op, i, j))
        case ops.Extract():
            return tirx.BufferStore(op.scalar, op.tile[0, 0], [0])
        case ops.MakeMap():
            return seq()
        case ops.AdoptMap():
            raise ops.mistake(
                op.tensor,
                "only a GPU can read a tensor map in memory; on llvm, pass the tensor itself, "
                "or use `make_tensor_descriptor`",
            )
        case ops.SumSplits():
            raise ops.mistake(op.tile, "only a GPU's plan splits K")
    return stmt


def _each(tile: tirx.Buffer, body: Callable[[ir.Expr, ir.Expr], Code]) -> tirx.Stmt:
    rows, columns = ops.shape(tile)
    return serial(rows, lambda i: serial(columns, lambda j: body(i, j), "j"), "i")


def _padded(value: ir.Expr) -> ir.Expr:
    """The value with zero for each read beyond a tensor's edges."""

    def guarded(load: ir.TensorLoad) -> ir.Expr:
        if load.source.scope() != "global":
            return load
        inside = is_inside(load.source, load.indices)
        return tirx.if_then_else(inside, load, zero_bits(dtype_of(load)))

    return tvm_ffi.structural_map(value, (ir.TensorLoad, guarded))


def _store(store: ops.Store, row: ir.Expr, column: ir.Expr) -> Code:
    indices, dtype = list(map(_padded, indices_of(store, row, column))), str(store.tensor.dtype)
    value = cast(store.tile[row, column], dtype)
    if store.reduce:
        terms = (cast(term, computed_in(dtype)) for term in (store.tensor[tuple(indices)], value))
        value = cast(_COMBINE[store.reduce](*terms), dtype)
    wanted = True if store.mask is None else _padded(at_element(store.mask, row, column))
    write = tirx.BufferStore(store.tensor, value, indices)
    return when(wanted, when(is_inside(store.tensor, indices), write))


def _dot(dot: ops.Dot | ops.ScaledDot) -> Code:
    if isinstance(dot, ops.Dot) and dot.side_inputs:
        raise ops.mistake(dot.result, "only a GPU reads scales and positions in an MMA's layouts")
    dtype, (rows, columns) = str(dot.result.dtype), ops.shape(dot.result)
    depth = ops.shape(dot.b)[dot.transpose_b]

    def factor(
        tile: tirx.Buffer, k_first: bool, scales: tirx.Buffer, at: ir.Expr, k: ir.Expr
    ) -> ir.Expr:
        value = cast(tile[k, at] if k_first else tile[at, k], dtype)
        if isinstance(dot, ops.ScaledDot) and scales is not None:
            return value * cast(scale_value(scales[at, divide(k, dot.block)[0]]), dtype)
        return value

    def add_term(i: ir.Expr, k: ir.Expr, j: ir.Expr) -> Code:
        a = factor(dot.a, dot.transpose_a, dot.scales_a, i, k)
        b = factor(dot.b, not dot.transpose_b, dot.scales_b, j, k)
        return tirx.BufferStore(dot.result, dot.result[i, j] + a * b, [i, j])

    def row(i: ir.Expr) -> Code:
        return serial(depth, lambda k: serial(columns, lambda j: add_term(i, k, j), "j"), "k")

    zeros = ops.elementwise(dot.result, lambda *_: tirx.const(0, dtype))
    return when(dot.accumulate, None, zeros), serial(rows, row, "i")


def _reduce(op: ops.Reduce, row: ir.Expr, column: ir.Expr) -> Code:
    step, place = (column, (row, constant(0))) if op.axis else (row, (constant(0), column))
    term = op.source[row, column]
    combined = tirx.BufferStore(op.tile, _COMBINE[op.combine](op.tile[place], term), place)
    return when(step > 0, combined, tirx.BufferStore(op.tile, term, place))


def _combine(op: ops.Scan | ops.ReduceWith, row: ir.Expr, column: ir.Expr) -> Code:
    """Take one more element of each source into the running results."""
    step, last = (row, column)[op.axis], ops.shape(op.sources[0])[op.axis] - 1

    def place(number: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
        at = last - number if isinstance(op, ops.Scan) and op.reverse else number
        return (row, at) if op.axis else (at, column)

    steps = (step - 1, step) if isinstance(op, ops.Scan) else (constant(0), constant(0))
    before, own = map(place, steps)
    terms = [source[place(step)] for source in op.sources]
    results = op.combiner.apply([tile[before] for tile in op.tiles], terms)
    held = [in_a_register(ir.Var("combined", x.ty), _padded(x)) for x in results]

    def write(values: list[ir.Expr]) -> Code:
        return [tirx.BufferStore(tile, x, own) for tile, x in zip(op.tiles, values, strict=True)]

    combined = [code for code, _ in held], write([value for _, value in held])
    return when(step > 0, combined, write(terms))
