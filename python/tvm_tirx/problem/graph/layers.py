"""Reads a sum as a convolution, or as the gradient of one's weights, in any layout.

The image's windows make a matrix, with a row for each pixel and a column for each tap and channel.
A convolution sums the columns, and the gradient sums the rows.
"""

from __future__ import annotations

from collections.abc import Iterable, Set
from dataclasses import dataclass
from functools import cached_property
from math import prod

from ..index import ONE, Division, Index, Loop
from ..padding import PaddedAxis, are_all_padding, bare_sum, padded_axes
from ..problem import Contraction, Problem
from ..tensor import magnitude
from ..value import Element, Gather, Integer, Sum, Value
from .operands import factors_of
from .stages import Stage, count_of, extent_of

_LEAST_FILTERS = 8  # of a group with one channel, for the tensor cores
_IMAGES_HINT = 4  # in favour of the side that has the first axis, which usually counts images
_LEAST_RANK = 4  # of the operands of a convolution with one tap


@dataclass(frozen=True, eq=False)
class Layer:
    """`total`, at each point of the `axes`, sums `image * other` where the `guards` hold.

    Attributes:
        load: The image's own, which it may compute with.
        places: Each axis in terms of the stage's, of which one may count groups and filters.
    """

    total: Sum
    axes: tuple[Loop, ...]
    places: dict[Loop, Index]
    image: Value
    load: Element
    other: Value
    guards: Set[Index]

    @classmethod
    def of(cls, stage: Stage) -> Layer | None:
        if not isinstance(stage.value, Sum) or stage.value.find(Gather):
            return None
        total, axes, places = _by_groups(stage)
        bare, _, guards = bare_sum(total)
        pair = factors_of(bare.term)
        if len(pair) != 2 or not all(x.loops.issuperset(total.over) for x in pair):
            return None
        loads = [next((y for y in x.find(Element) if y.loops == x.loops), None) for x in pair]
        if not (loads[0] and loads[1]) or any(x.bit_pairs for x in filter(None, loads)):
            return None
        layers = [
            cls(total, axes, places, image, load, other, guards)
            for image, load, other in zip(pair, filter(None, loads), pair[::-1], strict=True)
        ]
        found = [x for x in layers if x.windows]
        if not found and min(len(x.load.indices) for x in layers) >= _LEAST_RANK:
            found = [x for x in layers if x._is_pointwise][:1]
        return found[0] if len(found) == 1 and found[0]._is_regular else None

    @cached_property
    def padded(self) -> list[PaddedAxis]:
        return padded_axes(self.load, self.guards)

    @cached_property
    def own(self) -> frozenset[Loop]:
        """The image's loops that are not summed, nor count groups."""
        return self.image.loops - self.other.loops

    @cached_property
    def groups(self) -> list[Loop]:
        return [x for x in self.axes if x in self.image.loops & self.other.loops]

    @cached_property
    def filters(self) -> list[Loop]:
        return [x for x in self.axes if x not in self.image.loops]

    @cached_property
    def windows(self) -> list[int]:
        """The load's axes along which a window moves."""
        over = set(self.total.over)
        return [
            number
            for number, x in enumerate(self.padded)
            if x.phases > 1 or (x.position.loops & over and x.position.loops & self.own)
        ]

    @cached_property
    def is_gradient(self) -> bool:
        """Pixels outnumber taps, unless they are patches, which step over all the taps."""
        if not self.windows:
            return len(self.total.over) > 1
        if self.is_spread:
            return False
        forms = [self.padded[number].position.affine() for number in self.windows]
        steps = {x: step for form in forms if form for x, step in form[1].items()}
        summed, own = ([x for x in steps if x in loops] for loops in (self.total.over, self.own))
        for places, taps in (own, summed), (summed, own):
            if extent_of(taps) == prod((steps[x] for x in places), start=ONE):
                return places is summed
        first = self.padded[0].position.loops if 0 not in self.windows else frozenset()
        hints = (_IMAGES_HINT if first & set(x) else 1 for x in (self.total.over, self.own))
        return count_of(summed) * next(hints) > count_of(own) * next(hints)

    @cached_property
    def rows(self) -> list[Loop]:
        return self.in_order(self.total.over if self.is_gradient else self.own)

    @cached_property
    def columns(self) -> list[Loop]:
        return self.in_order(self.own if self.is_gradient else self.total.over)

    @cached_property
    def channels(self) -> list[Loop]:
        return [x for x in self.columns if x not in self.loops_of(self.windows)]

    @property
    def is_depthwise(self) -> bool:
        """Whether too few sums share each value of the image for the tensor cores."""
        axes = [x.position.loops for x in self.padded if x.position.loops]
        has_own_axis = [any(x <= set(y) for x in axes) for y in (self.groups, self.channels)]
        return has_own_axis == [True, False] and count_of(self.filters) < _LEAST_FILTERS

    @property
    def is_spread(self) -> bool:
        return any(axis.phases > 1 for axis in self.padded)

    def loops_of(self, axes: Iterable[int]) -> frozenset[Loop]:
        return frozenset().union(*(self.padded[number].position.loops for number in axes))

    def in_order(self, loops: Iterable[Loop]) -> list[Loop]:
        """As they lie in the image, the outermost first."""
        forms = (form[1] for x in self.padded if (form := x.position.affine()))
        lying = [x for f in forms for x in sorted(f, key=lambda y: magnitude(f[y]), reverse=True)]
        return sorted(loops, key=lambda x: (lying.index(x) if x in lying else len(lying), x.rank))

    @property
    def _is_pointwise(self) -> bool:
        """Whether it is the image of a convolution with one tap, or of its gradient."""
        if len(self.filters) != 1 or (self.groups and len(self.places) == 0):
            return False
        if len(self.total.over) == 1:
            return len(self.own) > 1
        return list(self.own) == [self.axes[-1]]

    @property
    def _is_regular(self) -> bool:
        axes = [x.position.loops for x in self.padded]
        are_apart = sum(map(len, axes)) == len(self.load.loops)
        is_plain = all(self.padded[number].position.affine() for number in self.windows)
        is_padded = are_all_padding(self.padded, self.guards)
        is_plain &= not any(x.loops for x in self.image.find(Integer))  # as in other padding
        return are_apart and is_plain and is_padded and all(x.is_safe for x in self.padded)


def may_be_convolution(problem: Problem) -> bool:
    """Whether it has windows, or multiplies tensors of images that have no batch in common."""

    def is_one(c: Contraction) -> bool:
        is_batched = any(x in c.a.strides and x in c.b.strides for x in problem.batch)
        rank = min(len(x.buffer.shape) for x in (c.a, c.b))
        return bool(c.windows) or (rank >= _LEAST_RANK and not is_batched)

    return any(map(is_one, problem.contractions))


def _by_groups(stage: Stage) -> tuple[Sum, tuple[Loop, ...], dict[Loop, Index]]:
    """With the axis that a load divides evenly as two, and their places on that."""
    total = stage.value
    assert isinstance(total, Sum)
    guarded = frozenset().union(*(x.loops for x in bare_sum(total)[2]))
    atoms = (atom for load in total.find(Element) for x in load.indices for atom in x.atoms)
    for atom in (x for x in atoms if isinstance(x, Division)):
        for at, axis in enumerate(stage.axes):
            count, rest = divmod(axis.extent, atom.divisor)
            if atom.dividend == Index.of(axis) and rest == 0 and axis not in guarded:
                group, within = Loop("group", count), Loop(axis.name, atom.divisor)
                axes = *stage.axes[:at], group, within, *stage.axes[at + 1 :]
                places = zip((group, within), divmod(Index.of(axis), atom.divisor), strict=True)
                return total.substitute({axis: atom.divisor * group + within}), axes, dict(places)
    return total, stage.axes, {}
