"""Prove that an operand is read through a sliding window, with zero beyond its edges.

Such a load becomes a plain one from a matrix that has a row for each place of the window, and a
column for each tap and channel. So a convolution goes on as any other product does. It sums the
matrix's columns, and the gradient of its weights sums the rows.
"""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass

from ..backend.cuda.hardware import TMA
from ..errors import Unsupported
from .divisions import ceildiv, simplified
from .index import ONE, ZERO, Division, Index, Interned, Loop
from .padding import PaddedAxis, are_all_padding, bare_sum, padded_axes
from .problem import Slide
from .product import Loops
from .space import Strides, strides_of
from .tensor import Indices, SymbolicTensor, compact_strides, magnitude, overlaps
from .value import Element, Sum, Unknown, Value


@dataclass(frozen=True, eq=False)
class WindowMatrix(SymbolicTensor, metaclass=Interned):
    """A convolution's input seen as its im2col matrix. `image_*` give the real layout."""

    slides: tuple[Slide, ...]
    image_shape: Indices
    image_strides: Indices
    image_offset: Index
    places: Indices
    is_summed: bool


@dataclass(frozen=True, eq=False)
class TapMatrix(SymbolicTensor, metaclass=Interned):
    """Weights with one more axis, for taps and channels. Its stride is that of a channel."""

    tap_stride: Index


@dataclass(frozen=True)
class _FusedLoops:
    """Loops fused into one: `number` runs through `[0, extent)`, at a stride of `step`."""

    number: Index = ZERO
    extent: Index = ONE
    step: Index = ONE


@dataclass(frozen=True)
class _AxisIndex:
    """One axis's index, as `start` + the output's `place` + the filter's `tap`."""

    start: Index = ZERO
    place: _FusedLoops = _FusedLoops()
    tap: _FusedLoops = _FusedLoops()
    size: Index = ONE
    stride: Index = ZERO
    phases: int = 1
    is_guarded: bool = False


def channel_unit(bits: int) -> int:
    """The fewest channels of one box. A float32 may be loaded as parts of 16 bits."""
    return 8 * TMA.alignment_bytes // min(bits, 16)


def in_memory_order(load: Element) -> Element:
    """With its tensor's contiguous axis last, as where only strides put the channels last."""
    tensor = load.tensor
    inner = next(
        (at for at, step in enumerate(tensor.strides) if step == 1 != tensor.shape[at]), -1
    )
    if inner < 0 or tensor.strides[-1] == 1:
        return load

    def moved(axes: Indices) -> Indices:
        return *axes[:inner], *axes[inner + 1 :], axes[inner]

    layout = moved(tensor.shape), moved(tensor.strides), tensor.offset
    view = SymbolicTensor(tensor.buffer, tensor.dtype, *layout, tensor.is_parameter)
    return Element(load.dtype, view, moved(load.indices), load.carrier)


def with_windows(root: Value, is_part: bool) -> Value:
    """With `is_part`, the results of several images will be added up."""
    totals = (x for x in root.down_to(Sum) if isinstance(x, Sum))
    return root.replaced({x: _windowed(x, is_part) for x in totals})


def _windowed(total: Sum, is_part: bool) -> Sum:
    bare, factors, guards = bare_sum(total)
    graph, loads = bare.term.nodes(), bare.term.find(Element)
    if any(isinstance(node, Sum | Unknown) for node in graph) or any(x.bit_pairs for x in loads):
        return total
    operands = [load for load in loads if load.loops.issuperset(bare.over)]
    for load, lying in zip(operands, map(in_memory_order, operands), strict=True):
        others = [lying if x is load else x for x in operands]
        if lying is not load and _slides(lying, bare.over, guards, others):
            return _windowed(
                Sum(total.dtype, total.over, total.term.replaced({load: lying})), is_part
            )
    sliding = [load for load in operands if _slides(load, bare.over, guards, operands)]
    if not sliding:
        return total if guards else bare
    load, *others = [x for x in sliding if _overlaps(x, bare.over)] or sliding
    if others:
        raise Unsupported(f"both {load.tensor} and {others[0].tensor} are read in windows")
    weights = [x for x in operands if x is not load]
    if backwards := _backwards(weights, bare.over):
        return _windowed(total.substitute(backwards), is_part)
    axes = padded_axes(load, guards)
    is_summed = bool(load.indices[-1].loops) and load.indices[-1].loops.isdisjoint(bare.over)
    columns = load.loops.difference(*(x.loops for x in weights)) if is_summed else set(bare.over)
    _check_form(load, columns, factors, are_all_padding(axes[:-1], guards))
    if not all(axis.is_safe for axis in axes):
        return total  # for the check of bounds to refuse
    if is_summed and not is_part and not load.loops.issubset({*columns, *bare.over}):
        # The last tile would run on into the next image, and multiply any infinity there by zero.
        raise _refusal(load, "each image has a sum of its own")
    walks = [_walk(load, number, axes, columns) for number in range(len(axes))]
    changes = {load: _from_matrix(load, walks, is_summed)}
    changes |= {} if is_summed else {x: _by_taps(x, walks) for x in weights}
    return Sum(bare.dtype, bare.over, bare.term.replaced(changes))


def _slides(load: Element, over: Loops, guards: set[Index], operands: Sequence[Element]) -> bool:
    """Whether a load should be read as a convolution's windows, not as a strided matrix."""
    axes, forms = padded_axes(load, guards), strides_of(load.indices)
    if _overlaps(load, over) or any(axis.phases > 1 for axis in axes):
        return True
    if len(forms) < len(load.indices):
        return False
    is_padded = any(axis.guards for axis in axes[:-1])
    stands_out = all(_is_one_run(x, over) for x in operands if x is not load)
    if not set(forms[-1]) <= set(over):
        skips = any(form.get(loop, ONE) != 1 for form in forms for loop in over)
        is_gradient = len(forms) > 2 and len(operands) == 2 and set(forms[-1]).isdisjoint(over)
        return is_gradient and stands_out and (is_padded or (skips and not _is_one_run(load, over)))
    if is_padded:
        return True
    if not _is_one_run(load, over):
        return stands_out or any(set(x) - set(over) and set(x) & set(over) for x in forms)
    # With one tap and a stride, each row of an image would be a short matrix of its own.
    shared = frozenset.intersection(*(operand.loops for operand in operands)).difference(over)
    places = [[step for loop, step in form.items() if loop not in over] for form in forms]
    return sum(bool(steps) and 1 not in steps for steps in places) > 1 and not shared


def _overlaps(load: Element, over: Loops) -> bool:
    forms = strides_of(load.indices)
    return any(set(x) - set(over) and set(x) & set(over) and overlaps(x) for x in forms)


def _is_one_run(load: Element, over: Loops) -> bool:
    form = load.address.affine()
    return form is not None and _count({loop: form[1].get(loop, ZERO) for loop in over}) is not None


def _backwards(weights: Sequence[Element], over: Loops) -> dict[Loop, Index]:
    """The summed loops along which the weights are flipped, each as its own reverse."""
    walks = strides_of(x.address for x in weights)
    flipped = (x for x in over if walks and all((w.get(x, ZERO).constant or 0) < 0 for w in walks))
    return {loop: loop.extent - 1 - loop for loop in flipped}


def _check_form(load: Element, columns: Set[Loop], factors: list[Value], is_padded: bool) -> None:
    if len(load.indices) < 2 or not load.indices[-1].loops <= columns:
        raise _refusal(
            load,
            "its last axis is not the channels, as it is in a channels-last convolution "
            "that is neither grouped nor depthwise",
        )
    if load not in factors:
        raise _refusal(load, "it is padded with something other than zero, or computed with")
    if not is_padded:
        raise _refusal(load, "it is summed under a condition other than being inside the image")


def _from_matrix(load: Element, walks: list[_AxisIndex], is_summed: bool) -> Element:
    tensor, (*outer, channels), first = load.tensor, walks, walks[0]
    if channels.tap.step != 1:
        raise _refusal(load, "it skips channels")
    has_images = first.tap.extent == 1 and first.place.step == 1 and not first.is_guarded
    images, *spatial = outer if has_images and len(outer) > 1 else [_AxisIndex(), *outer]
    every = (images, *spatial, channels)
    pixel, pixels = _number(walk.place for walk in every)
    k, depth = _number(walk.tap for walk in every)
    matrix = WindowMatrix(
        *(tensor.buffer, tensor.dtype, (pixels, depth), compact_strides((pixels, depth))),
        *(ZERO, tensor.is_parameter, tuple(_slide(load, walk) for walk in spatial)),
        (images.place.extent, *(walk.size for walk in spatial), channels.tap.extent),
        tuple(walk.stride for walk in every),
        tensor.offset + images.start * images.stride + channels.start * channels.stride,
        tuple(walk.place.extent for walk in spatial),
        is_summed,
    )
    if is_summed and any(slide.phases > 1 or slide.dilation < 0 for slide in matrix.slides):
        raise _refusal(load, "its pixels are summed, and it is spread or runs backwards")
    return Element(load.dtype, matrix, (pixel, k), None)


def _by_taps(weights: Element, walks: list[_AxisIndex]) -> Element:
    """Weights whose taps do not continue their channels, as if they did. Others stay."""
    tap, channel = _number(x.tap for x in walks[:-1])[0], walks[-1].tap.number
    tensor, form = weights.tensor, weights.address.affine()
    if not (form and tap.loops and channel.loops and tensor.contains(weights.indices)):
        return weights
    steps = [
        form[1].get(min(x.loops, key=lambda y: x.terms.get((y,)) != 1)) for x in (tap, channel)
    ]
    (tap_stride, step), (k, depth) = (x or ZERO for x in steps), _number(x.tap for x in walks)
    first = weights.substitute(dict.fromkeys(k.loops, ZERO))
    moved = weights.address - first.address
    if moved == k * step or moved != tap * tap_stride + channel * step or tap_stride == 1:
        return weights
    layout = (*tensor.shape, depth), (*tensor.strides, step), tensor.offset
    matrix = TapMatrix(tensor.buffer, tensor.dtype, *layout, tensor.is_parameter, tap_stride)
    return Element(weights.dtype, matrix, (*first.indices, k), None)


def _walk(load: Element, number: int, axes: list[PaddedAxis], columns: Set[Loop]) -> _AxisIndex:
    axis, tensor = axes[number], load.tensor
    if form := axis.position.affine():
        start, strides = form
        place = _count({loop: step for loop, step in strides.items() if loop not in columns})
        tap = _count({loop: step for loop, step in strides.items() if loop in columns})
        others = (index for other, index in enumerate(load.indices) if other != number)
        if place and tap and all(index.loops.isdisjoint(strides) for index in others):
            lie = tensor.shape[number], tensor.strides[number]
            return _AxisIndex(start, place, tap, *lie, axis.phases, bool(axis.guards))
    raise _refusal(load, f"its index {number} is not `place * stride + tap * dilation - padding`")


def _count(strides: Strides) -> _FusedLoops | None:
    loops = sorted(strides, key=lambda loop: magnitude(strides[loop]))
    step, number, extent = strides[loops[0]] if loops else ONE, ZERO, ONE
    for loop in loops:
        if strides[loop] != step * extent or not (loop is loops[-1] or loop.extent.is_nonnegative):
            return None
        number, extent = number + extent * loop, extent * loop.extent
    return _FusedLoops(number, extent, step)


def _number(digits: Iterable[_FusedLoops]) -> tuple[Index, Index]:
    """Combine fused loops into one row-major number. Returns it and its extent."""
    number, extent = ZERO, ONE
    for digit in digits:
        number, extent = number * digit.extent + digit.number, extent * digit.extent
    return number, extent


def _slide(load: Element, walk: _AxisIndex) -> Slide:
    fixed = (walk.start, walk.place.step, walk.tap.extent, walk.tap.step)
    numbers = [index.constant for index in fixed if index.constant is not None]
    if len(numbers) < len(fixed) or min(numbers[1:3]) < 1:
        raise _refusal(load, "its padding, stride, taps or dilation is symbolic, or runs backwards")
    (start, step, taps, dilation), phases = numbers, walk.phases
    if phases > 1 and step > 1:
        raise _refusal(load, "it is spread, and has a stride too")
    lower = -(-(start + min((taps - 1) * dilation, 0)) // phases)
    upper = _upper_corner(walk.size - lower, ceildiv(walk.place.extent, phases), step)
    if upper is None:
        raise _refusal(load, "the output's size does not follow from the image's")
    return Slide(lower, upper, step, taps, dilation, phases, start - lower * phases)


def _upper_corner(length: Index, places: Index, step: int) -> int | None:
    """The number nearest to zero for which `places` is `ceildiv(length + upper, step)`."""
    places = simplified(places)
    reach = places * step - length
    for atom in places.atoms:
        if isinstance(atom, Division) and atom.divisor == step:
            reach += atom.dividend - atom.divisor * atom
    if (most := reach.constant) is None:
        return None
    nearest_first = sorted(range(most - step + 1, most + 1), key=abs)
    fits = (u for u in nearest_first if simplified(ceildiv(length + u, step) - places) == 0)
    return next(fits, None)


def _refusal(load: Element, reason: str) -> Unsupported:
    return Unsupported(f"{load.tensor} is read in windows, as in a convolution, but {reason}")
