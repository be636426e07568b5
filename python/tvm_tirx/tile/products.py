"""Matrix products."""

import operator
from collections.abc import Callable
from dataclasses import replace

from tvm import ir, tirx

from ..tile_ir import ops
from ..tile_ir.mma import E4M3, E8M0
from ..tile_ir.tensors import FP4
from . import dtypes, shapes, values
from .arrays import broadcast_to, positions, rearranged, reshape, zeros
from .maths import arithmetic, astype, comparison, integral, quotient, unfolded, where
from .source import one_of, refuse, repeated
from .storage import Storage, buffer_of, copied, overwrite, stored, tile_of
from .values import Operand, Tile

_FAMILIES = (("float32",), ("float16",), ("bfloat16",), dtypes.NARROW_OPERANDS, ("int8", "uint8"))
_SCALED_OPERANDS = ("float16", "bfloat16", *dtypes.NARROW_OPERANDS)
_SCALES = (E8M0, E4M3, "float32", "uint8")  # uint8 holds the bits of e8m0

type _Operation = Callable[[tirx.Buffer], ops.Dot | ops.ScaledDot]


class _PendingDot(Storage):
    """A dot that is not emitted yet, so that an addend can still become its accumulator."""

    def plus(self, addend: Tile) -> Tile:
        def accumulating(into: tirx.Buffer) -> ops.Dot | ops.ScaledDot:
            assert self.operation
            return replace(self.operation(into), accumulate=True)

        total = Storage(self.matrix, self.dtype, self.name, accumulating, initial=addend)
        return total.tile(self.matrix)

    def takes(self, addend: Tile) -> bool:
        return self.is_pending and (addend.shape, addend.dtype) == (self.matrix, self.dtype)


def dot(
    a: Tile,
    b: Tile,
    acc: Tile | None = None,
    input_precision: str | None = None,
    allow_tf32: bool | None = None,
    max_num_imprecise_acc: int | None = None,
    out_dtype: object = None,
) -> Tile:
    """`a @ b + acc`, in float32, or in int32 for 8-bit integers, for each index of any batch axes.

    The result is then rounded to `out_dtype`. Triton's leave to be less precise is not taken.
    """
    one_of("input_precision", input_precision, (None, "ieee", "tf32", "tf32x3"))
    if out_dtype is not None:
        if isinstance(acc, Tile) and acc.dtype == dtypes.checked(out_dtype):
            acc = astype(acc, dtypes.widened(acc.dtype))
        return astype(dot(a, b, acc), out_dtype)
    if max(values.checked(x, "a dot's operand").ndim for x in (a, b)) > 2:
        return _batched(a, b, acc)
    matrix, dtype = _result_shape(a, b), _result_dtype(a, b)
    (left, flip_a), (right, flip_b) = _operand(a, "lhs"), _operand(b, "rhs")
    return _product(matrix, dtype, acc, lambda d: ops.Dot(d, left, right, False, flip_a, flip_b))


def _batched(a: Tile, b: Tile, acc: Tile | None) -> Tile:
    """Multiply all the rows of `a` by each matrix of `b`, and keep those of its own batch.

    So A and the result stay where they are, and short matrices together fill an MMA's rows.
    """
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-2]:
        refuse(f"a dot takes shapes (..., M, K) and (..., K, N), not {a.shape} and {b.shape}")
    batch = shapes.broadcast(a.shape[:-2], b.shape[:-2])
    rows, (depth, columns) = a.shape[-2], b.shape[-2:]
    shape, dtype = (*batch, rows, columns), _result_dtype(a, b)
    if acc is not None and (values.checked(acc, "acc").shape, acc.dtype) != (shape, dtype):
        refuse(f"this dot gives a {dtype} tile of shape {shape}, but acc is {acc}")
    left = reshape(broadcast_to(a, (*batch, rows, depth)), -1, depth)
    addend = None if acc is None else reshape(acc, -1, columns)
    if b.numel == depth * columns:
        return reshape(dot(left, reshape(b, depth, columns), addend), shape)
    left = tile_of(buffer_of(left, "lhs", (left.shape[0], depth)))
    right = stored(reshape(broadcast_to(b, (*batch, depth, columns)), -1, depth, columns))
    matrix = left.shape[0], columns
    total = copied(zeros(matrix, dtype) if addend is None else addend, "dot", matrix)
    owner = integral(quotient, positions(matrix, 0), rows)

    def multiply(number: ir.Expr) -> None:
        product = stored(dot(left, rearranged(right, (depth, columns), lambda at: (number, *at))))
        overwrite(total, where(comparison(tirx.EQ, owner, number), add(total, product), total))

    repeated(right.shape[0], multiply)
    return reshape(total, shape)


def _result_dtype(a: Tile, b: Tile) -> str:
    if not any(a.dtype in family and b.dtype in family for family in _FAMILIES):
        refuse(
            "a dot takes two tiles of float16, of bfloat16, of float32, of 8-bit integers, or of "
            f"floats of 8 bits or fewer, not {a.dtype} and {b.dtype}; use `astype`"
        )
    return "float32" if dtypes.is_float(a.dtype) else "int32"


def dot_scaled(
    a: Tile, a_scale: Tile | None, b: Tile, b_scale: Tile | None, acc: Tile | None = None
) -> Tile:
    """A dot with a scale for each block of K. The scales are M x blocks and N x blocks, or None."""
    matrix = _result_shape(a, b)
    if a.dtype not in _SCALED_OPERANDS or b.dtype not in _SCALED_OPERANDS:
        refuse(f"a scaled dot takes floats of 16 bits or fewer, not {a.dtype} and {b.dtype}")
    scales = (a_scale, b_scale)
    given = zip(scales, matrix, strict=True)
    blocks = {_block(x, rows, a.shape[1]) for x, rows in given if x is not None}
    for x, operand in zip(scales, (a, b), strict=True):
        if x is not None and x.dtype == E4M3 and operand.dtype != FP4:
            refuse(f"only fp4 takes scales of e4m3; use e8m0 for {operand.dtype}")
    if len(blocks) > 1:
        refuse(f"both scales need the same block size, not {min(blocks)} and {max(blocks)}")
    (left, flip_a), (right, flip_b) = _operand(a, "lhs"), _operand(b, "rhs")
    held = [x if x is None else buffer_of(x, "scales", shapes.as_matrix(x.shape)) for x in scales]

    def operation(result: tirx.Buffer) -> ops.ScaledDot:
        block = min(blocks, default=ops.ScaledDot.block)
        return ops.ScaledDot(result, left, right, False, flip_a, flip_b, held[0], held[1], block)

    return _product(matrix, "float32", acc, operation)


def add(a: Operand, b: Operand) -> Tile:
    """`a + b`. If one term is a pending dot, it accumulates into the other."""
    if isinstance(a, Tile) and isinstance(b, Tile) and a.shape == b.shape:
        for term, addend in ((b, a), (a, b)):
            if isinstance(term.storage, _PendingDot) and term.storage.takes(addend):
                return term.storage.plus(addend)
    return arithmetic(unfolded(tirx.Add, operator.add), a, b)


def _product(matrix: tuple[int, int], dtype: str, acc: Tile | None, dot: _Operation) -> Tile:
    product = _PendingDot(matrix, dtype, "dot", dot)
    if acc is None:
        return product.tile(matrix)
    if not product.takes(values.checked(acc, "acc")):
        refuse(f"this dot gives {product.tile(matrix)}, but acc is {acc}")
    return product.plus(acc)


def _result_shape(a: Tile, b: Tile) -> tuple[int, int]:
    ranks = [values.checked(x, "a dot's operand").ndim for x in (a, b)]
    if ranks != [2, 2] or a.shape[1] != b.shape[0]:
        refuse(f"a dot takes shapes (M, K) and (K, N), not {a.shape} and {b.shape}")
    return a.shape[0], b.shape[1]


def _operand(x: Tile, name: str) -> tuple[tirx.Buffer, bool]:
    """The buffer of a dot's operand, and whether the dot must read it transposed."""
    plain = x if x.transposed is None else x.transposed
    return buffer_of(plain, name, shapes.as_matrix(plain.shape)), plain is not x


def _block(scales: Tile, rows: int, depth: int) -> int:
    if values.checked(scales, "a scale").dtype not in _SCALES:
        refuse(f"scales must be {' or '.join(_SCALES)}, not {scales.dtype}")
    if scales.shape[:-1] != (rows,) or depth % scales.shape[1]:
        refuse(f"these scales need the shape ({rows}, {depth} / block size), not {scales.shape}")
    if scales.dtype == "float32" and scales.shape[1] > 1:
        refuse(f"float32 scales take one column, not {scales.shape[1]}; dot a block at a time")
    return depth // scales.shape[1]
