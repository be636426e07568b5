"""Writes a stream's passes, reductions, scans, dots and stores."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import product

from tvm import ir, tirx

from ...errors import Unsupported
from ...ir import constant, seq, serial, simplify
from ...problem.emit import size_of
from ...problem.graph.online import guarded_term, references, repaired
from ...problem.graph.passes import passes_of
from ...problem.graph.stages import Output, Scan, count_of, loads_in
from ...problem.graph.streams import Dot, Stream, is_matrix, walk_of
from ...problem.index import Index, Loop
from ...problem.value import (
    Element,
    Integer,
    Maximum,
    Reduction,
    Scalar,
    Sum,
    Value,
    conjunction,
    conjuncts,
)
from ...tile.dtypes import widened
from ...tile_ir import ops
from ...tile_ir.program import OWN_ELEMENTS, Program
from ...tile_ir.tensors import all_of, tile_count
from .masks import loads_as_matrix, needed_columns, with_tails_masked
from .places import Grid, Place, Scope, Tiles
from .runs import sum_runs
from .values import Held, Values

_NAMES = {combine: name for name, combine in ops.COMBINERS.items()}
_MOST_UNROLLED = 400  # operations, over all the terms of an element's own reduction


def stream_program(func: tirx.PrimFunc, stream: Stream, tiles: Tiles) -> tirx.PrimFunc:
    """The program, with the parameters and attributes of `func`."""
    grid = Grid(with_tails_masked(stream, tiles), tiles)
    _Writer(grid).write()
    loops = [tirx.For(x, 0, n, tirx.ForKind.PARALLEL, seq()) for x, n in grid.loops.items()]
    program = Program(func, list(grid.views.values()), loops, seq(grid.root.code)).to_func()
    written = {target.tensor for target in stream.targets}
    is_in_place = any(x.tensor in written for _, value in stream.outputs for x in loads_in(value))
    program = program.without_attr("s_tir")
    return program if is_in_place else program.with_attr(OWN_ELEMENTS, True)


def _start(total: Reduction) -> Value:
    """A narrow reduction runs in 32 bits, from a start that its own dtype can hold."""
    return total.identity(total.dtype).cast(widened(total.dtype))


def _without_implied(guard: Value) -> Value:
    """A masked term is NaN, and so equals nothing. Then `x == top` need not test the mask again."""
    parts = conjuncts(guard)
    for test in (x for x in parts if x.is_a(tirx.EQ) and isinstance(x.children[1], Reduction)):
        x, top = test.children
        assert isinstance(top, Reduction)
        mask, term = guarded_term(top)
        is_nan = math.isnan(top.identity(top.dtype).number or 0)
        if is_nan and term is x and set(implied := conjuncts(mask)) <= set(parts):
            rest = (y for y in parts if y is not test and y not in implied)
            return conjunction([top.term.apply(tirx.EQ, top), *rest])
    return guard


class _Writer:
    def __init__(self, grid: Grid) -> None:
        self.grid, self.stream, self.tiles, self.root = grid, grid.stream, grid.tiles, grid.root
        self.values = Values(grid, self._total)

    def write(self) -> None:
        if self.stream.is_in_runs:
            sum_runs(self.values, self.root)
        self._load_ahead([value for _, value in self.stream.outputs], self.root)
        for one in passes_of(self.stream, self.tiles.whole.__contains__):
            self.root.held |= zip(one.totals, self._pass(one.totals, self.root), strict=True)
        by_column: dict[Loop | None, list[Output]] = {}
        for output in self.stream.outputs:
            by_column.setdefault(self.stream.column_of(output[0]), []).append(output)
        at_once = [
            x for key, own in by_column.items() for x in own if not key or key in self.tiles.whole
        ]
        last = self._stores(at_once, self.root)  # Their values may read what the others overwrite.
        for column, outputs in by_column.items():
            if column and column not in self.tiles.whole:
                values = [value for _, value in outputs]
                self._steps(column, values, self.root, partial(self._store_all, outputs))
        self.root.code.append(last)

    def _steps(
        self,
        column: Loop,
        values: Sequence[Value],
        scope: Scope,
        body: Callable[[Scope], None],
        is_pass: bool = False,
    ) -> None:
        """Run `body` for each step along the column. A pass leaves out those that have no terms."""
        width, first, end = self.tiles.widths[column], *self._range(column, scope, is_pass)
        scans = list(dict.fromkeys(self._scans(values, column)))
        if len({scan.is_reverse for scan in scans}) > 1 or (
            is_pass and scans and scans[0].is_reverse and len(values) > 1
        ):
            raise Unsupported("its scans run both ways along one long axis")
        if is_pass and not scans:
            totals = [x for x in values if isinstance(x, Reduction)]
            firsts, ends = needed_columns(totals, Place(self.grid, scope, constant(0), constant(0)))
            first = reduce(tirx.max, (constant(tirx.max(x, 0) // width) for x in firsts), first)
            end = reduce(tirx.min, (tile_count(tirx.max(x, 0), width) for x in ends), end)
        for scan in scans:
            start = scan.kind.identity(scan.dtype).cast(widened(scan.dtype))
            scope.held[scan, "carry"] = self.values.new("carry", start, scope, None)

        def step(number: ir.Expr) -> list:
            number = end - 1 - number if scans and scans[0].is_reverse else first + number
            dtype = "int64" if column is self.grid.long_column else "int32"
            inner = Scope(scope, {column: constant(number, dtype) * width})
            self._load_ahead(values, inner, column)
            body(inner)
            return inner.code

        count = simplify(end - first)
        loop = serial(count.value if isinstance(count, tirx.IntImm) else count, step, "step")
        scope.code.append(loop)

    def _range(self, column: Loop, scope: Scope, is_pass: bool) -> tuple[ir.Expr, ir.Expr]:
        """The work item's first step along the column, and the one after its last."""
        width, stream = self.tiles.widths[column], self.stream
        steps = tile_count(size_of(column.extent), width)
        if scope is self.root and column is stream.divided and stream.part:
            part, count = scope.start(stream.part), tile_count(size_of(stream.span), width)
        elif column is self.tiles.spread and not is_pass:
            part, count = self.grid.block, constant(self.tiles.span // width)
        else:
            return constant(0), steps
        is_one = isinstance(count, tirx.IntImm) and count.value == 1
        return part * count, part + 1 if is_one else tirx.min(part * count + count, steps)

    def _within(self, values: Sequence[Value], column: Loop | None) -> Iterator[Value]:
        """The nodes of one step along the column, or else those that are in no loop."""

        def children(node: Value) -> Sequence[Value]:
            if not isinstance(node, Reduction):
                return node.children
            is_whole = node.over[0] in self.tiles.whole
            return node.children if (node in values and column) or (is_whole and not column) else ()

        for value in values:
            for node in value.nodes(children):
                own = self.stream.column_of(node)
                if own is column if column else own in self.tiles.whole:
                    yield node

    def _scans(self, values: Sequence[Value], column: Loop) -> Iterator[Scan]:
        return (node for node in self._within(values, column) if isinstance(node, Scan))

    def _load_ahead(
        self, values: Sequence[Value], scope: Scope, column: Loop | None = None
    ) -> None:
        """Start all of a block's loads before any of its arithmetic, so that they overlap."""
        for node in () if self.stream.dots else self._within(values, column):
            has_rows = not self.tiles.rows or not node.loops.isdisjoint(self.tiles.rows)
            if (
                isinstance(node, Element)
                and has_rows
                and node.loops <= {*self.stream.outer, *self.stream.columns}
            ):
                self.values.tile_of(node, scope)

    def _total(self, total: Value, scope: Scope) -> tirx.Buffer:
        if isinstance(total, Scan):
            return self._scan(total, scope)
        assert isinstance(total, Reduction)
        if total.over[0] not in self.tiles.widths:
            return self._by_elements(total, scope)
        if total.over[0] not in self.tiles.whole:
            return self._pass([total], scope)[0]
        if isinstance(total, Dot):
            result = self.values.allocated("sums", total.dtype, scope, total.column)
            self._dot(total, result, scope, scope, accumulate=False)
            return result
        reduced = self._of_tile(total, scope)
        if (start := total.identity(reduced.dtype)).number == -float("inf"):
            return self.values.new("top", reduced.apply(total.combine, start), scope, None)
        return self.values.tile_of(reduced, scope)

    def _of_tile(self, total: Reduction, scope: Scope) -> Value:
        """The reduction of one tile's terms."""
        (column,), nothing = total.over, total.identity(total.dtype)
        guard, term = guarded_term(total)
        is_place = term is Integer("int32", Index.of(column)) and not isinstance(total, Sum)
        if not (is_place and self.stream.dots):
            terms = self.values.along(total.term.cast(widened(total.dtype)), scope, column, "terms")
            return self._reduced(type(total), terms, scope, total.loops)
        # The first or last place that holds is found in floats, in half the instructions.
        start, width = constant(scope.start(column)), self.tiles.widths[column]
        is_last = isinstance(total, Maximum)
        edge = Scalar("int32", start - 1 if is_last else start + width)
        distance = term.apply(tirx.Sub, edge) if is_last else edge.apply(tirx.Sub, term)
        ranks = _without_implied(guard).cast("float32").apply(tirx.Mul, distance.cast("float32"))
        ranked = self.values.along(ranks, scope, column, "ranks")
        best = self._reduced(Maximum, ranked, scope, total.loops)
        place = edge.apply(tirx.Add if is_last else tirx.Sub, best.cast("int32"))
        return best.apply(tirx.GT, 0).choose(place, nothing)

    def _reduced(
        self, kind: type[Reduction], terms: tirx.Buffer, scope: Scope, loops: frozenset[Loop]
    ) -> Held:
        name = _NAMES[kind.combine]
        result = self.values.allocated(name, str(terms.dtype), scope, None)
        scope.code.append(ops.Reduce(result, terms, name, axis=1))
        return Held(str(terms.dtype), result, loops)

    def _pass(self, totals: Sequence[Reduction], scope: Scope) -> list[tirx.Buffer]:
        """In the blocked layout, a result that no other follows is reduced only after the loop."""
        column, values = totals[0].over[0], self.values
        followed = {
            x for n, total in enumerate(totals) for x in references(total, totals[:n]) or ()
        }
        running: dict[Reduction, Held] = {}
        for total in totals:
            is_late = not self.stream.dots and total not in followed
            own = total.column if isinstance(total, Dot) else column if is_late else None
            start = Value.constant(0, total.dtype) if isinstance(total, Dot) else _start(total)
            tile = values.new("running", start, scope, own)
            running[total] = Held(start.dtype, tile, total.loops.union(filter(None, [own])))

        def take(inner: Scope) -> None:
            inner.running = set(totals)
            end = Scalar("int32", constant(inner.start(column)))
            old: dict[Value, Value] = {}
            updates: dict[Reduction, Value] = {}
            for total, held in running.items():
                so_far = repaired(total, held, old, end, lambda x: self._held(x, inner))
                if isinstance(total, Dot):
                    updates[total] = so_far
                    continue
                term: Value = total.term.cast(held.dtype)
                if ops.shape(held.tile)[1] == 1:
                    term = self._of_tile(total, inner)
                updates[total] = so_far.apply(total.combine, term)
                if total in followed:
                    inner.held[total] = values.new("latest", updates[total], inner, None)
                    old[total], updates[total] = (
                        held.cast(total.dtype),
                        Held(held.dtype, inner.held[total], held.loops),
                    )
            for total in sorted(totals, key=lambda x: isinstance(x, Dot)):
                held = running[total]
                if isinstance(total, Dot):
                    self._dot(
                        total,
                        held.tile,
                        scope,
                        inner,
                        True,
                        updates[total] if updates[total] is not held else None,
                    )
                else:
                    values.assign(held.tile, updates[total], inner)

        self._steps(column, totals, scope, take, is_pass=True)
        is_done = {x: isinstance(x, Dot) or ops.shape(y.tile)[1] == 1 for x, y in running.items()}
        return [
            y.tile if is_done[x] else self._reduced(type(x), y.tile, scope, x.loops).tile
            for x, y in running.items()
        ]

    def _held(self, value: Value, scope: Scope) -> Held:
        if value not in scope.held:
            scope.held[value] = self.values.new("repair", value, scope, None)
        return Held(value.dtype, scope.held[value], value.loops)

    def _by_elements(self, total: Reduction, scope: Scope) -> tirx.Buffer:
        """Each element takes its own terms in turn. The innermost loops are unrolled."""
        dtype, column = widened(total.dtype), self.stream.column_of(total)
        tile = self.values.new("running", _start(total), scope, column)
        update = Held(dtype, tile, total.loops).apply(total.combine, total.term.cast(dtype))

        def nest(loops: Sequence[Loop], outer: Scope) -> list:
            is_static = all(loop.extent.constant is not None for loop in loops)
            if not loops or (
                is_static and count_of(loops) * len(total.term.nodes()) <= _MOST_UNROLLED
            ):
                places = product(*(range(count_of([loop])) for loop in loops))
                steps = [
                    Scope(outer, dict(zip(loops, map(constant, x), strict=True))) for x in places
                ]
                for step in steps:
                    self.values.assign(tile, update, step)
                return [step.code for step in steps]

            def iteration(position: ir.Expr) -> list:
                inner = Scope(outer, {loops[0]: position})
                code = nest(loops[1:], inner)
                return [inner.code, code]

            return [serial(size_of(loops[0].extent), iteration, "tap")]

        code = nest(total.over, scope)
        scope.code.append(code)
        return tile

    def _scan(self, scan: Scan, scope: Scope) -> tirx.Buffer:
        dtype, values = widened(scan.dtype), self.values
        terms = values.along(scan.term.cast(dtype), scope, scan.along, "terms")
        result = values.allocated("scanned", dtype, scope, scan.along)
        pair = (ops.Term(right, 0, dtype).call() for right in (False, True))
        combiner = ops.Combiner((scan.kind.combine(*pair),))
        scope.code.append(ops.Scan((result,), (terms,), combiner, 1, scan.is_reverse))
        if scan.along in self.tiles.whole:
            return result
        assert scope.parent
        carry, last = (
            scope.parent.held[scan, "carry"],
            0 if scan.is_reverse else ops.shape(result)[1] - 1,
        )
        both = Held(dtype, carry, frozenset()).apply(
            scan.kind.combine, Held(dtype, result, scan.loops)
        )
        joined = values.new("scanned", both, scope, scan.along)
        scope.code.append(ops.elementwise(carry, lambda i, _: joined[i, last]))
        return joined

    def _dot(
        self,
        dot: Dot,
        result: tirx.Buffer,
        outer: Scope,
        scope: Scope,
        accumulate: bool,
        before: Value | None = None,
    ) -> None:
        """`outer` has the place of its column, which may be the same loop as its depth."""
        (k,), values, rows = dot.over, self.values, self.tiles.rows
        if loads_as_matrix(dot, self.tiles):
            assert isinstance(dot.a, Element)
            home, corner = scope.home_of(dot.a), (self.grid.first_row, scope.start(k))
            size = self.tiles.height, self.tiles.widths[k]
            if (dot.a, "matrix") not in home.held:
                home.held[dot.a, "matrix"] = self._load(dot.a, rows[0], k, corner, size, home)
            parts, turn_a = [home.held[dot.a, "matrix"]], self.grid.matrix(dot.a, rows[0], k)[2]
        else:
            parts, turn_a = [values.along(x, scope, k, "lhs") for x in self._parts(dot)], False
        corner, size = (
            (scope.start(k), outer.start(dot.column)),
            (self.tiles.widths[k], self.tiles.widths[dot.column]),
        )
        b = self._load(dot.b, k, dot.across, corner, size, scope)
        if before:
            values.assign(result, before, scope)
        for number, a in enumerate(parts):
            turn_b = self.grid.matrix(dot.b, k, dot.across)[2]
            scope.code.append(ops.Dot(result, a, b, accumulate or number > 0, turn_a, turn_b))

    def _parts(self, dot: Dot) -> Iterator[Value]:
        """Values of `b`'s dtype whose sum is `a`, to far below the rounding of the outputs."""
        rest = dot.a
        self.values.uses[rest] += rest.dtype != dot.b.dtype
        for _ in range(1 if rest.dtype == dot.b.dtype else 2 if self.values.is_narrow else 3):
            yield (part := rest.cast(dot.b.dtype))
            rest = rest.apply(tirx.Sub, part.cast(rest.dtype))

    def _load(
        self,
        load: Element,
        rows: Loop,
        columns: Loop,
        corner: tuple[ir.Expr, ir.Expr],
        size: tuple[int, int],
        scope: Scope,
    ) -> tirx.Buffer:
        """The tile as it lies in its tensor."""
        tensor, batch, is_turned = self.grid.matrix(load, rows, columns)
        place, order = Place(self.grid, scope, constant(0), constant(0)), -1 if is_turned else 1
        tile = ops.new_tile(f"{tensor.name}_tile", size[is_turned], size[not is_turned], load.dtype)
        origin = *(constant(place.index(axis)) for axis in batch), *corner[::order]
        scope.code += [tirx.AllocBuffer(tile), ops.Load(tile, tensor, origin)]
        return tile

    def _store_all(self, outputs: Sequence[Output], scope: Scope) -> None:
        scope.code.append(self._stores(outputs, scope))

    def _stores(self, outputs: Sequence[Output], scope: Scope) -> list[ops.Store]:
        """Compute all the values, since one may read what another overwrites."""
        return [self._store(target, value, scope) for target, value in outputs]

    def _store(self, target: Element, value: Value, scope: Scope) -> ops.Store:
        column, rows = self.stream.column_of(target), self.tiles.rows
        is_matrix_of_dots = (
            self.stream.dots and column and len(rows) == 1 and is_matrix(target, rows[0], column)
        )
        if (
            is_matrix_of_dots
            and value.is_a(tirx.Cast)
            and value.children[0].dtype == "float32"
            and value.bits == 16
            and "float" in value.dtype
        ):
            value = value.children[0]  # The store rounds it, two values at a time.
        tile = self.values.along(value, scope, column, f"{target.tensor.buffer.name}_tile")
        place = Place(self.grid, scope, ops.Row().call(), ops.Column().call())
        if is_matrix_of_dots and column:
            tensor, batch, is_turned = self.grid.matrix(target, rows[0], column)
            corner = self.grid.first_row, scope.start(column)
            origin = *(constant(place.index(x)) for x in batch), *corner[:: -1 if is_turned else 1]
            return ops.Store(tile, tensor, origin, transpose=is_turned)
        walk, element = walk_of(target), self.grid.element(target, place)
        edges = [x for x in (*rows[:1], column) if x and not (walk and Index.of(x) in walk[1])]
        mask = [place.is_inside(loop) for loop in edges]
        mask += [] if rows or self.tiles.height == 1 else [place.row < 1]
        mask += [self.grid.block == 0] if self.tiles.spread not in (None, column) else []
        if (
            self.stream.part
            and self.stream.part not in target.loops
            and column is not self.stream.divided
        ):
            mask.append(scope.start(self.stream.part) == 0)
        origin = (constant(0),) * len(element.indices)
        return ops.Store(
            tile, element.source, origin, mask=all_of(mask), indices=tuple(element.indices)
        )
