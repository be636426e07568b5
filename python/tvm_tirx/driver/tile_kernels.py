"""Finds the tile kernels in what a user builds, and refuses them outside our pipeline."""

from tvm import IRModule, tirx

from ..errors import ScheduleError
from ..ir.rewrite import operations
from ..tile_ir.ops import Store
from . import NAME


def tile_kernels(program: object) -> dict[str, tirx.PrimFunc]:
    """Those that store a tile, by name. A build from the cache asks, so this loads no pass."""
    mod = IRModule.from_expr(program) if isinstance(program, tirx.PrimFunc) else program
    functions = mod.functions_items() if isinstance(mod, IRModule) else ()
    return {
        x.name_hint: f
        for x, f in functions
        if isinstance(f, tirx.PrimFunc) and operations(f.body, Store)
    }


def refuse_tile_kernels(program: object, pipeline: object) -> None:
    """Raise the reason why another pipeline has failed, if that is a tile kernel."""
    if names := ", ".join(tile_kernels(program)):
        raise ScheduleError(
            f"{names} uses tiles, which the pipeline {pipeline!r} cannot build. Give tvm.compile "
            f'tir_pipeline="{NAME}", or tvm.tirx.build pipeline="{NAME}".'
        )
