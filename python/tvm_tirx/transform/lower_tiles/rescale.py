"""Skip the rescale of a sum in tensor memory, in a warp whose rows all have a factor of exactly 1.

    total = total * f[:, None]     becomes     if any(f != 1): load, multiply and store total

That changes no bit. It is the conditional rescale of FlashAttention-4 (arXiv 2603.05451).
"""

from collections.abc import Iterator

from tvm import ir, tirx

from ...ir.build import Code, assign, constant, local, unrolled, when
from ...ir.rewrite import substitute, variables
from ...tile_ir.ops import Elementwise, TileOp
from .combine import ballot
from .elements import ElementReader
from .fragments import FusedRun
from .subtile import Subtile


def row_factor(op: TileOp | None) -> ir.Expr | None:
    """What a step multiplies each row of a sum in tensor memory by, if it does no more."""
    if isinstance(op, Elementwise) and op.tile.scope() == "tmem" and isinstance(op.value, tirx.Mul):
        for own, factor in ((op.value.a, op.value.b), (op.value.b, op.value.a)):
            is_own = isinstance(own, ir.TensorLoad) and own.source.same_as(op.tile)
            if is_own and op.column not in variables(factor):
                return factor
    return None


def rescale(op: Elementwise, factor: ir.Expr, elements: ElementReader) -> Iterator[Code]:
    run = FusedRun([op], elements.cores, elements.memory)
    moves, lanes = local("moves", "bool"), local("lanes", "uint32")

    def look(strip: ir.Expr) -> Iterator[Code]:
        subtile = Subtile(run.layout, strip, constant(0), 8)
        for value in map(constant, (0, 2)):  # the first in each of the thread's two rows
            place = op.at(*subtile.place(elements.cores.kernel.lane, value))
            code, own = elements.evaluate(substitute(factor, place), subtile, value)
            yield code, assign(moves, tirx.any(moves[0], tirx.Not(own == 1)))

    yield tirx.AllocBuffer(moves), tirx.AllocBuffer(lanes), assign(moves, tirx.const(False))
    yield unrolled(run.layout.strips, look, "strip"), ballot(lanes, moves[0])
    yield when(lanes[0] != 0, run.lower())
