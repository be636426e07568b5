"""Shares long rows among work items, where there are too few rows for the SMs.

A first kernel reduces each part of a row, and the next joins the parts and goes on.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from ...errors import Unsupported
from ...problem.graph.online import guards_of
from ...problem.graph.passes import divided, divided_scans, passes_of
from ...problem.graph.stages import Scan, Stages, count_of
from ...problem.graph.streams import Stream
from ...problem.guards import excesses_of
from ...problem.index import Loop
from ..work import ceil_div
from .cost import estimate_stream_us
from .reshape import reshaped
from .runs import in_runs
from .shape import StreamShape
from .tiles import tiles_of

_WAVES, _WAVES_OF_DOTS = (8,), (1, 2, 4, 8, 16)  # of work items, to try
_MOST_PARTS = 2048


def kernels_of(stream: Stream, arch: str, table: Stages | None) -> tuple[float, list[Stream]]:
    """The time of the quickest way to run the stream, and its kernels. With no table, just one."""
    if runs := in_runs(stream, arch):
        return runs[0], [runs[1]]
    stream = reshaped(StreamShape(stream, arch))
    ways = [(estimate_stream_us(StreamShape(stream, arch)), [stream])]
    with suppress(Unsupported):
        for first, rest in _divisions(StreamShape(stream, arch, cluster=0), table) if table else ():
            time, kernels = kernels_of(rest, arch, table)
            ways.append((time + estimate_stream_us(StreamShape(first, arch)), [first, *kernels]))
    return min(ways, key=lambda way: way[0])


def _divisions(shape: StreamShape, table: Stages) -> Iterator[tuple[Stream, Stream]]:
    stream, tiles = shape.stream, replace(tiles_of(shape), spread=None)
    passes = passes_of(stream, tiles.whole.__contains__)
    scans = [node for node in stream.nodes if isinstance(node, Scan)]
    columns = [one.column for one in passes] + [
        x.along for x in scans if x.along not in tiles.whole
    ]
    if stream.part or not columns:
        return
    width = tiles.widths[column := columns[0]]
    guards = (x for total in passes[0].totals for x in guards_of(total)) if passes else ()
    is_masked = any({*tiles.rows, column} <= x.loops and excesses_of(x) for x in guards)
    if is_masked and count_of(tiles.rows) > tiles.height:
        return  # Its tiles would skip most of the parts.
    steps, waves = ceil_div(shape.length(column), width), _WAVES_OF_DOTS if stream.dots else _WAVES
    counts = (min(n * shape.sms // shape.items(tiles), _MOST_PARTS) for n in waves)
    for parts in sorted({ceil_div(steps, ceil_div(steps, n)) for n in counts if n} - {1}):
        if passes and not any(total.find(Scan) for total in passes[0].totals):
            yield divided(stream, passes[0], parts, width, table)
        elif not passes and all(_is_plain(scan, stream, column) for scan in scans):
            yield divided_scans(stream, column, parts, width, table)


def _is_plain(scan: Scan, stream: Stream, column: Loop) -> bool:
    """Whether a part needs nothing of the others but this scan's totals."""
    is_stored_along = all(stream.column_of(target) is column for target in stream.targets)
    return scan.along is column and not scan.term.find(Scan) and is_stored_along
