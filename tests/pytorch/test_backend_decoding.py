"""A step of decoding through `torch.compile`: merged products, and writes to a cache."""

import pytest
import torch
import torch.nn.functional as F
from backend_checks import (  # noqa: F401
    afresh,
    assert_as_close_as_eager,
    claimed,
    claiming_the_cpu,
    kernels_of,
    rms_norm,
    simulated,
    steps_of,
    tensors,
)
from relax_models import normal, on_each_device

import tvm_tirx.torch as ops
from tvm_tirx.target import resolve_target
from tvm_tirx.torch.attention.operators import ATTENTION, LISTED, LISTS
from tvm_tirx.torch.backend import launches, programs

HEAD, SLOTS = 16, 24


def rotated(x, cos, sin):
    return x * cos + torch.cat([-x[..., HEAD // 2 :], x[..., : HEAD // 2]], -1) * sin


def cached(x, gain, wq, wk, wv, cos, sin, keys, values, length):
    h = rms_norm(x, gain)
    q, k, v = (F.linear(h, w).unflatten(2, (-1, HEAD)).transpose(1, 2) for w in (wq, wk, wv))
    q, k = (rotated(rms_norm(y, gain[:HEAD]), cos, sin) for y in (q, k))
    at = torch.arange(x.shape[1], device=x.device) + length
    return q, keys.index_copy_(2, at, k), values.index_copy_(2, at, v)


def step(*inputs):
    q, keys, values = cached(*inputs)
    seen = torch.arange(SLOTS, device=q.device) <= inputs[-1]
    inputs[-1].add_(1)
    return F.scaled_dot_product_attention(q, keys, values, seen[None], enable_gqa=True)


def step_inputs(batch, tokens, width=64, device="cpu"):
    weights = (width,), (width, width), (width // 2, width), (width // 2, width)
    caches = [(batch, width // 2 // HEAD, SLOTS, HEAD)] * 2
    made = tensors((batch, tokens, width), *weights, *[(tokens, HEAD)] * 2, *caches, device=device)
    return *made, torch.tensor(5, device=device)


def on_copies(function):
    """Its result, and the inputs as it leaves them."""

    def run(*inputs):
        copies = [x.clone() for x in inputs]
        return function(*copies), [x for x in copies if x.is_floating_point()]

    return run


def functional(function):
    return torch.func.functionalize(lambda *inputs: function(*inputs))


def test_rotations_and_writes_to_a_cache_are_one_region():
    module, report = claimed(functional(cached), *(inputs := step_inputs(2, 3)))
    assert [(x.operators.count("mm"), x.operators.count("index_put")) for x in report.claimed] == [
        (3, 0),
        (0, 2),
    ]
    assert not report.left
    assert_as_close_as_eager(on_copies(module)(*inputs), on_copies(cached), *inputs)


def test_a_step_takes_two_kernels_up_to_its_attention(monkeypatch):
    monkeypatch.setattr(programs, "target_of", lambda _: resolve_target("sm_90a"))
    module, _ = claimed(functional(cached), *step_inputs(1, 1, 1024))
    products, writes = kernels_of(module)
    assert len(products.plans) == len(writes.plans) == 1
    assert "an index is out of range" in writes.cuda
    assert writes.cubin


def test_a_step_is_right_in_the_simulator(monkeypatch):
    monkeypatch.setattr(programs, "target_of", lambda _: resolve_target("sm_100a"))
    inputs = *step_inputs(1, 1)[:-1], torch.tensor([5])  # The simulator needs an axis.
    module, _ = claimed(functional(cached), *inputs)
    monkeypatch.setattr(launches, "launch", simulated)
    assert_as_close_as_eager(on_copies(module)(*inputs), on_copies(cached), *inputs)


@pytest.mark.parametrize("shape", [(1, 1, 1, 150), (2, 4, 70, 150)])
def test_layers_look_at_their_mask_once(shape):
    def layers(attend, q, k, v, mask):
        for one in mask, mask, mask.flip(3):
            q = attend(q, k, v, attn_mask=one.expand(2, -1, -1, -1))
        return q

    mask = (normal(*shape) > 0) & (torch.arange(150) < 90)
    inputs = *tensors((2, 4, shape[2], 16), *[(2, 2, 150, 16)] * 2), mask
    module, _ = claimed(lambda *x: layers(ops.attention, *x), *inputs)
    targets = [x.target for x in module.graph.nodes]
    assert [targets.count(x) for x in (LISTS, LISTED, ATTENTION)] == [1, 2, 1]
    (lists,) = module.graph.find_nodes(op="call_function", target=LISTS)
    assert LISTS(*inputs[:3], None, mask, *lists.args[5:]).shape == lists.meta["val"].shape
    assert torch.equal(module(*inputs), layers(ops.attention, *inputs))


@pytest.mark.parametrize(("rows", "is_claimed"), [(32, True), (4096, False)])
def test_only_a_small_row_kernel_is_claimed_to_keep_a_chain_whole(rows, is_claimed):
    def function(x, w):
        return ((x @ w).softmax(1) + x.flip(0)) @ w

    _, report = claimed(function, *tensors((rows, 64), (64, 64)))
    assert any("amax" in x.operators for x in report.claimed) == is_claimed


def index(*numbers):
    return torch.tensor(numbers)


@pytest.mark.parametrize(
    ("indices", "shape"),
    [
        ([index(-1, 1)], (2, 5, 6, 8)),
        ([index([0], [2]), index(4, -5, 1).int()], (2, 3, 6, 8)),
        ([None, index(3, 0), None, index(7, -2)], (2, 4, 6)),
        ([None, None, index([1, 2], [5, 0])], (5, 2, 2, 8)),
        ([None, None, None, index(3)], (4, 5, 6, 1)),
    ],
)
def test_a_write_takes_any_advanced_index(indices, shape):
    def function(a, b, cache, *given):
        rest = iter(given)
        picks = [x if x is None else next(rest) for x in indices]
        return torch.ops.aten.index_put_(cache, picks, (a @ b).view(shape))

    count = torch.Size(shape).numel()
    inputs = *tensors((1, 8), (8, count), (4, 5, 6, 8)), *(x for x in indices if x is not None)
    module, report = claimed(functional(function), *inputs)
    assert steps_of(report) == ["mm", "index_put"]
    assert_as_close_as_eager(on_copies(module)(*inputs), on_copies(function), *inputs)


@pytest.mark.parametrize(
    "write",
    [
        lambda cache, at, y: cache.index_copy_(0, at, y + cache[:2]),
        lambda cache, at, y: cache.index_put_([at], y, accumulate=True),
        lambda cache, at, y: cache.T.index_copy_(0, at, y),
    ],
)
def test_a_write_that_needs_the_old_values_or_a_view_is_left(write):
    def function(a, b, cache, at):
        return write(cache, at, a @ b)

    inputs = *tensors((2, 8), (8, 8), (8, 8)), index(1, 0)
    module, report = claimed(functional(function), *inputs)
    assert not any("index_put" in x.operators for x in report.claimed)
    assert_as_close_as_eager(on_copies(module)(*inputs), on_copies(function), *inputs)


@pytest.mark.sampled
@on_each_device
def test_steps_write_their_cache_in_place(device):
    def two_steps(function):
        return on_copies(lambda *inputs: [function(*inputs), function(*inputs)])

    ours, inputs = torch.compile(step, backend="tvm_tirx"), step_inputs(2, 1, device=device)
    two_steps(ours)(*inputs)
    copies = [x.clone() for x in inputs]
    with torch.profiler.profile() as profile:
        ours(*copies)
    called = {event.name for event in profile.events()}
    assert "tvm_tirx_own::region_into" in called
    assert_as_close_as_eager(two_steps(ours)(*inputs), two_steps(step), *inputs)


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "batch"), [("Llama", 1), ("Qwen3", 8)])
def test_a_public_decoder_steps_in_a_cuda_graph(family, batch):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{family}Config")(
        hidden_size=512, intermediate_size=1024, num_hidden_layers=2, vocab_size=256,
        num_attention_heads=8, num_key_value_heads=2, head_dim=64,
    )  # fmt: skip
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).bfloat16().eval().to("cuda")

    class Steps(torch.nn.Module):
        def __init__(self, compiled=lambda x: x):
            super().__init__()
            self.model, self.compiled = model, compiled

        @torch.no_grad()
        def forward(self, tokens):
            cache = transformers.StaticCache(config=config, max_cache_len=256)
            self.model(tokens[:, :5], past_key_values=cache)
            one = self.compiled(lambda x: self.model(x, past_key_values=cache).logits)
            return [one(x.clone()).clone() for x in tokens[:, 5:].split(1, 1)]

    tokens = torch.randint(256, (batch, 10), device="cuda")
    ours = Steps(lambda x: torch.compile(x, backend="tvm_tirx", mode="reduce-overhead"))
    assert_as_close_as_eager(ours(tokens), Steps(), tokens)
