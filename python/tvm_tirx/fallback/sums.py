"""Starts each reduction before its loops, and carries sums written in 16 bits in fp32.

for k, i:                               for i:
    C[i] += A[i, k]      ->                 C_sum = float32(C[i])
                                            for k: C_sum += float32(A[i, k])
                                            C[i] = float16(C_sum)
"""

from typing import Any

import tvm_ffi
from tvm import tirx
from tvm.ir import Expr, TensorLoad
from tvm.tirx import Buffer, BufferStore, Cast, For, Stmt

from ..arithmetic.number_formats import HALVES
from ..ir import collect, dtype_of, seq, variables, when
from ..tile_ir.copies import is_inside
from . import syntax
from .independence import hides_effects, hoist_independent
from .speculation import speculated


def carry_sums(body: Stmt, aliased: set[Buffer]) -> Stmt:
    """Reorders plain loops so that each sum runs innermost, and gives it an fp32 register."""

    def visit(loop: For, mutator: tvm_ffi.StructuralMutator) -> Stmt:
        if not sums_in_16_bits(loop) and not collect(loop, tirx.IfThenElse):
            return loop
        if syntax.launches_threads(loop):
            return mutator.default_mutate(loop)
        outer, inner = hoist_independent(loop, aliased)
        if outer:
            return syntax.wrap(outer, mutator.mutate(inner))
        if (peeled := _peel_start(loop)) is not None:
            return mutator.mutate(peeled)
        if not hides_effects(loop, aliased):
            for store in sums_in_16_bits(loop):
                is_fixed = syntax.is_invariant([store.buffer, store.indices], syntax.defined(loop))
                if is_fixed and syntax.only_accesses(loop, store.buffer, store.indices):
                    return _carry_in_register(loop, store, mutator)
        return mutator.default_mutate(loop)

    return tvm_ffi.structural_mutate(body, (For, visit))


def _is_16_bit_sum(store: BufferStore) -> bool:
    """Whether it adds to the 16-bit element that it overwrites."""
    if dtype_of(store.buffer) not in HALVES:
        return False
    element = tirx.BufferLoad(store.buffer, store.indices)
    terms = _terms(store.value)
    return len(terms) > 1 and any(tvm_ffi.structural_equal(term, element) for term in terms)


def _redirect(node: Stmt, narrow: Buffer, wide: Buffer) -> Stmt:
    """Keeps an element of a 16-bit buffer in an fp32 register. Only the sum sees the extra bits."""

    def load(old: TensorLoad) -> Expr:
        return Cast(narrow.dtype, wide[0]) if old.source.same_as(narrow) else old

    def store(old: BufferStore) -> Stmt:
        if not old.buffer.same_as(narrow):
            return old
        return BufferStore(wide, _widen(old.value, wide), [0])

    return tvm_ffi.structural_map(node, [(TensorLoad, load), (BufferStore, store)])


def sums_in_16_bits(node: Any) -> list[BufferStore]:
    return list(filter(_is_16_bit_sum, collect(node, BufferStore)))


def _terms(expr: Expr) -> list[Expr]:
    if isinstance(expr, tirx.Add):
        return _terms(expr.a) + _terms(expr.b)
    if isinstance(expr, tirx.Sub):
        return [*_terms(expr.a), expr]  # which stands for the negated term
    if isinstance(expr, Cast) and dtype_of(expr) in (*HALVES, "float32"):
        return _terms(expr.value)
    return [expr]


def _widen(expr: Expr, total: Buffer) -> Expr:
    """The value in fp32, with no rounding of products or of the running total.

    A sum within a term, as in `total += (x + c) - c`, is rounded as it is written.
    """
    has_total = total in variables(expr)
    is_partial_sum = has_total and isinstance(expr, tirx.Add | tirx.Sub)
    if (is_partial_sum or isinstance(expr, tirx.Mul)) and "float" in dtype_of(expr):
        return type(expr)(_widen(expr.a, total), _widen(expr.b, total))
    if has_total and isinstance(expr, Cast):
        return _widen(expr.value, total)
    return expr.astype("float32")


def _peel_start(nest: For) -> Stmt | None:
    """Moves `if k == 0: total = start` out of the loops, which leaves a plain reduction."""
    loops, body = syntax.perfect_nest(nest)
    start, *rest = tirx.stmt_list(body)
    if not isinstance(start, tirx.IfThenElse) or start.else_case is not None or not rest:
        return None
    stores = tirx.stmt_list(start.then_case)
    counters = {loop.loop_var for loop in loops}
    if not all(isinstance(store, BufferStore) for store in stores) or counters & variables(stores):
        return None
    extents = [loop.extent for loop in loops]
    zeroed = set(map(_tested_for_zero, syntax.conjuncts(start.condition)))
    if zeroed != counters or not syntax.is_invariant(extents, counters):
        return None
    runs = tirx.all(*(extent > 0 for extent in extents))
    return seq(when(runs, stores), syntax.wrap(loops, seq(rest)))


def _tested_for_zero(test: Expr) -> Expr:
    """The `x` of `x == 0`. Any other test stands for itself."""
    is_constant = isinstance(test, tirx.EQ) and isinstance(test.b, tirx.IntImm)
    return test.a if is_constant and test.b.value == 0 else test


def _carry_in_register(loop: For, store: BufferStore, mutator: tvm_ffi.StructuralMutator) -> Stmt:
    buffer, indices = store.buffer, speculated(store.indices)
    total = tirx.decl_buffer((1,), "float32", f"{buffer.name}_sum", scope="local", layout=None)
    # The loop may guard its accesses, and the load and store that we add stand outside it.
    inside = is_inside(buffer, indices)
    read = BufferStore(total, Cast("float32", tirx.BufferLoad(buffer, indices)), [0])
    write = BufferStore(buffer, Cast(buffer.dtype, total[0]), indices)
    return seq(
        tirx.AllocBuffer(total),
        tirx.IfThenElse(inside, read, None),
        mutator.mutate(_redirect(loop, buffer, total)),
        tirx.IfThenElse(inside, write, None),
    )
