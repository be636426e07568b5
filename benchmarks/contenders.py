"""The interfaces through which a case is computed: ours, and PyTorch's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import tvm
from tvm import tirx

from tvm_tirx.torch import to_relax

from .report import COPY

type Function = Callable[..., Any]


@dataclass(frozen=True)
class Contender:
    """`build(*inputs)` gives a function from inputs to outputs.

    `prepare` first brings the case's inputs into the form that it takes, and is not timed.
    `roundings` is how many more than one it may make on the way, as PyTorch's operators do. One
    that `tunes` itself as it is built is built again once the GPU is idle. A peer whose result
    is not the case's, as with random numbers of its own, is timed but not checked.
    """

    build: Callable[..., Function]
    prepare: Callable[..., Sequence[Any]] = lambda *inputs: inputs
    roundings: int = 0
    tunes: bool = False
    is_checked: bool = True
    program: Callable[[], tirx.PrimFunc] | None = None

    def on(self, prepare: Callable[..., Sequence[Any]]) -> "Contender":
        return replace(self, prepare=prepare)


def eager(function: Function, roundings: int = 0) -> Contender:
    return Contender(lambda *_: function, roundings=roundings)


def compiled(function: Function, roundings: int = 0) -> Contender:
    return Contender(lambda *_: torch_compile(function), roundings=roundings)


def pytorch(function: Function) -> dict[str, Contender]:
    """The two peers that any function of PyTorch's has."""
    return {"eager": eager(function), "torch.compile": compiled(function)}


def operators(function: Function, roundings: int = 0) -> dict[str, Contender]:
    """The two ways to run a function that calls `tvm_tirx.torch`."""
    return {
        "operators": eager(function, roundings),
        "operators, compiled": compiled(function, roundings),
    }


def kernel(program: Callable[..., tirx.PrimFunc], *options: Any) -> Contender:
    """`program(*options)` through `tvm.compile`. Each parameter after the inputs is an output."""
    return kernels(lambda main, *inputs: main(*inputs), lambda: [program(*options)])


def kernels(run: Function, programs: Callable[[], Sequence[tirx.PrimFunc]]) -> Contender:
    """`run(*built, *inputs)`, where each built program takes inputs and returns its outputs."""

    def build(*inputs: torch.Tensor) -> Function:
        return partial(run, *(_allocating(func, inputs[0].device) for func in programs()))

    return Contender(build, program=lambda: programs()[0])


def _allocating(func: tirx.PrimFunc, device: torch.device) -> Function:
    main, params, forms = tvm_compile(func, device), list(func.params), []

    def call(*inputs: torch.Tensor) -> list[torch.Tensor]:
        if not forms:
            sizes = {
                str(name): size
                for param, tensor in zip(params, inputs, strict=False)
                for name, size in zip(param.shape, tensor.shape, strict=True)
            }
            forms.extend(
                ([int(sizes.get(str(size), size)) for size in param.shape], str(param.dtype))
                for param in params[len(inputs) :]
            )
        outputs = [torch.empty(s, dtype=getattr(torch, t), device=device) for s, t in forms]
        main(*inputs, *outputs)
        return outputs

    return call


def device_copy(moved_bytes: int) -> dict[str, Contender]:
    """A copy that reads and writes so many bytes in all, to show what the memory can do.

    It is a kernel that negates, since `clone` is slower in a graph.
    """

    def source(first: torch.Tensor, *_: torch.Tensor) -> list[torch.Tensor]:
        return [torch.randn(moved_bytes // 8, device=first.device)]

    return {COPY: Contender(lambda _: torch.neg, source, is_checked=False)}


def relax(function: Function, roundings: int = 0, symbolic_axis: int | None = None) -> Contender:
    """A function of PyTorch's through `to_relax`. One axis of its first input may be symbolic."""

    class Model(torch.nn.Module):
        def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
            return function(*inputs)

    def build(*inputs: torch.Tensor) -> Function:
        shapes, axes = [list(x.shape) for x in inputs], [None] * len(inputs)
        if symbolic_axis is not None:
            shapes[0][symbolic_axis] += 1  # PyTorch takes an example of 1 to be static.
            axes[0] = {symbolic_axis: torch.export.Dim("tokens", min=1, max=1 << 16)}
        examples = [torch.empty(s, dtype=x.dtype) for s, x in zip(shapes, inputs, strict=True)]
        program = torch.export.export(Model(), tuple(examples), dynamic_shapes=[tuple(axes)])
        machine = machine_of(program, inputs[0].device)
        return lambda *inputs: torch.from_dlpack(machine["main"](*inputs))

    return Contender(build, roundings=roundings)


def machine_of(program: torch.export.ExportedProgram, device: torch.device) -> Any:
    """Relax's virtual machine, with the program as our pipeline builds it."""
    ours = {"relax_pipeline": "tvm_tirx", "tir_pipeline": "tvm_tirx"}
    built = tvm.compile(to_relax(program), target_of(device), **ours)
    return tvm.relax.VirtualMachine(built, tvm.device(device.type))


def torch_compile(function: Function, backend: str = "inductor") -> Function:
    return torch.compile(function, fullgraph=True, dynamic=False, backend=backend)


def tvm_compile(func: tirx.PrimFunc, device: torch.device) -> Function:
    named = func.with_attr("global_symbol", "main")
    return tvm.compile(named, target_of(device), tir_pipeline="tvm_tirx")["main"]


def target_of(device: torch.device) -> tvm.target.Target:
    if device.type == "cpu":
        return tvm.target.Target("llvm")
    arch = "sm_{}{}a".format(*torch.cuda.get_device_capability(device))
    return tvm.target.Target({"kind": "cuda", "arch": arch})
