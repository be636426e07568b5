"""A graph's nodes: tensors that are each defined by one value, and read like any other."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod

from tvm import tirx

from ..emit import size_of
from ..index import ONE, ZERO, Division, Index, Loop
from ..tensor import Indices, SymbolicTensor, compact_strides
from ..value import Element, Gather, Maximum, Reduction, Value

type Output = tuple[Element, Value]  # `target = value`, at each point of the target's loops

TYPICAL_EXTENT = 1024  # of a size that only a launch can tell


@dataclass(frozen=True, eq=False)
class Scan(Value):
    """The reduction of `term` over the values of `along` up to its own, or else from it."""

    kind: type[Reduction]
    along: Loop
    is_reverse: bool
    term: Value

    @property
    def children(self) -> tuple[Value, ...]:
        return (self.term,)

    def with_children(self, children: tuple[Value, ...]) -> Value:
        return Scan(self.dtype, self.kind, self.along, self.is_reverse, *children)

    @cached_property
    def loops(self) -> frozenset[Loop]:
        return self.term.loops | {self.along}


class Peak(Maximum):
    """A maximum that starts from minus infinity, so that terms of that value may be skipped."""

    @classmethod
    def identity(cls, dtype: str) -> Value:
        return Value.constant(-float("inf"), dtype)


@dataclass(frozen=True, eq=False)
class Stage(SymbolicTensor):
    """`stage[axes] = value`. Only the value's root may be a `Reduction` or a `Scan`."""

    axes: tuple[Loop, ...]
    value: Value

    @property
    def is_map(self) -> bool:
        return not isinstance(self.value, Reduction | Scan)

    @property
    def element(self) -> Element:
        return Element(self.dtype, self, tuple(map(Index.of, self.axes)), None)

    def at(self, indices: Indices, over: Sequence[Index] = ()) -> Value:
        """The value of a map, or else a reduction's term at those values of its loops."""
        place = dict(zip(self.axes, indices, strict=True))
        if isinstance(self.value, Reduction):
            place |= zip(self.value.over, over, strict=True)
        return (self.value if self.is_map else self.value.children[0]).substitute(place)


def loads_in(value: Value) -> list[Element | Gather]:
    return [node for node in value.nodes() if isinstance(node, Element | Gather)]


def stages_in(value: Value) -> list[Stage]:
    """Those that it reads itself."""
    return list(dict.fromkeys(x.tensor for x in loads_in(value) if isinstance(x.tensor, Stage)))


def stages_behind(values: Iterable[Value]) -> list[Stage]:
    """All that the values depend on, each after those that it reads."""
    found: dict[Stage, None] = {}
    pending = [(stage, False) for value in values for stage in stages_in(value)][::-1]
    while pending:
        stage, is_ready = pending.pop()
        if is_ready:
            found[stage] = None
        elif stage not in found:
            pending += [(stage, True), *((x, False) for x in stages_in(stage.value)[::-1])]
    return list(found)


def extent_of(loops: Iterable[Loop]) -> Index:
    return prod((loop.extent for loop in loops), start=ONE)


def digits_of(number: Loop, loops: Sequence[Loop]) -> list[Index]:
    """Each loop's position, if `number` counts all their points in order."""
    rest, digits = Index.of(number), list[Index]()
    for loop in reversed(loops[1:]):
        rest, digit = divmod(rest, loop.extent)
        digits.insert(0, digit)
    return [rest, *digits]


def count_of(loops: Iterable[Loop]) -> int:
    """The points that the loops have, or typically have."""
    return prod(typical(loop.extent) for loop in loops)


def typical(extent: Index) -> int:
    def of(atom: object) -> int:
        if isinstance(atom, Division):
            return typical(atom.dividend) // typical(atom.divisor)
        return getattr(atom, "typical", 0) or TYPICAL_EXTENT

    return max(sum(scale * prod(map(of, atoms)) for atoms, scale in extent.terms.items()), 1)


@dataclass(eq=False)
class Stages:
    """Makes the stages of one graph. Equal definitions give one and the same stage."""

    _known: dict[tuple[object, ...], Stage] = field(default_factory=dict)
    _loops: dict[tuple[object, ...], Loop] = field(default_factory=dict)

    def loop(self, name: str, extent: Index) -> Loop:
        """Loops of one name and extent are one, so that values in terms of them compare equal."""
        if (name, extent) not in self._loops:
            self._loops[name, extent] = Loop(name, extent)
        return self._loops[name, extent]

    def axes(self, extents: Iterable[Index], prefix: str = "i") -> tuple[Loop, ...]:
        return tuple(self.loop(f"{prefix}{n}", extent) for n, extent in enumerate(extents))

    def read(self, name: str, value: Value, order: Sequence[Loop]) -> Element:
        """A load of a stage that equals the value. Its axes lie in that `order`."""
        places = {loop: number for number, loop in enumerate(order)}
        loops = sorted(value.loops, key=lambda x: (places.get(x, len(places)), x.rank))
        indices = []
        for number, loop in enumerate(loops):
            value, loops[number], index = _by_blocks(value, loop)
            indices.append(index)
        return Element(value.dtype, self.define(name, value, loops), tuple(indices), None)

    def define(self, name: str, value: Value, loops: Sequence[Loop]) -> Stage:
        axes = self.axes(loop.extent for loop in loops)
        renamed = dict(zip(loops, map(Index.of, axes), strict=True))
        if isinstance(value, Reduction):
            over = self.axes((loop.extent for loop in value.over), "k")
            renamed |= zip(value.over, map(Index.of, over), strict=True)
            value = type(value)(value.dtype, over, value.term.substitute(renamed))
        elif isinstance(value, Scan):
            along, term = axes[loops.index(value.along)], value.term.substitute(renamed)
            value = Scan(value.dtype, value.kind, along, value.is_reverse, term)
        else:
            value = value.substitute(renamed)
        if (axes, value) not in self._known:
            tensor = self.tensor(name, value.dtype, tuple(axis.extent for axis in axes))
            self._known[axes, value] = Stage(**vars(tensor), axes=axes, value=value)
        return self._known[axes, value]

    def tensor(self, name: str, dtype: str, shape: Indices) -> SymbolicTensor:
        """One that kernels are given in scratch memory."""
        buffer = tirx.decl_buffer(list(map(size_of, shape)), dtype, name)
        return SymbolicTensor(buffer, dtype, shape, compact_strides(shape), ZERO, True)


def _by_blocks(value: Value, loop: Loop) -> tuple[Value, Loop, Index]:
    """A value that follows only `loop // size` has one element for each block, at that index."""
    atoms = (atom for load in value.find(Element) for x in load.indices for atom in x.atoms)
    for atom in (x for x in atoms if isinstance(x, Division) and x.dividend == Index.of(loop)):
        number, is_scanned = Index.of(loop) // atom.divisor, isinstance(value, Scan)
        block = Loop(loop.name, (loop.extent + atom.divisor - 1) // atom.divisor)
        shorter = value.substitute({loop: atom.divisor * block})
        if not is_scanned and shorter.substitute({block: number}) is value:
            return shorter, block, number
    return value, loop, Index.of(loop)


@dataclass(frozen=True, eq=False)
class Graph:
    """Loads of a parameter see what it held at the start of the call.

    Attributes:
        guarded: The tensors of which a condition may have kept a load in bounds.
        rewrites: What has been changed, in words.
    """

    func: tirx.PrimFunc
    table: Stages
    outputs: tuple[Output, ...]
    guarded: frozenset[SymbolicTensor]
    rewrites: tuple[str, ...] = ()

    @cached_property
    def stages(self) -> list[Stage]:
        return stages_behind(value for _, value in self.outputs)

    def rewritten(
        self, rule: Callable[[Stage], Value | None], edit: Callable[[Output], Value] | None = None
    ) -> Graph:
        """`rule` may give a stage another value, in terms of its axes, and `edit` an output.

        Each sees what the rule has made of the stages before.
        """
        values: dict[Stage, tuple[Stage, Value]] = {}

        def load(node: Value) -> Value:
            if not isinstance(node, Element | Gather) or node.tensor not in values:
                return node
            stage, value = values[node.tensor]
            if isinstance(node, Element):
                return value.substitute(dict(zip(stage.axes, node.indices, strict=True)))
            whole = (
                stage
                if value is stage.element
                else self.table.define("gathered", value, stage.axes)
            )
            return Gather(node.dtype, whole, node.operands)

        for old in self.stages:
            stage = old
            if (value := old.value.rewrite(load)) is not old.value:
                stage = self.table.define(old.buffer.name, value, old.axes)
            values[old] = stage, rule(stage) or stage.element
        outputs = [(target, value.rewrite(load)) for target, value in self.outputs]
        return replace(self, outputs=tuple((x[0], edit(x) if edit else x[1]) for x in outputs))
