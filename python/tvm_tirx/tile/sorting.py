"""Sorting, the greatest elements, and histograms.

Each element becomes an integer key that sorts as it should, with NaN last, and with the element's
index below it where that is wanted. Keys go through Batcher's bitonic network ("Sorting networks
and their applications", 1968), in which element `j` always meets an element `j ^ distance`.
"""

from dataclasses import dataclass
from math import prod
from typing import Any

from tvm import ir

from ..ir import constant
from ..ir.powers import next_power_of_2
from . import dtypes, shapes, values
from .arrays import (
    arange,
    broadcast_to,
    positions,
    rearranged,
    reshape,
    sliced,
    take_along_axis,
    zeros,
)
from .joins import padded
from .maths import as_mask, maximum, minimum, reinterpreted, subtract, where
from .reductions import min as least
from .reductions import sum as total
from .source import flag, refuse, repeated
from .storage import copied, overwrite, stored
from .values import Operand, Tile, converted

type Words = list[Any]  # tiles of integers that together are a key, the most significant first

_HISTOGRAM_RUN = 64  # Runs of so many elements are sorted and counted side by side.


def sort(
    x: Tile, dim: int | None = None, descending: bool = False, *, return_indices: bool = False
) -> Any:
    """Sort along `dim`, by default the last. Equal elements keep their order, and NaN goes last."""
    axis = _axis(x, dim)
    keys = _Keys(x.dtype, flag("descending", descending), x.shape[axis], return_indices)
    return keys.decoded(_sorted(keys.encoded(x, axis), axis), return_indices)


def topk(
    x: Tile,
    k: int,
    dim: int | None = None,
    descending: bool = True,
    *,
    return_indices: bool = False,
) -> Any:
    """The first `k` elements that `sort` would give, by default the greatest."""
    axis, count = _axis(x, dim), shapes.static(k, "k")
    if not 1 <= count <= (extent := x.shape[axis]):
        refuse(f"k must be from 1 to the axis's extent of {extent}, not {count}")
    levels = (extent - 1).bit_length()
    # A reduction costs about as much as two rounds of the network.
    is_few = 4 * count <= levels * (levels + 1) and dtypes.bits(x.dtype) <= 32
    widest = 32 if is_few and dtypes.is_float(x.dtype) else 64
    keys = _Keys(x.dtype, flag("descending", descending), extent, return_indices or is_few, widest)
    words = keys.encoded(x, axis)
    if is_few:
        return keys.decoded(_least_in_turn(words, axis, count), return_indices)
    words = [sliced(word, axis, slice(count)) for word in _sorted(words, axis)]
    return keys.decoded(words, return_indices)


def histogram(input: Tile, num_bins: int, mask: Operand | None = None) -> Tile:
    """How many elements, where `mask` holds, equal each integer from 0 up to `num_bins`."""
    x: Any = values.checked(input, "what is counted")
    if x.dtype not in dtypes.INTEGERS:
        refuse(f"a histogram counts integers, not {x}; use `astype`")
    (bins,), size = shapes.checked([num_bins]), prod(x.shape)
    x = converted(x, dtypes.widened(x.dtype))
    counts = (x >= 0) & (x < bins) & broadcast_to(as_mask(True if mask is None else mask), x.shape)
    run = next_power_of_2(min(size, max(bins, _HISTOGRAM_RUN)))
    runs = -(-size // run)
    x = copied(where(counts, converted(x, "int32"), bins), "counted")
    (ordered,) = _sorted([reshape(padded(reshape(x, size), 0, runs * run, bins), runs, run)], 1)
    # A binary search finds how many elements of each run are in each bin or an earlier one.
    number: Any = positions((runs, bins), 1)
    found: Any = zeros((runs, bins), "int32")
    for step in (*(run >> level for level in range(1, run.bit_length())), 1):
        is_reached = number >= take_along_axis(ordered, found + (step - 1), 1)
        found = copied(found + where(is_reached, step, 0), "found")
    found = stored(total(found, 0))
    return subtract(found, take_along_axis(found, arange(-1, bins - 1), 0))


def _axis(x: Tile, dim: int | None) -> int:
    return shapes.axis_of(values.checked(x, "what is sorted").shape, -1 if dim is None else dim)


def _largest(dtype: str) -> int:
    return (1 << dtypes.bits(dtype) - 1) - 1


@dataclass(frozen=True)
class _Keys:
    """Maps the elements along an axis of `extent` to signed integers that ascend, and back.

    A key and its index share a word if they fit in the `widest`. No float has the largest key.
    """

    dtype: str
    descending: bool
    extent: int
    with_indices: bool
    widest: int = 64

    def encoded(self, x: Tile, axis: int) -> Words:
        held: Any = converted(x, self._held)
        key = self._directed(self._ordered(reinterpreted(held, self._signed)))
        if dtypes.is_float(self.dtype):
            key = where(held != held, _largest(self._signed) - 1, key)
        if not self.with_indices:
            return [converted(key, dtypes.widened(self._signed))]
        index = broadcast_to(positions(x.shape, axis), x.shape)
        if (bits := dtypes.bits(self._signed) + self._index_bits) > self.widest:
            return [key, index]
        wide: Any = converted(key, "int32" if bits <= 32 else "int64")
        return [wide << self._index_bits | index]

    def decoded(self, words: Words, return_indices: bool) -> Tile | tuple[Tile, Tile]:
        key, index = words[0], words[-1]
        if self.with_indices and len(words) == 1:
            key, index = key >> self._index_bits, key & (1 << self._index_bits) - 1
        key = converted(key, self._signed)
        held = reinterpreted(self._ordered(self._directed(key)), self._held)
        x = converted(held, self.dtype)
        return (x, converted(index, "int32")) if flag("return_indices", return_indices) else x

    @property
    def _held(self) -> str:
        """A dtype of whole bytes that holds each value, and has a NaN if any of them is one."""
        if dtypes.is_float(self.dtype) and dtypes.bits(self.dtype) < 16:
            return "float32"
        return "int8" if self.dtype == "bool" else self.dtype

    @property
    def _signed(self) -> str:
        return f"int{dtypes.bits(self._held)}"

    @property
    def _index_bits(self) -> int:
        return (self.extent - 1).bit_length()

    def _directed(self, key: Any) -> Any:
        return ~key if self.descending else key

    def _ordered(self, bits: Any) -> Any:
        """The bits as a signed integer in the order of their values. It is its own inverse."""
        largest = _largest(self._signed)
        if dtypes.is_float(self.dtype):
            return bits ^ (bits >> largest.bit_length() & largest)
        return bits ^ ~largest if self.dtype.startswith("u") else bits


def _sorted(words: Words, axis: int) -> Words:
    """Merge sorted runs in pairs. Each merge starts by meeting a run with the next one reversed."""
    extent = words[0].shape[axis]
    size = next_power_of_2(extent)
    words = [stored(padded(word, axis, size, _largest(word.dtype))) for word in words]
    for level in range(size.bit_length() - 1):
        for distance in ((2 << level) - 1, *(1 << lower for lower in reversed(range(level)))):
            words = [copied(word, "keys", words[0].matrix) for word in _met(words, axis, distance)]
    return [sliced(word, axis, slice(extent)) for word in words]


def _met(words: Words, axis: int, distance: int) -> Words:
    """Of each element and its partner, the earlier one gets the lesser key."""

    def partner(at: shapes.Indices) -> shapes.Indices:
        return shapes.replaced(at, axis, at[axis] ^ constant(distance))

    others: Words = [rearranged(word, word.shape, partner) for word in words]
    place: Any = positions(words[0].shape, axis)
    is_earlier = place & (1 << distance.bit_length() - 1) == 0
    if len(words) == 1:
        return [where(is_earlier, minimum(*words, *others), maximum(*words, *others))]
    (key, index), (other_key, other_index) = words, others
    stays = ((key < other_key) | (key == other_key) & (index < other_index)) == is_earlier
    return [where(stays, key, other_key), where(stays, index, other_index)]


def _least_in_turn(words: Words, axis: int, count: int) -> Words:
    """The `count` least of distinct keys, each found by reductions over those that are left."""
    shape, (keys, *indices) = shapes.replaced(words[0].shape, axis, count), words
    left: Any = copied(keys, "keys")
    found = [copied(zeros(shape, x.dtype), "least", shapes.as_matrix(shape)) for x in words]
    place: Any = positions(shape, axis)

    def take(turn: ir.Expr) -> None:
        best = [stored(least(left, axis, True))]
        is_best = left == best[0]
        for index in indices:
            best.append(stored(least(where(is_best, index, _largest(index.dtype)), axis, True)))
            is_best = index == best[-1]
        for word, value in zip(found, best, strict=True):
            overwrite(word, where(place == turn, value, word))
        overwrite(left, where(is_best, _largest(keys.dtype), left))

    repeated(count, take)
    return found
