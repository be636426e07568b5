"""Cut a function into runs of dense loop nests and of others, joined by scratch memory."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise

from tvm import ir, s_tir, tirx

from ..ir import seq, statements, variables

MAX_NESTS, _MAX_NESTS_A_RUN = 512, 64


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
    func: tirx.PrimFunc, is_dense: Callable[[tirx.PrimFunc], bool]
) -> list[tirx.PrimFunc]:
    """Runs of the function's loop nests, each dense or between two that are. Empty if just one."""
    nests = _Nests.of(func)
    if nests is None or not 1 < len(nests.nests) <= MAX_NESTS:
        return []
    count, cuts = len(nests.nests), {0}
    are_dense = [is_dense(nests.part(at, at + 1)) for at in range(count)]

    def halve(start: int, end: int) -> None:
        """Nests that are dense alone may still not be together."""
        cuts.add(start)
        is_whole = end - start == count or end - start > _MAX_NESTS_A_RUN
        if end - start > 1 and (is_whole or not is_dense(nests.part(start, end))):
            halve(start, (start + end) // 2)
            halve((start + end) // 2, end)

    for dense, group in groupby(range(count), are_dense.__getitem__):
        start, *others = group
        halve(start, start + 1 + len(others) * dense)
    edges = sorted(cuts | {count})
    return [nests.part(start, end) for start, end in pairwise(edges)] if len(edges) > 2 else []


def as_part(func: tirx.PrimFunc, suffix: str) -> tirx.PrimFunc:
    symbol = f"{func.attrs['global_symbol']}_{suffix}"
    return func.with_attr("global_symbol", symbol).without_attr("tirx.is_entry_func")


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
        return as_part(part, f"from_nest_{start}")
