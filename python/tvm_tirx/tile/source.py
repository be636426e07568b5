"""The user's source: where the parser is, and how a mistake there is reported."""

import linecache
from typing import NoReturn

from tvm import ir, tirx
from tvm.error import DiagnosticError
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script.builder.ir import add_to_parent

from ..errors import ScheduleError
from ..ir import Code, statements


class SourceError(ScheduleError, DiagnosticError):
    """The parser replaces any exception that is not a `DiagnosticError`."""


def current_span() -> ir.Span:
    """The expression being parsed. Under `T.inline`, the innermost one."""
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


def one_of[T](name: str, value: T, choices: tuple[T, ...]) -> T:
    if isinstance(value, ir.Expr) or value not in choices:
        refuse(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def emit(*code: Code) -> None:
    for stmt in statements(code):
        add_to_parent(stmt)
