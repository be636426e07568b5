"""Spells a convolution in the ways that may suit the hardware, and takes the quickest.

A spelling may add these stages, each of which the cut may then store:

    image      the image with its channels last and padded to 16 bytes, group by group; for a stem
               or for patches, with the taps of its last axes among the channels
    operand    the weights, or the output's gradient, laid out to match
    part       the gradient of the weights, for one image or a few of its rows
    result     what a transposed convolution gives, with its channels last
"""

from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from math import inf

from tvm import tirx

from ...ir.powers import next_power_of_2
from ..guards import below_zero, excesses_beyond
from ..index import ZERO, Index, Loop
from ..problem import HAS_IMAGES
from ..space import strides_of
from ..tensor import magnitude
from ..value import Element, Sum, Value, conjunction
from ..windows import channel_unit, in_memory_order
from .layers import Layer
from .operands import fits
from .products import IMAGE_PART
from .stages import (
    Graph,
    Output,
    Stage,
    Stages,
    count_of,
    digits_of,
    extent_of,
    loads_in,
    stages_behind,
)

type Weigh = Callable[[Stage], float]  # the microseconds of its own kernel

_FEW_CHANNELS = 32  # leave most of a step of K empty
_PART_TERMS = 32, 64, 128, 256  # that one thread sums


def with_convolutions(graph: Graph, weigh: Callable[[Graph, Stage], float]) -> Graph:
    """`weigh` gives the microseconds of a stage's own kernel."""
    if not any(map(Layer.of, graph.stages)):
        return graph
    marked = replace(graph, func=graph.func.with_attr(HAS_IMAGES, True))
    microseconds = cache(partial(weigh, marked))

    def rule(stage: Stage) -> Value | None:
        layer = Layer.of(stage)
        return _quickest(stage, layer, graph.table, microseconds) if layer else None

    return marked.rewritten(rule, partial(_with_result, graph.table))


def _with_result(table: Stages, output: Output) -> Value:
    """A stage for a transposed convolution's rounded result, which may be turned afterwards."""
    target, value = output
    match [x for x in loads_in(value) if x.loops == target.loops]:
        case [Element(tensor=Stage() as stage) as load] if (x := Layer.of(stage)) and x.is_spread:
            order = list(dict.fromkeys(loop for index in load.indices for loop in index.loops))
            if _step(target, order[-1]) != 1:
                return table.read("result", value, order)
    return value


def _quickest(stage: Stage, layer: Layer, table: Stages, weigh: Weigh) -> Value | None:
    """A value that equals the stage's, or None if no kernel of ours takes any."""
    speller = _Speller(layer, table, stage.buffer.name)
    known, best, least = set(stages_behind([stage.value])), None, inf
    for ways in speller.for_threads() if layer.is_depthwise else speller.for_tensor_cores():
        for way in ways:  # Each stores more than the one before.
            time = 0.0
            for new in (x for x in stages_behind([way]) if x not in known):
                time += weigh(new) if time < least else 0
            if time < least:
                best, least = way, time
            if time < inf:
                break
    return best and best.substitute(layer.places)


@dataclass(frozen=True, eq=False)
class _Speller:
    layer: Layer
    table: Stages
    name: str

    def for_tensor_cores(self) -> Iterator[Iterable[Value]]:
        layer, windows = self.layer, self.layer.windows
        has_few = count_of(layer.channels) < _FEW_CHANNELS and not layer.is_spread
        folds = [n for n in range(len(windows) + 1) if has_few or n in (0, len(windows))]
        splits = [False, True][: 1 + (layer.is_gradient and len(layer.rows) > 1)]
        for in_parts in splits:
            if not windows:
                yield [self._summed(layer.total, layer.columns, in_parts)]
            for folded in folds:
                yield self._with_kept(windows[: len(windows) - folded], in_parts)

    def for_threads(self) -> Iterator[Iterable[Value]]:
        """Neighbouring threads take neighbouring channels, of the weights or of both operands."""
        layer, channel = self.layer, self.layer.groups[-1]
        order = [*(x for x in layer.in_order(layer.other.loops) if x is not channel), channel]
        image, other = _guarded(layer.image, layer.guards), layer.other
        term = layer.total.term
        is_last = _step(layer.image, channel) == 1
        if is_last or layer.is_gradient or layer.axes[-1] is channel:
            if _step(other, channel) != 1:
                other = self.table.read("operand", other, order)
            term = term.replaced({layer.other: other})
            if not is_last:
                image = self._image(layer.image, layer.windows, [], layer.groups)
                term = self._term(image, other)
        if layer.is_gradient:
            yield from ([self._in_parts(self._term(image, other), n)] for n in _PART_TERMS)
        else:
            total = Sum(layer.total.dtype, layer.total.over, term)
            yield [self.table.read(self.name, total, layer.axes)]

    def _in_parts(self, term: Value, most_terms: int) -> Value:
        layer, (outer, inner) = self.layer, _parts(self.layer.rows, most_terms)
        part = Sum(layer.total.dtype, tuple(inner.values()), term.substitute(outer))
        whole = sorted(part.loops - set(layer.axes), key=lambda x: x.rank)
        order = [*whole, *layer.columns, *layer.filters, *layer.groups]
        if whole:
            part = Sum(part.dtype, tuple(whole), self.table.read("part", part, order))
        return self.table.read(self.name, part, order)

    def _with_kept(self, kept: Sequence[int], in_parts: bool) -> Iterator[Value]:
        """With windows along the `kept` axes, and all other columns as the channels."""
        layer, read = self.layer, self.table.read
        taps = [x for x in layer.columns if x in layer.loops_of(kept)]
        merged = _like(layer, [x for x in layer.columns if x not in taps])
        count, unit = extent_of(merged), channel_unit(layer.image.bits)
        if taps and (size := count.constant or 0) % unit and size < _FEW_CHANNELS:
            unit = max(unit, next_power_of_2(size))  # TMA is slow to fill each row with zeros.
        channel = Loop("channel", count + -(count.constant or 0) % unit)
        number, within = _number(merged), {Index.of(channel) - count}
        digits = dict(zip(merged, digits_of(channel, merged), strict=False))
        inside = within | {x.substitute(digits) for x in layer.guards}
        if not kept and not fits(layer.image):
            return
        stored = self._image(layer.image.substitute(digits), kept, layer.groups, [channel], inside)
        over: Sequence[Loop] = layer.total.over
        other, columns = layer.other, [*taps, *merged]
        order = [*layer.groups, *layer.filters, *columns, channel]
        if layer.is_gradient:
            order = [*layer.groups, *layer.rows, *layer.filters]
        if channel.extent == count:
            inner = in_memory_order(layer.load).indices[-1]
            is_last = inner.loops == set(merged) and kept == layer.windows
            images = [_guarded(layer.image, layer.guards)] * is_last
            images.append(stored.substitute({channel: number}))
            others = [other, read("operand", other, order)]
        elif layer.is_gradient:
            images, others = [stored], [other, read("operand", other, order)]
            columns = [*taps, channel]
        else:
            padded = _guarded(other.substitute(digits), within)
            images, others, over = [stored], [read("operand", padded, order)], [*taps, channel]
        for pair in product(images, others):
            total = Sum(layer.total.dtype, tuple(over), self._term(*pair))
            yield self._summed(total, columns, in_parts).substitute({channel: number})

    def _image(
        self,
        image: Value,
        kept: Sequence[int],
        first: Sequence[Loop],
        last: Sequence[Loop],
        guards: set[Index] | None = None,
    ) -> Value:
        """A load from a copy, whose axes are the `first` loops, the pixels' and the `last`."""
        layer = self.layer
        inside, outside = set(layer.guards if guards is None else guards), set[Index]()
        order, copies, places = list(first), dict[Index, Index](), dict[Loop, Index]()
        # Tiles need static sizes to take the phases apart. Otherwise the zeros are stored.
        is_static = extent_of(layer.loops_of(kept)).constant is not None
        for number, (index, axis) in enumerate(zip(layer.load.indices, layer.padded, strict=True)):
            if number not in kept:
                order += [x for x in layer.rows if x in index.loops]
                continue
            spread = 1 if is_static else axis.phases
            order.append(place := Loop("place", (layer.load.tensor.shape[number] - 1) * spread + 1))
            copies[index], rest = divmod(Index.of(place), Index.of(spread))
            places[place] = axis.position if spread > 1 else index
            inside = inside - axis.guards | {rest - 1}
            outside |= (
                {*excesses_beyond(axis.position, place.extent)} if spread > 1 else axis.guards
            )
        copied = _guarded(image.map_indices(lambda x: copies.get(x, x)), inside)
        return _guarded(
            self.table.read("image", copied, [*order, *last]).substitute(places), outside
        )

    def _term(self, image: Value, other: Value) -> Value:
        dtype = self.layer.total.dtype
        return image.cast(dtype).apply(tirx.Mul, other.cast(dtype))

    def _summed(self, total: Sum, columns: Sequence[Loop], in_parts: bool) -> Value:
        layer = self.layer
        if not layer.is_gradient:  # The pixels of one phase lie apart, but their filters need not.
            last = [*layer.rows, *layer.groups, *layer.filters]
            return self.table.read(self.name, total, last if layer.is_spread else layer.axes)
        outer, *inner = layer.rows
        order = [outer, *layer.groups, *layer.filters, *columns]
        if in_parts:
            part = self.table.read(IMAGE_PART, Sum(total.dtype, tuple(inner), total.term), order)
            total = Sum(total.dtype, (outer,), part)
        return self.table.read(self.name, total, order)


def _guarded(value: Value, guards: Set[Index]) -> Value:
    in_order = sorted(guards, key=lambda x: ([y.rank for y in x.atoms], [*x.terms.values()]))
    return conjunction(map(below_zero, in_order)).choose(value, Value.constant(0, value.dtype))


def _step(value: Value, loop: Loop) -> Index:
    """The stride of its first load that follows the loop."""
    loads = (x for x in value.find(Element) if loop in x.loops)
    indices = (
        (index, step)
        for x in loads
        for index, step in zip(x.indices, x.tensor.strides, strict=True)
    )
    moves = (form.get(loop, ZERO) * step for index, step in indices for form in strides_of([index]))
    return next((move for move in moves if move != 0), ZERO)


def _like(layer: Layer, columns: list[Loop]) -> list[Loop]:
    """In the order of the weights, or of their gradient."""
    if layer.is_gradient:
        return sorted(columns, key=layer.axes.index)
    return sorted(columns, key=lambda x: magnitude(_step(layer.other, x)), reverse=True)


def _number(loops: Sequence[Loop]) -> Index:
    number = ZERO
    for loop in loops:
        number = number * loop.extent + loop
    return number


def _parts(loops: Sequence[Loop], most: int) -> tuple[dict[Loop, Index], dict[Loop, Loop]]:
    """Values for the loops that split off a part's, and those by the loop that each comes from."""
    values, inner, terms = dict[Loop, Index](), dict[Loop, Loop](), 1
    for loop in reversed(loops):
        extent = loop.extent.constant
        if extent is None:
            return values, inner or {loop: loop}
        size = max(n for n in range(1, most // terms + 1) if extent % n == 0)
        if size == extent or (size == 1 and not inner):
            inner, terms = {loop: loop} | inner, min(terms * extent, most)
            continue
        if size > 1:
            block, within = Loop("block", Index.of(extent // size)), Loop(loop.name, Index.of(size))
            values, inner = {loop: Index.of(block) * size + within}, {loop: within} | inner
        break
    return values, inner
