"""Loops run as Python would run them."""

import re

import numpy as np
import pytest
import tvm_ffi
from graph_kernels import GRAPH_KERNELS
from machines import CPU, GPU, ON_GPU, ON_GPU_BY_FALLBACK, SIMULATOR, Gpu, build_by_fallback, poison
from serial_threads import THREADS
from tvm import te, tirx, topi
from tvm.script import tirx as T

from tvm_tirx import explain, lower, tile
from tvm_tirx.backend.cuda import nvrtc
from tvm_tirx.errors import Unsupported
from tvm_tirx.ir import collect, proves
from tvm_tirx.problem import recognise

M, N = (tirx.Var(name, "int32") for name in "MN")
for_loops = pytest.mark.parametrize(
    "machine",
    [CPU, THREADS, GRAPH_KERNELS, ON_GPU, ON_GPU_BY_FALLBACK],
    ids=["llvm", "threads", "graph", None, None],
)
for_tiles = pytest.mark.parametrize("machine", [CPU, SIMULATOR, ON_GPU], ids=["llvm", "sim", None])


def random(*shape, dtype="float32"):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


def finish(machine):
    """Raises a kernel's fault, which would not show if all its tensors were empty."""
    if isinstance(machine, Gpu):
        import torch

        torch.cuda.synchronize()


@for_tiles
def test_a_stepped_tile_loop_with_a_symbolic_end(machine):
    @T.prim_func
    def main(A: T.Buffer((M, N), "float16"), Y: T.Buffer((300, 128), "float32")):
        for m in T.parallel(T.ceildiv(M, 128)):
            total = tile.zeros((128, 128), "float32")
            for k in range(16, N, 64):
                total += tile.load(A, [m * 128, k], (128, 128)).astype("float32")
            tile.store(Y, [m * 128, 0], total)

    poison(y := np.empty((300, 128), "float32"))
    machine.run(main, [a := random(300, 208, dtype="float16"), y])
    padded = np.pad(a, [(0, 0), (0, 128)])
    np.testing.assert_array_equal(y, sum(padded[:, k : k + 128] for k in range(16, 208, 64)))


@for_tiles
def test_a_stepped_tile_loop_inside_one_whose_end_is_loaded(machine):
    @T.prim_func
    def main(
        X: T.Buffer((64, 256), "float32"),
        L: T.Buffer((1,), "int32"),
        Y: T.Buffer((64, 64), "float32"),
    ):
        total = tile.zeros((64, 64), "float32")
        for _ in range(L[0]):
            for k in range(0, 256, 64):
                total += tile.load(X, [0, k], (64, 64))
        tile.store(Y, [0, 0], total)

    poison(y := np.empty((64, 64), "float32"))
    machine.run(main, [x := random(64, 256), np.array([3], "int32"), y])
    np.testing.assert_array_equal(y, 3 * x.reshape(64, 4, 64).sum(1))


def padded_rows(sums):
    return topi.nn.pad(sums, [2], [1], 9.0)


@for_loops
@pytest.mark.parametrize(
    ("after", "expect"),
    [
        (lambda s: topi.sum(s, 1) + 1.0, lambda s: s[:, 0] + 1),
        (
            lambda s: padded_rows(topi.squeeze(s)),
            lambda s: np.pad(s[:, 0], (2, 1), constant_values=9),
        ),
        (lambda s: te.compute((1,), lambda i: s[5, i] * 2.0), lambda s: s[5] * 2),
    ],
    ids=["sum_of_one_term", "padded", "one_row"],
)
def test_what_follows_a_sum(machine, after, expect):
    tensor, x = te.placeholder((64, 1, 200), "float32"), random(64, 1, 200)
    poison(y := expect(x.sum(2)).copy())
    machine.run(te.create_prim_func([tensor, after(topi.sum(tensor, 2))]), [x, y])
    np.testing.assert_array_equal(y, expect(x.sum(2)))


@for_loops
def test_the_start_of_an_empty_loop(machine):
    @T.prim_func
    def main(
        A: T.Buffer((2, N), "float32"), L: T.Buffer((2,), "int32"), Y: T.Buffer((2, 2), "float32")
    ):
        for i in range(2):
            for k in range(L[i]):
                if k == 0:
                    Y[0, i] = A[i, 0]
                Y[0, i] = T.max(Y[0, i], A[i, k])
        for i, k in T.grid(2, N - 9):
            if k == 0:
                Y[1, i] = 0.0
            Y[1, i] += A[i, k]

    machine.run(
        main, [a := random(2, 9), np.array([0, 3], "int32"), y := np.full((2, 2), -77, "f4")]
    )
    assert y.tolist() == [[-77, a[1, :3].max()], [-77, -77]]


@for_loops
def test_a_range_is_read_once(machine):
    @T.prim_func
    def main(P: T.Buffer((4,), "int32")):
        for r in range(4):
            for i in range(P[r], 20):
                P[r] = i + 1

    machine.run(main, [starts := np.array([2, 19, 25, -3], "int32")])
    assert starts.tolist() == [20, 20, 25, 20]


@for_loops
@pytest.mark.parametrize(
    "place",
    [
        lambda i, stride: i * stride,
        lambda i, _: i % 2 % 4 + i,
        lambda i, _: (i % 4 + 2) // 4,
        lambda i, _: (2999 - i) // 2 % 8,
    ],
    ids=["no_stride", "sum_of_remainders", "carry", "backwards"],
)
def test_writes_that_collide(machine, place):
    @T.prim_func
    def main(A: T.Buffer((3000,), "int32"), Y: T.Buffer((3001,), "int32"), stride: T.int32):
        for i in range(3000):
            Y[place(i, stride)] = Y[place(i, stride)] * 3 + A[i]

    a, expected = random(3000, dtype="int32"), [0] * 3001
    for i, term in enumerate(a.tolist()):
        expected[place(i, 0)] = (expected[place(i, 0)] * 3 + term) % 2**32
    machine.run(main, [a, y := np.zeros(3001, "int32"), 0])
    assert y.view("uint32").tolist() == expected


@for_loops
@pytest.mark.parametrize("bounds", [(7, -1, -2), (1, 8, 3), (3, 3, -1), (0, 5, -1), (5, 0, 1)])
def test_steps_that_are_negative_or_given_at_run_time(machine, bounds):
    start, stop, step = bounds

    @T.prim_func
    def main(Y: T.Buffer((2,), "int32"), first: T.int32, last: T.int32, stride: T.int32):
        for t in range(start, stop, step):
            Y[0] = Y[0] * 10 + t
        for t in range(first, last, stride):
            Y[1] = Y[1] * 10 + t

    machine.run(main, [y := np.zeros(2, "int32"), *bounds])
    assert y.tolist() == [int("".join(map(str, [0, *range(*bounds)])))] * 2


@for_loops
def test_the_right_side_of_and_is_read_only_if_needed(machine):
    @T.prim_func
    def main(A: T.Buffer((4,), "int32"), L: T.Buffer((3,), "int64"), Y: T.Buffer((3,), "int32")):
        for i in range(3):
            Y[i] = T.int32(L[i] < 4 and A[L[i]] > 0)

    places, y = np.array([1, 2**44, 2], "int64"), np.full(3, 7, "int32")
    machine.run(main, [np.array([0, 5, -5, 0], "int32"), places, y])
    assert y.tolist() == [1, 0, 0]


@for_loops
def test_break_and_continue_and_a_buffer_that_grows(machine):
    @T.prim_func
    def main(X: T.Buffer((8, 100), "int32"), Y: T.Buffer((8,), "int32")):
        for i in range(8):
            kept = T.alloc_buffer((i + 1,), "int32")
            kept[i] = 0
            for k in range(100):
                if X[i, k] == 3:
                    break
                if X[i, k] < 0:
                    continue
                kept[i] += X[i, k]
            Y[i] = kept[i]

    machine.run(main, [x := random(8, 100, dtype="int32"), y := np.full(8, 111, "int32")])
    assert y.tolist() == [row[: row.tolist().index(3)].clip(0).sum() for row in x]


def shifted(offset):
    @T.prim_func
    def main(A: T.Buffer((N,), "float32"), B: T.Buffer((N,), "float32")):
        for i in range(offset, N):
            B[i] = A[i - offset] + 1.0

    return main


@pytest.mark.parametrize("machine", [CPU, ON_GPU], ids=["llvm", None])
def test_an_output_may_be_an_input_only_element_for_element(machine):
    import torch

    x = torch.zeros(1001, device="cuda" if machine is GPU else "cpu")
    elementwise, scan = machine.build(shifted(0)), machine.build(shifted(1))
    for kernel, arguments in ((scan, (x, x)), (elementwise, (x[:-1], x[1:]))):
        with pytest.raises(ValueError, match="The output B overlaps the operand A"):
            kernel(*arguments)
    elementwise(x, x)
    tensor = te.placeholder(x.shape)
    machine.build(te.create_prim_func([tensor, topi.abs(tensor * 2.0 - 5.0)]))(x, x)
    assert (x == 3).all()


NAMES = "max new uint threadIdx half NULL expf __global__ this INFINITY é".split()  # noqa: SIM905


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("machine", [None, ON_GPU], ids=["assembled", None])
def test_any_identifier_names_a_scalar_a_size_or_a_tensor(machine, name):
    size = tirx.Var(name, "int32")

    @T.prim_func
    def main(X: T.Buffer((size,), "float16"), scale: T.float32):
        for i in range(size):
            X[i] = T.float16(T.max(T.exp(T.float32(X[i])) * scale, 3.0))

    renamed = {param: tirx.Var(name, param.ty) for param in main.params}
    main = tvm_ffi.structural_map(main, (tirx.Var, lambda var: renamed.get(var, var)))
    if machine:
        machine.run(main, [x := np.array([0, -9], "float16"), 5.0])
        assert x.tolist() == [5, 3]
    else:
        [module] = tirx.build(main, {"kind": "cuda", "arch": "sm_90a"}, "tvm_tirx").imports
        assert nvrtc.compile_cuda(module.inspect_source()).cubin


@for_loops
def test_a_scalar_keeps_what_an_inner_loop_leaves_in_it(machine):
    @T.prim_func
    def main(X: T.Buffer((8, 5), "float32"), Y: T.Buffer((8,), "float32")):
        last: T.float32 = 0.0
        for i in range(8):
            last = 9.0
            for j in range(5):
                last = X[i, j]
            Y[i] = last

    machine.run(main, [x := random(8, 5), y := np.full(8, np.nan, "float32")])
    np.testing.assert_array_equal(y, x[:, -1])


@for_loops
def test_a_view_that_overlaps_itself(machine):
    @T.prim_func
    def main(Y: T.Buffer((7,), "int32")):
        V = T.decl_buffer((4, 4), "int32", data=Y.data, strides=(1, 1))
        for i, j in T.grid(4, 4):
            V[i, j] = i

    machine.run(main, [y := np.full(7, 111, "int32")])
    assert y.tolist() == [0, 1, 2, 3, 3, 3, 3]


@for_loops
def test_a_guarded_sum_touches_nothing_where_its_guard_fails(machine):
    @T.prim_func
    def main(
        X: T.Buffer((4, 100), "float32"), L: T.Buffer((4,), "int64"), Y: T.Buffer((4, 3), "float32")
    ):
        for i, j in T.grid(4, 100):
            if L[i] < 3:
                Y[i, L[i]] += X[i, j]

    x, y, expected = random(4, 100), np.zeros((4, 3), "float32"), np.zeros((4, 3))
    machine.run(main, [x, np.array([2, 2**44, 0, 2**44], "int64"), y])
    expected[[0, 2], [2, 0]] = x[::2].sum(1)
    np.testing.assert_array_equal(y, expected)


@for_loops
@pytest.mark.parametrize("length", [0, 130])
@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_a_total_whose_place_exists_only_if_its_loop_runs(machine, dtype, length):
    @T.prim_func
    def main(
        X: T.Buffer((33, N), dtype),
        Y: T.Buffer((N, 33), dtype),
        Z: T.Buffer((33, 33, N), "float64"),
    ):
        for k, i in T.grid(N, 33):
            Y[(i + 5) % N, i] += X[i, k]
        for i, j, k in T.grid(33, 33, N):
            Z[i, j, 140 % N] += T.float64(X[i, k]) * T.float64(X[j, k])

    x = random(33, length, dtype=dtype)
    y, z = np.ones((length, 33), dtype), np.ones((33, 33, length))
    machine.run(main, [x, y, z])
    finish(machine)
    expected = np.ones_like(y), np.ones_like(z)
    if length:
        expected[0][range(5, 38), range(33)] += x.sum(1)
        expected[1][:, :, 10] += x @ x.T
    np.testing.assert_array_equal(y, expected[0])
    np.testing.assert_array_equal(z, expected[1])


@T.prim_func
def into_the_last(X: T.Buffer((64, N), "float16"), Y: T.Buffer((N, 64, 64), "float32")):
    for i, j, k in T.grid(64, 64, N):
        Y[N - 1, i, j] += T.float32(X[i, k]) * T.float32(X[j, k])


@T.prim_func
def scaled_by_the_first(X: T.Buffer((64, N), "float16"), Y: T.Buffer((1, 64, 64), "float32")):
    for i, j, k in T.grid(64, 64, N):
        Y[0, i, j] += T.float32(X[i, k]) * T.float32(X[j, k]) * T.float32(X[0, 0])


@pytest.mark.parametrize("machine", [None, ON_GPU], ids=["planned", None])
@pytest.mark.parametrize("func", [into_the_last, scaled_by_the_first], ids=["output", "scale"])
def test_an_empty_product_reaches_no_element_of_an_empty_tensor(machine, func):
    with pytest.raises(Unsupported, match="has no element if the sum has no term"):
        recognise(func)
    assert explain(func, "sm_90a").cubin
    if machine:
        y = np.ones((int(func is scaled_by_the_first), 64, 64), "float32")
        machine.run(func, [np.empty((64, 0), "float16"), y])
        finish(machine)
        assert (y == 1).all()


@for_loops
@pytest.mark.parametrize("length", [0, 100])
def test_a_total_whose_place_is_loaded_only_if_needed(machine, length):
    @T.prim_func
    def main(
        X: T.Buffer((32, N), "float64"),
        L: T.Buffer((32,), "int64"),
        Y: T.Buffer((32, 32, 3), "float64"),
    ):
        for i, k in T.grid(32, N):
            Y[i, 0, L[L[i]]] += X[i, k]
        for i, j, k in T.grid(32, 32, N):
            Y[i, j, L[L[i]]] += X[i, k] * X[j, k]

    x, y = random(32, length, dtype="float64"), np.ones((32, 32, 3))
    expected = y.copy()
    expected[:, 0, 2] += x.sum(1)
    expected[:, :, 2] += x @ x.T
    machine.run(main, [x, np.full(32, 2 if length else 2**44, "int64"), y])
    np.testing.assert_array_equal(y, expected)


@T.prim_func
def dividing(
    X: T.Buffer((N,), "float16"), Y: T.Buffer((8, 8), "float16"), Z: T.Buffer((N,), "float16")
):
    for i in range(N):
        for j in range(8 // N):
            Y[i, j] = X[i]
    for i in range(N):
        for j in range(8 // N):
            kept = T.alloc_buffer((j + 1,), "float16")
            kept[j] = Y[i, j]
            Y[i, j] += kept[j]
    for i in range(N):
        Z[7 % N] += X[i]


@for_loops
@pytest.mark.parametrize("length", [0, 3])
def test_a_bound_and_a_shape_that_exist_only_if_their_loop_runs(machine, length):
    x, y = np.arange(1, 1 + length, dtype="float16"), np.zeros((8, 8), "float16")
    expected = y.copy()
    expected[:length, :2] = 2 * x[:, None]
    machine.run(dividing, [x, y, z := np.zeros_like(x)])
    np.testing.assert_array_equal(y, expected)
    assert z.tolist() == [0, 6, 0][:length]


def test_a_launcher_of_ours_does_not_divide_by_a_size_that_may_be_zero():
    first = lower(dividing, "sm_90a")["dividing_from_nest_0"]
    divisions = collect(first.body, (tirx.FloorDiv, tirx.FloorMod))
    by_size = [x.b for x in divisions if not isinstance(x.b, tirx.IntImm)]
    assert by_size and all(proves(divisor > 0) for divisor in by_size)


def test_nvvm_sees_no_remainder_by_a_size_that_may_be_zero():
    source = build_by_fallback(dividing, "sm_90a").imports[0].inspect_source()
    guarded = re.findall(r"if \(N_ == 0\) {[^}]*} else {[^}]*7 % N_", source)
    assert len(guarded) == source.count("7 % N_") > 0


@for_loops
def test_a_guarded_division_is_made_only_if_needed(machine):
    @T.prim_func
    def main(Y: T.Buffer((4,), "int32"), s: T.int32):
        for i in range(4):
            Y[i] = 0
            if s != 0 and (i + 5) % s == 0:
                Y[i] = 1
            Y[T.Select(s > 0, i // s, i)] += 3

    machine.run(main, [y := np.full(4, 111, "int32"), 0])
    assert y.tolist() == [3] * 4


@for_loops
def test_a_sum_in_16_bits_keeps_the_roundings_of_its_terms(machine):
    tensor, large = te.placeholder((40,), "float16"), tirx.const(1536, "float16")
    rounded = topi.subtract(topi.add(tensor, large), large)
    x, y = (random(40) + 0.4).astype("float16"), np.full(1, np.nan, "float16")
    machine.run(te.create_prim_func([tensor, topi.sum(rounded, 0, keepdims=True)]), [x, y])
    assert y[0] == random(40).sum()


@for_loops
@pytest.mark.parametrize("length", [0, 100])
def test_a_block_with_a_predicate_starts_its_sum(machine, length):
    @T.prim_func(s_tir=True)
    def main(X: T.Buffer((10, N), "float32"), Y: T.Buffer((10,), "float32")):
        for a, c, b, d in T.grid(3, T.ceildiv(N - 3, 8), 4, 8):
            with T.sblock("sum"):
                i = T.axis.spatial(10, a * 4 + b)
                k = T.axis.reduce(N - 3, c * 8 + d)
                T.where(a * 4 + b < 10 and c * 8 + d < N - 3)
                with T.init():
                    Y[i] = 0.0
                Y[i] += X[i, k]

    machine.run(main, [x := random(10, length + 3), y := np.full(10, np.nan, "float32")])
    np.testing.assert_array_equal(y, x[:, :length].sum(1))


@for_loops
def test_a_scalar_that_counts_wraps(machine):
    @T.prim_func
    def main(Y: T.Buffer((100,), "int32")):
        count: T.int32 = 2147483600
        for i in range(100):
            count += 1
            Y[i] = T.int32(count + 1 < count)

    machine.run(main, [y := np.full(100, 111, "int32")])
    assert y.tolist() == [i == 46 for i in range(100)]


@for_loops
def test_a_divisor_that_is_zero_where_the_compiler_can_tell(machine):
    @T.prim_func
    def main(Y: T.Buffer((1,), "int32"), Z: T.Buffer((8, 8), "int32"), step: T.int32):
        for i in range(1):
            Y[i] = (i + i + 5) % (i + i)
        for i in range(8):
            for j in range(0, 7, step):
                Z[i, j] = T.if_then_else(step < 0, j, i)

    y, z = np.full(1, 9, "int32"), np.full((8, 8), 9, "int32")
    machine.run(main, [y, z, 2])
    assert y[0] == 0
    np.testing.assert_array_equal(z, [[i, 9] * 4 for i in range(8)])


@for_loops
def test_a_16_bit_sum_of_unsigned_differences(machine):
    @T.prim_func
    def main(X: T.Buffer((8,), "uint8"), Y: T.Buffer((1,), "float16")):
        for k in range(8):
            Y[0] += T.Cast("float16", X[k] - T.uint8(3))

    machine.run(main, [x := np.arange(8, dtype="uint8"), y := np.zeros(1, "float16")])
    assert y[0] == (x - np.uint8(3)).sum()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_arithmetic_on_sizes_is_left_to_the_kernels(dtype):
    @T.prim_func
    def main(Y: T.Buffer((M,), "float32")):
        scale: T.let = T.Cast(dtype, M) * T.Cast(dtype, M)
        for i in range(M):
            Y[i] = T.Cast("float32", scale) + T.Cast("float32", scale)
        for i in range(M):
            if T.Cast(dtype, i) > T.Cast(dtype, M):
                break

    poison(y := np.empty(101, "float32"))
    THREADS.run(main, [y])
    np.testing.assert_array_equal(y, 2 * float(np.array(101.0**2).astype(dtype)))
    library = tirx.build(main, {"kind": "cuda", "arch": "sm_90a"}, pipeline="tvm_tirx")
    assert nvrtc.compile_cuda(library.imports[0].inspect_source())


@T.prim_func
def two_totals(
    X: T.Buffer((4, 1140), "float32"), S: T.Buffer((4,), "float32"), Y: T.Buffer((4,), "float32")
):
    T.func_attr({"tirx.noalias": True})
    for i in range(4):
        for j in range(1140):
            S[i] += X[i, j]
        for j in range(1140):
            Y[i] += X[i, j] - S[i]


@for_loops
def test_a_row_reads_the_total_that_one_of_its_threads_stored(machine):
    x, s, y = random(4, 1140), np.ones(4, "float32"), np.ones(4, "float32")
    machine.run(two_totals, [x, s, y])
    np.testing.assert_array_equal(s, 1 + x.sum(1))
    np.testing.assert_array_equal(y, 1 + (x - s[:, None]).sum(1))


def test_no_load_of_such_a_total_may_pass_a_barrier():
    source = build_by_fallback(two_totals, "sm_90a").imports[0].inspect_source()
    assert "__syncthreads" in source
    assert "__restrict__" not in source


def test_a_written_tensor_is_not_read_through_the_read_only_cache():
    @T.prim_func
    def main(
        X: T.Buffer((8,), "float32"), L: T.Buffer((M,), "int32"), Y: T.Buffer((8,), "float32")
    ):
        for i, k in T.grid(8, M):
            Y[i] = T.Select(L[k] > 0, Y[i], X[i]) * T.float32(3)

    @T.prim_func
    def total(X: T.Buffer((8, 9), "float32"), Y: T.Buffer((8,), "float32")):
        for i, k in T.grid(8, 9):
            Y[i] += X[i, k]

    def ptx(func):
        library = build_by_fallback(func, "sm_90a")
        return nvrtc.compile_cuda(library.imports[0].inspect_source()).ptx

    assert "ld.global.nc" not in ptx(main)
    assert "ld.global.nc" in ptx(total)


@T.prim_func
def descending(X: T.Buffer((3, 17), "int32"), Y: T.Buffer((6,), "int32")):
    for i, j, k in T.grid(2, 3, 17):
        Y[5 - 3 * i] += X[(j + 1) % 3, k]
        Y[2] = Y[2] ^ k


@for_loops
def test_a_descending_index_meets_a_fixed_one(machine):
    x, expected = random(3, 17, dtype="int32"), np.zeros(6, "int32")
    for i, j, k in np.ndindex(2, 3, 17):
        expected[5 - 3 * i] += x[(j + 1) % 3, k]
        expected[2] ^= k
    machine.run(descending, [x, y := np.zeros(6, "int32")])
    np.testing.assert_array_equal(y, expected)


def test_nvvm_sees_neither_a_descending_index_nor_a_remainder_of_a_loop():
    library = tirx.build(descending, {"kind": "cuda", "arch": "sm_90a"}, pipeline="tvm_tirx")
    source = library.imports[0].inspect_source()
    assert re.search(r"Y\w*\[tvm_tirx_opaque_int32\(\(5 - ", source)
    assert re.search(r"tvm_tirx_opaque_int32\(\(\(j\w* \+ 1\) % 3\)\)", source)
    assert nvrtc.compile_cuda(source).cubin


@T.prim_func
def counting(steps: T.int32):
    total: T.int32 = 0
    squares = T.alloc_buffer((steps,), "int32")
    for i in range(steps):
        squares[i] = i * i
        total += squares[i]
    T.call_packed("test.report", total)


def test_the_host_keeps_its_own_counters_in_its_own_memory():
    reports = []
    tvm_ffi.register_global_func("test.report", reports.append, override=True)
    tirx.build(counting, {"kind": "cuda", "arch": "sm_90a"}, pipeline="tvm_tirx")(5)
    assert reports == [30]


@for_loops
def test_a_loop_that_touches_no_tensor(machine):
    @T.prim_func
    def main(Y: T.Buffer((N,), "int32")):
        for i in range(N):
            unused: T.int32 = i
            unused += i * unused

    machine.run(main, [y := random(5, dtype="int32")])
    np.testing.assert_array_equal(y, random(5, dtype="int32"))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_gpu_function_with_no_kernel_rounds_on_the_host(dtype):
    @T.prim_func
    def main(n: T.int32) -> T.float32:
        total: T.float32 = 0
        for i in range(3):
            half: T.let = T.abs(T.Cast(dtype, n + i))
            if T.Cast("int8", T.Select(half < T.Cast(dtype, 99), half, T.Cast(dtype, 0))) == 7:
                continue
            total += T.Cast("float32", half)
        return total

    built = tirx.build(main, {"kind": "cuda", "arch": "sm_90a"}, pipeline="tvm_tirx")["main"]
    assert built(6) == 6 + 8
    assert built(4097) == np.arange(4097, 4100).astype(dtype).astype("float32").sum()


def test_the_host_and_a_kernel_cannot_share_a_counter():
    @T.prim_func
    def main(Y: T.Buffer((4, 256), "int32")):
        count: T.int32 = 0
        for i in range(4):
            count += i
            T.call_packed("test.report", count)
            for j in range(256):
                Y[i, j] = count

    with pytest.raises(ValueError, match="both the host and a kernel use count"):
        tirx.build(main, {"kind": "cuda", "arch": "sm_90a"}, pipeline="tvm_tirx")


@T.prim_func
def reports_bfloat16(Y: T.Buffer((256,), "float32"), n: T.int32):
    T.call_packed("test.report", T.Cast("float32", T.Cast("bfloat16", n)))
    for i in range(256):
        Y[i] = 1


@T.prim_func
def reports_in_a_loaded_loop(Y: T.Buffer((256,), "int32")):
    for turn in range(Y[0]):
        T.call_packed("test.report", turn)
        for i in range(1, 256):
            Y[i] += 1


@T.prim_func
def returns_an_element(Y: T.Buffer((256,), "float32")) -> T.float32:
    return Y[3]


@pytest.mark.parametrize(
    "func, message",
    [
        (reports_bfloat16, "host would compute in bfloat16"),
        (reports_in_a_loaded_loop, "host would touch Y"),
        (returns_an_element, "a kernel returns nothing"),
    ],
)
def test_work_that_neither_the_host_nor_a_kernel_can_do_is_refused(func, message):
    with pytest.raises(ValueError, match=message):
        tirx.build(func, {"kind": "cuda", "arch": "sm_90a"}, pipeline="tvm_tirx")


def test_the_host_may_pass_on_a_tensor_or_an_address():
    @T.prim_func
    def main(Y: T.Buffer((256,), "bfloat16")):
        for i in range(256):
            Y[i] = T.bfloat16(1)
        shape = T.meta_var(T.tvm_stack_make_shape(256))
        array = T.meta_var(T.tvm_stack_make_array(Y.data, shape, 0, 1, T.bfloat16(0), 0))
        T.call_packed("test.report", array, T.address_of(Y[3]))

    built = tirx.build(main, {"kind": "cuda", "arch": "sm_90a"}, pipeline="tvm_tirx")
    assert "test.report" in built.inspect_source("ll")
