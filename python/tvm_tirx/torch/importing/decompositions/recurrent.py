"""Recurrent networks, as a product for each layer's inputs and a loop over its steps.

PyTorch's own decompositions write out every step, so a build would grow with the sequence.
"""

from functools import partial
from itertools import batched
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..conversions.recurrent import CELLS, recur
from .rules import decomposes

aten = torch.ops.aten


def _in_own_order(directions: Any) -> list[Tensor]:
    """The sequence of each direction, of which the second runs backwards."""
    return [x.flip(0) if is_backward else x for is_backward, x in enumerate(directions)]


def _network(
    cell: str,
    x: Tensor,
    starts: Tensor | list[Tensor],
    params: list[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """Each direction of each layer has two weights, perhaps two biases, and any projection."""
    starts = [starts] if isinstance(starts, Tensor) else starts
    x, count, finals = x.transpose(0, 1) if batch_first else x, 1 + bidirectional, []
    directions = batched(params, len(params) // layers // count)
    for layer, both in enumerate(batched(directions, count)):
        x = F.dropout(x, dropout, train) if layer else x
        inputs = [F.linear(x, own[0], own[2] if has_biases else None) for own in both]
        _, weight, *rest = map(torch.stack, zip(*both, strict=True))
        bias = rest[1] if has_biases else weight.new_zeros(weight.shape[:2])
        projection = rest[-1] if len(rest) % 2 else None
        first = [state[layer * count : (layer + 1) * count] for state in starts]
        states = recur(cell, torch.stack(_in_own_order(inputs)), first, weight, bias, projection)
        x = torch.cat(_in_own_order(states[0]), 2)
        finals.append([state[:, -1] for state in states])
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*finals, strict=True))


for _cell in CELLS:
    decomposes(getattr(aten, _cell).input)(partial(_network, _cell))
