"""Each token's cross-entropy of X @ W.T, without storing the logits.

The first kernel keeps the log-sum-exp of each tile of logits, and the target's. The second joins
those of a row.
"""

import itertools
import math

import numpy as np
from tvm.script import tirx as T

from tvm_tirx import tile


def log_sum_exp(x):
    row_max = tile.max(x, 1)
    return row_max + tile.log(tile.sum(tile.exp(x - row_max[:, None]), 1))


def linear_cross_entropy(M, N, K, dtype, sms=132):
    def loaded_by_an_sm(size):
        return math.ceil(math.ceil(M / size[0]) * math.ceil(N / size[1]) / sms) * sum(size)

    height, block = min(itertools.product((64, 128), (256, 192, 128, 64)), key=loaded_by_an_sm)
    parts = -(-N // block)
    rows = max(512 // parts, 1)

    @T.prim_func
    def summarise(
        X: T.Buffer((M, K), dtype),
        W: T.Buffer((N, K), dtype),
        Target: T.Buffer((M,), "int32"),
        Sums: T.Buffer((M, parts), "float32"),
        Picked: T.Buffer((M,), "float32"),
    ):
        for m in T.parallel(T.ceildiv(M, height)):
            for n in T.parallel(parts):
                logits = tile.zeros((height, block), "float32")
                for k in range(0, K, 64):
                    x = tile.load(X, [m * height, k], (height, 64))
                    logits += tile.dot(x, tile.load(W, [n * block, k], (block, 64)).T)
                column, target = (
                    n * block + tile.arange(block),
                    tile.load(Target, [m * height], (height,)),
                )
                picked = tile.sum(tile.where(column == target[:, None], logits, 0), 1)
                tile.store(Picked, [m * height], picked, mask=target // block == n)
                if n == parts - 1:
                    logits = tile.where(column < N, logits, -math.inf)
                tile.store(Sums, [m * height, n], log_sum_exp(logits)[:, None])

    @T.prim_func
    def join(
        Sums: T.Buffer((M, parts), "float32"),
        Picked: T.Buffer((M,), "float32"),
        Loss: T.Buffer((M,), "float32"),
    ):
        for m in T.parallel(T.ceildiv(M, rows)):
            sums = log_sum_exp(tile.load(Sums, [m * rows, 0], (rows, parts)))
            tile.store(Loss, [m * rows], sums - tile.load(Picked, [m * rows], (rows,)))

    return summarise, join


if __name__ == "__main__":
    from running import compare, random, run

    x, w = random(150, 72), random(1001, 72) / 8
    target = np.random.default_rng(0).integers(1001, size=150, dtype="int32")
    summarise, join = linear_cross_entropy(150, 1001, 72, "float16")
    *_, loss = run(join, *run(summarise, x, w, target)[3:])
    logits = x.astype("float64") @ w.T
    compare(loss, np.log(np.exp(logits).sum(1)) - logits[np.arange(150), target])
