"""Cut a function that is no single problem into several, which pass tensors through scratch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise

from tvm import ir, s_tir, tirx

from ..ir import collect, seq, statements, variables

MAX_NESTS, _MAX_NESTS_A_KERNEL = 128, 12


@dataclass(frozen=True, eq=False)
class Partition:
    """Each part takes the function's parameters, and then those `shared` that it uses."""

    func: tirx.PrimFunc
    parts: list[tirx.PrimFunc]

    @cached_property
    def shared(self) -> list[tirx.Buffer]:
        extra = (part.params[len(self.func.params) :] for part in self.parts)
        return list(dict.fromkeys(param for params in extra for param in params))

    def launcher(self) -> tirx.PrimFunc:
        calls = [tirx.call_cpacked(p.attrs["global_symbol"], *p.params) for p in self.parts]
        return self.func.with_body(seq(map(tirx.AllocBuffer, self.shared), calls)).without_attr(
            "s_tir"
        )


def partition(
    func: tirx.PrimFunc, accelerated: Callable[[tirx.PrimFunc], bool]
) -> Partition | None:
    """Runs of the function's loop nests, each accelerated or between two that are.

    A part that was `accelerated` is the very object that was asked about.
    """
    nests = _Nests.of(func)
    if nests is None or not 1 < len(nests.nests) <= MAX_NESTS:
        return None
    cuts, start, count = {0}, 0, len(nests.nests)
    part = cache(nests.part)
    while start < count:
        reach = range(min(count, start + _MAX_NESTS_A_KERNEL), start, -1)
        ends = [end for end in reach if nests.may_contract(start, end)]
        # The best end leaves least to pass on, and then is the latest.
        ends_by_merit = sorted(ends, key=lambda end: nests.bits_passed_on(start, end))
        end = next((end for end in ends_by_merit if accelerated(part(start, end))), None)
        cuts |= {start, end} if end else set()
        start = end or start + 1
    edges = sorted(cuts | {count})
    parts = [part(start, end) for start, end in pairwise(edges)]
    return Partition(func, parts) if len(parts) > 1 else None


@dataclass(frozen=True, eq=False)
class _Nests:
    func: tirx.PrimFunc
    temporaries: list[tirx.Buffer]
    nests: list[tirx.Stmt]

    @classmethod
    def of(cls, func: tirx.PrimFunc) -> "_Nests | None":
        body, temporaries = func.body, []
        if isinstance(body, s_tir.SBlockRealize):
            if body.block.iter_vars or body.block.match_buffers:
                return None
            body, temporaries = body.block.body, list(body.block.alloc_buffers)
        temporaries += [s.buffer for s in statements(body) if isinstance(s, tirx.AllocBuffer)]
        nests = [s for s in statements(body) if not isinstance(s, tirx.AllocBuffer)]
        are_plain = all(t.scope() == "global" and not t.strides for t in temporaries)
        # A view or a pointer would hide which nests share a tensor.
        only_loops = all(isinstance(s, tirx.For | s_tir.SBlockRealize) for s in nests)
        return cls(func, temporaries, nests) if are_plain and only_loops else None

    @cached_property
    def _used(self) -> list[set[ir.Var]]:
        return list(map(variables, self.nests))

    @cached_property
    def _accumulates(self) -> list[bool]:
        stores = (collect(nest, tirx.BufferStore) for nest in self.nests)
        return [any(x.buffer in variables(x.value) for x in found) for found in stores]

    def may_contract(self, start: int, end: int) -> bool:
        """A quick test, which spares most runs the recogniser."""
        return any(self._accumulates[start:end])

    def part(self, start: int, end: int) -> tirx.PrimFunc:
        inside = set().union(*self._used[start:end])
        outside = set().union(*self._used[:start], *self._used[end:])
        own = [t for t in self.temporaries if t in inside - outside]
        shared = [t for t in self.temporaries if t in inside & outside]
        body = seq(self.nests[start:end])
        if isinstance(self.func.body, s_tir.SBlockRealize):
            block = s_tir.SBlock([], [], [], "root", body, alloc_buffers=own)
            body = s_tir.SBlockRealize([], True, block)
        else:
            body = seq(map(tirx.AllocBuffer, own), body)
        part = tirx.PrimFunc([*self.func.params, *shared], body, attrs=self.func.attrs)
        symbol = f"{self.func.attrs['global_symbol']}_from_nest_{start}"
        return part.with_attr("global_symbol", symbol).without_attr("tirx.is_entry_func")

    def bits_passed_on(self, start: int, end: int) -> int:
        """For one element of each temporary that the nests write and later ones use."""
        written = {store.buffer for store in collect(self.nests[start:end], tirx.BufferStore)}
        later = set().union(*self._used[end:])
        return sum(t.dtype.bits for t in self.temporaries if t in written & later)
