"""Software-pipeline a loop with two dependent dots, such as attention's.

    for j: S = dot(Q, K[j]); P = softmax(S); O += dot(P, V[j])

becomes, between a peeled first iteration and a peeled last dot,

    for j: S = dot(Q, K[j]); O += dot(P, V[j - 1]); P = softmax(S)

so that the tensor cores run the second dot while threads compute the softmax. This is the overlap
within a warpgroup of FlashAttention-3 (Shah et al., arXiv 2407.08608).
"""

from collections.abc import Iterator

from tvm import ir, tirx

from ...ir.build import Code, seq, when
from ...ir.operation import as_operation
from ...ir.rewrite import collect, map_blocks, operations, statements, substitute, variables
from ...tile_ir.ops import Dot, Extract, as_tile_op, tile_ops
from ..channels import CLOSING, OPENING, Release, Wait
from .handover import Handovers
from .roles import WarpRole


def overlap_dots(block: tirx.Stmt, handovers: Handovers) -> Iterator[Code]:
    for stmt in statements(block):
        if as_tile_op(stmt):
            yield stmt
        elif isinstance(stmt, tirx.For) and (skewed := _skewed(stmt, handovers)) is not None:
            yield skewed
        else:
            yield map_blocks(stmt, lambda body: overlap_dots(body, handovers))


def _skewed(loop: tirx.For, handovers: Handovers) -> tirx.Stmt | None:
    """The loop with its last dot delayed, or None if that cannot be.

    The body is cut in three: a head up to the first dot, the threads' work, and a tail with the
    last dot. The allocations of the tail's tiles are carried from one iteration to the next.
    """
    body = statements(loop.body)
    dots = {i: op for i, op in enumerate(map(as_operation, body)) if isinstance(op, Dot)}
    if not 2 <= len(dots) == sum(isinstance(op, Dot) for op in tile_ops(loop)):
        return None
    head_end, end = (_past(body, i, 1, CLOSING) for i in (min(dots), max(dots)))
    start, last = _past(body, max(dots), -1, OPENING) + 1, dots[max(dots)]
    tail, after = body[start:end], body[end:]
    carried = [s for s in body if isinstance(s, tirx.AllocBuffer) and s.buffer in variables(tail)]
    head, middle = (
        [s for s in part if s not in carried] for part in (body[:head_end], body[head_end:start])
    )
    scalars = collect(body, (tirx.Bind, tirx.BufferStore))
    changing = {s.var if isinstance(s, tirx.Bind) else s.buffer for s in scalars}
    may_move = (
        last.a.scope() == "packed"
        and not operations(body, Extract)
        and {last.result, last.a}.isdisjoint(variables(head + after))
        and changing.isdisjoint(variables(last.accumulate))
        and all(_channels(part, OPENING) == _channels(part, CLOSING) for part in (head, tail))
        # The next first dot needs slots of its own, while this iteration still holds some.
        and all(handovers.slots[name] > 1 for name in _channels(head, OPENING))
        # Threads may wait for the last dot before they supply the next first one.
        and all(handovers.ends[name][0] != WarpRole.CONSUMER for name in _channels(head, (Wait,)))
    )
    if not may_move:
        return None

    def at(code: Code, index: ir.Expr) -> tirx.Stmt:
        return substitute(seq(code), {loop.loop_var: index})

    both = statements([head, at(tail, loop.loop_var - 1)])
    steady = seq(both if handovers.kernel.has_tensor_memory else _back_to_back(both), middle, after)
    prologue, epilogue = at([head, middle, after], loop.min), at(tail, loop.min + loop.extent - 1)
    rest = tirx.For(loop.loop_var, loop.min + 1, loop.extent - 1, loop.kind, steady)
    return when(loop.extent > 0, [carried, prologue, rest, epilogue])


def _back_to_back(code: list[tirx.Stmt]) -> Code:
    """Move all channel waits before the first dot, since a wait would finish a running one."""
    first = next(i for i, stmt in enumerate(code) if isinstance(as_operation(stmt), Dot))
    return code[:first], (
        [stmt for stmt in code[first:] if isinstance(as_operation(stmt), kind)]
        for kind in (Wait, Dot, Release)
    )


def _past(body: list[tirx.Stmt], start: int, step: int, kinds: tuple[type, ...]) -> int:
    """Step away from `start`, and return the first position that holds none of these `kinds`."""
    place = start + step
    while 0 <= place < len(body) and isinstance(as_operation(body[place]), kinds):
        place += step
    return place


def _channels(code: list[tirx.Stmt], kinds: tuple[type, ...]) -> set[str]:
    return {op.channel for op in operations(code, kinds)}
