"""Find the tiles that cross from one role to another, and put them in channels."""

from collections import defaultdict
from dataclasses import dataclass, field

from tvm import tirx

from ...errors import ScheduleError
from ...ir import Code, map_blocks, seq, statements
from ...planner.warps import WARPGROUP_WARPS
from ...tile.ops import Load, as_tile_op, read_tiles, shape, tile_ops, written_tile
from ..channels import Acquire, Channel, Publish, Release, Wait
from ..kernel import Kernel
from .roles import Role, role_of

_NAMES = {Role.PRODUCER: "operands", Role.COPIER: "copies", Role.MMA: "accumulators"}
_FILLERS = {Role.PRODUCER: "tma", Role.COPIER: "threads", Role.MMA: "tcgen05"}


@dataclass
class Handovers:
    """Tiles of one block that go from the same role to the same role at once share a channel."""

    kernel: Kernel
    declarations: list[Code] = field(default_factory=list)
    ends: dict[str, tuple[Role, Role]] = field(default_factory=dict)

    def insert(self, block: tirx.Stmt) -> tirx.Stmt:
        """Bracket each side's use of the block's crossing tiles, whose allocations move out."""
        crossing: dict[tuple[Role, Role], list[tirx.Buffer]] = defaultdict(list)
        body = []
        for stmt in statements(block):
            if isinstance(stmt, tirx.AllocBuffer) and stmt.buffer.scope() != "fragment":
                crossing[self._ends_of(stmt.buffer)].append(stmt.buffer)
            else:
                body.append(stmt if as_tile_op(stmt) else map_blocks(stmt, self.insert))
        before: dict[int, list[Code]] = defaultdict(list)
        after: dict[int, list[Code]] = defaultdict(list)
        groups = [(ends, g) for ends, tiles in crossing.items() for g in _in_phases(body, tiles)]
        for ends, tiles in groups:
            writes, reads = _uses(body, tiles)
            loads = _loads(body, tiles) if ends[0] == Role.PRODUCER else []
            name = self._declare(
                ends, tiles, "".join(sorted({load.shared_along for load in loads}))
            )
            before[min(writes)].append(Acquire(name))
            after[max(writes)].append(Publish(name, sum(map(_size_bytes, loads))))
            before[min(reads)].append(Wait(name))
            after[max(reads)].append(Release(name))
        return seq([before[i], stmt, after[i]] for i, stmt in enumerate(body))

    def _ends_of(self, tile: tirx.Buffer) -> tuple[Role, Role]:
        ops = self.kernel.ops
        writers = {role_of(op, self.kernel) for op in ops if tile.same_as(written_tile(op))}
        readers = {role_of(op, self.kernel) for op in ops if tile in read_tiles(op)}
        if len(writers) != 1 or len(readers) != 1:
            raise ScheduleError(f"{tile.name} must be written in one way, and then read")
        return writers.pop(), readers.pop()

    def _declare(self, ends: tuple[Role, Role], tiles: list[tirx.Buffer], multicast: str) -> str:
        writer, reader = ends
        plan = self.kernel.plan
        namesakes = sum(other == writer for other, _ in self.ends.values())
        name = _NAMES[writer] + (f"_{namesakes}" if namesakes else "")
        if writer == Role.MMA:
            slots, drainer = plan.accumulators, "threads"
        else:
            slots, drainer = plan.stages, "tcgen05" if reader == Role.MMA else "wgmma"
        channel = Channel(
            name,
            slots,
            _FILLERS[writer],
            drainer,
            fill_warps=WARPGROUP_WARPS if writer == Role.COPIER else 1,
            drain_warps=1 if reader == Role.MMA else plan.cooperating_consumers * WARPGROUP_WARPS,
            multicast=multicast,
        )
        self.ends[name] = ends
        self.declarations.append(channel)
        for tile in tiles:
            notes = {**self.kernel.allocations[tile].annotations, "channel": name}
            self.declarations.append(tirx.AllocBuffer(tile, notes))
        return name


def _in_phases(body: list[tirx.Stmt], tiles: list[tirx.Buffer]) -> list[list[tirx.Buffer]]:
    """Groups that are written whole before any of them is read, so that one slot can carry each."""
    groups: list[list[tirx.Buffer]] = []
    for tile in sorted(tiles, key=lambda tile: max(_uses(body, [tile])[0])):
        if groups and max(_uses(body, [tile])[0]) < min(_uses(body, groups[-1])[1]):
            groups[-1].append(tile)
        else:
            groups.append([tile])
    return groups


def _uses(body: list[tirx.Stmt], tiles: list[tirx.Buffer]) -> tuple[list[int], list[int]]:
    """The statements that write the tiles, and those that read them."""
    ops = [(i, op) for i, stmt in enumerate(body) for op in tile_ops(stmt)]
    writes, reads = [], []
    for tile in tiles:
        written = [i for i, op in ops if tile.same_as(written_tile(op))]
        read = [i for i, op in ops if tile in read_tiles(op)]
        if max(written) >= min(read):
            raise ScheduleError(
                f"{tile.name} is written again after it is read; allocate a tile for each value, "
                f"inside the loop that makes it"
            )
        writes += written
        reads += read
    return writes, reads


def _loads(body: list[tirx.Stmt], tiles: list[tirx.Buffer]) -> list[Load]:
    """The loads of the tiles, whose bytes the channel must be able to count in advance."""
    loads = [op for stmt in body for op in tile_ops(stmt) if written_tile(op) in set(tiles)]
    direct = [op for op in map(as_tile_op, body) if isinstance(op, Load) and op.tile in tiles]
    if not len(loads) == len(direct) == len(tiles):
        names = ", ".join(tile.name for tile in tiles)
        raise ScheduleError(f"load each of {names} exactly once, in the block that allocates it")
    return direct


def _size_bytes(load: Load) -> int:
    rows, columns = shape(load.tile)
    return rows * columns * load.tile.dtype.bits // 8
