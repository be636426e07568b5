"""Checks that a target has the MMA instruction that a dot needs, and describes it."""

import tvm_ffi

from ...errors import DescriptorError
from . import hardware, op
from .warps import has_tensor_memory, mma_rows

type Dtypes = tuple[str, str, str]  # of D, A and B
type Majors = tuple[bool, bool]  # whether A and B are MN-major
type Scale = str | None  # the dtype of the block scales

_MOST_INTEGER_COLUMNS = 224  # of a wgmma in TVM's PTX table. The hardware has 256.


def check_mma(
    arch: str, dtypes: Dtypes, mn_major: Majors, columns: int, ctas: int, sparse: bool, scale: Scale
) -> None:
    """Raises `DescriptorError` unless the target has this MMA, and a layout for its B."""
    if has_tensor_memory(arch):
        tcgen05_attrs(arch, dtypes, mn_major, columns, ctas, sparse, scale)
    else:
        hardware.check_wgmma(*dtypes, columns, *mn_major, sparse)
        if dtypes[0] == "int32" and columns > _MOST_INTEGER_COLUMNS:
            raise DescriptorError(
                f"a wgmma of integers has at most {_MOST_INTEGER_COLUMNS} columns, not {columns}"
            )
    if mn_major[1]:
        row_bytes = columns // ctas * max(tvm_ffi.dtype(dtypes[2]).bits, 8) // 8
        hardware.choose_atom(dtypes[2], row_bytes, mn_major=True)


def tcgen05_attrs(
    arch: str, dtypes: Dtypes, mn_major: Majors, columns: int, ctas: int, sparse: bool, scale: Scale
) -> op.InstrAttrs:
    """Describe a `tcgen05.mma`, or raise `DescriptorError`."""
    depth = hardware.mma_depth(arch, *dtypes[1:], sparse=sparse, scale_dtype=scale)
    shape = mma_rows(arch) * ctas, columns, depth
    types = (*dtypes, scale) if scale else dtypes
    attrs = op.instr_attrs(types, shape, mn_major, n_cta_groups=ctas, is_sparse=sparse)
    attrs.check(arch)
    return attrs
