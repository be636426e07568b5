"""Lets TVMScript's parser, which has no hook for it, handle values that are not TVM's.

`tvm_tirx.tile` applies these patches when it is imported.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from typing import Any

from tvm import DataType, tirx
from tvm.ir.expr import Expr, ExprOperand
from tvm.script.parser.core import dispatch, evaluator
from tvm.script.parser.core.parser import Parser, VarTable
from tvm.tirx.script import builder
from tvm.tirx.script.parser.entry import BufferProxy

type Function = Callable[..., Any]


def patch_parser(assign: Function, bind: Function, operate: Function, statements: Mapping) -> None:
    """Wrap parts of the parser. Each wrapper is passed the original and then its arguments."""
    Parser.eval_assign = _around(Parser.eval_assign, assign)
    VarTable.add = _around(VarTable.add, bind)
    evaluator._eval_op = _around(evaluator._eval_op, operate)
    for statement, wrapper in statements.items():
        key = "tirx", statement
        dispatch.ParseVTable[key] = _around(dispatch.ParseVTable[key], wrapper)


def patch_buffers(declare: Function, read: Function, write: Function) -> None:
    """Wrap `T.Buffer(...)`, `X[...]` and `X[...] = value`, in the same way."""
    BufferProxy.__call__ = _around(BufferProxy.__call__, declare)
    Expr.__getitem__ = _around(Expr.__getitem__, read)
    builder.buffer_store = _around(builder.buffer_store, write)


def patch_scalars(names: Iterable[str], kind: type, to: Function) -> None:
    """Has a scalar's operators yield to an operand of that class, and gives it the method `to`."""
    ExprOperand.to = to

    def yielding(original: Function, scalar: Any, other: Any) -> Any:
        return NotImplemented if isinstance(other, kind) else original(scalar, other)

    for name in {f"__{name}__" for name in names} & vars(ExprOperand).keys():
        setattr(ExprOperand, name, _around(getattr(ExprOperand, name), yielding))


def patch_functions(call: Function, subscript: Function) -> None:
    """Wrap `func(...)` and `func[...]` of a `PrimFunc`."""
    tirx.PrimFunc.__call__ = _around(tirx.PrimFunc.__call__, call)
    tirx.PrimFunc.__getitem__ = _around(tirx.PrimFunc.__getitem__, subscript)


def patch_dtypes() -> None:
    """Has `X.dtype.element_ty` give the dtype itself, as it gives a pointer's in Triton."""
    DataType.element_ty = property(lambda dtype: dtype)


def _around(original: Function, wrapper: Function) -> Function:
    return wraps(original)(lambda *args, **options: wrapper(original, *args, **options))
