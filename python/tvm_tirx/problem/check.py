"""Checks that the outputs can be computed tile by tile, in any order."""

from collections.abc import Sequence, Set

from ..errors import Unsupported
from .codes import codes_in
from .memory import Write
from .product import factorise
from .space import Space, affine
from .sparsity import byte_of
from .tensor import SymbolicTensor, overlaps
from .value import (
    IF_THEN_ELSE,
    SUM_DTYPES,
    WIDE_FLOATS,
    Apply,
    Element,
    Gather,
    Maximum,
    Minimum,
    Reduction,
    Sum,
    Unknown,
    Value,
)


def check_closed_forms(writes: Sequence[Write]) -> None:
    if unknowns := [node for write in writes for node in write.value.find(Unknown)]:
        raise Unsupported(unknowns[0].reason)
    for write in writes:
        if not write.value.loops.union(*(x.loops for x in write.indices)) <= write.finished:
            raise Unsupported("a variable is used outside the loop that defines it")


def check_writes(
    writes: Sequence[Write], needs_a_sum: bool, guarded: Set[SymbolicTensor] = frozenset()
) -> None:
    """Check that every output has one closed form, whose accesses are all in bounds."""
    check_closed_forms(writes)
    if needs_a_sum and not any(write.value.find(Sum) for write in writes):
        raise Unsupported("the function's outputs contain no sum of products")
    for write in writes:
        if sum(other.tensor is write.tensor for other in writes) > 1:
            raise Unsupported(f"different parts of {write.tensor} are written in different ways")
        if write.tensor.is_left_by(write.indices):
            raise Unsupported(f"{write.tensor} is written out of bounds")
        _check_kinds(write.value)
        _check_loads(write.value, guarded)
        _check_empty_sums(write)


def check_independence(space: Space) -> None:
    """Check that no point of the space reads or writes what another point writes."""
    targets = {target.tensor: target for target, _ in space.outputs}
    for target in targets.values():
        strides = affine(target)[1]
        in_one_block = space.blocks and space.blocks.index.extent == 1 and space.is_by_block(target)
        if len(strides) + bool(in_one_block) < len(space.loops) or overlaps(strides):
            raise Unsupported(f"the strides of {target.tensor} do not keep its elements apart")
    for node in space.nodes():
        if not (isinstance(node, Element) and node.tensor in targets):
            continue
        if space.is_by_block(targets[node.tensor]):
            raise Unsupported(f"{node.tensor} has an element for each block, and is also read")
        if (node.address - targets[node.tensor].address).without_remainders() != 0:
            raise Unsupported(f"{node.tensor} is read at another element than is being written")


def check_operands(space: Space) -> None:
    """Check that the function writes nothing that a contraction reads."""
    written = {target.tensor.buffer for target, _ in space.outputs}
    products = list(map(factorise, space.sums()))
    factors = [x for p in products for x in (*p.operands, *p.block_scales, p.decoded) if x]
    starts = space.accesses()[len(space.outputs) :]
    for load in (*starts, *(node for factor in factors for node in factor.nodes())):
        if isinstance(load, Element | Gather) and load.tensor.buffer in written:
            raise Unsupported(f"{load.tensor} is both an output and an operand of a contraction")


def _check_kinds(value: Value) -> None:
    if gathers := value.find(Gather) and [
        x for x in value.nodes(_undecoded) if isinstance(x, Gather)
    ]:
        raise Unsupported(f"an index of {gathers[0].tensor} depends on data")
    for node in value.nodes():
        if isinstance(node, Sum) and node.dtype not in SUM_DTYPES.values():
            raise Unsupported(f"a sum is carried in {node.dtype}, not float32 or int32")
        if isinstance(node, Minimum | Maximum) and (
            isinstance(node, Minimum) or node.dtype not in WIDE_FLOATS
        ):
            raise Unsupported("it reduces, but not by a plain sum or a maximum of floats")


def _undecoded(node: Value) -> tuple[Value, ...]:
    """Its children, less a weight that a prologue computes, which may look its parts up."""
    if not (isinstance(node, Sum) and codes_in(node)):
        return node.children
    product = factorise(node)
    return *product.scales, *product.block_scales


def _check_loads(value: Value, guarded: Set[SymbolicTensor]) -> None:
    loads = (x for x in value.nodes(_always_evaluated) if isinstance(x, Element))
    unconditional = {load for load in loads if load.tensor not in guarded}
    for gather in value.find(Gather):
        if not gather.tensor.is_parameter:
            raise Unsupported(f"an index of {gather.tensor} depends on data")
    for node in value.find(Element):
        for load in (node, *map(byte_of, node.bit_pairs)):
            if not load.tensor.is_parameter:
                raise Unsupported(f"the temporary {load.tensor} is read before it is written")
            # The kernel may load it whether or not the condition holds.
            if node not in unconditional and not load.tensor.contains(load.indices):
                raise Unsupported(f"only a condition keeps an access to {load.tensor} in bounds")
            if load.tensor.is_left_by(load.indices):
                raise Unsupported(f"{load.tensor} is read out of bounds")


def _check_empty_sums(write: Write) -> None:
    """Check that the output and the scales exist even if a sum is empty, since we reach them."""
    spatial = [loop.extent for loop in write.finished]
    for total in write.value.find(Reduction):
        lengths = [
            x.extent for x in total.over if not x.extent.constant and x.extent not in spatial
        ]
        scales = [x for x in total.term.find(Element) if x.loops.isdisjoint(total.over)]
        accesses: list[Write | Element] = [write, *scales]
        for access in accesses:
            axes = zip(access.indices, access.tensor.shape, strict=True)
            if any(size in lengths and not index.loops for index, size in axes):
                raise Unsupported(f"{access.tensor} has no element if the sum has no term")


def _always_evaluated(node: Value) -> tuple[Value, ...]:
    is_lazy = isinstance(node, Apply) and node.operator == IF_THEN_ELSE
    return node.children[:1] if is_lazy else node.children
