"""Prove that each maximum covers an aligned block of one axis, as a quantiser's does.

Such a maximum is then a value at each point of the space, and so is an output with one element for
each block.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tvm.ir import Var

from ..errors import Unsupported
from .divisions import simplified
from .index import Index, Loop
from .memory import Write
from .space import BlockRuns, Space, pairings, space_of
from .value import WIDE_FLOATS, Apply, BlockMaximum, Integer, Maximum, Scalar, Sum, Value


def space_with_maxima(writes: Sequence[Write]) -> Space:
    maxima = [maximum for write in writes for maximum in write.value.find(Maximum)]
    if not maxima:
        return space_of(writes)
    size = _block_size(maxima)
    whole = [write for write in writes if not _is_by_block(write)]
    if not whole:
        raise Unsupported("every output is a maximum, and none has an element for each sum")
    space, others = space_of(whole), [space_of([w]) for w in writes if w not in whole]
    for axis in reversed(space.loops):
        blocks = BlockRuns(axis, Loop(axis.name, axis.extent // size), size)
        if axis.extent % size == 0 and (joined := _joined(space, others, blocks)):
            return joined
    raise Unsupported(
        f"the maxima, or the outputs made of them alone, do not follow whole, aligned blocks of "
        f"{size} along one axis of {whole[0].tensor}"
    )


def _block_size(maxima: list[Maximum]) -> int:
    for maximum in maxima:
        if maximum.term.find(Maximum) or len(maximum.over) > 1:
            raise Unsupported("a maximum runs along several loops, or depends on another")
        if not maximum.term.find(Sum):
            raise Unsupported("a maximum is taken of something other than the sums")
    size, *others = {maximum.over[0].extent.constant for maximum in maxima}
    if others or not size or size < 0:
        raise Unsupported("the maxima do not all cover blocks of one constant length")
    return size


def _is_by_block(write: Write) -> bool:
    """Whether the output uses sums only through maxima, and so has one element a block."""
    kinds = set(map(type, write.value.down_to(Maximum)))
    return Maximum in kinds and Sum not in kinds


def _joined(space: Space, others: list[Space], blocks: BlockRuns) -> Space | None:
    """Add the per-block outputs to the space, or return None if they do not fit these blocks."""
    joined = _lifted(space, blocks)
    for other in others:
        if joined is None:
            break
        outputs = joined.outputs
        options = (replace(joined, outputs=outputs + x.outputs) for x in _on(other, space, blocks))
        joined = min(options, key=lambda option: len(option.sums()), default=None)
    return joined


def _on(other: Space, space: Space, blocks: BlockRuns) -> Iterator[Space]:
    """Yield each way to express a per-block output in the loops of `space`."""
    partners = [blocks.index if loop is blocks.axis else loop for loop in space.loops]
    for pairing in pairings(other.loops, [loop for loop in partners if loop.extent != 1]):
        ((target, value),) = other.change(pairing, []).outputs
        value = value.substitute({blocks.index: blocks.number})
        if lifted := _lifted(Space(space.loops, ((target, value),)), blocks):
            yield lifted


def _lifted(space: Space, blocks: BlockRuns) -> Space | None:
    """Replace each `Maximum` with a `BlockMaximum`, or return None if one is not over a block.

    The term at the point itself is guessed, and checked by substituting the block back in.
    """
    axis, first = blocks.axis, blocks.number * blocks.size

    def lift(node: Value) -> Value:
        if not isinstance(node, Maximum):
            return node
        (step,) = node.over
        term = node.term.substitute({step: Index.of(axis) - first}).map_indices(simplified)
        is_aligned = term.substitute({axis: first + step}).map_indices(simplified) is node.term
        return BlockMaximum(node.dtype, (), term) if is_aligned else node

    outputs = tuple((to, x.map_indices(simplified).rewrite(lift)) for to, x in space.outputs)
    if any(value.find(Maximum) for _, value in outputs):
        return None
    return Space(space.loops, outputs, blocks)


def steps_to_maxima(values: list[Value]) -> list[Value]:
    """The values that become epilogue steps: shared terms, the maxima, and their scales."""
    graph = dict.fromkeys(node for value in values for node in value.nodes())
    maxima = [node for node in graph if isinstance(node, BlockMaximum)]
    within = {x for maximum in maxima for x in maximum.term.find(Apply)}
    outside = (node for node in graph if isinstance(node, Apply) and node not in within)
    used = {*values, *(child for node in outside for child in node.children)}
    shared = [x for x in graph if x in within & used and x.dtype in WIDE_FLOATS]
    return [*shared, *maxima, *_scales(values)]


def _scales(values: list[Value]) -> list[Value]:
    """The largest float subexpressions that depend only on maxima and constants."""

    def is_scale(node: Value) -> bool:
        graph = node.down_to(BlockMaximum)
        leaves = [x for x in graph if not (isinstance(x, Apply) or _is_constant(x))]
        from_maxima = bool(leaves) and all(isinstance(x, BlockMaximum) for x in leaves)
        return from_maxima and node.dtype in WIDE_FLOATS

    found = (x for root in values for x in root.nodes(lambda x: () if is_scale(x) else x.children))
    return [x for x in dict.fromkeys(found) if isinstance(x, Apply) and is_scale(x)]


def _is_constant(node: Value) -> bool:
    if isinstance(node, Integer):
        return not node.loops
    return isinstance(node, Scalar) and not isinstance(node.expr, Var)
