"""A function on its way down, as the passes after `distribute` read and rebuild it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from tvm import ir, tirx

from ..backend.cuda.warps import WARPGROUP_WARPS, has_tensor_memory
from ..ir import Code, collect, constant, seq, statements
from ..plan import Plan, requested_fields
from ..target import architecture
from ..tile_ir.ops import TileOp, tile_ops
from ..tile_ir.program import mapped_tensors

_FEW_SHARED_TILES = 12
DEVICE_ENTRY = "tirx.device_entry"


def plan_of(func: tirx.PrimFunc) -> Plan:
    return Plan(**requested_fields(func))


def scope_id(name: str, extent: ir.Expr | int, parent: str, child: str) -> tirx.ScopeIdDefStmt:
    """Define the index of a `child` (a CTA, a warp, a thread) within its `parent`."""
    index = tirx.Var(name, "int32")
    return tirx.ScopeIdDefStmt(tirx.ScopeIdDef([index], [constant(extent)], parent, child))


def defined_id(stmt: tirx.ScopeIdDefStmt) -> ir.Var:
    return getattr(stmt, "def").def_ids[0]


@dataclass(frozen=True, eq=False)
class Kernel:
    """Host statements, and then the statements of one device region."""

    func: tirx.PrimFunc
    host: list[tirx.Stmt]
    device: list[tirx.Stmt]

    @classmethod
    def of(cls, func: tirx.PrimFunc) -> Self:
        *host, entry = statements(func.body)
        return cls(func, host, statements(entry.body))

    def with_device(self, *code: Code) -> Self:
        return replace(self, device=statements(code))

    def with_preamble(self, *code: Code) -> Self:
        """Put `code` first in the device region, after only the thread indices."""
        ids = sum(isinstance(stmt, tirx.ScopeIdDefStmt) for stmt in self.device)
        return self.with_device(self.device[:ids], code, self.device[ids:])

    def region(self) -> tirx.Stmt:
        return tirx.AttrStmt(0, DEVICE_ENTRY, tirx.const(True, "bool"), seq(self.device))

    def to_func(self) -> tirx.PrimFunc:
        return self.func.with_body(seq(self.host, self.region()))

    @cached_property
    def plan(self) -> Plan:
        return plan_of(self.func)

    @cached_property
    def arch(self) -> str:
        return architecture(self.func.attrs["target"])

    @property
    def has_tensor_memory(self) -> bool:
        return has_tensor_memory(self.arch) and not self.plan.threads

    @cached_property
    def ops(self) -> list[TileOp]:
        return list(tile_ops(seq(self.device)))

    @cached_property
    def allocations(self) -> dict[tirx.Buffer, tirx.AllocBuffer]:
        return {stmt.buffer: stmt for stmt in collect(seq(self.device), tirx.AllocBuffer)}

    @cached_property
    def mapped(self) -> set[tirx.Buffer]:
        return mapped_tensors(seq(self.device))

    @cached_property
    def is_crowded(self) -> bool:
        """Whether a thread could not keep the addresses of all its shared tiles' elements."""
        return sum(tile.scope() == "shared" for tile in self.allocations) > _FEW_SHARED_TILES

    def notes(self, tile: tirx.Buffer) -> Mapping[str, Any]:
        return self.allocations[tile].annotations

    def in_channel(self, tile: tirx.Buffer) -> bool:
        return tile.scope() == "shared" or self.in_tensor_memory(tile)

    def in_tensor_memory(self, tile: tirx.Buffer) -> bool:
        return self.has_tensor_memory and tile.scope() in ("tmem", "packed")

    @cached_property
    def names(self) -> dict[str, ir.Var]:
        """The variables that earlier passes have defined for the whole kernel."""
        top = [*self.host, *self.device]
        defined = [defined_id(stmt) for stmt in top if isinstance(stmt, tirx.ScopeIdDefStmt)]
        defined += [stmt.var for stmt in top if isinstance(stmt, tirx.Bind)]
        return {var.name: var for var in defined}

    @property
    def lane(self) -> ir.Var:
        return self.names["lane"]

    @property
    def warp(self) -> ir.Var:
        return self.names["warp"]

    @property
    def consumer(self) -> ir.Expr:
        """Which consumer a consumer's warp belongs to: they come first in the CTA."""
        return self.warp // WARPGROUP_WARPS

    @property
    def rank(self) -> ir.Expr:
        """The CTA's place in its cluster: M varies fastest, then N, then the split of K."""
        return self.names.get("rank", constant(0))

    @property
    def pair_leader(self) -> ir.Expr:
        """The rank of the CTA that issues this one's MMAs."""
        return self.rank // self.plan.cta_group * self.plan.cta_group

    @property
    def peers(self) -> int:
        """The CTAs that work on one split of K, and so may share operands."""
        return self.plan.cluster_m * self.plan.cluster_n

    def shared_address(self, offset: ir.Expr | int) -> ir.Expr:
        return self.names["shared"] + constant(offset, "uint32")
