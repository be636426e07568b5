"""The softmax of each row: with whole rows in one tile, and in two passes over blocks of them."""

import math

import numpy as np
from tvm.script import tirx as T

from tvm_tirx import tile

LOWEST = float(np.finfo("float32").min)  # Minus infinity less itself would be NaN.


def softmax(M, N, dtype):
    rows = max(2048 // tile.next_power_of_2(N), 1)

    @T.prim_func
    def softmax(X: T.Buffer((M, N), dtype), Y: T.Buffer((M, N), dtype)):
        for m in T.parallel(T.ceildiv(M, rows)):
            x = tile.load(X, [m * rows, 0], (rows, N)).astype("float32")
            probs = tile.exp(x - tile.max(x, 1)[:, None])
            tile.store(Y, [m * rows, 0], probs / tile.sum(probs, 1)[:, None])

    return softmax


def online_softmax(M, N, dtype):
    block = min(N, 16384 if M >= 64 else 131072)  # A cluster shares a block of one of few rows.
    rows = max(2048 // tile.next_power_of_2(block), 1)

    @T.prim_func
    def online_softmax(X: T.Buffer((M, N), dtype), Y: T.Buffer((M, N), dtype)):
        for m in T.parallel(T.ceildiv(M, rows)):
            row_max = tile.full((rows, 1), LOWEST, "float32")
            row_sum = tile.zeros((rows, 1), "float32")
            for n in range(0, N, block):
                x = tile.load(X, [m * rows, n], (rows, block), other=-math.inf).astype("float32")
                new_max = tile.maximum(row_max, tile.max(x, 1, keepdims=True))
                row_sum *= tile.exp(row_max - new_max)
                row_sum += tile.sum(tile.exp(x - new_max), 1, keepdims=True)
                row_max = new_max
            for n in range(0, N, block):
                x = tile.load(X, [m * rows, n], (rows, block)).astype("float32")
                tile.store(Y, [m * rows, n], tile.exp(x - row_max) / row_sum)

    return online_softmax


if __name__ == "__main__":
    from running import check, random

    for make, shape in (softmax, (70, 200)), (online_softmax, (3, 10_000)):
        probs = np.exp((x := random(*shape)).astype("float64"))
        check(make(*shape, "float16"), [x], probs / probs.sum(1, keepdims=True), atol=1e-7)
