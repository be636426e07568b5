"""`Problem`: what a function computes, free of its loop order, its names and its spelling."""

import math
import re
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass

from tvm.ir import Expr, Var
from tvm.tirx import Add, Buffer, PrimFunc, Sub

from ..ir import variables

# Set on a function that has a convolution. A symbolic size of its products then counts images.
HAS_IMAGES = "tvm_tirx.has_images"
# A dict from the names of symbolic sizes to the values for which a function's graph is cut.
TYPICAL_SIZES = "tvm_tirx.typical_sizes"


@dataclass(frozen=True, eq=False)
class ProblemAxis:
    """An int64 index that runs from zero to an int64 extent, static or symbolic."""

    var: Var
    extent: Expr

    def __str__(self) -> str:
        return f"{self.var.name} < {as_text(self.extent)}"


@dataclass(frozen=True)
class Slide:
    """How a convolution's window moves along one axis of an image.

    Its corner goes from `lower`, `step` at a time, while it is below the size plus `upper`. Each
    corner has a place for each of the `phases`, of which a transposed convolution has several. A
    tap lies `(start + phase + tap * dilation) / phases` beyond the corner, if that is whole.
    """

    lower: int
    upper: int
    step: int
    taps: int
    dilation: int
    phases: int = 1
    start: int = 0

    def offsets(self, phase: int) -> dict[int, int]:
        """From the corner, for each tap that the phase has."""
        reach = {tap: self.start + phase + tap * self.dilation for tap in range(self.taps)}
        return {tap: at // self.phases for tap, at in reach.items() if at % self.phases == 0}


@dataclass(frozen=True, eq=False)
class Windows:
    """A convolution's input: a strided array of images x spatial axes x channels, zero-padded.

    A pixel is one of the window's `places` in an image. Pixels are numbered row-major, and K runs
    row-major over the window's taps and the channels. If it `is_summed`, as for the gradient of the
    weights, K runs over pixels, and the operand's rows over taps and channels.
    """

    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    offset: Expr
    slides: tuple[Slide, ...]
    places: tuple[Expr, ...]
    is_summed: bool

    @property
    def phases(self) -> int:
        return math.prod(slide.phases for slide in self.slides)

    @property
    def taps(self) -> int:
        return math.prod(slide.taps for slide in self.slides)

    def __str__(self) -> str:
        def listed(field: str) -> str:
            return " x ".join(str(getattr(slide, field)) for slide in self.slides)

        fields = "step", "dilation", *["phases"] * (self.phases > 1)
        ways = ", ".join(f"{field} {listed(field)}" for field in fields)
        return f"windows of {listed('taps')} from {listed('lower')}, {ways}"


@dataclass(frozen=True, eq=False)
class Access:
    """A parameter seen as a strided array: `offset + sum(axis * stride)`, in elements, as int64.

    The offset counts from `buffer.data`, so it includes the buffer's own `elem_offset`.
    An axis that is absent from `strides` does not move the access: the tensor is broadcast on it.
    With `windows`, that sum is the number of a pixel instead, and the axis of taps and channels
    has no stride. With a `tap_stride`, K has the stride of a channel, and each tap starts anew.
    """

    buffer: Buffer
    offset: Expr
    strides: Mapping[ProblemAxis, Expr]
    windows: Windows | None = None
    tap_stride: Expr | None = None

    def __str__(self) -> str:
        steps = [f"{axis.var.name} * {_factor(stride)}" for axis, stride in self.strides.items()]
        terms = [x.removesuffix(" * 1") for x in (*steps, as_text(self.offset)) if x != "0"]
        place = " + ".join(terms) or "0"
        return f"{self.buffer.name}[{'pixel ' if self.windows else ''}{place}]"


@dataclass(frozen=True, eq=False)
class Scale:
    """A factor of one operand that is constant over each `block` steps of K.

    `value` is an expression of `index`, which is `k // block` as int64, of the batch variables and
    of the operand's own M or N variable. It has the dtype that it is stored in, if it is one load.
    `tiled` is set where that load reads the 128 x 4 tiled layout: its `offset` and batch strides
    say where each matrix of tiles starts. `matrix` is set where it is strided instead.
    """

    value: Expr
    index: Var
    block: int
    tiled: Access | None = None
    matrix: Access | None = None

    def __str__(self) -> str:
        tiles = f", in tiles from {self.tiled}" if self.tiled else ""
        return f"{as_text(self.value)} for block {self.index.name} of {self.block} steps{tiles}"


@dataclass(frozen=True, eq=False)
class Sparsity:
    """2:4 sparsity: operand `side` stores two of every four steps of K, along `kept`.
    Its value `r` stands at `k = r // 2 * 4 + p`, where `p` is bits `2 * (r % 4)` and up of byte
    `r // 4` of `positions`. That is a uint8 access along `position_bytes` and the operand's rows.
    """

    side: str
    kept: ProblemAxis
    positions: Access
    position_bytes: ProblemAxis

    def __str__(self) -> str:
        return f"{self.kept}, at the positions in {self.positions} for {self.position_bytes}"


@dataclass(frozen=True, eq=False)
class Prologue:
    """A quantised operand: `side` stores `packing` steps of K in each integer, along `stored`.

    Step `period * place.extent + place` is in number `holder` of its period's integers. An integer
    may also hold `row_packing` rows, and the access's stride is then that between such integers.
    `value` is the operand, from that `element`, those int64 variables, its batch and row, and the
    variables of `groups`, such as scales and zero points.
    """

    side: str
    stored: ProblemAxis
    packing: int
    row_packing: int
    period: Var
    place: ProblemAxis
    holder: Expr
    element: Var
    groups: Mapping[Var, Scale]
    value: Expr

    def __str__(self) -> str:
        groups = "".join(f", with {var.name} = {scale}" for var, scale in self.groups.items())
        holder = (
            "each element" if self.holder == 0 else f"element {as_text(self.holder)} of each run"
        )
        rows = f" of {self.row_packing} rows" * (self.row_packing > 1)
        return f"{as_text(self.value)} for {self.place} of {holder}{rows}{groups}"


@dataclass(frozen=True, eq=False)
class Contraction:
    """`result = sum over k of a[batch, m, k] * b[batch, n, k]`, in the dtype of `result`."""

    a: Access
    b: Access
    k: ProblemAxis
    result: Var
    a_scale: Scale | None = None
    b_scale: Scale | None = None
    sparsity: Sparsity | None = None
    prologue: Prologue | None = None

    @property
    def windows(self) -> Windows | None:
        """The windows of a convolution, which at most one operand has."""
        return self.a.windows or self.b.windows

    @property
    def tapped(self) -> Windows | None:
        """Those windows, if K runs over their taps."""
        return self.windows if self.windows and not self.windows.is_summed else None

    @property
    def taps(self) -> int:
        return self.tapped.taps if self.tapped else 1

    @property
    def channels(self) -> Expr:
        """The steps of K for each tap of a convolution, and otherwise all of K."""
        return self.tapped.shape[-1] if self.tapped else self.k.extent

    def __str__(self) -> str:
        lines = [f"{self.result.name}: {self.result.ty} = sum over {self.k} of {self.a} * {self.b}"]
        for operand, scale in ((self.a, self.a_scale), (self.b, self.b_scale)):
            if operand.windows:
                lines.append(f"  {operand.buffer.name} is read in {operand.windows}")
            if scale:
                lines.append(f"  {operand.buffer.name} is scaled by {scale}")
        if self.sparsity:
            sparse = self.a if self.sparsity.side == "a" else self.b
            lines.append(f"  {sparse.buffer.name} is 2:4 sparse and keeps {self.sparsity}")
        if self.prologue:
            stored = getattr(self, self.prologue.side)
            lines.append(f"  {stored.buffer.name} stands for {self.prologue}")
        return "\n".join(lines)


@dataclass(frozen=True, eq=False)
class EpilogueStep:
    """`result = value` at each point, or its `sum` or `max` over the point's block or row."""

    result: Var
    value: Expr
    combine: str = ""

    def __str__(self) -> str:
        reduction = f"{self.combine} along N of " if self.combine else ""
        return f"{self.result.name}: {self.result.ty} = {reduction}{as_text(self.value)}"


@dataclass(frozen=True, eq=False)
class Blocks:
    """N divided into aligned blocks of `size`, which `axis` counts."""

    axis: ProblemAxis
    size: int


@dataclass(frozen=True, eq=False)
class Read:
    """An input of a row kernel that is worth loading as a tile: `result = load`."""

    result: Var
    load: Expr
    access: Access

    def __str__(self) -> str:
        return f"{self.result.name}: {self.result.ty} = {self.access}"


@dataclass(frozen=True, eq=False)
class Output:
    """`target[batch, m, n] = value`.

    `value` is a scalar expression of the contractions' results, the batch, M and N variables, the
    function's scalars and sizes, and loads from its parameters. It may load the old value of this
    or another output at this point, so all values of a point are computed before any is stored.

    It may also use the results of steps and reads. If `by_block`, it is constant over each block,
    and `target` runs along the blocks' axis in place of N. If it `adds`, memory adds it to the old
    value.
    """

    target: Access
    value: Expr
    by_block: bool = False
    adds: bool = False


@dataclass(frozen=True, eq=False)
class Problem:
    """Contractions over one batch x M x N space, and outputs made from them element by element.

    One with no contraction is a row kernel. Its `reads` are the inputs that are worth a tile.
    """

    func: PrimFunc
    batch: tuple[ProblemAxis, ...]
    m: ProblemAxis
    n: ProblemAxis
    contractions: tuple[Contraction, ...]
    outputs: tuple[Output, ...]
    steps: tuple[EpilogueStep, ...] = ()
    blocks: Blocks | None = None
    reads: tuple[Read, ...] = ()

    @property
    def space(self) -> dict[str, ProblemAxis]:
        """The axes, outermost first, by the names that a schedule gives them."""
        return {f"b{i}": axis for i, axis in enumerate(self.batch)} | {"m": self.m, "n": self.n}

    @property
    def tensors(self) -> set[Var]:
        """All that it reads, among other variables."""
        formulas = [x.value for x in self.outputs] + [x.value for x in self.steps]
        for c in self.contractions:
            groups = c.prologue.groups.values() if c.prologue else ()
            formulas += [x.value for x in (c.a_scale, c.b_scale, c.prologue, *groups) if x]
            formulas += [x.buffer for x in (c.a, c.b, c.sparsity and c.sparsity.positions) if x]
        return variables(formulas)

    def __str__(self) -> str:
        space = ", ".join(map(str, self.space.values()))
        if self.blocks:
            space += f" in blocks {self.blocks.axis} of {self.blocks.size}"
        parts = (*self.reads, *self.contractions, *self.steps)
        sums = [textwrap.indent(str(part), "  ") for part in parts]
        stores = [f"  {x.target} {'+' * x.adds}= {as_text(x.value)}" for x in self.outputs]
        return "\n".join([f"for {space}:", *sums, *stores])


def _factor(expr: Expr) -> str:
    text = as_text(expr)
    return f"({text})" if re.search("//|%", text) and not isinstance(expr, Add | Sub) else text


def as_text(expr: Expr) -> str:
    """An expression as TVMScript prints it, less its declarations and int64 wrappers."""
    text = expr.script().splitlines()[-1]
    text = re.sub(r'T\.int64\((-?\d+)\)|T\.Cast\("int64", (\w+)\)', r"\1\2", text)
    return f"({text})" if isinstance(expr, Add | Sub) and expr.ty == "int64" else text
