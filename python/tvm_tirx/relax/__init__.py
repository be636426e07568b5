"""The Relax pipeline `tvm_tirx`, for CUDA and llvm.

It builds every PrimFunc with our TIR pipeline and links it in, whichever TIR pipeline follows.
"""

from functools import partial

from tvm import IRModule, relax
from tvm.relax.backend.cuda import pipeline as stock
from tvm.target import Target

from .. import pipeline
from .attention import lower_attention
from .layouts import with_channels_last, with_plain_axes, without_round_trips
from .linking import Functions, link


def lower_relax(mod: IRModule) -> IRModule:
    target = Target.current(allow_none=True)
    if target is None or target.kind.name not in ("cuda", "llvm"):
        raise ValueError(
            f'relax_pipeline="{pipeline.NAME}" needs a CUDA or llvm target, not {target}'
        )
    ours: Functions = {}
    legalisers = {"relax.nn.attention": partial(lower_attention, ours, target)}
    for run in (
        *stock.library_dispatch_passes(target),
        relax.transform.ConvertToDataflow(),
        relax.transform.DecomposeOpsForInference(),
        relax.transform.CanonicalizeBindings(),
        with_plain_axes,
        with_channels_last,
        without_round_trips,
        relax.transform.FuseTransposeMatmul(),
        relax.transform.LegalizeOps(legalisers),
        relax.transform.DeadCodeElimination(),
        relax.transform.LegalizeOps(),
        relax.transform.AnnotateTIROpPattern(),
        relax.transform.FuseOps(),
        relax.transform.FuseTIR(),
        *stock.dataflow_lower_passes(target),
        *stock.finalize_passes(target),
    ):
        mod = run(mod)
    return link(mod, ours, target)
