"""The bits that are traced through an expression, and then moved, are the expression's."""

import operator

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from tvm import ir, tirx

from tvm_tirx.ir import collect, op_name, statements
from tvm_tirx.ir.numeric import evaluate
from tvm_tirx.transform.lower_tiles.bits import assembled, traced

WORD = tirx.Var("word", "int32")
WORDS = np.random.default_rng(0).integers(-(2**31), 2**31, 64)
SHIFTS = st.sampled_from([operator.rshift, operator.lshift])
JOINS = st.sampled_from([operator.and_, operator.or_, operator.xor, operator.add])
BY_POWERS = st.sampled_from([operator.floordiv, operator.mod, operator.mul])
NARROW = st.sampled_from(["int8", "uint8", "int16", "uint16"])
MASKS = st.builds(lambda size, at: 2**size - 1 << at, st.integers(1, 8), st.integers(0, 22))


def steps(inner):
    return st.one_of(
        st.builds(lambda f, x, count: f(x, count), SHIFTS, inner, st.integers(0, 31)),
        st.builds(lambda f, x, other: f(x, other), JOINS, inner, MASKS | inner),
        st.builds(lambda f, x, count: f(x, 2**count), BY_POWERS, inner, st.integers(1, 8)),
        st.builds(lambda x, dtype: x.astype(dtype).astype("int32"), inner, NARROW),
    )


def run(code, word):
    """The word's values, and the number of `lop3`s that it takes."""
    registers = {}

    def value(expr):
        return evaluate(expr, lambda x: WORDS if x.same_as(WORD) else registers[x.source])

    calls = [x.value for x in statements(code) if isinstance(x, tirx.Evaluate)]
    for call in calls:
        assert "lop3" in op_name(call)
        target, a, b, c, *_ = (x for x in call.args if not isinstance(x, ir.StringImm))
        registers[collect(target, ir.TensorLoad)[0].source] = value(a) & value(b) ^ value(c)
    return value(word), len(calls)


@given(*[st.recursive(st.just(WORD), steps, max_leaves=4)] * 2)
def test_two_halves_are_assembled_exactly(low, high):
    actual, _ = run(*assembled(traced(low)[:16] + traced(high)[:16]))
    halves = [evaluate(x, lambda _: WORDS) & 0xFFFF for x in (low, high)]
    np.testing.assert_array_equal(actual, halves[0] | halves[1] << 16)


def test_each_spelling_of_two_nibbles_takes_one_mask():
    for low, high in (WORD >> 4 & 15, WORD >> 20 & 15), (WORD // 16 % 16, (WORD << 8) >> 28 & 15):
        actual, masks = run(*assembled(traced(low)[:16] + traced(high)[:16]))
        assert masks == 1 and np.array_equal(actual, WORDS >> 4 & 0xF000F)
