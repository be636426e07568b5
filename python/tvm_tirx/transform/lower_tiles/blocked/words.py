"""Neighbouring elements, as the registers of one load or store."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd
from typing import Self

import tvm_ffi
from tvm import ir, tirx

from ....ir import Code, constant, local
from ...tensor_runs import VECTOR_BYTES
from ..memory import PAIR_TYPES, bits_of, from_bits, pack_pair


@dataclass(frozen=True)
class Words:
    dtype: tvm_ffi.dtype
    width: int  # in elements

    @classmethod
    def widest(cls, dtype: tvm_ffi.dtype, *counts: int) -> Self:
        """As many elements as divide each of the counts."""
        return cls(dtype, gcd(8 * VECTOR_BYTES // dtype.bits, *counts))

    @property
    def bits(self) -> int:
        """Of one word."""
        return max(int(self.dtype.bits), min(int(self.dtype.bits) * self.width, 32))

    @property
    def register_dtype(self) -> str:
        """PTX has no registers of 8 bits."""
        return f"uint{max(self.bits, 16)}"

    @property
    def each(self) -> int:
        """The elements of one word."""
        return self.bits // int(self.dtype.bits)

    @property
    def count(self) -> int:
        return self.width // self.each

    @property
    def vector(self) -> str:
        return f".v{self.count}" if self.count > 1 else ""

    @property
    def suffix(self) -> str:
        return f"{self.vector}.b{self.bits}"

    def shifted(self, bits: ir.Expr, place: ir.Expr | int) -> ir.Expr:
        """An element's bits, moved to their place in its word."""
        word = bits.astype(f"uint{self.bits}")
        return word << self._shift(place) if self.each > 1 else word

    def element(self, word: ir.Expr, place: ir.Expr) -> ir.Expr:
        word = word >> self._shift(place) if self.each > 1 else word
        return from_bits(word.astype(f"uint{self.dtype.bits}"), self.dtype)

    def pack(self, values: Sequence[ir.Expr]) -> tuple[Code, list[ir.Expr]]:
        """Code that converts the values to the dtype, and their words."""
        words, code = local("words", f"uint{self.bits}", self.count), list[Code]()
        for number in range(self.count):
            own = values[number * self.each : (number + 1) * self.each]
            if str(self.dtype) in PAIR_TYPES and len(own) == 2 and str(own[0].ty) == "float32":
                code.append(pack_pair(words[number], own[0], own[1], self.dtype))
                continue
            word, *rest = (
                self.shifted(bits_of(x.astype(self.dtype)), n) for n, x in enumerate(own)
            )
            for part in rest:
                word |= part
            code.append(tirx.BufferStore(words, word, [number]))
        return (tirx.AllocBuffer(words), code), [words[n] for n in range(self.count)]

    def _shift(self, place: ir.Expr | int) -> ir.Expr:
        return constant(place % self.each * self.dtype.bits, f"uint{self.bits}")
