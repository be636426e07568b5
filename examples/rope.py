"""Rotary position embedding, which turns each pair of a head's two halves by its token's angle."""

import numpy as np
from tvm.script import tirx as T

from tvm_tirx import tile


def rope(tokens, heads, size, dtype):
    half, rows = size // 2, max(2048 // (heads * size), 1)

    @T.prim_func
    def rope(
        X: T.Buffer((tokens, heads, size), dtype),
        Cos: T.Buffer((tokens, half), "float32"),
        Sin: T.Buffer((tokens, half), "float32"),
        Y: T.Buffer((tokens, heads, size), dtype),
    ):
        for t in T.parallel(T.ceildiv(tokens, rows)):
            cos = tile.load(Cos, [t * rows, 0], (rows, half))[:, None, :]
            sin = tile.load(Sin, [t * rows, 0], (rows, half))[:, None, :]
            first = tile.load(X, [t * rows, 0, 0], (rows, heads, half))
            second = tile.load(X, [t * rows, 0, half], (rows, heads, half))
            tile.store(Y, [t * rows, 0, 0], first * cos - second * sin)
            tile.store(Y, [t * rows, 0, half], second * cos + first * sin)

    return rope


if __name__ == "__main__":
    from running import check, random

    x = random(50, 6, 64)
    turns = np.exp(1j * np.outer(np.arange(50), 10_000 ** -np.linspace(0, 1, 32, endpoint=False)))
    turned = (x[..., :32] + 1j * x[..., 32:].astype("float64")) * turns[:, None]
    inputs = [x, turns.real.astype("float32"), turns.imag.astype("float32")]
    check(rope(50, 6, 64, "float16"), inputs, np.concatenate([turned.real, turned.imag], -1))
