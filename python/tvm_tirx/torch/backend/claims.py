"""Says why a product or a row kernel is better left to Inductor, if it is."""

from collections.abc import Container
from operator import getitem

import torch
from torch.fx import Node

from ...errors import Unsupported
from ...target import accelerated_arch
from ..kernels import HALVES, target_of
from .nodes import (
    CONVOLUTIONS,
    PRODUCTS,
    arguments_of,
    is_call,
    is_reduction,
    operands_of,
    readers_of,
    size_bytes,
    tensors_of,
    typical,
    value_of,
)
from .regions import Region

_SPARE_SHARE = 4  # Up to one in so many of a row kernel's bytes may be ones that Inductor spares.
_FEW_BYTES = 1 << 18  # They take less time than a break in a chain of dependent launches.


def device_objection(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"it is on the {device.type.upper()}"
    try:
        accelerated_arch(target_of(device))
    except Unsupported as reason:
        return str(reason)
    return None


def product_objection(node: Node) -> str | None:
    result = tensors_of(node)[0]
    if reason := device_objection(result.device):
        return reason
    if not all(typical(x.numel()) for part in (node, *operands_of(node)) for x in tensors_of(part)):
        return "it has no elements"
    if result.dtype == torch.float32:
        library = torch.backends.cudnn.conv if is_call(node, *CONVOLUTIONS) else None
        is_exact = (library or torch.backends.cuda.matmul).fp32_precision != "tf32"
        return None if is_exact else "PyTorch may use TF32, which is faster than exact float32"
    return None if result.dtype in HALVES else f"it is in {result.dtype}"


def is_preparation(region: Region, claimed: Container[Node]) -> bool:
    """Whether it turns inputs into small tensors for our kernels, as a batch norm does."""
    is_small = sum(map(size_bytes, (*region.sources, *region.outputs))) <= _FEW_BYTES
    is_of_inputs = {x.op for x in region.sources} == {"placeholder"}
    return is_small and is_of_inputs and all(x in claimed for x in region.readers)


def row_objection(region: Region, claimed: Container[Node]) -> str | None:
    """`claimed` has the nodes of our other kernels, which this one would be chained with."""
    if reason := device_objection(tensors_of(region.steps[0])[0].device):
        return reason
    edges = {x: _is_stored(x, claimed) for x in (*region.sources, *region.outputs)}
    is_between = all(any(x in claimed for x in side) for side in (region.sources, region.readers))
    if is_between and sum(map(size_bytes, edges)) <= _FEW_BYTES:
        return None
    spared = sum(size_bytes(x) for x in edges if not edges[x])
    is_ended = any(edges[x] for x in region.outputs)
    if not is_ended or spared * _SPARE_SHARE > sum(map(size_bytes, edges)):
        return "Inductor can fuse it with a neighbour"
    reductions = [x for x in region.steps if is_reduction(x) and x.target is not getitem]
    if any(map(_is_along_rows, reductions)):
        return None
    if reductions or not any(x in claimed for x in region.sources):
        return "Inductor is as fast"
    return None


def _is_stored(node: Node, claimed: Container[Node]) -> bool:
    """Whether Inductor too would have it in memory."""
    return any(x in claimed or _is_opaque(x) for x in (node, *readers_of(node)))


def _is_opaque(node: Node) -> bool:
    if node.op != "call_function" or is_call(node, *PRODUCTS):
        return True
    target = node.args[0].target if node.target is getitem else node.target
    is_library = getattr(target, "namespace", "aten") not in ("aten", "prims")
    return is_library or any(x in str(target) for x in ("attention", "convolution"))


def _is_along_rows(reduction: Node) -> bool:
    """Whether it reduces the axis that is contiguous, and leaves others."""
    x, axes = value_of(reduction.args[0]), arguments_of(reduction).get("dim") or []
    is_inner = any(typical(x.stride(axis)) == 1 < typical(x.shape[axis]) for axis in axes if x.ndim)
    return is_inner and len(axes) < x.ndim
