"""The running sums along each row. A long row goes a block at a time, and carries its total."""

from tvm.script import tirx as T

from tvm_tirx import tile


def cumsum(M, N, dtype):
    block = min(N, 8192 if M >= 32 else 65536)  # A cluster shares a block of one of few rows.
    rows = max(2048 // tile.next_power_of_2(block), 1)

    @T.prim_func
    def cumsum(X: T.Buffer((M, N), dtype), Y: T.Buffer((M, N), dtype)):
        for m in T.parallel(T.ceildiv(M, rows)):
            before = tile.zeros((rows, 1), "float32")
            for n in range(0, N, block):
                x = tile.load(X, [m * rows, n], (rows, block)).astype("float32")
                tile.store(Y, [m * rows, n], before + tile.cumsum(x, 1))
                before += tile.sum(x, 1, keepdims=True)

    return cumsum


if __name__ == "__main__":
    from running import check, random

    x = random(70, 200)
    check(cumsum(70, 200, "float16"), [x], x.astype("float64").cumsum(1))
