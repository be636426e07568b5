"""A layer's output gradient, taken back through its activation, and summed for its bias."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from .. import tile
from ..ir.rewrite import function_of
from ..tile.storage import copied

_SIDE, _DEPTH = 128, 64  # One consumer holds such a tile, so another can hide its epilogue.
_LEAST_SHARE = 16


def sums_shape[Size: (int, tirx.Var)](rows: Size, k: int, n: int) -> tuple[Size, int]:
    """A row for each row of tiles. The first `n` columns are the result's, the last `k` of `dy`."""
    return (rows + _SIDE - 1) // _SIDE, -(-n // _SIDE) * _SIDE + k


def hidden_gradients(
    k: int, n: int, dtype: str, through: Sequence[Callable[..., tile.Tile]], summed: bool = False
) -> tirx.PrimFunc:
    """Stores one or two functions of `dy @ down` and of as many tensors that were kept.

    With `k` of 0 there is no `down`, and `dy` stands for the product. With `summed`, which needs
    `k <= n`, it also stores partial sums of the first result's columns and of `dy`'s. Its tiles are
    then transposed, so that each sum lies along a row, which four threads hold.
    """
    rows, across = tirx.Var("rows", "int32"), -(-n // _SIDE)
    share = -(-k // (across * _LEAST_SHARE)) * _LEAST_SHARE  # of dy's columns, for a work item

    def turned(x: tile.Tile) -> tile.Tile:
        return x.T if summed else x

    def read(tensor: tirx.Buffer, origin: list, width: int = _SIDE) -> tile.Tile:
        return turned(tile.load(tensor, origin, (_SIDE, width))).astype("float32")

    def product(left: tile.Tile, right: tile.Tile) -> tile.Tile:
        return right.T @ left.T if summed else left @ right

    def finish(total: tile.Tile, i: tirx.Var, j: tirx.Var, *tensors: Any) -> None:
        (dy, kept, outputs, sums), origin = tensors, [i * _SIDE, j * _SIDE]
        total = total if k else read(dy, origin)
        slopes = [read(x, origin) for x in kept[: len(through)]]
        results = [copied(function(total, *slopes), "gradient") for function in through]
        for output, result in zip(outputs, results, strict=False):
            tile.store(output, origin, turned(result))
        if summed:
            tile.store(sums, [i, j * _SIDE], tile.sum(results[0], 1))
        if summed and k:
            own = read(dy, [i * _SIDE, j * share], share)
            tile.store(sums, [i, across * _SIDE + j * share], tile.sum(own, 1))

    @T.prim_func
    def main(
        dy: T.Buffer((rows, k or n), dtype),
        down: T.Buffer((k, n), dtype),
        first: T.Buffer((rows, n), dtype),
        second: T.Buffer((rows, n), dtype),
        first_gradient: T.Buffer((rows, n), dtype),
        second_gradient: T.Buffer((rows, n), dtype),
        sums: T.Buffer(sums_shape(rows, k, n), "float32"),
    ) -> None:
        for i in T.parallel(T.ceildiv(rows, _SIDE)):
            for j in T.parallel(across):
                total = tile.zeros((_SIDE, _SIDE), "float32")
                if k > 0:
                    for step in range(T.ceildiv(k, _DEPTH)):
                        left = tile.load(dy, [i * _SIDE, step * _DEPTH], (_SIDE, _DEPTH))
                        right = tile.load(down, [step * _DEPTH, j * _SIDE], (_DEPTH, _SIDE))
                        total += product(left, right)
                    if summed and rows - i * _SIDE < _SIDE:  # Rows past the last may be 0 x inf.
                        exists = tile.arange(0, _SIDE)[None, :] < rows - i * _SIDE
                        total = tile.where(exists, total, 0.0)
                finish(total, i, j, dy, [first, second], [first_gradient, second_gradient], sums)

    return function_of(main.params, main.body)
