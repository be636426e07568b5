"""Order the MMA warp's dots so that consumers with a block of rows each take turns.

    for j: S = dot(Q, K[j]); O += dot(P, V[j])

becomes, for two consumers, and without the dots that fall beyond either end,

    for j: S0 = dot(Q0, K[j]); O0 += dot(P0, V[j - 1]); S1 = dot(Q1, K[j]); O1 += dot(P1, V[j - 1])

So the tensor cores work for one consumer while the other computes, as in FlashAttention-4 (arXiv
2603.05451). There P overwrites S. Here a consumer frees S as soon as it has read it, so that one
slot can serve both. `tile_ir/turns.py` says which loops can be ordered so.
"""

from collections.abc import Iterator
from dataclasses import replace

from tvm import tirx

from ...ir import Code, as_operation, map_blocks, seq, statements, substitute, when
from ...tile_ir.ops import Dot
from ..channels import CLOSING, OPENING
from .handover import Handovers


def alternate(block: tirx.Stmt, handovers: Handovers) -> Iterator[Code]:
    for stmt in statements(block):
        if isinstance(stmt, tirx.For) and _dots(statements(stmt.body)):
            yield _in_turns(stmt, handovers)
        else:
            yield map_blocks(stmt, lambda body: alternate(body, handovers))


def _in_turns(loop: tirx.For, handovers: Handovers) -> tirx.Stmt:
    assert handovers.turns
    body, count = statements(loop.body), handovers.kernel.plan.consumers
    issued = [x for x in body if isinstance(as_operation(x), (Dot, *OPENING, *CLOSING))]
    cut = _dots(issued)[handovers.turns.first]
    while isinstance(as_operation(issued[cut - 1]), OPENING):
        cut -= 1
    late = statements(substitute(seq(issued[cut:]), {loop.loop_var: loop.loop_var - 1}))

    def for_block(part: list[tirx.Stmt], block: int) -> Iterator[Code]:
        """The first block waits for the operands that all share, and the last releases them."""
        for op in map(as_operation, part):
            if isinstance(op, Dot):
                yield replace(op, row_block=block)
            elif isinstance(op, (*OPENING, *CLOSING)):
                only = 0 if isinstance(op, OPENING) else count - 1
                yield op if block == only or op.channel in handovers.alternating else None

    goes_on, has_begun = loop.loop_var < loop.min + loop.extent, loop.loop_var > loop.min
    scalars = [stmt for stmt in body if stmt not in issued]
    turns = (
        (when(goes_on, for_block(issued[:cut], block)), when(has_begun, for_block(late, block)))
        for block in range(count)
    )
    inner = seq(when(goes_on, scalars) if scalars else None, turns)
    return tirx.For(loop.loop_var, loop.min, loop.extent + 1, loop.kind, inner)


def _dots(body: list[tirx.Stmt]) -> list[int]:
    return [i for i, stmt in enumerate(body) if isinstance(as_operation(stmt), Dot)]
