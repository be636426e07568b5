"""What `torch.compile` claims beside products: convolutions' gradients, losses and more."""

import pytest
import torch
import torch.nn.functional as F
from backend_checks import (  # noqa: F401
    afresh,
    assert_as_close_as_eager,
    claimed,
    claiming_the_cpu,
    kernels_of,
    steps_of,
    tensors,
)
from relax_models import normal, on_each_device
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from tvm_tirx.torch.backend import Backend, Report, losses
from tvm_tirx.torch.backend import inductor as private


def with_gradients(function, count):
    """Its result, and the gradients of its first inputs."""

    def run(*inputs):
        given = [x.detach().requires_grad_() for x in inputs[:count]]
        y = function(*given, *inputs[count:])
        dy = torch.arange(y.numel(), device=y.device).view(y.shape) % 5 - 1.5
        return y, torch.autograd.grad(y, given, dy.to(y.dtype))

    return run


def compiled(function, monkeypatch, device="cpu"):
    """With its report. On the CPU, the rest of its graph runs with no code of Inductor's."""
    if device == "cpu":
        aot = torch._dynamo.lookup_backend("aot_eager")
        monkeypatch.setattr(private, "compile_fx", lambda module, x, **_: aot(module, x))
    return torch.compile(function, backend=Backend(report := Report()), fullgraph=True), report


def convolution_gradients(transposed=False, extra=0, groups=1, **given):
    def function(dy, x, w):
        window = [given.get(name, [n]) for name, n in (("stride", 1), ("padding", 0), ("gaps", 1))]
        options = *window, transposed, [extra], groups, [True] * 3
        dx, *rest = torch.ops.aten.convolution_backward(dy, x, w, [dy.shape[1]], *options)
        return dx * (x > 0), *rest

    return function


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        (
            [(2, 6, 4, 3), (2, 4, 8, 7), (6, 2, 3, 3)],
            {"stride": [2, 3], "padding": [1], "groups": 2},
        ),
        ([(2, 6, 5), (2, 4, 9), (6, 4, 3)], {"gaps": [2]}),
        (
            [(2, 6, 8, 6), (2, 4, 3, 2), (4, 6, 3, 3)],
            {"stride": [2], "transposed": True, "extra": 1},
        ),
    ],
)
def test_a_convolution_s_gradients_are_two_products(shapes, options):
    function = convolution_gradients(**options)
    module, report = claimed(function, *(inputs := tensors(*shapes)))
    assert [x.operators[-1] for x in report.claimed[:2]] == ["mul", "weight_gradient"]
    assert_as_close_as_eager(module(*inputs), function, *inputs)


def test_a_convolution_s_gradients_take_the_tensor_cores():
    inputs = tensors((8, 64, 14, 14), (8, 64, 28, 28), (64, 64, 3, 3))
    inputs[:2] = [x.contiguous(memory_format=torch.channels_last) for x in inputs[:2]]
    kernels = kernels_of(claimed(convolution_gradients(stride=[2], padding=[1]), *inputs)[0])
    assert ["wgmma" in x.cuda for x in kernels] == [True, True]


@pytest.mark.gpu
def test_a_network_of_convolutions_trains(monkeypatch):
    def network(x, first, second):
        return F.conv2d(F.conv2d(x, first, None, 2, 1).tanh(), second, padding=1, groups=2)

    inputs = tensors((4, 32, 18, 18), (64, 32, 3, 3), (32, 32, 3, 3), device="cuda")
    inputs[1:] = [x / 8 for x in inputs[1:]]
    ours, report = compiled(network, monkeypatch, "cuda")
    assert_as_close_as_eager(with_gradients(ours, 3)(*inputs), with_gradients(network, 3), *inputs)
    assert sum("weight_gradient" in x.operators for x in report.claimed) == 2


def logits_of(x, w, b):
    z = F.linear(x, w, b)
    return (z.float() if z.element_size() < 4 else z).view(-1, len(w))


def loss_inputs(device="cpu"):
    target = (torch.arange(40, device=device) * 7 % 48).where(normal(40).to(device) > -1, -100)
    return *tensors((2, 20, 32), (48, 32), (48,), device=device), target


@on_each_device
def test_a_linear_layer_is_joined_to_its_loss(device, monkeypatch):
    def loss(x, w, b, target):
        return F.cross_entropy(logits_of(x, w, b), target, label_smoothing=0.1).to(x.dtype)

    monkeypatch.setattr(losses, "_LEAST_LOGITS", 0)
    (ours, report), inputs = compiled(loss, monkeypatch, device), loss_inputs(device)
    assert_as_close_as_eager(with_gradients(ours, 3)(*inputs), with_gradients(loss, 3), *inputs)
    assert [x.kind for x in report.claimed] == ["loss"]


def updating(x, w, b, target):
    z = logits_of(x, w, b)
    x[0].zero_()
    return F.cross_entropy(z, target)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda *x: (z := logits_of(*x[:3]), F.cross_entropy(z, x[3])), "read elsewhere"),
        (lambda *x: F.cross_entropy(logits_of(*x[:3]), x[3], x[2].float()), "it has weights"),
        (lambda *x: F.cross_entropy(logits_of(*x[:3]).view(20, -1), x[3][:20]), "for each row"),
        (updating, "may change before it"),
    ],
)
def test_a_loss_that_needs_its_logits_is_left(function, reason, monkeypatch):
    monkeypatch.setattr(losses, "_LEAST_LOGITS", 0)
    ours, report = compiled(function, monkeypatch)
    torch.testing.assert_close(ours(*loss_inputs()), function(*loss_inputs()))
    assert not report.claimed
    assert reason in str(report)


def written_out(q, k, v, bias, seen):
    k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    scores = (q @ k.mT / 4 + bias).where(seen, -torch.inf)
    return scores.softmax(3).to(v.dtype) @ v + scores.logsumexp(3, True).to(v.dtype)


@on_each_device
def test_flex_attention_goes_by_its_mods_and_its_lists_of_blocks(device, monkeypatch):
    inputs = tensors((2, 4, 160, 16), *[(2, 2, 160, 16)] * 2, device=device)
    at, slopes = torch.arange(160, device=device), normal(4).float().to(device) / 64
    documents = at // 100

    def sees(b, h, i, j):
        return (documents[i] == documents[j]) & (i >= j)

    # The second row of blocks takes its first whole, and the first has no full one.
    lists = [[1, 1], [[0, 0], [1, 0]], [0, 1], [[1, 1], [0, 1]]]
    lists = [torch.tensor(x, dtype=torch.int32, device=device)[None, None] for x in lists]
    blocks = BlockMask.from_kv_blocks(*lists, mask_mod=sees, seq_lengths=(160, 160))
    seen = sees(0, 0, at[:, None], at) | ((at[:, None] >= 128) & (at < 128))

    def function(q, k, v):
        def alibi(score, b, h, i, j):
            return score + slopes[h] * (j - i)

        out, sums = flex_attention(q, k, v, alibi, blocks, enable_gqa=True, return_lse=True)
        return out + sums[..., None].to(out.dtype)

    def reference(*inputs):
        return written_out(*inputs, slopes[:, None, None] * (at - at[:, None]), seen)

    monkeypatch.setattr(torch.nn.attention.flex_attention, "_validate_device", lambda *_: None)
    ours, report = compiled(function, monkeypatch, device)
    actual = with_gradients(ours, 3)(*inputs)
    assert [x.kind for x in report.claimed].count("attention") == 1, str(report)
    assert_as_close_as_eager(actual, with_gradients(reference, 3), *inputs)


def test_flex_attention_with_no_mods_keeps_its_strides(monkeypatch):
    def function(q, k):
        return flex_attention(q, k, k, scale=0.5).view(-1)

    ours, report = compiled(function, monkeypatch)
    inputs = tensors(*[(1, 2, 20, 16)] * 2)
    reference = lambda q, k: F.scaled_dot_product_attention(q, k, k, scale=0.5).flatten()  # noqa: E731
    assert_as_close_as_eager(ours(*inputs), reference, *inputs)
    assert len(report.claimed) == 1


def test_flex_attention_with_a_mod_that_learns_is_left(monkeypatch):
    bias, (q,) = normal(20).requires_grad_(), tensors((1, 2, 20, 16))
    monkeypatch.setattr(private, "compile_fx", lambda module, *_, **__: module)
    monkeypatch.setattr(torch.nn.attention.flex_attention, "_validate_device", lambda *_: None)
    function = torch.compile(flex_attention, backend=Backend(report := Report()))
    function(q, q, q, lambda score, b, h, i, j: score + bias[j])
    assert "needs a gradient" in report.left[0].reason


@on_each_device
def test_experts_and_their_gradients(device):
    sizes = [5, 0, 70, 13]
    ends = torch.tensor(sizes, device=device).cumsum(0).int()

    def function(x, w, ends):
        return F.grouped_mm(x, w.mT, offs=ends)

    def reference(x, w, _):
        return torch.cat([rows @ each.T for rows, each in zip(x.split(sizes), w, strict=True)])

    inputs = *tensors((88, 32), (4, 24, 32), device=device), ends
    module, report = claimed(with_gradients(function, 2), *inputs)
    assert [x.kind for x in report.claimed] == ["experts"] * 3
    assert_as_close_as_eager(module(*inputs), with_gradients(reference, 2), *inputs)
