"""Takes `__restrict__` from kernels whose threads may pass values through a tensor.

NVRTC takes a barrier to leave such a pointer's memory unchanged, and moves loads ahead of it.
"""

from tvm import ir, tirx

from ..ir import collect, op_name

_BARRIERS = ("sync", "bar", "fence")


def unrestrict_exchanges(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """For a function that has been through `SplitHostDevice`."""
    if func.attrs["target"].kind.name != "cuda" or "tirx.noalias" not in func.attrs:
        return func
    read = {load.source for load in collect(func.body, ir.TensorLoad)}
    written = {store.buffer for store in collect(func.body, tirx.BufferStore)}
    calls = set(map(op_name, collect(func.body, ir.Call)))
    waits = any(word in name for name in calls for word in _BARRIERS)
    exchanges = waits and any(buffer.scope() == "global" for buffer in read & written)
    return func.without_attr("tirx.noalias") if exchanges else func
