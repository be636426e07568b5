"""Loads and stores between tensors and tiles, and the descriptors that they go through."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tvm import ir, tirx

from ..backend.cuda.hardware import L2_PROMOTION_BYTES, TMA
from ..ir import constant, substitute
from ..tile_ir import ops
from ..tile_ir.copies import indices_of, is_inside
from ..tile_ir.tensors import saturated
from . import dtypes, indexed, shapes, values
from .arrays import broadcast_to, reshape, take_along_axis, transpose
from .maths import as_mask, bitwise, where
from .scalars import as_scalar
from .shapes import Shape
from .source import emit, one_of, refuse
from .storage import Storage, before_any_store, buffer_of, elements, settle_loads
from .values import Operand, Tile, converted

type Source = tirx.Buffer | Descriptor
type Scalar = ir.Expr | int

NO_RESULT = type("NoResult", (), {"__repr__": lambda _: "the result of an atomic update"})()


@dataclass(frozen=True, eq=False)
class Descriptor:
    """A tensor and the way that copies walk it. A bare tensor has no `block_shape`."""

    tensor: tirx.Buffer
    box: ops.Box
    block_shape: Shape = ()

    @property
    def shape(self) -> tuple[ir.Expr, ...]:
        return tuple(self.tensor.shape)

    @property
    def dtype(self) -> str:
        return str(self.tensor.dtype)

    def load(self, *args: Any, **options: Any) -> Tile:
        return (load_im2col if self.box.lower_corner else load)(self, *args, **options)


def resolve(source: object) -> Descriptor:
    """The descriptor that a copy's source or target is, or the default one of a bare tensor."""
    if isinstance(source, Descriptor):
        return source
    if not tirx.is_buffer_var(source) or source.scope() != "global":  # type: ignore[attr-defined]
        refuse(f"a copy needs a tensor in global memory or a descriptor, not `{source}`")
    return checked(Descriptor(source, ops.Box()))


def checked(descriptor: Descriptor) -> Descriptor:
    dtypes.checked(descriptor.dtype)
    if not 1 <= (rank := len(descriptor.shape)) <= TMA.max_rank:
        refuse(f"{descriptor.tensor.name} has {rank} axes, and a copy takes 1 to {TMA.max_rank}")
    return descriptor


def load(
    source: Source,
    origin: Sequence[Operand] | Tile,
    shape: Sequence[int] | None = None,
    *,
    padding_option: str = "",
    eviction_policy: str = "",
    cache_modifier: str = "",
    boundary_check: Sequence[int] = (),
    **options: Any,
) -> Tile:
    """Load the block of `source` that starts at `origin`. A short `shape` covers the last axes.

    With no shape, tiles of indices may stand for the origin, and each element has its own place.
    The options are `mask`, `other`, `padding`, `eviction` and `cache`. Triton's `padding_option`
    and `eviction_policy` are other names for two of them, and its other two change nothing.
    """
    descriptor = _tiled(source)
    if padding_option:
        options["padding"] = padding_option
    if shape is None and not descriptor.block_shape:
        if not any(isinstance(index, Tile) for index in indexed.listed(origin)):
            refuse(f"a load from the tensor {descriptor.tensor.name} needs a shape, or indices")
        if extra := sorted(options.keys() - {"mask", "other"}):
            refuse(f"a load by tiles of indices takes only `mask` and `other`, not `{extra[0]}`")
        return indexed.picked(descriptor.tensor, origin, options.get("mask"), options.get("other"))
    if one_of("eviction_policy", eviction_policy, ("", "evict_first", "evict_last")):
        options["eviction"] = eviction_policy.removeprefix("evict_")
    wanted = descriptor.block_shape if shape is None else shapes.checked(shape)
    fields = {"box": _box(descriptor, wanted), "origin": _origin(descriptor, origin)}
    return _loaded(descriptor, wanted, fields, **options)


def gather(
    source: Source | Tile,
    rows: Tile,
    column: Any = None,
    width: int | None = None,
    *,
    axis: int | None = None,
    **options: Any,
) -> Tile:
    """Load `source[rows, column : column + width]` from a matrix, with the options of `load`.

    Of a tile, it is `take_along_axis`, as in Triton.
    """
    if isinstance(source, Tile):
        return take_along_axis(source, rows, column if axis is None else axis)
    descriptor = _tiled(source)
    if width is None and not descriptor.block_shape:
        refuse(f"a gather from the tensor {descriptor.tensor.name} needs a width")
    (width,) = descriptor.block_shape[-1:] if width is None else shapes.checked([width])
    box, picked = _row_box(descriptor, width), _rows(rows)
    fields = {"box": box, "rows": picked, "origin": _origin(descriptor, [0, column])}
    return _loaded(descriptor, (*rows.shape, width), fields, **options)


def load_im2col(
    descriptor: Descriptor, pixel: Scalar, channel: Scalar, offsets: Sequence[Scalar], **hints: Any
) -> Tile:
    """Load one filter tap's channels for consecutive output pixels, from number `pixel` on."""
    source = resolve(descriptor)
    if not source.box.lower_corner:
        refuse(f"an im2col load of {source.tensor.name} needs an im2col descriptor")
    places = integers(offsets, len(source.box.lower_corner), "offsets")
    origin = integers([pixel, channel], 2, "the pixel and the channel")
    fields = {"box": source.box, "origin": origin, "offsets": places}
    return _loaded(source, source.block_shape, fields, None, **hints)


def store(
    target: Source,
    origin: Sequence[Operand] | Tile,
    value: Operand,
    mask: Operand | None = None,
    *,
    reduce: str | None = None,
    eviction_policy: str = "",
    cache_modifier: str = "",
    boundary_check: Sequence[int] = (),
) -> None:
    """Write `value` from `origin` on, where `mask` holds and the tensor reaches.

    Tiles of indices may stand for the origin. They broadcast with the value and the mask.
    The last three options are Triton's, and change nothing.
    """
    descriptor = _tiled(target)
    value = _stored(descriptor, value)
    if indexed.has_axes(origin) and not descriptor.block_shape:
        value, mask, *indices = indexed.placed(descriptor.tensor, origin, value, mask, reduce)
        matrix = value.matrix if value.ndim == 1 else shapes.as_matrix(value.shape)
        places = tuple(_for_each_element(index, matrix) for index in indices)
        zeros = (constant(0),) * len(places)
        return _emit_store(descriptor, value, mask, reduce, matrix, origin=zeros, indices=places)
    box, start = _box(descriptor, value.shape), _origin(descriptor, origin)
    mask = None if mask is None else broadcast_to(as_mask(mask), value.shape)
    if value.ndim == 1 and value.matrix[0] > 1:
        value = transpose(reshape(value, -1, 1))
        mask = None if mask is None else transpose(reshape(mask, -1, 1))
    if flipped := value.transposed is not None:
        value, mask = transpose(value), None if mask is None else transpose(mask)
    return _emit_store(descriptor, value, mask, reduce, origin=start, box=box, transpose=flipped)


def scatter(
    target: Source,
    rows: Tile,
    column: Scalar,
    value: Tile,
    *,
    mask: Operand | None = None,
    reduce: str | None = None,
) -> None:
    """Store `value` to `target[rows, column : column + width]` of a matrix."""
    descriptor = _tiled(target)
    value, picked = _stored(descriptor, value), _rows(rows)
    if value.shape[:-1] != rows.shape:
        refuse(f"a scatter to {rows.shape[0]} rows needs a matrix of as many, not {value}")
    box, origin = _row_box(descriptor, value.shape[1]), _origin(descriptor, [0, column])
    mask = None if mask is None else broadcast_to(as_mask(mask), value.shape)
    _emit_store(descriptor, value, mask, reduce, origin=origin, box=box, rows=picked)


def integers(given: object, count: int, name: str, dtype: str = "int32") -> tuple[ir.Expr, ...]:
    if not isinstance(given, Sequence) or len(given) != count:
        refuse(f"{name} must be a list of {count}, not `{given}`")
    scalars = [as_scalar(values.scalar(value)) for value in given]
    for value in scalars:
        if isinstance(value, Tile) or values.common_dtype(value) not in dtypes.INTEGERS:
            refuse(f"{name} must hold integer scalars, not {value}")
    return tuple(converted(value, dtype).element([]) for value in scalars)


def check_padding(padding: str, dtype: str) -> str:
    floats = ("float16", "bfloat16", "float32", "float64")
    if one_of("padding", padding, ("zero", "nan")) == "nan" and dtype not in floats:
        refuse(f"padding with NaN needs a float of at least 16 bits, not {dtype}")
    return padding


def _tiled(source: Source) -> Descriptor:
    if (descriptor := resolve(source)).box.lower_corner:
        refuse(f"the im2col descriptor of {descriptor.tensor.name} serves only `tile.load_im2col`")
    return descriptor


def _origin(descriptor: Descriptor, origin: object) -> tuple[ir.Expr, ...]:
    return integers(origin, len(descriptor.shape), f"an origin in {descriptor.tensor.name}")


def _box(descriptor: Descriptor, shape: Shape) -> ops.Box:
    name, rank = descriptor.tensor.name, len(descriptor.shape)
    block = (*[1] * (rank - len(shape)), *shape)
    if len(block) > rank:
        refuse(f"a tile of shape {shape} has more axes than {name}, which has {rank}")
    if descriptor.block_shape not in ((), block):
        refuse(f"the descriptor of {name} has blocks of {descriptor.block_shape}, not {shape}")
    is_matrix = rank >= 2 and set(block[:-2]) <= {1}
    return replace(descriptor.box, block=() if is_matrix else block)


def _row_box(descriptor: Descriptor, width: int) -> ops.Box:
    if len(descriptor.shape) != 2 or set(descriptor.box.element_strides) - {1}:
        refuse(
            f"to gather or scatter, {descriptor.tensor.name} must be a matrix, taken in steps of 1"
        )
    return _box(descriptor, (1, width))


def _rows(rows: Tile) -> ir.Expr:
    """The row numbers as an int32 expression of `Row()`. One that overflows becomes -1."""
    if values.checked(rows, "rows").ndim != 1 or rows.dtype not in dtypes.INTEGERS:
        refuse(f"rows must be a vector of integers, not {rows}")
    return _for_each_element(indexed.narrowed(rows, "a row"), (rows.shape[0], 1))


def _for_each_element(value: Tile, matrix: tuple[int, int]) -> ir.Expr:
    """An element of `value`, seen as a `matrix`, in terms of `Row()` and `Column()`."""
    step = elements(value, ops.new_tile("unused", *matrix, value.dtype))
    return substitute(step.value, step.at(ops.Row().call(), ops.Column().call()))


def _loaded(
    source: Descriptor,
    shape: Shape,
    fields: dict[str, Any],
    padding: str | None = None,
    eviction: str = "normal",
    cache: int = 128,
    mask: Operand | None = None,
    other: Operand | None = None,
) -> Tile:
    """The tile of a pending `ops.Load` that has these `fields` and the user's options."""
    box, name = fields["box"], source.tensor.name
    if padding is not None:
        if source.block_shape and padding != box.padding:
            refuse(f"the descriptor of {name} pads with {box.padding}, not {padding}")
        fields["box"] = replace(box, padding=check_padding(padding, source.dtype))
    one_of("eviction", eviction, ("normal", "first", "last"))
    one_of("cache", cache, L2_PROMOTION_BYTES)
    operation = partial(ops.Load, tensor=source.tensor, eviction=eviction, cache=cache, **fields)
    storage = Storage(shapes.as_matrix(shape), source.dtype, f"{name}_tile", operation)
    loaded = before_any_store(storage).tile(shape)
    wanted = None if mask is None else broadcast_to(as_mask(mask), shape)
    if indexed.needs_filling(other) or (other is not None and fields["box"].padding != "zero"):
        unused = ops.new_tile(name, *storage.matrix, source.dtype)
        inside = _inside(operation(tile=unused), shape)
        wanted = inside if wanted is None else bitwise(operator.and_, wanted, inside)
    if wanted is None:
        return loaded
    return where(wanted, loaded, broadcast_to(indexed.filling(other, source.dtype), shape))


def _inside(load: ops.Load, shape: Shape) -> Tile:
    """Which elements of the load lie within its tensor."""
    load = replace(load, origin=tuple(map(saturated, load.origin)))

    def element(at: shapes.Indices) -> ir.Expr:
        place = shapes.reshaped(at, shape, ops.shape(load.tile))
        return is_inside(load.tensor, indices_of(load, *place))

    return Tile(shape, "bool", element, weight=12 * len(load.tensor.shape))


def _stored(target: Descriptor, value: Operand) -> Tile:
    """Convert `value` for a store to `target`. float32 is left for the store itself to round."""
    if not isinstance(value, Tile):
        return converted(value, target.dtype)
    if value.dtype == "float32" and dtypes.is_float(target.dtype):
        return value
    if value.unrounded is not None and value.dtype == target.dtype:
        return value.unrounded
    return converted(value, target.dtype)


def _emit_store(
    target: Descriptor,
    value: Tile,
    mask: Tile | None,
    reduce: str | None,
    matrix: tuple[int, int] | None = None,
    **fields: Any,
) -> None:
    bitwise = ("and", "or", "xor") if target.dtype in dtypes.INTEGERS else ()
    one_of(f"for {target.dtype}, reduce", reduce, (None, "add", "min", "max", *bitwise))
    matrix = matrix or shapes.as_matrix(value.shape)
    tile = buffer_of(value, f"{target.tensor.name}_tile", matrix)
    wanted = None if mask is None else _for_each_element(mask, matrix)
    settle_loads()
    emit(ops.Store(tile, target.tensor, mask=wanted, reduce=reduce or "", **fields))
