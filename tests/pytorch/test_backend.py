"""`torch.compile(backend="tvm_tirx")`."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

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
from hypothesis import given, settings
from hypothesis import strategies as st
from relax_models import normal, on_each_device
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx

from tvm_tirx.torch.attention.operators import ATTENTION
from tvm_tirx.torch.backend import (
    Report,
    claim_attention,
    explain,
    launches,
)


def gated_block(x, gain, gate, up, down):
    h = rms_norm(x, gain)
    return rms_norm(x + F.linear(F.silu(F.linear(h, gate)) * F.linear(h, up), down), gain)


def block_inputs(batch, length, device="cpu"):
    return tensors((batch, length, 64), (64,), (96, 64), (96, 64), (64, 96), device=device)


def test_epilogues_take_the_gate_and_the_residual_but_no_part_of_a_norm():
    module, report = claimed(gated_block, *(inputs := block_inputs(3, 20)))
    norm = "pow mean add rsqrt mul mul"
    assert sorted(steps_of(report)) == ["mm add", "mm neg exp add div mm mul", norm, norm]
    assert not report.left
    assert_as_close_as_eager(module(*inputs), gated_block, *inputs)


def test_a_gate_that_keeps_its_products_is_one_kernel_with_no_division():
    def gate(x, first, second):
        a, b = (x.flatten(0, 1) @ w for w in (first, second))
        return a, b, F.silu(a.view(2, -1, 4096)) * b.view(2, -1, 4096)

    inputs = [torch.empty(x, dtype=torch.bfloat16) for x in [(2, 512, 512), *[(512, 4096)] * 2]]
    (kernel,) = kernels_of(claimed(gate, *inputs)[0])
    assert kernel.fallback_reason is None and not kernel._entry.parts
    assert "expf(" not in kernel.cuda


def test_workers_start_only_where_the_first_builds_are_slow(monkeypatch):
    clock, pooled = [0.0], []

    class Pool(ThreadPoolExecutor):
        def submit(self, job, seconds, target):
            pooled.append(seconds)
            return super().submit(job, seconds, target)

    def build(seconds, _):
        clock[0] += seconds
        return f"after {seconds}"

    monkeypatch.setattr(launches, "CompilePool", Pool)
    monkeypatch.setattr(launches, "why_not_built", build)
    monkeypatch.setattr(launches, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(launches.os, "sched_getaffinity", lambda _: range(8))
    for seconds, expected in ([0.5] * 10, []), ([9, 1, 2, 3, 4], [1, 2, 3, 4]):
        reasons = list(launches._builds([(x, "") for x in seconds]))
        assert (reasons, pooled) == ([f"after {x}" for x in seconds], expected)


def test_a_norm_of_few_rows_is_offered_with_the_products_that_read_it():
    def projections(x, gain, q, k, v):
        h = rms_norm(x, gain)
        return [F.linear(h, w) for w in (q, k, v)]

    inputs = tensors((2, 64), (64,), (64, 64), (16, 64), (16, 64))
    module, report = claimed(projections, *inputs)
    assert steps_of(report) == ["pow mean add rsqrt mul mul mm mm mm"]
    assert_as_close_as_eager(module(*inputs), projections, *inputs)


def test_attention_that_is_written_out_is_one_region():
    def attention(q, k, v):
        return (30 * (q @ k.mT / 30).tanh()).softmax(-1) @ v

    module, report = claimed(attention, *(inputs := tensors(*[(2, 160, 16)] * 3)))
    assert [x.operators.count("bmm") for x in report.claimed] == [2]
    assert_as_close_as_eager(module(*inputs), attention, *inputs)


def test_convolutions_pass_on_their_channels_last():
    def block(x, first, second, mean):
        h = (F.conv2d(x, first, padding=1) - mean[:, None, None]).relu()
        return (F.conv_transpose2d(F.avg_pool2d(h, 2), second, stride=2) * 2).flatten(1)

    inputs = tensors((2, 8, 6, 6), (16, 8, 3, 3), (16, 8, 3, 3), (16,))
    module, report = claimed(block, *inputs)
    assert steps_of(report) == ["convolution sub relu", "convolution mul"]
    (pool,) = module.graph.find_nodes(op="call_function", target=torch.ops.aten.avg_pool2d.default)
    assert pool.meta["val"].is_contiguous(memory_format=torch.channels_last)
    assert_as_close_as_eager(module(*inputs), block, *inputs)


@pytest.mark.parametrize("device", ["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_images_whose_strides_put_their_channels_last_are_not_copied(device, monkeypatch):
    def function(x, w):
        return F.conv2d(x, w, stride=2, padding=1)

    inputs = tensors((8, 30, 30, 64), (32, 3, 3, 64), device=device.replace("sim", "cpu"))
    module, _ = claimed(function, *(inputs := [x.movedim(3, 1) for x in inputs]))
    assert "x0 is read in windows" in str(*kernels_of(module))
    if device == "sim":
        monkeypatch.setattr(launches, "launch", simulated)
    assert_as_close_as_eager(module(*inputs), function, *inputs)


def test_equal_preparations_share_a_kernel():
    def function(x, w, *variances):
        for variance in variances:
            x = F.linear(x, w) * (variance.abs() + 1).rsqrt()
        return x

    module, report = claimed(function, *(inputs := tensors((40, 64), (64, 64), *[(64,)] * 3)))
    assert [x.kind for x in report.claimed] == ["product"] * 3 + ["rows"]
    assert_as_close_as_eager(module(*inputs), function, *inputs)


def test_one_program_serves_every_dynamic_size():
    module, report = claimed(
        lambda x, *weights: gated_block(x, *weights), *block_inputs(3, 20), mode="symbolic"
    )
    assert len(report.claimed) == 4
    for sizes in (2, 7), (5, 33):
        assert_as_close_as_eager(module(*block_inputs(*sizes)), gated_block, *block_inputs(*sizes))


def test_an_update_in_place_is_not_moved_past_a_product_that_reads_the_tensor():
    def function(x, w):
        y = x @ w
        x.mul_(2)
        return y + x

    x, w = tensors((20, 16), (16, 16))
    module, _ = claimed(function, x.clone(), w)
    assert_as_close_as_eager(module(x.clone(), w), lambda x, w: function(x.clone(), w), x, w)


def test_products_are_not_joined_across_an_update_in_place():
    def function(x, first, second):
        h = x.flip(0)
        y = h @ first
        first.mul_(2)
        return y, h @ second

    x, w, other = tensors((20, 16), (16, 16), (16, 16))
    module, _ = claimed(function, x, w.clone(), other)
    torch.testing.assert_close(module(x, w.clone(), other), function(x, w, other))


def test_regions_share_no_program_where_one_has_a_number_for_the_other_s_tensor():
    def function(a, b, c, d):
        y = a @ b
        return y * y, c @ d * 2

    module, report = claimed(function, *(inputs := tensors(*[(16, 16)] * 4)))
    assert steps_of(report) == ["mm mul"] * 2
    assert_as_close_as_eager(module(*inputs), function, *inputs)


def test_a_row_kernel_closes_no_cycle_through_two_epilogues():
    def function(a, b, c, d, e):
        scale, first = e.exp(), a @ b
        sums = (scale * first[:1]).sum(1)
        second = c @ d
        return sums, first + second[:1], second * scale

    module, _ = claimed(function, *(inputs := tensors(*[(20, 20)] * 5)))
    assert_as_close_as_eager(module(*inputs), function, *inputs)


def test_an_axis_of_one_element_may_have_any_stride():
    (x,) = tensors((4, 1, 32))
    module, report = claimed(lambda x: x.softmax(2), x[:, :, :16])
    assert report.claimed
    other = x.as_strided((4, 1, 16), (32, 7, 1))
    assert_as_close_as_eager(module(other), lambda x: x.softmax(2), other)


def test_a_step_with_two_results_is_no_epilogue():
    _, report = claimed(lambda a, b: (a @ b).frexp(), *tensors((16, 16), (16, 16)))
    assert steps_of(report) == ["mm"]


@pytest.mark.parametrize(
    ("after", "mode"), [(lambda y: y.view(torch.int32), "fake"), (torch.relu, "symbolic")]
)
def test_channels_stay_where_strides_are_relied_on(after, mode):
    inputs = tensors((2, 8, 4, 6), (16, 8, 1, 1))
    module, _ = claimed(lambda x, w: after(F.conv2d(x, w)), *inputs, mode=mode)
    assert module(*inputs).is_contiguous()


def test_attention_takes_a_joint_graph_out_of_order_and_keeps_its_checkpoint():
    def joint(q, dy):
        return torch.autograd.grad(F.scaled_dot_product_attention(q, q, q), q, dy * 2)

    q, dy = tensors(*[(1, 2, 8, 16)] * 2)
    module = make_fx(joint, select_decomp_table(), "fake")(q.requires_grad_(), dy)
    forward, backward = (x for x in module.graph.nodes if "scaled_dot" in str(x.target))
    forward.meta["recompute"] = policy = torch.utils.checkpoint.CheckpointPolicy.PREFER_RECOMPUTE
    backward.append(backward.args[0])
    claim_attention(module.graph, Report())
    (ours,) = module.graph.find_nodes(op="call_function", target=ATTENTION)
    assert [x.meta["recompute"] for x in (ours, *ours.users)] == [policy] * 3


def test_attention_whose_sizes_depend_on_data_is_left():
    def function(q):
        kept = q[q[:, 0, 0, 0] > 0]
        return torch.ops.aten._scaled_dot_product_flash_attention(kept, kept, kept)[0]

    module = make_fx(function, select_decomp_table(), "fake")(*tensors((3, 2, 8, 16)))
    claim_attention(module.graph, report := Report())
    assert [x.reason for x in report.left] == ["its sizes depend on data"]


@pytest.mark.parametrize(
    ("function", "dtype", "reason"),
    [
        (torch.mm, torch.float64, "it is in torch.float64"),
        (lambda a, b: a[:0] @ b, torch.bfloat16, "it has no elements"),
        (lambda a, b: torch.ones(8, 8) @ torch.ones(8, 8), torch.bfloat16, "it reads no tensor"),
        (lambda a, b: (a * b).sum(0), torch.bfloat16, "Inductor is as fast"),
        (lambda a, b: a.softmax(1).cumsum(1), torch.bfloat16, "can fuse it with a neighbour"),
        (lambda a, b: (a @ b).to(torch.float8_e5m2), torch.bfloat16, "float8_e5m2 is not supp"),
    ],
)
def test_the_report_says_why_a_region_is_left(function, dtype, reason):
    _, report = claimed(lambda a, b: function(a, b), *tensors((24, 24), (24, 24), dtype=dtype))
    assert not report.claimed
    assert reason in str(report)


STEPS = [
    lambda a, b: a @ b / 4,
    lambda a, b: F.linear(a, b, b[0]) / 4,
    lambda a, b: a + b,
    lambda a, b: a * b.tanh(),
    lambda a, b: a.T - b[:1],
    lambda a, b: a.relu() + b.sum(1, True) / 4,
    lambda a, b: a.softmax(1) * 8,
    lambda a, b: F.layer_norm(a, (16,), b[1]),
    lambda a, b: torch.cat([-a[:, 8:], b[:, :8]], 1),
    lambda a, b: (a.view(4, 4, 16) * b[:4]).flatten(0, 1) if a.is_contiguous() else a,
    lambda a, b: a.cumsum(0) / 4,
]
place = st.integers(1, 4)


@settings(max_examples=12)
@given(st.lists(st.tuples(st.sampled_from(STEPS), place, place), min_size=3, max_size=9), place)
def test_claiming_keeps_the_results_of_drawn_graphs(steps, other):
    def function(a, b, c, d):
        values = [a, b, c, d]
        for step, first, second in steps:
            values.append(step(values[-first], values[-second]))
        return values[-1], values[-other]

    inputs = [normal(16, 16, dtype=torch.float32, seed=seed) for seed in range(4)]
    module, _ = claimed(function, *inputs)
    for ours, right in zip(module(*inputs), function(*(x.double() for x in inputs)), strict=True):
        torch.testing.assert_close(
            ours.double(), right, rtol=0, atol=1e-4 * right.abs().max().item()
        )


def test_the_regions_of_a_block_are_right_in_the_simulator(monkeypatch):
    def function(x, w, residual):
        return rms_norm(F.gelu(F.linear(x, w)) + residual, w[0])

    module, report = claimed(function, *(inputs := tensors((2, 20, 64), (64, 64), (2, 20, 64))))
    monkeypatch.setattr(launches, "launch", simulated)
    assert len(report.claimed) == 2
    assert_as_close_as_eager(module(*inputs), function, *inputs)


class Layer(torch.nn.Module):
    """Its keys are repeated for groups of heads, and its mask is explicit, as in `transformers`."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.q, self.k, self.v, self.out = (torch.nn.Linear(64, n) for n in (64, 32, 32, 64))

    def forward(self, x, mask):
        q, k, v = (f(x).unflatten(2, (-1, 16)).transpose(1, 2) for f in (self.q, self.k, self.v))
        k, v = (y[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for y in (k, v))
        attended = F.scaled_dot_product_attention(q, k, v, mask)
        return x + self.out(attended.transpose(1, 2).flatten(2)).tanh()


class Step(torch.nn.Module):
    """The result and every gradient."""

    def __init__(self, layer, compiled=lambda x: x):
        super().__init__()
        self.layer, self.compiled = layer, compiled

    def forward(self, x, mask, dy):
        y = self.compiled(self.layer)(x, mask)
        return y, torch.autograd.grad(y, [p for p in self.parameters() if p.ndim > 1], dy)


def layer_inputs(device, batch=2, length=24, dtype=torch.bfloat16):
    x, dy = (normal(batch, length, 64, dtype=dtype, seed=seed).to(device) for seed in (0, 1))
    return x, torch.ones(length, length, dtype=torch.bool, device=device).tril(), dy


@on_each_device
def test_training_through_the_backend_by_its_name(device):
    layer, inputs = Layer().to(device, torch.bfloat16), layer_inputs(device)
    step = Step(layer, lambda model: torch.compile(model, backend="tvm_tirx", fullgraph=True))
    step(*inputs)
    with torch.profiler.profile() as profile:
        actual = step(*inputs)
    called = {event.name for event in profile.events()}
    assert {"tvm_tirx_own::region", "tvm_tirx_own::attention_gradients"} <= called
    assert not {x for x in called if x.endswith(("mm", "scaled_dot_product_attention"))}
    assert_as_close_as_eager(actual, Step(layer), *inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_dynamic_sizes_and_autocast_in_each_mode(mode):
    layer = Layer().cuda()
    ours = torch.compile(layer, backend="tvm_tirx", mode=mode, dynamic=True)
    for batch, length in [(2, 24), (3, 130)] * 3:
        x, mask, _ = layer_inputs("cuda", batch, length, torch.float32)
        with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
            assert_as_close_as_eager(ours(x, mask), layer, x, mask)


@pytest.mark.gpu
def test_explain_covers_both_passes():
    report = explain(Layer().cuda().bfloat16(), *layer_inputs("cuda")[:2])
    assert [x.kind for x in report.claimed].count("attention") == 1
    assert sum(x.endswith("mm") for y in report.claimed for x in y.operators) == 9


@pytest.mark.sampled
def test_a_model_on_the_cpu_is_left_to_inductor_with_no_import_of_ours():
    script = """
import torch
x = torch.randn(8, 8)
torch.testing.assert_close(torch.compile(lambda x: x @ x, backend="tvm_tirx")(x), x @ x)
from tvm_tirx.torch.backend import explain
print(explain(lambda x: x @ x, x))
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "product float32[8, 8]: mm; it is on the CPU" in printed.stdout, printed.stderr
