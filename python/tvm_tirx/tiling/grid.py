"""Where one of a problem's output tiles lies."""

from collections.abc import Mapping
from dataclasses import dataclass

from tvm import ir, tirx

from ..plan import Plan
from ..problem import ProblemAxis
from ..tile_ir.ops import Store, new_tile
from .views import MatrixView


@dataclass(frozen=True, eq=False)
class Tiling:
    """`rows` and `columns` are the MMA's, and so follow a swap."""

    plan: Plan
    batch: Mapping[ProblemAxis, ir.Expr]
    rows: ProblemAxis
    columns: ProblemAxis
    first_row: ir.Expr
    first_column: ir.Expr
    split: ir.Expr

    @property
    def starts(self) -> dict[ProblemAxis, ir.Expr]:
        return {**self.batch, self.rows: self.first_row, self.columns: self.first_column}

    def new_tile(self, name: str, dtype: str) -> tirx.Buffer:
        return new_tile(name, self.plan.tile_m, self.plan.tile_n, dtype)

    def store(
        self, tile: tirx.Buffer, tensor: tirx.Buffer, origin: tuple[ir.Expr, ...], view: MatrixView
    ) -> Store:
        turned, plan = view.axes[-1] is self.rows, self.plan
        return Store(tile, tensor, origin, turned, eviction=plan.eviction_c, matrices=plan.stmatrix)
