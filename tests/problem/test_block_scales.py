"""Scales that are constant over blocks of K are found, and what only resembles them is refused."""

import numpy as np
import pytest
from format_programs import mixed_matmul, scaled_matmul, tiled_offset
from interpreter import run
from loops import buffer, check, parse
from programs import arguments
from tvm import ir, te, tirx
from tvm.script import tirx as T

from tvm_tirx.errors import Unsupported
from tvm_tirx.problem import recognise

E4M3, E5M2, E8M0 = "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"
E2M3, E2M1 = "float6_e2m3fn", "float4_e2m1fn"
SHAPES = {"A": (4, 16), "B": (8, 16), "SA": (4, 4), "SB": (8, 4)}
RAGGED = {"A": (4, 14), "B": (8, 14)}
BYTES = {"A": buffer((4, 16), "int8"), "B": buffer((8, 16), "int8")}
INTEGER_TERM = "T.cast(A[i, s * 4 + t], 'int32') * T.cast(B[j, s * 4 + t], 'int32')"


def summed(term, k=16):
    return f"for i, j, k in T.grid(4, 8, {k}):\n    C[i, j] += {term}\n"


def by_blocks(
    update, term="A[i, s * 4 + t] * B[j, s * 4 + t]", zero="T.float32(0)", steps=4, guard="True"
):
    return f"""
        for i, j, s in T.grid(4, 8, 4):
            part = {zero}
            for t in range({steps}):
                if {guard}:
                    part += {term}
            C[i, j] += {update}
        """


def case(name, body, expected, **parameters):
    return pytest.param(body, SHAPES | parameters, expected, id=name)


BOTH = "part * SA[i, s] * SB[j, s]"
SPELLINGS = [
    case("grouped", summed("(A[i, k] * SA[i, k // 4]) * (B[j, k] * SB[j, k // 4])"), (4, 4)),
    case("shuffled", summed("SB[j, k >> 2] * (B[j, k] * (SA[i, k // 4] * A[i, k]))"), (4, 4)),
    case("only a", summed("A[i, k] * B[j, k] * SA[i, k // 4]"), (4, None)),
    case("only b", summed("B[j, k] * SB[j // 4, k // 4] * A[i, k]"), (None, 4)),
    case("two lengths", summed("A[i, k] * B[j, k] * SA[i, k // 8] * SB[j, k // 4]"), (8, 4)),
    case("two levels", summed("A[i, k] * B[j, k] * SA[i, k // 4] * SA[3 - i, k // 6]"), (2, None)),
    case("shifted", summed("A[i, k] * B[j, k] * SA[i, (k + 4) // 8]"), (4, None)),
    case("transposed", summed("A[i, k] * B[j, k] * SB[k // 4, j]"), (None, 4), SB=(4, 8)),
    case("flat", summed("A[i, k] * B[j, k] * SA[(i * 16 + k) // 4]"), (4, None), SA=(16,)),
    case("shared by all rows", summed("SB[0, k // 8] * A[i, k] * B[j, k] * SA[i, k // 4]"), (4, 8)),
    case("computed", summed("A[i, k] * B[j, k] * T.exp2(SA[i, k // 4])"), (4, None)),
    case("and by row", summed("A[i, k] * SA[i, 0] * B[j, k] * SB[j, k // 4] * 3.0"), (None, 4)),
    case("one block", summed("A[i, k] * B[j, k] * SA[i, k // 16]"), (None, None)),
    case("ragged", summed("A[i, k] * B[j, k] * SA[i, k // 4]", 14), (4, None), **RAGGED),
    case(
        "split by hand",
        """
        for s, i, t, j in T.grid(4, 4, 4, 8):
            C[i, j] += A[i, s * 4 + t] * SA[i, s] * B[j, s * 4 + t] * SB[j, s // 2]
        """,
        (4, 8),
    ),
    case(
        "dequantised first",
        """
        D = T.alloc_buffer((4, 16))
        for i, k in T.grid(4, 16):
            D[i, k] = A[i, k] * SA[i, k // 4]
        for i, j, k in T.grid(4, 8, 16):
            C[i, j] += D[i, k] * B[j, k] * SB[j, k // 8]
        """,
        (4, 8),
    ),
    case("sum of each block", by_blocks("part * SA[i, s] * SB[j // 4, s]"), (4, 4)),
    case(
        "scales inside and outside the block",
        by_blocks(
            "SB[j, 0] * part * SB[j, s]",
            term="A[i, s * 4 + t] * (SA[i, s] * SA[i, 1]) * B[j, s * 4 + t]",
        ),
        (4, 4),
    ),
    case("guarded last block", by_blocks(BOTH, guard="s * 4 + t < 14"), (4, 4), **RAGGED),
    case("short last block", by_blocks(BOTH, steps="T.min(4, 14 - s * 4)"), (4, 4), **RAGGED),
    case(
        "guarded block of two scales",
        """
        for i, j, s, t in T.grid(4, 8, 2, 8):
            if s * 8 + t < 14:
                C[i, j] += A[i, s * 8 + t] * B[j, s * 8 + t] * SA[i, s * 2 + t // 4] * SB[j, s]
        """,
        (4, 8),
        **RAGGED,
    ),
    case(
        "guarded without scales",
        """
        for i, j, s, t in T.grid(4, 8, 4, 4):
            if s * 4 + t < 14:
                C[i, j] -= A[i, s * 4 + t] * B[j, s * 4 + t]
        """,
        (None, None),
        **RAGGED,
    ),
    case(
        "guarded integer blocks",
        by_blocks(
            "T.cast(part, 'float32') * SA[i, s]",
            term=INTEGER_TERM,
            zero="T.int32(0)",
            guard="s * 4 + t < 15",
        ),
        (4, None),
        **BYTES,
    ),
]


@pytest.mark.parametrize(("body", "parameters", "blocks"), SPELLINGS)
def test_spelling(body, parameters, blocks):
    (contraction,) = check(body, **parameters).contractions
    scales = (contraction.a_scale, contraction.b_scale)
    assert tuple(scale and scale.block for scale in scales) == blocks


def test_sums_that_differ_only_in_their_scales_stay_apart():
    scales = ("SA[i, k // 4]", "SA[i, k // 8]", "SA[i, k // 4]", "1.0")
    body = summed(" + ".join(f"A[i, k] * B[j, k] * {scale}" for scale in scales))
    assert len(check(body, **SHAPES).contractions) == 3


def test_symbolic_k_with_a_guarded_last_block():
    @T.prim_func
    def func(a: T.handle, b: T.handle, C: T.Buffer((4, 8)), sa: T.handle, sb: T.handle):
        k = T.int32()
        A, B = T.match_buffer(a, (4, k)), T.match_buffer(b, (8, k))
        SA, SB = T.match_buffer(sa, (4, (k + 3) // 4)), T.match_buffer(sb, (8, (k + 3) // 4))
        for i, j, s in T.grid(4, 8, T.ceildiv(k, 4)):
            part = T.float32(0)
            for t in range(4):
                part += T.if_then_else(s * 4 + t < k, A[i, s * 4 + t] * B[j, s * 4 + t], 0.0)
            C[i, j] += part * SA[i, s] * SB[j, s]

    a, b, c, sa, sb = args = arguments(func, {"k": 86})
    expected = c + (a * sa.repeat(4, 1)[:, :86]) @ (b * sb.repeat(4, 1)[:, :86]).T
    run(func, args)
    np.testing.assert_allclose(c, expected, 1e-4, 1e-5)


def dequantised(values, scales, block, rows, tiled):
    row, k = np.indices(values.shape, sparse=True)
    row, s = row // rows, k // block
    chosen = scales[tiled_offset(row, s, s.max() + 1)] if tiled else scales[row, s]
    return values.astype(np.float64) * chosen.astype(np.float64)


@pytest.mark.parametrize(
    "sizes", [(256, 128, 512), (136, 72, 400), (1, 200, 272), ("m", "n", "k")], ids=str
)
@pytest.mark.parametrize(
    ("a_dtype", "b_dtype", "scale_dtype", "block", "b_rows", "tiled"),
    [
        (E4M3, E5M2, "float32", 128, 128, False),
        (E4M3, E2M1, E8M0, 32, 1, True),
        (E2M3, "bfloat16", E8M0, 32, 1, False),
        (E2M1, E2M1, E4M3, 16, 1, True),
        ("int8", "uint8", "float16", 16, 1, False),
    ],
)
def test_format(sizes, a_dtype, b_dtype, scale_dtype, block, b_rows, tiled):
    func = scaled_matmul(*sizes, a_dtype, b_dtype, scale_dtype, block, b_rows=b_rows, tiled=tiled)
    a, b, sa, sb, c = args = arguments(func, {"m": 130, "n": 140, "k": 176})
    for scales in (sa, sb):
        scales[...] = 2.0 ** np.random.default_rng(scales.size).integers(-4, 4, scales.shape)
    (contraction,) = run(func, args).contractions
    expected = dequantised(a, sa, block, 1, tiled) @ dequantised(b, sb, block, b_rows, tiled).T
    np.testing.assert_allclose(c, expected, 1e-6, 1e-6)
    for scale, name in ((contraction.a_scale, "SA"), (contraction.b_scale, "SB")):
        assert isinstance(scale.value, ir.TensorLoad) and scale.value.source.name == name
        assert (scale.value.ty, scale.block) == (scale_dtype, block)
        assert (scale.tiled is not None) == tiled


@pytest.mark.parametrize("scaling", [None, "tensor", "row"])
@pytest.mark.parametrize(("a_dtype", "b_dtype"), [(E4M3, E5M2), ("int8", "uint8")])
def test_scales_of_whole_rows_go_to_the_epilogue(a_dtype, b_dtype, scaling):
    func = mixed_matmul(5, 7, "k", a_dtype, b_dtype, "float32", scaling, True, False)
    a, b, *scales, c = args = arguments(func)
    (contraction,) = run(func, args).contractions
    expected = a.astype(np.float64).T @ b.astype(np.float64)
    np.testing.assert_allclose(c, expected * (np.outer(*scales) if scales else 1), 1e-5)
    assert contraction.a_scale is None and contraction.b_scale is None


OFFSET = "(i // 128 * 2 + s // 4) * 512 + i % 32 * 16 + i % 128 // 32 * 4 + s % 4"


@pytest.mark.parametrize(
    ("index", "shape", "is_tiled"),
    [
        (f"b, {OFFSET}", (2, 2048), True),
        (f"b * 2048 + 512 + {OFFSET}", (4608,), True),
        ("i // 128, s // 4, i % 32, i % 128 // 32, s % 4", (2, 2, 32, 4, 4), True),
        ("b, i // 128, s // 4, i % 32, i // 32 % 4, s % 4", (2, 2, 2, 32, 4, 4), True),
        (f"b, ({OFFSET}) // 8, ({OFFSET}) % 8", (2, 256, 8), True),
        ("i // 128, s // 4, i % 32, i % 128 // 32, s % 4", (2, 3, 32, 4, 4), False),
        ("s // 4, i // 128, i % 32, i % 128 // 32, s % 4", (2, 2, 32, 4, 4), False),
        ("i // 128, s // 4, i % 128 // 4, i % 4, s % 4", (2, 2, 32, 4, 4), False),
        ("b, i, s", (2, 130, 6), False),
    ],
)
def test_tiled_layout(index, shape, is_tiled):
    body = f"""
        for b, i, j, s, t in T.grid(2, 130, 2, 6, 2):
            C[b, i, j] += A[b, i, s * 2 + t] * B[b, j, s * 2 + t] * SA[{index}]
        """
    problem = check(body, A=(2, 130, 12), B=(2, 2, 12), C=(2, 130, 2), SA=shape)
    assert (problem.contractions[0].a_scale.tiled is not None) == is_tiled


@pytest.mark.parametrize("sizes", [(256, 1024), (200, 400), (128, 384), ("m", "k")], ids=str)
def test_tiles_in_a_padded_matrix_as_pytorch_has_them(sizes):
    M, K = (tirx.Var(size, "int64") if isinstance(size, str) else size for size in sizes)
    blocks = (K + 31) // 32
    columns = (blocks + 3) // 4 * 4
    A, B = te.placeholder((M, K)), te.placeholder((2, K))
    SA = te.placeholder(((M + 127) // 128 * 128, columns))

    def dequantise(i, k):
        offset = tiled_offset(i, k // 32, blocks)
        return A[i, k] * SA[offset // columns, offset % columns]

    D, k = te.compute((M, K), dequantise), te.reduce_axis((0, K))
    func = te.create_prim_func(
        [A, B, SA, te.compute((M, 2), lambda i, j: te.sum(D[i, k] * B[j, k], k))]
    )
    a, b, sa, c = args = arguments(func, {"m": 130, "k": 176})
    assert run(func, args).contractions[0].a_scale.tiled
    np.testing.assert_allclose(c, dequantised(a, sa.ravel(), 32, 1, True) @ b.T, 1e-5, 1e-5)


def test_printout():
    problem = recognise(scaled_matmul(4, 256, 512, E4M3, E4M3, "float32", 128, b_rows=128))
    assert "B is scaled by SB[j // 128, s] for block s of 128 steps" in str(problem)


AB = "A[i, k] * B[j, k]"
INTEGER_BLOCKS = {"term": INTEGER_TERM, "zero": "T.int32(0)"}
LOOK_ALIKES = [
    case("both rows", summed(f"{AB} * SA[i, j, k // 4]"), "both M and N", SA=(4, 8, 4)),
    case("mixed", summed(f"{AB} * (SA[i, k // 4] + SB[j, k // 4])"), "both M and N"),
    case("within the block", summed(f"{AB} * SA[i, k % 4]"), "not constant over blocks"),
    case("within a ragged block", summed(f"{AB} * SA[i, k % 4]", 14), "has 3"),
    case("odd shift", summed(f"{AB} * SA[i, (k + 1) // 8]", 15), "not constant over blocks"),
    case("the step itself", summed(f"{AB} * T.cast(k, 'float32')"), "not constant over blocks"),
    case("zero point", summed("(A[i, k] - SA[i, k // 4]) * B[j, k]"), "is computed"),
    case("one operand", summed("A[i, k] * SB[j, k // 4]"), "has 1"),
    case("too few scales", summed(f"{AB} * SA[i, k // 2]"), "out of bounds"),
    case(
        "rounded when dequantised",
        summed("T.cast(T.cast(A[i, k] * SA[i, k // 4], 'bfloat16'), 'float32') * B[j, k]"),
        "from float32 to bfloat16",
    ),
    case(
        "scales overwritten later",
        summed(f"{AB} * SA[i, k // 2]") + "for i, j in T.grid(4, 8):\n    SA[i, j] = 0.0",
        "both an output and an operand",
        SA=(4, 8),
    ),
    case(
        "interleaved blocks",
        by_blocks(BOTH, term="A[i, t * 4 + s] * B[j, t * 4 + s]"),
        "not constant over blocks",
    ),
    case("squared block", by_blocks("part * part * SA[i, s]"), "result of a sum"),
    case("clamped block", by_blocks("T.max(part, 0.0) * SA[i, s]"), "result of a sum"),
    case(
        "clamped guarded block",
        by_blocks("T.max(part, 0.0) * SA[i, s]", guard="s * 4 + t < 14"),
        "result of a sum",
    ),
    case(
        "bias on each guarded block",
        by_blocks("(part + 1.0) * SA[i, s]", guard="s * 4 + t < 14"),
        "result of a sum",
    ),
    case("guard in each block", by_blocks(BOTH, guard="t < 3"), "do not merge"),
    case("guard on another index", by_blocks(BOTH, guard="s * 3 + t < 11"), "under a condition"),
    case("guard by row", by_blocks(BOTH, guard="s * 4 + t < 10 + i"), "under a condition"),
    case(
        "integers summed as floats",
        summed("T.cast(A[i, k], 'float32') * T.cast(B[j, k], 'float32') * SA[i, k // 4]"),
        "int8 operand",
        **BYTES,
    ),
    case(
        "integer blocks without a scale",
        by_blocks("T.cast(part, 'float32')", **INTEGER_BLOCKS),
        "and scaled",
        **BYTES,
    ),
    case(
        "integer scale",
        summed("T.cast(A[i, k], 'int32') * T.cast(B[j, k], 'int32') * SA[i, k // 4]"),
        "sum in int32",
        **BYTES,
        C=buffer((4, 8), "int32"),
        SA=buffer((4, 4), "int32"),
    ),
]


@pytest.mark.parametrize(("body", "parameters", "reason"), LOOK_ALIKES)
def test_look_alike(body, parameters, reason):
    with pytest.raises(Unsupported, match=reason):
        recognise(parse(body, **parameters))


def test_integer_block_that_may_wrap_around():
    with pytest.raises(Unsupported, match="more than 32768 terms"):
        recognise(scaled_matmul(4, 8, 2**17, "uint8", "uint8", "float32", 2**16))
