"""Find the tiles that cross from one role to another, and put them in channels."""

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import accumulate, permutations
from math import prod
from typing import Any

from tvm import tirx

from ...errors import ScheduleError
from ...ir import Code, map_blocks, seq, statements
from ...tile_ir import ops
from ...tile_ir.ops import Dot, Load, as_tile_op, tile_ops
from ...tile_ir.program import Uses
from ...tile_ir.turns import turns_of
from ..channels import Acquire, Channel, Publish, Release, Wait
from ..kernel import Kernel
from .lend import with_loans
from .roles import WarpRole, role_of, warps_by_role, warps_of

_NAMES = {
    WarpRole.PRODUCER: "operands",
    WarpRole.COPIER: "copies",
    WarpRole.GATHERER: "rows",
    WarpRole.MMA: "accumulators",
}
_FILLERS = {WarpRole.PRODUCER: "tma", WarpRole.GATHERER: "cp.async", WarpRole.MMA: "tcgen05"}
_DRAINERS = {WarpRole.MMA: "tcgen05", WarpRole.STORER: "storer"}


@dataclass(frozen=True)
class _Crossing:
    """The way that a tile takes: its two roles, their agents, and the slots between them."""

    writer: WarpRole
    reader: WarpRole
    filler: str
    drainer: str
    slots: int
    turns: int
    exchanged: bool = False
    in_place: bool = False


type _Group = tuple[_Crossing, list[tirx.Buffer]]  # tiles that share a slot


class Handovers:
    """Builds a kernel's channels. Tiles that cross the same way at the same time share one.

    `declarations` has the channels and their tiles, and `ends` each one's writing and reading role.
    Consumers take `turns` in the `alternating` ones.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.uses = kernel, Uses(seq(kernel.device))
        self.declarations: list[Code] = []
        self.ends: dict[str, tuple[WarpRole, WarpRole]] = {}
        self.slots: dict[str, int] = {}
        consumers, stages = kernel.plan.cooperating_consumers, kernel.plan.stages
        self.turns = turns_of(seq(kernel.device), kernel.arch, consumers, stages)
        self.alternating: set[str] = set()

    def insert(self, block: tirx.Stmt) -> tirx.Stmt:
        """Add acquire, publish, wait and release around the uses of the tiles that cross."""
        by_way: dict[_Crossing, list[tirx.Buffer]] = defaultdict(list)
        body = []
        for stmt in statements(block):
            if isinstance(stmt, tirx.AllocBuffer) and self.kernel.in_channel(stmt.buffer):
                by_way[self._crossing_of(stmt.buffer)].append(stmt.buffer)
            else:
                body.append(stmt if as_tile_op(stmt) else map_blocks(stmt, self.insert))
        lent = [(way, tile) for way in list(by_way) if way.in_place for tile in by_way.pop(way)]
        before: dict[int, list[Code]] = defaultdict(list)
        after: dict[int, list[Code]] = defaultdict(list)
        groups = [(way, g) for way, tiles in by_way.items() for g in _in_phases(body, tiles)]
        for way, tiles in self._with_decoded_operands(body, groups):
            writes, reads = _uses(body, tiles)
            loads = _loads(body, tiles) if way.writer == WarpRole.PRODUCER else []
            name = self._declare(way, tiles, "".join(sorted({op.shared_along for op in loads})))
            before[min(writes)].append(Acquire(name))
            sizes = (prod(ops.shape(op.tile)) * op.tile.dtype.bits // 8 for op in loads)
            after[max(writes)].append(Publish(name, sum(sizes)))
            before[min(reads)].append(Wait(name))
            after[max(reads)].append(Release(name))
        code: Code = [[before[i], stmt, after[i]] for i, stmt in enumerate(body)]
        for way, tile in lent:
            code = with_loans(code, tile, self._declare(way, [tile], ""))
        return seq(code)

    def _with_decoded_operands(self, body: list[tirx.Stmt], groups: list[_Group]) -> list[_Group]:
        """Tiles that threads only decode for some wgmmas join the slot of those dots' B.

        That spares a barrier and the fence before a release, since the reads end before the dots.
        """
        kept, order = list(groups), list(tile_ops(seq(body)))

        def feeds(op: ops.TileOp, host: set[tirx.Buffer]) -> bool:
            if not (isinstance(op, ops.Elementwise) and ops.is_decoded(op)):
                return False
            dots = self.uses.readers[op.tile]
            are_fed = (isinstance(x, Dot) and x.b in host for x in dots)
            return bool(dots) and all(are_fed) and set(dots) <= set(order[order.index(op) :])

        for (way, tiles), (host_way, host) in permutations(groups, 2):
            if not (way.filler == "tma" and replace(way, drainer="wgmma") == host_way != way):
                continue
            steps = [op for tile in tiles for op in self.uses.readers[tile]]
            writes, reads = _uses(body, tiles + host)
            if steps and all(feeds(op, set(host)) for op in steps) and max(writes) < min(reads):
                host[:0] = tiles
                kept = [group for group in kept if group[1] is not tiles]
        return kept

    def _crossing_of(self, tile: tirx.Buffer) -> _Crossing:
        kernel, notes = self.kernel, self.kernel.allocations[tile].annotations
        turns = kernel.plan.consumers if self.turns and tile in self.turns.tiles else 1
        if tile in self.uses.changed_sums:
            ends = WarpRole.CONSUMER, WarpRole.MMA, "tcgen05.st", "tcgen05"
            return _Crossing(*ends, turns, turns, in_place=True)
        written, read = self.uses.writers[tile][0], self.uses.readers[tile][0]
        writer, reader = role_of(written, kernel), role_of(read, kernel)
        planned = kernel.plan.accumulators if writer == WarpRole.MMA else kernel.plan.stages
        return _Crossing(
            writer,
            reader,
            _FILLERS.get(writer, "tcgen05.st" if tile.scope() == "packed" else "threads"),
            _DRAINERS.get(reader, "wgmma" if isinstance(read, Dot) else "threads"),
            int(notes[ops.SLOTS]) * turns if ops.SLOTS in notes else planned,
            turns,
            ops.EXCHANGE in notes,
        )

    def _declare(self, way: _Crossing, tiles: list[tirx.Buffer], multicast: str) -> str:
        name = "sums" if way.in_place else _NAMES.get(way.writer, "results")
        if namesakes := sum(other.startswith(name) for other in self.ends):
            name += f"_{namesakes}"
        name = ops.EXCHANGE if way.exchanged else name
        if name not in self.ends:
            self.ends[name], self.slots[name] = (way.writer, way.reader), way.slots
            self.alternating.update([name] * (way.turns > 1))
            consumers = self.kernel.plan.cooperating_consumers // way.turns
            warps = warps_of(way.writer, consumers), warps_of(way.reader, consumers)
            if way.reader == WarpRole.EVERY:
                counts = warps_by_role(self.kernel)
                warps = warps[0], sum(counts.values()) - counts.get(WarpRole.SCHEDULER, 0)
            agents = way.filler, way.drainer
            form: dict[str, Any] = {"in_place": way.in_place, "turns": way.turns}
            self.declarations.append(Channel(name, way.slots, *agents, *warps, multicast, **form))
        for tile in tiles:
            notes = {**self.kernel.allocations[tile].annotations, "channel": name}
            self.declarations.append(tirx.AllocBuffer(tile, notes))
        return name


def _in_phases(body: list[tirx.Stmt], tiles: list[tirx.Buffer]) -> list[list[tirx.Buffer]]:
    """Group tiles that can share a slot: all are written first, then read at about one time."""
    # Dots follow one another at once. Any other work starts a new period.
    is_brief = (all(isinstance(op, Dot | Load) for op in tile_ops(stmt)) for stmt in body)
    periods = list(accumulate(not brief for brief in is_brief))
    written, read, period = {}, {}, {}
    for tile in tiles:
        writes, reads = _uses(body, [tile])
        written[tile], read[tile] = max(writes), min(reads)
        period[tile] = periods[min(reads)], periods[max(reads)]
    groups: list[list[tirx.Buffer]] = []
    for tile in sorted(tiles, key=written.__getitem__):
        last = groups[-1] if groups else []
        if last and written[tile] < min(read[x] for x in last) and period[tile] == period[last[0]]:
            last.append(tile)
        else:
            groups.append([tile])
    return groups


def _uses(body: list[tirx.Stmt], tiles: list[tirx.Buffer]) -> tuple[list[int], list[int]]:
    """The positions of the statements that write the tiles, and of those that read them."""
    placed = [(i, op) for i, stmt in enumerate(body) for op in tile_ops(stmt)]
    writes, reads = [], []
    for tile in tiles:
        written = [i for i, op in placed if tile.same_as(ops.written_tile(op))]
        read = [i for i, op in placed if tile in ops.read_tiles(op)]
        if max(written) >= min(read):
            raise ops.mistake(tile, f"{tile.name} is written again after it is read")
        writes += written
        reads += read
    return writes, reads


def _loads(body: list[tirx.Stmt], tiles: list[tirx.Buffer]) -> list[Load]:
    """The loads of the tiles. Each must run exactly once, so that its bytes can be counted."""
    loads = [op for stmt in body for op in tile_ops(stmt) if ops.written_tile(op) in set(tiles)]
    direct = [op for op in map(as_tile_op, body) if isinstance(op, Load) and op.tile in tiles]
    if not len(loads) == len(direct) == len(tiles):
        names = ", ".join(tile.name for tile in tiles)
        raise ScheduleError(f"load each of {names} exactly once, in the block that allocates it")
    return direct
