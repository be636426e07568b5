"""Matches a sum to a product of two strided operands along a single loop."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import Unsupported
from .divisions import ceildiv, simplified
from .index import Index, Loop
from .product import Product, factorise, packing_of
from .space import affine, contiguous_pair, fusion
from .sparsity import Positions, undo_gather
from .tensor import overlaps
from .value import Element, Sum, Value
from .windows import TapMatrix, WindowMatrix


@dataclass(frozen=True, eq=False)
class Codes:
    """The stored integers of a quantised operand.

    `value` computes the operand from `load`. Each integer holds `packing` steps of K, and `stored`
    is the same load along the loop `elements`, which visits each integer once.
    """

    value: Value
    load: Element
    packing: int
    stored: Element
    elements: Loop


@dataclass(frozen=True, eq=False)
class DotProduct:
    """The sum over `k` of `a * b * block_scales`. An operand may be sparse or quantised."""

    a: Element
    b: Element
    k: Loop
    block_scales: tuple[Value, ...] = ()
    positions: Positions | None = None
    codes: Codes | None = None


def dot_of(total: Sum) -> DotProduct:
    product = _with_one_loop(factorise(total))
    (a, b), (k,) = product.operands, product.over
    if product.block_scales and _has_windows(product):
        raise Unsupported("a convolution has scales that vary along the sum")
    if product.decoded:
        codes = _codes(product.decoded, b, k)
        if _has_windows(product):
            raise Unsupported("a convolution has weights that are computed from integers")
        return DotProduct(a, codes.stored, k, product.block_scales, codes=codes)
    if not a.bit_pairs and not b.bit_pairs:
        return DotProduct(a, b, k, product.block_scales)
    if product.block_scales:
        raise Unsupported("a 2:4 sparse product has scales that vary along the sum")
    sparse, gathered = (b, a) if a.bit_pairs else (a, b)
    dense, dense_k, positions = undo_gather(sparse, gathered, k)
    _check_no_windows([dense])
    operands = (sparse, dense) if a is sparse else (dense, sparse)
    return DotProduct(*operands, dense_k, positions=positions)


def _codes(value: Value, load: Element, k: Loop) -> Codes:
    packing = int(packing_of(load, (k,)))
    if packing not in (1, 2, 4, 8):
        raise Unsupported(f"each element of {load.tensor} holds {packing} steps of the sum")
    elements = Loop(k.name, ceildiv(k.extent, packing))
    stored = load.substitute({k: Index.of(elements) * packing}).map_indices(simplified)
    _check_no_windows([stored])
    return Codes(value, load, packing, stored, elements)


def _with_one_loop(product: Product) -> Product:
    """Fuse the loops of a sum into one, or raise if its operands' strides do not allow it."""
    a, b = product.operands
    strided = [a] if product.decoded else [x for x in (a, b) if not x.bit_pairs]
    if not strided:
        raise Unsupported(f"the indices of both {a.tensor} and {b.tensor} depend on data")
    if pair := contiguous_pair(product.over, [affine(operand)[1] for operand in strided]):
        fused, values = fusion(*pair)
        over = (fused, *(loop for loop in product.over if loop not in pair))
        block_scales = tuple(scale.substitute(values) for scale in product.block_scales)
        operands = (a.substitute(values), b.substitute(values))
        decoded = product.decoded and product.decoded.substitute(values)
        return _with_one_loop(Product(over, operands, product.scales, block_scales, decoded))
    _check_no_windows(strided)
    if len(product.over) > 1 and _has_windows(product):
        raise Unsupported(
            "the weights of a convolution do not have their taps in the order of the image, and "
            "outside their channels or their filters"
        )
    if len(product.over) > 1:
        raise Unsupported(f"the summed axes of {a.tensor} and {b.tensor} do not merge into one")
    return product


def _has_windows(product: Product) -> bool:
    return any(isinstance(operand.tensor, WindowMatrix) for operand in product.operands)


def _check_no_windows(operands: Sequence[Element]) -> None:
    for operand in operands:
        if overlaps(affine(operand)[1]) and not isinstance(operand.tensor, TapMatrix):
            raise Unsupported(
                f"{operand.tensor} is read in overlapping windows, but not as an image is in a "
                "convolution"
            )
