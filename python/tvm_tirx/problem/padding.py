"""Reads the conditions of a sum as the zeros around one operand, and between its elements.

`X[(i - r) // 2] if (i - r) % 2 == 0 else 0` is `X` spread over 2 phases, at the position `i - r`.
"""

from collections.abc import Iterator, Set
from typing import NamedTuple

from tvm import tirx

from .guards import excesses_beyond, without_guards
from .index import ONE, ZERO, Division, Index
from .value import Apply, Element, Integer, Sum, Value


class PaddedAxis(NamedTuple):
    """An index of a load, which is `position // phases` where that leaves no remainder.

    Attributes:
        guards: Those of the sum that keep to this axis's elements, as the source has them.
        is_safe: It does not provably pass an edge that has no guard.
    """

    position: Index
    phases: int
    guards: frozenset[Index]
    is_safe: bool


def bare_sum(total: Sum) -> tuple[Sum, list[Value], set[Index]]:
    """As `without_guards`. That a remainder is zero is a guard too."""

    def as_bound(node: Value) -> Value:
        match node:
            case Apply(operator=tirx.EQ, operands=(Integer() as rest, zero)) if zero.is_zero():
                return rest.apply(tirx.LE, zero) if _remainder(rest.index) else node
        return node

    return without_guards(total.rewrite(as_bound))


def padded_axes(load: Element, guards: Set[Index]) -> list[PaddedAxis]:
    return [_axis(*axis, guards) for axis in zip(load.indices, load.tensor.shape, strict=True)]


def are_all_padding(axes: list[PaddedAxis], guards: Set[Index]) -> bool:
    return guards <= frozenset().union(*(axis.guards for axis in axes))


def _axis(index: Index, size: Index, guards: Set[Index]) -> PaddedAxis:
    position, phases, found = next(_spreadings(index, guards), (index, 1, set()))
    edges, is_safe = excesses_beyond(index, size), True
    for side, edge in enumerate(edges):
        # A bound on the position may lie anywhere between two elements.
        shifts = ((position + gap, (size - 1) * phases + 1 + 2 * gap) for gap in range(phases))
        spellings = guards & {edge, *(excesses_beyond(*shift)[side] for shift in shifts)}
        found |= spellings
        is_safe &= bool(spellings) or not edge.reaches_zero()
    return PaddedAxis(position, phases, frozenset(found), is_safe)


def _spreadings(index: Index, guards: Set[Index]) -> Iterator[tuple[Index, int, set[Index]]]:
    """Match an index to a quotient that a guard says is exact."""
    for atom in (x for x in index.atoms if isinstance(x, Division) and not x.is_remainder):
        position, phases = (index - atom) * atom.divisor + atom.dividend, atom.divisor.constant
        if not phases or index.terms.get((atom,)) != 1:
            continue
        for guard in guards:
            if (rest := _remainder(guard + ONE)) and rest.divisor == phases:
                gaps = (position + rest.dividend * sign for sign in (1, -1))
                if any(gap % phases == ZERO for gap in gaps):
                    yield position, phases, {guard}


def _remainder(index: Index) -> Division | None:
    match index.atoms:
        case (Division(is_remainder=True) as atom,) if index == Index.of(atom):
            return atom
    return None
