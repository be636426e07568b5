"""Takes a dense function through its graph to kernels, and says what the first must check."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from tvm import tirx

from ..errors import Unsupported
from ..fallback.loops import to_plain_loops
from ..fallback.overlap import is_read_in_time
from ..ir import Code
from ..launcher.graph_checks import overlap_checks
from ..plan import requested_fields
from ..problem import Problem, recognise, recognise_any
from ..problem.graph.products import signature
from ..problem.graph.stages import Graph
from ..problem.graph.streams import Stream
from ..problem.graph.trace import trace
from ..problem.recognise import bounded_depth
from .blocked import asks_for_roles
from .cuts import cut, rewritten
from .streams.variants import StreamKernel


@dataclass(frozen=True, eq=False)
class CutGraph:
    graph: Graph
    kernels: list[Problem | Stream]

    @classmethod
    def of(
        cls, func: tirx.PrimFunc, arch: str, has_chains: bool = True, is_one: bool = False
    ) -> "CutGraph":
        with bounded_depth():
            graph = rewritten(trace(func), arch)
            return cls(graph, cut(graph, arch, has_chains, is_one))

    def sources(self) -> Iterator[Problem | StreamKernel]:
        for kernel in self.kernels:
            if isinstance(kernel, Problem):
                yield kernel
            else:
                values = (value for output in kernel.outputs for value in output)
                yield StreamKernel(signature(self.graph, values), kernel)

    def checks(self) -> Code:
        return overlap_checks(self.graph, self.kernels, self._may_be_same)

    @cached_property
    def _loops(self) -> tirx.PrimFunc:
        return to_plain_loops(self.graph.func)

    def _may_be_same(self, output: tirx.Buffer, source: tirx.Buffer) -> bool:
        renamed = dict(zip(self.graph.func.params, self._loops.params, strict=True))
        return is_read_in_time(self._loops, renamed[output], renamed[source])


def one_kernel_of(func: tirx.PrimFunc, arch: str) -> tuple[Problem | StreamKernel, CutGraph | None]:
    """A product; else a row kernel if its plan asks for roles; else its graph's only kernel."""
    try:
        return recognise(func), None
    except Unsupported as no_product:
        if asks_for_roles(requested_fields(func)):
            with suppress(Unsupported):
                return recognise_any(func), None
        try:
            graph = CutGraph.of(func, arch, is_one=True)
        except Unsupported as no_stream:
            reasons = dict.fromkeys(map(str, (no_product, no_stream)))
            raise Unsupported(", and ".join(reasons)) from None
        return next(graph.sources()), graph
