"""The factors of a sum's term: which are operands, and which move out of the sum."""

from dataclasses import dataclass

from tvm import DataType, tirx

from tvm_tirx.errors import Unsupported
from tvm_tirx.problem.value import SUM_DTYPES, WIDE_FLOATS, Apply, Load, Sum, Value, nodes

MAX_FACTORS = 16


@dataclass(frozen=True, eq=False)
class Product:
    """A term as two operands, and the scales that are constant over the sum."""

    operands: tuple[Load, Load]
    scales: tuple[Value, ...]


def factorise(total: Sum) -> Product:
    operands: list[Load] = []
    scales: list[Value] = []
    pending = [total.term]
    while pending:
        if len(operands) + len(scales) + len(pending) > MAX_FACTORS:
            raise Unsupported(f"a product has more than {MAX_FACTORS} factors")
        factor = pending.pop()
        match factor:
            case _ if factor.loops.isdisjoint(total.over):
                scales.append(factor)
            case Load():
                operands.append(_checked_operand(factor, total.dtype))
            case Apply(operator=tirx.Mul) if SUM_DTYPES.get(factor.dtype) == total.dtype:
                pending += reversed(factor.operands)
            case Apply(operator=tirx.Cast, operands=(x,)) if _is_exact(x.dtype, factor.dtype):
                pending.append(x)
            case _:
                raise Unsupported(_why_not_an_operand(factor))
    if len(operands) != 2:
        raise Unsupported(f"a sum needs two factors that vary along it, and has {len(operands)}")
    return Product((operands[0], operands[1]), tuple(scales))


def _checked_operand(load: Load, sum_dtype: str) -> Load:
    if load.dtype in ("int8", "uint8") if sum_dtype == "int32" else "float" in load.dtype:
        return load
    raise Unsupported(f"the {load.dtype} operand {load.tensor} is summed in {sum_dtype}")


def _is_exact(source: str, target: str) -> bool:
    """Whether a cast keeps every value."""
    if DataType(source).bits >= DataType(target).bits:
        return False
    if "float" in source:
        return target in WIDE_FLOATS and (source, target) != ("float8_e8m0fnu", "float16")
    return target.startswith("int") or (source.startswith("uint") and target.startswith("uint"))


def _why_not_an_operand(factor: Value) -> str:
    if any(isinstance(node, Sum) for node in nodes(factor)):
        return "an operand of a contraction is itself the result of a sum"
    match factor:
        case Apply(operator=tirx.Cast, operands=(x,)):
            return f"a factor is converted from {x.dtype} to {factor.dtype} inside the sum"
        case Apply(operator=tirx.Mul):
            return f"a product is rounded to {factor.dtype} before it is summed"
    return "a factor inside the sum is computed, not loaded from a tensor"
