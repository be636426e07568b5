"""Builds Relax modules on PyTorch's tensors, runs them through our pipeline, and judges results."""

from itertools import count

import pytest
import torch
import tvm
from graph_kernels import GRAPH_KERNELS, compiled
from tvm import relax, tirx

from tvm_tirx.ir import collect
from tvm_tirx.relax import attention, linking, passes, regions
from tvm_tirx.target import device_target

on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)
# "tiles" is the CPU, with the kernels that Hopper would run. A test takes the fixture `device`.
with_kernels = pytest.mark.parametrize(
    "device", ["tiles", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
HOPPER = tvm.target.Target({"kind": "cuda", "arch": "sm_90a"})
_NUMBERS = count()


@pytest.fixture
def device(request, monkeypatch):
    if request.param == "tiles":
        with_tile_programs(monkeypatch)
        monkeypatch.setattr(passes, "link", _linked_to_tiles)
    return request.param.replace("tiles", "cpu")


def with_tile_programs(monkeypatch):
    """Has llvm run the programs of attention, and the joined functions, that Hopper would."""
    for step in attention, regions:
        monkeypatch.setattr(step, "is_accelerated", lambda _: True)
        monkeypatch.setattr(step, "architecture", lambda _: "sm_90a")


def _is_kernel(func):
    return isinstance(func, tirx.PrimFunc) and not func.attrs.get("tirx.is_host_func")


def _linked_to_tiles(mod, kernels, target):
    """Each function runs as the tile programs that it is cut into, unless it takes the fallback."""

    def runner(func):
        def run(*arguments):
            is_tensor = [isinstance(x, tvm.runtime.Tensor) for x in arguments]
            given = [x.numpy() if y else x for x, y in zip(arguments, is_tensor, strict=True)]
            GRAPH_KERNELS.run(func, given)
            for x, values, y in zip(arguments, given, is_tensor, strict=True):
                if y:
                    x.copyfrom(values)

        return run

    mod = mod.clone()
    for name, func in mod.functions_items():
        if _is_kernel(func) and not any(x.fallback_reason for x in _parts(func)):
            tvm.register_global_func(symbol := f"tests.kernel_{next(_NUMBERS)}", runner(func))
            mod[name] = relax.ExternFunc(symbol)
    return linking.link(mod, kernels, target)


def _parts(func):
    return (done := compiled(func)).parts or [done]


def lowered(mod, arch="sm_90a"):
    """The module before its memory is planned, and the programs of its attention by name."""
    with pytest.MonkeyPatch.context() as patch, tvm.target.Target({"kind": "cuda", "arch": arch}):
        patch.setattr(passes, "finalize_passes", lambda _: [])
        patch.setattr(passes, "link", lambda mod, programs, _: (mod, programs))
        return passes.lower_relax(mod)


def launches_of(mod):
    """The kind of each kernel that `main` launches on Hopper, in order."""
    (mod, programs), kinds = lowered(mod), []
    for call in collect(mod["main"].body, tvm.ir.Call):
        if isinstance(call.op, relax.ExternFunc) and call.op.global_symbol in programs:
            kinds.append("attention")
        elif isinstance(call.op, tvm.ir.GlobalVar) and _is_kernel(mod[call.op]):
            parts = _parts(mod[call.op])
            kinds += [
                "product" if x.problem else "stream" if x.variants else "fallback" for x in parts
            ]
    return kinds


def normal(*shape, dtype=torch.bfloat16, seed=0):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator).to(dtype)


def constant(tensor):
    return relax.const(tvm.runtime.from_dlpack(tensor.contiguous()))


def module(body, *inputs, symbolic=()):
    """`main` returns `body(*params)`. Each size that is listed in `symbolic` becomes a symbol."""
    symbols = {size: tirx.Var(f"n{size}", "int64") for size in symbolic}
    params = [
        relax.Var(
            f"x{i}",
            relax.TensorType([symbols.get(n, n) for n in x.shape], str(x.dtype).split(".")[1]),
        )
        for i, x in enumerate(inputs)
    ]
    builder = relax.BlockBuilder()
    with builder.function("main", params):
        with builder.dataflow():
            result = builder.emit_output(body(*params))
        builder.emit_func_output(result)
    return builder.get()


def built(mod, device):
    """`main` as a function from CPU tensors to a list of them. TVM's TIR pipeline follows."""
    target = device_target() if device == "cuda" else "llvm"
    executable = tvm.compile(mod, target, relax_pipeline="tvm_tirx")
    main = relax.VirtualMachine(executable, where := tvm.device(device))["main"]

    def flat(value):
        if isinstance(value, tvm.runtime.Tensor):
            return [torch.from_dlpack(value).cpu()]
        return [tensor for item in value for tensor in flat(item)]

    return lambda *inputs: flat(
        main(*(tvm.runtime.from_dlpack(x.clone().contiguous()).copyto(where) for x in inputs))
    )


def check(body, reference, inputs, device, roundings=1, symbolic=()):
    """Compares every result with `reference` of the inputs in float64."""
    results = built(module(body, *inputs, symbolic=symbolic), device)(*inputs)
    expected = reference(*(x.double() if x.is_floating_point() else x for x in inputs))
    expected = [expected] if isinstance(expected, torch.Tensor) else expected
    for actual, exact in zip(results, expected, strict=True):
        assert_close(actual, exact, roundings)


def assert_close(actual, exact, roundings=1):
    """Allows roundings in the result's dtype and 32 in float32, of an element or the median."""
    if not exact.is_floating_point():
        return torch.testing.assert_close(actual, exact, check_dtype=False, rtol=0, atol=0)
    unit = torch.finfo(actual.dtype).eps / 2 * roundings + 2**-19
    finite = exact[exact.isfinite()].abs()
    typical = float(finite.median()) if finite.numel() else 0
    exact = exact.where(exact.to(actual.dtype).isfinite(), exact.to(actual.dtype))
    torch.testing.assert_close(
        actual.double(), exact, rtol=unit, atol=unit * typical, equal_nan=True
    )
