"""Which tensors of a kernel may share memory. The launcher's checks run alone, on the CPU."""

from functools import cache

import numpy as np
import pytest
import tvm
from hypothesis import given
from hypothesis import strategies as st
from tvm.script import tirx as T

from tvm_tirx import tile
from tvm_tirx.driver.compiler import compile_function
from tvm_tirx.driver.pipeline import bind_target
from tvm_tirx.ir import seq
from tvm_tirx.ir.host_queries import lower_host_queries

SQUARE = (256, 256)


def launcher_only():
    lower, *_ = tvm.tirx.get_tir_pipeline("tirx")
    _, *finalizers = tvm.tirx.get_tir_pipeline("tvm_tirx")
    queries = tvm.tirx.transform.Apply(lower_host_queries)
    return tvm.transform.Sequential([lower, queries]), *finalizers


tvm.tirx.register_tir_pipeline("launcher_only", launcher_only)


def checks_of(func):
    (bound,) = bind_target(func, "sm_90a").functions.values()
    body = seq(compile_function(bound).checks)
    only_checks = tvm.tirx.PrimFunc(func.params, body).with_attr("global_symbol", "main")
    return tvm.tirx.build(only_checks, "llvm", pipeline="launcher_only").main


def program(value, in_place):
    """Each work item stores `value(X, row, column)`, to Y or else to X."""

    def pick(x, y):
        return x if in_place else y

    @T.prim_func
    def main(X: T.Buffer(SQUARE, "float32"), Y: T.Buffer(SQUARE, "float32")):
        for m in T.parallel(2):
            for n in T.parallel(2):
                tile.store(pick(X, Y), [m * 128, n * 128], value(X, m * 128, n * 128))

    return main.with_attr("tvm_tirx.allow_tf32", True)


def block(X, row, column):
    return tile.load(X, [row, column], (128, 128))


def own(X, row, column):
    return block(X, row, column) * X[row + 3, column]


def by_data(X, row, column):
    return tile.gather(X, tile.load(X, [row, column], (128,)).astype("int32"), column, 128)


SHARED = {
    "neighbour": lambda X, row, column: block(X, row + 1, column),
    "transposed": lambda X, row, column: block(X, column, row).T,
    "scalar": lambda X, row, column: block(X, row, column) * X[0, 0],
    "product": lambda X, row, column: tile.dot(block(X, row, 0), block(X, column, 0).T),
}


def arrays():
    """Two that are apart, and one that overlaps the first."""
    memory = np.zeros((512, 256), np.float32)
    return memory[:256], memory[256:], memory[128:384]


def test_an_elementwise_program_may_run_in_place():
    x, y, shifted = arrays()
    checks_of(program(own, in_place=True))(x, y)
    checks = checks_of(program(own, in_place=False))
    checks(x, y)
    for overlapping in (x, shifted):
        with pytest.raises(ValueError, match=r"Y overlaps the operand X.*store one parameter"):
            checks(x, overlapping)


@pytest.mark.parametrize("value", SHARED.values(), ids=SHARED)
def test_what_other_work_items_read_may_not_be_overwritten(value):
    x, y, _ = arrays()
    with pytest.raises(ValueError, match="may read a part of X that another one stores"):
        checks_of(program(value, in_place=True))(x, y)
    checks = checks_of(program(value, in_place=False))
    checks(x, y)
    with pytest.raises(ValueError, match="Y overlaps the operand X"):
        checks(x, x)


def test_only_the_author_may_share_memory_where_data_decides():
    x, y, _ = arrays()
    checks_of(program(by_data, in_place=True))(x, y)
    with pytest.raises(ValueError, match="Y overlaps the operand X"):
        checks_of(program(by_data, in_place=False))(x, x)


def test_sums_into_one_place_and_reads_of_another_part_are_legal():
    @T.prim_func
    def main(X: T.Buffer(SQUARE, "float32"), Y: T.Buffer(SQUARE, "float32")):
        for n in T.parallel(2):
            part = block(X, 128, n * 128)
            tile.store(X, [0, 0], part, reduce="add")
            made = tile.make_tensor_descriptor(Y.ptr_to([0, 0]), SQUARE, (256, 1), (128, 128))
            made.store([0, n * 128], part)

    checks_of(main)(*arrays()[:2])


def test_rows_of_fp4_must_turn_out_to_be_whole_bytes():
    width = T.int32()

    @T.prim_func
    def main(X: T.Buffer((64, width), "float4_e2m1fn"), Y: T.Buffer((64, 64), "float32")):
        tile.store(Y, [0, 0], tile.load(X, [0, 0], (64, 64)).astype("float32"))

    checks, y = checks_of(main), np.zeros((64, 64), np.float32)
    checks(tvm.runtime.empty((64, 32), "float4_e2m1fn"), y)
    with pytest.raises(ValueError, match="X holds fp4, so each of its rows"):
        checks(tvm.runtime.empty((64, 33), "float4_e2m1fn"), y)


def plain_product(value, outputs=1):
    """Each tensor has strides of its own, and there are `outputs` of `value(sum, R, i, j)`."""
    x, w, r, *ys = (
        tvm.tirx.decl_buffer((8, 8), "float16", name, strides=(tvm.tirx.Var("pitch", "int32"), 1))
        for name in "XWRYZ"[: 3 + outputs]
    )
    i, j, k = (tvm.tirx.Var(name, "int32") for name in "ijk")
    total = tvm.tirx.decl_buffer((1,), "float16", "total", scope="local")
    add = tvm.tirx.BufferStore(total, total[0] + x[i, k] * w[j, k], [0])
    body = seq(
        tvm.tirx.AllocBuffer(total),
        tvm.tirx.BufferStore(total, tvm.tirx.const(0, "float16"), [0]),
        tvm.tirx.For(k, 0, 8, tvm.tirx.ForKind.SERIAL, add),
        [tvm.tirx.BufferStore(y, value(total[0], r, i, j), [i, j]) for y in ys],
    )
    for index in (j, i):
        body = tvm.tirx.For(index, 0, 8, tvm.tirx.ForKind.SERIAL, body)
    return tvm.tirx.PrimFunc([x, w, r, *ys], body).with_attr("global_symbol", "main")


@cache
def checks_of_two_outputs():
    return checks_of(plain_product(lambda total, r, i, j: total + r[i, j], outputs=2))


def square():
    return np.zeros((8, 8), "float16")


views = st.tuples(st.integers(0, 200), st.sampled_from([0, 4, 8, 16, 24, 48]))


@given(views, views, st.sampled_from([0, 2, 4]))
def test_no_output_shares_an_element_but_with_its_own_residual(first, second, other):
    memory = np.zeros(1024, "float16")
    places = [
        start + pitch * np.arange(8)[:, None] + np.arange(8) for start, pitch in (first, second)
    ]
    args = [square() for _ in range(5)]
    args[3], args[other] = (
        np.lib.stride_tricks.as_strided(memory[start:], (8, 8), (2 * pitch, 2))
        for start, pitch in (first, second)
    )
    written = places if other == 4 else places[:1]
    repeats = any(np.unique(x).size < 64 for x in written)
    shares = np.intersect1d(*places).size and not (other == 2 and first == second)
    if repeats or shares:
        with pytest.raises(ValueError, match="overlap"):
            checks_of_two_outputs()(*args)
    elif first[1] == second[1] and (first[0] - second[0]) % 8 == 0 and first[1] >= 8:
        checks_of_two_outputs()(*args)  # Columns of one matrix may lie side by side.


def test_an_output_may_be_a_residual_only_if_that_is_read_where_it_is_written():
    x, w, y = square(), square(), square()
    checks_of(plain_product(lambda total, r, i, j: total + r[i, j]))(x, w, y, y)
    with pytest.raises(ValueError, match="Y overlaps the operand R"):
        checks_of(plain_product(lambda total, r, i, j: total + r[j, i]))(x, w, y, y)
