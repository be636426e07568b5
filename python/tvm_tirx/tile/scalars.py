"""Run-time scalars that are taken from tiles."""

from math import prod
from typing import Any

from tvm import ir, tirx

from ..ir.scalars import in_a_register
from ..tile_ir import ops
from . import dtypes, values
from .source import emit, refuse
from .storage import buffer_of
from .values import Tile, converted


def item(x: Tile) -> ir.Expr:
    """The one element of a tile, as a scalar that may steer loops, branches and copies."""
    if prod(values.checked(x, "what gives a scalar").shape) != 1:
        refuse(f"only a tile of one element gives a scalar, not {x}; index it, or reduce it")
    wide = dtypes.widened(x.dtype)
    extracted = tirx.decl_buffer((1,), wide, "extracted", scope="local", layout=None)
    tile = buffer_of(converted(x, wide), "element", (1, 1))
    # Passes know a scalar by its assignment, so the program reads an ordinary copy.
    copy, value = in_a_register(ir.Var("item", wide), extracted[0])
    emit(tirx.AllocBuffer(extracted), ops.Extract(tile, extracted), copy)
    return dtypes.cast(value, x.dtype)


def has_no_axes(value: Any) -> bool:
    return isinstance(value, Tile) and not value.shape


def as_scalar(value: Any) -> Any:
    """The `item` of a tile with no axes. Any other value is returned as it is."""
    return item(value) if has_no_axes(value) else value


def for_tvm(x: Tile) -> ir.Expr:
    """What TVM's functions get, when they are passed a tile."""
    if x.shape:
        refuse(
            f"{x} stands where TVMScript needs a scalar; use the functions of `tile`, "
            "such as `tile.where` to choose and `tile.store` to write"
        )
    return item(x)
