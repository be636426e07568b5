"""Read a dot's result into registers at once, where consumers that take turns may share its slot.

    s = dot(q, k.T); top = max(s); p = exp(s - top)
    fresh = dot(q, k.T); s = fresh; top = max(s); p = exp(s - top)

Otherwise one consumer would hold the slot until its last read, and the other could not start.
"""

from tvm import tirx

from ...backend.cuda.warps import mma_rows
from ...ir import Code
from ...tile_ir.ops import Dot, TileOp, shape
from ...tile_ir.program import Program, Uses, map_ops
from ...tile_ir.turns import TURN_ROWS, TURN_WIDTH, turns_of
from .promote_sums import through_partial


def free_slots_early(program: Program, arch: str) -> tirx.Stmt:
    if not (turns := turns_of(program.body, arch, TURN_ROWS // mma_rows(arch), stages=2)):
        return program.body
    uses = Uses(program.body)

    def copied(op: TileOp) -> Code:
        if not (isinstance(op, Dot) and turns.fresh == {op.result}):
            return op
        is_held = len(uses.writers[op.result]) == 1 < len(uses.readers[op.result])
        fits = shape(op.result)[1] <= TURN_WIDTH
        return through_partial(op, shape(op.result)) if is_held and fits else op

    return map_ops(program.body, copied)
