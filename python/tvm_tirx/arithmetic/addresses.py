"""Hides from NVVM the two kinds of index that it gets wrong, behind a `mov` that ptxas removes.

In CUDA 13.0 it computes `(i + 1) % 3 * 17` of a short loop in 8 bits, and splits a constant from
it after it has wrapped. And it takes `Y[5 - 3 * i]` and `Y[2]` for different elements at every `i`.
"""

import tvm_ffi
from tvm import ir, tirx
from tvm.script import tirx as T

from ..ir import collect, dtype_of, variables

type Access = ir.TensorLoad | tirx.BufferStore

_SOURCE = """
__forceinline__ __device__ {type} tvm_tirx_opaque_{dtype}({type} x) {{
  asm("mov.b{bits} %0, %0;" : "+{constraint}"(x));
  return x;
}}
"""
_SPELLINGS = {
    "int32": {"type": "int", "bits": 32, "constraint": "r"},
    "int64": {"type": "int64_t", "bits": 64, "constraint": "l"},
}


def hide_hazardous_indices(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """For a kernel that is ready for its code generator."""
    if func.attrs["target"].kind.name != "cuda":
        return func
    counters = {loop.loop_var for loop in collect(func.body, tirx.For)}
    written = {store.buffer for store in collect(func.body, tirx.BufferStore)}

    def remainder(node: tirx.Mod) -> ir.Expr:
        return node if counters.isdisjoint(variables(node.a)) else _opaque(node)

    def access(node: Access) -> Access:
        buffer = node.source if isinstance(node, ir.TensorLoad) else node.buffer
        if buffer.scope() != "global":
            return node
        indices = [tvm_ffi.structural_map(x, (tirx.Mod, remainder)) for x in node.indices]
        if buffer in written:
            indices = [_opaque(x) if _descends(x) else x for x in indices]
        if all(new.same_as(old) for new, old in zip(indices, node.indices, strict=True)):
            return node
        if isinstance(node, ir.TensorLoad):
            return tirx.BufferLoad(buffer, indices)
        return tirx.BufferStore(buffer, node.value, indices)

    accesses = (ir.TensorLoad, tirx.BufferStore)
    return func.with_body(tvm_ffi.structural_map(func.body, (accesses, access)))


def _descends(index: ir.Expr) -> bool:
    return any(variables(x.b) for x in collect(index, tirx.Sub)) or any(
        isinstance(x.b, tirx.IntImm) and x.b.value < 0 for x in collect(index, tirx.Mul)
    )


def _opaque(index: ir.Expr) -> ir.Expr:
    if (dtype := dtype_of(index)) not in _SPELLINGS:
        return index
    source = _SOURCE.format(dtype=dtype, **_SPELLINGS[dtype])
    name = f"tvm_tirx_opaque_{dtype}"
    return T.cuda.func_call(name, index, source_code=source, return_type=dtype)
