"""Spell scans, and reductions by a user's combiner, as elementwise steps at doubling distances.

    y = scan(x: [8, 4], add)    becomes    t[i, j] = x[i, j - 1] + x[i, j] if j >= 1 else x[i, j]
                                           y[i, j] = t[i, j - 2] + t[i, j] if j >= 2 else t[i, j]

That is the scan of Hillis and Steele ("Data parallel algorithms", 1986). A reduction folds the
second half of its terms onto the first, until one is left.
"""

from collections.abc import Callable, Iterator, Sequence

from tvm import ir, tirx

from ...ir import Code
from ...tile_ir.ops import ReduceWith, Scan, TileOp, elementwise, shape, tile_like
from ...tile_ir.program import Program, map_ops

# From an index along the axis: whether there are two operands, and the index of each. If not, the
# second is the element to keep.
type Pairing = Callable[[ir.Expr], tuple[ir.Expr, ir.Expr, ir.Expr]]


def expand_scans(program: Program, arch: str) -> tirx.Stmt:
    def expand(op: TileOp) -> Code:
        return expanded(op) if isinstance(op, Scan | ReduceWith) else op

    return map_ops(program.body, expand)


def expanded(op: Scan | ReduceWith) -> Iterator[Code]:
    terms, size = op.sources, list(shape(op.sources[0]))
    for extent, pairing in _rounds(op, size[op.axis]):
        size[op.axis] = extent
        results = tuple(tile_like(tile, (size[0], size[1])) for tile in op.tiles)
        for number, result in enumerate(results):
            yield tirx.AllocBuffer(result), _round(op, terms, pairing, number, result)
        terms = results
    for tile, result in zip(op.tiles, terms, strict=True):
        yield elementwise(tile, lambda *place, result=result: result[place])


def _rounds(op: Scan | ReduceWith, extent: int) -> Iterator[tuple[int, Pairing]]:
    """The extent of each round's results, and which elements it combines."""

    def pairing(offset: int, count: int) -> Pairing:
        if offset < 0:
            return lambda at: (at >= -offset, tirx.max(at + offset, 0), at)
        return lambda at: (at < count - offset, tirx.min(at + offset, count - 1), at)

    for power in range((extent - 1).bit_length()):
        if isinstance(op, Scan):
            yield extent, pairing(2**power if op.reverse else -(2**power), extent)
        else:
            half = -(-extent // 2)
            yield half, pairing(half, extent)
            extent = half


def _round(
    op: Scan | ReduceWith,
    terms: Sequence[tirx.Buffer],
    pairing: Pairing,
    number: int,
    result: tirx.Buffer,
) -> tirx.Stmt:
    def element(row: ir.Expr, column: ir.Expr) -> ir.Expr:
        is_paired, *indices = pairing(column if op.axis else row)
        other, own = ([x[(row, at) if op.axis else (at, column)] for x in terms] for at in indices)
        combined = op.combiner.apply(*((other, own) if isinstance(op, Scan) else (own, other)))
        return tirx.Select(is_paired, combined[number], own[number])

    return elementwise(result, element)
