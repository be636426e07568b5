"""Place every ring of tiles and every barrier, in shared memory or in tensor memory.

    channel("operands", slots=4)        becomes        pool: shared[196672]
    a {channel: "operands"}                            channel("operands", 4, barriers=196608)
    b {channel: "operands"}                            a {offset: 0, step: 16384}
                                                       b {offset: 65536, step: 32768}

The planner only estimates these sizes. Here they are exact, and an excess raises `ScheduleError`.
"""

from collections import Counter
from dataclasses import dataclass, field, replace

import tvm_ffi
from tvm import tirx
from tvm.script import tirx as T

from ..backend.cuda import hardware
from ..backend.cuda.hardware import SM
from ..backend.cuda.warps import mma_rows
from ..errors import ScheduleError
from ..ir import Code, as_operation, seq
from ..ir.powers import next_power_of_2
from ..tile_ir.ops import EXCHANGE, Dot, is_tile, shape
from .channels import STAGING, Channel, channels_of
from .kernel import Kernel
from .layouts import SharedLayout
from .tensor_runs import VECTOR_BYTES

TENSOR_MEMORY_COLUMNS = "tvm_tirx.tensor_memory_columns"
TENSOR_MEMORY_MAILBOX = "tvm_tirx.tensor_memory_mailbox"
_WIDEST_SWIZZLE_PERIOD = hardware.SmemLayoutAtom.K_SW128.period_bytes


@dataclass
class _Arena:
    name: str
    unit: str
    limit: int
    used: int = 0
    takers: list[str] = field(default_factory=list)

    def take(self, name: str, size: int, alignment: int) -> int:
        offset = -(-self.used // alignment) * alignment
        self.used = offset + size
        self.takers.append(f"{name} {size}")
        return offset

    def check(self) -> None:
        if self.used > self.limit:
            raise ScheduleError(
                f"the kernel needs {self.used} {self.unit} of {self.name} and the limit is "
                f"{self.limit} ({', '.join(self.takers)}); use smaller tiles or shorter rings"
            )


def plan_memory(func: tirx.PrimFunc) -> tirx.PrimFunc:
    kernel = Kernel.of(func)
    limits = hardware.limits(kernel.arch)
    shared = _Arena("shared memory", "bytes", limits.shared_bytes)
    tensor = _Arena("tensor memory", "columns", limits.tensor_memory_columns)
    if kernel.plan.threads:
        return _for_exchanges(kernel, shared).to_func()
    channels = channels_of(kernel)

    rings = [s for s in kernel.device if isinstance(s, tirx.AllocBuffer) and is_tile(s.buffer)]
    side_inputs = _bytes_to_a_column(kernel)
    placed = _overlaid([ring for ring in rings if EXCHANGE in ring.annotations], shared)
    # The strictest alignment goes first, so that none is paid for with padding.
    for ring in sorted(
        (r for r in rings if r.buffer not in placed), key=lambda r: -_slot(kernel, r)[1]
    ):
        step, alignment = _slot(kernel, ring)
        channel = channels[str(ring.annotations["channel"])]
        step //= channel.turns
        arena = tensor if kernel.in_tensor_memory(ring.buffer) else shared
        offset = arena.take(ring.buffer.name, step * channel.slots, alignment)
        notes = {**ring.annotations, "offset": offset, "step": step}
        if ring.buffer in side_inputs and kernel.has_tensor_memory:
            # As in CUTLASS, one copy serves all stages. The ISA orders only a copy before an MMA.
            columns = SharedLayout.of(ring).size_bytes // side_inputs[ring.buffer]
            notes["copy"] = tensor.take(ring.buffer.name, columns, 4)
        placed[ring.buffer] = tirx.AllocBuffer(ring.buffer, notes)

    device = [
        placed.get(x.buffer, x) if isinstance(x, tirx.AllocBuffer) else _with_barriers(x, shared)
        for x in kernel.device
    ]
    attributes = {}
    if tensor.used:
        needed = max(tensor.used, SM.min_tensor_memory_columns)
        attributes[TENSOR_MEMORY_COLUMNS] = next_power_of_2(needed)
        attributes[TENSOR_MEMORY_MAILBOX] = shared.take("tensor-memory address", 4, 4)
    shared.check()
    tensor.check()
    kernel = kernel.with_device(device).with_preamble(_pool(max(shared.used, 1)))
    return kernel.to_func().with_attr(attributes)


def _with_barriers(stmt: tirx.Stmt, shared: _Arena) -> Code:
    channel = as_operation(stmt)
    if not isinstance(channel, Channel) or channel.drainer == "tma":
        return stmt
    size = 2 * channel.barrier_pairs * SM.barrier_bytes
    return replace(channel, barriers=shared.take("barriers", size, SM.barrier_bytes))


def _for_exchanges(kernel: Kernel, shared: _Arena) -> Kernel:
    """A blocked kernel has no rings. A tile in shared memory has a slot for each item."""
    tiles = [x for x in kernel.allocations.values() if x.buffer.scope() == "shared"]
    items = kernel.plan.items
    placed = _overlaid([tile for tile in tiles if EXCHANGE in tile.annotations], shared, items)
    for tile in (tile for tile in tiles if tile.buffer not in placed):
        step = -(-SharedLayout.of(tile).size_bytes // VECTOR_BYTES) * VECTOR_BYTES
        notes = {"offset": shared.take(tile.buffer.name, step * items, VECTOR_BYTES), "step": step}
        placed[tile.buffer] = tirx.AllocBuffer(tile.buffer, {**tile.annotations, **notes})
    device = seq(_with_barriers(stmt, shared) for stmt in kernel.device)
    shared.check()
    body = tvm_ffi.structural_map(device, (tirx.AllocBuffer, lambda x: placed.get(x.buffer, x)))
    return kernel.with_device(body).with_preamble(_pool(shared.used) if tiles else None)


def _overlaid(
    exchanges: list[tirx.AllocBuffer], shared: _Arena, slots: int = 1
) -> dict[tirx.Buffer, tirx.Stmt]:
    """Only one step's tiles are exchanged at a time, so each step's start at the same place.

    Work items pass through the steps in their own time, so each has a slot that holds any step.
    """
    offsets, sizes = {}, Counter[int]()
    for ring in exchanges:
        step, period = int(ring.annotations[EXCHANGE]), _WIDEST_SWIZZLE_PERIOD
        offsets[ring] = shared.used + sizes[step]
        sizes[step] += -(-SharedLayout.of(ring).size_bytes // period) * period
    if size := max(sizes.values(), default=0):
        shared.take("exchanges between threads", size * slots, 1)
    notes = {"step": size * (slots > 1)}
    return {
        ring.buffer: tirx.AllocBuffer(ring.buffer, {**ring.annotations, "offset": at, **notes})
        for ring, at in offsets.items()
    }


def _bytes_to_a_column(kernel: Kernel) -> dict[tirx.Buffer, int]:
    """For each tile that a dot copies to tensor memory. Scales repeat in each quarter of it."""
    return {
        tile: 512 if tile.same_as(dot.positions) else 128
        for dot in kernel.ops
        if isinstance(dot, Dot)
        for tile in dot.side_inputs
    }


def _slot(kernel: Kernel, ring: tirx.AllocBuffer) -> tuple[int, int]:
    """The size and the alignment of one slot."""
    if kernel.in_tensor_memory(ring.buffer):
        rows, columns = shape(ring.buffer)
        return rows // mma_rows(kernel.arch) * columns * ring.buffer.dtype.bits // 32, 8
    layout = SharedLayout.of(ring)
    # Staging holds subtiles of several layouts in turn.
    staging = ring.annotations["channel"] == STAGING
    return layout.slot_bytes, _WIDEST_SWIZZLE_PERIOD if staging else layout.alignment_bytes


def _pool(size_bytes: int) -> Code:
    pool = tirx.decl_buffer(
        (size_bytes,), "uint8", "pool", scope="shared.dyn", data_alignment=_WIDEST_SWIZZLE_PERIOD
    )
    return (
        tirx.AllocBuffer(pool),
        tirx.AttrStmt(0, "tirx.dyn_smem_bytes", tirx.const(size_bytes, "int64"), tirx.Evaluate(0)),
        tirx.Bind(tirx.Var("shared", "uint32"), T.cuda.cvta_generic_to_shared(pool.ptr_to([0]))),
    )
