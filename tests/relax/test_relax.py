"""Whole graphs through the Relax pipeline: what fuses, what folds, and which kernels result."""

import pytest
import torch
import torch.nn.functional as F
import tvm
from relax_models import assert_close, built, check, constant, module, normal, on_each_device
from tvm import relax, te
from tvm.relax import op
from tvm.relax.frontend.torch import from_fx
from tvm.script import relax as R

from tvm_tirx.relax import passes

HOPPER, BLACKWELL, AMPERE = (
    tvm.target.Target({"kind": "cuda", "arch": arch}) for arch in ("sm_90a", "sm_100", "sm_80")
)
WIDTH, HEAD_SIZE = 128, 64


def block(tokens=7):
    def body(x, weight, bias):
        h = op.nn.relu(op.add(op.linear(x, weight, None, "float32"), op.astype(bias, "float32")))
        heads = op.reshape(
            op.astype(h, "float16"), (1, x.ty.shape[1], WIDTH // HEAD_SIZE, HEAD_SIZE)
        )
        mixed = op.nn.attention(heads, heads, heads, causal_mask="TopLeft")
        mixed = op.nn.attention(heads, heads, mixed, causal_mask="BottomRight")
        return op.nn.softmax(op.reshape(mixed, x.ty.shape))

    shapes = (1, tokens, WIDTH), (WIDTH, WIDTH), (WIDTH,)
    inputs = [normal(*shape, dtype=torch.float16) / 3 for shape in shapes]
    return module(body, *inputs, symbolic=[tokens]), inputs


def kernels_of_ours(mod, target):
    with target:
        lowered = relax.get_pipeline("tvm_tirx")(mod)
    libraries = lowered.attrs["external_mods"]
    return "".join(part.inspect_source() for library in libraries for part in library.imports)


@pytest.fixture
def unlinked(monkeypatch):
    """The names of the PrimFuncs that the pipeline would build."""
    monkeypatch.setattr(passes, "link", lambda mod, *_: mod)

    def lower(mod):
        with tvm.target.Target("llvm"):
            mod = relax.get_pipeline("tvm_tirx")(mod)
        return {name.name_hint for name in mod.functions} - {"main", "shape_func"}

    return lower


def test_every_kernel_is_built_by_our_pipeline():
    source = kernels_of_ours(block()[0], HOPPER)
    assert "wgmma" in source and "matmul_" in source and "relu" in source
    assert "tvm_tirx_attention_0" in source and "tvm_tirx_attention_1" not in source
    assert "softmax" in source


def test_sorts_and_scans_take_our_scratch_memory():
    """TVM's own pool would share their temporaries between streams."""
    with HOPPER:
        mod = module(lambda x: op.cumsum(op.sort(x), 1), normal(3, 5000))
        (library,) = relax.get_pipeline("tvm_tirx")(mod).attrs["external_mods"]
    host = library.inspect_source("ll")
    assert "tvm_tirx.release_scratch" in host and "AllocWorkspace" not in host


@on_each_device
def test_one_build_serves_each_length(device):
    main = built(block()[0], device)
    for tokens in (1, 77, 300):
        _, inputs = block(tokens)
        x, weight, bias = (x.double() for x in inputs)
        h = F.linear(x, weight, bias).relu().half().double()
        heads = h.unflatten(2, (-1, HEAD_SIZE)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        mixed = F.scaled_dot_product_attention(heads, heads, mixed, is_causal=True)
        # What the last softmax takes is in float16, where values up to 8 are off by up to 2^-8.
        assert_close(*main(*inputs), mixed.transpose(1, 2).flatten(2).softmax(-1), roundings=16)


def shifted(x, bias):
    """As a frontend that writes its own `te` would."""

    def shift(x, bias):
        return te.compute(x.shape, lambda n, c, h, w: x[n, c, h, w] + bias[c])

    builder = relax.BlockBuilder.current()
    return builder.emit_te(shift, builder.emit(x), bias)


FILTERS = [normal(16, 16, 3, 3, seed=i) / 8 for i in range(2)]
BIAS, IMAGES = normal(16), normal(2, 16, 9, 10)


def residual(x):
    first, second = map(constant, FILTERS)
    vector, ones = constant(BIAS), constant(torch.ones_like(BIAS))
    h = op.nn.relu(shifted(op.nn.conv2d(x, first, padding=1), vector))
    y = op.nn.conv2d(op.nn.max_pool2d(h, 3, 1, 1), second, padding=1)
    return op.nn.batch_norm(y, vector, vector, vector, ones, 1, training=False)[0] + h


@on_each_device
def test_convolutions_with_their_channels_first(device):
    def reference(x):
        first, second, bias = (y.double() for y in (*FILTERS, BIAS))
        h = F.conv2d(x, first, bias, padding=1).relu()
        y = F.conv2d(F.max_pool2d(h, 3, 1, 1), second, padding=1)
        return F.batch_norm(y, bias, torch.ones_like(bias), bias, bias) + h

    check(residual, reference, [IMAGES], device, roundings=16)


def test_a_batch_norm_on_constants_trains_only_if_its_updates_are_taken():
    layer, x = torch.nn.BatchNorm2d(16).eval().requires_grad_(False), IMAGES.float() + 3
    mod = from_fx(torch.fx.symbolic_trace(torch.nn.Sequential(layer)), [(x.shape, "float32")])
    assert_close(*built(mod, "cpu")(x), layer.double()(x.double()))

    def trained(x):
        return layer.train()(x), layer.running_mean, 0.9 + 0.1 * x.var((0, 2, 3), correction=0)

    one, zero = constant(torch.ones(16)), constant(torch.zeros(16))
    check(lambda x: op.nn.batch_norm(x, one, zero, zero, one, 1), trained, [x], "cpu")


@on_each_device
def test_nan_goes_through_a_fused_epilogue(device):
    def body(x, weight):
        return op.clip(op.maximum(op.nn.relu(op.linear(x, weight)), x), -1, 2)

    x, weight = normal(200, 64), normal(64, 64) / 8
    x[3, 5] = weight[7, 1] = torch.nan
    check(body, lambda x, w: (x @ w.T).relu().maximum(x).clamp(-1, 2), [x, weight], device)


@pytest.mark.parametrize("images", [1, 2])
def test_channels_stay_last_and_epilogues_fuse(images, unlinked):
    names = unlinked(module(residual, IMAGES[:images]))
    first, second = sorted((x for x in names if "conv2d" in x), key=lambda x: "batch_norm" in x)
    assert "shift" in first and "relu" in first and "batch_norm" in second and "add" in second
    # One transpose at each end, and none of a filter.
    assert len([x for x in names if "transpose" in x]) == 2 and len(names) == 5


def test_a_tensor_is_transposed_once_and_reshaped_for_free(monkeypatch):
    def body(x):
        y = op.add(*(op.nn.conv2d(x, constant(weight)) for weight in FILTERS))
        return op.nn.softmax(op.matmul(y, op.reshape(op.reshape(x, (2880,)), (8, 360))))

    monkeypatch.setattr(passes, "link", lambda mod, *_: mod)
    with tvm.target.Target("llvm"):
        text = relax.get_pipeline("tvm_tirx")(module(body, IMAGES))["main"].script()
    assert text.count("transpose") == 2 and "fused_reshape" not in text


@on_each_device
def test_a_reshaped_result_outlives_the_next_call(device):
    def body(x):
        return op.expand_dims(op.max(op.nn.softmax(op.nn.softmax(x), 0), 1), -1)

    x = normal(6, 8, dtype=torch.float32)
    main, given = built(module(body, x), device), [x, -x]
    for y, (result,) in zip(given, [main(y) for y in given], strict=True):
        assert_close(result, y.double().softmax(1).softmax(0).amax(1, True))


def test_a_reshaped_argument_is_returned_as_a_copy(unlinked):
    assert unlinked(module(lambda x: op.reshape(x, (8, 6)), normal(6, 8))) == {"reshape"}


def test_a_convolution_takes_the_tensor_cores_where_there_are_ours():
    source = kernels_of_ours(module(residual, IMAGES.repeat(16, 1, 2, 2)), BLACKWELL)
    assert "im2col" in source and "tcgen05" in source
    older = kernels_of_ours(module(residual, IMAGES), AMPERE)
    assert "conv2d" in older and "im2col" not in older


@on_each_device
@pytest.mark.parametrize("symbolic", [(), (5,)])
def test_other_operators_between_convolutions(symbolic, device):
    def body(x, weight, gamma):
        y = op.nn.conv1d(x, weight, groups=2, padding=1)
        normed = op.nn.group_norm(y, gamma, gamma, 2, 1, [2])
        joined = op.concat([op.nn.softmax(normed, 1), op.flip(y, -1), op.cumsum(y, 2)], -1)
        z = op.nn.conv1d(op.nn.pad(joined, [0, 0, 0, 0, 2, 1]), weight, 2, groups=2)
        return relax.Tuple([op.permute_dims(z, [1, -1, 0]), op.mean(z, 2, True), op.sum(z, 1)])

    def reference(x, weight, gamma):
        y = F.conv1d(x, weight, groups=2, padding=1)
        joined = torch.cat(
            [F.group_norm(y, 2, gamma, gamma).softmax(1), y.flip(-1), y.cumsum(2)], 2
        )
        z = F.conv1d(F.pad(joined, (2, 1)), weight, stride=2, groups=2)
        return z.permute(1, 2, 0), z.mean(2, True), z.sum(1)

    inputs = [normal(*x, dtype=torch.float32) for x in ((5, 8, 11), (8, 4, 3), (8,))]
    check(body, reference, inputs, device, 64, symbolic)


def test_a_transpose_with_a_derived_size():
    def body(x):
        inner = op.strided_slice(x, [3], [1], [x.ty.shape[3]], assume_inbound=True)
        return op.exp(op.sum(op.permute_dims(op.sort(inner), [0, 1, 2, 4, 3, 5]), 0))

    def reference(x):
        return x[:, :, :, 1:].sort().values.transpose(3, 4).sum(0).exp()

    check(body, reference, [normal(2, 4, 2, 7, 2, 5, dtype=torch.float32)], "cpu", 1, [7])


def test_a_transpose_beyond_32_bits_is_no_view(unlinked):
    x = torch.empty(16, 1024, 1024, 128, device="meta")
    assert unlinked(module(lambda x: op.permute_dims(x, [0, 3, 1, 2]), x)) == {"transpose"}


def test_constants_fold_exactly():
    values = torch.tensor([1.0, 256.0, torch.inf, 3.0]).bfloat16()

    def body(x):
        c = constant(values)
        return x + ((c + constant(values.flip(0))) - c) * constant(values.new_tensor(3))

    (actual,) = built(module(body, x := torch.zeros_like(values)), "cpu")(x)
    expected = ((values + values.flip(0)) - values) * 3
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_folding_neither_multiplies_nor_widens_weights(unlinked):
    square, codes = constant(normal(64, 64)), constant(torch.ones(1024, 1024, dtype=torch.int8))

    def body(x):
        weights = op.matmul(square, square), codes.astype("bfloat16"), op.exp(op.abs(square))
        return relax.Tuple([x, *weights])

    # What a call returns is its own, so the last step is not folded.
    assert unlinked(module(body, BIAS)) == {"matmul", "cast", "tir_exp"}


def test_a_model_with_a_branch_is_exported(tmp_path):
    @R.function
    def main(x: R.Tensor((4, 4), "float32"), flag: R.Tensor((), "bool")):
        with R.dataflow():
            turned = R.permute_dims(R.exp(x))
            R.output(turned)
        if flag:  # noqa: SIM108
            y = R.matmul(x, turned)
        else:
            y = R.permute_dims(turned)
        return y

    mod, x = tvm.IRModule({"main": main}), normal(4, 4, dtype=torch.float32)
    executable = tvm.compile(mod, "llvm", relax_pipeline="tvm_tirx")
    executable.export_library(path := str(tmp_path / "model.so"))
    run = relax.VirtualMachine(tvm.runtime.load_module(path), tvm.cpu())["main"]
    for flag, expected in ((True, x.double() @ x.double().exp().T), (False, x.double().exp())):
        actual = run(*(tvm.runtime.tensor(y.numpy()) for y in (x, torch.tensor(flag))))
        assert_close(torch.from_dlpack(actual), expected)


def test_the_tir_pipeline_alone_warns(recwarn, monkeypatch, tmp_path):
    monkeypatch.setenv("TVM_TIRX_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("TVM_TIRX_CACHE_MIB")
    x = normal(64, 64, dtype=torch.float16)
    mod = module(lambda x, weight: op.nn.softmax(op.linear(x, weight)), x, x)
    tvm.compile(mod, HOPPER, relax_pipeline="tvm_tirx", tir_pipeline="tvm_tirx")
    assert not [x for x in recwarn if "dlight" in str(x.message)]
    with pytest.warns(UserWarning, match='relax_pipeline="tvm_tirx"'):
        tvm.compile(mod, HOPPER, tir_pipeline="tvm_tirx")
