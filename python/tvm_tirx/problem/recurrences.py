"""Matches the update of a running value to a sum, a maximum or a minimum of terms.

total = (0 if k == 0 else total) + x[k]        is        0 + sum over k of x[k]
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce

from tvm import tirx

from .guards import excesses_of
from .index import ZERO, Division, Index, Loop
from .value import (
    RUNS,
    STARTS,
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
    conjuncts,
)

MAX_ADDENDS = 16

type Term = tuple[type, Value]  # with the operation that takes it in
type Restart = tuple[Value, Value]  # a condition that implies the first iteration, and a start
type _Parts = tuple[Restart | None, list[Term]]

_OPERATIONS: dict[type[Reduction], tuple[type, ...]] = {
    Sum: (tirx.Add, tirx.Sub),
    Maximum: (tirx.Max, tirx.Or),
    Minimum: (tirx.Min, tirx.And),
}


@dataclass(frozen=True, eq=False)
class Recurrence:
    """Each iteration of `loop` takes the `terms` into `previous`."""

    kind: type[Reduction]
    loop: Loop
    previous: Element
    restart: Restart | None
    terms: list[Term]

    @classmethod
    def of(cls, update: Value, previous: Element, loop: Loop) -> "Recurrence | None":
        for kind in _OPERATIONS:
            if (parts := _Splitter(kind, loop, previous).split(update)) and _carrier(
                kind, previous
            ):
                return cls(kind, loop, previous, *parts)
        return None

    def total(self, resolved: Callable[[Value], Value], last: Index | None = None) -> Value:
        """The value after the loop, or after its iteration `last`."""
        dtype = _carrier(self.kind, self.previous)
        total = start_of(self.previous.cast(dtype), self.restart, self.loop)
        for operation, term in self._merged(dtype):
            part = self._reduced(resolved(term), dtype, last)
            is_first = total is self.kind.identity(dtype) and operation is not tirx.Sub
            total = part if is_first else total.apply(operation, part)
        return total.cast(self.previous.dtype)

    def _merged(self, dtype: str) -> list[Term]:
        """Each product has a sum of its own, and all other terms share one."""
        products = [x for x in self.terms if self.kind is Sum and _is_product(x[1], self.loop)]
        others = [self._signed(x, dtype) for x in self.terms if x not in products]
        combine = self.kind.combine
        joined = [(combine, reduce(lambda a, b: a.apply(combine, b), others))] if others else []
        return products + joined

    def _signed(self, term: Term, dtype: str) -> Value:
        operation, value = term
        value = widened(value, dtype)
        if operation is not tirx.Sub:
            return value
        is_float = "float" in dtype
        return (
            value.apply(tirx.Mul, -1)
            if is_float
            else Value.constant(0, dtype).apply(*term[:1], value)
        )

    def _reduced(self, term: Value, dtype: str, last: Index | None) -> Value:
        if last is not None:
            step = Loop(self.loop.name, self.loop.extent)
            term = widened(term.substitute({self.loop: Index.of(step)}), dtype)
            is_taken = Apply(
                "bool", tirx.LE, (Integer("int64", Index.of(step)), Integer("int64", last))
            )
            return self.kind(dtype, (step,), is_taken.choose(term, self.kind.identity(dtype)))
        if isinstance(term, self.kind) and term.dtype == dtype:
            return self.kind(dtype, (self.loop, *term.over), term.term)
        return self.kind(dtype, (self.loop,), term)


def widened(term: Value, dtype: str) -> Value:
    """A sum's term in the dtype that carries the sum, in which its products are not rounded."""
    if term.dtype == dtype or "float" not in dtype:
        return term.cast(dtype)
    if term.is_a(tirx.Mul):
        return Apply(dtype, tirx.Mul, tuple(widened(x, dtype) for x in term.children))
    if term.is_choice() and any(side.is_zero() for side in term.children[1:]):
        return term.children[0].choose(*(widened(x, dtype) for x in term.children[1:]))
    return term.cast(dtype)


def start_of(previous: Value, restart: Restart | None, loop: Loop) -> Value:
    """A running value before it takes any term. Its loads are still those of an iteration."""
    if restart:
        condition, start = restart
        is_init = any(part.is_a(STARTS) for part in conjuncts(condition))
        runs = TRUE if is_init else Integer("int64", loop.extent).apply(RUNS)
        previous = condition.apply(tirx.And, runs).choose(start.cast(previous.dtype), previous)
    return previous.substitute({loop: ZERO})


def first_iteration_choice(value: Value, loop: Loop) -> tuple[Value, Value, Value] | None:
    """Match a choice, and return a condition that implies the first iteration, and both sides."""
    if not value.is_choice():
        return None
    condition, then, otherwise = value.children
    if _implies_first(condition, loop):
        return condition, then, otherwise
    is_later = excesses_of(condition, holds=False) == [Index.of(loop) - 1]
    if is_later or (condition.is_a(tirx.NE) and _difference(condition) in _either_sign(loop)):
        return Integer("int64", Index.of(loop)).apply(tirx.EQ, 0), otherwise, then
    return None


def _either_sign(loop: Loop) -> tuple[Index, Index]:
    return Index.of(loop), Index.of(loop) * -1


def _difference(comparison: Value) -> Index | None:
    a, b = comparison.children
    return a.index - b.index if isinstance(a, Integer) and isinstance(b, Integer) else None


def _implies_first(condition: Value, loop: Loop) -> bool:
    """Whether it says that the loop is at zero, or that each digit of a fused loop is."""
    tests = (x.children[0] if x.is_a(STARTS) else x for x in conjuncts(condition))
    gaps = [gap for x in tests if x.is_a(tirx.EQ) and (gap := _difference(x)) is not None]
    digits = [x for gap in gaps for x in gap.atoms if isinstance(x, Division) and x.is_remainder]
    divisors = {x.dividend: x.divisor for x in digits if Index.of(x) in gaps}
    rest = Index.of(loop)
    while not any((gap * sign - rest).is_nonnegative for gap in gaps for sign in (1, -1)):
        if rest not in divisors:
            return False
        rest //= divisors.pop(rest)
    return True


def _carrier(kind: type[Reduction], previous: Element) -> str:
    """The dtype in which the terms are combined. A sum of 8-bit floats has none."""
    if kind is not Sum or previous.bits >= 32:
        return previous.dtype
    return "int32" if "int" in previous.dtype else "float32" * (previous.dtype in WIDE_FLOATS)


@dataclass(frozen=True, eq=False)
class _Splitter:
    kind: type[Reduction]
    loop: Loop
    previous: Element

    def split(self, value: Value) -> _Parts | None:
        if value is self.previous:
            return None, []
        if not self._has_previous(value):
            return None
        if choice := first_iteration_choice(value, self.loop):
            return self._restarted(*choice)
        if value.is_choice():
            return self._guarded(*value.children)
        if self._is_transparent(value):
            return self.split(value.children[0])
        if not (operands := self._operands(value)):
            return None
        running, term = operands
        if term[0] is not tirx.Sub and not self._has_previous(running[1]):
            running, term = term, running
        found = self.split(running[1])
        return found and (found[0], found[1] + self._terms(term))

    def _restarted(self, condition: Value, first: Value, later: Value) -> _Parts | None:
        """`x if k == 0 else total + x` starts from nothing, and takes each `x`."""
        if (found := self.split(later)) is None or found[0]:
            return None
        terms, wanted = found[1], Counter(found[1])
        given = Counter(self._flat((self.kind.combine, first), stop={x for _, x in terms}))
        if not terms:
            return (condition, first), []
        if not wanted <= given:
            return (condition, first), self._unless(condition, terms, holds=True)
        dtype = _carrier(self.kind, self.previous) or self.previous.dtype
        start = self.kind.identity(dtype)
        for operation, part in (given - wanted).elements():
            is_first = start is self.kind.identity(dtype) and operation is not tirx.Sub
            start = part.cast(dtype) if is_first else start.apply(operation, part.cast(dtype))
        return (condition, start), terms

    def _guarded(self, condition: Value, then: Value, otherwise: Value) -> _Parts | None:
        """`total + x if c else total` takes `x if c else 0`."""
        taken, skipped = self.split(then), self.split(otherwise)
        if not (taken and skipped) or self._has_previous(condition):
            return None
        is_first_taken = not skipped[0] and condition.substitute({self.loop: ZERO}) is TRUE
        if taken[0] != skipped[0] and not is_first_taken:
            return None
        a, b = Counter(taken[1]), Counter(skipped[1])
        terms = [*(a & b).elements(), *self._unless(condition, (a - b).elements(), holds=False)]
        return taken[0], terms + self._unless(condition, (b - a).elements(), holds=True)

    def _unless(self, condition: Value, terms: Iterable[Term], holds: bool) -> list[Term]:
        def guarded(operation: type, term: Value) -> Term:
            nothing = self.kind.identity(term.dtype)
            nothing = Value.constant(0, term.dtype) if operation is tirx.Sub else nothing
            return operation, condition.choose(*(term, nothing)[:: -1 if holds else 1])

        return [guarded(*term) for term in terms]

    def _terms(self, term: Term) -> list[Term]:
        """A term stays as it is written, unless it is made of products for the tensor cores."""
        parts = [x for x in self._flat(term) if not x[1].is_zero()] if self.kind is Sum else []
        return parts if parts and all(_is_product(x, self.loop) for _, x in parts) else [term]

    def _flat(self, term: Term, stop: Iterable[Value] = ()) -> list[Term]:
        found, pending = list[Term](), [term]
        while pending:
            if len(found) + len(pending) > MAX_ADDENDS:
                return [term]
            sign, node = pending.pop()
            if node not in stop and self._is_transparent(node):
                pending.append((sign, node.children[0]))
            elif node not in stop and (operands := self._operands(node)):
                flipped = {tirx.Add: tirx.Sub, tirx.Sub: tirx.Add} if sign is tirx.Sub else {}
                pending += [(flipped.get(x, x), value) for x, value in reversed(operands)]
            else:
                found.append((sign, node))
        return found

    def _operands(self, node: Value) -> list[Term]:
        if self.kind is Sum and node.is_a("tirx.fma"):
            x, y, z = node.children
            return [(tirx.Add, z), (tirx.Add, x.apply(tirx.Mul, y))]
        if not node.is_a(*_OPERATIONS[self.kind]):
            return []
        combine, (a, b) = self.kind.combine, node.children
        return [(combine, a), (tirx.Sub if node.is_a(tirx.Sub) else combine, b)]

    def _is_transparent(self, node: Value) -> bool:
        """Whether it is a rounding that a sum in float32 leaves out, or a cast that wraps as it."""
        if self.kind is not Sum or not node.is_a(tirx.Cast):
            return False
        both = node, node.children[0]
        if "int" in self.previous.dtype:
            fits = self.previous.bits, max(self.previous.bits, 32)
            return all("int" in x.dtype and fits[0] <= x.bits <= fits[1] for x in both)
        return {self.previous.dtype, *(x.dtype for x in both)} <= WIDE_FLOATS

    def _has_previous(self, value: Value) -> bool:
        return self.previous in value.nodes()


def _is_product(term: Value, loop: Loop) -> bool:
    """Whether it is a sum, or multiplies loads that run along the loop and along different axes."""
    while term.is_choice() and any(side.is_zero() for side in term.children[1:]):
        term = term.children[2 if term.children[1].is_zero() else 1]
    if not term.is_a(tirx.Mul):
        return isinstance(term, Sum)
    axes = {load.loops for load in term.find(Element) if loop in load.loops}
    return len(axes) > 1 or bool(term.find(Sum))
