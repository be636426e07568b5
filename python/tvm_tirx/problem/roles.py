"""Decides which loop is M, N, K or a batch axis, and which operand is `a`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..errors import Unsupported
from .dot import DotProduct, dot_of
from .index import ONE, Index, Loop
from .memory import Write
from .space import Space, Strides, affine, joined, strides_of
from .tensor import magnitude
from .value import Element, Reduction, Sum, Value
from .windows import WindowMatrix


@dataclass(frozen=True, eq=False)
class Roles:
    """The other loops are batch axes. A row kernel has no `dots`, and its `reads` run along `n`."""

    space: Space
    m: Loop
    n: Loop
    dots: dict[Sum, DotProduct]
    reads: Sequence[Element] = ()


def assign_roles(space: Space) -> Roles:
    dots = {total: dot_of(total) for total in space.sums()}
    loops = _innermost_first(space)
    n = _first([x for x in loops if all(_has(d.a, x) != _has(d.b, x) for d in dots.values())])
    if space.blocks and space.blocks.axis is not n:
        raise Unsupported("a maximum runs along another axis than the output's contiguous one")
    dots = {total: replace(d, a=d.b, b=d.a) if _has(d.a, n) else d for total, d in dots.items()}
    m = _first([x for x in loops if all(_has(d.a, x) > _has(d.b, x) for d in dots.values())])
    if space.loops and m not in space.loops and n not in space.loops:
        raise Unsupported("each sum is of two vectors of its own, so there is no matrix product")
    for dot in dots.values():
        _check_positions(dot, m, n)
        _check_pixels(dot.a, m, dot.k)
        _check_pixels(dot.b, n, dot.k)
    return Roles(space, m, n, dots)


def row_kernel_of(writes: Sequence[Write]) -> Roles:
    """Prove that a function with no contraction is elementwise, but for reductions of rows."""
    if not writes:
        raise Unsupported("the function writes nothing")
    space = joined(writes, cost=Space.nodes)
    n = _first(_innermost_first(space))
    others = [loop for loop in space.loops if loop is not n]

    def along_n(node: Value) -> Value:
        if not isinstance(node, Reduction):
            return node
        if [loop.extent for loop in node.over] != [n.extent] or not node.loops <= set(others):
            raise Unsupported("a reduction does not cover just one whole row of the output")
        return type(node)(node.dtype, (n,), node.term.substitute({node.over[0]: Index.of(n)}))

    outputs = tuple((target, value.rewrite(along_n)) for target, value in space.outputs)
    space = Space(space.loops, outputs).fused(_walks, apart=n)
    # Rows lie along the axis on which a transposed input is contiguous, if there is one.
    rows = [loop for loop in reversed(space.loops) if loop is not n]
    m = _first([x for x in rows if any(s.get(x) == 1 and n in s for s in _walks(space))] or rows)
    loads = (x for x in space.nodes() if isinstance(x, Element))
    reads = [x for x in loads if (form := x.address.affine()) and n in form[1]]
    return Roles(space, m, n, {}, reads)


def _walks(space: Space) -> list[Strides]:
    """The strides of each output and each affine load."""
    accesses = *(target for target, _ in space.outputs), *space.nodes()
    return strides_of(x.address for x in accesses if isinstance(x, Element))


def _innermost_first(space: Space) -> list[Loop]:
    strides = affine(space.outputs[0][0])[1]
    return sorted(reversed(space.loops), key=lambda loop: magnitude(strides[loop]))


def _check_positions(dot: DotProduct, m: Loop, n: Loop) -> None:
    if dot.positions and _has(dot.positions.load, n if dot.a is dot.positions.sparse else m):
        tensor = dot.positions.load.tensor
        raise Unsupported(f"the positions in {tensor} vary with the rows of the dense operand")


def _check_pixels(operand: Element, rows: Loop, k: Loop) -> None:
    matrix, stride = operand.tensor, affine(operand)[1].get(rows)
    if not isinstance(matrix, WindowMatrix):
        return
    if matrix.is_summed:
        in_order = affine(operand)[1].get(k) == matrix.shape[1]
        if operand.indices[1].without_remainders() != Index.of(rows) or not in_order:
            raise Unsupported(
                f"the output does not have the taps and then the channels of {matrix}"
            )
    elif stride not in (None, matrix.shape[1]):
        raise Unsupported(f"the output's pixels do not lie in the order of those of {matrix}")


def _has(operand: Element, loop: Loop) -> bool:
    return loop in affine(operand)[1]


def _first(loops: Sequence[Loop]) -> Loop:
    return loops[0] if loops else Loop("unit", ONE)
