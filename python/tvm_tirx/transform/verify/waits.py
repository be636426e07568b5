"""Checks that asynchronous work is awaited before its registers or its slot are used again.

It is a forward data-flow analysis over every path, whose state is the work that may be running.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tvm import ir, tirx

from ...ir import collect, is_elected
from ...plan import MAX_SLOTS
from ...tile_ir.ops import SLOTS
from .listing import Block, Instruction, Kind, Listing

_COMMITS = {Kind.WGMMA_COMMIT: Kind.WGMMA, Kind.TMA_COMMIT: Kind.TMA_STORE}
_WAITS = {
    Kind.WGMMA_WAIT: Kind.WGMMA,
    Kind.TMA_WAIT: Kind.TMA_STORE,
    Kind.TMEM_LOAD_WAIT: Kind.TMEM_LOAD,
    Kind.TMEM_STORE_WAIT: Kind.TMEM_STORE,
}
_TENSOR_MEMORY = {Kind.TMEM_LOAD, Kind.TMEM_STORE}
_MOST = MAX_SLOTS + 1  # Counts stop here, so that loops reach a fixed point.


class _Running(NamedTuple):
    """Work that may still use some registers, or a slot that a cursor has held."""

    kind: Kind
    uses: tirx.Buffer
    writes: bool
    groups: int  # how many were committed after its own, or -1 before that is
    turns: int = 0  # how many slots the cursor has moved on since


type State = frozenset[_Running]


def missing_waits(listing: Listing) -> Iterator[str]:
    flow = _Flow(listing)
    left = flow.through(listing.body, frozenset())
    yield from flow.faults
    for work in (work for work in left if work.kind != Kind.TCGEN05_MMA):
        yield f"the kernel may end before its {work.kind} does"


class _Flow:
    def __init__(self, listing: Listing) -> None:
        self.listing = listing
        self.faults: list[str] = []

    def through(self, block: Block, state: State) -> State:
        for step in block.steps:
            match step:
                case (then, _) if is_elected(then.around):  # One lane acts for its warp.
                    state = self.through(then, state)
                case (then, otherwise):
                    state = self.through(then, state) | self.through(otherwise, state)
                case Block():
                    state = self._repeated(step, state)
                case Instruction():
                    state = self._after(step, state)
        return state

    def _repeated(self, loop: Block, state: State) -> State:
        extent = getattr(loop.around, "extent", None)
        if isinstance(extent, tirx.IntImm) and extent.value > 0:
            state = self.through(loop, state)
        while not (after := self.through(loop, state)) <= state:
            state |= after
        return state

    def _after(self, instruction: Instruction, state: State) -> State:
        kind = instruction.kind
        for work in state:
            if work.uses in instruction.mentions and self._disturbs(instruction, work):
                what = self.listing.describe(instruction) if instruction.cursors else "a thread"
                self.faults.append(f"{what} may disturb a running {work.kind} on {work.uses.name}")
        if kind in _COMMITS:
            return frozenset(
                x._replace(groups=min(x.groups + 1, _MOST)) if x.kind == _COMMITS[kind] else x
                for x in state
            )
        if kind in _WAITS:
            allowed = instruction.operands[0].value if instruction.operands else -1
            return frozenset(x for x in state if x.kind != _WAITS[kind] or x.groups < allowed)
        if kind == Kind.ARRIVE:  # A slot of tensor memory is the MMAs' until the next wait.
            given = (x for x in instruction.cursors if self.listing.kinds_using[x] & _TENSOR_MEMORY)
            return state.union(_Running(Kind.TCGEN05_MMA, x, True, -1) for x in given)
        if kind == Kind.BARRIER_WAIT:
            return frozenset(
                x for x in state if x.kind != Kind.TCGEN05_MMA or x.uses not in instruction.cursors
            )
        if kind == Kind.NEXT_SLOT:
            return frozenset(
                x._replace(turns=min(x.turns + 1, _MOST)) if x.uses in instruction.cursors else x
                for x in state
            )
        return state.union(self._started(instruction)) if kind in _WAITS.values() else state

    def _started(self, instruction: Instruction) -> Iterator[_Running]:
        kind = instruction.kind
        yield from (_Running(kind, cursor, False, -1) for cursor in instruction.cursors)
        if kind in (Kind.WGMMA, Kind.TMEM_LOAD):
            registers = {x.source for x in instruction.operands if isinstance(x, ir.TensorLoad)}
            for buffer in (x for x in registers if str(x.dtype) != "bool"):
                view = self.listing.definitions.get(buffer)
                (whole,) = view.mentions if view else (buffer,)
                yield _Running(kind, whole, buffer.same_as(instruction.target), -1)

    def _disturbs(self, instruction: Instruction, work: _Running) -> bool:
        if work.uses not in self.listing.cursors:
            if instruction.kind in (work.kind, Kind.SETTLE):  # A unit orders its own work.
                return False
            return work.writes or work.uses.same_as(instruction.target)
        if work.kind == Kind.TCGEN05_MMA:
            return instruction.kind in _TENSOR_MEMORY
        if (work.kind, instruction.kind) == (Kind.TMEM_STORE, Kind.TMEM_LOAD):
            return True
        if instruction.kind == Kind.ARRIVE:
            return work.turns > 0 or not self._is_for_previous_slot(instruction)
        slots = int(self.listing.cursors[work.uses].annotations[SLOTS])
        return instruction.kind == Kind.SHARED_WRITE and work.turns >= slots

    def _is_for_previous_slot(self, arrive: Instruction) -> bool:
        """Whether `arrive` releases the slot before the held one, whose address may wrap."""
        mapping = self.listing.definitions.get(arrive.target)
        return bool(collect(mapping.operands[1] if mapping else arrive.operands[0], tirx.Select))
