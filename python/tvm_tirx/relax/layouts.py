"""Removes transposes that undo each other, and keeps channels last between convolutions.

    y = permute_dims(conv(...), [0, 3, 1, 2])         y = conv(...)
    z = relu(y)                                 =>    z = relu_channels_last(y)
    conv(permute_dims(z, [0, 2, 3, 1]))               conv(z)

It relabels the axes of a PrimFunc's buffers, so it needs to know nothing of what that computes.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import tvm_ffi
from tvm import IRModule, ir, relax, s_tir, tirx, topi

from ..fallback.syntax import perfect_nest, wrap
from ..ir import collect, map_accesses, seq, statements, substitute
from .fusion import ELEMENTWISE, is_view
from .graphs import bindings, is_call, is_tensor, rewritten, rewritten_by, transposed
from .ops.definition import is_one
from .sharing import without_repetition

CONVOLUTIONS = [f"nn.conv{rank}d{kind}" for rank in (1, 2, 3) for kind in ("", "_transpose")]


def without_round_trips(mod: IRModule) -> IRModule:
    """Merge transposes in a row, and make each of a tensor once."""
    return without_repetition(rewritten(mod, "permute_dims", _merged))


def _merged(builder: relax.BlockBuilder, call: relax.Call) -> ir.Expr:
    if call.ty.ndim < 0:
        return call
    axes = reversed(range(call.ty.ndim)) if call.attrs.axes is None else call.attrs.axes
    source, first = transposed(builder, call.args[0])
    both = [first[axis] for axis in axes]
    return source if both == sorted(both) else relax.op.permute_dims(source, both)


def with_channels_last(mod: IRModule) -> IRModule:
    """Make each convolution channels last, and move its transposes past the calls that follow.

    All operators but the products and transposes must be `call_tir` already.
    """
    if not (ranks := _convolved_ranks(mod)):
        return mod
    convolutions = dict.fromkeys(CONVOLUTIONS, _between_transposes)
    return rewritten_by(mod, {**convolutions, "call_tir": partial(_after_transpose, ranks)})


def _between_transposes(builder: relax.BlockBuilder, call: relax.Call) -> ir.Expr:
    """Run it channels last. A depthwise layer needs no layout, so it keeps that of its input."""
    attrs, axes = call.attrs, "DHW"[-len(call.attrs.strides) :]
    data, kernel = f"N{axes}C", _kernel_layout(call, axes)
    if (attrs.data_layout, attrs.kernel_layout, attrs.out_layout) == (data, kernel, data):
        return call
    is_first = attrs.data_layout == f"NC{axes}" and not _was_last(builder, call.args[0])
    if is_first and _is_depthwise(call):
        return call

    def arranged(x: ir.Expr, given: str, wanted: str) -> ir.Expr:
        if sorted(given) != sorted(wanted):
            raise ValueError(f"{call.op.name} takes an order of the axes {wanted}, not {given}")
        return x if given == wanted else relax.op.permute_dims(x, [*map(given.index, wanted)])

    names = "strides", "padding", "output_padding", "dilation"
    out = getattr(relax.op.nn, call.op.name.rpartition(".")[2])(
        arranged(call.args[0], attrs.data_layout, data),
        arranged(call.args[1], attrs.kernel_layout, kernel),
        *(list(getattr(attrs, name)) for name in names if hasattr(attrs, name)),
        attrs.groups,
        data,
        kernel,
        out_dtype=attrs.out_dtype,
    )
    return arranged(out, data, attrs.out_layout)


def _kernel_layout(call: relax.Call, axes: str) -> str:
    """The one that needs no copy. Threads take neighbouring filters of a depthwise layer."""
    if call.op.name.endswith("_transpose"):
        return f"I{axes}O"
    return f"{axes}IO" if _is_depthwise(call) else f"O{axes}I"


def _is_depthwise(call: relax.Call) -> bool:
    sizes = getattr(call.args[1].ty.shape, "values", None)
    if not sizes or call.attrs.groups == 1 or call.op.name.endswith("_transpose"):
        return False
    return is_one(sizes[call.attrs.kernel_layout.index("I")])


def _channels_first(rank: int) -> list[int]:
    return [0, rank - 1, *range(1, rank - 1)]


def _was_last(builder: relax.BlockBuilder, x: ir.Expr) -> bool:
    """Whether it is the transpose of a tensor with its channels last."""
    return transposed(builder, x)[1] == _channels_first(x.ty.ndim)


def _after_transpose(ranks: set[int], builder: relax.BlockBuilder, call: relax.Call) -> ir.Expr:
    """If an argument is a transpose from channels last, run the call channels last instead."""
    name, arguments = call.args[0], list(call.args[1].fields)
    rank = call.ty.ndim if isinstance(call.ty, relax.TensorType) else 0
    last, first = [0, *range(2, rank), 1], _channels_first(rank)
    alike = [i for i, x in enumerate(arguments) if getattr(x.ty, "ndim", None) == rank]
    if rank not in ranks or not any(_was_last(builder, arguments[i]) for i in alike):
        return call
    func = builder.get()[name]
    if not _is_relabellable(func) or len(func.params) != len(arguments) + 1:
        return call
    relabelled = _relabelled(func, last)
    if is_view(func) and not is_view(relabelled):  # It mixes channels with another axis.
        return call
    for i in alike:
        arguments[i] = builder.emit(relax.op.permute_dims(arguments[i], last))
    twin = builder.add_func(relabelled, f"{name.name_hint}_channels_last")
    out = relax.TensorType(_ordered(call.ty.shape.values, last), call.ty.dtype, call.ty.vdevice)
    return relax.op.permute_dims(builder.emit(relax.call_tir(twin, arguments, out)), first)


def with_transposes_stored(mod: IRModule) -> IRModule:
    """Let what makes a tensor store it channels first, if a reshape reads it so.

    The reshape is then a view. Fused with the transpose, it would leave what follows, such as a
    group norm, to gather rows whose elements lie apart.
    """
    ranks = _convolved_ranks(mod)

    def stored(builder: relax.BlockBuilder, call: relax.Call) -> ir.Expr:
        name, (x, *rest) = call.args[0], call.args[1].fields or [call]
        if rest or not (is_tensor(x) and x.ty.ndim in ranks and _was_last(builder, x)):
            return call
        if not is_view(builder.get()[name]):
            return call
        pattern = {"op_pattern": ELEMENTWISE}
        turned = builder.emit_te(topi.transpose, *transposed(builder, x), primfunc_attrs=pattern)
        return relax.call_tir(name, [turned], call.ty)

    return rewritten(mod, "call_tir", stored) if ranks else mod


def _convolved_ranks(mod: IRModule) -> set[int]:
    return {x.var.ty.ndim for x in bindings(mod) for name in CONVOLUTIONS if is_call(x.value, name)}


def _is_relabellable(func: ir.BaseFunc) -> bool:
    """Whether it is nests of the kind that `te.compute` writes, with no view of any tensor."""
    if not (isinstance(func, tirx.PrimFunc) and isinstance(func.body, s_tir.SBlockRealize)):
        return False
    root = func.body.block
    buffers = [*filter(tirx.is_buffer_var, func.params), *root.alloc_buffers]
    blocks = [perfect_nest(stmt)[1] for stmt in statements(root.body)]
    return (
        "global_symbol" not in func.attrs
        and all(isinstance(x, s_tir.SBlockRealize) for x in blocks)
        and all(isinstance(x.block.body, tirx.BufferStore) for x in blocks)
        and not any(block.match_buffers for block in collect(root, s_tir.SBlock))
        and not any(buffer.strides for buffer in buffers)
        and all(loop.kind == tirx.ForKind.SERIAL for loop in collect(root, tirx.For))
    )


def _relabelled(func: tirx.PrimFunc, order: list[int]) -> tirx.PrimFunc:
    """The function on tensors whose axes are in `order`, if they have that many."""
    root = func.body.block
    buffers = [*filter(tirx.is_buffer_var, func.params), *root.alloc_buffers]
    twins = {
        x: tirx.decl_buffer(_ordered(x.shape, order), x.dtype, x.name, layout=None)
        for x in buffers
        if len(x.shape) == len(order)
    }

    def moved(buffer: tirx.Buffer, items: Sequence[Any]) -> tuple[tirx.Buffer, list[Any]]:
        return buffer, _ordered(items, order) if buffer in twins else list(items)

    regions = ir.TensorRegion, lambda x: tirx.BufferRegion(*moved(x.source, x.region))
    body = tvm_ffi.structural_map(map_accesses(root.body, moved), regions)
    nests = map(_in_store_order, statements(body))
    block = s_tir.SBlock([], [], [], "root", seq(nests), alloc_buffers=root.alloc_buffers)
    body = substitute(s_tir.SBlockRealize([], True, block), twins)
    return tirx.PrimFunc([twins.get(x, x) for x in func.params], body, attrs=func.attrs)


def _in_store_order(nest: tirx.Stmt) -> tirx.Stmt:
    """The nest with its outer loops in the order of the axes that it writes."""
    loops, realize = perfect_nest(nest)
    block, rank = realize.block, len(realize.block.body.indices)
    axes = {axis.var: n for n, axis in enumerate(block.iter_vars[:rank])}
    order = [axes.get(index, -1) for index in block.body.indices]
    counters = [loop.loop_var for loop in loops]
    is_plain = tvm_ffi.structural_equal(realize.iter_values, counters)
    if not is_plain or sorted(order) != list(range(rank)):
        return nest
    order += range(rank, len(loops))
    parts = block.reads, block.writes, block.name_hint, block.body, block.init
    block = s_tir.SBlock(_ordered(block.iter_vars, order), *parts, annotations=block.annotations)
    realize = s_tir.SBlockRealize(_ordered(counters, order), realize.predicate, block)
    return wrap(_ordered(loops, order), realize)


def _ordered[Item](items: Sequence[Item], order: Sequence[int]) -> list[Item]:
    return [items[axis] for axis in order]
