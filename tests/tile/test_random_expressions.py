"""Random chains of tile operations, against the same chains in NumPy.

Every value is a small integer, so each dtype holds it exactly and results must be equal.
"""

import random
from types import SimpleNamespace

import numpy as np
import pytest
from machines import CPU, ON_GPU, poison
from tvm.script import tirx as T

from tvm_tirx import tile

SIDE = 64
SQUARE = (SIDE, SIDE)
DTYPES = ("int8", "int32", "float16", "bfloat16", "float32")
NUMPY = SimpleNamespace(**{**vars(np), "dot": lambda a, b: a.astype("f4") @ b.astype("f4")})

# Each takes a library, and two square tiles of values from -8 to 8.
STEPS = (
    lambda lib, a, b: a + b,
    lambda lib, a, b: 3 - a * b,
    lambda lib, a, b: -a.T + lib.abs(b),
    lambda lib, a, b: lib.maximum(a, b) - lib.minimum(a.T, 2),
    lambda lib, a, b: lib.where((a > b) | (b == 1), a, b.T.astype(a.dtype)),
    lambda lib, a, b: lib.where(lib.arange(SIDE)[:, None] < lib.arange(SIDE), a, -b),
    lambda lib, a, b: a.astype("int32") // 3 + b.astype("int32") % 5,
    lambda lib, a, b: a - lib.sum(b, 1, dtype="float32")[:, None],
    lambda lib, a, b: a.astype("float32") + lib.sum(b.astype("int8"), 0),
    lambda lib, a, b: a * lib.max(b - a, 0, keepdims=True).astype("int32"),
    lambda lib, a, b: a + lib.min(a * b, 1),
    lambda lib, a, b: a.astype("int32") + lib.sum(b > 0),
    lambda lib, a, b: lib.transpose(a.reshape(4, 16, SIDE), (1, 0, 2)).reshape(SQUARE) + b,
    lambda lib, a, b: lib.reshape(a.reshape(128, 32).T, SQUARE) - b,
    lambda lib, a, b: (a.reshape(SIDE, 8, 8) - b.reshape(SIDE, 8, 8).max(1)[:, None]).reshape(
        SQUARE
    ),
    lambda lib, a, b: lib.take_along_axis(a, b.astype("int32") * 3 + 30, 1),
    lambda lib, a, b: lib.take_along_axis(a.T, b.astype("int32") + 8, 0),
    lambda lib, a, b: lib.dot(a.astype("float16"), b.astype("float16")),
    lambda lib, a, b: a.astype("float32") + lib.dot(b.astype("bfloat16").T, a.astype("bfloat16").T),
)


def random_function(rng, dtype):
    """Two steps, brought back to the range and the dtype of a variable."""
    first, second, between = *rng.choices(STEPS, k=2), rng.choice(DTYPES)

    def small(x, dtype):
        return (x.astype("int32") % 17 - 8).astype(dtype)

    return lambda lib, a, b: small(second(lib, small(first(lib, a, b), between), a), dtype)


def random_program(seed):
    rng = random.Random(seed)
    x_type, y_type = rng.choices(DTYPES, k=2)
    start, next_x, next_y = (random_function(rng, dtype) for dtype in (y_type, x_type, y_type))

    @T.prim_func
    def main(
        X: T.Buffer(SQUARE, x_type),
        Y: T.Buffer(SQUARE, y_type),
        out: T.Buffer((2, *SQUARE), "float32"),
    ):
        x = tile.load(X, [0, 0], SQUARE)
        y = start(tile, x, tile.load(Y, [0, 0], SQUARE))
        for _ in range(2):
            x, y = next_x(tile, x, y), next_y(tile, y, x)
        tile.store(out, [0, 0, 0], x)
        tile.store(out, [1, 0, 0], y)

    def reference(x, y):
        y = start(NUMPY, x, y)
        for _ in range(2):
            x, y = next_x(NUMPY, x, y), next_y(NUMPY, y, x)
        return [x.astype("float32"), y.astype("float32")]

    return main, reference


@pytest.mark.parametrize("machine", [pytest.param(CPU, id="llvm"), ON_GPU])
@pytest.mark.parametrize("seed", range(8))
def test_a_random_program_agrees_with_numpy(machine, seed):
    func, reference = random_program(seed)
    rng = np.random.default_rng(seed)
    x, y, out = (
        rng.integers(-8, 9, list(map(int, p.shape))).astype(str(p.dtype)) for p in func.params
    )
    poison(out)
    machine.run(func, [x, y, out])
    np.testing.assert_array_equal(out, reference(x, y))
