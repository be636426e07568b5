"""The router of a mixture of experts: each token's best experts, and the softmax over those."""

import numpy as np
from tvm.script import tirx as T

from tvm_tirx import tile


def router(tokens, experts, k):
    rows = max(2048 // experts, 1)

    @T.prim_func
    def router(
        Logits: T.Buffer((tokens, experts), "float32"),
        Weights: T.Buffer((tokens, k), "float32"),
        Chosen: T.Buffer((tokens, k), "int32"),
    ):
        for t in T.parallel(T.ceildiv(tokens, rows)):
            logits = tile.load(Logits, [t * rows, 0], (rows, experts))
            best, chosen = tile.topk(logits, k, return_indices=True)
            tile.store(Weights, [t * rows, 0], tile.softmax(best, 1))
            tile.store(Chosen, [t * rows, 0], chosen)

    return router


if __name__ == "__main__":
    from running import compare, run

    logits = np.random.default_rng(0).standard_normal((100, 64), "float32")
    _, weights, chosen = run(router(100, 64, 4), logits)
    order = np.argsort(-logits)[:, :4]
    probs = np.exp(np.take_along_axis(logits, order, 1).astype("float64"))
    compare(chosen, order)
    compare(weights, probs / probs.sum(1, keepdims=True), atol=0)
