"""Gives a loop whose range varies with outer loops a fixed one, and a condition.

for j in range(i + 1):        becomes        for j in range(n): if j < i + 1:
"""

import math
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

from tvm import ir, tirx

from ..errors import Unsupported
from ..ir import simplify
from .evaluate import unwrapped
from .guards import below_zero
from .index import Index
from .value import TRUE, Integer, Value, conjunction

_MOST_TAPS = 64  # of a window that keeps its own positions. A longer one is a mask on a whole row.
_MOST_CASES = 1024  # of the outer loops, for which an extent is evaluated


class Range(NamedTuple):
    """`extent` iterations from `start`, of which only those within all the limits run."""

    start: Index
    extent: Index
    firsts: list[Index] = []  # noqa: RUF012
    ends: list[Index] = []  # noqa: RUF012
    length: Value | None = None  # a limit on the iterations that is no index, and is at least 1

    def includes(self, position: Index) -> Value:
        if self.length:
            count = Integer(self.length.dtype, position - self.start)
            return count.apply(tirx.EQ, 0).choose(TRUE, count.apply(tirx.LT, self.length))
        excesses = [x - position - 1 for x in self.firsts] + [position - x for x in self.ends]
        return conjunction(map(below_zero, excesses))


def loop_range(loop: tirx.For, step: int, index: Callable[[ir.Expr], Index], what: str) -> Range:
    if step != 1:
        firsts, ends = [index(loop.min)], [index(loop.min) + index(loop.extent)]
    else:
        firsts = list(map(index, _operands(loop.min, tirx.Max)))
        ends = [index(x) for x in _operands(_end(loop), tirx.Min)]
    spans = [(end - first, first) for first, end in product(firsts, ends)]
    if len(spans) == 1 and not (span := spans[0][0]).loops:
        return Range(firsts[0], (span * (step // abs(step)) + abs(step) - 1) // abs(step))
    if step == 1 and all(limit.affine() for limit in (*firsts, *ends)):
        for span, first in spans:
            if span.constant is not None and span.constant <= _MOST_TAPS:
                return Range(first, span, firsts, ends)
        start, end = _extreme(firsts, upper=False), _extreme(ends, upper=True)
        if start is not None and end is not None:
            return Range(start, end - start, firsts, ends)
    raise Unsupported(f"{what} varies with an outer loop, and has no bounds that are affine in it")


def tabulated_range(start: Index, extent: Value) -> Range | None:
    """Bound an extent by evaluating it in each outer iteration, as for adaptive pooling."""
    sizes = {loop: loop.extent.constant or 0 for loop in extent.loops}
    if not 0 < math.prod(sizes.values()) <= _MOST_CASES:
        return None
    lengths = set()
    for case in product(*map(range, sizes.values())):
        values = dict(zip(sizes, map(Index.of, case), strict=True))
        lengths.add(int(extent.substitute(values).rewrite(unwrapped).number or 0))
    if min(lengths) < 1:
        return None
    return Range(start, Index.of(max(lengths)), length=extent if len(lengths) > 1 else None)


def _end(loop: tirx.For) -> ir.Expr:
    if isinstance(loop.min, tirx.Max):
        return simplify(loop.min + loop.extent)
    return loop.min + loop.extent


def _operands(bound: ir.Expr, kind: type[ir.Expr]) -> list[ir.Expr]:
    """The values that it is the greatest or the least of."""
    if isinstance(bound, kind):
        return [*_operands(bound.a, kind), *_operands(bound.b, kind)]
    if isinstance(bound, tirx.Add) and len(parts := _operands(bound.a, kind)) > 1:
        return [part + bound.b for part in parts]
    return [bound]


def _extreme(limits: list[Index], upper: bool) -> Index | None:
    """A bound of one of the limits, and if possible of one that is fixed."""
    return min(limits, key=lambda limit: len(limit.loops)).bound(upper)
