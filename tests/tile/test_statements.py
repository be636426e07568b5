"""What a statement's type is, which operations it emits, and how a mistake is reported."""

import re
import runpy
import sys
from textwrap import indent

import numpy as np
import pytest
import tvm
from machines import CPU
from tvm.script import tirx as T

import tvm_tirx
from tvm_tirx import ScheduleError, tile
from tvm_tirx.ir import collect
from tvm_tirx.tile_ir import ops

HEADER = """\
from tvm.script import tirx as T
from tvm_tirx import tile
@T.prim_func
def main(A: T.Buffer((64, 64), "float16"), C: T.Buffer((64, 64), "float32"), n: T.int32):
    a, x = tile.load(A, [0, 0], (64, 64)), tile.zeros((64, 64))
"""


@pytest.fixture
def parse(tmp_path):
    def parsed(body):
        script = tmp_path / "kernel.py"
        script.write_text(HEADER + indent(body, "    ") + "\n")
        return runpy.run_path(str(script))["main"]

    return parsed


def result_of(function, *dtypes):
    found = []

    def record():
        found.append(function(*(tile.full((4, 8), 1, dtype) for dtype in dtypes)))

    @T.prim_func
    def main():
        record()

    return found[0]


@pytest.mark.parametrize(
    "a, b, result",
    [
        ("bfloat16", "float16", "float32"),
        ("float16", "float16", "float16"),
        ("float8_e4m3fn", "bfloat16", "float32"),
        ("float32", "float64", "float64"),
        ("int64", "float16", "float16"),
        ("int8", "int16", "int16"),
        ("uint8", "int16", "int16"),
        ("int32", "uint32", "uint32"),
        ("bool", "int8", "int8"),
        ("bool", "bool", "int32"),
    ],
)
def test_two_dtypes_meet(a, b, result):
    assert {result_of(lambda x, y: x + y, *pair).dtype for pair in ((a, b), (b, a))} == {result}


@pytest.mark.parametrize(
    "function, dtype, result",
    [
        (lambda x: x * 0.5, "bfloat16", "bfloat16"),
        (lambda x: 255 - x, "uint8", "uint8"),
        (lambda x: x * 0.5, "int8", "float32"),
        (lambda x: x / 2, "int32", "float32"),
        (lambda x: T.float32(2) * x, "float16", "float32"),
        (lambda x: T.int32(2) < x, "int8", "bool"),
        (lambda x: tile.where(x, 1, 2.0), "bool", "float32"),
        (lambda x: x & ~x, "bool", "bool"),
        (tile.exp, "float16", "float16"),
        (tile.sum, "int8", "int32"),
        (tile.sum, "uint16", "uint32"),
        (tile.sum, "bool", "int32"),
        (tile.sum, "int64", "int64"),
        (tile.sum, "bfloat16", "bfloat16"),
        (tile.max, "int8", "int8"),
        (lambda x: tile.min(x, 0, dtype=T.float32), "float16", "float32"),
        (lambda x: x @ x.T, "int8", "int32"),
    ],
)
def test_a_result_has_its_dtype(function, dtype, result):
    assert result_of(function, dtype).dtype == result


def described(op):
    match op:
        case ops.Dot():
            a, b = op.a.name + ".T" * op.transpose_a, op.b.name + ".T" * op.transpose_b
            return f"{op.result.name} {'+=' if op.accumulate else '='} {a} @ {b}"
        case ops.Store():
            return f"store {op.tile.name}" + ".T" * op.transpose
        case ops.Elementwise():
            loads = collect([op.value], tvm.ir.TensorLoad)
            reads = (f"{at.source.name}[{at.indices[0]},{at.indices[1]}]" for at in loads)
            return " ".join([op.tile.name, "<-", *reads])
    return f"{type(op).__name__.lower()} {op.tile.name} {ops.shape(op.tile)}"


@pytest.mark.parametrize(
    "body, expected",
    [
        ("x += tile.dot(a, a.T)", "x += a @ a.T"),
        ("x = x + a.T @ a + a @ a", "x += a.T @ a; x += a @ a"),
        ("x = tile.dot(a, a, x)", "x += a @ a"),
        ("x = tile.dot(a, a, x * 2)", "x <- x[i,j]; x += a @ a"),
        ("y = tile.dot(a, a, x)", "y <- x[i,j]; y += a @ a"),
        ("y = tile.dot(x.astype('float16'), a)", "lhs <- x[i,j]; y = lhs @ a"),
        ("x = tile.dot(x, x)", "dot = x @ x; x <- dot[i,j]"),
        ("a = tile.load(A, [n, 0], (64, 64))", "load a (64, 64)"),
        ("m = tile.max(x, 1)\n  x -= m[:, None]", "reduce m (64, 1); x <- x[i,j] m[i,0]"),
        ("m = tile.max(x, 0)\n  x -= m", "reduce m (1, 64); x <- x[i,j] m[0,j]"),
        ("y = x.reshape(4, 16, 64) + 1\n  y *= y", "y <- x[i,j]; y <- y[i,j] y[i,j]"),
        ("x = x.T", "new_x <- x[j,i]; x <- new_x[i,j]"),
        ("tile.store(A, [0, 0], x.astype('float16').T)", "store x.T"),
        ("tile.store(C, [0, 0], a)", "C_tile <- a[i,j]; store C_tile"),
    ],
)
def test_a_statement_in_a_loop_emits_no_more_than_it_needs(parse, body, expected):
    _, _, *emitted = ops.tile_ops(parse(f"for _ in range(n):\n  {body}").body)
    assert "; ".join(map(described, emitted)) == expected


MISTAKES = {
    "y = x + tile.zeros((32,))": r"shapes \(64, 64\) and \(32,\) do not match",
    "y = tile.zeros((n, 64))": "compile-time integer",
    "y = tile.zeros((0, 64))": "must be positive",
    "y = tile.zeros((64,), 'float128')": "not float128",
    "y = a.astype('int8') + 128": "128 does not fit int8",
    "y = a.astype('uint8') > -1": "-1 does not fit uint8",
    "y = a * 1e5": "does not fit float16",
    "y = a + 1e-9": "does not fit float16",
    "y = tile.full((4,), 0.5, 'int32')": "0.5 does not fit int32",
    "y = tile.full((4,), float('inf'), 'float8_e4m3fn')": "inf does not fit",
    "y = x // 2": "need integers, not float32",
    "y = x + C": "`tile.load` reads tensors",
    "y = tile.where(x, 1, 0)": "must be bool",
    "y = 0 < x < 1": "chained comparison",
    "y = not x": "use `&`, `|` and `~`",
    "y = min(x, x)": "is not a condition",
    "y = T.exp(x)": "needs a scalar",
    "y = x[0, 0, 0]": "indexed only by",
    "y = x[-65]": "has no index -65",
    "y = x.reshape(3, -1)": "cannot be reshaped",
    "y = tile.sum(x, 2)": "has no axis 2",
    "y = tile.broadcast_to(x, (64,))": "does not broadcast",
    "y = tile.take_along_axis(x, x, 0)": "must be integers",
    "y = tile.dot(a, a.reshape(32, 128))": r"not \(64, 64\) and \(32, 128\)",
    "y = tile.dot(a, a.astype('bfloat16'))": "not float16 and bfloat16",
    "y = tile.dot(a, a, a)": "gives a float32 tile .* acc is a float16 tile",
    "y = tile.dot_scaled(a, a, a, None)": "scales must be",
    "y = tile.dot_scaled(a, x, a, None)": "float32 scales take one column",
    "y = tile.load(A, [0, 0])": "needs a shape",
    "y = tile.load(A, [0], (64,))": "origin in A must be a list of 2",
    "y = tile.load(A, [0, 0.5], (64,))": "integer scalars",
    "y = tile.load(A, [0, 0], (2, 2, 2))": "more axes than A",
    "y = tile.load(A, [0, 0], (8, 8), cache=32)": "cache must be one of",
    "y = tile.descriptor(A, (8, 8)).load([0, 0], padding='nan')": "pads with zero",
    "y = tile.load_im2col(A, 0, 0, [0])": "needs an im2col descriptor",
    "y = tile.gather(A, x, 0, 64)": "vector of integers",
    "d = tile.descriptor(A, (8, 8), round_f32_to_tf32=True)": "needs float32",
    "d = tile.make_tensor_descriptor(A, [n, n], [1, n], (8, 8))": "last stride",
    "tile.descriptor(C, (32, 64)).store([0, 0], x)": r"blocks of \(32, 64\)",
    "tile.store(C, [0, 0], x, reduce='xor')": "for float32, reduce must be",
    "tile.store(C, [0, 0], 'x')": "must be a tile or a scalar",
    "y = tile.load(A + n * 64)": "there are no pointers",
    "y = tile.load(A + tile.arange(64))": "there are no pointers",
    "y = A[x, 0]": "must be an integer, or a tile of integers",
    "y = A[tile.arange(4)]": "needs 2 indices",
    "y = tile.load(A, [0, 0], (8, 8), mask=x > 0)": "do not match",
    "y = tile.atomic_add(C, [0, 0], x)": "does not return the old value",
    "y = x.to(tile.int16, bitcast=True)": "float32 has 32 bits and int16 has 16",
    "y = x.item()": "only a tile of one element",
    "y = tile.sort(x, 1, n > 0)": "descending must be True or False",
    "y = tile.topk(x, 65)": "k must be from 1 to the axis's extent of 64",
    "y = tile.histogram(x, 4)": "counts integers",
    "y = tile.rand(0.5, tile.arange(4))": "a seed must be an integer",
    "y = tile.cat(x, x[:, :3])": "may differ only in axis 0",
    "y, z = tile.split(x)": "needs a last axis of 2",
    "y = tile.reduce((x, x[0]), 0, max)": "need one shape",
    "y = tile.reduce((x, x), 0, lambda p, q, r, s: p)": "must give 2 values, not 1",
    "y = tile.reduce(x, 0, lambda p, q: p + q + x[0, 0])": "only its operands and scalars",
    "y = tile.reduce(x > 0, 0, lambda p, q: p / q)": "gives float32 for a tile of bool",
    "y = a.reshape(2, 32, 64) @ a.reshape(2, 32, 64)": r"\(\.\.\., K, N\)",
    "s = 0\ns += tile.sum(x)": "scalar of int32, so it cannot hold a float32",
    "return x": "cannot return a float32 tile",
    "return x, a": r"cannot return \(a float32 tile",
    "y = tile.load(A, [0, 0], (8, 8), eviction_policy='last')": "eviction_policy must be one of",
    "tile.static_assert(x.shape[0] == 32, 'short')": "static assertion failed: short",
    "tile.dot(a, a, x)": "changes nothing",
    "C[0, 0] = x": "needs a scalar",
    "y, z = x": "cannot be unpacked",
    "if x > 0: pass": "branch needs a scalar condition",
    "while x > 0: pass": "needs a scalar",
    "for k in range(n): x = a": "x is a float32 tile .* new value is a float16 tile",
    "for k in range(n): x = tile.sum(x, 0)": r"new value is a float32 tile of shape \(64,\)",
    "for k in range(n): x = 0": "new value is not a tile",
    "s = 0.0\nfor k in range(n): s += x": "needs a scalar",
    "d = tile.descriptor(A, (8, 8))\nif n > 0: d = tile.descriptor(C, (8, 8))": "cannot change",
}


@pytest.mark.parametrize("body", MISTAKES)
def test_a_mistake_is_reported_at_its_line(parse, body):
    line = len((HEADER + body).splitlines())
    with pytest.raises(ScheduleError, match=rf"kernel\.py:{line}: .*{MISTAKES[body]}"):
        parse(body)


@pytest.mark.parametrize(
    "body, remedy",
    [
        ("m = tile.program_id(0)", r"for pid in T\.parallel"),
        ("y = tile.make_block_ptr(A)", "pass the tensor and an origin"),
        ("y = tile.sum(x, axes=0)", "unexpected keyword argument 'axes'"),
    ],
)
def test_a_script_prints_what_tvm_reports(parse, capsys, monkeypatch, body, remedy):
    with pytest.raises(tvm.error.DiagnosticError) as caught:
        parse(body)
    monkeypatch.delenv("PYTEST_CURRENT_TEST")
    tvm.tvm_wrap_excepthook(sys.__excepthook__)(caught.type, caught.value, None)
    assert re.search(rf"{remedy}.*\n.*kernel\.py:6", capsys.readouterr().err)


HABITS = {
    "y = x * A.stride(0)": "there are no pointers",
    "y = x.to(A.type.element_ty)": r"is `X\.dtype`",
    "y = tile.load(A)": r"`X\[i\]` reads a scalar",
    "y = x.float()": r"`x\.to\(dtype\)` converts",
    "y = x * min(n, 4)": r"write `T\.min`",
}


@pytest.mark.parametrize("body", HABITS)
def test_a_habit_from_triton_gets_a_hint(parse, body):
    with pytest.raises(
        tvm.error.DiagnosticError, match=rf"(?s)kernel\.py:6.*hint: .*{HABITS[body]}"
    ):
        parse(body)


@pytest.mark.parametrize(
    "theirs, ours",
    [
        ("y = x.to(A.dtype.element_ty)", "y = x.astype('float16')"),
        ("if n > 0: return None", "if n > 0: return"),
        (
            "y = tile.load(A, [n, 0], (8, 8), eviction_policy='evict_last', padding_option='nan')",
            "y = tile.load(A, [n, 0], (8, 8), eviction='last', padding='nan')",
        ),
        ("y = tile.load(A, [n, tile.arange(8)], cache_modifier='.cg')", "y = A[n, tile.arange(8)]"),
        ("tile.store(C, [n, 0], x, boundary_check=(0, 1))", "tile.store(C, [n, 0], x)"),
    ],
)
def test_a_spelling_of_tritons_means_the_same(parse, theirs, ours):
    tvm.ir.assert_structural_equal(parse(theirs), parse(ours))


def test_calling_a_function_says_how_to_build_it(parse):
    func, array = parse("tile.store(C, [0, 0], x)"), np.zeros((64, 64), "float32")
    for tensor in (array, tvm.runtime.tensor(array)):
        with pytest.raises(TypeError, match=r"cannot run on tensors.*tvm\.compile"):
            func(tensor, tensor, 1)
    with pytest.raises(TypeError, match=r"takes no `\[grid\]`.*tvm\.compile"):
        func[(4,)]
    assert func(tvm.tirx.const(1)).op.same_as(func)


@pytest.mark.parametrize("target", ["llvm", "sm_90a"])
@pytest.mark.parametrize(
    "jump, reason", [("break", "no order to `break`"), ("return n", "returns no value")]
)
def test_a_jump_with_no_meaning_is_refused(parse, target, jump, reason):
    func = parse(f"for m in T.parallel(4):\n  if n > m: {jump}\n  tile.store(C, [m, 0], x[0])")
    with pytest.raises(ScheduleError, match=reason):
        tvm_tirx.lower(func, target)


def test_an_inline_function_cannot_return_for_its_kernel():
    @T.inline
    def helper(n):
        if n > 0:
            return

    with pytest.raises(ScheduleError, match="put the rest of it in an `else`"):

        @T.prim_func
        def main(n: T.int32):
            helper(n)


def test_a_string_in_a_shape_names_a_size():
    shape = ("rows", 8)

    @T.prim_func
    def main(
        X: T.Buffer(("n",), "int32"), Y: T.Buffer(shape, "int32"), Z: T.Buffer(shape, "int32")
    ):
        tile.store(Z, [0, 0], tile.load(Y, [0, 0], (4, 8)) + n)  # noqa: F821

    x, y, z = (np.ones(size, "int32") for size in (5, (3, 8), (3, 8)))
    CPU.run(main, [x, y, z])
    assert (z == 6).all()
    with pytest.raises(ValueError, match=r"Z\.shape\[0\]"):
        CPU.run(main, [x, y, z[:2]])


def test_a_name_takes_a_new_type_in_its_own_block(parse):
    func = parse("x = tile.sum(x, 0)\nx = x.astype('int8')\ntile.store(C, [0, 0], x)\nx = n")
    *_, cast, _, _ = ops.tile_ops(func.body)
    assert (cast.tile.name, cast.tile.dtype, cast.tile.span.line) == ("x", "int8", 7)


def test_llvm_refuses_a_map_in_memory_at_its_line(parse):
    func = parse("d = tile.reinterpret_tensor_descriptor(C, (64, 64), 'float16')")
    with pytest.raises(ScheduleError, match=r"kernel\.py:6: only a GPU"):
        tvm_tirx.lower(func, "llvm")


def test_tiles_need_a_kernel():
    with pytest.raises(ScheduleError, match="only in the body"):
        tile.sum(tile.zeros((4, 4)))


def test_a_printed_program_parses_back(parse):
    func = parse("x += a @ a.T\ntile.store(C, [n, 0], tile.exp2(x), mask=tile.arange(64) < n)")
    tvm.ir.assert_structural_equal(tvm.script.from_source(func.script()), func)
    func = parse("if tile.xor_sum(x > 0): C[tile.arange(64), n] = tile.cumsum(x[3])")
    tvm.ir.assert_structural_equal(tvm.script.from_source(func.script()), func)


NOT_ON_A_GPU = {
    "if C[0, 0] > 0: tile.store(C, [0, 0], x)": "cannot give a scalar",
    "s = C[0, 0]\ntile.store(C, [0, 0], x + s)": "cannot give a scalar",
    "tile.store(C, [T.int32(C[0, 0]), 0], x)": "cannot give a scalar",
    "tile.store(C, [0, 0], tile.sum(tile.load(A, [n, 0], (8, 2**20)), 1))": "the limit is 256",
    "tile.store(C, [0, 0], tile.load(A, [0, 0], (256, 64)) @ tile.load(A, [0, 0], (64, 256)))": (
        "needs .* registers"
    ),
}


@pytest.mark.parametrize("body", NOT_ON_A_GPU)
def test_what_would_race_or_spill_is_refused(parse, body):
    with pytest.raises(ScheduleError, match=NOT_ON_A_GPU[body]):
        tvm_tirx.lower(parse(body), "sm_90a")


@pytest.mark.parametrize(
    "body",
    [
        "if n > 0: tile.store(C, [0, 0], x + C[0, 0])\nelse: tile.store(C, [0, 0], x - C[0, 0])",
        "tile.store(C, [0, 0], tile.zeros((1, 64)))",
    ],
    ids=["in place in both branches", "no shared memory"],
)
def test_it_assembles(parse, body):
    assert tvm_tirx.explain(parse(body), "sm_90a").cubin
