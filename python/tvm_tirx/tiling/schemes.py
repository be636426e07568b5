"""The one MMA scheme that serves all of a problem's contractions, or why there is none."""

from dataclasses import replace
from math import gcd

import tvm_ffi
from tvm import ir

from ..backend.cuda.hardware import SWIZZLE_BYTES, TMA
from ..errors import Unsupported
from ..problem import Contraction, Problem
from ..tile_ir.mma import ALLOW_TF32, IN_PARTS, MmaScheme, mma_scheme
from .weights import weight_of


def scheme_of(problem: Problem, arch: str) -> MmaScheme:
    kinds = {(_scheme(c, arch), c.prologue and c.prologue.side) for c in problem.contractions}
    dtypes = {operand_dtypes(c) for c in problem.contractions}
    scheme, _ = kinds.pop()
    if kinds or len({tvm_ffi.dtype(dtype).bits for dtype, _ in dtypes}) > 1:
        raise Unsupported("its contractions are in different formats")
    if len(problem.contractions) > 1 and (scheme.scale_dtype or scheme.sparse):
        raise Unsupported("it has several contractions in a sparse or microscaled format")
    if any("float32" in pair for pair in dtypes) and not problem.func.attrs.get(ALLOW_TF32):
        if dtypes != {("float32", "float32")} or scheme != MmaScheme():
            raise Unsupported("only a plain product of two float32 operands can keep its precision")
        return IN_PARTS
    return scheme


def operand_dtypes(contraction: Contraction) -> tuple[str, str]:
    """The dtypes that the MMA sees. An operand that a prologue computes takes the other's."""
    a, b = str(contraction.a.buffer.dtype), str(contraction.b.buffer.dtype)
    if contraction.prologue is None:
        return a, b
    return (b, b) if contraction.prologue.side == "a" else (a, a)


def _scheme(contraction: Contraction, arch: str) -> MmaScheme:
    a, b = operand_dtypes(contraction)
    bits = max(tvm_ffi.dtype(a).bits, tvm_ffi.dtype(b).bits, 8)
    scales = [scale for scale in (contraction.a_scale, contraction.b_scale) if scale]
    block, span = gcd(*(scale.block for scale in scales)), 8 * SWIZZLE_BYTES[-1] // bits
    dtypes = {str(x.value.ty) if isinstance(x.value, ir.TensorLoad) else "float32" for x in scales}
    scheme = mma_scheme(arch, a, b, dtypes, block)
    if contraction.prologue:
        weight_of(contraction.prologue, a)
        # Each partial sum has a tile of codes, of whole periods and whole rows of TMA's.
        stored = getattr(contraction, contraction.prologue.side).buffer.dtype.bits
        row = 8 * TMA.alignment_bytes * contraction.prologue.packing // stored
        span = max(span // 2, row, int(contraction.prologue.place.extent))
    if contraction.sparsity and (scales or bits != 16):
        raise Unsupported("only unscaled float16 and bfloat16 are accelerated when sparse")
    if block % span and not scheme.scale_dtype:
        raise Unsupported(
            f"{arch} has no MMA that scales {a} by {scales[0].value.ty} every {block} values, "
            f"and scaling in registers needs a multiple of {span}"
        )
    return replace(scheme, sparse=bool(contraction.sparsity))
