"""Derives the effect of a whole loop from that of one iteration.

A write that moves with the loop becomes a write of many elements. One that stays in place becomes a
reduction, by `recurrences.py` or `selections.py`. A running value that is read on the way is the
reduction of the terms so far. Any other dependence between iterations gives an `Unknown`.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property

from tvm import tirx

from .index import ZERO, Index, Loop
from .memory import Memory, Write
from .recurrences import Recurrence, first_iteration_choice
from .selections import selected
from .tensor import are_apart
from .value import Element, Integer, Unknown, Value


def summarise(loop: Loop, body: Memory, before: Memory) -> list[Write]:
    """The writes of the whole loop, in terms of the memory before it."""
    writes = [write for write in body.all_writes if write.tensor in body.carried]
    return list(map(_Summary(loop, writes, before).whole, writes))


@dataclass(eq=False)
class _Summary:
    loop: Loop
    writes: list[Write]
    before: Memory
    _open: list[Write] = field(default_factory=list)  # whose terms are being resolved

    def whole(self, write: Write) -> Write:
        if self.loop not in write.strides:
            return replace(write, value=self._last(write))
        if write in self._recurrences:
            return write.finish(self.loop, self._total(write, Index.of(self.loop)))
        return write.finish(self.loop, self._resolved(write.value))

    def _last(self, write: Write) -> Value:
        """The last value of an element that every iteration writes."""
        if write in self._recurrences:
            return self._total(write, None)
        previous = self._previous(write)
        updates = {self._previous(x): x.value for x in self.writes if self.loop not in x.strides}
        if result := selected(previous, updates, self.loop, self._at_start):
            self._open += self.writes
            result = self._resolved(result)
            del self._open[-len(self.writes) :]
            return result
        return Unknown(write.tensor.dtype, _why_no_reduction(write, previous, self.loop))

    def _previous(self, write: Write) -> Element:
        """What the iteration before has written."""
        target = write.target.substitute({self.loop: Index.of(self.loop) - 1})
        return Element(target.dtype, target.tensor, target.indices, self.loop)

    @cached_property
    def _recurrences(self) -> dict[Write, Recurrence]:
        found = {x: Recurrence.of(x.value, self._previous(x), self.loop) for x in self.writes}
        return {write: recurrence for write, recurrence in found.items() if recurrence}

    def _total(self, write: Write, last: Index | None) -> Value:
        self._open.append(write)
        total = self._recurrences[write].total(self._resolved, last)
        self._open.pop()
        return total.rewrite(self._from_before)

    def _at_start(self, value: Value) -> Value:
        return value.substitute({self.loop: ZERO}).rewrite(self._from_before)

    def _from_before(self, node: Value) -> Value:
        if isinstance(node, Element) and node.carrier is self.loop:
            return self.before.read(node.tensor, node.indices)
        return node

    def _resolved(self, value: Value) -> Value:
        """A value of an arbitrary iteration, with no load of what an earlier one has written."""
        nodes = set(value.nodes())
        updated = [x for x in self._recurrences if x.value in nodes and x not in self._open]
        now = {x.value: self._total(x, Index.of(self.loop)) for x in updated}
        return value.rewrite(self._resolve, now)

    def _resolve(self, node: Value) -> Value:
        if not isinstance(node, Element) or node.carrier is not self.loop:
            return node
        others = [x for x in self.writes if x.tensor is node.tensor and self._may_precede(x, node)]
        if not others:
            return self._from_before(node)
        write = others[0]
        if write in self._recurrences and write not in self._open and node is self._previous(write):
            earlier = self._total(write, Index.of(self.loop) - 1)
            if not self._recurrences[write].restart:
                return earlier
            is_first = Integer("int64", Index.of(self.loop)).apply(tirx.EQ, 0)
            return is_first.choose(self._at_start(node), earlier)
        reason = f"is read while the loop over `{self.loop.name}` is still computing it"
        return Unknown(node.dtype, f"{node.tensor} {reason}")

    def _may_precede(self, write: Write, load: Element) -> bool:
        """Whether another iteration of the write may reach the load's element."""
        if self.loop not in write.strides:
            return not are_apart(write.indices, load.indices)
        if write.includes(load.indices) or are_apart(write.indices, load.indices):
            return False
        axes = zip(write.indices, load.indices, strict=True)
        return not any(
            a == b and self.loop in a.loops and a.loops.isdisjoint(write.finished) for a, b in axes
        )


def _why_no_reduction(write: Write, previous: Value, loop: Loop) -> str:
    graph = write.value.nodes()
    if unknowns := write.value.find(Unknown):
        return unknowns[0].reason
    where = f"the loop over `{loop.name}`"
    if previous not in graph:
        return f"{write.tensor} is overwritten in each iteration of {where}"
    choices = [node for node in graph if node.is_choice() and previous in node.nodes()]
    if not all(first_iteration_choice(choice, loop) for choice in choices):
        return f"{where} updates {write.tensor} under a condition that does not always hold"
    return f"{where} reduces into {write.tensor}, but not by a plain sum, maximum or minimum"
