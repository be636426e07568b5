"""Logical shapes, and the indices that go with them."""

from collections.abc import Sequence
from math import prod

import numpy as np
from tvm import ir, tirx

from ..ir import constant
from .source import refuse

type Shape = tuple[int, ...]
type Indices = Sequence[ir.Expr]


def static(value: object, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer | tirx.IntImm):
        refuse(
            f"{name} must be a compile-time integer, not `{value}`; "
            "set it outside the function, or with `T.meta_var`"
        )
    return int(value)


def statics(values: object, name: str) -> Shape:
    listed = values if isinstance(values, Sequence) else (values,)
    return tuple(static(value, name) for value in listed)


def checked(shape: object) -> Shape:
    extents = statics(shape, "a tile's extent")
    if any(extent < 1 for extent in extents) or prod(extents) >= 2**31:
        refuse(f"a tile's extents must be positive, with a product below 2^31, not {extents}")
    return extents


def axis_of(shape: Shape, axis: object) -> int:
    number = static(axis, "an axis")
    if not -len(shape) <= number < len(shape):
        refuse(f"a tile of shape {shape} has no axis {number}")
    return number % len(shape)


def replaced[T](entries: Sequence[T], axis: int, entry: T) -> tuple[T, ...]:
    """A shape or its indices, with another entry for one axis."""
    return (*entries[:axis], entry, *entries[axis + 1 :])


def broadcast(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        refuse(f"the shapes {' and '.join(str(shape) for shape in shapes if shape)} do not match")


def before_broadcast(indices: Indices, shape: Shape) -> Indices:
    """Map indices of a broadcast result to those of its operand of this `shape`."""
    own = zip(indices[len(indices) - len(shape) :], shape, strict=True)
    return [index if extent > 1 else constant(0) for index, extent in own]


def as_matrix(shape: Shape, split: int = -1) -> tuple[int, int]:
    """Flatten a shape to two axes: those before `split` become rows, and the rest columns."""
    return prod(shape[:split]), prod(shape[split:])


def reshaped(indices: Indices, shape: Shape, new_shape: Shape) -> Indices:
    """Map indices in `shape` to those of the same element after a reshape to `new_shape`."""
    old = [(index, extent) for index, extent in zip(indices, shape, strict=True) if extent > 1]
    result = []
    number, count = constant(0), 1  # the old axes taken but not yet used up, flattened
    for extent in reversed(new_shape):
        while count % extent:
            index, taken = old.pop()
            number, count = index * count + number, count * taken
        if extent in (1, count):
            result.append(number if extent > 1 else constant(0))
            number = number if extent == 1 else constant(0)
        else:
            result.append(number % extent)
            number = number // extent
        count //= extent
    return result[::-1]
