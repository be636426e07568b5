"""The loads that go with a quantised operand's codes, and the step that decodes a tile of them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from math import gcd
from typing import Any

import numpy as np
import tvm_ffi
from tvm import ir, tirx

from ..backend.cuda.hardware import TMA
from ..ir import Code, collect, constant, op_name, proves, substitute
from ..ir.numeric import evaluate
from ..plan import Plan
from ..problem import Prologue, Scale
from ..tile_ir.ops import Box, Dot, Load, new_tile
from .grid import Window
from .tables import tables_of
from .views import Views
from .weights import weight_of

_ARITHMETIC_STEPS, _READING_STEPS, _GATHERING_STEPS = 2, 4, 5
_SUBTILE_COLUMNS, _QUADS = 64, 4


class Decoder:
    """A prologue in one work item. `first` is any window of its rows."""

    def __init__(self, prologue: Prologue, plan: Plan, views: Views, first: Window) -> None:
        self.prologue, self.plan, self.views = prologue, plan, views
        self.tables = tables_of(prologue, first.rows)
        self._whole = {x: y.load(first) for x, y in self.tables.items() if y.along == "rows"}

    def whole_tables(self) -> Code:
        """The loads that go before the loop over K."""
        return _with_tiles(self._whole.values())

    def step(self, dot: Dot, window: Window) -> tuple[Code, Callable[[ir.Expr, ir.Expr], ir.Expr]]:
        """The loads beside a dot's A, which is stored integers, and an element of the operand."""
        prologue, period = self.prologue, int(self.prologue.place.extent)
        formula, staged = weight_of(prologue, str(dot.b.dtype)), self._staged(window)
        runs = {x: y.load(window) for x, y in self.tables.items() if y.along == "k"}
        tiles = {tensor: load.tile for tensor, load in (self._whole | runs).items()}
        # Where a window overhangs K, the prologue might make a NaN of what it finds there.
        is_safe = proves(window.k.extent % (self.plan.tile_k * self.plan.split_k) == 0)
        is_safe = is_safe or _is_finite_beyond(prologue, formula, window, staged)

        def group(scale: Scale, i: ir.Expr, k: ir.Expr) -> ir.Expr:
            """Threads choose among values that hold along a row, which can be fetched ahead."""
            if scale in staged:
                return staged[scale].tile[k // scale.block, i]
            *firsts, last = range(0, window.depth, size := gcd(window.depth, scale.block))
            value = window.scale_at(scale, i, last)
            for first in reversed(firsts):
                value = tirx.Select(k < first + size, window.scale_at(scale, i, first), value)
            return value

        def weight(i: ir.Expr, k: ir.Expr) -> ir.Expr:
            def from_table(load: ir.TensorLoad) -> ir.Expr:
                table = self.tables.get(load.source)
                return table.element(tiles[load.source], load, i, k) if table else load

            where = {**window.batch, window.rows: window.first_row + i, prologue.place: k % period}
            values = {axis.var: constant(index, "int64") for axis, index in where.items()}
            values[prologue.period] = constant(window.first_k // period + k // period, "int64")
            holder = constant(substitute(prologue.holder, values))
            stored = i // prologue.row_packing, k // period * (period // prologue.packing) + holder
            values[prologue.element] = dot.a[stored[:: -1 if dot.transpose_a else 1]]
            values |= {var: group(scale, i, k) for var, scale in prologue.groups.items()}
            value = tvm_ffi.structural_map(substitute(formula, values), (ir.TensorLoad, from_table))
            return (
                value
                if is_safe
                else tirx.Select(window.has(k), value, tirx.const(0, value.ty.dtype))
            )

        return _with_tiles([*staged.values(), *runs.values()]), weight

    def _staged(self, window: Window) -> dict[Scale, Load]:
        """The loads of those scales and zero points that come with the codes."""
        loads = {}
        for scale in self.prologue.groups.values():
            count = staged_groups(scale.block, window.row_count, window.depth)
            if count and (view := self.views.groups.get(scale)):
                tile = new_tile(f"{view.name}_tile", count, window.row_count, view.tensor.dtype)
                origin = window.indices(view, 0, view.axes[-2], window.first_k // scale.block)
                hints: dict[str, Any] = {
                    "eviction": self.plan.eviction_a,
                    "prefetch": self.plan.prefetch_a,
                }
                loads[scale] = replace(load_groups(tile, view.tensor, origin), **hints)
        return loads


def _with_tiles(loads: Iterable[Load]) -> Code:
    return [(tirx.AllocBuffer(load.tile), load) for load in loads]


def decoding_steps(prologue: Prologue) -> float:
    """About how many instructions a weight takes. The fewer reads, the better."""
    columns = np.add.outer(np.arange(0, _SUBTILE_COLUMNS, 8), [0, 1])  # one thread's
    period = int(prologue.place.extent)
    holders = evaluate(prologue.holder, lambda _: columns % period) + columns // period * period
    reads = min(len(np.unique(holders)) / columns.size, 1 / 2)
    steps = steps_to_decode(reads, [scale.block for scale in prologue.groups.values()])
    return steps + _GATHERING_STEPS * len(collect(prologue.value, ir.TensorLoad))


def steps_to_decode(reads: float, blocks: Iterable[int]) -> float:
    """Those of a weight that takes so many reads of codes, and has groups of these sizes."""
    groups = sum(_QUADS / block for block in blocks if block < _SUBTILE_COLUMNS)
    return _ARITHMETIC_STEPS + _READING_STEPS * (reads + groups)


def staged_groups(block: int, rows: int, depth: int) -> int:
    """How many groups of `block` steps TMA loads beside a tile of codes. With 0, threads do."""
    is_regular = not (depth % block and block % depth) and rows <= TMA.max_box
    return max(depth // block, 1) if is_regular else 0


def load_groups(tile: tirx.Buffer, tensor: tirx.Buffer, origin: tuple[ir.Expr, ...]) -> Load:
    """The load of a tile of groups x rows. Lanes read along a group, so it needs no swizzle."""
    return Load(tile, tensor, origin, box=Box(swizzle_bytes=0), copy="tma")


def _is_finite_beyond(
    prologue: Prologue, formula: ir.Expr, window: Window, staged: Mapping[Scale, Load]
) -> bool:
    """Whether TMA gives zeros for all that it reads beyond K, and those make a finite weight."""
    scales = prologue.groups.values()
    blocks = int(prologue.place.extent), *(scale.block for scale in scales)
    if len(staged) < len(scales) or not all(proves(window.k.extent % x == 0) for x in blocks):
        return False
    zeros = {var: 0 for var in (prologue.element, *prologue.groups)}
    places = {prologue.place.var: np.arange(blocks[0])}

    def value(expr: ir.Expr) -> Any:
        """NaN where it is unknown."""
        if isinstance(expr, tirx.Mul) and "float" in str(expr.ty):
            return (value(expr.a) * value(expr.b)).astype(str(expr.ty))
        is_bits = op_name(expr) == "tirx.reinterpret"
        inner = expr.args[0] if is_bits else expr.value if isinstance(expr, tirx.Cast) else expr
        number = 0 if inner in zeros else evaluate(inner, (zeros | places).get)
        array = np.asarray(np.nan if number is None else number)
        if is_bits and number is not None:
            return array.astype(str(inner.ty)).view(str(expr.ty))
        return array.astype(str(expr.ty))

    with np.errstate(all="ignore"):
        return bool(np.isfinite(value(formula).astype("float32")).all())
