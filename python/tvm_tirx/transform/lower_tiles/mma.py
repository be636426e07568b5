"""What differs between architectures: the MMA, where its result lives, and how that is read."""

from abc import ABC, abstractmethod

from tvm import ir, tirx

from ...backend.cuda import hardware
from ...ir import Code, constant, when
from ...tile_ir.ops import Dot
from ..channels import held_offset
from ..kernel import Kernel
from ..layouts import SharedLayout

_ADDRESS_MASK = 0x3FFFF  # a descriptor holds 18 bits of an address, in units of 16 bytes


class TensorCores(ABC):
    def __init__(self, kernel: Kernel, registers: dict[tirx.Buffer, tirx.Buffer]) -> None:
        self.kernel = kernel
        self.registers = registers  # of each tile that consumers hold or read

    @abstractmethod
    def prepare(self, device: list[tirx.Stmt]) -> Code:
        """Add to the kernel, still made of whole tiles, what its asynchronous dots call for."""

    @abstractmethod
    def issue(self, op: Dot, steps: int) -> Code:
        """The MMAs of a dot's first `steps` steps along K."""

    @abstractmethod
    def read(self, tile: tirx.Buffer, strip: ir.Expr, column: ir.Expr, width: int) -> Code:
        """Bring `width` columns of a strip of a dot's result to the tile's registers."""

    @abstractmethod
    def write(self, tile: tirx.Buffer, strip: ir.Expr, column: ir.Expr, width: int) -> Code:
        """Take `width` columns of a strip of a packed tile from its registers to the MMA."""

    def depth(self, op: Dot) -> int:
        return hardware.mma_depth(
            self.kernel.arch,
            str(op.a.dtype),
            str(op.b.dtype),
            sparse=op.positions is not None,
            scale_dtype=op.scale_dtype or None,
        )

    def shared_a(self, op: Dot, first_row: ir.Expr, step: ir.Expr | int) -> ir.Expr:
        """The descriptor of A, from `first_row`, for one step along K."""
        depth = self.depth(op) // (1 if op.positions is None else 2)
        return self._operand(op.a, first_row, step * depth)

    def shared_b(self, op: Dot, step: ir.Expr | int) -> ir.Expr:
        return self._operand(op.b, 0, op.first_k + step * self.depth(op))

    def dot(self, op: Dot) -> Code:
        """Issue the MMAs of a dot, but for the steps along K that have nothing in them."""
        depth = self.depth(op)
        every, needed = op.depth // depth, -(-op.short_depth // depth)
        if needed in (0, every):
            return self.issue(op, every)
        return when(op.short, self.issue(op, needed), self.issue(op, every))

    def _operand(self, tile: tirx.Buffer, first: ir.Expr | int, k: ir.Expr | int) -> ir.Expr:
        layout = SharedLayout.of(self.kernel.allocations[tile])
        assert layout.atom is not None
        within = layout.offset(k, first) if layout.atom.mn_major else layout.offset(first, k)
        return self.matrix(tile, layout.atom, within)

    def matrix(self, tile: tirx.Buffer, atom: hardware.SmemLayoutAtom, within: ir.Expr) -> ir.Expr:
        """The descriptor of what starts `within` bytes into the held slot of `tile`."""
        panel_bytes = SharedLayout.of(self.kernel.allocations[tile]).panel_bytes
        fields = hardware.matrix_descriptor(self.kernel.arch, atom, panel_bytes)
        base = (self.kernel.names["shared"] & constant(_ADDRESS_MASK, "uint32")) >> 4
        offset = (held_offset(self.kernel, tile, filling=False) + within) // 16
        # The address cannot carry into the upper word, so 32-bit arithmetic is enough.
        low = base + constant(fields & 0xFFFFFFFF, "uint32") + constant(offset, "uint32")
        return constant(fields >> 32 << 32, "uint64") | constant(low, "uint64")
