"""Gives each thread a run of neighbouring outputs of a weighted window, which share their loads.

    Y[q] = sum over s of X[q + s] * W[s]   ->   Y[q]     = X[q] * W[0]     + X[q + 1] * W[1]
                                                Y[q + 1] = X[q + 1] * W[0] + X[q + 2] * W[1]

The same serves the gradient of `W`, whose run is all of `s`, and whose sum takes `q` in blocks.
"""

from dataclasses import dataclass, replace
from functools import reduce
from itertools import product
from math import gcd

from tvm import tirx

from ...problem.graph.operands import factors_of
from ...problem.graph.stages import Scan, Stage, count_of, extent_of
from ...problem.graph.streams import MOST_POSITIONS, Stream
from ...problem.index import ONE, ZERO, Index, Loop
from ...problem.padding import PaddedAxis, are_all_padding, bare_sum, padded_axes
from ...problem.value import Element, Reduction, Sum, Value
from ...tile_ir.tensors import SECTOR_BYTES
from ...transform.tensor_runs import VECTOR_BYTES
from ..machines import machine_of
from ..work import ceil_div
from .cost import moved_bytes
from .shape import step_along

_LONGEST_RUN, _MOST_UNROLLED, _SUM_BITS = 8, 13, 1024  # of one thread
_MOST_UNFOLDED = 64
_VECTORS = 4, 2, 1
_LOAD_INSTRUCTIONS, _START_INSTRUCTIONS = 5, 80
_WAIT, _INSTRUCTION = 0.5, 0.002  # microseconds of one thread: for a step's loads, and for each
# That an SM's threads make in a microsecond, and if each is of a sector of its own.
_LOADS, _SCATTERED_LOADS = 20e3, 2e3
_SM_THREADS = 640


def in_runs(stream: Stream, arch: str) -> tuple[float, Stream] | None:
    """The quickest such stream and its time, if the stream weighs a window or copies one."""
    points = extent_of([*stream.outer, *stream.columns]).constant or 0
    if not stream.is_elementwise or points > MOST_POSITIONS:
        return None
    totals = [x for x in stream.nodes if isinstance(x, Reduction | Scan)]
    if not totals:
        return _unfolding(stream, arch)
    window = _Window.of(stream, totals[0]) if len(totals) == 1 else None
    if not (window and (ways := window.ways())):
        return None
    time, way = min((window.microseconds(*way, arch), way) for way in ways)
    return time, window.in_runs(*way)


def _unfolding(stream: Stream, arch: str) -> tuple[float, Stream] | None:
    """A thread copies a whole window, so that the digits of each of its columns are constants."""
    (column,), (target, *others), machine = stream.columns, stream.targets, machine_of(arch)
    length, vector = column.extent.constant or 0, 8 * VECTOR_BYTES // target.bits
    is_copy = not others and isinstance(target.tensor, Stage) and stream.outer
    has_digits = any(column in x.loops and not x.affine() for y in stream.loads for x in y.indices)
    if not (is_copy and has_digits and 0 < length <= _MOST_UNFOLDED and length % vector == 0):
        return None
    within, ((_, value),) = Loop(column.name, Index.of(vector)), stream.outputs
    places = ({column: Index.of(within) + first} for first in range(0, length, vector))
    outputs = tuple((target.substitute(at), value.substitute(at)) for at in places)
    loads = count_of([*stream.outer, column]) / machine.sms / _LOADS
    memory = moved_bytes([*stream.loads, target]) / machine.dram_bytes
    time = machine.launch + machine.sharing(loads, 2 * _WAIT, memory)
    return time, replace(stream, columns=(within,), outputs=outputs, is_in_runs=True)


@dataclass(frozen=True, eq=False)
class _Window:
    """The `total` reads the `image` along an `axis` at `place` and `tap`, which it sums over."""

    stream: Stream
    total: Sum
    image: Element
    weights: Element
    axes: list[PaddedAxis]
    axis: PaddedAxis
    place: Loop
    tap: Loop

    @classmethod
    def of(cls, stream: Stream, total: Value) -> "_Window | None":
        if not isinstance(total, Sum):
            return None
        bare, _, guards = bare_sum(total)
        pair = [x for x in factors_of(bare.term) if isinstance(x, Element)]
        if len(pair) != 2 or len(factors_of(bare.term)) != 2 or bare.term.dtype != total.dtype:
            return None
        for image, weights in pair, pair[::-1]:
            axes = padded_axes(image, guards)
            if not (are_all_padding(axes, guards) and all(x.position.affine() for x in axes)):
                continue
            for axis in reversed(axes):
                places = axis.position.loops & set(stream.outer) - weights.loops
                taps = axis.position.loops & set(total.over)
                if len(places) == 1 and taps and all(x.extent.constant for x in taps):
                    tap = max(taps, key=total.over.index)
                    return cls(stream, total, image, weights, axes, axis, next(iter(places)), tap)
        return None

    def ways(self) -> list[tuple[int, int]]:
        """The lengths of a run, each with the elements of a vector."""
        (column,), extent = self.stream.columns, count_of([self.place])
        accesses = self.image, self.weights, *self.stream.targets
        is_wide = all(step_along(x, column) in (0, 1) for x in accesses)
        is_wide &= all(
            x.position.loops == {column} for x in self.axes if column in x.position.loops
        )
        vectors = sorted({gcd(n, column.extent.constant or 1) if is_wide else 1 for n in _VECTORS})
        lengths = range(self.axis.phases, min(_LONGEST_RUN, extent) + 1, self.axis.phases)
        whole = (n for n in lengths if self.may_overhang or self.place.extent % n == 0)
        return [(n, m) for n, m in product(whole, vectors) if n * m * self.total.bits <= _SUM_BITS]

    @property
    def may_overhang(self) -> bool:
        """Whether the end of a run that passes the last place lies outside every output."""
        whole = Index.of(self.place), self.place.extent
        return all(
            whole in zip(x.indices, x.tensor.shape, strict=True) for x in self.stream.targets
        )

    @property
    def unrolled(self) -> int:
        """The taps of one step."""
        taps = count_of([self.tap])
        divisors = (n for n in range(1, _LONGEST_RUN + 1) if taps % n == 0)
        return taps if taps <= _MOST_UNROLLED else max(divisors)

    def microseconds(self, length: int, vector: int, arch: str) -> float:
        machine, stream, taps = machine_of(arch), self.stream, self.unrolled
        runs = count_of([*stream.outer, *stream.columns]) // count_of([self.place]) // vector
        threads = runs * ceil_div(count_of([self.place]), length)
        form, phases = self.axis.position.affine(), self.axis.phases
        assert form
        by_place, by_tap = (form[1][x].constant or 1 for x in (self.place, self.tap))
        reached = {i * by_place + j * by_tap for i, j in product(range(length), range(taps))}
        loads, steps = len(reached) / phases + taps, count_of(self.total.over) // taps
        step = vector * (length * taps / phases + loads) + loads * _LOAD_INSTRUCTIONS
        instructions = steps * step + length * (vector + _LOAD_INSTRUCTIONS) + _START_INSTRUCTIONS
        life = (steps + 1) * _WAIT + instructions * _INSTRUCTION
        each = threads / machine.sms
        gap = abs(step_along(self.image, *stream.columns) or 0) * self.image.bits
        loading = each * steps * loads / (_SCATTERED_LOADS if gap >= 8 * SECTOR_BYTES else _LOADS)
        busy = machine.together(each * instructions / machine.fmas, loading)
        memory = moved_bytes([*stream.loads, *stream.targets]) / machine.dram_bytes
        return machine.launch + machine.sharing(busy, life * max(each / _SM_THREADS, 1), memory)

    def in_runs(self, length: int, vector: int) -> Stream:
        stream, taps, (column,) = self.stream, self.unrolled, self.stream.columns
        run = Loop(self.place.name, (self.place.extent + length - 1) // length)
        block, within = Loop("block", column.extent // vector), Loop(column.name, Index.of(vector))
        step = Loop(self.tap.name, self.tap.extent // taps)
        over = tuple(step if x is self.tap else x for x in self.total.over)
        over = tuple(x for x in over if x.extent != 1) or (step,)
        across = {column: _digit(block) * vector + _digit(within)}
        outputs = []
        for number in range(length):
            at = across | {self.place: _digit(run) * length + number}
            places = (at | {self.tap: _digit(step) * taps + n} for n in range(taps))
            terms = list(filter(None, map(self._term, places)))
            total: Value = Value.constant(0, self.total.dtype)
            if terms:
                total = Sum(total.dtype, over, reduce(lambda x, y: x.apply(tirx.Add, y), terms))
            for target, value in stream.outputs:
                outputs.append(
                    (target.substitute(at), value.replaced({self.total: total}).substitute(at))
                )
        outer = [*(run if x is self.place else x for x in stream.outer), block]
        return replace(
            stream,
            outer=tuple(x for x in outer if x.extent != 1) or (block,),
            columns=(within,) * (vector > 1),
            outputs=tuple(outputs),
            is_in_runs=True,
        )

    def _term(self, at: dict[Loop, Index]) -> Value | None:
        """A load gives zero beyond its tensor, so that is where it goes for what it must skip."""
        image, indices = self.image.substitute(at), []
        for axis, index, size in zip(self.axes, image.indices, image.tensor.shape, strict=True):
            rest = axis.position.substitute(at) % axis.phases
            if rest.constant:
                return None
            least = axis.position.substitute(at).bound(upper=False)
            assert least is not None  # since the position is affine
            indices.append(index + rest * (size - least // axis.phases))
        pair = Element(image.dtype, image.tensor, tuple(indices), None), self.weights.substitute(at)
        return pair[0].cast(self.total.dtype).apply(tirx.Mul, pair[1].cast(self.total.dtype))


def _digit(loop: Loop) -> Index:
    return ZERO if loop.extent == ONE else Index.of(loop)
