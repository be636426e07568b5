"""What a copy means, element by element. TMA, ordinary threads and the CPU all follow this."""

from collections.abc import Sequence

import tvm_ffi
from tvm import ir, tirx

from ..ir import as_operation, constant, divide
from .ops import Column, Load, Row, Store, shape
from .tensors import all_of

type Copy = Load | Store

_TF32_DROPPED_BITS = 13


def block_of(copy: Copy) -> tuple[int, ...]:
    """The elements that a copy, other than im2col, takes along each of its tensor's axes."""
    rows, columns = shape(copy.tile)[:: -1 if isinstance(copy, Store) and copy.transpose else 1]
    return copy.box.block or (*[1] * (len(copy.tensor.shape) - 2), rows, columns)


def steps_of(copy: Copy) -> tuple[int, ...]:
    return copy.box.element_strides or (1,) * len(copy.tensor.shape)


def is_matrix(load: Load) -> bool:
    """Whether the tile is a rectangle of the tensor's last two axes."""
    is_walked = load.rows is not None or load.box.lower_corner or load.box.element_strides
    return not is_walked and len(load.origin) > 1 and set(block_of(load)[:-2]) <= {1}


def at_element(value: ir.Expr, row: ir.Expr, column: ir.Expr) -> ir.Expr:
    """A copy's `rows`, `mask` or `indices`, for one element of its tile."""

    def place(call: ir.Call) -> ir.Expr:
        op = as_operation(call)
        return row if isinstance(op, Row) else column if isinstance(op, Column) else call

    return tvm_ffi.structural_map(value, (ir.Call, place))


def indices_of(copy: Copy, row: ir.Expr, column: ir.Expr) -> list[ir.Expr]:
    """The element of the tensor, perhaps beyond its edges, that goes with one of the tile."""
    if isinstance(copy, Load) and copy.box.lower_corner:
        image, *corner = pixel_place(copy, copy.origin[0] + row)
        *offsets, channel = tap_place(copy, column)
        return [image, *(at + offset for at, offset in zip(corner, offsets, strict=True)), channel]
    if isinstance(copy, Store) and copy.indices:
        return [at_element(index, row, column) for index in copy.indices]
    if copy.rows is not None:
        return [at_element(copy.rows, row, column), copy.origin[1] + column]
    if isinstance(copy, Store) and copy.transpose:
        row, column = column, row
    within = [*digits(row, block_of(copy)[:-1]), column]
    return [at + i * step for at, i, step in zip(copy.origin, within, steps_of(copy), strict=True)]


def pixel_place(load: Load, pixel: ir.Expr) -> list[ir.Expr]:
    """The image and the window's corner of an im2col pixel, which are numbered row-major."""
    box, sizes = load.box, load.tensor.shape[1:-1]
    axes = list(zip(sizes, box.lower_corner, box.upper_corner, steps_of(load)[1:-1], strict=True))
    counts = [tirx.ceildiv(size + upper - lower, step) for size, lower, upper, step in axes]
    image, *places = digits(pixel, [load.tensor.shape[0], *counts])
    return [
        image,
        *(lower + at * step for at, (_, lower, _, step) in zip(places, axes, strict=True)),
    ]


def tap_place(load: Load, column: ir.Expr) -> list[ir.Expr]:
    """The offsets and the channel of an im2col tile's column. Past the last tap, taps repeat."""
    if not load.taps:
        return [*(load.offsets or ()), load.origin[1] + column]
    _, *taps, channel = digits(load.origin[1] + column, [1, *load.taps, load.tensor.shape[-1]])
    return [*(tap * step for tap, step in zip(taps, load.offsets or (), strict=True)), channel]


def digits(number: ir.Expr, radices: Sequence[ir.Expr | int]) -> list[ir.Expr]:
    """A non-negative number in a mixed radix. The first digit has no limit.

    In code that no call reaches, TVM may find a radix to be zero, and would not divide by it.
    """
    found: list[ir.Expr] = []
    for radix in reversed(radices[1:]):
        number, digit = divide(number, tirx.max(constant(radix), 1))
        found.insert(0, digit)
    return [constant(number), *found][: len(radices)]


def is_inside(tensor: tirx.Buffer, indices: Sequence[ir.Expr]) -> ir.Expr:
    """A size that fits is compared as an int32, so that the index is not computed in 64 bits."""
    sizes = (int(x) if isinstance(x, tirx.IntImm) and int(x) < 2**31 else x for x in tensor.shape)
    pairs = zip(indices, sizes, strict=True)
    return all_of([tirx.all(index >= 0, index < size) for index, size in pairs])


def loaded_value(load: Load, row: ir.Expr, column: ir.Expr) -> ir.Expr:
    """The load as an elementwise step's value."""
    indices = indices_of(load, row, column)
    value = load.tensor[tuple(indices)]
    if load.box.round_to_tf32:
        value = _rounded_to_tf32(value)
    if load.box.padding == "nan":
        nan = tirx.const(float("nan"), "float32").astype(load.tensor.dtype)
        value = tirx.Select(is_inside(load.tensor, indices), value, nan)
    return value


def _rounded_to_tf32(value: ir.Expr) -> ir.Expr:
    """To nearest, with ties to even."""
    bits, drop = tirx.reinterpret("uint32", value), constant(_TF32_DROPPED_BITS, "uint32")
    half = constant((1 << _TF32_DROPPED_BITS - 1) - 1, "uint32") + (bits >> drop & 1)
    rounded = tirx.reinterpret("float32", (bits + half) >> drop << drop)
    return tirx.Select(tirx.isnan(value), value, rounded)
