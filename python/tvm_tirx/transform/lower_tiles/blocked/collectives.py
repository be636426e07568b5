"""Reductions and scans within a warp: along a thread's registers, and then by shuffles.

A combiner may have no identity, so padding is skipped. It always lies at the end of an axis.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tvm import ir, tirx

from ....ir import Code, constant, local, unrolled, when
from ....ir.operation import as_operation
from ....ir.powers import powers_up_to
from ....tile_ir.ops import Combiner, ReduceWith, Scan, Term
from ...blocked_layout import Spread
from ..elements import with_instructions
from ..memory import from_lane
from .elements import Element, Team

type Values = Sequence[ir.Expr]


def reduce(op: ReduceWith, team: Team) -> Code:
    layout = team.layouts[op.sources[0]]
    spread, combine = layout.axes[op.axis], _Combine(op.combiner, team)
    has_idle = spread.extent <= (spread.threads - 1) * spread.vector

    def reduce_line(line: Element) -> Iterator[Code]:
        totals, start = _values(team, op.tiles, line), replace(line, layout=layout)

        def take(term: Element) -> Code:
            terms, is_held = _values(team, op.sources, term), _holds(spread, term.indices[op.axis])
            taken = combine.into(totals, totals, terms, is_held, totals)
            return when(term.value(op.axis) > 0, taken)

        yield _assigned(totals, _values(team, op.sources, start))
        yield start.along(op.axis, take)
        digit = constant(spread.digit(team.thread))
        for distance in powers_up_to(spread.lanes - 1):
            code, others = _shuffled(totals, "bfly", distance * spread.stride)
            left, right, is_held = totals, others, tirx.convert(True)
            # Both lanes of a pair must get the same bits, and the upper may hold only padding.
            if has_idle or not combine.commutes:
                is_lower = digit & distance == 0
                left, right = _chosen(is_lower, left, right), _chosen(is_lower, right, left)
            if has_idle:
                is_held = ((digit | distance) & -distance) * spread.vector < spread.extent
            yield code, combine.into(totals, left, right, is_held, left)

    return team.each(layout.with_axis(op.axis, Spread(1)), reduce_line)


def scan(op: Scan, team: Team) -> Code:
    """Scan each vector, then their totals by the method of Hillis and Steele, and join the two."""
    layout = team.layouts[op.sources[0]]
    spread, combine = layout.axes[op.axis], _Combine(op.combiner, team)
    lane, back = constant(spread.digit(team.thread)) % spread.lanes, 1 if op.reverse else -1

    def scan_run(run: Element) -> Iterator[Code]:
        def at(step: ir.Expr | int) -> Element:
            return run.at(
                op.axis, run.repeats[op.axis], spread.vector - 1 - step if op.reverse else step
            )

        def is_held(index: ir.Expr) -> ir.Expr:
            return _holds(spread, index) if op.reverse else tirx.convert(True)

        def extend(step: ir.Expr) -> Code:
            left, right = _values(team, op.tiles, at(step)), _values(team, op.sources, at(step + 1))
            results = _values(team, op.tiles, at(step + 1))
            return combine.into(results, left, right, is_held(at(step).indices[op.axis]), right)

        def from_before(distance: int) -> tuple[Code, Values, ir.Expr]:
            """The totals of the lane that far back, and whether there is one."""
            exists = lane + distance < spread.lanes if op.reverse else lane >= distance
            first = run.indices[op.axis] + back * distance * spread.vector
            code, others = _shuffled(
                totals, "down" if op.reverse else "up", distance * spread.stride
            )
            return code, others, tirx.all(exists, is_held(first))

        yield _assigned(_values(team, op.tiles, at(0)), _values(team, op.sources, at(0)))
        yield unrolled(spread.vector - 1, extend)
        totals = _values(team, op.tiles, at(spread.vector - 1))
        for distance in powers_up_to(spread.lanes - 1):
            code, others, exists = from_before(distance)
            yield code, combine.into(totals, others, totals, exists, totals)
        if spread.lanes > 1 and spread.vector > 1:
            code, others, exists = from_before(1)

            def join(step: ir.Expr) -> Code:
                own = _values(team, op.tiles, at(step))
                return combine.into(own, others, own, exists, own)

            yield code, unrolled(spread.vector - 1, join)

    return team.each(layout, scan_run, op.axis, spread.vector)


@dataclass(frozen=True, eq=False)
class _Combine:
    combiner: Combiner
    team: Team

    @property
    def commutes(self) -> bool:
        """Whether it is a plain sum, maximum or minimum, whose bits do not depend on the order."""
        result, *others = self.combiner.results
        is_plain = not others and isinstance(result, tirx.Add | tirx.Max | tirx.Min)
        return is_plain and all(isinstance(as_operation(x), Term) for x in (result.a, result.b))

    def into(
        self, targets: Values, left: Values, right: Values, both: ir.Expr, otherwise: Values
    ) -> Iterator[Code]:
        """The targets may be among the operands."""
        results = self.team.memory.read_all(ir.Tuple(self.combiner.apply(left, right)))
        code, results = with_instructions(results)
        values = _chosen(both, results.fields, otherwise)
        yield code
        if len(values) > 1:
            kept = [local("combined", value.ty.dtype) for value in values]
            yield map(tirx.AllocBuffer, kept), _assigned([x[0] for x in kept], values)
            values = [x[0] for x in kept]
        yield _assigned(targets, values)


def _values(team: Team, tiles: Sequence[tirx.Buffer], element: Element) -> Values:
    return [team.registers[tile][element.register] for tile in tiles]


def _assigned(targets: Values, values: Values) -> Code:
    pairs = zip(targets, values, strict=True)
    return [tirx.BufferStore(target.source, value, target.indices) for target, value in pairs]


def _chosen(condition: ir.Expr, these: Values, those: Values) -> Values:
    if isinstance(condition := tirx.convert(condition), tirx.IntImm):
        return list(these if condition.value else those)
    return [tirx.Select(condition, *pair) for pair in zip(these, those, strict=True)]


def _shuffled(values: Values, mode: str, lanes: int) -> tuple[Code, Values]:
    code, results = zip(*(from_lane(value, mode, lanes) for value in values), strict=True)
    return code, results


def _holds(spread: Spread, index: ir.Expr) -> ir.Expr:
    return index < spread.extent if spread.is_padded else tirx.convert(True)
