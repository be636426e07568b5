"""The order in which tiles take a convolution's pixels, and the taps that each work item sums.

Usually that is the order of the output. But a tile runs on from a small image into the next, even
if their channels come first. And a tile of a transposed convolution has pixels of one phase, which
share their taps. Each row of such a tile is stored at a place of its own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import gcd, prod
from typing import NamedTuple

from tvm import ir, tirx

from ..backend.cuda.warps import STAGED_DTYPES
from ..errors import Unsupported
from ..ir import Code, constant, proves, simplify, substitute, variables
from ..problem import Access, Contraction, Problem, ProblemAxis
from ..problem.problem import HAS_IMAGES, Slide, Windows
from ..tile_ir.copies import digits
from ..tile_ir.tensors import all_of, tma_conditions

type Places = Mapping[ProblemAxis, ir.Expr]

_LARGE_IMAGE, _ALIGNED_PIXELS = 256, 8  # of one that fills tiles of its own, which TMA stores


@dataclass(frozen=True, eq=False, kw_only=True)
class Reordered(Problem):
    """The `source`, with the rows of one `side` in the tiles' order. Targets keep their own axes.

    Attributes:
        images: A batch axis of the source that those rows now run over too.
        phase: A new batch axis, for the phases of the `windows`.
    """

    source: Problem
    side: str
    images: ProblemAxis | None
    phase: ProblemAxis | None
    windows: Windows | None

    def locate(self, at: Places) -> tuple[Places, ir.Expr]:
        """A point's int32 place on each axis of the source, and whether it is one of its pixels."""
        old, pixel = _rows(self.source, self.side), constant(at[_rows(self, self.side)])
        inside = []
        if self.phase and self.windows:
            slides, sizes = self.windows.slides, list(map(int, self.windows.places))
            pixel, *corners = digits(pixel, [0, *_corners(self.windows)])
            phases = digits(at[self.phase], [slide.phases for slide in slides])
            for slide, size, corner, phase in zip(slides, sizes, corners, phases, strict=True):
                place = corner * slide.phases + phase
                pixel = pixel * size + place
                inside += [place < size] * bool(size % slide.phases)
        if not self.images:
            return {**at, old: pixel}, all_of(inside)
        image, pixel = digits(pixel, [0, old.extent])
        return {**at, self.images: image, old: pixel}, all_of(inside)


def source_of(problem: Problem) -> Problem:
    return problem.source if isinstance(problem, Reordered) else problem


def stores_vectors(problem: Reordered, tensor: tirx.Buffer, axes: Sequence[ProblemAxis]) -> bool:
    """Whether each pixel's channels are aligned vectors of an output with those axes."""
    is_aligned = all(map(proves, tma_conditions(tensor, written=True).values()))
    is_staged = str(tensor.dtype) in STAGED_DTYPES and tensor.dtype.bits >= 16
    return is_aligned and is_staged and axes[-1] is not _rows(problem.source, problem.side)


def in_tile_order(problem: Problem) -> Problem:
    if isinstance(problem, Reordered) or not problem.contractions:
        return problem
    spread = [c for c in problem.contractions if c.windows and c.windows.phases > 1]
    is_plain = not problem.blocks and not any(output.adds for output in problem.outputs)
    is_plain &= not any(
        c.a_scale or c.b_scale or c.sparsity or c.prologue for c in problem.contractions
    )
    if spread:
        if len(problem.contractions) > 1 or not is_plain:
            raise Unsupported("a transposed convolution must be one sum, with a plain epilogue")
        if variables((windows := spread[0].windows) and windows.places):
            raise Unsupported("the images of a transposed convolution have symbolic sizes")
        return _reordered(problem, "a" if spread[0].a.windows else "b", windows)
    for side in "ab" if is_plain and HAS_IMAGES in problem.func.attrs else "":
        pixels = getattr(_rows(problem, side).extent, "value", _LARGE_IMAGE)
        if (pixels < _LARGE_IMAGE or pixels % _ALIGNED_PIXELS) and _images(problem, side):
            return _reordered(problem, side, None)
    return problem


def _rows(problem: Problem, side: str) -> ProblemAxis:
    return problem.m if side == "a" else problem.n


def _images(problem: Problem, side: str) -> ProblemAxis | None:
    """A batch axis that only that side has, and along which its rows go on."""
    rows, other = _rows(problem, side), "b" if side == "a" else "a"

    def continues(axis: ProblemAxis, c: Contraction) -> bool:
        strides = getattr(c, side).strides
        is_own = axis in strides and rows in strides and axis not in getattr(c, other).strides
        return is_own and proves(strides[axis] == strides[rows] * rows.extent)

    fitting = (x for x in problem.batch if all(continues(x, c) for c in problem.contractions))
    return next(fitting, None)


def _corners(windows: Windows) -> list[int]:
    return [-(-int(n) // x.phases) for n, x in zip(windows.places, windows.slides, strict=True)]


def _reordered(problem: Problem, side: str, windows: Windows | None) -> Reordered:
    old, images = _rows(problem, side), _images(problem, side)

    def in_one_phase(pixels: ir.Expr) -> ir.Expr:
        if not windows:
            return pixels
        if not proves(pixels % (image := prod(map(int, windows.places))) == 0):
            raise Unsupported("the pixels of a transposed convolution do not adjoin in its output")
        return simplify(pixels // image * prod(_corners(windows)))

    def moved(access: Access) -> Access:
        steps = {x: step for x, step in access.strides.items() if x is not images}
        strides = {x: in_one_phase(step) for x, step in steps.items() if x is not old}
        return replace(access, strides=strides | {rows: steps[old]} if old in steps else strides)

    extent = old.extent * images.extent if images else old.extent
    rows = ProblemAxis(tirx.Var("pixel", "int64"), in_one_phase(extent))
    phases = constant(windows.phases if windows else 1, "int64")
    phase = ProblemAxis(tirx.Var("phase", "int64"), phases) if windows else None
    batch = tuple(x for x in (phase, *problem.batch) if x and x is not images)
    accesses = {x: moved(x) for x in (getattr(c, side) for c in problem.contractions)}
    sums = [replace(c, **{side: accesses[getattr(c, side)]}) for c in problem.contractions]  # type: ignore[arg-type]
    m, n = (rows, problem.n) if side == "a" else (problem.m, rows)
    result = Reordered(
        *(problem.func, batch, m, n, tuple(sums), problem.outputs),
        source=problem,
        side=side,
        images=images,
        phase=phase,
        windows=windows,
    )
    places, _ = result.locate({axis: axis.var for axis in (*batch, m, n)})
    values = {x.var: constant(places[x], "int64") for x in (old, images) if x}
    outputs = (replace(x, value=substitute(x.value, values)) for x in problem.outputs)
    return replace(result, outputs=tuple(outputs))


class Tap(NamedTuple):
    """Its `number` among the weights, and its `offsets` from the window's corner."""

    number: ir.Expr
    offsets: tuple[ir.Expr, ...] = ()


class Taps:
    """The `count` taps that a work item takes in turn. `binds` finds those of its phase."""

    def __init__(self, contraction: Contraction, problem: Problem, batch: Places) -> None:
        self.binds, self.count = list[Code](), constant(contraction.taps)
        self._runs: list[list[ir.Expr]] = []  # For each axis: the taps, the first, and its offset.
        if isinstance(problem, Reordered) and problem.phase and problem.windows:
            slides = problem.windows.slides
            phases = digits(batch[problem.phase], [slide.phases for slide in slides])
            self._runs = list(map(self._run, slides, phases))
            self.count = self._named(prod(run[0] for run in self._runs))

    def at(self, contraction: Contraction, turn: ir.Expr) -> Tap:
        if not contraction.tapped:
            return Tap(turn)
        slides = contraction.tapped.slides
        runs = self._runs or [[slide.taps, 0, slide.start] for slide in slides]
        number, offsets = constant(0), []
        for x, run, at in zip(slides, runs, digits(turn, [run[0] for run in runs]), strict=True):
            step = x.phases // gcd(x.phases, x.dilation)
            number = number * x.taps + run[1] + at * step
            offsets.append(at * (step * x.dilation // x.phases) + run[2])
        return Tap(number if self._runs else turn, tuple(offsets))

    def _run(self, slide: Slide, phase: ir.Expr) -> list[ir.Expr]:
        rows = (
            (len(x), *min(x.items(), default=(0, 0)))
            for x in map(slide.offsets, range(slide.phases))
        )
        return [self._named(_looked_up(column, phase)) for column in zip(*rows, strict=True)]

    def _named(self, value: ir.Expr) -> ir.Expr:
        if isinstance(value, tirx.IntImm):
            return value
        self.binds.append(tirx.Bind(var := tirx.Var("tap", "int32"), value))
        return var


def _looked_up(table: Sequence[int], index: ir.Expr) -> ir.Expr:
    others = ((at, constant(entry)) for at, entry in enumerate(table) if entry != table[0])
    return reduce(
        lambda rest, x: tirx.Select(index == x[0], x[1], rest), others, constant(table[0])
    )
