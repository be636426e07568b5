"""Chooses a stream's tiles, from the way that its tensors lie and the room in an SM."""

from dataclasses import replace

from ...backend.cuda.hardware import SM
from ...backend.cuda.warps import has_tensor_memory
from ...ir.powers import next_power_of_2
from ...problem.graph.passes import passes_of
from ...problem.graph.stages import Scan, count_of, extent_of, typical
from ...problem.graph.streams import MOST_POSITIONS, Dot
from ...problem.index import Loop
from ...problem.value import Reduction
from ...tile_ir.registers import CONSUMER_ROWS
from ...tile_ir.tensors import LINE_BYTES, SECTOR_BYTES
from ...tiling.streams import Tiles
from ..blocked import MOST_CTA_ELEMENTS
from ..work import ceil_div
from .shape import StreamShape, step_along

# In elements: the least and the usual tile, a step along a long row, and a row that is read once.
_LEAST, _USUAL, _STEP, _MOST_READ_ONCE = 256, 2048, 4096, 8192
_PRODUCT = 8192  # Each value that a thread loads for a product should serve several of its sums.
_USUAL_THREADS, _PART_THREADS, _RUN_THREADS = 256, 128, 128
_SQUARE, _FEW_ROWS = 64, 4  # rows of a tile that is transposed, and of one that is not
_EVEN_TILES = 16  # of which a partial last one wastes little
_FEW_TOTALS = 2
_LEAST_WIDE_TILES = 4  # across a deep dot's result, if they are to be wide
_CTAS = 4  # that keep an SM's loads going
_MMA_DEPTH, _DEPTH_STEP, _WIDTH_STEP = 16, 64, 128


def tiles_of(shape: StreamShape) -> Tiles:
    if (stream := shape.stream).is_in_runs:
        widths = {column: shape.length(column) for column in stream.columns}
        return Tiles(stream.outer, _RUN_THREADS, widths, frozenset(widths))
    return _spread(shape, _for_dots(shape) if shape.stream.dots else _for_threads(shape))


def threads_of(shape: StreamShape, tiles: Tiles) -> int:
    """Those of a work item, if its tiles were made for so many, and otherwise 0."""
    stream = shape.stream
    if stream.is_in_runs:
        return tiles.height
    if stream.part and not stream.dots:  # All the parts must be resident at once.
        return _PART_THREADS
    if stream.bound - tiles.whole and not (stream.dots or shape.is_turned):
        return _USUAL_THREADS * (shape.items(tiles) >= _CTAS * shape.sms)
    if stream.is_elementwise and shape.is_turned and tiles.height == _SQUARE // 2:
        return _USUAL_THREADS // 2
    is_usual = tiles.height * max(tiles.widths.values(), default=1) > _USUAL // 4
    return _USUAL_THREADS if stream.is_elementwise and is_usual else 0


def chain_tile(width: int, arch: str) -> tuple[int, int]:
    """The rows and columns of a dot that feeds sums so wide, as many as an SM's memories hold."""
    if width > 128:
        return 128, 64
    if has_tensor_memory(arch):
        return 128, 128
    # Narrow sums leave more to the threads for each product, so a third consumer finds work.
    return (192, 128) if width <= 64 else (128, 176)


def _for_threads(shape: StreamShape) -> Tiles:
    stream = shape.stream
    main = max(stream.columns, key=shape.length, default=None)
    height, most, step = _block(shape, main)
    others = max(most, _USUAL // height)
    limits = {x: most if x is main or x not in stream.bound else others for x in stream.columns}
    whole = frozenset(x for x in stream.columns if shape.is_within(x, limits[x]))
    widths = {x: shape.length(x) if x in whole else step for x in stream.columns}
    widths |= {x: stream.step for x in widths if x is stream.divided}
    rows = _rows(shape, height)
    if extent_of(rows).constant is not None:
        height = min(height, count_of(rows))
    return Tiles(rows, height, widths, whole)


def _block(shape: StreamShape, main: Loop | None) -> tuple[int, int, int]:
    """A tile's height, the longest column that it takes whole, and its step along a longer one."""
    rows, length = count_of(shape.outer), shape.length(main) if main else 1
    # A small problem has small tiles, so that each SM gets some.
    share = next_power_of_2(rows * length // (_CTAS * shape.sms) + 1)
    if shape.has_many_loads and share > 2 * _LEAST:  # A thread would make them in several turns.
        share //= 2
    usual = _PRODUCT if shape.has_products else _USUAL
    elements = min(max(share, _LEAST), _USUAL // 2 if shape.has_scattered_taps else usual)
    step = _USUAL if shape.is_divided else _STEP
    if shape.is_turned and shape.stream.bound:
        height = _turned_height(shape)
        return height, _STEP * (_CTAS if shape.is_read_again else 1) // height, step // height
    if shape.is_turned:
        row = count_of(filter(None, [shape.row]))
        is_padded = -row % _SQUARE >= max(_SQUARE // 2, row / 8)
        return _SQUARE // 2 if is_padded else _SQUARE, _SQUARE, _SQUARE
    if main and main in shape.stream.bound:
        most = _longest_row(shape)
        return _fitting(elements, length) if shape.is_within(main, most) else 1, most, step
    height = max(min(rows, _FEW_ROWS, elements // _LEAST), _fitting(elements, length))
    if shape.has_products:
        height = _SQUARE if elements > _USUAL else _SQUARE // 2
    step = max(elements // next_power_of_2(height + 1) * 2, 1)
    most = max(step, length if height * length <= elements else 0)
    may_be_short = not main or (main.extent.constant is None and rows > 1)
    return height, most, min(step, _LEAST) if may_be_short else step


def _fitting(elements: int, length: int) -> int:
    """The rows of a tile, a power of two so that threads share them evenly."""
    return max(elements // next_power_of_2(length), 1)


def _rows(shape: StreamShape, height: int) -> tuple[Loop, ...]:
    """As many outer loops as leave little padding."""
    rows = [shape.row] if shape.row else []
    for loop in (x for x in shape.outer[::-1] if x is not shape.row and not shape.is_turned):
        extent = extent_of([loop, *rows])
        fits = extent.is_nonnegative and (extent.constant or 0) <= MOST_POSITIONS
        is_ragged = count_of(rows) % height and count_of(rows) < _EVEN_TILES * height
        rows = [loop, *rows] if fits and is_ragged else rows
    return tuple(rows)


def _turned_height(shape: StreamShape) -> int:
    """A line of each row, or a sector where that gives the SMs enough work items."""
    assert shape.row
    loads = (x for x in shape.stream.loads if step_along(x, shape.row) in (1, -1))
    size, rows = max(min(load.bits for load in loads) // 8, 1), count_of(shape.outer)
    elements = rows * max(map(shape.length, shape.stream.columns))
    is_small = elements <= _STEP * _CTAS * shape.sms
    is_small &= not (shape.is_divided or shape.stream.free_column)
    is_few = rows * size < LINE_BYTES * shape.sms
    height = (SECTOR_BYTES if is_small and is_few else LINE_BYTES) // size
    return min(height, next_power_of_2(typical(shape.row.extent)))


def _longest_row(shape: StreamShape) -> int:
    """Registers keep a row that is read again."""
    passes = passes_of(shape.stream, lambda _: False)
    # A cluster meets once for each reduction, which soon takes longer than to read L2 again.
    if len(passes) == 1 and len(passes[0].totals) > _FEW_TOTALS:
        return _MOST_READ_ONCE
    held = MOST_CTA_ELEMENTS * shape.cluster // next_power_of_2(max(len(shape.matrices), 1))
    return max(held * shape.is_read_again, _MOST_READ_ONCE)


def _for_dots(shape: StreamShape) -> Tiles:
    stream = shape.stream
    results, depths = {x.column for x in stream.dots}, {x.over[0] for x in stream.dots}
    passed_on = {x.over[0] for x in stream.dots if x.a.find(Dot)}
    limits = {x: _WIDTH_STEP if x in passed_on else SM.max_mma_columns for x in stream.columns}
    whole = frozenset(x for x in stream.columns if shape.is_within(x, limits[x]))
    chained = [x for x in stream.dots if x.column in whole and x.over[0] in results - whole]
    widths = {x: ceil_div(shape.length(x), _MMA_DEPTH) * _MMA_DEPTH for x in whole}
    if len(stream.dots) == 1:  # The tensor cores have time to spare, and whole lines load faster.
        widths |= {x: _in_lines(shape.length(x)) for x in whole & depths}
    sums = sum(widths[dot.column] for dot in chained)
    height, width = chain_tile(sums, shape.arch) if sums else (2 * CONSUMER_ROWS, _WIDTH_STEP)
    width = min(width, _WIDTH_STEP)  # The repairs take registers that a wider tile would need.
    if len(stream.dots) == 1 and _suits_wide_tiles(shape, stream.dots[0], height):
        width = SM.max_mma_columns
    widths |= {x: width if x in results else _DEPTH_STEP for x in stream.columns if x not in whole}
    widths |= {x: stream.step for x in widths if x is stream.divided}
    tiles = Tiles(tuple(filter(None, [shape.row])), height, widths, whole)
    while (lower := tiles.height - CONSUMER_ROWS) > 0:
        leaves_sms_idle = 2 * shape.items(tiles) <= shape.sms and not shape.is_divided
        if count_of(tiles.rows) > lower and not leaves_sms_idle:
            break
        tiles = replace(tiles, height=lower)
    return tiles


def _suits_wide_tiles(shape: StreamShape, dot: Dot, height: int) -> bool:
    """They spare a shallow dot half of its shuffles, and a deep one half of its loads of A."""
    (depth,), across = dot.over, shape.length(dot.column) // SM.max_mma_columns
    if shape.is_within(depth, SM.max_mma_columns):
        return shape.is_within(depth, _WIDTH_STEP) and across >= _EVEN_TILES
    down = ceil_div(count_of(shape.outer), height)
    return across >= _LEAST_WIDE_TILES and across * down >= shape.sms


def _in_lines(depth: int) -> int:
    return min(next_power_of_2(max(depth, _MMA_DEPTH)), ceil_div(depth, _DEPTH_STEP) * _DEPTH_STEP)


def _spread(shape: StreamShape, tiles: Tiles) -> Tiles:
    """Work items divide the outputs' column, unless each would repeat much of the others' work."""
    stream = shape.stream
    columns = set(filter(None, map(stream.column_of, stream.targets))) - tiles.whole
    if len(columns) != 1 or (column := columns.pop()) is stream.divided:
        return tiles
    written = {target.tensor for target in stream.targets}
    updates = (x for x in stream.loads if x.tensor in written)
    is_shared = any(column in stream.bound or column not in x.loops for x in updates)
    if is_shared or any(isinstance(x, Scan) and x.along is column for x in stream.nodes):
        return tiles
    totals = (x for x in stream.nodes if isinstance(x, Reduction) and column not in x.loops)
    repeated, width = stream.bound & {total.over[0] for total in totals}, tiles.widths[column]
    steps = ceil_div(shape.length(column), width)
    blocks = min(shape.sms // shape.items(tiles), steps)
    if not (stream.dots or column in stream.bound):
        worthwhile = ceil_div(_FEW_ROWS * sum(map(shape.length, repeated)), width)
        blocks = max(blocks, steps // max(worthwhile, 1))
        if worthwhile <= 1:
            return replace(tiles, spread=column, span=width)
    if blocks < 2 or (column in stream.bound and not stream.dots):
        return tiles
    return replace(tiles, spread=column, span=ceil_div(steps, blocks) * width)
