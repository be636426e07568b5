"""Fill operand tiles in shared memory: by TMA, or by a warpgroup where TMA cannot."""

from collections.abc import Iterator
from itertools import batched

from tvm import ir, tirx

from ...ir import (
    Code,
    Operation,
    constant,
    elected,
    kept_rolled,
    local,
    ptx,
    serial,
    substitute,
    unrolled,
    when,
)
from ...planner.teams import team_along
from ...planner.warps import WARP_THREADS, WARPGROUP_WARPS
from ...tile.ops import Elementwise, Load
from ..channels import Barrier, Slot, channel_of, held_offset
from ..kernel import Kernel
from ..layouts import SharedLayout
from .memory import GlobalMemory, pack, store_shared

_MAX_BOX_ROWS = 256
_VECTOR_BITS = 128


class TensorMap(Operation):
    """The address of a map of `tensor` with a box `rows` by `columns`. The launcher encodes it."""

    result_dtype = "uint64"
    tensor: tirx.Buffer
    rows: int
    columns: int
    swizzle: int
    written: bool
    padded: bool = False


def coordinates(origin: tuple[ir.Expr, ...], row: ir.Expr, column: ir.Expr) -> list[ir.Expr]:
    """A place within the tile at `origin`, innermost first as TMA takes it."""
    *batch, top, left = map(constant, origin)
    return [left + column, top + row, *reversed(batch)]


def load_by_tma(kernel: Kernel, load: Load) -> Code:
    """CTAs that share a tile each fetch some of its rows, and multicast them to the rest."""
    layout = SharedLayout.of(kernel.allocations[load.tile])
    channel = channel_of(kernel, load.tile)
    team = team_along(kernel.plan, load.shared_along)
    own_rows = layout.rows // team.size
    box_rows = max(n for n in range(1, _MAX_BOX_ROWS + 1) if own_rows % n == 0)
    padded = layout.bits > load.tile.dtype.bits
    tensor_map = TensorMap(
        load.tensor, box_rows, layout.panel_columns, layout.swizzle, False, padded
    )

    name = f"cp.async.bulk.tensor.{len(load.origin)}d.shared::cluster.global"
    name += ".mbarrier::complete_tx::bytes"
    operands = [Barrier(channel, Slot(channel, filling=True).call()).call()]
    setup: Code = None
    if team.size > 1:
        name += ".multicast::cluster"
        operands.append(constant(team.mask(kernel.rank), "uint16"))
    if kernel.plan.cta_group > 1:
        name += ".cta_group::2"
    if load.eviction != "normal":
        name += ".L2::cache_hint"
        policy = local("policy", "uint64")
        create = ptx(f"createpolicy.fractional.L2::evict_{load.eviction}.b64", policy[0])
        setup = tirx.AllocBuffer(policy), create
        operands.append(policy[0])

    def copy(panel: ir.Expr, box: ir.Expr) -> Code:
        row = team.place(kernel.rank) * own_rows + box * box_rows
        column = panel * layout.panel_columns
        offset = held_offset(kernel, load.tile, filling=True) + layout.offset(row, column)
        place = coordinates(load.origin, row, column)
        return ptx(name, kernel.shared_address(offset), tensor_map.call(), *place, *operands)

    copies = unrolled(
        layout.columns // layout.panel_columns,
        lambda panel: unrolled(own_rows // box_rows, lambda box: copy(panel, box), "box"),
        "panel",
    )
    return elected(setup, copies)


def fill_by_threads(kernel: Kernel, memory: GlobalMemory, op: Elementwise) -> Code:
    """Each thread computes 16 bytes of a row at a time."""
    layout = SharedLayout.of(kernel.allocations[op.tile])
    threads = WARPGROUP_WARPS * WARP_THREADS
    thread = kernel.warp % WARPGROUP_WARPS * WARP_THREADS + kernel.lane
    width = _VECTOR_BITS // layout.bits
    per_row = layout.columns // width
    vectors = layout.rows * per_row

    def fill(vector: ir.Expr) -> Iterator[Code]:
        row, column = vector // per_row, vector % per_row * width
        values = local("values", op.tile.dtype, width)

        def compute(i: ir.Expr) -> Code:
            value = substitute(op.value, op.at(row, column + i))
            return tirx.BufferStore(values, memory.read_all(value), [i])

        yield tirx.AllocBuffer(values), unrolled(width, compute)
        words = [pack(word) for word in batched((values[i] for i in range(width)), width // 4)]
        offset = held_offset(kernel, op.tile, filling=True) + layout.swizzled_offset(row, column)
        yield store_shared(kernel.shared_address(offset), words)

    def round_of(number: ir.Expr) -> Code:
        vector = number * threads + thread
        return when(vectors % threads == 0 or vector < vectors, fill(vector))

    return kept_rolled(serial(-(-vectors // threads), round_of, "round"))
