"""Typed views of our IR operations: a dataclass to the passes, a readable call in the IR."""

import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Any, ClassVar, dataclass_transform
from weakref import WeakValueDictionary

from tvm import ir, tirx

from ..backend.cuda.script import add_to_namespace


class Statement:
    """A typed view of a statement, which may stand wherever code is expected."""

    def statement(self) -> tirx.Stmt:
        raise NotImplementedError


@dataclass_transform(frozen_default=True, eq_default=False)
class Operation(Statement):
    """A subclass `LoadTile` with fields `a, b` is the call `T.tvm_tirx.load_tile(a, b)`."""

    op_name: ClassVar[str]
    result_dtype: ClassVar[str] = "void"
    _by_name: ClassVar[dict[str, type["Operation"]]] = {}

    def __init_subclass__(cls, name: str = "") -> None:
        """`name` is the call's, for a class whose stored IR has another than its own."""
        dataclass(frozen=True, eq=False)(cls)
        cls.op_name = "tvm_tirx." + (name or re.sub(r"\B([A-Z])", r"_\1", cls.__name__).lower())
        ir.register_op_attr(cls.op_name, "TCallEffectKind", tirx.CallEffectKind.Opaque.value)
        ir.register_op_attr(cls.op_name, "TScriptPrinterName", cls.op_name, level=20)
        Operation._by_name[cls.op_name] = cls
        add_to_namespace(lambda *arguments: cls(*arguments).call(), cls.op_name.partition(".")[2])

    def call(self) -> ir.Call:
        arguments = [_encode(value) for value in vars(self).values()]
        return ir.Call(self.op_name, arguments, ret_ty=self.result_dtype)

    def statement(self) -> tirx.Stmt:
        return tirx.Evaluate(self.call())


def interned[View](view_of: Callable[[Any], View]) -> Callable[[Any], View]:
    """Gives the same view of a node for as long as anyone holds it, so that views can be keys."""
    held: WeakValueDictionary[Any, View] = WeakValueDictionary()

    @lru_cache(maxsize=512)  # Each pass asks about each node several times.
    def find(node: Any) -> View:
        view = held.get(node) or view_of(node)
        return view and held.setdefault(node, view)

    return find


def as_operation(node: Any) -> Operation | None:
    """The operation that a call, or a statement of one call, stands for."""
    call = node.value if isinstance(node, tirx.Evaluate) else node
    if not isinstance(call, ir.Call) or not isinstance(call.op, ir.Op):
        return None
    return _decode_call(call) if call.op.name in Operation._by_name else None


@interned
def _decode_call(call: ir.Call) -> Operation:
    kind = Operation._by_name[call.op.name]
    # A stored call may lack the last fields, which then keep their defaults.
    typed = zip(fields(kind), call.args, strict=False)  # type: ignore[arg-type]
    return kind(*(_decode(argument, field.type) for field, argument in typed))


def _encode(value: Any) -> ir.Expr:
    match value:
        case None:
            return ir.Tuple([])
        case Operation():
            return value.call()
        case str():
            return ir.StringImm(value)
        case tuple() | list():
            return ir.Tuple([_encode(item) for item in value])
        case bool():
            return tirx.const(value, "bool")
        case int():
            return tirx.const(value, "int32")
    return value


def _decode(argument: ir.Expr, kind: Any) -> Any:
    if kind == tuple[int, ...]:
        return tuple(int(item.value) for item in argument.fields)
    if isinstance(argument, ir.Tuple):
        return tuple(argument.fields) or None
    if isinstance(kind, type) and issubclass(kind, Operation):
        return _decode_call(argument)
    return kind(argument.value) if kind in (bool, int, str) else argument
