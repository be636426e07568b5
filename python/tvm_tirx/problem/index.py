"""Index arithmetic: integer polynomials over loops, symbols and floor divisions.

TVM's analyzer does not expand products of symbols, so it cannot see that `(i * S + j) * K` and
`i * (S * K) + j * K` are one address. In this normal form equal indices compare equal. A loop knows
its own range, so proofs need no context; a proof that fails only ever causes a refusal.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from tvm.ir import Var

from ..errors import Unsupported

if TYPE_CHECKING:
    from .tensor import SymbolicTensor

MAX_INDEX_WEIGHT = 200
_NODES: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()


class Interned(type):
    """A metaclass for hash-consing: equal nodes are one object, so comparing them costs nothing."""

    def __call__(cls, *fields: Any) -> Any:
        key = (cls, *fields)
        node = _NODES.get(key)
        if node is None:
            node = _NODES[key] = super().__call__(*fields)
        return node


@dataclass(frozen=True, eq=False)
class Atom:
    """An unknown of a polynomial. `rank` orders the factors of a term."""

    rank: int = field(default_factory=itertools.count().__next__, init=False, repr=False)


@dataclass(frozen=True, eq=False)
class Symbol(Atom):
    """An integer that is fixed for the call. A size is never negative."""

    var: Var
    is_size: bool
    typical: int = 0  # if the function says so


@dataclass(frozen=True, eq=False)
class Loop(Atom):
    """An integer in `[0, extent)`. The extent depends on no loop."""

    name: str
    extent: Index


@dataclass(frozen=True, eq=False)
class Division(Atom, metaclass=Interned):
    """`dividend % divisor` or `dividend // divisor`. The divisor is positive and has no loop."""

    dividend: Index
    divisor: Index
    is_remainder: bool


@dataclass(frozen=True, eq=False)
class BitPair(Atom, metaclass=Interned):
    """Bits `2 * number` and `2 * number + 1` of a byte in a tensor: a 2:4 position."""

    tensor: SymbolicTensor
    indices: tuple[Index, ...]
    number: Index


Monomial = tuple[Atom, ...]


class Index:
    """A sum of terms, each an integer coefficient times a product of atoms."""

    def __init__(self, terms: Iterable[tuple[Monomial, int]]) -> None:
        merged: dict[Monomial, int] = {}
        for atoms, coefficient in terms:
            merged[atoms] = merged.get(atoms, 0) + coefficient
        self.terms = {atoms: coefficient for atoms, coefficient in merged.items() if coefficient}

    @staticmethod
    def of(value: Index | Atom | int) -> Index:
        if isinstance(value, Index):
            return value
        return Index([((), value) if isinstance(value, int) else ((value,), 1)])

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int):
            return self.constant == other
        return isinstance(other, Index) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __add__(self, other: Index | Atom | int) -> Index:
        return Index([*self.terms.items(), *Index.of(other).terms.items()])

    def __sub__(self, other: Index | Atom | int) -> Index:
        return Index([*self.terms.items(), *((a, -c) for a, c in Index.of(other).terms.items())])

    def __mul__(self, other: Index | Atom | int) -> Index:
        pairs = itertools.product(self.terms.items(), Index.of(other).terms.items())
        terms = ((tuple(sorted(a + b, key=lambda x: x.rank)), c * d) for (a, c), (b, d) in pairs)
        return Index(terms)._checked()

    def __divmod__(self, divisor: Index) -> tuple[Index, Index]:
        """Floor division by a positive divisor, resolved as far as the loops' ranges allow."""
        if divisor == 1:
            return self, ZERO
        whole = self._multiples_of(divisor)
        rest = self - whole * divisor
        if rest == 0 or divisor == 0 or rest.is_below(divisor):
            return whole, rest
        if rest == -1:
            return whole - 1, divisor - 1
        if split := rest._above_low_digits(divisor):
            high, radix = split
            above, below = divmod(high, divisor._multiples_of(radix))
            return whole + above, below * radix + (rest - high * radix)
        quotient, remainder = Division(rest, divisor, False), Division(rest, divisor, True)
        return (whole + quotient)._checked(), Index.of(remainder)

    def __floordiv__(self, divisor: Index | int) -> Index:
        return divmod(self, Index.of(divisor))[0]

    def __mod__(self, divisor: Index | int) -> Index:
        return divmod(self, Index.of(divisor))[1]

    @cached_property
    def constant(self) -> int | None:
        return None if any(self.terms) else self.terms.get((), 0)

    @cached_property
    def atoms(self) -> tuple[Atom, ...]:
        return tuple(dict.fromkeys(atom for atoms in self.terms for atom in atoms))

    @cached_property
    def loops(self) -> frozenset[Loop]:
        return frozenset().union(*map(_loops_in, self.atoms))

    @cached_property
    def bit_pairs(self) -> frozenset[BitPair]:
        return frozenset().union(*map(_bit_pairs_in, self.atoms))

    @cached_property
    def weight(self) -> int:
        """The number of atoms in this index, nested ones included."""
        atoms = [atom for atoms in self.terms for atom in atoms]
        return len(atoms) + sum(a.dividend.weight for a in atoms if isinstance(a, Division))

    def substitute(self, values: Substitution) -> Index:
        if self.loops.isdisjoint(values) and self.bit_pairs.isdisjoint(values):
            return self
        return self.with_atoms({atom: _substitute(atom, values) for atom in self.atoms})

    def without_remainders(self) -> Index:
        """Spell `x % d` as `x - x // d * d`, so that the digits of a reshape cancel."""
        remainders = [a for a in self.atoms if isinstance(a, Division) and a.is_remainder]
        return self.with_atoms({atom: _remainder_as_difference(atom) for atom in remainders})

    def lightest(self) -> Index:
        """The shorter of the spellings with and without remainders."""
        return min(self, self.without_remainders(), key=lambda form: form.weight)

    def affine(self) -> tuple[Index, dict[Loop, Index]] | None:
        """The offset and each loop's stride, if this is `offset + sum(loop * stride)`."""
        offset, strides = ZERO, dict[Loop, Index]()
        for atoms, coefficient in self.without_remainders().terms.items():
            fixed = Index([(tuple(a for a in atoms if not _loops_in(a)), coefficient)])
            match [atom for atom in atoms if _loops_in(atom)]:
                case []:
                    offset += fixed
                case [Loop() as loop]:
                    strides[loop] = strides.get(loop, ZERO) + fixed
                case _:
                    return None
        return offset, strides

    def bound(self, upper: bool) -> Index | None:
        """An inclusive bound over all values of the loops, in terms of the symbols."""
        total = ZERO
        for atoms, coefficient in self.terms.items():
            term = Index.of(coefficient)
            if any(map(_loops_in, atoms)) and not all(map(_is_nonnegative, atoms)):
                return None
            for atom in atoms:
                extreme = _bound(atom, upper == (coefficient > 0))
                if extreme is None:
                    return None
                term *= extreme
            total += term
        return total

    @cached_property
    def is_nonnegative(self) -> bool:
        """Whether this is provably at least zero."""
        if all(c > 0 and all(map(_is_nonnegative, atoms)) for atoms, c in self.terms.items()):
            return True
        lowest = self.bound(upper=False) if self.loops else self._unrounded()
        return lowest is not None and lowest.is_nonnegative

    def is_below(self, limit: Index) -> bool:
        """Whether this provably lies in `[0, limit)`."""
        return self.is_nonnegative and (limit - self - 1).is_nonnegative

    def reaches_zero(self) -> bool:
        """Whether its upper bound is provably at least zero."""
        highest = self.bound(upper=True)
        return highest is not None and highest.is_nonnegative

    def with_atoms(self, values: Mapping[Atom, Index]) -> Index:
        """Replace atoms of the terms, but none inside them."""
        if not values:
            return self
        total = ZERO
        for atoms, coefficient in self.terms.items():
            factors = (Index.of(values.get(atom, atom)) for atom in atoms)
            total += math.prod(factors, start=Index.of(coefficient))
        return total

    def _unrounded(self) -> Index | None:
        """Remove one division by a constant, giving an index that is negative if this one is."""
        for atoms, coefficient in self.terms.items():
            match atoms:
                case (Division(is_remainder=False, divisor=Index(constant=int(divisor))) as atom,):
                    extreme = atom.dividend - (divisor - 1 if coefficient > 0 else 0)
                    rest = self - Index.of(atom) * coefficient
                    return rest * divisor + extreme * coefficient + (divisor - 1)
        return None

    def _multiples_of(self, divisor: Index) -> Index:
        """The terms that the divisor's leading term divides, divided by it."""
        if divisor == 0:
            return ZERO
        leading = max(divisor.terms, key=len)
        factors, scale = Counter(leading), divisor.terms[leading]
        return Index(
            (tuple((Counter(atoms) - factors).elements()), coefficient // scale)
            for atoms, coefficient in self.terms.items()
            if factors <= Counter(atoms) and (not atoms or coefficient % scale == 0)
        )

    def _above_low_digits(self, divisor: Index) -> tuple[Index, Index] | None:
        """Split this as `high * radix + low`, for a `radix` that divides the divisor."""
        common = math.gcd(*divisor.terms.values())
        radices = {math.gcd(common, c) for atoms, c in self.terms.items() if atoms} - {1}
        for radix in map(Index.of, sorted(radices, reverse=True)):
            high = self._multiples_of(radix)
            if (self - high * radix).is_below(radix):
                return high, radix
        return None

    def _checked(self) -> Index:
        if self.weight > MAX_INDEX_WEIGHT:
            raise Unsupported(f"an index expands to more than {MAX_INDEX_WEIGHT} factors")
        if any(abs(coefficient) >= 2**63 for coefficient in self.terms.values()):
            raise Unsupported("an index or a size overflows int64")
        return self


ZERO = Index.of(0)
ONE = Index.of(1)

# The values of some loops or bit pairs.
Substitution = Mapping[Any, Index]


def factorise(extent: Index, divisors: list[Index]) -> list[Index]:
    """Factor `extent` into several, cutting it at each of the divisors that divides it."""
    for divisor in divisors:
        if divisor.loops or not divisor.is_nonnegative or divisor in (ZERO, ONE, extent):
            continue
        outer, rest = divmod(extent, divisor)
        if rest == 0:
            others = [other for other in divisors if other != divisor]
            above = [other // divisor for other in others if other % divisor == 0]
            return factorise(outer, above) + factorise(divisor, others)
    return [extent]


def _loops_in(atom: Atom) -> frozenset[Loop]:
    if isinstance(atom, Division):
        return atom.dividend.loops
    if isinstance(atom, BitPair):
        return atom.number.loops.union(*(index.loops for index in atom.indices))
    return frozenset([atom] if isinstance(atom, Loop) else [])


def _bit_pairs_in(atom: Atom) -> frozenset[BitPair]:
    if isinstance(atom, Division):
        return atom.dividend.bit_pairs
    return frozenset([atom] if isinstance(atom, BitPair) else [])


def _is_nonnegative(atom: Atom) -> bool:
    if isinstance(atom, Division):
        return atom.is_remainder or atom.dividend.is_nonnegative
    return not isinstance(atom, Symbol) or atom.is_size


def _bound(atom: Atom, upper: bool) -> Index | None:
    if isinstance(atom, Loop):
        return atom.extent - 1 if upper else ZERO
    if isinstance(atom, BitPair) and _loops_in(atom):
        return Index.of(3) if upper else ZERO
    if not isinstance(atom, Division) or not atom.dividend.loops:
        return Index.of(atom)
    if atom.is_remainder:
        return atom.divisor - 1 if upper else ZERO
    extreme = atom.dividend.bound(upper)
    return None if extreme is None else extreme // atom.divisor


def _substitute(atom: Atom, values: Substitution) -> Index:
    if atom in values:
        return values[atom]
    if isinstance(atom, Division):
        return divmod(atom.dividend.substitute(values), atom.divisor)[atom.is_remainder]
    if isinstance(atom, BitPair):
        indices = tuple(index.substitute(values) for index in atom.indices)
        return Index.of(BitPair(atom.tensor, indices, atom.number.substitute(values)))
    return Index.of(atom)


def _remainder_as_difference(atom: Division) -> Index:
    quotient = Division(atom.dividend, atom.divisor, False)
    return atom.dividend.without_remainders() - atom.divisor * quotient
