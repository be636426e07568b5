"""A symbolic size gets a few kernels, and the launcher picks a good one at every value."""

from dataclasses import replace
from math import inf

import numpy as np
import pytest
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from machines import GPU, assert_rounded, check_matmul, on_each_machine, poison, product_of
from programs import arguments, matmul
from tvm import te, tirx

import tvm_tirx
from tvm_tirx.planner.cost import estimate_us
from tvm_tirx.planner.machines import machine_of
from tvm_tirx.planner.portfolio import MOST_KERNELS, portfolio
from tvm_tirx.planner.products import ProductSpace
from tvm_tirx.planner.products.describe import describe
from tvm_tirx.planner.search import ranked_plans
from tvm_tirx.problem import recognise

SIZES = st.integers(64, 2048).map(lambda eighths: 8 * eighths)


def spaces(n, k, arch):
    product = describe(recognise(matmul("m", n, k)), arch, {})
    return lambda m: ProductSpace(replace(product, m=m))


@settings(max_examples=5)
@given(SIZES, SIZES, st.sampled_from(["sm_90a", "sm_100a"]), st.randoms())
def test_each_size_has_one_kernel_and_by_the_model_no_cliff(n, k, arch, rng):
    space_at = spaces(n, k, arch)
    choices = portfolio(space_at, {})
    starts, ends = zip(*sorted(span for choice in choices for span in choice.spans), strict=True)
    assert (*starts, inf) == (-inf, *ends) and len(choices) <= MOST_KERNELS
    for m in (round(2 ** rng.uniform(0, 14)) for _ in range(6)):
        (choice,) = (x for x in choices if any(a < m <= b for a, b in x.spans))
        is_off = any(a < m <= b for a, b in choice.unstreamed)
        plan, space = replace(choice.plan, stream_k=0) if is_off else choice.plan, space_at(m)
        best = ranked_plans(space, {}, 1)[0].microseconds
        assert estimate_us(plan, space.work(plan), machine_of(arch)) < 1.3 * best


@pytest.mark.parametrize("shape", [(4096, "n", 4096), (1024, 1024, "k")])
def test_any_one_size_may_be_the_symbolic_one(shape):
    report = tvm_tirx.explain(matmul(*shape, trans_a=True, trans_b=False), "sm_90a")
    name = next(size for size in shape if isinstance(size, str))
    assert f"{name} <= " in repr(report)


def test_fixed_fields_hold_for_every_kernel():
    func = matmul("m", 4096, 4096).with_attr("tvm_tirx.plan", {"tile_k": 32, "split_k": 1})
    plans = tvm_tirx.explain(func, "sm_90a").plans
    assert len(plans) > 1
    assert {(plan.tile_k, plan.split_k, plan.stream_k) for plan in plans} == {(32, 1, 0)}


@pytest.mark.gpu
@pytest.mark.parametrize("n, k", [(1032, 2056), (520, 4096)])
def test_both_ends_of_each_row_of_the_table_are_right(n, k):
    func = matmul("m", n, k)
    kernel, choices = GPU.build(func), portfolio(spaces(n, k, GPU.arch), {})
    ends = {span.last for choice in choices for span in choice.spans + choice.unstreamed}
    for m in (0, 1, *(end + more for end in ends if end < 3000 for more in (0, 1))):
        a, b, c = args = arguments(func, {"m": m})
        poison(c)
        GPU.call(kernel, args)
        assert_rounded(c, product_of(a, b), k)


@on_each_machine
@pytest.mark.parametrize("k", [0, 72, 2056])
def test_a_gradient_of_weights_at_any_number_of_tokens(machine, k):
    check_matmul(machine, (136, 72, "k"), sizes={"k": k}, trans_a=True, trans_b=False)


def scores_of_patches():
    """Attention's scores for the tokens of an image `s` wide, as `to_relax` sizes them."""
    s = tirx.Var("s", "int64")
    tokens, r = 1 + 8 * (s // 4), te.reduce_axis((0, 64), "r")
    q, k = (te.placeholder((2, tokens, 4, 64), "bfloat16", name) for name in "QK")

    def score(b, h, i, j):
        return te.sum(q[b, i, h, r].astype("float32") * k[b, j, h, r].astype("float32"), r)

    return te.create_prim_func([q, k, s, te.compute((2, 4, tokens, tokens), score, "S")])


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_a_size_may_be_an_expression(arch):
    target = tvm.target.Target({"kind": "cuda", "arch": arch})
    built = tvm.compile(scores_of_patches(), target, tir_pipeline="tvm_tirx")
    assert "cp.async.bulk.tensor" in built.mod.imports[0].inspect_source("cuda")


@on_each_machine
def test_a_size_that_is_an_expression_gives_the_right_product(machine):
    rng = np.random.default_rng(0)
    q, k = (rng.standard_normal((2, 41, 4, 64)).astype("bfloat16") for _ in "qk")
    scores = np.empty((2, 4, 41, 41), "float32")
    poison(scores)
    machine.run(scores_of_patches(), [q, k, 22, scores])
    expected = np.einsum("bihr,bjhr->bhij", q.astype(np.float64), k.astype(np.float64))
    assert_rounded(scores, expected, 64)
