"""What the planner needs to know of a problem's products: sizes, formats and layouts."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from tvm import ir

from ...backend.cuda.hardware import SWIZZLE_BYTES, TMA
from ...backend.cuda.warps import STAGED_DTYPES
from ...tile_ir.float32 import FEW_ROWS, PART_DTYPE, PARTS, PRODUCTS
from ...tile_ir.mma import MmaScheme, mma_verdict
from ...tile_ir.repack import REPACK
from ...tile_ir.scale_words import SCALES_A_WORD
from ...tile_ir.tensors import LINE_BYTES
from ...tiling.decoding import staged_groups
from ..work import ceil_div


class Groups(NamedTuple):
    """Scales or zero points of `bits`, for each `block` steps of K, which TMA may load."""

    block: int
    bits: int
    suits_tma: bool

    def staged(self, rows: int, depth: int) -> int:
        """How many come with a tile of codes."""
        return staged_groups(self.block, rows, depth) if self.suits_tma else 0


class Decoding(NamedTuple):
    """A prologue. It takes `steps` instructions a value, and a tile has whole periods of K.

    Its tables take `row_bits` of shared memory for each row, and `step_bits` for each step of K.
    """

    steps: float
    period: int = 1
    groups: tuple[Groups, ...] = ()
    row_bits: float = 0
    step_bits: float = 0


@dataclass(frozen=True)
class Matrix:
    """An operand or an output.

    Attributes:
        bits: The width of a value in shared memory.
        transposed: An operand's K, or an output's N, is not the contiguous axis.
        alignment_bytes: Each row starts on a multiple of this, which matters up to a line of L2.
        scale_rows: How many rows share a block scale, if there are any.
        reuse: How many times an element counts in the matrix, as one of overlapping windows does.
        decoding: Set for one that a prologue computes.
        addressable, surely_addressable: Its static sizes and strides do not rule out TMA, or
            leave no doubt of it.
        windowed: It is an operand of a convolution.
    """

    dtype: str
    bits: int
    transposed: bool
    alignment_bytes: int
    scale_rows: int = 0
    reuse: float = 1
    decoding: Decoding | None = None
    addressable: bool = True
    surely_addressable: bool = True
    windowed: bool = False


@dataclass(frozen=True, eq=False)
class ProductShape:
    """`results` sums of `batch` x `m` x `n` x `k`, over the distinct operands `a` and `b`.

    Attributes:
        loads_aligned, stores_aligned: The conditions at launch on which TMA serves where it may.
        sparse_side, decoded_side: The operand that is 2:4 sparse, or that a prologue computes.
        epilogue_loads, epilogue_calls: How many tensor reads and function calls the epilogue has.
        copies_side_inputs: Threads fill the tiles of scales or positions.
        loads_by_tma, stores_by_tma: TMA may load all that is addressable, and store the outputs.
        block: The epilogue takes maxima over runs of this many along N.
        taps: K has this many runs of channels, and no tile spans two.
        loops: How many different depths the products have.
        symbolic_side: The operand whose number of rows varies, if only one's does.
        scattered_side: The operand whose rows each have a place of their own in the outputs.
        scatters_elements: So has each element.
        has_phases: The batches are the phases of a transposed convolution, whose depths differ.
        has_images: It is a convolution, though perhaps with one tap.
    """

    arch: str
    batch: int
    m: int
    n: int
    k: int
    a: tuple[Matrix, ...]
    b: tuple[Matrix, ...]
    results: int
    outputs: tuple[Matrix, ...]
    scheme: MmaScheme
    loads_aligned: ir.Expr
    stores_aligned: ir.Expr
    sparse_side: str
    decoded_side: str
    epilogue_loads: int
    epilogue_calls: int
    copies_side_inputs: bool
    stores_by_tma: bool
    block: int
    taps: int
    loops: int = 1
    loads_by_tma: bool = True
    symbolic_side: str = ""
    scattered_side: str = ""
    scatters_elements: bool = False
    has_phases: bool = False
    has_images: bool = False

    def turned(self, swap: bool) -> Self:
        return self._swapped if swap else self

    @cached_property
    def _swapped(self) -> Self:
        other = {"a": "b", "b": "a", "": ""}
        outputs = tuple(replace(c, transposed=not c.transposed) for c in self.outputs)
        turned = replace(self, m=self.n, n=self.m, a=self.b, b=self.a, outputs=outputs)
        sides = "sparse_side", "decoded_side", "symbolic_side", "scattered_side"
        changes: dict[str, Any] = {name: other[getattr(self, name)] for name in sides}
        return replace(turned, **changes)

    def suits_tma(self, side: str) -> bool:
        """Whether TMA can load that side's operands where they lie."""
        matrices: tuple[Matrix, ...] = getattr(self, side)
        return all(x.addressable if self.loads_by_tma else x.surely_addressable for x in matrices)

    def copies(self, side: str) -> list[str]:
        """The copies that are worth weighing for one side."""
        if self.suits_tma(side):
            return ["tma", REPACK] if self.scheme.in_parts and side == "b" else ["tma"]
        by_threads = self.takes_copy_kinds and not any(x.windowed for x in self.a + self.b)
        return [REPACK, "plain"] if by_threads else [REPACK]

    def loaded(self, side: str, copy: str) -> tuple[Matrix, ...]:
        """The matrices that the kernel loads for one side."""
        return self._repacks[side][0] if copy == REPACK else getattr(self, side)

    def repacked_bytes(self, side: str, copy: str) -> float:
        """What a repack of one side reads and writes."""
        return self._repacks[side][1] if copy == REPACK else 0

    @cached_property
    def _repacks(self) -> dict[str, tuple[tuple[Matrix, ...], float]]:
        repacks = {}
        for side, matrices, rows in ("a", self.a, self.m), ("b", self.b, self.n):
            copies = tuple(replace(x, alignment_bytes=LINE_BYTES) for x in matrices)
            if self.scheme.in_parts and side == "b":
                copies = tuple(replace(x, dtype=PART_DTYPE, bits=16) for x in copies) * PARTS
            bits = sum(x.bits / x.reuse for x in matrices + copies)
            repacks[side] = copies, self.batch * rows * self.k * bits / 8
        return repacks

    @property
    def stages_stores(self) -> bool:
        """Whether the outputs can pass through shared memory."""
        return all(x.dtype in STAGED_DTYPES for x in self.outputs) and not self.scatters_elements

    @cached_property
    def prefetched_axis(self) -> str:
        """That of the weights: the operand of a fixed size, or the larger. Windows are left out."""
        is_a = self.symbolic_side == "b" if self.symbolic_side else self.m > self.n
        return "" if (self.a if is_a else self.b)[0].windowed else "m" if is_a else "n"

    @property
    def may_clip(self) -> bool:
        """Whether the sums beyond the matrix's edges have no effect."""
        return not (self.block or self.scheme.in_parts)

    def suits_few_rows(self, tile_n: int) -> bool:
        """float32 with few rows needs the narrowest tile, for its precision and its short code."""
        return not self.scheme.in_parts or min(self.m, self.n) > FEW_ROWS or tile_n <= FEW_ROWS

    @property
    def takes_copy_kinds(self) -> bool:
        is_plain = self.scheme == MmaScheme() and not self.decoded_side
        return is_plain and all(matrix.bits == 16 for matrix in self.a + self.b)

    @cached_property
    def a_bits(self) -> int:
        """The bits of all A operands, for one row and one step of K. Positions take one."""
        bits = sum(matrix.bits for matrix in self.a)
        return bits // 2 + 1 if self.sparse_side == "a" else bits

    @cached_property
    def b_bits(self) -> int:
        return sum(matrix.bits for matrix in self.b)

    @cached_property
    def operand_bytes(self) -> float:
        row = self.m * self.a_bits / self.a[0].reuse + self.n * self.b_bits / self.b[0].reuse
        return self.batch * row * self.k / 8

    @cached_property
    def macs_a_value(self) -> float:
        """The tensor cores' work for one output and one step of K, counted as for 16 bits."""
        if self.scheme.in_parts:
            return self.results * len(PRODUCTS)
        return self.results * max(self.a[0].bits, self.b[0].bits) / 16 / (1 + self.scheme.sparse)

    @cached_property
    def has_scales(self) -> bool:
        return any(matrix.scale_rows for matrix in self.a + self.b)

    @cached_property
    def depth_unit(self) -> int:
        """What `tile_k` is a multiple of, for whole rows of codes, padding, positions or scales."""
        operands = self.a + self.b
        if self.decoded_side:
            periods = (matrix.decoding.period for matrix in operands if matrix.decoding)
            return max(*(TMA.alignment_bytes * 8 // matrix.bits for matrix in operands), *periods)
        padded = any(x.dtype.startswith(("float4", "float6")) and x.bits == 8 for x in operands)
        words = max(1, SCALES_A_WORD * self.scheme.scale_block)
        return TMA.padded_row_values if padded or self.scheme.sparse else words

    @cached_property
    def span_depth(self) -> int:
        """The least `tile_k` that fills the widest swizzle."""
        return max(8 * SWIZZLE_BYTES[-1] // min(x.bits for x in self.a + self.b), self.depth_unit)

    @cached_property
    def channels(self) -> int:
        return self.k // self.taps

    def steps(self, tile_k: int) -> int:
        return self.taps * ceil_div(self.channels, tile_k)

    def packs_a(self, read_a: str) -> bool:
        """Whether the consumers' threads hand A to the MMA."""
        return bool(self.decoded_side) or self.scheme.in_parts or read_a != "none"

    def scales_by_column(self, tile_n: int) -> bool:
        """Whether the columns of one tile may have different block scales."""
        return any(b.scale_rows % tile_n for b in self.b)

    def mma_verdict(self, a: Matrix, b: Matrix, columns: int, ctas: int) -> tuple[int, str | None]:
        form = (a.dtype, b.dtype), (a.transposed, b.transposed)
        return mma_verdict(self.arch, self.scheme, *form, columns, ctas)
