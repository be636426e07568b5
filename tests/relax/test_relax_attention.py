"""`nn.attention` against PyTorch in float64, unfused and as tile programs."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
import tvm
from machines import RARELY
from relax_models import assert_close, built, check, module, normal, with_kernels
from tvm import relax, tirx
from tvm.relax import op

from tvm_tirx import explain
from tvm_tirx.relax import attention

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
ON_GPU = pytest.param("cuda", marks=pytest.mark.gpu)
in_each_way = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("tiles", marks=RARELY), ON_GPU], indirect=True
)


def attended(q, k, v, bias=None, scale=None, causal_mask=None, window_size=None):
    """On (batch, length, heads, head size), with Relax's options."""
    queries, keys = q.shape[1], k.shape[1]
    mask = q.new_zeros(queries, keys) if bias is None else bias
    if causal_mask:
        last = torch.arange(queries)[:, None] + (causal_mask != "TopLeft") * abs(keys - queries)
        behind = last - torch.arange(keys)
        mask = mask.where((behind >= 0) & (behind < (window_size or math.inf)), -math.inf)
    heads = (x.transpose(1, 2) for x in (q, k, v))
    out = F.scaled_dot_product_attention(*heads, mask, scale=scale, enable_gqa=True)
    return out.transpose(1, 2)


ATTENTIONS = {  # queries, keys, key heads of 4, head size, V's size, dtype, options
    "grouped heads": (8, 8, 2, 96, 96, FP16, {}),
    "causal": (70, 90, 1, 64, 64, BF16, {"causal_mask": "TopLeft", "scale": -0.2}),
    "float32": (9, 7, 4, 20, 20, FP32, {"causal_mask": "TopLeft"}),
    "a narrower V": (40, 72, 2, 48, 32, BF16, {"causal_mask": "BottomRight"}),
    "one query": (1, 77, 2, 64, 64, FP16, {"causal_mask": "BottomRight"}),
    "more queries": (9, 5, 2, 7, 7, FP16, {"causal_mask": "BottomRight", "scale": 0.0}),
    "a window": (40, 72, 4, 64, 64, FP16, {"causal_mask": "BottomRight", "window_size": 5}),
    "a window past the keys": (12, 5, 2, 8, 8, BF16, {"causal_mask": "TopLeft", "window_size": 3}),
    "split keys": (3, 1500, 1, 64, 32, BF16, {"causal_mask": "BottomRight"}),
    "wide values": (2, 70, 1, 576, 512, BF16, {}),
}


def attention_with(options):
    scale = tirx.FloatImm("float32", options["scale"]) if "scale" in options else None
    return lambda *x: op.nn.attention(*x, **options | {"scale": scale})


@in_each_way
@pytest.mark.parametrize("case", ATTENTIONS)
def test_attention(case, device):
    queries, keys, key_heads, size, value_size, dtype, options = ATTENTIONS[case]
    shapes = (queries, 4, size), (keys, key_heads, size), (keys, key_heads, value_size)
    inputs = [normal(2, *shape, dtype=dtype, seed=i) for i, shape in enumerate(shapes)]
    check(attention_with(options), lambda *x: attended(*x, **options), inputs, device, 4)


@pytest.mark.parametrize("device", ["tiles"], indirect=True)
def test_keys_of_another_dtype(device):
    inputs = [normal(1, 9, 2, 16, dtype=x, seed=i) for i, x in enumerate((FP32, FP16, FP16))]
    check(attention_with({}), attended, inputs, device, 4)


@in_each_way
@pytest.mark.parametrize("symbolic", [(), (24, 40)])
def test_attention_with_a_bias_that_hides_whole_rows(symbolic, device):
    shapes = (2, 24, 4, 64), (2, 40, 2, 64), (2, 40, 2, 64), (2, 1, 24, 40)
    *_, bias = inputs = [normal(*shape, seed=i) for i, shape in enumerate(shapes)]
    bias[0, :, 3], bias[1, ..., :30] = -math.inf, torch.finfo(BF16).min
    check(op.nn.attention, attended, inputs, device, 4, symbolic)


@in_each_way
@pytest.mark.parametrize("size", [96, 20])
@pytest.mark.parametrize("key", [-2.0, 300.0])
def test_attention_with_scores_that_are_negative_or_pass_float16(key, size, device):
    q, k = (torch.full((1, 4, 1, size), x, dtype=FP16) for x in (300.0, key))
    options, inputs = {"causal_mask": "TopLeft"}, [q, k, normal(1, 4, 1, size, dtype=FP16)]
    check(attention_with(options), lambda *x: attended(*x, **options), inputs, device, 4)


@with_kernels
def test_one_build_decodes_any_batch_and_cache(device):
    """Its rows are hidden, filled with the least floats, given a NaN, and left alone."""

    def inputs_of(batch, keys):
        shapes = (batch, 2, 6, 16), (batch, keys, 2, 16), (batch, 2, keys, 24), (batch, 6, 2, keys)
        q, k, v, bias = (normal(*shape, seed=i) for i, shape in enumerate(shapes))
        bias[0, 0, 0], bias[0, 1:3, 1] = -math.inf, torch.finfo(BF16).min
        bias[0, 2, 1, ::3] /= 2
        bias[0, 3, 1, :1] = q[0, 0, 4, 0] = math.nan
        return q, k, v, bias

    def body(q, k, v, bias):
        values = op.permute_dims(v, [0, 2, 1, 3])
        return op.nn.attention(q, k, values, bias, causal_mask="BottomRight")

    main = built(module(body, *inputs_of(3, 900), symbolic=(3, 900)), device)
    for sizes in (1, 2100), (3, 900), (40, 70), (2, 1):
        q, k, v, bias = (x.double() for x in inputs_of(*sizes))
        exact = attended(q, k, v.transpose(1, 2), bias, causal_mask="BottomRight")
        assert_close(*main(*inputs_of(*sizes)), exact, 4)


@with_kernels
def test_symbolic_lengths_shift_by_their_distance(device):
    def inputs_of(queries, keys):
        return [normal(1, n, 2, 16, seed=i) for i, n in enumerate((queries, keys, keys))]

    options = {"causal_mask": "BottomRight", "window_size": 150}
    main = built(module(attention_with(options), *inputs_of(3, 5), symbolic=(3, 5)), device)
    for sizes in (130, 400), (300, 200), (1, 1), (4, 0), (0, 4):
        inputs = inputs_of(*sizes)
        assert_close(*main(*inputs), attended(*(x.double() for x in inputs), **options), 4)


def launches(mod, arch="sm_90a"):
    """The programs of a module, and the operators that are left beside them."""
    target = tvm.target.Target({"kind": "cuda", "arch": arch})
    mod = attention.with_attention_fused(kernels := {}, target, mod)
    text = relax.transform.DeadCodeElimination()(mod)["main"].script()
    return list(kernels.values()), set(re.findall(r"= R\.([\w.]+)\(", text))


@pytest.mark.parametrize("queries, programs", [(1, 2), (4000, 1)])
def test_repeated_and_transposed_heads_are_not_copied(queries, programs):
    def body(q, k):
        spread = op.broadcast_to(op.reshape(k, (1, 2, 1, keys := k.ty.shape[2], 64)), wide(keys))
        q, k = (op.permute_dims(x, [0, 2, 1, 3]) for x in (q, op.reshape(spread, (1, 8, keys, 64))))
        return op.permute_dims(op.nn.attention(q, k, k), [0, 2, 1, 3])

    def wide(keys):
        return 1, 2, 4, keys, 64

    inputs = torch.empty(1, 8, queries, 64, dtype=BF16), torch.empty(1, 2, 77, 64, dtype=BF16)
    kernels, operators = launches(module(body, *inputs, symbolic=[77]))
    assert len(kernels) == programs and operators == {"call_dps_packed"}


@pytest.mark.parametrize("arch", ["sm_90a", pytest.param("sm_100a", marks=RARELY)])
def test_the_tiles_of_a_bias_have_room_beside_wide_heads(arch):
    inputs = [torch.empty(2, 2000, 4, size, dtype=BF16) for size in (192, 192, 128)]
    (kernel,), _ = launches(module(op.nn.attention, *inputs, torch.empty(2, 1, 2000, 2000)), arch)
    assert explain(kernel, arch).fallback_reason is None
