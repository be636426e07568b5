"""Evaluates TVM's expressions and buffers to symbolic values and tensors."""

from dataclasses import replace

from tvm import ir, tirx
from tvm.ir import Expr, Var
from tvm.ir.prim.expr import BinaryOpExpr, CmpExpr

from ..errors import Unsupported
from ..ir import collect, op_name
from ..ir.scalars import is_hashing, is_large_multiple
from .index import Index, Symbol
from .memory import Memory
from .problem import TYPICAL_SIZES
from .sparsity import as_bit_pair
from .tensor import Indices, SymbolicTensor, compact_strides
from .value import (
    IF_THEN_ELSE,
    INDEX_DTYPES,
    Apply,
    Element,
    Gather,
    Integer,
    Operator,
    Scalar,
    Value,
)

_DIVISIONS = (tirx.FloorDiv, tirx.FloorMod, tirx.RShift)
_LOW_MASKS = {2**bits - 1 for bits in range(32)}
_WITHOUT_EFFECT = (0, 1)  # CallEffectKind's kExprAnnotation and kPure


class Evaluator:
    """Evaluates expressions. It holds what each variable, buffer and view stands for."""

    def __init__(self, func: tirx.PrimFunc) -> None:
        self.variables, self._is_stored = _symbols(func), False
        self.tensors: dict[tirx.Buffer, SymbolicTensor] = {}
        self.views: dict[tirx.Buffer, SymbolicTensor] = {}
        for buffer in filter(tirx.is_buffer_var, func.params):
            self.tensors[buffer] = replace(self._describe(buffer, Memory()), is_parameter=True)

    def allocate(self, buffer: tirx.Buffer, memory: Memory) -> None:
        tensor = self._describe(buffer, memory)
        if tensor.strides != compact_strides(tensor.shape) or buffer.allocated_addr:
            raise Unsupported(f"the temporary {tensor} has explicit strides or an explicit address")
        self.tensors[buffer] = tensor

    def declare_view(self, buffer: tirx.Buffer, data: Expr, memory: Memory) -> None:
        view = self._describe(buffer, memory)
        base = self.tensors.get(data.args[0]) if op_name(data) == "tirx.buffer_data" else None
        if base is None or base.dtype != view.dtype or base.strides != compact_strides(base.shape):
            raise Unsupported(f"{view} is not a view of a contiguous buffer of the same dtype")
        self.tensors[buffer], self.views[buffer] = base, view

    def place(self, buffer: Expr, indices: list[Expr], memory: Memory) -> list[Value]:
        if buffer not in self.tensors:
            raise Unsupported("an access is to something other than a declared buffer")
        return [self.value_as(False, index, memory).rewrite(_with_bit_pairs) for index in indices]

    def element(self, buffer: Expr, values: list[Value]) -> tuple[SymbolicTensor, Indices]:
        """The tensor and the indices that an access at a `place` means, seen through any view."""
        tensor = self.tensors[buffer]
        place = tuple(_as_index(value, f"an index of {tensor}") for value in values)
        if buffer not in self.views:
            return tensor, place
        rest, digits = self.views[buffer].address(place) - tensor.offset, []
        for stride in tensor.strides:
            digit, rest = divmod(rest, stride)
            digits.append(digit)
        return tensor, tuple(digits)

    def index(self, expr: Expr, memory: Memory, what: str) -> Index:
        return _as_index(self.value(expr, memory).rewrite(unwrapped), what)

    def value_as(self, is_stored: bool, expr: Expr, memory: Memory) -> Value:
        """Large multiples wrap in a value that `is_stored`. In an index they are strides."""
        outer, self._is_stored = self._is_stored, is_stored
        try:
            return self.value(expr, memory)
        finally:
            self._is_stored = outer

    def value(self, expr: Expr, memory: Memory) -> Value:
        if isinstance(expr, ir.Call) and not _is_mathematical(expr):
            name = op_name(expr) or "another function"
            raise Unsupported(f"the function calls {name}, which is not arithmetic")
        if not isinstance(expr.ty, ir.PrimType) or not expr.ty.is_scalar():
            raise Unsupported("the function computes with vectors, pointers or strings")
        dtype = str(expr.ty.dtype)
        match expr:
            case Var() if expr in self.variables:
                return self.variables[expr]
            case tirx.IntImm() | tirx.FloatImm():
                return Value.constant(expr.value, dtype)
            case ir.TensorLoad():
                return self._load(expr, memory)
            case tirx.Let():
                self.variables[expr.var] = self.value(expr.value, memory)
                return self.value(expr.body, memory)
            case ir.Call() if op_name(expr) == "prim.likely":
                return self.value(expr.args[0], memory)
            case ir.Call() if op_name(expr) == IF_THEN_ELSE:
                condition = self.value(expr.args[0], memory)
                then = self.value(expr.args[1], memory.assuming(condition, True))
                otherwise = self.value(expr.args[2], memory.assuming(condition, False))
                return condition.choose(then, otherwise)
        operator, arguments = _operation(expr)
        operands = tuple(self.value(argument, memory) for argument in arguments)
        wraps = is_hashing(expr) or (self._is_stored and is_large_multiple(expr))
        if wraps or _divides_a_seed(operator, operands):
            return Apply.folded(dtype, operator, operands)
        return _integer(dtype, operator, operands) or Apply.folded(dtype, operator, operands)

    def gathered(self, tensor: SymbolicTensor, memory: Memory) -> SymbolicTensor | None:
        """A tensor that holds all of this one's present contents, for a `Gather` to read."""
        return None

    def _load(self, load: ir.TensorLoad, memory: Memory) -> Value:
        place = self.place(load.source, load.indices, memory)
        is_gather = load.source not in self.views and not all(isinstance(x, Integer) for x in place)
        if is_gather and (source := self.gathered(self.tensors[load.source], memory)):
            return Gather(source.dtype, source, tuple(place))
        return memory.read(*self.element(load.source, place))

    def _describe(self, buffer: tirx.Buffer, memory: Memory) -> SymbolicTensor:
        def fixed(expr: Expr) -> Index:
            return self.index(expr, memory, f"a size or stride of `{buffer.name}`")

        layout = buffer.layout
        if layout is not None and not layout.is_trivial():
            raise Unsupported(f"`{buffer.name}` has an explicit layout")
        shape = tuple(map(fixed, buffer.shape))
        strides = tuple(map(fixed, buffer.strides)) or compact_strides(shape)
        if len(strides) != len(shape) or any(size.loops for size in shape):
            raise Unsupported(f"`{buffer.name}` does not have a fixed size and stride on each axis")
        offset = fixed(buffer.elem_offset)
        return SymbolicTensor(buffer, str(buffer.dtype), shape, strides, offset, False)


def _as_index(value: Value, what: str) -> Index:
    if isinstance(value, Integer):
        return value.index
    if any(isinstance(node, Element | Gather) for node in value.nodes()):
        raise Unsupported(f"{what} depends on data")
    raise Unsupported(f"{what} is not plain int32 or int64 arithmetic, or overflows its type")


def _with_bit_pairs(node: Value) -> Value:
    """Let two bits of a byte take part in index arithmetic."""
    if isinstance(node, Apply) and node.dtype in INDEX_DTYPES and (pair := as_bit_pair(node)):
        return Integer(node.dtype, Index.of(pair))
    return unwrapped(node)


def unwrapped(node: Value) -> Value:
    """Convert integer arithmetic to an index. An index or a bound is assumed not to wrap."""
    if not isinstance(node, Apply):
        return node
    return _integer(node.dtype, node.operator, node.operands) or node


def _divides_a_seed(operator: Operator, operands: tuple[Value, ...]) -> bool:
    """Whether it divides a value that a scalar may have wrapped, as in `(seed + i) % 1000`."""
    if operator not in _DIVISIONS or not isinstance(dividend := operands[0], Integer):
        return False
    scalars = [x for x in dividend.index.atoms if isinstance(x, Symbol) and not x.is_size]
    return bool(scalars) and dividend.index != Index.of(scalars[0])


def _symbols(func: tirx.PrimFunc) -> dict[Var, Value]:
    """The scalar parameters, and the variables that the buffers' arguments define."""
    buffers = [param for param in func.params if tirx.is_buffer_var(param)]
    sizes = collect([buffer.shape for buffer in buffers], Var)
    placements = collect([[buffer.strides, buffer.elem_offset] for buffer in buffers], Var)
    symbols: dict[Var, Value] = {}
    typical = func.attrs.get(TYPICAL_SIZES, {})
    for var in filter(ir.is_prim_var, dict.fromkeys([*sizes, *placements, *func.params])):
        dtype = str(var.ty.dtype)
        is_index = dtype in INDEX_DTYPES
        symbol = Index.of(Symbol(var, var in set(sizes), int(typical.get(var.name, 0))))
        symbols[var] = Integer(dtype, symbol) if is_index else Scalar(dtype, var)
    return symbols


def _operation(expr: Expr) -> tuple[Operator, list[Expr]]:
    match expr:
        case BinaryOpExpr() | CmpExpr() | tirx.And() | tirx.Or():
            return type(expr), [expr.a, expr.b]
        case tirx.Not() | tirx.BitwiseNot():
            return type(expr), [expr.a]
        case tirx.Cast():
            return tirx.Cast, [expr.value]
        case tirx.Select():
            return tirx.Select, [expr.condition, expr.true_value, expr.false_value]
        case ir.Call():
            return op_name(expr), list(expr.args)
    raise Unsupported(f"the function uses an undefined or unknown {type(expr).__name__}")


def _is_mathematical(call: ir.Call) -> bool:
    # A backend's own intrinsics, such as tirx.cuda.*, may depend on the thread that runs them.
    is_portable = op_name(call).count(".") == 1 and len(call.args) > 0 and call.attrs is None
    return is_portable and call.op.get_attr("TCallEffectKind") in _WITHOUT_EFFECT


def _integer(dtype: str, operator: Operator, operands: tuple[Value, ...]) -> Value | None:
    """Convert an integer operation to an index, or None if it is not one or could wrap."""
    indices = [operand.index for operand in operands if isinstance(operand, Integer)]
    if dtype not in INDEX_DTYPES or len(indices) < len(operands):
        return None
    if operator is tirx.Cast and dtype == "int32" and not indices[0].is_nonnegative:
        return None
    index = index_arithmetic(operator, indices)
    if index is None:
        return None
    limit = 2**31 if dtype == "int32" else 2**63
    bounds = (index.bound(upper=False), index.bound(upper=True))
    if any(bound is not None and abs(bound.constant or 0) >= limit for bound in bounds):
        return None
    return Integer(dtype, index)


def index_arithmetic(operator: Operator, indices: list[Index]) -> Index | None:
    match operator, indices:
        case (tirx.Cast, [a]):
            return a
        case (tirx.Add, [a, b]):
            return a + b
        case (tirx.Sub, [a, b]):
            return a - b
        case (tirx.Mul, [a, b]):
            return a * b
        case (tirx.FloorDiv | tirx.FloorMod, [a, b]) if _is_divisor(b):
            return divmod(a, b)[operator is tirx.FloorMod]
        case (tirx.Div | tirx.Mod, [a, b]) if _is_divisor(b) and a.is_nonnegative:
            return divmod(a, b)[operator is tirx.Mod]
        case (tirx.LShift, [a, Index(constant=int(count))]) if 0 <= count < 31:
            return a * 2**count
        case (tirx.RShift, [a, Index(constant=int(count))]) if 0 <= count < 31:
            return a // 2**count
        case (tirx.BitwiseAnd, [a, Index(constant=int(mask))]) if mask in _LOW_MASKS:
            return a % (mask + 1)
    return None


def _is_divisor(index: Index) -> bool:
    return index != 0 and not index.loops and not index.bit_pairs and index.is_nonnegative
