"""Graphs and streams in words, for reports."""

from collections import Counter
from collections.abc import Iterable, Sequence

from tvm import tirx

from ..index import Atom, BitPair, Division, Index, Loop, Symbol
from ..value import Apply, Element, Gather, Integer, Reduction, Scalar, Value
from .stages import Graph, Output, Scan
from .streams import Dot, Stream

_ARITHMETIC = {"Add": "+", "Sub": "-", "Mul": "*", "Div": "/", "FloorDiv": "//", "FloorMod": "%"}
_TESTS = {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}
_SIGNS = _ARITHMETIC | _TESTS | {"And": "and", "Or": "or"}
_VERBS = {tirx.Add: "sum", tirx.Max: "max", tirx.Min: "min"}


def graph_text(graph: Graph) -> str:
    printer, lines = _Printer(), []
    for output in (*((stage.element, stage.value) for stage in graph.stages), *graph.outputs):
        lines += printer.nest([output], sorted(output[0].loops, key=lambda loop: loop.rank))
    return "\n".join([*lines, *graph.rewrites])


def stream_text(stream: Stream) -> str:
    return "\n".join(_Printer().nest(stream.outputs, [*stream.outer, *stream.columns]))


class _Names(dict[object, str]):
    """Tells namesakes apart by primes."""

    def of(self, thing: object, name: str) -> str:
        return self.setdefault(
            thing, name + "'" * sum(x.rstrip("'") == name for x in self.values())
        )


class _Printer:
    def __init__(self) -> None:
        self.tensors, self.loops, self.texts = _Names(), _Names(), dict[Value, str]()

    def nest(self, outputs: Sequence[Output], loops: Sequence[Loop]) -> list[str]:
        """A line for each output, each reduction within one, and each operation that is shared."""
        self.loops.clear()
        roots, lines = [value for _, value in outputs], [f"for {self.ranges(loops)}:"]
        nodes = dict.fromkeys(x for output in outputs for root in output for x in root.nodes())
        uses = Counter(child for node in nodes for child in node.children)
        for node in nodes:
            self.texts[node] = text = self._node(node)
            is_shared = isinstance(node, Apply) and uses[node] > 1 and not node.is_a(tirx.Cast)
            is_inner = isinstance(node, Reduction | Scan) and (uses[node] or node not in roots)
            if is_shared or is_inner:
                self.texts[node] = f"v{len(lines)}"
                lines.append(f"  {self.texts[node]} = {text}")
        return lines + [f"  {self.texts[target]} = {self.texts[x]}" for target, x in outputs]

    def ranges(self, loops: Iterable[Loop]) -> str:
        return ", ".join(f"{self.atom(x)} < {self.index(x.extent)}" for x in loops) or "one point"

    def index(self, index: Index) -> str:
        terms = (
            " * ".join([*map(self.atom, atoms), *[str(scale)] * (scale != 1 or not atoms)])
            for atoms, scale in index.lightest().terms.items()
        )
        return " + ".join(terms).replace("+ -", "- ") or "0"

    def atom(self, atom: Atom) -> str:
        if isinstance(atom, Division):
            sign = "%" if atom.is_remainder else "//"
            return f"({self.index(atom.dividend)}) {sign} ({self.index(atom.divisor)})"
        if isinstance(atom, Symbol | BitPair):
            return str(atom.var.name) if isinstance(atom, Symbol) else "position"
        assert isinstance(atom, Loop)
        return self.loops.of(atom, atom.name)

    def _node(self, node: Value) -> str:
        parts = [self.texts[child] for child in node.children]
        match node:
            case Scalar():
                return str(node.expr.name) if node.number is None else f"{node.number:.7g}"
            case Integer():
                text = self.index(node.index)
                return f"({text})" if " " in text else text
            case Element() | Gather():
                parts = list(map(self.index, node.indices)) if isinstance(node, Element) else parts
                name = self.tensors.of(node.tensor, node.tensor.buffer.name)
                return f"{name}[{', '.join(parts)}]"
            case Scan():
                way = "from" if node.is_reverse else "up to"
                return f"{_VERBS[node.kind.combine]} {way} {self.atom(node.along)} of {parts[0]}"
            case Reduction():
                verb = "dot" if isinstance(node, Dot) else _VERBS[node.combine]
                return f"{verb} over {self.ranges(node.over)} of {parts[0]}"
        assert isinstance(node, Apply)
        name = getattr(node.operator, "__name__", str(node.operator).rpartition(".")[2])
        if node.is_choice():
            return f"({parts[1]} if {parts[0]} else {parts[2]})"
        if name in _SIGNS:
            return f"({parts[0]} {_SIGNS[name]} {parts[1]})"
        return f"{node.dtype if name == 'Cast' else name.lower()}({', '.join(parts)})"
