"""A problem's tensors, redeclared as copies see them: batch dimensions, then rows and columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import tvm_ffi
from tvm import ir, tirx

from ..backend.cuda.hardware import TMA
from ..errors import Unsupported
from ..ir import constant, proves
from ..problem import Access, Contraction, Problem, ProblemAxis, Scale
from ..tile_ir.ops import Box, Load
from ..tile_ir.tensors import strides, tma_conditions
from .pixels import Tap, source_of

_ALIGNED_STRIDE = 128  # in elements of any format


@dataclass(frozen=True, eq=False)
class MatrixView:
    """A parameter redeclared with one dimension for each of `axes`, the contiguous one last.

    Attributes:
        pixels: Set for images that are read in windows. `axes` are then those of a tile.
        tap: For the weights that go with those, the one of `axes` that counts the window's taps.
    """

    declaration: tirx.DeclBuffer
    axes: tuple[ProblemAxis, ...]
    pixels: Access | None = None
    tap: ProblemAxis | None = None

    @property
    def tensor(self) -> tirx.Buffer:
        return self.declaration.buffer

    @property
    def name(self) -> str:
        return str(self.tensor.name)

    def load(
        self,
        tile: tirx.Buffer,
        starts: Mapping[ProblemAxis, ir.Expr],
        tap: Tap,
        first_k: ir.Expr,
    ) -> Load:
        """`starts` has all axes but the summed ones."""
        if not (self.pixels and self.pixels.windows):
            origin = (tap.number if x is self.tap else starts.get(x, first_k) for x in self.axes)
            return Load(tile, self.tensor, tuple(origin))
        walk, windows = self.pixels.strides.items(), self.pixels.windows
        steps = (starts.get(axis, first_k) * constant(step) for axis, step in walk)
        pixel, slides = sum(steps, constant(self.pixels.offset)), windows.slides
        box = Box(
            element_strides=(1, *(slide.step for slide in slides), 1),
            lower_corner=tuple(slide.lower for slide in slides),
            upper_corner=tuple(slide.upper for slide in slides),
        )
        load = Load(tile, self.tensor, (pixel, starts.get(self.axes[-1], first_k)), box=box)
        if not windows.is_summed or windows.taps == 1:
            return replace(load, offsets=tap.offsets or (constant(0),) * len(slides))
        gaps, taps = zip(*((constant(x.dilation), x.taps) for x in slides), strict=True)
        return replace(load, offsets=gaps, taps=taps)


class Views:
    """A problem's operands and outputs as views. Equal accesses get one and the same view."""

    def __init__(self, problem: Problem) -> None:
        batch, m, n = problem.batch, problem.m, problem.n
        distinct: dict[tuple[object, ...], MatrixView] = {}

        def operand(c: Contraction, side: str, rows: ProblemAxis) -> MatrixView:
            view = _operand_view(c, side, batch, rows)
            roles = tuple(axis if axis in (*batch, rows) else None for axis in view.axes)
            key = getattr(c, side).buffer, roles, tvm_ffi.StructuralKey(view.tensor.ty), view.pixels
            return distinct.setdefault(key, view)

        self.operands = {c: (operand(c, "a", m), operand(c, "b", n)) for c in problem.contractions}
        self.inputs = list(distinct.values())
        source = source_of(problem)
        blocks = problem.blocks.axis if problem.blocks else source.n
        self.outputs = [
            view_of(output.target, source.batch, source.m, blocks if output.by_block else source.n)
            for output in problem.outputs
        ]
        self.groups = {
            scale: view
            for prologue in (c.prologue for c in problem.contractions if c.prologue)
            for scale in prologue.groups.values()
            if (view := _group_view(scale, batch, m if prologue.side == "a" else n))
        }
        self.all = [*self.inputs, *self.groups.values(), *self.outputs]


def _operand_view(
    c: Contraction, side: str, batch: Sequence[ProblemAxis], rows: ProblemAxis
) -> MatrixView:
    access: Access = getattr(c, side)
    if c.sparsity and c.sparsity.side == side:
        return view_of(access, batch, rows, c.sparsity.kept)
    if c.prologue and c.prologue.side == side:
        return view_of(access, batch, rows, c.prologue.stored, c.prologue.row_packing)
    if access.windows and access.windows.is_summed:
        return _images(access, c.k, rows)
    if not c.tapped:
        return view_of(access, batch, rows, c.k)
    channels = ProblemAxis(tirx.Var("channel", "int64"), c.channels)
    if access.windows:
        return _images(access, rows, channels)
    return _weights(access, batch, rows, c.k, c.taps, channels)


def _group_view(scale: Scale, batch: Sequence[ProblemAxis], rows: ProblemAxis) -> MatrixView | None:
    """A prologue's scales or zero points as groups x rows, if they lie so and TMA can load them."""
    access = scale.matrix
    blocks = [axis for axis in (access.strides if access else ()) if axis.var.same_as(scale.index)]
    if not (access and blocks and rows in access.strides and access.strides[rows] == 1):
        return None
    view = view_of(access, batch, blocks[0], rows)
    suits_tma = all(map(proves, tma_conditions(view.tensor, written=False).values()))
    return view if suits_tma and 8 <= view.tensor.dtype.bits <= 32 else None


def view_of(
    access: Access,
    batch: Sequence[ProblemAxis],
    rows: ProblemAxis,
    columns: ProblemAxis,
    row_packing: int = 1,
) -> MatrixView:
    """View `access` as matrices over `rows` and `columns`, transposed if that is how they lie."""
    buffer, packed = access.buffer, {rows: tirx.ceildiv(rows.extent, row_packing)}
    if _contiguity(access, rows) > _contiguity(access, columns):
        rows, columns = columns, rows
    axes = (*(axis for axis in batch if axis in access.strides), rows, columns)
    if len(axes) > TMA.max_rank:
        raise Unsupported(
            f"{buffer.name} has {len(axes) - 2} batch axes that do not merge, "
            f"and TMA takes {TMA.max_rank - 2}"
        )
    # An axis without a stride does not move the access. One of extent 1 may as well suit TMA.
    steps = [
        constant(1 if axis is columns else _ALIGNED_STRIDE, "int64")
        if axis.extent == 1
        else access.strides.get(axis, constant(0, "int64"))
        for axis in axes
    ]
    extents = [packed.get(axis, axis.extent) if row_packing > 1 else axis.extent for axis in axes]
    return MatrixView(_declared(buffer, extents, steps, access.offset), axes)


def _images(access: Access, pixels: ProblemAxis, channels: ProblemAxis) -> MatrixView:
    windows = access.windows
    assert windows is not None
    if (spatial := len(windows.slides)) > TMA.max_rank - 2:
        raise Unsupported(
            f"{access.buffer.name} has {spatial} spatial axes, and TMA takes {TMA.max_rank - 2}"
        )
    steps = [
        constant(_ALIGNED_STRIDE, "int64") if size == 1 else step
        for size, step in zip(windows.shape[:-1], windows.strides, strict=False)
    ]
    images = _declared(access.buffer, windows.shape, [*steps, windows.strides[-1]], windows.offset)
    return MatrixView(images, (pixels, channels), pixels=access)


def _weights(
    access: Access,
    batch: Sequence[ProblemAxis],
    rows: ProblemAxis,
    k: ProblemAxis,
    taps: int,
    channels: ProblemAxis,
) -> MatrixView:
    """A matrix for each tap, so that a tile ends in zeros where the channels do."""
    tap, step = ProblemAxis(tirx.Var("tap", "int64"), constant(taps, "int64")), access.strides[k]
    tap_stride = step * channels.extent if access.tap_stride is None else access.tap_stride
    steps = {**access.strides, tap: tap_stride, channels: step}
    view = view_of(replace(access, strides=steps), (*batch, tap), rows, channels)
    return replace(view, tap=tap)


def _declared(
    buffer: tirx.Buffer, shape: Sequence[ir.Expr], steps: Sequence[ir.Expr], offset: ir.Expr
) -> tirx.DeclBuffer:
    tensor = tirx.decl_buffer(
        list(shape), buffer.dtype, buffer.name, strides=list(steps), elem_offset=offset, layout=None
    )
    return tirx.DeclBuffer(tensor, data=buffer.data)


def _contiguity(access: Access, axis: ProblemAxis) -> int:
    """How likely `axis` is to have a stride of 1 at run time."""
    stride = access.strides.get(axis)
    if stride is None:
        return 1
    if stride == 1:
        return 3
    return 2 if not isinstance(stride, tirx.IntImm) and stride == strides(access.buffer)[-1] else 0
