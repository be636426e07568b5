"""Lower a run of operations on register tiles together, one subtile at a time.

Only a subtile's worth of each intermediate tile is then live, and stores start early.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import tvm_ffi
from tvm import ir, tirx

from ...backend.cuda.warps import SUBTILE_ROW_BYTES
from ...ir import Code, variables
from ...tile_ir import ops
from ...tile_ir.ops import Elementwise, Reduce, Store, SumSplits
from ..layouts import FragmentLayout
from .combine import ClusterCombine, Combine, ScratchCombine
from .elements import ElementReader, compute_block, compute_subtile, reduce_blocks
from .memory import GlobalMemory
from .mma import TensorCores
from .pairs import compute_pairs, read_matrices
from .stores import is_staged, store_directly, store_staged
from .subtile import Subtile, every_subtile
from .wide_reads import with_wide_reads

type FragmentOp = Elementwise | Reduce | Store | SumSplits


@dataclass(frozen=True, eq=False)
class FusedRun:
    """Consecutive operations on register tiles of one shape, lowered in one loop."""

    steps: list[FragmentOp]
    cores: TensorCores
    memory: GlobalMemory

    @property
    def layout(self) -> FragmentLayout:
        return FragmentLayout(self.cores.kernel, *ops.shape(self.steps[0].tile))

    @cached_property
    def _combine(self) -> Combine | None:
        sums = [op for op in self.steps if isinstance(op, SumSplits)]
        kind = ClusterCombine if self.cores.kernel.plan.split_k > 1 else ScratchCombine
        return kind(sums, self.cores, self._subtile_bits) if sums else None

    @cached_property
    def _blocks(self) -> dict[tirx.Buffer, int]:
        """The tiles that are constant over aligned blocks of columns, with the block's width."""
        sizes = {op.tile: op.block for op in self.steps if isinstance(op, Reduce)}
        for op in self.steps:
            if isinstance(op, Elementwise) and (reads := ops.read_tiles(op)):
                on_their_own = tvm_ffi.structural_map(op.value, (ir.TensorLoad, _without_place))
                if set(reads) <= set(sizes) and op.column not in variables(on_their_own):
                    sizes[op.tile] = min(sizes[tile] for tile in reads)
        return sizes

    @property
    def _subtile_bits(self) -> int:
        """The bits of an element that set the subtiles' width. 8 holds whole blocks of any size."""
        stored = [op.tensor.dtype.bits for op in self.steps if isinstance(op, Store)]
        return 8 if self._blocks else max([16, *stored])

    def lower(self, then: Callable[[Subtile], Code] = lambda _: None) -> Code:
        """`then` gives more code for each subtile, to follow the run's own."""

        def compute(subtile: Subtile) -> Code:
            return self._compute(subtile), then(subtile)

        if self._combine:
            own, every = (
                sum(isinstance(x, Store) for x in steps)
                for steps in (self.steps, self.cores.kernel.ops)
            )
            assert own == every, "a store outside this run would write sums that are not finished"
            return self._combine.around(compute)
        return every_subtile(self.layout, self._subtile_bits, compute)

    def _compute(self, subtile: Subtile) -> Iterator[Code]:
        read = dict.fromkeys(tile for op in self.steps for tile in ops.read_tiles(op))
        yield [self.cores.read(tile, subtile) for tile in read]
        elements = ElementReader(self.cores, self.memory)
        for op in self.steps:
            if isinstance(op, Elementwise) and (size := self._blocks.get(op.tile)):
                yield [compute_block(op, elements, block) for block in subtile.parts(size)]
            elif isinstance(op, Elementwise) and ops.MATRICES in self.cores.kernel.notes(op.tile):
                yield read_matrices(op, elements, subtile)
            elif isinstance(op, Elementwise) and ops.is_decoded(op):
                yield compute_pairs(op, elements, subtile)
            elif isinstance(op, Elementwise):
                number = tirx.Var("number", "int32")
                reads, formula = with_wide_reads(op, number, elements, subtile)
                yield reads, compute_subtile(replace(op, value=formula), number, elements, subtile)
            elif isinstance(op, Reduce):
                yield [reduce_blocks(op, self.cores, block) for block in subtile.parts(op.block)]
            elif isinstance(op, SumSplits):
                assert self._combine
                yield self._combine.add_others(op.tile, subtile)
            elif is_staged(op, self.cores.kernel):
                for part in subtile.parts(SUBTILE_ROW_BYTES * 8 // op.tensor.dtype.bits):
                    yield store_staged(op, elements, part)
            elif op.every > 1:
                for run in subtile.parts(op.every):
                    yield store_directly(op, elements, run.parts(8)[0])
            else:
                yield store_directly(op, elements, subtile)
        written = dict.fromkeys(op.tile for op in self.steps if isinstance(op, Elementwise))
        yield [self.cores.write(tile, subtile) for tile in written if tile.scope() == "tmem"]


def _without_place(load: ir.TensorLoad) -> ir.Expr:
    return load.source[0, 0] if ops.is_tile(load.source) else load
