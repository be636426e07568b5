"""Work items that read what they have stored. Small integers make all exact."""

import numpy as np
import pytest
from machines import CPU, ON_GPU, SIMULATOR
from tvm.script import tirx as T

import tvm_tirx
from tvm_tirx import ScheduleError, tile

F16, F32 = "float16", "float32"


def transposed_back(items):
    """Each iteration reads what other warps stored in the one before."""

    @T.prim_func
    def main(X: T.Buffer((items, 64, 64), F32)):
        for i in T.parallel(items):
            for n in range(3):
                tile.store(X, [i, 0, 0], tile.load(X, [i, 0, 0], (64, 64)).T * 2 + n)

    return main, lambda x: [8 * x.swapaxes(1, 2) + 4]


def operand_stored(items):
    """A dot's operand is what the work item has just stored."""

    @T.prim_func
    def main(X: T.Buffer((items, 128, 64), F16), B: T.Buffer((64, 64), F16)):
        for i in T.parallel(items):
            b = tile.load(B, [0, 0], (64, 64))
            for _ in range(2):
                tile.store(X, [i, 0, 0], tile.dot(tile.load(X, [i, 0, 0], (128, 64)), b) / 4)

    def reference(x, b):
        return [(x @ b / 4 @ b / 4).astype(F16), b]

    return main, reference


def one_block_behind(items):
    """A recurrence through memory, with a read of single elements and a reducing store."""

    @T.prim_func
    def main(X: T.Buffer((items, 64, 128), F32)):
        for i in T.parallel(items):
            for n in range(32, 128, 32):
                before = tile.load(X, [i, 0, n - 32], (64, 32))
                tile.store(X, [i, 0, n], before + X[i, 63, n - 1], reduce="add")

    def reference(x):
        for n in range(32, 128, 32):
            x[..., n : n + 32] += x[..., n - 32 : n] + x[:, 63:, n - 1 : n]
        return [x]

    return main, reference


def through_a_view(items):
    @T.prim_func
    def main(X: T.Buffer((items, 64, 64), F32), Y: T.Buffer((items, 64, 64), F32)):
        flat = T.decl_buffer((items, 4096), F32, data=Y.data)
        for i in T.parallel(items):
            tile.store(flat, [i, 4032], tile.zeros((64,)))
            tile.store(X, [i, 0, 0], tile.load(Y, [i, 0, 0], (64, 64)))

    return main, lambda x, y: [y * (np.arange(64) < 63)[:, None]] * 2


def block_by_block(items):
    """No block is read after it is stored."""

    @T.prim_func
    def main(X: T.Buffer((items, 128, 256), F16), B: T.Buffer((64, 64), F16)):
        for i in T.parallel(items):
            for n in range(0, 256, 64):
                x = tile.load(X, [i, 0, n], (128, 64))
                tile.store(X, [i, 0, n], tile.dot(x, tile.load(B, [0, 0], (64, 64))))

    return main, lambda x, b: [(x.reshape(-1, 64) @ b).reshape(x.shape), b]


CASES = transposed_back, operand_stored, one_block_behind, through_a_view, block_by_block


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("machine", [CPU, SIMULATOR, ON_GPU], ids=["llvm", "sim", "gpu"])
def test_a_work_item_reads_what_it_has_stored(machine, case):
    func, reference = case(5 if machine in (CPU, SIMULATOR) else 1000)
    rng = np.random.default_rng(0)
    args = [rng.integers(-2, 3, list(map(int, x.shape))).astype(str(x.dtype)) for x in func.params]
    expected = reference(*(x.astype("float64") for x in args))
    machine.run(func, args, check=True)
    for actual, exact in zip(args, expected, strict=True):
        np.testing.assert_array_equal(actual, exact)


def test_copies_that_are_apart_stay_with_tma():
    def tensor_maps(case):
        return tvm_tirx.explain(case(5)[0], "sm_90a").cuda.count("CUtensorMap X_map")

    assert tensor_maps(block_by_block) > tensor_maps(operand_stored) == 0


def test_a_read_through_a_map_of_the_kernel_is_refused_at_the_store():
    @T.prim_func
    def main(X: T.Buffer((128, 64), F16)):
        for n in range(2):
            x = tile.make_tensor_descriptor(X.ptr_to([32 * n, 0]), [96, 64], [64, 1], [32, 64])
            x.store([32 - 32 * n, 0], x.load([32 * n, 0]) + 1)

    with pytest.raises(ScheduleError, match=r"in_place\.py:\d+: .* may be read after this store"):
        tvm_tirx.lower(main, "sm_90a")


def test_llvm_refuses_work_items_that_would_race_on_a_gpu():
    @T.prim_func
    def main(X: T.Buffer((256, 64), F32)):
        for m in T.parallel(4):
            tile.store(X, [m * 64, 0], tile.load(X, [192 - m * 64, 0], (64, 64)))

    with pytest.raises(ValueError, match="may read a part of X that another one stores"):
        CPU.run(main, [np.zeros((256, 64), F32)])
