"""Registers our operations and pipelines with TVM, at every `import tvm`.

The compiler itself is loaded only when a build asks for it.
"""

from typing import Any

import tvm
from tvm import relax, tirx

from .backend.cuda import mma  # noqa: F401  It defines operations.
from .compat.building import patch_build, patch_cuda_compiler
from .compat.printer import patch_printer
from .compat.relax_types import accept_bfloat16
from .driver import NAME
from .ir import host_queries  # noqa: F401  It defines operations.
from .tile_ir import addressing  # noqa: F401  It defines operations.


def register() -> None:
    tirx.register_tir_pipeline(NAME, _tir_pipeline)
    relax.register_pipeline(NAME)(_relax_pipeline)
    patch_build(NAME, _build, _explain_failure)
    patch_cuda_compiler()
    patch_printer()
    accept_bfloat16()


def _tir_pipeline() -> tuple[Any, ...]:
    from .driver.pipeline import passes

    return passes()


def _relax_pipeline() -> tvm.transform.Pass:
    from .relax.passes import lower_relax

    return tvm.transform.module_pass(lambda mod, _: lower_relax(mod), 0, f"{NAME}.relax")


def _build(mod: Any, target: Any) -> tvm.runtime.Module:
    from .driver.builds import cached_build
    from .driver.dlight_warning import warn_of_dlight
    from .driver.grid_warning import warn_of_missing_grid

    warn_of_dlight(mod, NAME)
    warn_of_missing_grid(mod, target)
    return cached_build(mod, target)


def _explain_failure(mod: Any, pipeline: Any) -> None:
    from .driver.tile_kernels import refuse_tile_kernels

    refuse_tile_kernels(mod, pipeline)
