"""The layout in which 4-bit weights decode fastest, and the formula that reads it.

| Tensor | Shape | Holds |
|---|---|---|
| `codes` | int32 (N, K / 8) | Eight codes a word, where `place_of` says. |
| `scales` | (K / group, N) | A 16-bit float, or for fp4 a byte: see `Coding`. |
| `zeros` | uint8 (K / group, N) | Zero points, unless all are 8. |
| `factors` | int32 (N,) | For fp4, the bits of a float32 for each row. |

Rows are padded to whole lines of L2. Each word has the codes that one thread of an MMA needs from
32 steps of K, so that one shift and one mask give it two. The sign and the magnitude of an fp4 code
lie apart, where `fields_of` says, and half of them as far apart as in a bfloat16.
"""

from typing import Any, NamedTuple

from tvm import ir, tirx

from ..problem.scales import tiled_scale_count

VERSION = 2  # Stored weights record it. Raise it with any change here, and convert the old.
KINDS = "int4", "mxfp4", "nvfp4"
PERIOD, CODES_A_WORD = 32, 8
K_UNIT, N_UNIT = 256, 128  # to multiples of which the rows are padded
SYMMETRIC_ZERO = 8

_FRACTION_BITS = {"bfloat16": 7, "float16": 10}
# An fp4 code in a float's lowest exponents is its value over 2 to this power.
_CODE_EXPONENTS = {"bfloat16": 126, "float16": 14}
# The bits of the float that a scale's byte stands for, and the exponent that this adds to it.
_SCALE_BITS = {
    ("mxfp4", "bfloat16"): (lambda byte: byte << 7, 127),
    ("mxfp4", "float16"): (lambda byte: tirx.max(byte - 224, 0) << 10, 15),
    ("nvfp4", "bfloat16"): (lambda byte: byte << 4 | 0x7000, 112),
    ("nvfp4", "float16"): (lambda byte: byte << 7, 0),
}


class Coding(NamedTuple):
    """All that a kernel must know of a weight of `n` x `k`.

    Attributes:
        kind: With `int4`, a weight is `(code - zero) * scale`, in the dtype of the input. With
            the others it is an e2m1 code times a scale, and a float32 factor for each row
            multiplies the sums. A scale of `mxfp4` is `2 ** (byte - 254)`. One of `nvfp4` is a
            normal float with no sign, five bits of exponent less 15, and three of fraction.
        group: The steps of K that share a scale.
        is_plain: fp4 lies as Blackwell's block-scaled MMA takes it instead: codes in the order of
            K, and e8m0 or e4m3 scales in tiles of 128 x 4.
    """

    kind: str
    n: int
    k: int
    group: int
    has_zeros: bool
    is_plain: bool = False

    @property
    def is_integer(self) -> bool:
        return self.kind == "int4"

    def tensors(self, scale_dtype: str) -> dict[str, tuple[tuple[int, ...], str]]:
        """The shape and dtype of each. Those that hold floats' bits are left by `module.half()`."""
        groups = -(-self.k // self.group), self.n + -self.n % N_UNIT
        tensors = {
            "codes": ((self.n, (self.k + -self.k % K_UNIT) // CODES_A_WORD), "int32"),
            "scales": (groups, scale_dtype if self.is_integer else "uint8"),
            "zeros": (groups, "uint8") if self.has_zeros else None,
            "factors": None if self.is_integer else ((self.n,), "int32"),
        }
        if self.is_plain:
            tensors["codes"] = (self.n, self.k // 2), "uint8"
            tensors["scales"] = (tiled_scale_count(self.n, groups[0]),), "uint8"
        return {name: form for name, form in tensors.items() if form}

    def weight(self, dtype: str, k: ir.Expr, word: ir.Expr, *group: ir.Expr) -> ir.Expr:
        """The weight at step `k`, from its word, its scale and any zero point. See `factor`."""
        place = place_of(k)[1].astype("int32")
        if self.is_integer:
            code = word >> place * 4 & 15
            zero = group[1].astype("int32") & 31 if self.has_zeros else SYMMETRIC_ZERO
            return (code - zero).astype(dtype) * group[0].astype(dtype)
        magnitude, sign = (word >> first for first in fields_of(place))
        value = (magnitude & 7) << _FRACTION_BITS[dtype] - 1 | (sign & 1) << 15
        scale = _SCALE_BITS[self.kind, dtype][0](group[0].astype("int32"))
        value, scale = (tirx.reinterpret(dtype, x.astype("uint16")) for x in (value, scale))
        return value * scale

    def factor(self, dtype: str, bits: ir.Expr) -> ir.Expr:
        """What multiplies a row's sums of `weight`, from its element of `factors`."""
        exponent = 0 if self.is_plain else _CODE_EXPONENTS[dtype] - _SCALE_BITS[self.kind, dtype][1]
        return tirx.reinterpret("float32", bits) * tirx.const(2.0**exponent, "float32")


def place_of(k: Any) -> tuple[Any, Any]:
    """The word of its row that holds step `k`, and which of that word's eight codes it is."""
    return k // PERIOD * 4 + k % 8 // 2, k % PERIOD // 8 + k % 2 * 4


def fields_of(place: Any) -> tuple[Any, Any]:
    """The first of the three bits of an fp4 code's magnitude in its word, and its sign's bit."""
    half = place // 4 * 16
    return half + (6 - place) % 4 * 3, half + 12 + (place + 3) % 4
