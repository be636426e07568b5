"""Scans, and reductions by a user's function."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tvm import ir, tirx

from ..tile_ir import ops
from . import dtypes, maths, shapes, values
from .arrays import reshape
from .axes import MatrixAxis
from .products import add
from .reductions import dtype_of_sum, reduced_shape
from .source import emit, flag, refuse
from .storage import allocate, tile_of
from .values import Tile, common_dtype, converted

type Tiles = Tile | Sequence[Tile]
type Function = Callable[..., Any]


def associative_scan(input: Tiles, axis: int, combine_fn: Function, reverse: bool = False) -> Any:
    """Combine each element with all those before it along `axis`, or with `reverse` after it.

    `combine_fn` takes the values of the operand that comes first, and then those of the other.
    """
    tiles = _checked(input)
    along = MatrixAxis.of(tiles[0], shapes.axis_of(tiles[0].shape, axis))
    scan = partial(ops.Scan, reverse=flag("reverse", reverse))
    results = _emitted(scan, "scan", tiles, combine_fn, along, along.matrix)
    return _like(input, [along.restored(x) for x in results])


def reduce(input: Tiles, axis: int | None, combine_fn: Function, keep_dims: bool = False) -> Any:
    """Combine the elements along `axis`, or all of them. The order of operands must not matter."""
    tiles = _checked(input)
    shape = tiles[0].shape
    for at in reversed(range(len(shape)) if axis is None else [shapes.axis_of(shape, axis)]):
        along, rest = MatrixAxis.of(tiles[0], at), reduced_shape(tiles[0].shape, at, False)
        results = _emitted(ops.ReduceWith, "reduced", tiles, combine_fn, along, along.reduced)
        tiles = [reshape(x, rest) for x in results]
    return _like(input, [reshape(x, reduced_shape(shape, axis, keep_dims)) for x in tiles])


def cumsum(input: Tile, axis: int = 0, reverse: bool = False, dtype: object = None) -> Tile:
    """Running sums, in the dtype of `sum`. Each is carried in 32 bits or more, and rounded once."""
    return _running(add, input, axis, reverse, dtype_of_sum(input, dtype))


def cumprod(input: Tile, axis: int = 0, reverse: bool = False) -> Tile:
    return _running(maths.multiply, input, axis, reverse, dtype_of_sum(input, None))


def xor_sum(input: Tile, axis: int | None = None, keep_dims: bool = False) -> Any:
    return reduce(input, axis, partial(maths.bitwise, operator.xor), keep_dims)


def reduce_or(input: Tile, axis: int | None = None, keep_dims: bool = False) -> Any:
    return reduce(input, axis, partial(maths.bitwise, operator.or_), keep_dims)


def _running(combine: Function, x: Tile, axis: int, reverse: bool, dtype: str) -> Tile:
    terms = converted(converted(x, dtype), dtypes.widened(dtype))
    return maths.astype(associative_scan(terms, axis, combine, reverse), dtype)


def _checked(given: Tiles) -> list[Tile]:
    listed = given if isinstance(given, list | tuple) and given else [given]
    tiles = [values.checked(x, "what is combined") for x in listed]
    if len({x.shape for x in tiles}) > 1:
        seen = " and ".join(str(x.shape) for x in tiles)
        refuse(f"tiles that are combined need one shape, not {seen}; use `tile.broadcast_to`")
    return tiles


def _like(given: Tiles, results: list[Tile]) -> Tile | tuple[Tile, ...]:
    return results[0] if isinstance(given, Tile) else tuple(results)


def _emitted(
    operation: Function,
    name: str,
    tiles: list[Tile],
    combine: Function,
    along: MatrixAxis,
    matrix: tuple[int, int],
) -> list[Tile]:
    """Emit a `Scan` or a `ReduceWith`, and return its results, which have the shape `matrix`."""
    combiner = _traced(combine, [x.dtype for x in tiles])
    wide = [converted(x, dtypes.widened(x.dtype)) for x in tiles]
    sources = tuple(along.buffer(x, f"{name}_terms") for x in wide)
    results: tuple[tirx.Buffer, ...] = tuple(allocate(name, matrix, x.dtype) for x in wide)
    emit(operation(results, sources, combiner, along.axis))
    return [converted(tile_of(result), x.dtype) for result, x in zip(results, tiles, strict=True)]


def _traced(combine: Function, kinds: list[str]) -> ops.Combiner:
    """Call the user's function on tiles with no axes, which stand for its operands."""

    def term(right: bool, source: int, dtype: str) -> Tile:
        return converted(ops.Term(right, source, dtypes.widened(dtype)).call(), dtype)

    def element(result: Any, dtype: str) -> ir.Expr:
        if isinstance(result, Tile) and result.shape:
            refuse(f"a combining function gives single values, not {result}")
        if dtypes.is_float(given := common_dtype(result)) and not dtypes.is_float(dtype):
            refuse(f"the combining function gives {given} for a tile of {dtype}; use `astype`")
        return converted(converted(result, dtype), dtypes.widened(dtype)).element([])

    if not callable(combine):
        refuse(f"combine_fn must be a plain Python function, not `{combine}`")
    results = combine(*(term(right, *x) for right in (False, True) for x in enumerate(kinds)))
    results = results if isinstance(results, list | tuple) else [results]
    if len(results) != len(kinds):
        refuse(f"the combining function must give {len(kinds)} values, not {len(results)}")
    combiner = ops.Combiner(tuple(map(element, results, kinds)))
    if ops.tiles_in(combiner.results):
        refuse(
            "a combining function may use only its operands and scalars, with the functions of "
            "`tile`, in a few hundred operations; pass any other tile to it in a tuple"
        )
    return combiner
