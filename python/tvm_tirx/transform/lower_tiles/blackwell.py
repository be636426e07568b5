"""Blackwell's dots: one warp issues `tcgen05.mma` for a CTA or a pair, into tensor memory.

PTX ISA, "tcgen05.mma", "Tensor Memory Allocation" and "Matrix fragments for shape .16x256b".
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from tvm import ir, tirx

from ...backend.cuda.hardware import SM, SmemLayoutAtom
from ...backend.cuda.instruction import tcgen05_attrs
from ...backend.cuda.op import tcgen05_mma
from ...backend.cuda.warps import mma_rows
from ...ir import Code, as_operation, constant, elected, local, ptx, unrolled, when
from ...tile_ir.ops import Dot, shape
from ...tile_ir.scale_words import SCALE_ROWS
from ..channels import Channel, Rendezvous, channel_of, channels_of, held_offset
from ..kernel import Kernel
from ..layouts import FragmentLayout, SharedLayout
from ..plan_memory import TENSOR_MEMORY_COLUMNS, TENSOR_MEMORY_MAILBOX
from .mma import TensorCores
from .subtile import Subtile


class Blackwell(TensorCores):
    def __init__(self, kernel: Kernel, registers: dict[tirx.Buffer, tirx.Buffer]) -> None:
        super().__init__(kernel, registers)
        self.base = local("tensor_memory", "uint32")
        self.group = f"cta_group::{kernel.plan.cta_group}"
        self.channels = channels_of(kernel)

    def prepare(self, device: list[tirx.Stmt]) -> Code:
        """Allocate tensor memory after the first rendezvous, and free it at the kernel's end."""
        if TENSOR_MEMORY_COLUMNS not in self.kernel.func.attrs:
            return device
        attributes, first_warp = self.kernel.func.attrs, self.kernel.warp == 0
        columns = constant(int(attributes[TENSOR_MEMORY_COLUMNS]), "uint32")
        mailbox = self.kernel.shared_address(int(attributes[TENSOR_MEMORY_MAILBOX]))
        allocate = (
            ptx(f"tcgen05.alloc.{self.group}.sync.aligned.shared::cta.b32", mailbox, columns),
            ptx(f"tcgen05.relinquish_alloc_permit.{self.group}.sync.aligned"),
        )
        free = ptx(f"tcgen05.dealloc.{self.group}.sync.aligned.b32", self.base[0], columns)
        met = next(i for i, s in enumerate(device) if isinstance(as_operation(s), Rendezvous))
        return (
            device[: met + 1],
            when(first_warp, allocate),
            Rendezvous(cluster=False),
            tirx.AllocBuffer(self.base),
            ptx("ld.shared.b32", self.base[0], mailbox),
            device[met + 1 :],
            Rendezvous(cluster=False),
            when(first_warp, free),
        )

    def issue(self, op: Dot, steps: int) -> Code:
        kernel, (rows, columns) = self.kernel, shape(op.result)
        dtypes = str(op.result.dtype), str(op.a.dtype), str(op.b.dtype)
        form = kernel.plan.cta_group, op.positions is not None, op.scale_dtype or None
        majors = op.transpose_a, not op.transpose_b
        attrs = tcgen05_attrs(kernel.arch, dtypes, majors, columns, *form)
        block_rows = mma_rows(kernel.arch)

        def a(step: ir.Expr, block: ir.Expr) -> ir.Expr:
            if op.a.scope() == "packed":
                column = self._block_start(op.a, block) + step * self.depth(op)
                return self._address(op.a, column // 2, filling=False)
            return self.shared_a(op, block * block_rows, step)

        def mma(step: ir.Expr, block: ir.Expr) -> Code:
            column = self._block_start(op.result, block)
            return tcgen05_mma(
                attrs,
                self._address(op.result, column, filling=not self._channel(op.result).in_place),
                a(step, block),
                self.shared_b(op, step),
                tirx.any(op.accumulate, step > 0),
                **self._side_operands(op, step, block),
            )

        def step_of(step: ir.Expr) -> Code:
            if op.row_block >= 0:
                return mma(step, constant(op.row_block))
            return unrolled(rows // block_rows, partial(mma, step), "block")

        mmas = unrolled(steps, step_of, "step")
        return elected([self._copy(op, tile) for tile in op.side_inputs], mmas)

    def _copy(self, op: Dot, tile: tirx.Buffer) -> Code:
        """Copy scales or 2:4 positions to tensor memory with `tcgen05.cp`, 4 columns at a time."""
        is_positions = tile.same_as(op.positions)
        form, piece_bytes = ("128x128b", 2048) if is_positions else ("32x128b.warpx4", 512)

        def copy(piece: ir.Expr) -> Code:
            source = self.matrix(tile, SmemLayoutAtom.K_INTER, piece * piece_bytes)
            return ptx(f"tcgen05.cp.{self.group}.{form}", self._copied(tile, piece * 4), source)

        size_bytes = SharedLayout.of(self.kernel.allocations[tile]).size_bytes
        return unrolled(size_bytes // piece_bytes, copy, "piece")

    def _side_operands(self, op: Dot, step: ir.Expr, block: ir.Expr) -> dict[str, Any]:
        """The MMA's operands for block scales or 2:4 positions, at one step along K.

        The pieces of a copied tile are ordered by K, and then by blocks of 128 rows.
        """
        rows, columns = (size // SCALE_ROWS for size in shape(op.result))
        if op.positions is not None:
            column = (step // 4 * rows + block) * 4 + step % 4 // 2 * 2
            return {"metadata": self._copied(op.positions, column), "sparsity_selector": step % 2}
        if not op.scale_dtype:
            return {}
        scale = step * (self.depth(op) // op.scale_block)
        return {
            "sfa": self._copied(op.scales_a, (scale // 4 * rows + block) * 4),
            "sfb": self._copied(op.scales_b, scale // 4 * columns * 4),
            "sfa_id": scale % 4,
            "sfb_id": scale % 4,
            "block_size": op.scale_block,
        }

    def _copied(self, tile: tirx.Buffer, column: ir.Expr) -> ir.Expr:
        first = int(self.kernel.allocations[tile].annotations["copy"])
        return self.base[0] + constant(column + first, "uint32")

    def read(self, tile: tirx.Buffer, subtile: Subtile) -> Iterator[Code]:
        if tile.scope() == "tmem":
            filling = self._channel(tile).in_place
            for count, words, address in self._pieces(tile, subtile, filling):
                yield ptx(f"tcgen05.ld.sync.aligned.16x256b.x{count}.b32", *words, address)
            yield ptx("tcgen05.wait::ld.sync.aligned")

    def write(self, tile: tirx.Buffer, subtile: Subtile) -> Iterator[Code]:
        is_sum = tile.scope() == "tmem"
        form = "16x256b" if is_sum else "16x128b"
        for count, words, address in self._pieces(tile, subtile, filling=True):
            yield ptx(f"tcgen05.st.sync.aligned.{form}.x{count}.b32", address, *words)
        yield ptx("tcgen05.wait::st.sync.aligned") if is_sum else None

    def _pieces(
        self, tile: tirx.Buffer, subtile: Subtile, filling: bool
    ) -> Iterator[tuple[int, list[ir.Expr], ir.Expr]]:
        """Cut a subtile into runs of 8 x 2^n columns. Yields 2^n, registers and an address."""
        strip, column, width = subtile.strip, subtile.column, subtile.width
        layout, to_a_word = FragmentLayout(self.kernel, *shape(tile)), 32 // tile.dtype.bits
        lanes = layout.row_in_block(strip) << SM.lane_shift
        while width:
            piece = 1 << (width.bit_length() - 1)
            first = (strip * layout.strip_values + column // 2) // to_a_word
            words = [self.registers[tile][first + i] for i in range(piece // 2 // to_a_word)]
            start = (self._block_start(tile, layout.block(strip)) + column) // to_a_word
            yield piece // 8, words, self._address(tile, lanes + start, filling)
            column, width = column + piece, width - piece

    def _channel(self, tile: tirx.Buffer) -> Channel:
        return self.channels[channel_of(self.kernel, tile)]

    def _block_start(self, tile: tirx.Buffer, block: ir.Expr) -> ir.Expr:
        """The elements of a lane that lie before a block of rows, in its slot."""
        return block * shape(tile)[1] if self._channel(tile).turns == 1 else constant(0)

    def _address(self, tile: tirx.Buffer, within: ir.Expr, filling: bool) -> ir.Expr:
        return self.base[0] + constant(held_offset(self.kernel, tile, filling) + within, "uint32")
