"""The plans of a tile program in the blocked layout: how many threads hold a work item's tiles.

More threads start more loads at once, and finish an item sooner. Fewer spend less on shuffles and
barriers, and leave an SM room for more items. `team_cost.py` weighs that.
"""

from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import count, product
from math import prod

from tvm import ir, tirx

from ..backend.cuda import hardware
from ..backend.cuda.hardware import SM
from ..backend.cuda.warps import WARP_THREADS
from ..errors import ScheduleError
from ..ir import map_blocks, seq, statements
from ..ir.host_queries import check
from ..ir.powers import powers_up_to
from ..plan import BLOCKED_FIELDS, DEFAULTS, PLAN_ATTRIBUTE, TILE_FIELDS, WITHOUT_ROLES, Plan
from ..target import resolve_target
from ..tile_ir.ops import (
    Elementwise,
    ReduceWith,
    Scan,
    Store,
    as_tile_op,
    read_tiles,
    shape,
    tiles_in,
    written_tiles,
)
from ..tile_ir.program import Program
from ..tile_ir.scalars import runs_in_step
from ..tile_ir.tensors import all_of
from ..transform.assign_layouts.inference import Dataflow, Layouts
from ..transform.legalise import legalise
from ..transform.legalise.block_tiles import why_not_blocked
from ..transform.tensor_runs import Alignment, wanted_multiples
from .work import Fields, Sizes, TeamWork, ceil_div, estimate, options, trips_of

_MOST_VALUES = 256  # of one tile in one thread. Its code is unrolled.
_LEAST_CTA_THREADS = 128  # A GPU cannot start smaller CTAs as quickly as they end.
_LEAST_SPLIT_ELEMENTS, MOST_CTA_ELEMENTS = 4096, 32768  # of one CTA: in a cluster, and alone
_TYPICAL_BYTES, _LEAST_TYPICAL_ITEMS = 64 << 20, 1024  # where only a launch can tell the grid
_SPARE_REGISTERS, _VECTOR = 20, 8


def asks_for_roles(fixed: Fields) -> bool:
    if "threads" in fixed:
        return not fixed["threads"]
    others = fixed.keys() - {*BLOCKED_FIELDS, *TILE_FIELDS}
    return any(fixed[name] != WITHOUT_ROLES.get(name) for name in others)


def is_blocked(program: tirx.PrimFunc, fixed: Fields) -> bool:
    """Whether a tile program takes this layout: where it can, unless its plan is for roles."""
    if (reason := why_not_blocked(program)) and fixed.get("threads"):
        raise ScheduleError(
            f"the tile program has {reason}, so threads must be 0, not {fixed['threads']}"
        )
    return not (reason or asks_for_roles(fixed))


def with_aligned_sizes(program: tirx.PrimFunc, arch: str) -> tuple[ir.Expr, tirx.PrimFunc]:
    """The condition on which its accesses are widest, and the program that asserts that."""
    multiples = wanted_multiples(_legalised(program, arch))
    aligned = all_of([size % unit == 0 for size, unit in multiples.items()])
    assertion = check(aligned, "This kernel is for sizes that keep its vectors aligned.")
    return aligned, program.with_body(seq(assertion, program.body)) if multiples else program


def _legalised(program: tirx.PrimFunc, arch: str) -> tirx.PrimFunc:
    """Any number of threads gives the same."""
    attributes = {PLAN_ATTRIBUTE: {"threads": WARP_THREADS}, "target": resolve_target(arch)}
    return legalise(program.with_attr(attributes))


class BlockedSpace:
    """`func` is normalised. Its `tiles` are those of its first store, unless they are given."""

    is_lenient = True

    def __init__(self, func: tirx.PrimFunc, arch: str, sizes: Sizes, tiles: Fields) -> None:
        self.arch, self.sizes = arch, sizes
        func = _legalised(func, arch)
        self.program = program = Program.of(func)
        self.flow = Dataflow(program.body, Alignment(func.body))
        self.collectives = [op for op in self.flow.ops if isinstance(op, ReduceWith | Scan)]
        self.trips = trips_of(program.body, sizes)
        self.in_step = all(runs_in_step(program.body, loop.loop_var) for loop in program.grid)
        self.layouts = cache(self.flow.layouts)
        rows, columns = shape(next(op.tile for op in self.flow.ops if isinstance(op, Store)))
        self.given = WITHOUT_ROLES | dict(tiles or {"tile_m": rows, "tile_n": columns, "tile_k": 1})

    def outlines(self, fixed: Fields) -> Iterator[tuple[Fields, float]]:
        """The most threads come first, so that theirs is the limit that a refusal names."""
        size, least = prod(shape(self.flow.tiles[0])), 1 if self.in_step else WARP_THREADS
        if not self.collectives and size >= _LEAST_CTA_THREADS * _VECTOR:  # Fewer save no shuffle.
            least = _LEAST_CTA_THREADS
        counts = [
            n for n in powers_up_to(SM.max_threads)[::-1] if least <= n < 2 * max(size, least)
        ]
        # A cluster pays for a reduction. Any other exchange would send all of a tile to each CTA.
        is_shared = bool(self.collectives) or size > MOST_CTA_ELEMENTS
        clusters = powers_up_to(hardware.limits(self.arch).max_cluster if is_shared else 1)[::-1]
        clusters = [n for n in clusters if n == 1 or size > n * _LEAST_SPLIT_ELEMENTS]
        teams = product(options(fixed, "threads", counts), options(fixed, "split_k", clusters))
        for number, (threads, split) in enumerate(teams):
            if not number or size <= _MOST_VALUES * threads * split:
                items = max(_LEAST_CTA_THREADS // threads, 1) if self.in_step and split == 1 else 1
                yield self.given | {"threads": threads, "split_k": split, "items": items}, 0

    def violations(self, plan: Plan) -> Iterator[str]:
        for name in (name for name in DEFAULTS if name not in BLOCKED_FIELDS):
            if (value := getattr(plan, name)) != (only := self.given.get(name, DEFAULTS[name])):
                yield f"with threads={plan.threads}, the program has {name}={only!r}, not {value!r}"
        if plan.items > 1 and not self.in_step:
            yield "items must be 1, since loops or branches differ among the work items"
        for tile, layout in self.layouts(plan.team_threads).items():
            if layout.values > _MOST_VALUES:
                yield (
                    f"a thread would hold {layout.values} values of {tile.name}, and the limit is "
                    f"{_MOST_VALUES}; loop over smaller tiles"
                )

    def work(self, plan: Plan) -> TeamWork:
        layouts, flow, trips = self.layouts(plan.team_threads), self.flow, self.trips
        runs = [(op, run) for op in flow.ops for run, _ in flow.runs[op]]
        spreads = {op: layouts[op.sources[0]].axes[op.axis] for op in self.collectives}
        size_bytes = sum(trips[op] * run.size_bytes for op, run in runs)
        extents = [estimate(loop.extent, self.sizes, 0) for loop in self.program.grid]
        return TeamWork(
            items=prod(extents) or max(_TYPICAL_BYTES // size_bytes, _LEAST_TYPICAL_ITEMS),
            size_bytes=size_bytes,
            stored_bytes=sum(trips[op] * run.size_bytes for op, run in runs if run.store),
            instructions=sum(trips[op] * flow.instructions(op, layouts) for op in flow.ops),
            waits=sum({trips[op] for op, run in runs if not run.store}),
            barriers=sum(trips[op] for op, x in spreads.items() if x.threads > x.lanes),
            registers=_SPARE_REGISTERS + _live_registers(self.program.body, layouts),
            wanted_threads=self.given.get("threads", 0),
        )


def _live_registers(body: tirx.Stmt, layouts: Layouts) -> int:
    """The most that tiles take at once. Elementwise steps run a value at a time, so a run of them
    is one moment, and only what it loads or leaves for later counts.
    """
    lives: dict[tirx.Buffer, list[int]] = {}
    moments, held = count(), Counter[int]()

    def visit(block: tirx.Stmt) -> None:
        now = next(moments)
        for stmt in statements(block):
            if op := as_tile_op(stmt):
                for tile in (*written_tiles(op), *read_tiles(op)):
                    lives.setdefault(tile, [now, now])[1] = now
                if isinstance(op, Elementwise) and not tiles_in(op.value):
                    held[now - 1] += layouts[op.tile].values * op.tile.dtype.bits // 32
                now = now if isinstance(op, Elementwise | Store) else next(moments)
            elif isinstance(stmt, tirx.For | tirx.While | tirx.IfThenElse):
                start = next(moments)
                map_blocks(stmt, visit)
                now = next(moments)
                for life in lives.values():
                    life[1] = now if life[0] < start < life[1] else life[1]

    visit(body)
    for tile, (first, last) in lives.items():
        words = layouts[tile].values * ceil_div(tile.dtype.bits, 32)
        held.update(dict.fromkeys(range(first, last), words))
    return max(held.values(), default=0)
