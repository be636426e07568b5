"""Write a problem's products as a plain tile program, under a plan.

For `C[i, j] = relu(sum(A[i, k] * B[j, k]))` in tiles of 128 x 256 x 64, it writes:

    for m, n in parallel(M / 128, N / 256):
        total = zeros((128, 256))
        for k in range(K / 64):
            total += dot(load(A, [m * 128, k * 64]), load(B, [n * 256, k * 64]).T)
        store(C, [m * 128, n * 256], maximum(total, 0))

`transform/legalise` then decides where each tile lives and how scales are applied.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from math import gcd

import tvm_ffi
from tvm import ir, tirx

from ..backend.cuda.warps import has_tensor_memory
from ..ir import Code, constant, divide, serial
from ..plan import Plan
from ..problem import Contraction, Problem, Scale
from ..tile_ir.copies import is_matrix
from ..tile_ir.mma import E4M3, MmaScheme
from ..tile_ir.ops import Dot, ScaledDot, SumSplits, elementwise, new_tile, zeros
from ..tile_ir.tensors import tile_count
from .data_checks import check_positions, check_scales
from .decoding import Decoder
from .epilogue import epilogue
from .grid import Tiling, Window
from .pixels import Tap, Taps, in_tile_order
from .schemes import scheme_of
from .side_inputs import positions_tile, scale_tile
from .views import MatrixView, Views


def product_program(problem: Problem, plan: Plan, arch: str, by_tma: bool = True) -> tirx.PrimFunc:
    """Without `by_tma`, the stores ask to be made by threads, which serves any strides."""
    problem = in_tile_order(problem)
    tiling = Tiling(problem, plan, *(problem.m, problem.n)[:: -1 if plan.swap else 1])
    views, scheme = Views(problem), scheme_of(problem, arch)
    totals = {c: tiling.new_tile("sum", c.result.ty.dtype) for c in problem.contractions}
    groups = ({c: totals[c] for c in group} for group in by_depth(problem))
    loops = [_KLoop(tiling, views, scheme, group) for group in groups]
    body = (
        [(tirx.AllocBuffer(total), zeros(total)) for total in totals.values()],
        [loop.data_checks() for loop in loops] if has_tensor_memory(arch) else None,
        [loop.code() for loop in loops],
        map(SumSplits, totals.values()) if plan.split_k > 1 or plan.stream_k else None,
        epilogue(tiling, views, totals, by_tma),
    )
    return tiling.program(views.all, body)


def by_depth(problem: Problem) -> list[list[Contraction]]:
    """The contractions, in groups that can share a loop."""
    groups = defaultdict(list)
    for contraction in problem.contractions:
        groups[contraction.taps, tvm_ffi.StructuralKey(contraction.channels)].append(contraction)
    return list(groups.values())


@dataclass(frozen=True, eq=False)
class _KLoop:
    """The loop of the contractions of one depth, which load a common operand once.

    Where an operand is read in windows, each block of channels takes a step for each tap. Steps
    that a split adds at the end lie beyond the channels, where both operands are zero.
    """

    tiling: Tiling
    views: Views
    scheme: MmaScheme
    totals: Mapping[Contraction, tirx.Buffer]

    @property
    def first(self) -> Contraction:
        return next(iter(self.totals))

    @cached_property
    def taps(self) -> Taps:
        return Taps(self.first, self.tiling.problem, self.tiling.batch)

    @cached_property
    def decoders(self) -> dict[Contraction, Decoder]:
        window = self._windows(constant(0), self.tiling.plan.tile_k)[0]
        prologues = {c: c.prologue for c in self.totals if c.prologue}
        return {c: Decoder(x, self.tiling.plan, self.views, window) for c, x in prologues.items()}

    def code(self) -> Code:
        """The steps that are this work item's."""
        steps = tile_count(self.first.channels, self.tiling.plan.tile_k) * self.taps.count
        binds, first, count = self.tiling.share_of(steps)
        tables = [x.whole_tables() for x in self.decoders.values()]
        return self.taps.binds, tables, binds, serial(count, lambda k: self.step(first + k), "k")

    def data_checks(self) -> Iterator[Code]:
        tiling, contraction = self.tiling, self.first
        windows = self._windows(constant(0), tiling.plan.tile_k)
        if contraction.sparsity:
            values = self.views.operands[contraction][tiling.plan.swap]
            yield check_positions(contraction.sparsity, values, windows[0], tiling)
        for scale, window in zip(self._scales(contraction), windows, strict=True):
            if scale and self.scheme.scale_dtype == E4M3:
                yield check_scales(scale, self.scheme, window, tiling)

    def step(self, step: ir.Expr) -> Iterator[Code]:
        """All loads, and then the dots: one for each contraction and each partial sum."""
        plan, dots = self.tiling.plan, []
        block, turn = divide(step, tirx.max(self.taps.count, 1))
        depth = plan.tile_k // self.scheme.parts(plan.tile_k)
        tiles: dict[tuple[MatrixView, int], tuple[tirx.Buffer, bool]] = {}
        for first, (contraction, total) in product(
            range(0, plan.tile_k, depth), self.totals.items()
        ):
            windows = self._windows(block * plan.tile_k + first, depth)
            views = self.views.operands[contraction][:: -1 if plan.swap else 1]
            tap = self.taps.at(contraction, turn)
            for view, window, side in zip(views, windows, "ab", strict=True):
                if (view, first) not in tiles:
                    code, tiles[view, first] = self._operand(contraction, view, window, tap, side)
                    yield code
            (a, a_turned), (b, b_turned) = (tiles[view, first] for view in views)
            dot = Dot(total, a, b, True, a_turned, not b_turned)
            if contraction.prologue:
                loads, weight = self.decoders[contraction].step(dot, windows[0])
                yield loads
                dot = replace(dot, a=new_tile("a", plan.tile_m, depth, b.dtype), transpose_a=False)
                dots += [tirx.AllocBuffer(dot.a), elementwise(dot.a, weight)]
            code, with_inputs = self._with_side_inputs(dot, contraction, windows)
            dots.append(with_inputs)
            yield code
        yield dots

    def _windows(self, first_k: ir.Expr, depth: int) -> tuple[Window, Window]:
        tiling, plan, along_k = self.tiling, self.tiling.plan, (self.first.k, first_k, depth)
        return (
            Window(tiling.batch, tiling.rows, tiling.first_row, plan.tile_m, *along_k),
            Window(tiling.batch, tiling.columns, tiling.first_column, plan.tile_n, *along_k),
        )

    def _scales(self, contraction: Contraction) -> tuple[Scale | None, ...]:
        return (contraction.a_scale, contraction.b_scale)[:: -1 if self.tiling.plan.swap else 1]

    def _operand(
        self, contraction: Contraction, view: MatrixView, window: Window, tap: Tap, side: str
    ) -> tuple[Code, tuple[tirx.Buffer, bool]]:
        """Code that loads an operand's tile, the tile, and whether K runs down it."""
        packing, row_packing, starts = 1, 1, self.tiling.starts
        if contraction.sparsity and contraction.sparsity.kept in view.axes:
            packing = 2
        elif contraction.prologue and contraction.prologue.stored in view.axes:
            packing, row_packing = contraction.prologue.packing, contraction.prologue.row_packing
            starts[window.rows] //= row_packing
        rows, columns = (
            window.row_count // row_packing if axis is window.rows else window.depth // packing
            for axis in view.axes[-2:]
        )
        tile = new_tile(f"{view.name}_tile", rows, columns, view.tensor.dtype)
        load = view.load(tile, starts, tap, window.first_k // packing)
        load, plan = self.tiling.hinted(load, side), self.tiling.plan
        if is_matrix(load):
            clipped = plan.clip and view.axes[-2] is window.rows
            load = replace(load, clipped=clipped, prefetch=vars(plan)[f"prefetch_{side}"])
        return (tirx.AllocBuffer(tile), load), (tile, view.axes[-1] is window.rows)

    def _with_side_inputs(
        self, dot: Dot, contraction: Contraction, windows: tuple[Window, Window]
    ) -> tuple[Code, Dot | ScaledDot]:
        """Code that makes any tiles of positions or scales, and the dot that names them."""
        if contraction.sparsity:
            code, positions = positions_tile(contraction.sparsity, windows[0])
            return code, replace(dot, positions=positions)
        scales = self._scales(contraction)
        if not any(scales):
            return None, dot
        block = gcd(windows[0].depth, *(scale.block for scale in scales if scale))
        (make_a, a), (make_b, b) = map(partial(scale_tile, self.scheme, block), scales, windows)
        operands = dot.result, dot.a, dot.b, True, dot.transpose_a, dot.transpose_b
        return (make_a, make_b), ScaledDot(*operands, a, b, block, self.scheme.scale_dtype)
