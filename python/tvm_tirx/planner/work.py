"""What a kernel does under one plan, as plain numbers. The planner reads nothing else of it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

from tvm import ir, sym, tirx

from ..backend.cuda.warps import Registers
from ..ir import collect, constant, map_blocks, simplify, statements, substitute, variables
from ..ir.numeric import evaluate
from ..plan import Plan
from ..tile_ir.ops import TileOp, as_tile_op
from ..tile_ir.tensors import LINE_BYTES

type Fields = Mapping[str, Any]
type Sizes = Mapping[str, int]  # example values of symbolic sizes, by name

TYPICAL_TRIPS = 32  # of a loop whose extent only a launch can tell
_MOST_TRIPS = 4096  # A bound up to this is the program's own, and not that of a type.
_LARGE_SIZE, _FAR_ITEM = 2**12, 8


class Transfer(NamedTuple):
    """A tile that is loaded or stored.

    Attributes:
        rows, columns: Its shape as it lies in its tensor, whose rows start on `alignment_bytes`.
        bits: The width of a value, with any data that goes with it.
        axes: Those of the grid's `m` and `n` along which it moves. Others share it.
        times: How often it is loaded in a step, or stored in a work item.
        reuse: How many times each element is loaded, as one of overlapping windows is.
        turned: The store transposes it.
        clipped: Nothing is filled in for its rows beyond the tensor.
    """

    rows: int
    columns: int
    bits: int
    axes: str = "mn"
    alignment_bytes: int = LINE_BYTES
    times: float = 1
    reuse: float = 1
    by_threads: bool = False
    turned: bool = False
    clipped: bool = False

    @property
    def row_bytes(self) -> int:
        return -(-self.columns * self.bits // 8)

    @property
    def size_bytes(self) -> float:
        return self.times * self.rows * self.columns * self.bits / 8


@dataclass(frozen=True, eq=False)
class Work:
    """A grid of `batch` x `m` x `n` elements in tiles, each a loop of `steps` and an epilogue.

    Attributes:
        used: The share of the steps' depth that lies within K.
        uneven_axis: An axis along which work items take different numbers of steps.
        longest: The end of `n` at which they take the most, if the loops' bounds tell.
        macs: The tensor cores' work in a step, counted as for 16-bit operands.
        mma_bytes: What they read from shared memory in a step.
        waits: The consumers wait for each step's dots.
        fetches: How many times in a step they wait for a value that they asked for a dot before.
        before_dot, after_dot, epilogue: The consumers' instructions, counted for all values: in
            a step before and after its dots, and once at the end.
        decoding: Those that decode a step's weights on Hopper. Their time adds to the dots'.
        stage_bytes, other_bytes: Shared memory for each stage, and for all else but stores.
        ring_columns, other_columns: Tensor memory for each accumulator, and for all else.
        registers, wanted_registers: What a consumer's thread must have of its `budget`, and
            what it is likely to spill without.
        mma_width: The columns of the widest dot.
        sum_bytes: The sums of one tile, which the CTAs that divide its K exchange.
        repacked_bytes: What a kernel ahead of this one reads and writes, to repack its operands.
        prefetched_axis: That of the operand whose first tiles L2 may be asked for early, if any.
    """

    batch: int
    m: int
    n: int
    loads: tuple[Transfer, ...]
    stores: tuple[Transfer, ...]
    budget: Registers
    steps: int = 1
    used: float = 1
    uneven_axis: str = ""
    longest: str = "none"
    macs: float = 0
    mma_bytes: float = 0
    waits: bool = False
    fetches: float = 0
    before_dot: float = 0
    after_dot: float = 0
    epilogue: float = 0
    decoding: float = 0
    stage_bytes: int = 0
    other_bytes: int = 0
    ring_columns: int = 0
    other_columns: int = 0
    registers: int = 0
    wanted_registers: int = 0
    mma_width: int = 0
    sum_bytes: int = 0
    repacked_bytes: float = 0
    prefetched_axis: str = ""

    def cluster_grid(self, plan: Plan) -> tuple[int, int]:
        """The rows and columns of clusters that cover one batch."""
        rows = ceil_div(self.m, plan.tile_m * plan.cluster_m)
        return rows, ceil_div(self.n, plan.tile_n * plan.cluster_n)


class TeamWork(NamedTuple):
    """The work of a kernel in the blocked layout, for each of its `items`.

    Attributes:
        size_bytes, stored_bytes: What an item loads and stores, and the latter alone.
        instructions, registers: Of one thread.
        waits, barriers: How often in turn it waits for memory, and for the other warps.
        wanted_threads: Those for which the compiler has made the tiles, or 0.
    """

    items: int
    size_bytes: int
    stored_bytes: int
    instructions: float
    waits: int
    barriers: int
    registers: int
    wanted_threads: int


class PlanSpace(Protocol):
    """The plans that one kernel could have."""

    @property
    def arch(self) -> str: ...

    # Whether a plan that seems short of memory is ranked last, and left for `plan_memory` to judge.
    is_lenient: bool

    def outlines(self, fixed: Fields) -> Iterator[tuple[Fields, float]]:
        """The choices to weigh, each with a time that its estimate cannot be below."""

    def violations(self, plan: Plan) -> Iterator[str]:
        """The kernel's own rules that the plan breaks. Only the first counts."""

    def work(self, plan: Plan) -> Work | TeamWork:
        """The work of a plan that breaks none, whatever the lengths of its rings."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def options[T](fixed: Fields, name: str, usual: list[T]) -> list[T]:
    return [fixed[name]] if name in fixed else usual


def estimate(extent: ir.Expr, sizes: Sizes, typical: int) -> int:
    """The extent at the example sizes, or `typical` if only a launch can tell it."""
    known = {x: constant(sizes[x.name], x.ty.dtype) for x in variables(extent) if x.name in sizes}
    value = simplify(substitute(extent, known)) if known else extent
    return max(1, value.value) if isinstance(value, tirx.IntImm) else typical


def trips_of(block: tirx.Stmt, sizes: Sizes) -> dict[TileOp, int]:
    """Each operation in `block`, with how often a work item runs it."""
    found: dict[TileOp, int] = {}

    def visit(inner: tirx.Stmt, trips: int) -> None:
        for stmt in statements(inner):
            if op := as_tile_op(stmt):
                found[op] = trips
            else:
                map_blocks(stmt, partial(visit, trips=trips * _times(stmt, sizes)))

    visit(block, 1)
    return found


def longest_end(block: tirx.Stmt, index: ir.Var) -> str:
    """Whether the work items with the `first` or the `last` values of `index` loop most, or `none`.

    It compares two of them, with every other variable as a large size.
    """
    extents = [x.extent for x in collect(block, tirx.For) if index in variables(x.extent)]

    def steps(place: int) -> int:
        def leaf(x: ir.Expr) -> int | None:
            return place if x.same_as(index) else _LARGE_SIZE if isinstance(x, ir.Var) else None

        return sum(int(evaluate(x, leaf) or 0) for x in extents)

    growth = steps(_FAR_ITEM) - steps(0)
    return "last" if growth > 0 else "first" if growth < 0 else "none"


def _times(stmt: tirx.Stmt, sizes: Sizes) -> int:
    if not isinstance(stmt, tirx.For):
        return TYPICAL_TRIPS if isinstance(stmt, tirx.While) else 1
    most = sym.Analyzer().const_int_bound(stmt.extent).max_value
    return estimate(stmt.extent, sizes, max(most, 1) if most <= _MOST_TRIPS else TYPICAL_TRIPS)
