"""Choose other ways for the copies of tensors whose rows TMA cannot address, as loops have them.

For rows of 511 and 50,257 elements:

    a = load(A, [m * 128, k])         becomes       a = load(A, ..., copy="repack")
    store(C, [m * 128, n * 256], c)                 store(C, ..., mask=True, staged=True)

Operands that several work items load are repacked once. Outputs pass through shared memory, so that
threads store along their rows. This rewrites a user's program before it is planned, since symbolic
sizes need one kernel with these copies and one without.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace

from tvm import ir, tirx

from ...descriptors.signature import declared_types
from ...ir import Code, collect, proves, seq, variables
from ...tile_ir.addressing import tma_refusal
from ...tile_ir.copies import Copy
from ...tile_ir.ops import Dot, Load, ScaledDot, Store, TileOp, shape, tile_ops
from ...tile_ir.program import Program, map_ops
from ...tile_ir.repack import REPACK, repacked
from ...tile_ir.scalars import knowing_scalars
from ...tile_ir.tensors import MAX_EXTENT, all_of, tma_conditions
from .choose_copies import _refusal, is_plain, load_by_threads

_REPACKED_BITS = 8, 16, 32


def tma_needs(func: tirx.PrimFunc) -> dict[tirx.Buffer, ir.Expr]:
    """What TMA needs of each tensor that it may copy, and that threads could copy instead.

    A descriptor was checked when it was made, and the program's own assertions are taken as given.
    """
    program, needs = Program.of(func), defaultdict[tirx.Buffer, list[ir.Expr]](list)
    described = {func.params[place] for place in declared_types(func)}
    for op in tile_ops(program.body):
        if isinstance(op, Load) or (isinstance(op, Store) and op.mask is None):
            owner = program.owners.get(op.tensor)
            if owner is not None and owner not in described and owner.dtype.bits >= 8:
                needs[op.tensor] += tma_conditions(op.tensor, isinstance(op, Store)).values()
    analyzer, given = knowing_scalars(seq(), set(needs)), collect(program.views, tirx.AssertStmt)
    with ExitStack() as scopes:
        for fact in _conjuncts([stmt.condition for stmt in given]):
            scopes.enter_context(analyzer.constraint_scope(fact))
        return {
            tensor: all_of([x for x in _conjuncts(conditions) if not analyzer.can_prove(x)])
            for tensor, conditions in needs.items()
        }


def _conjuncts(conditions: Iterable[ir.Expr]) -> Iterator[ir.Expr]:
    for x in conditions:
        yield from _conjuncts([x.a, x.b]) if isinstance(x, tirx.And) else [x]


def avoid_tma(func: tirx.PrimFunc, arch: str, tensors: set[tirx.Buffer]) -> tirx.PrimFunc:
    """The normalised program, in which TMA makes no copy of these tensors themselves."""
    if not tensors:
        return func
    program = Program.of(func)
    ops, outputs = list(tile_ops(program.body)), program.stored_by(program.body)
    operands = {x for op in ops if isinstance(op, Dot | ScaledDot) for x in (op.a, op.b)}
    items = {loop.loop_var for loop in program.grid if not proves(loop.extent <= 1)}
    analyzer = knowing_scalars(program.nest, outputs & program.owners.keys())
    # A warp may keep its slot for staging only if TMA reads none of them.
    stages = all(op.tensor in tensors or op.mask is not None for op in ops if isinstance(op, Store))

    def suits_tma_if_padded(copy: Copy) -> bool:
        if len(copy.tensor.shape) < 2 or copy.tensor.dtype.bits not in _REPACKED_BITS:
            return False
        steps = repacked(copy.tensor).strides
        size = *copy.tensor.shape[:-1], steps[-2]
        padded = tirx.decl_buffer(size, copy.tensor.dtype, strides=steps, layout=None)
        return tma_refusal(replace(copy, tensor=padded), arch, analyzer) is None

    def may_stage(store: Store) -> bool:
        """A staged store checks only the far edges of its matrix."""
        limits = *store.tensor.shape[:-2], MAX_EXTENT, MAX_EXTENT
        is_near = all(analyzer.can_prove(x < y) for x, y in zip(store.origin, limits, strict=False))
        is_direct = not (store.reduce or collect(store.origin, ir.TensorLoad))
        return is_near and is_direct and is_plain(store) and not _refusal(store, whole=False)

    def may_repack(load: Load) -> bool:
        is_block = load.rows is None and min(shape(load.tile)) > 1
        is_input = load.tensor in tensors and load.tensor not in outputs
        return is_block and is_input and suits_tma_if_padded(load)

    # Once threads copy one operand they may have to copy all, so those are repacked all or none.
    loads = (op for op in ops if isinstance(op, Load) and op.tile in operands)
    refused = [load for load in loads if tma_refusal(load, arch, analyzer)]
    is_reused = any(not items <= variables(load.statement()) for load in refused)
    repacks_operands = is_reused and all(map(may_repack, refused))

    def avoid(op: TileOp) -> Code:
        if isinstance(op, Load) and op.tensor in tensors:
            if tma_refusal(op, arch, analyzer):  # `choose_copies` would give it to threads.
                return replace(op, copy=REPACK) if repacks_operands and op in refused else op
            return replace(op, copy=REPACK) if may_repack(op) else load_by_threads(op)
        if isinstance(op, Store) and op.tensor in tensors and op.mask is None:
            staged = stages and may_stage(op) and suits_tma_if_padded(op)
            return replace(op, mask=tirx.convert(True), staged=staged)
        return op

    return replace(program, body=map_ops(program.body, avoid)).to_func()
