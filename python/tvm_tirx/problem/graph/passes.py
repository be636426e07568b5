"""Orders a stream's reductions into passes along its columns, and divides a pass into parts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tvm import tirx

from ..index import Index, Loop
from ..value import Element, Integer, Reduction, Sum, Value
from .online import references, repaired
from .stages import Scan, Stages
from .streams import Dot, Stream

type IsWhole = Callable[[Loop], bool]  # whether one tile holds all of a column


class Pass(NamedTuple):
    """Reductions that take each step along the column together, each after those that it reads."""

    column: Loop
    totals: tuple[Reduction, ...]


def passes_of(stream: Stream, is_whole: IsWhole) -> list[Pass]:
    """The passes that a work item makes once. Those along a whole column are left out."""

    def is_total(node: Value) -> bool:
        if not isinstance(node, Reduction) or node.over[0] not in stream.columns:
            return False
        return not is_whole(node.over[0]) and (not isinstance(node, Dot) or is_whole(node.column))

    levels: dict[Reduction, int] = {}
    for total in (x for x in stream.nodes if isinstance(x, Reduction) and is_total(x)):
        nodes = total.term.nodes(lambda x: () if x in levels else x.children)
        earlier = [x for x in levels if x in nodes]
        level = max((levels[x] for x in earlier), default=0)
        latest = [x for x in earlier if levels[x] == level]
        is_along = all(x.over == total.over for x in latest) and not total.term.find(Scan)
        levels[total] = level + bool(latest and not (is_along and references(total, latest)))
    keys = sorted(dict.fromkeys((n, x.over[0]) for x, n in levels.items()), key=lambda x: x[0])
    return [Pass(key[1], tuple(x for x in levels if (levels[x], x.over[0]) == key)) for key in keys]


def divided(
    stream: Stream, first: Pass, parts: int, width: int, table: Stages
) -> tuple[Stream, Stream]:
    """A stream that stores the pass's results for each part, and one that goes on from those."""
    part = Loop("part", Index.of(parts))
    results = {x: _for_each(part, stream, x, table) for x in first.totals}
    outputs = tuple((load, total) for total, load in results.items())
    begun = _in_parts(stream, part, first.column, width).with_outputs(outputs)
    along = table.loop("parts", part.extent)
    joined: dict[Value, Value] = {}
    for total, load in results.items():
        step = table.loop("part", part.extent) if isinstance(total, Dot) else along
        place = {part: Index.of(step)}
        kept: dict[Value, Value] = {x: y.substitute(place) for x, y in results.items()}
        end = Integer("int64", begun.span * (Index.of(step) + 1))
        term = repaired(total, kept[total], kept, end).replaced(joined)
        joined[total] = (Sum if isinstance(total, Dot) else type(total))(load.dtype, (step,), term)
    ended = stream.with_outputs((x, value.replaced(joined)) for x, value in stream.outputs)
    return begun.trimmed(), replace(ended, columns=(*stream.columns, along)).trimmed()


def divided_scans(
    stream: Stream, column: Loop, parts: int, width: int, table: Stages
) -> tuple[Stream, Stream]:
    """A stream that stores each part's totals, and one whose scans start from those before."""
    part = Loop("part", Index.of(parts))
    along, outputs, started = table.loop("parts", part.extent), [], dict[Value, Value]()
    for scan in (node for node in stream.nodes if isinstance(node, Scan)):
        total = scan.kind(scan.dtype, (column,), scan.term)
        outputs.append((load := _for_each(part, stream, total, table), total))
        order = [Integer("int64", Index.of(x)) for x in (along, part)][
            :: -1 if scan.is_reverse else 1
        ]
        term = (
            order[0]
            .apply(tirx.LT, order[1])
            .choose(load.substitute({part: Index.of(along)}), total.identity(scan.dtype))
        )
        started[scan] = scan.kind(scan.dtype, (along,), term).apply(total.combine, scan)
    in_parts = _in_parts(stream, part, column, width)
    ended = in_parts.with_outputs((x, value.replaced(started)) for x, value in stream.outputs)
    begun = in_parts.with_outputs(outputs).trimmed()
    return begun, replace(ended, columns=(*stream.columns, along))


def _in_parts(stream: Stream, part: Loop, column: Loop, width: int) -> Stream:
    return replace(stream, outer=(part, *stream.outer), part=part, divided=column, step=width)


def _for_each(part: Loop, stream: Stream, total: Reduction, table: Stages) -> Element:
    """An element of a new tensor, for each part's result."""
    loops: Sequence[Loop] = [part, *stream.outer, *filter(None, [stream.column_of(total)])]
    tensor = table.tensor("partial", total.dtype, tuple(loop.extent for loop in loops))
    return Element(total.dtype, tensor, tuple(map(Index.of, loops)), None)
