"""The run-time scalars of a tile program: variables, and local buffers that it assigns again."""

import tvm_ffi
from tvm import ir, sym, tirx

from ..ir import as_operation, collect, variables
from ..ir.rewrite import operations
from ..ir.scalars import inline_scalars
from .ops import AdoptMap, Dot, Extract, MakeMap, as_tile_op, tile_ops
from .tensors import MAX_EXTENT


def is_scalar(buffer: tirx.Buffer) -> bool:
    return buffer.scope() == "local"


def is_scalar_statement(stmt: tirx.Stmt) -> bool:
    """Whether every role runs the statement for itself."""
    if isinstance(stmt, tirx.AllocBuffer | tirx.BufferStore):
        return is_scalar(stmt.buffer)
    declares = isinstance(stmt, tirx.Bind | tirx.DeclBuffer)
    return declares or isinstance(as_operation(stmt), MakeMap | AdoptMap)


def reads_mutable_scalar(node: object) -> bool:
    return any(is_scalar(load.source) for load in collect([node], ir.TensorLoad))


def resolve_scalars(body: tirx.Stmt) -> tirx.Stmt:
    """Bind each scalar that is assigned once, and inline each binding that reads no memory."""
    return inline_scalars(body, lambda value, *_: not collect(value, ir.TensorLoad))


def knowing_scalars(body: tirx.Stmt, tensors: set[tirx.Buffer]) -> sym.Analyzer:
    """An analyzer that knows the loops' ranges, and the form of each bound value.

    It also knows that the launcher limits the extents of `tensors`.
    """
    analyzer = sym.Analyzer()
    for extent in (extent for tensor in tensors for extent in tensor.shape):
        if isinstance(size := extent.value if isinstance(extent, tirx.Cast) else extent, ir.Var):
            analyzer.update(size, sym.ConstIntBound(0, MAX_EXTENT), True)

    def unknown(value: ir.Expr) -> ir.Expr:
        """Two reads of one place may differ."""
        return tvm_ffi.structural_map(value, (ir.TensorLoad, lambda at: tirx.Var("read", at.ty)))

    for stmt in collect(body, (tirx.For, tirx.Bind)):
        if isinstance(stmt, tirx.For):
            values = ir.Range.from_min_extent(unknown(stmt.min), unknown(stmt.extent))
            analyzer.bind(stmt.loop_var, values, True)
        elif ir.is_prim_expr(stmt.value):
            analyzer.bind(stmt.var, unknown(stmt.value), True)
    return analyzer


def dependents(body: tirx.Stmt, index: ir.Var) -> set[ir.Var]:
    """`index`, and the scalars that are computed from it. Any that comes from a tile may be."""
    flows = [
        (stmt.var if isinstance(stmt, tirx.Bind) else stmt.buffer, variables(stmt))
        for stmt in collect(body, (tirx.Bind, tirx.BufferStore))
        if is_scalar_statement(stmt)
    ]
    found = {index, *(op.scalar for op in operations(body, Extract))}
    while fresh := {target for target, sources in flows if sources & found} - found:
        found |= fresh
    return found


def runs_in_step(body: tirx.Stmt, index: ir.Var) -> bool:
    """Whether the work items that differ only in `index` take the same loops and branches."""
    loops = [loop for loop in collect(body, tirx.For) if not as_tile_op(loop)]
    control = [bound for loop in loops for bound in (loop.min, loop.extent)]
    control += [stmt.condition for stmt in collect(body, (tirx.IfThenElse, tirx.While))]
    control += [op.accumulate for op in tile_ops(body) if isinstance(op, Dot)]
    return dependents(body, index).isdisjoint(variables(control))
