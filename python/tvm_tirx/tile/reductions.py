"""Sums, maxima and minima along an axis, and what is made of them.

Each takes NumPy's `keepdims` and Triton's `keep_dims`.
"""

import operator
from functools import partial
from math import prod
from typing import Any

from tvm import tirx

from ..tile_ir import ops
from . import dtypes, maths, shapes, values
from .arrays import positions, reshape
from .axes import MatrixAxis
from .source import flag
from .storage import Storage, stored
from .values import Tile, converted


def sum(
    x: Tile,
    axis: int | None = None,
    keepdims: bool = False,
    dtype: object = None,
    *,
    keep_dims: bool = False,
) -> Tile:
    """Sum along `axis`, or over all axes. Narrow integers widen to 32 bits by default."""
    return _reduce("sum", x, axis, keepdims or keep_dims, dtype_of_sum(x, dtype))


def dtype_of_sum(x: Tile, given: object) -> str:
    own = values.checked(x, "what is summed").dtype
    if given is not None:
        return dtypes.checked(given)
    return own if dtypes.is_float(own) else dtypes.widened(own)


def _extreme(
    combine: str,
    x: Tile,
    axis: int | None = None,
    keepdims: bool = False,
    dtype: object = None,
    *,
    keep_dims: bool = False,
    return_indices: bool = False,
    return_indices_tie_break_left: bool = True,
) -> Any:
    """The greatest or least element that is not NaN, and with `return_indices` also its place."""
    keep_dims = keepdims or keep_dims
    if not flag("return_indices", return_indices):
        return _reduce(combine, x, axis, keep_dims, dtype)
    x = values.checked(x, "what is reduced")
    x = stored(x if dtype is None else maths.astype(x, dtype))
    best = stored(_reduce(combine, x, axis, True, None))
    # Two plain reductions stay in registers in every layout, where one of pairs might not.
    is_best = maths.comparison(tirx.EQ, x, best)
    if dtypes.is_float(x.dtype):
        is_best = maths.bitwise(operator.or_, is_best, maths.comparison(tirx.NE, best, best))
    left = flag("tie_break_left", return_indices_tie_break_left)
    places = maths.where(is_best, positions(x.shape, axis), prod(x.shape) if left else -1)
    place = _reduce("min" if left else "max", places, axis, keep_dims, None)
    return reshape(best, place.shape), place


max, min = partial(_extreme, "max"), partial(_extreme, "min")


def _place_of_extreme(
    combine: str, x: Tile, axis: int | None, tie_break_left: bool = True, keep_dims: bool = False
) -> Tile:
    """The int32 index of the first such element, or else of the last. `None` ravels the tile."""
    options = {"return_indices": True, "return_indices_tie_break_left": tie_break_left}
    place: Tile = _extreme(combine, x, axis, keep_dims, None, **options)[1]
    return place


argmax, argmin = partial(_place_of_extreme, "max"), partial(_place_of_extreme, "min")


def softmax(
    x: Tile, dim: int | None = None, keep_dims: bool = False, ieee_rounding: bool = False
) -> Tile:
    """Along `dim`, which is 0 by default, as in Triton. The other options change nothing."""
    axis, given = dim or 0, values.checked(x, "a softmax's operand").dtype
    dtype = given if dtypes.is_float(given) else "float32"
    x = stored(converted(x, dtypes.widened(dtype)))
    powers = stored(maths.exp(maths.subtract(x, max(x, axis, True))))
    return maths.astype(maths.divide(powers, sum(powers, axis, True)), dtype)


def reduced_shape(shape: shapes.Shape, axis: int | None, keep_dims: bool) -> shapes.Shape:
    axes = range(len(shape)) if axis is None else [shapes.axis_of(shape, axis)]
    keep_dims = flag("keep_dims", keep_dims)
    return tuple(
        1 if at in axes else n for at, n in enumerate(shape) if keep_dims or at not in axes
    )


def _reduce(combine: str, x: Tile, axis: int | None, keep_dims: bool, dtype: object) -> Tile:
    """Cast to `dtype`, combine in at least 32 bits, and round once."""
    shape = values.checked(x, "what is reduced").shape
    result_dtype = x.dtype if dtype is None else dtypes.checked(dtype)
    x = converted(converted(x, result_dtype), dtypes.widened(result_dtype))
    for reduced in reversed(range(x.ndim) if axis is None else [shapes.axis_of(shape, axis)]):
        x = _along(combine, x, reduced)
    return converted(reshape(x, reduced_shape(shape, axis, keep_dims)), result_dtype)


def _along(combine: str, x: Tile, axis: int) -> Tile:
    rest = reduced_shape(x.shape, axis, False)
    if x.shape[axis] == 1:
        return reshape(x, rest)
    along = MatrixAxis.of(x, axis)
    source = along.buffer(x, f"{combine}_terms")
    operation = partial(ops.Reduce, source=source, combine=combine, axis=along.axis)
    return Storage(along.reduced, x.dtype, combine, operation).tile(rest)
