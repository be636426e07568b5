"""The IR operations: building, printing, parsing and lowering them."""

import itertools

import numpy as np
import pytest
import tvm
from tvm.script import tirx as T

from tvm_tirx import DescriptorError, TensorMapEncodeIm2ColAttr, TensorMapEncodeTiledAttr
from tvm_tirx.backend.cuda import mma, op
from tvm_tirx.transform.lower_descriptors import lower_descriptors

TILED = TensorMapEncodeTiledAttr("float16", 2, swizzle=3)
IM2COL = TensorMapEncodeIm2ColAttr(
    "float16", 3, lower_corner=[-1], upper_corner=[-1], channels_per_pixel=64, pixels_per_column=8
)
MXF8 = mma.MmaMXF8Op("float8_e4m3fn", (128, 64))
NVF4 = mma.MmaMXF4NVF4Op("float8_e8m0fnu", (128, 64))
SPARSE = mma.MmaF16BF16SparseOp("float16", "float32", (128, 64), a_src=mma.OperandSource.TMEM)
DESCRIPTOR = tvm.tirx.const(0, "uint64")


@T.prim_func
def every_op(A: T.Buffer((64, 64), "float16"), n: T.int32, address: T.uint32, matrix: T.uint64):
    a_map: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
    T.tvm_tirx.encode_tensor_map(TILED, a_map, A.data, (64, 64), (128,), (64, n), (1, 1), "A")
    T.tvm_tirx.encode_tensor_map(IM2COL, a_map, A.data, (64, n, 1), (128, 2**32), (), (1, 1, 1))
    word: T.let = T.tvm_tirx.instr_descriptor(MXF8.attrs, sfb_id=n, negate_a=True)
    NVF4(word, matrix, matrix, n > 0, sfa=address, sfb=0, negate_b=n > 1)
    SPARSE(address, address, matrix, True, metadata=address + 8, sparsity_selector=1)


@pytest.mark.parametrize("node", [every_op, tvm.IRModule({"main": every_op})], ids=["func", "mod"])
def test_prints_and_parses_back_without_metadata(node):
    text = node.script()
    assert "metadata[" not in text and "Metadata" not in text
    assert (
        "T.tvm_tirx.encode_tensor_map("
        'T.tvm_tirx.TensorMapEncodeTiledAttr(descriptor_dtype="float16", rank=2, swizzle=3), '
        'a_map, A.data, (64, 64), (128,), (64, n), (1, 1), name="A")'
    ) in text
    tvm.ir.assert_structural_equal(tvm.script.from_source(text), node)


def test_lowering_leaves_no_attrs():
    assert "T.tvm_tirx." not in lower_descriptors(every_op).script()


def test_lowering_checks_the_target_and_sizes_that_became_constants():
    with pytest.raises(DescriptorError, match="Hopper has no tcgen05"):
        lower_descriptors(every_op, arch="sm_90a")
    with pytest.raises(DescriptorError, match=r"tensor A: box\[1\] = 300"):
        lower_descriptors(every_op.specialize({every_op.params[1]: 300}))
    with pytest.raises(RuntimeError, match="im2col"):
        lower_descriptors(every_op, simulated=True)


def test_run_time_fields_give_the_words_of_the_encoder():
    @T.prim_func
    def words(Out: T.Buffer((4, 4, 2, 2), "uint32")):
        for i, j, a, b in T.grid(4, 4, 2, 2):
            Out[i, j, a, b] = T.tvm_tirx.instr_descriptor(MXF8.attrs, i, j, 0, a, b == 1)

    out = np.zeros((4, 4, 2, 2), "uint32")
    tvm.compile(lower_descriptors(words), "llvm", tir_pipeline="tirx")(out)
    for i, j, a, b in itertools.product(*map(range, out.shape)):
        attrs, *selectors = op.decode_instr_descriptor(int(out[i, j, a, b]), "mxf8f6f4")
        assert (*selectors, attrs.neg_a, attrs.neg_b, attrs.N) == (i, j, 0, a, b, 64)


def test_integers_cannot_be_negated_at_run_time():
    attrs = mma.MmaI8Op("int8", (128, 64)).attrs

    @T.prim_func
    def negates(flag: T.bool):
        T.evaluate(T.tvm_tirx.instr_descriptor(attrs, negate_b=flag))

    with pytest.raises(DescriptorError, match="cannot negate"):
        lower_descriptors(negates)


@pytest.mark.parametrize(
    "build, pattern",
    [
        (lambda: MXF8(0, DESCRIPTOR, DESCRIPTOR, True, sfa=0), "sfb = None"),
        (lambda: MXF8(0, DESCRIPTOR, DESCRIPTOR, True, sfa=0, sfb=0, metadata=0), "metadata = 0"),
        (lambda: MXF8(0, 0, DESCRIPTOR, True, sfa=0, sfb=0), "a_src"),
        (lambda: SPARSE(0, 0, 0, True, metadata=0), "b = 0"),
        (lambda: NVF4(0, DESCRIPTOR, DESCRIPTOR, True, sfa=0, sfb=0, sfa_id=2), "sfa_id = 2"),
        (
            lambda: op.tcgen05_mma(MXF8.attrs, 0, 0, DESCRIPTOR, 1, sfa=0, sfb=0, block_size=16),
            "block_size = 16",
        ),
        (
            lambda: op.encode_tensor_map(TILED, None, None, (64, 8), (72,), (64, 8), (1, 1), "W"),
            r"tensor W: strides\[0\] = 72",
        ),
        (
            lambda: op.encode_tensor_map(TILED, None, None, (64, 8), (), (64, 8), (1, 1)),
            r"len\(strides\) = 0",
        ),
    ],
)
def test_bad_operands(build, pattern):
    with pytest.raises(DescriptorError, match=pattern):
        build()
