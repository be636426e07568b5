"""The input gradient of an MLP's second layer, taken on through the activation before it."""

from collections.abc import Callable, Sequence

from tvm import tirx
from tvm.script import tirx as T

from .. import tile
from ..ir.rewrite import function_of
from ..tiling.activations import with_quick_sigmoids

_SIDE, _DEPTH = 128, 64  # One consumer holds such a tile, so another can hide its epilogue.


def hidden_gradients(
    k: int, n: int, dtype: str, through: Sequence[Callable[..., tile.Tile]]
) -> tirx.PrimFunc:
    """Stores one or two functions of `dy @ down` and of as many tensors that were kept.

    TMA loads those ahead, where the epilogue of plain loops would read them an element at a time.
    """
    rows = tirx.Var("rows", "int32")

    def finish(total: tile.Tile, kept: list[tile.Tile], outputs: list, origin: list) -> None:
        for function, output in zip(through, outputs, strict=False):
            tile.store(output, origin, function(total, *(x.astype("float32") for x in kept)))

    @T.prim_func
    def main(
        dy: T.Buffer((rows, k), dtype),
        down: T.Buffer((k, n), dtype),
        first: T.Buffer((rows, n), dtype),
        second: T.Buffer((rows, n), dtype),
        first_gradient: T.Buffer((rows, n), dtype),
        second_gradient: T.Buffer((rows, n), dtype),
    ) -> None:
        for i in T.parallel(T.ceildiv(rows, _SIDE)):
            for j in T.parallel(T.ceildiv(n, _SIDE)):
                origin = T.meta_var([i * _SIDE, j * _SIDE])
                total = tile.zeros((_SIDE, _SIDE), "float32")
                for step in range(T.ceildiv(k, _DEPTH)):
                    left = tile.load(dy, [origin[0], step * _DEPTH], (_SIDE, _DEPTH))
                    total += left @ tile.load(down, [step * _DEPTH, origin[1]], (_DEPTH, _SIDE))
                kept = _load_all([first, second][: len(through)], origin)
                finish(total, kept, [first_gradient, second_gradient], origin)

    body = with_quick_sigmoids(main.body)
    return function_of(main.params, body)


def _load_all(tensors: list[tirx.Buffer], origin: list) -> list[tile.Tile]:
    return [tile.load(tensor, origin, (_SIDE, _SIDE)) for tensor in tensors]
