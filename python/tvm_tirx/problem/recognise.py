"""The entry points, which run the steps from plain loops to a `Problem`."""

from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import replace

from tvm import ir, tirx
from tvm.tirx import PrimFunc

from ..errors import Unsupported
from .check import check_independence, check_operands, check_writes
from .emit import emit
from .execute import Executor
from .guards import without_tail_guard
from .maxima import space_with_maxima
from .memory import Write
from .problem import Output, Problem
from .roles import assign_roles, row_kernel_of
from .tensor import SymbolicTensor
from .value import RUNS, STARTS, TRUE, Apply, Sum, Value
from .windows import with_windows

# Set on a function, it lets `C = C + product` leave the addition to L2, which flushes subnormals.
ADD_IN_MEMORY = "tvm_tirx.add_in_memory"


def recognise(func: PrimFunc) -> Problem:
    """The contractions and epilogue that `func` provably computes; else raises `Unsupported`."""
    with bounded_depth():
        return product_of(func, Executor(func).execute(func.body))


def product_of(
    func: PrimFunc,
    writes: Sequence[Write],
    guarded: Set[SymbolicTensor] = frozenset(),
    is_part: bool = False,
) -> Problem:
    """The problem that makes the writes. A condition may have kept loads of `guarded` in bounds."""
    writes = [replace(w, value=w.value.rewrite(without_tail_guard)) for w in _as_sums(writes)]
    writes = [replace(w, value=with_windows(w.value, is_part)) for w in writes]
    check_writes(writes, needs_a_sum=True, guarded=guarded)
    space = space_with_maxima(writes)
    check_operands(space)
    check_independence(space)
    problem = emit(func, assign_roles(space))
    if func.attrs.get(ADD_IN_MEMORY) and len(problem.outputs) == 1:
        return replace(problem, outputs=(_added_in_memory(*problem.outputs),))
    return problem


def _added_in_memory(output: Output) -> Output:
    """A load of an output is of the element that is stored, so `old + term` need not load it."""
    value, tensor = output.value, output.target.buffer
    is_sum = isinstance(value, tirx.Add) and tensor.dtype == "float32" and not output.by_block
    if is_sum and isinstance(value.a, ir.TensorLoad) and value.a.source.same_as(tensor):
        return replace(output, value=value.b, adds=True)
    return output


def _as_sums(writes: Sequence[Write]) -> list[Write]:
    """The tensor cores start each sum, at zero, even if it is empty."""

    def rule(node: Value) -> Value:
        match node:
            case Apply(operator=tirx.Add, operands=(start, Sum() as total)) if start.is_zero():
                return total
        return TRUE if node.is_a(RUNS) else node.children[0] if node.is_a(STARTS) else node

    return [replace(write, value=write.value.rewrite(rule)) for write in writes]


def recognise_any(func: PrimFunc) -> Problem:
    """Like `recognise`, but a function with no contraction may be a row kernel."""
    try:
        return recognise(func)
    except Unsupported as no_product:
        try:
            with bounded_depth():
                writes = _as_sums(Executor(func).execute(func.body))
                check_writes(writes, needs_a_sum=False)
                row_kernel = row_kernel_of(writes)
                check_independence(row_kernel.space)
                return emit(func, row_kernel)
        except Unsupported as no_row_kernel:
            reasons = dict.fromkeys(map(str, (no_product, no_row_kernel)))
            raise Unsupported(", and ".join(reasons)) from None


@contextmanager
def bounded_depth() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise Unsupported("the function's statements or expressions nest too deeply") from None
