"""The table by which PyTorch rewrites a program into the operators that have conversions."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from ....compat.pytorch import core_aten_decompositions_post_autograd, get_decompositions
from ..conversions import CONVERSIONS
from . import elementwise, indexing, layers, linalg, ordering, recurrent
from .rules import RULES

# PyTorch has decompositions for these, but leaves them out of its default table.
_ALSO = """
    _native_batch_norm_legit _native_batch_norm_legit_functional _batch_norm_no_update
    _native_batch_norm_legit_no_training _batch_norm_with_update_functional native_batch_norm
    conj_physical dist elu fix float_power gelu grid_sampler_2d hardtanh isinf lcm leaky_relu
    logical_and logical_not logical_or logical_xor native_dropout permute_copy
    narrow_copy view_copy as_strided_copy relu round tril_indices triu_indices
    upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_trilinear3d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d addmv unbind_copy
    ldexp clamp
"""


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    also = get_decompositions([getattr(torch.ops.aten, name) for name in _ALSO.split()])
    theirs = core_aten_decompositions_post_autograd() | also
    return {op: rule for op, rule in theirs.items() if op not in CONVERSIONS} | RULES
