"""The descriptor attrs, and the IR operations that carry them on `Call.attrs`.

The attrs are defined in Rust, which also gives them their keywords and defaults.
"""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import tvm_ffi
from tvm.ir import Attrs, Call, Expr, Op, StringImm, register_op_attr
from tvm.tirx import IntImm, const
from tvm.tirx.expr import CallEffectKind

from tvm_tirx.backend.cuda import native
from tvm_tirx.errors import DescriptorError

native.register_compiler()

# `None` stands for a size that only a launch can tell.
type Sizes = Sequence[int | None]
type Operand = Expr | int


class _InstructionMethods:
    __slots__ = ()

    def __post_init__(self) -> None:
        self.encode()

    @property
    def kind(self) -> str:
        """The instruction's `.kind`, such as `"f16"` or `"mxf4nvf4"`."""
        return str(native.call("instr_kind", self))

    def encode(self, sfa_id: int = 0, sfb_id: int = 0, sparsity_selector: int = 0) -> int:
        """The 32-bit instruction descriptor."""
        return native.call("instr_encode", self, sfa_id, sfb_id, sparsity_selector)

    def check(self, arch: str) -> None:
        """Raises unless `arch` has this instruction."""
        native.call("instr_check", self, arch)


@tvm_ffi.register_object("tirx.cuda.TCGen05InstrDescriptorAttrs")
class TCGen05InstrDescriptorAttrs(_InstructionMethods, Attrs):
    """A `tcgen05.mma` without block scales. `M` is the total over the CTA group.

    Fields: `d_dtype, a_dtype, b_dtype, M, N, K, trans_a, trans_b, n_cta_groups=1, neg_a=False,
    neg_b=False, sat_d=False, is_sparse=False`.
    """


@tvm_ffi.register_object("tirx.cuda.TCGen05InstrDescriptorBlockScaledAttrs")
class TCGen05InstrDescriptorBlockScaledAttrs(_InstructionMethods, Attrs):
    """A `tcgen05.mma` with block scales. `M` is the total over the CTA group.

    Fields: `d_dtype, a_dtype, b_dtype, sfa_dtype, sfb_dtype, M, N, K, trans_a, trans_b,
    n_cta_groups=1, neg_a=False, neg_b=False, is_sparse=False`.
    """


class _TensorMapMethods:
    __slots__ = ()

    def __post_init__(self) -> None:
        native.call("tensor_map_data_type", self)

    @property
    def cu_dtype(self) -> int:
        """The driver's number for the element type."""
        return native.call("tensor_map_data_type", self)

    def check(self, arch: str) -> None:
        """Raises unless `arch` has this element type and swizzle."""
        native.call("tensor_map_check", self, arch)


@tvm_ffi.register_object("tirx.cuda.TensorMapEncodeTiledAttr")
class TensorMapEncodeTiledAttr(_TensorMapMethods, Attrs):
    """The fixed part of a tiled tensor map. The options are the CUDA driver's numbers.

    Fields: `descriptor_dtype, rank, interleave=0, swizzle=0, l2_promotion=0, oob_fill=0,
    force_cu_dtype=-1`.
    """

    def validate(
        self,
        *,
        address: int | None,
        dims: Sizes,
        strides: Sizes,
        box: Sizes,
        element_strides: Sizes,
    ) -> None:
        """Raises unless the map can be encoded. Innermost first, and strides in bytes."""
        native.call("validate_tiled", self, box, address, dims, strides, element_strides)


@tvm_ffi.register_object("tirx.cuda.TensorMapEncodeIm2ColAttr")
class TensorMapEncodeIm2ColAttr(_TensorMapMethods, Attrs):
    """The fixed part of an im2col tensor map. The corners list W first.

    Fields: those of the tiled map, then `lower_corner, upper_corner, channels_per_pixel,
    pixels_per_column`.
    """

    def validate(
        self, *, address: int | None, dims: Sizes, strides: Sizes, element_strides: Sizes
    ) -> None:
        """Raises unless the map can be encoded. Innermost first, and strides in bytes."""
        native.call("validate_im2col", self, address, dims, strides, element_strides)


type InstrAttrs = TCGen05InstrDescriptorAttrs | TCGen05InstrDescriptorBlockScaledAttrs
type TensorMapAttrs = TensorMapEncodeTiledAttr | TensorMapEncodeIm2ColAttr


class DecodedInstruction(NamedTuple):
    attrs: InstrAttrs
    sfa_id: int
    sfb_id: int
    sparsity_selector: int


def decode_instr_descriptor(word: int, kind: str, n_cta_groups: int = 1) -> DecodedInstruction:
    """Reads a descriptor back. The kind and the CTA group are instruction text, not in the word."""
    return DecodedInstruction(*native.call("instr_decode", word, kind, n_cta_groups))


def _register_op(name: str, effect: Expr) -> Op:
    register_op_attr(f"tvm_tirx.{name}", "TCallEffectKind", effect.value)
    return Op.get(f"tvm_tirx.{name}")


INSTR_DESCRIPTOR = _register_op("instr_descriptor", CallEffectKind.Pure)
ENCODE_TENSOR_MAP = _register_op("encode_tensor_map", CallEffectKind.Opaque)


def instr_descriptor(
    attrs: InstrAttrs, sfa_id: Operand = 0, sfb_id: Operand = 0, sparsity_selector: Operand = 0
) -> Call:
    """The uint32 descriptor of a `tcgen05.mma`. The selectors may be run-time values."""
    if not isinstance(attrs, _InstructionMethods):
        raise TypeError(f"attrs must describe a tcgen05 instruction, not be {attrs!r}")
    selectors = [_expression(value) for value in (sfa_id, sfb_id, sparsity_selector)]
    return Call(INSTR_DESCRIPTOR, selectors, attrs=attrs, ret_ty="uint32")


def encode_tensor_map(
    attrs: TensorMapAttrs,
    tensor_map: Expr,
    address: Expr,
    dims: Sequence[Operand],
    strides: Sequence[Operand],
    box: Sequence[Operand],
    element_strides: Sequence[Operand],
    name: str = "",
) -> Call:
    """Fills `tensor_map`, a `T.tvm_stack_alloca("tensormap", 1)`, on the host.

    Sizes go innermost first. `strides` are in bytes and start at dimension 1. An im2col map takes
    an empty `box`. `name` is what errors call the tensor.
    """
    if not isinstance(attrs, _TensorMapMethods):
        raise TypeError(f"attrs must describe a tensor map, not be {attrs!r}")
    groups = [[_expression(size) for size in g] for g in (dims, strides, box, element_strides)]
    operands = TensorMapOperands(tensor_map, address, *groups, name=name)
    operands.validate(attrs)
    sizes = [size for group in groups for size in group]
    arguments = [tensor_map, address, *sizes, StringImm(name)]
    return Call(ENCODE_TENSOR_MAP, arguments, attrs=attrs, ret_ty="int32")


class TensorMapOperands(NamedTuple):
    """The arguments of an `encode_tensor_map` call, in their groups."""

    tensor_map: Expr
    address: Expr
    dims: list[Expr]
    strides: list[Expr]
    box: list[Expr]
    element_strides: list[Expr]
    name: str

    @classmethod
    def of(cls, call: Call) -> "TensorMapOperands":
        tensor_map, address, *sizes, name = call.args
        rank = call.attrs.rank
        groups = (
            sizes[:rank],
            sizes[rank : 2 * rank - 1],
            sizes[2 * rank - 1 : -rank],
            sizes[-rank:],
        )
        return cls(tensor_map, address, *groups, name=name.value)

    def validate(self, attrs: TensorMapAttrs) -> None:
        """Checks the sizes that are constants. A launch checks the rest."""
        # An empty tensor is no error: it gets a blank map, which no kernel uses.
        dims = [dim or None for dim in _constants(self.dims)]
        sizes = {"strides": self.strides, "element_strides": self.element_strides}
        if isinstance(attrs, TensorMapEncodeTiledAttr):
            sizes["box"] = self.box
        try:
            if self.box and "box" not in sizes:
                raise DescriptorError(
                    f"box = {self.box}: an im2col map's attrs say what it copies; pass box=()"
                )
            known = {field: _constants(values) for field, values in sizes.items()}
            attrs.validate(address=None, dims=dims, **known)
        except DescriptorError as error:
            prefix = f"tensor {self.name}: " if self.name else ""
            raise DescriptorError(f"{prefix}{error}") from None


def _expression(value: Operand) -> Expr:
    if isinstance(value, Expr):
        return value
    value = operator.index(value)
    return const(value, "int32" if abs(value) < 2**31 else "int64")


def _constants(values: Sequence[Expr]) -> list[int | None]:
    return [int(value.value) if isinstance(value, IntImm) else None for value in values]
