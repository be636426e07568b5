"""Lower the operations on blocked tiles. Every thread of a work item runs them all.

    x: [1, 2048] = X[m, j]        becomes        ld.global.v4(words[0], ..., X[m, thread * 8])
    y = x * 2                                    for v in unroll(8): y[v] = x[v] * 2

`elements.py` walks a thread's part of a tile and reads other tiles for it, `accesses.py` loads and
stores it, and `collectives.py` reduces and scans it.
"""

from tvm import tirx

from ....ir import Code
from ....tile_ir import ops
from .accesses import fetch, store
from .collectives import reduce, scan
from .elements import Team, assign_elements


def lower_blocked(op: ops.TileOp, team: Team) -> Code:
    match op:
        case ops.Elementwise():
            code, reader = fetch(op, team)
            return code, list(reader.divide_ahead()), assign_elements(op, reader)
        case ops.Store():
            code, reader = fetch(op, team)
            return code, store(op, reader)
        case ops.ReduceWith():
            return reduce(op, team)
        case ops.Scan():
            return scan(op, team)
    assert isinstance(op, ops.Extract)
    return tirx.BufferStore(op.scalar, team.registers[op.tile][0], [0])
