"""Applies TVM's dlight schedules, to the functions that they can be trusted with.

They believe what a block declares, pad a product with zeros whatever it computes, and ignore the
limits of a launch. So they get only static functions of the kind that `te.compute` writes, and
what they return is checked.
"""

import tvm_ffi
from tvm import s_tir, tirx
from tvm.ir import Expr, IRModule, TensorLoad
from tvm.target import Target
from tvm.tirx import Buffer, BufferStore, For, IterVar, PrimFunc, Stmt

from tvm_tirx.ir.rewrite import collect, substitute
from tvm_tirx.stock import sums, syntax
from tvm_tirx.stock.placement import is_small

_DTYPES = {"float16", "bfloat16", "float32", "float64", "int8", "uint8", "int32", "int64"}
_LIMITS = {"max_shared_memory_per_block": 48 * 1024, "max_threads_per_block": 1024}
_MOST_BLOCKS_IN_Y_OR_Z = 65535


def schedule_with_dlight(func: PrimFunc) -> PrimFunc | None:
    """A schedule for a function with a reduction, or None to bind its loops plainly."""
    reductions = [block for block in _trusted_blocks(func) if block.init is not None]
    if not reductions:
        return None
    from tvm.s_tir.dlight import gpu

    rules = [gpu.Reduction(), gpu.GeneralReduction()]
    if len(reductions) == 1 and _is_sum_of_products(reductions[0]):
        rules = [gpu.Matmul()]
    # An old arch turns off the tensor-core rule: it needs whole tiles, and half a minute to load.
    target = Target({**func.attrs["target"].export(), "arch": "sm_60"})
    for rule in rules:
        try:
            schedule = rule.apply(_with_wide_sums(func), target, False)
            if schedule is not None and _can_launch(
                scheduled := _unvectorize(schedule.mod["main"])
            ):
                return scheduled
        except Exception:  # A rule declines by raising whatever its failing step raises.
            continue
    return None


def _trusted_blocks(func: PrimFunc) -> list[s_tir.SBlock]:
    """The function's blocks if each defines a new buffer from earlier ones, or else none."""
    if not isinstance(func.body, s_tir.SBlockRealize) or syntax.passes_pointers(func.body):
        return []
    root = func.body.block
    buffers = [*filter(tirx.is_buffer_var, func.params), *root.alloc_buffers]
    if root.match_buffers or not all(map(_is_ordinary, buffers)):
        return []
    blocks = []
    touched: set[Buffer] = set()
    for nest in tirx.stmt_list(root.body):
        if not _is_compute(nest) or not touched.isdisjoint(syntax.written(nest)):
            return []
        touched |= {buffer for buffer, _ in syntax.accesses(nest)}
        blocks.append(syntax.perfect_nest(nest)[1].block)
    return blocks


def _is_ordinary(buffer: Buffer) -> bool:
    return (
        is_small(buffer)
        and all(int(size) > 0 for size in buffer.shape)
        and isinstance(buffer.elem_offset, tirx.IntImm)
        and buffer.scope() == "global"
        and syntax.dtype_of(buffer) in _DTYPES
    )


def _is_compute(nest: Stmt) -> bool:
    """Whether it is one block, with a loop for each axis, that sets every element of a buffer."""
    loops, realize = syntax.perfect_nest(nest)
    if not isinstance(realize, s_tir.SBlockRealize) or not _same(
        realize.predicate, tirx.const(True)
    ):
        return False
    block, store = realize.block, realize.block.body
    if not isinstance(store, BufferStore) or block.alloc_buffers or block.match_buffers:
        return False
    spatial = [axis for axis in block.iter_vars if axis.iter_type == IterVar.DataPar]
    own = [indices for buffer, indices in syntax.accesses(block) if buffer.same_as(store.buffer)]
    is_reduction = len(spatial) < len(loops)
    return (
        all(_is_plain(loop) for loop in loops)
        and _same(realize.iter_values, [loop.loop_var for loop in loops])
        and [int(loop.extent) for loop in loops] == [_size(axis) for axis in block.iter_vars]
        and [_size(axis) for axis in spatial] == [int(size) for size in store.buffer.shape]
        and all(_same(indices, [axis.var for axis in spatial]) for indices in own)
        and len(own) == (3 if is_reduction else 1)
        and (block.init is not None) == is_reduction
        and (not is_reduction or _has_neutral_start(block))
    )


def _is_plain(loop: For) -> bool:
    return (
        loop.kind == tirx.ForKind.SERIAL
        and loop.step is None
        and all(isinstance(bound, tirx.IntImm) for bound in (loop.min, loop.extent))
        and int(loop.min) == 0 < int(loop.extent)
    )


def _size(axis: IterVar) -> int | None:
    return int(axis.dom.extent) if isinstance(axis.dom.extent, tirx.IntImm) else None


def _has_neutral_start(block: s_tir.SBlock) -> bool:
    """Whether it is a sum from zero, a maximum or a minimum: each thread repeats the start."""
    if not isinstance(block.init, BufferStore):
        return False
    update, start = block.body.value, block.init.value
    if not isinstance(start, tirx.IntImm | tirx.FloatImm):
        return False
    if not (
        isinstance(update, tirx.Max | tirx.Min)
        or (isinstance(update, tirx.Add) and start.value == 0)
    ):
        return False
    return _same(update.a, tirx.BufferLoad(block.body.buffer, block.body.indices))


def _is_sum_of_products(block: s_tir.SBlock) -> bool:
    update = block.body.value
    if not isinstance(update, tirx.Add) or not isinstance(update.b, tirx.Mul):
        return False
    factors = [_uncast(update.b.a), _uncast(update.b.b)]
    return all(isinstance(factor, TensorLoad) for factor in factors) and all(
        isinstance(index, tirx.Var) for factor in factors for index in factor.indices
    )


def _uncast(expr: Expr) -> Expr:
    return _uncast(expr.value) if isinstance(expr, tirx.Cast) else expr


def _same(left: object, right: object) -> bool:
    return bool(tvm_ffi.structural_equal(left, right))


def _with_wide_sums(func: PrimFunc) -> PrimFunc:
    """Makes each 16-bit sum an fp32 sum, followed by a block that rounds it."""
    schedule = s_tir.Schedule(func)
    partials = []
    for block in schedule.get_child_blocks(schedule.get_sblock("root")):
        if sums.is_16_bit_sum(schedule.get(block).body):
            schedule.cache_write(block, 0, "global")
            partials.append(schedule.get(block).body.buffer)
    func = schedule.mod["main"]
    body = func.body
    for narrow in partials:
        wide = tirx.decl_buffer(narrow.shape, "float32", narrow.name, layout=None)
        body = substitute(sums.redirect(body, narrow, wide), {narrow: wide})
    return func.with_body(body)


def _unvectorize(func: PrimFunc) -> PrimFunc:
    """A vector access faults on a tensor that is aligned only to its elements."""

    def unroll(loop: For) -> For:
        if loop.kind != tirx.ForKind.VECTORIZED:
            return loop
        return For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.UNROLLED, loop.body)

    return func.with_body(tvm_ffi.structural_map(func.body, (For, unroll)))


def _can_launch(func: PrimFunc) -> bool:
    """Whether it lowers, and stays within the limits of a launch."""
    if not all(map(syntax.launches_threads, tirx.stmt_list(func.body.block.body))):
        return False
    lower, _, _ = tirx.get_tir_pipeline("s_tir")
    lowered = lower(IRModule({"main": func.with_attr("global_symbol", "main")}))
    extents = [
        int(attribute.value)
        for attribute in collect([f.body for f in lowered.functions.values()], tirx.AttrStmt)
        if attribute.attr_key == "thread_extent"
        and attribute.node.thread_tag in ("blockIdx.y", "blockIdx.z")
    ]
    return max(extents, default=0) <= _MOST_BLOCKS_IN_Y_OR_Z and all(
        s_tir.analysis.verify_gpu_code(part, _LIMITS) for part in lowered.functions.values()
    )
