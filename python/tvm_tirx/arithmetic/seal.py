"""Hides operations on data from TVM's passes, and leaves them the arithmetic of indices.

    Y[i + 1] = X[i] * 2.0        ->        Y[i + 1] = T.tvm_tirx.exact_mul(X[i], 2.0)

Data is any float, any integer of fewer than 32 bits, and any integer that comes from a tensor.
"""

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes  # noqa: F401  It teaches NumPy bfloat16.
import numpy as np
import tvm_ffi
from tvm import ir, tirx
from tvm.target import Target

from ..ir import collect, dtype_of, op_name, seq, shared, substitute, variables
from ..ir.lets import without_lets
from ..ir.scalars import LARGEST_INDEX_FACTOR, bindings_in_registers, is_hashing
from ..target import architecture
from .indices import seal_irregular_indices
from .number_formats import HALVES
from .sealed import BINARY, COMPARISONS, DIVISIONS, ToBfloat16, kind_of, sealed

_INDEX_DTYPES = {"int32", "int64", "uint32", "uint64", "bool", ""}
_INTEGERS = _INDEX_DTYPES - {"bool"}
_HASHING = (tirx.Mul, tirx.LShift, tirx.BitwiseXor, tirx.Cast, *DIVISIONS)
_MOST_NESTED_CHOICES = 4
_FIRST_WITH_BFLOAT16 = 80
# By target, the functions that TVM lacks, or computes by formulas that cancel or overflow.
_FROM_LIBM = {"llvm": {"tan", "tanh", "atanh", "exp10", "fmod", "fma"}, "cuda": {"fma"}}
# TVM matches the first two against patterns, and the rest hold no arithmetic of the program's.
_LEFT_ALONE = (tirx.CommReducer, tirx.TilePrimitiveCall, ir.Var)


def seal(func: tirx.PrimFunc, has_counters: bool = True) -> tirx.PrimFunc:
    """The function, which is bound to its target, with each operation on data as a call.

    With `has_counters`, a scalar that is assigned no data is taken for an index.
    """
    scalars = set(filter(_is_scalar, func.params)) - variables([x.ty for x in func.params])
    body = _with_sealed_hashes(func, scalars, has_counters)
    data = {let.var for let in collect(body, tirx.Let)}
    if not has_counters:
        data |= {store.buffer for store in collect(body, tirx.BufferStore)}
    sealer = _Sealer(func.attrs["target"], data)
    body = sealer.run(body)
    while sealer.found_data_late():
        body = sealer.run(body)
    body = seal_irregular_indices(func.with_body(body))
    if not sealer.has_16_bit_floats:  # TVM's retyping of bfloat16 skips the values of bindings.
        body = bindings_in_registers(without_lets(body), _has_bfloat16)
    return func.with_body(body)


def round_constant(constant: tirx.FloatImm) -> tirx.FloatImm:
    """The constant as its type holds it. TVM keeps a double, and folds casts of that."""
    if (dtype := dtype_of(constant)) not in ("float16", "bfloat16", "float32"):
        return constant
    with np.errstate(over="ignore"):
        value = float(np.array(constant.value).astype(dtype))
    return constant if value == constant.value or value != value else tirx.FloatImm(dtype, value)


class _Sealer:
    def __init__(self, target: Target, data: set[ir.Var]) -> None:
        self.from_libm = _FROM_LIBM.get(target.kind.name, set())
        self.has_16_bit_floats = _has_16_bit_floats(target)
        self.data = data  # the variables and the scalar buffers that hold data
        self.counters: set[ir.Var] = set()  # the scalar buffers that were read as indices

    def run(self, body: tirx.Stmt) -> tirx.Stmt:
        edits = [
            (BINARY, lambda node: self._operation(node, node.a, node.b)),
            (tirx.BitwiseNot, lambda node: self._operation(node, node.a)),
            (tirx.Cast, self._conversion),
            (tirx.FloatImm, _constant),
            (ir.Call, self._call),
            (tirx.Select, _selection),
            (tirx.Let, self._let),
            (tirx.Bind, self._bind),
            (tirx.BufferStore, self._store),
        ]

        def rewrite(node: Any) -> Any:
            return tvm_ffi.structural_map(node, edits)

        if not collect(body, _LEFT_ALONE[:2]):
            return rewrite(body)
        leaves = (ir.Expr, tirx.Bind, tirx.BufferStore)
        return tvm_ffi.structural_mutate(
            body, [(_LEFT_ALONE, lambda node, _: node), (leaves, lambda node, _: rewrite(node))]
        )

    def found_data_late(self) -> bool:
        """Whether a loop has carried data to a read that was taken for an index."""
        late, self.counters = self.counters & self.data, set()
        return bool(late)

    def is_data(self, expr: ir.Expr) -> bool:
        """Whether `expr`, whose parts are already sealed, is data and not an index."""
        if type(expr) in BINARY:
            return False
        if (dtype := dtype_of(expr)) not in _INDEX_DTYPES:
            return _is_scalar(expr)
        if not dtype:
            return False
        match expr:
            case ir.Var():
                return expr in self.data
            case ir.TensorLoad() if _may_count(expr.source) and expr.source not in self.data:
                self.counters.add(expr.source)
                return False
            case ir.Call():
                is_bits = op_name(expr) == "tirx.reinterpret"
                return is_bits or kind_of(expr) is not None or any(map(self.is_data, expr.args))
            case tirx.Select():
                return self.is_data(expr.true_value) or self.is_data(expr.false_value)
        return isinstance(expr, ir.TensorLoad | tirx.Let)

    def _operation(self, node: ir.Expr, *operands: ir.Expr) -> ir.Expr:
        kind, dtype = type(node), dtype_of(operands[0])
        if dtype in _INDEX_DTYPES:
            named = (operand for operand in operands if not isinstance(operand, tirx.IntImm))
            is_data = any(map(self.is_data, named)) or is_hashing(node) or _shifts_far(node)
            if dtype != "bool" and not is_data:
                return node
        elif not _is_scalar(node):
            return node
        if kind is tirx.BitwiseNot and dtype == "bool":
            return tirx.Not(*operands)
        is_native = self.has_16_bit_floats and dtype in HALVES
        wide = dtype if is_native and kind in (tirx.Add, tirx.Sub, tirx.Mul) else _widened(dtype)
        operands = tuple(_cast(operand, wide) for operand in operands)
        if kind in COMPARISONS:
            return sealed(kind, "bool", *operands)
        return _cast(sealed(kind, wide, *operands), dtype)

    def _conversion(self, cast: tirx.Cast) -> ir.Expr:
        is_data = _is_scalar(cast) and (self.is_data(cast) or self.is_data(cast.value))
        return _cast(cast.value, dtype_of(cast)) if is_data else cast

    def _call(self, call: ir.Call) -> ir.Expr:
        name, dtype = op_name(call), dtype_of(call)
        if _is_choice(call):
            return _choice(call, tirx.if_then_else, *call.args)
        if name == "tirx.reinterpret":
            return call if self.has_16_bit_floats else _bits_of_bfloat16(call)
        if name in ("tirx.popcount", "prim.clz") and _is_scalar(call):
            return _count_of_bits(call)
        is_maths = name.startswith("tirx.") and name.count(".") == 1 and "float" in dtype
        if not (is_maths and call.args and _is_pure(call) and _is_scalar(call)):
            return call
        if any(dtype_of(argument) != dtype for argument in call.args):
            return call
        wide = _widened(dtype)
        arguments = [_cast(argument, wide) for argument in call.args]
        if name == "tirx.sigmoid":
            return _cast(self.run(shared(_sigmoid, *arguments)), dtype)
        if (function := name.removeprefix("tirx.")) in self.from_libm:
            function += "f" * (wide == "float32")
            return _cast(tirx.call_pure_extern(wide, function, *arguments), dtype)
        return _cast(ir.Call(call.op, arguments, ret_ty=wide), dtype)

    def _let(self, let: tirx.Let) -> ir.Expr:
        return tirx.Let(let.var, _opaque(let.value), let.body)

    def _bind(self, bind: tirx.Bind) -> tirx.Stmt:
        if not self.is_data(bind.value):
            return bind
        self.data.add(bind.var)
        return tirx.Bind(bind.var, _opaque(bind.value))

    def _store(self, store: tirx.BufferStore) -> tirx.Stmt:
        if _may_count(store.buffer) and self.is_data(store.value):
            self.data.add(store.buffer)
        return store


def _with_wide_scalars(func: tirx.PrimFunc) -> tirx.Stmt:
    """The body, with a 32-bit copy of each narrow scalar parameter, as a kernel must be passed."""
    scalars = (x for x in func.params if _is_scalar(x) and x.ty.dtype.bits < 32)
    wide = {x: ir.Var(x.name, _widened(dtype_of(x))) for x in scalars}
    if not wide:
        return func.body
    body = substitute(func.body, {x: tirx.Cast(x.ty, copy) for x, copy in wide.items()})
    copies = (tirx.Bind(copy, _opaque(_cast(x, dtype_of(copy)))) for x, copy in wide.items())
    return seq(copies, body)


def _with_sealed_hashes(func: tirx.PrimFunc, scalars: set[ir.Var], has_counters: bool) -> tirx.Stmt:
    """The body, with those of each stored value, and of each condition that reads a tensor."""
    tensors = set(func.params)

    def store(stmt: tirx.BufferStore, _: object) -> tirx.Stmt:
        value = _seal_hashes(stmt.value, scalars, has_counters and _may_count(stmt.buffer))
        if value.same_as(stmt.value):
            return stmt
        return tirx.BufferStore(stmt.buffer, value, stmt.indices, span=stmt.span)

    def branch(stmt: tirx.IfThenElse | tirx.While, walk: tvm_ffi.StructuralMutator) -> tirx.Stmt:
        stmt = walk.default_mutate(stmt)
        if tensors.isdisjoint(x.source for x in collect(stmt.condition, ir.TensorLoad)):
            return stmt
        bodies = [stmt.body] if isinstance(stmt, tirx.While) else [stmt.then_case, stmt.else_case]
        return type(stmt)(_seal_hashes(stmt.condition, scalars, False), *bodies, span=stmt.span)

    edits = [(tirx.BufferStore, store), ((tirx.IfThenElse, tirx.While), branch)]
    return tvm_ffi.structural_mutate(_with_wide_scalars(func), edits)


def _seal_hashes(value: ir.Expr, scalars: set[ir.Var], is_counter: bool) -> ir.Expr:
    """Seal the integer arithmetic of a value that is unlike an index's, so that it wraps.

    That is a shift, a large product or an unsigned cast, and anything made of `scalars`, the
    parameters that are no sizes. So is a division by anything but a constant, since the divisor may
    be zero.
    """

    def parameter(var: ir.Var, _: object) -> ir.Expr:
        return _opaque(var) if var in scalars and dtype_of(var) in _INDEX_DTYPES else var

    def mark(node: ir.Expr, mutator: tvm_ffi.StructuralMutator) -> ir.Expr:
        node = mutator.default_mutate(node)
        if dtype_of(node) not in _INTEGERS:
            return node
        if isinstance(node, tirx.Cast):
            return _cast(node.value, dtype_of(node)) if dtype_of(node)[0] == "u" else node
        if isinstance(node, DIVISIONS):
            if is_counter or (isinstance(node.b, tirx.IntImm) and node.b.value):
                return node
        elif not isinstance(node, tirx.LShift) and any(map(_is_small, (node.a, node.b))):
            return node
        return sealed(type(node), dtype_of(node), node.a, node.b)

    # The mutator takes far longer over each kind of node that it is given than over a value.
    kinds = tuple({type(x) for x in collect(value, _HASHING) if dtype_of(x) in _INTEGERS})
    if not (kinds or scalars):
        return value
    edits = [(ir.TensorLoad, lambda load, _: load), (ir.Var, parameter), (kinds, mark)]
    return tvm_ffi.structural_mutate(value, edits)


def _choice(node: ir.Expr, make: Callable, condition: ir.Expr, *sides: ir.Expr) -> ir.Expr:
    """The choice, with a name for a condition that holds many more.

    TVM simplifies a condition again for each side, so nested ones would take exponential time.
    """
    inner = filter(_is_choice, collect(condition, (tirx.Select, ir.Call)))
    if len(list(inner)) <= _MOST_NESTED_CHOICES or not _is_scalar(condition):
        return node
    holds = ir.Var("holds", "bool")
    return tirx.Let(holds, sealed(tirx.Cast, "bool", condition), make(holds, *sides))


def _selection(node: tirx.Select) -> ir.Expr:
    return _choice(node, tirx.Select, node.condition, node.true_value, node.false_value)


def _is_choice(expr: ir.Expr) -> bool:
    return isinstance(expr, tirx.Select) or op_name(expr).endswith(".if_then_else")


def _shifts_far(expr: ir.Expr) -> bool:
    """Whether `expr` may shift 64 bits by 32 or more. TVM would narrow a small operand to 32."""
    if not isinstance(expr, tirx.LShift | tirx.RShift) or expr.ty.dtype.bits < 64:
        return False
    return not (isinstance(expr.b, tirx.IntImm) and expr.b.value < 32)


def _is_small(factor: ir.Expr) -> bool:
    if isinstance(factor, tirx.Select):
        return _is_small(factor.true_value) and _is_small(factor.false_value)
    if isinstance(factor, tirx.Cast):
        return dtype_of(factor.value) == "bool"
    if isinstance(factor, tirx.BitwiseAnd):
        return _is_small(factor.b)
    return isinstance(factor, tirx.IntImm) and abs(factor.value) <= LARGEST_INDEX_FACTOR


def _cast(value: ir.Expr, dtype: str) -> ir.Expr:
    source = dtype_of(value)
    if source == dtype:
        return value
    if _widened(source) == "float32" != source:
        return _cast(tirx.Cast("float32", value), dtype)  # which is exact
    if _widened(dtype) == "float32" != source and (source, dtype) != ("float64", "float16"):
        value = sealed(tirx.Cast, "float32", value)
        return _cast(value, dtype)
    return sealed(ToBfloat16 if dtype == "bfloat16" else tirx.Cast, dtype, value)


def _constant(constant: tirx.FloatImm) -> ir.Expr:
    """Round a constant to its type, or hide it if it is -0, which TVM would exchange for 0."""
    is_negative_zero = constant.value == 0 and math.copysign(1, constant.value) < 0
    return _opaque(constant) if is_negative_zero else round_constant(constant)


def _opaque(value: ir.Expr) -> ir.Expr:
    """The value, in a form that TVM does not copy into the uses of a variable."""
    if not _is_scalar(value) or (isinstance(value, ir.Call) and kind_of(value)):
        return value
    return sealed(tirx.Cast, dtype_of(value), value)


def _sigmoid(x: ir.Expr) -> ir.Expr:
    """A sigmoid that keeps small results. TVM's gives zero as soon as `exp(-x)` overflows."""
    one, zero = (tirx.const(value, dtype_of(x)) for value in (1, 0))
    small = tirx.exp(tirx.Sub(zero, tirx.abs(x)))
    return shared(lambda e: tirx.Div(tirx.Select(tirx.LT(x, zero), e, one), one + e), small)


def _count_of_bits(call: ir.Call) -> ir.Expr:
    """`popcount` or `clz` of any integer, by way of the unsigned words that TVM can count."""
    bits = call.args[0].ty.dtype.bits
    word = _cast(_cast(call.args[0], f"uint{bits}"), f"uint{max(bits, 32)}")
    if op_name(call) == "tirx.popcount":
        return _cast(tirx.popcount(word), dtype_of(call))

    def leading_zeros(word: ir.Expr) -> ir.Expr:  # LLVM leaves those of zero undefined.
        is_zero = sealed(tirx.EQ, "bool", word, tirx.const(0, dtype_of(word)))
        count = sealed(tirx.Sub, "int32", tirx.clz(word), tirx.const(max(32 - bits, 0)))
        return tirx.Select(is_zero, tirx.const(bits), count)

    return shared(leading_zeros, word)


def _bits_of_bfloat16(call: ir.Call) -> ir.Expr:
    """Take a bfloat16's bits from the upper half of a float32, as which TVM retypes it."""
    if dtype_of(call.args[0]) != "bfloat16" or not _is_scalar(call):
        return call
    bits = tirx.reinterpret("uint32", tirx.Cast("float32", call.args[0]))
    upper = sealed(tirx.RShift, "uint32", bits, tirx.const(16, "uint32"))
    return tirx.reinterpret(call.ty, _cast(upper, "uint16"))


def _widened(dtype: str) -> str:
    """The type of 32 bits or more in which we compute with `dtype`."""
    if dtype.endswith(("int32", "int64", "float32", "float64")):
        return dtype
    return "float32" if "float" in dtype else "int32"


def _has_16_bit_floats(target: Target) -> bool:
    if target.kind.name != "cuda":
        return False
    return int(architecture(target).removeprefix("sm_").rstrip("af")) >= _FIRST_WITH_BFLOAT16


def _has_bfloat16(expr: ir.Expr) -> bool:
    return "bfloat16" in map(dtype_of, collect(expr, ir.Expr))


def _is_scalar(expr: Any) -> bool:
    return isinstance(ty := getattr(expr, "ty", None), ir.PrimType) and ty.is_scalar()


def _may_count(buffer: tirx.Buffer) -> bool:
    """Whether a buffer may hold an index: it is a scalar, or a ring's slot and phase."""
    sizes = [getattr(extent, "value", None) for extent in buffer.shape]
    return buffer.scope() == "local" and sizes in ([1], [2])


def _is_pure(call: ir.Call) -> bool:
    return bool(call.op.get_attr("TCallEffectKind") == tirx.CallEffectKind.Pure.value)
