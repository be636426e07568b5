import numpy as np
import pytest
import tvm
from machines import GPU
from tvm import relax, tirx
from tvm.relax import op

HOPPER = tvm.target.Target({"kind": "cuda", "arch": "sm_90a"})
WIDTH, HEAD_SIZE = 128, 64


def module(body, *shapes):
    builder = relax.BlockBuilder()
    params = [relax.Var(f"x{i}", relax.TensorType(x, "float16")) for i, x in enumerate(shapes)]
    with builder.function("main", params):
        with builder.dataflow():
            result = builder.emit_output(body(*params))
        builder.emit_func_output(result)
    return builder.get()


def block():
    tokens = tirx.Var("tokens", "int64")

    def body(x, weight, bias):
        h = op.nn.relu(op.linear(x, weight, None, "float32") + bias.astype("float32"))
        heads = op.reshape(h.astype("float16"), (1, tokens, WIDTH // HEAD_SIZE, HEAD_SIZE))
        mixed = op.nn.attention(heads, heads, heads, causal_mask="TopLeft")
        return op.nn.softmax(op.reshape(mixed, (1, tokens, WIDTH)))

    return module(body, (1, tokens, WIDTH), (WIDTH, WIDTH), (WIDTH,))


def convolution():
    def body(x, weight):
        return op.nn.relu(op.nn.conv2d(x, weight, padding=1, out_dtype="float32"))

    return module(body, (2, 16, 9, 9), (32, 16, 3, 3))


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def kernels_of_ours(mod, target):
    with target:
        lowered = relax.get_pipeline("tvm_tirx")(mod)
    libraries = (lowered.attrs or {}).get("external_mods", ())
    return "".join(part.inspect_source() for library in libraries for part in library.imports)


def test_every_kernel_is_built_by_our_pipeline():
    source = kernels_of_ours(block(), HOPPER)
    assert "wgmma" in source and "matmul_" in source and "relu" in source
    assert "attention" in source and "softmax" in source


def test_a_convolution_with_its_channels_first_is_claimed():
    source = kernels_of_ours(convolution(), tvm.target.Target({"kind": "cuda", "arch": "sm_100"}))
    assert "im2col" in source and "tcgen05" in source
    older = kernels_of_ours(convolution(), tvm.target.Target({"kind": "cuda", "arch": "sm_80"}))
    assert "conv2d" in older and "im2col" not in older


def test_axes_may_count_from_the_end():
    def body(x, weight):
        y = op.nn.conv2d(x, weight, out_dtype="float32")
        return op.permute_dims(op.permute_dims(op.squeeze(y, -2), [0, -1, 1]), [1, 0, 2])

    assert "wgmma" in kernels_of_ours(module(body, (4, 16, 3, 6), (8, 16, 3, 3)), HOPPER)


def test_the_tir_pipeline_alone_warns(recwarn, monkeypatch, tmp_path):
    monkeypatch.setenv("TVM_TIRX_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("TVM_TIRX_CACHE_MIB")
    mod = module(lambda x, weight: op.nn.softmax(op.linear(x, weight)), (64, 64), (64, 64))
    tvm.compile(mod, HOPPER, relax_pipeline="tvm_tirx", tir_pipeline="tvm_tirx")
    assert not [x for x in recwarn if "dlight" in str(x.message)]
    with pytest.warns(UserWarning, match='relax_pipeline="tvm_tirx"'):
        tvm.compile(mod, HOPPER, tir_pipeline="tvm_tirx")


@pytest.mark.gpu
def test_one_build_serves_each_length():
    target, random = tvm.target.Target.from_device(tvm.cuda()), np.random.default_rng(0)
    assert GPU.arch.startswith(target.attrs["arch"])
    built = tvm.compile(block(), target, relax_pipeline="tvm_tirx", tir_pipeline="tvm_tirx")
    main = relax.VirtualMachine(built, tvm.cuda())["main"]
    for tokens in (1, 77, 1000):
        shapes = (1, tokens, WIDTH), (WIDTH, WIDTH), (WIDTH,)
        arrays = [(random.standard_normal(shape) / 3).astype("float16") for shape in shapes]
        x, weight, bias = (array.astype("float64") for array in arrays)
        h = np.maximum(x @ weight.T + bias, 0).astype("float16").astype("float64")
        heads = h.reshape(tokens, -1, HEAD_SIZE).swapaxes(0, 1)
        scores = np.where(np.tri(tokens), heads @ heads.swapaxes(1, 2) / HEAD_SIZE**0.5, -np.inf)
        expected = softmax((softmax(scores) @ heads).swapaxes(0, 1).reshape(x.shape))
        actual = main(*(tvm.runtime.tensor(array, tvm.cuda()) for array in arrays)).numpy()
        # The last softmax is in float16, where values up to 8 are off by up to 2^-8.
        np.testing.assert_allclose(actual, expected, rtol=2**-6)
