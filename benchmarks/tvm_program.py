"""The program that we compile: a product as a user would write it, with no schedule."""

from suite import Shape
from tvm import te, tirx
from tvm.ir import Expr

import tvm_tirx


def matmul_program(shape: Shape, symbolic_m: bool = False) -> tirx.PrimFunc:
    """`main(A, B, C)`, which sums in fp32 and rounds once."""
    m = tirx.Var("m", "int32") if symbolic_m else shape.m
    batch = shape.batch_axes

    def of_a(row: Expr, depth: Expr) -> tuple[Expr, Expr]:
        return (depth, row) if shape.trans_a else (row, depth)

    def of_b(depth: Expr, column: Expr) -> tuple[Expr, Expr]:
        return (column, depth) if shape.trans_b else (depth, column)

    a = te.placeholder((*batch, *of_a(m, shape.k)), shape.dtype, "A")
    b = te.placeholder((*batch, *of_b(shape.k, shape.n)), shape.dtype, "B")
    k = te.reduce_axis((0, shape.k), "k")

    def element(*index: Expr) -> Expr:
        *outer, i, j = index
        left, right = a[*outer, *of_a(i, k)], b[*outer, *of_b(k, j)]
        return te.sum(left.astype("float32") * right.astype("float32"), k)

    total = te.compute((*batch, m, shape.n), element, "total")
    c = te.compute(total.shape, lambda *index: total[index].astype(shape.dtype), "C")
    return te.create_prim_func([a, b, c])


def default_plan(shape: Shape, arch: str) -> str:
    """The plan that a build chooses, or why it has none."""
    try:
        return str(tvm_tirx.candidate_plans(matmul_program(shape), arch, 1)[0])
    except tvm_tirx.ScheduleError as reason:
        return str(reason)
