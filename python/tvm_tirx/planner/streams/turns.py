"""Gives a chain of two dots a block of rows for each of Blackwell's consumers, which take turns."""

from dataclasses import replace

from ...backend.cuda.warps import has_tensor_memory
from ...problem.graph.passes import passes_of
from ...problem.graph.stages import Scan, count_of
from ...problem.graph.streams import Dot
from ...tile_ir.turns import TURN_ROWS, TURN_WIDTH
from ...tiling.streams import Tiles
from ...tiling.streams.masks import loads_as_matrix
from ..work import Fields
from .shape import StreamShape

_ALIGNED_VALUES = 8  # of 16 bits. Threads would copy other rows, and leave too few registers.


def with_turns(shape: StreamShape, tiles: Tiles, fixed: Fields) -> Tiles:
    """Taller tiles, if they fit an SM, add little padding, and leave work for every SM."""
    taller, rows = replace(tiles, height=TURN_ROWS), count_of(tiles.rows)
    is_full = -rows % TURN_ROWS < max(TURN_ROWS // 2, rows // 8)
    best = taller if is_full and shape.items(taller) >= shape.sms else tiles
    is_wanted = fixed.get("tile_m", best.height) == TURN_ROWS and has_tensor_memory(shape.arch)
    is_allowed = fixed.get("consumers", 2) == 2 <= fixed.get("stages", 2)
    return taller if is_wanted and is_allowed and _is_plain_chain(shape, tiles) else tiles


def _is_plain_chain(shape: StreamShape, tiles: Tiles) -> bool:
    """Whether one loop has a dot of two loaded tiles, and then one that sums what that gives."""
    stream, whole = shape.stream, tiles.whole
    if len(stream.dots) != 2 or len(passes_of(stream, whole.__contains__)) != 1:
        return False
    first, second = sorted(stream.dots, key=lambda dot: bool(dot.a.find(Dot)))
    held = map(stream.column_of, (*stream.targets, *shape.matrices))
    return (
        loads_as_matrix(first, tiles)
        and second.over[0] is first.column
        and first.column not in whole
        and {first.over[0], second.column, *filter(None, held)} <= whole
        and all(dot.a.dtype == dot.b.dtype and dot.b.bits == 16 for dot in stream.dots)
        and all(width <= TURN_WIDTH for width in tiles.widths.values())
        and all(shape.length(column) % _ALIGNED_VALUES == 0 for column in whole)
        and not any(isinstance(node, Scan) for node in stream.nodes)
    )
