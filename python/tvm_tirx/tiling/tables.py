"""The tensors in which a prologue looks up a value for each weight, as act-order does.

In `scales[g_idx[k], j]`, a work item loads all groups of its rows of `scales` once, and each step
loads its run of `g_idx`. Threads then read both from shared memory.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import tvm_ffi
from tvm import ir, tirx

from ..backend.cuda.hardware import SWIZZLE_BYTES, TMA
from ..errors import Unsupported
from ..ir import collect, constant, inlined, proves, variables
from ..ir.numeric import evaluate
from ..problem import ProblemAxis, Prologue
from ..tile_ir.ops import Box, Load, new_tile
from ..tile_ir.tensors import tma_conditions
from .grid import Window

_TRIED = 4096  # steps or rows, over which an index must count evenly


@dataclass(frozen=True, eq=False)
class Table:
    """`tensor[group, row // packing]` for a group that comes from data, or else `tensor[k]`."""

    tensor: tirx.Buffer
    along: Literal["rows", "k"]
    packing: int = 1

    @property
    def groups(self) -> int:
        """The rows of its tile, which has whole periods of the swizzle."""
        return -(-int(self.tensor.shape[0]) // 8) * 8 if self.along == "rows" else 1

    @property
    def bits(self) -> float:
        """For each row, or each step of K."""
        return float(self.groups * self.tensor.dtype.bits / self.packing)

    def load(self, window: Window) -> Load:
        """Lanes read the same rows of different groups, which a swizzle spreads over the banks."""
        name, dtype = f"{self.tensor.name}_table", self.tensor.dtype
        if self.along == "k":
            tile, box = (
                new_tile(name, 1, window.depth, dtype),
                Box(block=(window.depth,), swizzle_bytes=0),
            )
            return Load(tile, self.tensor, (window.first_k,), box=box, copy="tma")
        tile = new_tile(name, self.groups, window.row_count // self.packing, dtype)
        span = np.gcd(int(tile.shape[1]) * dtype.bits // 8, SWIZZLE_BYTES[-1])
        box = Box(swizzle_bytes=int(span) if span in SWIZZLE_BYTES else 0)
        return Load(tile, self.tensor, (constant(0), window.first_row // self.packing), box=box)

    def element(self, tile: tirx.Buffer, load: ir.TensorLoad, i: ir.Expr, k: ir.Expr) -> ir.Expr:
        """What stands for the `load`, at a row and a step of the window."""
        return (
            tile[0, k] if self.along == "k" else tile[constant(load.indices[0]), i // self.packing]
        )


def tables_of(prologue: Prologue, rows: ProblemAxis) -> dict[tirx.Buffer, Table]:
    """Those of the prologue's reads. Threads make any others, which must not vary with the row."""
    value, period = (
        tvm_ffi.structural_map(prologue.value, (tirx.Let, inlined)),
        int(prologue.place.extent),
    )
    counts, found = np.arange(_TRIED), dict[tirx.Buffer, list[Table | None]]()
    steps = {prologue.period: counts // period, prologue.place.var: counts % period}

    def table(load: ir.TensorLoad) -> Table | None:
        tensor, (*groups, last) = load.source, load.indices
        if (
            not all(map(proves, tma_conditions(tensor, False).values()))
            or not 8 <= tensor.dtype.bits <= 32
        ):
            return None
        if not groups:
            return Table(tensor, "k") if np.array_equal(evaluate(last, steps.get), counts) else None
        count = tensor.shape[0]
        is_few = len(groups) == 1 and isinstance(count, tirx.IntImm) and int(count) <= TMA.max_box
        own = evaluate(last, {rows.var: counts}.get) if is_few else ()
        packings = (x for x in (1, 2, 4, 8) if np.array_equal(own, counts // x))
        return next((Table(tensor, "rows", x) for x in packings), None)

    loads = collect(value, ir.TensorLoad)
    for load in loads:
        found.setdefault(load.source, []).append(table(load))
    forms = {x: {y and (y.along, y.packing) for y in each} for x, each in found.items()}
    tables = {x: each[0] for x, each in found.items() if each[0] and len(forms[x]) == 1}
    for load in loads:
        if load.source not in tables and variables(load) & {rows.var, *prologue.groups}:
            raise Unsupported(
                f"each weight has a value of its own from {load.source.name}, which is no table "
                f"of at most {TMA.max_box} groups by aligned rows"
            )
    return tables
