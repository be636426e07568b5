"""Finds the loops that threads can share: their iterations are independent but for totals."""

from dataclasses import dataclass

import tvm_ffi
from tvm import ir, tirx
from tvm.ir import Expr
from tvm.tirx import Buffer, BufferStore, For, Stmt

from ..ir.build import identity, when
from ..ir.rewrite import collect, dtype_of, variables
from ..tile_ir.copies import is_inside
from . import syntax
from .grid import IterationSpace, new_buffer
from .independence import hoist_independent
from .speculation import speculated

# By the operation that takes in a term, the one that joins two partial results.
_JOINS = {tirx.Add: tirx.Add, tirx.Sub: tirx.Add, tirx.Min: tirx.Min, tirx.Max: tirx.Max}
_DTYPES = {"float16", "bfloat16", "float32", "float64", "bool"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


@dataclass(frozen=True, eq=False)
class Total:
    """A store `element = element + term`, or the same with `-`, `min` or `max`."""

    store: BufferStore
    term: Expr

    @classmethod
    def of(cls, store: BufferStore) -> "Total | None":
        value, element = store.value, tirx.BufferLoad(store.buffer, store.indices)
        if type(value) not in _JOINS or dtype_of(value) not in _DTYPES:
            return None
        if tvm_ffi.structural_equal(value.a, element):
            return cls(store, value.b)
        is_swapped = not isinstance(value, tirx.Sub) and tvm_ffi.structural_equal(value.b, element)
        return cls(store, value.a) if is_swapped else None

    @property
    def dtype(self) -> str:
        return dtype_of(self.store.value)

    @property
    def identity(self) -> Expr:
        return identity(_JOINS[type(self.store.value)], self.dtype)

    def take(self, partial: ir.TensorLoad, term: Expr) -> Stmt:
        """Adds a term to a partial result."""
        return BufferStore(partial.source, type(self.store.value)(partial, term), partial.indices)

    def join(self, into: ir.TensorLoad, partial: Expr) -> Stmt:
        joined = _JOINS[type(self.store.value)](into, partial)
        return BufferStore(into.source, joined, into.indices)

    def finish(self, partial: Expr) -> Stmt:
        """Adds the result of all the terms to the element, though the store may never have run."""
        buffer, indices = self.store.buffer, speculated(self.store.indices)
        element = tirx.BufferLoad(buffer, indices)
        return when(is_inside(buffer, indices), self.join(element, partial))


@dataclass(frozen=True, eq=False)
class SharedLoops:
    """Loops, and a body that takes the terms of each total into a register of its own."""

    space: IterationSpace
    body: Stmt
    totals: dict[Buffer, Total]  # by that register

    @classmethod
    def of(cls, nest: Stmt, aliased: set[Buffer]) -> "SharedLoops | None":
        if not isinstance(nest, For):
            return None
        totals: dict[Buffer, Total] = {}
        private = syntax.defined(nest)
        varying = private | syntax.written(nest)
        uses = syntax.accesses(nest)

        def to_register(store: BufferStore) -> Stmt:
            total, buffer = Total.of(store), store.buffer
            if total is None or len(uses[buffer]) != 2 or buffer in private:
                return store
            if buffer in aliased or not varying.isdisjoint(variables(store.indices)):
                return store
            partial = new_buffer(f"{buffer.name}_part", [1], total.dtype, "local")
            totals[partial] = total
            return total.take(partial[0], total.term)

        nest = tvm_ffi.structural_map(nest, (BufferStore, to_register))
        loops, body = hoist_independent(nest, aliased, ignored=set(totals))
        return cls(IterationSpace(loops), body, totals) if loops else None

    @property
    def is_contiguous(self) -> bool:
        """Whether neighbouring iterations read neighbouring elements, in most of its reads."""
        counters = {loop.loop_var for loop in self.space.loops}
        loads = [x for x in collect(self.body, ir.TensorLoad) if counters & variables(x.indices)]
        return 2 * sum(runs_along(load, counters) for load in loads) > len(loads) or not loads


def runs_along(load: ir.TensorLoad, counters: set[ir.Var]) -> bool:
    """Whether one of the loops moves the last index."""
    return not counters.isdisjoint(variables(list(load.indices)[-1:]))
