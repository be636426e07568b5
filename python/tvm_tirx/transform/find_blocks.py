"""Find the copies by tiles of indices that take a block, or whole rows, so that TMA can make them.

    rows = m * 64 + arange(64); columns = k * 32 + arange(32)        becomes
    a = A[rows[:, None], columns] if columns < A.shape[1] else 0     a = load(A, (m * 64, k * 32))

That is how a kernel from Triton spells every copy. A mask that only repeats the tensor's edges is
dropped.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeGuard

from tvm import ir, tirx
from tvm_ffi import structural_equal

from ..backend.cuda.hardware import TMA
from ..ir import Code, collect, constant, dtype_of, op_name, proves, simplify, substitute, variables
from ..tile_ir import ops
from ..tile_ir.copies import at_element
from ..tile_ir.ops import Dot, Elementwise, Load, Store, TileOp, tiles_in
from ..tile_ir.program import Program, Uses, map_ops
from ..tile_ir.tensors import all_of, clamped
from .legalise.inline_tiles import inline_tiles, without_dead_tiles

type Steps = tuple[int, int]  # what an index gains with each of a tile's rows, and with each column

_FIXED, _DOWN, _ACROSS = (0, 0), (1, 0), (0, 1)


def find_blocks(program: Program) -> tirx.Stmt:
    if not any(_is_gather(op) or _is_scatter(op) for op in ops.tile_ops(program.body)):
        return program.body
    # Ranges and masks move to their uses, but each gather keeps a tile of its own.
    body = inline_tiles(program, "", lambda step, _: not _gathered(step))
    outputs, writers = program.stored_by(body), Uses(body).writers
    turned: dict[tirx.Buffer, tirx.Buffer] = {}  # what a dot may read in a tile's place

    def as_block(op: TileOp) -> Iterator[Code]:
        if isinstance(op, Dot):
            flips = op.transpose_a != (op.a in turned), op.transpose_b != (op.b in turned)
            a, b = turned.get(op.a, op.a), turned.get(op.b, op.b)
            yield replace(op, a=a, b=b, transpose_a=flips[0], transpose_b=flips[1])
        elif not _is_gather(op):
            yield _store(op, outputs) if _is_scatter(op) else op
        elif (walk := _walk_of(op)).is_turned and walk.fields(outputs):
            tile = ops.tile_like(op.tile, ops.shape(op.tile)[::-1])
            yield tirx.AllocBuffer(tile)
            yield _load(Elementwise(tile, op.column, op.row, op.value), outputs)
            yield replace(op, value=tile[op.column, op.row])
            turned.update({op.tile: tile} if len(writers[op.tile]) == 1 else {})
        else:
            yield _load(op, outputs)

    return without_dead_tiles(map_ops(body, as_block))


def _gathered(step: Elementwise) -> list[ir.TensorLoad]:
    """Its reads of tensors that differ between elements."""
    reads = (x for x in collect([step.value], ir.TensorLoad) if x.source.scope() == "global")
    return [x for x in reads if tiles_in(x) or variables(x) & {step.row, step.column}]


def _is_gather(op: TileOp) -> TypeGuard[Elementwise]:
    return isinstance(op, Elementwise) and any(map(_parts(op.value)[1].same_as, _gathered(op)))


def _is_scatter(op: TileOp) -> TypeGuard[Store]:
    return isinstance(op, Store) and bool(op.indices)


def _parts(value: ir.Expr) -> tuple[ir.Expr, ir.Expr, ir.Expr | None]:
    """A gather's condition, its read, and its value where the condition fails."""
    if op_name(value) == "prim.if_then_else":
        return value.args[0], value.args[1], value.args[2]
    return tirx.const(True), value, None


def _walk_of(op: Elementwise) -> "_Walk":
    read = _parts(op.value)[1]
    return _Walk(read.source, [*map(_widest, read.indices)], (op.row, op.column), op.tile)


def _load(op: Elementwise, outputs: set[tirx.Buffer]) -> Code:
    walk, (wanted, _, fill) = _walk_of(op), _parts(op.value)
    if (fields := walk.fields(outputs)) is None:
        return op
    if fill is None or _is_plus_zero(fill):
        wanted = walk.beyond_edges(wanted)
    if isinstance(wanted, tirx.IntImm) and wanted.value:
        return Load(op.tile, walk.tensor, **fields)
    loaded = ops.tile_like(op.tile)
    chosen = replace(op, value=tirx.Select(wanted, loaded[op.row, op.column], fill))
    return tirx.AllocBuffer(loaded), Load(loaded, walk.tensor, **fields), chosen


def _store(op: Store, outputs: set[tirx.Buffer]) -> Code:
    place = row, column = tirx.Var("i", "int32"), tirx.Var("j", "int32")
    mask, *indices = (at_element(x, row, column) for x in (op.mask, *(op.indices or ())))
    walk = _Walk(op.tensor, [*map(_widest, indices)], place, op.tile)
    if (fields := walk.fields(outputs)) is None:
        return op
    mask = substitute(walk.beyond_edges(mask), {row: ops.Row().call(), column: ops.Column().call()})
    is_whole = isinstance(mask, tirx.IntImm) and mask.value
    return replace(
        op, indices=None, mask=None if is_whole else mask, transpose=walk.is_turned, **fields
    )


@dataclass(frozen=True, eq=False)
class _Walk:
    """The `indices` in a tensor of a tile's element at `place`."""

    tensor: tirx.Buffer
    indices: Sequence[ir.Expr]
    place: tuple[ir.Var, ir.Var]
    tile: tirx.Buffer

    @property
    def is_turned(self) -> bool:
        """Whether the tile's rows, and not its columns, lie along the tensor's last axis."""
        return self._steps(self.indices[-1]) == _DOWN

    def fields(self, outputs: set[tirx.Buffer]) -> dict[str, Any] | None:
        """Those of the copy that walks the tensor in the same way, if there is one."""
        if not 0 < len(self.indices) <= TMA.max_rank or outputs & variables(self.indices):
            return None
        order = -1 if self.is_turned else 1
        (down, across), (height, width) = (_DOWN, _ACROSS)[::order], ops.shape(self.tile)[::order]
        *outer, inner = map(self._steps, self.indices)
        if inner != across:
            return None
        origin = [substitute(x, dict.fromkeys(self.place, constant(0))) for x in self.indices]
        origin = [clamped(index) for index in origin]
        if [steps for steps in outer if steps != _FIXED] == [down] * (height > 1):
            block = (*(height if steps == down else 1 for steps in outer), width)
            is_matrix = len(block) > 1 and set(block[:-2]) <= {1}
            return {"origin": tuple(origin), "box": ops.Box(() if is_matrix else block)}
        rows = self.indices[0]
        if len(outer) > 1 or not outer or self.is_turned or self.place[1] in variables([rows]):
            return None
        rows = substitute(clamped(rows), {self.place[0]: ops.Row().call()})
        return {"origin": (constant(0), origin[1]), "rows": rows}

    def beyond_edges(self, condition: ir.Expr) -> ir.Expr:
        """The parts of a condition that say more than that the element is in the tensor."""
        return all_of([part for part in _conjuncts(condition) if not self._holds_inside(part)])

    def _holds_inside(self, condition: ir.Expr) -> bool:
        match condition:
            case tirx.LT(a=low, b=high) | tirx.GT(a=high, b=low):
                gap = 1
            case tirx.LE(a=low, b=high) | tirx.GE(a=high, b=low):
                gap = 0
            case _:
                return False
        if self._steps(low) is None or self._steps(high) is None:
            return False
        wide = partial(constant, dtype="int64" if "64" in dtype_of(low) else "int32")
        axes = zip(self.indices, self.tensor.shape, strict=True)
        known = (x for i, size in axes if self._steps(i) for x in (i, wide(size) - 1 - wide(i)))
        return any(proves(simplify(high - low - wide(room)) >= gap) for room in known)

    def _steps(self, index: ir.Expr) -> Steps | None:
        """None unless the index is a signed scalar plus or minus rows and columns."""
        if dtype_of(index) not in ("int32", "int64") or tiles_in(index):
            return None
        if variables([index]).isdisjoint(self.place):
            return _FIXED
        match index:
            case ir.Var():
                return _DOWN if index.same_as(self.place[0]) else _ACROSS
            case tirx.Cast() if dtype_of(index) == "int64":
                return self._steps(index.value)
            case tirx.Add() | tirx.Sub():
                a, b = self._steps(index.a), self._steps(index.b)
                sign = 1 if isinstance(index, tirx.Add) else -1
                return a and b and (a[0] + sign * b[0], a[1] + sign * b[1])
        return None


def _is_plus_zero(value: ir.Expr) -> bool:
    number = value.value if isinstance(value, tirx.Cast) else value
    return isinstance(number, tirx.IntImm | tirx.FloatImm) and str(number.value) in ("0", "0.0")


def _conjuncts(condition: ir.Expr) -> list[ir.Expr]:
    if not isinstance(condition, tirx.And):
        return [condition]
    return _conjuncts(condition.a) + _conjuncts(condition.b)


def _widest(index: ir.Expr) -> ir.Expr:
    """The 64-bit index of which this is the int32, or -1 on overflow. Any other is left alone."""
    if isinstance(index, tirx.Select) and isinstance(narrow := index.true_value, tirx.Cast):
        wide = narrow.value
        if structural_equal(index, tirx.Select(narrow.astype(wide.ty) == wide, narrow, -1)):
            return wide
    return index
