"""Compares every element of a result with the case's reference."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .cases import Case

_SHORTEST_ROW = 64


def as_list(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)


def expected(case: Case) -> list[Tensor]:
    with torch.backends.cudnn.flags(enabled=False):
        wide = (x.float().double() if x.is_floating_point() else x for x in case.inputs)
        return as_list(case.reference(*wide))


def poison(outputs: Sequence[Tensor]) -> None:
    for output in outputs:
        output.fill_(torch.nan if output.is_floating_point() else torch.iinfo(output.dtype).min)


def check(case: Case, outputs: Sequence[Tensor], exact: Sequence[Tensor], roundings: int) -> float:
    """Raises if an element is wrong. Returns the error's root mean square over the result's."""
    epsilon = torch.finfo(outputs[0].dtype).eps if outputs[0].is_floating_point() else 0
    slack = roundings * min(epsilon, torch.finfo(torch.bfloat16).eps) / 2
    theirs = as_list(case.yardstick(*case.inputs)) if case.yardstick else [None] * len(exact)
    results = zip([case.decode(*outputs)] if case.decode else outputs, exact, theirs, strict=True)
    return max(_compare(*x, 0.51 * epsilon, case.tolerance, slack) for x in results)


def _compare(
    actual: Tensor, exact: Tensor, theirs: Any, last: float, tolerance: float, earlier: float
) -> float:
    """The `last` rounding is of the element. `earlier` ones are also of values of typical size."""
    if actual.shape != exact.shape:
        raise ArithmeticError(f"the result is {tuple(actual.shape)}, not {tuple(exact.shape)}")
    while exact.ndim > 1 and exact.shape[-1] < _SHORTEST_ROW:
        actual, exact = actual.flatten(-2), exact.flatten(-2)
    error, rows = (actual.double() - exact).abs_(), exact.square().mean(-1, keepdim=True).sqrt_()
    typical = rows.square().mean().sqrt()
    bound = exact.abs().mul_(last + earlier).add_(tolerance * rows + earlier * rows.clamp(typical))
    if theirs is not None:
        bound = bound.maximum(2 * (theirs.reshape(exact.shape) - exact).abs_().amax(-1, True))
    if wrong := int((~(error <= bound)).sum()):
        raise ArithmeticError(
            f"{wrong} wrong elements, off by up to {error.max() / typical:.3g} rms"
        )
    return float(error.norm() / exact.norm())
