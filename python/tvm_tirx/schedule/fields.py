"""What a schedule's loops and tensors say of its plan."""

from collections.abc import Iterator
from math import prod
from typing import Any

from ..backend.cuda.warps import has_tensor_memory
from ..plan import FOLDS
from .loops import GRID, WITHIN_TILE, LoopRole, ScheduledLoop
from .state import State
from .steps import Refusal
from .tensors import Tensor

type Fields = dict[str, Any]
type Claim = tuple[str, object]  # a field and its value

_CHUNK_BYTES = 16  # which a swizzle moves together


def fields_of(state: State, rows: str, arch: str, given: Fields) -> Fields:
    """The fields that are fixed, if root `rows` is the MMA's rows. The planner picks the rest."""
    fields, reader = dict(given), _Reader(state, rows, arch)
    for name, value in (*reader.tiles(), *reader.order(), *reader.tensors()):
        if fields.setdefault(name, value) != value:
            raise Refusal(f"it needs {name}={value!r}, which is already {fields[name]!r}")
    return fields


def loose_ends(state: State) -> Iterator[tuple[ScheduledLoop, str]]:
    """The loops that mean nothing yet, though a later step may give them a meaning."""
    nest = state.nest
    if not any(tensor.partial for tensor in state.graph.tensors.values()):
        yield from ((loop, "they need rfactor") for loop in nest.having(LoopRole.PARTS))
    for loop in _bands(state)[1:]:
        yield loop, "there is one band, so any other group of tiles must be bound to a cluster"
    for root in "mn":
        groups = nest.having(LoopRole.GROUP, root)
        for loop in (x for x in groups[1:] if x in _bands(state)):
            yield loop, "a band must lie outside the cluster"


def _bands(state: State) -> list[ScheduledLoop]:
    groups = state.nest.having(LoopRole.GROUP)
    bands = (loop for loop in groups if state.nest.bindings.get(loop) in (None, "block"))
    return sorted(bands, key=state.made_by.__getitem__)


class _Reader:
    def __init__(self, state: State, rows: str, arch: str) -> None:
        self.state, self.nest, self.rows, self.arch = state, state.nest, rows, arch
        self.bands = _bands(state)
        self.axis = {"m": "m", "n": "n"} if rows == "m" else {"m": "n", "n": "m"}

    def tiles(self) -> Iterator[Claim]:
        """An axis that has been split has no cluster, and K no parts, beyond those of its loops."""
        nest = self.nest
        for root, axis in self.axis.items():
            if not nest.having(LoopRole.TILES, root):
                continue
            inside = (x for x in nest.loops if x.root == root and x.role in WITHIN_TILE)
            (tile,) = {x if x.role is LoopRole.TILE else x.parent or x for x in inside}
            yield f"tile_{axis}", tile.extent
            groups = [x for x in nest.having(LoopRole.GROUP, root) if x not in self.bands]
            yield f"cluster_{axis}", prod(loop.extent for loop in groups)
            pairs = [loop for loop in groups if nest.bindings[loop] == "mma"]
            if pairs and (axis != "m" or pairs != groups[-1:] or pairs[0].extent != 2):
                raise Refusal("only the innermost 2 tiles along the MMA's rows can share one MMA")
            yield from [("cta_group", 1 + len(pairs))] if axis == "m" else []
        for loop in nest.having(LoopRole.CONSUMERS):
            if loop.root != self.rows:
                raise Refusal("consumers divide the MMA's rows, which are one axis of the tile")
            yield from (("consumers", loop.extent), ("ping_pong", False))
        yield from (("ping_pong", True) for _ in nest.having(LoopRole.TURN))
        yield from (("tile_k", loop.extent) for loop in nest.having(LoopRole.DEPTH))
        parts = [loop.extent for loop in nest.having(LoopRole.PARTS)]
        if nest.is_row_kernel:
            for count, length in ((extent, nest.roots["n"].extent) for extent in parts):
                if count not in FOLDS or length % count:
                    raise Refusal(f"a row's parts must divide its {length}, and be one of {FOLDS}")
                yield from (("tile_n", length // count), ("threads", 0))
        elif nest.having(LoopRole.STEPS):
            yield "split_k", prod(parts)
        yield from [("stream_k", nest.least_gain)] if nest.least_gain else []

    def order(self) -> Iterator[Claim]:
        nest, bands = self.nest, self.bands
        yield from ((f"start_{self.axis[root]}", start) for root, start in nest.starts.items())
        if "block" in (kind for x, kind in nest.bindings.items() if x.role is not LoopRole.PARTS):
            yield "scheduler", "one_shot"
        elif nest.having(LoopRole.WORK):
            yield "scheduler", "persistent"
        across = [pair[0].root for pair in nest.order if all(map(self._runs_over_tiles, pair))]
        lead = bands[0].root if bands else across[0] if across else ""
        if lead:
            yield from (("band", bands[0].extent if bands else 1), ("band_axis", self.axis[lead]))
        for outer, inner in nest.order:
            if self._depth(outer, inner, lead) > self._depth(inner, outer, lead):
                raise Refusal(f"{inner.name} is {inner.role}, and must run outside {outer.name}")

    def tensors(self) -> Iterator[Claim]:
        home = "tensor" if has_tensor_memory(self.arch) else "local"
        for tensor in self.state.graph.tensors.values():
            if self.state.is_for_the_mma(tensor) and tensor.memory in {"local", "tensor"} - {home}:
                raise Refusal(f"the MMA of {self.arch} needs {tensor.name} in {home} memory")
            if tensor.reduces == "k":
                yield from [("accumulators", tensor.stages)] if tensor.stages else []
                if tensor.layout and tensor.layout[-2] != self.rows:
                    raise Refusal(f"{tensor.name} has its rows along {tensor.layout[-2]}")
            if tensor.hint and tensor.kind != "tma":
                raise Refusal(f"only TMA takes a hint, and {tensor.name} is copied otherwise")
            if tensor.is_stored:
                yield from self._stored(tensor)
            for side in tensor.sides if tensor.copied else ():
                yield from self._loaded(tensor, "a" if side == self.rows else "b")

    def _loaded(self, cache: Tensor, side: str) -> Iterator[Claim]:
        if not cache.copies_a_parameter:
            yield f"read_{side}", cache.kind
            return
        yield f"copy_{side}", cache.kind if self.state.is_in_shared_memory(cache) else "none"
        said = {
            f"eviction_{side}": cache.hint,
            "stages": cache.stages,
            f"swizzle_{side}": cache.swizzle and (cache.swizzle > 1) * cache.swizzle * _CHUNK_BYTES,
            f"transpose_{side}": cache.layout and cache.layout != cache.axes,
        }
        yield from ((name, value) for name, value in said.items() if value is not None)

    def _stored(self, cache: Tensor) -> Iterator[Claim]:
        if not cache.copies_a_parameter:
            yield "stmatrix", cache.kind == "stmatrix"
        elif cache.kind == "plain" or cache.stages:
            yield "store_stages", cache.stages or 0
        yield from [("eviction_c", cache.hint)] if cache.hint else []

    def _runs_over_tiles(self, loop: ScheduledLoop) -> bool:
        return loop.role in (LoopRole.TILES, LoopRole.WHOLE) and loop.root != self.nest.reduced

    def _depth(self, loop: ScheduledLoop, other: ScheduledLoop, lead: str) -> tuple[float, ...]:
        """Where the kernel runs a loop, relative to `other`. Equal ones run at once."""
        if loop.role is LoopRole.BATCH:
            return 0, list(self.nest.roots).index(loop.root)
        if self._runs_over_tiles(loop):
            return 1, loop.root != lead
        if loop in self.bands:
            return (2,)
        if loop.role in (*GRID, LoopRole.TURN, LoopRole.PARTS):
            return (3,)
        if loop.role not in WITHIN_TILE:
            return (4,)
        if LoopRole.DEPTH in (loop.role, other.role):
            return (5,)
        return 5, loop.root != self.rows, loop.role is LoopRole.ROWS
