"""Sorts, scans and histograms of drawn shapes and dtypes, against NumPy."""

import random

import ml_dtypes
import numpy as np
import pytest
from machines import CPU, ON_GPU, poison
from tvm.script import tirx as T

from tvm_tirx import tile

DTYPES = [
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "int8",
    "uint16",
    "uint32",
    "int64",
    "uint64",
]

ON_LLVM_AND_A_GPU = pytest.mark.parametrize("machine", [pytest.param(CPU, id="llvm"), ON_GPU])


def run(machine, function, x, *outputs):
    """`outputs` have the shapes and the dtypes of the two tiles that the function gives."""
    first, second = (np.empty_like(output, order="C") for output in outputs)

    def whole(tensor):
        return [0] * len(tensor.shape)

    @T.prim_func
    def main(
        X: T.Buffer(x.shape, str(x.dtype)),
        Y: T.Buffer(first.shape, str(first.dtype)),
        Z: T.Buffer(second.shape, str(second.dtype)),
    ):
        y, z = function(tile.load(X, whole(X), x.shape))
        tile.store(Y, whole(Y), y)
        tile.store(Z, whole(Z), z)

    poison(first), poison(second)
    machine.run(main, [x, first, second])
    for actual, expected in zip((first, second), outputs, strict=True):
        kind = "float64" if "float" in str(actual.dtype) else actual.dtype
        np.testing.assert_array_equal(actual.astype(kind), expected.astype(kind))


def drawn(dtype, seed):
    """An array with ties and the dtype's extremes, one of its axes, and the source of both."""
    choose, rng = random.Random(f"{dtype} {seed}"), np.random.default_rng(seed)
    shape = [choose.randint(1, 5) for _ in range(choose.randint(1, 3))]
    axis = choose.randrange(len(shape))
    shape[axis] = choose.choice((1, 2, 3, 8, 13, 16, 31, 37))
    if "float" in dtype:
        info = ml_dtypes.finfo(dtype)
        values = [np.nan, -np.nan, np.inf, -np.inf, info.max, info.min, info.smallest_subnormal]
        values += [0, *rng.standard_normal(9)]
    else:
        info = np.iinfo(dtype)
        values = [info.min, info.max, 0, *rng.integers(info.min, info.max, 9, dtype).tolist()]
    return np.array(values, dtype)[rng.integers(0, len(values), shape)], axis, choose


def stable_order(x, axis, descending):
    if "float" in str(x.dtype):
        return np.argsort(x.astype(float) * (-1 if descending else 1), axis, kind="stable")
    return np.argsort(~x if descending else x, axis, kind="stable")


@ON_LLVM_AND_A_GPU
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_first_in_order(machine, dtype, seed=0):
    x, axis, choose = drawn(dtype, seed)
    count = choose.choice((x.shape[axis], min(x.shape[axis], choose.randint(1, 4))))
    descending = choose.random() < 0.5
    places = stable_order(x, axis, descending).take(range(count), axis)

    def first(x):
        return tile.topk(x, count, axis, descending, return_indices=True)

    run(machine, first, x, np.take_along_axis(x, places, axis), places.astype("int32"))


@ON_LLVM_AND_A_GPU
@pytest.mark.parametrize("dtype", DTYPES[::2])
def test_a_sort_and_the_place_of_the_greatest(machine, dtype, seed=1):
    x, axis, _ = drawn(dtype, seed)
    ordered = np.take_along_axis(x, stable_order(x, axis, False), axis)
    place = stable_order(x, axis, True).take([0], axis).astype("int32")
    run(machine, lambda x: (x.sort(axis), x.argmax(axis, keep_dims=True)), x, ordered, place)


@ON_LLVM_AND_A_GPU
@pytest.mark.parametrize("dtype", ["int8", "uint32", "int64"])
def test_scans_wrap_and_keep_their_order(machine, dtype, seed=2):
    x, axis, _ = drawn(dtype, seed)

    def scans(x):
        first = tile.associative_scan(x, axis, lambda earlier, _: earlier, reverse=True)
        return tile.cumsum(x, axis, dtype=dtype), first

    run(machine, scans, x, x.cumsum(axis, dtype), np.broadcast_to(x.take([-1], axis), x.shape))


@ON_LLVM_AND_A_GPU
@pytest.mark.parametrize("size, bins", [(1, 1), (600, 37)])
def test_histograms(machine, size, bins):
    x = np.random.default_rng(0).integers(-1, bins + 1, size) + (np.arange(size) % 7 == 6) * 2**32
    counts = np.bincount(x[(x >= 0) & (x < bins)], minlength=bins).astype("int32")
    run(machine, lambda x: (tile.histogram(x, bins), tile.flip(x)), x, counts, x[::-1])
