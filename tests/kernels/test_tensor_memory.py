"""Sums that threads change between their dots, and consumers that take turns at the tensor cores.

Small integers and powers of two keep every sum exact.
"""

import re

import numpy as np
import pytest
from binaries import assert_lean, sass_of
from machines import ALL_CHECKERS, GPU, RARELY, poison
from tvm.script import tirx as T

import tvm_tirx
from tvm_tirx import tile, workloads
from tvm_tirx.transform.channels import channels_of
from tvm_tirx.transform.kernel import Kernel

ITEMS, STEPS, DEPTH, WIDTH = 3, 4, 16, 24
COUNTS = 3, 0, 4


def decayed(rows, change):
    """Each item starts from its `C`, and adds as many terms as its count says."""

    @T.prim_func
    def main(
        counts: T.Buffer((ITEMS,), "int32"),
        Q: T.Buffer((ITEMS, rows, DEPTH), "float16"),
        K: T.Buffer((STEPS, DEPTH, DEPTH), "float16"),
        V: T.Buffer((STEPS, DEPTH, WIDTH), "float16"),
        F: T.Buffer((STEPS, rows), "float32"),
        C: T.Buffer((ITEMS, rows, WIDTH), "float32"),
        Y: T.Buffer((ITEMS, rows, WIDTH), "float32"),
    ):
        for item in T.parallel(ITEMS):
            q = tile.load(Q, [item, 0, 0], (rows, DEPTH))
            total = tile.load(C, [item, 0, 0], (rows, WIDTH))
            seen = tile.zeros((rows,), "float32")
            for step in range(counts[item]):
                v = tile.load(V, [step, 0, 0], (DEPTH, WIDTH))
                scores = tile.dot(q, tile.load(K, [step, 0, 0], (DEPTH, DEPTH)))
                p = tile.maximum(scores, -3).astype("float16")
                factor = tile.load(F, [step, 0], (rows,))[:, None]
                if change == "rescale":
                    total = total * factor
                if change == "sometimes":  # noqa: SIM102 - The parser decides only this one.
                    if step % 2 == 1:
                        total = factor - total
                total = tile.dot(p, v, total)
                if change == "read":
                    seen += tile.max(total, 1)
            tile.store(Y, [item, 0, 0], total + seen[:, None])

    return main


def defined(change, counts, q, k, v, factors, c):
    for item, total in enumerate(c.astype(np.float64)):
        seen = 0
        for step in range(counts[item]):
            factor = factors[step, :, None]
            total = total * factor if change == "rescale" else total
            total = factor - total if change == "sometimes" and step % 2 else total
            total = total + np.maximum(q[item].astype(np.float64) @ k[step], -3) @ v[step]
            seen += total.max(1, keepdims=True) * (change == "read")
        yield total + seen


CASES = {  # rows, what threads do to the sum, and fields of the plan
    "turns at one slot": (256, "rescale", {"accumulators": 1}),
    "turns at two slots": (256, "rescale", {"accumulators": 2}),
    "turns at three slots": (256, "sometimes", {"accumulators": 3}),
    "turns and a read": (256, "read", {"accumulators": 1}),
    "turns and no change": (256, "none", {"accumulators": 1}),
    "three turns": (384, "rescale", {"consumers": 3, "accumulators": 2}),
    "launch control": (256, "rescale", {"scheduler": "launch_control"}),
    "one stage": (256, "rescale", {"stages": 1}),
    "one block": (128, "rescale", {}),
    "one consumer": (128, "sometimes", {"consumers": 1}),
    "one block and a read": (128, "read", {}),
}


def planned(name):
    rows, change, fields = CASES[name]
    return decayed(rows, change).with_attr("tvm_tirx.plan", {"consumers": 2} | fields)


def check_sums(name, run):
    (rows, change, _), rng = CASES[name], np.random.default_rng(0)
    shapes = (ITEMS, rows, DEPTH), (STEPS, DEPTH, DEPTH), (STEPS, DEPTH, WIDTH)
    operands = [rng.integers(-2, 3, shape).astype("float16") for shape in shapes]
    # A warp holds 32 rows. Most have one factor that is not 1, at another place in each.
    factors = np.ones((STEPS, rows), "float32")
    for step, first in np.ndindex(STEPS, rows // 32):
        factors[step, first * 32 + (9 * first + 8 * step) % 32] = rng.choice([-2, 0.5, 0, 1])
    factors[3, 5] = np.nan
    start = rng.integers(-9, 10, (ITEMS, rows, WIDTH)).astype("float32")
    inputs = np.array(COUNTS, "int32"), *operands, factors, start
    poison(out := np.empty_like(start))
    run(planned(name), [*inputs, out])
    np.testing.assert_array_equal(out, list(defined(change, *inputs)))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[RARELY] * (i > 0)) for i, name in enumerate(CASES)]
)
def test_a_sum_that_threads_change(name):
    def on_one_sm(func, arrays):
        tvm_tirx.simulate(func, "sm_100a", *arrays, check=ALL_CHECKERS, sm_count=1)

    check_sums(name, on_one_sm)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["one block", "one consumer", "one block and a read"])
def test_a_sum_that_threads_change_on_a_gpu(name):
    check_sums(name, GPU.run)


@pytest.mark.parametrize(
    "size, causal",
    [
        (128, True),
        *(pytest.param(*x, marks=RARELY) for x in [(128, False), (64, True), (64, False)]),
    ],
)
def test_attention_keeps_two_tiles_in_tensor_memory(size, causal):
    report = tvm_tirx.explain(workloads.attention(size, causal, target="sm_100a"), "sm_100a")
    channels = channels_of(Kernel.of(report.ir_after("specialise_warps")))
    assert {x.name for x in channels.values() if x.turns == 2} == {
        "accumulators",
        "results",
        "sums",
    }
    assert_lean(report)
    sass = sass_of(report)
    assert re.search(r"UTCHMMA tmem\[", sass)  # its A
    assert re.search(r"VOTE.ANY.*BRA.*LDTM.*FMUL.*STTM", sass, re.DOTALL)
