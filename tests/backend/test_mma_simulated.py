"""Each typed MMA, run in the simulator on memory images that NumPy lays out, and assembled."""

import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tvm
from tvm.script import tirx as T

import tvm_tirx
from tvm_tirx.backend.cuda import mma
from tvm_tirx.backend.cuda.hardware import SmemLayoutAtom as Atom
from tvm_tirx.backend.cuda.hardware import matrix_descriptor
from tvm_tirx.backend.cuda.mma import CtaGroup, OperandMajorMode, OperandSource

ARCH = "sm_100a"
N = 128
# Where things are: bytes of shared memory, and columns of tensor memory after the accumulator's.
B_START, SHARED_BYTES = 16384, 32768
A_COLUMN, SFA_COLUMN, SFB_COLUMN, METADATA_COLUMN, INPUT_COLUMNS = 0, 8, 12, 16, 18

E4M3, E5M2, E8M0 = "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"
ONE, TWO, TMEM, MN = CtaGroup.ONE, CtaGroup.TWO, OperandSource.TMEM, OperandMajorMode.MN


def kernel(operation, a_descriptor, b_descriptor):
    """Copies the images in, runs one MMA for each row of `Steps`, and copies the sums out."""
    attrs, ctas = operation.attrs, operation.cta_group.value
    group = f"cta_group::{ctas}"
    commit = f"tcgen05.commit.{group}.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64"

    def issue(tensor_memory, shared, accumulate, negate_a, negate_b, scale_id):
        inputs = tensor_memory + N
        start = T.Cast("uint64", (T.cuda.cvta_generic_to_shared(shared) & 0x3FFFF) >> 4)
        a, b = (tvm.tirx.const(word, "uint64") + start for word in (a_descriptor, b_descriptor))
        extra = {} if attrs.kind == "i8" else {"negate_a": negate_a, "negate_b": negate_b}
        if hasattr(attrs, "sfa_dtype"):
            extra |= {"sfa": inputs + SFA_COLUMN, "sfb": inputs + SFB_COLUMN, "sfa_id": scale_id}
        if attrs.is_sparse:
            extra["metadata"] = inputs + METADATA_COLUMN
        a = inputs + A_COLUMN if operation.a_src is TMEM else a
        return operation(tensor_memory, a, b, accumulate, **extra)

    @T.prim_func
    def main(
        Shared: T.Buffer((ctas, SHARED_BYTES // 4), "uint32"),
        Tensor: T.Buffer((ctas, 128, INPUT_COLUMNS), "uint32"),
        Steps: T.Buffer((4, 4), "int32"),
        D: T.Buffer((ctas, 128, N), attrs.d_dtype),
    ):
        T.device_entry()
        T.cta_id([ctas])
        cta = T.cta_id_in_cluster([ctas])
        warp = T.warp_id([4])
        row = T.thread_id([128])
        pool = T.SMEMPool()
        shared = pool.alloc((SHARED_BYTES // 4,), "uint32", align=1024)
        done = pool.alloc((1,), "uint64")
        base = pool.alloc((1,), "uint32")
        pool.commit()
        value = T.alloc_buffer((1,), attrs.d_dtype, scope="local")
        if warp == 0:
            T.ptx[f"tcgen05.alloc.{group}.sync.aligned.shared::cta.b32"](base.ptr_to([0]), 256)
            T.ptx[f"tcgen05.relinquish_alloc_permit.{group}.sync.aligned"]()
        if row == 0:
            T.ptx.mbarrier.init.shared.b64(done.ptr_to([0]), T.uint32(1))
        for i in range(SHARED_BYTES // 512):
            shared[128 * i + row] = Shared[cta, 128 * i + row]
        T.ptx.fence.proxy.async_.shared__cta()
        T.ptx.fence.mbarrier_init.release.cluster()
        T.cuda.cluster_sync()
        lanes: T.let = base[0] + T.Cast("uint32", 32 * warp << 16)
        for i in range(INPUT_COLUMNS):
            T.ptx["tcgen05.st.sync.aligned.32x32b.x1.b32"](
                lanes + T.Cast("uint32", N + i), Tensor[cta, row, i]
            )
        T.ptx.tcgen05.wait__st.sync.aligned()
        T.ptx.tcgen05.fence__before_thread_sync()
        T.cuda.cluster_sync()
        T.ptx.tcgen05.fence__after_thread_sync()
        if cta == 0 and row == 0:
            for i in range(4):
                issue(
                    base[0], shared.ptr_to([0]), Steps[i, 0], Steps[i, 1], Steps[i, 2], Steps[i, 3]
                )
            T.ptx[commit](done.ptr_to([0]), T.uint16(2**ctas - 1))
        T.cuda.warp_sync()
        T.cuda.mbarrier_wait(done.ptr_to([0]), 0)
        T.ptx.tcgen05.fence__after_thread_sync()
        for i in range(N):
            T.ptx["tcgen05.ld.sync.aligned.32x32b.x1.b32"](value[0], lanes + T.Cast("uint32", i))
            T.ptx.tcgen05.wait__ld.sync.aligned()
            D[cta, row, i] = value[0]
        T.ptx.tcgen05.fence__before_thread_sync()
        T.cuda.cluster_sync()
        if warp == 0:
            T.ptx[f"tcgen05.dealloc.{group}.sync.aligned.b32"](base[0], 256)

    return main


def random_matrix(random, dtype, shape):
    """Small whole numbers, which every format holds and sums exactly."""
    values = random.integers(0 if dtype == "uint8" else -4, 5, shape)
    return values.astype(getattr(ml_dtypes, dtype, None) or dtype.replace("tf", "float"))


def row_bytes(matrix):
    raw = np.ascontiguousarray(matrix).view("uint8")
    return raw[:, ::2] | raw[:, 1::2] << 4 if matrix.dtype == ml_dtypes.float4_e2m1fn else raw


def place(image, start, matrix, atom):
    """Writes an MN x K operand in panels, as TMA would. Returns its descriptor."""
    rows = row_bytes(matrix.T if atom.mn_major else matrix)
    row, byte = np.indices(rows.shape)
    span, (mask, shift) = atom.span_bytes, atom.xor
    panel_bytes = len(rows) * span
    address = start + byte // span * panel_bytes + row * span + byte % span
    image[address ^ ((address >> 7 & mask) << shift)] = rows
    return matrix_descriptor(ARCH, atom, panel_bytes, start)


def place_scales(image, column, scales):
    """Row r goes to lane r % 32 of each quarter of the lanes, in column r // 32."""
    cells = scales.view("uint32").reshape(-1, 32).T
    image[:, column : column + cells.shape[1]] = np.tile(cells, (4, 1))


def place_metadata(image, positions, bits):
    """Writes the positions that each group keeps: two of four, or for tf32 one of two."""
    if bits == 32:
        positions = 2 * positions + [0, 1]  # as the two halves of a value
    codes = positions[..., 0] | positions[..., 1] << 2
    for (m, group), code in np.ndenumerate(codes):
        if bits == 8:
            image[m, METADATA_COLUMN + group // 8] |= int(code) << 4 * (group % 8)
        else:
            lane = m % 8 + 16 * (m // 16) + 8 * (group // 4)
            image[lane, METADATA_COLUMN] |= int(code) << 4 * (group % 4 + 4 * (m // 8 % 2))


def problem(operation, a_atom, b_atom, scale_ids):
    """The kernel, its arrays, and the result by NumPy."""
    random = np.random.default_rng(0)
    attrs, ctas = operation.attrs, operation.cta_group.value
    M, _, K = operation.instruction_shape
    a = random_matrix(random, attrs.a_dtype, (M, K // 2 if attrs.is_sparse else K))
    b = random_matrix(random, attrs.b_dtype, (N, K))
    shared = np.zeros((ctas, SHARED_BYTES), "uint8")
    tensor = np.zeros((ctas, 128, INPUT_COLUMNS), "uint32")
    for cta, (a_part, b_part) in enumerate(zip(np.split(a, ctas), np.split(b, ctas), strict=True)):
        b_descriptor = place(shared[cta], B_START, b_part, b_atom)
        if operation.a_src is TMEM:
            a_descriptor = 0
            tensor[cta, :, A_COLUMN : A_COLUMN + 8] = row_bytes(a_part).view("uint32")
        else:
            a_descriptor = place(shared[cta], 0, a_part, a_atom)

    bits = 8 * a.itemsize
    a, b = a.astype("float64"), b.astype("float64")
    if attrs.is_sparse:
        group = 2 if bits == 32 else 4
        orders = random.permuted(np.tile(np.arange(group), (M, K // group, 1)), axis=2)
        positions, groups = np.sort(orders[..., : group // 2]), np.zeros(orders.shape)
        np.put_along_axis(groups, positions, a.reshape(positions.shape), axis=2)
        a = groups.reshape(M, K)
        for cta, part in enumerate(np.split(positions, ctas)):
            place_metadata(tensor[cta], part, bits)

    a_by_id = {0: a}
    if hasattr(attrs, "sfa_dtype"):
        dtype, block = getattr(ml_dtypes, attrs.sfa_dtype), 16 if "nv" in operation.kind else 32
        block *= 2 if attrs.is_sparse else 1
        sfa, sfb = (2.0 ** random.integers(-2, 3, (rows, 4)) for rows in (M, N))
        for cta, part in enumerate(np.split(sfa, ctas)):
            place_scales(tensor[cta], SFA_COLUMN, part.astype(dtype))
            place_scales(tensor[cta], SFB_COLUMN, sfb.astype(dtype))
        a_by_id = {i: a * np.repeat(sfa[:, i:], block, axis=1)[:, :K] for i in scale_ids}
        b = b * np.repeat(sfb, block, axis=1)[:, :K]

    # Accumulate, negate A, negate B, scale id. The second step discards the first.
    first, last = scale_ids[0], scale_ids[-1]
    steps = [(0, 0, 0, first), (0, 1, 0, last), (1, 0, 1, first), (1, 1, 1, first)]
    signs = [1 if attrs.kind == "i8" else (-1) ** (step[1] + step[2]) for step in steps]
    expected = sum(s * a_by_id[step[3]] @ b.T for s, step in zip(signs[1:], steps[1:], strict=True))
    sums = np.zeros((ctas, 128, N), attrs.d_dtype)
    arrays = shared.view("uint32"), tensor, np.array(steps, "int32"), sums
    return kernel(operation, a_descriptor, b_descriptor), arrays, expected


def target(arch=ARCH):
    return {"kind": "cuda", "arch": arch}


def case(name, operation, a_atom=Atom.K_SW32, b_atom=Atom.K_SW32, scale_ids=(0,)):
    return pytest.param(operation, a_atom, b_atom, scale_ids, id=name)


def half(cta_group=ONE, dtype="bfloat16", **options):
    return mma.MmaF16BF16Op(dtype, "float32", (128 * cta_group.value, N), cta_group, **options)


def sparse(dense):
    """The sparse form of a kind that has no typed operation of its own for it."""
    return type(f"Sparse{dense.__name__}", (dense,), {"_sparse": True})


WIDE_B = {"b_atom": Atom.K_SW64}
CASES = [
    case("f16", half(dtype="float16"), Atom.K_INTER, Atom.K_SW128),
    case("a-in-tmem", half(a_src=TMEM), b_atom=Atom.K_SW64),
    case("a-in-tmem-two-ctas", half(TWO, a_src=TMEM, b_major_mode=MN), b_atom=Atom.MN_SW64),
    case("mn-major", half(a_major_mode=MN, b_major_mode=MN), Atom.MN_INTER, Atom.MN_SW128),
    case("tf32", mma.MmaTF32Op((128, N), a_major_mode=MN), Atom.MN_SW128_32B),
    case("tf32-sparse-a-in-tmem", sparse(mma.MmaTF32Op)((128, N), a_src=TMEM), **WIDE_B),
    case(
        "fp8-sparse-a-in-tmem",
        sparse(mma.MmaFP8Op)(E4M3, "float32", (128, N), a_src=TMEM),
        **WIDE_B,
    ),
    case("mxf8-sparse-a-in-tmem", sparse(mma.MmaMXF8Op)(E4M3, (128, N), a_src=TMEM), **WIDE_B),
    case(
        "fp8",
        mma.MmaFP8Op((E4M3, E5M2), "float32", (128, N), b_major_mode=MN),
        b_atom=Atom.MN_SW32,
    ),
    case("i8-two-ctas-a-in-tmem", mma.MmaI8Op(("uint8", "int8"), (256, N), TWO, TMEM)),
    case("mxf8", mma.MmaMXF8Op(E4M3, (128, N)), scale_ids=(0, 3)),
    case("mxf4-two-ctas-a-in-tmem", mma.MmaMXF4Op((256, N), TWO, TMEM), scale_ids=(0, 2)),
    case("nvf4-a-in-tmem", mma.MmaMXF4NVF4Op(E4M3, (128, N), a_src=TMEM)),
    case("mxf4-in-blocks-of-16", mma.MmaMXF4NVF4Op(E8M0, (128, N))),
]
each_case = pytest.mark.parametrize("operation, a_atom, b_atom, scale_ids", CASES)


@pytest.mark.sampled
@each_case
def test_matches_numpy(operation, a_atom, b_atom, scale_ids):
    func, arrays, expected = problem(operation, a_atom, b_atom, scale_ids)
    tvm_tirx.simulate(func, target(), *arrays, check=operation.a_src is TMEM)
    np.testing.assert_array_equal(arrays[-1].reshape(expected.shape), expected)


@each_case
def test_assembles(operation, a_atom, b_atom, scale_ids):
    func, _, _ = problem(operation, a_atom, b_atom, scale_ids)
    binary = tvm_tirx.explain(func, target())
    assert binary.cubin
    assert f"cta_group::{operation.cta_group.value}.kind::{operation.kind}" in binary.ptx
    assert ("tcgen05.mma.sp" in binary.ptx) == operation.attrs.is_sparse


@pytest.mark.parametrize(
    "operation",
    [
        sparse(mma.MmaI8Op)("int8", (128, N)),
        sparse(mma.MmaMXF4Op)((128, N)),
        sparse(mma.MmaMXF4NVF4Op)(E4M3, (128, N)),
    ],
    ids=["i8", "mxf4", "mxf4nvf4"],
)
def test_the_sparse_kinds_that_the_simulator_lacks_assemble(operation):
    binary = tvm_tirx.explain(kernel(operation, 0, 0), target())
    assert binary.cubin
    assert f"tcgen05.mma.sp.cta_group::1.kind::{operation.kind}" in binary.ptx


def test_depth_96_assembles_for_sm_103a():
    func = kernel(mma.MmaMXF4NVF4Op(E4M3, (256, N, 96), TWO), 0, 0)
    assert ".block16" in tvm_tirx.explain(func, target("sm_103a")).ptx


def test_the_example():
    path = Path(__file__).parents[2] / "examples" / "handwritten_kernel.py"
    func = runpy.run_path(str(path))["matmul"](128, 256, 328)
    random = np.random.default_rng(0)
    a, b = (random_matrix(random, "bfloat16", (rows, 328)) for rows in (128, 256))
    result = np.full((128, 256), np.nan, "float32")
    tvm_tirx.simulate(func, target(), a, b, result, check=True)
    np.testing.assert_array_equal(result, a.astype("float64") @ b.astype("float64").T)
    assert tvm_tirx.explain(func, target()).cubin
    tvm.ir.assert_structural_equal(tvm.script.from_source(func.script()), func)
