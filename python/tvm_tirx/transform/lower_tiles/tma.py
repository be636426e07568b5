"""Copies whole tiles between tensors and shared memory with TMA, from one warp.

PTX ISA, "cp.async.bulk.tensor" and "cp.reduce.async.bulk.tensor".
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from tvm import ir, tirx

from ...backend.cuda import hardware
from ...backend.cuda.hardware import TMA
from ...backend.cuda.warps import WARP_THREADS
from ...ir.build import Code, constant, elected, local, ptx, ptx_result, rolled, unrolled, when
from ...ir.operation import Operation
from ...ir.rewrite import operations, proves
from ...tile_ir import addressing
from ...tile_ir.addressing import TensorMap
from ...tile_ir.copies import Copy, at_element, block_of, indices_of, pixel_place, tap_place
from ...tile_ir.ops import AdoptMap, Load, Store, mistake
from ...tile_ir.tensors import MAX_EXTENT, has_elements
from ..channels import Barrier, Slot, channel_of, held_offset
from ..hoist_invariants import Invariant
from ..kernel import Kernel
from ..layouts import SharedLayout
from ..lower_descriptors import ScatterRows
from ..multicast import multicast_group
from .runs import Runs

type Issue = Callable[..., Code]  # of a box's shared address, its map, its coordinates and offsets


class KernelMap(Operation):
    """The address of a tensor map that the kernel makes or adopts, for a copy in `channel`."""

    result_dtype = "uint64"
    tensor_map: TensorMap
    channel: str


def coordinates(copy: Copy, row: ir.Expr, column: ir.Expr) -> list[ir.Expr]:
    """TMA's coordinates, innermost first, of a row and column of the copied block."""
    *batch, top, _ = map(constant, copy.origin)
    return [_first_column(copy) + column, top + row, *reversed(batch)]


def _first_column(copy: Copy) -> ir.Expr:
    return _unless_empty(copy, constant(copy.origin[-1]))


def _unless_empty(copy: Copy, column: ir.Expr) -> ir.Expr:
    """The column, or one far out of bounds if the tensor is empty.

    An empty tensor has the map of a small one that is not, so its copies must all miss.
    """
    exists = has_elements(copy.tensor)
    return column if proves(exists) else tirx.Select(exists, column, constant(MAX_EXTENT))


def cache_hint(eviction: str) -> tuple[str, Code, list[ir.Expr]]:
    """For an eviction policy: the opcode's suffix, code that makes it, and its operands."""
    if eviction == "normal":
        return "", None, []
    create = f"createpolicy.fractional.L2::evict_{eviction}.b64"
    code, policy = ptx_result("policy", "uint64", create)
    return ".L2::cache_hint", code, [policy]


def store_opcode(store: Store) -> str:
    kind, combine = ("cp.reduce", f".{store.reduce}") if store.reduce else ("cp", "")
    return f"{kind}.async.bulk.tensor.{len(store.origin)}d.global.shared::cta{combine}.bulk_group"


def load_by_tma(kernel: Kernel, load: Load) -> Iterator[Code]:
    """Load a tile. In a multicast group, each CTA loads some of the rows for all of them."""
    multicast = multicast_group(kernel.plan, load.shared_along)
    boxes = _Boxes.of(kernel, load, multicast.size, multicast.place(kernel.rank))
    channel = channel_of(kernel, load.tile)
    in_runs = load.run and boxes.layout.span_bytes % TMA.shared_alignment_bytes == 0
    in_fours = load.rows is not None and not in_runs and addressing.has_gather4(kernel.arch)

    name = f"cp.async.bulk.tensor.{len(load.tensor.shape)}d.shared::cluster.global"
    name += ".im2col" if load.box.lower_corner else ".tile::gather4" if in_fours else ""
    name += ".mbarrier::complete_tx::bytes"
    barrier, operands = Barrier(channel, Slot(channel, filling=True).call()).call(), []
    if multicast.size > 1:
        name += ".multicast::cluster"
        operands.append(constant(multicast.mask(kernel.rank), "uint16"))
    if kernel.plan.cta_group > 1:
        name += ".cta_group::2"
    hint, setup, policy = cache_hint(load.eviction)

    def issue(address: ir.Expr, *place: ir.Expr) -> Code:
        count = len(place) - len(load.offsets or ())
        return ptx(
            name + hint, address, *place[:count], barrier, *place[count:], *operands, *policy
        )

    yield boxes.find_map()
    if load.rows is None:
        yield elected(setup, boxes.each(issue), boxes.report_clipped(barrier))
    elif in_runs:
        yield setup, boxes.in_runs(load, issue)
    else:
        yield setup, boxes.gathered(TMA.gathered_rows if in_fours else 1, issue)


def prefetch_by_tma(kernel: Kernel, load: Load) -> Code:
    """Ask L2 for the boxes that `load_by_tma` will copy."""
    multicast = multicast_group(kernel.plan, load.shared_along)
    boxes = _Boxes.of(kernel, load, multicast.size, multicast.place(kernel.rank))
    hint, setup, policy = cache_hint(load.eviction)
    name = f"cp.async.bulk.prefetch.tensor.{len(load.tensor.shape)}d.L2.global{hint}"
    return elected(setup, boxes.each(lambda _, *place: ptx(name, *place, *policy)))


def store_tile_by_tma(kernel: Kernel, store: Store) -> Code:
    """Store a shared tile. One lane issues all copies, since only it can then wait for them."""
    assert not store.transpose and store.tile.dtype == store.tensor.dtype
    boxes = _Boxes.of(kernel, store)

    def issue(address: ir.Expr, tensor_map: ir.Expr, *place: ir.Expr) -> Code:
        if store.rows is None:
            return ptx(store_opcode(store), tensor_map, *place, address)
        return ScatterRows(tensor_map, place, address, boxes.layout.span_bytes)

    copies = boxes.each(issue) if store.rows is None else boxes.scattered(issue)
    return when(store.enabled, [boxes.find_map(), elected(copies)])


@dataclass(frozen=True, eq=False)
class _Boxes:
    """The boxes that this CTA copies: those of `rows` rows of the tile, from `first_row` on."""

    kernel: Kernel
    copy: Copy
    layout: SharedLayout
    tensor_map: TensorMap
    first_row: ir.Expr
    rows: int

    @classmethod
    def of(cls, kernel: Kernel, copy: Copy, parts: int = 1, part: ir.Expr = 0) -> Self:
        layout = SharedLayout.of(kernel.allocations[copy.tile])
        tensor_map = addressing.cut(copy, layout.panel_columns, layout.bits, layout.swizzle, parts)
        if tensor_map is None or layout.columns % layout.panel_columns:
            raise mistake(
                copy.tile,
                f"TMA cannot cut {copy.tile.name} into aligned boxes {layout.span_bytes} bytes "
                f"wide; give it a multiple of {8 * parts} rows of a multiple of 128 bytes",
            )
        if copy.tensor in kernel.mapped:
            _check_if_adopted(kernel, copy, layout)
        rows = layout.rows // parts
        return cls(kernel, copy, layout, tensor_map, constant(part * rows), rows)

    @cached_property
    def address(self) -> ir.Expr:
        """The map's. `find_map` defines it."""
        is_mapped = self.copy.tensor in self.kernel.mapped
        return tirx.Var("map", "uint64") if is_mapped else self.tensor_map.call()

    def find_map(self) -> Code:
        if self.copy.tensor not in self.kernel.mapped:
            return None
        channel = channel_of(self.kernel, self.copy.tile)
        return tirx.Bind(self.address, KernelMap(self.tensor_map, channel).call())

    def each(self, issue: Issue) -> Iterator[Code]:
        """A clipped load skips the boxes beyond the edge, and has a map for the one at the edge."""
        height = self.tensor_map.rows
        for row in range(0, self.rows, height):
            place = self._place(self.first_row + row)
            if self._rows_left is None:
                yield self._across(constant(row), self.address, place, issue)
                continue
            left, last = tirx.Var("rows_left", "int32"), replace(self.tensor_map, last=True).call()
            is_even = proves(self.copy.tensor.shape[-2] % height == 0)
            address = self.address if is_even else tirx.Select(left < height, last, self.address)
            yield tirx.Bind(left, self._rows_left - self.first_row - row)
            yield when(left > 0, self._across(constant(row), address, place, issue))

    def report_clipped(self, barrier: ir.Expr) -> Code:
        """Count the bytes of the whole tile that no CTA will load as if they had arrived."""
        if self._rows_left is None:
            return None
        rows = self.layout.rows - tirx.max(self._rows_left, 0)
        size = constant(rows * (self.layout.columns * self.copy.tensor.dtype.bits // 8), "uint32")
        scope = "cluster.shared::cluster" if self.kernel.plan.cta_group > 1 else "cta.shared"
        return when(rows > 0, ptx(f"mbarrier.complete_tx.relaxed.{scope}.b64", barrier, size))

    @cached_property
    def _rows_left(self) -> ir.Expr | None:
        """The tensor's rows from the tile's first on, if a clipped load may pass the last."""
        copy, plan = self.copy, self.kernel.plan
        if not (isinstance(copy, Load) and copy.clipped):
            return None
        extent, first = copy.tensor.shape[-2], copy.origin[-2]
        fills_clusters = proves(extent % (self.layout.rows * plan.cluster_m * plan.cluster_n) == 0)
        if fills_clusters or not proves(first % self.tensor_map.rows == 0):
            return None
        return constant(extent) - constant(first)

    def gathered(self, together: int, issue: Issue) -> Iterator[Code]:
        """Load rows by number, `together` to a lane. The numbers are marked for hoisting."""
        for first in range(0, self.rows, WARP_THREADS * together):
            row = first + self.kernel.lane * together
            numbers = [Invariant(self._number(row + i)).call() for i in range(together)]
            whole = first + WARP_THREADS * together <= self.rows
            yield when(whole or row < self.rows, self._across(row, self.address, numbers, issue))

    def in_runs(self, load: Load, issue: Issue) -> Code:
        def copy(row: ir.Expr, tensor_map: ir.Expr, number: ir.Expr) -> Code:
            return self._across(row, tensor_map, [number], issue)

        runs = Runs(load, self.first_row, self.rows, self.tensor_map, copy)
        return runs.gathered(self.kernel.lane)

    def scattered(self, issue: Issue) -> Code:
        def four(group: ir.Expr) -> Iterator[Code]:
            row, numbers = group * TMA.gathered_rows, local("rows", "int32", TMA.gathered_rows)

            def look_up(i: ir.Expr) -> Code:
                return tirx.BufferStore(numbers, self._number(row + i), [i])

            yield tirx.AllocBuffer(numbers), unrolled(TMA.gathered_rows, look_up)
            outer = [numbers[i] for i in range(TMA.gathered_rows)]
            yield self._across(row, self.address, outer, issue)

        return rolled(self.rows // TMA.gathered_rows, four, "group")

    def _across(
        self, row: ir.Expr, tensor_map: ir.Expr, outer: list[ir.Expr], issue: Issue
    ) -> Code:
        """Copy one box in each panel. `outer` has its coordinates, other than the column."""
        kernel, copy, layout = self.kernel, self.copy, self.layout
        start = held_offset(kernel, copy.tile, filling=isinstance(copy, Load))

        def box(panel: ir.Expr) -> Code:
            column = panel * layout.panel_columns
            address = kernel.shared_address(start + layout.offset(self.first_row + row, column))
            first, offsets = _first_column(copy) + column, []
            if isinstance(copy, Load) and copy.offsets:
                *offsets, channel = tap_place(copy, column)
                first = _unless_empty(copy, constant(channel))
            offsets = [constant(offset, "uint16") for offset in reversed(offsets)]
            return issue(address, tensor_map, first, *outer, *offsets)

        return unrolled(layout.columns // layout.panel_columns, box, "panel")

    def _place(self, row: ir.Expr) -> list[ir.Expr]:
        copy = self.copy
        if isinstance(copy, Load) and copy.box.lower_corner:
            place = pixel_place(copy, constant(copy.origin[0]) + row)
            return [Invariant(constant(index)).call() for index in reversed(place)]
        return [constant(index) for index in indices_of(copy, row, constant(0))[-2::-1]]

    def _number(self, row: ir.Expr) -> ir.Expr:
        """The tensor's row for a row of the tile. One that is negative or huge is out of bounds."""
        number = at_element(self.copy.rows, self.first_row + row, constant(0))
        unsigned = number.astype("int64").astype("uint64")
        return constant(tirx.min(unsigned, constant(MAX_EXTENT, "uint64")))


def _check_if_adopted(kernel: Kernel, copy: Copy, layout: SharedLayout) -> None:
    """Refuse a copy through an adopted map unless it has the default box and swizzle."""
    if not any(op.tensor.same_as(copy.tensor) for op in operations(kernel.device, AdoptMap)):
        return
    block = block_of(copy) if copy.rows is None else (1, layout.columns)
    implied = hardware.choose_atom("uint8", addressing.panel_bytes(copy), mn_major=False)
    same_layout = (layout.swizzle, layout.bits) == (implied.swizzle, addressing.shared_bits(copy))
    if block != tuple(map(int, copy.tensor.shape)) or not same_layout:
        raise mistake(
            copy.tensor,
            "a map in memory copies whole blocks in the default swizzle, but the plan or a dot "
            "needs this one split or laid out otherwise; use `make_tensor_descriptor`",
        )
