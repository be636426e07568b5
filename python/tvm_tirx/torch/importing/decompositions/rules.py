"""Our own decompositions, which are PyTorch functions with their operator's signature.

One that returns `NotImplemented` leaves the call as it is, to be converted or refused.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ....compat.pytorch import get_computation_dtype

type Rule = Callable[..., Any]

RULES: dict[Any, Rule] = {}


def decomposes(*ops: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def widened(x: Tensor) -> Tensor:
    return x.to(get_computation_dtype(x.dtype))


def along(x: Tensor, dim: int, rank: int) -> Tensor:
    """A vector as a tensor of `rank` axes, in which it lies along `dim`."""
    return x.reshape([x.numel() if axis == dim % rank else 1 for axis in range(rank)])
