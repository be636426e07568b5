"""4-bit checkpoints through `load_quantised` and `quantised_linear`, against float64."""

import io
import re
from functools import partial

import numpy as np
import pytest
from tvm import tirx

torch = pytest.importorskip("torch")
ops = pytest.importorskip("tvm_tirx.torch")

from binaries import assert_lean, sass_of  # noqa: E402
from checkpoints import E2M1, FORMATS, checkpoint, in_bytes  # noqa: E402
from machines import ALL_CHECKERS, RARELY, SIMULATOR  # noqa: E402
from test_torch import ACTIVATIONS, on_each_device  # noqa: E402

import tvm_tirx  # noqa: E402
from tvm_tirx.formats import unpack  # noqa: E402
from tvm_tirx.ir import constant, substitute  # noqa: E402
from tvm_tirx.target import resolve_target  # noqa: E402
from tvm_tirx.torch import grouped, kernels  # noqa: E402
from tvm_tirx.torch.quantised import operators  # noqa: E402

F16, BF16 = torch.float16, torch.bfloat16


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def loaded(layer, device="cpu", **options):
    tensors = {name: x.to(device) for name, x in layer.tensors.items()}
    return ops.load_quantised(layer.format, **tensors, **options)


def draw(device, dtype, *shape):
    return torch.randn(shape).to(device, dtype)


def assert_close(actual, exact):
    """One rounding of the element, and float32's errors on a typical one."""
    typical = float(exact.square().mean().sqrt()) if exact.numel() else 0
    unit = torch.finfo(actual.dtype).eps / 2 + 2**-15
    torch.testing.assert_close(actual.double().cpu(), exact, rtol=unit, atol=2**-15 * typical)


def wide(x):
    return x.double().cpu()


def rows_for(device):
    return (1, 16, 40, 100, 300, 700, 2500) if device == "cuda" else (3, 17)


def check_layer(layer, device, dtype=F16, **options):
    weight, k = loaded(layer, device, **options), layer.exact.shape[-1]
    assert weight.shape == layer.exact.shape
    for m in rows_for(device):
        x = draw(device, dtype, m, k)
        assert_close(ops.quantised_linear(x, weight), wide(x) @ layer.weight(dtype).T)


@on_each_device
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize("format", FORMATS)
def test_each_format(format, dtype, device):
    n, k = (1096, 2432) if device == "cuda" else (40, 384)
    check_layer(checkpoint(format, n, k, dtype=dtype), device, dtype)


LAYERS = {
    "groups of 32": ("awq", 320, {"group": 32}),
    "groups of 96": ("gptq_v2", 384, {"group": 96}),
    "groups of 512": ("awq", 1024, {"group": 512}),
    "a short last group": ("awq", 328, {}),
    "a whole row": ("gptq", 328, {"group": 328, "symmetric": True}),
    "an odd row": ("compressed-tensors", 77, {"group": 77, "symmetric": True}),
    "act-order": ("gptq", 320, {"group": 64, "act_order": True}),
    "act-order and a short group": ("compressed-tensors", 328, {"act_order": True}),
}


@on_each_device
@pytest.mark.parametrize("name", LAYERS)
def test_groups_and_orders(name, device):
    format, k, options = LAYERS[name]
    check_layer(checkpoint(format, 40 if format == "awq" else 37, k, **options), device)


def test_a_group_size_that_the_shapes_leave_open_is_not_guessed():
    layer = checkpoint("awq", 40, 448, group=128)
    with pytest.raises(ValueError, match="may be of 112 steps, or of 128"):
        loaded(layer)
    check_layer(layer, "cpu", group_size=128)
    with pytest.raises(ValueError, match="group_size must be 128, as in g_idx, not 112"):
        loaded(checkpoint("gptq", 40, 448, group=128), group_size=112)


@on_each_device
def test_scales_are_rounded_to_the_dtype_of_x(device):
    layer = checkpoint("awq", 40, 384)
    scales, x = layer.tensors["scales"], draw(device, BF16, 5, 384)
    steps = (layer.exact / scales.double().T.repeat_interleave(128, 1)).to(BF16)
    exact = wide(x) @ (steps * scales.to(BF16).T.repeat_interleave(128, 1)).double().T
    for weight in loaded(layer, device), loaded(layer, device).to(BF16):
        assert_close(ops.quantised_linear(x, weight), exact)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_fp4_as_compressed_tensors_names_it(format):
    layer = checkpoint(format, 40, 384)
    codes, scales, *second = layer.tensors.values()
    tensors = {"weight_packed": codes.flatten(1), "weight_scale": scales}
    tensors |= {"weight_global_scale": 1 / second[0][None]} if second else {}
    check_layer(layer._replace(tensors=tensors), "cpu")


def test_mxfp4_keeps_the_range_of_bfloat16():
    layer = checkpoint("mxfp4", 40, 384)
    shifts = torch.randint(-40, 40, (40, 1)) + torch.randint(-30, 30, (40, 12))
    layer.tensors["scales"] = (layer.tensors["scales"] + shifts).byte()
    exact = layer.exact * (2 ** shifts.double()).repeat_interleave(32, 1)
    assert torch.equal(ops.quantised_linear(torch.eye(384, dtype=BF16), loaded(layer)), exact.T)


@on_each_device
@pytest.mark.parametrize(
    "format, options", [("awq", {}), ("gptq", {"act_order": True}), ("nvfp4", {})], ids=str
)
def test_a_gated_layer_with_every_epilogue(format, options, device):
    gate, up = (checkpoint(format, 136, 384, **options) for _ in "gu")
    weights = loaded(gate, device), loaded(up, device)
    for m in rows_for(device):
        x, bias, up_bias, residual = (
            draw(device, F16, *shape) for shape in [(2, m, 384), (136,), (136,), (2, m, 136)]
        )
        y = ops.quantised_linear(
            x, weights[0], bias, "silu", residual, up=weights[1], up_bias=up_bias
        )
        z, other = (wide(x) @ w.weight(F16).T + wide(b) for w, b in [(gate, bias), (up, up_bias)])
        assert_close(y, ACTIVATIONS["silu"](z) * other + wide(residual))


def by_experts(x, layer, sizes, bias=None):
    """Rows past the last group are zeros."""
    y = torch.zeros(len(x), layer.exact.shape[1], dtype=torch.float64)
    for expert, end in enumerate(sizes.cumsum(0).tolist()):
        rows = slice(end - int(sizes[expert]), end)
        y[rows] = wide(x)[rows] @ layer.weight(x.dtype)[expert].T
        y[rows] += 0 if bias is None else wide(bias[expert])
    return y


@on_each_device
@pytest.mark.parametrize(
    "format, gated, options",
    [
        ("awq", False, {"group": 64}),
        ("mxfp4", True, {}),
        ("nvfp4", False, {}),
        ("gptq", True, {"act_order": True}),
    ],
    ids=str,
)
def test_experts(format, gated, options, device):
    gate, up = (checkpoint(format, 200, 448, experts=[4], dtype=BF16, **options) for _ in "gu")
    for scale in (1, 8, 70) if device == "cuda" else (1,):
        sizes = torch.tensor([3, 0, 9, 1]) * scale
        x, residual = (draw(device, BF16, 14 * scale, size) for size in (448, 200))
        bias, second = draw(device, BF16, 4, 200), loaded(up, device) if gated else None
        rest = {"up": second, "sizes": sizes.to(device)}
        y = ops.quantised_linear(x, loaded(gate, device), bias, "relu", residual, **rest)
        exact = by_experts(x, gate, sizes, bias).relu() * (by_experts(x, up, sizes) if gated else 1)
        assert_close(y, exact + wide(residual))


def narrow_input(format, dtype, m, k):
    """Its codes, its scales and its values."""
    group, scale_dtype = (
        (32, torch.float8_e8m0fnu) if format == "mxfp4" else (16, torch.float8_e4m3fn)
    )
    scales = (0.5 + torch.rand(m, k // group) * 4).to(scale_dtype)
    codes, eights = torch.randint(16, (m, k)), torch.randn(m, k).to(torch.float8_e4m3fn)
    x, values = (in_bytes(codes), E2M1[codes]) if dtype == "fp4" else (eights, eights.double())
    return x, scales, values * scales.float().repeat_interleave(group, 1)


@on_each_device
@pytest.mark.parametrize("narrow_inputs", [False, True])
@pytest.mark.parametrize("format, dtype", [("mxfp4", "fp4"), ("mxfp4", "fp8"), ("nvfp4", "fp4")])
def test_narrow_inputs(format, dtype, narrow_inputs, device):
    layer = checkpoint(format, 136, 384)
    weight, (x, scales, values) = (
        loaded(layer, device, narrow_inputs=narrow_inputs),
        narrow_input(format, dtype, 5, 384),
    )
    x = x.to(device).view(torch.float4_e2m1fn_x2) if dtype == "fp4" else x.to(device)
    factor, bias = torch.tensor(0.3, device=device), draw(device, BF16, 136)
    y = ops.quantised_linear(x, weight, bias, x_scales=scales.to(device), x_factor=factor)
    assert_close(y, values * wide(factor) @ layer.exact.T + wide(bias))
    assert_close(ops.quantised_linear(values.to(device, BF16), weight), values @ layer.exact.T)


@pytest.fixture
def built_for(monkeypatch):
    """Makes the operator hand each program for an architecture, and its tensors, to a function."""

    def use(arch, run):
        def launch(program, options, *tensors):
            run(program(target, *options).with_attr("global_symbol", "main"), tensors)

        target = resolve_target(arch)
        monkeypatch.setattr(operators, "launch", launch)
        monkeypatch.setattr(operators, "target_of", lambda _: target)
        monkeypatch.setattr(grouped, "_architecture", lambda _: arch)
        kernels.memo_for.cache_clear()

    yield use
    kernels.memo_for.cache_clear()


def simulate(func, tensors):
    """With the number of rows fixed, so that one kernel is built."""
    data = [(x.view(torch.uint8).numpy(), kernels.dtype_of(x)) for x in tensors]
    arrays = [unpack(x, name[:-3]) if name.endswith("_x2") else x.view(name) for x, name in data]
    arrays[-1][...] = np.nan
    rows = func.params[0].shape[0]
    if rows.name == "m":
        func = substitute(func, {rows: constant(len(tensors[0]), "int64")})
    SIMULATOR.run(func, arrays, ALL_CHECKERS)


@pytest.mark.parametrize(
    "format, dtype", [("awq", BF16), ("gptq", F16), ("mxfp4", F16), ("nvfp4", BF16)], ids=str
)
def test_in_the_simulator(format, dtype, built_for):
    built_for(SIMULATOR.arch, simulate)
    check_layer(checkpoint(format, 136, 384, dtype=dtype, act_order=format == "gptq"), "cpu", dtype)


@RARELY
@pytest.mark.parametrize(
    "test, arguments",
    [
        (test_experts, ("mxfp4", True, {})),
        (test_experts, ("awq", False, {"group": 64})),
        (test_a_gated_layer_with_every_epilogue, ("nvfp4", {})),
        (test_groups_and_orders, ("an odd row",)),
        (test_narrow_inputs, ("mxfp4", "fp8", True)),
        (test_narrow_inputs, ("nvfp4", "fp4", True)),
    ],
)
def test_other_layers_in_the_simulator(test, arguments, built_for):
    built_for(SIMULATOR.arch, simulate)
    test(*arguments, "cpu")


@pytest.mark.sampled
@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
@pytest.mark.parametrize("format, experts", [("awq", []), ("nvfp4", []), ("mxfp4", [2])], ids=str)
def test_each_kernel_reads_whole_words_and_converts_nothing(format, experts, arch, built_for):
    reports, weight = [], loaded(checkpoint(format, 2048, 2304, experts=experts))
    built_for(arch, lambda func, _: reports.append(tvm_tirx.explain(func, arch)))
    sizes = torch.tensor([1, 2]) if experts else None
    ops.quantised_linear(draw("cpu", F16, 3, 2304), weight, sizes=sizes)
    assert_lean(*reports)
    assert (
        "LDSM" in (sass := sass_of(*reports)) and "I2F.F16" not in sass and "LDG.E.U16" not in sass
    )
    assert experts or not re.search(r"HGMMA.*\n.*MEMBAR", sass)  # no fence between its dots


def test_act_order_builds_for_a_gpu_without_tile_programs(built_for):
    built, weight = [], loaded(checkpoint("gptq", 40, 384, act_order=True))
    target = resolve_target("sm_80")
    built_for("sm_80", lambda func, _: built.append(tirx.build(func, target, pipeline="tvm_tirx")))
    ops.quantised_linear(draw("cpu", F16, 17, 384), weight)
    assert len(built) == 2


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_blackwell_scales_narrow_operands_in_its_mma(format, built_for):
    reports, (x, scales, _) = [], narrow_input(format, "fp4", 5, 384)
    built_for("sm_100a", lambda func, _: reports.append(tvm_tirx.explain(func, "sm_100a")))
    weight = loaded(checkpoint(format, 136, 384), narrow_inputs=True)
    ops.quantised_linear(x.view(torch.float4_e2m1fn_x2), weight, x_scales=scales)
    assert_lean(*reports)
    assert "block_scale" in reports[0].ptx


def test_any_layout_of_x_and_of_the_checkpoint():
    layer = checkpoint("gptq", 40, 384)
    tensors = {name: x.t().contiguous().t() for name, x in layer.tensors.items()}
    weight = ops.load_quantised("gptq", **tensors)
    wider = draw("cpu", F16, 6, 800)
    for x in (
        wider[0, :384],
        wider[::2, 1:769:2],
        wider[:0, :384],
        wider[:, :768].unflatten(1, (2, -1)),
    ):
        assert_close(ops.quantised_linear(x, weight), wide(x) @ layer.weight(F16).T)


class Model(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def forward(self, x):
        return ops.quantised_linear(x, self.weight).float()


@on_each_device
@pytest.mark.parametrize("format", ["gptq", "nvfp4"])
def test_a_weight_is_moved_saved_and_loaded_with_its_module(format, device):
    layer = checkpoint(format, 40, 384, act_order=True)
    model, x = Model(loaded(layer)).half().to(device), draw(device, F16, 3, 384)
    assert_close(model(x).half(), wide(x) @ layer.weight(F16).T)

    def stored(value, **options):
        torch.save(value, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), **options)

    assert torch.equal(stored(model, weights_only=False)(x), model(x))
    for weight in ops.QuantisedWeight(), loaded(checkpoint("awq", 40, 384, group=32)):
        (other := Model(weight).to(device)).load_state_dict(stored(model.state_dict()))
        assert torch.equal(other(x), model(x))


def test_a_stored_weight_that_does_not_fit_is_refused():
    state = Model(loaded(checkpoint("awq", 40, 384))).state_dict()
    with pytest.raises(ValueError, match=r"weight has the shape \(48, 384\)"):
        Model(loaded(checkpoint("awq", 48, 384))).load_state_dict(state)
    with pytest.raises(ValueError, match="weight's codes must be"):
        Model(ops.QuantisedWeight()).load_state_dict(
            state | {"weight.codes": state["weight.codes"][1:]}
        )
    state["weight.layout"][0] += 1
    with pytest.raises(ValueError, match="layout version 3, and this tvm_tirx reads up to 2"):
        Model(ops.QuantisedWeight()).load_state_dict(state)
    with pytest.raises(ValueError, match="is empty"):
        Model(ops.QuantisedWeight())(torch.zeros(384))


def test_the_operator_refuses_the_layout_of_an_older_export():
    tensors, (_, *layout) = loaded(checkpoint("nvfp4", 40, 384)).arguments()
    absent = None, None, None, [], [], None, None, None, None
    with pytest.raises(ValueError, match="layout version 1, and the kernels read 2"):
        operators.QUANTISED_LINEAR(draw("cpu", F16, 3, 384), tensors, [1, *layout], *absent)


@on_each_device
def test_it_passes_opcheck_and_compiles_and_maps(device):
    model = Model(loaded(checkpoint("gptq", 40, 384, act_order=True), device))
    x = draw(device, F16, 3, 384)
    arguments = x, *model.weight.arguments(), None, None, None, [], [], None, None, None, None
    torch.library.opcheck(torch.ops.tvm_tirx_own.quantised_linear.default, arguments)
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for rows in x, torch.cat([x, -x]):
        assert torch.equal(compiled(rows), model(rows))
    assert torch.equal(torch.vmap(model)(x), model(x))
    with torch.autocast(device, F16):
        assert torch.equal(model(x.float()), model(x))


@pytest.mark.gpu
@pytest.mark.parametrize("experts", [[], [4]], ids=str)
def test_it_replays_in_a_cuda_graph(experts):
    layer, x = (
        checkpoint("gptq", 200, 448, experts=experts, act_order=True),
        draw("cuda", F16, 14, 448),
    )
    sizes = torch.tensor([3, 0, 9, 1], device="cuda") if experts else None
    run = partial(ops.quantised_linear, x, loaded(layer, "cuda"), sizes=sizes)
    expected = -run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = run()
    x.neg_(), y.fill_(torch.nan), graph.replay()
    assert torch.equal(y, expected)


@pytest.mark.parametrize("format", FORMATS)
def test_each_wrong_tensor_is_refused_by_name(format):
    tensors = checkpoint(format, 40, 384, act_order=format != "awq").tensors
    for name, x in tensors.items():
        wrong = [x.double(), x[None, None].expand(2, 2, *x.shape), x.flatten()[:0].reshape(0, 0)]
        if name.endswith("g_idx"):
            wrong[2:] = x + 1, x // 2
        if name == "weight_shape":
            wrong = [x + 8, x[:1]]
        if x.ndim > 1 and name != next(iter(tensors)):
            wrong += [x.T, x[:, :1].expand(-1, 7) if x.shape[1] == 40 else x[1:]]
        if x.is_floating_point():
            wrong.append(torch.full(x.shape, torch.nan).to(x.dtype))
        for value in wrong:
            with pytest.raises(ValueError, match=rf"^{name} must"):
                ops.load_quantised(format, **tensors | {name: value})
    first = next(iter(tensors))
    with pytest.raises(ValueError, match=f"{first} is missing and it has no extra"):
        ops.load_quantised(format, **tensors | {first: None, "extra": tensors[first]})
    with pytest.raises(TypeError, match=f"{first} must be a tensor"):
        ops.load_quantised(format, **tensors | {first: [1]})


def test_wrong_arguments_are_refused_by_name():
    weight, stacked = (loaded(checkpoint("awq", 40, 384, experts=e)) for e in ([], [2]))
    x, sizes = draw("cpu", F16, 3, 384), torch.tensor([1, 2])
    for message, call in {
        "format must be one of": lambda: ops.load_quantised("gguf"),
        "narrow_inputs needs": lambda: loaded(checkpoint("awq", 40, 384), narrow_inputs=True),
        "does not fit x": lambda: ops.quantised_linear(x[:, 1:], weight),
        "x must be one of": lambda: ops.quantised_linear(x.float(), weight),
        "bias must be": lambda: ops.quantised_linear(x, weight, x[0]),
        "residual must be": lambda: ops.quantised_linear(x, weight, residual=x),
        "activation must be": lambda: ops.quantised_linear(x, weight, None, "tanh"),
        "must be alike": lambda: ops.quantised_linear(x, weight, up=stacked),
        "needs sizes": lambda: ops.quantised_linear(x, stacked),
        "sizes needs": lambda: ops.quantised_linear(x, weight, sizes=sizes),
        "sizes must be": lambda: ops.quantised_linear(x, stacked, sizes=sizes[:1]),
        "has no scales": lambda: ops.quantised_linear(x, weight, x_scales=x),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="must come from load_quantised"):
        ops.quantised_linear(x, x)
