"""Queries and rewrites over statements and expressions."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

import tvm_ffi
from tvm import IRModule, ir, sym, tirx

from .build import Code, _flatten, seq
from .operation import as_operation

type Access = tuple[tirx.Buffer, list[ir.Expr]]

# What `structural_walk` calls. That takes ten times as long over its arguments as over an index.
_WALK = tvm_ffi.get_global_func("ffi.StructuralWalk")
_ORDERS = {"pre": tvm_ffi.WalkOrder.PREORDER.value, "post": tvm_ffi.WalkOrder.POSTORDER.value}


def statements(code: Code) -> list[tirx.Stmt]:
    """The statements of a block, in order."""
    return list(_flatten(code))


def collect(node: Any, kind: type | tuple[type, ...], order: str = "pre") -> list[Any]:
    """Every node of this kind in `node`: outer ones first, or inner ones with `order="post"`."""
    found: list[Any] = []
    _WALK(node, [(index, found.append) for index in _type_indices(kind)], [], _ORDERS[order])
    return found


@cache
def _type_indices(kind: type | tuple[type, ...]) -> list[int]:
    kinds = kind if isinstance(kind, tuple) else (kind,)
    return [tvm_ffi.core.TypeSchema.from_annotation(x).origin_type_index for x in kinds]


def operations(node: Any, kind: Any) -> list[Any]:
    """Every operation in `node` of this class, or of a union or tuple of classes."""
    return [op for op in map(as_operation, collect(node, ir.Call)) if isinstance(op, kind)]


def variables(node: Any) -> set[ir.Var]:
    """Every variable and buffer that `node` mentions."""
    return set(collect(node, ir.Var))


def dtype_of(expr: ir.Expr) -> str:
    """The element type of a buffer or a number. Pointers and the like have none."""
    ty = expr.ty
    return str(ty.dtype) if isinstance(ty, ir.PrimType | tirx.BufferType) else ""


def function_of(params: Iterable[ir.Var], body: tirx.Stmt) -> tirx.PrimFunc:
    """A function with those of the `params` that `body` uses."""
    used = variables(body)
    return tirx.PrimFunc([param for param in params if param in used], body)


def inlined(let: tirx.Let) -> ir.Expr:
    """The body of a `Let`, with its value in place of its variable."""
    return substitute(let.body, {let.var: let.value})


def op_name(expr: ir.Expr) -> str:
    """The name of the operator that an expression calls, if it calls one."""
    return getattr(expr.op, "name", "") if isinstance(expr, ir.Call) else ""


def is_choice(expr: ir.Expr) -> bool:
    return isinstance(expr, tirx.Select) or op_name(expr).endswith(".if_then_else")


def calls_by_name(call: ir.Call, name: str) -> bool:
    """Whether `call` is a packed or CUDA call whose first argument, the function, is `name`."""
    return bool(call.args) and isinstance(call.args[0], ir.StringImm) and call.args[0].value == name


def substitute(node: Any, values: Mapping[ir.Var, ir.Expr]) -> Any:
    return tvm_ffi.structural_map(node, (ir.Var, lambda var: values.get(var, var)))


def map_operations(node: Any, kind: Any, rewrite: Callable[[Any], ir.Expr]) -> Any:
    """Replace the call of each operation of this kind with what `rewrite` makes of it."""

    def visit(call: ir.Call) -> ir.Expr:
        return rewrite(op) if isinstance(op := as_operation(call), kind) else call

    return tvm_ffi.structural_map(node, (ir.Call, visit))


def map_accesses(node: Any, move: Callable[[tirx.Buffer, list[ir.Expr]], Access | None]) -> Any:
    """Redirect each load and store to the buffer and indices that `move` gives, unless None."""

    def load(old: ir.TensorLoad) -> ir.Expr:
        new = move(old.source, list(old.indices))
        return tirx.BufferLoad(*new) if new else old

    def store(old: tirx.BufferStore) -> tirx.Stmt:
        new = move(old.buffer, list(old.indices))
        return tirx.BufferStore(new[0], old.value, new[1], old.span) if new else old

    return tvm_ffi.structural_map(node, [(ir.TensorLoad, load), (tirx.BufferStore, store)])


def map_blocks(stmt: tirx.Stmt, rewrite: Callable[[tirx.Stmt], Code]) -> tirx.Stmt:
    """Rebuild a loop, branch or attribute with each of its own bodies rewritten."""
    match stmt:
        case tirx.For():
            body = seq(rewrite(stmt.body))
            head = stmt.loop_var, stmt.min, stmt.extent, stmt.kind
            return tirx.For(*head, body, None, stmt.annotations, stmt.step)
        case tirx.While():
            return tirx.While(stmt.condition, seq(rewrite(stmt.body)))
        case tirx.IfThenElse():
            otherwise = None if stmt.else_case is None else seq(rewrite(stmt.else_case))
            return tirx.IfThenElse(stmt.condition, seq(rewrite(stmt.then_case)), otherwise)
        case tirx.AttrStmt():
            return tirx.AttrStmt(stmt.node, stmt.attr_key, stmt.value, seq(rewrite(stmt.body)))
    return stmt


def renew_definitions(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Give each copy of duplicated code variables of its own."""
    return tirx.transform.ConvertSSA()(IRModule({"main": func}))["main"]


def renew_views(code: Code) -> tirx.Stmt:
    """A copy of `code` with its own declared buffers, and its own variables in their shapes.

    `renew_definitions` would give each call that mentions such a buffer a different one.
    """
    block = seq(code)
    defined = [bind.var for bind in collect(block, tirx.Bind)]
    defined += [loop.loop_var for loop in collect(block, tirx.For)]
    used = variables([view.buffer.ty for view in collect(block, tirx.DeclBuffer)])
    block = substitute(block, {var: ir.Var(var.name, var.ty) for var in defined if var in used})
    views = [view.buffer for view in collect(block, tirx.DeclBuffer)]
    return substitute(block, {view: ir.Var(view.name, view.ty) for view in views})


def simplify(expr: ir.Expr) -> ir.Expr:
    return sym.Analyzer().simplify(expr)


def proves(condition: ir.Expr) -> bool:
    return sym.Analyzer().can_prove(condition)


def is_explicit_tirx(func: tirx.PrimFunc) -> bool:
    """Whether `func` is a hand-written kernel, which belongs in TVM's `tirx` pipeline."""
    return any(stmt.attr_key == "tirx.device_entry" for stmt in collect(func.body, tirx.AttrStmt))
