"""How DTensor may shard each product. A rule is the output's placement, then each argument's."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from ..compat.pytorch import shard_by_arguments_from
from .grouped import (
    GATED_GROUPED_MATMUL,
    GATED_GROUPED_MATMUL_KEEPING,
    GROUPED_MATMUL,
    WEIGHT_GRADIENT,
)
from .kernels import is_distributed
from .linear import GATED_LINEAR, GATED_LINEAR_KEEPING, LINEAR, LINEAR_KEEPING
from .operators import SCALED_MATMUL

type Rules = list[tuple[list[Any], list[Any]]]

_WHOLE, _SUMMED = Replicate(), Partial()


def _rules(arguments: tuple[Any, ...], *rows: tuple[Any, ...]) -> Rules:
    """The rules for these rows of placements, with None for an argument that is no DTensor."""
    everywhere = (_WHOLE,) * (len(arguments) + 1)
    is_sharded = list(map(is_distributed, arguments))
    return [
        ([out], [at if keep else None for keep, at in zip(is_sharded, places, strict=False)])
        for out, *places in (everywhere, *rows)
    ]


@register_sharding(LINEAR)
def _linear(*arguments: Any) -> Rules:
    last, activation = arguments[0].ndim - 1, arguments[3] if len(arguments) > 3 else None
    by_tokens = [(Shard(i), Shard(i), _WHOLE, _WHOLE, None, Shard(i)) for i in range(last)]
    by_columns = Shard(last), _WHOLE, Shard(0), Shard(0), None, Shard(last)
    by_rows = _SUMMED, Shard(last), Shard(1), _SUMMED, None, _SUMMED
    return _rules(arguments, *by_tokens, by_columns, *([] if activation else [by_rows]))


# DTensor remembers its choices by the tensors and integers alone, unless told of the activation.
shard_by_arguments_from(LINEAR, 3)


@register_sharding(GATED_LINEAR)
def _gated_linear(*arguments: Any) -> Rules:
    last = arguments[0].ndim - 1
    by_tokens = [(Shard(i), Shard(i), _WHOLE, _WHOLE, None) for i in range(last)]
    return _rules(arguments, *by_tokens, (Shard(last), _WHOLE, Shard(0), Shard(0), None))


@register_sharding(GROUPED_MATMUL)
def _grouped_matmul(*arguments: Any) -> Rules:
    by_columns = Shard(1), _WHOLE, Shard(1), _WHOLE
    by_rows = _SUMMED, Shard(1), Shard(2), _WHOLE
    return _rules(arguments, by_columns, by_rows)


@register_sharding(GATED_GROUPED_MATMUL)
def _gated_grouped_matmul(*arguments: Any) -> Rules:
    return _rules(arguments, (Shard(1), _WHOLE, Shard(1), Shard(1), _WHOLE, None))


@register_sharding(WEIGHT_GRADIENT)
def _grouped_weight_gradient(*arguments: Any) -> Rules:
    by_outputs = Shard(1), Shard(1), _WHOLE, _WHOLE
    return _rules(arguments, by_outputs, (Shard(2), _WHOLE, Shard(1), _WHOLE))


def _keeping(rules: Callable[..., Rules], count: int, *arguments: Any) -> Rules:
    """What an operator keeps lies as its result does."""
    return [(outputs * count, inputs) for outputs, inputs in rules(*arguments)]


for _operator, _own, _count in (
    (LINEAR_KEEPING, _linear, 2),
    (GATED_LINEAR_KEEPING, _gated_linear, 3),
    (GATED_GROUPED_MATMUL_KEEPING, _gated_grouped_matmul, 3),
):
    register_sharding(_operator)(partial(_keeping, _own, _count))


@register_sharding(SCALED_MATMUL)
def _scaled_matmul(a: Any, b: Any, scale_a: Any, scale_b: Any, dtype: Any) -> Rules:
    """Shard only along axes that have no blocks of scales, since a shard might cut a block."""
    last, rows = a.ndim - 1, []
    if scale_b.ndim == 0 or scale_b.shape[0] in (1, b.shape[0]):
        scales = Shard(0) if scale_b.ndim and scale_b.shape[0] > 1 else _WHOLE
        rows.append((Shard(last), _WHOLE, Shard(0), _WHOLE, scales, None))
    if all(scale.ndim < 2 or scale.shape[-1] == 1 for scale in (scale_a, scale_b)):
        rows.append((_SUMMED, Shard(last), Shard(1), _WHOLE, _WHOLE, None))
    return _rules((a, b, scale_a, scale_b, dtype), *rows)
