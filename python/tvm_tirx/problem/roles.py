"""Which loop is M, N, K or a batch axis, and which operand is `a`."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm_tirx.errors import Unsupported
from tvm_tirx.problem.index import ONE, Loop
from tvm_tirx.problem.product import factorise
from tvm_tirx.problem.space import Space, affine, contiguous_pair, fusion, moved
from tvm_tirx.problem.tensor import magnitude, overlaps
from tvm_tirx.problem.value import Load, Sum


@dataclass(frozen=True, eq=False)
class Dot:
    """A sum of `a * b` along a single loop."""

    a: Load
    b: Load
    k: Loop


@dataclass(frozen=True, eq=False)
class Roles:
    batch: tuple[Loop, ...]
    m: Loop
    n: Loop
    dots: dict[Sum, Dot]


def assign_roles(space: Space) -> Roles:
    dots = {total: _dot(total) for total in space.sums()}
    strides = affine(space.outputs[0][0])[1]
    innermost_first = sorted(reversed(space.loops), key=lambda loop: magnitude(strides[loop]))
    n = _first_or_unit(
        [x for x in innermost_first if all(_has(d.a, x) != _has(d.b, x) for d in dots.values())]
    )
    dots = {total: Dot(d.b, d.a, d.k) if _has(d.a, n) else d for total, d in dots.items()}
    m = _first_or_unit(
        [x for x in innermost_first if all(_has(d.a, x) > _has(d.b, x) for d in dots.values())]
    )
    return Roles(tuple(loop for loop in space.loops if loop not in (m, n)), m, n, dots)


def _has(operand: Load, loop: Loop) -> bool:
    return loop in affine(operand)[1]


def _first_or_unit(loops: Sequence[Loop]) -> Loop:
    return loops[0] if loops else Loop("unit", ONE)


def _dot(total: Sum) -> Dot:
    a, b = factorise(total).operands
    loops = list(total.over)
    while pair := contiguous_pair(loops, [affine(a)[1], affine(b)[1]]):
        fused, values = fusion(*pair)
        a, b = moved(a, values), moved(b, values)
        loops = [fused, *(loop for loop in loops if loop not in pair)]
    for operand in (a, b):
        if overlaps(affine(operand)[1]):
            raise Unsupported(
                f"{operand.tensor} is read in overlapping windows, as in a convolution"
            )
    if len(loops) > 1:
        raise Unsupported(f"the summed axes of {a.tensor} and {b.tensor} do not merge into one")
    return Dot(a, b, loops[0])
