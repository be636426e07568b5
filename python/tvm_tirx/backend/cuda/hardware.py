"""Questions about the hardware. Rust answers each of them.

An `arch` is `"sm_90a"`, `"sm_100a"`, `"sm_103a"` or `"sm_110a"`. Types are TVM's dtype strings,
and a `"float32"` operand means tf32. What the hardware lacks raises `DescriptorError`.
"""

import enum
import functools
from typing import NamedTuple

from ...errors import DescriptorError
from . import native


class Limits(NamedTuple):
    """The resources that a kernel must fit in."""

    shared_bytes: int  # dynamic, of one CTA
    tensor_memory_columns: int
    registers: int  # of one SM
    max_cluster: int  # the portable size


@functools.cache
def limits(arch: str) -> Limits:
    return Limits(*native.call("limits", arch))


def mma_depth(
    arch: str, a_dtype: str, b_dtype: str, *, sparse: bool = False, scale_dtype: str | None = None
) -> int:
    """The K of one MMA instruction."""
    scale = None if scale_dtype is None else str(scale_dtype)
    return native.call("mma_depth", arch, str(a_dtype), str(b_dtype), scale, sparse)


def check_wgmma(
    d_dtype: str,
    a_dtype: str,
    b_dtype: str,
    N: int,
    trans_a: bool,
    trans_b: bool,
    sparse: bool = False,
) -> None:
    """Raises unless Hopper has this `wgmma.mma_async`."""
    dtypes = str(d_dtype), str(a_dtype), str(b_dtype)
    native.call("check_wgmma", *dtypes, N, trans_a, trans_b, sparse)


def check_tma_reduction(operation: str, dtype: str) -> None:
    """Raises unless a TMA store can combine values of `dtype` in this way."""
    native.call("check_tma_reduction", operation, str(dtype))


class SmemLayoutAtom(enum.Enum):
    """The repeating unit of an MMA operand in shared memory."""

    K_INTER = "K_INTER"
    K_SW32 = "K_SW32"
    K_SW64 = "K_SW64"
    K_SW128 = "K_SW128"
    MN_INTER = "MN_INTER"
    MN_SW32 = "MN_SW32"
    MN_SW64 = "MN_SW64"
    MN_SW128 = "MN_SW128"
    MN_SW128_32B = "MN_SW128_32B"

    def __init__(self, name: str) -> None:
        span_bytes, period_bytes, swizzle, mask, shift, mn_major = native.call("atom", name)
        #: The length of one of the atom's rows.
        self.span_bytes: int = span_bytes
        #: The size of the atom. A tile starts on a multiple of it.
        self.period_bytes: int = period_bytes
        #: The driver's number for the TMA swizzle that writes this layout.
        self.swizzle: int = swizzle
        #: (mask, shift): address `a` moves to `a ^ (((a >> 7) & mask) << shift)`.
        self.xor: tuple[int, int] = (mask, shift)
        self.mn_major = bool(mn_major)

    def __repr__(self) -> str:
        return f"SmemLayoutAtom.{self.name}"


def choose_atom(dtype: str, row_bytes: int, mn_major: bool) -> SmemLayoutAtom:
    """The widest atom that divides a tile's contiguous row and that TMA and the MMA both take."""
    return SmemLayoutAtom(native.call("choose_atom", str(dtype), row_bytes, mn_major))


def matrix_descriptor(
    arch: str, atom: SmemLayoutAtom, panel_bytes: int, start_bytes: int = 0
) -> int:
    """The 64-bit descriptor of a tile stored as `[row_bytes / span][rows][span]`.

    Its panels are `panel_bytes` apart. Add the tile's shared address, divided by 16, to the result.
    """
    return _unsigned(native.call("matrix_descriptor", arch, atom.name, panel_bytes, start_bytes))


def encode_matrix_descriptor(
    arch: str,
    start_bytes: int,
    leading_bytes: int,
    stride_bytes: int,
    swizzle: int,
    base_offset: int = 0,
    leading_is_address: bool = False,
) -> int:
    """A 64-bit descriptor from its start, LBO and SBO. `swizzle` is the driver's number."""
    fields = start_bytes, leading_bytes, stride_bytes, swizzle, base_offset, leading_is_address
    return _unsigned(native.call("encode_matrix_descriptor", arch, *fields))


def decode_matrix_descriptor(arch: str, word: int) -> str:
    """The fields of a 64-bit descriptor, in words."""
    if not 0 <= word < 2**64:
        raise DescriptorError(
            f"a shared-memory descriptor has 64 bits, which {word:#x} does not fit"
        )
    return str(native.call("decode_matrix_descriptor", arch, (word ^ 2**63) - 2**63))


def _unsigned(word: int) -> int:
    return word % 2**64
