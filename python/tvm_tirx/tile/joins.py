"""Putting tiles together, and taking them apart."""

from tvm import ir, tirx

from . import shapes, values
from .arrays import broadcast, expand_dims, full, subscript
from .shapes import Indices
from .source import refuse
from .storage import stored
from .values import Operand, Tile, common_dtype, converted


def cat(input: Tile, other: Tile, can_reorder: bool = False, dim: int = 0) -> Tile:
    """`input` and then `other` along `dim`. Nothing is reordered, even where it may be."""
    a, b = (values.checked(x, "what is concatenated") for x in (input, other))
    axis, dtype = shapes.axis_of(a.shape, dim), common_dtype(a, b)
    if a.ndim != b.ndim or shapes.replaced(b.shape, axis, a.shape[axis]) != a.shape:
        refuse(f"the shapes {a.shape} and {b.shape} may differ only in axis {axis}")
    a, b, count = converted(a, dtype), converted(b, dtype), a.shape[axis]

    def element(at: Indices) -> ir.Expr:
        first = a.element(shapes.replaced(at, axis, tirx.min(at[axis], count - 1)))
        second = b.element(shapes.replaced(at, axis, tirx.max(at[axis] - count, 0)))
        return tirx.Select(at[axis] < count, first, second)

    shape = shapes.checked(shapes.replaced(a.shape, axis, count + b.shape[axis]))
    return Tile(shape, dtype, element, as_column=a.as_column, weight=a.weight + b.weight + 8)


def padded(x: Tile, axis: int, extent: int, fill: Operand) -> Tile:
    """`x` followed by as many of `fill` as make up `extent` along the axis."""
    if not (missing := extent - x.shape[axis]):
        return x
    return cat(stored(x), full(shapes.replaced(x.shape, axis, missing), fill, x.dtype), dim=axis)


def interleave(a: Operand, b: Operand) -> Tile:
    """The elements of `a` and `b` in turn, along a last axis of twice the extent."""
    dtype = common_dtype(a, b)
    even, odd = (converted(x, dtype) for x in broadcast(a, b))
    if not even.shape:
        return join(even, odd)

    def element(at: Indices) -> ir.Expr:
        pair = (*at[:-1], at[-1] // 2)
        return tirx.Select(tirx.EQ(at[-1] % 2, 0), even.element(pair), odd.element(pair))

    shape = shapes.checked((*even.shape[:-1], 2 * even.shape[-1]))
    return Tile(
        shape, dtype, element, as_column=even.as_column, weight=even.weight + odd.weight + 8
    )


def join(a: Operand, b: Operand) -> Tile:
    """`a` and `b` side by side, along a new last axis."""
    return interleave(*(expand_dims(x, -1) for x in broadcast(a, b)))


def split(a: Tile) -> tuple[Tile, Tile]:
    """The two tiles that `join` would make this one of."""
    if values.checked(a, "what is split").shape[-1:] != (2,):
        refuse(f"a split needs a last axis of 2, not {a}; reshape it, or slice it")
    source = stored(a)
    return subscript(source, (..., 0)), subscript(source, (..., 1))
