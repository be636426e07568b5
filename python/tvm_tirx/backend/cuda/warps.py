"""How a CTA's warps and registers are divided among its roles."""

from dataclasses import dataclass
from functools import cache

from . import hardware

WARP_THREADS = 32
WARPGROUP_WARPS = 4
GATHERING_WARPS = 2
STRIP_ROWS = 16  # a warp holds a tile in strips of this many rows
SUBTILE_ROW_BYTES = 128  # and stores each strip in subtiles this wide
SUBTILE_BYTES = STRIP_ROWS * SUBTILE_ROW_BYTES
STAGED_DTYPES = {"float16", "bfloat16", "float32", "int32", "float8_e4m3fn", "float8_e5m2"}
BLOCK_SIZES = (8, 16, 32, 64, 128)  # of a reduction within a subtile


@cache
def has_tensor_memory(arch: str) -> bool:
    return hardware.limits(arch).tensor_memory_columns > 0


@cache
def mma_rows(arch: str) -> int:
    """The rows that one MMA computes for one CTA."""
    return 128 if has_tensor_memory(arch) else 64


@dataclass(frozen=True)
class Registers:
    """Registers a thread: of every warp at launch, and of each kind once they are reallocated."""

    at_launch: int
    consumer: int
    helper: int


@cache
def divide_registers(arch: str, consumers: int, helpers: int, copier: bool) -> Registers:
    """Share an SM's registers among that many consumer and helper warpgroups."""
    warpgroups = consumers + helpers
    threads = warpgroups * WARPGROUP_WARPS * WARP_THREADS
    at_launch = hardware.limits(arch).registers // threads // 8 * 8
    if at_launch >= 256:
        return Registers(255, 255, 255)
    helper = 96 if copier else 40 if consumers < 3 else 32
    consumer = (at_launch * warpgroups - helper * helpers) // consumers // 8 * 8
    return Registers(at_launch, min(consumer, 256), helper)


def inbox_strips(tile_rows: int, split_k: int) -> int:
    """The most strips that one CTA finishes, when the splits of K share out a tile's strips."""
    return -(-tile_rows // STRIP_ROWS // split_k)
