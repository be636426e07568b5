"""Products over groups of rows, whose sizes are in device memory, as in a mixture of experts.

The groups lie one after another from row 0. A negative size counts as zero.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from tvm import ir, tirx
from tvm.script import tirx as T

from .. import tile
from ..arithmetic.number_formats import HALVES
from ..backend.cuda.warps import has_tensor_memory
from ..ir.rewrite import function_of
from ..plan import PLAN_ATTRIBUTE, Plan
from ..planner.machines import machine_of
from ..target import TargetLike, architecture
from ..tiling.activations import with_quick_sigmoids
from .grouped_plans import SCALE_BLOCK, GroupedShape, grouped_plan

type Epilogue = Callable[..., Sequence[tile.Tile]]  # from the products to the outputs

_DTYPES = "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"
_TYPICAL_GROUP = 512  # rows, where the caller names no number


def grouped_matmul(
    groups: int,
    n: int,
    k: int,
    dtype: str = "bfloat16",
    target: TargetLike = "sm_90a",
    *,
    rows: int | None = None,
    activation: Callable[[tile.Tile], tile.Tile] | None = None,
    gated: bool = False,
    gathered: bool = False,
    transposed: bool = False,
    keep_products: bool = False,
    out_dtype: str | None = None,
) -> tirx.PrimFunc:
    """`y[r] = activation(x[r] @ w[g].T)` for each row `r` of group `g`.

    Past the last group, the products are zeros.
    An fp8 `dtype` takes a float32 scale for each 1 x 128 of `x`, and each 128 x 128 of a weight.

    Args:
        rows: The number of rows to plan for, on `target`. The kernel still takes any number.
        gated: The result is multiplied by `x[r] @ up[g].T`.
        gathered: Row `r` is `x[token_of_row[r]]`.
        transposed: The weights are (groups, k, n).
        keep_products: The kernel also stores each product as it is.
    """
    if dtype not in _DTYPES:
        raise ValueError(f"dtype must be one of {_DTYPES}, not {dtype!r}")
    out_dtype = out_dtype or ("bfloat16" if "float8" in dtype else dtype)
    if transposed and "float8" in dtype:
        raise ValueError(f"weights of {dtype} must be (groups, n, k), so not transposed")
    weights = 1 + gated
    traits = transposed, gathered, activation is not None, weights, 1 + weights * keep_products
    shape, arch = GroupedShape(groups, n, k, dtype, out_dtype, *traits), architecture(target)
    plan = grouped_plan(shape, _TYPICAL_GROUP * groups if rows is None else rows, arch)

    def epilogue(*products: tile.Tile) -> Sequence[tile.Tile]:
        result = activation(products[0]) if activation else products[0]
        return result * products[1] if gated else result, *products

    return grouped_program(shape, epilogue, plan, arch, planned=rows is not None)


def expert_layer(
    experts: int,
    n: int,
    k: int,
    dtype: str = "bfloat16",
    target: TargetLike = "sm_90a",
    **options: Any,
) -> tirx.PrimFunc:
    """`grouped_matmul` of `x[token_of_row]`, with no copy of it. An unknown token is zeros."""
    return grouped_matmul(experts, n, k, dtype, target, gathered=True, **options)


def grouped_program(
    shape: GroupedShape, epilogue: Epilogue, plan: Plan, arch: str, planned: bool = True
) -> tirx.PrimFunc:
    """The product in the tiles of `plan`. If `planned`, it keeps its turns and its cluster."""
    groups, n, k, dtype, out = shape.groups, shape.n, shape.k, shape.dtype, shape.out_dtype
    rows, blocks = tirx.Var("rows", "int32"), -(-k // SCALE_BLOCK)
    tokens = tirx.Var("tokens", "int32") if shape.gathered else rows
    weight = (groups, k, n) if shape.transposed else (groups, n, k)
    scales = groups, -(-n // SCALE_BLOCK), blocks
    tiles = Tiles(shape, epilogue, plan, machine_of(arch).sms)

    @T.prim_func
    def main(
        x: T.Buffer((tokens, k), dtype),
        w: T.Buffer(weight, dtype),
        up: T.Buffer(weight, dtype),
        x_scales: T.Buffer((tokens, blocks), "float32"),
        w_scales: T.Buffer(scales, "float32"),
        up_scales: T.Buffer(scales, "float32"),
        sizes: T.Buffer((groups,), "int32"),
        token_of_row: T.Buffer((rows,), "int32"),
        y: T.Buffer((rows, n), out),
        w_product: T.Buffer((rows, n), out),
        up_product: T.Buffer((rows, n), out),
    ) -> None:
        weights = T.meta_var([Scaled(w, w_scales), Scaled(up, up_scales)][: shape.weights])
        outputs = T.meta_var([y, w_product, up_product][: shape.outputs])
        by_groups(tiles, Scaled(x, x_scales), token_of_row, weights, sizes, outputs)

    return finished(main, shape, plan, arch, planned)


def finished(
    main: tirx.PrimFunc, shape: GroupedShape, plan: Plan, arch: str, planned: bool = True
) -> tirx.PrimFunc:
    """The program with only the parameters that it uses, and any fields that it keeps of `plan`."""
    body = with_quick_sigmoids(main.body) if shape.out_dtype in HALVES else main.body
    func = function_of(main.params, body)
    fields = {
        "ping_pong": plan.ping_pong,
        "cluster_m": plan.cluster_size,
        "cta_group": plan.cta_group,
    }
    fields |= {} if has_tensor_memory(arch) else {"consumers": plan.consumers}
    return func.with_attr({**main.attrs, **({PLAN_ATTRIBUTE: fields} if planned else {})})


class Scaled(NamedTuple):
    values: tirx.Buffer
    scales: tirx.Buffer  # which only fp8 has


@dataclass(frozen=True)
class Tiles:
    """The loads, dots and stores of one work item. With `plan.swap`, its sums are transposed."""

    shape: GroupedShape
    epilogue: Epilogue
    plan: Plan
    sms: int

    @property
    def rows(self) -> int:
        return self.plan.tile_n if self.plan.swap else self.plan.tile_m

    @property
    def features(self) -> int:
        return self.plan.tile_m if self.plan.swap else self.plan.tile_n

    @property
    def across(self) -> int:
        """The clusters that cover the features."""
        return max(-(-self.shape.n // (self.features * self.plan.cluster_size)), 1)

    @property
    def band(self) -> int:
        """The tiles down a square of the output that one wave covers."""
        return round((self.sms * self.features / self.rows) ** 0.5)

    def steps(self, has_weights: ir.Expr) -> tuple[ir.Expr, ir.Expr | int]:
        """How many steps of K to take, and the first.

        Rows with no weights need none. But where a dot starts the sum, that would cost every tile a
        choice between its sum and zeros. So they take one past the end of K, where all is zero.
        """
        count = -(-self.shape.k // self.plan.tile_k)
        if self.shape.is_scaled:
            return count * has_weights, 0
        return tirx.max(count * has_weights, 1), tirx.Select(has_weights > 0, 0, count)

    def zeros(self) -> tile.Tile:
        return tile.zeros((self.plan.tile_m, self.plan.tile_n), "float32")

    def load_rows(
        self, x: tirx.Buffer, picks: tirx.Buffer, row: ir.Expr, column: ir.Expr, width: int
    ) -> tile.Tile:
        if self.shape.gathered:
            return tile.gather(x, tile.load(picks, [row], (self.rows,)), column, width)
        return tile.load(x, [row, column], (self.rows, width))

    def term(
        self, part: tile.Tile, x: Scaled, picks: tirx.Buffer, w: Scaled, *place: ir.Expr
    ) -> tile.Tile:
        """What one step of K adds to a sum, given that `part` of the rows."""
        (row, group, column, step), depth, swap = place, self.plan.tile_k, self.plan.swap
        load = partial(
            tile.load, w.values, eviction=self.plan.eviction_a if swap else self.plan.eviction_b
        )
        if self.shape.transposed:
            weights = load([group, step * depth, column], (depth, self.features)).T
        else:
            weights = load([group, column, step * depth], (self.features, depth))
        product = tile.dot(weights, part.T) if swap else tile.dot(part, weights.T)
        if not self.shape.is_scaled:
            return product
        scales = self.load_rows(x.scales, picks, row, step, 1)
        scales *= w.scales[group, T.truncdiv(column, SCALE_BLOCK), step]
        return product * (scales.T if swap else scales)

    def values(
        self, group: ir.Expr, origin: list[ir.Expr], *sums: tile.Tile
    ) -> Sequence[tile.Tile]:
        """Those of the outputs, which lie as the sums do."""
        return self.epilogue(*sums)

    def store(
        self,
        outputs: list[tirx.Buffer],
        group: ir.Expr,
        origin: list[ir.Expr],
        *sums: tile.Tile,
        count: Any = None,
    ) -> None:
        """Store the outputs. With a `count`, threads store only so many rows."""
        mask = None if count is None else tile.arange(self.rows)[:, None] < count
        values = self.values(group, origin, *sums[: self.shape.weights])
        for output, value in zip(outputs, values, strict=False):
            tile.store(
                output, origin, tile.transpose(value) if self.plan.swap else value, mask=mask
            )


@T.inline
def by_groups(
    tiles: Tiles,
    x: Scaled,
    picks: tirx.Buffer,
    weights: list[Scaled],
    sizes: tirx.Buffer,
    outputs: list[tirx.Buffer],
) -> None:
    """Multiply each group's rows by its weights.

    Each group starts a tile of its own, and the rows past the last are one more group. Work items
    are numbered by group, so an empty group has none, and those that no group needs come last.
    """
    groups, rows, depth = T.meta_var((sizes.shape[0], outputs[0].shape[0], tiles.plan.tile_k))
    height, across, band = T.meta_var((tiles.rows, tiles.across, tiles.band))
    for rank in T.parallel(tiles.plan.cluster_size):
        for item in T.parallel((T.ceildiv(rows, height) + T.min(groups, rows)) * across):
            # The compiler shares this loop among a warp's lanes.
            passed, start, skipped = 0, T.uint32(0), 0
            rows_so_far, tiles_so_far = T.uint32(0), T.int64(0)
            for g in range(groups):
                held = T.uint32(T.max(sizes[g], 0))
                rows_so_far += held
                tiles_so_far += T.int64((held + T.uint32(height - 1)) // T.uint32(height))
                if tiles_so_far <= T.int64(T.truncdiv(item, across)):
                    passed = g + 1
                    start = rows_so_far
                    skipped = T.int32(tiles_so_far)
            group, first = T.min(passed, groups), T.int32(T.min(start, T.uint32(rows)))
            size = T.min(T.Select(group < groups, sizes[group], rows), rows - first)

            # A group's tiles are taken in bands of rows, and each band a column at a time.
            own = item - skipped * across
            above = T.truncdiv(own, band * across) * band
            tall = T.min(T.truncdiv(size + height - 1, height) - above, band)
            within = own - above * across
            top, place = rows, 0
            if within < tall * across:
                place = T.truncdiv(within, tall)
                top = first + (above + within - place * tall) * height
            row = T.max(top, 0)
            column = T.max(place * tiles.plan.cluster_size + rank, 0) * tiles.features
            if row < rows:
                count, past = T.meta_var(tiles.steps(T.int32(group < groups)))
                total, other = tiles.zeros(), tiles.zeros()
                for step in range(count):
                    at = T.meta_var((row, group, column, past + step))
                    part = tiles.load_rows(x.values, picks, row, at[3] * depth, depth)
                    total += tiles.term(part, x, picks, weights[0], *at)
                    if len(weights) > 1:
                        other += tiles.term(part, x, picks, weights[1], *at)
                if row + height <= first + size:
                    tiles.store(outputs, group, [row, column], total, other)
                else:
                    tiles.store(
                        outputs, group, [row, column], total, other, count=first + size - row
                    )


def grouped_weight_gradient(groups: int, n: int, k: int, dtype: str = "bfloat16") -> tirx.PrimFunc:
    """`dw[g] = dy[rows of g].T @ x[rows of g]`, which is zeros for an empty group."""
    rows, (height, width, depth) = tirx.Var("rows", "int32"), (128, 256, 64)

    @T.prim_func
    def main(
        dy: T.Buffer((rows, n), dtype),
        x: T.Buffer((rows, k), dtype),
        sizes: T.Buffer((groups,), "int32"),
        dw: T.Buffer((groups, n, k), dtype),
    ) -> None:
        for group in T.parallel(groups):
            for i in T.parallel(T.ceildiv(n, height)):
                for j in T.parallel(T.ceildiv(k, width)):
                    before = T.int64(0)
                    for g in range(groups):
                        before += T.int64(T.Select(g < group, T.max(sizes[g], 0), 0))
                    start = T.int32(T.min(before, T.int64(rows)))
                    end = start + T.min(T.max(sizes[group], 0), rows - start)
                    # These end with the group, so a step that overhangs it reads zeros.
                    left = tile.make_tensor_descriptor(dy, [end, n], [n, 1], (depth, height))
                    right = tile.make_tensor_descriptor(x, [end, k], [k, 1], (depth, width))
                    total = tile.zeros((height, width), "float32")
                    for row in range(start, end, depth):
                        a = left.load([row, i * height])
                        b = right.load([row, j * width])
                        total += tile.dot(a.T, b)
                    tile.store(dw, [group, i * height, j * width], total)

    return main
