"""Find the loops of float32 dots whose totals need only one `Recompute`, from the tensors.

total = 0
for k in range(n): total += dot(load(A, [i0, k * 32]), load(B, [j0, k * 32]).T)
recompute(total, n * 32, A[i0 + Row(), Column()], B[j0 + Row(), Column()])
"""

from collections.abc import Iterator
from typing import cast

from tvm import ir, tirx

from ...ir import constant, divide, proves, seq, simplify, statements, substitute, variables
from ...tile_ir.copies import is_matrix, loaded_value, steps_of
from ...tile_ir.float32 import FEWEST_TERMS
from ...tile_ir.ops import Column, Dot, Load, Recompute, Row, as_tile_op, tiles_in
from ...tile_ir.program import Uses
from ...tile_ir.scalars import reads_mutable_scalar

_NEVER = tirx.const(False, "bool")


def is_float32_dot(op: object) -> bool:
    return isinstance(op, Dot) and str(op.a.dtype) == "float32"


def checks_after(
    loop: tirx.Stmt, zeroed: set[tirx.Buffer], everywhere: Uses, unreadable: set[tirx.Buffer]
) -> Iterator[Recompute]:
    """For each `zeroed` tile that the loop only adds dots of its own loads to.

    Threads cannot read the tensors that are `unreadable`, or would not find the same values.
    """
    if not (isinstance(loop, tirx.For) and zeroed):
        return
    uses, body, scalars = Uses(loop), statements(loop.body), dict[ir.Var, ir.Expr]()
    for bind in (stmt for stmt in body if isinstance(stmt, tirx.Bind)):
        scalars[bind.var] = substitute(bind.value, scalars)
    own, loads = list(map(as_tile_op, body)), {}
    for op in (x for x in own if isinstance(x, Load) and len(everywhere.writers[x.tile]) == 1):
        stmt = substitute(seq(op), scalars)
        if not (reads_mutable_scalar(stmt) or tiles_in(stmt) or unreadable & variables(stmt)):
            loads[op.tile] = cast(Load, as_tile_op(stmt))
    for total in (tile for tile in list(uses.writers) if tile in zeroed):
        dots = [op for op in own if isinstance(op, Dot) and op.result.same_as(total)]
        adds = all(is_float32_dot(x) and proves(x.accumulate) for x in dots)
        adds = adds and all(x.a in loads and x.b in loads for x in dots)
        if adds and len(dots) == len(uses.writers[total]) and not uses.readers[total]:
            yield _from_tensors(loop, dots, loads)


def _from_tensors(loop: tirx.For, dots: list[Dot], loads: dict[tirx.Buffer, Load]) -> Recompute:
    """The loop's sum as one run of terms, each read from the loads' tensors."""
    depth = sum(dot.depth for dot in dots)
    step, within = divide(Column().call(), depth)

    def factor(side: str) -> ir.Expr:
        value, end = None, depth
        for dot in reversed(dots):
            order = -1 if (dot.transpose_a if side == "a" else not dot.transpose_b) else 1
            place = Row().call(), within - (end - dot.depth)
            own = loaded_value(loads[getattr(dot, side)], *place[::order])
            value = own if value is None else tirx.if_then_else(within < end, own, value)
            end -= dot.depth
        return substitute(value, {loop.loop_var: loop.min + step})

    terms, short = constant(loop.extent) * depth, _NEVER
    if (filled := _filled_terms(dots, loads)) is not None:
        filled = substitute(filled, {loop.loop_var: loop.min})
        short = simplify(tirx.all(loop.extent == 1, filled < FEWEST_TERMS))
        terms = simplify(tirx.Select(short, tirx.min(constant(filled), terms), terms))
    return Recompute(dots[0].result, terms, factor("a"), factor("b"), short)


def _filled_terms(dots: list[Dot], loads: dict[tirx.Buffer, Load]) -> ir.Expr | None:
    """A number of a step's terms beyond which both factors lie outside their tensors."""
    filled, first = constant(0, "int64"), 0
    for dot in dots:
        for load, k_first in (loads[dot.a], dot.transpose_a), (loads[dot.b], not dot.transpose_b):
            if load.box.padding != "zero" or steps_of(load)[-1] != 1 or not is_matrix(load):
                return None
            axis = -2 if k_first else -1
            extent, start = (constant(x[axis], "int64") for x in (load.tensor.shape, load.origin))
            # A later start would shorten it, but the end of a long K is no short sum.
            filled = tirx.max(filled, extent - tirx.min(start - first, 0))
        first += dot.depth
    return filled
