"""Lets a reduction share its pass with an earlier one along the same axis, which it depends on.

Where the earlier result moves, the running one is repaired. The term says how:

    a factor exp(x - top), with top the maximum of x          running * exp(old top - new top)
    a condition that the move makes false for all so far      start again, as for x == top

For the first, `online` rewrites the graph. The sum takes a `DECAY`, which is `exp(x - top)` for a
top that is kept finite, and what the source subtracts is applied once, after the sum. So masked
rows, infinities and NaN come out as in the source. No term's weight exceeds 1, so it is as stable.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from tvm import tirx

from ..guards import excesses_of, is_negative
from ..index import ZERO, Index, Loop
from ..space import strides_of
from ..value import (
    RUNS,
    TRUE,
    WIDE_FLOATS,
    Apply,
    Element,
    Integer,
    Maximum,
    Minimum,
    Reduction,
    Sum,
    Value,
    conjunction,
    conjuncts,
)
from .stages import Graph, Peak, Stage, extent_of, stages_behind, stages_in

# `exp(rate * (x - top))` of these operands, times a factor near 1 that depends only on the top.
DECAY, EXP2 = "decay", "exp2"

_LARGEST = float(np.finfo("float32").max)
_MASKED = -1e30  # At most this, a fill counts as minus infinity in a row that has other terms.
_HUGE = 2.0**27  # Neighbouring floats are at least 8 apart here.
_LEAST_RATE = 2.0**-64
_LONG_ROW = 16384  # A shorter one stays in registers, and needs no second pass.


class _Scaled(NamedTuple):
    """`core * factor`, or `core / factor`, for a positive constant."""

    core: Value
    operator: type = tirx.Mul
    factor: float = 1

    @property
    def rate(self) -> float:
        return self.factor if self.operator is tirx.Mul else 1 / self.factor

    def of(self, value: Value) -> Value:
        return value if self.factor == 1 else value.apply(self.operator, self.factor)


def with_peak(node: Value) -> Value:
    """Spell a maximum that starts from a number as `online` spells its own, to make them one."""
    match node:
        case Apply(operator=tirx.Max, operands=(start, Maximum() as top)):
            if top.dtype in WIDE_FLOATS and start.number == start.number is not None:
                scaled = _scaled(top.term, top.over)
                peak = scaled.of(Peak("float32", top.over, scaled.core))
                return start.apply(tirx.Max, peak.cast(top.dtype))
    return node


def online(graph: Graph) -> Graph:
    """Rewrite the sums of exponentials that are long, or that take or make a contraction."""
    rewrites = []

    def rule(stage: Stage) -> Value | None:
        total = stage.value
        if not isinstance(total, Sum) or total.dtype != "float32":
            return None
        if not (weighted := _Weighted.of(total)):
            return None
        is_short = (extent_of(total.over).constant or math.inf) <= _LONG_ROW
        has_product = weighted.is_contraction or any(
            len(x.axes) > 1 and isinstance(x.value, Sum) for x in stages_in(weighted.exponent)
        )
        if (is_short or _is_across(weighted.exponent, total.over)) and not has_product:
            return None
        if value := weighted.rewritten(graph, stage):
            rewrites.append(f"{stage} runs online, beside the maximum that it subtracts")
        return value

    graph = graph.rewritten(rule)
    return replace(graph, rewrites=(*graph.rewrites, *dict.fromkeys(rewrites)))


@dataclass(frozen=True, eq=False)
class _Weighted:
    """A sum with the factor `call`, which is `exp(rate * (exponent - offset))`, under a `guard`."""

    total: Sum
    guard: Value
    term: Value
    call: Value
    exponent: Value
    offset: Value
    rate: float

    @classmethod
    def of(cls, total: Sum) -> "_Weighted | None":
        guard, term = guard_and_term(total.term, lambda x: x.is_zero())
        for call in (x for x in factors_in(term) if x.is_a("tirx.exp", "tirx.exp2")):
            power = _by_constant(_unrounded(call.children[0]))
            difference = _unrounded(power.core)
            if difference.is_a(tirx.Sub) and difference.dtype in WIDE_FLOATS:
                exponent, offset = difference.children
                rate = power.rate * (math.log(2) if call.is_a("tirx.exp2") else 1)
                if offset.loops.isdisjoint(total.over) and _has_maximum(offset, total.over):
                    guard = conjunction([*conjuncts(guard), *_conditions_around(call, term)])
                    return cls(total, guard, term, call, exponent, offset.cast("float32"), rate)
        return None

    @property
    def is_contraction(self) -> bool:
        return self.exponent.loops < self.total.term.loops

    def rewritten(self, graph: Graph, stage: Stage) -> Value | None:
        """None where that would be less stable than the source."""
        over, table = self.total.over, graph.table
        order = [*stage.axes, *over]
        scaled = _scaled(self.guard.choose(self.exponent, Peak.identity(self.exponent.dtype)), over)
        top = table.read("top", Peak("float32", over, scaled.core), order)
        if top.tensor not in stages_behind([self.offset]) and not self._has_their_masks():
            return None
        rate = Value.constant(scaled.rate * self.rate, "float32")
        decay = Apply("float32", DECAY, (scaled.core, top, rate))
        term, later = _with_factor(self.term, self.call, decay.cast(self.call.dtype), over)
        halves = (x for x in term.nodes() if x.dtype == "float16" and decay in factors_in(x))
        if later and any(len(factors_in(x)) > 1 for x in halves):
            return None  # They might overflow, as the division now comes after the rounding.
        others = [x for x in factors_in(self.term) if x is not self.call and x.loops & set(over)]
        if self.is_contraction and all(isinstance(_unrounded(x), Element) for x in others):
            # A weight of zero stands for the guard, but for its parts that can mask the other side.
            masked = {x: _masked(_unrounded(x), self.guard).cast(x.dtype) for x in others}
            term = term.replaced(masked)
        elif others:
            term = self.guard.choose(term, Sum.identity(term.dtype))
        total = table.read(stage.buffer.name, Sum("float32", over, term), order)
        slope, level = _line(top, rate)
        rest = _clamped(top).apply(tirx.Mul, -1).apply("tirx.fma", slope, level).apply("tirx.exp2")
        # Their maximum of the same terms differs only in a row of NaNs, whose sum is NaN anyway.
        same = (x for x, term in self._their_terms.items() if _scaled(term, over) == scaled)
        offset = self.offset.replaced({x: scaled.of(top).cast(x.dtype) for x in same})
        gap = _clamped(scaled.of(top)).apply(tirx.Sub, offset)
        gap = gap if self.rate == 1 else gap.apply(tirx.Mul, self.rate)
        factor = rest.apply(tirx.Mul, gap.apply("tirx.exp"))
        for operator, operand in later:
            factor = factor.apply(operator, operand.cast("float32"))
        # The source sums no term of an empty row, nor of one that its guard leaves empty.
        has_terms = Integer("int64", extent_of(over)).apply(RUNS)
        if not _sees_a_term(self.guard, over):
            flags = Maximum("bool", over, self.guard)
            has_terms = table.read("has_terms", flags, order)
        return total.apply(tirx.Mul, has_terms.choose(factor, Value.constant(0, "float32")))

    @cached_property
    def _their_terms(self) -> dict[Value, Value]:
        """Each maximum along these loops that the offset reads, with its term."""
        over, terms = self.total.over, dict[Value, Value]()
        for load in self.offset.find(Element):
            if not (isinstance(top := load.tensor, Stage) and isinstance(top.value, Maximum)):
                continue
            if [x.extent for x in top.value.over] == [x.extent for x in over]:
                terms[load] = top.at(load.indices, list(map(Index.of, over)))
        return terms

    def _has_their_masks(self) -> bool:
        """Whether it omits each term that the source's maxima do, which might dwarf the rest."""
        ours = {*conjuncts(self.guard), *_conditions_in(self.exponent)}
        rest = self.offset.replaced({x: Value.constant(0, x.dtype) for x in self._their_terms})
        others = (x.value for x in stages_behind([rest]) if isinstance(x.value, Maximum))
        terms = [*self._their_terms.values(), *others]
        return ours.issuperset(test for term in terms for test in _conditions_in(term))


def decayed(decay: Value) -> Value:
    """A `DECAY` in plain operations: a multiply-add and an `EXP2` for each term."""
    x, top, rate = decay.children
    slope, level = _line(top, rate)
    return x.apply("tirx.fma", slope, level.apply(tirx.Mul, -1)).apply(EXP2)


def are_weights(value: Value, dtype: str) -> bool:
    """Whether a dot may take these float32s as a sum of parts of that dtype."""
    decays = [x.is_a(DECAY) for x in factors_in(value)]
    has_range = dtype == "bfloat16" or (dtype == "float16" and all(decays))
    return value.dtype == "float32" and any(decays) and has_range


def references(total: Reduction, earlier: Sequence[Reduction]) -> list[Reduction] | None:
    """Those of the `earlier` ones that its term reads, or None unless it can be repaired for all.

    They all run over one loop, and their own terms are hidden from this one's.
    """

    def reads(value: Value, hidden: Sequence[Value] = ()) -> list[Reduction]:
        nodes = value.nodes(lambda x: () if x in earlier or x in hidden else x.children)
        return [x for x in earlier if x in nodes]

    causes = _causes(total)
    parts = [x for cause, top in causes.items() for x in cause.children if x is not top]
    if reads(total.term, [*causes]) or any(map(reads, parts)):
        return None
    return reads(total.term)


def repaired(
    total: Reduction,
    running: Value,
    old: Mapping[Value, Value],
    end: Value,
    kept: Callable[[Value], Value] = lambda value: value,
) -> Value:
    """What a running result becomes as each reference moves on from its `old` value.

    It holds the terms before `end`. All that is read of the references passes through `kept`.
    """
    for cause, top in _causes(total).items():
        if top not in old:
            continue
        if cause.is_a(DECAY):
            running = running.apply(
                tirx.Mul, kept(_decay_between(old[top], top, cause.children[2]))
            )
        else:
            holds = (
                old[top].apply(tirx.EQ, top)
                if cause.is_a(tirx.EQ)
                else top.apply(tirx.LT, end.cast(top.dtype))
            )
            running = kept(holds).choose(running, total.identity(total.dtype).cast(running.dtype))
    return running


def guards_of(total: Reduction) -> list[Value]:
    """Conditions without any of which a term adds nothing."""
    guard, term = guarded_term(total)
    decays = [x for x in factors_in(term) if x.is_a(DECAY)] if isinstance(total, Sum) else []
    return [*conjuncts(guard), *(x for decay in decays for x in guards_of_decay(decay))]


def guards_of_decay(decay: Value) -> list[Value]:
    return conjuncts(guard_and_term(decay.children[0], lambda x: x is Peak.identity(x.dtype))[0])


def _causes(total: Reduction) -> dict[Value, Value]:
    """Each part of the term whose change can be repaired, with the reduction that changes it."""
    guard, term = guarded_term(total)
    conditions, causes = conjuncts(guard), dict[Value, Value]()
    decays = [x for x in factors_in(term) if x.is_a(DECAY)] if isinstance(total, Sum) else []
    if len(decays) == 1:
        causes[decays[0]] = decays[0].children[1]
    for test in (x for x in conditions if x.is_a(tirx.EQ, tirx.GT)):
        x, top = test.children
        if not isinstance(top, Maximum | Minimum) or top.over != total.over:
            continue
        among, candidate = guarded_term(top)
        is_place = isinstance(x, Integer) and x.index == Index.of(total.over[0])
        if test.is_a(tirx.GT):
            is_cause = is_place and isinstance(top, Maximum)
        else:
            is_cause = {*conjuncts(among)} <= {TRUE, *conditions}
        causes |= {test: top} if is_cause and candidate is x else {}
    return causes


def _decay_between(old: Value, new: Value, rate: Value) -> Value:
    return _line(old, rate)[1].apply(tirx.Sub, _line(new, rate)[1]).apply(EXP2)


def _line(top: Value, rate: Value) -> tuple[Value, Value]:
    """The slope and the level of `exp2(x * slope - level)`.

    The level is a rounded product and the other is not, so in a huge row even the top would miss it
    by far. There only the top counts, whatever the slope, so that is a power of two: the next, or 1
    where that would overflow.
    """
    top, slope = _clamped(top), (rate.number or 0) * math.log2(math.e)
    size, exact = top.apply("tirx.fabs"), 2.0 ** math.ceil(math.log2(slope))
    chosen = Value.constant(min(exact, 1), "float32")
    choices = [(_LARGEST / exact, exact)] * (exact > 1) + [(min(_HUGE / slope, _LARGEST), slope)]
    for limit, value in choices:
        chosen = size.apply(tirx.LT, limit).choose(Value.constant(value, "float32"), chosen)
    return chosen, top.apply(tirx.Mul, chosen).apply(tirx.Max, -_LARGEST)  # which no add can fuse


def _clamped(value: Value) -> Value:
    return value.apply(tirx.Max, -_LARGEST).apply(tirx.Min, _LARGEST)


def _conditions_around(factor: Value, term: Value) -> list[Value]:
    """Those without which the term, of which it is a factor, is zero."""
    if term is factor:
        return []
    inner = next(part for part in _parts(term) if factor in factors_in(part))
    own = conjuncts(term.children[0]) if term.is_choice() else []
    return [*own, *_conditions_around(factor, inner)]


def _conditions_in(value: Value) -> list[Value]:
    return [test for x in value.nodes() if x.is_choice() for test in conjuncts(x.children[0])]


def _masked(load: Value, guard: Value) -> Value:
    own = [test for test in conjuncts(guard) if test.loops <= load.loops]
    return conjunction(own).choose(load, Value.constant(0, load.dtype))


def _is_across(term: Value, over: Sequence[Loop]) -> bool:
    """Whether its loads adjoin along other loops, so that warps would meet at each step."""
    walks = strides_of(load.address for load in term.find(Element) if load.loops > set(over))
    return any(x not in over and step == 1 for walk in walks for x, step in walk.items())


def _has_maximum(offset: Value, over: Sequence[Loop]) -> bool:
    totals = (x.value for x in stages_behind([offset]) if isinstance(x.value, Maximum))
    return any(extent_of(total.over) == extent_of(over) for total in totals)


def guard_and_term(term: Value, is_nothing: Callable[[Value], bool]) -> tuple[Value, Value]:
    guards = []
    while term.is_choice() and any(map(is_nothing, term.children[1:])):
        condition, then, otherwise = term.children
        is_plain = is_nothing(otherwise)
        guards.append(condition if is_plain else condition.apply(tirx.Not))
        term = then if is_plain else otherwise
    return conjunction(part for guard in guards for part in conjuncts(guard)), term


def guarded_term(total: Reduction) -> tuple[Value, Value]:
    """The condition on which a term counts, and the term then."""
    return guard_and_term(total.term, lambda x: x is total.identity(x.dtype))


def _unrounded(value: Value) -> Value:
    while value.is_a(tirx.Cast) and {value.dtype, value.children[0].dtype} <= WIDE_FLOATS:
        value = value.children[0]
    return value


def _parts(node: Value) -> tuple[Value, ...]:
    """The children that it is in proportion to."""
    if node.is_a(tirx.Div):
        return node.children[:1]
    if node.is_choice() and node.children[2].is_zero():
        return node.children[1:2]
    return node.children if node.is_a(tirx.Mul) or _unrounded(node) is not node else ()


def factors_in(term: Value) -> list[Value]:
    """Each as often as it is a factor."""
    return [x for part in _parts(term) for x in factors_in(part)] or [term]


def _with_factor(
    term: Value, old: Value, new: Value, over: Sequence[Loop]
) -> tuple[Value, list[tuple[type, Value]]]:
    """The term with another factor, and without those that wait for other reductions of the row."""
    if term is old:
        return new, []
    at = term.children.index(next(part for part in _parts(term) if old in factors_in(part)))
    inner, later = _with_factor(term.children[at], old, new, over)
    other = term.children[at - 1]
    is_pair = isinstance(term, Apply) and len(term.children) == 2
    if is_pair and other.loops.isdisjoint(over) and stages_in(other):
        return inner, [*later, (tirx.Div if term.is_a(tirx.Div) else tirx.Mul, other)]
    children = (inner if n == at else x for n, x in enumerate(term.children))
    return term.with_children(tuple(children)), later


def _by_constant(value: Value) -> _Scaled:
    if value.dtype == "float32" and value.is_a(tirx.Mul, tirx.Div):
        operator = tirx.Mul if value.is_a(tirx.Mul) else tirx.Div
        for core, factor in (value.children, value.children[::-1])[: 1 + (operator is tirx.Mul)]:
            if _LEAST_RATE < (factor.number or 0) < 1 / _LEAST_RATE:
                return _Scaled(core, operator, factor.number or 0)
    return _Scaled(value)


def _scaled(term: Value, over: Sequence[Loop]) -> _Scaled:
    """A maximum's term in float32, with its masks joined. A scale waits if it cannot overflow."""

    def is_masked(fill: Value) -> bool:
        return fill.number is not None and not fill.number > -math.inf

    guard, inner = guard_and_term(_masks_outside(term.cast("float32")), is_masked)
    if inner.is_choice() and any(
        len(x.axes) > 1 and isinstance(x.value, Sum) for x in stages_in(inner)
    ):
        wider, core = guard_and_term(inner, lambda x: (x.number or 0) <= _MASKED)
        if _sees_a_term(wider := guard.apply(tirx.And, wider), over):
            guard, inner = wider, core
    scaled = _by_constant(inner)
    scaled = scaled if scaled.rate < 1 or scaled.core.is_a("tirx.tanh") else _Scaled(inner)
    return scaled._replace(core=guard.choose(scaled.core, Peak.identity("float32")))


def _masks_outside(value: Value) -> Value:
    """Move roundings into a choice, of which one side is a constant."""
    if _unrounded(value) is not value:
        inner = _masks_outside(value.children[0])
        if inner.is_choice() and any(x.number is not None for x in inner.children[1:]):
            sides = (_masks_outside(x.cast(value.dtype)) for x in inner.children[1:])
            return inner.children[0].choose(*sides)
    return value


def _sees_a_term(guard: Value, over: Sequence[Loop]) -> bool:
    """Whether the guard holds for some term of each row that has any."""
    if guard is TRUE:
        return True
    excesses, step = excesses_of(guard), over[0]
    if excesses is None or len(over) > 1:
        return False
    lasts = [x for x in (Index.of(step) - 1 - excess for excess in excesses) if step not in x.loops]
    places = [ZERO, *(last for last in lasts if last.is_below(step.extent))]
    return any(all(is_negative(x.substitute({step: at})) for x in excesses) for at in places)
