"""Prove that an operand is read through a sliding window, with zero beyond its edges.

Such a load becomes a plain one from a matrix that has a row for each place of the window, and a
column for each tap and channel. So a convolution goes on as any other product does.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..errors import Unsupported
from .divisions import ceildiv, simplified
from .guards import excesses_beyond, without_guards
from .index import ONE, ZERO, Division, Index, Interned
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


def with_windows(root: Value) -> Value:
    return root.replaced({x: _windowed(x) for x in root.down_to(Sum) if isinstance(x, Sum)})


def _windowed(total: Sum) -> Sum:
    bare, factors, guards = without_guards(total)
    graph, loads = bare.term.nodes(), bare.term.find(Element)
    if any(isinstance(node, Sum | Unknown) for node in graph) or any(x.bit_pairs for x in loads):
        return total
    operands = [load for load in loads if load.loops.issuperset(bare.over)]
    sliding = [load for load in operands if _slides(load, bare.over, guards, operands)]
    if not sliding:
        return total if guards else bare
    load, *others = sliding
    if others:
        raise Unsupported(f"both {load.tensor} and {others[0].tensor} are read in windows")
    _check_form(load, bare.over, factors, guards)
    if any(edge.reaches_zero() for edge in set(_edges(load)) - guards):
        return total  # for the check of bounds to refuse
    matrix = _from_matrix(load, bare.over, guards)
    return Sum(bare.dtype, bare.over, bare.term.replaced({load: matrix}))


def _slides(load: Element, over: Loops, guards: set[Index], operands: Sequence[Element]) -> bool:
    """Whether a load should be read as a convolution's windows, not as a strided matrix."""
    forms = strides_of(load.indices)
    sliding = [form for form in forms if set(form) - set(over) and set(form) & set(over)]
    if any(map(overlaps, sliding)):
        return True
    if len(forms) < len(load.indices) or not set(forms[-1]) <= set(over):
        return False
    if not guards.isdisjoint(_edges(load)[:-2]):
        return True
    if not _is_one_run(load, over):
        return bool(sliding) or all(_is_one_run(x, over) for x in operands if x is not load)
    # With one tap and a stride, each row of an image would be a short matrix of its own.
    shared = frozenset.intersection(*(operand.loops for operand in operands)).difference(over)
    places = [[step for loop, step in form.items() if loop not in over] for form in forms]
    return sum(bool(steps) and 1 not in steps for steps in places) > 1 and not shared


def _is_one_run(load: Element, over: Loops) -> bool:
    form = load.address.affine()
    return form is not None and _count({loop: form[1].get(loop, ZERO) for loop in over}) is not None


def _check_form(load: Element, over: Loops, factors: list[Value], guards: set[Index]) -> None:
    if len(load.indices) < 2 or not load.indices[-1].loops <= set(over):
        raise _refusal(
            load,
            "its last axis is not the summed channels, as it is in a channels-last convolution "
            "that is neither grouped nor depthwise",
        )
    if load not in factors:
        raise _refusal(load, "it is padded with something other than zero, or computed with")
    if not guards <= set(_edges(load)[:-2]):
        raise _refusal(load, "it is summed under a condition other than being inside the image")


def _edges(load: Element) -> list[Index]:
    """The excesses of the load being in bounds, two for each axis."""
    axes = zip(load.indices, load.tensor.shape, strict=True)
    return [excess for index, size in axes for excess in excesses_beyond(index, size)]


def _from_matrix(load: Element, over: Loops, guards: set[Index]) -> Element:
    tensor = load.tensor
    *walks, channels = (_walk(load, axis, over) for axis in range(len(load.indices)))
    if channels.tap.step != 1:
        raise _refusal(load, "it skips channels")
    first, is_guarded = walks[0], not guards.isdisjoint(_edges(load)[:2])
    has_images = first.tap.extent == 1 and first.place.step == 1 and not is_guarded
    images, *spatial = walks if has_images and len(walks) > 1 else [_AxisIndex(), *walks]
    every = (images, *spatial, channels)
    pixel, pixels = _number(walk.place for walk in every)
    k, depth = _number(walk.tap for walk in every)
    matrix = WindowMatrix(
        *(tensor.buffer, tensor.dtype, (pixels, depth), compact_strides((pixels, depth))),
        *(ZERO, tensor.is_parameter, tuple(_slide(load, walk) for walk in spatial)),
        (images.place.extent, *(walk.size for walk in spatial), channels.tap.extent),
        tuple(walk.stride for walk in every),
        tensor.offset + images.start * images.stride + channels.start * channels.stride,
    )
    return Element(load.dtype, matrix, (pixel, k), None)


def _walk(load: Element, axis: int, over: Loops) -> _AxisIndex:
    if form := load.indices[axis].affine():
        start, strides = form
        place = _count({loop: step for loop, step in strides.items() if loop not in over})
        tap = _count({loop: step for loop, step in strides.items() if loop in over})
        others = (index for other, index in enumerate(load.indices) if other != axis)
        if place and tap and all(index.loops.isdisjoint(strides) for index in others):
            return _AxisIndex(start, place, tap, load.tensor.shape[axis], load.tensor.strides[axis])
    raise _refusal(load, f"its index {axis} is not `place * stride + tap * dilation - padding`")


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
    if len(numbers) < len(fixed) or min(numbers[1:]) < 1:
        raise _refusal(load, "its padding, stride, taps or dilation is symbolic, or runs backwards")
    lower, step, taps, dilation = numbers
    upper = _upper_corner(walk.size - lower, walk.place.extent, step)
    if upper is None:
        raise _refusal(load, "the output's size does not follow from the image's")
    return Slide(lower, upper, step, taps, dilation)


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
