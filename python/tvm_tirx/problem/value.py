"""Symbolic values: expression graphs in which equal subexpressions are one node."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, reduce
from typing import Any, ClassVar, Self

from tvm import DataType, tirx
from tvm.ir import Expr

from ..arithmetic.seal import round_constant
from ..errors import Unsupported
from ..ir.build import identity
from .index import BitPair, Index, Interned, Loop, Substitution
from .tensor import Indices, SymbolicTensor

MAX_NODES = 256
IF_THEN_ELSE = "prim.if_then_else"
# Conditions: that a loop of this extent runs, and one of `T.init`, which holds even if it does not.
RUNS, STARTS = "runs", "starts"
INDEX_DTYPES = ("int32", "int64")

WIDE_FLOATS = {"float16", "bfloat16", "float32"}
# The dtype that carries a sum, by the dtype in which the source writes it.
SUM_DTYPES = {**dict.fromkeys(WIDE_FLOATS, "float32"), "int32": "int32"}

# A class of TVM expression, or the name of a pure intrinsic.
Operator = type | str
Children = Callable[["Value"], Iterable["Value"]]


@dataclass(frozen=True, eq=False)
class Value(metaclass=Interned):
    dtype: str

    @property
    def children(self) -> tuple[Value, ...]:
        return ()

    @cached_property
    def loops(self) -> frozenset[Loop]:
        """The loops that this value varies with."""
        return frozenset().union(*(child.loops for child in self.children))

    def with_children(self, children: tuple[Value, ...]) -> Value:
        return self

    def cast(self, dtype: str) -> Value:
        return self if self.dtype == dtype else Apply.folded(dtype, tirx.Cast, (self,))

    def apply(self, operator: Operator, *others: Value | float) -> Value:
        """An operation on this and the others. A number takes this one's dtype."""
        operands = (x if isinstance(x, Value) else Value.constant(x, self.dtype) for x in others)
        dtype = "bool" if operator in _TESTS else self.dtype
        return Apply.folded(dtype, operator, (self, *operands))

    def choose(self, then: Value, otherwise: Value) -> Value:
        return Apply.folded(then.dtype, IF_THEN_ELSE, (self, then, otherwise))

    def is_zero(self) -> bool:
        match self:
            case Apply(operator=tirx.Cast, operands=(inner,)) if inner.dtype in SUM_DTYPES:
                return inner.is_zero()
            case Scalar(expr=tirx.FloatImm() | tirx.IntImm() as constant):
                return bool(constant.value == 0)
        return isinstance(self, Integer) and self.index == 0

    @property
    def number(self) -> float | None:
        """The value, if it is a constant."""
        return None

    @property
    def bits(self) -> int:
        return int(DataType(self.dtype).bits)

    def is_a(self, *operators: Operator) -> bool:
        return isinstance(self, Apply) and self.operator in operators

    def is_choice(self) -> bool:
        """Whether its children are a condition and the two values that it chooses from."""
        return self.is_a(IF_THEN_ELSE, tirx.Select)

    def nodes(self, children: Children = lambda node: node.children) -> list[Value]:
        """Each node of the graph once, after its children."""
        order, seen, stack = [], {self}, [(self, iter(children(self)))]
        while stack:
            child = next((child for child in stack[-1][1] if child not in seen), None)
            if child is None:
                order.append(stack.pop()[0])
            else:
                seen.add(child)
                stack.append((child, iter(children(child))))
            if len(seen) > MAX_NODES:
                raise Unsupported(f"an element takes more than {MAX_NODES} operations to compute")
        return order

    def find[T](self, kind: type[T]) -> list[T]:
        return [node for node in self.nodes() if isinstance(node, kind)]

    def down_to(self, kind: type) -> list[Value]:
        """The nodes, less those that lie only below one of this kind."""
        return self.nodes(lambda node: () if isinstance(node, kind) else node.children)

    def rewrite(self, rule: Callable[[Value], Value], given: Mapping[Any, Value] = {}) -> Any:
        """Apply a rule to each node, children first, but for those whose results are `given`."""
        done = dict(given)
        for node in self.nodes(lambda node: () if node in given else node.children):
            if node not in given:
                children = tuple(done[child] for child in node.children)
                is_same = children == node.children
                done[node] = rule(node if is_same else node.with_children(children))
        return done[self]

    def replaced(self, changes: Mapping[Any, Value]) -> Value:
        return self.rewrite(lambda node: node, changes)

    def substitute(self, values: Substitution) -> Self:
        return self.map_indices(lambda index: index.substitute(values)) if values else self

    def map_indices(self, change: Callable[[Index], Index]) -> Self:
        def rule(node: Value) -> Value:
            if isinstance(node, Element):
                indices = tuple(map(change, node.indices))
                return Element(node.dtype, node.tensor, indices, node.carrier)
            return Integer(node.dtype, change(node.index)) if isinstance(node, Integer) else node

        return self.rewrite(rule)

    @staticmethod
    def constant(number: float, dtype: str) -> Value:
        if dtype in INDEX_DTYPES:
            return Integer(dtype, Index.of(int(number)))
        if "float" not in dtype:
            return _constant(str(int(number)), dtype)
        return _constant(repr(round_constant(tirx.FloatImm(dtype, number)).value), dtype)


@cache  # Equal constants must be one node. As text, -0 is not 0, and NaN is NaN.
def _constant(text: str, dtype: str) -> Value:
    return Scalar(dtype, tirx.const(float(text) if "float" in dtype else int(text), dtype))


@dataclass(frozen=True, eq=False)
class Scalar(Value):
    """A constant or a scalar parameter."""

    expr: Expr

    @property
    def number(self) -> float | None:
        return self.expr.value if isinstance(self.expr, tirx.FloatImm | tirx.IntImm) else None


@dataclass(frozen=True, eq=False)
class Integer(Value):
    """An integer that follows from the loops and symbols."""

    index: Index

    @cached_property
    def loops(self) -> frozenset[Loop]:
        return self.index.loops

    @property
    def number(self) -> float | None:
        return self.index.constant


@dataclass(frozen=True, eq=False)
class Element(Value):
    """A load: of the value at the start of this iteration of `carrier`, or else of the call."""

    tensor: SymbolicTensor
    indices: Indices
    carrier: Loop | None

    @cached_property
    def loops(self) -> frozenset[Loop]:
        return frozenset().union(*(index.loops for index in self.indices))

    @property
    def address(self) -> Index:
        return self.tensor.address(self.indices)

    @property
    def bit_pairs(self) -> list[BitPair]:
        return list(dict.fromkeys(pair for index in self.indices for pair in index.bit_pairs))


@dataclass(frozen=True, eq=False)
class Gather(Value):
    """A load, of the value at the start of the call, at indices that are no polynomials."""

    tensor: SymbolicTensor
    operands: tuple[Value, ...]

    @property
    def children(self) -> tuple[Value, ...]:
        return self.operands

    def with_children(self, children: tuple[Value, ...]) -> Value:
        return Gather(self.dtype, self.tensor, children)


@dataclass(frozen=True, eq=False)
class Apply(Value):
    operator: Operator
    operands: tuple[Value, ...]

    @property
    def children(self) -> tuple[Value, ...]:
        return self.operands

    def with_children(self, children: tuple[Value, ...]) -> Value:
        return Apply.folded(self.dtype, self.operator, children)

    @staticmethod
    def folded(dtype: str, operator: Operator, operands: tuple[Value, ...]) -> Value:
        """Build an operation, folding the conditions that loop ranges decide, and constants."""
        match operator, operands:
            case (tirx.EQ, (Integer(index=a), Integer(index=b))) if (a - b).constant is not None:
                return TRUE if a == b else FALSE
            case (tirx.LT, (Integer(index=a), Integer(index=b))) if (b - a - 1).is_nonnegative:
                return TRUE
            case (tirx.LE, (Integer(index=a), Integer(index=b))) if (b - a).is_nonnegative:
                return TRUE
            case (tirx.FloorDiv | tirx.FloorMod, (_, b)) if b.number == 0 and "int" in dtype:
                return b
            case (tirx.And, (left, right)) if TRUE in operands:
                return right if left is TRUE else left
            case (tirx.And, _) if FALSE in operands:
                return FALSE
            case (_, (Integer(index=a),)) if operator == RUNS and (a - 1).is_nonnegative:
                return TRUE
            case (_, (condition,)) if operator == STARTS and condition in (TRUE, FALSE):
                return condition
            case (tirx.Cast, (x,)) if x.number is not None and {dtype, x.dtype} <= WIDE_FLOATS:
                return Value.constant(x.number, dtype)
            case ("tirx.sqrt", (x,)) if (x.number or 0) > 0 and dtype == "float32":
                return Value.constant((x.number or 0) ** 0.5, dtype)
        node = Apply(dtype, operator, operands)
        if node.is_choice() and operands[0] in (TRUE, FALSE):
            return operands[1 if operands[0] is TRUE else 2]
        return node


@dataclass(frozen=True, eq=False)
class Reduction(Value):
    combine: ClassVar[type]
    over: tuple[Loop, ...]
    term: Value

    @property
    def children(self) -> tuple[Value, ...]:
        return (self.term,)

    def with_children(self, children: tuple[Value, ...]) -> Value:
        return type(self)(self.dtype, self.over, *children)

    @cached_property
    def loops(self) -> frozenset[Loop]:
        return self.term.loops.difference(self.over)

    @classmethod
    def identity(cls, dtype: str) -> Value:
        """The result if there are no terms."""
        return _identity(cls.combine, dtype)


@cache
def _identity(combine: type, dtype: str) -> Value:
    start = Scalar(dtype, identity(combine, dtype))
    return start if start.number is None else Value.constant(start.number, dtype)


class Sum(Reduction):
    """The sum of `term`, converted to `dtype`, over all values of the loops."""

    combine = tirx.Add


class Maximum(Reduction):
    """The greatest `term`. It ignores NaN."""

    combine = tirx.Max


class Minimum(Reduction):
    """The least `term`. It ignores NaN."""

    combine = tirx.Min


class BlockMaximum(Reduction):
    """The greatest `term` among the points that share this one's block. It is over no loop."""


@dataclass(frozen=True, eq=False)
class Unknown(Value):
    """A value with no closed form. It does no harm unless an output depends on it."""

    reason: str


TRUE, FALSE = (Value.constant(holds, "bool") for holds in (True, False))
_TESTS = {tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE, "tirx.isnan", RUNS}


def conjunction(conditions: Iterable[Value]) -> Value:
    return reduce(lambda a, b: a.apply(tirx.And, b), dict.fromkeys(conditions), TRUE)


def conjuncts(condition: Value) -> list[Value]:
    if condition.is_a(tirx.And, tirx.BitwiseAnd):
        return [part for side in condition.children for part in conjuncts(side)]
    return [condition]
