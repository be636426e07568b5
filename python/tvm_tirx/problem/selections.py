"""Spells a loop that keeps the best element so far, as an arg-max does, as plain reductions.

    if x[k] > best: best = x[k]; place = k      gives      top = max of x[k]
                                                           place = min of (k if x[k] == top)

An update that only compares and chooses is known from a few cases: a term that is worse, equal or
better, and NaN on either side. Sources differ in the last, and each keeps its own result.
"""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from tvm import tirx

from .index import ZERO, Index, Loop
from .recurrences import first_iteration_choice, start_of
from .value import (
    RUNS,
    TRUE,
    Apply,
    Element,
    Gather,
    Integer,
    Maximum,
    Minimum,
    Reduction,
    Value,
    conjunction,
    conjuncts,
)

_ORDER_ONLY: dict[Any, Callable[..., Any]] = {
    **{getattr(tirx, x.upper()): getattr(operator, x) for x in "eq ne lt le gt ge".split()},  # noqa: SIM905
    **dict.fromkeys((tirx.And, tirx.BitwiseAnd), operator.and_),
    **dict.fromkeys((tirx.Or, tirx.BitwiseOr), operator.or_),
    **dict.fromkeys((tirx.Not, tirx.BitwiseNot), operator.not_),
    tirx.Max: np.fmax,
    tirx.Min: np.fmin,
    "tirx.isnan": math.isnan,
}
_CASES = (0.0, 1.0), (1.0, 1.0), (2.0, 1.0), (math.nan, 1.0), (1.0, math.nan), (math.nan, math.nan)


class _Takes(NamedTuple):
    """Whether an update takes the term, in each of `_CASES`."""

    lesser: bool
    equal: bool
    greater: bool
    nan: bool
    over_nan: bool
    nan_over_nan: bool


def selected(
    previous: Element,
    updates: Mapping[Element, Value],
    loop: Loop,
    at_start: Callable[[Value], Value],
) -> Value | None:
    """The last value of the best element, or of something that is chosen with it."""
    for key in (x for x in updates if x in updates[previous].nodes()):
        running = _running(key, updates[key], loop)
        guard, update = _unguarded(updates[key], running, loop)
        if term := _other_side(update, running):
            start = at_start(_start(running, loop))
            selection = _Selection(loop, running, start, term, update, guard)
            if selection.is_valid:
                own = _running(previous, updates[previous], loop)
                if key is previous:
                    return selection.best()
                own_guard, update = _unguarded(updates[previous], own, loop)
                if own_guard is guard:
                    return selection.chosen(update, own, at_start(_start(own, loop)))
    return _by_place(previous, updates[previous], loop, at_start)


def _by_place(
    place: Element, update: Value, loop: Loop, at_start: Callable[[Value], Value]
) -> Value | None:
    """The last place of `if x[k] > x[place]: place = k`, whose best element is `x[place]`."""
    bests = [x for x in update.find(Gather) if place in x.operands]
    if len(bests) != 1 or not update.is_choice() or not (taken := _other_side(update, place)):
        return None
    best, operands = bests[0], [taken if x is place else x for x in bests[0].operands]
    indices = tuple(x.index for x in operands if isinstance(x, Integer))
    if len(indices) < len(operands) or loop in best.loops:
        return None
    term = Element(best.dtype, best.tensor, indices, None)
    sides = (best if side is place else term for side in update.children[1:])
    selection = _Selection(
        loop, best, at_start(best), term, update.children[0].choose(*sides), TRUE
    )
    return selection.chosen(update, place, at_start(place)) if selection.is_valid else None


def _running(previous: Element, update: Value, loop: Loop) -> Value:
    """The previous value as the update sees it, which in the first iteration may be a start."""
    choices = ((x, first_iteration_choice(x, loop)) for x in update.nodes())
    return next((x for x, choice in choices if choice and choice[2] is previous), previous)


def _unguarded(update: Value, running: Value, loop: Loop) -> tuple[Value, Value]:
    """The condition on which an iteration takes part, whatever came before, and its update then."""
    guards: list[Value] = []
    while update.is_choice() and update.children[2] is running:
        tests = conjuncts(update.children[0])
        free = [x for x in tests if not any(y.carrier is loop for y in x.find(Element))]
        if not free or (len(free) == len(tests) and running not in update.children[1].nodes()):
            break
        guards += free
        update = conjunction(x for x in tests if x not in free).choose(*update.children[1:])
    return conjunction(guards), update


def _start(running: Value, loop: Loop) -> Value:
    choice = first_iteration_choice(running, loop)
    return start_of(choice[2], choice[:2], loop) if choice else running


def _other_side(update: Value, running: Value) -> Value | None:
    sides = update.children[-2:] if update.is_choice() or update.is_a(tirx.Max, tirx.Min) else ()
    return sides[sides[0] is running] if running in sides else None


def _evaluate(root: Value, given: Mapping[Value, Any]) -> Any:
    """Raises `KeyError` if it does more than compare and choose."""
    known = dict(given)
    for node in root.nodes(lambda x: () if x in given else x.children):
        if node not in known:
            operands = [known[child] for child in node.children]
            if node.is_choice():
                known[node] = operands[1 if operands[0] else 2]
            else:
                known[node] = _ORDER_ONLY[getattr(node, "operator", None)](*operands)
    return known[root]


@dataclass(frozen=True, eq=False)
class _Selection:
    loop: Loop
    running: Value
    start: Value
    term: Value
    update: Value
    guard: Value

    @cached_property
    def takes(self) -> _Takes | None:
        """Of the best element itself. It is the same either way if the two are equal, or NaN."""
        places: dict[Value, int] = {x: 1 for x in self.update.find(Integer) if self._ascends(x)}
        places |= {x: 0 for test in self._tests(places) for x in test.children if x not in places}
        results = self._results(self.update, places)
        if results is None:
            return None
        took = [repr(float(x)) == repr(case[0]) for x, case in zip(results, _CASES, strict=True)]
        return self._plausible(_Takes(*took)._replace(equal=False, nan_over_nan=False))

    @property
    def is_valid(self) -> bool:
        is_free = not any(x.carrier is self.loop for x in self.term.find(Element) if x in self._own)
        return is_free and self.takes is not None and self.takes.lesser != self.takes.greater

    def best(self) -> Value:
        assert self.takes
        joined = self.start.apply(self._kind.combine, self._extreme)
        if self._resets:
            return self._has_nan.choose(self._extreme, joined)
        if self.takes.nan:
            joined = self._has_nan.choose(Value.constant(math.nan, joined.dtype), joined)
        stays = not self.takes.over_nan and self._may_start_as_nan
        return self.start.apply("tirx.isnan").choose(self.start, joined) if stays else joined

    def chosen(self, update: Value, running: Value, start: Value) -> Value | None:
        """The last value of one that takes a payload whenever the best element takes a term."""
        if not update.is_choice() or (payload := _other_side(update, running)) is None:
            return None
        condition = update.children[0]
        condition = condition.apply(tirx.Not) if update.children[1] is running else condition
        places = {payload: 1, running: 0} if self._ascends(payload) else {}
        if (results := self._results(condition, places)) is None:
            return None
        takes = self._plausible(_Takes(*map(bool, results)))
        is_in_step = takes._replace(equal=False, nan_over_nan=False) == self.takes
        if not is_in_step or (takes.over_nan and takes.nan_over_nan != takes.nan):
            return None
        if takes.nan_over_nan and not takes.nan:
            return None

        def after(term: Value, place: Value) -> Value:
            given = {self.term: term, self.running: self.start, running: start}
            taken = self._at(payload, place)
            holds = condition.replaced(given | {payload: taken} if places else given)
            return holds.apply(tirx.And, self._runs).choose(taken, start)

        is_best = self._counts.apply(tirx.And, self.term.apply(tirx.EQ, self._extreme))
        place = self._place(is_best, is_last=takes.equal)
        result = after(self._extreme, place)
        if self._resets:
            later = self._extreme.apply("tirx.isnan").choose(self._last_nan, place)
            return self._has_nan.choose(self._at(payload, later), result)
        if not takes.nan:
            return result
        nan = self._last_nan if takes.nan_over_nan else self._place(self._is_nan, is_last=False)
        is_found = nan.apply(tirx.GE, 0).apply(tirx.And, nan.apply(tirx.LT, self._end))
        return is_found.choose(after(Value.constant(math.nan, self.term.dtype), nan), result)

    @property
    def _own(self) -> list[Value]:
        return self.running.nodes()

    def _tests(self, places: Mapping[Any, int]) -> list[Apply]:
        """The comparisons of the iteration's place with the place that is kept."""
        nodes = self.update.nodes(lambda x: () if x in (self.term, self.running) else x.children)
        tests = (x for x in nodes if isinstance(x, Apply) and x.dtype == "bool")
        return [
            x
            for x in tests
            if len(x.children) == 2
            and not places.keys().isdisjoint(x.children)
            and any(isinstance(y, Element) or y.is_choice() for y in x.children)
            and self.running not in x.children
            and self.term not in x.children
        ]

    def _results(self, value: Value, places: Mapping[Any, int]) -> list[Any] | None:
        try:
            return [_evaluate(value, {**places, self.term: x, self.running: y}) for x, y in _CASES]
        except KeyError:
            return None

    def _plausible(self, takes: _Takes) -> _Takes:
        """With the cases that cannot arise all alike."""
        if "float" not in self.term.dtype:
            takes = takes._replace(nan=False)
        if takes.nan or self._may_start_as_nan:
            return takes
        return takes._replace(over_nan=False, nan_over_nan=False)

    def _ascends(self, value: Value) -> bool:
        form = value.index.affine() if isinstance(value, Integer) else None
        return form is not None and (form[1].get(self.loop, ZERO) - 1).is_nonnegative

    @property
    def _may_start_as_nan(self) -> bool:
        number = self.start.number
        return "float" in self.term.dtype and (number is None or math.isnan(number))

    @property
    def _kind(self) -> type[Reduction]:
        return Maximum if self.takes and self.takes.greater else Minimum

    @property
    def _resets(self) -> bool:
        """Whether NaN replaces the best, and is itself replaced, so that only later terms count."""
        return bool(self.takes and self.takes.nan and self.takes.over_nan)

    @property
    def _counts(self) -> Value:
        is_later = self._step.apply(tirx.GT, self._last_nan) if self._resets else TRUE
        return self.guard.apply(tirx.And, is_later)

    @property
    def _extreme(self) -> Value:
        term = self._counts.choose(self.term, self._kind.identity(self.term.dtype))
        return self._kind(term.dtype, (self.loop,), term)

    @property
    def _is_nan(self) -> Value:
        return self.guard.apply(tirx.And, self.term.apply("tirx.isnan"))

    @property
    def _last_nan(self) -> Value:
        return self._place(self._is_nan, is_last=True)

    @property
    def _has_nan(self) -> Value:
        return self._last_nan.apply(tirx.GE, 0)

    @property
    def _runs(self) -> Value:
        """Whether any iteration takes part."""
        if self.guard is not TRUE:
            return self._place(self.guard, is_last=True).apply(tirx.GE, 0)
        return Integer("int64", self.loop.extent).apply(RUNS)

    @property
    def _step(self) -> Value:
        is_long = (self.loop.extent.constant or 0) >= 2**31
        return Integer("int64" if is_long else "int32", Index.of(self.loop))

    @property
    def _end(self) -> Value:
        return Integer(self._step.dtype, self.loop.extent)

    def _place(self, condition: Value, is_last: bool) -> Value:
        """The first or last iteration in which it holds. If there is none, one beyond the loop."""
        kind, dtype = Maximum if is_last else Minimum, self._step.dtype
        return kind(dtype, (self.loop,), condition.choose(self._step, kind.identity(dtype)))

    def _at(self, value: Value, place: Value) -> Value:
        """The value in the iteration at `place`."""
        if isinstance(value, Integer) and (form := value.index.affine()):
            stride = form[1].get(self.loop, ZERO)
            rest, moved = (value.index - stride * self.loop).lightest(), place.cast(value.dtype)
            moved = moved if stride == 1 else moved.apply(tirx.Mul, Integer(value.dtype, stride))
            return moved if rest == 0 else moved.apply(tirx.Add, Integer(value.dtype, rest))
        if self.loop not in value.loops:
            return value
        if isinstance(value, Apply):
            return value.with_children(tuple(self._at(x, place) for x in value.children))
        term = self._step.apply(tirx.EQ, place).choose(value, Maximum.identity(value.dtype))
        return Maximum(value.dtype, (self.loop,), term)
