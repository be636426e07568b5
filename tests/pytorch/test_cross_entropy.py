"""`linear_cross_entropy` and its derivatives, against PyTorch's two operators in float64."""

from functools import partial

import ml_dtypes
import pytest
import torch
import torch.nn.functional as F
from machines import RARELY, SIMULATOR
from relax_models import normal, on_each_device
from torch.func import grad, hessian, jvp, vmap

import tvm_tirx
import tvm_tirx.torch as ops
from tvm_tirx.torch import cross_entropy, loss_programs
from tvm_tirx.torch.cross_entropy import LINEAR_CROSS_ENTROPY, chunk_tokens
from tvm_tirx.torch.kernels import Layout

REDUCTIONS = "mean", "sum", "none"
each_reduction = pytest.mark.parametrize("reduction", REDUCTIONS)


def reference(x, weight, target, bias=None, **options):
    logits = F.linear(x, weight, bias)
    loss = F.cross_entropy(logits.reshape(-1, len(weight)), target.flatten().long(), **options)
    return loss.view(target.shape) if options.get("reduction") == "none" else loss


def classes_for(x, weight):
    """Every fifth is ignored."""
    generator = torch.Generator().manual_seed(0)
    target = torch.randint(len(weight), x.shape[:-1], generator=generator)
    target.view(-1)[4::5] = -100
    return target.to(x.device)


def inputs(device, tokens=30, classes=37, features=24, dtype=torch.bfloat16):
    """The logits are about standard normal."""
    shapes = (tokens, features), (classes, features), (classes,)
    x, weight, bias = (normal(*s, dtype=dtype, seed=i).to(device) for i, s in enumerate(shapes))
    return x, weight * features**-0.5, classes_for(x, weight), bias / 2


def step(loss_of, x, weight, target, bias=None, scale=1.0, **options):
    """The loss, and the gradients of its signed random multiple."""
    leaves = [y.detach().requires_grad_() for y in (x, weight, bias) if y is not None]
    loss = loss_of(*leaves[:2], target, *leaves[2:], **options)
    dy = normal(*loss.shape, dtype=torch.float32, seed=1).to(loss) * scale
    return loss.detach(), *torch.autograd.grad(loss, leaves, dy)


def assert_close(actual, exact, dtype, roundings):
    """Each of the roundings may cost half a unit of the element, or of a typical one."""
    finite = exact[exact.isfinite() & (exact != 0)]
    typical = float(finite.square().mean().sqrt()) if finite.numel() else 0
    unit = roundings * torch.finfo(dtype).eps / 2 + 32 * torch.finfo(widened(dtype)).eps / 2
    torch.testing.assert_close(
        actual.double(), exact, rtol=unit, atol=unit * typical, equal_nan=True
    )


def widened(dtype):
    return torch.promote_types(dtype, torch.float32)


def check(x, weight, target, bias=None, loss_of=ops.linear_cross_entropy, **options):
    """Checks the loss with and without gradients, and each gradient.

    A gradient is rounded up to three times, and follows the rounding of a logit of up to about 5.
    """
    wide = x.double(), weight.double(), target, None if bias is None else bias.double()
    loss, *gradients = step(loss_of, x, weight, target, bias, **options)
    exact_loss, *exact_gradients = step(reference, *wide, **options)
    assert loss.dtype == widened(x.dtype)
    assert_close(loss, exact_loss, x.dtype, roundings=1)
    for gradient, exact in zip(gradients, exact_gradients, strict=True):
        assert gradient.dtype == x.dtype
        assert_close(gradient, exact, x.dtype, roundings=8)
    options.pop("scale", None)
    assert_close(loss_of(x, weight, target, bias, **options), exact_loss, loss.dtype, roundings=1)


@on_each_device
@each_reduction
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_each_dtype_and_reduction(dtype, reduction, device):
    check(*inputs(device, dtype=dtype), reduction=reduction, label_smoothing=0.1)


@on_each_device
@each_reduction
def test_sums_over_whole_chunks_and_a_short_one(reduction, device):
    assert chunk_tokens(4200, 37, 24) == 2560
    check(*inputs(device, tokens=4200), reduction=reduction)


@pytest.mark.gpu
@each_reduction
@pytest.mark.parametrize("shape", [(4200, 50257, 128), (2048, 32000, 256), (300, 151936, 64)])
def test_a_vocabulary_that_spans_a_cluster(shape, reduction):
    check(*inputs("cuda", *shape), reduction=reduction)


@RARELY
def test_each_kernel_is_right_and_race_free_in_the_simulator(monkeypatch):
    """Three of them overwrite what they read: the logits, and the two sums over chunks."""

    def as_array(x):
        if x.dtype == torch.bfloat16:
            return x.detach().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
        return x.detach().numpy()

    def launch(program, options, *tensors):
        SIMULATOR.run(program(SIMULATOR.arch, *options), [*map(as_array, tensors)], check=True)

    monkeypatch.setattr(cross_entropy, "launch", launch)
    monkeypatch.setattr(cross_entropy, "_STEP_TOKENS", 64)
    monkeypatch.setattr(cross_entropy, "_LEAST_TOKENS", 64)
    check(*inputs("cpu", 100, 301, 64), label_smoothing=0.1)


LAYOUTS = {
    "many axes": lambda draw: (draw(2, 3, 5, 24), draw(37, 24)),
    "a vector": lambda draw: (draw(24), draw(37, 24)),
    "transposed": lambda draw: (draw(24, 30).T, draw(24, 40).T),
    "sliced": lambda draw: (draw(30, 48)[::2, 8:32], draw(37, 32)[:, :24]),
    "two bytes off": lambda draw: (draw(30 * 24 + 1)[1:].view(30, 24), draw(37, 48)[:, ::2]),
    "odd sizes": lambda draw: (draw(30, 19), draw(37, 19)),
    "expanded": lambda draw: (draw(1, 24).expand(9, 24), draw(37, 24)),
    "one class": lambda draw: (draw(5, 24), draw(1, 24)),
    "no depth": lambda draw: (draw(5, 0), draw(37, 0)),
}


@on_each_device
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(layout, device):
    def draw(*shape):
        return normal(*shape).to(device) / 2

    x, weight = LAYOUTS[layout](draw)
    target = torch.stack([classes_for(x, weight)] * 2, -1)[..., 1]
    check(x, weight, target, draw(2 * len(weight))[::2])


@on_each_device
@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8])
def test_narrow_targets_and_an_ignored_class(dtype, device):
    x, weight, target, _ = inputs(device)
    check(x, weight, target.clamp(min=3).to(dtype), ignore_index=3)


@on_each_device
@each_reduction
@pytest.mark.parametrize("tokens", [0, 30])
def test_no_token_counts(tokens, reduction, device):
    x, weight, target, bias = inputs(device, tokens)
    check(x, weight, torch.full_like(target, -100), bias, reduction=reduction)


@on_each_device
def test_a_bias_of_minus_infinity_masks_a_class(device):
    x, weight, target, bias = inputs(device)
    bias[:3] = -torch.inf
    check(x, weight, target.clamp(min=3), bias)


@on_each_device
@pytest.mark.parametrize("wrong", [-1, 37, 2**32 + 3, -(2**40)])
def test_a_target_out_of_range_gives_nan(wrong, device):
    x, weight, target, bias = inputs(device)
    target[7] = wrong
    is_wrong = target == wrong
    losses = ops.linear_cross_entropy(x, weight, target, bias, reduction="none")
    loss, dx, *others = step(ops.linear_cross_entropy, x, weight, target, bias)
    assert torch.equal(losses.isnan(), is_wrong) and torch.equal(dx.isnan().any(1), is_wrong)
    assert all(y.isnan().all() for y in (loss, *others))


@on_each_device
@pytest.mark.parametrize(("reduction", "scale"), [("mean", 1.0), ("mean", 2.0**17), ("none", 2e-3)])
def test_float16_keeps_small_probabilities(reduction, scale, device):
    """Unlikely classes have gradients far below float16's least, but large inputs bring them up."""
    x, weight, target, bias = inputs(device, tokens=512, dtype=torch.float16)
    x, weight, target = x * 2**10, weight / 2**10, target.clamp(min=8)
    bias[:8] = -7
    options = {"reduction": reduction, "scale": scale}
    actual = step(ops.linear_cross_entropy, x, weight, target, bias, **options)[2]
    exact = step(reference, x.double(), weight.double(), target, bias.double(), **options)[2]
    assert_close(actual[:8], exact[:8], torch.float16, roundings=16)  # Logits here are near -8.


@on_each_device
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("trained", [0, 1, 3])
def test_one_input_is_trained_and_backward_runs_twice(trained, reduction, device):
    given = inputs(device)
    expected = step(ops.linear_cross_entropy, *given, reduction=reduction)[1:][min(trained, 2)]
    given[trained].requires_grad_()
    loss = ops.linear_cross_entropy(*given, reduction=reduction)
    dy = normal(*loss.shape, dtype=torch.float32, seed=1).to(device)
    for _ in range(2):
        assert torch.equal(torch.autograd.grad(loss, given[trained], dy, True)[0], expected)


@on_each_device
@each_reduction
def test_compiled_for_any_number_of_tokens(reduction, device):
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(ops.linear_cross_entropy, fullgraph=True, backend=backend)
    for tokens in 30, 4200:
        check(*inputs(device, tokens), compiled, reduction=reduction)


@on_each_device
@pytest.mark.parametrize("is_summed", [False, True])
def test_the_registration(is_summed, device):
    x, weight, target, bias = inputs(device)
    leaves = [y.requires_grad_() for y in (x, weight, bias)]
    checks = "test_schema", "test_autograd_registration", "test_faketensor"
    arguments = *leaves, target, -100, 0.0, is_summed
    torch.library.opcheck(LINEAR_CROSS_ENTROPY, arguments, test_utils=checks)


@on_each_device
def test_autocast(device):
    x, weight, target, bias = inputs(device)
    expected = step(ops.linear_cross_entropy, x, weight, target, bias)
    under_autocast = torch.autocast(device, torch.bfloat16)(ops.linear_cross_entropy)
    actual = step(under_autocast, x, weight.float(), target, bias.float())
    assert [y.dtype for y in actual] == [torch.float32, x.dtype, torch.float32, torch.float32]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_dtype=False)


@pytest.mark.gpu
@each_reduction
def test_a_cuda_graph_follows_its_inputs(reduction):
    x, weight, target, bias = inputs("cuda", tokens=4200)
    leaves = [y.requires_grad_() for y in (x, weight, bias)]

    def run():
        loss = ops.linear_cross_entropy(x, weight, target, bias, reduction=reduction)
        return loss.detach(), *torch.autograd.grad(loss.sum(), leaves)

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = run()
    target[:1000] = -100
    graph.replay()
    torch.testing.assert_close(captured, run(), rtol=0, atol=0)


def twice_backward(f, x, weight, target, bias):
    leaves = [y.clone().requires_grad_() for y in (x, weight, bias)]
    loss = f(*leaves[:2], target, leaves[2]).square().sum()
    (first,) = torch.autograd.grad(loss, leaves[0], create_graph=True)
    return torch.autograd.grad(first.square().sum(), leaves)


def batched_backward(f, x, *rest):
    loss = f(x := x.clone().requires_grad_(), *rest)
    gradients = torch.stack([loss, -2 * loss]).detach()
    return vmap(lambda dy: torch.autograd.grad(loss, x, dy, retain_graph=True)[0])(gradients)


def total(f):
    return lambda *given: f(*given).square().sum()


TRANSFORMS = {
    "jvp": lambda f, x, w, t, b: jvp(lambda *y: f(*y[:2], t, y[2]), (x, w, b), (-x, w * w, b)),
    "grad": lambda f, *given: grad(total(f), (0, 1, 3))(*given),
    "hessian": lambda f, *given: hessian(total(f), 3)(*given),
    "vmap of grad": lambda f, *given: vmap(grad(total(f), 1), (0, None, 0, None))(*given),
    "twice backward": twice_backward,
    "vmap of backward": batched_backward,
}


@on_each_device
@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_under(transform, reduction, device):
    given, options = inputs(device, 6, dtype=torch.float64), {"label_smoothing": 0.1}
    pair = (
        partial(f, reduction=reduction, **options) for f in (ops.linear_cross_entropy, reference)
    )
    actual, expected = (TRANSFORMS[transform](f, *given) for f in pair)
    torch.testing.assert_close(actual, expected, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reduction": "max"}, "reduction must be one of"),
        ({"label_smoothing": 1.5}, "from 0 to 1, not 1.5"),
        ({"target": torch.zeros(30)}, "target must hold classes"),
        ({"target": torch.zeros(29, dtype=torch.int64)}, r"target of \(29,\) does not fit"),
        ({"target": torch.zeros(30, dtype=torch.int64, device="meta")}, "target is on meta"),
        ({"weight": normal(0, 24), "bias": None}, "a row for each class"),
        ({"weight": normal(37, 16)}, r"weight of \(37, 16\) does not fit"),
        ({"bias": torch.zeros(37)}, "must agree in dtype"),
    ],
)
def test_a_bad_argument_is_refused(change, message):
    given = dict(zip(("x", "weight", "target", "bias"), inputs("cpu"), strict=True))
    with pytest.raises(ValueError, match=message):
        ops.linear_cross_entropy(**given | change)


def test_a_chunk_is_a_small_part_of_a_long_batch():
    assert chunk_tokens(32768, 50257, 768) == 6656
    assert chunk_tokens(16384, 128256, 2048) == 2048
    assert chunk_tokens(16384, 128256, 4096) == 4096
    assert chunk_tokens(1 << 20, 32000, 768) == 8192


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_each_step_of_a_chunk_is_one_of_our_kernels(arch):
    layout = Layout("bfloat16", False, True)
    chunk = loss_programs.Chunk(2048, 50257, 768, layout, layout, 50304)
    for func in (
        loss_programs.logits(arch, chunk, True),
        loss_programs.logit_gradients(arch, chunk, True, loss_programs.Criterion(-100, 0.1)),
        loss_programs.input_gradient(arch, chunk, "bfloat16"),
        loss_programs.weight_gradient(arch, chunk, "float32", True),
    ):
        report = tvm_tirx.explain(func, arch)
        assert not report.fallback_reason and len(report.plans) == 1
