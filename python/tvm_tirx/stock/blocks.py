"""Lowers blocks to plain statements.

A block's `T.init` moves ahead of the loops that it reduces over, so that an empty sum is zero.
"""

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.ir import IRModule
from tvm.tirx import For, IterVar, PrimFunc, Stmt

from ..ir import proves, substitute, variables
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
    start = syntax.wrap(others, substitute(block.init, values))
    if (
        nest.loop_var not in firsts
        or block.match_buffers
        or block.alloc_buffers
        or not variables(start).isdisjoint(firsts)
        or not (isinstance(realize.predicate, tirx.IntImm) and realize.predicate.value)
        or not all(proves(substitute(values[x.var], firsts) == x.dom.min) for x in reduced)
    ):
        return nest
    update = s_tir.SBlock(block.iter_vars, block.reads, block.writes, block.name_hint, block.body)
    rest = s_tir.SBlockRealize(realize.iter_values, realize.predicate, update)
    return syntax.sequence([start, syntax.wrap(loops, rest)])
