"""Emits statements at the parser's position, and reports errors at the user's source line."""

import linecache
from collections.abc import Callable
from typing import NoReturn

from tvm import ir, tirx
from tvm.error import DiagnosticError
from tvm.script import tirx as T
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script.builder.ir import add_to_parent

from ..errors import ScheduleError
from ..ir import Code, statements


class SourceError(ScheduleError, DiagnosticError):
    """A mistake in a tile program. The parser lets only a `DiagnosticError` through."""


def current_span() -> ir.Span:
    """The source span being parsed. Under `T.inline`, it is the innermost one."""
    if not IRBuilder.is_in_scope():
        raise ScheduleError("tiles exist only in the body of a `T.prim_func`")
    span = IRBuilder.current()._set_current_source_span(tirx.IntImm("int32", 0)).span
    return span.spans[-1] if isinstance(span, ir.SequentialSpan) else span


def refuse(reason: str) -> NoReturn:
    span = current_span()
    if span is None:
        raise SourceError(reason)
    line = linecache.getline(span.source_name.name, span.line).strip()
    raise SourceError(f"{span.source_name.name}:{span.line}: {reason}\n    {line}".rstrip())


def one_of[Choice](name: str, value: Choice, choices: tuple[Choice, ...]) -> Choice:
    if isinstance(value, ir.Expr) or value not in choices:
        refuse(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def flag(name: str, value: object) -> bool:
    """An option that must be known as the kernel is defined."""
    if not isinstance(value, int):
        refuse(f"{name} must be True or False as the kernel is defined, not `{value}`")
    return bool(value)


def repeated(count: int, body: Callable[[ir.Expr], None]) -> None:
    """Emit a loop. The tiles that `body` reads from outside it must be in buffers already."""
    with T.serial(count) as index:
        body(index)


def emit(*code: Code) -> None:
    for stmt in statements(code):
        add_to_parent(stmt)
