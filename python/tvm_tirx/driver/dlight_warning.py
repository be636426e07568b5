"""Tell a user whose products dlight has scheduled before our pipeline could see them."""

import warnings
from typing import Any

from tvm import IRModule, ir, s_tir, tirx

from ..ir import collect

_SCHEDULED = "tirx.is_scheduled"


def warn_of_dlight(mod: Any, pipeline: str) -> None:
    functions = mod.functions_items() if isinstance(mod, IRModule) else ()
    if lost := sorted(var.name_hint for var, func in functions if _is_lost(func)):
        warnings.warn(
            f"dlight has already scheduled the products in {', '.join(lost)}, so they will "
            f'be slow. Give tvm.compile relax_pipeline="{pipeline}".',
            stacklevel=4,
        )


def _is_lost(func: ir.BaseFunc) -> bool:
    """Tensorised, a product has no arithmetic left to find, but it keeps its block's name."""
    if not (isinstance(func, tirx.PrimFunc) and func.attrs.get(_SCHEDULED)):
        return False
    names = (block.name_hint for block in collect(func.body, s_tir.SBlock))
    is_narrow = any(tirx.is_buffer_var(x) and x.dtype.bits < 32 for x in func.params)
    return is_narrow and any("matmul" in name or "conv" in name for name in names)
