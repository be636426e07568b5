"""Computes a stream's values as tiles, each once, in the outermost loop that it can be."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from tvm import ir, tirx

from ...ir import constant, when
from ...problem.emit import applied
from ...problem.graph.online import DECAY, EXP2, decayed
from ...problem.graph.stages import Scan
from ...problem.graph.streams import Dot
from ...problem.index import Division, Loop
from ...problem.value import RUNS, Apply, Element, Gather, Integer, Reduction, Scalar, Value
from ...tile.dtypes import cast
from ...tile_ir.ops import Exp2, elementwise, new_tile, shape
from ..activations import are_narrow_floats, with_quick_exponentials, with_quick_sigmoids
from .masks import INSIDE, is_partial
from .places import Grid, Place, Scope

_FEW_NODES = 12  # of indices alone, which are computed again at each use
_LARGE = 2.0**64  # by which a tiny divisor is scaled, so that its reciprocal is finite
_SCALES = Value.constant(_LARGE, "float32"), Value.constant(1, "float32")


@dataclass(frozen=True, eq=False)
class Held(Value):
    """What a tile holds at this point of the program."""

    tile: tirx.Buffer
    of: frozenset[Loop]

    @property
    def loops(self) -> frozenset[Loop]:
        return self.of


class Values:
    """`total` writes a reduction or a scan."""

    def __init__(self, grid: Grid, total: Callable[[Value, Scope], tirx.Buffer]) -> None:
        self.grid, self.stream, self.tiles, self.total = grid, grid.stream, grid.tiles, total
        self.uses = Counter(child for node in self.stream.nodes for child in node.children)
        self.uses.update(value for _, value in self.stream.outputs)

    def tile_of(self, value: Value, scope: Scope, name: str = "") -> tirx.Buffer:
        """It has one column if the value has none. That of a narrow reduction is of 32 bits."""
        if isinstance(value, Held):
            return value.tile
        home = scope.home_of(value)
        if value not in home.held:
            if isinstance(value, Reduction | Scan):
                home.held[value] = self.total(value, home)
            elif (masked := self._masked(value, home)) is not None:
                home.held[value] = masked
            else:
                name = name or (value.tensor.buffer.name if isinstance(value, Element) else "value")
                height = 1 if self._is_for_all_rows(value) else None
                tile = self.allocated(name, value.dtype, home, self.stream.column_of(value), height)
                self.assign(tile, value, home)
                home.held[value] = tile
        return home.held[value]

    def new(self, name: str, value: Value, scope: Scope, column: Loop | None) -> tirx.Buffer:
        """A tile of its own, along that column."""
        tile = self.allocated(name, value.dtype, scope, column)
        self.assign(tile, value, scope)
        return tile

    def allocated(
        self, name: str, dtype: str, scope: Scope, column: Loop | None, height: int | None = None
    ) -> tirx.Buffer:
        width = self.tiles.widths[column] if column else 1
        tile = new_tile(name, height or self.tiles.height, width, dtype)
        scope.code.append(tirx.AllocBuffer(tile))
        return tile

    def along(self, value: Value, scope: Scope, column: Loop | None, name: str = "") -> tirx.Buffer:
        """A tile of the value's own dtype along the column, which it need not follow."""
        if self.stream.column_of(value) is column:
            tile = self.tile_of(value, scope, name)
            if str(tile.dtype) == value.dtype and shape(tile)[0] == self.tiles.height:
                return tile
        return self.new(name or "value", value, scope, column)

    def assign(self, tile: tirx.Buffer, value: Value, scope: Scope) -> None:
        scope.code.append(self._step(tile, value, scope))

    def _step(self, tile: tirx.Buffer, value: Value, scope: Scope) -> tirx.Stmt:
        def element(i: ir.Var, j: ir.Var) -> ir.Expr:
            place, is_wide = Place(self.grid, scope, i, j), shape(tile)[1] > 1
            is_known = value in scope.home_of(value).held or isinstance(value, Reduction | Scan)
            result = (self._read if is_known else self._computed)(value, place, is_wide)
            return (
                with_quick_exponentials(with_quick_sigmoids(result)) if self.is_narrow else result
            )

        return elementwise(tile, element)

    @cached_property
    def is_narrow(self) -> bool:
        """Whether its results are rounded to 16 bits, here or by the kernels after it."""
        stored = (target.tensor.buffer for target in self.stream.targets)
        return self.stream.is_narrow or are_narrow_floats(stored)

    def _masked(self, value: Value, scope: Scope) -> tirx.Buffer | None:
        """Beside the tensor cores, only a partial tile pays for its mask."""
        if (partial := self._is_partial(value, scope)) is None:
            return None
        condition, then, fill = value.children
        is_own = (
            self.uses[then] == 1 and scope.home_of(then) is scope and isinstance(then, Reduction)
        )
        column = self.stream.column_of(value)
        tile = (
            self.along(then, scope, column) if is_own else self.new("masked", then, scope, column)
        )
        kept = Held(value.dtype, tile, value.loops)
        scope.code.append(when(partial, self._step(tile, condition.choose(kept, fill), scope)))
        return tile

    def _is_partial(self, value: Value, scope: Scope) -> ir.Expr | None:
        column = self.stream.column_of(value)
        if not (self.stream.dots and value.is_choice() and column) or column in self.tiles.whole:
            return None
        if value.children[2].number is None or value.bits < 32:
            return None
        return is_partial(
            value.children[0], column, Place(self.grid, scope, constant(0), constant(0))
        )

    def _is_for_all_rows(self, value: Value) -> bool:
        """Whether threads had better compute it once for each column."""
        if self.stream.dots or self.tiles.height == 1 or not self.stream.column_of(value):
            return False
        is_call = isinstance(value, Apply) and str(value.operator).startswith("tirx.")
        is_costly = (is_call or value.is_a(tirx.Div)) and "float" in value.dtype
        is_plain = not any(isinstance(x, Reduction | Scan | Held) for x in value.nodes())
        return is_costly and is_plain and value.loops.isdisjoint(self.tiles.rows)

    def _is_normalising(self, division: Value) -> bool:
        """Whether it divides a weighted dot by a row's value, whose reciprocal is then as good."""
        a, b = division.children
        is_weighted = any(x.is_a(DECAY) for dot in a.find(Dot) for x in dot.a.nodes())
        is_by_row = self.stream.column_of(a) and not self.stream.column_of(b)
        return bool(is_weighted and is_by_row and self.is_narrow and b.dtype == "float32")

    def _has_tile(self, value: Value, scope: Scope, is_wide: bool) -> bool:
        if isinstance(value, Reduction | Scan) or value in scope.home_of(value).held:
            return True
        if self._is_for_all_rows(value):
            return True
        if isinstance(value, Element):
            has_rows = not value.loops.isdisjoint(self.tiles.rows) or not self.tiles.rows
            return has_rows and is_wide and bool(value.loops)
        nodes = value.nodes()
        if not value.children or (
            len(nodes) < _FEW_NODES and all(isinstance(x, Apply | Integer | Scalar) for x in nodes)
        ):
            return False
        if value.is_a(tirx.Cast) and value.bits > value.children[0].bits:
            return False
        is_by_rows = is_wide and not self.stream.column_of(value)
        if value.dtype == "bool" and all(x.dtype != "bool" for x in value.children):
            return is_by_rows  # A comparison is one instruction, and a tile of flags takes more.
        return self.uses[value] > 1 or is_by_rows or self._is_partial(value, scope) is not None

    def _read(self, value: Value, place: Place, _: bool = False) -> ir.Expr:
        tile = self.tile_of(value, place.scope)
        row = place.row if shape(tile)[0] == self.tiles.height else 0
        return cast(tile[row, place.column if shape(tile)[1] > 1 else 0], value.dtype)

    def _operand(self, value: Value, place: Place, is_wide: bool) -> ir.Expr:
        is_held = self._has_tile(value, place.scope, is_wide)
        return (self._read if is_held else self._computed)(value, place, is_wide)

    def _computed(self, value: Value, place: Place, is_wide: bool) -> ir.Expr:
        match value:
            case Scalar():
                return value.expr
            case Integer():
                return place.index(value.index).astype(value.dtype)
            case Element():
                return self.grid.element(value, place)
            case Held():
                return self._read(value, place)
            case Apply(operands=(Integer(index=index),)) if value.is_a(INSIDE):
                return place.is_inside(*index.loops)
            case Apply() if value.is_a(DECAY):
                return self._computed(decayed(value), place, is_wide)
            case Apply(operator=tirx.Div, operands=(a, b)) if self._is_normalising(value):
                scale = b.apply("tirx.fabs").apply(tirx.LT, 1 / _LARGE).choose(*_SCALES)
                inverse = Value.constant(1, b.dtype).apply(tirx.Div, b.apply(tirx.Mul, scale))
                value = a.apply(tirx.Mul, scale).apply(tirx.Mul, inverse)
        operands = [self._operand(child, place, is_wide) for child in value.children]
        if isinstance(value, Gather):
            return value.tensor.buffer[tuple(operands)]
        assert isinstance(value, Apply)
        if value.is_choice():  # No load or division can trap, so both sides are computed.
            return tirx.Select(*operands)
        if value.is_a(tirx.And) and _divides(value):  # NVRTC would branch around the division.
            return tirx.BitwiseAnd(*operands)
        if value.is_a(EXP2):
            return Exp2(*operands).call()
        return operands[0] > 0 if value.is_a(RUNS) else applied(value, operands)


def _divides(value: Value) -> bool:
    return any(isinstance(atom, Division) for x in value.find(Integer) for atom in x.index.atoms)
