"""Run a function symbolically, to find what it leaves in each parameter.

Each loop body runs once, for an arbitrary iteration, so the time does not depend on the extents.
"""

from dataclasses import replace

from tvm import ir, s_tir, tirx

from ..errors import Unsupported
from ..ir import collect, variables
from .evaluate import Evaluator
from .index import ZERO, Index, Loop, factorise
from .memory import Memory, Write
from .ranges import loop_range
from .summarise import summarise
from .tensor import digits_of_store
from .value import FALSE, STARTS, TRUE, Integer, Value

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
                digits, value = digits_of_store(tensor, indices), self.value(stmt.value, memory)
                self.commit(Write(tensor, indices, digits, value), memory)
            case tirx.IfThenElse():
                condition = self.value(stmt.condition, memory)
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
        stmt = _with_fixed_extent(stmt)
        name = stmt.loop_var.name
        what = f"the range of the loop over `{name}`"
        step = 1 if stmt.step is None else self.index(stmt.step, memory, what).constant
        if not step:
            raise Unsupported(f"the step of the loop over `{name}` is not a constant")
        span = loop_range(stmt, step, lambda bound: self.index(bound, memory, what), what)
        extents = self._fused_extents(stmt, span.extent, memory)
        loops = [Loop(name, extent) for extent in extents if extent != 1]
        count = ZERO
        for loop in loops:
            count = count * loop.extent + loop
        position = span.start + count * step
        self.variables[stmt.loop_var] = Integer(str(stmt.loop_var.ty.dtype), position)
        self._nest(loops, span.includes(position), stmt.body, memory)

    def _fused_extents(self, stmt: tirx.For, extent: Index, memory: Memory) -> list[Index]:
        """Split a fused loop's extent at each divisor by which its body divides its variable."""
        divisors = [
            self.value(division.b, memory)
            for division in collect(stmt.body, (tirx.FloorDiv, tirx.FloorMod), order="post")
            if stmt.loop_var in variables(division.a)
            and variables(division.b) <= self.variables.keys()
        ]
        return factorise(extent, [d.index for d in divisors if isinstance(d, Integer)])

    def _nest(self, loops: list[Loop], guard: Value, body: tirx.Stmt, memory: Memory) -> None:
        # A buffer that is not known yet is allocated in the body, and lives for one iteration.
        stored = (store.buffer for store in collect(body, tirx.BufferStore))
        carried = frozenset(self.tensors[buffer] for buffer in stored if buffer in self.tensors)
        scopes = [memory]
        for loop in loops:
            scopes.append(Memory(scopes[-1], loop, carried))
        self._branch(guard, body, None, scopes[-1])
        for loop in reversed(loops):
            for write in summarise(loop, scopes.pop(), scopes[-1]):
                self.commit(write, scopes[-1])

    def _block(self, realize: s_tir.SBlockRealize, memory: Memory) -> None:
        block = realize.block
        if block.match_buffers:
            raise Unsupported(f"the block `{block.name_hint}` matches a region to a new buffer")
        if (predicate := self.value(realize.predicate, memory)) is not TRUE:
            always = s_tir.SBlockRealize(realize.iter_values, True, block)
            self._branch(predicate, always, None, memory)
            return
        is_first: Value = TRUE
        for axis, binding in zip(block.iter_vars, realize.iter_values, strict=True):
            self.variables[axis.var] = position = self.value(binding, memory)
            if axis.iter_type == tirx.IterVar.CommReduce:
                at_start = position.apply(tirx.EQ, self.value(axis.dom.min, memory))
                is_first = is_first.apply(tirx.And, at_start.apply(STARTS))
        for buffer in block.alloc_buffers:
            self.allocate(buffer, memory)
        self._branch(is_first, block.init, None, memory)
        self.run(block.body, memory)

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


def _is_outside_loops(memory: Memory | None) -> bool:
    return memory is None or (memory.loop is None and _is_outside_loops(memory.outer))
