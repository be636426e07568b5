"""Along which of a tile's axes its elements adjoin in a tensor, and how many one access may take.

    X[m, n * 256 + j], where X has rows of 1,000 bfloat16s:    along the columns, 8 at a time

What the program asserts of its sizes, as `N % 8 == 0`, counts. The launcher aligns the tensors.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod

from tvm import ir, tirx
from tvm_ffi import structural_equal

from ..ir import collect, constant, dtype_of, simplify, substitute, variables
from ..tile_ir import tensors
from ..tile_ir.copies import at_element, indices_of
from ..tile_ir.ops import Elementwise, Store, TileOp, shape, tile_ops
from ..tile_ir.scalars import is_scalar
from .blocked_layout import BlockedLayout, Place

VECTOR_BYTES = 16
_PLACE = tirx.Var("i", "int32"), tirx.Var("j", "int32")


def formulas(op: Elementwise | Store) -> tuple[Place, list[ir.Expr]]:
    """The variables of an element, and a step's value or else a store's mask and indices."""
    if isinstance(op, Elementwise):
        return (op.row, op.column), [op.value]
    mask = tirx.convert(True) if op.mask is None else at_element(op.mask, *_PLACE)
    return _PLACE, [mask, *indices_of(op, *_PLACE)]


@dataclass(frozen=True, eq=False)
class TensorRun:
    """The elements of a tensor that go with those of a tile."""

    element: ir.TensorLoad
    place: Place
    extents: tuple[int, int]
    store: Store | None = None

    @property
    def tensor(self) -> tirx.Buffer:
        return self.element.source

    @property
    def element_bytes(self) -> int:
        return int(self.tensor.dtype.bits) // 8

    @property
    def size_bytes(self) -> int:
        return prod(self.extents[axis] for axis in self.axes) * self.element_bytes

    @cached_property
    def axes(self) -> list[int]:
        """Those of the tile along which the element varies."""
        used = variables(self.element.indices)
        moving = (axis for axis in (0, 1) if self.store or self.place[axis] in used)
        return [axis for axis in moving if self.extents[axis] > 1]

    @cached_property
    def inner(self) -> int:
        """The tensor's contiguous axis, as far as we know."""
        steps = [getattr(step, "value", None) for step in tensors.strides(self.tensor)]
        return max((axis for axis, step in enumerate(steps) if step == 1), default=len(steps) - 1)

    @cached_property
    def along(self) -> int | None:
        """The tile's axis that walks it."""
        others = list(self.element.indices)
        index = others.pop(self.inner) if others else constant(0)
        for axis in reversed(self.axes):
            own = self.place[axis]
            if own in variables([index]) - variables(others):
                step = simplify(substitute(index, {own: own + 1}) - index)
                if isinstance(step, tirx.IntImm) and step.value == 1:
                    return axis
        return None

    @cached_property
    def starts(self) -> list[ir.Expr]:
        """The index and the offset at which each run starts. Empty if its elements are apart."""
        if self.along is None or getattr(tensors.strides(self.tensor)[self.inner], "value", 0) != 1:
            return []
        zeros = {
            x: constant(0)
            for a, x in enumerate(self.place)
            if a == self.along or a not in self.axes
        }
        indices = substitute(self.element, zeros).indices
        return [indices[self.inner], tensors.element_offset(self.tensor, indices)]


def runs_of(op: TileOp) -> Iterator[TensorRun]:
    """A store's own run comes last. A read that needs a `Let` around it is left out."""
    if not isinstance(op, Elementwise | Store):
        return
    place, values = formulas(op)
    bound = {let.var for let in collect(values, tirx.Let)}
    for read in collect(values, ir.TensorLoad, "post"):
        if read.source.scope() == "global" and bound.isdisjoint(variables(read)):
            yield TensorRun(read, place, shape(op.tile))
    if isinstance(op, Store):
        yield TensorRun(op.tensor[tuple(values[1:])], place, shape(op.tile), op)


class Alignment:
    """The powers of two, up to 16, that are sure to divide the integers of a function's `body`."""

    def __init__(self, body: tirx.Stmt) -> None:
        self.given = dict(_asserted(body))
        self._shifted: set[tirx.Buffer] = set()  # views that may start anywhere in a parameter
        for view in collect(body, tirx.DeclBuffer):
            owners = (x for x in variables(view.data) - self._shifted if tirx.is_buffer_var(x))
            if not any(structural_equal(view.data, owner.data) for owner in owners):
                self._shifted.add(view.buffer)
        self._values: dict[ir.Var, list[ir.Expr]] = defaultdict(list)
        for stmt in collect(body, (tirx.Bind, tirx.BufferStore)):
            if isinstance(stmt, tirx.Bind) or is_scalar(stmt.buffer):
                self._values[stmt.var if isinstance(stmt, tirx.Bind) else stmt.buffer].append(
                    stmt.value
                )

    def width(self, run: TensorRun) -> int:
        """The elements that one access may take."""
        is_single = run.store and run.store.reduce and not adds_vectors(run.store)
        if is_single or not run.starts or run.tensor in self._shifted:
            return 1
        return gcd(VECTOR_BYTES // run.element_bytes, *map(self.factor, run.starts))

    def width_in(self, run: TensorRun, layout: BlockedLayout) -> int:
        """Those that it takes, of a tile in that layout."""
        return gcd(self.width(run), layout.axes[run.along or 0].vector)

    def factor(self, value: ir.Expr, seen: frozenset[ir.Var] = frozenset()) -> int:
        def of(*parts: ir.Expr) -> list[int]:
            return [self.factor(part, seen) for part in parts]

        match value:
            case tirx.IntImm():
                return gcd(int(value.value), VECTOR_BYTES)
            case tirx.Cast() if "int" in dtype_of(value.value):
                return gcd(*of(value.value))
            case tirx.Add() | tirx.Sub() | tirx.Min() | tirx.Max() | tirx.FloorMod() | tirx.Mod():
                return gcd(*of(value.a, value.b))
            case tirx.Select():
                return gcd(*of(value.true_value, value.false_value))
            case tirx.Mul():
                a, b = of(value.a, value.b)
                return min(a * b, VECTOR_BYTES)
            case ir.Var() | ir.TensorLoad():
                name = value.source if isinstance(value, ir.TensorLoad) else value
                if name in seen:  # A scalar that steps from itself keeps what all its values share.
                    return VECTOR_BYTES
                assigned = (self.factor(x, seen | {name}) for x in self._values.get(name, ()))
                return self.given.get(name) or gcd(*assigned) or 1
        return 1


def wanted_multiples(func: tirx.PrimFunc) -> Mapping[ir.Var, int]:
    """What the symbolic sizes and the scalar parameters must be multiples of, for wide accesses."""
    alignment = Alignment(func.body)
    runs = [run for op in tile_ops(func.body) for run in runs_of(op)]
    known = dict(alignment.given)
    named = collect([func.params, [param.ty for param in func.params]], ir.Var)
    sizes = [x for x in dict.fromkeys(named) if not tirx.is_buffer_var(x) and "int" in dtype_of(x)]
    alignment.given |= dict.fromkeys(sizes, VECTOR_BYTES)
    best = list(map(alignment.width, runs))
    for size in sizes:
        alignment.given[size] = known.get(size, 1)
        while list(map(alignment.width, runs)) != best:
            alignment.given[size] *= 2
    return {x: n for x, n in alignment.given.items() if n > known.get(x, 1)}


def vector_tensors(func: tirx.PrimFunc) -> set[tirx.Buffer]:
    """Those of which an access may take several elements."""
    alignment = Alignment(func.body)
    runs = (run for op in tile_ops(func.body) for run in runs_of(op))
    return {run.tensor for run in runs if alignment.width(run) > 1}


def adds_vectors(store: Store) -> bool:
    """Whether `red` has a form for several elements."""
    return store.reduce == "add" and str(store.tensor.dtype) in ("float32", "float16", "bfloat16")


def _asserted(body: tirx.Stmt) -> Iterator[tuple[ir.Var, int]]:
    conditions = [check.condition for check in collect(body, tirx.AssertStmt)]
    while conditions:
        match conditions.pop():
            case tirx.And(a=a, b=b):
                conditions += a, b
            case tirx.EQ(
                a=tirx.FloorMod(a=ir.Var() as size, b=tirx.IntImm() as unit), b=tirx.IntImm(value=0)
            ):
                yield size, gcd(int(unit.value), VECTOR_BYTES)
