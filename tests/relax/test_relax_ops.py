"""Relax operators through our pipeline, against PyTorch in float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from relax_models import built, check, module, normal, on_each_device
from tvm import relax
from tvm.relax import op

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
EDGES = torch.tensor([math.nan, math.inf, -math.inf, 0.0, 1e-4, -1e-4, 100, -100, 2.5, -0.5])
# The CPU takes each family in bfloat16, which has the fewest bits and the least support.
in_each_dtype = pytest.mark.parametrize(
    "device, dtype",
    [("cpu", BF16), *(pytest.param("cuda", x, marks=pytest.mark.gpu) for x in (BF16, FP16, FP32))],
)


def check_all(pairs, inputs, device, **options):
    """Each pair is a Relax expression and its reference. One build serves them all."""

    def references(*tensors):
        results = [reference(*tensors) for _, reference in pairs]
        return [x for y in results for x in ([y] if isinstance(y, torch.Tensor) else y)]

    check(lambda *x: relax.Tuple([f(*x) for f, _ in pairs]), references, inputs, device, **options)


def scalar(value, like):
    return relax.const(value, "float32").astype(str(like.ty.dtype))


def with_holes(x):
    """Rows with a NaN, with nothing but minus infinity, and with ties."""
    x = x.clone()
    x[0, 1, 2], x[1, 0], x[1, 2, ::3] = math.nan, -math.inf, 3.0
    return x


@in_each_dtype
def test_activations_round_once_and_keep_nan(device, dtype):
    pairs = [
        (op.nn.relu, F.relu),
        (op.nn.selu, F.selu),
        (op.nn.silu, F.silu),
        (op.nn.gelu, lambda x: x * torch.special.ndtr(x)),
        (op.nn.gelu_tanh, lambda x: F.gelu(x, approximate="tanh")),
        (lambda x: op.nn.leakyrelu(x, 0.3), lambda x: F.leaky_relu(x, 0.3)),
        (lambda x: op.nn.softplus(x, 2.0, 300.0), lambda x: F.softplus(x, 2.0, 300.0)),
        (lambda x: op.clip(x, -1.0, 2.0), lambda x: x.clamp(-1, 2)),
        (lambda x: x * scalar(0, x), lambda x: x * 0),
        (lambda x: x / scalar(0, x), lambda x: x / 0),
        (lambda x: x - x, lambda x: x - x),
        (lambda x: op.not_equal(x, x), lambda x: x != x),
    ]
    names = "isnan isinf isfinite sigmoid tanh erf exp log sqrt rsqrt abs round floor asinh square"
    pairs += [(getattr(op, name), getattr(torch, name)) for name in names.split()]
    check_all(pairs, [torch.cat([EDGES, normal(90) * 3]).to(dtype)], device)


@in_each_dtype
def test_binary_operators_broadcast_and_keep_nan(device, dtype):
    pairs = [
        (op.maximum, torch.maximum),
        (op.minimum, torch.minimum),
        (op.log_add_exp, torch.logaddexp),
        (op.mod, torch.fmod),
        (op.floor_mod, torch.remainder),
        (op.subtract, torch.sub),
        (lambda a, b: op.nn.prelu(a - b, b), lambda a, b: F.prelu((a - b).to(dtype).double(), b)),
        (op.less_equal, torch.le),
    ]
    x = torch.cat([EDGES, normal(20) * 3]).to(dtype)
    check_all(pairs, [x[:, None], x.roll(1)], device)


@on_each_device
def test_integers_are_clipped_and_divided(device):
    pairs = [
        (lambda a, _: op.clip(a, -3, math.inf), lambda a, _: a.clamp(min=-3)),
        (lambda a, _: op.nn.relu(a), lambda a, _: a.relu()),
        (op.floor_divide, torch.floor_divide),
        (op.floor_mod, torch.remainder),
        (lambda a, _: op.max(a), lambda a, _: a.max()),
        (lambda a, b: op.cumsum(a > b, 0, "int64"), lambda a, b: (a > b).cumsum(0)),
        (lambda a, b: op.argmax(a > b, 0), lambda a, b: (a > b).int().argmax(0)),
    ]
    a = torch.tensor([-7, 7, -(2**60) - 1, 2**60 + 1, 0])
    check_all(pairs, [a, torch.tensor([2, -2, 3, 5, 9])], device)


def test_reductions_of_8_bit_tensors():
    def fp8(reduce):
        return lambda x: reduce(x.astype("float8_e4m3fn"), 1).astype("float32")

    pairs = [
        (lambda x: op.mean(x.astype("int8"), 1), lambda x: x.mean(1).long()),
        (fp8(op.max), lambda x: x.amax(1)),
        (fp8(op.mean), lambda x: x.mean(1).to(torch.float8_e4m3fn).double()),
    ]
    x = (normal(2, 300) * 4).round().clamp(-8, 8) + torch.tensor([[7.0], [-7.0]])
    check_all(pairs, [x], "cpu")


@in_each_dtype
def test_long_reductions_are_carried_in_float32(device, dtype):
    pairs = [
        (lambda x: op.sum(x, [1, 2]), lambda x: x.sum((1, 2))),
        (lambda x: op.mean(x, [0, -1], True), lambda x: x.mean((0, 2), True)),
        (op.variance, lambda x: x.var(correction=0)),
        (lambda x: op.std(x, 2), lambda x: x.std(2, correction=0)),
        (op.nn.softmax, lambda x: x.softmax(-1)),
        (lambda x: op.nn.log_softmax(x, 1), lambda x: x.log_softmax(1)),
        (lambda x: op.cumsum(x, -1), lambda x: x.cumsum(-1)),
        (op.cumsum, lambda x: x.flatten().cumsum(0)),
        (lambda x: op.nn.adaptive_avg_pool1d(x, 2), lambda x: F.adaptive_avg_pool1d(x, 2)),
        (lambda x: op.collapse_sum_to(x, (3, 1)), lambda x: x.sum((0, 2))[:, None]),
    ]
    check_all(pairs, [normal(2, 3, 1001, dtype=dtype).abs()], device)


@in_each_dtype
@pytest.mark.parametrize("symbolic", [(), (7,)])
def test_reductions_at_the_edges(device, dtype, symbolic):
    def before(x):
        return F.pad(x.cumprod(1), (0, 0, 1, -1), value=1)

    pairs = [
        (lambda x: op.max(x, 2), lambda x: x.amax(2)),
        (lambda x: op.min(x, [0, 1], True), lambda x: x.amin((0, 1), True)),
        (lambda x: op.argmax(x, 2), lambda x: x.argmax(2)),
        (op.argmin, torch.argmin),
        (lambda x: op.prod(x, 2), lambda x: x.prod(2)),
        (lambda x: op.mean(x, 2), lambda x: x.mean(2)),
        (op.nn.softmax, lambda x: x.softmax(-1)),
        (lambda x: op.cumsum(x, 2), lambda x: x.cumsum(2)),
        (lambda x: op.cumprod(x, 1, exclusive=True), before),
    ]
    check_all(pairs, [with_holes(normal(2, 3, 7, dtype=dtype))], device, symbolic=symbolic)


@on_each_device
@pytest.mark.parametrize("symbolic", [(), (0,)])
def test_empty_tensors_and_scalars(device, symbolic):
    def attend(x, y):
        keys = op.reshape(x, (1, x.ty.shape[1], 1, 3))
        return op.nn.attention(op.reshape(y, (1, 1, 1, 3)), keys, keys)

    pairs = [
        (lambda x, _: op.sum(x, 1), lambda x, _: x.sum(1)),
        (lambda x, _: op.prod(x), lambda x, _: x.prod()),
        (lambda x, _: op.mean(x, 1), lambda x, _: x.mean(1)),
        (lambda x, _: op.matmul(x, op.permute_dims(x)), lambda x, _: x @ x.T),
        (lambda x, _: op.cumsum(x, 1), lambda x, _: x.cumsum(1)),
        (lambda x, _: op.sort(x), lambda x, _: x),
        (lambda _, y: op.sum(op.max(y)), lambda _, y: y.max()),
        (lambda _, y: op.cumsum(op.max(y)), lambda _, y: y.max()[None]),
        (lambda x, _: op.take(x, relax.const(-1), 1), lambda x, _: x.new_zeros(3)),
        (attend, lambda _, y: y.new_zeros(1, 1, 1, 3)),
    ]
    check_all(pairs, [normal(3, 0), normal(3)], device, symbolic=symbolic)


@pytest.mark.parametrize("dtype, offset", [(BF16, 30), (FP32, 1e4)])
@on_each_device
def test_norms_are_stable_far_from_zero(device, dtype, offset):
    def each(x):
        return x[:, None, None]

    def over_channels(function, x, *rest):
        return function(x.movedim(1, -1), (6,), *rest, 1e-3).movedim(-1, 1)

    def trained(x, g, b):
        mean, variance = x.mean((0, 2, 3)), x.var((0, 2, 3), correction=0)
        out = F.batch_norm(x, None, None, g, b, True)
        return out, 0.9 * b + 0.1 * mean, 0.9 * g + 0.1 * variance

    nn = op.nn
    pairs = [
        (
            lambda x, g, b: nn.layer_norm(x, g, b, 1, 1e-3),
            lambda *x: over_channels(F.layer_norm, *x),
        ),
        (
            lambda x, g, _: nn.rms_norm(x, g, 1, 1e-3),
            lambda x, g, _: over_channels(F.rms_norm, x, g),
        ),
        (
            lambda x, g, b: nn.group_norm(x, g, b, 2, 1, [2, 3]),
            lambda x, g, b: F.group_norm(x, 2, g, b),
        ),
        (
            lambda x, g, b: nn.instance_norm(x, g, b, 1, [2, 3], center=False),
            lambda x, g, _: F.instance_norm(x) * each(g),
        ),
        (lambda x, g, b: nn.batch_norm(x, g, b, b, g, 1), trained),
        (
            lambda x, g, b: nn.batch_norm(x, g, b, b, g * g, 1, scale=False, training=False)[0],
            lambda x, g, b: (
                (x - each(b)) / each((g * g).to(dtype).double() + 1e-5).sqrt() + each(b)
            ),
        ),
    ]
    x = normal(2, 6, 19, 20, dtype=dtype) + offset
    check_all(pairs, [x, normal(6, dtype=dtype), normal(6, dtype=dtype, seed=1)], device)


@in_each_dtype
def test_pools(device, dtype):
    def last(pool):
        return lambda x: pool(x.movedim(-1, 1)).movedim(1, -1)

    pairs = [
        (
            lambda x: op.nn.max_pool2d(x, 3, 2, 1, (1, 2), ceil_mode=True),
            lambda x: F.max_pool2d(x, 3, 2, 1, (1, 2), ceil_mode=True),
        ),
        (lambda x: op.nn.max_pool2d(x, 2, 1, layout="NHWC"), last(lambda x: F.max_pool2d(x, 2, 1))),
        (
            lambda x: op.nn.adaptive_avg_pool2d(x, (3, 4)),
            lambda x: F.adaptive_avg_pool2d(x, (3, 4)),
        ),
    ]
    pairs += [
        (
            lambda x, n=n: op.nn.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=n),
            lambda x, n=n: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=n),
        )
        for n in (False, True)
    ]
    check_all(pairs, [with_holes(normal(2, 3, 8, 9, dtype=dtype))], device)


@in_each_dtype
@pytest.mark.parametrize("symbolic", [(), (300,)])
def test_sorts_are_stable_and_put_nan_last(device, dtype, symbolic):
    def largest(x):
        return [part[..., :5] for part in x.sort(descending=True, stable=True)]

    def median(x):
        return x.median(2).values

    pairs = [
        (op.sort, lambda x: x.sort().values),
        (
            lambda x: op.argsort(x, 1, True),
            lambda x: x.argsort(dim=1, descending=True, stable=True),
        ),
        (lambda x: op.topk(x, 5), largest),
        (lambda x: op.median(x, 2)[0], median),
    ]
    check_all(pairs, [with_holes(normal(2, 3, 300, dtype=dtype))], device, symbolic=symbolic)


@on_each_device
def test_one_build_sorts_and_scans_each_length(device):
    def body(x):
        return relax.Tuple([op.argsort(x), op.cumsum(x, 1)])

    main = built(module(body, torch.zeros(2, 9, dtype=torch.int32), symbolic=[9]), device)
    for length in (1, 2, 4, 5, 16, 17, 128, 129, 5000):
        x = (normal(2, length) * 20).int()
        order, sums = main(x)
        assert torch.equal(order, x.argsort(stable=True)) and torch.equal(sums, x.cumsum(1))


@on_each_device
def test_buckets_and_samples(device):
    pairs = [
        (op.bucketize, torch.bucketize),
        (lambda *x: op.bucketize(*x, right=True), lambda *x: torch.bucketize(*x, right=True)),
    ]
    check_all(pairs, [(normal(50) * 4).round(), torch.tensor([-3, 0, 0, 2]).to(BF16)], device)

    def sampled(probs, uniform, rows):
        return torch.searchsorted(probs.cumsum(1)[rows[:, 0]], uniform, right=True).clamp(max=299)

    uniform, rows = torch.tensor([[0.0], [0.31], [0.77], [1.5]]), torch.tensor([[1], [0], [1], [0]])
    probs = normal(2, 300).softmax(1)
    check(op.multinomial_from_uniform, sampled, [probs, uniform, rows], device)


@in_each_dtype
def test_indices_count_from_the_end(device, dtype):
    def row(i):
        return op.take(i, relax.const(0), 0)

    pairs = [
        (lambda x, i, _: op.take(x, i, 1), lambda x, i, _: x[:, i]),
        (
            lambda x, i, _: op.take(x, i * relax.const(99, "int64"), 0),
            lambda x, i, _: x[-(i > 0).long()],
        ),
        (lambda x, i, _: op.gather_elements(x, i, 1), lambda x, i, _: x.gather(1, i % 6)),
        (lambda x, i, _: op.gather_nd(x, i), lambda x, i, _: x[i[:, 0], i[:, 1]]),
        (lambda x, i, _: op.index_tensor(x, [i, row(i)]), lambda x, i, _: x[i, i[0]]),
        (
            lambda x, i, y: op.scatter_elements(x, i, y, 0, "add"),
            lambda x, i, y: x.scatter_add(0, i % 5, y),
        ),
        (
            lambda x, i, y: op.scatter_nd(x, i, op.max(y, 1), "add"),
            lambda x, i, y: x.index_put((i[:, 0], i[:, 1]), y.amax(1), accumulate=True),
        ),
        (
            lambda x, i, y: op.index_put(x, [i, row(i)], row(y), accumulate=True),
            lambda x, i, y: x.index_put((i, i[0]), y[0], accumulate=True),
        ),
        (lambda x, i, y: op.scatter_elements(x, i + relax.const(10, "int64"), y), lambda x, *_: x),
    ]
    indices = torch.randint(-5, 5, (200, 2), generator=torch.Generator().manual_seed(0))
    inputs = normal(5, 6, dtype=dtype), indices, normal(200, 2, dtype=dtype)
    check_all(pairs[:2] + pairs[3:], inputs, device)
    check_all(pairs[2:3], [inputs[0], indices[:4], inputs[2]], device)


@in_each_dtype
def test_matmuls_of_any_ranks(device, dtype):
    def turned(x):
        return op.permute_dims(x, [0, -1, 1])

    pairs = [
        (lambda a, b, _: op.linear(a, b), lambda a, b, _: a @ b.T),
        (lambda _, b, c: op.matmul(op.permute_dims(b), b), lambda _, b, c: b.T @ b),
        (lambda a, b, _: op.matmul(b, turned(a)), lambda a, b, _: b @ a.mT),
        (lambda a, _, c: op.matmul(c, turned(a)), lambda a, _, c: c @ a.mT),
        (lambda a, _, c: op.matmul(a, c), lambda a, _, c: a @ c),
        (lambda *x: op.matmul(x[2], x[2]), lambda *x: x[2] @ x[2]),
        (lambda a, b, _: op.einsum([a, b], "bik,jk->bj"), lambda a, b, _: a.sum(1) @ b.T),
    ]
    check_all(pairs, [normal(*x, dtype=dtype) for x in ((2, 9, 72), (16, 72), (72,))], device)


def test_mistakes_are_named():
    x = normal(1, 4, 1, 8)
    for body, reason in (
        (lambda x: op.nn.attention(x, x, x, window_size=2), "needs a causal_mask"),
        (lambda x: op.nn.attention(x, x, x, causal_mask="Left"), "not 'Left'"),
        (lambda x: op.topk(x, 9), "at most its axis's length 8, not 9"),
    ):
        with pytest.raises(ValueError, match=reason):
            built(module(body, x), "cpu")
