"""Where a work item's tiles lie in a stream's loops, and in its tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import gcd, prod

from tvm import ir, tirx

from ...errors import Unsupported
from ...ir import Code, constant
from ...ir.build import divide
from ...problem.emit import polynomial, size_of
from ...problem.graph.stages import extent_of
from ...problem.graph.streams import MOST_POSITIONS, Stream, walk_of
from ...problem.index import ONE, ZERO, Atom, Division, Index, Loop, Symbol
from ...problem.tensor import compact_strides, magnitude
from ...problem.value import Element, Value
from ...tile_ir.copies import digits
from ...tile_ir.tensors import tile_count

_LONGEST_RUN = 16  # of the neighbours that one thread holds


@dataclass(frozen=True, eq=False)
class Tiles:
    """How a stream's loops are cut into tiles.

    Attributes:
        rows: The outer loops that are the digits of a tile's rows. Work items divide the others.
        widths: Of a tile, for each column.
        whole: The columns that one tile holds all of. The others are taken in steps.
        spread: A column of the outputs, of which each work item stores only `span`.
    """

    rows: tuple[Loop, ...]
    height: int
    widths: Mapping[Loop, int]
    whole: frozenset[Loop]
    spread: Loop | None = None
    span: int = 0

    def is_padded(self, column: Loop) -> bool:
        return column.extent % self.widths[column] != 0 or (
            column in self.whole and column.extent != self.widths[column]
        )


@dataclass(eq=False)
class Scope:
    """A block of the program.

    Attributes:
        starts: The loops that it gives a position. For a column, that of the tile's first.
        held: The values that have a tile here.
        running: The reductions whose tiles have only the terms so far.
    """

    parent: Scope | None
    starts: dict[Loop, ir.Expr]
    code: list[Code] = field(default_factory=list)
    held: dict[object, tirx.Buffer] = field(default_factory=dict)
    running: set[Value] = field(default_factory=set)

    def home_of(self, value: Value) -> Scope:
        """The outermost one in which the value is the same as here."""
        varies = value in self.held or not value.loops.isdisjoint(self.starts)
        if self.parent is None or varies or (self.running and self.running & {*value.nodes()}):
            return self
        return self.parent.home_of(value)

    def start(self, loop: Loop) -> ir.Expr:
        if loop in self.starts or self.parent is None:
            return self.starts[loop]
        return self.parent.start(loop)


@dataclass(frozen=True, eq=False)
class Place:
    """One element of a tile."""

    grid: Grid
    scope: Scope
    row: ir.Expr
    column: ir.Expr

    def position(self, loop: Loop) -> ir.Expr:
        rows = self.grid.tiles.rows
        if loop in rows:
            radices = [tirx.max(constant(size_of(x.extent)), 1) for x in rows]
            return digits(self.grid.first_row + self.row, radices)[rows.index(loop)]
        start = self.scope.start(loop)
        return start + self.column.astype(start.ty) if loop in self.grid.tiles.widths else start

    def index(self, index: Index) -> ir.Expr:
        """In int32 where that is sure to hold it."""
        index = index.lightest()
        dtype = "int32" if self._is_short(index) else "int64"
        return polynomial(index, lambda atom: self._atom(atom).astype(dtype), dtype)

    def is_inside(self, loop: Loop) -> ir.Expr:
        return self.position(loop) < size_of(loop.extent).astype(self.position(loop).ty)

    def _is_short(self, index: Index) -> bool:
        bounds = [index.bound(upper) for upper in (False, True)]
        if all(
            x is not None and abs(x.constant if x.constant is not None else 2**31) < 2**30
            for x in bounds
        ):
            return all(self._is_short_atom(atom) for atom in index.atoms)
        moving = [(atoms, scale) for atoms, scale in index.terms.items() if atoms]
        is_near = abs(index.terms.get((), 0)) < 2**16 and len(moving) == 1
        return (
            is_near
            and moving[0][1] == 1 == len(moving[0][0])
            and self._is_short_atom(moving[0][0][0])
        )

    def _is_short_atom(self, atom: Atom) -> bool:
        if isinstance(atom, Division):
            return self._is_short(atom.dividend)
        return isinstance(atom, Loop) and atom is not self.grid.long_column

    def _atom(self, atom: Atom) -> ir.Expr:
        if isinstance(atom, Loop):
            return self.position(atom)
        if isinstance(atom, Symbol):
            return atom.var
        if not isinstance(atom, Division):
            raise Unsupported("an index outside a 2:4 product depends on two bits of a byte")
        if (shared := self._shared_division(atom)) is not None:
            return shared
        dividend, divisor = self.index(atom.dividend), size_of(atom.divisor)
        # A tile's padding is computed even where the loops are empty, and the divisor is zero.
        divisor = tirx.min(tirx.max(divisor, 1), tirx.max_value(str(dividend.ty.dtype)))
        kinds = (
            (tirx.Div, tirx.Mod) if atom.dividend.is_nonnegative else (tirx.FloorDiv, tirx.FloorMod)
        )
        return kinds[atom.is_remainder](dividend, divisor.astype(dividend.ty))

    def _shared_division(self, atom: Division) -> ir.Expr | None:
        """That of a column by a number, made once for each run of neighbours with one quotient.

        A mask of the sign spares it the fix-ups of a signed division.
        """
        tiles, divisor = self.grid.tiles, atom.divisor.constant or 0
        column = next((x for x in tiles.widths if atom.dividend == Index.of(x)), None)
        is_short = self._is_short(atom.dividend) and 0 < divisor < 2**31
        if self.grid.stream.dots or not (column and is_short):
            return None
        run = gcd(divisor, _LONGEST_RUN, 0 if column in tiles.whole else tiles.widths[column])
        number, within = divide(self.column, run)
        first = constant(self.scope.start(column)) + number * run
        quotient, rest = divide(first & 2**31 - 1, divisor)
        return rest + within if atom.is_remainder else quotient


class Grid:
    """The work items, and the views through which they see the tensors."""

    def __init__(self, stream: Stream, tiles: Tiles) -> None:
        self.stream, self.tiles = stream, tiles
        self.views: dict[tuple[object, ...], tirx.DeclBuffer] = {}
        batch = {x: tirx.Var(x.name, "int32") for x in stream.outer if x not in tiles.rows}
        m, self.block = tirx.Var("m", "int32"), tirx.Var("n", "int32")
        self.first_row = m * tiles.height
        self.loops = {index: constant(size_of(loop.extent)) for loop, index in batch.items()}
        rows = (
            size_of(extent_of(tiles.rows))
            if len(tiles.rows) != 1
            else size_of(tiles.rows[0].extent)
        )
        self.loops[m] = tile_count(rows, tiles.height)
        if tiles.spread or len(self.loops) < 2:
            self.loops[self.block] = (
                tile_count(size_of(tiles.spread.extent), tiles.span)
                if tiles.spread
                else constant(1)
            )
        self.root = Scope(None, {**batch, **dict.fromkeys(tiles.whole, constant(0))})

    @cached_property
    def long_column(self) -> Loop | None:
        return long_column(self.stream)

    def element(self, load: Element, place: Place) -> ir.TensorLoad:
        """Through a view that has an axis for each loop, unless the tensor's own are as good."""
        # A tile's overhang must not reach the elements that another work item stores.
        is_stored = any(target.tensor is load.tensor for target in self.stream.targets)
        if not (is_stored or self.stream.is_in_runs) and self._is_scattered(load):
            size = prod(load.tensor.shape, start=ONE)
            return self._view(load.tensor.buffer, ZERO, [size], [ONE])[place.index(load.address)]
        is_plain = all(len(x.loops) < 2 and x.affine() and len(x.atoms) < 2 for x in load.indices)
        if (is_stored or not is_plain) and (walk := walk_of(load)):
            axes = sorted(walk[1], key=lambda axis: magnitude(walk[1][axis]), reverse=True)
            axes = axes or [ZERO]
            return self.view(load, axes)[tuple(map(place.index, axes))]
        return load.tensor.buffer[tuple(map(place.index, load.indices))]

    def matrix(
        self, load: Element, rows: Loop | None, columns: Loop | None
    ) -> tuple[tirx.Buffer, list[Index], bool]:
        """A view whose last two axes are these, its other axes, and whether it is transposed."""
        walk = walk_of(load)
        assert walk is not None
        pair = [Index.of(x) if x else ZERO for x in (rows, columns)]
        is_turned = walk[1].get(pair[0]) == 1 and columns is not None
        batch = [axis for axis in walk[1] if axis not in pair]
        return self.view(load, [*batch, *pair[:: -1 if is_turned else 1]]), batch, is_turned

    def view(self, load: Element, axes: Sequence[Index]) -> tirx.Buffer:
        walk = walk_of(load)
        assert walk is not None
        shape = [(axis.bound(upper=True) or ZERO) + 1 for axis in axes]
        # An axis of one element may as well suit TMA.
        steps = [
            walk[1].get(x, ONE if n == len(axes) - 1 else ONE * 128) for n, x in enumerate(axes)
        ]
        return self._view(load.tensor.buffer, walk[0], shape, steps)

    def _is_scattered(self, load: Element) -> bool:
        """Whether each element needs an address of its own, which costs least as one index."""
        tensor, atoms = load.tensor, load.address.lightest().atoms
        is_compact = tensor.offset == 0 and tensor.strides == compact_strides(tensor.shape)
        divided = (x.dividend.loops for x in atoms if isinstance(x, Division))
        return is_compact and load.bits >= 8 and any(x & self.tiles.widths.keys() for x in divided)

    def _view(
        self, buffer: tirx.Buffer, offset: Index, shape: Sequence[Index], steps: Sequence[Index]
    ) -> tirx.Buffer:
        key = (buffer, offset, *shape, *steps)
        if key not in self.views:
            strides = [polynomial(step, _symbol) for step in steps]
            tensor = tirx.decl_buffer(
                list(map(size_of, shape)),
                buffer.dtype,
                buffer.name,
                strides=strides,
                elem_offset=polynomial(offset, _symbol),
                layout=None,
            )
            self.views[key] = tirx.DeclBuffer(tensor, data=buffer.data)
        return self.views[key].buffer


def long_column(stream: Stream) -> Loop | None:
    """The only loop of a stream with no rows, if it may have more positions than an int32."""
    if any(x is not stream.part for x in stream.outer) or stream.dots:
        return None
    columns = (x for x in stream.columns if not 0 <= (x.extent.constant or -1) <= MOST_POSITIONS)
    return next(columns, None)


def _symbol(atom: Atom) -> ir.Expr:
    if isinstance(atom, Symbol):
        return atom.var.astype("int64")
    assert isinstance(atom, Division)
    divide = tirx.FloorMod if atom.is_remainder else tirx.FloorDiv
    return divide(polynomial(atom.dividend, _symbol), polynomial(atom.divisor, _symbol))
