"""Builds the `Problem`, in TVM's expressions, from a space and the roles of its loops."""

import functools
import operator
from collections import Counter, defaultdict
from collections.abc import Callable

from tvm import ir, tirx
from tvm.ir import Expr, Var

from ..arithmetic.sealed import DIVISIONS
from ..errors import Unsupported
from ..ir import shared
from . import problem
from .dot import DotProduct
from .index import Atom, BitPair, Division, Index, Loop, Symbol
from .maxima import steps_to_maxima
from .product import factorise, outside_products
from .roles import Roles
from .scales import BlockScale, Decoder, block_scales, decoder_of
from .space import Strides, affine
from .tensor import SymbolicTensor
from .value import Apply, Element, Gather, Integer, Reduction, Scalar, Sum, Value
from .windows import TapMatrix, WindowMatrix


def emit(func: tirx.PrimFunc, roles: Roles) -> problem.Problem:
    space, emitter = roles.space, _Emitter()
    outer = (loop for loop in space.loops if loop not in (roles.m, roles.n))
    batch = tuple(emitter.axis(loop, f"b{i}") for i, loop in enumerate(outer))
    m, n = emitter.axis(roles.m, "i"), emitter.axis(roles.n, "j")
    results = {total: emitter.result(dot, roles, total.dtype) for total, dot in roles.dots.items()}
    values = [_with_results(value, results) if results else value for _, value in space.outputs]
    runs = space.blocks
    blocks = problem.Blocks(emitter.axis(runs.index, "block"), runs.size) if runs else None
    reads = tuple(map(emitter.read, roles.reads))
    reductions = [] if results else [x for x in space.nodes() if isinstance(x, Reduction)]
    steps = tuple(map(emitter.step, steps_to_maxima(values) if blocks else reductions))
    outputs = tuple(
        problem.Output(emitter.access(target), emitter.value(value), space.is_by_block(target))
        for (target, _), value in zip(space.outputs, values, strict=True)
    )
    contractions = tuple(emitter.contractions.values())
    return problem.Problem(func, batch, m, n, contractions, outputs, steps, blocks, reads)


def _with_results(root: Value, results: dict[Sum, Value]) -> Value:
    """Replace each sum with its result, times the constant scales that were inside it."""
    done: dict[Value, Value] = {}
    for node in root.nodes(outside_products):
        if isinstance(node, Sum):
            done[node] = results[node]
            for scale in factorise(node).scales:
                factors = (done[node], done[scale].cast(node.dtype))
                done[node] = Apply(node.dtype, tirx.Mul, factors)
        else:
            done[node] = node.with_children(tuple(done[x] for x in node.children))
    return done[root]


class _Emitter:
    """Converts symbolic values to TVM's, and reuses equal axes, accesses and contractions."""

    def __init__(self) -> None:
        self.axes: dict[Loop, problem.ProblemAxis] = {}
        self.summed: dict[str, dict[Index, Loop]] = defaultdict(dict)
        self.scales: dict[object, problem.Scale] = {}
        self.sparsities: dict[object, problem.Sparsity] = {}
        self.accesses: dict[object, problem.Access] = {}
        self.contractions: dict[object, problem.Contraction] = {}
        self.named: dict[Value, Var] = {}  # From here on, expressions use these variables.

    def axis(self, loop: Loop, name: str) -> problem.ProblemAxis:
        self.axes[loop] = problem.ProblemAxis(Var(name, "int64"), size_of(loop.extent))
        return self.axes[loop]

    def result(self, dot: DotProduct, roles: Roles, dtype: str) -> Value:
        scales = block_scales(dot, roles.m, roles.n)
        decoder = decoder_of(dot, dot.codes, roles.m, roles.n) if dot.codes else None
        k = self._summed_axis(dot.k, "r")
        sparsity, prologue = self._sparsity(dot), self._prologue(decoder) if decoder else None
        a_scale, b_scale = (self._scale(scale) if scale else None for scale in scales)
        a, b = self.access(dot.a), self.access(dot.b)
        formats = a_scale, b_scale, sparsity, prologue
        key = (a, b, k, dtype, formats)
        if key not in self.contractions:
            result = Var(f"sum{len(self.contractions) or ''}", dtype)
            self.contractions[key] = problem.Contraction(a, b, k, result, *formats)
        return Scalar(dtype, self.contractions[key].result)

    def access(self, load: Element) -> problem.Access:
        if not isinstance(load.tensor, WindowMatrix):
            return self._strided(load.tensor, *affine(load))
        pixel = load.indices[0].affine()
        assert pixel is not None  # since the address is affine
        return self._strided(load.tensor, *pixel)

    def read(self, load: Element) -> problem.Read:
        value = self.value(load)
        self.named[load] = Var(f"read{len(self.named)}", load.dtype)
        return problem.Read(self.named[load], value, self.access(load))

    def step(self, node: Value) -> problem.EpilogueStep:
        combine = "sum" if isinstance(node, Sum) else "max" if isinstance(node, Reduction) else ""
        value = self.value(node.children[0] if combine else node)
        namesakes = sum(var.name.startswith(combine or "step") for var in self.named.values())
        self.named[node] = Var(f"{combine or 'step'}{namesakes or ''}", node.dtype)
        return problem.EpilogueStep(self.named[node], value, combine)

    def value(self, root: Value) -> Expr:
        """The expression, with a `Let` for each computation that is used more than once."""
        nodes = root.nodes(lambda node: () if node in self.named else node.children)
        nodes = [node for node in nodes if node not in self.named]
        uses = Counter(child for node in nodes for child in node.children)
        exprs: dict[Value, Expr] = {**self.named}
        bindings: list[tuple[Var, Expr]] = []
        for node in nodes:
            exprs[node] = self._node(node, [exprs[child] for child in node.children])
            if uses[node] > 1 and isinstance(node, Apply | Element):
                bindings.append((Var(f"v{len(bindings)}", node.dtype), exprs[node]))
                exprs[node] = bindings[-1][0]
        body = exprs[root]
        for var, value in reversed(bindings):
            body = tirx.Let(var, value, body)
        return body

    def index(self, index: Index) -> Expr:
        return polynomial(index.lightest(), self._atom)

    def _summed_axis(self, loop: Loop, name: str) -> problem.ProblemAxis:
        known = self.summed[name]
        if loop.extent not in known:
            self.axis(loop, f"{name}{len(known) or ''}")
        self.axes[loop] = self.axes[known.setdefault(loop.extent, loop)]
        return self.axes[loop]

    def _strided(self, tensor: SymbolicTensor, offset: Index, by_loop: Strides) -> problem.Access:
        strides = {self.axes[loop]: stride for loop, stride in by_loop.items()}
        key = (tensor, offset, frozenset(strides.items()))
        if key not in self.accesses:
            emitted = {axis: self.index(stride) for axis, stride in strides.items()}
            windows = self._windows(tensor) if isinstance(tensor, WindowMatrix) else None
            taps = self.index(tensor.tap_stride) if isinstance(tensor, TapMatrix) else None
            start = self.index(offset)
            self.accesses[key] = problem.Access(tensor.buffer, start, emitted, windows, taps)
        return self.accesses[key]

    def _windows(self, matrix: WindowMatrix) -> problem.Windows:
        lists = matrix.image_shape, matrix.image_strides, matrix.places
        shape, strides, places = (tuple(map(self.index, x)) for x in lists)
        offset = self.index(matrix.image_offset)
        return problem.Windows(shape, strides, offset, matrix.slides, places, matrix.is_summed)

    def _scale(self, scale: BlockScale) -> problem.Scale:
        index = self._summed_axis(scale.index, "s").var
        shared = Index.of(self.summed["s"][scale.index.extent])
        tiled = self._strided(*scale.tiles) if scale.tiles else None
        matrix = self._strided(*scale.matrix) if scale.matrix else None
        key = (scale.value.substitute({scale.index: shared}), scale.block, index, tiled)
        emitted = problem.Scale(self.value(scale.value), index, scale.block, tiled, matrix)
        return self.scales.setdefault(key, emitted)

    def _sparsity(self, dot: DotProduct) -> problem.Sparsity | None:
        if dot.positions is None:
            return None
        side = "a" if dot.a is dot.positions.sparse else "b"
        kept = self._summed_axis(dot.positions.kept, "kept")
        position_bytes = self._summed_axis(dot.positions.byte, "byte")
        key = (side, kept, self.access(dot.positions.load), position_bytes)
        return self.sparsities.setdefault(key, problem.Sparsity(*key))

    def _prologue(self, decoder: Decoder) -> problem.Prologue:
        stored = self._summed_axis(decoder.codes.elements, "element")
        codes, period = decoder.codes, self.axis(decoder.period, "period").var
        place = self.axis(codes.place, "place")
        groups = {var: self._scale(scale) for var, scale in decoder.groups.items()}
        layout = stored, codes.packing, decoder.row_packing, period, place, self.index(codes.holder)
        formula = decoder.element, groups, self.value(decoder.value)
        return problem.Prologue(decoder.side, *layout, *formula)

    def _atom(self, atom: Atom) -> Expr:
        if isinstance(atom, Loop):
            return self.axes[atom].var
        if isinstance(atom, Symbol):
            return atom.var.astype("int64")
        if isinstance(atom, BitPair):
            raise Unsupported(f"an index outside a 2:4 product depends on data in {atom.tensor}")
        assert isinstance(atom, Division)
        divide = tirx.FloorMod if atom.is_remainder else tirx.FloorDiv
        return divide(self.index(atom.dividend), self._divisor(atom.divisor))

    def _divisor(self, divisor: Index) -> Expr:
        return self.index(divisor)

    def _node(self, node: Value, operands: list[Expr]) -> Expr:
        match node:
            case Scalar():
                return node.expr
            case Integer():
                return self.index(node.index).astype(node.dtype)
            case Element():
                return tirx.BufferLoad(node.tensor.buffer, list(map(self.index, node.indices)))
            case Gather():
                return tirx.BufferLoad(node.tensor.buffer, operands)
            case Apply():
                return applied(node, operands)
        raise AssertionError(f"a {type(node).__name__} is left in an output")


class _SizeEmitter(_Emitter):
    """Never divides by zero: the launcher computes a size even if the loops around it are empty."""

    def _divisor(self, divisor: Index) -> Expr:
        value = self.index(divisor)
        return value if (divisor - 1).is_nonnegative else tirx.max(value, tirx.const(1, "int64"))


def polynomial(index: Index, atom: Callable[[Atom], Expr], dtype: str = "int64") -> Expr:
    terms = [
        functools.reduce(operator.mul, [*map(atom, atoms), tirx.const(scale, dtype)])
        for atoms, scale in index.terms.items()
    ]
    return functools.reduce(operator.add, terms, tirx.const(0, dtype))


def size_of(extent: Index) -> Expr:
    """The number of iterations of a loop with this extent, as int64."""
    size = _SizeEmitter().index(extent)
    return size if extent.is_nonnegative else tirx.max(size, tirx.const(0, "int64"))


def applied(node: Apply, operands: list[Expr]) -> Expr:
    """The node's operation on these operands, with nothing folded."""
    if isinstance(node.operator, str):
        return ir.Call(ir.Op.get(node.operator), operands, ret_ty=ir.PrimType(node.dtype))
    if node.is_a(tirx.Cast):
        return tirx.Cast(node.dtype, *operands)
    is_division = node.operator in DIVISIONS and "int" in node.dtype
    if is_division and node.operands[1].number is None and not node.find(Element):
        # Later passes may take it for an index's, whose divisor is never zero.
        divide, (zero, one) = node.operator, (tirx.const(x, node.dtype) for x in (0, 1))

        def divided(a: Expr, b: Expr) -> Expr:
            return tirx.Select(b == zero, zero, divide(a, tirx.Select(b == zero, one, b)))

        return shared(divided, *operands)
    return node.operator(*operands)
