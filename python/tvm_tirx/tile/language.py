"""Tile operations for use inside TVMScript."""

from collections.abc import Sequence

from tvm import ir, tirx
from tvm.script import tirx as T

from . import ops


def alloc(shape: tuple[int, int], dtype: str) -> tirx.Buffer:
    """A tile that lives until the end of the enclosing block."""
    return T.alloc_buffer(shape, dtype, scope="tile", layout=None)


def load(
    tile: tirx.Buffer, tensor: tirx.Buffer, origin: Sequence[ir.Expr], eviction: str = "normal"
) -> ir.Call:
    """Fill `tile` from the last two dimensions of `tensor`, with zeros beyond its edges."""
    return ops.Load(tile, tensor, tuple(origin), eviction).call()


def store(
    tile: tirx.Buffer, tensor: tirx.Buffer, origin: Sequence[ir.Expr], transpose: bool = False
) -> ir.Call:
    """Write `tile`, or its transpose, to the last two dimensions of `tensor`, up to its edges."""
    return ops.Store(tile, tensor, tuple(origin), transpose).call()


def dot(
    result: tirx.Buffer,
    a: tirx.Buffer,
    b: tirx.Buffer,
    accumulate: ir.Expr | bool = False,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> ir.Call:
    """`result = a @ b`, plus the old `result` if `accumulate`."""
    return ops.Dot(result, a, b, accumulate, transpose_a, transpose_b).call()
