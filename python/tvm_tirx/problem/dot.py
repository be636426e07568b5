"""Matches a sum to a product of two strided operands along a single loop."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from ..errors import Unsupported
from .codes import Codes, codes_along, packed_rows
from .divisions import ceildiv
from .index import Index, Loop
from .product import Product, factorise
from .space import affine, contiguous_pair, fusion
from .sparsity import Positions, undo_gather
from .tensor import overlaps
from .value import Element, Sum, Value
from .windows import TapMatrix, WindowMatrix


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
    if product.decoded and product.codes:
        codes = codes_along(k, product.decoded, product.codes, b)
        _check_no_windows([codes.stored], packed_rows(product.codes, a, (k,)))
        if (scaled := _with_exact_scale(codes.value, product.block_scales, a.dtype)) is not None:
            codes, product = replace(codes, value=scaled), replace(product, block_scales=())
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


def _with_exact_scale(codes: Value, scales: Sequence[Value], dtype: str) -> Value | None:
    """fp4 times its block scale, if `dtype` holds every such product."""
    exact = {"float8_e4m3fn", *["float8_e8m0fnu"] * (dtype == "bfloat16")}
    if codes.dtype != "float4_e2m1fn" or len(scales) != 1 or scales[0].dtype not in exact:
        return None
    is_own = scales[0].loops <= codes.loops
    return codes.cast(dtype).apply(tirx.Mul, scales[0].cast(dtype)) if is_own else None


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
        codes = product.codes and product.codes.substitute(values)
        return _with_one_loop(Product(over, operands, product.scales, block_scales, decoded, codes))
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


def _check_no_windows(operands: Sequence[Element], packings: Mapping[Loop, int] = {}) -> None:
    """A loop of packed rows takes fewer steps, as it counts their integers."""
    fewer = {x: Index.of(Loop(x.name, ceildiv(x.extent, count))) for x, count in packings.items()}
    for operand in operands:
        strides = affine(operand.substitute(fewer))[1]
        if overlaps(strides) and not isinstance(operand.tensor, TapMatrix):
            raise Unsupported(
                f"{operand.tensor} is read in overlapping windows, but not as an image is in a "
                "convolution"
            )
