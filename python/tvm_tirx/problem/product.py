"""Sorts the factors of a sum's term into operands, block scales and constant scales."""

import math
from dataclasses import dataclass

from tvm import DataType, tirx

from ..errors import Unsupported
from .codes import by_integers, codes_in, dense_loads, packed_rows
from .divisions import simplified
from .index import ONE, Loop
from .value import SUM_DTYPES, WIDE_FLOATS, Apply, Element, Maximum, Sum, Value

MAX_FACTORS = 16
MAX_INTEGER_BLOCK = 2**15

Loops = tuple[Loop, ...]

_NESTED = "an operand of a contraction is itself the result of a sum"


@dataclass(frozen=True, eq=False)
class Product:
    """A sum `over` some loops of two operands times other factors.

    The `scales` are constant over the sum. The `block_scales` are not, but must prove to be
    constant over blocks of it. With `decoded`, that factor stands in for the second operand,
    which is the integer that it is computed from. It loads that as `codes`, which differs only if
    the integer holds several rows: the operand's loop over those counts integers.
    """

    over: Loops
    operands: tuple[Element, Element]
    scales: tuple[Value, ...]
    block_scales: tuple[Value, ...]
    decoded: Value | None = None
    codes: Element | None = None


def factorise(total: Sum) -> Product:
    if total.find(Maximum):
        raise Unsupported("a sum depends on a maximum")
    codes = codes_in(total)
    over, factors = _flatten(total, codes)
    scales = [factor for factor in factors if factor.loops.isdisjoint(over)]
    varying = [factor for factor in factors if factor not in scales]
    decoded = [factor for factor in varying if codes in factor.nodes()]
    others = [factor for factor in varying if factor not in decoded]
    operands = [x for x in others if isinstance(x, Element) and _follows_each_step(x, over)]
    block_scales = [factor for factor in others if factor not in operands]
    for factor in block_scales:
        _check_block_scale(factor, over, total.dtype)
    if any(factor.find(Sum) for factor in decoded):
        raise Unsupported(_NESTED)
    operands += [codes] * len(decoded) if codes else []
    if len(operands) != 2 or len(decoded) > 1:
        count = f"a sum needs two factors that vary along it, and has {len(operands)}"
        raise Unsupported(count if over == total.over else _NESTED)
    (a, b), factors_of_sum = operands, (tuple(scales), tuple(block_scales))
    if not decoded:
        return Product(over, (a, b), *factors_of_sum)
    stored = by_integers(b, packed_rows(b, a, over))
    return Product(over, (a, stored), *factors_of_sum, decoded[0], b)


def outside_products(node: Value) -> tuple[Value, ...]:
    """The children of a node that the epilogue computes."""
    return factorise(node).scales if isinstance(node, Sum) else node.children


def is_short(loops: Loops) -> bool:
    """Whether an int32 sum over the loops, of products of 8-bit integers, cannot wrap around."""
    steps = math.prod((loop.extent for loop in loops), start=ONE).constant
    return steps is not None and steps <= MAX_INTEGER_BLOCK


def _flatten(total: Sum, codes: Element | None, outer: Loops = ()) -> tuple[Loops, list[Value]]:
    """The loops and factors of a sum, with any inner sum over a block merged into it."""
    over = (*outer, *total.over)
    factors = _factors(total.term, over, total.dtype, codes)
    varying = [factor for factor in factors if not factor.loops.isdisjoint(over)]
    blocks = {factor: inner for factor in varying if (inner := _as_sum(factor))}
    if not blocks:
        _check_operand_dtypes([x for x in factors if x is not codes], over, total.dtype)
        return over, factors
    if total.dtype != "float32":
        raise Unsupported(_NESTED)
    block, inner = blocks.popitem()
    factors.remove(block)
    over, within = _flatten(inner, codes, over)
    if inner.dtype == "int32":
        _check_integer_block(inner, within, is_scaled=len(varying) > 1)
    return over, [*within, *factors]


def _factors(term: Value, over: Loops, sum_dtype: str, codes: Element | None) -> list[Value]:
    """Split a term at its multiplications and exact casts, as far as it varies along `over`.
    A weight that the source computes from `codes` in 16 bits stays whole, with its roundings.
    """

    def is_weight(x: Value) -> bool:
        return x.dtype in ("float16", "bfloat16") and dense_loads(x, over) == [codes]

    factors: list[Value] = []
    pending = [term]
    while pending:
        if len(factors) + len(pending) > MAX_FACTORS:
            raise Unsupported(f"a product has more than {MAX_FACTORS} factors")
        factor = pending.pop()
        match factor:
            case _ if factor.loops.isdisjoint(over):
                factors.append(factor)
            case Apply(operator=tirx.Mul) if codes and is_weight(factor):
                factors.append(factor)
            case Apply(operator=tirx.Mul) if SUM_DTYPES.get(factor.dtype) == sum_dtype:
                pending += reversed(factor.operands)
            case Apply(operator=tirx.Cast, operands=(x,)) if _is_exact(x.dtype, factor.dtype):
                pending.append(x)
            case _:
                factors.append(factor)
    return factors


def _as_sum(factor: Value) -> Sum | None:
    """Match a factor to a sum, ignoring a rounding that a float32 sum may leave out."""
    match factor:
        case Apply(operator=tirx.Cast, operands=(Sum() as inner,)):
            allowed = WIDE_FLOATS if inner.dtype == "float32" else {"float32"}
            return inner if factor.dtype in allowed else None
    return factor if isinstance(factor, Sum) else None


def _check_integer_block(block: Sum, factors: list[Value], is_scaled: bool) -> None:
    if len(factors) != 2 or not is_scaled:
        raise Unsupported("an int32 sum inside a float32 one must be of two operands, and scaled")
    if not is_short(block.over):
        raise Unsupported(f"the int32 sum of a block may have more than {MAX_INTEGER_BLOCK} terms")


def _follows_each_step(factor: Value, loops: Loops) -> bool:
    """Whether a factor is a load that moves with every loop, and not only with a quotient of it."""
    if not isinstance(factor, Element):
        return False
    atoms = {atom for index in factor.indices for atom in simplified(index).atoms}
    return atoms.issuperset(loops) or bool(factor.bit_pairs)


def _check_operand_dtypes(factors: list[Value], over: Loops, sum_dtype: str) -> None:
    for load in (x for x in factors if isinstance(x, Element) and _follows_each_step(x, over)):
        if not (load.dtype in ("int8", "uint8") if sum_dtype == "int32" else "float" in load.dtype):
            raise Unsupported(f"the {load.dtype} operand {load.tensor} is summed in {sum_dtype}")


def _check_block_scale(factor: Value, over: Loops, sum_dtype: str) -> None:
    """Check that a factor can be a block scale, and is not a computed operand."""
    if factor.find(Sum):
        raise Unsupported(_NESTED)
    if any(_follows_each_step(node, over) for node in factor.nodes()):
        raise Unsupported(_why_not_an_operand(factor))
    if sum_dtype != "float32":
        raise Unsupported(f"a scale varies along a sum in {sum_dtype}, not float32")


def _is_exact(source: str, target: str) -> bool:
    """Whether a cast keeps every value."""
    if DataType(source).bits >= DataType(target).bits:
        return False
    if "float" in source:
        return target in WIDE_FLOATS and (source, target) != ("float8_e8m0fnu", "float16")
    if target in WIDE_FLOATS:
        return source in ("int8", "uint8")
    return target.startswith("int") or (source.startswith("uint") and target.startswith("uint"))


def _why_not_an_operand(factor: Value) -> str:
    match factor:
        case Apply(operator=tirx.Cast, operands=(x,)):
            return f"a factor is converted from {x.dtype} to {factor.dtype} inside the sum"
        case Apply(operator=tirx.Mul):
            return f"a product is rounded to {factor.dtype} before it is summed"
        case Apply() if factor.is_choice():
            return "a factor is summed under a condition that does not always hold"
    return "a factor inside the sum is computed, not loaded from a tensor"
