"""Make marked reads of memory an iteration before they are used.

    for k in range(n):                      ahead = Table[0]
        acquire("operands")           ->    for k in range(n):
        copy(ahead(Table[k]))                   held = ahead; ahead = Table[k + 1]
                                                acquire("operands"); copy(held)

A copy would otherwise wait for its slot, and only then for its address. The last read is harmless,
since one beyond a tensor gives zero.
"""

from collections.abc import Iterator

import tvm_ffi
from tvm import ir, tirx

from ..ir.build import Code, assign, constant, local, pinned, seq
from ..ir.operation import Operation
from ..ir.rewrite import (
    collect,
    map_blocks,
    map_operations,
    operations,
    statements,
    substitute,
    variables,
)


class Ahead(Operation):
    """Marks a `value` that reads memory which the kernel does not write."""

    result_dtype = "int32"
    value: ir.Expr


def marked_ahead(value: ir.Expr) -> ir.Expr:
    """`value`, with each of its outermost reads of an int32 tensor marked."""

    def mark(load: ir.TensorLoad, _: tvm_ffi.StructuralMutator) -> ir.Expr:
        is_wanted = load.source.scope() == "global" and str(load.source.dtype) == "int32"
        return Ahead(load).call() if is_wanted else load

    return tvm_ffi.structural_mutate(value, [(ir.TensorLoad, mark)])


def read_ahead(body: tirx.Stmt) -> tirx.Stmt:
    if not operations(body, Ahead):
        return body
    return map_operations(seq(_in_block(body)), Ahead, lambda op: op.value)


def _in_block(block: tirx.Stmt) -> list[tirx.Stmt]:
    done: list[tirx.Stmt] = []
    for stmt in statements(block):
        if operations(stmt, Ahead):
            stmt = map_blocks(stmt, _in_block)
        if isinstance(stmt, tirx.For) and operations(stmt, Ahead):
            first_reads, stmt = _pipelined(stmt)
            # They start as soon as they can, beside any other reads that the loop waits for.
            needed = variables(first_reads)
            ready = (i + 1 for i, x in enumerate(done) if not needed.isdisjoint(_changed_by(x)))
            place = max(ready, default=0)
            done[place:place] = first_reads
            # NVRTC would divide for the extent again in each iteration, ahead of the reads.
            pin, extent = pinned("steps", constant(stmt.extent))
            done += statements(pin)
            stmt = tirx.For(
                stmt.loop_var, stmt.min, extent, stmt.kind, stmt.body, None, stmt.annotations
            )
        done.append(stmt)
    return done


def _pipelined(loop: tirx.For) -> tuple[list[tirx.Stmt], tirx.Stmt]:
    """The reads for the loop's first iteration, and the loop that makes the others."""
    index, scalars = loop.loop_var, dict[ir.Var, ir.Expr]()
    for bind in statements(loop.body):
        if isinstance(bind, tirx.Bind) and ir.is_prim_expr(bind.value):
            scalars[bind.var] = substitute(bind.value, scalars)
    scalars = {var: x for var, x in scalars.items() if not collect([x], ir.TensorLoad)}
    changing, before, inside = set(_changed_by(loop.body)), list[Code](), list[Code]()
    held: dict[tvm_ffi.StructuralKey, ir.Expr] = {}

    def take(marked: Ahead) -> ir.Expr:
        value = substitute(marked.value, scalars)
        if changing & variables(value):
            return marked.value
        if (key := tvm_ffi.StructuralKey(value)) not in held:
            ahead = local("ahead", "int32")
            pin, held[key] = pinned("held", ahead[0])
            before.append(
                (tirx.AllocBuffer(ahead), assign(ahead, substitute(value, {index: loop.min})))
            )
            inside.append((pin, assign(ahead, substitute(value, {index: index + 1}))))
        return held[key]

    body = map_operations(loop.body, Ahead, take)
    return statements(before), map_blocks(loop, lambda _: (inside, body))


def _changed_by(stmt: tirx.Stmt) -> Iterator[ir.Var]:
    yield from (loop.loop_var for loop in collect(stmt, tirx.For))
    yield from (bind.var for bind in collect(stmt, tirx.Bind))
    yield from (
        x.buffer for x in collect(stmt, (tirx.AllocBuffer, tirx.DeclBuffer, tirx.BufferStore))
    )
