"""How a CTA's warps and registers are divided among its roles."""

from dataclasses import dataclass
from functools import cache

from .hardware import SM, limits

WARP_THREADS, WARPGROUP_WARPS = SM.warp_threads, SM.warpgroup_warps
GATHERING_WARPS = 2
STRIP_ROWS = 16  # a warp holds a tile in strips of this many rows
SUBTILE_ROW_BYTES = 128  # and stores each strip in subtiles this wide
SUBTILE_BYTES = STRIP_ROWS * SUBTILE_ROW_BYTES
STAGED_DTYPES = {"float16", "bfloat16", "float32", "int32", "float8_e4m3fn", "float8_e5m2"}
BLOCK_SIZES = (8, 16, 32, 64, 128)  # of a reduction within a subtile


def has_tensor_memory(arch: str) -> bool:
    return limits(arch).tensor_memory_columns > 0


def mma_rows(arch: str) -> int:
    """The rows that one MMA computes for one CTA."""
    return limits(arch).mma_rows


@dataclass(frozen=True)
class Registers:
    """Registers per thread: at launch, and in each kind of warp after `setmaxnreg`."""

    at_launch: int
    consumer: int
    helper: int


@cache
def divide_registers(
    arch: str, consumers: int, helpers: int, copier: bool, ctas: int = 1
) -> Registers:
    """Divide an SM's registers among its CTAs' warpgroups (PTX ISA, "setmaxnreg")."""
    warpgroups = consumers + helpers
    threads = warpgroups * WARPGROUP_WARPS * WARP_THREADS
    step, most = SM.register_step, SM.max_thread_registers
    at_launch = limits(arch).registers // (ctas * threads) // step * step
    if at_launch >= most:
        return Registers(most - 1, most - 1, most - 1)
    helper = 96 if copier else 40 if consumers < 3 else 32
    consumer = (at_launch * warpgroups - helper * helpers) // consumers // step * step
    return Registers(at_launch, min(consumer, most), helper)


def inbox_strips(tile_rows: int, split_k: int) -> int:
    """The most strips that one CTA sums and stores, when `split_k` CTAs share a tile."""
    return -(-tile_rows // STRIP_ROWS // split_k)
