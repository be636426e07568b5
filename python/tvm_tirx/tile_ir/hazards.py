"""Whether one work item of a tile program may read what another one stores."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import tvm_ffi
from tvm import ir, sym, tirx

from ..ir import collect, dtype_of, map_blocks, statements, variables
from ..ir.scalars import is_hashing
from .copies import indices_of
from .ops import Elementwise, Load, Store, as_tile_op, shape

type Domain = dict[ir.Var, ir.Range]


@dataclass(frozen=True, eq=False)
class TileAccess:
    """The elements at `indices`, as the variables of one work item range over `domain`."""

    tensor: tirx.Buffer
    indices: list[ir.Expr]
    domain: Domain
    written: bool = False

    def bounds(self, axis: int, grid: Domain | None = None) -> tuple[ir.Expr, ir.Expr]:
        """The first and the last index, for one work item or else for a whole `grid` of them."""
        ranges = self.domain | (grid or {})
        sets = {v: sym.IntervalSet(r.min, r.min + r.extent - 1) for v, r in ranges.items()}
        index = tvm_ffi.structural_map(self.indices[axis], ((tirx.Cast, tirx.Mul), _unless_wraps))
        found = sym.Analyzer().int_set(index, sets)
        return found.min_value, found.max_value


def _unless_wraps(expr: ir.Expr) -> ir.Expr:
    """`expr`, or an unknown if it may wrap, since its operands' bounds then say nothing."""
    is_narrowing = isinstance(expr, tirx.Cast) and dtype_of(expr) not in ("int32", "int64")
    return tirx.Var("wrapped", dtype_of(expr)) if is_narrowing or is_hashing(expr) else expr


def accesses(block: tirx.Stmt, domain: Domain | None = None) -> Iterator[TileAccess]:
    """Every read and store of a tensor. To take an address is neither."""
    domain = domain or {}
    for stmt in statements(block):
        op = as_tile_op(stmt)
        if isinstance(op, Load | Store | Elementwise):
            own = (op.row, op.column) if isinstance(op, Elementwise) else _new_place()
            inner = domain | dict(zip(own, map(ir.Range, shape(op.tile)), strict=True))
            yield from _element_reads(stmt, inner)
            if not isinstance(op, Elementwise):
                yield TileAccess(op.tensor, indices_of(op, *own), inner, isinstance(op, Store))
        else:
            yield from _statement_accesses(stmt, domain)


def _statement_accesses(stmt: tirx.Stmt, domain: Domain) -> list[TileAccess]:
    found: list[TileAccess] = []
    inner = domain
    if isinstance(stmt, tirx.For) and stmt.kind != tirx.ForKind.PARALLEL:
        inner = domain | {stmt.loop_var: ir.Range.from_min_extent(stmt.min, stmt.extent)}
    head = map_blocks(stmt, lambda body: found.extend(accesses(body, inner)))
    return [*_element_reads(head, domain), *found]


def _element_reads(stmt: tirx.Stmt, domain: Domain) -> Iterator[TileAccess]:
    calls = collect(stmt, ir.Call)
    pointed = [c.args[0] for c in calls if getattr(c.op, "name", "") == "tirx.address_of"]
    for load in collect(stmt, ir.TensorLoad):
        if load.source.scope() == "global" and not any(map(load.same_as, pointed)):
            yield TileAccess(load.source, list(load.indices), domain)


def _new_place() -> tuple[ir.Var, ir.Var]:
    return tirx.Var("row", "int32"), tirx.Var("column", "int32")


class WorkItems:
    """The iterations of a program's parallel loops, which are taken to store apart."""

    def __init__(self, program: tirx.PrimFunc) -> None:
        loops = [s for s in collect(program.body, tirx.For) if s.kind == tirx.ForKind.PARALLEL]
        self.grid = {s.loop_var: ir.Range.from_min_extent(s.min, s.extent) for s in loops}
        self.fixed = variables([program.params, [p.ty for p in program.params]]) | set(self.grid)
        self.analyzer = sym.Analyzer()
        for index, extent in self.grid.items():
            self.analyzer.bind(index, extent)
        self.varying = {s.loop_var for s in loops if not self._holds(s.extent <= 1)}

    def may_race(self, read: TileAccess, stores: Sequence[TileAccess]) -> bool:
        """`stores` are all those to the tensor read. Where data decides, the author must know."""
        axes = range(len(read.indices))
        known = [axis for axis in axes if all(self._is_known(a, axis) for a in (read, *stores))]
        divided = {axis for axis in axes if any(self._divides(store, axis) for store in stores)}
        if not self.varying or any(self._is_apart(read, stores, axis) for axis in known):
            return False
        if not all(self._is_own(read, stores, axis) for axis in known if axis in divided):
            return True
        if not divided <= set(known):
            return False
        # Work items that store to the same places, as in a reduction, own none of them.
        placed = [variables([s.bounds(axis) for axis in divided]) for s in stores]
        return not all(self.varying <= used for used in placed)

    def _divides(self, store: TileAccess, axis: int) -> bool:
        """Whether work items may store to different places along the axis."""
        return not self._is_known(store, axis) or bool(variables(store.bounds(axis)) & self.varying)

    def _is_known(self, access: TileAccess, axis: int) -> bool:
        bounds = access.bounds(axis)
        return variables(bounds) <= self.fixed and not collect(bounds, ir.TensorLoad)

    def _is_own(self, read: TileAccess, stores: Sequence[TileAccess], axis: int) -> bool:
        (first, last), stored = read.bounds(axis), [store.bounds(axis) for store in stores]
        after_a_start = any(self._holds(start <= first) for start, _ in stored)
        return after_a_start and any(self._holds(last <= end) for _, end in stored)

    def _is_apart(self, read: TileAccess, stores: Sequence[TileAccess], axis: int) -> bool:
        first, last = read.bounds(axis, self.grid)
        stored = (store.bounds(axis, self.grid) for store in stores)
        return all(self._holds(last < start) or self._holds(end < first) for start, end in stored)

    def _holds(self, condition: ir.Expr) -> bool:
        return bool(self.analyzer.can_prove(condition))
