"""One step of decoding over a paged cache. The few query heads of a key head share a tile."""

import math

import numpy as np
from tvm.script import tirx as T

from tvm_tirx import tile

LOWEST = float(np.finfo("float32").min)  # Minus infinity less itself would be NaN.


def paged_decode(batch, heads, group, size, pages, page, most_pages, dtype):
    to_base_two = math.log2(math.e) / math.sqrt(size)

    @T.prim_func
    def paged_decode(
        Q: T.Buffer((batch, heads, group, size), dtype),
        K: T.Buffer((pages, heads, page, size), dtype),
        V: T.Buffer((pages, heads, page, size), dtype),
        Table: T.Buffer((batch, most_pages), "int32"),
        Lengths: T.Buffer((batch,), "int32"),
        Out: T.Buffer((batch, heads, group, size), dtype),
    ):
        for b in T.parallel(batch):
            for h in T.parallel(heads):
                q = tile.load(Q, [b, h, 0, 0], (group, size))
                row_max = tile.full((group,), LOWEST, "float32")
                row_sum = tile.zeros((group,), "float32")
                total = tile.zeros((group, size), "float32")
                for n in range(T.ceildiv(Lengths[b], page)):
                    k = tile.load(K, [Table[b, n], h, 0, 0], (page, size))
                    v = tile.load(V, [Table[b, n], h, 0, 0], (page, size))
                    is_key = n * page + tile.arange(page) < Lengths[b]
                    scores = tile.where(is_key, tile.dot(q, k.T), -math.inf)
                    new_max = tile.maximum(row_max, tile.max(scores, 1))
                    probs = tile.exp2((scores - new_max[:, None]) * to_base_two)
                    correction = tile.exp2((row_max - new_max) * to_base_two)
                    row_max = new_max
                    row_sum = row_sum * correction + tile.sum(probs, 1)
                    total = tile.dot(probs.astype(dtype), v, total * correction[:, None])
                tile.store(Out, [b, h, 0, 0], total / row_sum[:, None])

    return paged_decode


if __name__ == "__main__":
    from running import check, random

    q, k, v = random(3, 2, 4, 128), random(9, 2, 64, 128), random(9, 2, 64, 128)
    table = np.random.default_rng(0).permutation(9).reshape(3, 3).astype("int32")
    lengths = np.array([150, 1, 64], "int32")
    keys, values = (
        x[table].swapaxes(1, 2).reshape(3, 2, -1, 128).astype("float64") for x in (k, v)
    )
    probs = np.exp(q @ keys.swapaxes(2, 3) / 128**0.5) * (
        np.arange(192) < lengths.reshape(3, 1, 1, 1)
    )
    expected = probs / probs.sum(3, keepdims=True) @ values
    check(paged_decode(3, 2, 4, 128, 9, 64, 3, "float16"), [q, k, v, table, lengths], expected)
