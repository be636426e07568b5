"""What one kernel is made of, read from its IR between the passes."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from tvm import ir, tirx

from ..backend.cuda import hardware, op
from ..backend.cuda.warps import WARPGROUP_WARPS, divide_registers
from ..driver.passes import PASSES
from ..ir import collect
from ..plan import requested_fields
from ..planner.search import ranked_plans
from ..planner.variants import Source, space_of
from ..problem import Problem
from ..problem.problem import as_text
from ..tile_ir.ops import Dot, is_tile, shape
from ..transform.blocked_layout import SPREADS, BlockedLayout
from ..transform.channels import Channel, channels_of
from ..transform.kernel import Kernel
from ..transform.layouts import SharedLayout
from ..transform.plan_memory import TENSOR_MEMORY_COLUMNS
from ..transform.specialise_warps.roles import WarpRole, warps_by_role

_RIVALS = 3


@dataclass(frozen=True, eq=False)
class Anatomy:
    source: tirx.PrimFunc
    program: tirx.PrimFunc
    planned: Source | None

    @property
    def problem(self) -> Problem | None:
        return self.planned if isinstance(self.planned, Problem) else None

    @cached_property
    def stages(self) -> dict[str, tirx.PrimFunc]:
        """The function after each pass, by its name."""
        return dict(self._run_passes())

    @cached_property
    def placed(self) -> Kernel:
        """The kernel once each tile has its memory and layout, which takes only a few passes."""
        return Kernel.of(next(f for name, f in self._run_passes() if name == "assign_layouts"))

    def _run_passes(self) -> Iterator[tuple[str, tirx.PrimFunc]]:
        yield "tile_program", (func := self.program)
        for run in PASSES:
            yield run.__name__, (func := run(func))

    @cached_property
    def kernel(self) -> Kernel:
        return Kernel.of(self.stages["plan_memory"])

    @property
    def channels(self) -> dict[Channel, list[tirx.AllocBuffer]]:
        rings = [x for x in self.kernel.allocations.values() if is_tile(x.buffer)]
        return {
            channel: [ring for ring in rings if ring.annotations.get("channel") == name]
            for name, channel in channels_of(self.kernel).items()
        }

    def layouts(self) -> dict[str, SharedLayout]:
        """Of the tiles in shared memory that have a layout of their own."""
        return {str(ring.buffer.name): SharedLayout.of(ring) for ring in self._shared_rings}

    @property
    def _shared_rings(self) -> list[tirx.AllocBuffer]:
        return [x for rings in self.channels.values() for x in rings if "bits" in x.annotations]

    def sections(self) -> dict[str, list[str]]:
        parts = {
            "Why this plan": self._reasons(),
            "Roles": self._roles(),
            "Blocked tiles": self._blocked_tiles(),
            "Channels": self._channels(),
            "Budgets": self._budgets(),
            "Descriptors": self._descriptors(),
        }
        found = {title: list(dict.fromkeys(lines)) for title, lines in parts.items()}
        return {title: lines for title, lines in found.items() if lines}

    def _reasons(self) -> Iterator[str]:
        # A user's program carries the whole plan by now, and its source only what they fixed.
        is_users = isinstance(self.planned, tirx.PrimFunc | None)
        source, fixed = self.program if is_users else self.planned, requested_fields(self.source)
        given = f" with the given {', '.join(fixed)}" if fixed else ""
        yield f"Of the legal plans{given}, the cost model expects it to take least time:"
        for rival in ranked_plans(
            space_of(source, self.kernel.arch, {}, fixed), fixed, 1 + _RIVALS
        ):
            yield f"{rival.microseconds:8.1f} us  {rival.plan}"

    def _roles(self) -> Iterator[str]:
        if (plan := self.kernel.plan).threads:
            yield f"one for all: {plan.team_threads} threads to a work item, {plan.items} to a CTA"
            return
        warps, consumers = warps_by_role(self.kernel), self.kernel.plan.consumers
        helpers = -(-sum(warps.values()) // WARPGROUP_WARPS) - consumers
        registers = divide_registers(
            self.kernel.arch, consumers, helpers, WarpRole.COPIER in warps, plan.occupancy
        )
        for role, count in warps.items():
            each = registers.consumer if role is WarpRole.CONSUMER else registers.helper
            yield f"{role}: {count} warp{'s' * (count > 1)}, up to {each} registers a thread"

    def _blocked_tiles(self) -> Iterator[str]:
        for tile, allocation in self.kernel.allocations.items():
            if SPREADS in allocation.annotations:
                rows, columns = BlockedLayout.of(allocation).axes
                threads, vector = (
                    f"{rows.threads} x {columns.threads}",
                    rows.vector * columns.vector,
                )
                spread = f"over {threads} threads, in vectors of {vector}"
                yield f"{described(tile)}: {'exchanged' if tile.scope() == 'shared' else spread}"

    def _channels(self) -> Iterator[str]:
        for channel, rings in self.channels.items():
            tiles = ", ".join(described(ring.buffer) for ring in rings) or "no data"
            way = f"{channel.filler} to {channel.drainer}"
            along = " and ".join(channel.multicast)
            shared = f", multicast along {along}" if along else ""
            yield f"{channel.name}: {way}{shared}, {channel.slots} x ({tiles})"

    def _budgets(self) -> Iterator[str]:
        kernel, limits = self.kernel, hardware.limits(self.kernel.arch)
        notes = collect(kernel.device, tirx.AttrStmt)
        used = sum(int(x.value) for x in notes if x.attr_key == "tirx.dyn_smem_bytes")
        yield f"shared memory: {used} of {limits.shared_bytes} bytes"
        if columns := kernel.func.attrs.get(TENSOR_MEMORY_COLUMNS):
            yield f"tensor memory: {int(columns)} of {limits.tensor_memory_columns} columns"

    def _descriptors(self) -> Iterator[str]:
        for call in filter(op.carries_descriptor, collect(self.stages["build_launcher"], ir.Call)):
            if op.ENCODE_TENSOR_MAP.same_as(call.op):
                operands = op.operands_of(call)
                sizes = (f"{x}=({', '.join(map(as_text, operands[x]))})" for x in ("dims", "box"))
                yield f"{operands['name']}: {call.attrs!r}, {', '.join(sizes)}"
            else:
                yield f"MMA {call.attrs.encode():#010x}: {call.attrs!r}"
        dots = (dot for dot in self.kernel.ops if isinstance(dot, Dot))
        read_by_mma = {tile for dot in dots for tile in (dot.a, dot.b)}
        for ring in self._shared_rings:
            layout = SharedLayout.of(ring)
            if layout.atom and ring.buffer in read_by_mma:
                word = hardware.matrix_descriptor(self.kernel.arch, layout.atom, layout.panel_bytes)
                yield f"{ring.buffer.name} {word:#018x} and its address: {layout.atom.name}"


def described(tile: tirx.Buffer) -> str:
    return "{} {} x {} {}".format(tile.name, *shape(tile), tile.dtype)
