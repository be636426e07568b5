"""Builds kernels on first use, and brings PyTorch's tensors into the forms that they take."""

from collections.abc import Callable, Hashable
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch
from tvm import tirx
from tvm.target import Target

from ..backend.cuda.hardware import TMA
from ..driver import NAME
from ..target import resolve_target
from .derivatives import Derivatives, autograd_kernel, refusing

type Program = Callable[..., tirx.PrimFunc]
type Kernel = Callable[..., None]

_ALIGNMENT_BYTES = TMA.alignment_bytes
HALVES = torch.float16, torch.bfloat16
FLOATS = *HALVES, torch.float32, torch.float64
FP8 = torch.float8_e4m3fn, torch.float8_e5m2
LIBRARY = torch.library.Library("tvm_tirx", "FRAGMENT")
# Users wrap their own functions in that namespace, so only these names are taken from them.
_RESERVED = "linear", "gated_linear", "scaled_matmul", "grouped_matmul", "convolution", "attention"
_OWN_LIBRARY = torch.library.Library("tvm_tirx_own", "FRAGMENT")


class Layout(NamedTuple):
    """How a matrix lies. One that is not `dense` has gaps between its rows, or columns."""

    dtype: str
    by_columns: bool
    dense: bool


def define(
    schema: str, run: Callable, fake: Callable, derivatives: Derivatives | None = None
) -> Any:
    """Registers an operator for every device. It costs far less a call than `custom_op`."""
    library = LIBRARY if schema.partition("(")[0] in _RESERVED else _OWN_LIBRARY
    name = library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    operator = getattr(getattr(torch.ops, library.ns), name).default
    kernel = autograd_kernel(operator, derivatives or refusing(name))
    library.impl(name, kernel, "Autograd", with_keyset=True)
    library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(operator, fake, lib=library)
    return operator


def launch(program: Program, options: tuple[Hashable, ...], *arguments: Any) -> Kernel:
    """Runs `program(target, *options)` where the last tensor is, on the current stream.

    Returns the kernel, for later calls with such arguments.
    """
    device = [x for x in arguments if isinstance(x, torch.Tensor)][-1].device
    kernel = _kernel(program, options, device)
    kernel(*arguments)
    return kernel


@cache
def _kernel(program: Program, options: tuple[Hashable, ...], device: torch.device) -> Kernel:
    target = target_of(device)
    func = program(target, *options).with_attr("global_symbol", "main")
    kernel: Kernel = tirx.build(func, target, pipeline=NAME)["main"]
    has_others = device.type == "cuda" and torch.cuda.device_count() > 1
    return partial(_on, device, kernel) if has_others else kernel


def target_of(device: torch.device) -> Target:
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"tvm_tirx runs on CUDA devices and on the CPU, not on {device}")
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else None
    return resolve_target("sm_{}{}".format(*capability)) if capability else Target("llvm")


def _on(device: torch.device, kernel: Kernel, *arguments: Any) -> None:
    if device.index == torch.cuda.current_device():
        return kernel(*arguments)
    with torch.cuda.device(device):  # TVM would leave it current.
        kernel(*arguments)


def form_of(tensor: torch.Tensor | None) -> Hashable:
    """All that decides the checks, the copies and the kernel that a tensor needs."""
    if tensor is None:
        return None
    offset = tensor.data_ptr() % _ALIGNMENT_BYTES
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, offset


@lru_cache(4096)
def memo_for(*_: Hashable) -> dict[str, Any]:
    """A dict that calls with equal forms and options share, so that they can skip their checks."""
    return {}


def dtype_of(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def compact(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or else a copy, contiguous and aligned."""
    if tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT_BYTES == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def addressable(matrix: torch.Tensor, by_columns: bool = True) -> tuple[torch.Tensor, Layout]:
    """The matrix if TMA can address it, by rows or if allowed by columns, or else a padded copy."""
    unit, (rows, columns) = _ALIGNMENT_BYTES // matrix.element_size(), matrix.shape
    if matrix.data_ptr() % _ALIGNMENT_BYTES == 0:
        down, along = matrix.stride()
        if along == 1 and down % unit == 0 and down >= columns:
            return matrix, Layout(dtype_of(matrix), False, down == columns)
        if by_columns and down == 1 and along % unit == 0 and along >= rows:
            return matrix, Layout(dtype_of(matrix), True, along == rows)
    if by_columns and matrix.stride(0) == 1 != matrix.stride(1):
        padded, layout = addressable(matrix.T, by_columns=False)
        return padded.T, layout._replace(by_columns=True)
    padded = matrix.new_empty(rows, -(-columns // unit) * unit)[:, :columns].copy_(matrix)
    return padded, Layout(dtype_of(matrix), False, columns % unit == 0)


def check(holds: Any, message: Callable[[], str]) -> None:
    if not holds:
        raise ValueError(message())


def shapes(*tensors: torch.Tensor) -> str:
    return ", ".join(str(tuple(tensor.shape)) for tensor in tensors)


def as_rows(x: torch.Tensor) -> torch.Tensor:
    return x if x.ndim == 2 else x.flatten(0, -2) if x.ndim > 2 else x[None]


def is_distributed(x: object) -> bool:
    """Whether it is a DTensor, or the description of one."""
    return hasattr(x, "placements")


def check_halves(**tensors: Any) -> None:
    check_alike(**tensors)
    name, first = next(iter(tensors.items()))
    check(first.dtype in HALVES, lambda: f"{name} must be one of {HALVES}, not {first.dtype}")


def check_alike(**tensors: torch.Tensor | None) -> None:
    """Check that the tensors have one dtype and one device."""
    given = {name: (x.dtype, x.device) for name, x in tensors.items() if x is not None}
    check(len(set(given.values())) == 1, lambda: f"these must agree in dtype and device: {given}")
