"""Hand a sum in tensor memory back and forth, where threads change it between its dots.

    total = 0                             total = 0
    for j: total *= f                     for j: acquire; total *= f; publish
           dot(total, p, v)                      wait; dot(total, p, v); release
    out = total / s                       reclaim; out = total / s

The consumers hold the sum's one slot, and lend it to the MMA warp for each run of dots.
"""

from itertools import groupby

from tvm import tirx

from ...ir import Code, map_blocks, seq, statements
from ...tile_ir.ops import Dot, read_tiles, tile_ops, written_tile
from ..channels import Acquire, Publish, Reclaim, Release, Wait

_THREADS, _DOTS = frozenset(["threads"]), frozenset(["dots"])


def with_loans(block: Code, total: tirx.Buffer, channel: str) -> Code:
    """`block` is the whole life of `total`, at each end of which the consumers hold it."""

    def users(stmt: tirx.Stmt) -> frozenset[str]:
        ops = (op for op in tile_ops(stmt) if total in {written_tile(op), *read_tiles(op)})
        return frozenset("dots" if isinstance(op, Dot) else "threads" for op in ops)

    def lend(block: Code, may_be_lent: bool) -> tuple[Code, bool]:
        """The block with its loans, and whether one may last beyond its end."""
        body: list[Code] = list(own := statements(block))
        places = (i for i, stmt in enumerate(own) if users(stmt))
        runs = [(kind, list(run)) for kind, run in groupby(places, lambda i: users(own[i]))]
        kinds = [None, *(kind for kind, _ in runs), None]
        for (kind, run), before, after in zip(runs, kinds, kinds[2:], strict=False):
            first, last = run[0], run[-1]
            if kind == _DOTS:
                acquire = None if before == _THREADS else Acquire(channel)
                body[first] = acquire, Publish(channel), Wait(channel), body[first]
                body[last], may_be_lent = (body[last], Release(channel)), True
            elif kind == _THREADS:
                reclaim = Reclaim(channel) if may_be_lent else None
                body[first] = Acquire(channel) if after == _DOTS else reclaim, body[first]
                may_be_lent = False
            else:
                for i in run:
                    body[i] = map_blocks(own[i], lambda inner: lend(inner, True)[0])
                may_be_lent = True
        return body, may_be_lent

    code, may_be_lent = lend(seq(block), False)
    return code, Reclaim(channel) if may_be_lent else None
