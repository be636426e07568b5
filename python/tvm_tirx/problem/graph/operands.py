"""Makes stages of the values at which a graph may be worth cutting, wherever the source had them.

Those are a contraction's computed operands, its results once they are rounded, and the partial
results of a reduction over axes that lie apart. Whether each is stored is for the cut to decide.
"""

from collections.abc import Callable, Iterator, Sequence, Set
from functools import reduce
from typing import NamedTuple

from tvm import tirx

from ..index import Loop
from ..space import contiguous_pair, strides_of
from ..tensor import magnitude, overlaps
from ..value import WIDE_FLOATS, Element, Integer, Maximum, Minimum, Reduction, Sum, Value
from .online import DECAY, are_weights
from .stages import Graph, Output, Stage, count_of, extent_of, stages_behind, stages_in

_LEAST_SIDE = 8  # rows that share an operand, for it to be worth a tensor
_LARGE_SIDE = 64  # of a product whose operands are worth a layout of their own
_MOST_EXPANSION_BYTES = 1 << 30  # of an operand that is larger than what it is made of
_LEAST_RUN = 64  # neighbouring terms that are reduced by themselves


class Sides(NamedTuple):
    """The factors of a contraction's term. Those of `b` run along an axis that none of `a` does."""

    a: list[Value]
    b: list[Value]


def factors_of(term: Value) -> list[Value]:
    """Its multiplications are taken apart, and its widening casts left out."""
    if term.is_a(tirx.Mul):
        parts = [factors_of(x) for x in term.children]
        return parts[0] + parts[1]
    return [unwidened(term)]


def unwidened(value: Value) -> Value:
    while value.is_a(tirx.Cast) and value.children[0].bits < value.bits:
        if ("float" in value.dtype) != ("float" in value.children[0].dtype):
            break
        value = value.children[0]
    return value


def sides_of(total: Value) -> Sides | None:
    """None unless it is a sum of products, of which many share each value of one side."""
    if not isinstance(total, Sum):
        return None
    factors = factors_of(total.term)
    varying = [x for x in factors if x.loops.issuperset(total.over)]
    if len(varying) < 2:
        return None
    seed = max(varying, key=lambda x: (not _has_decay(x), count_of(x.loops)))
    a = [x for x in factors if not x.loops <= seed.loops] or [
        x for x in factors if x.loops < seed.loops
    ]
    own = seed.loops.difference(*(x.loops for x in a))
    a += [x for x in factors if x not in a and x.loops.isdisjoint(own)]
    b = [x for x in factors if x not in a]
    is_shared = count_of(own) >= _LEAST_SIDE and any(x in varying for x in a)
    return Sides(a, b) if is_shared else None


def is_large_product(total: Value) -> bool:
    if not (isinstance(total, Sum) and len(total.over) == 1 and (sides := sides_of(total))):
        return False
    a, b = (frozenset().union(*(x.loops for x in side)) for side in sides)
    return min(map(count_of, (a - b, b - a, total.over))) >= _LARGE_SIDE


def is_summed_by_threads(total: Value) -> bool:
    """Whether a sum of products has types that no tensor core takes."""
    is_narrow = all(factor.bits <= 8 for factor in factors_of(total.children[0]))
    return total.dtype != "float32" and not (total.dtype == "int32" and is_narrow)


def with_operands(graph: Graph, is_product: Callable[[Stage], bool], settled: Set[Stage]) -> Graph:
    """`is_product` tells whether the tensor cores take a stage as it is. The `settled` stay."""

    def rule(stage: Stage) -> Value | None:
        total, name = stage.value, stage.buffer.name
        if stage in settled:
            return None
        order = [*stage.axes, *getattr(total, "over", ())]
        value = _with_compared(graph, _with_results(graph, total, order), order)
        if isinstance(value, Reduction) and not sides_of(value):
            value = _in_two_steps(graph, name, value, order)
        if is_large_product(value) and is_summed_by_threads(value):
            value = _with_operands_along(graph, value, order, stage.axes[-1])
            return graph.table.define(name, value, stage.axes).element
        stages = (graph.table.define(name, x, stage.axes) for x in _spellings(graph, value, order))
        first, *others = dict.fromkeys(stages)
        if not others or is_product(first):
            return first.element
        fused = others[-1] if _has_decay(others[-1].value, deep=True) else first
        return next(filter(is_product, others), fused).element

    def edit(output: Output) -> Value:
        target, value = output
        order = sorted(target.loops, key=lambda loop: loop.rank)
        return value.with_children(tuple(_with_compared(graph, x, order) for x in value.children))

    return graph.rewritten(rule, edit)


def _has_decay(value: Value, deep: bool = False) -> bool:
    maps = [x.value for x in stages_in(value) if x.is_map and deep]
    return any(node.is_a(DECAY) for part in (value, *maps) for node in part.nodes())


def _spellings(graph: Graph, total: Value, order: Sequence[Loop]) -> Iterator[Value]:
    """The value, and then as a contraction with ever more of its operands in stages."""
    yield total
    if not (sides := sides_of(total)):
        return
    assert isinstance(total, Sum)

    def stored(value: Value) -> Value:
        return graph.table.read("operand", value, order) if fits(value) else value

    def product(factors: Sequence[Value]) -> Value:
        return reduce(lambda x, y: x.apply(tirx.Mul, y), (x.cast(total.dtype) for x in factors))

    def spelled(*factors: Value) -> Value:
        return Sum(total.dtype, total.over, product(factors))

    def is_narrow(x: Value) -> bool:
        return x.bits < 32 and not isinstance(x, Element)

    for which in (sides.a, sides.b, sides.a + sides.b):
        if any(map(is_narrow, which)):
            yield spelled(
                *(stored(x) if x in which and is_narrow(x) else x for x in sides.a + sides.b)
            )
    a, b = (side[0] if len(side) == 1 else product(side) for side in sides)
    if a.dtype != b.dtype and not are_weights(a, b.dtype):
        a, b = a.cast(total.dtype), b.cast(total.dtype)
    plain_a, plain_b = (x if isinstance(x, Element) else stored(x) for x in (a, b))
    if not _has_decay(a):
        yield from (
            spelled(plain_a, plain_b),
            spelled(stored(a), plain_b),
            spelled(plain_a, stored(b)),
        )
        yield spelled(stored(a), stored(b))
    else:
        yield spelled(plain_a, plain_b)


def _with_operands_along(graph: Graph, total: Value, order: Sequence[Loop], column: Loop) -> Value:
    """The product, with each operand that has the `column` stored so that it runs along that.

    Neighbouring threads then read neighbouring elements.
    """

    def is_along(x: Value) -> bool:
        return isinstance(x, Element) and strides_of([x.address])[0].get(column) == 1

    turned = [*(x for x in order if x is not column), column]
    factors = (x for x in factors_of(total.children[0]) if column in x.loops and len(x.loops) > 1)
    moved = (x for x in factors if not is_along(x) and fits(x))
    return total.replaced({x: graph.table.read("operand", x, turned) for x in moved})


def fits(operand: Value) -> bool:
    """Whether a tensor of it repeats no element, as windows do, or else is small."""
    walks = strides_of(index for load in operand.find(Element) for index in load.indices)
    size = extent_of(operand.loops).constant
    is_small = size is not None and size * operand.bits // 8 <= _MOST_EXPANSION_BYTES
    return is_small or not any(map(overlaps, walks))


def _with_results(graph: Graph, root: Value, order: Sequence[Loop]) -> Value:
    """A stage for each value that is rounded straight from contractions, as by an epilogue."""

    def rule(node: Value) -> Value:
        if node is root or not (node.is_a(tirx.Cast) and node.bits < node.children[0].bits):
            return node
        loads = [x for x in node.find(Element) if isinstance(x.tensor, Stage)]
        if loads and all(x.loops == node.loops and _is_contraction(x.tensor) for x in loads):
            return graph.table.read("rounded", node, order)
        return node

    return root.rewrite(rule)


def _is_contraction(stage: object) -> bool:
    return isinstance(stage, Stage) and sides_of(stage.value) is not None


def _with_compared(graph: Graph, root: Value, order: Sequence[Loop]) -> Value:
    """A stage for a sum that a maximum takes, or that is tested for equality.

    Two kernels that each computed it might fuse different multiplies, and then find no maximum.
    """
    tests = [x for x in root.nodes() if x.is_a(tirx.EQ) and any(map(stages_in, x.children))]
    compared = [side for test in tests for side in test.children]
    if type(root) in (Maximum, Minimum):
        term = root.children[0]
        compared.append(term.children[1] if term.is_choice() else term)
    compared += [
        x.children[0] for x in root.nodes() if x.is_a("tirx.isnan") and isinstance(root, Reduction)
    ]
    sums = [x for x in compared if _may_fuse(x) and len(x.loops) == len(order)]
    return root.replaced({x: graph.table.read("score", x, order) for x in sums})


def _may_fuse(value: Value) -> bool:
    sums = (x for x in value.nodes() if x.is_a(tirx.Add, tirx.Sub) and "float" in x.dtype)
    return any(term.is_a(tirx.Mul) for total in sums for term in total.children)


def _in_two_steps(graph: Graph, name: str, total: Reduction, order: Sequence[Loop]) -> Value:
    """Reduce each run of neighbours first, if the loops do not make one run."""
    loads = [x for x in total.find(Element) if x.loops.issuperset(total.over)]
    walks = strides_of(load.address for load in loads)
    if len(total.over) < 2 or not walks or _has_decay(total) or set(total.over) - set(walks[0]):
        return total
    inner, *others = sorted(total.over, key=lambda loop: magnitude(walks[0][loop]))
    run = [inner]
    while others and contiguous_pair([others[0], run[0]], walks) == (others[0], run[0]):
        run.insert(0, others.pop(0))
    if not others or walks[0][inner] != 1 or count_of(run) < _LEAST_RUN:
        return total

    def of_run(term: Value) -> Value:
        return graph.table.read(f"{name}_part", type(total)(total.dtype, tuple(run), term), order)

    part = _about_own_mean(total, run, of_run) or of_run(total.term)
    return type(total)(total.dtype, tuple(others[::-1]), part)


def _about_own_mean(
    total: Reduction, run: Sequence[Loop], of_run: Callable[[Value], Value]
) -> Value | None:
    """A run's sum of `(x - mean) ** 2`, from sums that need not wait for the mean of all runs.

    This is the pairwise formula of Chan, Golub and LeVeque, with its term for the rounding of the
    run's own mean, so it is as stable as the source.
    """
    term, count = total.term, Integer("int64", extent_of(run)).cast(total.dtype)
    is_square = isinstance(total, Sum) and term.is_a(tirx.Mul) and len(set(term.children)) == 1
    if not (is_square and term.children[0].is_a(tirx.Sub) and term.dtype in WIDE_FLOATS):
        return None
    x, mean = term.children[0].children
    sums = of_run(x)
    if not mean.loops.isdisjoint(run) or stages_in(sums)[0] not in stages_behind([mean]):
        return None
    own = sums.apply(tirx.Div, count.apply(tirx.Max, 1))
    centred, gap = x.apply(tirx.Sub, own), own.apply(tirx.Sub, mean)
    shift = gap.apply(tirx.Mul, count).apply(tirx.Add, of_run(centred).apply(tirx.Mul, 2))
    return of_run(centred.apply(tirx.Mul, centred)).apply(tirx.Add, gap.apply(tirx.Mul, shift))
