"""Follows each bit of an integer expression to its source, and moves bits in few instructions.

Both halves of `(w >> 4 & 15) | (w >> 20 & 15) << 16 | 0x43004300` come from `w` by one shift, so
however it is spelled it becomes `lop3(w >> 4, 0x000f000f, 0x43004300)`.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tvm import ir, sym, tirx
from tvm_ffi import StructuralKey

from ...ir.build import Code, constant, ptx_result
from ...ir.numeric import evaluate
from ...ir.rewrite import op_name

_AND_XOR = 0x6A  # lop3's table for a & b ^ c
_WORD_BITS = 32


class Bit(NamedTuple):
    """Bit number `place` of `source`, or zero if there is none, and inverted if `flipped`."""

    source: StructuralKey | None = None
    place: int = 0
    flipped: bool = False

    def inverse(self) -> "Bit":
        return self._replace(flipped=not self.flipped)


type Bits = list[Bit]  # the lowest first

ZERO, ONE = Bit(), Bit(flipped=True)


def bits_of_number(number: int, width: int) -> Bits:
    return [ONE if number >> place & 1 else ZERO for place in range(width)]


def traced(value: ir.Expr) -> Bits:
    """The bits of an integer. Whatever does more than move bits is a source."""
    width = value.ty.dtype.bits
    if (number := _number(value)) is not None:
        return bits_of_number(number, width)
    if (moved := _moved(value, width)) is not None:
        return moved
    bound, key = sym.Analyzer().const_int_bound(value), StructuralKey(value)
    used = int(bound.max_value).bit_length() if bound.min_value >= 0 else width
    return [Bit(key, place) if place < used else ZERO for place in range(width)]


def _number(value: ir.Expr) -> int | None:
    number = evaluate(value, lambda _: None)
    return None if number is None else int(number)


def _moved(value: ir.Expr, width: int) -> Bits | None:
    kind = type(value)
    if kind is tirx.Cast or op_name(value) == "tirx.reinterpret":
        inner = value.value if kind is tirx.Cast else value.args[0]
        return _extended(inner, width)[:width] if "int" in str(inner.ty) else None
    if kind is tirx.Select and (holds := _number(value.condition)) is not None:
        return traced(value.true_value if holds else value.false_value)
    if kind in (tirx.BitwiseAnd, tirx.BitwiseOr, tirx.BitwiseXor, tirx.Add):
        a, b = traced(value.a), traced(value.b)
        pairs = [_joined(kind, *pair) for pair in zip(a, b, strict=True)]
        bits = [bit for bit in pairs if bit is not None]
        return bits if len(bits) == width else None
    if kind not in (tirx.RShift, tirx.LShift, tirx.FloorDiv, tirx.FloorMod, tirx.Mul):
        return None
    operand, count = value.a, _number(value.b)
    is_sum = kind is tirx.RShift and count is None and isinstance(value.b, tirx.Add)
    if is_sum and sym.Analyzer().const_int_bound(value.b.a).min_value >= 0:
        # Neighbours then share the shift by a lane's own amount.
        operand, count = tirx.RShift(value.a, value.b.a), _number(value.b.b)
    if count is not None and kind not in (tirx.RShift, tirx.LShift):
        count = count.bit_length() - 1 if count > 0 and count.bit_count() == 1 else None
    if count is None or not 0 <= count < width:
        return None
    if kind in (tirx.RShift, tirx.FloorDiv):
        return _extended(operand, width + count)[count:]
    bits = traced(operand)
    kept = bits[:count] + [ZERO] * width if kind is tirx.FloorMod else [ZERO] * count + bits
    return kept[:width]


def _extended(value: ir.Expr, width: int) -> Bits:
    bits = traced(value)
    return bits + [ZERO if str(value.ty).startswith("u") else bits[-1]] * (width - len(bits))


def _joined(kind: type, a: Bit, b: Bit) -> Bit | None:
    """None if that takes both, or may carry."""
    known, other = (b, a) if b.source is None and a != ZERO else (a, b)
    if known == ZERO:
        return ZERO if kind is tirx.BitwiseAnd else other
    results = {tirx.BitwiseAnd: other, tirx.BitwiseOr: ONE, tirx.BitwiseXor: other.inverse()}
    return results.get(kind) if known == ONE else None


def assembled(bits: Bits) -> tuple[Code, ir.Expr] | None:
    """Code that makes a uint32 of these bits, and the word. None if a source is too wide."""
    moves: dict[StructuralKey, dict[int, int]] = defaultdict(lambda: defaultdict(int))
    for place, bit in enumerate(bits):
        if bit.source is not None:
            if bit.place >= _WORD_BITS:
                return None
            moves[bit.source][place - bit.place] |= 1 << place
    code: list[Code] = []
    word = _word(sum(bit.flipped << place for place, bit in enumerate(bits)))
    for source, masks in moves.items():
        for value, mask, is_clean in _copies(source.key, masks):
            if is_clean and isinstance(word, tirx.IntImm) and not int(word) & mask:
                word = value + word
            else:
                make, word = ptx_result(
                    "bits", "uint32", "lop3.b32", value, _word(mask), word, _AND_XOR
                )
                code.append(make)
    return code, word


def _copies(source: ir.Expr, masks: dict[int, int]) -> Sequence[tuple[ir.Expr, int, bool]]:
    """Words that have the source's bits in place, each with their mask, and whether that is all.

    `masks` has the places that each shift to the left fills. One multiplication makes all the
    shifts, if its copies do not overlap.
    """
    word = constant(source, "uint32")
    whole = sum((bit != ZERO) << at for at, bit in enumerate(_extended(source, _WORD_BITS)))
    needed, wanted = 0, sum(masks.values())
    for shift, mask in masks.items():
        needed |= _shifted(mask, -shift)
    dropped = -(min(*masks, 0) // 8) * 8  # Whole bytes, so that neighbours share that shift.
    for kept in (whole, needed) if len(masks) > 1 and not needed % 2**dropped else ():
        copies = [_shifted(kept, shift) for shift in masks]
        if sum(copies).bit_count() == sum(x.bit_count() for x in copies) and not kept % 2**dropped:
            factor = word if kept == whole and not dropped else _masked(word, kept, dropped)
            product = factor * _word(sum(1 << shift + dropped for shift in masks))
            return [(product, wanted, sum(copies) == wanted)]
    return [
        (word << _word(x) if x > 0 else word >> _word(-x), mask, _shifted(whole, x) == mask)
        for x, mask in masks.items()
    ]


def _masked(word: ir.Expr, mask: int, dropped: int) -> ir.Expr:
    return word >> _word(dropped) & _word(mask >> dropped)


def _shifted(mask: int, shift: int) -> int:
    return (mask << shift if shift > 0 else mask >> -shift) % 2**_WORD_BITS


def _word(number: int) -> ir.Expr:
    return constant(number, "uint32")
