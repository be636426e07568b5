"""Tensors that are made from numbers."""

from typing import Any

import torch

from ..loops import Element
from ..registry import Result, computes
from ..scalars import cast, is_float

aten, prims = torch.ops.aten, torch.ops.prims


@computes(aten.empty.memory_format, aten.empty_strided.default, aten.empty_permuted.default)
def zeros(out: Result, *layout: Any) -> Element:
    return lambda *_: 0


@computes(aten.scalar_tensor.default)
def filled(out: Result, value: Any) -> Element:
    return lambda *_: value


@computes(aten.full.default)
def _full(out: Result, size: Any, value: Any) -> Element:
    return lambda *_: value


@computes(aten.arange.start_step)
def _arange(out: Result, start: Any, end: Any, step: Any) -> Element:
    wide = "float64" if is_float(out.dtype) else "int64"
    return lambda i: cast(start, wide) + cast(i, wide) * cast(step, wide)


@computes(prims.iota.default)
def _iota(out: Result, length: Any, start: Any, step: Any, requires_grad: bool) -> Element:
    return lambda i: start + i * step
