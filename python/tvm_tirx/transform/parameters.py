"""Put a function's parameters in the form that TVM's argument unpacking needs."""

from tvm import ir, tirx

from ..ir import substitute


def match_stride_types(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM fails on a stride, such as the literal in `(lda, 1)`, of another type than its extent."""
    for position in range(len(func.params)):
        param = func.params[position]
        if not tirx.is_buffer_var(param) or not param.strides:
            continue
        pairs = list(zip(param.strides, param.shape, strict=True))
        if all(stride.ty == extent.ty for stride, extent in pairs):
            continue
        retyped = {
            stride: tirx.Var(stride.name, extent.ty)
            for stride, extent in pairs
            if isinstance(stride, ir.Var) and stride.ty != extent.ty and stride not in func.params
        }
        buffer = tirx.decl_buffer(
            param.shape,
            param.dtype,
            param.name,
            strides=[retyped.get(stride, stride).astype(extent.ty) for stride, extent in pairs],
            elem_offset=param.elem_offset,
            data_alignment=param.data_alignment,
            offset_factor=param.offset_factor,
            layout=None,
        )
        casts = {old: new.astype(old.ty) for old, new in retyped.items()}
        func = substitute(substitute(func, {param: buffer}), casts)
    return func
