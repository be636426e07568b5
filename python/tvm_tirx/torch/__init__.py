"""Our kernels as PyTorch operators, which `torch.compile` and CUDA graphs can use."""

import torch

from .attention import attention, paged_attention, varlen_attention
from .convolution import convolution
from .cross_entropy import linear_cross_entropy
from .grouped import gated_grouped_matmul, grouped_matmul, scaled_grouped_matmul
from .importing import to_relax
from .linear import gated_linear, linear
from .mlp import gated_mlp, mlp
from .operators import scaled_matmul
from .quantised import QuantisedWeight, load_quantised, quantised_linear
from .wrapping import wrap

if torch.distributed.is_available():
    from . import sharding

__all__ = [name for name, value in vars().items() if callable(value)]
