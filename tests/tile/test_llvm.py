"""What only the plain loops could get wrong."""

import ml_dtypes
import numpy as np
import pytest
from machines import CPU
from tvm.script import tirx as T

from tvm_tirx import tile

NARROW = ["float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "float6_e3m2fn", "float4_e2m1fn"]


@pytest.mark.parametrize("dtype", NARROW)
def test_every_code_of_a_narrow_float_is_read_and_written(dtype):
    @T.prim_func
    def main(
        X: T.Buffer((5, 64), dtype), Y: T.Buffer((64, 4), dtype), Z: T.Buffer((4, 72), "bfloat16")
    ):
        x = tile.make_tensor_descriptor(X.ptr_to([1, 0]), [4, 64], [64, 1], (4, 64)).load([0, 0])
        tile.store(Y, [0, 0], x.T)
        tile.store(Z, [0, 0], tile.load(X, [1, 0], (4, 72)))

    codes = np.arange(5 * 64).reshape(5, 64) % 2 ** ml_dtypes.finfo(dtype).bits
    x = codes.astype("uint8").view(dtype)
    y, z = np.ones((64, 4), dtype), np.ones((4, 72), "bfloat16")
    CPU.run(main, [x, y, z])
    beyond = np.zeros((4, 8), "uint8").view(dtype)
    np.testing.assert_array_equal(y.astype("float32"), x[1:].T.astype("float32"))
    np.testing.assert_array_equal(z.astype("float32"), np.hstack([x[1:], beyond]).astype("float32"))


def test_a_tile_may_be_larger_than_the_stack():
    @T.prim_func
    def main(out: T.Buffer((2, 2048), "int32")):
        for part in T.parallel(2):
            grid = tile.arange(2048)[:, None] ^ (tile.arange(2048) + part)
            tile.store(out, [part, 0], tile.max(grid, 0))

    out = np.zeros((2, 2048), "int32")
    CPU.run(main, [out])
    assert out.ravel().tolist() == [2047] * 4095 + [4095]
