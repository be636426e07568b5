"""Layer norm and its gradients.

The gradients of the weight and the bias are sums over all rows. Each work item sums over its own
share of them, and a second kernel adds the shares, so the result repeats bit for bit.
"""

import numpy as np
from tvm.script import tirx as T

from tvm_tirx import tile


def layer_norm(M, N, dtype, epsilon=1e-5):
    rows = max(2048 // tile.next_power_of_2(N), 1)

    @T.prim_func
    def forward(
        X: T.Buffer((M, N), dtype),
        W: T.Buffer((N,), dtype),
        B: T.Buffer((N,), dtype),
        Y: T.Buffer((M, N), dtype),
        Mean: T.Buffer((M,), "float32"),
        Rstd: T.Buffer((M,), "float32"),
    ):
        for m in T.parallel(T.ceildiv(M, rows)):
            x = tile.load(X, [m * rows, 0], (rows, N)).astype("float32")
            mean = tile.sum(x, 1) / N
            centred = x - mean[:, None]
            rstd = tile.rsqrt(tile.sum(centred * centred, 1) / N + epsilon)
            w, b = tile.load(W, [0], (N,)), tile.load(B, [0], (N,))
            tile.store(Y, [m * rows, 0], centred * rstd[:, None] * w + b)
            tile.store(Mean, [m * rows], mean)
            tile.store(Rstd, [m * rows], rstd)

    return forward


def layer_norm_backward(M, N, dtype):
    rows = max(4096 // tile.next_power_of_2(N), 1)
    shares = min(-(-M // rows), 256)

    @T.prim_func
    def backward(
        DY: T.Buffer((M, N), dtype),
        X: T.Buffer((M, N), dtype),
        W: T.Buffer((N,), dtype),
        Mean: T.Buffer((M,), "float32"),
        Rstd: T.Buffer((M,), "float32"),
        DX: T.Buffer((M, N), dtype),
        Shares: T.Buffer((2, shares, N), "float32"),
    ):
        for share in T.parallel(shares):
            w = tile.load(W, [0], (N,))
            dw = tile.zeros((rows, N), "float32")
            db = tile.zeros((rows, N), "float32")
            for m in range(share * rows, M, shares * rows):
                dy = tile.load(DY, [m, 0], (rows, N)).astype("float32")
                rstd = tile.load(Rstd, [m], (rows,))[:, None]
                mean = tile.load(Mean, [m], (rows,))[:, None]
                x = (tile.load(X, [m, 0], (rows, N)) - mean) * rstd
                along_x = tile.sum(dy * w * x, 1, keepdims=True) / N
                along_ones = tile.sum(dy * w, 1, keepdims=True) / N
                tile.store(DX, [m, 0], (dy * w - x * along_x - along_ones) * rstd)
                dw += dy * x
                db += dy
            tile.store(Shares, [0, share, 0], tile.sum(dw, 0))
            tile.store(Shares, [1, share, 0], tile.sum(db, 0))

    @T.prim_func
    def add_shares(Shares: T.Buffer((2, shares, N), "float32"), DWB: T.Buffer((2, N), dtype)):
        for which in T.parallel(2):
            for n in T.parallel(T.ceildiv(N, 32)):
                terms = tile.load(Shares, [which, 0, n * 32], (shares, 32))
                tile.store(DWB, [which, n * 32], tile.sum(terms, 0))

    return backward, add_shares


if __name__ == "__main__":
    from running import compare, random, run

    M, N = 70, 200
    x, dy, w, b = random(M, N), random(M, N), random(N), random(N)
    *_, y, mean, rstd = run(layer_norm(M, N, "float16"), x, w, b)
    backward, add_shares = layer_norm_backward(M, N, "float16")
    *_, dx, shares = run(backward, dy, x, w, mean, rstd)
    _, (dw, db) = run(add_shares, shares)

    x, dy = x.astype("float64"), dy.astype("float64")
    deviation = np.sqrt(x.var(1, keepdims=True) + 1e-5)
    normal = (x - x.mean(1, keepdims=True)) / deviation
    jacobians = np.eye(N) - (1 + normal[:, :, None] * normal[:, None, :]) / N
    compare(y, normal * w + b)
    compare(dx, np.einsum("mi,mij->mj", dy * w, jacobians) / deviation)
    compare(dw, (dy * normal).sum(0))
    compare(db, dy.sum(0))
