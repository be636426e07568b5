"""A kernel in which several threads share each iteration of the independent loops: a row.

for i:                                       each of a row's lanes:
    row_max = -inf                               lane 0: row_max = -inf; barrier
    for j: row_max = max(row_max, X[i, j])       reduces every 128th j; the lanes join; barrier
    for j: Y[i, j] = X[i, j] - row_max           stores every 128th j
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tvm import ir, tirx
from tvm.ir import Expr
from tvm.tirx import AllocBuffer, Buffer, BufferStore, For, Stmt

from ..backend.cuda.hardware import SM
from ..ir import Code, collect, constant, divide, map_accesses, seq, serial, when
from .grid import THREADS, IterationSpace, barrier, launch, new_buffer
from .placement import is_small
from .reductions import SharedLoops, Total

_SHORTEST_SHARED = 64
_USUAL_LENGTH = 512  # assumed of a loop whose length is symbolic
_TERMS_A_LANE = 4
_THREADS_TO_FILL_A_GPU = 2**17
_BLOCKS_TO_FILL_A_GPU = 128
_COLUMNS_A_SECTOR = 8
_LOADS_IN_FLIGHT = 16


def row_kernel(loops: Sequence[For], work: Stmt, aliased: set[Buffer]) -> Stmt | None:
    """A kernel for `work`, or None where a thread for each row will do as well."""
    stmts = [stmt for stmt in tirx.stmt_list(work) if not isinstance(stmt, AllocBuffer)]
    own = [stmt.buffer for stmt in tirx.stmt_list(work) if isinstance(stmt, AllocBuffer)]
    steps = [long_loops(stmt, aliased) or stmt for stmt in stmts]
    shared = [step for step in steps if isinstance(step, SharedLoops)]
    binds = any(isinstance(stmt, tirx.Bind | tirx.DeclBuffer) for stmt in stmts)
    if not shared or binds or not aliased.isdisjoint(own) or not all(map(is_small, own)):
        return None
    block = _ThreadBlock.of(IterationSpace(loops), max(shared, key=_length))
    words = sum(math.prod(map(int, buffer.shape)) for buffer in own) * block.rows
    words += sum(len(step.totals) for step in shared) * block.rows * block.lanes
    if block.lanes == 1 or 8 * words > SM.static_shared_bytes:
        return None
    return block.kernel(own, steps)


def long_loops(stmt: Stmt, aliased: set[Buffer]) -> SharedLoops | None:
    """The statement's loops, if they are long enough to share. Others keep the source's order."""
    shared = SharedLoops.of(stmt, aliased)
    return shared if shared and _length(shared) >= _SHORTEST_SHARED else None


def _length(loops: SharedLoops) -> int:
    size = loops.space.static_size
    return _USUAL_LENGTH if size is None else size


@dataclass(frozen=True, eq=False)
class _ThreadBlock:
    """The shape of a thread block: `rows` rows, each shared by `lanes` threads."""

    space: IterationSpace
    rows: int
    lanes: int
    by_lanes: bool  # whether neighbouring threads are the lanes of one row

    @classmethod
    def of(cls, space: IterationSpace, longest: SharedLoops) -> "_ThreadBlock":
        count, useful = space.static_size, _power_of_two(_length(longest) // _TERMS_A_LANE)
        needed = _power_of_two(_THREADS_TO_FILL_A_GPU // max(count or 1, 1))
        if longest.is_contiguous or not space.loops:
            most = THREADS if count is None else max(needed, THREADS)
            lanes = min(useful if space.loops or longest.space.static_size else most, most)
            lanes = min(lanes, SM.max_threads)
            return cls(space, max(THREADS // lanes, 1), lanes, True)
        rows = SM.warp_threads  # Fewer make more blocks, down to one sector of memory.
        if count is not None:
            rows = max(count // _BLOCKS_TO_FILL_A_GPU, min(2 * count - 1, _COLUMNS_A_SECTOR))
            rows = min(_power_of_two(rows), SM.warp_threads)
        lanes = min(useful, needed, (THREADS if count is None else SM.max_threads) // rows)
        return cls(space, rows, lanes, False)

    def kernel(self, own: list[Buffer], steps: list[SharedLoops | Stmt]) -> Stmt:
        def body(block: Expr, thread: Expr) -> Code:
            slot, lane = divide(thread, self.lanes)
            if not self.by_lanes:
                lane, slot = divide(thread, self.rows)
            row = block * self.rows + slot.astype(block.ty)
            code = self._steps(steps, _Thread(row < self.space.size, slot, lane))
            return _in_shared_memory(self.space.at(row, seq(code)), own, self.rows, slot)

        return launch(self.space.pieces(self.rows), self.rows * self.lanes, body)

    def _steps(self, steps: list[SharedLoops | Stmt], thread: "_Thread") -> Iterator[Code]:
        is_alone = True  # whether only the first lane has worked since the last barrier
        for at, step in enumerate(steps):
            if at and not (is_alone and isinstance(step, Stmt)):
                yield barrier()
            yield thread.if_first(step) if isinstance(step, Stmt) else self._share(step, thread)
            is_alone = isinstance(step, Stmt) or bool(step.totals)

    def _share(self, loops: SharedLoops, thread: "_Thread") -> Iterator[Code]:
        """Spread the loops over a row's lanes: whole turns for all of them, then the remainder."""
        space, lane = loops.space, thread.lane.astype(loops.space.dtype)
        turn, first = tirx.Var("turn", space.dtype), constant(0, space.dtype)
        turns = tirx.truncdiv(space.size, constant(self.lanes, space.dtype))
        loads = [x for x in collect(loops.body, ir.TensorLoad) if x.source.scope() == "global"]
        notes = {"pragma_unroll": _power_of_two(_LOADS_IN_FLIGHT // max(len(loads), 1))}
        body = space.at(turn * self.lanes + lane, loops.body)
        work = [For(turn, first, turns, tirx.ForKind.SERIAL, body, None, notes)]
        if space.static_size is None or space.static_size % self.lanes:
            last = turns * self.lanes + lane
            work.append(when(last < space.size, space.at(last, loops.body)))
        for partial, total in loops.totals.items():
            yield AllocBuffer(partial), BufferStore(partial, total.identity, [0])
        yield when(thread.has_row, work)
        yield self._join(loops, thread) if loops.totals else None

    def _join(self, loops: SharedLoops, thread: "_Thread") -> Iterator[Code]:
        """Combine the lanes' results, in two rounds through shared memory, in a fixed order."""
        leaders = _power_of_two(math.isqrt(self.lanes))
        slot, lane, publish, gather, finish = thread.slot, thread.lane, [], [], []
        for partial, total in loops.totals.items():
            parts = new_buffer("parts", [self.rows * self.lanes], total.dtype, "shared")
            yield AllocBuffer(parts)
            publish.append(BufferStore(parts, partial[0], [self._place(slot, lane)]))
            gather.append(self._take(total, partial, parts, thread, self.lanes, leaders))
            finish += [
                self._take(total, partial, parts, thread, leaders, 1),
                total.finish(partial[0]),
            ]
        yield publish, barrier(), when(lane < leaders, [gather, publish]), barrier()
        yield thread.if_first(finish)

    def _take(
        self, total: Total, into: Buffer, parts: Buffer, thread: "_Thread", end: int, step: int
    ) -> Stmt:
        """Joins to the thread's part those of the lanes that follow it by steps, below `end`."""

        def join(other: Expr) -> Stmt:
            lane = thread.lane + (other + 1) * step
            return total.join(into[0], parts[self._place(thread.slot, lane)])

        return serial(end // step - 1, join, "other")

    def _place(self, slot: Expr, lane: Expr) -> Expr:
        return slot * self.lanes + lane if self.by_lanes else lane * self.rows + slot


@dataclass(frozen=True, eq=False)
class _Thread:
    has_row: Expr
    slot: Expr  # of its row, within the block
    lane: Expr

    def if_first(self, code: Code) -> Stmt:
        return when(tirx.And(self.has_row, tirx.EQ(self.lane, constant(0))), code)


def _in_shared_memory(body: Stmt, buffers: list[Buffer], rows: int, slot: Expr) -> Code:
    """Gives each row of the block a copy of the buffers that all its lanes see."""
    moved = {x: new_buffer(x.name, [rows, *x.shape], x.dtype, "shared") for x in buffers}
    body = map_accesses(body, lambda x, at: (moved[x], [slot, *at]) if x in moved else None)
    return map(AllocBuffer, moved.values()), body


def _power_of_two(most: int) -> int:
    """The greatest power of two up to `most`, and at least 1."""
    return 1 << max(most, 1).bit_length() - 1
