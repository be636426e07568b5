"""Finds the stored integers of a quantised operand, and how they hold its rows and steps of K."""

import math
from dataclasses import dataclass
from itertools import product

from ..errors import Unsupported
from .divisions import ceildiv, granularity, simplified
from .index import ZERO, Index, Loop
from .value import Element, Gather, Sum, Value

MAX_PACKING = 8

_PACKINGS = 1, 2, 4, MAX_PACKING
_PERIODS = *_PACKINGS, 16, 32, 64, 128, 256
_CODE_DTYPES = {"float4_e2m1fn", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32))}


@dataclass(frozen=True, eq=False)
class Codes:
    """The stored integers of a quantised operand.

    `value` computes the operand from `load`. K is cut into periods, whose steps `place` counts.
    Each has a run of integers that hold `packing` steps, and a step is in number `holder` of its
    run. `stored` is the same load along the loop `elements`, which visits each integer once.
    """

    value: Value
    load: Element
    packing: int
    place: Loop
    holder: Index
    stored: Element
    elements: Loop

    @property
    def period(self) -> int:
        return self.place.extent.constant or 1


def packing_of(load: Element, loops: tuple[Loop, ...]) -> float:
    """How many neighbouring steps of a sum over the loops read each element."""
    steps = (math.gcd(*(granularity(simplified(x), loop) for x in load.indices)) for loop in loops)
    repeats = (step or loop.extent.constant for step, loop in zip(steps, loops, strict=True))
    return math.prod(count or math.inf for count in repeats)


def dense_loads(value: Value, over: tuple[Loop, ...]) -> list[Element]:
    """Those that change every few steps of the sum, but for indices that all rows share."""
    indices = {x for node in value.find(Gather) for x in node.nodes() if x.loops <= set(over)}
    loads = (x for x in value.find(Element) if x not in indices and not x.loops.isdisjoint(over))
    return [x for x in loads if packing_of(x, over) <= MAX_PACKING]


def codes_in(total: Sum) -> Element | None:
    """Find the stored integers of a quantised operand, if the other is of 16-bit floats."""
    if not any(x.dtype in _CODE_DTYPES for x in total.find(Element)):  # The rest is slow.
        return None
    over = tuple(loop for inner in total.find(Sum) for loop in inner.over)
    match sorted(dense_loads(total, over), key=lambda x: x.dtype):
        case [Element(dtype="float16" | "bfloat16") as dense, codes] if codes.dtype in _CODE_DTYPES:
            is_plain = not (dense.bit_pairs or codes.bit_pairs) and total.dtype == "float32"
            return codes if is_plain else None
    return None


def packed_rows(load: Element, dense: Element, over: tuple[Loop, ...]) -> dict[Loop, int]:
    """The loops of the codes alone, of which one integer holds several steps, as in AWQ."""
    counts = {x: packing_of(load, (x,)) for x in load.loops - dense.loops - set(over)}
    return {loop: int(count) for loop, count in counts.items() if count in _PACKINGS[1:]}


def by_integers(load: Element, packings: dict[Loop, int]) -> Element:
    """The load in which those loops count the integers, and not the steps that they hold."""
    steps = {loop: Index.of(loop) * count for loop, count in packings.items()}
    return load.substitute(steps).map_indices(simplified) if steps else load


def codes_along(k: Loop, value: Value, load: Element, operand: Element) -> Codes:
    """`operand` is `load`, in which a loop of packed rows counts the integers."""
    number = Loop(k.name, k.extent)
    for period, packing in product(_PERIODS, _PACKINGS):
        place, count = Loop("place", Index.of(period)), period // packing
        start, element = (
            simplified(operand.address.substitute({k: Index.of(number) * period + within}))
            for within in (0, place)
        )
        if not (count and (form := start.affine()) and (element - start).loops <= {place}):
            continue
        stride, rest = divmod(form[1].get(number, ZERO), Index.of(count))
        along, odd = divmod(stride, operand.tensor.strides[-1])
        if rest != 0 or stride == 0 or (odd != 0 and period > packing):
            continue
        holder = ZERO if element == start else simplified((element - start) // stride)
        holders = [holder.substitute({place: Index.of(at)}).constant for at in range(period)]
        if holder * stride != element - start or set(holders) != set(range(count)):
            continue
        if period == packing:
            elements = Loop(k.name, ceildiv(k.extent, packing))
            stored = by_integers(operand.substitute({k: Index.of(elements)}), {elements: packing})
            return Codes(value, load, packing, place, holder, stored, elements)
        periods, left = divmod(k.extent, Index.of(period))
        if left.constant is not None:
            in_last = max((x or 0 for x in holders[: left.constant]), default=-1) + 1
            elements = Loop(k.name, periods * count + in_last)
            *outer, last = operand.substitute({k: ZERO}).indices
            indices = *outer, last + along * elements
            stored = Element(operand.dtype, operand.tensor, indices, operand.carrier)
            return Codes(value, load, packing, place, holder, stored, elements)
    raise Unsupported(
        f"the elements of {load.tensor} do not each hold 1, 2, 4 or 8 steps of the sum, in a "
        f"pattern that repeats within {_PERIODS[-1]} steps"
    )
