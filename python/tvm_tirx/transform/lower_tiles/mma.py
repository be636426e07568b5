"""`TensorCores`, the interface behind which Hopper's and Blackwell's dots differ."""

from abc import ABC, abstractmethod

from tvm import ir, tirx

from ...backend.cuda import hardware
from ...ir import Code, constant, pinned, seq, substitute, when
from ...tile_ir.ops import SLOTS, Dot
from ..channels import held_offset
from ..kernel import Kernel
from ..layouts import SharedLayout
from .subtile import Subtile

_FEW_STEPS = 8  # whose descriptors stay in uniform registers


class TensorCores(ABC):
    def __init__(self, kernel: Kernel, registers: dict[tirx.Buffer, tirx.Buffer]) -> None:
        self.kernel = kernel
        self.registers = registers  # of each tile that consumers hold or read

    @abstractmethod
    def prepare(self, device: list[tirx.Stmt]) -> Code:
        """Add the waits or allocations that dots need, before their tiles are lowered."""

    @abstractmethod
    def issue(self, op: Dot, steps: int) -> Code:
        """The MMAs of a dot's first `steps` steps along K."""

    def read(self, tile: tirx.Buffer, subtile: Subtile) -> Code:
        """Load a subtile into registers, unless it is there already."""
        return None

    def write(self, tile: tirx.Buffer, subtile: Subtile) -> Code:
        """Move a subtile of a packed A or a sum to where the MMA reads it, unless it is there."""
        return None

    def depth(self, op: Dot) -> int:
        arch, sparse = self.kernel.arch, op.positions is not None
        a, b = str(op.a.dtype), str(op.b.dtype)
        return hardware.mma_depth(arch, a, b, sparse=sparse, scale_dtype=op.scale_dtype or None)

    def shared_a(self, op: Dot, first_row: ir.Expr, step: ir.Expr | int) -> ir.Expr:
        """The descriptor of A, from `first_row`, for one step along K."""
        depth = self.depth(op) // (1 if op.positions is None else 2)
        return self._operand(op.a, op.transpose_a, first_row, step * depth)

    def shared_b(self, op: Dot, step: ir.Expr | int) -> ir.Expr:
        return self._operand(op.b, not op.transpose_b, 0, op.first_k + step * self.depth(op))

    def dot(self, op: Dot) -> Code:
        """Issue a dot's MMAs, skipping the last steps along K when they hold only zeros."""
        depth = self.depth(op)
        every, needed = op.depth // depth, -(-op.short_depth // depth)
        if needed not in (0, every):
            return when(op.short, self.issue(op, needed), self.issue(op, every))
        stays = op.a.scope() == "shared" and self.kernel.notes(op.a).get(SLOTS) == 1
        if not (stays and every > _FEW_STEPS):
            return self.issue(op, every)
        # Without the pin, the compiler keeps each descriptor of an A that never moves, and spills.
        pin, base = pinned("base", constant(start := self.kernel.names["shared"]))
        return pin, substitute(seq(self.issue(op, every)), {start: constant(base, "uint32")})

    def _operand(
        self, tile: tirx.Buffer, mn_major: bool, first: ir.Expr | int, k: ir.Expr | int
    ) -> ir.Expr:
        layout = SharedLayout.of(self.kernel.allocations[tile])
        atom = layout.atom
        assert atom is not None
        if atom.mn_major != mn_major:  # Another dot takes it the other way round.
            atom = hardware.choose_atom(str(tile.dtype), atom.span_bytes, mn_major)
        within = layout.offset(k, first) if mn_major else layout.offset(first, k)
        return self.matrix(tile, atom, within)

    def matrix(self, tile: tirx.Buffer, atom: hardware.SmemLayoutAtom, within: ir.Expr) -> ir.Expr:
        """The 64-bit matrix descriptor for the data `within` bytes into `tile`'s held slot."""
        panel_bytes = SharedLayout.of(self.kernel.allocations[tile]).panel_bytes
        fields = hardware.matrix_descriptor(self.kernel.arch, atom, panel_bytes)
        mask = constant(hardware.SM.descriptor_address_limit - 1, "uint32")
        base = (self.kernel.names["shared"] & mask) >> 4
        offset = (held_offset(self.kernel, tile, filling=False) + within) // 16
        # The address cannot carry into the upper word, so 32-bit arithmetic is enough.
        low = base + constant(fields & 0xFFFFFFFF, "uint32") + constant(offset, "uint32")
        return constant(fields >> 32 << 32, "uint64") | constant(low, "uint64")
