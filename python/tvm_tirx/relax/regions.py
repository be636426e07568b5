"""Joins the functions that TVM's fusion leaves, wherever our cuts then need fewer kernels.

    h = norm(x); g = silu(h @ gate); y = g * (h @ up)      ->      y = all_three(x, gate, up)

It knows no operator. It offers a few neighbours as one function, and keeps that if the compiler
cuts its graph into no more kernels than one of them takes alone. So nearly every function is one
kernel, and the tensors between kernels are in the memory that Relax plans.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import dropwhile, pairwise
from typing import NamedTuple

from tvm import IRModule, ir, relax, s_tir, tirx
from tvm.target import Target
from tvm_ffi import StructuralKey

from ..driver.compiler import compile_function
from ..driver.pipeline import bind_target
from ..errors import Unsupported
from ..ir import collect, variables
from ..planner.graphs import CutGraph
from ..planner.search import NoPlan
from ..problem import Problem
from ..problem.graph.stages import Graph
from ..problem.graph.streams import Stream
from ..problem.value import Reduction
from ..target import architecture, is_accelerated
from .fusion import is_view
from .graphs import is_tensor
from .inlining import joined, joined_name
from .steps import Flow, Step, calling, with_flows_edited
from .updates import updated_by


class _Cut(NamedTuple):
    """A function's kernels. It has none if it would take the fallback or work twice."""

    kernels: int = 0
    has_product: bool = False


type Cutter = Callable[[StructuralKey], _Cut]

_MOST_TENSORS = 64  # of one function, whose kernel takes each as a parameter
_MANY_MAPS = 4
_MOST_STORES = 40  # of an offer, beyond which its cut takes seconds


def with_regions_joined(target: Target, mod: IRModule) -> IRModule:
    if not is_accelerated(target):
        return mod
    cutter = cache(partial(_cut_of, architecture(target)))
    return with_flows_edited(mod, lambda builder, flow: _Joiner(builder, flow, cutter).run())


def _cut_of(arch: str, key: StructuralKey) -> _Cut:
    (func,) = bind_target(key.key.with_attr("global_symbol", "main"), arch).functions.values()
    try:
        cut = CutGraph.of(func, arch)
    except (Unsupported, NoPlan):
        return _Cut()
    if any(_repeats_a_sum(x, cut.graph) for x in cut.kernels if isinstance(x, Stream)):
        return _Cut()
    if not (cut.kernels[1:] or compile_function(func).variants):  # One kernel may not fit an SM.
        return _Cut()
    return _Cut(len(cut.kernels), Problem in map(type, cut.kernels))


def _repeats_a_sum(stream: Stream, graph: Graph) -> bool:
    """Whether it computes one of the graph's reductions for each place at which that is read."""
    reductions = (x for x in graph.stages if isinstance(x.value, Reduction))
    return sum(isinstance(x, Reduction) for x in stream.nodes) > len(list(reductions))


class _Joiner:
    def __init__(self, builder: relax.BlockBuilder, flow: Flow, cutter: Cutter) -> None:
        self.builder, self.flow = builder, flow
        self.cut = lambda func: cutter(StructuralKey(func))
        self.operands = cache(lambda step: _window_operands(step.func))
        self.updates = {step: x for step in flow.steps if (x := updated_by(step)) is not None}

    def run(self) -> None:
        """First spare tensors, and then the launches of steps that share one."""
        for offers in self._with_sources, self._with_neighbours:
            for first in self.flow.steps:
                step: Step | None = first
                while step in self.flow.place and _is_kernel(step):
                    step = next(filter(None, map(self._joined, offers(step))), None)

    def _with_sources(self, step: Step) -> Iterator[list[Step]]:
        """With a source, and else with two in a row: a chain of sums may pay only as a whole."""
        if _only_moves(step.func):  # What reads it may do without it, and gets the first offer.
            return
        if sum(map(_is_kernel, maps := self._with_maps(step))) > _MANY_MAPS:
            yield maps
        pairs = list(self._longer([step], step))
        yield from pairs
        for pair in pairs if _reduces(step.func) else ():
            yield from self._longer(pair, pair[-1])

    def _with_maps(self, step: Step) -> list[Step]:
        """With the maps that lead only to it. One offer of many spares an offer for each."""

        def fits(x: Step) -> bool:
            is_own = x.func and not _reduces(x.func) and self.flow.serves_only(x, steps)
            return bool(is_own) and _store_count([*steps, x]) <= _MOST_STORES

        steps = [step]
        while source := next(filter(fits, self.flow.before(steps)), None):
            steps.append(source)
        return steps

    def _longer(self, steps: list[Step], last: Step) -> Iterator[list[Step]]:
        """The steps with each kernel that only they read, through `last` and any views."""
        for source in self.flow.before([last]):
            if source.func and source not in steps and self.flow.serves_only(source, steps):
                longer = [*steps, source]
                yield from [longer] if _is_kernel(source) else self._longer(longer, source)

    def _with_neighbours(self, step: Step) -> Iterator[list[Step]]:
        """With the step that makes one of its tensors, or the one that last read it."""
        for x in filter(is_tensor, step.reads):
            for other, reader in pairwise([self.flow.maker(x), *self.flow.readers(x)]):
                if reader is step and other and _is_kernel(other):
                    yield from [[other, step]] * (not self.flow.has_detour([other, step]))

    def _delays_a_read(self, steps: Sequence[Step]) -> bool:
        """Whether one would read a tensor after its update, which then could not be in place."""
        last = max(self.flow.place[x] for x in steps)
        return any(
            self.flow.place[step] < self.flow.place[update] < last and old in set(step.reads)
            for update, old in self.updates.items()
            for step in steps
        )

    def _reduces_a_convolution(self, steps: Sequence[Step]) -> bool:
        """Whether a step reduces after one that sums a window's products with weights."""
        later = dropwhile(lambda x: self.operands(x) < 2, self.flow.ordered(steps))
        return any(_reduces(x.func) for x in list(later)[1:])

    def _joined(self, steps: Sequence[Step]) -> Step | None:
        """The step that has replaced them, if that pays."""
        if sum(self.operands(x) > 0 for x in steps) > 1:  # Their layouts take seconds to weigh.
            return None
        if self._reduces_a_convolution(steps):  # No kernel does, and they are as slow to weigh.
            return None
        if not self.updates.keys().isdisjoint(steps) or self._delays_a_read(steps):
            return None
        if _store_count(steps) > _MOST_STORES:
            return None
        steps = self.flow.ordered(steps)
        results = [x for step in steps for x in step.results if self.flow.is_needed(x, steps)]
        func, arguments = joined(steps, results)
        count, has_product = self.cut(func) if len(func.params) <= _MOST_TENSORS else _Cut()
        if not count or (count > 1 and all(self.cut(x.func).kernels < count for x in steps)):
            return None
        convolutions = (x for x in steps if self.operands(x) > 1)
        if not has_product and any(self.cut(x.func).has_product for x in convolutions):
            return None  # Threads would sum it, as they do if its image is a concatenation.
        step = calling(self.builder, func, joined_name(steps), arguments, results)
        self.flow.replace(steps, step)
        return step


def _store_count(steps: Sequence[Step]) -> int:
    return sum(len(collect(x.func.body, tirx.BufferStore)) for x in steps)


def _reduces(func: tirx.PrimFunc) -> bool:
    return any(block.init is not None for block in collect(func.body, s_tir.SBlock))


def _window_operands(func: tirx.PrimFunc) -> int:
    """The tensors that it reduces along an index that also moves with the result.

    That is one for a pool, two for a convolution, and none for most others.
    """
    for block in collect(func.body, s_tir.SBlock):
        reduced = {x.var for x in block.iter_vars if x.iter_type == tirx.IterVar.CommReduce}
        kept = {x.var for x in block.iter_vars} - reduced
        loads = collect(block.body, ir.TensorLoad) if reduced else ()
        if any(x & reduced and x & kept for load in loads for x in map(variables, load.indices)):
            return len({x.source for x in loads} - {x.source for x in block.writes})
    return 0


def _only_moves(func: tirx.PrimFunc) -> bool:
    return all(isinstance(x.value, ir.TensorLoad) for x in collect(func.body, tirx.BufferStore))


def _is_kernel(step: Step) -> bool:
    return step.func is not None and not is_view(step.func)
