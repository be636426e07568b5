"""A grouped product whose weights have 4 bits, in the layout of `formats/four_bit.py`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import tvm_ffi
from tvm import ir, tirx
from tvm.script import tirx as T

from .. import tile
from ..formats.four_bit import CODES_A_WORD, PERIOD, Coding, place_of
from ..ir import constant
from ..plan import Plan
from ..planner.machines import machine_of
from ..planner.products.product import Decoding, Groups
from ..tile.storage import Storage
from ..tile.values import mapped
from ..tiling.decoding import load_groups, staged_groups, steps_to_decode
from .grouped import Scaled, Tiles, by_groups, finished
from .grouped_plans import GroupedShape


class Projection(NamedTuple):
    """A weight, the dtype of its scales, and whether a bias goes with it."""

    coding: Coding
    scale_dtype: str
    has_bias: bool

    def tensors(self, dtype: str) -> dict[str, tuple[tuple[int, ...], str]]:
        bias = {"bias": ((self.coding.n,), dtype)} if self.has_bias else {}
        return self.coding.tensors(self.scale_dtype) | bias


def experts_shape(
    experts: int, projections: Sequence[Projection], dtype: str, activated: bool
) -> GroupedShape:
    coding, forms = projections[0].coding, projections[0].tensors(dtype)
    shared = [tvm_ffi.dtype(forms[name][1]).bits for name in ("scales", "zeros") if name in forms]
    groups = tuple(Groups(coding.group, bits, True) for bits in shared)
    steps = steps_to_decode(1 / CODES_A_WORD, [x.block for x in groups])
    traits = False, False, activated, len(projections), 1, Decoding(steps, PERIOD, groups)
    return GroupedShape(experts, coding.n, coding.k, dtype, dtype, *traits)


def experts_program(
    shape: GroupedShape,
    projections: Sequence[Projection],
    result: Callable[..., tile.Tile],
    inputs: int,
    has_residual: bool,
    plan: Plan,
    arch: str,
) -> tirx.PrimFunc:
    """It takes the inputs, each projection's tensors, any residual, the sizes and the output."""
    rows, dtype = tirx.Var("rows", "int32"), shape.dtype

    def declared(name: str, size: Sequence[Any], dtype: str) -> tirx.Buffer:
        return tirx.decl_buffer(tuple(size), dtype, name)

    xs = [declared("x", (rows, shape.k), dtype) for _ in range(inputs)]
    weights = []
    for projection, x in zip(projections, xs * 2, strict=False):
        forms = projection.tensors(dtype).items()
        tensors = {
            name: declared(name, (shape.groups, *size), kind) for name, (size, kind) in forms
        }
        weights.append(_Weight(projection.coding, tensors, None if x is xs[0] else x))
    residual = [declared("residual", (rows, shape.n), dtype)] * has_residual
    sizes, y = declared("sizes", (shape.groups,), "int32"), declared("y", (rows, shape.n), dtype)
    tiles = _DecodingTiles(shape, result, plan, machine_of(arch).sms, weights, residual)  # type: ignore[arg-type]

    @T.prim_func(check_well_formed=False)
    def main() -> None:
        by_groups(tiles, Scaled(xs[0], None), None, weights, sizes, [y])

    params = *xs, *(x for weight in weights for x in weight.tensors.values()), *residual, sizes, y
    return finished(tirx.PrimFunc(params, main.body, attrs=main.attrs), shape, plan, arch)


class _Weight(NamedTuple):
    coding: Coding
    tensors: dict[str, tirx.Buffer]
    own_input: tirx.Buffer | None


@dataclass(frozen=True)
class _DecodingTiles(Tiles):
    """The features lie along the MMA's M, since only its A can come from threads."""

    weights: Sequence[_Weight]
    residual: Sequence[tirx.Buffer]

    def term(self, part: tile.Tile, x: Any, picks: Any, w: Any, *place: ir.Expr) -> tile.Tile:
        (row, expert, column, step), depth, coding = place, self.plan.tile_k, w.coding
        if w.own_input is not None:
            part = self.load_rows(w.own_input, picks, row, step * depth, depth)
        words, size = (
            depth // CODES_A_WORD,
            (staged_groups(coding.group, self.features, depth), self.features),
        )
        codes = tile.load(
            w.tensors["codes"],
            [expert, column, step * words],
            (self.features, words),
            eviction=self.plan.eviction_a,
        )
        origin = tuple(map(constant, (expert, step * depth // coding.group, column)))

        def groups(tensor: tirx.Buffer) -> tile.Tile:
            return Storage(
                size, str(tensor.dtype), operation=lambda x: load_groups(x, tensor, origin)
            ).tile(size)

        shared = [groups(w.tensors[name]) for name in ("scales", "zeros") if name in w.tensors]

        def weight(indices: Sequence[ir.Expr]) -> ir.Expr:
            i, k = indices
            own = (x.element([k // coding.group, i]) for x in shared)
            return coding.weight(self.shape.dtype, k, codes.element([i, place_of(k)[0]]), *own)

        return tile.dot(tile.Tile((self.features, depth), self.shape.dtype, weight), part.T)

    def values(self, group: ir.Expr, origin: list[ir.Expr], *sums: tile.Tile) -> list[tile.Tile]:
        def by_feature(tensor: tirx.Buffer) -> tile.Tile:
            return tile.load(tensor, [group, origin[1]], (self.features,))[:, None]

        def finish(total: tile.Tile, weight: _Weight) -> tile.Tile:
            if "factors" in weight.tensors:
                factor = partial(weight.coding.factor, self.shape.dtype)
                total *= mapped(factor, "float32", by_feature(weight.tensors["factors"]))
            return total + by_feature(weight.tensors["bias"]) if "bias" in weight.tensors else total

        value: Any = self.epilogue(*map(finish, sums, self.weights))
        for tensor in self.residual:
            value += tile.load(tensor, origin, (self.rows, self.features)).T
        return [value]
