"""Cuts outputs of different lengths into equal parts, since those of one kernel share their rows.

So queries that are four times as wide as keys and values make six outputs of one kernel.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from tvm import tirx

from ...backend.cuda.hardware import TMA
from ...errors import Unsupported
from ...planner.graphs import CutGraph
from ...problem import Problem
from .nodes import memory_order

_MOST_PARTS = 12  # of all the outputs
_MOST_ELEMENTS = 1 << 19  # of an output, beyond which one more launch hardly counts


class Parts(NamedTuple):
    """The arguments of `Tensor.split`."""

    length: int
    axis: int


def equal_parts(outputs: Sequence[Tensor]) -> Parts | None:
    """Those of small outputs whose shapes differ along one axis."""
    if not all(isinstance(n, int) for x in outputs for n in (*x.shape, *x.stride())):
        return None
    if len({x.ndim for x in outputs}) > 1 or not all(
        0 < x.numel() <= _MOST_ELEMENTS for x in outputs
    ):
        return None
    if not all(x.permute(memory_order(x)).is_contiguous() for x in outputs):
        return None  # A launcher might not see that the parts lie apart.
    sizes = list(zip(*(x.shape for x in outputs), strict=True))
    axes = [axis for axis, x in enumerate(sizes) if len(set(x)) > 1]
    if len(axes) != 1:
        return None
    (axis,) = axes
    length = math.gcd(*sizes[axis])
    steps = (length * x.stride(axis) * x.element_size() for x in outputs if x.shape[axis] > length)
    is_aligned = not any(step % TMA.alignment_bytes for step in steps)
    return Parts(length, axis) if is_aligned and sum(sizes[axis]) <= _MOST_PARTS * length else None


def is_stored_at_once(func: tirx.PrimFunc, arch: str) -> bool:
    """Whether the cost model leaves all the outputs, and any product, to the last kernel."""
    try:
        cut = CutGraph.of(func, arch)
    except Unsupported:
        return False
    *others, last = cut.kernels
    return len(last.outputs) == len(cut.graph.outputs) and Problem not in map(type, others)
