"""Which terms count. Conditions on indices bound a pass, and say which tiles are partial."""

from collections.abc import Iterable, Sequence
from functools import reduce

from tvm import ir, tirx

from ...ir import constant
from ...problem.graph.online import DECAY, factors_in, guard_and_term, guards_of, guards_of_decay
from ...problem.graph.stages import Peak, Scan
from ...problem.graph.streams import Dot, Stream, is_matrix
from ...problem.guards import excesses_of
from ...problem.index import ZERO, Index, Loop
from ...problem.value import Apply, Element, Integer, Reduction, Value, conjuncts
from .places import Place, Tiles

INSIDE = "inside"  # That a tile's column is one of the loop's, which an index takes for granted.


def with_tails_masked(stream: Stream, tiles: Tiles) -> Stream:
    """The stream, with the columns past each row's end left out of its reductions and scans."""

    def masked(term: Value, column: Loop, nothing: Value) -> Value:
        if column not in tiles.widths or not tiles.is_padded(column):
            return term
        guard, inner = guard_and_term(term, lambda x: x is nothing)
        inside = Apply("bool", INSIDE, (Integer("int64", Index.of(column)),))
        return guard.apply(tirx.And, inside).choose(inner, nothing)

    def vanishes(term: Value) -> bool:
        factor, *others = factors_in(term)
        return (
            not others
            and factor.is_a(DECAY)
            and any(x.is_a(INSIDE) for x in guards_of_decay(factor))
        )

    def rule(node: Value) -> Value:
        if node.is_a(DECAY) and isinstance(top := node.children[1], Peak):
            x = masked(node.children[0], top.over[0], top.identity(top.dtype))
            return node.with_children((x, *node.children[1:])) if x is top.term else node
        if isinstance(node, Dot):
            if vanishes(node.a) or loads_as_matrix(node, tiles):
                return node
            a = masked(node.a, node.over[0], Value.constant(0, node.a.dtype)).cast(node.dtype)
            return node.with_children((a.apply(tirx.Mul, node.term.children[1]),))
        if isinstance(node, Reduction) and not vanishes(node.term):
            nothing = node.identity(node.term.dtype)
            return node.with_children((masked(node.term, node.over[0], nothing),))
        if isinstance(node, Scan):
            return node.with_children(
                (masked(node.term, node.along, node.kind.identity(node.dtype)),)
            )
        return node

    return stream.with_outputs((target, value.rewrite(rule)) for target, value in stream.outputs)


def loads_as_matrix(dot: Dot, tiles: Tiles) -> bool:
    """Whether its `a` is a plain tile of a tensor."""
    return (
        isinstance(dot.a, Element)
        and len(tiles.rows) == 1
        and is_matrix(dot.a, *tiles.rows, *dot.over)
    )


def needed_columns(
    totals: Sequence[Reduction], place: Place
) -> tuple[list[ir.Expr], list[ir.Expr]]:
    """Firsts and ends, outside which no row of the tile has a term of any of the reductions."""
    column, (first, *others) = totals[0].over[0], map(guards_of, totals)
    firsts, ends = list[ir.Expr](), list[ir.Expr]()
    for guard in (x for x in first if all(x in guards for guards in others)):
        for excess in excesses_of(guard) or ():
            if (form := _in_a_tile(excess, column, place, upper=False)) and form[0]:
                step, rest = form[0], constant(form[1], "int64")
                if step > 0:
                    ends.append((-1 - rest) // step + 1)
                else:
                    firsts.append(rest // -step + 1)
    return firsts, ends


def is_partial(condition: Value, column: Loop, place: Place) -> ir.Expr | None:
    """Whether the condition fails anywhere in the tile, if that follows from the tile's place."""
    tests, last = [], place.grid.tiles.widths[column] - 1
    for part in conjuncts(condition):
        excesses = [Index.of(column) - column.extent] if part.is_a(INSIDE) else excesses_of(part)
        for excess in excesses or ():
            if not (form := _in_a_tile(excess, column, place, upper=True)):
                return None
            at = place.scope.start(column) + (last if form[0] > 0 else 0)
            tests.append(constant(at, "int64") * form[0] + constant(form[1], "int64") >= 0)
        if not excesses:
            return None
    return reduce(tirx.any, tests)


def _in_a_tile(
    excess: Index, column: Loop, place: Place, upper: bool
) -> tuple[int, ir.Expr] | None:
    """Its step along the column, and the least or greatest of the rest over the tile's rows."""
    tiles, form = place.grid.tiles, excess.affine()
    if form is None or not excess.loops <= {column, *place.grid.stream.outer}:
        return None
    moving: Iterable[Loop] = [x for x in tiles.rows if x in excess.loops]
    steps = [form[1].get(x, ZERO).constant for x in (column, *moving)]
    if None in steps or (moving and len(tiles.rows) > 1):
        return None
    row = tiles.height - 1 if moving and ((steps[1] or 0) > 0) == upper else 0
    corner = Place(place.grid, place.scope, constant(row), constant(0))
    return steps[0] or 0, corner.index(excess - Index.of(column) * (steps[0] or 0))
