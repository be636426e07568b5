"""Gives a row kernel a write by indices, as to a cache of keys.

A dense program has no such store. So it makes the values and their places as two outputs, and then
its tile program is rewritten:

    store(values, V, ...)        becomes        store(values, X, indices=places)
    store(places, P, ...)
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import torch
import tvm_ffi
from torch import Tensor
from tvm import ir, tirx
from tvm.target import Target

from ...errors import Unsupported
from ...ir import Code, constant
from ...plan import PLAN_ATTRIBUTE
from ...planner.graphs import CutGraph
from ...planner.streams.variants import StreamKernel
from ...planner.variants import plan_variants
from ...target import architecture, is_accelerated
from ...tile_ir import ops, tensors
from ...tile_ir.copies import at_element, is_inside
from ...tile_ir.program import Program, map_ops
from ..programs import for_tiles

_OUT_OF_RANGE = "an index is out of range for the tensor that it writes to"


class Write(NamedTuple):
    """Where the elements of an output go."""

    tensor: tirx.Buffer
    places: tirx.Buffer


def values_and_places(
    shape: Sequence[int], indices: Sequence[Tensor | None], values: Tensor
) -> tuple[Tensor, Tensor]:
    """For `x[indices] = values`, with the int32 offsets into a contiguous `x`: -1 out of range."""
    given = {axis: x for axis, x in enumerate(indices) if x is not None}
    # The indices' axes take the place of the axes that they index if those are adjacent.
    first = min(given) if max(given) - min(given) < len(given) else 0
    sliced = [axis for axis in range(len(shape)) if axis not in given]
    rank, behind = max(x.ndim for x in given.values()), len(sliced) - first
    along = {axis: x.long()[..., *[None] * behind] for axis, x in given.items()}
    is_inside = reduce(
        torch.logical_and, ((x >= -shape[n]) & (x < shape[n]) for n, x in along.items())
    )
    along = {axis: x.where(x >= 0, x + shape[axis]).int() for axis, x in along.items()}
    for at, axis in enumerate(sliced):
        steps = torch.arange(shape[axis], dtype=torch.int32, device=values.device)
        along[axis] = steps[:, *[None] * (len(sliced) - 1 - at + rank * (at < first))]
    places = reduce(lambda x, axis: x * shape[axis] + along[axis], range(1, len(shape)), along[0])
    places = places.where(is_inside, -1)
    return values.expand(places.shape).contiguous(), places.contiguous()


def with_writes(
    func: tirx.PrimFunc, writes: Mapping[tirx.Buffer, Write], target: Target
) -> tirx.PrimFunc:
    """Its tile program, which takes each write's tensor in the place of its values and places."""
    program = _tiled(func, architecture(for_tiles(target)))
    stores = [op for op in ops.tile_ops(program.body) if isinstance(op, ops.Store)]
    of_places = {x.places for x in writes.values()}
    flats = {
        x: tirx.decl_buffer([math.prod(x.shape)], x.dtype, x.name, layout=None)
        for x, _ in writes.values()
    }

    def rewrite(op: ops.TileOp) -> Code:
        if not isinstance(op, ops.Store):
            return op
        if (owner := program.owners[op.tensor]) not in writes:
            return None if owner in of_places else op
        tensor, places = writes[owner]
        (other,) = (x for x in stores if program.owners[x.tensor].same_as(places))
        if not tvm_ffi.structural_equal(_walk(op), _walk(other)):
            raise Unsupported("a write's values and their places lie in different tiles")
        return _at_places(op, other.tile, flats[tensor], is_checked=is_accelerated(target))

    gone = writes.keys() | of_places
    views = [x for x in program.views if program.owners[x.buffer] not in gone]
    views += [tirx.DeclBuffer(flat, data=x.data) for x, flat in flats.items()]
    new = replace(program, views=views, body=map_ops(program.body, rewrite)).to_func()
    params = (writes[x].tensor if x in writes else x for x in func.params if x not in of_places)
    return tirx.PrimFunc(list(dict.fromkeys(params)), new.body, attrs=new.attrs)


def _tiled(func: tirx.PrimFunc, arch: str) -> Program:
    kernel, *others = CutGraph.of(func, arch, has_chains=False).sources()
    if others or not isinstance(kernel, StreamKernel):
        raise Unsupported("its writes and its other steps are no one row kernel")
    main = plan_variants(kernel, arch)[0]
    return Program.of(main.program.with_attr(PLAN_ATTRIBUTE, {"threads": main.plan.threads}))


def _walk(store: ops.Store) -> list[Any]:
    """All that says which element goes with each of the tile's."""
    x = store.tensor
    return [store.indices, store.mask, x.shape, tensors.strides(x), x.elem_offset, store.tile.shape]


def _at_places(store: ops.Store, places: tirx.Buffer, flat: tirx.Buffer, is_checked: bool) -> Code:
    """A negative place fails an assertion if it `is_checked`, and stores nothing anyway."""
    mask = tirx.all(store.mask, is_inside(store.tensor, store.indices or ()))
    place = places[ops.Row().call(), ops.Column().call()]

    def check(row: ir.Expr, column: ir.Expr) -> ir.Expr:
        holds = at_element(tirx.any(tirx.Not(mask), place >= 0), row, column)
        return ops.Require(holds, _OUT_OF_RANGE).call()

    checks = ops.tile_like(places, dtype="uint32")
    new = replace(store, tensor=flat, origin=(constant(0),), mask=mask, indices=(place,))
    return [tirx.AllocBuffer(checks), ops.elementwise(checks, check)] * is_checked, new
