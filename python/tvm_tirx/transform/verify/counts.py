"""Checks that each barrier gets the arrivals that it was set up for, and the bytes it expects.

Addresses and branches are worked out for every thread of a cluster at once, with each cursor at
slot 0. As on the GPU, a shared address holds its CTA's rank from bit 24 up.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np
from tvm import ir, tirx

from ...backend.cuda.hardware import SM, TMA
from ...backend.cuda.warps import WARP_THREADS
from ...ir import as_operation, collect
from ...ir.numeric import evaluate
from ...tile_ir.addressing import TensorMap
from ..lower_maps import PlacedMap
from .listing import Instruction, Kind, Listing, is_election

_OFFSET_MASK = 2**SM.rank_shift - 1
_MAX_WARPS = SM.max_threads // WARP_THREADS
_FIXED_BYTES = {Kind.STORE_TO_PEER: 16, Kind.ASK_FOR_WORK: SM.launch_control_bytes}
_ARRIVALS = Kind.ARRIVE, Kind.EXPECT_BYTES, Kind.ARRIVE_AFTER_COPIES, Kind.ARRIVE_AFTER_MMAS
_DELIVERIES = Kind.TMA_LOAD, *_FIXED_BYTES


def unbalanced_counts(listing: Listing) -> Iterator[str]:
    rings: list[tuple[set[int], int]] = []  # the offsets of some barriers, and their count
    arrivals: dict[int, set[int]] = defaultdict(set)  # A thread may arrive from several places.
    awaited: set[int] = set()
    promised: list[tuple[Instruction, int, int]] = []  # with a barrier and bytes, less any sent
    for instruction in listing.instructions:
        kind = instruction.kind
        if kind not in (Kind.BARRIER_INIT, Kind.BARRIER_WAIT, *_ARRIVALS, *_DELIVERIES):
            continue
        signals = _Threads(listing, instruction).signals()
        for barrier, (senders, times) in signals.items():
            if kind in _ARRIVALS:
                arrivals[barrier] |= senders
            if kind == Kind.EXPECT_BYTES:
                promised.append((instruction, barrier, times * instruction.operands[1].value))
            elif kind in _DELIVERIES:
                promised.append(
                    (instruction, barrier, -times * _delivered_bytes(instruction, listing))
                )
        offsets = {barrier & _OFFSET_MASK for barrier in signals}
        if kind == Kind.BARRIER_INIT:
            rings.append((offsets, instruction.operands[1].value))
        elif kind == Kind.BARRIER_WAIT:
            awaited |= offsets

    for offsets, count in rings:
        counts = {len(x) for barrier, x in arrivals.items() if barrier & _OFFSET_MASK in offsets}
        if offsets & awaited and counts != {count}:
            seen = min(counts - {count}, default=0)
            yield f"the barrier at {min(offsets)} waits for {count} arrivals, and gets {seen}"
        elif counts and not offsets & awaited:
            yield f"nothing waits for the barrier at {min(offsets)}"
    yield from _unbalanced_bytes(promised, listing)


def _unbalanced_bytes(
    promised: list[tuple[Instruction, int, int]], listing: Listing
) -> Iterator[str]:
    """Where data chooses between two ways to load a barrier's bytes, each must load them all."""
    paths = [
        {(x.around, x.is_else) for x in step.block.outwards() if not listing.picks_threads(x)}
        for step, _, _ in promised
    ]
    loads = (step for step, _, _ in promised if step.kind == Kind.TMA_LOAD)
    around = (block.around for load in loads for block in load.block.outwards())
    forks = {x for x in around if isinstance(x, tirx.IfThenElse) and x.else_case is not None}
    # Each way is the set of branches at which it takes the `else`. One may hold no instruction.
    ways: set[frozenset[tirx.Stmt]] = set()
    for path in paths:
        way = frozenset(branch for branch, is_else in path if is_else)
        ways |= {way, *(way ^ {branch} for branch, _ in path if branch in forks)}
    for taken in ways:
        owed_bytes: Counter[int] = Counter()
        for path, (_, barrier, size) in zip(paths, promised, strict=True):
            if all(is_else == (branch in taken) for branch, is_else in path if branch in forks):
                owed_bytes[barrier] += size
        for barrier, size in owed_bytes.items():
            if size:
                yield f"the barrier at {barrier & _OFFSET_MASK} is told of {size:+} bytes too many"


def _delivered_bytes(instruction: Instruction, listing: Listing) -> int:
    if instruction.kind in _FIXED_BYTES:
        return _FIXED_BYTES[instruction.kind]
    found = instruction.operands[1]
    lets = [listing.definitions[x] for x in collect(found, tirx.Var) if x in listing.definitions]
    calls = collect([found, *(let.operands for let in lets)], ir.Call)
    tensor_map = next(x for x in map(as_operation, calls) if isinstance(x, TensorMap | PlacedMap))
    return tensor_map.box_bytes * (TMA.gathered_rows if "gather4" in instruction.spelling else 1)


class _Threads:
    """Evaluates one instruction's operands and conditions for every thread of a cluster.

    Its arrays have an axis for the rank, the warp, the lane and each unrolled loop.
    """

    def __init__(self, listing: Listing, instruction: Instruction) -> None:
        self.listing, self.instruction = listing, instruction
        blocks, names = list(instruction.block.outwards()), listing.kernel.names
        loops = [x.around for x in blocks if getattr(x.around, "kind", 0) == tirx.ForKind.UNROLLED]
        self.ctas = listing.kernel.plan.cluster_size
        self.shape = self.ctas, _MAX_WARPS, WARP_THREADS, *(int(loop.extent) for loop in loops)
        self.rank, warp, self.lane, *indices = np.indices(self.shape, sparse=True)
        self.values = dict(zip((loop.loop_var for loop in loops), indices, strict=True))
        self.values |= {names["warp"]: warp, names["lane"]: self.lane, names.get("rank"): self.rank}
        self.values[names["shared"]] = self.rank << SM.rank_shift
        self.number = (self.rank * _MAX_WARPS + warp) * WARP_THREADS + self.lane
        self.active = np.True_
        for block in filter(listing.picks_threads, blocks):
            self.active = self.active & (self.value(block.around.condition) != block.is_else)

    def signals(self) -> dict[int, tuple[set[int], int]]:
        """For each barrier's address: the threads that signal it, and how many times in all."""
        found: dict[int, tuple[set[int], int]] = {}
        for address, reached in self._barriers():
            address, number, active = np.broadcast_arrays(address, self.number, reached)
            repeats = prod(self.shape) // active.size
            address, number = address[active], number[active]
            for barrier in set(address.tolist()):
                senders, times = found.get(barrier, (set(), 0))
                new = number[address == barrier].tolist()
                found[barrier] = senders.union(new), times + len(new) * repeats
        return found

    def _barriers(self) -> Iterator[tuple[Any, Any]]:
        """Each address that the instruction signals, and which threads do."""
        instruction = self.instruction
        kind, spelling, operands = instruction.kind, instruction.spelling, instruction.operands
        place = {Kind.STORE_TO_PEER: -1, Kind.ASK_FOR_WORK: 1}.get(kind, 0)
        if kind == Kind.TMA_LOAD:  # It comes after the coordinates.
            place = 2 + (5 if "gather4" in spelling else int(spelling.partition("tensor.")[2][0]))
        address = self.value(operands[place])
        if "multicast" not in spelling:
            yield address, self.active
            return
        last = -1 - ("cache_hint" in spelling)
        mask = -1 if kind == Kind.ASK_FOR_WORK else self.value(operands[last])
        # A pair's copy reports to one CTA of each pair that it reaches.
        in_pair = (kind == Kind.TMA_LOAD and "cta_group::2" in spelling) << SM.rank_shift
        for rank in range(self.ctas):
            there = rank << SM.rank_shift & ~in_pair | address & (in_pair | _OFFSET_MASK)
            yield there, self.active & (mask >> rank & 1 == 1)

    def value(self, expr: ir.Expr) -> Any:
        return np.asarray(evaluate(expr, self._leaf))

    def _leaf(self, expr: ir.Expr) -> Any:
        match expr:
            case ir.Call() if is_election(expr):
                return self.lane == 0
            case ir.TensorLoad() if mapping := self.listing.definitions.get(expr.source):
                _, address, rank = mapping.operands
                return self.value(address) & _OFFSET_MASK | self.value(rank) << SM.rank_shift
        return self.values.get(expr, 0)
