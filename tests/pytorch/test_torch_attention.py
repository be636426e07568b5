"""The attention operators and their gradients, against the definition in float64."""

import math
from functools import partial
from importlib import import_module
from itertools import pairwise

import numpy as np
import pytest
import torch
from machines import RARELY, SIMULATOR
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import tvm_tirx
import tvm_tirx.torch as ops
from tvm_tirx.target import resolve_target
from tvm_tirx.torch.kernels import dtype_of, memo_for
from tvm_tirx.workloads.attention.forward import forward
from tvm_tirx.workloads.attention.sequences import Paged, Pages
from tvm_tirx.workloads.attention.shape import Shape
from tvm_tirx.workloads.attention.sizes import Sizes
from tvm_tirx.workloads.attention.tiles import Heads, widest
from tvm_tirx.workloads.attention.variant import Variant

launches = import_module("tvm_tirx.torch.attention.launches")  # A function has its package's name.

ELSEWHERE = pytest.param("sim", marks=RARELY), pytest.param("cuda", marks=pytest.mark.gpu)
on_each_device = pytest.mark.parametrize("device", ["cpu", *ELSEWHERE], indirect=True)
# Each case builds up to seven kernels.
mostly_on_the_gpu = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=RARELY), *ELSEWHERE], indirect=True
)


@pytest.fixture
def device(request, monkeypatch):
    """In the simulator, Blackwell's kernels run on the CPU's tensors and are checked for races."""

    def as_array(x):
        if isinstance(x, int):
            return x
        whole = x.detach().view(getattr(torch, f"int{8 * x.element_size()}"))
        return whole.numpy().view(dtype_of(x))

    def simulated(program, options, *tensors):
        func = program(resolve_target(SIMULATOR.arch), *options)
        SIMULATOR.run(func, list(map(as_array, tensors)), check=True)

    if request.param == "sim":
        monkeypatch.setattr(launches, "launch", simulated)
        monkeypatch.setattr(launches, "target_of", lambda _: resolve_target(SIMULATOR.arch))
    memo_for.cache_clear()
    yield request.param.replace("sim", "cpu")
    memo_for.cache_clear()


@pytest.fixture
def draw(device):
    torch.manual_seed(0)
    return lambda *shape, dtype=torch.bfloat16: torch.randn(shape, device=device).to(dtype)


@pytest.fixture(autouse=True)
def poisoned_outputs():
    """`torch.empty` then gives NaN."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def defined(q, k, v, is_causal=False, scale=None, *, first_batch=0, **options):
    """The result and the log-sum-exp."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    b, h, i, j = torch.meshgrid(
        *(torch.arange(n, device=q.device) for n in scores.shape), indexing="ij"
    )
    b, seen = b + first_batch, torch.ones_like(scores, dtype=torch.bool)
    if cap := options.get("soft_cap"):
        scores = cap * (scores / cap).tanh()
    if mod := options.get("score_mod"):
        scores = mod(scores, b, h, i, j)
    if (mask := options.get("attn_mask")) is not None:
        scores, seen = (scores, mask) if mask.dtype == torch.bool else (scores + mask, seen)
    if mod := options.get("mask_mod"):
        seen = seen & mod(b, h, i, j)
    if is_causal:
        behind = i - j + (k.shape[2] - q.shape[2] if is_causal == "bottom_right" else 0)
        seen = seen & (behind >= 0) & (behind < options.get("window", math.inf))
    scores = scores.where(seen, -math.inf)
    sinks = options.get("sinks", q.new_full(q.shape[1:2], -math.inf))
    scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], 3)
    top = scores.detach().amax(3, keepdim=True).clamp(min=-1e300)
    probs = (scores - top).exp()
    total = probs.sum(3, keepdim=True)
    lse = (top + total.clamp(min=1e-300).log()).where(total > 0, -math.inf)
    return probs[..., :-1] * options.get("factors", 1) / total.clamp(min=1e-300) @ v, lse[..., 0]


def assert_close(actual, exact):
    """Allow a few roundings of the element, and of the largest in its matrix."""
    assert actual.shape == exact.shape
    eps = max(torch.finfo(actual.dtype).eps, 2**-19)
    largest = exact.abs().amax((-2, -1), keepdim=True) if exact.ndim > 1 and exact.numel() else 1
    assert ((actual - exact).abs() <= eps * (exact.abs() + largest) + 1e-6).all()


def check(ours, reference, inputs, gradients=True):
    """Both give the result and the log-sum-exp, which each get a random gradient."""
    narrow = [x.detach().requires_grad_(gradients) for x in inputs]
    wide = [x.detach().double().requires_grad_(gradients) for x in inputs]
    (out, lse), (exact, exact_lse) = ours(*narrow), reference(*wide)
    assert_close(out, exact)
    torch.testing.assert_close(lse.double(), exact_lse, atol=1e-4, rtol=1e-5)
    if gradients:
        weights = torch.randn_like(out), torch.randn_like(lse) * lse.isfinite()
        found = torch.autograd.grad((out, lse), narrow, weights, retain_graph=True)
        again = torch.autograd.grad((out, lse), narrow, weights)
        expected = torch.autograd.grad((exact, exact_lse), wide, [x.double() for x in weights])
        for first, second, right in zip(found, again, expected, strict=True):
            assert torch.equal(first, second)
            if right.ndim == 1:  # a sum of terms that each have the result's rounding
                torch.testing.assert_close(first.double(), right, atol=0.2, rtol=0.02)
            else:
                assert_close(first, right)


def check_batched(inputs, gradients=True, **options):
    ours = partial(ops.attention, return_lse=True, **options)
    check(ours, partial(defined, **options), inputs, gradients)


def qkv(draw, batch, heads, key_heads, queries, keys, size=64, value_size=None, **options):
    q = draw(batch, queries, heads, size, **options).transpose(1, 2) * 2
    sizes = size, value_size or size
    return q, *(draw(batch, key_heads, keys, x, **options) for x in sizes)


SHAPES = {  # the sizes for `qkv`, and options
    "full": ((2, 4, 2, 150, 200), {}),
    "causal": ((1, 2, 2, 300, 300, 128), {"is_causal": True}),
    "more queries than keys": ((1, 2, 1, 260, 70), {"is_causal": "bottom_right"}),
    "window and cap": (
        (1, 2, 1, 200, 330, 40),
        {"is_causal": "bottom_right", "window": 70, "soft_cap": 2.0},
    ),
    "narrower values": ((1, 2, 2, 140, 140, 192, 128), {"is_causal": True, "scale": -0.1}),
    "decode": ((2, 14, 2, 3, 1100), {"is_causal": "bottom_right"}),
    "one head of keys": ((1, 8, 1, 700, 130), {"is_causal": "bottom_right"}),
    "no keys": ((1, 2, 2, 5, 0), {}),
    "no queries": ((1, 2, 2, 0, 5), {}),
}


@mostly_on_the_gpu
@pytest.mark.parametrize("name", SHAPES)
def test_any_shape(draw, name):
    sizes, options = SHAPES[name]
    check_batched(qkv(draw, *sizes), **options)


@pytest.mark.parametrize("device", [ELSEWHERE[1]], indirect=True)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size, is_causal", [(64, False), (128, True)])
def test_errors_are_within_twice_those_of_flash_attention(draw, dtype, size, is_causal):
    def results(attend, dtype):
        given = [x.detach().to(dtype).requires_grad_() for x in inputs]
        out = attend(*given, is_causal=is_causal)
        return out, *torch.autograd.grad(out, given, d_out.to(dtype))

    inputs = qkv(draw, 2, 4, 4, 1500, 1500, size, dtype=dtype)
    d_out = draw(*inputs[0].shape, dtype=dtype)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        flash = results(functional.scaled_dot_product_attention, dtype)
    exact = results(lambda *x, **options: defined(*x, **options)[0], torch.float64)
    for ours, theirs, right in zip(results(ops.attention, dtype), flash, exact, strict=True):
        for order in 2, math.inf:
            own, peer = (torch.linalg.vector_norm(x - right, order) for x in (ours, theirs))
            assert own <= 2 * peer


@mostly_on_the_gpu
def test_float32_keeps_its_precision(draw):
    check_batched(qkv(draw, 1, 2, 1, 100, 140, dtype=torch.float32), is_causal=True)


@mostly_on_the_gpu
def test_latent_decode_takes_its_values_from_its_keys(draw):
    q, k, _ = qkv(draw, 1, 16, 1, 1, 300, 576)
    check_batched([q / 2, k, k[..., :512]], gradients=False)


@on_each_device
@pytest.mark.parametrize("sizes", [(2, 4, 2, 140, 140), (1, 4, 1, 1, 1500)], ids=["long", "decode"])
def test_sinks(draw, sizes):
    def with_sinks(function, q, k, v, sinks):
        return function(q, k, v, "bottom_right", sinks=sinks)

    sinks = draw(4, dtype=torch.float32) * 3 + 4
    ours = partial(with_sinks, partial(ops.attention, return_lse=True))
    check(ours, partial(with_sinks, defined), [*qkv(draw, *sizes), sinks])


@mostly_on_the_gpu
@pytest.mark.parametrize("kind", ["padding", "random", "bias", "decode"])
def test_attn_mask(draw, kind):
    inputs = qkv(draw, 2, 4, 2, *((1, 1400) if kind == "decode" else (140, 300)))
    queries, keys = inputs[0].shape[2], inputs[1].shape[2]
    lengths = torch.tensor([keys - 100, 0], device=inputs[0].device)[:, None, None, None]
    mask = (torch.arange(keys, device=lengths.device) < lengths).expand(2, 1, queries, keys)
    if kind == "random":
        mask = draw(4, queries, keys) > 0.5
    if kind == "bias":
        mask = draw(queries, keys).where(draw(queries, keys) < 1, -math.inf)
    check_batched(inputs, kind != "decode", attn_mask=mask)


@on_each_device
def test_a_mask_for_the_first_token(draw, device):
    mask = torch.tensor([True, False], device=device).view(2, 1, 1, 1)
    check_batched(qkv(draw, 2, 2, 2, 1, 1), False, attn_mask=mask)


@mostly_on_the_gpu
def test_dropout_drops_at_random_and_the_same_in_every_kernel(draw, device):
    def attend(*inputs, seed=1, **options):
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            return ops.attention(*inputs, dropout_p=0.25, return_lse=True, **options)

    def survivors(seed):
        """Equal scores and an identity for the values show them."""
        identity = torch.eye(64, device=device).to(v.dtype).expand_as(v).contiguous()
        return (attend(q * 0, k, identity, seed=seed)[0] > 0).double()

    q, k, v = inputs = qkv(draw, 2, 4, 2, 150, 64)
    kept = survivors(1)
    noise = (kept - 0.75) / math.sqrt(0.75 * 0.25)
    neighbours = [noise.roll(1, axis) for axis in range(4)]
    for other in 1, *neighbours, (survivors(2) - 0.75) / math.sqrt(0.75 * 0.25):
        assert abs((noise * other).mean()) < 5 / math.sqrt(noise.numel() / 2)
    check(attend, partial(defined, factors=kept / 0.75), inputs)


@pytest.mark.parametrize("device", ["cpu"])
def test_a_mod_means_the_same_in_any_state(draw):
    table = draw(2, 1600, dtype=torch.float32)

    def mod(x, b, h, i, j):
        moved = x * np.float32(2) + 0.5 * j + 200 + table[..., j][h] + table[h][1500]
        return torch.where(i >= j, moved, torch.finfo(x.dtype).min)

    def defined_mod(x, b, h, i, j):
        return (x * 2 + 0.5 * j + table[h, j]).where(i >= j, -math.inf) + 200 + table[h, 1500]

    inputs = qkv(draw, 1, 2, 2, 20, 20)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autograd.graph.save_on_cpu():
            ours = partial(ops.attention, score_mod=mod, return_lse=True)
            check(ours, partial(defined, score_mod=defined_mod), inputs)
    finally:
        torch.set_default_dtype(torch.float32)


def mods(draw):
    slopes, table = draw(4, dtype=torch.float32) / 20, draw(2, 9, dtype=torch.float32)
    document = (draw(2, 300) > 2.3).cumsum(1)
    return {
        "documents": {"mask_mod": lambda b, h, i, j: (document[b, i] == document[b, j]) & (i >= j)},
        "stripes and slopes": {
            "mask_mod": lambda b, h, i, j: ((i - j).abs() < 40 * h) | (j % 97 == 5),
            "score_mod": lambda x, b, h, i, j: x + slopes[h] * (j - i),
        },
        "not linear": {
            "score_mod": lambda x, b, h, i, j: (
                torch.tanh(x) * table[b, (i + j) % 9] + (i - j + 1).sqrt() / 9
            ),
            "mask_mod": lambda b, h, i, j: i >= j,
        },
    }


@mostly_on_the_gpu
@pytest.mark.parametrize("name", ["documents", "stripes and slopes", "not linear"])
def test_mods(draw, name):
    check_batched(qkv(draw, 2, 4, 2, 290, 300), **mods(draw)[name])


@mostly_on_the_gpu
def test_narrow_heads_with_a_table_of_blocks(draw, device):
    kinds, slopes = torch.tensor([[1, 0], [2, 1]], device=device), draw(4).float() / 64
    document = torch.arange(160, device=device) // 100

    def sees(b, h, i, j):
        kind = kinds[i // 128, j // 128]
        return (kind == 2) | ((kind == 1) & (document[i] == document[j]) & (i >= j))

    def sloped(x, b, h, i, j):
        return x + slopes[h] * (j - i)

    check_batched(qkv(draw, 2, 4, 2, 160, 160, 16), mask_mod=sees, score_mod=sloped)


@pytest.mark.parametrize("device", [ELSEWHERE[0]], indirect=True)
@pytest.mark.parametrize("name", ["mods", "booleans", "floats"])
def test_blackwell_takes_empty_whole_and_cut_tiles(draw, name):
    table, document = draw(1, 9, dtype=torch.float32), torch.arange(144) // 130
    is_seen = document[:, None] == document
    options = {
        "mods": {
            "score_mod": lambda x, b, h, i, j: x.tanh() * table[h, (i - j).clamp(-4, 4) + 4],
            "mask_mod": lambda b, h, i, j: document[i] >= document[j] + (j > 99),
        },
        "booleans": {"attn_mask": is_seen},
        "floats": {"attn_mask": draw(144, 144).where(is_seen, -math.inf)},
    }
    check_batched(qkv(draw, 1, 1, 1, 144, 144, 32), **options[name])


@mostly_on_the_gpu
def test_a_mod_sees_what_it_captures_now(draw):
    inputs = qkv(draw, 1, 2, 2, 70, 70)
    for length in 70, 80:
        bias = draw(length, dtype=torch.float32)
        check_batched(inputs, False, score_mod=lambda x, b, h, i, j, bias=bias: x + bias[j])


@on_each_device
@pytest.mark.parametrize("name", ["causal", "mods"])
def test_packed_sequences(draw, device, name):
    cuts = [130, 270, 270, 271, 400, 410], [3, 200, 260, 261, 261, 400]
    options = {"is_causal": "bottom_right"}
    if name == "mods":
        options = {"mask_mod": lambda b, h, i, j: (i + j + b) % 3 > 0, "soft_cap": 3.0}
    q, k, v = draw(4, 420, 64) * 2, draw(2, 410, 64), draw(2, 410, 64)

    def ours(q, k, v):
        q, k, v = (x.transpose(0, 1).contiguous() for x in (q, k, v))
        q[:130], q[410:], k[400:], v[400:], v[:3] = [math.nan] * 5
        tables = (torch.tensor(x, device=device) for x in cuts)
        out, lse = ops.varlen_attention(q, k, v, *tables, return_lse=True, **options)
        return out.transpose(0, 1), lse

    def reference(q, k, v):
        out, lse = q.new_zeros(4, 420, 64), q.new_full((4, 420), -math.inf)
        for s, (rows, keys) in enumerate(zip(*map(pairwise, cuts), strict=True)):
            parts = (x[None, :, slice(*y)] for x, y in ((q, rows), (k, keys), (v, keys)))
            found = defined(*parts, first_batch=s, **options)
            out[:, slice(*rows)], lse[:, slice(*rows)] = (x[0] for x in found)
        return out, lse

    check(ours, reference, [q, k, v])


@on_each_device
@pytest.mark.parametrize(
    "slots, queries, size, dtype",
    [
        (16, 1, 128, torch.bfloat16),
        (48, 40, 64, torch.bfloat16),
        (12, 1, 64, torch.bfloat16),
        (32, 2, 64, torch.float8_e4m3fn),
        (64, 1, 128, torch.float8_e4m3fn),
    ],
)
def test_pages_leak_nothing_from_unused_slots(draw, device, slots, queries, size, dtype):
    lengths, most = [45, 0, 900], 1000 // slots + 1
    q, k, v = qkv(draw, 3, 8, 2, queries, most * slots, size)
    k, v = (x.to(dtype).to(q.dtype) for x in (k, v))
    table = torch.randperm(3 * most, device=device).view(3, most)
    cache = torch.full((3 * most, 2, slots, 2, size), math.nan, device=device)
    for b, length in enumerate(lengths):
        for which, x in enumerate((k, v)):
            rows = x[b].transpose(0, 1).float().clone()
            rows[length:] = math.nan
            cache[table[b], which] = rows.reshape(most, slots, 2, size)
        table[b, -(-length // slots) :] = -1
    options = {"mask_mod": lambda b, h, i, j: j % 200 > 0} if queries > 2 else {}
    pages = cache.to(dtype).transpose(2, 3).unbind(1)

    def ours(q):
        given = torch.tensor(lengths, device=device)
        return ops.paged_attention(q, *pages, table, given, True, return_lse=True, **options)

    def reference(q):
        parts = ([q[[b]], *(x[[b], :, :n].double() for x in (k, v))] for b, n in enumerate(lengths))
        return map(
            torch.cat, zip(*(defined(*x, "bottom_right", **options) for x in parts), strict=True)
        )

    check(ours, reference, [q], gradients=False)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_transforms_agree_with_autograd(draw):
    def loss(q, k, v):
        return ops.attention(q, k, v).float().square().sum()

    inputs = [x.requires_grad_() for x in qkv(draw, *SHAPES["full"][0])]
    expected = torch.autograd.grad(loss(*inputs), inputs)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    pairs = [torch.stack([x.detach()] * 2) for x in inputs]
    mapped = torch.vmap(torch.func.grad(loss, (0, 1, 2)))(*pairs)
    for found in torch.autograd.grad(compiled(*inputs), inputs), [x[1] for x in mapped]:
        assert all(map(torch.equal, found, expected))
    with pytest.raises(NotImplementedError, match="attention has no forward derivative"):
        torch.func.jvp(loss, tuple(inputs), tuple(inputs))
    with pytest.raises(NotImplementedError, match="attention_gradients has no backward"):
        torch.autograd.grad(loss(*inputs), inputs, create_graph=True)[0].sum().backward()


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_one_graph_serves_any_lengths(draw):
    q, pages = draw(2, 8, 1, 64), draw(2, 128, 2, 16, 64)
    table = torch.arange(128, device="cuda").view(2, 64)
    lengths = torch.tensor([1, 1], device="cuda")
    ops.paged_attention(q, *pages, table, lengths)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = ops.paged_attention(q, *pages, table, lengths)
    for given in [1024, 3], [77, 900]:
        lengths.copy_(torch.tensor(given))
        graph.replay()
        for b, length in enumerate(given):
            k, v = (x[table[b]].transpose(0, 1).flatten(1, 2)[None, :, :length] for x in pages)
            assert_close(out[[b]], defined(q[[b]].double(), k.double(), v.double())[0])


@pytest.mark.parametrize("device", ["cpu"])
def test_mistakes_are_named(draw):
    q, k, v = qkv(draw, 1, 4, 2, 8, 8)
    learned, table = draw(8, 8).requires_grad_(), draw(8, 4)
    for error, reason, options in (
        (ValueError, "causal mask is one of", {"is_causal": "lower"}),
        (ValueError, "window needs a causal mask", {"window": 4}),
        (ValueError, "does not broadcast", {"attn_mask": draw(3, 8, 8)}),
        (ValueError, "attn_mask must be bool", {"attn_mask": draw(8, 8).long()}),
        (ValueError, "a float for each head", {"sinks": draw(2)}),
        (ValueError, "cannot branch", {"mask_mod": lambda b, h, i, j: i > 2 and j > 2}),
        (NotImplementedError, "index by", {"mask_mod": lambda b, h, i, j: table[i, 1:][j] > 0}),
        (NotImplementedError, "Detach", {"score_mod": lambda x, b, h, i, j: x + learned[i, j]}),
    ):
        with pytest.raises(error, match=reason):
            ops.attention(q, k, v, **options)
    with pytest.raises(NotImplementedError, match="Detach"):
        torch.vmap(lambda t: ops.attention(q, k, v, score_mod=lambda x, *at: x + t[at[3]]))(learned)
    with pytest.raises(ValueError, match="no queries, keys and values"):
        ops.attention(q[:, :3], k, v)
    with pytest.raises(ValueError, match="one more entry"):
        ops.varlen_attention(q[0], q[0], q[0], torch.tensor([0, 4]), torch.tensor([0, 2, 4]))
    with pytest.raises(ValueError, match="block_table and lengths must be"):
        ops.paged_attention(q, k, v, torch.tensor([0]), torch.tensor([8]))


def test_fp8_pages_that_threads_copy_leave_room_for_the_queries():
    heads = Heads(192, 96, "bfloat16", is_heavy=True)
    pages = (Pages("float8_e4m3fn", size, 128, 16, 1) for size in heads[:2])
    shape = Shape(*heads[:3], Variant(0.1), Paged(16, (8, 8), *pages), *widest(heads, "sm_90a"))
    assert tvm_tirx.explain(forward(shape), "sm_90a").ir_after("plan_memory")


@pytest.mark.parametrize("queries, is_split", [(1, True), (600, False)])
def test_keys_are_split_only_where_the_parts_are_few(queries, is_split):
    form = Heads(128, 128, "bfloat16"), Variant(1.0), "sm_90a"
    assert (Sizes(2, 5, 5, queries, 1500).divided(*form)[1] > 1) == is_split


@pytest.mark.parametrize("key_heads, is_split", [(1, True), (32, False)])
def test_queries_are_split_only_where_the_keys_leave_sms_idle(key_heads, is_split):
    form = Heads(128, 128, "bfloat16"), Variant(1.0), "sm_90a", (True, True)
    assert (Sizes(1, 32, key_heads, 2048, 2048).by_keys(*form)[1] > 1) == is_split


@pytest.mark.parametrize("device", ELSEWHERE, indirect=True)
def test_packed_heads_of_256_train(draw, device):
    def ours(*inputs):
        cuts, tokens = torch.tensor([0, 70], device=device), (x[0].transpose(0, 1) for x in inputs)
        out, lse = ops.varlen_attention(*tokens, cuts, cuts, return_lse=True)
        return out.transpose(0, 1)[None], lse[None]

    check(ours, defined, [draw(1, 1, 70, 256) for _ in "qkv"])
