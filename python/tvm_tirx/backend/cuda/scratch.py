"""Where kernels get the device memory that they need for one launch."""

from collections.abc import Callable
from typing import Any

from . import native


def set_allocator(allocate: Callable[[int, int, int], Any] | None) -> None:
    """Take scratch memory from `allocate(size, alignment, stream)`, or with None from the driver.

    It returns a DLPack tensor of `size` bytes on the kernel's device. The tensor is dropped as soon
    as the kernel is queued, so only later work on `stream`, a CUDA handle, may reuse its memory.
    """
    if allocate is not None and not callable(allocate):
        raise TypeError(f"the allocator must be a function or None, not {allocate!r}")
    native.call("set_allocator", allocate)
