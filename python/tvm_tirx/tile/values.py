"""`Tile`, a lazy array. Nothing is emitted until a statement needs it in a buffer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from math import prod
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from tvm import ir, tirx

from ..ir import collect, dtype_of
from . import dtypes, shapes
from .shapes import Indices, Shape
from .source import refuse

if TYPE_CHECKING:
    from .storage import Storage

type Operand = Tile | ir.Expr | dtypes.Literal


@dataclass(frozen=True, eq=False, repr=False)
class Tile:
    """An array of static shape. `methods.py` gives it its operators.

    Attributes:
        element: The value at one index for each axis.
        storage: What holds, or is about to hold, exactly these elements in row-major order.
        as_column: For a vector, whether a column suits it better than a row. None if either does.
        transposed: The tile of which this is the transpose.
        unrounded: The float32 tile of which this is a cast.
        block: For a variable, the parser's scope that declares it.
        weight: About how many nodes the expression of an element has.
    """

    shape: Shape
    dtype: str
    element: Callable[[Indices], ir.Expr]
    storage: "Storage | None" = None
    as_column: bool | None = None
    transposed: "Tile | None" = None
    unrounded: "Tile | None" = None
    block: object = None
    weight: int = 1

    __array_ufunc__ = None  # so that NumPy's scalars leave operators to us

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def matrix(self) -> tuple[int, int]:
        """The two-dimensional shape of the buffer that holds it, or that would."""
        if self.storage:
            return self.storage.matrix
        return shapes.as_matrix(self.shape, 1 if self.ndim == 1 and self.as_column != 0 else -1)

    def __repr__(self) -> str:
        return f"a {self.dtype} tile of shape {self.shape}"

    def __bool__(self) -> NoReturn:
        refuse(f"{self} is not a condition; use `tile.where`, and `&`, `|` and `~` on masks")

    def __iter__(self) -> NoReturn:
        refuse(f"{self} cannot be unpacked or looped over")


def checked(value: object, name: str) -> Tile:
    if not isinstance(value, Tile):
        refuse(f"{name} must be a tile, not `{value}`")
    return value


def scalar(value: Any) -> Operand:
    """Check that a value is a tile or a scalar, and convert NumPy's numbers to Python's."""
    value = value.item() if isinstance(value, np.generic) else value
    value = value.asobject() if hasattr(value, "asobject") else value
    if tirx.is_buffer_var(value):
        refuse(no_pointers(value))
    if not (isinstance(value, Tile | int | float) or ir.is_prim_expr(value)):
        refuse(f"an operand must be a tile or a scalar, not `{value}`")
    return value


def no_pointers(tensor: tirx.Buffer) -> str:
    name, axes = tensor.name, "offsets" if len(tensor.shape) == 1 else "rows, columns"
    return (
        f"{name} is a tensor, and there are no pointers; `tile.load` reads tensors, and takes "
        f"an origin or tiles of indices, as in `tile.load({name}, [{axes}])`"
    )


def common_dtype(*operands: Operand) -> str:
    values = list(map(scalar, operands))
    others = (value for value in values if not isinstance(value, int | float))
    typed = (x.dtype if isinstance(x, Tile) else dtypes.checked(dtype_of(x)) for x in others)
    literals = (value for value in values if isinstance(value, int | float))
    return reduce(dtypes.with_literal, literals, reduce(dtypes.common, typed, "bool"))


def converted(operand: Operand, dtype: str) -> Tile:
    """Convert any operand to a tile of `dtype`. A scalar becomes a tile with no axes."""
    value = scalar(operand)
    if isinstance(value, Tile):
        if value.dtype == dtype:
            return value
        return mapped(lambda element: dtypes.cast(element, dtype), dtype, value)
    is_literal = isinstance(value, int | float)
    element = dtypes.literal(value, dtype) if is_literal else dtypes.cast(value, dtype)
    return Tile((), dtype, lambda _: element)


def mapped(function: Callable[..., ir.Expr], dtype: str, *tiles: Tile) -> Tile:
    """Apply `function` element by element, with NumPy's broadcasting."""

    def element(indices: Indices) -> ir.Expr:
        return function(*(x.element(shapes.before_broadcast(indices, x.shape)) for x in tiles))

    shape = shapes.broadcast(*(x.shape for x in tiles))
    leanings = [x.as_column for x in tiles if x.shape == shape and x.as_column is not None]
    weights = {ir.Var("operand", x.dtype): x.weight for x in tiles}
    weight = sum(weights.get(node, 1) for node in collect(function(*weights), ir.Expr))
    return Tile(shape, dtype, element, as_column=max(leanings, default=None), weight=weight)
