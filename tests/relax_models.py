"""Builds Relax modules on PyTorch's tensors, runs them through our pipeline, and judges results."""

import pytest
import torch
import tvm
from tvm import relax, tirx

from tvm_tirx.relax import attention
from tvm_tirx.target import device_target

on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def with_tile_programs(monkeypatch):
    """Has llvm run the programs of attention that Hopper would."""
    monkeypatch.setattr(attention, "is_accelerated", lambda _: True)
    monkeypatch.setattr(attention, "architecture", lambda _: "sm_90a")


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
