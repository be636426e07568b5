"""Running sums and products in float32, and sampling from the running sum of probabilities."""

import math
import operator
from collections.abc import Callable
from functools import partial

from tvm import ir, te, tirx, topi

from ...ir import Code, when
from .definition import (
    Element,
    Index,
    Legaliser,
    OpCall,
    Shape,
    count,
    defined_by,
    int64,
    loops,
    replaced,
    tensor,
    wide_dtype,
    written_by,
)
from .reductions import Rows

type Combine = Callable[[ir.Expr, ir.Expr], ir.Expr]

_LEAST_CHUNK = 128
_MANY_ROWS = 4096  # give even the fallback enough threads, with one for each


def _running(combine: Combine, shape: Shape, axis: int, terms: te.Tensor) -> te.Tensor:
    """The inclusive scan, one step after another."""

    def running(terms: tirx.Buffer, out: tirx.Buffer) -> Code:
        def step(at: Index) -> Code:
            before, term = out[tuple(replaced(at, axis, at[axis] - 1))], terms[tuple(at)]
            later = tirx.BufferStore(out, combine(before, term), at)
            return when(at[axis] > 0, later, tirx.BufferStore(out, term, at))

        return loops(shape, step)

    return written_by(running, [terms], shape, str(terms.dtype))


def scanned(combine: Combine, identity: ir.Expr, x: te.Tensor, axis: int) -> Element:
    """The inclusive scan in the identity's dtype: of each chunk of a row, then of their totals."""
    length, size = x.shape[axis], _LEAST_CHUNK
    if isinstance(length, tirx.IntImm):
        size = max(1, min(length.value, max(size, math.isqrt(length.value))))
        rows = count(replaced(x.shape, axis))
        if combine is operator.add and getattr(rows, "value", 0) >= _MANY_ROWS:
            size = max(1, length.value)  # A row kernel sums whole rows, and reads them once.
    chunks = replaced(x.shape, axis, tirx.ceildiv(length, size))
    shape = [int64(size), *chunks]  # Neighbouring threads take neighbouring elements of a step.

    def term(at: Index) -> ir.Expr:
        place = replaced(at[1:], axis, at[axis + 1] * size + at[0])
        return tirx.if_then_else(place[axis] < length, x(*place).astype(identity.ty), identity)

    within = _running(combine, shape, 0, tensor(shape, term, "terms"))
    totals = tensor(chunks, lambda at: within(size - 1, *at), "totals")
    across = _running(combine, chunks, axis, totals)

    def element(at: Index) -> ir.Expr:
        chunk = at[axis] // size
        before = tirx.if_then_else(chunk > 0, across(*replaced(at, axis, chunk - 1)), identity)
        return combine(before, within(at[axis] % size, *replaced(at, axis, chunk)))

    return element


def _scan(combine: Combine, identity: int, op: OpCall, x: te.Tensor) -> te.Tensor:
    if op.attrs.axis is None:
        x = topi.reshape(x, [count(x.shape)])
    axis = (op.attrs.axis or 0) % x.ndim
    start = tirx.const(identity, "int64" if op.dtype == "bool" else wide_dtype(op.dtype))
    inclusive = scanned(combine, start, x, axis)

    def exclusive(at: Index) -> ir.Expr:
        return tirx.if_then_else(at[axis] > 0, inclusive(replaced(at, axis, at[axis] - 1)), start)

    return op.result(exclusive if op.attrs.exclusive else inclusive)


def _multinomial(op: OpCall, probs: te.Tensor, uniform: te.Tensor, picks: te.Tensor) -> te.Tensor:
    """The first outcome whose running sum passes the uniform sample, or else the last."""
    running = scanned(operator.add, tirx.const(0, wide_dtype(probs.dtype)), probs, 1)
    last = probs.shape[1] - 1

    def outcome(at: Index) -> ir.Expr:
        passes = uniform(at[0], 0) < running([int64(picks(at[0], 0)), at[1]])
        return tirx.Select(passes, at[1], last)

    return op.result(Rows.of([op.shape[0], last + 1], 1).reduce(te.min, outcome, "outcome"))


LEGALISERS: dict[str, Legaliser] = {
    "cumsum": defined_by(partial(_scan, operator.add, 0)),
    "cumprod": defined_by(partial(_scan, operator.mul, 1)),
    "multinomial_from_uniform": defined_by(_multinomial),
}
