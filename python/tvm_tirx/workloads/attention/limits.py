"""The heads that the programs take from the PyTorch operators and from Relax."""

from .tiles import WIDEST_SUM

HEAD_UNIT = 8  # TMA addresses 16-bit heads that are multiples of it.


def widest_head(dtype: str) -> int:
    return WIDEST_SUM // 2 if dtype == "float32" else 576
