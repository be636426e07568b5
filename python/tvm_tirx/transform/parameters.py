"""Put a function's strided parameters in the form that TVM needs."""

from tvm import ir, tirx
from tvm_ffi import structural_equal

from ..ir import substitute


def honour_strides(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Mend two faults of TVM's.

    It indexes by a parameter's default layout in place of its strides, and it fails on a stride,
    such as the literal in `(lda, 1)`, whose type is not that of the extents.
    """
    for position in range(len(func.params)):
        param = func.params[position]
        if not tirx.is_buffer_var(param) or not param.strides:
            continue
        types = [_widest(param.shape[axis:]) for axis in range(len(param.shape))]
        pairs = list(zip(param.strides, types, strict=True))
        retyped = {
            stride: tirx.Var(stride.name, wanted)
            for stride, wanted in pairs
            if isinstance(stride, ir.Var) and stride.ty != wanted and stride not in func.params
        }
        by_default = structural_equal(param.layout, tirx.decl_buffer(param.shape).layout)
        buffer = tirx.decl_buffer(
            param.shape,
            param.dtype,
            param.name,
            strides=[retyped.get(stride, stride).astype(wanted) for stride, wanted in pairs],
            elem_offset=param.elem_offset,
            data_alignment=param.data_alignment,
            offset_factor=param.offset_factor,
            layout=None if by_default else param.layout,
        )
        casts = {old: new.astype(old.ty) for old, new in retyped.items()}
        func = substitute(substitute(func, {param: buffer}), casts)
    return func


def _widest(extents: list[ir.Expr]) -> ir.PrimType:
    return max((extent.ty for extent in extents), key=lambda ty: ty.dtype.bits)
