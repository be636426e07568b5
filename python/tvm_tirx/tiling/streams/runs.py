"""Writes the sums of a thread's run of outputs in one nest of loops, so that they share loads."""

from collections.abc import Sequence
from functools import reduce

from tvm import ir, tirx

from ...ir import Code, serial
from ...problem.emit import size_of
from ...problem.index import Loop
from ...problem.value import Element, Sum, Value
from .places import Scope
from .values import Held, Values


def sum_runs(values: Values, root: Scope) -> None:
    """Afterwards `root` holds each of the stream's sums, which all have the same loops."""
    stream = values.stream
    totals = [node for node in stream.nodes if isinstance(node, Sum)]
    if not totals:
        return
    column = next(iter(stream.columns), None)
    tiles = {x: values.new("running", x.identity(x.dtype), root, column) for x in totals}

    def nest(loops: Sequence[Loop], outer: Scope) -> Code:
        def iteration(position: ir.Expr) -> Code:
            return nest(loops[1:], Scope(outer, {loops[0]: position}))

        if loops:
            loop = serial(size_of(loops[0].extent), iteration, "tap")
            return outer.code, loop
        for load in (load for total in totals for load in total.find(Element)):
            values.tile_of(load, outer)
        for total, tile in tiles.items():
            held: Value = Held(total.dtype, tile, total.loops)
            update = reduce(lambda x, y: x.apply(tirx.Add, y), _addends(total.term), held)
            values.assign(tile, update, outer)
        return outer.code

    code = nest(totals[0].over, Scope(root, {}))
    root.code.append(code)
    root.held.update(tiles.items())


def _addends(term: Value) -> list[Value]:
    return [*_addends(term.children[0]), term.children[1]] if term.is_a(tirx.Add) else [term]
