"""The plans of a user's tile program. Its author has fixed the tiles, so its IR gives its work."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from itertools import product
from math import prod
from typing import Any

from tvm import ir, tirx

from ..backend.cuda.hardware import SM
from ..backend.cuda.warps import divide_registers, has_tensor_memory, mma_rows
from ..errors import ScheduleError
from ..ir import collect, variables
from ..plan import COPY_FIELDS, DEFAULTS, PLAN_ATTRIBUTE, PRODUCT_FIELDS, Plan
from ..tile_ir import ops
from ..tile_ir.copies import is_matrix
from ..tile_ir.mma import MmaScheme, mma_verdict
from ..tile_ir.ops import Dot, Elementwise, Load, Reduce, Store, TileOp, shape, tiles_in
from ..tile_ir.program import Program, mapped_tensors
from ..tile_ir.registers import CONSUMER_ROWS, live_registers, sum_registers
from ..tile_ir.scalars import dependents, runs_in_step
from ..tile_ir.tensors import LINE_BYTES, row_alignment
from ..tile_ir.turns import turns_of
from ..transform.legalise import legalise, paired_depths
from .resources import slot_bytes
from .work import (
    TYPICAL_TRIPS,
    Fields,
    Sizes,
    Transfer,
    Work,
    ceil_div,
    estimate,
    longest_end,
    options,
    trips_of,
)

_BY_EACH_COPY = (*COPY_FIELDS, "eviction_a", "eviction_b", "eviction_c", "stmatrix")
_ARITHMETIC = ir.Call, tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Min, tirx.Max, tirx.Select


class TileSpace:
    """`func` is normalised. Its plans are those of its one or two legalised forms, by `tile_k`."""

    is_lenient = True

    def __init__(self, func: tirx.PrimFunc, arch: str, sizes: Sizes) -> None:
        self.arch, func = arch, func.without_attr(PLAN_ATTRIBUTE)
        single = _LegalForm(legalise(func), arch, sizes)
        self.forms = {single.tile_k: single}
        if (tile_k := 2 * single.tile_k) in paired_depths(func) and not has_tensor_memory(arch):
            paired = legalise(func.with_attr(PLAN_ATTRIBUTE, {"tile_k": tile_k}))
            if len((form := _LegalForm(paired, arch, sizes, 2)).dots) > len(single.dots):
                self.forms[tile_k] = form

    def outlines(self, fixed: Fields) -> Iterator[tuple[Fields, float]]:
        wanted = [x for tile_k, x in self.forms.items() if fixed.get("tile_k", tile_k) == tile_k]
        for form in wanted or self.forms.values():  # which raises if none is wanted
            yield from form.outlines(fixed)

    def violations(self, plan: Plan) -> Iterator[str]:
        return self.forms[plan.tile_k].violations(plan)

    def work(self, plan: Plan) -> Work:
        return self.forms[plan.tile_k].work(plan)


class _LegalForm:
    """A legalised program, each of whose steps takes `parts` of its author's."""

    def __init__(self, func: tirx.PrimFunc, arch: str, sizes: Sizes, parts: int = 1) -> None:
        self.program, self.arch, self.sizes, self.parts = Program.of(func), arch, sizes, parts
        self.body, self.axes = (
            self.program.body,
            dict(zip("mn", self.program.grid[-2:], strict=True)),
        )
        self._trips = trips_of(self.body, sizes)
        self.ops, self.mapped = list(self._trips), mapped_tensors(self.body)
        self.dots = [op for op in self.ops if isinstance(op, Dot)]
        self.tile_k = parts * max((dot.depth for dot in self.dots), default=1)
        self.stores = [op for op in self.ops if isinstance(op, Store)]
        allocations = collect(self.body, tirx.AllocBuffer)
        self.notes = {a.buffer: a.annotations for a in allocations if ops.is_tile(a.buffer)}
        self.moved = {x: dependents(self.body, loop.loop_var) for x, loop in self.axes.items()}
        self.uneven = [x for x, y in self.axes.items() if not runs_in_step(self.body, y.loop_var)]
        self.longest = longest_end(self.body, self.axes["n"].loop_var)

    def outlines(self, fixed: Fields) -> Iterator[tuple[Fields, float]]:
        rows, columns = shape(self.dots[0].result if self.dots else self.stores[0].tile)
        given = {"tile_m": rows, "tile_n": columns, "tile_k": self.tile_k}
        given |= {name: DEFAULTS[name] for name in (*PRODUCT_FIELDS, *_BY_EACH_COPY)}
        for name in (name for name in given if fixed.get(name, given[name]) != given[name]):
            raise ScheduleError(
                f"the tile program has {name}={given[name]}, but its plan says {fixed[name]}"
            )
        if not any(
            x.staged or (x.mask is None and x.tile.scope() != "shared") for x in self.stores
        ):
            given["store_stages"] = 0
        counts = [n for n in (2, 3, 1) if ceil_div(rows, CONSUMER_ROWS) % n == 0]
        turns = [False] if has_tensor_memory(self.arch) else [False, True]
        for ping_pong, cluster in product(
            options(fixed, "ping_pong", turns), self._clusters(fixed)
        ):
            for consumers in options(fixed, "consumers", [2] if ping_pong else counts):
                outline = given | cluster | {"consumers": consumers, "ping_pong": ping_pong}
                # A lone consumer that waits for its dots leaves the SM idle meanwhile.
                is_lone = consumers == 1 and not cluster and self._waits
                for occupancy in options(fixed, "occupancy", [1, 2, 3] if is_lone else [1]):
                    yield outline | {"occupancy": occupancy}, 0

    def _clusters(self, fixed: Fields) -> Iterator[dict[str, int]]:
        """A cluster wastes a CTA on an axis of one tile, which only Blackwell's pairs are worth."""
        if fixed.keys() & {"cluster_m", "cluster_n", "cta_group"}:
            yield {"cluster_m": fixed.get("cta_group", 1)}
            return
        yield {}
        if has_tensor_memory(self.arch) and "m" not in self.uneven:
            yield {"cluster_m": 2, "cta_group": 2}
        loads = [op for op in self.ops if isinstance(op, Load) and op.tensor not in self.mapped]
        for axis, loop in self.axes.items() if self.longest == "none" else ():
            shares = any(is_matrix(op) and axis not in self._axes_of(op) for op in loads)
            is_even = axis not in self.uneven and estimate(loop.extent, self.sizes, 1) > 1
            if self.dots and shares and is_even:
                yield {f"cluster_{axis}": 2}

    def violations(self, plan: Plan) -> Iterator[str]:
        unit = CONSUMER_ROWS * plan.cooperating_consumers
        for dot in self.dots:
            if (rows := shape(dot.result)[0]) % unit:
                yield f"its consumers need a multiple of {unit} rows; {dot.result.name} has {rows}"
        if plan.ping_pong and (self._threads_fill_slots or not self.dots):
            yield "ping_pong needs dots, and no tile that passes between threads"
        if plan.occupancy > 1 and self._copied:
            yield f"occupancy={plan.occupancy} leaves no registers for threads that copy operands"
        if plan.cta_group > 1 and (reason := self._why_no_pairs()):
            yield f"cta_group=2 needs {reason}"

    def work(self, plan: Plan) -> Work:
        *batch, m, n = (estimate(x.extent, self.sizes, TYPICAL_TRIPS) for x in self.program.grid)
        trips, consumers = self._trips, plan.cooperating_consumers
        in_registers = [] if has_tensor_memory(self.arch) else [dot.result for dot in self.dots]
        steps = max(trips[op] for op in self.dots or self.ops)
        share = {op: trips[op] / steps for op in self.ops}
        copied = self._copied
        loads: list[Load | Elementwise] = [op for op in self.ops if isinstance(op, Load)]
        by_consumers = {op: _instructions(op) for op in self.ops if op not in copied}
        looped = {op: share[op] * count for op, count in by_consumers.items() if trips[op] > 1}
        decoding = sum(
            looped[x] for x in looped if isinstance(x, Elementwise) and ops.is_decoded(x)
        )
        # Where threads copy everything, no further warpgroup is there to issue TMA's copies.
        issuer = loads or any(op.tile.scope() == "shared" for op in self.stores)
        helpers = max(bool(copied) + bool(issuer or has_tensor_memory(self.arch)), 1)
        return Work(
            prod(batch),
            m * plan.tile_m,
            n * plan.tile_n,
            tuple(self._load(op, share[op]) for op in loads + copied),
            tuple(_store(op, trips[op]) for op in self.stores),
            divide_registers(self.arch, plan.consumers, helpers, bool(copied), plan.occupancy),
            steps=steps,
            uneven_axis="".join(self.uneven[:1]),
            longest=self.longest,
            macs=sum(share[dot] * _macs(dot) for dot in self.dots),
            mma_bytes=sum(share[dot] * self._read_bytes(dot, plan) for dot in self.dots),
            waits=self._waits,
            before_dot=decoding,
            after_dot=(sum(looped.values()) - decoding) / self.parts,  # All but the last overlap.
            epilogue=sum(count for op, count in by_consumers.items() if op not in looped),
            registers=max((sum_registers([tile], consumers) for tile in in_registers), default=0),
            wanted_registers=live_registers(self.body, self.arch, consumers),
            mma_width=max((shape(dot.result)[1] for dot in self.dots), default=0),
            **self._memory(plan),
        )

    @cached_property
    def _copied(self) -> list[Elementwise]:
        return [op for op in self.ops if isinstance(op, Elementwise) and ops.is_copied_in(op)]

    @cached_property
    def _waits(self) -> bool:
        """Whether the consumers work between the dots of a loop."""
        looped = (op for op in self.ops if self._trips[op] > 1 and op not in self._copied)
        return bool(self.dots) and any(map(_instructions, looped))

    @cached_property
    def _threads_fill_slots(self) -> bool:
        """Whether the consumers hand tiles to others, and so must work on one item together."""
        steps = (op for op in self.ops if isinstance(op, Elementwise) and tiles_in(op.value))
        return any(step.tile.scope() in ("shared", "packed") for step in steps)

    def _axes_of(self, op: Load | Elementwise) -> str:
        return "".join(x for x in "mn" if self.moved[x] & variables(op.statement()))

    def _load(self, op: Load | Elementwise, times: float) -> Transfer:
        bits, by_threads = op.tile.dtype.bits, isinstance(op, Elementwise)
        alignment = LINE_BYTES if isinstance(op, Elementwise) else row_alignment(op.tensor)
        return Transfer(
            *shape(op.tile), bits, self._axes_of(op), alignment, times, by_threads=by_threads
        )

    def _read_bytes(self, dot: Dot, plan: Plan) -> float:
        """What the MMA reads from shared memory. Each block of rows reads all of B again."""
        blocks = shape(dot.result)[0] // mma_rows(self.arch)
        a, b = (_size_bytes(tile) for tile in (dot.a, dot.b))
        return a + blocks * b / plan.cta_group

    def _memory(self, plan: Plan) -> dict[str, Any]:
        """The fields of `Work` for both memories. A tile with `SLOTS` has a ring of its own."""
        halved = {dot.b for dot in self.dots if plan.cta_group > 1}
        results, used, exchanges = {dot.result for dot in self.dots}, Counter[str](), Counter[int]()
        turns = turns_of(self.body, self.arch, plan.cooperating_consumers, plan.stages)
        for tile, notes in self.notes.items():
            size, slots = _size_bytes(tile) // (2 if tile in halved else 1), notes.get(ops.SLOTS)
            if ops.EXCHANGE in notes:
                exchanges[int(notes[ops.EXCHANGE])] += size
            else:
                barriers = 2 * SM.barrier_bytes * bool(size)
                used["other_bytes" if slots else "stage_bytes"] += size + barriers
            if has_tensor_memory(self.arch) and (tile in results or tile.scope() == "packed"):
                columns = prod(shape(tile)) * tile.dtype.bits // 32 // mma_rows(self.arch)
                if turns and tile in turns.fresh and not slots:  # Its ring has single blocks.
                    columns //= plan.consumers
                used["other_columns" if slots else "ring_columns"] += columns * int(slots or 1)
        side_inputs = (tile for dot in self.dots for tile in dot.side_inputs)
        used["other_columns"] += sum(prod(shape(x)) * 4 for x in side_inputs) // mma_rows(self.arch)
        used["other_bytes"] += max(exchanges.values(), default=0)
        return dict(used)

    def _why_no_pairs(self) -> str | None:
        operands = {tile for dot in self.dots for tile in (dot.a, dot.b)}
        loads = {op.tile: op for op in self.ops if isinstance(op, Load)}
        if self._threads_fill_slots or not operands or operands != set(loads):
            return "every operand to be loaded by TMA, and every such load to be an operand"
        for dot in self.dots:
            if "m" in self._axes_of(load := loads[dot.b]) or load.tensor in self.mapped:
                return f"{dot.b.name} to be loaded alike for both rows of tiles"
            is_turned = any(
                x.b.same_as(dot.b) and x.transpose_b != dot.transpose_b for x in self.dots
            )
            if dot.side_inputs or is_turned or not is_matrix(load):
                return f"{dot.b.name} to be a plain matrix, which dots take one way round"
            form = (str(dot.a.dtype), str(dot.b.dtype)), (dot.transpose_a, not dot.transpose_b)
            scheme, width = MmaScheme(str(dot.result.dtype)), shape(dot.result)[1]
            if refusal := mma_verdict(self.arch, scheme, *form, width, 2)[1]:
                return f"an MMA for pairs: {refusal}"
        return None


def _macs(dot: Dot) -> float:
    return prod(shape(dot.result)) * dot.depth * dot.b.dtype.bits / 16


def _instructions(op: TileOp) -> int:
    """What the consumers' threads do for an operation, counted for all of its values."""
    if isinstance(op, Elementwise):
        return prod(shape(op.tile)) * len(collect(op.value, _ARITHMETIC))
    return prod(shape(op.source)) if isinstance(op, Reduce) else 0


def _store(op: Store, times: int) -> Transfer:
    bits, by_threads = op.tensor.dtype.bits, op.mask is not None
    return Transfer(*shape(op.tile), bits, times=times, by_threads=by_threads, turned=op.transpose)


def _size_bytes(tile: tirx.Buffer) -> int:
    """The most shared memory that a tile takes, with narrow values padded to a byte."""
    is_shared = tile.scope() == "shared"
    return slot_bytes(prod(shape(tile)), max(tile.dtype.bits, 8)) if is_shared else 0
