"""`ops.convolution` and its derivatives equal PyTorch's, in each form that it takes."""

import pytest

torch = pytest.importorskip("torch")
ops = pytest.importorskip("tvm_tirx.torch")
F, grad, jvp = torch.nn.functional, torch.func.grad, torch.func.jvp

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# The shapes of x and the weight, and the options.
FORMS = {
    "strided": ((3, 32, 11, 9), (40, 32, 3, 2), {"stride": (2, 1), "padding": 1}, "relu"),
    "depthwise": ((2, 16, 19), (16, 1, 5), {"padding": 4, "dilation": 2, "groups": 16}, None),
    "transposed": (
        *((2, 32, 3, 4, 5), (32, 12, 2, 3, 3)),
        {"stride": 2, "padding": (0, 1, 1), "groups": 2, "transposed": True, "output_padding": 1},
        "silu",
    ),
}


def theirs(x, weight, bias, activation=None, transposed=False, **options):
    y = getattr(F, f"conv{'_transpose' * transposed}{x.ndim - 2}d")(x, weight, bias, **options)
    return getattr(F, activation)(y) if activation else y


def drawn(*shapes, dtype=torch.float64, device="cpu"):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=dtype, device=device) for shape in shapes]


def trained(function, dy, *inputs, **options):
    inputs = [x.detach().requires_grad_() for x in inputs]
    y = function(*inputs, **options)
    return y.detach(), *torch.autograd.grad(y, inputs, dy)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", FORMS)
def test_results_and_gradients(name, device):
    *shapes, options, activation = FORMS[name]
    filters = shapes[1][1] * options["groups"] if "transposed" in options else shapes[1][0]
    x, weight, bias = drawn(*shapes, filters, dtype=torch.float32, device=device)
    if name == "strided":
        x = x.contiguous(memory_format=torch.channels_last)
    options = options | {"activation": activation}
    dy = torch.randn_like(theirs(x, weight, bias, **options))
    actual = trained(ops.convolution, dy, x, weight, bias, **options)
    exact = trained(theirs, *(y.double() for y in (dy, x, weight, bias)), **options)
    for ours, wide in zip(actual, exact, strict=True):
        torch.testing.assert_close(ours.double(), wide, rtol=0, atol=2e-6 * float(wide.abs().max()))
    assert actual[0].movedim(1, -1).is_contiguous()
    for gradient, tensor in zip(actual[1:], (x, weight), strict=False):
        assert gradient.squeeze().stride() == tensor.squeeze().stride()


def test_tangents_and_gradients_of_gradients():
    inputs = tuple(drawn((2, 3, 7), (4, 3, 2), 4))
    tangents = tuple(map(torch.randn_like, inputs))

    def derivatives(function):
        def loss(*inputs):
            return function(*inputs, stride=2, activation="silu").square().sum()

        def size_of_gradients(*inputs):
            return sum(x.square().sum() for x in grad(loss, (0, 1, 2))(*inputs))

        return grad(size_of_gradients, (0, 1))(*inputs), jvp(grad(loss, 1), inputs, tangents)

    torch.testing.assert_close(derivatives(ops.convolution), derivatives(theirs))


@pytest.mark.parametrize("device", DEVICES)
def test_one_build_serves_every_batch_but_that_of_one_image(device):
    x, weight = drawn((70, 32, 6, 6), (32, 32, 3, 3), dtype=torch.float32, device=device)
    ops.convolution(x[:2], weight)
    builds = ops.kernels._kernel.cache_info().misses
    for images in 0, 1, 7, 70:
        exact = F.conv2d(x[:images].double(), weight.double())
        torch.testing.assert_close(
            ops.convolution(x[:images], weight).double(), exact, rtol=0, atol=1e-4
        )
    assert ops.kernels._kernel.cache_info().misses == builds + 1


def test_a_step_of_training_compiles_whole():
    dy, *inputs = drawn((2, 4, 3), (2, 3, 7), (4, 3, 2), 4)
    compiled = torch.compile(ops.convolution, backend="aot_eager", fullgraph=True, dynamic=True)
    options = {"stride": 2, "activation": "relu"}
    torch.testing.assert_close(*(trained(f, dy, *inputs, **options) for f in (compiled, theirs)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": 2}, "do not agree on channels in 2 groups"),
        ({"stride": (1, 1)}, "the same 1 to 3 spatial axes"),
        ({"stride": 0}, "must be positive"),
        ({"output_padding": 1}, "needs transposed=True"),
        ({"dilation": 9}, "leave no output"),
        ({"bias": torch.zeros(3)}, r"bias must have the shape \(4,\)"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        ops.convolution(torch.zeros(2, 4, 7), torch.zeros(4, 4, 2), **options)
