"""Every kind of TMA copy, on small integers, so that each result is exact."""

import ml_dtypes
import numpy as np
import pytest
import tvm
from binaries import assert_lean, sass_of
from machines import ALL_CHECKERS, GPU, SIMULATOR, on_each_machine, poison
from tvm import ir, sym, tirx
from tvm.script import tirx as T

import tvm_tirx
from tvm_tirx import tile
from tvm_tirx.backend.cuda import op
from tvm_tirx.ir import collect
from tvm_tirx.simulation.arguments import aligned
from tvm_tirx.tile_ir.addressing import row_parts, tma_refusal
from tvm_tirx.tile_ir.ops import Box, Load, Row, Store, new_tile
from tvm_tirx.tile_ir.runs import with_runs


def integers(*shape, dtype=ml_dtypes.bfloat16, seed=0):
    return np.random.default_rng([seed, *shape]).integers(-4, 5, shape).astype(dtype)


def poisoned(*shape, dtype=np.float32):
    poison(array := np.empty(shape, dtype))
    return array


def wide(array):
    return array.astype(np.float32)


def check(machine, func, inputs, outputs, expected, **plan):
    machine.run(func.with_attr("tvm_tirx.plan", plan), [*inputs, *outputs], check=ALL_CHECKERS)
    for actual, wanted in zip(outputs, expected, strict=True):
        np.testing.assert_array_equal(wide(actual), wide(wanted))


def windows(images, offsets, lower, upper, steps):
    """The pixels at one offset within each window, a row each, and then zeros."""
    margin = 8
    padded = np.pad(images, [(0, 0), *[(margin, margin)] * len(offsets), (0, 0)])
    axes = zip(images.shape[1:-1], offsets, lower, upper, steps, strict=True)
    picks = [slice(margin + lo + at, margin + n + up + at, step) for n, at, lo, up, step in axes]
    return np.pad(padded[:, *picks].reshape(-1, images.shape[-1]), [(0, 512), (0, 0)])


@T.prim_func
def convolve(x: T.handle, W: T.Buffer((128, 768), "bfloat16"), Y: T.Buffer((256, 128), "float32")):
    X = T.match_buffer(x, (T.int32(), T.int32(), T.int32(), 128), "bfloat16")
    images = tile.im2col_descriptor(
        X, (128, 128), lower_corner=(-1, -2), upper_corner=(0, -2), element_strides=(2, 1)
    )
    for m in T.parallel(2):
        for n in T.parallel(2):
            total = tile.zeros((128, 64), "float32")
            for k in range(6):
                pixels = images.load(m * 128, 0, [k // 3, k % 3 * 2])
                total += tile.dot(pixels, tile.load(W, [n * 64, k * 128], (64, 128)).T)
            tile.store(Y, [m * 128, n * 64], total)


@on_each_machine
def test_a_cluster_shares_im2col_loads(machine):
    x, w = integers(3, 13, 11, 128), integers(128, 768)
    taps = [windows(x, (r, s), (-1, -2), (0, -2), (2, 1)) for r in (0, 1) for s in (0, 2, 4)]
    expected = wide(np.hstack(taps)[:256]) @ wide(w).T
    pairs = {} if machine.arch == "sm_90a" else {"cta_group": 2}
    check(machine, convolve, [x, w], [poisoned(256, 128)], [expected], cluster_n=2, **pairs)


@T.prim_func
def boxes(
    Line: T.Buffer((600,), "float32"),
    Five: T.Buffer((3, 2, 9, 20, 96), "float16"),
    Tall: T.Buffer((600, 16), "bfloat16"),
    Sound: T.Buffer((3, 30, 32), "bfloat16"),
    Video: T.Buffer((2, 4, 5, 6, 16), "float32"),
    Rounded: T.Buffer((520,), "float32"),
    Picked: T.Buffer((2, 1, 4, 16, 96), "float16"),
    Largest: T.Buffer((600, 16), "bfloat16"),
    Samples: T.Buffer((64, 32), "bfloat16"),
    Voxels: T.Buffer((2, 40, 16), "float32"),
):
    line = tile.descriptor(Line, (512,), round_f32_to_tf32=True, swizzle_bytes=128)
    five = tile.descriptor(Five, (2, 1, 4, 8, 96), element_strides=(1, 1, 2, 3, 1), padding="nan")
    spread = tile.descriptor(Picked, (2, 1, 4, 8, 96), element_strides=(1, 1, 1, 2, 1))
    tall = tile.descriptor(Largest, (320, 16), swizzle_bytes=0)
    sound = tile.im2col_descriptor(Sound, (64, 32), lower_corner=(-3,), upper_corner=(1,))
    video = tile.im2col_descriptor(
        Video,
        (64, 16),
        lower_corner=(0, -1, -2),
        upper_corner=(-1, 0, -1),
        element_strides=(1, 2, 3),
    )
    for _ in T.parallel(1):
        tile.descriptor(Rounded, (512,)).store([4], line.load([100], eviction="first"))
        spread.store([0, 0, 0, 1, 0], five.load([1, 1, -1, 2, 0], cache=256))
        tall.store([290, 0], tile.load(Tall, [-8, 0], (320, 16), cache=0), reduce="max")
        tile.store(Samples, [0, 0], sound.load(50, 0, [2]))
        voxels = tile.reshape(video.load(5, 0, [1, 0, 2]), 2, 32, 16)
        tile.store(Voxels, [0, 4, 0], voxels, reduce="add")


@on_each_machine
def test_boxes_of_each_rank_with_each_option(machine):
    line = np.random.default_rng(0).standard_normal(600).astype(np.float32)
    five, tall = integers(3, 2, 9, 20, 96, dtype=np.float16), integers(600, 16)
    sound, video = integers(3, 30, 32), integers(2, 4, 5, 6, 16, dtype=np.float32)
    outputs = [
        poisoned(520),
        integers(2, 1, 4, 16, 96, dtype=np.float16),
        integers(600, 16, seed=1),
        poisoned(64, 32, dtype=sound.dtype),
        integers(2, 40, 16, dtype=np.float32),
    ]
    rounded, picked, largest, samples, voxels = expected = [array.copy() for array in outputs]
    fraction, exponent = np.frexp(np.pad(line[100:], (0, 12)))
    rounded[4:516] = np.ldexp(np.rint(fraction * 2**11), exponent - 11)
    surrounded = np.pad(five, [(0, 0), (0, 0), (1, 0), (0, 6), (0, 0)], constant_values=np.nan)
    picked[:, :, :, 1::2] = surrounded[1:, 1:, :8:2, 2::3]
    largest[290:] = np.maximum(largest[290:], np.pad(tall, [(8, 0), (0, 0)])[:310])
    samples[:] = windows(sound, (2,), (-3,), (1,), (1,))[50:114]
    pixels = windows(video, (1, 0, 2), (0, -1, -2), (-1, 0, -1), (1, 2, 3))
    voxels[:, 4:36] += pixels[5:69].reshape(2, 32, 16)
    check(machine, boxes, [line, five, tall, sound, video], outputs, expected)


@T.prim_func
def shuffle(
    X: T.Buffer((50, 128), "bfloat16"),
    W: T.Buffer((128, 128), "bfloat16"),
    From: T.Buffer((256,), "int64"),
    To: T.Buffer((256,), "int32"),
    Y: T.Buffer((300, 128), "float32"),
):
    for m in T.parallel(2):
        for n in T.parallel(2):
            sources = tile.load(From, [m * 128], (128,))
            total = tile.zeros((128, 64), "float32")
            for k in range(2):
                rows = tile.gather(X, sources, k * 64, 64, eviction="last")
                total += tile.dot(rows, tile.load(W, [n * 64, k * 64], (64, 64)).T)
            tile.scatter(Y, tile.load(To, [m * 128], (128,)), n * 64, total)


@on_each_machine
def test_rows_beyond_a_matrix_are_gathered_as_zeros_and_not_scattered(machine):
    rng, x, w = np.random.default_rng(0), integers(50, 128), integers(128, 128)
    sources, targets = rng.integers(-3, 55, 256), rng.permutation(320)[:256].astype(np.int32) - 10
    sources[5] = 2**32 + 1
    rows = np.where(((sources >= 0) & (sources < 50))[:, None], wide(x)[sources % 50], 0)
    expected, kept = poisoned(300, 128), (targets >= 0) & (targets < 300)
    expected[targets[kept]] = (rows @ wide(w).T)[kept]
    check(machine, shuffle, [x, w, sources, targets], [poisoned(300, 128)], [expected], cluster_n=2)


def gather_in_runs(length, step):
    @T.prim_func
    def main(
        X: T.Buffer((300, 128), "bfloat16"),
        W: T.Buffer((128, 128), "bfloat16"),
        Starts: T.Buffer((8, 32), "int32"),
        Counts: T.Buffer((8,), "int32"),
        Y: T.Buffer((8 * 128, 128), "float32"),
    ):
        for m in T.parallel(8):
            for n in T.parallel(2):
                total = tile.zeros((128, 64), "float32")
                weights = tile.load(W, [n * 64, 0], (64, 128))
                for k in range(2):
                    j = k * 128 + tile.arange(128)
                    rows = tile.load(Starts, [m, j // length]) + j % length * step
                    x = tile.gather(X, tile.where(j < Counts[m], rows, -1), 0, 128)
                    total += tile.dot(x, weights.T)
                tile.store(Y, [m * 128, n * 64], total)

    return main


@on_each_machine
@pytest.mark.parametrize("length, step, cluster", [(16, 1, 1), (24, 3, 1), (128, 1, 2)])
def test_runs_of_rows_end_at_any_row_and_at_the_matrix(machine, length, step, cluster):
    x, w, j = integers(300, 128), integers(128, 128), np.arange(256)
    starts = np.random.default_rng(0).integers(-20, 310, (8, 32), np.int32)
    starts[0, :2], starts[1, :2], starts[2, 0] = (-3, 295), (2**31 - 1, -(2**31)), -1
    counts = np.array([256, 999, 11, 0, 1, 143, 160, 198], np.int32)
    sources = starts[:, j // length].astype(np.int64) + j % length * step
    exists = (j < counts[:, None]) & (sources >= 0) & (sources < 300)
    rows = np.where(exists[..., None], wide(x)[sources % 300], 0)
    expected = (rows[:, :128] + rows[:, 128:]).reshape(-1, 128) @ wide(w).T
    func, inputs = gather_in_runs(length, step), [x, w, starts, counts]
    check(machine, func, inputs, [poisoned(1024, 128)], [expected], cluster_n=cluster)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_tma_takes_runs_of_rows_whole(arch):
    cuda = tvm_tirx.explain(gather_in_runs(16, 1), arch).cuda
    assert "gather4" not in cuda and "cp.async.cg" not in cuda


@T.prim_func
def gather_up_to_a_scalar(
    X: T.Buffer((300, 128), "bfloat16"),
    W: T.Buffer((128, 128), "bfloat16"),
    Starts: T.Buffer((2, "p"), "int32"),
    count: T.int32,
    Y: T.Buffer((256, 128), "float32"),
):
    for m in T.parallel(2):
        total = tile.zeros((128, 128), "float32")
        weights = tile.load(W, [0, 0], (128, 128))
        for k in range(Starts.shape[1]):
            j = k * 128 + tile.arange(128)
            rows = tile.load(Starts, [m, j // 128]) + j % 128
            total += tile.dot(tile.gather(X, tile.where(j < count, rows, -1), 0, 128), weights.T)
        tile.store(Y, [m * 128, 0], total)


@on_each_machine
def test_runs_that_end_at_an_argument_build_and_run(machine):
    x, w, starts = integers(300, 128), integers(128, 128), np.array([[150, 7], [0, 99]], np.int32)
    rows = wide(x)[starts[..., None] + np.arange(128)]
    rows[:, 1, 203 - 128 :] = 0
    expected = rows.sum(1).reshape(256, 128) @ wide(w).T
    assert "gather4" not in tvm_tirx.explain(gather_up_to_a_scalar, machine.arch).cuda
    check(machine, gather_up_to_a_scalar, [x, w, starts, 203], [poisoned(256, 128)], [expected])


TABLE = tirx.decl_buffer((99,), "int32", "table")
COUNT, STEP = tirx.Var("count", "int32"), tirx.Var("step", "int32")


@pytest.mark.parametrize(
    "rows, run, step",
    [
        (lambda j: TABLE[j // 16] * 64 + j % 16, 16, 1),
        (lambda j: TABLE[j // 48] + 2 * (j % 48), 16, 2),
        (lambda j: tirx.Select(j < COUNT, COUNT + j * 8, -1), 32, 8),
        (lambda j: TABLE[j // 12] + j % 12, 0, 1),
        (lambda j: TABLE[(j + 4) // 16] + (j + 4) % 16, 0, 1),
        (lambda j: TABLE[j // 16] - j % 16, 0, 1),
        (lambda j: TABLE[j // 16] + j % 16 * 9, 0, 1),
        (lambda j: TABLE[j % 16] + j, 0, 1),
        (lambda j: tirx.Select(j >= COUNT, j, -1), 0, 1),
        (lambda j: tirx.Select(j % 16 < COUNT, j, -1), 0, 1),
        (lambda j: tirx.Select(j < COUNT, j, 0), 0, 1),
    ],
)
def test_which_rows_lie_in_runs(rows, run, step):
    found = with_runs(copy_of(rows=rows(STEP * 64 + Row().call())), sym.Analyzer())
    assert (found.run, found.run_step) == (run, step)


@T.prim_func
def adopt(
    Map: T.Buffer((128,), "uint8"),
    e: T.handle,
    f: T.handle,
    Y: T.Buffer((128, 128), "float16"),
):
    """E and F have no rows."""
    rows = T.int32()
    E, F = T.match_buffer(e, (rows, 128), "float16"), T.match_buffer(f, (rows, 128), "float16")
    for m in T.parallel(2):
        source = tile.reinterpret_tensor_descriptor(Map, (64, 128), "float16")
        block = source.load([m * 64, 0]) + tile.load(E, [m * 64, 0], (64, 128))
        tile.store(F, [m * 64, 0], block)
        tile.store(Y, [m * 64, 0], block)


@on_each_machine
def test_a_map_in_memory_and_empty_tensors(machine):
    x, y = integers(100, 128, dtype=np.float16), poisoned(128, 128, dtype=np.float16)
    if machine is GPU:
        import torch

        held = tvm_tirx.TensorDescriptor.from_tensor(torch.from_numpy(x).cuda(), (64, 128))
        encoded = np.frombuffer(bytearray(held.encode()), np.uint8)
    else:
        from tirx_harness import numsim

        image = numsim.TensorMap(x, (128, 100), (256,), (64, 64), (1, 1), swizzle="128B").numpy()
        encoded = aligned(image)
    empty = [np.empty((0, 128), np.float16) for _ in "EF"]
    check(machine, adopt, [encoded, *empty], [y], [np.pad(x, [(0, 28), (0, 0)])])


@T.prim_func
def ragged(
    x: T.handle, starts: T.handle, W: T.Buffer((64, 128), "bfloat16"), y: T.handle, z: T.handle
):
    """Each group of rows has maps of its own. Z shows what the loads find beyond a group's end."""
    rows, groups = T.int32(), T.int32()
    X = T.match_buffer(x, (rows, 128), "bfloat16")
    Starts = T.match_buffer(starts, (groups, 2), "int32")
    Y = T.match_buffer(y, (rows, 64), "float32")
    Z = T.match_buffer(z, (groups, 128, 64), "float32")
    for g in T.parallel(groups):
        first = Starts[g, 0]
        count = Starts[g, 1]
        source = tile.make_tensor_descriptor(
            X.ptr_to([first, 0]), [count, 128], [128, 1], (128, 64)
        )
        target = tile.make_tensor_descriptor(Y.ptr_to([first, 0]), [count, 64], [64, 1], (128, 64))
        total = tile.zeros((128, 64), "float32")
        for k in range(2):
            total += tile.dot(source.load([0, k * 64]), tile.load(W, [0, k * 64], (64, 64)).T)
        target.store([0, 0], total)
        tile.store(Z, [g, 0, 0], total)


def ragged_case(groups):
    counts = np.random.default_rng(0).integers(1, 129, groups)
    counts[1::5] = 0
    firsts = np.cumsum(counts + 3) - counts  # with gaps, which must stay as they are
    x, w = integers(firsts[-1] + counts[-1], 128), integers(64, 128)
    y, z = poisoned(len(x), 64), poisoned(groups, 128, 64)
    expected_y, expected_z = y.copy(), np.zeros_like(z)
    for group, (first, count) in enumerate(zip(firsts, counts, strict=True)):
        product = wide(x[first : first + count]) @ wide(w).T
        expected_y[first : first + count] = expected_z[group, :count] = product
    return [x, np.stack([firsts, counts], 1).astype(np.int32), w, y, z], [expected_y, expected_z]


@on_each_machine
def test_a_kernel_makes_maps_again_and_again(machine):
    (*inputs, y, z), expected = ragged_case(2000 if machine is GPU else 18)
    check(machine, ragged, inputs, [y, z], expected, stages=2)


def test_a_kernel_edits_only_maps_of_the_small_allocation_class():
    """The encoder gives that class to a tensor under 128 KiB, and an edit keeps it."""
    calls = collect(tvm_tirx.explain(ragged, "sm_100a").ir_after("build_launcher"), tvm.ir.Call)
    maps = [op.operands_of(x) for x in calls if op.ENCODE_TENSOR_MAP.same_as(x.op)]
    templates = [x["dims"] for x in maps if "template" in str(x["name"])]
    assert [list(map(int, dims)) for dims in templates] == [[128, 1]] * 2


def test_a_map_at_a_misaligned_address_stops_the_kernel():
    @T.prim_func
    def main(X: T.Buffer((80,), "float32"), Y: T.Buffer((32,), "float32"), first: T.int32):
        for _ in T.parallel(1):
            source = tile.make_tensor_descriptor(X.ptr_to([first]), [32], [1], (32,))
            tile.store(Y, [0], source.load([0]))

    x, y = np.arange(80, dtype=np.float32), poisoned(32)
    with pytest.raises(Exception, match="assertion condition failed"):
        SIMULATOR.run(main, [x, y, 3])
    assert np.isnan(y).all()


@pytest.mark.gpu
def test_scratch_memory_serves_streams_graphs_and_a_users_allocator():
    import torch

    kernel, (args, expected) = GPU.build(ragged), ragged_case(300)

    def on_gpu():
        x, starts, w, y, z = (torch.from_numpy(wide(array)).cuda() for array in args)
        return x.bfloat16(), starts.int(), w.bfloat16(), y, z

    def allocate(size, alignment, stream):
        streams.append(stream)
        return torch.empty(size, dtype=torch.uint8, device="cuda")

    *beside, captured, allocated = runs = [on_gpu() for _ in range(6)]
    torch.cuda.synchronize()
    for tensors in beside:
        with torch.cuda.stream(torch.cuda.Stream()):
            kernel(*tensors)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kernel(*captured)
    graph.replay()
    graph.replay()
    streams = []
    tvm_tirx.set_allocator(allocate)
    try:
        with torch.cuda.stream(side := torch.cuda.Stream()):
            kernel(*allocated)
    finally:
        tvm_tirx.set_allocator(None)
    torch.cuda.synchronize()
    assert streams == [side.cuda_stream]
    for tensors in runs:
        for actual, wanted in zip(tensors[-2:], expected, strict=True):
            np.testing.assert_array_equal(actual.cpu().numpy(), wanted)


@pytest.mark.parametrize(
    "func, arch, instructions",
    [
        (boxes, "sm_90a", "LDG.1D LDG.5D LDG.3D.IM2COL LDG.5D.IM2COL STG.1D STG.5D REDG.3D.ADD"),
        (shuffle, "sm_100a", "LDG.2D.GATHER4 STG.2D.SCATTER4"),
        (ragged, "sm_90a", "CCTL.IV"),
    ],
)
def test_tma_makes_the_copies(func, arch, instructions):
    report = tvm_tirx.explain(func, arch)
    assert_lean(report)
    sass = sass_of(report)
    assert not [name for name in instructions.split() if f"UTMA{name}" not in sass]


def loads_by_tma(stmt):
    return any("tensor_g2s" in call.op.name for call in collect(stmt, ir.Call))


@pytest.mark.parametrize("func", [convolve, shuffle])
def test_the_k_loop_neither_divides_nor_reads_row_numbers(func):
    loops = collect(tvm_tirx.lower(func, "sm_100a")[func.attrs["global_symbol"]].body, tirx.For)
    (body,) = (loop.body for loop in loops if loop.loop_var.name == "k" and loads_by_tma(loop))
    assert {load.source.scope() for load in collect(body, ir.TensorLoad)} == {"local"}
    divisions = collect(body, (tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod))
    assert all(isinstance(division.b, tirx.IntImm) for division in divisions)


def copy_of(kind=Load, size=(64, 64), tensor=(100, 128), origin=(0, 0), dtype="float16", **fields):
    origin = tuple(map(tirx.convert, origin))
    return kind(new_tile("tile", *size, dtype), tirx.decl_buffer(tensor, dtype), origin, **fields)


ANY, ROWS = tirx.Var("any", "int32"), Row().call()
IM2COL = {"tensor": (1, 9, 9, 64), "box": Box(lower_corner=(0, 0), upper_corner=(0, 0))}


@pytest.mark.parametrize(
    "copy, reason",
    [
        ({"origin": (ANY, ANY * 8), "tensor": (ANY, ANY)}, None),
        ({"origin": (0, ANY * 4)}, "first column"),
        ({"size": (64, 60)}, "multiple of 8 values"),
        ({"size": (3, 24)}, "multiples of 128 bytes"),
        ({"tensor": (100, 100)}, "strides"),
        ({"box": Box(element_strides=(9, 1))}, "from 1 to 8"),
        ({"box": Box(padding="nan"), "dtype": "float8_e4m3fn"}, "no NaN"),
        ({"dtype": "float4_e2m1fn"}, "no packed"),
        ({"rows": ROWS, "size": (64, 32)}, "128 bytes"),
        ({**IM2COL, "offsets": (ANY % 256, ANY % 3)}, None),
        ({**IM2COL, "offsets": (ANY % 257, ANY % 3)}, "offsets"),
        ({"kind": Store, "origin": (ANY, 0)}, "negative"),
        ({"kind": Store, "mask": ROWS < 3}, "mask"),
        ({"kind": Store, "rows": ROWS}, "only Blackwell"),
        ({"kind": Store, "reduce": "max"}, None),
        ({"kind": Store, "reduce": "max", "dtype": "float32"}, "cannot combine"),
    ],
)
def test_what_tma_refuses_on_hopper(copy, reason):
    refusal = tma_refusal(copy_of(**copy), "sm_90a", sym.Analyzer())
    assert refusal is None if reason is None else reason in refusal


def test_a_cluster_shares_only_aligned_runs_of_rows():
    assert row_parts(copy_of(size=(6, 64)), 2)
    assert not row_parts(copy_of(size=(6, 32)), 2)
    assert not row_parts(copy_of(size=(12, 64), rows=ROWS), 2)
