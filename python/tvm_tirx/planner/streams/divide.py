"""Shares long rows among work items, where there are too few rows for the SMs.

A first kernel reduces each part of a row, and the next joins the parts and goes on.
"""

from collections.abc import Iterator
from contextlib import suppress

from ...errors import Unsupported
from ...problem.graph.passes import divided, divided_scans, passes_of
from ...problem.graph.stages import Scan, Stages
from ...problem.graph.streams import Stream
from ..machines import machine_of
from ..work import ceil_div
from .cost import estimate_stream_us
from .tiles import Tiler

_WAVES = 4  # of work items with no dot, to aim at
_MOST_PARTS = 1024


def kernels_of(stream: Stream, arch: str, table: Stages | None) -> tuple[float, list[Stream]]:
    """The time of the quickest way to run the stream, and its kernels. With no table, just one."""
    tiler = Tiler(stream, arch)
    ways = [(estimate_stream_us(tiler), [stream])]
    with suppress(Unsupported):
        for first, rest in _divisions(Tiler(stream, arch, cluster=0), table) if table else ():
            time, kernels = kernels_of(rest, arch, table)
            ways.append((time + estimate_stream_us(Tiler(first, arch)), [first, *kernels]))
    return min(ways, key=lambda way: way[0])


def _divisions(tiler: Tiler, table: Stages) -> Iterator[tuple[Stream, Stream]]:
    stream, tiles = tiler.stream, tiler.tiles
    passes = passes_of(stream, tiles.whole.__contains__)
    scans = [x for x in stream.nodes if isinstance(x, Scan) and x.along not in tiles.whole]
    if stream.part or not (passes or scans):
        return
    column, sms = passes[0].column if passes else scans[0].along, machine_of(tiler.arch).sms
    items, width = (
        tiler.items(tiles)
        // (ceil_div(tiler.length(tiles.spread), tiles.span) if tiles.spread else 1),
        tiles.widths[column],
    )
    steps = ceil_div(tiler.length(column), width)
    counts = (
        (sms // items, 2 * sms // items, 4 * sms // items)
        if stream.dots
        else (_WAVES * sms // items,)
    )
    for parts in sorted(
        {ceil_div(steps, ceil_div(steps, min(x, _MOST_PARTS))) for x in counts if x} - {1}
    ):
        if passes and not any(total.find(Scan) for total in passes[0].totals):
            yield divided(stream, passes[0], parts, width, table)
        elif not passes and all(
            _is_plain(x, stream, column) for x in stream.nodes if isinstance(x, Scan)
        ):
            yield divided_scans(stream, column, parts, width, table)


def _is_plain(scan: Scan, stream: Stream, column: object) -> bool:
    """Whether a part needs nothing of the others but this scan's totals."""
    is_stored_along = all(stream.column_of(target) is column for target in stream.targets)
    return scan.along is column and not scan.term.find(Scan) and is_stored_along
