"""The plan of a tile program. Its author has fixed the tiles, and the rest follows from them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from math import prod
from typing import Any

from tvm import tirx

from ..backend.cuda import hardware
from ..backend.cuda.instruction import check_mma
from ..backend.cuda.warps import divide_registers, has_tensor_memory, mma_rows
from ..errors import DescriptorError, ScheduleError
from ..ir import collect, variables
from ..plan import COPY_FIELDS, DEFAULTS, Plan, requested_fields
from ..tile_ir.ops import (
    EXCHANGE,
    SLOTS,
    Dot,
    Elementwise,
    Load,
    Store,
    is_copied_in,
    is_tile,
    shape,
    tiles_in,
)
from ..tile_ir.program import Program, Uses, looped_ops, mapped_tensors
from ..tile_ir.registers import CONSUMER_ROWS, register_violations
from ..tile_ir.scalars import dependents, runs_in_step
from . import rules
from .machines import machine_of

_TYPICAL_TILES = 32  # along an axis whose extent only a launch can tell
_MOST_STAGES = 7
_SLOT_ALIGNMENT_BYTES = 1024
_ONE_CONSUMER_VALUES = 128 * 128  # what a warpgroup can hold and still work on


def plan_for_tiles(func: tirx.PrimFunc, arch: str) -> Plan:
    """`func` is legalised. The fields that it fixes are kept, or refused."""
    tiles, fixed = _Tiles(Program.of(func), arch), requested_fields(func)
    for name, value in tiles.given.items():
        if fixed.setdefault(name, value) != value:
            raise ScheduleError(
                f"the tile program has {name}={value}, but its plan says {fixed[name]}"
            )
    plan = Plan(**{"stages": 2, **fixed})
    for choose in (tiles.consumers, tiles.cluster, tiles.order, tiles.rings):
        plan = replace(plan, **choose(plan, fixed) | fixed)
    for broken in (*rules.arrangement(plan, arch), *tiles.violations(plan)):
        raise ScheduleError(f"{plan} is illegal for {arch}: {broken}")
    return plan


type Fields = dict[str, Any]


class _Tiles:
    def __init__(self, program: Program, arch: str) -> None:
        self.program, self.arch, self.uses = program, arch, Uses(program.body)
        self.dots = [op for op in self.uses.ops if isinstance(op, Dot)]
        self.stores = [op for op in self.uses.ops if isinstance(op, Store)]
        allocations = collect(program.body, tirx.AllocBuffer)
        self.notes = {a.buffer: a.annotations for a in allocations if is_tile(a.buffer)}
        self.axes = dict(zip("mn", program.grid[-2:], strict=True))

    @cached_property
    def given(self) -> Fields:
        rows, columns = shape(self.dots[0].result if self.dots else self.stores[0].tile)
        depth = max((dot.depth for dot in self.dots), default=1)
        tiles = {"tile_m": rows, "tile_n": columns, "tile_k": depth, "swap": False, "split_k": 1}
        by_each_copy = (*COPY_FIELDS, "eviction_a", "eviction_b", "eviction_c", "stmatrix", "fold")
        return tiles | {name: DEFAULTS[name] for name in by_each_copy}

    @cached_property
    def threads_fill_slots(self) -> bool:
        """Whether the consumers hand tiles to others, and so must work on one item together."""
        steps = (op for op in self.uses.ops if isinstance(op, Elementwise) and tiles_in(op.value))
        return any(step.tile.scope() in ("shared", "packed") for step in steps)

    def consumers(self, plan: Plan, fixed: Fields) -> Fields:
        rows = [shape(dot.result)[0] for dot in self.dots]
        values = sum(prod(shape(tile)) for tile in {dot.result for dot in self.dots})
        epilogue_shows = (
            self.dots and not has_tensor_memory(self.arch) and not self.threads_fill_slots
        )
        many = prod(map(_tiles_along, self.program.grid)) > machine_of(self.arch).sms
        usual = bool(epilogue_shows and many and values <= _ONE_CONSUMER_VALUES)
        if fixed.get("ping_pong", usual and fixed.get("consumers", 2) == 2):
            return {"consumers": 2, "ping_pong": True}
        rows = rows or [-(-plan.tile_m // CONSUMER_ROWS) * CONSUMER_ROWS]
        counts = (n for n in (2, 3, 1) if all(size % (n * CONSUMER_ROWS) == 0 for size in rows))
        return {"consumers": min(counts, key=lambda n: len(self._too_wide(n, n)))}

    def cluster(self, plan: Plan, fixed: Fields) -> Fields:
        """Blackwell needs its pairs. Multicast alone gains nothing at the usual sizes of tiles."""
        if fixed.keys() & {"cluster_m", "cluster_n", "cta_group"}:
            return {"cluster_m": plan.cta_group}
        rows = self.axes["m"]
        fills_pairs = _tiles_along(rows) % 2 == 0 or _tiles_along(rows) > _TYPICAL_TILES
        in_step = fills_pairs and runs_in_step(self.program.body, rows.loop_var)
        pairs = has_tensor_memory(self.arch) and in_step and not self._why_no_pairs()
        return {"cluster_m": 2, "cta_group": 2} if pairs else {}

    def order(self, plan: Plan, fixed: Fields) -> Fields:
        """A wave covers a square of the output, or else runs along the one axis that shares."""
        if not (self._loads_alike("m") and self._loads_alike("n")):
            return {"band": 1, "band_axis": "n" if self._loads_alike("m") else "m"}
        for axis, loop in self.axes.items():
            if not runs_in_step(self.program.body, loop.loop_var):
                # A wide band would deal its empty items unevenly to the SMs.
                return {"band": 2, "band_axis": axis}
        wave_side = (machine_of(self.arch).sms * plan.tile_m * plan.tile_n) ** 0.5
        return {"band": max(1, round(wave_side / plan.tile_m / plan.cluster_m))}

    def rings(self, plan: Plan, fixed: Fields) -> Fields:
        """The loads take what shared memory they can use, and output subtiles take what is left."""
        limits = hardware.limits(self.arch)
        subtiles = any(op.mask is None and op.tile.scope() != "shared" for op in self.stores)
        once, stage = self._shared_bytes(plan)
        subtile = rules.store_stage_bytes(plan)
        spare = limits.shared_bytes - rules.BOOKKEEPING_BYTES - once
        room = spare - fixed.get("store_stages", subtiles) * subtile
        stages = fixed.get("stages", max(2, min(room // max(stage, 1), _MOST_STAGES)))
        store_stages = max(0, min((spare - stages * stage) // subtile, 4)) if subtiles else 0
        two_fit = 0 < self._tensor_memory_columns(2) <= limits.tensor_memory_columns
        return {"stages": stages, "store_stages": store_stages, "accumulators": 2 if two_fit else 1}

    def violations(self, plan: Plan) -> Iterator[str]:
        unit = CONSUMER_ROWS * plan.cooperating_consumers
        for dot in self.dots:
            if (rows := shape(dot.result)[0]) % unit:
                yield f"its consumers need a multiple of {unit} rows; {dot.result.name} has {rows}"
        if plan.ping_pong and (self.threads_fill_slots or not self.dots):
            yield "ping_pong needs dots, and no tile that passes between threads"
        if plan.cta_group > 1 and (reason := self._why_no_pairs()):
            yield f"cta_group=2 needs {reason}"
        yield from self._too_wide(plan.consumers, plan.cooperating_consumers)

    def _too_wide(self, consumers: int, cooperating: int) -> list[str]:
        if has_tensor_memory(self.arch) or not self.dots:
            return []
        copier = any(map(is_copied_in, self.uses.ops))
        # Where threads copy everything, no further warpgroup is there to issue TMA's copies.
        whole_stores = any(op.tile.scope() == "shared" for op in self.stores)
        issuer = whole_stores or any(isinstance(op, Load) for op in self.uses.ops)
        registers = divide_registers(self.arch, consumers, max(copier + issuer, 1), copier)
        return register_violations(self.dots, cooperating, registers)

    def _why_no_pairs(self) -> str | None:
        by_rows = dependents(self.program.body, self.axes["m"].loop_var)
        operands = {tile for dot in self.dots for tile in (dot.a, dot.b)}
        loads = {op.tile: op for op in self.uses.ops if isinstance(op, Load)}
        if self.threads_fill_slots or not operands or operands != set(loads):
            return "every operand to be loaded by TMA, and every such load to be an operand"
        for dot in self.dots:
            load = loads[dot.b]
            if by_rows & variables(load.statement()) or load.tensor in mapped_tensors(
                self.program.body
            ):
                return f"{dot.b.name} to be loaded alike for both rows of tiles"
            if dot.side_inputs or load.rows is not None or load.offsets or not _is_matrix(load):
                return f"{dot.b.name} to be a plain matrix"
            try:
                dtypes = str(dot.result.dtype), str(dot.a.dtype), str(dot.b.dtype)
                check_mma(
                    self.arch,
                    dtypes,
                    (dot.transpose_a, not dot.transpose_b),
                    shape(dot.result)[1],
                    2,
                )
            except DescriptorError as error:
                return f"an MMA for pairs: {error}"
        return None

    def _loads_alike(self, axis: str) -> bool:
        """Whether neighbours along an axis load some same tile in their loops."""
        varying = dependents(self.program.body, self.axes[axis].loop_var)
        loads = (op for op in looped_ops(self.program.body) if isinstance(op, Load))
        return any(varying.isdisjoint(variables(load.statement())) for load in loads)

    def _shared_bytes(self, plan: Plan) -> tuple[int, int]:
        """Of the tiles that have one slot, and of one stage of the others."""
        halved = {dot.b for dot in self.dots if plan.cta_group > 1}
        once, stage, exchanges = 0, 0, Counter[int]()
        for tile, notes in self.notes.items():
            size = (
                _size_bytes(tile) // (2 if tile in halved else 1) if tile.scope() == "shared" else 0
            )
            if EXCHANGE in notes:
                exchanges[int(notes[EXCHANGE])] += size
            elif SLOTS in notes:
                once += size
            else:
                stage += size
        return once + max(exchanges.values(), default=0), stage

    def _tensor_memory_columns(self, accumulators: int) -> int:
        if not has_tensor_memory(self.arch):
            return 0
        words = {dot.result: prod(shape(dot.result)) for dot in self.dots}
        words |= {tile: prod(shape(tile)) // 2 for tile in self.notes if tile.scope() == "packed"}
        copied = sum(prod(shape(tile)) * 4 for dot in self.dots for tile in dot.side_inputs)
        rings = sum(size * int(self.notes[t].get(SLOTS, accumulators)) for t, size in words.items())
        return (rings + copied) // mma_rows(self.arch)


def _is_matrix(load: Load) -> bool:
    return not load.box.element_strides and prod(load.box.block[:-2]) == 1


def _size_bytes(tile: tirx.Buffer) -> int:
    """At most: values narrower than a byte may be padded to one."""
    size = prod(shape(tile)) * max(tile.dtype.bits, 8) // 8
    return -(-size // _SLOT_ALIGNMENT_BYTES) * _SLOT_ALIGNMENT_BYTES


def _tiles_along(loop: tirx.For) -> int:
    return loop.extent.value if isinstance(loop.extent, tirx.IntImm) else _TYPICAL_TILES
