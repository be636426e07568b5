"""Statement builders. Anything that takes `Code` takes nested sequences and generators of it."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from types import NoneType
from typing import Any

from tvm import ir, tirx
from tvm.script import tirx as T
from tvm_ffi import structural_equal

from .operation import Statement

type Code = tirx.Stmt | ir.Expr | Statement | Iterable[Code] | None

_ELECTED = tirx.convert(T.cuda.elect_sync() != 0)


def seq(*code: Code) -> tirx.Stmt:
    parts = list(_flatten(code))
    if len(parts) > 1:
        return tirx.SeqStmt(parts)
    return parts[0] if parts else tirx.Evaluate(0)


def when(condition: ir.Expr | bool, then: Code, otherwise: Code = None) -> tirx.Stmt:
    """An `if`. A constant condition selects its branch at once."""
    condition = tirx.convert(condition)
    if isinstance(condition, bool | tirx.IntImm):
        return seq(then if condition else otherwise)
    return tirx.IfThenElse(condition, seq(then), None if otherwise is None else seq(otherwise))


def elected(*code: Code) -> tirx.Stmt:
    """Run `code` in one lane of the warp, always the same one."""
    return when(_ELECTED, code)


def is_elected(stmt: tirx.Stmt) -> bool:
    return isinstance(stmt, tirx.IfThenElse) and structural_equal(stmt.condition, _ELECTED)


def unrolled(extent: int, body: Callable[[ir.Expr], Code], name: str = "i") -> tirx.Stmt:
    return _loop(extent, body, name, tirx.ForKind.UNROLLED)


def serial(extent: ir.Expr | int, body: Callable[[ir.Expr], Code], name: str) -> tirx.Stmt:
    return _loop(extent, body, name, tirx.ForKind.SERIAL)


def rolled(extent: ir.Expr | int, body: Callable[[ir.Expr], Code], name: str) -> tirx.Stmt:
    return kept_rolled(serial(extent, body, name))


def kept_rolled(stmt: tirx.Stmt) -> tirx.Stmt:
    """Forbid unrolling of a serial loop. Any other statement is returned as it is.

    Unrolling a loop that waits gains nothing, and a cold kernel must fetch every copy.
    """
    if not (isinstance(stmt, tirx.For) and stmt.kind == tirx.ForKind.SERIAL):
        return stmt
    notes = {"disable_unroll": True}
    return tirx.For(stmt.loop_var, stmt.min, stmt.extent, stmt.kind, stmt.body, None, notes)


def local(name: str, dtype: str, size: int = 1) -> tirx.Buffer:
    """An array in registers, still to be declared with `AllocBuffer`."""
    return tirx.decl_buffer((size,), dtype, name, scope="local")


def ptx(instruction: str, *operands: Any, **options: Any) -> ir.Expr:
    return T.ptx[instruction](*operands, **options)


def ptx_result(name: str, dtype: str, instruction: str, *operands: Any) -> tuple[Code, ir.Expr]:
    """Code that runs an instruction into a new register, and the read of that."""
    register = local(name, dtype)
    return (tirx.AllocBuffer(register), ptx(instruction, register[0], *operands)), register[0]


def pinned(name: str, value: ir.Expr) -> tuple[Code, ir.Expr]:
    """Code that computes an int32 here, where no compiler can move it, and the result."""
    return ptx_result(name, "int32", "mov.b32", value)


def shared(use: Callable[..., ir.Expr], *values: ir.Expr) -> ir.Expr:
    """`use(*values)`, with each value computed once however often it is used."""
    is_simple = ir.Var | tirx.IntImm
    names = [x if isinstance(x, is_simple) else ir.Var("shared", x.ty) for x in values]
    result = use(*names)
    for name, value in zip(names, values, strict=True):
        result = result if name is value else tirx.Let(name, value, result)
    return result


def constant(value: ir.Expr | int, dtype: str = "int32") -> ir.Expr:
    """`value` as an expression of `dtype`, whether it is a Python number or already one."""
    return tirx.const(value, dtype) if isinstance(value, int) else value.astype(dtype)


def after_previous_kernel() -> Code:
    """Wait for the previous kernel of a dependent launch, and let the next one start."""
    return ptx("griddepcontrol.wait"), ptx("griddepcontrol.launch_dependents")


def assign(scalar: tirx.Buffer, value: ir.Expr | int) -> tirx.Stmt:
    """Set a `local` of one element."""
    return tirx.BufferStore(scalar, constant(value, str(scalar.dtype)), [0])


def divide(value: ir.Expr, divisor: ir.Expr | int) -> tuple[ir.Expr, ir.Expr]:
    """Quotient and remainder of non-negative int32s, without the sign fix-ups of `//` and `%`."""
    value, divisor = constant(value), constant(divisor)
    return tirx.truncdiv(value, divisor), tirx.truncmod(value, divisor)


def identity(join: type, dtype: str) -> ir.Expr:
    """The start of a reduction by `Add`, `Min` or `Max`. The last two ignore a float's NaN."""
    if "float" in dtype:
        return tirx.const(-0.0 if join is tirx.Add else float("nan"), dtype)
    if join is tirx.Add or dtype == "bool":
        return tirx.const(int(join is tirx.Min), dtype)
    return tirx.max_value(dtype) if join is tirx.Min else tirx.min_value(dtype)


def _loop(
    extent: ir.Expr | int, body: Callable[[ir.Expr], Code], name: str, kind: tirx.ForKind
) -> tirx.Stmt:
    if isinstance(extent, int) and extent <= 1:
        return seq(body(constant(0)) if extent else None)
    index = tirx.Var(name, "int32")
    return tirx.For(index, 0, constant(extent), kind, seq(body(index)))


def _flatten(code: Any) -> Iterator[tirx.Stmt]:
    kind = _kind_of(code.__class__)
    if kind is tirx.SeqStmt:
        yield from _flatten(list(code.seq))
    elif kind is tirx.Stmt or (kind is tirx.Evaluate and not isinstance(code.value, tirx.IntImm)):
        yield code
    elif kind is ir.Expr:
        yield tirx.Evaluate(code)
    elif kind is Statement:
        yield code.statement()
    elif kind is Iterable:
        for part in code:
            yield from _flatten(part)


@cache  # TVM's classes make `isinstance` slow.
def _kind_of(kind: type) -> type | None:
    bases = tirx.SeqStmt, tirx.Evaluate, tirx.Stmt, ir.Expr, Statement, Iterable
    return None if kind is NoneType else next(base for base in bases if issubclass(kind, base))
