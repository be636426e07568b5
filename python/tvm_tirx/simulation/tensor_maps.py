"""The simulator cannot encode a map of fp6 in host code, but takes one as a parameter."""

from typing import Any

import numpy as np
from tvm import ir, tirx

from ..backend.cuda import op
from ..ir import collect, seq, simplify, statements, variables

_SWIZZLES = {0: None, 3: "128B"}


def bind_fp6_maps(
    kernel: tirx.PrimFunc, arrays: dict[str, np.ndarray]
) -> tuple[tirx.PrimFunc, dict[str, Any]]:
    """`arrays` has the packed bytes of each tensor. Returns the new parameters' values by name."""
    lifted: dict[ir.Var, Any] = {}
    host = statements(kernel.body)
    for stmt in host:
        call = stmt.value if isinstance(stmt, tirx.Evaluate) else None
        attrs = getattr(call, "attrs", None)
        if isinstance(attrs, op.TensorMapEncodeTiledAttr) and attrs.descriptor_dtype.bits == 6:
            operands = op.operands_of(call)
            lifted[operands["tensor_map"]] = _encoded(attrs, operands, arrays)
    kept = [s for s in host[:-1] if variables(s).isdisjoint(lifted)]
    func = tirx.PrimFunc([*kernel.params, *lifted], seq(kept, host[-1]), attrs=kernel.attrs)
    return func, {handle.name: value for handle, value in lifted.items()}


def _encoded(attrs: Any, operands: dict[str, Any], arrays: dict[str, np.ndarray]) -> Any:
    from tirx_harness import numsim

    (tensor,) = filter(tirx.is_buffer_var, variables(operands["address"]))
    start = sum(offset.value for offset in collect(operands["address"].args[1:], tirx.IntImm))
    sizes = ("dims", "strides", "box", "element_strides")
    return numsim.TensorMap(
        arrays[tensor.name][start:],
        *(tuple(simplify(size).value for size in operands[name]) for name in sizes),
        tma_dtype="uint6",
        swizzle=_SWIZZLES[attrs.swizzle],
    ).numpy()
