"""Makes parameters of the maps that the simulator cannot encode: im2col, fp6 and of scratch."""

from typing import Any

import numpy as np
from tvm import ir, tirx

from ..backend.cuda import op
from ..backend.cuda.hardware import TMA_DATA_TYPES, TMA_SWIZZLES
from ..ir import collect, op_name, seq, simplify, statements, substitute, variables

_CONVERTED_TYPES = {  # NumSim's spelling of the driver's types
    "TFLOAT32": {"dtype": "float32", "tma_dtype": "tf32"},
    "16U4_ALIGN8B": {"dtype": "float4_e2m1fn", "fp4_shared_layout": "align8_packed"},
    "16U4_ALIGN16B": {"dtype": "float4_e2m1fn", "fp4_shared_layout": "align16_padded"},
    "16U6_ALIGN16B": {"dtype": "uint8", "tma_dtype": "uint6"},
}


def bind_maps(
    kernel: tirx.PrimFunc, arrays: dict[str, np.ndarray]
) -> tuple[tirx.PrimFunc, dict[str, Any]]:
    """The kernel with its new parameters, and their values. `arrays` has each tensor's memory."""
    encoded: dict[ir.Var, Any] = {}
    host = statements(kernel.body)
    for stmt in host:
        call = stmt.value if isinstance(stmt, tirx.Evaluate) else None
        if call is not None and _is_beyond_simulator(call):
            attrs, operands = call.attrs, op.operands_of(call)
            encoded[operands["tensor_map"]] = _encoded(attrs, operands, arrays)
    kept = [s for s in host[:-1] if variables(s).isdisjoint(encoded)]
    # Parameters are bound by name, and two maps of one tensor have the same.
    renamed = {old: tirx.Var(f"{old.name}_{i}", old.ty) for i, old in enumerate(encoded)}
    body = substitute(seq(kept, host[-1]), renamed)
    func = tirx.PrimFunc([*kernel.params, *renamed.values()], body, attrs=kernel.attrs)
    return func, {renamed[handle].name: value for handle, value in encoded.items()}


def _is_beyond_simulator(call: ir.Expr) -> bool:
    attrs = getattr(call, "attrs", None)
    if not isinstance(attrs, op.TensorMapEncodeTiledAttr):
        return isinstance(attrs, op.TensorMapEncodeIm2ColAttr)
    calls = collect(op.operands_of(call)["address"], ir.Call)
    return attrs.descriptor_dtype.bits == 6 or "tirx.reinterpret" in map(op_name, calls)


def _encoded(attrs: Any, operands: dict[str, Any], arrays: dict[str, np.ndarray]) -> Any:
    from tirx_harness.numsim import cases

    (tensor,) = filter(tirx.is_buffer_var, variables(operands["address"]))
    start = sum(simplify(offset).value for offset in list(operands["address"].args)[1:])
    dims, strides, box, steps = (
        tuple(simplify(size).value for size in operands[name])
        for name in ("dims", "strides", "box", "element_strides")
    )
    im2col, plain = None, {"dtype": str(attrs.descriptor_dtype)}
    if isinstance(attrs, op.TensorMapEncodeIm2ColAttr):
        box = attrs.channels_per_pixel, attrs.pixels_per_column
        im2col = cases.Im2col(tuple(attrs.lower_corner), tuple(attrs.upper_corner))
    return cases.TensorMap(
        arrays[tensor.name].reshape(-1).view(np.uint8)[start:],
        *(dims, strides, box, steps),
        **_CONVERTED_TYPES.get(TMA_DATA_TYPES[attrs.cu_dtype], plain),
        swizzle=TMA_SWIZZLES[attrs.swizzle] if attrs.swizzle else None,
        fill_mode="nan" if attrs.oob_fill else None,
        im2col=im2col,
    ).numpy()
