"""Lowers blocks to plain statements.

A block's `T.init` moves ahead of the loops that it reduces over, so that an empty sum is zero.
"""

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.ir import Expr, IRModule
from tvm.tirx import For, IterVar, PrimFunc, Stmt

from ..ir import proves, substitute, variables, when
from . import syntax


def lower_blocks(func: PrimFunc) -> PrimFunc:
    passes = [
        s_tir.transform.LowerInitBlock(),
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.LowerMatchBuffer(),
        s_tir.transform.AnnotateIrregularLoop(),  # A loop of one iteration keeps its `break`.
        s_tir.transform.LowerOpaqueBlock(),
    ]
    return tvm.transform.Sequential(passes)(IRModule({"main": func}))["main"]


def start_reductions(body: Stmt) -> Stmt:
    return tvm_ffi.structural_map(body, (For, _start_before))


def _start_before(nest: For) -> Stmt:
    """If this is the outermost loop that its block reduces over, the start and then the nest."""
    loops, realize = syntax.perfect_nest(nest)
    if not isinstance(realize, s_tir.SBlockRealize) or (block := realize.block).init is None:
        return nest
    values = {axis.var: x for axis, x in zip(block.iter_vars, realize.iter_values, strict=True)}
    reduced = [axis for axis in block.iter_vars if axis.iter_type == IterVar.CommReduce]
    counters = variables([values[axis.var] for axis in reduced]) - variables(
        [x.dom for x in reduced]
    )
    firsts = {loop.loop_var: loop.min for loop in loops if loop.loop_var in counters}
    others = [loop for loop in loops if loop.loop_var not in firsts]
    guards = _conjuncts(realize.predicate)
    of_terms = [guard for guard in guards if not variables(guard).isdisjoint(firsts)]
    has_element = tirx.all(
        tirx.const(True), *(x for x in guards if variables(x).isdisjoint(firsts))
    )
    start = syntax.wrap(others, when(has_element, substitute(block.init, values)))
    is_empty = tirx.any(tirx.const(False), *(x.dom.extent <= 0 for x in reduced))
    if (
        nest.loop_var not in firsts
        or block.match_buffers
        or block.alloc_buffers
        or not variables(start).isdisjoint(firsts)
        or not all(proves(tirx.any(is_empty, substitute(guard, firsts))) for guard in of_terms)
        or not all(proves(substitute(values[x.var], firsts) == x.dom.min) for x in reduced)
    ):
        return nest
    update = s_tir.SBlock(block.iter_vars, block.reads, block.writes, block.name_hint, block.body)
    rest = s_tir.SBlockRealize(realize.iter_values, realize.predicate, update)
    return syntax.sequence([start, syntax.wrap(loops, rest)])


def _conjuncts(condition: Expr) -> list[Expr]:
    if isinstance(condition, tirx.And):
        return _conjuncts(condition.a) + _conjuncts(condition.b)
    return [condition]
