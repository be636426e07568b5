"""Spell a work item's `break`, `continue` and `return` with branches, flags and `while` loops.

    for k in range(n):           becomes          k, stopped = 0, False
        if a: continue                            while k < n and not stopped:
        x = x * 2                                     if not a:
        if b: break                                       x = x * 2
                                                          if b: stopped = True
                                                      k += 1

Every role then takes the same path, and passes each acquire and release of a channel. `return`,
and `continue` in a parallel loop, end the work item.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import tvm_ffi
from tvm import ir, tirx

from ..ir import Code, collect, map_blocks, op_name, seq, statements, substitute, when
from ..ir.build import assign
from ..ir.loops import counted
from ..tile_ir.ops import mistake

_CONTINUE, _BREAK, _RETURN = "continue", "break", "return"
_CALLS = {"tirx.continue_loop": _CONTINUE, "tirx.break_loop": _BREAK}
_NODES = {tirx.Continue: _CONTINUE, tirx.Break: _BREAK, tirx.Return: _RETURN}
_RUNNING, _SKIPPING, _STOPPED = range(3)  # the states of a loop


def remove_jumps(item: tirx.Stmt) -> tirx.Stmt:
    """`item` is the body of a work item, or has parallel loops around one."""
    if not any(map(_jump, collect(item, (tirx.Evaluate, *_NODES)))):
        return item
    state = _new_state()
    body = seq(tirx.AllocBuffer(state), assign(state, _RUNNING), _Loops((state,)).block(item))
    read = {load.source for load in collect(body, ir.TensorLoad)}

    def if_read(stmt: tirx.AllocBuffer | tirx.BufferStore) -> tirx.Stmt:
        return seq() if stmt.buffer.same_as(state) and state not in read else stmt

    return seq(tvm_ffi.structural_map(body, ((tirx.AllocBuffer, tirx.BufferStore), if_read)))


@dataclass(frozen=True, eq=False)
class _Loops:
    """The states of the work item, and of each loop around a statement that a jump may leave."""

    states: tuple[tirx.Buffer, ...]

    def block(self, code: Code, is_last: bool = True) -> Iterator[Code]:
        """`is_last` says that nothing follows the block in its iteration."""
        stmts = statements(code)
        for at, stmt in enumerate(stmts):
            rest = stmts[at + 1 :]
            if _jump(stmt):
                yield self._leave(stmt, is_last)
            elif not _exits(stmt):
                yield self._statement(stmt, True)
                continue
            elif isinstance(stmt, tirx.IfThenElse) and any(map(_ends_in_jump, _sides(stmt))):
                sides = ([x] if _ends_in_jump(x) else [x, rest] for x in _sides(stmt))
                yield _branch(stmt.condition, *(seq(self.block(x, is_last)) for x in sides))
            else:
                yield self._statement(stmt, is_last and not rest)
                yield _branch(self.states[-1][0] == _RUNNING, seq(self.block(rest, is_last)), seq())
            return

    def _leave(self, stmt: tirx.Stmt, is_last: bool) -> Code:
        if (jump := _jump(stmt)) == _RETURN:
            if not (isinstance(stmt.value, tirx.IntImm) and stmt.value.value == 0):
                raise mistake(stmt, f"a kernel returns no value, not {stmt.value}; store it")
            return [assign(state, _STOPPED) for state in self.states]
        if jump == _CONTINUE:
            return None if is_last else assign(self.states[-1], _SKIPPING)
        if len(self.states) == 1:
            raise mistake(stmt, "the items of a parallel loop have no order to `break`; `continue`")
        return assign(self.states[-1], _STOPPED)

    def _statement(self, stmt: tirx.Stmt, is_last: bool) -> Code:
        if isinstance(stmt, tirx.For) and stmt.kind == tirx.ForKind.PARALLEL:
            return map_blocks(stmt, remove_jumps)
        if isinstance(stmt, tirx.For | tirx.While) and (exits := _exits(stmt.body)):
            return self._loop(stmt, stops=exits != {_CONTINUE})
        return map_blocks(stmt, lambda body: self.block(body, is_last))

    def _loop(self, loop: tirx.For | tirx.While, stops: bool) -> Iterator[Code]:
        state = _new_state()
        inner, start = _Loops((*self.states, state)), assign(state, _RUNNING)
        loop = map_blocks(loop, inner.block)
        if any(load.source.same_as(state) for load in collect(loop, ir.TensorLoad)):
            loop = map_blocks(loop, lambda body: (start, body))
        elif not stops and not any(
            x.buffer.same_as(state) for x in collect(loop, tirx.BufferStore)
        ):
            yield loop
            return
        yield tirx.AllocBuffer(state), start
        yield _stopping(loop, state[0] != _STOPPED) if stops else loop


def _stopping(loop: tirx.For | tirx.While, goes_on: ir.Expr) -> Iterator[Code]:
    if isinstance(loop, tirx.While):
        yield tirx.While(tirx.if_then_else(goes_on, loop.condition, False), loop.body)
        return
    *bounds, loop = statements(counted(loop, "int32"))
    counter, index = _new_state("counter"), ir.Var(loop.loop_var.name, "int32")
    # The maximum tells later passes that the index is not negative, as TMA's stores need.
    first, body = tirx.Bind(index, tirx.max(counter[0], 0)), loop.body
    body = seq(first, substitute(body, {loop.loop_var: index}), assign(counter, counter[0] + 1))
    yield bounds, tirx.AllocBuffer(counter), assign(counter, 0)
    yield tirx.While(tirx.all(goes_on, counter[0] < loop.extent), body)


def _new_state(name: str = "state") -> tirx.Buffer:
    return tirx.decl_buffer((1,), "int32", name, scope="local", layout=None)


def _jump(stmt: tirx.Stmt) -> str | None:
    is_call = isinstance(stmt, tirx.Evaluate)
    return _CALLS.get(op_name(stmt.value)) if is_call else _NODES.get(type(stmt))


def _exits(code: Code) -> set[str]:
    """The kinds of jump that may leave the code, and not only a loop within it."""
    found = set()
    for stmt in statements(code):
        if jump := _jump(stmt):
            found.add(jump)
        elif isinstance(stmt, tirx.IfThenElse):
            found |= _exits(_sides(stmt))
        elif isinstance(stmt, tirx.While) or (
            isinstance(stmt, tirx.For) and stmt.kind != tirx.ForKind.PARALLEL
        ):
            found |= _exits(stmt.body) & {_RETURN}
    return found


def _sides(branch: tirx.IfThenElse) -> tuple[Code, Code]:
    return branch.then_case, branch.else_case


def _ends_in_jump(code: Code) -> bool:
    return any(map(_jump, statements(code)))


def _branch(condition: ir.Expr, then: tirx.Stmt, otherwise: tirx.Stmt) -> Code:
    if not statements(then):
        return when(tirx.Not(condition), otherwise) if statements(otherwise) else None
    return when(condition, then, otherwise if statements(otherwise) else None)
