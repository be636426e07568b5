"""The operations of a tile program.

A tile is a two-dimensional buffer of scope `tile`. Any operation may write it again. `copies.py`
says which of a tensor's elements a copy pairs with each of a tile's.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

from tvm import ir, tirx

from ..errors import ScheduleError
from ..ir import Operation, Statement, as_operation, collect, proves
from ..ir.operation import interned
from ..ir.rewrite import map_operations

TILE_SCOPES = ("tile", "shared", "tmem", "fragment", "packed", "blocked")
# Notes on a tile's allocation: the length of its ring, where the plan does not give it, and the
# step for which threads exchange it. The tiles of all such steps take turns in one slot.
SLOTS, EXCHANGE = "slots", "exchange"
# Notes on a tile that threads copy: from a tensor 16 bytes at a time, or from a tile by ldmatrix.
VECTORS, MATRICES = "vectors", "matrices"
EVICTION = "eviction"  # A note on a tile that threads load to registers: that of its `Load`.
COMBINERS = {"sum": tirx.Add, "max": tirx.Max, "min": tirx.Min}
PACKED_SLOTS = 2  # of an A that threads can write to tensor memory ahead of the dots


class Row(Operation):
    """The row of the tile's element, within a copy's `rows`, `mask` or `indices`."""

    result_dtype = "int32"


class Column(Operation):
    """Its column."""

    result_dtype = "int32"


class Exp2(Operation):
    """Two to a power, to 2 ulp, in one instruction. A subnormal result becomes zero."""

    result_dtype = "float32"
    power: ir.Expr


class Reciprocal(Operation):
    """To 1 ulp, in one instruction. Subnormal numbers count as zero."""

    result_dtype = "float32"
    value: ir.Expr


class Require(Operation):
    """Zero, where `holds`. Otherwise the kernel fails an assertion, with that reason."""

    result_dtype = "uint32"
    holds: ir.Expr
    reason: str


class Box(Operation):
    """How a copy walks its tensor: the type of a descriptor. Axes are outermost first.

    Attributes:
        block: The elements taken along each axis. The last is the tile's columns, and the rest
            are its rows in row-major order. Empty means the tensor's last two axes.
        element_strides: The step along each axis. Empty means 1.
        padding: What a load reads beyond the tensor, `zero` or `nan`.
        round_to_tf32: A load rounds float32 to tf32.
        swizzle_bytes: The tile's swizzle in shared memory, 0 for none. -1 leaves it to us.
        padded_fp4: In shared memory, 16 values of fp4 take 16 bytes.
        lower_corner, upper_corner: Set for im2col, one for each spatial axis. `block` is unused.
    """

    block: tuple[int, ...] = ()
    element_strides: tuple[int, ...] = ()
    padding: str = "zero"
    round_to_tf32: bool = False
    swizzle_bytes: int = -1
    padded_fp4: bool = False
    lower_corner: tuple[int, ...] = ()
    upper_corner: tuple[int, ...] = ()


class Load(Operation):
    """`tile = tensor[origin...]`.

    Attributes:
        origin: An index for each axis. For im2col, the first pixel's number and the first channel.
        shared_along: The cluster's CTAs along this axis all need the tile.
        rows: For a gather, the row of a matrix that is the tile's `Row()`. It replaces `origin[0]`.
        offsets: For im2col, the place within the filter, along each spatial axis.
        taps: For im2col, the filter's size along each spatial axis, if the tile's columns run over
            its taps and then the channels. `offsets` then has the step of a tap.
        cache: How much L2 fetches at once, in bytes: 0, 64, 128 or 256.
        copy, read, turned: A plan's `CopyKind`. With no `copy`, `legalise` chooses.
        clipped: The tile's rows beyond the tensor's last may hold anything, which spares TMA their
            zeros.
        prefetch: For so many steps of its loop, a CTA asks L2 for its first work item's tiles as it
            starts. The origin and the loop's bounds must not depend on any memory.
        run, run_step, present: What `runs.py` has proved of a gather. Its `rows` come in runs of so
            many, each `run_step` after the last. They are negative from the first `Row()` on that
            is not `present`.
    """

    tile: tirx.Buffer
    tensor: tirx.Buffer
    origin: tuple[ir.Expr, ...]
    eviction: str = "normal"
    shared_along: str = ""
    box: Box = Box()
    rows: ir.Expr = None
    offsets: tuple[ir.Expr, ...] | None = None
    cache: int = 128  # 256 gains nothing, and loses a tenth where rows straddle lines
    copy: str = ""
    read: str = "none"
    turned: bool = False
    clipped: bool = False
    prefetch: int = 0
    taps: tuple[int, ...] = ()
    run: int = 0
    run_step: int = 1
    present: ir.Expr = None


class Store(Operation):
    """`tensor[origin...] = tile` if `enabled`, rounded to the tensor's dtype.

    Attributes:
        rows: For a scatter, as in `Load`.
        mask: Of `Row()` and `Column()`, whether to store that element. Threads make a store that
            has one, so `True` keeps TMA from making it.
        reduce: Combine with the old value, atomically: `add`, `min`, `max`, `and`, `or` or `xor`.
        every: Of each run of that many columns, only the first is stored. It needs a `mask`.
        matrices: Whether stmatrix may stage the tile.
        staged: Threads pass it through shared memory, so that they store whole runs of a row. With
            `indices`, those runs must be aligned vectors that the mask takes or leaves whole.
        indices: Of `Row()` and `Column()`, that element's int32 index along each of the tensor's
            axes. They replace `origin` and `box`, and need a `mask`. Of two elements that go to one
            place with no `reduce`, either may stay.
    """

    tile: tirx.Buffer
    tensor: tirx.Buffer
    origin: tuple[ir.Expr, ...]
    transpose: bool = False
    enabled: ir.Expr = True
    box: Box = Box()
    rows: ir.Expr = None
    mask: ir.Expr = None
    reduce: str = ""
    every: int = 1
    eviction: str = "normal"
    matrices: bool = True
    staged: bool = False
    indices: tuple[ir.Expr, ...] | None = None


class MakeMap(Operation):
    """From here on, copies of `tensor` go through a tensor map that the kernel writes.

    The `DeclBuffer` just before this gives the tensor's run-time address, shape and strides.
    """

    tensor: tirx.Buffer


class AdoptMap(Operation):
    """From here on, copies of `tensor` go through the tensor map at `address` in global memory.

    The shape of `tensor` is that of a block. The map has the box and swizzle that we would choose.
    """

    tensor: tirx.Buffer
    address: ir.Expr


class Dot(Operation):
    """`result = a @ b`, plus the old `result` if `accumulate`.

    When `short` holds, the operands are known to be zero from `short_depth` on.
    With `positions`, A is 2:4 sparse and half as deep. With scales, the MMA applies one to each
    `scale_block` steps of K. `scale_words.py` has the layout of those tiles.
    A packed A may be shallower than B, and then goes with the part of it from `first_k` on.
    With a `row_block`, it computes only that block of an MMA's rows.
    """

    result: tirx.Buffer
    a: tirx.Buffer
    b: tirx.Buffer
    accumulate: ir.Expr = False
    transpose_a: bool = False
    transpose_b: bool = False
    short: ir.Expr = False
    short_depth: int = 0
    positions: tirx.Buffer = None
    scales_a: tirx.Buffer = None
    scales_b: tirx.Buffer = None
    scale_dtype: str = ""
    scale_block: int = 0
    first_k: int = 0
    row_block: int = -1

    @property
    def overwrites(self) -> bool:
        """Whether it is sure to add to nothing."""
        return proves(tirx.Not(self.accumulate))

    def unscaled(self) -> "Dot":
        return self

    @property
    def side_inputs(self) -> list[tirx.Buffer]:
        return [tile for tile in (self.positions, self.scales_a, self.scales_b) if tile is not None]

    @property
    def depth(self) -> int:
        if self.a.scope() == "packed":
            return shape(self.a)[1]
        return shape(self.b)[1 if self.transpose_b else 0]


class ScaledDot(Operation):
    """A `Dot` whose operands are each multiplied by a scale for every `block` steps of K.

    The scales are M x K / block and N x K / block, and either may be absent. A tile of uint8 holds
    the bits of e8m0, and one of uint32 holds scales of `word_dtype` as in `scale_words.py`.
    """

    result: tirx.Buffer
    a: tirx.Buffer
    b: tirx.Buffer
    accumulate: ir.Expr = False
    transpose_a: bool = False
    transpose_b: bool = False
    scales_a: tirx.Buffer = None
    scales_b: tirx.Buffer = None
    block: int = 32
    word_dtype: str = ""

    def unscaled(self) -> Dot:
        return Dot(self.result, self.a, self.b, self.accumulate, self.transpose_a, self.transpose_b)

    @property
    def scales(self) -> list[tirx.Buffer]:
        return [tile for tile in (self.scales_a, self.scales_b) if tile is not None]

    def scale_dtype(self, scales: tirx.Buffer) -> str:
        dtype = str(scales.dtype)
        return {"uint8": "float8_e8m0fnu", "uint32": self.word_dtype}.get(dtype, dtype)


class Reduce(Operation):
    """`tile` is the `sum`, `max` or `min` of `source` along `axis`, where its extent is 1.

    Both have one dtype, of at least 32 bits. With `block`, they also have one shape, and each
    element is the result for its aligned run of that many columns: a power of two from 8 to 128.
    With `fold`, a power of two up to 16, each aligned run of so many rows is reduced as one long
    row, and each of its rows gets the result.
    """

    tile: tirx.Buffer
    source: tirx.Buffer
    combine: str
    axis: int
    block: int = 0
    fold: int = 1


class Term(Operation):
    """Within a `Combiner`, the left or the right operand's value from source number `source`."""

    right: bool
    source: int
    dtype: str

    @property
    def result_dtype(self) -> str:  # type: ignore[override]
        return self.dtype


class Combiner(Operation):
    """An associative function of two tuples, with one of its `results` for each of their values.

    The results are expressions of `Term`s and scalars, and read no tile. There may be no identity.
    """

    results: tuple[ir.Expr, ...]

    def apply(self, left: Sequence[ir.Expr], right: Sequence[ir.Expr]) -> list[ir.Expr]:
        def value(term: Term) -> ir.Expr:
            return (right if term.right else left)[term.source]

        return [map_operations(result, Term, value) for result in self.results]


class Scan(Operation):
    """Each element of `tiles` combines those of `sources` along `axis`, up to and with its own.

    The left operand is the one that comes first, which with `reverse` has the higher index. All
    have one shape. A tile has the dtype of its source, of at least 32 bits, and is no source.
    With `by_warps`, it starts again at each run of a blocked tile's axis that lies in one warp.
    """

    tiles: tuple[tirx.Buffer, ...]
    sources: tuple[tirx.Buffer, ...]
    combiner: Combiner
    axis: int
    reverse: bool = False
    by_warps: bool = False


class ReduceWith(Operation):
    """`tiles` are `sources` combined along `axis`, where their extent is 1, in any fixed order.

    The combiner commutes, but for rounding. The dtypes are as in `Scan`. With `by_warps`, the tiles
    have a result for each warp along the axis of blocked sources, which is that of its own terms.
    """

    tiles: tuple[tirx.Buffer, ...]
    sources: tuple[tirx.Buffer, ...]
    combiner: Combiner
    axis: int
    by_warps: bool = False


class Extract(Operation):
    """`scalar[0] = tile[0, 0]`, in every thread. The tile is 1 x 1, and of at least 32 bits.

    `scalar` is a local buffer of one element, which nothing else assigns.
    """

    tile: tirx.Buffer
    scalar: tirx.Buffer


class Recompute(Operation):
    """Sum again, term by term in float32, each element of `tile` that is not finite.

    With `every`, the others too. `a` is a term's first factor for a `Row()` of the tile, and `b`
    its second for a column. In both, `Column()` counts the terms.
    """

    tile: tirx.Buffer
    terms: ir.Expr
    a: ir.Expr
    b: ir.Expr
    every: ir.Expr


class SyncConsumers(Operation, name="meet"):
    """A barrier: what a work item's threads have read and stored comes before what follows."""


class OwnSteps(Operation):
    """Of a loop of `steps` that stream-K may divide, a work item's `first` step or their number.

    `least_gain` is the plan's `stream_k`, or a value that the launcher computes in its place.
    """

    result_dtype = "int32"
    steps: ir.Expr
    least_gain: ir.Expr
    first: bool


class Piece(Operation):
    """The part of a K loop that stream-K gives to a work item.

    Attributes:
        tile: The loop's number among those that are divided. It is negative for a whole one.
        number, count: The piece's place among the tile's pieces, and how many those are.
        runs: How many of them come before any tail.
    """

    tile: ir.Expr
    number: ir.Expr
    count: ir.Expr
    runs: ir.Expr


class SumSplits(Operation):
    """Sum `tile` over the work items that divide its K. What follows runs once, on the sum.

    They differ in the innermost grid loop, or in their `OwnSteps`. `distribute` gives the latter
    their `piece`.
    """

    tile: tirx.Buffer
    piece: Piece = None  # type: ignore[assignment]


@dataclass(frozen=True, eq=False)
class Elementwise(Statement):
    """`tile[row, column] = value`, which the IR holds as two plain loops.

    It may read tensors anywhere, with zero beyond their edges, and other tiles anywhere within
    theirs. It reads `tile` itself only at its own element.
    """

    tile: tirx.Buffer
    row: ir.Var
    column: ir.Var
    value: ir.Expr

    def at(self, row: ir.Expr, column: ir.Expr) -> dict[ir.Var, ir.Expr]:
        """The substitution that picks one element."""
        return {self.row: row.astype(self.row.ty), self.column: column.astype(self.column.ty)}

    def statement(self) -> tirx.Stmt:
        body = tirx.BufferStore(self.tile, self.value, [self.row, self.column])
        for index, extent in reversed(list(zip(body.indices, self.tile.shape, strict=True))):
            body = tirx.For(index, 0, extent, tirx.ForKind.SERIAL, body)
        return body


type TileOp = (
    Load
    | Store
    | Dot
    | ScaledDot
    | Reduce
    | ReduceWith
    | Scan
    | Extract
    | Recompute
    | SumSplits
    | Elementwise
)


def new_tile(
    name: str, rows: int, columns: int, dtype: str, scope: str = "tile", span: ir.Span = None
) -> tirx.Buffer:
    """`span` is where the user's source makes the tile."""
    return tirx.decl_buffer((rows, columns), dtype, name, scope=scope, layout=None, span=span)


def tile_like(
    tile: tirx.Buffer, size: tuple[int, int] | None = None, dtype: str = "", scope: str = "tile"
) -> tirx.Buffer:
    """A new tile that errors report as this one."""
    return new_tile(tile.name, *(size or shape(tile)), dtype or tile.dtype, scope, tile.span)


def mistake(tile: tirx.Buffer, reason: str) -> ScheduleError:
    """An error at the source line that makes the tile, if a user wrote it."""
    span = tile.span
    return ScheduleError(f"{span.source_name.name}:{span.line}: {reason}" if span else reason)


def elementwise(tile: tirx.Buffer, value: Callable[[ir.Var, ir.Var], ir.Expr]) -> tirx.Stmt:
    row, column = tirx.Var("i", "int32"), tirx.Var("j", "int32")
    return Elementwise(tile, row, column, value(row, column)).statement()


def zeros(tile: tirx.Buffer) -> tirx.Stmt:
    return elementwise(tile, lambda *_: tirx.const(0, tile.dtype))


def is_zeros(step: Elementwise) -> bool:
    value = step.value.value if isinstance(step.value, tirx.Cast) else step.value
    return isinstance(value, tirx.FloatImm | tirx.IntImm) and value.value == 0


def is_tile(value: ir.Expr) -> bool:
    return tirx.is_buffer_var(value) and value.scope() in TILE_SCOPES


def shape(tile: tirx.Buffer) -> tuple[int, int]:
    rows, columns = tile.shape
    return int(rows), int(columns)


@interned
def as_tile_op(stmt: tirx.Stmt) -> TileOp | None:
    if isinstance(op := as_operation(stmt), TileOp.__value__):
        return cast(TileOp, op)
    if not (isinstance(stmt, tirx.For) and isinstance(stmt.body, tirx.For)):
        return None
    loops, store = (stmt, stmt.body), stmt.body.body
    if not (isinstance(store, tirx.BufferStore) and is_tile(store.buffer)):
        return None
    by_index = {loop.loop_var: loop for loop in loops}
    for index, extent in zip(store.indices, store.buffer.shape, strict=True):
        loop = by_index.pop(index, None)
        if loop is None or not (loop.min == 0 and loop.extent == extent):
            return None
    row, column = store.indices
    return Elementwise(store.buffer, row, column, store.value)


def tile_ops(stmt: tirx.Stmt) -> Iterator[TileOp]:
    """Every tile operation in `stmt`, in program order."""
    return filter(None, map(as_tile_op, collect(stmt, (tirx.For, tirx.Evaluate))))


def written_tile(op: TileOp) -> tirx.Buffer:
    """The first of `written_tiles`, or None for an operation that makes no new tile."""
    return next(iter(written_tiles(op)), None)


def written_tiles(op: TileOp) -> tuple[tirx.Buffer, ...]:
    match op:
        case Load() | Elementwise() | Reduce() | Recompute():
            return (op.tile,)
        case Dot() | ScaledDot():
            return (op.result,)
        case Scan() | ReduceWith():
            return op.tiles
    return ()


def read_tiles(op: TileOp) -> list[tirx.Buffer]:
    match op:
        case Dot():
            return [op.a, op.b, *op.side_inputs]
        case ScaledDot():
            return [op.a, op.b, *op.scales]
        case Elementwise():
            return tiles_in(op.value)
        case Reduce():
            return [op.source]
        case Scan() | ReduceWith():
            return list(op.sources)
        case Recompute():
            return [op.tile, *tiles_in([op.a, op.b])]
        case Load():
            return tiles_in(op.rows)
        case Store():
            return [op.tile, *tiles_in([op.rows, op.mask, op.indices])]
    return [op.tile]


def is_copied_in(op: TileOp) -> bool:
    """Whether threads fill a tile of shared memory from tensors alone, as TMA would."""
    return isinstance(op, Elementwise) and op.tile.scope() == "shared" and not tiles_in(op.value)


def is_decoded(op: Elementwise) -> bool:
    """Whether the step makes a packed A from tiles in shared memory and per-row values alone."""
    read = tiles_in(op.value)
    held = [tile for tile in read if tile.scope() != "shared"]
    by_rows = all(shape(tile)[1] == 1 for tile in held)
    return op.tile.scope() == "packed" and len(held) < len(read) and by_rows


def is_check(op: TileOp) -> bool:
    """Whether the step is there to `Require` something, and not for its value."""
    return isinstance(op, Elementwise) and isinstance(as_operation(op.value), Require)


def tiles_in(node: object) -> list[tirx.Buffer]:
    """The tiles whose elements an expression reads."""
    sources = (load.source for load in collect([node], ir.TensorLoad))
    return list(dict.fromkeys(filter(is_tile, sources)))
