"""The passes from a frontend's module to one that the Relax VM's compiler takes."""

from functools import partial

from tvm import IRModule
from tvm.relax import transform
from tvm.relax.backend.cuda.pipeline import finalize_passes
from tvm.target import Target

from ..driver import NAME
from .attention import with_attention_fused
from .folding import fold_constants
from .fusion import with_op_patterns, with_reshapes_as_views, with_reshapes_merged
from .layouts import CONVOLUTIONS, with_channels_last, with_transposes_stored, without_round_trips
from .linking import Functions, link
from .ops import LEGALISERS
from .ops.attention import OPERATORS
from .ops.norms import with_batch_norms_defined
from .regions import with_regions_joined
from .sharing import without_repetition
from .updates import with_updates_fed, with_updates_in_place
from .weights import with_weights_merged


def lower_relax(mod: IRModule) -> IRModule:
    target = Target.current(allow_none=True)
    if target is None or target.kind.name not in ("cuda", "llvm"):
        raise ValueError(f'relax_pipeline="{NAME}" needs a CUDA or llvm target, not {target}')
    kernels: Functions = {}
    laid_out = [f"relax.{name}" for name in (*CONVOLUTIONS, "matmul", "permute_dims")]
    attended = [
        f"relax.{name}" for name in (*OPERATORS, "reshape", "broadcast_to", "strided_slice")
    ]
    for run in (
        transform.ConvertToDataflow(),
        with_batch_norms_defined,
        transform.DecomposeOpsForInference(),
        transform.CanonicalizeBindings(),
        with_reshapes_merged,
        without_round_trips,
        transform.LegalizeOps(LEGALISERS, skip_ops=[*laid_out, *attended]),
        without_repetition,
        with_weights_merged,
        partial(with_attention_fused, kernels, target),
        transform.LegalizeOps(LEGALISERS, skip_ops=laid_out),
        transform.CanonicalizeBindings(),
        with_channels_last,
        without_round_trips,
        with_transposes_stored,
        transform.LegalizeOps(LEGALISERS, skip_ops=["relax.permute_dims"]),
        transform.LegalizeOps(),
        transform.DeadCodeElimination(),
        with_updates_fed,
        fold_constants,
        transform.DeadCodeElimination(),
        with_op_patterns,
        transform.FuseOps(),
        transform.FuseTIR(),
        partial(with_regions_joined, target),
        transform.DeadCodeElimination(),
        with_reshapes_as_views,
        transform.ToNonDataflow(),
        with_updates_in_place,
        transform.DeadCodeElimination(),
        transform.RemovePurityChecking(),
        transform.CallTIRRewrite(),
        *finalize_passes(target),
    ):
        mod = run(mod)
    return link(mod, kernels, target)
