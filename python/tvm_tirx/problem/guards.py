"""Reads conditions on indices, and the guards that make a sum's term zero outside them.

A condition is held as its *excesses*: indices that are all negative exactly when it holds. The
excess of `k < K` is `k - K`.
"""

import math
from collections.abc import Sequence

from tvm import tirx

from .divisions import ceildiv, simplified
from .index import Index, Loop
from .product import is_short
from .tensor import magnitude
from .value import SUM_DTYPES, TRUE, Apply, Integer, Sum, Value

_JOINTS = {True: (tirx.And, tirx.BitwiseAnd), False: (tirx.Or, tirx.BitwiseOr)}


def excesses_of(condition: Value, holds: bool = True) -> list[Index] | None:
    """The excesses of the condition, or of its negation. None if it has no such form."""
    match condition:
        case Apply(operator=tirx.Not | tirx.BitwiseNot, operands=(inner,)):
            return excesses_of(inner, not holds)
        case Apply(operator=joint, operands=(x, y)) if joint in _JOINTS[holds]:
            left, right = excesses_of(x, holds), excesses_of(y, holds)
            return None if left is None or right is None else left + right
        case Apply(operator=compare, operands=(Integer(index=a), Integer(index=b))):
            excesses = {tirx.LT: a - b, tirx.LE: a - b - 1, tirx.GT: b - a, tirx.GE: b - a - 1}
            if compare in excesses:
                return [_lowest_terms(excesses[compare] if holds else excesses[compare] * -1 - 1)]
    return None


def excesses_beyond(index: Index, size: Index) -> list[Index]:
    """The excesses of `0 <= index < size`."""
    return [_lowest_terms(index * -1 - 1), _lowest_terms(index - size)]


def is_negative(excess: Index) -> bool:
    return (excess * -1 - 1).is_nonnegative


def below_zero(excess: Index) -> Value:
    """The condition that an excess stands for."""
    return TRUE if is_negative(excess) else Integer("int64", excess).apply(tirx.LT, 0)


def guard_of(term: Value) -> tuple[list[Index], Value] | None:
    """Match a term to `x if condition else 0`, and return the excesses and `x`."""
    if term.is_choice():
        condition, then, otherwise = term.children
        for holds, kept, other in ((True, then, otherwise), (False, otherwise, then)):
            if other.is_zero() and (excesses := excesses_of(condition, holds)):
                return excesses, kept
    return None


def without_guards(total: Sum) -> tuple[Sum, list[Value], set[Index]]:
    """Strip the guards from a sum. Returns it, its factors, and the excesses that may fail."""
    factors: list[Value] = []
    excesses: set[Index] = set()

    def bare(term: Value) -> Value:
        if guard := guard_of(term):
            excesses.update(guard[0])
            return bare(guard[1])
        keeps_zero = isinstance(term, Apply) and term.operator in (tirx.Mul, tirx.Cast)
        if keeps_zero and term.dtype in SUM_DTYPES:
            return term.with_children(tuple(map(bare, term.children)))
        factors.append(term)
        return term

    over, term = total.over, bare(total.term)
    while isinstance(term, Sum) and term.dtype == total.dtype:
        factors.clear()
        over, term = (*over, *term.over), bare(term.term)
    may_fail = {excess for excess in excesses if not is_negative(excess)}
    return Sum(total.dtype, over, term), factors, may_fail


def without_tail_guard(total: Value) -> Value:
    """Rewrite a split sum whose last block is guarded as one loop of the true length.
    A sum over a block becomes a sum of one term. That is the same only where it is a plain factor
    of the outer term, and `factorise` refuses it anywhere else.
    """
    if not isinstance(total, Sum):
        return total
    for guarded in total.find(Sum):
        within = () if guarded is total else guarded.over
        excesses, term = guard_of(guarded.term) or ([], guarded.term)
        is_tail = len(excesses) == 1 and is_short(within)
        if is_tail and (joined := _joined((*total.over, *within), excesses[0])):
            if guarded is not total:
                term = total.term.replaced({guarded: Sum(guarded.dtype, (), term)})
            return _along(*joined, term, total.dtype)
    return total


def _joined(loops: Sequence[Loop], excess: Index) -> tuple[Loop, dict[Loop, Index]] | None:
    """Fuse the loops into one `k`, if the excess is `k - K`. Returns it and their values."""
    form = excess.affine()
    if form is None or not loops or set(form[1]) != set(loops):
        return None
    *inner, outer = sorted(loops, key=lambda loop: magnitude(form[1][loop]))
    k = Loop(outer.name, form[0] * -1)
    digits, rest, stride = {}, Index.of(k), 1
    for loop in inner:
        if form[1][loop] != stride or (loop.extent.constant or 0) < 1:
            return None
        rest, digits[loop] = divmod(rest, loop.extent)
        stride *= loop.extent.constant or 0
    reaches_the_end = simplified(outer.extent - ceildiv(k.extent, stride)).is_nonnegative
    return (k, {**digits, outer: rest}) if form[1][outer] == stride and reaches_the_end else None


def _along(k: Loop, digits: dict[Loop, Index], term: Value, dtype: str) -> Sum:
    # `lightest` recombines the digits of k, whose separate bounds would add up to more than K.
    return Sum(dtype, (k,), term.map_indices(lambda index: index.substitute(digits).lightest()))


def _lowest_terms(excess: Index) -> Index:
    """Divide an excess by its common factor, so that `2 * p < 5` and `p < 3` are equal."""
    common = math.gcd(*(coefficient for atoms, coefficient in excess.terms.items() if atoms)) or 1
    return Index((atoms, coefficient // common) for atoms, coefficient in excess.terms.items())
