"""An embedding's backward pass: each token's gradient is added to its row of the table's."""

import numpy as np
from tvm.script import tirx as T

from tvm_tirx import tile


def embedding_backward(tokens, vocabulary, width, dtype):
    block = min(width, 512)
    rows = 2048 // block

    @T.prim_func
    def embedding_backward(
        DY: T.Buffer((tokens, width), dtype),
        Ids: T.Buffer((tokens,), "int32"),
        DW: T.Buffer((vocabulary, width), "float32"),
    ):
        for t in T.parallel(T.ceildiv(tokens, rows)):
            for n in T.parallel(T.ceildiv(width, block)):
                dy = tile.load(DY, [t * rows, n * block], (rows, block))
                tile.scatter(DW, tile.load(Ids, [t * rows], (rows,)), n * block, dy, reduce="add")

    return embedding_backward


if __name__ == "__main__":
    from running import compare, random, run

    dy, ids = random(150, 96), np.random.default_rng(0).integers(40, size=150, dtype="int32")
    *_, dw = run(embedding_backward(150, 40, 96, "float16"), dy, ids, np.zeros((40, 96), "float32"))
    compare(dw, np.eye(40)[ids].T @ dy)
