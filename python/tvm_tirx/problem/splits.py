"""Joins the two loops that a split with a remainder has made of one.

for a, b in T.grid(3, 4):                  becomes        for a in range(10):
    with T.sblock():                                          with T.sblock():
        i = T.axis.spatial(10, a * 4 + b)                         i = T.axis.spatial(10, a)
        T.where(a * 4 + b < 10)                                   T.where(a < 10)
"""

from tvm import ir, s_tir, tirx
from tvm_ffi import structural_equal, structural_map

from ..ir import proves, variables


def rejoined(outer: tirx.For) -> tirx.For:
    """One loop in place of this and the next, if their body uses only their joint position."""
    inner = realize = outer.body
    while isinstance(realize, tirx.For):
        realize = realize.body
    if not isinstance(realize, s_tir.SBlockRealize) or not all(map(_is_plain, (outer, inner))):
        return outer
    position = outer.loop_var * inner.extent + inner.loop_var
    for axis in realize.block.iter_vars:
        size = axis.dom.extent
        if _requires(realize.predicate, position < size) and _covers(outer, inner, size):
            var = tirx.Var(outer.loop_var.name, outer.loop_var.ty.dtype)
            body = _replaced(inner.body, position, var)
            if variables([body, size]).isdisjoint((outer.loop_var, inner.loop_var)):
                return tirx.For(var, outer.min, size, tirx.ForKind.SERIAL, body)
    return outer


def _is_plain(loop: tirx.Stmt) -> bool:
    if not isinstance(loop, tirx.For) or loop.kind == tirx.ForKind.THREAD_BINDING:
        return False
    return loop.step is None and isinstance(loop.min, tirx.IntImm) and int(loop.min) == 0


def _requires(predicate: ir.Expr, condition: ir.Expr) -> bool:
    if isinstance(predicate, tirx.And):
        return _requires(predicate.a, condition) or _requires(predicate.b, condition)
    return bool(structural_equal(predicate, condition))


def _covers(outer: tirx.For, inner: tirx.For, size: ir.Expr) -> bool:
    is_block = isinstance(inner.extent, tirx.IntImm) and int(inner.extent) > 0
    is_alike = size.ty.dtype == outer.loop_var.ty.dtype == inner.loop_var.ty.dtype
    return is_block and is_alike and proves(size <= outer.extent * inner.extent)


def _replaced(body: tirx.Stmt, old: ir.Expr, new: ir.Expr) -> tirx.Stmt:
    return structural_map(body, (tirx.Add, lambda x: new if structural_equal(x, old) else x))
