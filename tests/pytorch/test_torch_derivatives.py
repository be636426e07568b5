"""Derivatives of the PyTorch operators, in each mode and order, against PyTorch's own layers."""

import pytest
import torch
import torch.nn.functional as F
from relax_models import normal, on_each_device
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap

import tvm_tirx.torch as ops

LAYERS = {
    "silu": (
        lambda x, w, u, b: ops.linear(x, w, b, "silu", x),
        lambda x, w, u, b: F.silu(F.linear(x, w, b)) + x,
    ),
    "gated": (
        lambda x, w, u, b: ops.gated_linear(x + b, w, u, "gelu"),
        lambda x, w, u, b: F.gelu(F.linear(x + b, w)) * F.linear(x + b, u),
    ),
    "mlp": (
        lambda x, w, u, b: ops.mlp(x, w, u, b, b * b, "gelu_tanh", x),
        lambda x, w, u, b: F.linear(F.gelu(F.linear(x, w, b), approximate="tanh"), u, b * b) + x,
    ),
    "gated mlp": (
        lambda x, w, u, b: ops.gated_mlp(x + b, w, u, w + u),
        lambda x, w, u, b: F.linear(F.silu(F.linear(x + b, w)) * F.linear(x + b, u), w + u),
    ),
}


def total(layer):
    return lambda *inputs: layer(*inputs).square().sum()


def twice_backward(layer, *inputs):
    inputs = [x.clone().requires_grad_() for x in inputs]
    (first,) = torch.autograd.grad(total(layer)(*inputs), inputs[0], create_graph=True)
    return torch.autograd.grad(first.square().sum(), inputs, materialize_grads=True)


def forward_over_backward(layer, x, *rest):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.clone().requires_grad_(), x.flip(0))
        (first,) = torch.autograd.grad(total(layer)(dual, *rest), dual)
        return forward_ad.unpack_dual(first).tangent


def batched_backward(layer, x, *rest):
    y = layer(x := x.clone().requires_grad_(), *rest)
    gradients = torch.stack([y, y.flip(0)]).detach()
    return vmap(lambda dy: torch.autograd.grad(y, x, dy, retain_graph=True)[0])(gradients)


def along(layer):
    return lambda *inputs: jvp(layer, inputs, tuple(x.flip(0) for x in inputs))[1]


TRANSFORMS = {
    "jvp": lambda f, *x: along(f)(*x),
    "jvp of the bias": lambda f, *x: along(lambda b: f(*x[:3], b))(x[3]),
    "jvp of jvp": lambda f, *x: along(along(f))(*x),
    "grad": lambda f, *x: grad(total(f), (0, 1, 2, 3))(*x),
    "grad of jvp": lambda f, *x: grad(total(along(f)), 1)(*x),
    "vmap": lambda f, *x: vmap(f, (1, None, None, None))(x[0].unflatten(0, (2, 2)), *x[1:]),
    "vmap of grad": lambda f, *x: vmap(grad(total(f), 1), (0, None, None, 0))(*x[:3], x[0] / 2),
    "jacobians": lambda f, *x: (jacrev(f)(*x), jacfwd(f)(*x)),
    "hessian": lambda f, *x: hessian(total(f), 3)(*x),
    "twice backward": twice_backward,
    "batched backward": lambda f, *x: torch.autograd.functional.jacobian(f, x, vectorize=True),
    "vmap of backward": batched_backward,
    "compiled jvp": lambda f, *x: torch.compile(along(f), backend="aot_eager")(*x),
}


@on_each_device
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("layer", LAYERS)
def test_a_linear_operator_under(layer, transform, device):
    shapes = (4, 4), (4, 4), (4, 4), (4,)
    inputs = [normal(*x, dtype=torch.float64, seed=i).to(device) for i, x in enumerate(shapes)]
    actual, expected = (TRANSFORMS[transform](f, *inputs) for f in LAYERS[layer])
    torch.testing.assert_close(actual, expected, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("layer", ["gated", "mlp"])
def test_a_tangent_goes_through_a_gradient(layer):
    inputs = [normal(4, 4, dtype=torch.float64, seed=i) for i in range(3)]
    pair = (forward_over_backward(f, *inputs, inputs[0][0]) for f in LAYERS[layer])
    torch.testing.assert_close(*pair, rtol=1e-11, atol=1e-11)


@on_each_device
def test_autocast_narrows_float32_and_leaves_float64(device):
    x = normal(4, 4, dtype=torch.float64).to(device)
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(ops.linear(x, x, residual=x), x @ x.T + x)
        assert ops.gated_linear(x, x, x).dtype == torch.float64
        y = x.float().requires_grad_()
        assert ops.gated_mlp(y, y, y, y).dtype == torch.bfloat16
        fused, apart = ops.mlp(y, y, y, residual=y), ops.linear(y, y, None, "gelu")
        assert torch.equal(fused, ops.linear(apart, y, residual=y))
        torch.testing.assert_close(ops.linear(x.float(), x.float()), F.linear(x.float(), x.float()))


def by_groups(x, w, sizes):
    """The rows past the last group give zeros."""
    *parts, rest = x.split([*sizes.tolist(), len(x) - int(sizes.sum())])
    return torch.cat([*map(F.linear, parts, w), F.linear(rest, w[0]) * 0])


@on_each_device
@pytest.mark.parametrize("transform", ["jvp of jvp", "grad", "grad of jvp", "twice backward"])
def test_experts_under(transform, device):
    """With no activation, and on a few ones and minus ones, every value is a small integer."""
    torch.manual_seed(0)
    sizes, shapes = torch.tensor([2, 0, 3]), [(6, 3), (3, 2, 3), (3, 2, 3), (3, 3, 2)]
    inputs = [torch.randint(-1, 2, shape) * (torch.rand(shape) < 0.7) for shape in shapes]

    def ours(x, gate, up, down):
        hidden = ops.gated_grouped_matmul(x, gate, up, sizes.to(device), None)
        return ops.grouped_matmul(hidden, down, sizes.to(device))

    def theirs(x, gate, up, down):
        return by_groups(by_groups(x, gate, sizes) * by_groups(x, up, sizes), down, sizes)

    actual = TRANSFORMS[transform](ours, *(x.to(device, torch.float16) for x in inputs))
    expected = TRANSFORMS[transform](theirs, *(x.to(device, torch.float64) for x in inputs))
    assert all(x.any() for x in (expected if isinstance(expected, tuple) else [expected]))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_dtype=False)


FP8 = normal(16, 16).to(torch.float8_e4m3fn)
OTHERS = {  # each as a function of one tensor, and that tensor
    "scaled_matmul": (lambda x: ops.scaled_matmul(FP8, FP8, x, x), torch.tensor(0.5)),
}


@pytest.mark.parametrize("name", OTHERS)
def test_an_operator_with_no_derivative_says_so_and_still_maps(name):
    function, x = OTHERS[name]
    with pytest.raises(NotImplementedError, match=f"{name} has no forward derivative"):
        jvp(function, (x,), (x,))
    with pytest.raises(NotImplementedError, match=f"{name} has no backward"):
        grad(total(function))(x)
    batch = torch.stack([x, x * 2])
    assert torch.equal(vmap(function)(batch), torch.stack([*map(function, batch)]))
