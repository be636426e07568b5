"""Teaches TVMScript's parser to assign tiles. It has no hook for that, so we wrap it.

Each wrapper hands over to TVM's own code unless a tile or a descriptor is involved, or TVM's would
raise: for a bare `return`, a string in a shape, or a sum with a tensor.
"""

import operator
from collections.abc import Callable
from contextvars import ContextVar
from copy import copy
from functools import cache
from typing import Any

from tvm import tirx
from tvm.error import DiagnosticError
from tvm.script import tirx as T
from tvm.script.ir_builder import IRBuilder
from tvm.script.parser.core import doc, evaluator
from tvm.script.parser.core.parser import Parser, VarTable
from tvm.tirx.script.builder.frame import PrimFuncFrame

from ..compat.parser import patch_buffers, patch_parser
from ..ir import Code, when
from . import dtypes, variables
from .descriptors import NO_RESULT, Descriptor, load, store
from .indexed import has_axes, listed
from .maths import cast
from .scalars import has_no_axes, item
from .source import current_span, emit, refuse
from .spellings import with_hint
from .values import Tile, no_pointers

type Function = Callable[..., Any]

_annotation: ContextVar[tuple[Descriptor, Code] | None] = ContextVar("annotation", default=None)
_kernel: ContextVar[VarTable | None] = ContextVar(
    "kernel", default=None
)  # A `T.inline` has its own.
_LOGIC: dict[type, Function] = {
    doc.And: operator.and_,
    doc.Or: operator.or_,
    doc.Not: operator.invert,
}


class ParseError(DiagnosticError):
    """TVM's own error, as a subclass. A script that ends on the class itself prints no message."""


def install() -> None:
    statements = {"If": _branch, "While": _repeat, "Return": _return, "Expr": _evaluate}
    statements |= {"FunctionDef": _define, "tvm_declare_function": _declare}
    patch_parser(_assign, _bind, _operate, statements)
    patch_buffers(_new_buffer, _read, _write)


def annotated(descriptor: Descriptor, declaration: Code) -> tirx.Buffer:
    """Return the buffer for a parameter's annotation, and remember its descriptor.

    TVMScript evaluates the annotation, which must give a buffer, and then binds the name.
    """
    _annotation.set((descriptor, declaration))
    return descriptor.tensor


def _as_annotated(value: Any) -> Any:
    """The descriptor, if `value` is the parameter just annotated, and otherwise `value`."""
    descriptor, declaration = _annotation.get() or (None, None)
    _annotation.set(None)
    if not (descriptor and tirx.is_buffer_var(value) and value.same_as(descriptor.tensor)):
        return value
    # A module first reads each function's signature alone.
    if any(isinstance(frame, PrimFuncFrame) for frame in IRBuilder.current().frames):
        emit(declaration)
    return descriptor


def _assign(
    original: Function, parser: Parser, target: doc.expr, source: Any, *args: Any, **options: Any
) -> Any:
    if source is NO_RESULT:
        refuse("an atomic update does not return the old value; `tile.cumsum` numbers elements")
    table = parser.var_table
    replaced = [variables.lookup(table, name) for name in _names(target)]
    if not variables.is_ours([source, replaced]):
        return original(parser, target, source, *args, **options)
    values = evaluator.eval_assign(parser, target, source)
    if isinstance(target, doc.Attribute):
        refuse("a tile or a descriptor can be assigned only to a name")
    for name, scalar in variables.assign(table, values).items():
        place = target.lineno, target.col_offset, target.end_lineno, target.end_col_offset
        original(parser, doc.Name(name, doc.Store(), *place), scalar, *args, **options)
    return values


def _bind(
    original: Function, table: VarTable, name: str, value: Any, allow_shadowing: bool = False
) -> None:
    """Bind a name. The parser does this for `T.inline`'s arguments and both sides of `+=`."""
    value = _as_annotated(value)
    if variables.is_ours(value):
        is_internal = name.startswith("__tvm_")
        variables.bind(table, name, value if is_internal else variables.held(table, name, value))
    else:
        original(table, name, value, allow_shadowing)


def _operate(original: Function, op: doc.AST, values: list[Any]) -> Any:
    if not any(isinstance(value, Tile) for value in values):
        if isinstance(op, doc.Add) and (tensors := [*filter(tirx.is_buffer_var, values)]):
            refuse(no_pointers(tensors[0]))
        return original(op, values)
    if type(op) not in _LOGIC:
        return evaluator.DEFAULT_OP[type(op)](*values)
    if any(isinstance(value, Tile) and value.shape for value in values):
        refuse("tiles have no `and`, `or`, `not` or chained comparison; use `&`, `|` and `~`")
    return _LOGIC[type(op)](*(cast(value, "bool") for value in values))


def _condition(value: Any, statement: str) -> Any:
    if isinstance(value, Tile) and value.shape:
        refuse(f"{statement} needs a scalar condition, not {value}; reduce it, or use `tile.where`")
    return item(cast(value, "bool")) if isinstance(value, Tile) else value


def _branch(original: Function, parser: Parser, node: doc.If) -> None:
    original(parser, _with_value(node, "test", _condition(parser.eval_expr(node.test), "a branch")))


def _repeat(original: Function, parser: Parser, node: doc.While) -> None:
    """A condition that takes tile operations is computed in the body, which it then leaves."""
    block = IRBuilder.current().frames[-1]
    before = len(block.stmts)
    condition = parser.eval_expr(node.test)
    if not isinstance(condition, Tile) and len(block.stmts) == before:
        original(parser, _with_value(node, "test", condition))
        return
    with parser.var_table.with_frame(), T.While(tirx.const(True)):
        holds = _condition(parser.eval_expr(node.test), "a loop")
        emit(when(tirx.Not(holds), tirx.Evaluate(T.break_loop())))
        parser.visit_body(node.body)


def _define(original: Function, parser: Parser, node: doc.FunctionDef) -> None:
    token = _kernel.set(parser.var_table)
    try:
        original(parser, node)
    except DiagnosticError as error:
        if type(error) is not DiagnosticError:
            raise
        raise ParseError(with_hint(str(error))).with_traceback(error.__traceback__) from None
    finally:
        _kernel.reset(token)


def _return(original: Function, parser: Parser, node: doc.Return) -> None:
    """TVMScript has no `return` without a value, but `return 0` means the same."""
    value = None if node.value is None else parser.eval_expr(node.value)
    if value is not None:
        if any(isinstance(part, Tile) for part in listed(value)):
            refuse(
                f"a kernel or a `T.inline` cannot return {value}; store it, assign it to a "
                "parameter, or return it from a plain Python function"
            )
        original(parser, _with_value(node, "value", value))
    elif parser.var_table is not _kernel.get():
        refuse("a `T.inline` cannot `return`; put the rest of it in an `else`")
    else:
        emit(tirx.Return(tirx.const(0), current_span()))


def _evaluate(original: Function, parser: Parser, node: doc.Expr) -> None:
    if isinstance(value := parser.eval_expr(node.value), Tile):
        refuse(f"this gives {value} and changes nothing; assign the result")
    original(parser, _with_value(node, "value", None if value is NO_RESULT else value))


def _new_buffer(original: Function, proxy: Any, shape: Any, *args: Any, **options: Any) -> Any:
    """Take a string in a shape for the name of a size.

    TVMScript does so only where the string is written in the annotation itself, and only if Python
    has not evaluated that annotation first.
    """

    def size(extent: Any) -> Any:
        if isinstance(extent, str) and not extent.isidentifier() and IRBuilder.is_in_scope():
            refuse(f"a size's name must be one word, not {extent!r}; compute with a `tirx.Var`")
        return _size_named(extent) if isinstance(extent, str) else extent

    extents = (shape,) if isinstance(shape, str) else shape
    if isinstance(extents, list | tuple) and any(isinstance(x, str) for x in extents):
        shape = tuple(map(size, extents))
    return original(proxy, shape, *args, **options)


@cache
def _size_named(name: str) -> tirx.Var:
    return tirx.Var(name, "int32")


def _read(original: Function, source: Any, key: Any) -> Any:
    is_indexed = any(isinstance(index, Tile) for index in listed(key))
    return load(source, key) if is_indexed else original(source, key)


def _write(original: Function, target: Any, value: Any, key: Any, **options: Any) -> None:
    if not any(isinstance(x, Tile) for x in (value, *listed(key))):
        original(target, value, key, **options)
    elif target.scope() != "global":
        original(target, _for_scalar(target, value), key, **options)
    elif has_axes(value) and not has_axes(key):
        refuse(f"one element needs a scalar, not {value}; `tile.store` writes from an origin on")
    else:
        store(target, listed(key), value)


def _for_scalar(variable: tirx.Buffer, value: Any) -> Any:
    if not has_no_axes(value):
        return value
    if dtypes.is_float(value.dtype) and not dtypes.is_float(str(variable.dtype)):
        refuse(f"{variable.name} is a scalar of {variable.dtype}, so it cannot hold {value}")
    return item(cast(value, variable.dtype))


def _declare(original: Function, parser: Parser, node: doc.FunctionDef) -> Any:
    """Read a signature in a module, first calling the annotations that TVM would not."""
    given = parser.function_annotations
    own = given.get(node.name, {})
    tensors = {name: kind.new_tensor() for name, kind in own.items() if hasattr(kind, "new_tensor")}
    parser.function_annotations = {node.name: own | tensors}
    try:
        return original(parser, node)
    finally:
        parser.function_annotations = given


def _with_value(node: doc.stmt, field: str, value: Any) -> doc.stmt:
    """The statement with one expression already evaluated, so that it runs only once."""
    old, node = getattr(node, field), copy(node)
    place = old.lineno, old.col_offset, old.end_lineno, old.end_col_offset
    setattr(node, field, doc.Constant(value, None, *place))
    return node


def _names(target: doc.expr) -> list[str]:
    if isinstance(target, doc.Tuple | doc.List):
        return [name for part in target.elts for name in _names(part)]
    return [target.id] if isinstance(target, doc.Name) else []
