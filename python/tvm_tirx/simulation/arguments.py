"""Match NumPy arguments to a function's parameters, as the launcher would on a GPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import ir, tirx

from ..formats import pack
from ..ir import simplify, substitute
from ..tile.tensors import strides

_ALIGNMENT_BYTES = 32


def bind_arguments(
    func: tirx.PrimFunc, arguments: Sequence[Any]
) -> tuple[dict[str, np.ndarray], dict[ir.Var, ir.Expr]]:
    """The arrays by name, and the value of each scalar and symbolic size."""
    if len(arguments) != len(func.params):
        names = ", ".join(param.name for param in func.params)
        raise TypeError(f"expected {len(func.params)} arguments ({names}), got {len(arguments)}")
    arrays, sizes = {}, {}
    claims: list[tuple[str, ir.Expr, int]] = []
    for param, argument in zip(func.params, arguments, strict=True):
        if not tirx.is_buffer_var(param):
            sizes[param] = tirx.const(np.asarray(argument).item(), param.ty.dtype)
            continue
        arrays[param.name] = _checked(param, argument)
        claims.append((f"{param.name}'s offset", param.elem_offset, 0))
        for axis, (extent, stride) in enumerate(zip(param.shape, strides(param), strict=True)):
            claims.append((f"{param.name}.shape[{axis}]", extent, argument.shape[axis]))
            declared = param.strides[axis] if param.strides else stride
            if isinstance(declared, ir.Var) or (argument.size and argument.shape[axis] > 1):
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


def _checked(param: tirx.Buffer, array: Any) -> np.ndarray:
    if not isinstance(array, np.ndarray):
        raise TypeError(f"{param.name} must be a NumPy array, not {type(array).__name__}")
    if str(array.dtype) != str(param.dtype):
        raise TypeError(f"{param.name} must be {param.dtype}, but is {array.dtype}")
    if array.ndim != len(param.shape):
        raise ValueError(f"{param.name} must have {len(param.shape)} axes, but has {array.ndim}")
    return array


def as_bytes(
    kernel: tirx.PrimFunc, arrays: dict[str, np.ndarray]
) -> tuple[tirx.PrimFunc, dict[str, np.ndarray]]:
    """Declare as bytes what the simulator has no buffers for: some formats, and empty tensors."""
    opaque = [
        param
        for param in kernel.params
        if param.dtype.bits < 8 or str(param.dtype) == "float8_e5m2" or not arrays[param.name].size
    ]
    packed = {param.name: _aligned_bytes(arrays[param.name]) for param in opaque}
    declared = {p: tirx.decl_buffer(packed[p.name].shape, "uint8", p.name) for p in opaque}
    return substitute(kernel, declared), arrays | packed


def _aligned_bytes(array: np.ndarray) -> np.ndarray:
    if not array.size:
        return np.zeros(_ALIGNMENT_BYTES, np.uint8)
    if not array.flags.c_contiguous:
        raise ValueError(f"the simulator takes only contiguous arrays of {array.dtype}")
    flat = array.reshape(-1)
    if array.dtype.name.startswith("float8"):
        return flat.view(np.uint8)
    # NumPy holds fp6 and fp4 a value to a byte, and does not align as their tensor maps need.
    packed = pack(flat)
    room = np.empty(packed.size + _ALIGNMENT_BYTES, np.uint8)
    aligned = room[-room.ctypes.data % _ALIGNMENT_BYTES :][: packed.size]
    aligned[:] = packed
    return aligned
