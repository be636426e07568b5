"""One tile in shared memory feeds dots that take it both ways round. Small integers are exact."""

import numpy as np
import pytest
from machines import mostly_on_the_gpu, poison
from tvm.script import tirx as T

import tvm_tirx
from tvm_tirx import tile

F16, F32 = "float16", "float32"


def both_ways(width):
    @T.prim_func
    def main(
        X: T.Buffer((256, width), F16),
        K: T.Buffer((3, 64, width), F16),
        Y: T.Buffer((256, width), F32),
    ):
        for m in T.parallel(2):
            x, total = tile.load(X, [m * 128, 0], (128, width)), tile.zeros((128, width), F32)
            for n in range(3):
                k = tile.load(K, [n, 0, 0], (64, width))
                total = tile.dot(tile.dot(x, k.T).astype(F16), k, total)
            tile.store(Y, [m * 128, 0], total)

    return main


@mostly_on_the_gpu
@pytest.mark.parametrize("width", [16, 32, 48, 128])
def test_with_each_swizzle(machine, width):
    draw = np.random.default_rng(width).integers
    x, k = (draw(-2, 3, (*shape, width)).astype(F16) for shape in ((256,), (3, 64)))
    poison(y := np.empty((256, width), F32))
    machine.run(both_ways(width), [x, k, y], check=width == 32)
    np.testing.assert_array_equal(y, (x.astype(F32) @ k.swapaxes(1, 2) @ k).sum(0))


def test_it_is_loaded_once():
    cuda = tvm_tirx.explain(both_ways(64), "sm_90a").cuda
    assert cuda[cuda.rindex("__global__") :].count("cp_async_bulk_tensor_g2s") == 2
