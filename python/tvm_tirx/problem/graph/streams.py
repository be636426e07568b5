"""The stages of one kernel as a `Stream`: rows that are independent, and passes along columns.

    for row in parallel(m):
        top = max over column of X[row, column]                      a softmax, whose two reductions
        total = sum over column of exp(X[row, column] - top)         and output share one column
        for column: Y[row, column] = exp(X[row, column] - top) / total

A value has at most one column, and equal lengths have the same one, so that passes share loads.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice, permutations

from tvm import tirx

from ...arithmetic.number_formats import HALVES
from ...errors import Unsupported
from ..index import ZERO, Division, Index, Loop
from ..space import MAX_ALIGNMENTS, contiguous_pair, fusion, strides_of
from ..tensor import SymbolicTensor, magnitude
from ..value import Element, Gather, Integer, Reduction, Sum, Value
from .online import are_weights
from .operands import factors_of, sides_of, unwidened
from .stages import Graph, Output, Scan, Stage, count_of, digits_of, extent_of, loads_in

MOST_POSITIONS = 2**31 - 2**20  # of one loop, so that a tile's overhang still fits an int32
_LEAST_COLUMNS = 16  # of a loop that is split to spare a division


@dataclass(frozen=True, eq=False)
class Dot(Sum):
    """The sum of `a * b`. All rows share the matrix `b`, which has `across` for `column`."""

    across: Loop
    column: Loop

    @property
    def a(self) -> Value:
        return unwidened(self.term.children[0])

    @property
    def b(self) -> Element:
        b = unwidened(self.term.children[1])
        assert isinstance(b, Element)
        return b

    def with_children(self, children: tuple[Value, ...]) -> Value:
        return Dot(self.dtype, self.over, children[0], self.across, self.column)

    @cached_property
    def loops(self) -> frozenset[Loop]:
        return self.term.loops - {*self.over, self.across} | {self.column}


@dataclass(frozen=True, eq=False)
class Stream:
    """`outputs` at each point of the `outer` loops, and of their own columns.

    A reduction over a column is one of a whole row. Any other is a loop of one element's own.

    Attributes:
        is_narrow: Whether all that the function gives are floats of at most 16 bits.
        part: Set where the work items also divide a column. It is then one of the outer loops.
        divided: That column. Its reductions and scans, and the outputs along it, are one part's.
        step: The width of its tiles, of which each part has as many.
        is_in_runs: Each thread takes a row, whose outputs are a run of neighbours that share loads.
    """

    outer: tuple[Loop, ...]
    columns: tuple[Loop, ...]
    outputs: tuple[Output, ...]
    is_narrow: bool
    part: Loop | None = None
    divided: Loop | None = None
    step: int = 0
    is_in_runs: bool = False

    @property
    def span(self) -> Index:
        """The length of a part."""
        assert self.part and self.divided
        unit = self.part.extent * self.step
        return (self.divided.extent + unit - 1) // unit * self.step

    @cached_property
    def nodes(self) -> list[Value]:
        return list(dict.fromkeys(x for _, value in self.outputs for x in value.nodes()))

    @cached_property
    def loads(self) -> list[Element]:
        return [node for node in self.nodes if isinstance(node, Element)]

    @cached_property
    def dots(self) -> list[Dot]:
        return [node for node in self.nodes if isinstance(node, Dot)]

    @property
    def targets(self) -> list[Element]:
        return [target for target, _ in self.outputs]

    def column_of(self, value: Value) -> Loop | None:
        return next((column for column in self.columns if column in value.loops), None)

    @cached_property
    def bound(self) -> set[Loop]:
        """The columns that something runs along, other than an output."""
        reduced = {x.over[0] for x in self.nodes if isinstance(x, Reduction)}
        scanned = {x.along for x in self.nodes if isinstance(x, Scan)}
        return (reduced | scanned) & set(self.columns)

    @property
    def free_column(self) -> Loop | None:
        """That of all the outputs, if nothing else runs along it."""
        column, *others = set(map(self.column_of, self.targets))
        return None if others or self.dots or self.part or column in self.bound else column

    @property
    def is_elementwise(self) -> bool:
        return self.columns == (self.free_column,)

    def substituted(self, values: Mapping[Loop, Index], new: Sequence[Loop] = ()) -> Stream:
        """The `new` outer loops take the place of the first that is given a value."""
        first = next(iter(values))
        outer = (x for old in self.outer for x in (new if old is first else [old]))
        outputs = tuple((x.substitute(values), y.substitute(values)) for x, y in self.outputs)
        return replace(self, outer=tuple(x for x in outer if x not in values), outputs=outputs)

    def trimmed(self) -> Stream:
        """Without the columns that nothing uses."""
        used = self.bound.union(*(x.loops for x in self.targets), (x.column for x in self.dots))
        return replace(self, columns=tuple(x for x in dict.fromkeys(self.columns) if x in used))

    def with_outputs(self, outputs: Iterable[Output]) -> Stream:
        return replace(self, outputs=tuple(outputs))


def as_streams(graph: Graph, members: Set[Stage], outputs: Sequence[Output]) -> Iterator[Stream]:
    """The ways to run them: with whole rows for all reductions, for all but dots, or for none."""
    former = _Former(graph, members)
    roots = [former.split(target, former.with_maps(value)) for target, value in outputs]
    first = max(roots, key=lambda x: (bool(former.rows(x[1], True)), count_of(x[0].loops)))
    loops = _in_order(first[0])
    choices = [former.rows(first[1], has_dots) for has_dots in (False, True)]
    for outer in dict.fromkeys([*(x for x in choices if x is not None), frozenset(loops[:-1])]):
        try:
            yield former.stream([x for x in loops if x in outer], first, roots)
        except Unsupported:
            continue


@dataclass(eq=False)
class _Former:
    graph: Graph
    members: Set[Stage]
    columns: dict[Loop, None] = field(default_factory=dict)

    def with_maps(self, value: Value) -> Value:
        def rule(node: Value) -> Value:
            if (stage := self._member(node)) and stage.is_map and isinstance(node, Element):
                return self.with_maps(stage.at(node.indices))
            return node

        return value.rewrite(rule)

    def split(self, target: Element, value: Value) -> Output:
        """With loops of its own, split where a load divides one, as a group's statistics do."""
        own = {x: Index.of(Loop(x.name, x.extent)) for x in _in_order(target)}
        target, value = target.substitute(own), value.substitute(own)
        while True:
            cuts = (
                even_cut(load, target.loops, 1 if self._member(load) else _LEAST_COLUMNS)
                for load in value.find(Element)
            )
            if not (cut := next(filter(None, cuts), None)):
                return target, value
            target, value = target.substitute(cut), value.substitute(cut)

    def rows(self, value: Value, has_dots: bool) -> frozenset[Loop] | None:
        """The loops that the reductions and scans leave, or None if there are none."""
        found = []
        for load in value.find(Element):
            if (stage := self._member(load)) and not (has_dots and sides_of(stage.value)):
                along = getattr(stage.value, "along", None)
                found += [
                    x.loops
                    for axis, x in zip(stage.axes, load.indices, strict=True)
                    if axis is not along
                ]
                found.append(frozenset())
        return frozenset().union(*found) if found else None

    def stream(self, outer: list[Loop], first: Output, roots: list[Output]) -> Stream:
        self.columns = {}
        outputs = [self._placed(first, outer, outer)]
        for root in (root for root in roots if root is not first):
            known = {x for _, value in outputs for x in value.nodes()}
            options = [self._placed(root, way, outer) for way in _pairings(root[0], outer)]
            if not options:
                raise Unsupported("the outputs have no rows in common")
            outputs.append(min(options, key=lambda x: len(set(x[1].nodes()) - known)))
        is_narrow = all(x.bits <= 16 and "float" in x.dtype for x, _ in self.graph.outputs)
        stream = Stream(tuple(outer), tuple(self.columns), tuple(outputs), is_narrow).trimmed()
        stream = _fused(_by_shared_operands(stream))
        _check_in_place(stream)
        return stream

    def _placed(self, root: Output, own: Sequence[Loop], outer: list[Loop]) -> Output:
        """The output, with its `own` loops as the outer ones and its others as one column."""
        inner = [loop for loop in _in_order(root[0]) if loop not in own]
        place = dict(zip(own, map(Index.of, outer), strict=True))
        place |= zip(inner, self._along(inner)[1], strict=True) if inner else ()
        return root[0].substitute(place), self._inlined(root[1].substitute(place), set(outer), 0)

    def _along(self, loops: Sequence[Loop], name: str = "column") -> tuple[Loop, list[Index]]:
        """The column that the loops are the digits of, and those."""
        extent = extent_of(loops)
        if (len(loops) > 1 and not all(x.extent.is_nonnegative for x in loops)) or (
            len(loops) > 1 and (extent.constant or 0) > MOST_POSITIONS
        ):
            raise Unsupported("the loops do not make one column")
        column = self.graph.table.loop(name, extent)
        self.columns[column] = None
        return column, digits_of(column, loops)

    def _inlined(self, value: Value, outer: set[Loop], depth: int) -> Value:
        def rule(node: Value) -> Value:
            if (stage := self._member(node)) and isinstance(node, Element):
                return self._defined(stage, node, outer, depth)
            return node

        return value.rewrite(rule)

    def _defined(self, stage: Stage, load: Element, outer: set[Loop], depth: int) -> Value:
        total, inner = stage.value, load.loops - outer
        if isinstance(total, Scan):
            at = stage.axes.index(total.along)
            column, (position,) = self._along([total.along])
            others = (x.loops for n, x in enumerate(load.indices) if n != at)
            if load.indices[at].lightest() != position or not outer.issuperset(
                frozenset().union(*others)
            ):
                raise Unsupported(f"{stage} is not read along its own axis")
            term = self._inlined(stage.at(load.indices), outer, depth)
            return Scan(total.dtype, total.kind, column, total.is_reverse, term)
        if not isinstance(total, Reduction):
            return self._inlined(stage.at(load.indices), outer, depth)
        if inner and (dot := self._dot(stage, load, outer, depth)):
            return dot
        if inner:
            over = self.graph.table.axes((x.extent for x in total.over), f"tap{depth}_")
            term = stage.at(load.indices, list(map(Index.of, over)))
            return type(total)(total.dtype, over, self._inlined(term, outer, depth + 1))
        column, digits = self._column_of(total)
        term = self._inlined(stage.at(load.indices, digits), outer, depth)
        return type(total)(total.dtype, (column,), term)

    def _column_of(self, total: Reduction) -> tuple[Loop, list[Index]]:
        """Its loops as one, in the order in which a tensor lies, and each in terms of that."""
        walks = strides_of(x.address for x in total.find(Element))
        walk = next((x for x in walks if x.keys() >= set(total.over)), None)
        loops = (
            sorted(total.over, key=lambda x: magnitude(walk[x]), reverse=True)
            if walk
            else total.over
        )
        column, digits = self._along(loops)
        return column, [digits[loops.index(loop)] for loop in total.over]

    def _dot(self, stage: Stage, load: Element, outer: set[Loop], depth: int) -> Dot | None:
        total, (column, *others) = stage.value, load.loops - outer
        if others or column not in self.columns or not isinstance(total, Sum):
            return None
        if len(factors_of(total.term)) != 2 or not total.term.is_a(tirx.Mul) or len(total.over) > 1:
            return None
        across = self.graph.table.loop("across", column.extent)
        k, digits = self._column_of(total)
        term = stage.at(load.substitute({column: Index.of(across)}).indices, digits)
        a, b = sorted(factors_of(term), key=lambda factor: across in factor.loops)
        if across in a.loops or k not in a.loops or self._member(b) or not is_matrix(b, k, across):
            return None
        a = self._inlined(a, outer, depth)
        term = a.cast(total.dtype).apply(tirx.Mul, b.cast(total.dtype))
        dot = Dot(total.dtype, (k,), term, across, column)
        is_alike = a.dtype == b.dtype and b.dtype in HALVES
        return dot if is_alike or are_weights(a, b.dtype) else None

    def _member(self, node: Value) -> Stage | None:
        if not isinstance(node, Element | Gather) or node.tensor not in self.members:
            return None
        if isinstance(node, Gather):
            raise Unsupported(f"{node.tensor} is gathered from, so it must be stored")
        assert isinstance(node.tensor, Stage)
        return node.tensor


def walk_of(load: Element) -> tuple[Index, dict[Index, Index]] | None:
    """An offset, and a stride for each loop or quotient, if it is sure to stay in bounds."""
    if not load.tensor.contains(load.indices) or load.bit_pairs:
        return None
    if form := load.address.affine():
        return form[0], {Index.of(loop): stride for loop, stride in form[1].items()}
    offset, strides = ZERO, dict[Index, Index]()
    for atoms, scale in load.address.lightest().terms.items():
        moving = [atom for atom in atoms if Index.of(atom).loops]
        rest = Index([(tuple(atom for atom in atoms if atom not in moving), scale)])
        if len(moving) > 1 or not all(Index.of(x).is_nonnegative for x in moving):
            return None
        if moving:
            strides[Index.of(moving[0])] = strides.get(Index.of(moving[0]), ZERO) + rest
        else:
            offset += rest
    return (offset, strides) if _is_inside(load.tensor, offset, strides) else None


def _is_inside(tensor: SymbolicTensor, offset: Index, strides: Mapping[Index, Index]) -> bool:
    """Whether all of the box is. A tile's overhang reaches corners that no loop's position does."""
    lasts = {axis: last for axis in strides if (last := axis.bound(upper=True)) is not None}
    address = sum((strides[x] * Loop("axis", last + 1) for x, last in lasts.items()), offset)
    end = tensor.address(tuple(size - 1 for size in tensor.shape)) + 1
    return len(lasts) == len(strides) and (address - tensor.offset).is_below(end - tensor.offset)


def is_matrix(load: Value, rows: Loop, columns: Loop) -> bool:
    if not isinstance(load, Element) or not (walk := walk_of(load)):
        return False
    moving = [x for x in walk[1] if not x.loops.isdisjoint((rows, columns))]
    return set(moving) == {Index.of(rows), Index.of(columns)}


def _in_order(target: Element) -> list[Loop]:
    """Its loops, the one along which it is contiguous last."""
    strides = strides_of([target.address])[0]
    return sorted(target.loops, key=lambda x: (magnitude(strides[x]), -x.rank), reverse=True)


def _pairings(target: Element, outer: Sequence[Loop]) -> Iterator[tuple[Loop, ...]]:
    ways = permutations(_in_order(target), len(outer))
    fitting = (
        way for way in ways if all(a.extent == b.extent for a, b in zip(way, outer, strict=True))
    )
    return islice(fitting, MAX_ALIGNMENTS)


def even_cut(load: Element, loops: Set[Loop], least: int) -> dict[Loop, Index] | None:
    """A loop that the load divides evenly, as two."""
    indices = load.indices if least == 1 else [load.address.without_remainders()]
    for atom in (x for index in indices for x in index.atoms if isinstance(x, Division)):
        for loop in (loop for loop in loops if atom.dividend == Index.of(loop)):
            count, rest = divmod(loop.extent, atom.divisor)
            if rest == 0 and count != 1 and (atom.divisor.constant or least) >= max(least, 2):
                return {loop: atom.divisor * Loop(loop.name, count) + Loop(loop.name, atom.divisor)}
    return None


def _by_shared_operands(stream: Stream) -> Stream:
    """With the loops split of which a run shares a dot's `b`, as heads may share their keys."""
    for dot in stream.dots:
        if cut := even_cut(dot.b, set(stream.outer), 1):
            pair = sorted(next(iter(cut.values())).loops, key=lambda loop: loop.rank)
            return _by_shared_operands(stream.substituted(cut, pair))
    return stream


def _fused(stream: Stream) -> Stream:
    """With as few outer loops as keep each access strided. A free column may take some too."""
    accesses = [*stream.targets, *stream.loads]
    indices = [x.address for x in accesses] + [
        x.index for x in stream.nodes if isinstance(x, Integer)
    ]
    indices += [index for x in accesses if not x.tensor.contains(x.indices) for index in x.indices]
    fixed = frozenset().union(*(index.loops for index in indices if not index.affine()))
    loops = [x for x in (*stream.outer, stream.free_column) if x and x not in fixed]
    while pair := contiguous_pair(loops, strides_of(indices)):
        if pair[0] in stream.columns or (extent_of(pair).constant or 0) > MOST_POSITIONS:
            loops.remove(pair[0])
            continue
        loop, values = fusion(*pair)
        if pair[1] in stream.columns:
            columns = tuple(loop if x is pair[1] else x for x in stream.columns)
            return _fused(replace(stream.substituted(values), columns=columns))
        return _fused(stream.substituted(values, [loop]))
    return stream


def _check_in_place(stream: Stream) -> None:
    """Check that a work item overwrites only what it alone reads, and has read by then."""
    written = {target.tensor for target in stream.targets}
    reads = [x for _, value in stream.outputs for x in loads_in(value) if x.tensor in written]
    if reads and not all(is_own_element(stream, load, stream.targets) for load in reads):
        raise Unsupported(f"{reads[0].tensor} is read at another element than is being written")


def is_own_element(stream: Stream, load: Value, targets: Sequence[Element]) -> bool:
    """Whether the load reads just what one of the targets then stores, if they lie alike."""
    if not isinstance(load, Element) or any(load in dot.nodes() for dot in stream.dots):
        return False
    columns = {stream.column_of(target) for target in stream.targets} - {None}
    alike = (x for x in targets if len(x.indices) == len(load.indices))
    return len(columns) < 2 and any(
        (x.tensor.address(load.indices) - x.address).without_remainders() == 0 for x in alike
    )
