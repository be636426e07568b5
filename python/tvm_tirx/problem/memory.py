"""The symbolic contents of the tensors, at one point of the program."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from tvm import tirx

from ..errors import Unsupported
from .guards import below_zero, excesses_beyond, excesses_of
from .index import ZERO, Index, Loop
from .tensor import Digits, Indices, SymbolicTensor, are_apart, digits_of_store
from .value import TRUE, Element, Integer, Value, conjunction

# The excesses of the conditions around a read, which are therefore known to be negative.
Facts = tuple[Index, ...]


@dataclass(frozen=True, eq=False)
class Write:
    """`tensor[indices] = value` for all values of the `finished` loops at once."""

    tensor: SymbolicTensor
    indices: Indices
    digits: list[Digits]
    value: Value
    finished: frozenset[Loop] = frozenset()

    @classmethod
    def of(cls, target: Element, value: Value) -> Write:
        digits = digits_of_store(target.tensor, target.indices)
        return cls(target.tensor, target.indices, digits, value, target.loops)

    @property
    def target(self) -> Element:
        return Element(self.tensor.dtype, self.tensor, self.indices, None)

    @property
    def strides(self) -> dict[Loop, Index]:
        """Of each loop that moves it, within its own index. The outermost comes first."""
        return dict(digit for digits in self.digits for digit in digits)

    def finish(self, loop: Loop, value: Value) -> Write:
        """The write of all iterations of a loop that moves it. It counts upwards."""
        back = {} if self.strides[loop].is_nonnegative else {loop: loop.extent - 1 - loop}
        indices = self.target.substitute(back).indices
        digits = digits_of_store(self.tensor, indices) if back else self.digits
        return Write(self.tensor, indices, digits, value.substitute(back), self.finished | {loop})

    def locate(self, indices: Indices, negative: Facts = ()) -> tuple[Value, Value]:
        """The condition on which it writes an element, and what it writes there."""
        if indices == self.indices:
            return TRUE, self.value
        iteration, conditions = {}, list[Value]()
        origin = dict.fromkeys(self.finished, ZERO)
        for wanted, written, digits in zip(indices, self.indices, self.digits, strict=True):
            rest = wanted - written.substitute(origin)
            for loop, stride in digits:
                if loop in self.finished:
                    iteration[loop], rest = divmod(rest, stride)
                    excesses = excesses_beyond(iteration[loop], loop.extent)
                    conditions += [below_zero(x) for x in excesses if x not in negative]
            conditions.append(Integer("int64", rest).apply(tirx.EQ, 0))
        return conjunction(conditions), self.value.substitute(iteration)

    def includes(self, indices: Indices) -> bool:
        return replace(self, value=TRUE).locate(indices)[0] is TRUE


@dataclass(eq=False)
class Memory:
    """The writes of one scope so far, laid over the enclosing scope's.

    Those of one tensor are apart, in all iterations. In the body of a loop, the `carried` tensors
    may have been changed by earlier iterations.
    """

    outer: Memory | None = None
    loop: Loop | None = None
    carried: frozenset[SymbolicTensor] = frozenset()
    writes: dict[SymbolicTensor, list[Write]] = field(default_factory=dict)
    negative: Facts = ()

    @property
    def all_writes(self) -> list[Write]:
        return [write for writes in self.writes.values() for write in writes]

    def assuming(self, condition: Value, holds: bool) -> Memory:
        return Memory(self, negative=tuple(excesses_of(condition, holds) or ()))

    def read(self, tensor: SymbolicTensor, indices: Indices, negative: Facts = ()) -> Value:
        negative += self.negative
        parts = []
        for write in self.writes.get(tensor, ()):
            if indices == write.indices or not are_apart(indices, write.indices):
                condition, value = write.locate(indices, negative)
                if condition is TRUE:
                    return value
                parts.append((condition, value))
        if self.outer is None or tensor in self.carried:
            found: Value = Element(tensor.dtype, tensor, indices, self.loop)
        else:
            found = self.outer.read(tensor, indices, negative)
        for condition, value in parts:
            found = condition.choose(value, found)
        return found

    def write(self, write: Write) -> None:
        """Replace the earlier writes that it covers, or patch one that covers it."""
        kept = [x for x in self.writes.get(write.tensor, ()) if not write.includes(x.indices)]
        for earlier in [x for x in kept if not are_apart(x.indices, write.indices)]:
            if not earlier.includes(write.indices):
                raise Unsupported(f"parts of {write.tensor} that may overlap are written in turn")
            condition, value = write.locate(earlier.indices)
            write = replace(earlier, value=condition.choose(value, earlier.value))
            kept.remove(earlier)
            break
        self.writes[write.tensor] = [*kept, write]
