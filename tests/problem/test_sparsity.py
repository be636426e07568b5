"""A gather at the positions of a 2:4 matrix is found, and any other gather is refused."""

import numpy as np
import pytest
from format_programs import sparse_matmul
from interpreter import run
from loops import buffer, check, parse
from programs import arguments

from tvm_tirx.errors import Unsupported
from tvm_tirx.problem import recognise

SHAPES = {"A": (4, 8), "B": (8, 16), "E": buffer((4, 2), "uint8")}
BYTE = "T.cast(E[i, r // 4], 'int32')"
POSITION = f"(({BYTE} >> (r % 4 * 2)) & 3)"
STEP = f"r // 2 * 4 + {POSITION}"


def summed(term, kept=8):
    return f"for i, j, r in T.grid(4, 8, {kept}):\n    C[i, j] += {term}\n"


def gathered(step, kept=8):
    return summed(f"A[i, r] * B[j, {step}]", kept)


def placed(position):
    return gathered(f"r // 2 * 4 + ({position})")


def case(name, body, expected="a", **parameters):
    return pytest.param(body, SHAPES | parameters, expected, id=name)


SPELLINGS = [
    case("shift and mask", gathered(STEP)),
    case("cast last", placed("T.cast((E[i, r // 4] >> (r % 4 * 2)) & 3, 'int32')")),
    case(
        "all in bytes",
        placed(
            "T.cast(E[i, r // 4] >> (T.cast(r % 4, 'uint8') * T.cast(2, 'uint8')), 'int32') % 4"
        ),
    ),
    case("divided", placed(f"{BYTE} // (1 << (2 * (r % 4))) % 4")),
    case(
        "only shifts",
        gathered("((r >> 1) << 2) + (3 & (T.cast(E[i, r >> 2], 'int32') >> ((r & 3) << 1)))"),
    ),
    case(
        "groups and pairs",
        """
        for i, g, j in T.grid(4, 4, 8):
            code = (T.cast(E[i, g // 2], 'int32') >> (g % 2 * 4)) & 15
            for t in range(2):
                C[i, j] += B[j, 4 * g + ((code >> (2 * t)) & 3)] * A[i, 2 * g + t]
        """,
    ),
    case("dense along N", summed(f"A[i, r] * B[{STEP}, j]"), B=(16, 8)),
    case("flat", summed(f"A[i * 8 + r] * B[({STEP}) * 8 + j]"), A=(32,), B=(128,)),
    case("half a byte left", gathered(STEP, 6)),
    case("one group", gathered(STEP, 2)),
    case("one pattern for all rows", gathered(STEP.replace("E[i", "E[1"))),
    case("transposed output", gathered(STEP).replace("C[i, j]", "C[j, i]"), "b", C=(8, 4)),
    case(
        "transposed first",
        "D = T.alloc_buffer((16, 8))\nfor k, j in T.grid(16, 8):\n    D[k, j] = B[j, k]\n"
        + summed(f"A[i, r] * D[{STEP}, j]"),
    ),
    case(
        "batches and an epilogue",
        f"""
        for b, i, j in T.grid(3, 4, 8):
            total = T.float32(0)
            for r in range(8):
                total += 2.0 * A[b, i, r] * B[b, j, {STEP.replace("E[i", "E[b, i")}]
            C[b, i, j] = T.max(total, 0.0)
        """,
        A=(3, 4, 8),
        B=(3, 8, 16),
        C=(3, 4, 8),
        E=buffer((3, 4, 2), "uint8"),
    ),
    case(
        "positions that keep the batches apart",
        f"""
        for b, i, j, r in T.grid(3, 4, 8, 8):
            C[b, i, j] += A[b, i, r] * B[j, {STEP.replace("E[i", "E[i, b")}]
        """,
        A=(3, 4, 8),
        C=(3, 4, 8),
        E=buffer((4, 3, 2), "uint8"),
    ),
]


@pytest.mark.parametrize(("body", "parameters", "side"), SPELLINGS)
def test_spelling(body, parameters, side):
    (contraction,) = check(body, **parameters).contractions
    assert contraction.sparsity.side == side


def test_sums_that_differ_only_in_their_positions_stay_apart():
    steps = (STEP, STEP.replace("E[i", "E[3 - i"), STEP)
    body = summed(" + ".join(f"A[i, r] * B[j, {step}]" for step in steps))
    assert len(check(body, **SHAPES).contractions) == 2


@pytest.mark.parametrize("sizes", [(24, 40, 64), (1, 5, 20), ("m", "n", "k")], ids=str)
@pytest.mark.parametrize("dense_k_major", [True, False])
@pytest.mark.parametrize("side", "ab")
def test_format(side, dense_k_major, sizes):
    func = sparse_matmul(*sizes, "bfloat16", side, dense_k_major)
    values, codes, dense, c = args = arguments(func)
    codes[...] = np.random.default_rng(0).integers(0, 256, codes.shape)
    problem = run(func, args)
    row, r = np.indices(values.shape)
    k = r // 2 * 4 + ((codes[row, r // 4] >> (r % 4 * 2)) & 3)
    full = np.zeros((len(values), 2 * values.shape[1]))
    np.add.at(full, (row, k), values.astype(np.float64))
    expected = full @ (dense.T if dense_k_major else dense).astype(np.float64)
    np.testing.assert_allclose(c, expected if side == "a" else expected.T, 1e-6, 1e-6)
    assert problem.contractions[0].sparsity.side == side
    assert "V is 2:4 sparse" in str(problem)


NOT_THE_STEP, NOT_THE_BITS = "is not `r // 2", "is not at bit"
LOOK_ALIKES = [
    case("overlapping groups", gathered(f"r // 2 * 2 + {POSITION}"), NOT_THE_STEP),
    case("four of four", gathered(f"r // 4 * 4 + {POSITION}"), NOT_THE_STEP),
    case("strided groups", gathered(f"r // 2 + 4 * {POSITION}"), NOT_THE_STEP),
    case("mirrored positions", placed(f"3 - {POSITION}"), NOT_THE_STEP),
    case("high bits first", placed(f"({BYTE} >> (6 - r % 4 * 2)) & 3"), NOT_THE_BITS),
    case("low half only", placed(f"({BYTE} >> (r % 2 * 2)) & 3"), NOT_THE_BITS),
    case(
        "a byte a group",
        gathered(STEP.replace("r // 4]", "r // 2]")),
        NOT_THE_BITS,
        E=buffer((4, 4), "uint8"),
    ),
    case("one bit", placed(f"({BYTE} >> (r % 4 * 2)) & 1"), "depends on data"),
    case("three bits", placed(f"({BYTE} >> (r % 4 * 2)) & 7"), "depends on data"),
    case("overlapping bits", placed(f"({BYTE} >> (r % 4)) & 3"), "depends on data"),
    case("wider codes", gathered(STEP), "depends on data", E=buffer((4, 2), "uint16")),
    case("half a group", gathered(STEP, 7), "half a group"),
    case("too few bytes", gathered(STEP), "out of bounds", E=buffer((4, 1), "uint8")),
    case(
        "positions by dense row",
        gathered(STEP.replace("E[i", "E[j")),
        "rows of the dense operand",
        E=buffer((8, 2), "uint8"),
    ),
    case("both gathered", summed(f"A[i, {STEP}] * B[j, {STEP}]"), "of both", A=(4, 16)),
    case("scaled", summed(f"A[i, r] * B[j, {STEP}] * S[i, r // 4]"), "has scales", S=(4, 2)),
    case(
        "positions overwritten later",
        gathered(STEP) + "for i, j in T.grid(4, 8):\n    E[i, j] = T.cast(0, 'uint8')",
        "both an output and an operand",
        E=buffer((4, 8), "uint8"),
    ),
    case(
        "gather in the epilogue",
        summed("A[i, r] * B[j, r]")
        + "for i, j in T.grid(4, 8):\n    C[i, j] += A[i, T.cast(E[i, 0], 'int32') & 3]",
        "depends on data",
    ),
    case(
        "scatter",
        summed("A[i, r] * B[j, r]").replace("C[i, j]", "C[T.cast(E[0, 0], 'int32') & 3, j]"),
        "depends on data",
    ),
]


@pytest.mark.parametrize(("body", "parameters", "reason"), LOOK_ALIKES)
def test_look_alike(body, parameters, reason):
    with pytest.raises(Unsupported, match=reason):
        recognise(parse(body, **parameters))
