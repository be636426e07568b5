"""Packs fp4 and fp6 from the low bits of each byte up, as DLPack and the hardware have them."""

import ctypes
import math

import numpy as np
import tvm
from numpy.typing import DTypeLike

_BITS = {"float4_e2m1fn": 4, "float6_e2m3fn": 6, "float6_e3m2fn": 6}


def pack(values: np.ndarray) -> np.ndarray:
    """The bytes of each row: two fp4 values in one, or four fp6 values in three."""
    return _regroup(values.view(np.uint8), _bits(values.dtype), 8, f"{values.dtype} values")


def unpack(packed: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """The inverse of `pack`."""
    if packed.dtype != np.uint8:
        raise ValueError(f"packed values are uint8, not {packed.dtype}. View them as uint8.")
    return _regroup(packed, 8, _bits(dtype), f"bytes of {np.dtype(dtype)}").view(dtype)


def to_device(values: np.ndarray, device: tvm.runtime.Device) -> tvm.runtime.Tensor:
    """A tensor of the values' own shape and dtype, packed if they are narrower than a byte."""
    if values.dtype.name in _BITS:
        data = pack(np.pad(values.reshape(-1), (0, -values.size % 4)))
        data = data[: _size_bytes(values.size, values.dtype)]
    else:
        data = np.ascontiguousarray(values)
    tensor = tvm.runtime.empty(values.shape, values.dtype.name, device)
    _copy("runtime.TVMTensorCopyFromBytes", tensor, data)
    return tensor


def from_device(tensor: tvm.runtime.Tensor) -> np.ndarray:
    """The inverse of `to_device`. TVM's own `.numpy()` swaps fp4 pairs and leaves fp6 packed."""
    dtype, count = str(tensor.dtype), math.prod(tensor.shape)
    if dtype not in _BITS:
        return tensor.numpy()
    data = np.zeros(_size_bytes(count + -count % 4, dtype), np.uint8)
    _copy("runtime.TVMTensorCopyToBytes", tensor, data[: _size_bytes(count, dtype)])
    return unpack(data, dtype)[:count].reshape(tensor.shape)


def _regroup(fields: np.ndarray, bits: int, new_bits: int, what: str) -> np.ndarray:
    """Cuts each row of `bits`-wide fields into fields of `new_bits`."""
    word_bits = math.lcm(bits, new_bits)
    group = word_bits // bits
    if not fields.ndim or fields.shape[-1] % group:
        raise ValueError(
            f"a row must hold a multiple of {group} {what}, but the shape is {fields.shape}. "
            "Pad the last axis with zeros."
        )
    words = sum(
        (fields[..., at::group].astype(np.uint32) & (2**bits - 1)) << at * bits
        for at in range(group)
    )
    cut = [(words >> shift) & (2**new_bits - 1) for shift in range(0, word_bits, new_bits)]
    length = fields.shape[-1] * bits // new_bits
    return np.stack(cut, -1).astype(np.uint8).reshape(*fields.shape[:-1], length)


def _bits(dtype: DTypeLike) -> int:
    name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    if name not in _BITS:
        raise ValueError(f"only {', '.join(_BITS)} are packed, not {name}. Cast to one of them.")
    return _BITS[name]


def _size_bytes(count: int, dtype: DTypeLike) -> int:
    return -(-count * _bits(dtype) // 8)


def _copy(function: str, tensor: tvm.runtime.Tensor, data: np.ndarray) -> None:
    if data.size:
        tvm.get_global_func(function)(tensor, ctypes.c_void_p(data.ctypes.data), data.nbytes)
