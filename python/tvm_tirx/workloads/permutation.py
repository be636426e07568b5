"""Reorders each row's columns in shared memory, which serves scattered reads faster than L1."""

from tvm import tirx
from tvm.script import tirx as T

from .. import tile


def permuted_columns(k: int, dtype: str) -> tirx.PrimFunc:
    @T.prim_func
    def permute(
        x: T.Buffer(("m", k), dtype), order: T.Buffer((k,), "int32"), out: T.Buffer(("m", k), dtype)
    ) -> None:
        for i in T.parallel(x.shape[0]):
            row, places = tile.load(x, [i, 0], (1, k)), tile.load(order, [0], (k,))
            tile.store(out, [i, 0], tile.take_along_axis(row, places[None, :], 1))

    return permute
