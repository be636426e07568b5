"""Lets a function take dense tensors whose axes are in another order, or merged."""

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import mul

from tvm import tirx

from ...ir import seq, substitute
from ..ops.definition import count, int64

type Layout = Sequence[Sequence[int]]  # for each axis of a tensor, the buffer's axes that it holds


def with_layouts(func: tirx.PrimFunc, layouts: Mapping[int, Layout]) -> tirx.PrimFunc:
    """The same function, with the parameters at these positions laid out so."""
    params, views = {}, {}
    for position, layout in layouts.items():
        old = func.params[position]
        order = [axis for merged in layout for axis in merged]
        shape = [reduce(mul, (old.shape[axis] for axis in x)) for x in layout]
        sizes = [int64(old.shape[axis]) for axis in order]
        steps = [count(sizes[order.index(axis) + 1 :]) for axis in range(len(order))]
        params[old] = tirx.decl_buffer(shape, old.dtype, old.name)
        views[old] = tirx.decl_buffer(old.shape, old.dtype, old.name, strides=steps, layout=None)
    declared = [tirx.DeclBuffer(views[x], data=params[x].data) for x in views]
    body = seq(declared, substitute(func.body, views))
    return tirx.PrimFunc([params.get(x, x) for x in func.params], body, attrs=func.attrs)
