"""Symbolic tensors, and proofs about the elements that indices reach."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import gcd

from tvm.tirx import Buffer

from ..errors import Unsupported
from .index import ONE, Index, Loop

Indices = tuple[Index, ...]
Digits = list[tuple[Loop, Index]]


@dataclass(frozen=True, eq=False)
class SymbolicTensor:
    """A parameter or a temporary. It shares its memory with no other tensor."""

    buffer: Buffer
    dtype: str
    shape: Indices
    strides: Indices
    offset: Index
    is_parameter: bool

    def __str__(self) -> str:
        return f"`{self.buffer.name}`"

    def address(self, indices: Indices) -> Index:
        steps = (index * stride for index, stride in zip(indices, self.strides, strict=True))
        return sum(steps, self.offset)

    def contains(self, indices: Indices) -> bool:
        """Whether the indices are provably inside the shape."""
        return all(index.is_below(size) for index, size in zip(indices, self.shape, strict=True))

    def is_left_by(self, indices: Indices) -> bool:
        """Whether the range of an index provably leaves the shape, whatever the symbols are."""
        axes = zip(indices, self.shape, strict=True)
        return any(x.reaches_zero() for index, size in axes for x in (index * -1 - 1, index - size))


def compact_strides(shape: Sequence[Index]) -> Indices:
    strides, stride = [], ONE
    for size in reversed(shape):
        strides.append(stride)
        stride *= ONE if size == 0 else size  # An empty tensor keeps its axes apart.
    return tuple(reversed(strides))


def digits_of_store(tensor: SymbolicTensor, indices: Indices) -> list[Digits]:
    """Split each index of a store into its loops and their strides, outermost first.
    They form a mixed-radix number, which proves that distinct iterations write distinct elements.
    """
    dimensions = [_digits(tensor, index) for index in indices]
    loops = [loop for digits in dimensions for loop, _ in digits]
    if len(set(loops)) < len(loops):
        raise Unsupported(f"{tensor} is written along a diagonal")
    return dimensions


def _digits(tensor: SymbolicTensor, index: Index) -> Digits:
    if index.bit_pairs:
        raise Unsupported(f"{tensor} is written at an index that depends on data")
    affine = index.affine()
    if affine is None:
        raise Unsupported(f"{tensor} is written at an index that is not affine in the loops")
    digits = sorted(affine[1].items(), key=lambda digit: magnitude(digit[1]))
    span = ONE
    for loop, stride in digits:
        step = stride if stride.is_nonnegative else stride * -1
        if not (step - span).is_nonnegative:
            raise Unsupported(f"the writes to {tensor} may overlap")
        span = step * loop.extent
    return digits[::-1]


def are_apart(first: Indices, second: Indices) -> bool:
    """Whether no values of the loops, chosen anew for each, make the two indices equal."""
    is_empty = any(loop.extent == 0 for index in (*first, *second) for loop in index.loops)
    return not is_empty and any(map(_never_equal, first, second))


def _never_equal(a: Index, b: Index) -> bool:
    for low, high in ((a, b), (b, a)):
        last, first = low.bound(upper=True), high.bound(upper=False)
        if last is not None and first is not None and (first - last - 1).is_nonnegative:
            return True
    step = gcd(*(scale for x in (a, b) for atoms, scale in x.terms.items() if atoms))
    return step > 1 and (a.terms.get((), 0) - b.terms.get((), 0)) % step != 0


def magnitude(stride: Index) -> tuple[int, int]:
    """A sort key for strides, which guesses that one with more symbols is larger."""
    return max(((len(atoms), abs(c)) for atoms, c in stride.terms.items()), default=(0, 0))


def overlaps(strides: Mapping[Loop, Index]) -> bool:
    """Whether the static strides and extents show one loop stepping within the others' span."""
    if any(loop.extent == 0 for loop in strides):
        return False
    if len(set(strides.values())) < len(strides):
        return True
    span = 1
    for loop, stride in sorted(strides.items(), key=lambda digit: magnitude(digit[1])):
        if stride.constant is None:
            break
        if abs(stride.constant) < span:
            return True
        span += abs(stride.constant) * ((loop.extent.constant or 1) - 1)
    return False
