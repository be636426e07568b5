"""Ask L2 for a CTA's first tiles, while the stream's previous kernel may still be running.

    for work in parallel(items):                     m, n = ... of the cluster's first item
        m, n = ...                            ->     for k in range(min(steps, 3)):
        for k in range(steps):                           prefetch(load(b, B, ...))
            load(a, A, ...); load(b, B, ..., prefetch=3)

L2 is coherent, so this is safe even for a tensor that the other kernel has yet to write. PTX ISA,
"cp.async.bulk.prefetch.tensor".
"""

from collections.abc import Iterator
from typing import TypeGuard

from tvm import tirx

from ...ir import Code, Operation, divide, seq, statements, when
from ...ir.rewrite import operations
from ...tile_ir.ops import Load, TileOp, as_tile_op
from ..kernel import Kernel


class Prefetch(Operation):
    """Start to bring this CTA's part of a load into L2."""

    load: Load


def prefetches(kernel: Kernel, loop: tirx.For, warp: int) -> Code:
    """Code for a `warp` that is idle while the first sets up the barriers."""
    if not (body := statements(_of_first_loop(loop.body))):
        return None
    first, _ = divide(kernel.names["cta"], kernel.plan.cluster_size)
    item = tirx.Bind(loop.loop_var, first), when(loop.loop_var < loop.extent, body)
    return when(kernel.warp == warp, item)


def _of_first_loop(item: tirx.Stmt) -> Iterator[Code]:
    """The first steps of a generated program's loop over K, with the scalars that they need."""
    binds = []
    for stmt in statements(item):
        if isinstance(stmt, tirx.Bind):
            binds.append(stmt)
        elif _is_wanted(op := as_tile_op(stmt)):  # A loop of one step is just its body.
            yield binds[:], Prefetch(op)
            binds.clear()
        elif isinstance(stmt, tirx.For) and operations(stmt, Load):
            for load in filter(_is_wanted, map(as_tile_op, statements(stmt.body))):
                steps = tirx.min(stmt.extent, load.prefetch)
                yield (
                    binds[:],
                    tirx.For(stmt.loop_var, stmt.min, steps, stmt.kind, seq(Prefetch(load))),
                )
                binds.clear()
            return


def _is_wanted(op: TileOp | None) -> TypeGuard[Load]:
    return isinstance(op, Load) and op.prefetch > 0
