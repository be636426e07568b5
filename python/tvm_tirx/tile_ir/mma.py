"""How a target's tensor cores carry out a dot, given its formats."""

from dataclasses import dataclass
from functools import cache
from math import gcd

import tvm_ffi

from ..backend.cuda import hardware
from ..backend.cuda.instruction import check_mma
from ..backend.cuda.warps import has_tensor_memory
from ..errors import DescriptorError
from .float32 import PART_DTYPE, PARTIAL_DEPTH
from .tensors import FP4

E8M0, E4M3 = "float8_e8m0fnu", "float8_e4m3fn"
ALLOW_TF32 = "tvm_tirx.allow_tf32"
# Hopper's fp8 MMA keeps about 14 bits of a sum (DeepSeek-V3's report, "Increasing Accumulation
# Precision"), so it sums no more of K than this.
_FP8_PROMOTION_DEPTH = 128


@dataclass(frozen=True)
class MmaScheme:
    """With the defaults, the MMA sums all of K by itself.

    Attributes:
        sum_dtype: What the MMA sums in.
        promotion_depth: If not 0, threads scale partial sums and add them to a total in registers.
            Each spans no more of K than this.
        scale_dtype, scale_block: If set, the MMA itself applies a scale to each block of K.
        sparse: A is 2:4 sparse.
        in_parts: The operands are float32, and the MMA takes their bfloat16 parts.
    """

    sum_dtype: str = "float32"
    promotion_depth: int = 0
    scale_dtype: str = ""
    scale_block: int = 0
    sparse: bool = False
    in_parts: bool = False

    def parts(self, depth: int) -> int:
        """The partial sums that so much of K takes."""
        return max(1, depth // self.promotion_depth) if self.promotion_depth else 1


IN_PARTS = MmaScheme(promotion_depth=PARTIAL_DEPTH, in_parts=True)


def mma_scheme(arch: str, a: str, b: str, scale_dtypes: set[str], block: int) -> MmaScheme:
    """The scheme for operands of these dtypes, with any scales for each `block` steps of K."""
    narrow = "float" in a and max(tvm_ffi.dtype(a).bits, tvm_ffi.dtype(b).bits) <= 8
    if narrow and has_tensor_memory(arch):
        if scale_dtypes == {E8M0} and block % 32 == 0:
            return MmaScheme(scale_dtype=E8M0, scale_block=32)
        if scale_dtypes in ({E8M0}, {E4M3}) and block % 16 == 0 and a == b == FP4:
            return MmaScheme(scale_dtype=min(scale_dtypes), scale_block=16)
    depth = block if scale_dtypes else 0
    if "float8" in a and "float8" in b and not has_tensor_memory(arch):
        depth = gcd(depth, _FP8_PROMOTION_DEPTH)
    return MmaScheme("int32" if "int" in a else "float32", depth)


def shared_bits(dtype: str, other: str, scaled: bool) -> int:
    """An operand's width in shared memory: a byte at least, but for scaled fp4 times fp4."""
    return 4 if scaled and dtype == other == FP4 else max(8, tvm_ffi.dtype(dtype).bits)


@cache
def mma_verdict(
    arch: str,
    scheme: MmaScheme,
    dtypes: tuple[str, str],
    mn_major: tuple[bool, bool],
    columns: int,
    ctas: int = 1,
) -> tuple[int, str | None]:
    """The depth of this MMA, and why the hardware refuses it if it does."""
    sparse, scale_dtype = scheme.sparse, scheme.scale_dtype or None
    if scheme.in_parts:  # Threads read A, whichever way it lies.
        dtypes, mn_major = (PART_DTYPE, PART_DTYPE), (False, mn_major[1])
    try:
        check_mma(arch, (scheme.sum_dtype, *dtypes), mn_major, columns, ctas, sparse, scale_dtype)
        return hardware.mma_depth(arch, *dtypes, sparse=sparse, scale_dtype=scale_dtype), None
    except DescriptorError as error:
        return 1, str(error)
