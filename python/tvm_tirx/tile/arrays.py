"""Making tiles, and rearranging their elements."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from tvm import ir, tirx

from ..ir import constant
from . import dtypes, shapes, values
from .shapes import Indices, Shape
from .source import refuse
from .storage import stored
from .values import Operand, Tile, common_dtype, converted


def full(shape: Sequence[int], value: Operand, dtype: object = None) -> Tile:
    dtype = common_dtype(value) if dtype is None else dtypes.checked(dtype)
    return broadcast_to(converted(value, dtype), shape)


def zeros(shape: Sequence[int], dtype: object = "float32") -> Tile:
    return full(shape, 0, dtype)


def zeros_like(input: Tile) -> Tile:
    return zeros(values.checked(input, "the model").shape, input.dtype)


def arange(start: int, stop: int | None = None) -> Tile:
    """The int32s from `start` up to `stop`, or from 0 up to `start`."""
    first, end = shapes.statics((0, start) if stop is None else (start, stop), "a range's bound")
    shape = shapes.checked(end - first)
    offset, _ = (dtypes.literal(bound, "int32") for bound in (first, end - 1))
    return Tile(shape, "int32", lambda indices: indices[0] + offset)


def positions(shape: Shape, axis: int | None) -> Tile:
    """Each element's index along `axis`, or in row-major order. It broadcasts to `shape`."""
    if axis is None:
        return Tile(shape, "int32", lambda at: shapes.reshaped(at, shape, (prod(shape),))[0])
    axis = shapes.axis_of(shape, axis)
    return Tile(shapes.replaced([1] * len(shape), axis, shape[axis]), "int32", lambda at: at[axis])


def broadcast(*operands: Operand) -> tuple[Tile, ...]:
    """The operands in their common shape."""
    tiles = [converted(x, common_dtype(x)) for x in operands]
    shape = shapes.broadcast(*(x.shape for x in tiles))
    return tuple(broadcast_to(x, shape) for x in tiles)


def broadcast_to(x: Operand, *extents: int | Sequence[int], shape: object = None) -> Tile:
    x = converted(x, common_dtype(x))
    wanted = shapes.checked(_unpacked(extents) if shape is None else shape)
    if shapes.broadcast(x.shape, wanted) != wanted:
        refuse(f"{x} does not broadcast to {wanted}")
    if x.shape == wanted:
        return x
    return rearranged(x, wanted, lambda at: shapes.before_broadcast(at, x.shape))


def reshape(x: Tile, *shape: int | Sequence[int], can_reorder: bool = False) -> Tile:
    """Give the elements of `x` a new shape, in row-major order. One extent may be -1."""
    size = prod(values.checked(x, "what is reshaped").shape)
    given = shapes.statics(_unpacked(shape), "a tile's extent")
    missing = size // max(-prod(given), 1) if given.count(-1) == 1 else -1
    wanted = tuple(missing if extent == -1 else extent for extent in given)
    if prod(wanted) != size or min(wanted, default=1) < 1:
        refuse(f"{x} cannot be reshaped to {given}")
    if x.storage:
        return x.storage.tile(wanted)
    view = rearranged(x, wanted, lambda at: shapes.reshaped(at, wanted, x.shape))
    unrounded = None if x.unrounded is None else reshape(x.unrounded, wanted)
    return replace(view, as_column=x.matrix[1] == 1, unrounded=unrounded)


def _unpacked(arguments: tuple[Any, ...]) -> Any:
    """Extents and axes may be given one by one, or as one sequence."""
    return arguments[0] if len(arguments) == 1 else arguments


def ravel(x: Tile, can_reorder: bool = False) -> Tile:
    return reshape(x, -1)


def expand_dims(input: Operand, axis: int | Sequence[int]) -> Tile:
    """Add axes of extent 1, at these places in the result."""
    x, given = converted(input, common_dtype(input)), shapes.statics(axis, "an axis")
    rank, extents = x.ndim + len(given), iter(x.shape)
    if len(added := {at % rank for at in given if -rank <= at < rank}) < len(given):
        refuse(f"new axes of {x} must differ, and lie from {-rank} to {rank - 1}, not {given}")
    return reshape(x, [1 if at in added else next(extents) for at in range(rank)])


def permute(input: Tile, *dims: int | Sequence[int]) -> Tile:
    """`transpose` as Triton spells it, whose default swaps the last two axes."""
    own = list(range(values.checked(input, "what is transposed").ndim))
    order = shapes.statics(_unpacked(dims), "an axis") if dims else own[:-2] + own[-2:][::-1]
    return transpose(input, order)


def flip(x: Tile, dim: int | None = None) -> Tile:
    """Reverse the elements along `dim`, by default the last."""
    axis = shapes.axis_of(values.checked(x, "what is flipped").shape, -1 if dim is None else dim)
    return sliced(x, axis, slice(None, None, -1))


def transpose(x: Tile, axes: Sequence[int] | None = None) -> Tile:
    """Permute the axes: axis `i` of the result is `axes[i]` of `x`. The default reverses them."""
    own = list(range(values.checked(x, "what is transposed").ndim))
    order = own[::-1] if axes is None else [shapes.axis_of(x.shape, axis) for axis in axes]
    if sorted(order) != own:
        refuse(f"{tuple(order)} does not name each axis of {x} once")
    if order == own:
        return x
    if order == [1, 0] and x.transposed is not None:
        return x.transposed
    view = rearranged(
        x, tuple(x.shape[i] for i in order), lambda at: [at[order.index(i)] for i in own]
    )
    unrounded = None if x.unrounded is None else transpose(x.unrounded, order)
    return replace(view, transposed=x if order == [1, 0] else None, unrounded=unrounded)


def subscript(x: Tile, key: object) -> Tile:
    """Index a tile with slices, scalars, `None` and `...`, as in `x[:, None]` or `x[i, 64:]`."""
    parts = list(key) if isinstance(key, tuple) else [key]
    used = [part for part in parts if part is not None and part is not ...]
    gaps = [at for at, part in enumerate(parts) if part is ...]
    if len(used) > x.ndim or len(gaps) > 1 or any(isinstance(i, Tile) and i.shape for i in used):
        refuse(
            f"{x} can be indexed only by `None`, and by a slice or a scalar once for each axis; "
            "`tile.take_along_axis` picks elements"
        )
    gap = gaps[0] if gaps else len(parts)
    parts[gap : gap + 1] = [slice(None)] * (x.ndim - len(used))
    axes, shape = iter(range(x.ndim)), []
    for part in parts:
        if part is None:
            shape.append(1)
        elif isinstance(part, slice):
            x = sliced(x, axis := next(axes), part)
            shape.append(x.shape[axis])
        else:
            x = _at(x, next(axes), values.scalar(part))
    return reshape(x, shape)


def _at(x: Tile, axis: int, index: Operand) -> Tile:
    """One place along an axis, which stays. Only a Python integer may count from the end."""
    if not isinstance(index, int):
        return take_along_axis(x, full((1,) * x.ndim, index), axis)
    if not -x.shape[axis] <= index < x.shape[axis]:
        refuse(f"{x} has no index {index} along axis {axis}")
    return sliced(x, axis, slice(index, index + 1 or None))


def sliced(x: Tile, axis: int, part: slice) -> Tile:
    given = part.start, part.stop, part.step
    start, stop, step = (at if at is None else shapes.static(at, "a slice's bound") for at in given)
    kept = range(x.shape[axis])[start:stop:step] if step != 0 else range(0)
    if kept == range(x.shape[axis]):
        return x
    shape = shapes.checked(shapes.replaced(x.shape, axis, len(kept)))
    source, step, start = stored(x), kept.step, kept.start
    view = rearranged(source, shape, lambda at: shapes.replaced(at, axis, at[axis] * step + start))
    return replace(view, as_column=source.as_column)


def rearranged(x: Tile, shape: Shape, place: Callable[[Indices], Indices]) -> Tile:
    """A tile whose element at each index is that of `x` at `place(index)`."""
    return Tile(shape, x.dtype, lambda at: x.element(place(at)), weight=x.weight)


def take_along_axis(x: Tile, indices: Tile, axis: int) -> Tile:
    """Pick elements along `axis`, as NumPy does. An index out of range gives zero."""
    axis = shapes.axis_of(values.checked(x, "the source").shape, axis)
    if values.checked(indices, "indices").dtype not in dtypes.INTEGERS or indices.ndim != x.ndim:
        refuse(f"indices must be integers, with as many axes as {x}; they are {indices}")
    shape = shapes.broadcast(shapes.replaced(x.shape, axis, 1), indices.shape)
    source = stored(x)
    places = broadcast_to(converted(indices, dtypes.widened(indices.dtype)), shape)
    zero = dtypes.zero_bits(x.dtype)

    def element(at: Indices) -> ir.Expr:
        place = places.element(at)
        inside = tirx.all(place >= 0, place < x.shape[axis])
        moved = shapes.replaced(at, axis, tirx.Select(inside, constant(place), constant(0)))
        return tirx.Select(inside, source.element(shapes.before_broadcast(moved, x.shape)), zero)

    return Tile(shape, x.dtype, element, as_column=indices.as_column, weight=5 * indices.weight)
