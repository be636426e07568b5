"""Lets a function take dense tensors whose axes are in another order, merged, or wider."""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from operator import mul
from typing import NamedTuple

from tvm import ir, relax, tirx

from ...ir import proves, seq, substitute
from ...workloads.attention.limits import HEAD_UNIT
from ..graphs import is_tensor, producer
from ..ops.definition import count, int64

type Layout = Sequence[Sequence[int]]  # for each axis of a tensor, the buffer's axes that it holds


class Columns(NamedTuple):
    """Heads that lie side by side in the rows of a wider tensor, from the `first` column on."""

    heads: int
    first: int
    width: int


def with_layouts(
    func: tirx.PrimFunc, layouts: Mapping[int, Layout], columns: Mapping[int, Columns]
) -> tirx.PrimFunc:
    """The same function, with the parameters at these positions laid out so.

    One that has `columns` takes the wider tensor, whose last axis stands for its own last two.
    """
    for position, (all_heads, *_) in columns.items():  # No shape will give the number of heads.
        number, *group = (func.params[position].shape[axis] for axis in layouts[position][-2])
        if isinstance(number, ir.Var):
            heads = tirx.const(all_heads // math.prod(map(int, group)), number.ty.dtype)
            func = substitute(func, {number: heads})
    params, views = {}, {}
    for position, layout in layouts.items():
        old, part = func.params[position], columns.get(position)
        order = [axis for merged in layout for axis in merged]
        shape = [reduce(mul, (old.shape[axis] for axis in x)) for x in layout]
        sizes = [int64(old.shape[axis]) for axis in order]
        steps = [count(sizes[order.index(axis) + 1 :]) for axis in range(len(order))]
        if part:
            shape[-2:], (batch, length) = [part.width], order[:2]
            steps[batch], steps[length] = sizes[1] * part.width, int64(part.width)
        params[old] = tirx.decl_buffer(shape, old.dtype, old.name)
        views[old] = tirx.decl_buffer(
            old.shape,
            old.dtype,
            old.name,
            strides=steps,
            elem_offset=part and part.first,
            layout=None,
        )
    declared = [tirx.DeclBuffer(views[x], data=params[x].data) for x in views]
    body = seq(declared, substitute(func.body, views))
    return tirx.PrimFunc([params.get(x, x) for x in func.params], body, attrs=func.attrs)


def as_columns(builder: relax.BlockBuilder, x: ir.Expr) -> tuple[ir.Expr, Columns] | None:
    """If `x` has its heads from a slice of rows, as of merged layers, those rows and its place."""
    split = producer(builder, x, "reshape")
    cut = None if split is None else producer(builder, split.args[0], "strided_slice")
    if cut is None or not is_tensor(rows := cut.args[0]):
        return None
    (batch, length, heads, size), width = x.ty.shape, rows.ty.shape[rows.ty.ndim - 1]
    axes, starts, _, *steps = (
        [getattr(n, "value", -math.inf) for n in y.fields] for y in cut.args[1:]
    )
    is_last = axes in ([-1], [rows.ty.ndim - 1]) and steps in ([], [[1]])
    is_fixed = all(isinstance(n, tirx.IntImm) for n in (width, heads))
    if not (is_last and is_fixed) or not proves(cut.ty.shape[rows.ty.ndim - 1] == heads * size):
        return None
    if starts[0] < 0 or starts[0] % HEAD_UNIT or int(width) % HEAD_UNIT:
        return None
    whole = builder.emit(relax.op.reshape(rows, [batch, length, width]))
    return whole, Columns(int(heads), int(starts[0]), int(width))
