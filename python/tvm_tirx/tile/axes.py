"""Brings an axis of any tile to one of a matrix, which is where the IR scans and reduces."""

from dataclasses import dataclass

from tvm import tirx

from . import shapes
from .arrays import reshape, transpose
from .storage import buffer_of
from .values import Tile


@dataclass(frozen=True)
class MatrixAxis:
    """With its axes in `order`, a tile is a `matrix` whose own `axis` is the one that is wanted."""

    order: tuple[int, ...]
    shape: shapes.Shape  # in that order
    matrix: tuple[int, int]
    axis: int

    @classmethod
    def of(cls, x: Tile, axis: int) -> "MatrixAxis":
        order = tuple(range(x.ndim))
        if x.transposed is not None:
            order = 1, 0
        elif 0 < axis < x.ndim - 1:
            order = (*order[:axis], *order[axis + 1 :], axis)
        shape = tuple(x.shape[at] for at in order)
        down = x.matrix[1] == 1 if x.ndim == 1 else order[0] == axis
        return cls(order, shape, shapes.as_matrix(shape, 1 if down else -1), 0 if down else 1)

    @property
    def reduced(self) -> tuple[int, int]:
        return (self.matrix[0], 1) if self.axis else (1, self.matrix[1])

    def buffer(self, x: Tile, name: str) -> tirx.Buffer:
        return buffer_of(transpose(x, self.order), name, self.matrix)

    def restored(self, x: Tile) -> Tile:
        """A tile with the matrix's shape, in that of the original."""
        inverse = [self.order.index(at) for at in range(len(self.order))]
        return transpose(reshape(x, self.shape), inverse)
