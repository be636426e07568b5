"""What only looks like a product is refused, with its cause."""

import pytest
import tvm
from loops import check, parse
from programs import from_relax, matmul
from tvm import relax

from tvm_tirx.errors import Unsupported
from tvm_tirx.problem import recognise

PRODUCT = "for i, j, k in T.grid(4, 8, 6):\n    C[i, j] += A[i, k] * B[j, k]\n"


def in_nest(*lines):
    return "for i, j, k in T.grid(4, 8, 6):\n" + "".join(f"    {line}\n" for line in lines)


def after_product(*lines):
    return PRODUCT + "for i, j in T.grid(4, 8):\n" + "".join(f"    {line}\n" for line in lines)


def typed(operands, output):
    shapes = {"A": ((4, 6), operands), "B": ((8, 6), operands), "C": ((4, 8), output)}
    return {name: f"T.Buffer({shape}, '{dtype}')" for name, (shape, dtype) in shapes.items()}


def case(name, reason, body, **parameters):
    return pytest.param(body, parameters, reason, id=name)


CASES = [
    case("max", "no sum of products", in_nest("C[i, j] = T.max(C[i, j], A[i, k] * B[j, k])")),
    case("decay", "not by a plain sum", in_nest("C[i, j] = C[i, j] * 0.5 + A[i, k] * B[j, k]")),
    case("alternating", "not by a plain sum", in_nest("C[i, j] = A[i, k] * B[j, k] - C[i, j]")),
    case("doubling", "still computing", in_nest("C[i, j] += C[i, j] + A[i, k] * B[j, k]")),
    case("assigned", "overwritten", in_nest("C[i, j] = A[i, k] * B[j, k]")),
    case(
        "zeroed each step", "overwritten", in_nest("C[i, j] = 0.0", "C[i, j] += A[i, k] * B[j, k]")
    ),
    case(
        "zeroed at the second step",
        "under a condition",
        in_nest("if k == 1:", "    C[i, j] = 0.0", "C[i, j] += A[i, k] * B[j, k]"),
    ),
    case(
        "zeroed on the wrong axis",
        "under a condition",
        in_nest("if j == 0:", "    C[i, j] = 0.0", "C[i, j] += A[i, k] * B[j, k]"),
    ),
    case(
        "zeroed at each outer step",
        "overwritten",
        """
        for i, j, ko, ki in T.grid(4, 8, 2, 3):
            if ki == 0:
                C[i, j] = 0.0
            C[i, j] += A[i, ko * 3 + ki] * B[j, ko * 3 + ki]
        """,
    ),
    case("zeroed afterwards", "no sum", after_product("C[i, j] = 0.0")),
    case("a row beside it", "different parts", PRODUCT + "C[4, 0] = 1.0", C=(5, 8)),
    case(
        "accumulator zeroed once a row",
        "result of a sum",
        """
        for i in range(4):
            total = T.float32(0)
            for j in range(8):
                for k in range(6):
                    total += A[i, k] * B[j, k]
                C[i, j] = total
        """,
    ),
    case(
        "accumulator never zeroed",
        "before it is written",
        "S = T.alloc_buffer((4, 8))\n"
        + in_nest("S[i, j] += A[i, k] * B[j, k]")
        + "for i, j in T.grid(4, 8):\n    C[i, j] = S[i, j]",
    ),
    case(
        "partial sums",
        "differ in shape",
        in_nest("C[i, j] += A[i, k] * B[j, k]", "D[i, j, k] = C[i, j]"),
        D=(4, 8, 6),
    ),
    case(
        "triangular range",
        "under a condition",
        """
        for i, j in T.grid(4, 8):
            for k in range(i):
                C[i, j] += A[i, k] * B[j, k]
        """,
    ),
    case(
        "triangular guard",
        "under a condition",
        in_nest("if k <= i:", "    C[i, j] += A[i, k] * B[j, k]"),
    ),
    case(
        "range from data",
        "depends on data",
        PRODUCT.replace("8, 6", "8, L[0]"),
        L="T.Buffer((1,), 'int32')",
    ),
    case(
        "gather",
        "depends on data",
        in_nest("C[i, j] += A[L[i], k] * B[j, k]"),
        L="T.Buffer((4,), 'int32')",
    ),
    case(
        "predicate",
        "under a condition",
        in_nest("with T.sblock('C'):", "    T.where(k <= i)", "    C[i, j] += A[i, k] * B[j, k]"),
    ),
    case("output as operand", "still computing", in_nest("C[i, j] += C[i, k] * B[j, k]")),
    case(
        "operand overwritten later",
        "both an output and an operand",
        """
        S = T.alloc_buffer((4, 8))
        for i, j in T.grid(4, 8):
            S[i, j] = 0.0
            for k in range(6):
                S[i, j] += C[i, k] * B[j, k]
        for i, j in T.grid(4, 8):
            C[i, j] = S[i, j]
        """,
    ),
    case("neighbour in place", "still computing", after_product("C[i, j] += C[i, 7 - j]")),
    case(
        "old value of a neighbour",
        "at another element",
        "for i, j in T.grid(4, 8):\n    D[i, j] = C[i, 7 - j]\n" + PRODUCT,
        D=(4, 8),
    ),
    case(
        "chain of products",
        "result of a sum",
        PRODUCT + "for i, j, k in T.grid(4, 8, 8):\n    D[i, j] += C[i, k] * W[j, k]",
        W=(8, 8),
        D=(4, 8),
    ),
    case("side output", "differ in shape", PRODUCT + "D[0] = 1.0", D=(1,)),
    case("windows", "read in windows", in_nest("C[i, j] += A[i + k] * B[j, k]"), A=(9,)),
    case("rotated operand", "not affine", in_nest("C[i, j] += A[i, (k + j) % 6] * B[j, k]")),
    case("three factors", "has 3", in_nest("C[i, j] += A[i, k] * B[j, k] * D[k]"), D=(6,)),
    case("row sum", "has 1", in_nest("C[i, j] += A[i, k]")),
    case("computed operand", "is computed", in_nest("C[i, j] += T.tanh(A[i, k]) * B[j, k]")),
    case(
        "two summed axes",
        "do not merge",
        "for i, j, k, r in T.grid(4, 8, 3, 2):\n    C[i, j] += A[i, k, r] * B[j, r, k]",
        A=(4, 3, 2),
        B=(8, 2, 3),
    ),
    case("read past the end", "read out of bounds", in_nest("C[i, j] += A[i, k + 1] * B[j, k]")),
    case(
        "read before the start", "read out of bounds", in_nest("C[i, j] += A[i - 1, k] * B[j, k]")
    ),
    case("written past the end", "written out of bounds", PRODUCT, C=(4, 7)),
    case(
        "padded bias",
        "only a condition",
        after_product("C[i, j] += T.if_then_else(j < 5, D[j], 0.0)"),
        D=(5,),
    ),
    case("colliding writes", "may overlap", in_nest("C[i + j] += A[i, k] * B[j, k]"), C=(11,)),
    case("colliding strides", "apart", PRODUCT, C="T.Buffer((4, 8), strides=(4, 1))"),
    case("diagonal", "diagonal", in_nest("C[i, i] += A[i, k] * B[j, k]")),
    case(
        "index that overflows",
        "overflows",
        "for i, j, k in T.grid(300032, 8, 7168):\n    C[i, j] += A[i * 7168 + k] * B[j, k]",
        A="T.Buffer((T.int64(300032 * 7168),))",
        B=(8, 7168),
        C=(300032, 8),
    ),
    case(
        "narrowed operand",
        "from float32 to float16",
        in_nest("C[i, j] += T.cast(A[i, k], 'float16') * T.cast(B[j, k], 'float16')"),
    ),
    case(
        "float16 operand as bfloat16",
        "from float16 to bfloat16",
        in_nest("C[i, j] += T.cast(A[i, k], 'bfloat16') * T.cast(B[j, k], 'bfloat16')"),
        **typed("float16", "float32"),
    ),
    case("float64", "carried in float64", PRODUCT, **typed("float64", "float64")),
    case("int8 sum", "rounded to int8", PRODUCT, **typed("int8", "int8")),
    case("int8 product", "rounded to int8", PRODUCT, **typed("int8", "int32")),
    case("int32 operands", "int32 operand", PRODUCT, **typed("int32", "int32")),
    case(
        "explicit layout",
        "explicit layout",
        PRODUCT,
        A="T.Buffer((4, 6), layout=T.TileLayout(T.S[(4, 6):(1, 4)]))",
    ),
    case("opaque call", "tirx.call_extern", PRODUCT + "T.call_extern('int32', 'f', C.data)"),
    case("while", "While", PRODUCT + "while C[0, 0] > 0.0:\n    C[0, 0] -= 1.0"),
    case("elementwise", "no sum", "for i, j in T.grid(4, 8):\n    C[i, j] = A[i, 0] * B[j, 0]"),
    case(
        "long epilogue",
        "more than 256",
        after_product(*["C[i, j] = T.tanh(C[i, j]) * 2.0 + 1.0"] * 100),
    ),
    case("many stores", "more than 128", after_product(*["C[i, j] += 1.0"] * 200)),
    case(
        "growing index", "more than 200", after_product("x = i + j", *["x = x // 3 + x % 5"] * 30)
    ),
]


@pytest.mark.parametrize(("body", "parameters", "reason"), CASES)
def test_look_alike(body, parameters, reason):
    func = parse(body, **parameters)
    with pytest.raises(Unsupported, match=reason):
        recognise(func)


@pytest.mark.parametrize(
    "body",
    ["for i, j in T.grid(4, 7):\n    C[i, j] = 0.0\n" + PRODUCT, PRODUCT + "C[0, 0] = 1.0"],
    ids=["zeroed in part", "patched afterwards"],
)
def test_a_store_to_part_of_the_output_joins_the_epilogue(body):
    check(body)


def test_softmax_of_a_product():
    def scores(a, b):
        return relax.op.nn.softmax(relax.op.matmul(a, b))

    with pytest.raises(Unsupported, match="a sum depends on a maximum"):
        recognise(from_relax(scores, "float16", (8, 16), (16, 24)))


def test_scheduled_function():
    schedule = tvm.s_tir.Schedule(matmul(8, 8, 8))
    schedule.bind(schedule.get_loops("C")[0], "threadIdx.x")
    with pytest.raises(Unsupported, match="already scheduled"):
        recognise(schedule.mod["main"])


def test_splits_with_a_remainder():
    schedule = tvm.s_tir.Schedule(matmul(10, 8, 10, out_dtype="float32"))
    whole = str(recognise(schedule.mod["main"]))
    rows, columns, terms = schedule.get_loops("C")
    schedule.split(terms, [None, 4])
    _, within = schedule.split(rows, [None, 4])
    assert str(recognise(schedule.mod["main"])).replace("_0", "") == whole
    schedule.reorder(columns, within)
    with pytest.raises(Unsupported, match="`C` is written out of bounds"):
        recognise(schedule.mod["main"])
