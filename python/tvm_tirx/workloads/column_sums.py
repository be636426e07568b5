"""Sums down the columns of a matrix, in float32 and in a fixed order, as for a bias's gradient."""

from tvm import tirx
from tvm.script import tirx as T

from .. import tile

BAND_ROWS = 1024  # An SM reads so many in about the time that a second kernel would add.
_COLUMNS, _STEP_ROWS = 64, 128


def column_sums(n: int, dtype: str, out_dtype: str) -> tirx.PrimFunc:
    """Stores a row of sums for each `BAND_ROWS` rows.

    Tiles are read transposed, so that each sum lies along a row, which four threads hold.
    """
    rows = tirx.Var("rows", "int32")

    @T.prim_func
    def main(
        matrix: T.Buffer((rows, n), dtype),
        sums: T.Buffer((T.ceildiv(rows, BAND_ROWS), n), out_dtype),
    ) -> None:
        for band in T.parallel(T.ceildiv(rows, BAND_ROWS)):
            for j in T.parallel(T.ceildiv(n, _COLUMNS)):
                top = T.meta_var(band * BAND_ROWS)
                total = tile.zeros((_COLUMNS, _STEP_ROWS), "float32")
                for step in range(T.ceildiv(T.min(rows - top, BAND_ROWS), _STEP_ROWS)):
                    origin = T.meta_var([top + step * _STEP_ROWS, j * _COLUMNS])
                    total += tile.load(matrix, origin, (_STEP_ROWS, _COLUMNS)).T
                tile.store(sums, [band, j * _COLUMNS], tile.sum(total, 1))

    return main
