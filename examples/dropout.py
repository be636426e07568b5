"""Dropout that keeps no mask: the seed and an element's place give its random number again."""

import numpy as np
from tvm.script import tirx as T

from tvm_tirx import tile


def dropout(N, p, dtype, block=2048):
    @T.prim_func
    def dropout(X: T.Buffer((N,), dtype), Seed: T.Buffer((1,), "int64"), Y: T.Buffer((N,), dtype)):
        for n in T.parallel(T.ceildiv(N, block)):
            x = tile.load(X, [n * block], (block,)).astype("float32")
            keep = tile.rand(Seed[0], n * block + tile.arange(block)) > p
            tile.store(Y, [n * block], tile.where(keep, x * (1 / (1 - p)), 0))

    return dropout


if __name__ == "__main__":
    from running import compare, random, run

    x = random(100_000)
    *_, y = run(dropout(100_000, 0.25, "float16"), x, np.array([2024], "int64"))
    assert abs(np.mean(y == 0) - 0.25) < 0.005
    compare(y, np.where(y == 0, 0, x.astype("float64") / 0.75))
