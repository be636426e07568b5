"""A sum of exponentials that runs beside its maximum keeps the source's results."""

import re

import numpy as np
import pytest
from dense import (
    BF16,
    F32,
    INF,
    NAN,
    M,
    N,
    check,
    drawn,
    f32,
    for_graphs,
    linear,
    mapped,
    program,
    reduced,
)
from machines import on_each_machine
from tvm import te, tirx

import tvm_tirx
from tvm_tirx.planner import cuts, tile_programs
from tvm_tirx.planner.streams import divide, tiles

LONG = 20011


def awkward_rows(length, dtype=F32):
    x = np.random.default_rng(0).normal(0, 3, (20, length))
    middle = length // 2
    x[0], x[1, :middle], x[2, middle:], x[3, :-1] = -INF, -INF, -INF, -INF
    x[4, 3], x[5, -1], x[6, 0], x[7, -1], x[8] = INF, INF, NAN, NAN, NAN
    x[9, middle], x[10], x[11, [1, -1]], x[12] = 3e38, -3e38, 1e20, -1e30
    x[13] *= 1e9
    x[14] += 1e4
    x[15] -= 3e6
    x[16] = np.linspace(-300, 300, length)
    x[17, :middle], x[17, -1] = -3e38, 3e38
    x[18] = np.finfo(F32).min
    with np.errstate(over="ignore"):
        return x.astype(dtype)


def statistics(x, logit=f32, power=te.exp, seen=None):
    """The maximum, the sum, and the terms of the sum."""
    logits = te.compute(
        x.shape,
        lambda i, j: (
            tirx.if_then_else(seen(i, j), logit(x[i, j]), -INF) if seen else logit(x[i, j])
        ),
    )
    top = reduced(te.max, x.shape[:1], x.shape[1], lambda i, j: logits[i, j], "top")
    terms = te.compute(x.shape, lambda i, j: power(logits[i, j] - top[i]), "terms")
    return top, reduced(te.sum, x.shape[:1], x.shape[1], lambda i, j: terms[i, j]), terms


FORMS = {
    "plain": {},
    "scaled down": dict(logit=lambda x: f32(x) * 0.125),
    "scaled up": dict(logit=lambda x: f32(x) * 4),
    "temperature": dict(power=lambda x: te.exp(x / 0.7)),
    "cold": dict(power=lambda x: te.exp(x * 100)),
    "soft cap": dict(logit=lambda x: 30 * te.tanh(f32(x) / 30)),
    "base 2": dict(power=tirx.exp2),
    "masked": dict(seen=lambda i, j: j < (i - 1) * 1200),
}

# The source adds 20,011 terms in turn, and each add may round by 2 ** -24.
TOLERANCE = 1e-4


@for_graphs
@pytest.mark.parametrize("name", FORMS)
def test_long_rows(machine, name):
    func = program(lambda x: statistics(x, **FORMS[name])[:2], (20, LONG))
    check(machine, func, [awkward_rows(LONG)], TOLERANCE)


def softmax(x):
    _, total, terms = statistics(x)
    return te.compute(x.shape, lambda i, j: (terms[i, j] / total[i]).astype(x.dtype))


SOFTMAX = program(softmax, (M, N))


@for_graphs
@pytest.mark.parametrize("length", [256, 257, 4097])
def test_a_symbolic_row_of_each_class(machine, length):
    assert check(machine, SOFTMAX, [awkward_rows(length)], 2e-6, M=20, N=length) == ["rows"]


@for_graphs
def test_a_row_with_no_terms(machine):
    check(machine, program(lambda x: statistics(x)[:2], (3, N)), 1, N=0)


@for_graphs
def test_a_row_that_is_divided(machine):
    length = 300_007
    func, x = program(lambda x: statistics(x)[:2], (6, length)), awkward_rows(length)
    assert check(machine, func, [x[[0, 1, 5, 6, 11, 17]]], 10 * TOLERANCE) == ["rows"] * 2


@for_graphs
@pytest.mark.parametrize("weigh", ["input", "gap"])
def test_a_weighted_sum(machine, weigh):
    def define(x, w):
        top, total, terms = statistics(x)
        factor = {"input": lambda i, j: w[j], "gap": lambda i, j: x[i, j] - top[i]}[weigh]
        return reduced(te.sum, (20,), LONG, lambda i, j: terms[i, j] / total[i] * factor(i, j))

    func = program(define, (20, LONG), (LONG,))
    check(machine, func, [awkward_rows(LONG), drawn(func, 2)[1]], TOLERANCE)


@for_graphs
@pytest.mark.parametrize("offset", ["floor", "other", "unmasked"])
def test_an_offset_that_is_not_just_the_maximum(machine, offset):
    def define(x):
        top = reduced(te.max, (20,), LONG, lambda i, j: x[19 - i if offset == "other" else i, j])
        top = mapped(top, lambda value: te.max(value, 0.0)) if offset == "floor" else top
        return reduced(
            te.sum,
            (20,),
            LONG,
            lambda i, j: tirx.if_then_else(
                j < (i - 1) * 1000 if offset == "unmasked" else True, te.exp(x[i, j] - top[i]), 0.0
            ),
        )

    check(machine, program(define, (20, LONG)), [awkward_rows(LONG)], TOLERANCE)


@for_graphs
def test_rows_that_are_masked_whole_may_give_zero(machine):
    def define(x):
        top = reduced(te.max, (20,), LONG, lambda i, j: x[i, j])
        return reduced(
            te.sum,
            (20,),
            LONG,
            lambda i, j: tirx.Select(x[i, j] == -INF, 0.0, te.exp(x[i, j] - top[i])),
        )

    check(machine, program(define, (20, LONG)), [awkward_rows(LONG)], TOLERANCE)


@for_graphs
@pytest.mark.parametrize("columns", [100, 5003])
def test_the_log_sum_exp_of_a_product(machine, columns):
    def define(x, w, bias):
        dots = linear(x, w)
        top, total, _ = statistics(te.compute(dots.shape, lambda i, j: dots[i, j] + bias[j]))
        return te.compute((M,), lambda i: top[i] + te.log(total[i]))

    func = program(define, (M, 72), (columns, 72), ((columns,), F32), dtype=BF16)
    x, w, bias = drawn(func, 3, M=70)
    x[0, 0], x[1, 0], x[2], bias[:64] = NAN, INF, x[2] * 2.0**60, -INF
    assert check(machine, func, [x, w, bias], 1e-5, M=70)[0] == "rows with 1 dots"


@on_each_machine
def test_a_deep_product_takes_wide_tiles_that_a_cluster_shares(machine, monkeypatch):
    def define(x, w):
        top, total, _ = statistics(linear(x, w))
        return te.compute(top.shape, lambda i: top[i] + te.log(total[i]))

    large = tvm_tirx.explain(program(define, (12000, 792), (25000, 792), dtype=BF16), "sm_90a")
    assert re.search(r"tile_n=256, .* cluster_n=2", str(large))
    monkeypatch.setattr(cuts._Cutter, "best_groups", lambda self: [frozenset(self.nodes)])
    monkeypatch.setattr(tiles, "_suits_wide_tiles", lambda *_: True)
    monkeypatch.setattr(tile_programs._LegalForm, "_clusters", lambda *_: [{"cluster_n": 2}])
    monkeypatch.setattr(divide, "_MOST_PARTS", 2)  # They take three steps and two.
    func = program(define, (300, 264), (1032, 264), dtype=BF16)
    assert "grid [2, 3], clusters of 2" in str(tvm_tirx.explain(func, machine.arch))
    check(machine, func, 2, 1e-5)


@for_graphs
def test_what_a_guard_leaves_unread_may_be_nan(machine):
    def define(x, w, lengths):
        top = reduced(te.max, (4,), N, lambda i, j: tirx.Select(j < lengths[i], x[i, j], -INF))
        return reduced(
            te.sum,
            (4,),
            N,
            lambda i, j: tirx.if_then_else(j < lengths[i], te.exp(x[i, j] - top[i]) * w[i, j], 0.0),
        )

    func = program(define, (4, N), (4, N), ((4,), "int32"))
    x, w = drawn(func, 2, N=50)
    x[:, 20:] = w[:, 20:] = NAN
    check(machine, func, [x, w, np.int32([0, 1, 7, 20])], 1e-6, N=50)
