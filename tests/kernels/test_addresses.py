"""Tensors, and places within them, that TMA cannot take as they are."""

import numpy as np
import pytest
from machines import (
    CPU,
    GPU,
    ON_GPU,
    SIMULATOR,
    assert_guards_intact,
    assert_rounded,
    guarded,
    in_fragments,
    mostly_on_the_gpu,
    on_each_machine,
    poison,
    product_of,
)
from programs import arguments, matmul
from tvm.script import tirx as T

import tvm_tirx
from tvm_tirx import tile

everywhere = pytest.mark.parametrize(
    "machine", [pytest.param(CPU, id="cpu"), pytest.param(SIMULATOR, id="sim"), ON_GPU]
)


@on_each_machine
def test_a_base_two_bytes_off(machine):
    func = matmul(136, 72, 88)
    for shifts in [(1, 1, 1)] + [(1, 0, 0), (0, 3, 0), (0, 0, 7)] * (machine is GPU):
        a, b, c = args = list(map(guarded, arguments(func), shifts))
        poison(c)
        machine.run(func, args)
        assert_rounded(c, product_of(a, b), 88)
        assert_guards_intact(c)


@mostly_on_the_gpu
def test_a_misaligned_slice_is_updated_in_place(machine):
    @T.prim_func
    def main(
        A: T.Buffer((3, 40, 16), "float16"),
        B: T.Buffer((24, 16), "float16"),
        C: T.Buffer((3, 40, 24), "float32", strides=(3200, 64, 1)),
    ):
        for n, i, j, k in T.grid(3, 40, 24, 16):
            C[n, i, j] += T.float32(A[n, i, k]) * T.float32(B[j, k])

    a, b, _ = arguments(main)
    whole = np.random.default_rng(0).uniform(-1, 1, (3, 50, 64)).astype("float32")
    expected = whole.astype("float64")
    expected[:, 2:42, 1:25] += product_of(a, b)
    machine.run(main, [a, b, whole[:, 2:42, 1:25]])
    assert_rounded(whole, expected, 16)


@mostly_on_the_gpu
def test_gathers_and_made_maps_take_misaligned_tensors(machine):
    @T.prim_func
    def main(
        X: T.Buffer((96, 64), "float16"),
        rows: T.Buffer((64,), "int32"),
        Y: T.Buffer((64, 64), "float16"),
    ):
        made = tile.make_tensor_descriptor(Y.ptr_to([0, 0]), (64, 64), (64, 1), (64, 64))
        made.store([0, 0], tile.gather(X, tile.load(rows, [0], (64,)), 0, 64))

    x, rows, y = args = [guarded(array, shift=1) for array in arguments(main)]
    rows %= 96
    poison(y)
    machine.run(main, args)
    np.testing.assert_array_equal(y, x[rows])
    assert_guards_intact(y)


@pytest.mark.gpu
def test_a_graph_replays_the_copies_of_misaligned_tensors():
    import torch

    kernel = GPU.build(matmul(256, 256, 256, "float16"))
    a, b, c = torch.zeros(3 * 256**2 + 1, dtype=torch.float16, device="cuda")[1:].view(3, 256, 256)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kernel(a, b, c)
    for _ in range(2):
        a.uniform_(-1, 1), b.uniform_(-1, 1), c.fill_(np.nan)
        graph.replay()
        assert_rounded(c.cpu().numpy(), product_of(a.cpu().numpy(), b.cpu().numpy()), 256)


@T.prim_func
def moved(
    X: T.Buffer((64, 64), "float16"),
    Y: T.Buffer((64, 64), "float16"),
    loaded: T.Buffer((64, 64), "float16"),
    places: T.Buffer((2,), "int64"),
):
    row = T.max(places[0], T.int64(0))
    tile.store(Y, [row, 0], tile.load(X, [0, 0], (64, 64)))
    tile.store(loaded, [0, 0], tile.load(X, [row, 0], (64, 64)) + X[places[1], 0])


@everywhere
def test_a_far_origin_does_not_wrap_round(machine):
    x, y, loaded, _ = arguments(moved)
    poison(y), poison(loaded)
    machine.run(moved, [x, y, loaded, np.array([2**32 + 8, 2**32])])
    assert np.isnan(y).all() and (loaded == 0).all()


@everywhere
def test_a_tile_at_inner_offset_three(machine):
    @T.prim_func
    def main(X: T.Buffer((64, 128), "float16"), Y: T.Buffer((64, 128), "float16"), at: T.int32):
        tile.store(Y, [0, 3], tile.load(X, [0, at], (64, 64))[::-1, 1::2])

    x, y, _ = arguments(main)
    expected = y.copy()
    expected[:, 3:35] = x[::-1, 6:69:2]
    machine.run(main, [x, y, 5])
    np.testing.assert_array_equal(y, expected)


@everywhere
def test_halves_of_one_shared_tile(machine):
    @T.prim_func
    def main(
        A: T.Buffer((128, 128), "float16"),
        B: T.Buffer((128, 128), "float16"),
        C: T.Buffer((128, 128), "float32"),
    ):
        a, b = tile.load(A, [0, 0], (128, 128)), tile.load(B, [0, 0], (128, 128))
        tile.store(C, [0, 0], tile.dot(a, b[:64].T))
        tile.store(C, [0, 64], tile.dot(a, b[64:].T))

    a, b, c = args = arguments(main)
    poison(c)
    machine.run(main, args)
    assert_rounded(c, product_of(a, b), 128)


def chased(depth):
    def chase(table, places):
        for _ in range(depth):
            places = tile.load(table, [places])
        return places

    @T.prim_func
    def main(Next: T.Buffer((50,), "int32"), Y: T.Buffer((64,), "int32")):
        for m in T.parallel(2):
            tile.store(Y, [m * 32], chase(Next, m * 32 + tile.arange(32)))

    return in_fragments(main)


@on_each_machine
def test_gathers_by_gathers(machine):
    table, y = np.random.default_rng(0).integers(0, 60, 50, "int32"), np.full(64, -1, "int32")
    machine.run(chased(6), [table, y])
    places = np.arange(64)
    for _ in range(6):
        places = np.pad(table, (0, 14))[places]
    np.testing.assert_array_equal(y, places)


def test_their_code_grows_with_their_depth_and_no_faster():
    few, many = (len(tvm_tirx.explain(chased(depth), "sm_90a").cuda) for depth in (4, 8))
    assert many < 2 * few
