"""Gives an elementwise stream a column that fills its tiles and its vectors.

rows of 160      become 5 times as many rows of 32, so that no thread holds padding
rows of 30       become one long row, so that its stores take 16 bytes at a time
"""

from dataclasses import replace
from math import gcd

from ...ir.powers import next_power_of_2
from ...problem.graph.stages import digits_of, extent_of
from ...problem.graph.streams import MOST_POSITIONS, Stream
from ...problem.index import Index, Loop
from ...problem.space import contiguous_pair, strides_of
from ...transform.tensor_runs import VECTOR_BYTES
from ..work import ceil_div
from .shape import StreamShape

_WIDTH = 512  # of a usual tile
_LEAST_WIDTH, _MOST_PADDING = 32, (1 / 16, 1 / 4)  # Narrower rows are slow, and must save more.


def reshaped(shape: StreamShape) -> Stream:
    stream = shape.stream
    if not (stream.is_elementwise and stream.outer) or shape.is_turned or shape.has_products:
        return stream
    (column,) = stream.columns
    if not (length := column.extent.constant):
        return stream
    width = gcd(length, _WIDTH)
    if width * min(target.bits for target in stream.targets) < 8 * VECTOR_BYTES:
        return _joined(stream, column)
    padded = min(next_power_of_2(length), ceil_div(length, _WIDTH) * _WIDTH)
    if padded - length <= _MOST_PADDING[width < _LEAST_WIDTH] * length:
        return stream
    block, within = Loop("block", Index.of(length // width)), Loop(column.name, Index.of(width))
    split = stream.substituted({column: Index.of(block) * width + within})
    return replace(split, outer=(*stream.outer, block), columns=(within,))


def _joined(stream: Stream, column: Loop) -> Stream:
    """With each outer loop in the column that leaves the outputs contiguous."""
    walks, loops = strides_of(target.address for target in stream.targets), [column]
    for loop in reversed(stream.outer):
        is_short = (extent_of([loop, *loops]).constant or MOST_POSITIONS) < MOST_POSITIONS
        if not is_short or contiguous_pair([loop, loops[0]], walks) != (loop, loops[0]):
            break
        loops.insert(0, loop)
    joined = Loop(column.name, extent_of(loops))
    digits = dict(zip(loops, digits_of(joined, loops), strict=True))
    return replace(stream.substituted(digits), columns=(joined,))
