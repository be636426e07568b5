"""A problem's tensors, as a graph that a schedule adds caches to."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from tvm import ir, tirx

from ..ir import collect
from ..problem import Problem, ProblemAxis
from ..problem.problem import as_text
from ..tiling.row_kernels import Folded
from ..tiling.views import Views
from .loops import Extent, Nest, plain


@dataclass(eq=False)
class Tensor:
    """A parameter, a reduction's result, or a copy of either.

    Attributes:
        axes: The roots that it moves along, the contiguous one last.
        formula, inputs: What it is computed from, unless it is only read.
        reduces: The root that it is a reduction over.
        sides: For an input that goes to shared memory as tiles, `m` or `n` or both.
        copied: For a cache, the tensor one step nearer to global memory.
        after, before: Its own caches.
        kind, hint: How a cache is copied to or from `copied`.
        memory, stages, swizzle, layout, marks: What the schedule has said of it, if anything.
    """

    name: str
    dtype: str
    shape: tuple[Extent, ...]
    axes: tuple[str, ...]
    formula: str = ""
    inputs: list["Tensor"] = field(default_factory=list)
    reduces: str = ""
    is_parameter: bool = False
    by_block: bool = False
    sides: tuple[str, ...] = ()
    partial: "Tensor | None" = None
    is_partial: bool = False
    copied: "Tensor | None" = None
    after: "Tensor | None" = None
    before: "Tensor | None" = None
    kind: str | None = None
    hint: str | None = None
    memory: str | None = None
    stages: int | None = None
    swizzle: int | None = None
    layout: tuple[str, ...] | None = None
    marks: dict[str, str] = field(default_factory=dict)

    @property
    def copies_a_parameter(self) -> bool:
        return self.copied is not None and self.copied.is_parameter

    @property
    def is_stored(self) -> bool:
        """Whether it is a cache on the way to an output."""
        return self.copied is not None and self.copied.before is self


class Graph:
    def __init__(self, problem: Problem, nest: Nest) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._nest, self._made = nest, dict[ir.Var, Tensor]()
        self._roots = {axis.var: root for root, axis in problem.space.items()}
        self._roots |= {problem.blocks.axis.var: "n"} if problem.blocks else {}
        for param in filter(tirx.is_buffer_var, problem.func.params):
            shape = tuple(map(plain, param.shape))
            self._made[param] = self.add(Tensor(param.name, str(param.dtype), shape, ()))
            self._made[param].is_parameter = True
        views = Views(problem)
        self._add_contractions(problem, views)
        for read in problem.reads:
            folded = Folded(problem, 1)
            axes = [x for x in folded.view(read.access).axes if x is not folded.pieces]
            self._read_as_tiles(read.access.buffer, axes, "m" if folded.side(read) == "a" else "n")
            self._made[read.result] = self._made[read.access.buffer]
        for step in problem.steps:
            whole_row = bool(step.combine) and not problem.blocks
            tensor = self._add_result(step.result, nest.reduced if whole_row else "")
            self._define(tensor, str(step).partition(" = ")[2], [step.value])
        for output, view in zip(problem.outputs, views.outputs, strict=True):
            tensor = self._made[output.target.buffer]
            self._define(tensor, as_text(output.value), [output.value])
            tensor.by_block = by_block = output.by_block
            tensor.axes = tuple(x for x in self._named(view.axes) if x != "n" or not by_block)

    def add(self, tensor: Tensor) -> Tensor:
        tensor.name = str(tensor.name)  # TVM gives longer names a type of its own.
        while tensor.name in self.tensors:
            tensor.name += "_"
        return self.tensors.setdefault(tensor.name, tensor)

    def users(self, tensor: Tensor) -> list[Tensor]:
        return [other for other in self.tensors.values() if tensor in other.inputs]

    def _add_contractions(self, problem: Problem, views: Views) -> None:
        for c in problem.contractions:
            for access, view, side in zip((c.a, c.b), views.operands[c], "mn", strict=True):
                self._read_as_tiles(access.buffer, view.axes, side)
            scales = [c.a_scale, c.b_scale, *(c.prologue.groups.values() if c.prologue else ())]
            self._roots |= {scale.index: "k" for scale in scales if scale}
            read = [c.a.buffer, c.b.buffer, c.sparsity and c.sparsity.positions.buffer]
            read += [scale.value for scale in scales if scale]
            self._define(self._add_result(c.result, "k"), str(c).partition(" = ")[2], read)

    def _add_result(self, result: ir.Var, reduces: str) -> Tensor:
        axes = tuple(root for root in self._nest.roots if root not in ("k", reduces))
        shape = tuple(self._nest.roots[root].extent for root in axes)
        tensor = Tensor(result.name, str(result.ty), shape, axes, reduces=reduces)
        return self._made.setdefault(result, self.add(tensor))

    def _read_as_tiles(self, buffer: tirx.Buffer, axes: Iterable[ProblemAxis], side: str) -> None:
        tensor = self._made[buffer]
        tensor.axes = tensor.axes or self._named(axes)
        tensor.sides = tuple(dict.fromkeys((*tensor.sides, side)))

    def _define(self, tensor: Tensor, formula: str, read: Sequence[ir.Expr | None]) -> None:
        used = (self._made[var] for var in collect(read, ir.Var) if var in self._made)
        tensor.formula, tensor.inputs = formula, list(dict.fromkeys(used))
        for load in collect(read, ir.TensorLoad):
            roots = (self._roots.get(var) for var in collect(load.indices, ir.Var))
            source = self._made[load.source]
            source.axes = source.axes or tuple(dict.fromkeys(filter(None, roots)))

    def _named(self, axes: Iterable[ProblemAxis]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self._roots.get(axis.var, "k") for axis in axes))
