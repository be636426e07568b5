"""Gives an elementwise stream a column that fills its tiles and its vectors.

rows of 160      become 5 times as many rows of 32, so that no thread holds padding
rows of 30       become one long row, so that its stores take 16 bytes at a time
shifted rows     do too, as those of a pad or a pool, since no split would widen their loads
"""

from dataclasses import replace
from math import gcd

from ...ir.powers import next_power_of_2
from ...problem.graph.stages import digits_of, extent_of
from ...problem.graph.streams import MOST_POSITIONS, Stream
from ...problem.index import ZERO, Index, Loop, Symbol
from ...problem.space import contiguous_pair, strides_of
from ...problem.value import Element
from ...transform.tensor_runs import VECTOR_BYTES
from ..work import ceil_div
from .shape import StreamShape, step_along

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
    is_even = padded - length <= _MOST_PADDING[width < _LEAST_WIDTH] * length
    # Wide stores set each narrow load's lanes far apart, and L1 has time for few such loads.
    is_wanted = _has_narrow_loads(shape, column) and not (is_even and _loads_several(shape))
    if is_wanted and (joined := _joined(stream, column)).outer != stream.outer:
        return joined
    if is_even:
        return stream
    block, within = Loop("block", Index.of(length // width)), Loop(column.name, Index.of(width))
    split = stream.substituted({column: Index.of(block) * width + within})
    return replace(split, outer=(*stream.outer, block), columns=(within,))


def _has_narrow_loads(shape: StreamShape, column: Loop) -> bool:
    """Whether most of what it reads is strided or shifted, and so loaded an element at a time."""

    def is_narrow(load: Element) -> bool:
        if (step := step_along(load, column)) != 1:
            return step is not None
        terms = load.address.substitute({column: ZERO}).lightest().terms
        is_static = not any(isinstance(atom, Symbol) for atoms in terms for atom in atoms)
        return is_static and gcd(*terms.values()) % 2 == 1

    return sum(x.bits if is_narrow(x) else -x.bits for x in shape.matrices) > 0


def _loads_several(shape: StreamShape) -> bool:
    """Whether an element reads several others, as a stencil's does."""
    return len(shape.matrices) > 1 or any(map(shape.is_window, shape.matrices))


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
