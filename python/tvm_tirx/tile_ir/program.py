"""A tile program's parts, and rewriting its operations."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from tvm import tirx

from ..ir import Code, as_operation, collect, map_blocks, seq, statements, variables
from .ops import (
    AdoptMap,
    Dot,
    MakeMap,
    Store,
    TileOp,
    as_tile_op,
    read_tiles,
    tile_ops,
    written_tiles,
)

# A function attribute: each element of an output is stored once, and read only for that store.
OWN_ELEMENTS = "tvm_tirx.own_elements"
# Another: the names of tensors that are never read beyond their edges, and so need no checks.
READ_WITHIN = "tvm_tirx.read_within"
# Another: the stream's previous kernel is ours, and neither touches what the other one writes.
BESIDE_PREVIOUS = "tvm_tirx.beside_previous"


@dataclass(frozen=True, eq=False)
class Program:
    """Views and checks of the parameters, then parallel loops around one work item's `body`."""

    func: tirx.PrimFunc
    views: list[tirx.Stmt]
    grid: list[tirx.For]
    body: tirx.Stmt

    @classmethod
    def of(cls, func: tirx.PrimFunc) -> Self:
        *views, body = statements(func.body)
        grid = []
        while isinstance(body, tirx.For) and body.kind == tirx.ForKind.PARALLEL:
            grid.append(body)
            body = body.body
        return cls(func, views, grid, body)

    @property
    def nest(self) -> tirx.Stmt:
        body = self.body
        for loop in reversed(self.grid):
            body = tirx.For(loop.loop_var, 0, loop.extent, tirx.ForKind.PARALLEL, body)
        return body

    @cached_property
    def owners(self) -> dict[tirx.Buffer, tirx.Buffer]:
        """The parameter behind itself and each view of it. A kernel's own maps have none."""
        owners = {param: param for param in self.func.params if tirx.is_buffer_var(param)}
        for view in collect(self.views, tirx.DeclBuffer):
            for owner in variables(view.data) & owners.keys():
                owners[view.buffer] = owners[owner]
        return owners

    def stored_by(self, block: tirx.Stmt) -> set[tirx.Buffer]:
        """The tensors that `block` stores to, under each of their names."""
        named = {op.tensor for op in tile_ops(block) if isinstance(op, Store)}
        stored = set(map(self.owners.get, named))
        return named | {tensor for tensor, owner in self.owners.items() if owner in stored}

    @property
    def contested(self) -> set[tirx.Buffer]:
        """The outputs of which two threads of a work item may touch one element."""
        return set() if OWN_ELEMENTS in self.func.attrs else self.stored_by(self.body)

    def to_func(self) -> tirx.PrimFunc:
        return self.func.with_body(seq(self.views, self.nest))


class Uses:
    """The operations that write and that read each tile, in program order."""

    def __init__(self, body: tirx.Stmt) -> None:
        self.ops = list(tile_ops(body))
        self.writers: dict[tirx.Buffer, list[TileOp]] = defaultdict(list)
        self.readers: dict[tirx.Buffer, list[TileOp]] = defaultdict(list)
        for op in self.ops:
            for tile in written_tiles(op) or (None,):
                self.writers[tile].append(op)
            for tile in read_tiles(op):
                self.readers[tile].append(op)

    @cached_property
    def changed_sums(self) -> set[tirx.Buffer]:
        """The results of dots that something else writes too."""
        sums = {op.result for op in self.ops if isinstance(op, Dot)}
        return {x for x in sums if not all(isinstance(op, Dot) for op in self.writers[x])}


def map_ops(block: tirx.Stmt, rewrite: Callable[[TileOp], Code]) -> tirx.Stmt:
    """`block` with each tile operation, however deep, replaced."""
    return seq(
        rewrite(op) if (op := as_tile_op(stmt)) else map_blocks(stmt, lambda b: map_ops(b, rewrite))
        for stmt in statements(block)
    )


def map_statements(block: tirx.Stmt, rewrite: Callable[[tirx.Stmt], Code]) -> tirx.Stmt:
    """Rewrite each statement, inner ones first. An elementwise step counts as one."""

    def visit(stmt: tirx.Stmt) -> Code:
        if as_tile_op(stmt) is None:
            stmt = map_blocks(stmt, lambda body: map_statements(body, rewrite))
        return rewrite(stmt)

    return seq(map(visit, statements(block)))


def mapped_tensors(body: tirx.Stmt) -> set[tirx.Buffer]:
    """Those that the kernel reaches only through a tensor map of its own."""
    ops = map(as_operation, collect(body, tirx.Evaluate))
    return {op.tensor for op in ops if isinstance(op, MakeMap | AdoptMap)}


def looped_ops(block: tirx.Stmt) -> list[TileOp]:
    """The operations that one work item may run many times."""
    found: list[TileOp] = []

    def visit(inner: tirx.Stmt) -> Code:
        for stmt in statements(inner):
            if isinstance(stmt, tirx.IfThenElse):
                map_blocks(stmt, visit)
            elif not as_tile_op(stmt):
                found.extend(tile_ops(stmt))
        return None

    visit(block)
    return found
