"""How a target's tensor cores carry out a problem's contractions, given their formats."""

from dataclasses import dataclass, replace
from functools import cache
from math import gcd
from typing import Self

import tvm_ffi
from tvm import ir

from ..backend.cuda import hardware
from ..backend.cuda.instruction import check_mma
from ..backend.cuda.warps import has_tensor_memory
from ..errors import DescriptorError, Unsupported
from ..problem import Contraction, Problem, Scale
from ..tile_ir.tensors import FP4
from .weights import weight_of

LINE_BYTES = 128  # of L2
ALLOW_TF32 = "tvm_tirx.allow_tf32"
ROUNDS_TO_TF32 = (
    "tensor cores would round its float32 operands to tf32; to allow that, set the "
    f'function attribute "{ALLOW_TF32}"'
)

# Hopper's fp8 MMA keeps about 14 bits of a sum, so cuBLAS moves it to fp32 this often.
_FP8_PROMOTION_DEPTH = 128
_SWIZZLE_BITS = 1024
E8M0, E4M3 = "float8_e8m0fnu", "float8_e4m3fn"


@dataclass(frozen=True)
class MmaScheme:
    """With the defaults, the MMA sums all of K by itself.

    Attributes:
        sum_dtype: What the MMA sums in.
        promotion_depth: If not 0, partial sums go to registers, where any block scales are
            applied. They span no more of K than this.
        scale_dtype, scale_block: If set, the MMA itself applies a scale to each block of K.
        sparse_side: The operand that is 2:4 sparse, if any.
        decoded_side: The operand that a prologue computes, if any.
    """

    sum_dtype: str = "float32"
    promotion_depth: int = 0
    scale_dtype: str = ""
    scale_block: int = 0
    sparse_side: str = ""
    decoded_side: str = ""

    def parts(self, tile_k: int) -> int:
        """The partial sums of one stage."""
        return max(1, tile_k // self.promotion_depth) if self.promotion_depth else 1

    def swapped(self) -> Self:
        other = {"a": "b", "b": "a", "": ""}
        return replace(
            self, sparse_side=other[self.sparse_side], decoded_side=other[self.decoded_side]
        )


def shared_bits(dtype: str, other: str, scaled: bool) -> int:
    """An operand's width in shared memory: a byte at least, but for scaled fp4 times fp4."""
    return 4 if scaled and dtype == other == FP4 else max(8, tvm_ffi.dtype(dtype).bits)


def method_for(problem: Problem, arch: str) -> MmaScheme:
    methods = {_method(c, arch) for c in problem.contractions}
    dtypes = {_dtypes(c) for c in problem.contractions}
    method = methods.pop()
    if methods or len({tvm_ffi.dtype(dtype).bits for dtype, _ in dtypes}) > 1:
        raise Unsupported("its contractions are in different formats")
    if len(problem.contractions) > 1 and (method.scale_dtype or method.sparse_side):
        raise Unsupported("it has several contractions in a sparse or microscaled format")
    if any("float32" in pair for pair in dtypes) and not problem.func.attrs.get(ALLOW_TF32):
        raise Unsupported(ROUNDS_TO_TF32)
    return method


def _dtypes(contraction: Contraction) -> tuple[str, str]:
    """As the MMA sees them."""
    a, b = str(contraction.a.buffer.dtype), str(contraction.b.buffer.dtype)
    if contraction.prologue is None:
        return a, b
    return (b, b) if contraction.prologue.side == "a" else (a, a)


def _method(contraction: Contraction, arch: str) -> MmaScheme:
    a, b = _dtypes(contraction)
    bits = max(tvm_ffi.dtype(a).bits, tvm_ffi.dtype(b).bits)
    scales = [scale for scale in (contraction.a_scale, contraction.b_scale) if scale]
    plain = MmaScheme("int32" if "int" in a else "float32")
    if contraction.prologue:
        weight_of(contraction.prologue, a)
        plain = replace(plain, decoded_side=contraction.prologue.side)
    if contraction.sparsity:
        if scales or bits != 16:
            raise Unsupported("only unscaled float16 and bfloat16 are accelerated when sparse")
        return replace(plain, sparse_side=contraction.sparsity.side)
    narrow_floats = bits <= 8 and "float" in a
    if narrow_floats and has_tensor_memory(arch) and (native := _microscaled(scales, a, b)):
        return native
    depth = gcd(*(scale.block for scale in scales))
    span = _SWIZZLE_BITS // max(bits, 8)
    if depth % span:
        raise Unsupported(
            f"{arch} has no MMA that scales {a} by {scales[0].value.ty} every {depth} values, "
            f"and scaling in registers needs a multiple of {span}"
        )
    if narrow_floats and not has_tensor_memory(arch):
        depth = _FP8_PROMOTION_DEPTH
    return replace(plain, promotion_depth=depth)


def _microscaled(scales: list[Scale], a: str, b: str) -> MmaScheme | None:
    if not all(isinstance(scale.value, ir.TensorLoad) for scale in scales):
        return None
    dtypes = {str(scale.value.ty) for scale in scales}
    return microscaled(dtypes, gcd(*(scale.block for scale in scales)), a, b)


def microscaled(dtypes: set[str], block: int, a: str, b: str) -> MmaScheme | None:
    """How Blackwell's MMA applies scales of `dtypes` to every `block` values, if it can."""
    if dtypes == {E8M0} and block % 32 == 0:
        return MmaScheme(scale_dtype=E8M0, scale_block=32)
    if dtypes in ({E8M0}, {E4M3}) and block % 16 == 0 and a == b == FP4:
        return MmaScheme(scale_dtype=min(dtypes), scale_block=16)
    return None


@dataclass(frozen=True)
class Matrix:
    """An operand or an output.

    Attributes:
        bits: The width of a value in shared memory.
        transposed: An operand's K, or an output's N, is not the contiguous axis.
        alignment_bytes: Each row starts on a multiple of this, which matters up to a line of L2.
        scale_rows: How many rows share a block scale, if there are any.
        reuse: How many times an element counts in the matrix, as one of overlapping windows does.
        groups: For one that a prologue computes, the steps of K that share each scale or offset.
        addressable: Its static sizes and strides do not rule out TMA.
    """

    dtype: str
    bits: int
    transposed: bool
    alignment_bytes: int = LINE_BYTES
    scale_rows: int = 0
    reuse: float = 1
    groups: tuple[int, ...] = ()
    addressable: bool = True


@cache
def mma_verdict(
    arch: str, method: MmaScheme, a: Matrix, b: Matrix, columns: int, ctas: int
) -> tuple[int, str | None]:
    """The depth of this MMA, and why the hardware refuses it if it does."""
    dtypes, majors = (method.sum_dtype, a.dtype, b.dtype), (a.transposed, b.transposed)
    sparse, scale_dtype = bool(method.sparse_side), method.scale_dtype or None
    try:
        depth = hardware.mma_depth(arch, a.dtype, b.dtype, sparse=sparse, scale_dtype=scale_dtype)
        check_mma(arch, dtypes, majors, columns, ctas, sparse, scale_dtype)
    except DescriptorError as error:
        return 1, str(error)
    return depth, None
