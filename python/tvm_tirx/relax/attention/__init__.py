"""Gives `nn.attention` to our tile programs, on the GPUs that have kernels for them."""

from functools import partial

from tvm import IRModule
from tvm.relax import transform
from tvm.target import Target

from ...target import architecture, is_accelerated
from ..fusion import with_reshapes_merged
from ..graphs import bindings, is_call, rewritten
from ..layouts import without_round_trips
from ..linking import Functions
from ..ops.attention import OPERATORS
from .launches import Launches
from .masks import without_plain_biases
from .repeats import without_repeats


def with_attention_fused(kernels: Functions, target: Target, mod: IRModule) -> IRModule:
    """Adds the programs to `kernels`. A call that they do not take is left to `ops.attention`."""
    if not any(is_call(x.value, name) for x in bindings(mod) for name in OPERATORS):
        return mod
    for name in OPERATORS:
        mod = rewritten(mod, name, without_repeats)
    mod = without_round_trips(transform.CanonicalizeBindings()(with_reshapes_merged(mod)))
    if not is_accelerated(target):
        return mod
    mod = without_plain_biases(mod)
    launches = Launches(kernels, architecture(target), mod)
    mod = transform.DeadCodeElimination()(rewritten(mod, "permute_dims", launches.transposed))
    for name in OPERATORS:
        mod = rewritten(mod, name, partial(launches.attention, has_heads_inside=True))
    return mod
