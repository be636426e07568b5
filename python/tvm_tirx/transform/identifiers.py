"""Users name tensors and scalars as they like, and TVM writes those names into CUDA source."""

import re
from functools import cache

import tvm_ffi
from tvm import ir, tirx


def as_identifiers(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM itself replaces dots, and keeps names distinct."""

    @cache
    def rename(var: ir.Var) -> ir.Var:
        name = re.sub(r"^(?=\d)|[^\w.]", "_", var.name, flags=re.ASCII)
        return var if name == var.name else tirx.Var(name, var.ty)

    return tvm_ffi.structural_map(func, (ir.Var, rename))
