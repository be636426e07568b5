"""Recognises what is constant over blocks of a sum: an operand's scales, or its decoding's."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx
from tvm.ir import Var

from ..errors import Unsupported
from .codes import Codes, packed_rows
from .divisions import ceildiv, granularity, simplified
from .dot import DotProduct
from .index import ZERO, Index, Loop
from .space import Strides
from .tensor import SymbolicTensor
from .value import Apply, Element, Integer, Scalar, Value

# The offset and batch strides at which a tensor's matrices of 128 x 4 tiles start.
Tiles = tuple[SymbolicTensor, Index, Strides]

_ALL_OF_K = 2**30
LEAST_GROUP = 16


@dataclass(frozen=True, eq=False)
class BlockScale:
    """A scale as a `value` of `index`, which stands for `k // block`."""

    value: Value
    index: Loop
    block: int
    tiles: Tiles | None

    @property
    def matrix(self) -> Tiles | None:
        """Its tensor, offset and strides, if it is one strided load."""
        form = self.value.address.affine() if isinstance(self.value, Element) else None
        return (self.value.tensor, *form) if form and isinstance(self.value, Element) else None


@dataclass(frozen=True, eq=False)
class Decoder:
    """The formula, `value`, that decodes operand `side` from integers, such as int4 weights.

    It may use the stored `element`, the `period` of the step and its place there, the variables of
    `groups`, such as scales and zero points, and the operand's rows, of which an element holds
    `row_packing`.
    """

    side: str
    codes: Codes
    element: Var
    period: Loop
    groups: dict[Var, BlockScale]
    value: Value
    row_packing: int


def tiled_scale_index(row: Any, block: Any, blocks: Any) -> Any:
    """Where a row's scale number `block` stands, when each row has `blocks` of them.

    This is the layout that cuBLAS and PyTorch use: tiles of 128 rows by 4 scales.
    """
    tile = row // 128 * ((blocks + 3) // 4) + block // 4
    return tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4


def tiled_scale_count(rows: Any, blocks: Any) -> Any:
    """The length of the tiled layout, padding included."""
    return (rows + 127) // 128 * ((blocks + 3) // 4) * 512


def block_scales(dot: DotProduct, m: Loop, n: Loop) -> tuple[BlockScale | None, BlockScale | None]:
    """The scales of `a` and of `b`."""
    sides: dict[Loop, list[Value]] = {m: [], n: []}
    factors = [factor.map_indices(simplified) for factor in dot.block_scales]
    for factor in sorted(factors, key=lambda x: x.loops.isdisjoint(sides)):
        rows = [loop for loop in sides if loop in factor.loops]
        if len(rows) > 1:
            raise Unsupported(f"{_name(factor)} varies along the sum and with both M and N")
        # One that all rows share suits either side, and is best not multiplied with another.
        sides[rows[0] if rows else min(sides, key=lambda loop: len(sides[loop]))].append(factor)
    a, b = (_scale_of(found, row, dot.k) if found else None for row, found in sides.items())
    return a, b


def decoder_of(dot: DotProduct, codes: Codes, m: Loop, n: Loop) -> Decoder:
    side, rows, others = ("a", m, n) if dot.a is codes.stored else ("b", n, m)
    weights = f"the values computed from {codes.load.tensor}"
    if others in codes.value.loops:
        raise Unsupported(f"{weights} vary with the rows of the other operand")
    packings = packed_rows(codes.load, dot.b if side == "a" else dot.a, (dot.k,))
    if packings.keys() - {rows}:
        raise Unsupported(f"an element of {codes.load.tensor} serves several matrices")
    loads = [x for x in codes.value.find(Element) if x is not codes.load]
    loads = [x for x in loads if _block_of(x.map_indices(simplified), dot.k) % LEAST_GROUP == 0]
    names = {load: Var(f"group{i or ''}", load.dtype) for i, load in enumerate(loads)}
    groups = {var: _scale_of([x.map_indices(simplified)], rows, dot.k) for x, var in names.items()}

    names[codes.load] = element = Var("element", codes.load.dtype)
    period = Loop("period", ceildiv(dot.k.extent, codes.period))
    step = {dot.k: Index.of(period) * codes.period + codes.place}
    value = codes.value.replaced({load: Scalar(load.dtype, var) for load, var in names.items()})
    value = value.map_indices(lambda index: simplified(index.substitute(step)))
    return Decoder(side, codes, element, period, groups, value, packings.get(rows, 1))


def _block_of(value: Value, k: Loop) -> int:
    """The steps of the sum over which it is constant."""
    loaded = [index for load in value.find(Element) for index in load.indices]
    indices = loaded + [integer.index for integer in value.find(Integer)]
    return math.gcd(*(granularity(index, k) for index in indices)) or _ALL_OF_K


def _scale_of(factors: Sequence[Value], row: Loop, k: Loop) -> BlockScale:
    value = factors[0]
    if len(factors) > 1 or not isinstance(value, Element):
        widened = (factor.cast("float32") for factor in factors)
        value = functools.reduce(lambda x, y: Apply("float32", tirx.Mul, (x, y)), widened)
    if (block := _block_of(value, k)) < 2:
        raise Unsupported(
            f"{_name(value)} is not constant over blocks of a fixed length of the sum"
        )
    index = Loop(k.name, ceildiv(k.extent, block))
    value = value.map_indices(lambda x: simplified(x.substitute({k: Index.of(index) * block})))
    return BlockScale(value, index, block, _tiles(value, row, index))


def _tiles(value: Value, row: Loop, index: Loop) -> Tiles | None:
    """Match a load of scales to the layout in tiles of 128 x 4, and find where those start."""
    if not isinstance(value, Element):
        return None
    place = ZERO if row.extent == 1 else Index.of(row), Index.of(index)
    start = simplified(value.address - tiled_scale_index(*place, index.extent))
    form = start.affine() if start.loops.isdisjoint((row, index)) else None
    # A kernel copies whole tiles, so the padding of the last must not be provably missing.
    end = (start + tiled_scale_count(row.extent, index.extent)).bound(upper=True)
    last = value.tensor.address(tuple(size - 1 for size in value.tensor.shape))
    ends_early = end is not None and simplified(end - last - 2).is_nonnegative
    return (value.tensor, *form) if form and not ends_early else None


def _name(scale: Value) -> str:
    tensors = dict.fromkeys(str(load.tensor) for load in scale.find(Element))
    return f"the scale from {' and '.join(tensors)}" if tensors else "a scale"
