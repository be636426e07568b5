"""Kernels with no dot, whose tiles are spread over threads in the blocked layout."""

import random
import re

import numpy as np
import pytest
from binaries import assert_lean, sass_of
from machines import (
    GPU,
    ON_GPU,
    SIMULATOR,
    assert_guards_intact,
    guarded,
    mostly_on_the_gpu,
    on_each_machine,
    poison,
)
from tvm import te, tirx
from tvm.script import tirx as T

import tvm_tirx
from tvm_tirx import ScheduleError, tile

M, N = tirx.Var("M", "int32"), tirx.Var("N", "int32")
BF16, F32, I32 = "bfloat16", "float32", "int32"


def planned(func, **plan):
    return func.with_attr("tvm_tirx.plan", plan)


def outputs(*forms):
    arrays = [guarded(np.empty(*form)) for form in forms]
    for array in arrays:
        poison(array)
    return arrays


def softmax(rows, columns, height, width):
    @T.prim_func
    def main(X: T.Buffer((rows, columns), BF16), Y: T.Buffer((rows, columns), BF16)):
        for m in T.parallel(T.ceildiv(rows, height)):
            x = tile.load(X, [m * height, 0], (height, width)).astype("float32")
            x = tile.where(tile.arange(width) < columns, x, -np.inf)
            probs = tile.exp(x - tile.max(x, 1)[:, None])
            tile.store(Y, [m * height, 0], probs / tile.sum(probs, 1)[:, None])

    return main


def check_softmax(machine, func, shape, shift=0):
    x = guarded((4 * np.random.default_rng(0).standard_normal(shape)).astype(BF16), shift)
    (y,) = outputs((shape, BF16))
    machine.run(func, [x, y], check=True)
    probs = np.exp(x.astype("float64"))
    np.testing.assert_allclose(
        y.astype("float64"), probs / probs.sum(1, keepdims=True), 2**-8 + 1e-5
    )
    assert_guards_intact(y)


@on_each_machine
def test_a_row_is_spread_over_a_cluster(machine):
    check_softmax(machine, planned(softmax(M, N, 1, 2000), threads=64, split_k=2), (3, 1992))


@mostly_on_the_gpu
@pytest.mark.parametrize("plan", [{"threads": 32, "items": 4}, {"threads": 64, "split_k": 2}])
def test_looking_ahead_changes_nothing(machine, plan):
    check_softmax(machine, planned(softmax(M, N, 1, 1024), lookahead=4, **plan), (9, 1000))


@mostly_on_the_gpu
@pytest.mark.parametrize(
    "shape, size, shift",
    [
        ((77, 64), (1, 64), 0),
        ((9, 1001), (2, 1024), 0),
        ((5, 4096), (1, 4096), 3),
        ((0, 8), (4, 8), 0),
    ],
)
def test_any_size_and_alignment(machine, shape, size, shift):
    check_softmax(machine, softmax(M, N, *size), shape, shift)


@pytest.mark.parametrize("machine", [ON_GPU])
@pytest.mark.parametrize("columns", [50_257, 262_144])
def test_very_long_rows(machine, columns):
    check_softmax(machine, softmax(M, columns, 1, columns), (7, columns))


@on_each_machine
def test_work_items_of_one_cta_exchange_apart(machine):
    @T.prim_func
    def main(
        A: T.Buffer((8, 20, 32), "int16"),
        B: T.Buffer((8, 20, 32), I32),
        C: T.Buffer((8, 32, 20), "int16"),
        D: T.Buffer((8, 32, 20), I32),
    ):
        for m in T.parallel(8):
            tile.store(C, [m, 0, 0], tile.load(A, [m, 0, 0], (20, 32)).T)
            tile.store(D, [m, 0, 0], tile.load(B, [m, 0, 0], (20, 32)).T)

    a, b = np.random.default_rng(0).integers(-999, 999, (2, 8, 20, 32), I32)
    c, d = outputs(((8, 32, 20), "int16"), ((8, 32, 20), I32))
    machine.run(planned(main, threads=32, items=4), [a.astype("int16"), b, c, d], check=True)
    np.testing.assert_array_equal([c, d], [a.swapaxes(1, 2), b.swapaxes(1, 2)])


@T.prim_func
def shifted_copy(X: T.Buffer((4097,), F32), Y: T.Buffer((4096,), F32)):
    view = T.decl_buffer((4096,), F32, data=X.ptr_to([1]))
    for m in T.parallel(4):
        tile.store(Y, [m * 1024], tile.load(view, [m * 1024], (1024,)))


def test_a_view_that_starts_within_its_tensor_is_read_by_elements():
    sass = sass_of(tvm_tirx.explain(planned(shifted_copy, threads=32), "sm_90a"))
    assert set(re.findall(r"LDG\S*", sass)) == {"LDG.E"}


def picking(height, width, dtype):
    @T.prim_func
    def main(X: T.Buffer((4, width), dtype), L: T.Buffer((4,), I32), Y: T.Buffer((4, 2), dtype)):
        for m in T.parallel(4 // height):
            x = tile.load(X, [m * height, 0], (height, width))
            places = tile.load(L, [m * height], (height,))[:, None]
            tile.store(Y, [m * height, 0], tile.take_along_axis(x, places, 1))
            tile.store(Y, [m * height, 1], x[:, L[0]][:, None])

    return main


@mostly_on_the_gpu
@pytest.mark.parametrize(
    "height, width, dtype", [(1, 70_000, F32), (2, 520, BF16), (4, 300, "int8")]
)
def test_one_element_of_a_long_row(machine, height, width, dtype):
    x = (50 * np.random.default_rng(0).standard_normal((4, width))).astype(dtype)
    places, (y,) = np.array([width - 1, 7, width, 0], I32), outputs(((4, 2), dtype))
    x[1, 7] = -0.0
    machine.run(picking(height, width, dtype), [x, places, y], check=True)
    expected = np.stack([np.pad(x, ((0, 0), (0, 1)))[range(4), places], x[:, -1]], 1)
    assert y.tobytes() == expected.tobytes()


def test_such_a_row_stays_out_of_shared_memory():
    assert tvm_tirx.explain(picking(1, 128_256, F32), "sm_90a").cubin


@on_each_machine
def test_negative_extents_give_no_work_item(machine):
    @T.prim_func
    def main(X: T.Buffer((M, N), F32), Y: T.Buffer((M, N), F32)):
        for m in T.parallel(M - 4):
            for n in T.parallel(N - 4):
                tile.store(Y, [m, n], tile.load(X, [m, n], (1, 1)))

    y = np.zeros((2, 2), F32)
    machine.run(main, [np.ones_like(y), y])
    assert not y.any()


def test_nothing_is_divided_ahead_of_an_empty_loop():
    def prefetches(is_divided):
        @T.prim_func
        def main(X: T.Buffer((M, 512), F32), Y: T.Buffer((M, 512), F32), count: T.int32):
            for m in T.parallel(M):
                for _ in range(count):
                    x = tile.load(X, [m // (count if is_divided else 2), 0], (512,))
                    tile.store(Y, [m, 0], x, reduce="add")

        return "prefetch" in tvm_tirx.explain(main, "sm_90a").ptx

    assert prefetches(False) and not prefetches(True)


def test_a_transpose_stays_in_one_cta():
    @T.prim_func
    def main(X: T.Buffer((256, 128), BF16), Y: T.Buffer((128, 256), BF16)):
        for m in T.parallel(2):
            tile.store(Y, [0, m * 128], tile.load(X, [m * 128, 0], (128, 128)).T)

    assert tvm_tirx.explain(main, "sm_90a").plan.split_k == 1


@on_each_machine
@pytest.mark.parametrize("dtype, channels", [("int16", 32), ("int8", 48), (I32, 8), ("int16", 6)])
def test_a_tile_of_short_rows_is_turned(machine, dtype, channels):
    x = te.placeholder((3, channels, 200), dtype)
    func = te.create_prim_func([x, te.compute((3, 200, channels), lambda b, i, c: x[b, c, i])])
    given = np.random.default_rng(0).integers(-100, 100, (3, channels, 200)).astype(dtype)
    machine.run(func, [given, *(results := outputs(((3, 200, channels), dtype)))], True)
    assert (results[0] == given.swapaxes(1, 2)).all()


def test_a_turned_tile_is_read_in_vectors():
    x = te.placeholder((64, 32, 1444), BF16)
    func = te.create_prim_func([x, te.compute((64, 1444, 32), lambda b, i, c: x[b, c, i])])
    assert set(re.findall(r"LDS\S*", sass_of(tvm_tirx.explain(func, "sm_90a")))) == {"LDS.128"}


def test_only_tma_takes_a_maximum_in_16_bits():
    @T.prim_func
    def main(X: T.Buffer((256, 64), BF16), Y: T.Buffer((64, 64), BF16)):
        for m in T.parallel(4):
            tile.descriptor(Y, (64, 64)).atomic_max([0, 0], tile.load(X, [m * 64, 0], (64, 64)))

    assert "cp.reduce.async.bulk" in tvm_tirx.explain(main, "sm_90a").ptx


def drawn_tiles(seed):
    """A tile, a tensor that ends within a tile, a dtype and a plan."""
    draw = random.Random(seed)
    height, width = (draw.choice([2, 4, 6, 16, 24, 64, 70, 128, 520, 1024]) for _ in "hw")
    height = max(min(height, 4096 // width), 2)
    threads = draw.choice([n for n in (2, 8, 32, 64, 128, 256) if 32 * n >= height * width])
    plan = {"threads": threads, "split_k": draw.choice([1, 1, 2]) if threads >= 32 else 1}
    shape = 3 * height - draw.randrange(height), width - draw.choice([0, 0, 1, width // 4])
    return (height, width), shape, draw.choice(["int8", "int16", I32, "int64"]), plan


def rearranging(size, shape, dtype):
    (height, width), rows = size, 3 * size[0]

    @T.prim_func
    def main(
        X: T.Buffer(shape, dtype),
        sums: T.Buffer((rows,), "int64"),
        least: T.Buffer((3, width), dtype),
        turned: T.Buffer(shape[::-1], dtype),
        halves: T.Buffer((rows, width // 2), "int64"),
        chosen: T.Buffer(shape, dtype),
        total: T.Buffer(size, "float32"),
    ):
        for m in T.parallel(3):
            x = tile.load(X, [m * height, 0], size)
            y = x.astype("int64") + tile.arange(width)
            tile.store(sums, [m * height], tile.sum(y, 1))
            tile.store(least, [m, 0], tile.min(x, 0))
            tile.store(turned, [0, m * height], x.T)
            pairs = y[:, 1::2] * y[:, width // 2 :] - y[::-1, ::2]
            tile.store(halves, [m * height, 0], pairs + tile.max(y, 0)[: width // 2])
            tile.store(chosen, [m * height, 0], x[:, ::-1], mask=x > -90)
            tile.store(total, [0, 0], x.astype("float32"), reduce="add")

    return main


def check_rearranging(machine, seed):
    (height, width), shape, dtype, plan = size, *_ = drawn_tiles(seed)
    x = np.random.default_rng(seed).integers(-100, 100, shape).astype(dtype)
    forms = (3 * height, "int64"), ((3, width), dtype), (shape[::-1], dtype)
    results = outputs(*forms, ((3 * height, width // 2), "int64"), (shape, dtype))
    total = np.ones(size, "float32")
    machine.run(planned(rearranging(size, shape, dtype), **plan), [x, *results, total], check=True)
    tiles = np.zeros((3 * height, width), "int64")
    tiles[: shape[0], : shape[1]] = x
    flipped, tiles = tiles[: shape[0], ::-1][:, : shape[1]], tiles.reshape(3, *size)
    y = tiles + np.arange(width)
    pairs = y[..., 1::2] * y[..., width // 2 :] - y[:, ::-1, ::2] + y.max(1)[:, None, : width // 2]
    expected = y.sum(2), tiles.min(1), x.T, pairs, np.where(x > -90, flipped, 111)
    for result, exact in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, exact.reshape(result.shape))
        assert_guards_intact(result)
    np.testing.assert_array_equal(total, 1 + tiles.sum(0))


def combining(size, shape, dtype, axis, reverse):
    """A scan that composes the maps `t -> a t + b`, which do not commute, and a joint reduction."""
    kept = tuple(1 if at == axis else extent for at, extent in enumerate(size))

    @T.prim_func
    def main(
        X: T.Buffer(shape, dtype),
        scanned: T.Buffer((3, *size), I32),
        best: T.Buffer((3, *kept), I32),
    ):
        for m in T.parallel(3):
            b = tile.load(X, [m * size[0], 0], size).astype(I32)
            a = b % 2 * 2 - 1
            tile.store(scanned, [m, 0, 0], tile.associative_scan((a, b), axis, compose, reverse)[1])
            tile.store(best, [m, 0, 0], tile.reduce((b - 200, a), axis, highest, keep_dims=True)[1])

    return main


def compose(a, b, later_a, later_b):
    return a * later_a, b * later_a + later_b


def highest(key, total, other_key, other_total):
    """The greatest key, and the sum of the values that have it."""
    top = tile.maximum(key, other_key)
    return top, tile.where(key == top, total, 0) + tile.where(other_key == top, other_total, 0)


def check_combining(machine, seed):
    size, shape, dtype, plan = drawn_tiles(seed)
    axis, reverse = seed % 2, seed // 2 % 2 == 1
    x = np.random.default_rng(seed).integers(-9, 9, shape).astype(dtype)
    b = np.zeros((3 * size[0], size[1]), "int64")
    b[: shape[0], : shape[1]] = x
    a = (b := b.reshape(3, *size)) % 2 * 2 - 1
    tops = (a * (b == b.max(1 + axis, keepdims=True))).sum(1 + axis, keepdims=True)
    scanned, best = outputs((b.shape, I32), (tops.shape, I32))
    func = combining(size, shape, dtype, axis, reverse)
    machine.run(planned(func, **plan), [x, scanned, best], check=True)
    np.testing.assert_array_equal(best, tops)
    running = 0
    for step in range(size[axis])[:: -1 if reverse else 1]:
        running = running * a.take(step, 1 + axis) + b.take(step, 1 + axis)
        np.testing.assert_array_equal(scanned.take(step, 1 + axis), running)


each_check = pytest.mark.parametrize("check", [check_rearranging, check_combining])


@each_check
def test_a_drawn_layout_in_the_simulator(check):
    check(SIMULATOR, 3)


@each_check
@mostly_on_the_gpu
@pytest.mark.parametrize("seed", range(4, 28))
def test_drawn_layouts(machine, check, seed):
    check(machine, seed)


@pytest.mark.parametrize("arch, columns", [("sm_90a", 4096), ("sm_100a", 32768), ("sm_90a", 64)])
def test_rows_go_straight_to_registers(arch, columns):
    report = tvm_tirx.explain(softmax(M, columns, 1, columns), arch)
    assert_lean(report)
    assert set(re.findall(r"(?:LDG|STG|UTMA)\S*", sass_of(report))) == {"LDG.E.128", "STG.E.128"}


def test_an_asserted_multiple_needs_no_spare():
    def copy(unit):
        @T.prim_func
        def main(X: T.Buffer((M, N), BF16), Y: T.Buffer((M, N), BF16)):
            assert N % unit == 0, "a multiple"
            for m in T.parallel(M):
                tile.store(Y, [m, 0], tile.load(X, [m, 0], (1, 512)))

        return main

    assert [len(tvm_tirx.explain(copy(unit), "sm_90a").plans) for unit in (4, 8)] == [2, 1]


@pytest.mark.parametrize(
    "width, plan, reason",
    [
        (2**24, {}, "2048 values of .* the limit is 256"),
        (64, {"threads": 4, "items": 2}, "threads x items is 8"),
        (64, {"threads": 32, "consumers": 2}, "has consumers=1, not 2"),
        (64, {"threads": 48}, "threads must be one of"),
    ],
)
def test_an_illegal_plan_is_refused(width, plan, reason):
    with pytest.raises(ScheduleError, match=reason):
        tvm_tirx.lower(planned(softmax(M, width, 1, width), **plan), "sm_90a")


@pytest.mark.parametrize(
    "machine, rows", [(SIMULATOR, 16), pytest.param(GPU, 2**16, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("height, threads", [(1, 32), (16, 0)], ids=["blocked", "fragments"])
def test_a_shared_divisor_gives_exact_quotients(machine, rows, height, threads):
    @T.prim_func
    def main(A: T.Buffer((M, 256), F32), B: T.Buffer((M, 1), F32), Y: T.Buffer((M, 256), F32)):
        for m in T.parallel(M // height):
            a = tile.load(A, [m * height, 0], (height, 256))
            tile.store(Y, [m * height, 0], a / tile.load(B, [m * height, 0], (height, 1)))

    rng = np.random.default_rng(0)
    a = (rng.standard_normal((rows, 256)) * 2.0 ** rng.integers(-70, 70, (rows, 1))).astype(F32)
    b = (rng.uniform(-0.2, 1, (rows, 1)) * 2.0 ** rng.integers(-44, 44, (rows, 1))).astype(F32)
    a[::3, ::37] = rng.choice([0.0, -0.0, np.inf, 1e-42, 3e38, 1e-30], a[::3, ::37].shape)
    b[:4, 0] = 0, np.inf, np.nextafter(np.float32(2), 0), 1e-40
    (y,) = outputs((a.shape, F32))
    machine.run(planned(main, threads=threads), [a, b, y])
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(y, a / b)
        np.testing.assert_array_equal(np.signbit(y[y == 0]), np.signbit((a / b)[y == 0]))
