"""Match NumPy arguments to a function's parameters, as the launcher would on a GPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import ir, tirx

from ..descriptors.host import HostDescriptor
from ..descriptors.signature import declared_types
from ..errors import DescriptorError
from ..formats import pack
from ..ir import simplify, substitute, variables
from ..tile_ir.tensors import strides

_ALIGNMENT_BYTES = 128


def with_distinct_names(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Rename parameters that share a name, as `te`'s may. The simulator binds by name."""
    names = [param.name for param in func.params]
    repeats = {i: param for i, param in enumerate(func.params) if param.name in names[:i]}
    return substitute(func, {x: ir.Var(f"{x.name}_{i}", x.ty) for i, x in repeats.items()})


def bind_arguments(
    func: tirx.PrimFunc, arguments: Sequence[Any]
) -> tuple[dict[str, np.ndarray], dict[ir.Var, ir.Expr]]:
    """The arrays by name, and the value of each scalar and symbolic size."""
    if len(arguments) != len(func.params):
        names = ", ".join(param.name for param in func.params)
        raise TypeError(f"expected {len(func.params)} arguments ({names}), got {len(arguments)}")
    arrays, sizes = {}, {}
    extents = variables([param.shape for param in func.params if tirx.is_buffer_var(param)])
    claims: list[tuple[str, ir.Expr, int]] = []
    for param, argument in zip(func.params, _unwrapped(func, arguments), strict=True):
        if not tirx.is_buffer_var(param):
            sizes[param] = tirx.const(np.asarray(argument).item(), param.ty.dtype)
            continue
        arrays[param.name] = _checked(param, argument)
        claims.append((f"{param.name}'s offset", param.elem_offset, 0))
        for axis, (extent, stride) in enumerate(zip(param.shape, strides(param), strict=True)):
            claims.append((f"{param.name}.shape[{axis}]", extent, argument.shape[axis]))
            declared = param.strides[axis] if param.strides else stride
            is_free = isinstance(declared, ir.Var) and declared not in extents
            if is_free or (argument.size and argument.shape[axis] > 1):
                seen = argument.strides[axis] // argument.itemsize
                claims.append((f"{param.name}.strides[{axis}]", declared, seen))
    for _, declared, seen in claims:
        if isinstance(declared, ir.Var):
            sizes.setdefault(declared, tirx.const(seen, declared.ty.dtype))
    for subject, declared, seen in claims:
        expected = simplify(substitute(declared, sizes))
        if not expected == seen:
            raise ValueError(f"{subject} must be {expected}, but is {seen}")
    return arrays, sizes


def _unwrapped(func: tirx.PrimFunc, arguments: Sequence[Any]) -> list[Any]:
    """The arguments with an array in place of each descriptor."""
    unwrapped = list(arguments)
    for position, declared in declared_types(func).items():
        name, given = func.params[position].name, arguments[position]
        if not isinstance(given, HostDescriptor):
            raise TypeError(
                f"{name} must be a descriptor of {declared}, not {type(given).__name__}"
            )
        if repr(given.type) != declared:
            raise DescriptorError(f"{name} is declared as {declared}, but has {given.type}")
        unwrapped[position] = given.as_array()
    return unwrapped


def _checked(param: tirx.Buffer, array: Any) -> np.ndarray:
    if not isinstance(array, np.ndarray):
        raise TypeError(f"{param.name} must be a NumPy array, not {type(array).__name__}")
    if str(array.dtype) != str(param.dtype):
        raise TypeError(f"{param.name} must be {param.dtype}, but is {array.dtype}")
    if array.ndim != len(param.shape):
        raise ValueError(f"{param.name} must have {len(param.shape)} axes, but has {array.ndim}")
    return array


def flatten_tensors(
    kernel: tirx.PrimFunc, arrays: dict[str, np.ndarray]
) -> tuple[tirx.PrimFunc, dict[str, np.ndarray]]:
    """Redeclare as plain memory the tensors that the simulator has no buffers for."""
    memories = {param: _memory_of(param, arrays[param.name]) for param in kernel.params}
    flat = {param: memory for param, memory in memories.items() if memory is not None}
    declared = {p: tirx.decl_buffer(m.shape, m.dtype.name, p.name) for p, m in flat.items()}
    return substitute(kernel, declared), arrays | {p.name: memory for p, memory in flat.items()}


def _memory_of(param: tirx.Buffer, array: np.ndarray) -> np.ndarray | None:
    if not array.size:
        return np.zeros(_ALIGNMENT_BYTES, np.uint8)
    if not (param.strides or param.dtype.bits < 8 or str(param.dtype) == "float8_e5m2"):
        return None
    if min(array.strides, default=0) < 0:
        raise ValueError(f"{param.name} has a negative stride, which the simulator cannot follow")
    last = np.dot(np.subtract(array.shape, 1), array.strides) // array.itemsize
    bits = array.view(f"u{array.itemsize}")
    memory = np.lib.stride_tricks.as_strided(bits, (int(last) + 1,), (array.itemsize,))
    if param.dtype.bits < 8:
        return aligned(pack(memory.view(array.dtype)))  # NumPy holds these a value to a byte
    return memory if str(param.dtype) == "float8_e5m2" else memory.view(array.dtype)


def new_array(tensor: tirx.Buffer, sizes: dict[ir.Var, ir.Expr]) -> np.ndarray:
    shape = [int(simplify(substitute(extent, sizes))) for extent in tensor.shape]
    return aligned(np.zeros(shape, str(tensor.dtype)))


def aligned(array: np.ndarray) -> np.ndarray:
    """A copy that TMA can address."""
    room = np.empty(array.nbytes + _ALIGNMENT_BYTES, np.uint8)
    copy = room[-room.ctypes.data % _ALIGNMENT_BYTES :][: array.nbytes].view(array.dtype)
    copy[:] = array.ravel()
    return copy.reshape(array.shape)
