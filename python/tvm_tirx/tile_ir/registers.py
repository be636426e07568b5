"""Whether the sums of a tile program's dots fit in Hopper's registers."""

from collections.abc import Iterator
from math import prod

from ..backend.cuda.warps import (
    STRIP_ROWS,
    WARP_THREADS,
    WARPGROUP_WARPS,
    Registers,
    divide_registers,
    has_tensor_memory,
)
from .ops import Dot, shape

CONSUMER_ROWS = STRIP_ROWS * WARPGROUP_WARPS
_WGMMA_SPARE_REGISTERS = 26


def has_room_for_both_copiers(dots: list[Dot], arch: str) -> bool:
    """Whether the sums leave registers for copying threads and for TMA's warpgroup as well."""
    return has_tensor_memory(arch) or any(
        all(shape(dot.result)[0] % (count * CONSUMER_ROWS) == 0 for dot in dots)
        and not register_violations(dots, count, divide_registers(arch, count, 2, True))
        for count in (1, 2, 3)
    )


def register_violations(dots: list[Dot], consumers: int, registers: Registers) -> list[str]:
    sums = [shape(dot.result) for dot in dots]
    return [
        *wgmma_fits(max(columns for _, columns in sums), registers),
        *sum_fits(max(map(prod, sums)), consumers, registers),
    ]


def wgmma_fits(columns: int, registers: Registers) -> Iterator[str]:
    """ptxas wants any one instruction to fit in the registers that the kernel starts with."""
    if (need := columns // 2 + _WGMMA_SPARE_REGISTERS) > registers.at_launch:
        yield f"one wgmma needs {need} registers, and the limit is {registers.at_launch}"


def sum_fits(values: int, consumers: int, registers: Registers) -> Iterator[str]:
    need = values // (consumers * WARPGROUP_WARPS * WARP_THREADS) + _WGMMA_SPARE_REGISTERS
    if need > registers.consumer:
        yield f"a consumer's thread needs {need} registers, and the limit is {registers.consumer}"
