"""Cross-entropy, with its gradient written over the logits, which saves a tensor of their size."""

import math

import numpy as np
from tvm.script import tirx as T

from tvm_tirx import tile

LOWEST = float(np.finfo("float32").min)  # Minus infinity less itself would be NaN.


def cross_entropy(M, N, dtype, block=4096):
    @T.prim_func
    def cross_entropy(
        X: T.Buffer((M, N), dtype), Target: T.Buffer((M,), "int32"), Loss: T.Buffer((M,), "float32")
    ):
        for m in T.parallel(M):
            row_max = tile.full((1,), LOWEST, "float32")
            row_sum, picked = tile.zeros((1,), "float32"), tile.zeros((1,), "float32")
            for n in range(0, N, block):
                column = n + tile.arange(block)
                x = tile.load(X, [m, n], (block,), other=-math.inf).astype("float32")
                new_max = tile.maximum(row_max, tile.max(x))
                row_sum = row_sum * tile.exp(row_max - new_max) + tile.sum(tile.exp(x - new_max))
                row_max = new_max
                picked += tile.sum(tile.where(column == Target[m], x, 0))
            tile.store(Loss, [m], row_max + tile.log(row_sum) - picked)
            for n in range(0, N, block):
                probs = tile.exp(tile.load(X, [m, n], (block,)) - row_max) / row_sum
                is_target = n + tile.arange(block) == Target[m]
                tile.store(X, [m, n], tile.where(is_target, probs - 1, probs))

    return cross_entropy


if __name__ == "__main__":
    from running import compare, random, run

    x, target = random(3, 10_001), np.array([0, 5000, 10_000], "int32")
    gradient, _, loss = run(cross_entropy(3, 10_001, "float16"), x, target)
    probs, is_target = np.exp(x.astype("float64")), np.arange(10_001) == target[:, None]
    probs /= probs.sum(1, keepdims=True)
    compare(loss, -np.log(probs[is_target]))
    compare(gradient, probs - is_target, atol=1e-7)
