"""Bounds a tile of integers or booleans by interval arithmetic, without computing its elements.

i - j < 512, for i from a to b and j from c to d:   always if b - c < 512, ever if a - d < 512
"""

from tvm import ir, tirx

from ...ir import constant, dtype_of, variables
from ...ir.intervals import Interval, every_value, unwrapped
from ...tile import Tile
from ...tile.source import emit
from ...tile_ir.ops import is_tile

_NARROW = "bool", "int8", "uint8", "int16", "uint16", "int32"  # whose products int64 holds


def always_and_ever(mask: Tile) -> tuple[ir.Expr, ir.Expr]:
    """A condition that suffices for all of its elements to hold, and one that any needs."""
    axes = {tirx.Var("at", "int32"): (0, extent - 1) for extent in mask.shape}
    least, most = _of(mask.element(tuple(axes)), axes) or (0, 1)
    return _named(least) > 0, _named(most) > 0


def _of(expr: ir.Expr, axes: dict[ir.Var, Interval]) -> Interval | None:
    """What may wrap, or cannot be told, has any value of its type. Only narrow types have one."""
    if (dtype := dtype_of(expr)) not in _NARROW:
        return None
    if isinstance(expr, tirx.IntImm):
        return (int(expr.value),) * 2
    if not (variables(expr) & axes.keys() or any(map(is_tile, variables(expr)))):
        return (_named(expr),) * 2
    if isinstance(expr, ir.Var):
        return axes[expr]
    low, high = every_value(dtype)
    if not (found := unwrapped(expr, lambda operand: _of(operand, axes))):
        return low, high
    least, most = map(_named, found)
    fits = tirx.all(least >= low, most <= high)
    ends = zip((least, most), (low, high), strict=True)
    least, most = (_named(tirx.Select(fits, x, constant(y, "int64"))) for x, y in ends)
    return least, most


def _named(value: ir.Expr | int) -> ir.Expr:
    emit(tirx.Bind(name := tirx.Var("bound", "int64"), constant(value, "int64")))
    return name
