"""The private names of PyTorch's that we use. `pyproject.toml` bounds its version for them."""

from functools import partial
from typing import Any

import torch
from torch._decomp import (
    _core_aten_decompositions_post_autograd as core_aten_decompositions_post_autograd,
)
from torch._decomp import get_decompositions
from torch._export.utils import _detect_fake_mode_from_gm as detect_fake_mode_from_gm
from torch._functorch.aot_autograd import aot_export_module
from torch._functorch.utils import enable_single_level_autograd_function
from torch._guards import ShapeGuard
from torch._library.utils import fill_defaults
from torch._meta_registrations import linalg_solve_is_vector_rhs
from torch._prims_common import get_computation_dtype
from torch._refs import clamp
from torch._refs.linalg import vector_norm
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction as SingleLevelFunction
from torch.export._trace import _ignore_backend_decomps as ignore_backend_decomps
from torch.export.exported_program import (
    _override_composite_implicit_decomp as override_composite_implicit_decomp,
)
from torch.utils._pytree import tree_leaves, tree_map_only

any_requires_grad = torch._C._any_requires_grad
dispatch_stack_depth = torch._C._len_torch_dispatch_stack
are_transforms_active = torch._C._are_functorch_transforms_active
BelowAutograd = torch._C._AutoDispatchBelowAutograd
AFTER_AUTOGRAD_KEYS = torch._C._after_autograd_keyset
set_forward_grad_enabled = forward_ad._set_fwd_grad_enabled
OperatorBase = torch._ops.OperatorBase


def schema_of(operator: Any) -> Any:
    return operator._schema


def is_composite(operator: Any) -> bool:
    """Whether PyTorch defines the operator by other operators."""
    return isinstance(operator, torch._ops.OpOverload) and bool(operator._can_decompose())


def portable_kernel(operator: Any) -> Any:
    """A custom operator's one kernel for every device, as a function that a tracer looks into.

    Anything else has None.
    """
    is_packet = isinstance(operator, torch._ops.OpOverloadPacket)
    operator = operator.default if is_packet and operator.overloads() == ["default"] else operator
    if not isinstance(operator, torch._ops.OpOverload) or operator.namespace in ("aten", "prims"):
        return None
    keys, has = torch.DispatchKey, operator.has_kernel_for_dispatch_key
    if not has(keys.CompositeExplicitAutograd) or has(keys.CPU):
        return None
    kernel = torch.library.get_kernel(operator, keys.CPU)
    return partial(kernel.call_boxed, torch.DispatchKeySet(keys.CPU))


def unbatched(x: torch.Tensor) -> torch.Tensor:
    """The tensor inside any wrappers of `vmap`."""
    while torch._C._functorch.is_batchedtensor(x):
        x = torch._C._functorch.get_unwrapped(x)
    return x


def forward_level() -> int:
    """The innermost level of forward differentiation, which is negative outside any."""
    return int(forward_ad._current_level)


def shard_by_arguments_from(operator: Any, first: int) -> None:
    """Has DTensor key its cache of rules by the arguments from that one on as well."""
    from torch.distributed.tensor import DTensor

    DTensor._op_dispatcher.sharding_propagator.op_to_schema_info[operator].static_argnum = first
