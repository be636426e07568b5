"""Replaces the operations that carry descriptor attrs with what Rust encodes from them."""

import tvm_ffi
from tvm.ir import Call, Expr
from tvm.tirx import Cast, IntImm, PrimFunc, call_packed, const

from tvm_tirx.backend.cuda import native
from tvm_tirx.backend.cuda.op import (
    ENCODE_TENSOR_MAP,
    INSTR_DESCRIPTOR,
    TensorMapAttrs,
    TensorMapEncodeIm2ColAttr,
    TensorMapOperands,
)


def lower_descriptors(
    func: PrimFunc, *, simulated: bool = False, arch: str | None = None
) -> PrimFunc:
    """Lowers `instr_descriptor` and `encode_tensor_map`, for a GPU or for the simulator.

    Given an `arch`, it also checks that the target has each instruction and map.
    """

    def lower(call: Call) -> Expr:
        if not (INSTR_DESCRIPTOR.same_as(call.op) or ENCODE_TENSOR_MAP.same_as(call.op)):
            return call
        if arch is not None:
            call.attrs.check(arch)
        if call.op.same_as(INSTR_DESCRIPTOR):
            return _instruction_word(call)
        operands = TensorMapOperands.of(call)
        # Sizes may have become constants since the call was built.
        operands.validate(call.attrs)
        return (_simulator_encoding if simulated else _gpu_encoding)(call.attrs, operands)

    return func.with_body(tvm_ffi.structural_map(func.body, (Call, lower)))


def _instruction_word(call: Call) -> Expr:
    constants = [int(value.value) if isinstance(value, IntImm) else 0 for value in call.args]
    word = const(call.attrs.encode(*constants), "uint32")
    fields = native.call("instr_selector_fields", call.attrs)
    for value, (mask, shift) in zip(call.args, fields, strict=True):
        if not isinstance(value, IntImm):
            # The mask keeps a stray value out of the neighbouring fields.
            word |= (Cast("uint32", value) & const(mask, "uint32")) << const(shift, "uint32")
    return word


def _options(attrs: TensorMapAttrs) -> tuple[int, ...]:
    return attrs.interleave, attrs.swizzle, attrs.l2_promotion, attrs.oob_fill


def _gpu_encoding(attrs: TensorMapAttrs, operands: TensorMapOperands) -> Call:
    if isinstance(attrs, TensorMapEncodeIm2ColAttr):
        encoder = "tvm_tirx.encode_im2col"
        copied = [*attrs.lower_corner, *attrs.upper_corner]
        copied += [attrs.channels_per_pixel, attrs.pixels_per_column]
    else:
        encoder, copied = "tvm_tirx.encode_tiled", operands.box
    fixed = attrs.cu_dtype, attrs.rank, *_options(attrs)
    tensor = operands.address, *operands.dims, *operands.strides, *operands.element_strides
    return call_packed(encoder, operands.name, operands.tensor_map, *fixed, *tensor, *copied)


def _simulator_encoding(attrs: TensorMapAttrs, operands: TensorMapOperands) -> Call:
    if isinstance(attrs, TensorMapEncodeIm2ColAttr):
        raise NotImplementedError(
            f"the simulator cannot encode the im2col map {operands.name!r} in host code; "
            "make it a parameter and bind it with numsim.TensorMap"
        )
    head = operands.tensor_map, str(attrs.descriptor_dtype), attrs.rank, operands.address
    sizes = *operands.dims, *operands.strides, *operands.box, *operands.element_strides
    forced = () if attrs.force_cu_dtype == -1 else (attrs.force_cu_dtype,)
    return call_packed("runtime.cuTensorMapEncodeTiled", *head, *sizes, *_options(attrs), *forced)
