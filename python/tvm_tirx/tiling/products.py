"""The K loop of a problem's tile program."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import product
from operator import mul

from tvm import ir, sym, tirx

from ..ir import Code, constant, divide, proves, serial, substitute, variables
from ..problem import Contraction, ProblemAxis, Scale
from ..tile_ir.ops import Dot, elementwise, new_tile
from ..tile_ir.tensors import tile_count
from .copy_kinds import copied_in, elements_of_a, packed_like, read_in
from .data_checks import check_positions, check_scales
from .grid import Tiling
from .method import E4M3, MmaScheme
from .prologues import WeightDecoder
from .side_inputs import Window, positions_tile, scale_tile
from .views import MatrixView, Views


@dataclass(frozen=True, eq=False)
class KLoop:
    """Contractions of one depth share a loop, and load a common operand once.

    Where an operand is read in windows, each block of channels takes a step for each tap. Steps
    that a split adds at the end then lie beyond the channels, where both operands are zero.
    """

    tiling: Tiling
    views: Views
    method: MmaScheme
    results: Mapping[Contraction, tirx.Buffer]
    tensor_memory: bool
    by_tma: bool

    @property
    def k(self) -> ProblemAxis:
        return next(iter(self.results)).k

    @property
    def taps(self) -> int:
        return next(iter(self.results)).taps

    @property
    def channels(self) -> ir.Expr:
        return next(iter(self.results)).channels

    @property
    def steps(self) -> ir.Expr:
        plan = self.tiling.plan
        return tile_count(tile_count(self.channels, plan.tile_k) * self.taps, plan.split_k)

    @property
    def parts(self) -> range:
        """A step that is deeper than a partial sum has several, whose dots overlap the scaling."""
        return range(self.method.parts(self.tiling.plan.tile_k))

    def code(self) -> Iterator[Code]:
        for total in self.results.values() if self.method.promotion_depth else ():
            yield elementwise(total, lambda _, __: tirx.const(0, "float32"))
        yield map(tirx.AllocBuffer, self._row_scales.values()), self._fetch_row_scales(constant(0))
        yield [decoder.start() for decoder in self._decoders.values()]
        yield map(self._data_checks, self.results) if self.tensor_memory else None
        yield serial(self.steps, self._step, "k")

    def _data_checks(self, contraction: Contraction) -> Iterator[Code]:
        tiling, method = self.tiling, self.method
        windows = [replace(window, first_k=constant(0)) for window in self._windows(constant(0), 0)]
        if contraction.sparsity:
            values = self.views.operands[contraction][tiling.plan.swap]
            yield check_positions(contraction.sparsity, values, windows[0], tiling)
        for scale, window in zip(self._scales(contraction), windows, strict=True):
            if scale and method.scale_dtype == E4M3:
                yield check_scales(scale, method, window, tiling)

    def _block_and_tap(self, step: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
        return divide(self.tiling.split * self.steps + step, self.taps)

    def _windows(self, step: ir.Expr, part: int) -> tuple[Window, Window]:
        tiling, plan = self.tiling, self.tiling.plan
        depth = plan.tile_k // len(self.parts)
        along_k = self.k, self._block_and_tap(step)[0] * plan.tile_k + part * depth, depth
        return (
            Window(tiling.batch, tiling.rows, tiling.first_row, plan.tile_m, *along_k),
            Window(tiling.batch, tiling.columns, tiling.first_column, plan.tile_n, *along_k),
        )

    def _scales(self, contraction: Contraction) -> tuple[Scale | None, ...]:
        return (contraction.a_scale, contraction.b_scale)[:: -1 if self.tiling.plan.swap else 1]

    def _step(self, step: ir.Expr) -> Iterator[Code]:
        tiling, plan = self.tiling, self.tiling.plan
        tiles: dict[tuple[MatrixView, int], tuple[tirx.Buffer, bool]] = {}
        in_registers: dict[tirx.Buffer, tirx.Buffer] = {}
        dots: list[Code] = []
        updates: list[Code] = []
        _, tap = self._block_and_tap(step)
        for part, (contraction, total) in product(self.parts, self.results.items()):
            left, right = self._windows(step, part)
            a, b = self.views.operands[contraction][:: -1 if plan.swap else 1]
            for view, window, side in ((a, left, "a"), (b, right, "b")):
                if (view, part) not in tiles:
                    code, tiles[view, part] = self._operand(contraction, view, window, tap, side)
                    yield code
            (a_tile, a_turned), (b_tile, b_turned) = tiles[a, part], tiles[b, part]
            dot = Dot(total, a_tile, b_tile, step > 0, a_turned, not b_turned)
            if self.method.promotion_depth:
                partial = tiling.new_tile("partial", self.method.sum_dtype)
                early, update = self._promotion(contraction, part, partial, right)
                dot = replace(dot, result=partial, accumulate=False)
                dots.append(tirx.AllocBuffer(partial))
                updates.append(update)
            else:
                dot = self._with_end_of_k(dot, step)
                early, dot = self._with_side_inputs(dot, contraction, left, right)
            yield early
            if decoder := self._decoders.get((contraction, part)):
                dots.append(decoder.dots(dot, left, self._windows(step + 1, part)[0]))
                continue
            if plan.read_a != "none":
                if a_tile not in in_registers:
                    in_registers[a_tile] = packed_like(dot, dot.depth)
                    dots.append(read_in(in_registers[a_tile], elements_of_a(dot), plan.read_a))
                dot = replace(dot, a=in_registers[a_tile], transpose_a=False)
            dots.append(dot)
        yield self._fetch_row_scales(step + 1), dots, updates

    def _operand(
        self, contraction: Contraction, view: MatrixView, window: Window, tap: ir.Expr, side: str
    ) -> tuple[Code, tuple[tirx.Buffer, bool]]:
        """Code that fills its tile, the tile, and whether K runs down it."""
        plan, packing = self.tiling.plan, 1
        if contraction.sparsity and contraction.sparsity.kept in view.axes:
            packing = 2
        elif contraction.prologue and contraction.prologue.stored in view.axes:
            packing = contraction.prologue.packing
        rows, columns = (
            window.row_count if axis is window.rows else window.depth // packing
            for axis in view.axes[-2:]
        )
        tile = new_tile(f"{view.name}_tile", rows, columns, view.tensor.dtype, "shared")
        load = view.load(tile, self.tiling.starts, tap, window.first_k // packing)
        if self.by_tma and str(tile.dtype) == "float32":
            # The MMA would cut float32 short, where TMA can round it.
            load = replace(load, box=replace(load.box, round_to_tf32=True))
        code, tile = copied_in(load, plan, side, self.by_tma)
        return code, (tile, (view.axes[-1] is window.rows) != plan.copy_kind(side).transpose)

    @cached_property
    def _decoders(self) -> dict[tuple[Contraction, int], WeightDecoder]:
        plan = self.tiling.plan
        ragged = not proves(self.k.extent % (plan.tile_k * plan.split_k) == 0)
        return {
            (c, part): WeightDecoder(
                c.prologue, self._windows(constant(0), part)[0], ragged, self.tensor_memory
            )
            for c, part in product(self.results, self.parts)
            if c.prologue
        }

    def _with_end_of_k(self, dot: Dot, step: ir.Expr) -> Dot:
        plan, extent = self.tiling.plan, self.channels
        if (
            not isinstance(extent, tirx.IntImm)
            or plan.split_k > 1
            or not extent.value % plan.tile_k
        ):
            return dot
        in_last_block = step >= self.steps - self.taps
        return replace(dot, short=in_last_block, short_depth=extent.value % plan.tile_k)

    def _with_side_inputs(
        self,
        dot: Dot,
        contraction: Contraction,
        left: Window,
        right: Window,
    ) -> tuple[Code, Dot]:
        """The tiles that the MMA reads beside its operands, and the dot that names them."""
        inputs, method, scales = {}, self.method, self._scales(contraction)
        if contraction.sparsity:
            inputs["positions"] = positions_tile(contraction.sparsity, left, self.tensor_memory)
        if method.scale_dtype:
            inputs["scales_a"] = scale_tile(scales[0], method, left)
            inputs["scales_b"] = scale_tile(scales[1], method, right)
            dot = replace(dot, scale_dtype=method.scale_dtype, scale_block=method.scale_block)
        fills = [(tirx.AllocBuffer(tile), fill) for tile, fill in inputs.values()]
        return fills, replace(dot, **{name: tile for name, (tile, _) in inputs.items()})

    @cached_property
    def _row_scales(self) -> dict[tuple[Contraction, int, int], tirx.Buffer]:
        """By contraction, part and side: a tile for each scale that holds along an output row."""
        tiling, found = self.tiling, {}
        for contraction in self.results if self.method.promotion_depth else ():
            for part, (side, scale) in product(self.parts, enumerate(self._scales(contraction))):
                if scale and not (
                    side and rows_sharing(scale, tiling.columns) % tiling.plan.tile_n
                ):
                    found[contraction, part, side] = self._column_tile("next_scale")
        return found

    def _column_tile(self, name: str) -> tirx.Buffer:
        return new_tile(name, self.tiling.plan.tile_m, 1, "float32")

    def _fetch_row_scales(self, step: ir.Expr) -> Code:
        """Done a step ahead, to hide the latency."""

        def fetch(tile: tirx.Buffer, contraction: Contraction, part: int, side: int) -> Code:
            window, scale = self._windows(step, part)[side], self._scales(contraction)[side]
            assert scale is not None
            return elementwise(tile, lambda i, _: window.factor(scale, 0 if side else i))

        return [fetch(tile, *key) for key, tile in self._row_scales.items()]

    def _promotion(
        self, contraction: Contraction, part: int, partial: tirx.Buffer, right: Window
    ) -> tuple[Code, Code]:
        """Code that takes the part's row scales, and code that scales its sum into the total."""
        fetched = [tile for key, tile in self._row_scales.items() if key[:2] == (contraction, part)]
        by_column = (
            None if (contraction, part, 1) in self._row_scales else self._scales(contraction)[1]
        )
        total, by_row = self.results[contraction], self._column_tile("scale")

        def row_scale(i: ir.Var, _: ir.Var) -> ir.Expr:
            return reduce(mul, (tile[i, 0] for tile in fetched))

        def updated(i: ir.Var, j: ir.Var) -> ir.Expr:
            factors = [by_row[i, 0]] if fetched else []
            factors += [right.factor(by_column, j)] if by_column else []
            return total[i, j] + reduce(mul, [*factors, partial[i, j].astype("float32")])

        early = (tirx.AllocBuffer(by_row), elementwise(by_row, row_scale)) if fetched else None
        return early, elementwise(total, updated)


def rows_sharing(scale: Scale, rows: ProblemAxis) -> int:
    """How many aligned rows are sure to have the same scale: a power of two, up to 256."""
    group, within = tirx.Var("group", "int64"), tirx.Var("within", "int64")
    for size in (256, 128, 64, 32, 16, 8):
        analyzer = sym.Analyzer()
        analyzer.bind(within, ir.Range(constant(0, "int64"), constant(size, "int64")))
        value = analyzer.simplify(substitute(scale.value, {rows.var: group * size + within}))
        if within not in variables(value):
            return size
    return 1
