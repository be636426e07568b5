"""Tell a user whose tile kernel has no parallel loop, and so leaves the rest of the GPU idle."""

import os
import warnings
from typing import Any

import tvm
from tvm import IRModule, tirx
from tvm.target import Target

from ..ir import collect
from .tile_kernels import tile_kernels

# The warning points at the first caller outside TVM and this package.
_LIBRARIES = tuple(x + os.sep for x in (*tvm.__path__, os.path.dirname(os.path.dirname(__file__))))


def warn_of_missing_grid(program: tirx.PrimFunc | IRModule, target: Any) -> None:
    for name, func in tile_kernels(program).items():
        chosen = func.attrs.get("target") or target or Target.current() or "llvm"
        has_grid = any(x.kind == tirx.ForKind.PARALLEL for x in collect(func.body, tirx.For))
        if not has_grid and Target(chosen).kind.name == "cuda":
            warnings.warn(
                f"The tile kernel {name} has no parallel loop, so it is one work item, and most of "
                "the GPU's SMs stay idle. Write its outer loops as `for i in T.parallel(count):`. "
                "`T.parallel(1)` says that one work item is meant.",
                skip_file_prefixes=_LIBRARIES,
            )
