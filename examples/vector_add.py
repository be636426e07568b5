"""Z = X + Y, a block at a time. The last block needs no mask."""

from tvm.script import tirx as T

from tvm_tirx import tile


def vector_add(N, dtype, block=2048):
    @T.prim_func
    def add(X: T.Buffer((N,), dtype), Y: T.Buffer((N,), dtype), Z: T.Buffer((N,), dtype)):
        for n in T.parallel(T.ceildiv(N, block)):
            x = tile.load(X, [n * block], (block,))
            y = tile.load(Y, [n * block], (block,))
            tile.store(Z, [n * block], x + y)

    return add


if __name__ == "__main__":
    from running import check, random

    x, y = random(10_000), random(10_000)
    check(vector_add(10_000, "float16"), [x, y], x.astype("float64") + y)
