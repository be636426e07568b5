"""What the planner needs to know of a program: sizes, formats and layouts, as plain numbers."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from ..backend.cuda.warps import Registers, divide_registers, has_tensor_memory
from ..plan import TMA_COPY, CopyKind
from ..tiling.method import Matrix, MmaScheme


@dataclass(frozen=True)
class Workload:
    arch: str
    batch: int
    m: int
    n: int
    k: int
    a: tuple[Matrix, ...]  # the distinct operands along M
    b: tuple[Matrix, ...]  # and along N
    results: int
    outputs: tuple[Matrix, ...]
    method: MmaScheme
    epilogue_steps: int = 0  # one for each of its loads, and two for each call
    copies_side_inputs: bool = False  # threads fill some tiles, beside TMA
    loads_by_tma: bool = True
    stores_by_tma: bool = True
    block: int = 0  # the epilogue takes maxima over runs of this many along N
    taps: int = 1  # K has this many runs of channels, and no tile spans two
    copy_kinds: tuple[CopyKind, ...] = (TMA_COPY, TMA_COPY)

    @property
    def plain_copies(self) -> dict[str, str]:
        """The fields that hand to threads each side that TMA cannot address."""
        sides = {"copy_a": self.a, "copy_b": self.b}
        return {name: "plain" for name, x in sides.items() if not all(m.addressable for m in x)}

    def with_copy_kinds(self, fields: Mapping[str, Any]) -> Self:
        """With the copy kinds that a plan's fields ask for."""
        copy_kinds = tuple(CopyKind.of({**self.plain_copies, **fields}, side) for side in "ab")
        by_tma = [copy_kind.copy == "tma" for copy_kind in copy_kinds]
        return replace(
            self,
            copy_kinds=copy_kinds,
            copies_side_inputs=self.copies_side_inputs or not all(by_tma),
            loads_by_tma=self.loads_by_tma and any(by_tma),
        )

    @cached_property
    def packs_a(self) -> bool:
        """Whether the consumers' threads hand A to the MMA."""
        return bool(self.method.decoded_side) or self.copy_kinds[0].read != "none"

    @cached_property
    def swapped(self) -> Self:
        outputs = tuple(replace(c, transposed=not c.transposed) for c in self.outputs)
        method = self.method.swapped()
        return replace(self, m=self.n, n=self.m, a=self.b, b=self.a, outputs=outputs, method=method)

    @cached_property
    def a_bits(self) -> int:
        """The bits of all A operands, for one row and one step of K. Positions take one."""
        bits = sum(matrix.bits for matrix in self.a)
        return bits // 2 + 1 if self.method.sparse_side == "a" else bits

    @cached_property
    def b_bits(self) -> int:
        return sum(matrix.bits for matrix in self.b)

    @property
    def channels(self) -> int:
        return self.k // self.taps

    def steps(self, tile_k: int) -> int:
        return self.taps * -(-self.channels // tile_k)

    def scales_by_column(self, tile_n: int) -> bool:
        """Whether the columns of one tile may have different block scales."""
        return any(b.scale_rows % tile_n for b in self.b)

    def registers(self, consumers: int) -> Registers:
        copier = self.copies_side_inputs or not self.loads_by_tma
        others = self.loads_by_tma or has_tensor_memory(self.arch)
        return divide_registers(self.arch, consumers, helpers=copier + others, copier=copier)
