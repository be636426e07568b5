"""The stages of one kernel as a product with an epilogue, if they have that shape."""

from collections.abc import Iterable, Sequence, Set

from tvm import tirx

from ...errors import Unsupported
from ..index import Index, Loop
from ..memory import Write
from ..problem import HAS_IMAGES, Problem
from ..recognise import product_of
from ..value import Element, Gather, Maximum, Reduction, Value
from .online import DECAY
from .stages import Graph, Output, Peak, Scan, Stage, loads_in
from .streams import even_cut

IMAGE_PART = "image.part"  # the name of a stage that is then summed over the images


def as_product(graph: Graph, members: Set[Stage], outputs: Sequence[Output]) -> Problem:
    if HAS_IMAGES in graph.func.attrs:
        outputs = [_by_groups(output, members) for output in outputs]
    writes = [_write(target, _expanded(value, members)) for target, value in outputs]
    func = signature(graph, (x for write in writes for x in (write.target, write.value)))
    is_part = all(target.tensor.buffer.name == IMAGE_PART for target, _ in outputs)
    return product_of(func, writes, graph.guarded, is_part)


def signature(graph: Graph, values: Iterable[Value]) -> tirx.PrimFunc:
    """A function with no body. It takes the graph's parameters, and the scratch tensors used."""
    used = (load.tensor.buffer for value in values for load in loads_in(value))
    params = dict.fromkeys([*graph.func.params, *used])
    return tirx.PrimFunc(list(params), tirx.Evaluate(0), attrs=graph.func.attrs)


def _by_groups(output: Output, members: Set[Stage]) -> Output:
    """With a loop split where the load of a sum divides it, so that its windows are affine."""
    target, value = output
    sums = (
        x
        for x in _expanded(value, {y for y in members if y.is_map}).find(Element)
        if x.tensor in members
    )
    cut = next(filter(None, (even_cut(x, target.loops, 1) for x in sums)), {})
    return target.substitute(cut), value.substitute(cut)


def _write(target: Element, value: Value) -> Write:
    """Each has loops of its own, as in a source."""
    own = {x: Index.of(Loop(x.name, x.extent)) for x in sorted(target.loops, key=lambda x: x.rank)}
    return Write.of(target.substitute(own), value.substitute(own))


def _expanded(root: Value, members: Set[Stage]) -> Value:
    """The value with the definition of each member in place of its load."""
    loops: dict[Stage, tuple[Loop, ...]] = {}

    def rule(node: Value) -> Value:
        if node.is_a(DECAY):
            raise Unsupported("a product has no online weights")
        if not isinstance(node, Element | Gather) or node.tensor not in members:
            return node
        stage = node.tensor
        assert isinstance(stage, Stage)
        if isinstance(node, Gather) or isinstance(total := stage.value, Scan):
            raise Unsupported(f"{stage} is no part of a product")
        if not isinstance(total, Reduction):
            return stage.at(node.indices).rewrite(rule)
        over = loops.setdefault(stage, tuple(Loop(x.name, x.extent) for x in total.over))
        term = stage.at(node.indices, list(map(Index.of, over))).rewrite(rule)
        return (Maximum if isinstance(total, Peak) else type(total))(total.dtype, over, term)

    return root.rewrite(rule)
