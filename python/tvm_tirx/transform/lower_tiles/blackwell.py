"""tcgen05: one warp issues the MMAs of a CTA or of a pair, into tensor memory."""

from collections.abc import Iterator
from functools import partial

from tvm import ir, tirx
from tvm.script import tirx as T

from ...backend.cuda.op import TCGen05InstrDescriptorAttrs, instr_descriptor
from ...ir import Code, as_operation, constant, elected, local, ptx, unrolled, when
from ...planner.warps import mma_rows
from ...tile.ops import Dot, shape
from ..channels import Rendezvous, held_offset
from ..kernel import Kernel
from ..layouts import FragmentLayout
from ..plan_memory import TENSOR_MEMORY_COLUMNS, TENSOR_MEMORY_MAILBOX
from .mma import TensorCores

_LANE_SHIFT = 16  # a tensor-memory address is a lane, then 16 bits of column


class Blackwell(TensorCores):
    def __init__(self, kernel: Kernel, registers: dict[tirx.Buffer, tirx.Buffer]) -> None:
        super().__init__(kernel, registers)
        self.base = local("tensor_memory", "uint32")
        self.group = f"cta_group::{kernel.plan.cta_group}"

    def prepare(self, device: list[tirx.Stmt]) -> Code:
        """Hold tensor memory from when the CTAs have met until they all have finished."""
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
        rows, columns = shape(op.result)
        block_rows, depth, ctas = (
            mma_rows(self.kernel.arch),
            self.depth(op),
            self.kernel.plan.cta_group,
        )
        attrs = TCGen05InstrDescriptorAttrs(
            d_dtype=str(op.result.dtype),
            a_dtype=str(op.a.dtype),
            b_dtype=str(op.b.dtype),
            M=block_rows * ctas,
            N=columns,
            K=depth,
            trans_a=op.transpose_a,
            trans_b=not op.transpose_b,
            n_cta_groups=ctas,
        )
        attrs.check(self.kernel.arch)

        def mma(step: ir.Expr, block: ir.Expr) -> Code:
            return ptx(
                f"tcgen05.mma.{self.group}.kind::{attrs.kind}",
                self._address(op.result, block * columns, filling=True),
                self.matrix(op.a, block * block_rows, step * depth),
                self.matrix(op.b, 0, step * depth),
                instr_descriptor(attrs),
                *[0] * (4 * ctas),  # no lane of the result is masked off
                T.ptx.pred(tirx.any(op.accumulate, step > 0)),
            )

        blocks = rows // block_rows
        return elected(
            unrolled(steps, lambda k: unrolled(blocks, partial(mma, k), "block"), "step")
        )

    def read(
        self, tile: tirx.Buffer, strip: ir.Expr, column: ir.Expr, width: int
    ) -> Iterator[Code]:
        layout = FragmentLayout(self.kernel, *shape(tile))
        start = layout.block(strip // layout.strips_per_block) * layout.columns
        start += layout.row_in_block(strip) << _LANE_SHIFT
        while width:
            piece = 1 << (width.bit_length() - 1)
            first = strip * layout.strip_values + column // 2
            yield ptx(
                f"tcgen05.ld.sync.aligned.16x256b.x{piece // 8}.b32",
                *(self.registers[tile][first + i] for i in range(piece // 2)),
                self._address(tile, start + column, filling=False),
            )
            column, width = column + piece, width - piece
        yield ptx("tcgen05.wait::ld.sync.aligned")

    def _address(self, tile: tirx.Buffer, within: ir.Expr, filling: bool) -> ir.Expr:
        return self.base[0] + constant(held_offset(self.kernel, tile, filling) + within, "uint32")
