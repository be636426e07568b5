"""Interval arithmetic never contradicts a mask's elements, and decides those of a band."""

import operator

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st
from machines import CPU
from tvm.script import tirx as T

from tvm_tirx import tile
from tvm_tirx.workloads.attention.intervals import always_and_ever

SIDE, TILES = 8, 6
STEPS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "lt", "ge", "eq")},
    **{name: getattr(operator, name) for name in ("floordiv", "mod", "and_", "or_", "invert")},
}
numbers = st.recursive(
    st.sampled_from(["i", "j"]),
    lambda x: st.one_of(
        st.tuples(st.sampled_from(["add", "sub", "mul", "minimum"]), x, x),
        st.tuples(st.sampled_from(["add", "mul"]), x, st.sampled_from([-20, 3, 2**31 - 30])),
        st.tuples(st.sampled_from(["floordiv", "mod"]), x, st.integers(1, 9)),
        st.tuples(st.just("where"), st.tuples(st.just("lt"), x, x), x, x),
    ),
    max_leaves=4,
)
masks = st.recursive(
    st.tuples(st.sampled_from(["lt", "ge", "eq"]), numbers, numbers | st.integers(-9, 30)),
    lambda x: st.tuples(st.sampled_from(["and_", "or_"]), x, x) | st.tuples(st.just("invert"), x),
    max_leaves=3,
)
BAND = "and_", ("ge", "i", "j"), ("lt", ("sub", "i", "j"), 20)


def computed(node, library, **place):
    if not isinstance(node, tuple):
        return place.get(node, node)
    name, *operands = node
    step = STEPS.get(name) or getattr(library, name)
    return step(*(computed(x, library, **place) for x in operands))


def decided_and_exact(mask):
    """For each tile, whether all of its elements hold and whether any does."""

    def decide(out, m, n):
        i, j = m * SIDE + tile.arange(SIDE)[:, None], n * SIDE + tile.arange(SIDE)[None, :]
        for which, holds in enumerate(always_and_ever(computed(mask, tile, i=i, j=j))):
            tile.store(out, [which, m, n], tile.where(holds, 1, 0))

    @T.prim_func
    def main(out: T.Buffer((2, TILES, TILES), "int32")):
        for m in T.parallel(TILES):
            for n in T.parallel(TILES):
                decide(out, m, n)

    CPU.run(main, [found := np.full((2, TILES, TILES), 9, "int32")])
    i, j = np.indices((SIDE * TILES,) * 2, "int32")
    tiles = computed(mask, np, i=i, j=j).reshape(TILES, SIDE, TILES, SIDE)
    return found, np.stack([tiles.all((1, 3)), tiles.any((1, 3))])


@settings(max_examples=25)
@given(masks)
@example(("lt", ("add", "i", 2**31 - 30), 0))
def test_what_is_decided_is_so(mask):
    (always, ever), (every, some) = decided_and_exact(mask)
    assert (always <= every).all() and (some <= ever).all() and (ever <= 1).all()


def test_a_band_is_decided_exactly():
    np.testing.assert_array_equal(*decided_and_exact(BAND))
