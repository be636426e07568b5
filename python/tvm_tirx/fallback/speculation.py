"""Makes an expression safe to compute outside the loops and guards that it was written in.

    Y[L[i] % n]     ->     Y[0 if n == 0 else (L[i] if i < len(L) else 0) % n]

We move bounds outwards to count a kernel's blocks, shapes to allocate up front, and the indices of
a total to update it once. Where the program would never have reached them, a load may leave its
tensor, and a division by zero traps on the host and lets NVVM drop the checks around it.
"""

from collections.abc import Iterable

import tvm_ffi
from tvm import tirx
from tvm.ir import Expr, TensorLoad
from tvm.tirx import For, Stmt

from ..arithmetic.sealed import DIVISIONS
from ..ir import collect, dtype_of, proves
from ..tile_ir.copies import is_inside


def speculated(values: Iterable[Expr]) -> list[Expr]:
    """The values, with zero for each load outside its tensor and each division by zero."""
    edits = [(TensorLoad, _load), (DIVISIONS, _division)]
    return [tvm_ffi.structural_map(value, edits) for value in values]


def with_movable_bounds(body: Stmt) -> Stmt:
    """Makes plain loops safe to move outwards. Those whose bounds are loaded never move."""

    def movable(loop: For) -> For:
        if collect(loop.extent, TensorLoad):
            return loop
        [extent] = speculated([loop.extent])
        return For(loop.loop_var, loop.min, extent, loop.kind, loop.body)

    return tvm_ffi.structural_map(body, (For, movable))


def _load(load: TensorLoad) -> Expr:
    inside = is_inside(load.source, load.indices)
    return tirx.if_then_else(inside, load, tirx.const(0, dtype_of(load)))


def _division(division: tirx.FloorDiv) -> Expr:
    dtype, divisor = dtype_of(division), division.b
    if "int" not in dtype or proves(divisor != 0):
        return division
    zero = tirx.const(0, dtype)
    return tirx.if_then_else(tirx.EQ(divisor, zero), zero, division)
