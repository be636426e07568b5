"""Cuts plain loops into kernels, each with a thread for every independent iteration."""

import math
from dataclasses import dataclass

import tvm_ffi
from tvm import tirx
from tvm.ir import Expr, GlobalVar, Range, Var
from tvm.tirx import AllocBuffer, Buffer, For, Stmt

from tvm_tirx.ir.rewrite import collect, substitute
from tvm_tirx.stock import syntax
from tvm_tirx.stock.helpers import calls_host
from tvm_tirx.stock.independence import hoist_independent

_THREADS_PER_BLOCK = 256
_DECLARATIONS = (AllocBuffer, tirx.DeclBuffer, tirx.Bind)


@dataclass(frozen=True)
class Splitter:
    """Decides what the host runs, and what each kernel runs."""

    aliased: set[Buffer]
    device_functions: set[GlobalVar]

    def launch_all(self, body: Stmt) -> Stmt:
        """Host code that does what the body does, touching memory only from kernels."""
        stmts = tirx.stmt_list(body)
        # What follows a value or an exit that depends on memory must stay on its thread.
        cut = next((at for at, stmt in enumerate(stmts) if self._ties_the_rest(stmt)), len(stmts))
        steps = self._fuse([part for stmt in stmts[:cut] for part in self._distribute(stmt)])
        tail = [_launch([], syntax.sequence(stmts[cut:]))] if stmts[cut:] else []
        return syntax.sequence([*map(self._run, steps), *tail])

    def _run(self, stmt: Stmt) -> Stmt:
        if not _touches_memory(stmt) or syntax.launches_threads(stmt):
            return stmt
        loops, work = hoist_independent(stmt, self.aliased)
        if loops:
            return _launch(loops, work)
        if self._calls_host(stmt) or self._has_independent_loop(stmt):
            if isinstance(stmt, For) and not _touches_memory(stmt.extent):
                return syntax.wrap([stmt], self.launch_all(stmt.body))
            if isinstance(stmt, tirx.IfThenElse) and not _touches_memory(stmt.condition):
                otherwise = None if stmt.else_case is None else self.launch_all(stmt.else_case)
                return tirx.IfThenElse(stmt.condition, self.launch_all(stmt.then_case), otherwise)
        return stmt if self._calls_host(stmt) else _launch([], stmt)

    def _distribute(self, stmt: Stmt) -> list[Stmt]:
        """Gives each statement under independent loops a nest of its own, to free inner loops."""
        loops, work = hoist_independent(stmt, self.aliased)
        parts = tirx.stmt_list(work)
        if not loops or len(parts) == 1 or any(isinstance(part, _DECLARATIONS) for part in parts):
            return [stmt]
        return [nest for part in parts for nest in self._distribute(syntax.wrap(loops, part))]

    def _fuse(self, stmts: list[Stmt]) -> list[Stmt]:
        fused: list[Stmt] = []
        for stmt in stmts:
            if fused and (both := self._fuse_pair(fused[-1], stmt)) is not None:
                fused[-1] = both
            else:
                fused.append(stmt)
        return fused

    def _fuse_pair(self, first: Stmt, second: Stmt) -> Stmt | None:
        """One nest for two, if they have the same independent loops and these stay independent."""
        loops, work = hoist_independent(first, self.aliased)
        others, other_work = hoist_independent(second, self.aliased)
        extents = [[loop.extent for loop in nest] for nest in (loops, others)]
        if not loops or not tvm_ffi.structural_equal(*extents):
            return None
        renamed = {other.loop_var: loop.loop_var for other, loop in zip(others, loops, strict=True)}
        both = syntax.wrap(loops, syntax.sequence([work, substitute(other_work, renamed)]))
        return both if len(hoist_independent(both, self.aliased)[0]) == len(loops) else None

    def _ties_the_rest(self, stmt: Stmt) -> bool:
        if isinstance(stmt, tirx.Bind):
            return bool(syntax.accesses(stmt))
        return bool(syntax.accesses(stmt) and collect(stmt, tirx.Return))

    def _has_independent_loop(self, stmt: Stmt) -> bool:
        if collect(stmt, (tirx.Break, tirx.Continue)):
            return False
        return any(hoist_independent(loop, self.aliased)[0] for loop in collect(stmt, For))

    def _calls_host(self, stmt: Stmt) -> bool:
        return calls_host(stmt, self.device_functions)


def _touches_memory(node: Stmt | Expr) -> bool:
    if isinstance(node, _DECLARATIONS):
        return False
    return bool(syntax.accesses(node)) or syntax.passes_pointers(node)


def _launch(loops: list[For], work: Stmt) -> Stmt:
    """A kernel in which consecutive threads take consecutive iterations of the last loop."""
    zero = tirx.const(0, "int64")
    extents = [tirx.max(loop.extent.astype("int64"), zero) for loop in loops]
    total = math.prod(extents, start=tirx.const(1, "int64"))
    if isinstance(total, tirx.IntImm) and total.value == 0:
        return tirx.Evaluate(0)
    threads = _THREADS_PER_BLOCK if loops else 1
    block, thread = Var("block", "int64"), Var("thread", "int64")
    position = remaining = block * threads + thread
    bindings = []
    for loop, extent in reversed(list(zip(loops, extents, strict=True))):
        index = tirx.truncmod(remaining, extent).astype(syntax.dtype_of(loop.loop_var))
        bindings.append(tirx.Bind(loop.loop_var, index))
        remaining = tirx.truncdiv(remaining, extent)
    kernel = tirx.IfThenElse(position < total, syntax.sequence([*bindings, work]), None)
    kernel = _bind(thread, tirx.const(threads, "int64"), "threadIdx.x", kernel)
    kernel = _bind(block, tirx.truncdiv(total + (threads - 1), threads), "blockIdx.x", kernel)
    return tirx.IfThenElse(total > 0, kernel, None)


def _bind(var: Var, extent: Expr, tag: str, body: Stmt) -> Stmt:
    axis = tirx.IterVar(Range(tirx.const(0, "int64"), extent), var, tirx.IterVar.ThreadIndex, tag)
    return tirx.AttrStmt(axis, "thread_extent", extent, body)
