"""Matmuls, which read a transposed operand where it lies and sum in float32."""

import numpy as np
import tvm
from tvm import ir, relax, te

from ...backend.cuda.hardware import TMA
from ..graphs import transposed
from .definition import Index, Legaliser, OpCall, bits_of, broadcast, dtype_of, tensor, wide_dtype

_LEAST_PADDED = 64  # elements of a row


def _matmul(builder: relax.BlockBuilder, call: relax.Call) -> ir.Expr:
    (left, left_order), (right, right_order) = (_last_two_swapped(builder, x) for x in call.args)

    def matmul(shape: Index, a: te.Tensor, b: te.Tensor) -> te.Tensor:
        step, dtype = te.reduce_axis((0, a.shape[left_order[-1]]), "k"), wide_dtype(dtype_of(call))
        batch_rank = len(shape) - (a.ndim > 1) - (b.ndim > 1)

        def read(x: te.Tensor, order: list[int], batch: Index, matrix: Index) -> ir.Expr:
            index = [*broadcast(x.shape[:-2], batch), *matrix]
            return x(*(index[axis] for axis in order)).astype(dtype)

        def total(at: Index) -> ir.Expr:
            batch, rest = at[:batch_rank], at[batch_rank:]
            row, column = rest[: a.ndim > 1], rest[a.ndim > 1 :]
            term = read(a, left_order, batch, [*row, step.var])
            return te.sum(term * read(b, right_order, batch, [step.var, *column]), step)

        totals = tensor(shape, total, "matmul")
        op = OpCall(call.attrs, shape, dtype_of(call))
        return totals if dtype == op.dtype else op.result(lambda at: totals(*at))

    return builder.call_te(matmul, call.ty.shape, left, _padded(right))


def _padded(x: ir.Expr) -> ir.Expr:
    """Give a constant matrix rows that TMA can address, so that no call need copy it."""
    if not (isinstance(x, ir.GenericConst) and x.ty.ndim == 2 and bits_of(x) >= 8):
        return x
    rest = -int(x.ty.shape[1]) % (TMA.alignment_bytes * 8 // bits_of(x))
    if not rest or int(x.ty.shape[1]) < _LEAST_PADDED:
        return x
    return relax.const(tvm.runtime.tensor(np.pad(x.value.numpy(), [(0, 0), (0, rest)])))


def _last_two_swapped(builder: relax.BlockBuilder, x: ir.Expr) -> tuple[ir.Expr, list[int]]:
    """The tensor to read for an operand, and where that has each of the operand's axes."""
    same = list(range(x.ty.ndim))
    swapped = same[:-2] + same[-2:][::-1]
    source, order = transposed(builder, x)
    return (source, swapped) if order == swapped else (x, same)


LEGALISERS: dict[str, Legaliser] = {"matmul": _matmul}
