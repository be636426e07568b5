"""What `torch.compile` claims beside products: convolutions' gradients, and losses."""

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
