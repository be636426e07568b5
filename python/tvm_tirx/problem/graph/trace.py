"""Runs a function symbolically, and makes a stage of each reduction, scan and costly map."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tvm import DataType, tirx

from ...arithmetic.number_formats import HALVES
from ...errors import Unsupported
from ..check import check_closed_forms
from ..execute import Executor
from ..guards import excesses_beyond, excesses_of, is_negative, without_tail_guard
from ..index import ZERO, Index, Loop
from ..memory import Memory, Write
from ..recognise import bounded_depth
from ..recurrences import widened
from ..space import affine
from ..tensor import SymbolicTensor, overlaps
from ..value import (
    STARTS,
    Apply,
    Element,
    Gather,
    Integer,
    Maximum,
    Minimum,
    Reduction,
    Sum,
    Unknown,
    Value,
)
from .online import with_peak
from .operands import factors_of, sides_of
from .stages import Graph, Output, Scan, Stage, Stages, count_of, loads_in

# Nodes: of a value that later loops see as it is, and of one that takes in the maps that it reads.
_FEW_NODES, _MOST_NODES = 8, 96
_LEAST_REUSE = 4  # of a costly map's element, that may be worth a tensor


def trace(func: tirx.PrimFunc) -> Graph:
    """The graph that `func` provably computes; else raises `Unsupported`."""
    with bounded_depth():
        tracer = _Tracer(func)
        writes = tracer.execute(func.body)
        check_closed_forms(writes)
        named = ((x.target, tracer.named(x.value, x)) for x in writes)
        outputs = [_unguarded(*x) for x in named if x[0] is not x[1] and not _is_empty(x[0].loops)]
        written = {target.tensor for target, _ in outputs}
        outputs = [(x, tracer.ahead_of_stores(x, value, written)) for x, value in outputs]
        graph = Graph(func, tracer.table, tuple(outputs), frozenset(tracer.guarded))
        _check(graph)
        return graph


class _Tracer(Executor):
    def __init__(self, func: tirx.PrimFunc) -> None:
        super().__init__(func)
        self.table, self.guarded = Stages(), set[SymbolicTensor]()

    def commit(self, write: Write, memory: Memory) -> None:
        """Later nests read the stages of a finished one, so no value outgrows its own nest."""
        if memory.outer is None and not write.value.find(Unknown):
            check_closed_forms([write])
            value = self.named(write.value, write)
            if len(value.nodes()) > _FEW_NODES or _is_costly(value):
                value = self.table.read(write.tensor.buffer.name, value, [*write.strides])
            write = replace(write, value=value)
        memory.write(write)

    def gathered(self, tensor: SymbolicTensor, memory: Memory) -> SymbolicTensor | None:
        while memory.outer and not (tensor in memory.writes or tensor in memory.carried):
            memory = memory.outer
        if memory.outer:
            return None
        if tensor not in memory.writes:
            return tensor
        axes = [Loop("axis", size) for size in tensor.shape]
        whole = Element(tensor.dtype, tensor, tuple(map(Index.of, axes)), None)
        check_closed_forms([write := Write.of(whole, memory.read(tensor, whole.indices))])
        return self.table.define(tensor.buffer.name, self.named(write.value, write), axes)

    def named(self, value: Value, write: Write) -> Value:
        """The value with a load for each reduction, and with the maps that it reads taken in."""
        self.guarded |= _guarded_tensors(value)
        value = self._with_maps(value.rewrite(_defined), write.finished)
        order = [*write.strides, *(x for total in value.find(Reduction)[::-1] for x in total.over)]
        for rule in _without_start, _without_scale, _with_first, with_peak:
            value = value.rewrite(rule)
        return value.rewrite(partial(self._stage, write.tensor.buffer.name, order))

    def ahead_of_stores(self, target: Element, value: Value, written: set[SymbolicTensor]) -> Value:
        """A stage reads what any store overwrites, unless that is the output's own element."""
        if all(x is target or x.tensor not in written for x in loads_in(value)):
            return value
        return self.table.read(f"new_{target.tensor.buffer.name}", value, _in_order(target))

    def _with_maps(self, value: Value, loops: frozenset[Loop]) -> Value:
        budget = _MOST_NODES - len(value.nodes())

        def taken_in(node: Value) -> Value:
            nonlocal budget
            if not (isinstance(node, Element) and isinstance(x := node.tensor, Stage) and x.is_map):
                return node
            is_shared = _is_costly(x.value) and _is_reused(node, value, loops)
            if is_shared or len(x.value.nodes()) > budget:
                return node
            budget -= len(x.value.nodes())
            self.guarded |= _guarded_tensors(
                inlined := x.at(node.indices), everywhere=value.is_choice()
            )
            return inlined

        return value.rewrite(taken_in)

    def _stage(self, name: str, order: Sequence[Loop], node: Value) -> Value:
        if not isinstance(node, Reduction):
            return node
        if _is_empty(node.over):
            return node.identity(node.dtype)
        total = without_tail_guard(node)
        assert isinstance(total, Reduction)
        if isinstance(total, Sum):
            total = Sum(total.dtype, total.over, widened(total.term, total.dtype))
        if prefix := _as_scan(total):
            scan, position = prefix
            return self.table.read(name, scan, order).substitute({scan.along: position})
        return self.table.read(name, total, order)


def _is_reused(load: Element, reader: Value, loops: frozenset[Loop]) -> bool:
    """Whether the reader would compute each element often, and is no product, which weighs that."""
    if any(load in total.term.nodes() for total in reader.find(Reduction)):
        return False
    return count_of(loops) >= _LEAST_REUSE * count_of(load.loops) and len(load.loops) > 1


def _is_costly(value: Value) -> bool:
    calls = (x for x in value.find(Apply) if isinstance(x.operator, str) and not x.is_choice())
    return any("float" in call.dtype for call in calls)


def _is_empty(loops: Sequence[Loop] | frozenset[Loop]) -> bool:
    return any((loop.extent * -1).is_nonnegative for loop in loops)


def _in_order(target: Element) -> list[Loop]:
    return [*Write.of(target, target).strides]


def _defined(node: Value) -> Value:
    """A temporary that was never written may hold anything, and so what was written beside it."""
    if node.is_a(STARTS):
        return node.children[0]
    for side, other in (node.children[1:], node.children[:0:-1]) if node.is_choice() else ():
        if isinstance(other, Element) and not other.tensor.is_parameter:
            return side
    return node


def _without_start(node: Value) -> Value:
    """A contraction has no need of the zero that it starts from, but for the sign of a zero."""
    match node:
        case Apply(operator=tirx.Add, operands=(start, Sum() as total)) if start.is_zero():
            return total if sides_of(total) and not _is_empty(total.over) else node
    return node


def _without_scale(node: Value) -> Value:
    """The constant in a contraction of two 16-bit factors can wait until after it."""
    if not (isinstance(node, Sum) and node.dtype == "float32" and sides_of(node)):
        return node
    scale, *pair = sorted(factors_of(node.term), key=lambda x: x.number is None)
    if scale.number is None or len(pair) != 2 or any(x.dtype not in HALVES for x in pair):
        return node
    a, b, scale = (x.cast(node.dtype) for x in (*pair, scale))
    return Sum(node.dtype, node.over, a.apply(tirx.Mul, b)).apply(tirx.Mul, scale)


def _with_first(node: Value) -> Value:
    """A maximum or minimum that starts from the term before its first runs over all of them."""
    match node:
        case Apply(operands=(start, Maximum(over=(step,)) | Minimum(over=(step,)) as total)):
            if node.is_a(tirx.Max if isinstance(total, Maximum) else tirx.Min):
                whole = Loop(step.name, step.extent + 1)
                term = total.term.substitute({step: Index.of(whole) - 1})
                if start.loops and term.substitute({whole: ZERO}) is start:
                    return type(total)(total.dtype, (whole,), term)
    return node


def _guarded_tensors(value: Value, everywhere: bool = False) -> set[SymbolicTensor]:
    choices = (x for x in value.nodes() if x.is_choice() or x.is_a(tirx.And, tirx.Or))
    parts = [value] if everywhere else [side for x in choices for side in x.children[1:]]
    loads = {load for part in parts for load in part.find(Element)}
    return {load.tensor for load in loads if not load.tensor.contains(load.indices)}


def _unguarded(target: Element, value: Value) -> Output:
    """A store leaves out what lies beyond its tensor, so a condition need not say that too."""
    if value.is_choice() and value.children[2] is target:
        axes = zip(target.indices, target.tensor.shape, strict=True)
        edges = {excess for index, size in axes for excess in excesses_beyond(index, size)}
        if (excesses := excesses_of(value.children[0])) and edges.issuperset(excesses):
            return target, value.children[1]
    return target, value


def _as_scan(total: Reduction) -> tuple[Scan, Index] | None:
    """Match a reduction of the terms up to some position, or from it, and return that too."""
    if len(total.over) > 1 or not total.term.is_choice():
        return None
    (step,), (condition, term, nothing) = total.over, total.term.children
    excesses = excesses_of(condition) or []
    is_zero = isinstance(total, Sum) and nothing.is_zero()
    if len(excesses) != 1 or not (is_zero or nothing is total.identity(total.dtype)):
        return None
    if nothing is not total.identity(total.dtype):  # Adding +0 leaves no -0.
        term = term.apply(tirx.Add, nothing)
    for is_reverse, position in (
        (False, Index.of(step) - 1 - excesses[0]),
        (True, excesses[0] + step + 1),
    ):
        if not position.loops or not position.loops.isdisjoint(term.loops | {step}):
            continue
        last, form = step.extent - 1, position.affine()
        if form and all((stride * -1).is_nonnegative for stride in form[1].values()):
            term, position, is_reverse = (
                term.substitute({step: last - step}),
                last - position,
                not is_reverse,
            )
        shift = -1 if is_reverse else 1
        if not position.is_below(step.extent):  # An exclusive scan takes each term a step later.
            earlier, position = Index.of(step) - shift, position + shift
            a, b = (earlier, last) if is_reverse else (ZERO, earlier)
            exists = Integer("int64", a).apply(tirx.LE, Integer("int64", b))
            term = exists.choose(term.substitute({step: earlier}), total.identity(total.dtype))
        if all(map(is_negative, excesses_beyond(position, step.extent))):
            return Scan(total.dtype, type(total), step, is_reverse, term), position
        break
    return None


def _check(graph: Graph) -> None:
    if not graph.outputs:
        raise Unsupported("the function writes nothing")
    for target, _ in graph.outputs:
        strides = affine(target)[1]
        if len(strides) < len(target.loops) or overlaps(strides):
            raise Unsupported(f"the strides of {target.tensor} do not keep its elements apart")
    values = [x for output in graph.outputs for x in output] + [x.value for x in graph.stages]
    for node in (node for value in values for node in value.nodes()):
        if isinstance(node, Element | Gather) and not node.tensor.is_parameter:
            raise Unsupported(f"the temporary {node.tensor} is read before it is written")
    for target, _ in graph.outputs:
        if DataType(target.dtype).bits < 8:
            raise Unsupported(f"the output {target.tensor} is narrower than a byte")
