"""Has TVMScript print the calls that carry our attrs as the Python that builds them.

TVM prints a call's attrs as `metadata[...]`, and has no hook for changing that. So we wrap its
printer. When a printout has one of our calls, the IR is printed again with placeholder strings
among the arguments, and the placeholders are then replaced by source text. Other printouts are
returned untouched.
"""

import inspect
import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import tvm_ffi
from tvm.ir import Attrs, Call, Expr, StringImm, Tuple
from tvm.runtime import _ffi_node_api
from tvm.tirx import IntImm, convert

from ..backend.cuda import op
from ..backend.cuda.script import NAMESPACE

_UNREADABLE_CALL = re.compile(r'\.Call\("tvm_tirx\.')
_PLACEHOLDER = re.compile(r'"<tvm_tirx text (\d+)>"(, )?')


def patch_printer() -> None:
    _ffi_node_api.TVMScriptPrinterScript = partial(_print, _ffi_node_api.TVMScriptPrinterScript)


def _print(tvm_print: Callable[..., str], node: Any, config: Any) -> str:
    text = tvm_print(node, config)
    if not _UNREADABLE_CALL.search(text):
        return text
    texts: list[str] = []

    def placeholder(text: str) -> Expr:
        texts.append(text)
        return StringImm(f"<tvm_tirx text {len(texts) - 1}>")

    def spell(call: Call) -> Call:
        return _spell(call, placeholder) if op.carries_descriptor(call) else call

    def restore(match: re.Match[str]) -> str:
        text = texts[int(match[1])]
        # A keyword joins the argument after it.
        return text if text.endswith("=") else text + (match[2] or "")

    spelled = tvm_ffi.structural_map(node, (Call, spell))
    return _PLACEHOLDER.sub(restore, tvm_print(spelled, config))


def _spell(call: Call, placeholder: Callable[[str], Expr]) -> Call:
    """A call without attrs, which prints as the Python that builds `call`."""
    builder = getattr(NAMESPACE, call.op.name.removeprefix("tvm_tirx."))
    parameters = inspect.signature(builder).parameters
    arguments = [placeholder(_constructor(call.attrs))]
    for name, value in op.operands_of(call).items():
        default = parameters[name].default
        if default is not inspect.Parameter.empty:
            if _is_default(value, default):
                continue
            arguments.append(placeholder(f"{name}="))
        arguments.append(_argument(value))
    return Call(call.op, arguments, ret_ty=call.ty)


def _argument(value: Any) -> Expr:
    if isinstance(value, list):
        return Tuple(value)
    return StringImm(value) if isinstance(value, str) else value


def _is_default(value: Any, default: Any) -> bool:
    if isinstance(value, IntImm):
        return default is not None and tvm_ffi.structural_equal(value, convert(default))
    return isinstance(value, str) and value == default


def _constructor(attrs: Attrs) -> str:
    """The Python that builds `attrs`, without the fields that have their defaults."""
    arguments = []
    for field in attrs.__tvm_ffi_type_info__.fields:
        value = getattr(attrs, field.name)
        if not (field.c_has_default and value == field.c_default):
            source = json.dumps(str(value)) if isinstance(value, str) else repr(value)
            arguments.append(f"{field.name}={source}")
    return f"T.tvm_tirx.{type(attrs).__name__}({', '.join(arguments)})"
