"""What the planner needs to know of a program: sizes, formats and layouts, as plain numbers."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import tvm_ffi

LINE_BYTES = 128


@dataclass(frozen=True)
class Matrix:
    """`transposed` means that an operand's K, or an output's N, is not the contiguous axis.

    Each row starts on a multiple of `alignment_bytes`, which matters up to one line of L2.
    """

    dtype: str
    transposed: bool
    alignment_bytes: int = LINE_BYTES

    @cached_property
    def bits(self) -> int:
        return tvm_ffi.dtype(self.dtype).bits


@dataclass(frozen=True)
class Workload:
    arch: str
    batch: int
    m: int
    n: int
    k: int
    a: tuple[Matrix, ...]  # the distinct operands along M
    b: tuple[Matrix, ...]  # and along N
    results: tuple[str, ...]  # the dtype of each accumulator
    outputs: tuple[Matrix, ...]
    loads_by_tma: bool = True
    stores_by_tma: bool = True

    @cached_property
    def swapped(self) -> Self:
        outputs = tuple(replace(c, transposed=not c.transposed) for c in self.outputs)
        return replace(self, m=self.n, n=self.m, a=self.b, b=self.a, outputs=outputs)

    @cached_property
    def a_bits(self) -> int:
        """The bits of all A operands, for one row and one step of K."""
        return sum(matrix.bits for matrix in self.a)

    @cached_property
    def b_bits(self) -> int:
        return sum(matrix.bits for matrix in self.b)
