"""The PyTorch operators, against PyTorch in float64. They need PyTorch, and run on the CPU too."""

from functools import partial

import pytest
import tvm
from tvm import tirx
from tvm.script import tirx as T

torch = pytest.importorskip("torch")
ops = pytest.importorskip("tvm_tirx.torch")
F = torch.nn.functional

on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)
ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}


@pytest.fixture
def draw(device):
    torch.manual_seed(0)
    return lambda *shape: (torch.randn(shape) / 2).to(device, torch.float16)


def assert_close(actual, exact, roundings=1):
    """Each of the roundings may cost half a unit of the element, or of a typical one."""
    typical = float(exact.detach().square().mean().sqrt()) if exact.numel() else 0
    unit = torch.finfo(actual.dtype).eps / 2 * roundings
    torch.testing.assert_close(actual.double(), exact, rtol=unit, atol=unit * typical)


def wide(*tensors):
    return [x.detach().double().requires_grad_(x.requires_grad) for x in tensors]


LAYOUTS = {
    "many axes": lambda draw: (draw(2, 3, 5, 72), draw(40, 72)),
    "a vector": lambda draw: (draw(72), draw(40, 72)),
    "transposed": lambda draw: (draw(72, 24).T, draw(72, 40).T),
    "sliced": lambda draw: (draw(30, 96)[::2, 8:80], draw(40, 72)),
    "two bytes off": lambda draw: (draw(30 * 72 + 1)[1:].view(30, 72), draw(40, 144)[:, ::2]),
    "odd sizes": lambda draw: (draw(30, 67), draw(37, 67)),
    "one token of an odd size": lambda draw: (draw(1, 515), draw(300, 515)),
    "expanded": lambda draw: (draw(1, 72).expand(9, 72), draw(40, 72)),
    "no rows": lambda draw: (draw(0, 72), draw(40, 72)),
    "no depth": lambda draw: (draw(5, 0), draw(40, 0)),
}


@on_each_device
@pytest.mark.parametrize("layout", LAYOUTS)
def test_linear_takes_any_layout(layout, draw):
    x, weight = LAYOUTS[layout](draw)
    bias = draw(2 * len(weight))[::2]
    for given in (bias, bias.clone(), bias + 1):  # The last call is like the one before.
        assert_close(ops.linear(x, weight, given), F.linear(*wide(x, weight, given)))


@on_each_device
def test_one_token_in_float32(draw):
    tensors = [x.float() for x in (draw(1, 264), draw(300, 264), draw(300))]
    assert_close(ops.linear(*tensors, "relu"), F.linear(*wide(*tensors)).relu(), roundings=264)


@on_each_device
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_linear_and_its_gradients(activation, draw):
    tensors = [x.requires_grad_() for x in (draw(3, 7, 72), draw(40, 72), draw(40), draw(3, 7, 40))]
    x, weight, bias, residual = exact = wide(*tensors)
    expected = ACTIVATIONS[activation](F.linear(x, weight, bias)) + residual
    actual, dy = ops.linear(*tensors[:3], activation, tensors[3]), draw(3, 7, 40)
    assert_close(actual, expected)
    gradients = (
        torch.autograd.grad(actual, tensors, dy),
        torch.autograd.grad(expected, exact, dy.double()),
    )
    for pair in zip(*gradients, strict=True):
        assert_close(*pair, roundings=4)


def assert_trains(ours, theirs, tensors, roundings):
    """Checks the result and every gradient, and that they repeat bit for bit."""
    exact = wide(*(x.requires_grad_() for x in tensors))
    expected = theirs(*exact)
    dy = torch.randn_like(expected).to(tensors[0].dtype)
    first, second = ([y := ours(*tensors), *torch.autograd.grad(y, tensors, dy)] for _ in "12")
    assert all(map(torch.equal, first, second))
    assert_close(first[0], expected, roundings)
    for pair in zip(first[1:], torch.autograd.grad(expected, exact, dy.double()), strict=True):
        assert_close(*pair, roundings=2 * roundings)


def traced(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=True)


def in_two_operators(x, gate, up, down):
    return ops.linear(ops.gated_linear(x, gate, up), down)


@on_each_device
@pytest.mark.parametrize(
    "mlp",
    [in_two_operators, traced(in_two_operators), ops.gated_mlp, traced(ops.gated_mlp)],
    ids=["two operators", "two compiled", "one operator", "one compiled"],
)
def test_a_gated_mlp_and_its_gradients(mlp, draw):
    def theirs(x, gate, up, down):
        return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)

    assert_trains(mlp, theirs, [draw(3, 7, 72), draw(40, 72), draw(40, 72), draw(72, 40)], 4)


@on_each_device
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_mlp_and_its_gradients(activation, draw):
    def ours(x, *parameters):
        return ops.mlp(x, *parameters, activation, residual=x)

    def theirs(x, up, down, up_bias, down_bias):
        return F.linear(ACTIVATIONS[activation](F.linear(x, up, up_bias)), down, down_bias) + x

    tensors = [draw(3, 7, 72), draw(40, 72), draw(72, 40), draw(40), draw(72)]
    assert_trains(ours, theirs, tensors, 4)


def widening(draw, rows):
    """The arguments of an MLP whose kernel can sum for both biases."""
    return [draw(rows, 40), draw(72, 40), draw(40, 72), draw(72), draw(40)]


@on_each_device
@pytest.mark.parametrize("rows, compiled", [(131, True), (0, False)])
def test_an_mlp_that_widens_and_its_gradients(rows, compiled, draw):
    def theirs(x, up, down, up_bias, down_bias):
        return F.linear(F.gelu(F.linear(x, up, up_bias)), down, down_bias)

    assert_trains(traced(ops.mlp) if compiled else ops.mlp, theirs, widening(draw, rows), 4)


@on_each_device
@pytest.mark.parametrize("rows, n", [(4099, 40), (21, 37), (0, 40)])
def test_the_gradient_of_a_bias_is_rounded_once(rows, n, draw):
    bias, dy = draw(n).requires_grad_(), draw(rows, n)
    ops.linear(draw(rows, 72), draw(n, 72), bias).backward(dy)
    assert_close(bias.grad, dy.double().sum(0))


@on_each_device
def test_rows_beyond_the_last_add_nothing_to_an_infinite_gradient_of_a_bias(draw):
    x, up, down, bias = draw(3, 16), draw(24, 16), draw(8, 24), draw(24).abs() + 100
    down[0, 0] = torch.inf
    y = ops.mlp(x, up, down, bias.requires_grad_(), activation="silu")
    (gradient,) = torch.autograd.grad(y, bias, torch.ones_like(y))
    assert gradient[0] == torch.inf and gradient[1:].isfinite().all()


@pytest.mark.skipif(torch.cuda.is_available(), reason="it makes up GPUs")
def test_a_gpu_that_takes_no_tiles_leaves_the_backward_pass_to_pytorch(monkeypatch):
    for index, (capability, takes) in enumerate(
        [((8, 0), False), ((12, 0), False), ((9, 0), True)]
    ):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, own=capability: own)
        with torch.no_grad(), torch._subclasses.FakeTensorMode():
            dy = torch.empty(4, 16, dtype=torch.bfloat16, device=f"cuda:{8 + index}")
            assert ops.backward.has_kernels(dy) == takes


@on_each_device
@pytest.mark.parametrize("whole", [False, True])
def test_a_gate_of_relu_stops_an_infinite_gradient(whole, draw):
    x, gate, up, down = draw(5, 8).abs(), -draw(8, 8).abs().requires_grad_(), draw(8, 8), draw(8, 8)
    apart = ops.linear(ops.gated_linear(x, gate, up, "relu"), down)
    y = ops.gated_mlp(x, gate, up, down, "relu") if whole else apart
    assert not torch.autograd.grad(y, gate, torch.full_like(y, torch.inf))[0].any()


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("gated", [False, True])
def test_an_mlp_leaves_no_elementwise_work_or_sum_to_pytorch(gated, draw):
    tensors = (draw(21, 72), draw(40, 72), draw(40, 72), draw(72, 40))
    tensors = [x.requires_grad_() for x in (tensors if gated else widening(draw, 21))]
    with torch.profiler.profile() as profile:
        (ops.gated_mlp if gated else ops.mlp)(*tensors).backward(draw(*tensors[0].shape))
    names = [event.name.partition("::")[2] for event in profile.events()]
    assert not {"mul", "silu", "silu_backward", "gelu_backward", "add", "sum"} & set(names)
    assert names.count("hidden_gradients") == 1 and "column_sums" not in names
    assert names.count("gated_input_gradient") == gated


def fp8(tensor):
    """Halves, whose sums Hopper's MMA keeps whole."""
    return ((tensor * 4).round() / 2).to(torch.float8_e4m3fn)


@on_each_device
@pytest.mark.parametrize("shapes", [((), ()), ((24, 1), (136, 1)), ((24, 2), (2, 2))])
def test_scaled_matmul(shapes, draw):
    matrices, scales = (
        (fp8(draw(24, 256)), fp8(draw(256, 136)).T),
        [draw(*x).float() for x in shapes],
    )

    def scaled(matrix, scale):
        for axis in (axis for axis, size in enumerate(scale.shape) if size == 2):
            scale = scale.repeat_interleave(128, axis).narrow(axis, 0, matrix.shape[axis])
        return matrix.double() * scale

    assert_close(ops.scaled_matmul(*matrices, *scales), F.linear(*map(scaled, matrices, scales)))


SIZES = [170, 0, 30]


def by_groups(x, weight):
    return torch.cat([*map(F.linear, x.split(SIZES), weight)])


@on_each_device
@pytest.mark.parametrize("depth", [72, 7])
def test_grouped_matmul_and_its_gradients(depth, draw, device):
    ours = partial(ops.grouped_matmul, sizes=torch.tensor(SIZES, device=device))
    assert_trains(ours, by_groups, [draw(200, depth), draw(3, depth, 40).mT], 1)


@on_each_device
@pytest.mark.parametrize("compiled", [False, True])
def test_gated_experts_whose_weights_are_halves_of_one(compiled, draw, device):
    sizes = torch.tensor(SIZES, dtype=torch.int32, device=device)

    def ours(x, both):
        return ops.gated_grouped_matmul(x, *both.chunk(2, 1), sizes)

    def theirs(x, both):
        gate, up = by_groups(x, both).chunk(2, 1)
        return F.silu(gate) * up

    tensors = [draw(200, 72), draw(3, 80, 72)]
    assert_close(ours(*tensors), theirs(*wide(*tensors)))
    assert_trains(traced(ours) if compiled else ours, theirs, tensors, 4)


@on_each_device
def test_scaled_grouped_matmul(draw, device):
    x, weight = fp8(draw(200, 272)), fp8(draw(3, 136, 272))
    scales, sizes = [draw(200, 3).float(), draw(3, 2, 3).float()], torch.tensor(SIZES).to(device)
    of_x, of_weight = (scale.repeat_interleave(128, -1)[..., :272] for scale in scales)
    of_weight = of_weight.repeat_interleave(128, 1)[:, :136]
    expected = by_groups(x.double() * of_x, weight.double() * of_weight)
    assert_close(ops.scaled_grouped_matmul(x, weight, *scales, sizes), expected)
    with pytest.raises(ValueError, match=r"scale_weight must be torch.float32 of \(3, 2, 3\)"):
        ops.scaled_grouped_matmul(x, weight, scales[0], scales[0], sizes)


@on_each_device
def test_convolution(draw):
    x, weight, bias = draw(2, 16, 9, 8), draw(24, 16, 3, 2), draw(24)
    actual = ops.convolution(x, weight, bias, (2, 1), 1, activation="relu")
    assert actual.is_contiguous(memory_format=torch.channels_last)
    assert_close(actual, F.conv2d(*wide(x, weight, bias), (2, 1), 1).relu())


@on_each_device
def test_attention_on_heads_that_are_views(draw):
    q, k, v = draw(2, 70, 8, 64).transpose(1, 2).split([4, 2, 2], 1)
    expected = F.scaled_dot_product_attention(*wide(q, k, v), is_causal=True, enable_gqa=True)
    for values in (v.mT.contiguous().mT, v, v):
        assert_close(ops.attention(q, k, values, is_causal=True), expected, roundings=4)


ROWS = tirx.Var("rows", "int32")


@T.prim_func
def scale_and_count(
    X: T.Buffer((ROWS, 8), "float16"),
    alpha: T.float32,
    calls: T.Buffer((2,), "int32"),
    Y: T.Buffer((2 * ROWS, 8), "float32"),
):
    for i, j in T.grid(2 * ROWS, 8):
        Y[i, j] = T.float32(X[i // 2, j]) * alpha
    for i in range(2):
        calls[i] += 1


WRAPPED = ops.wrap(scale_and_count, "scale_and_count")


@on_each_device
def test_a_wrapped_function_allocates_and_updates(draw, device):
    x, calls = draw(8, 5).T, torch.zeros(4, dtype=torch.int32, device=device)
    y = torch.compile(lambda *a: WRAPPED(*a), fullgraph=True, backend="aot_eager")(
        x, 3.0, calls[::2]
    )
    assert torch.equal(y, x.float().repeat_interleave(2, 0) * 3) and calls.tolist() == [1, 0, 1, 0]
    version = (counts := calls[:2])._version
    WRAPPED(x, 1.0, counts)
    assert counts._version > version
    with pytest.raises(NotImplementedError, match="no backward"):
        WRAPPED(x.requires_grad_(), 1.0, counts)
    with pytest.raises(ValueError, match="no other has"):
        ops.wrap(scale_and_count, "linear")


def trainable(draw, *shapes):
    return [draw(*shape).requires_grad_() for shape in shapes]


SAMPLES = {
    "linear": lambda draw: (*trainable(draw, (21, 72), (40, 72), (40,)), "silu"),
    "gated_linear": lambda draw: (*trainable(draw, (21, 72), (40, 72), (40, 72)), "silu"),
    "scaled_matmul": lambda draw: (
        fp8(draw(24, 256)),
        fp8(draw(136, 256)),
        draw().float(),
        draw().float(),
        torch.bfloat16,
    ),
    "grouped_matmul": lambda draw: (
        *trainable(draw, (200, 72), (3, 40, 72)),
        (draw(3) * 0 + 60).int(),
    ),
    "convolution": lambda draw: (
        draw(2, 16, 9, 8),
        draw(24, 16, 3, 2),
        draw(24),
        [2, 1],
        [1, 1],
        [1, 1],
        "relu",
    ),
    "attention": lambda draw: (
        *trainable(draw, *[(1, 2, 20, 64)] * 3),
        *(None, None, None, None, (draw(2) * 99).int(), []),
        *("batched", "top_left", None, None, None, 0.1, "", True),
    ),
    "scale_and_count": lambda draw: (draw(5, 8), 2.0, draw(2).int()),
}


@on_each_device
@pytest.mark.parametrize("name", SAMPLES)
def test_opcheck(name, draw):
    # PyTorch's check of a schema compares the inputs with `allclose`, which has no fp8.
    checks = ["test_schema"] * (name != "scaled_matmul")
    checks += ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    namespace = torch.ops.tvm_tirx if hasattr(torch.ops.tvm_tirx, name) else torch.ops.tvm_tirx_own
    operator = getattr(namespace, name).default
    torch.library.opcheck(operator, SAMPLES[name](draw), test_utils=checks)


@pytest.mark.parametrize("device", ["cpu"])
def test_mistakes_are_named(draw):
    for arguments, reason in (
        ((draw(4, 8), draw(8, 4)), "does not fit x"),
        ((draw(4, 8), draw(4, 8).float()), "agree in dtype"),
        ((draw(4, 8), draw(4, 8), draw(8)), r"bias must have the shape \(4,\)"),
        ((draw(4, 8), draw(4, 8), None, "swish"), "activation must be one of"),
    ):
        with pytest.raises(ValueError, match=reason):
            ops.linear(*arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_a_graph_captures_the_current_stream(draw):
    x, weight = draw(30, 72), draw(40, 72)
    ops.linear(x, weight)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = ops.linear(x, weight)
    x.copy_(draw(30, 72))
    graph.replay()
    assert_close(y, F.linear(*wide(x, weight)))


class Mixed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.linear = (
            torch.nn.Conv2d(3, 4, 3, padding="same"),
            torch.nn.Linear(8, 8),
        )
        self.norm = torch.nn.BatchNorm2d(4)
        self.norm.running_var.fill_(0.25)

    def forward(self, x):
        h = self.linear(self.norm(self.convolution(x)))
        h = torch.addmm(
            self.linear.bias, (h @ self.linear.weight).flatten(0, 2), self.linear.weight
        ).view(h.shape)
        return F.scaled_dot_product_attention(
            h, h[:, :2], h[:, 2:], is_causal=True, scale=2.0, enable_gqa=True
        )


@pytest.mark.parametrize("device", ["cpu"])
def test_an_imported_model_keeps_its_type_its_statistics_and_its_scale(draw):
    x, model = draw(2, 3, 5, 8), Mixed().half().eval()
    mod = ops.to_relax(torch.export.export(model, (x,)))
    assert "R.nn.attention" in mod.script()
    main = tvm.relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu())["main"]
    actual = torch.from_dlpack(main(tvm.runtime.from_dlpack(x)))
    assert actual.dtype == x.dtype
    assert_close(actual, model.double()(x.double()), roundings=12)
