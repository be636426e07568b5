"""An elementwise step reads 16-bit inputs in words or matrices, and still gets each element."""

import numpy as np
from binaries import assert_lean, sass_of
from machines import ALL_CHECKERS, guarded, in_fragments, on_each_machine
from tvm import tirx
from tvm.script import tirx as T

import tvm_tirx
from tvm_tirx import tile


@T.prim_func
def shifted_sum(
    X: T.Buffer((80, 48), "bfloat16"),
    R: T.Buffer((50, 85), "float16", strides=(86, 1)),
    bias: T.Buffer((85,), "float16"),
    Y: T.Buffer((4, 128, 80), "float32"),
):
    for m in T.parallel(4):
        turned = tile.load(X, [0, 0], (80, 128)).T.astype("float32")
        residual = tile.load(R, [m * 5 - 2, m * 5 - 2], (128, 80))
        tile.store(Y, [m, 0, 0], turned + residual + tile.load(bias, [m * 5 - 2], (80,)))


@on_each_machine
def test_pairs_that_are_whole_unaligned_or_cut_by_an_edge(machine):
    rng = np.random.default_rng(0)
    x = rng.integers(-99, 99, (80, 48)).astype("bfloat16")
    rows, bias = (guarded(rng.integers(-99, 99, x).astype("float16")) for x in ((50, 86), 85))
    y = np.full((4, 128, 80), np.nan, "float32")
    machine.run(in_fragments(shifted_sum), [x, rows[:, :85], bias, y], check=ALL_CHECKERS)
    added = np.pad(rows[:, :85], (2, 99)) + np.pad(bias, (2, 99))
    for actual, at in zip(y, range(0, 20, 5), strict=True):
        turned = np.pad(x.T.astype("float32"), ((0, 80), (0, 0)))
        np.testing.assert_array_equal(actual, turned + added[at : at + 128, at : at + 80])


def test_the_reads_are_wide():
    report = tvm_tirx.explain(in_fragments(shifted_sum), "sm_90a")
    assert_lean(report)
    assert "ld.global.b32" in report.ptx
    assert "LDSM.16.MT88.4" in (sass := sass_of(report)) and "LDS.U16" not in sass


def test_a_thread_reads_each_element_of_a_vector_once():
    m = tirx.Var("m", "int32")

    @T.prim_func
    def scaled(
        A: T.Buffer((m, 64), "float16"),
        rows: T.Buffer((m,), "float32"),
        columns: T.Buffer((m,), "float32"),
        Y: T.Buffer((m, 64), "float16"),
    ):
        for i in T.parallel(T.ceildiv(m, 64)):
            a = tile.load(A, [i * 64, 0], (64, 64))
            down = tile.load(rows, [i * 64], (64,))
            along = tile.load(columns, [i * 64], (64,))
            tile.store(Y, [i * 64, 0], tile.dot(a, a.T) * down[:, None] * along)

    assert sass_of(tvm_tirx.explain(scaled, "sm_90a")).count("LDG.E") <= 2 + 16
