"""Run a function symbolically, to find what it leaves in each parameter.

Each loop body runs once, for an arbitrary iteration, so the time does not depend on the extents.
"""

import math
from dataclasses import replace

from tvm import ir, s_tir, tirx

from ..errors import Unsupported
from ..ir import collect, variables
from .evaluate import Evaluator
from .index import ZERO, Index, Loop, factorise
from .memory import Memory, Write
from .ranges import Range, loop_range, tabulated_range
from .splits import rejoined
from .summarise import summarise
from .tensor import digits_of_store
from .value import FALSE, STARTS, TRUE, Integer, Unknown, Value, conjunction, conjuncts

MAX_STORES = 128


class Executor(Evaluator):
    def execute(self, body: tirx.Stmt) -> list[Write]:
        """The final contents of the parameters that the function writes, in their order."""
        if len(collect(body, tirx.BufferStore)) > MAX_STORES:
            raise Unsupported(f"the function has more than {MAX_STORES} stores")
        parameters, memory = list(self.tensors.values()), Memory()
        self.run(body, memory)
        return [write for tensor in parameters for write in memory.writes.get(tensor, ())]

    def commit(self, write: Write, memory: Memory) -> None:
        memory.write(write)

    def run(self, stmt: tirx.Stmt | None, memory: Memory) -> None:
        match stmt:
            case None:
                pass
            case tirx.SeqStmt():
                for step in stmt.seq:
                    self.run(step, memory)
            case tirx.For():
                self._loop(stmt, memory)
            case s_tir.SBlockRealize():
                self._block(stmt, memory)
            case tirx.BufferStore():
                place = self.place(stmt.buffer, stmt.indices, memory)
                tensor, indices = self.element(stmt.buffer, place)
                digits = digits_of_store(tensor, indices)
                value = self.value_as(True, stmt.value, memory)
                self.commit(Write(tensor, indices, digits, value), memory)
            case tirx.IfThenElse():
                reads = bool(collect(stmt.condition, ir.TensorLoad))
                condition = self.value_as(reads, stmt.condition, memory)
                self._branch(condition, stmt.then_case, stmt.else_case, memory)
            case tirx.Bind():
                self.variables[stmt.var] = self.value(stmt.value, memory)
            case tirx.AllocBuffer():
                self.allocate(stmt.buffer, memory)
            case tirx.DeclBuffer() if _is_outside_loops(memory):
                self.declare_view(stmt.buffer, stmt.data, memory)
            case tirx.Evaluate():
                self.value(stmt.value, memory)
            case tirx.AttrStmt():
                raise Unsupported(f"the function is already scheduled: it sets `{stmt.attr_key}`")
            case _:
                raise Unsupported(f"a plain loop nest holds no {type(stmt).__name__} statement")

    def _loop(self, stmt: tirx.For, memory: Memory) -> None:
        if stmt.kind == tirx.ForKind.THREAD_BINDING:
            raise Unsupported("the function is already scheduled: a loop is bound to threads")
        stmt = _with_fixed_extent(rejoined(stmt))
        span, step = self._range(stmt, memory)
        extents = self._fused_extents(stmt, span.extent, memory)
        loops = [Loop(stmt.loop_var.name, extent) for extent in extents if extent != 1]
        count = ZERO
        for loop in loops:
            count = count * loop.extent + loop
        position = span.start + count * step
        self.variables[stmt.loop_var] = Integer(str(stmt.loop_var.ty.dtype), position)
        writes = self._nest(loops, span.includes(position), stmt.body, memory)
        if _has_unknown(writes) and not any(write.finished for write in writes):
            writes = self._as_one_loop(stmt, memory) or writes
        for write in writes:
            self.commit(write, memory)

    def _range(self, stmt: tirx.For, memory: Memory) -> tuple[Range, int]:
        """The loop's range and its step."""
        name = stmt.loop_var.name
        what = f"the range of the loop over `{name}`"
        step = 1 if stmt.step is None else self.index(stmt.step, memory, what).constant
        if not step:
            raise Unsupported(f"the step of the loop over `{name}` is not a constant")
        if collect(stmt.extent, tirx.Select) and step == 1:
            start, extent = self.index(stmt.min, memory, what), self.value(stmt.extent, memory)
            if span := tabulated_range(start, extent):
                return span, step
        return loop_range(stmt, step, lambda bound: self.index(bound, memory, what), what), step

    def _as_one_loop(self, stmt: tirx.For, memory: Memory) -> list[Write] | None:
        """The writes of a static nest, if they are known once its loops are fused.

        An arg-max over two axes is a selection in the fused loop, but not in the outer one.
        """
        nest = [stmt]
        while isinstance(nest[-1].body, tirx.For):
            nest.append(nest[-1].body)
        if len(nest) == 1 or not all(map(_is_static, nest)):
            return None
        loop = Loop(stmt.loop_var.name, Index.of(math.prod(int(x.extent) for x in nest)))
        rest = Index.of(loop)
        for inner in reversed(nest):
            rest, digit = divmod(rest, Index.of(int(inner.extent)))
            dtype = str(inner.loop_var.ty.dtype)
            self.variables[inner.loop_var] = Integer(dtype, digit + int(inner.min))
        try:
            writes = self._nest([loop], TRUE, nest[-1].body, memory)
        except Unsupported:
            return None
        return None if _has_unknown(writes) else writes

    def _fused_extents(self, stmt: tirx.For, extent: Index, memory: Memory) -> list[Index]:
        """Split a fused loop's extent at each divisor by which its body divides its variable."""
        divisors = [
            self.value(division.b, memory)
            for division in collect(stmt.body, (tirx.FloorDiv, tirx.FloorMod), order="post")
            if stmt.loop_var in variables(division.a)
            and variables(division.b) <= self.variables.keys()
        ]
        return factorise(extent, [d.index for d in divisors if isinstance(d, Integer)])

    def _nest(
        self, loops: list[Loop], guard: Value, body: tirx.Stmt, memory: Memory
    ) -> list[Write]:
        """Run the loops, and return the writes that are still to be committed to `memory`."""
        # A buffer that is not known yet is allocated in the body, and lives for one iteration.
        stored = (store.buffer for store in collect(body, tirx.BufferStore))
        carried = frozenset(self.tensors[buffer] for buffer in stored if buffer in self.tensors)
        scopes = [memory]
        for loop in loops:
            scopes.append(Memory(scopes[-1], loop, carried))
        self._branch(guard, body, None, scopes[-1])
        writes: list[Write] = []
        for loop in reversed(loops):
            for write in writes:
                self.commit(write, scopes[-1])
            writes = summarise(loop, scopes.pop(), scopes[-1])
        return writes

    def _block(self, realize: s_tir.SBlockRealize, memory: Memory) -> None:
        block = realize.block
        if block.match_buffers:
            raise Unsupported(f"the block `{block.name_hint}` matches a region to a new buffer")
        predicate, reduced = self.value(realize.predicate, memory), []
        for axis, binding in zip(block.iter_vars, realize.iter_values, strict=True):
            self.variables[axis.var] = position = self.value(binding, memory)
            if axis.iter_type == tirx.IterVar.CommReduce:
                bounds = (self.value(x, memory) for x in (axis.dom.min, axis.dom.extent))
                reduced.append((position, *bounds))
        for buffer in block.alloc_buffers:
            self.allocate(buffer, memory)
        self._branch(_starts(predicate, reduced), block.init, None, memory)
        self._branch(predicate, block.body, None, memory)

    def _branch(
        self, condition: Value, then: tirx.Stmt | None, otherwise: tirx.Stmt | None, memory: Memory
    ) -> None:
        if condition in (TRUE, FALSE):
            self.run(then if condition is TRUE else otherwise, memory)
            return
        taken, skipped = memory.assuming(condition, True), memory.assuming(condition, False)
        self.run(then, taken)
        self.run(otherwise, skipped)
        merged = []
        for write in (*skipped.all_writes, *taken.all_writes):
            values = (branch.read(write.tensor, write.indices) for branch in (taken, skipped))
            merged.append(replace(write, value=condition.choose(*values)))
        for write in merged:
            self.commit(write, memory)


def _starts(predicate: Value, reduced: list[tuple[Value, ...]]) -> Value:
    """The condition of a block's `T.init`, from each reduced axis's position, start and extent.

    It holds even for an empty sum, unless the predicate may skip the first term of a longer one.
    """
    tails = [
        position.apply(tirx.LT, extent) for position, start, extent in reduced if start.is_zero()
    ]
    guards = [x for x in conjuncts(predicate) if x not in tails]
    firsts = [position.apply(tirx.EQ, start) for position, start, _ in reduced]
    origin = {loop: ZERO for first in firsts for loop in first.loops}
    if all(x.loops.isdisjoint(origin) or x.substitute(origin) is TRUE for x in guards):
        firsts = [first.apply(STARTS) for first in firsts]
    return conjunction(guards + firsts)


def _with_fixed_extent(loop: tirx.For) -> tirx.For:
    """Turn `for t in range(min(block, rest))` into `for t in range(block): if t < rest`."""
    if not isinstance(loop.extent, tirx.Min):
        return loop
    a, b = loop.extent.a, loop.extent.b
    block, rest = (a, b) if isinstance(a, tirx.IntImm) else (b, a)
    if not isinstance(block, tirx.IntImm) or collect(rest, ir.TensorLoad):
        return loop
    body = tirx.IfThenElse(loop.loop_var - loop.min < rest, loop.body, None)
    return tirx.For(loop.loop_var, loop.min, block, loop.kind, body, step=loop.step)


def _is_static(loop: tirx.For) -> bool:
    is_fixed = isinstance(loop.min, tirx.IntImm) and isinstance(loop.extent, tirx.IntImm)
    return is_fixed and loop.step is None and int(loop.extent) > 0


def _has_unknown(writes: list[Write]) -> bool:
    return any(write.value.find(Unknown) for write in writes)


def _is_outside_loops(memory: Memory | None) -> bool:
    return memory is None or (memory.loop is None and _is_outside_loops(memory.outer))
