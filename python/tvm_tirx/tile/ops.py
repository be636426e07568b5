"""The operations of a tile program.

A tile is a two-dimensional buffer of scope `tile`. Copies move it to or from the last two
dimensions of a tensor. Reading outside a tensor gives zero, and writing there does nothing.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tvm import ir, tirx

from ..ir import Operation, as_operation, collect

TILE_SCOPES = ("tile", "shared", "tmem", "fragment")
SCALE_ROWS, SCALE_WORDS = 128, 128  # four scales for each of 128 rows, in 32-bit words


class Load(Operation):
    """`tile = tensor[origin...]`. The cluster's CTAs along `shared_along` all need it."""

    tile: tirx.Buffer
    tensor: tirx.Buffer
    origin: tuple[ir.Expr, ...]
    eviction: str = "normal"
    shared_along: str = ""


class Store(Operation):
    """`tensor[origin...] = tile` if `enabled`, rounded to the tensor's dtype."""

    tile: tirx.Buffer
    tensor: tirx.Buffer
    origin: tuple[ir.Expr, ...]
    transpose: bool = False
    enabled: ir.Expr = True


class Dot(Operation):
    """`result = a @ b`, plus the old `result` if `accumulate`.

    When `short` holds, the operands are known to be zero from `short_depth` on.
    With `positions`, A is 2:4 sparse and half as deep. With scales, the MMA applies one to each
    `scale_block` steps of K. `side_inputs.py` has the layouts of those tiles.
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

    @property
    def side_inputs(self) -> list[tirx.Buffer]:
        return [tile for tile in (self.positions, self.scales_a, self.scales_b) if tile is not None]

    @property
    def depth(self) -> int:
        return shape(self.b)[1 if self.transpose_b else 0]


class SumSplits(Operation):
    """Sum `tile` over the innermost grid loop. What follows runs once, on the sum."""

    tile: tirx.Buffer


@dataclass(frozen=True, eq=False)
class Elementwise:
    """`tile[row, column] = value`, which the IR holds as two plain loops."""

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


type TileOp = Load | Store | Dot | SumSplits | Elementwise


def new_tile(name: str, rows: int, columns: int, dtype: str, scope: str = "tile") -> tirx.Buffer:
    return tirx.decl_buffer((rows, columns), dtype, name, scope=scope, layout=None)


def elementwise(tile: tirx.Buffer, value: Callable[[ir.Var, ir.Var], ir.Expr]) -> tirx.Stmt:
    row, column = tirx.Var("i", "int32"), tirx.Var("j", "int32")
    return Elementwise(tile, row, column, value(row, column)).statement()


def is_tile(value: ir.Expr) -> bool:
    return tirx.is_buffer_var(value) and value.scope() in TILE_SCOPES


def shape(tile: tirx.Buffer) -> tuple[int, int]:
    rows, columns = tile.shape
    return int(rows), int(columns)


def as_tile_op(stmt: tirx.Stmt) -> TileOp | None:
    if isinstance(op := as_operation(stmt), Load | Store | Dot | SumSplits):
        return op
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
    """None for an operation that makes no new value."""
    match op:
        case Load() | Elementwise():
            return op.tile
        case Dot():
            return op.result
    return None


def read_tiles(op: TileOp) -> list[tirx.Buffer]:
    match op:
        case Dot():
            return [op.a, op.b, *op.side_inputs]
        case Elementwise():
            sources = (load.source for load in collect(op.value, ir.TensorLoad))
            return list(dict.fromkeys(filter(is_tile, sources)))
        case Store() | SumSplits():
            return [op.tile]
    return []
