"""Exports, imports, builds and runs PyTorch functions."""

import pytest
import torch
import tvm
from torch.utils._pytree import tree_leaves

from tvm_tirx.target import device_target
from tvm_tirx.torch import to_relax

on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def export(function, *inputs, dynamic=None):
    return torch.export.export(Calls(function), inputs, dynamic_shapes=dynamic and (dynamic,))


def machine_of(mod, device):
    target = device_target() if device == "cuda" else "llvm"
    built = tvm.compile(mod, target, relax_pipeline="tvm_tirx", tir_pipeline="tvm_tirx")
    return tvm.relax.VirtualMachine(built, tvm.device(device))


def compiled(mod, device):
    return machine_of(mod, device)["main"]


def build(mod, device):
    """A function from tensors on the CPU to the list of the module's outputs, on the CPU."""
    main = compiled(mod, device)

    def there(x):
        if not isinstance(x, torch.Tensor):
            return x
        dense = x.detach().to(device, memory_format=torch.contiguous_format, copy=True)
        return tvm.runtime.from_dlpack(dense.contiguous())

    def call(*inputs):
        outputs = main(*map(there, inputs))
        outputs = outputs if isinstance(outputs, tvm.ir.Array) else [outputs]
        return [
            torch.from_dlpack(x).cpu() if isinstance(x, tvm.runtime.Tensor) else x for x in outputs
        ]

    return call


def imported(function, device, *inputs, dynamic=None):
    return build(to_relax(export(function, *inputs, dynamic=dynamic)), device)


def in_float64(function, *inputs):
    wide = (x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs)
    return tree_leaves(function(*wide))
