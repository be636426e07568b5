"""Share a scalar loop of running sums among a warp's lanes, which would otherwise all run it whole.

Such a loop finds a work item's place in ragged data. Before, and after:

    for work in items:                      own = the sum of sizes[4 * lane : 4 * lane + 4]
        end = 0; group = 0                  before = the sum of own over the lanes before this
        for g in range(128):                for work in items:
            end += sizes[g]                     end = 0; group = 0
            if end <= work:                     end += before
                group = g + 1                   for g in range(4 * lane, 4 * lane + 4): ...
                                                group = that of the last lane that assigned it
                                                end = that of the last lane

Each lane takes a run of the iterations, and starts from the sums of those before it, by Hillis and
Steele's scan. What the work item does not change is computed once, outside the loops around it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

from tvm import ir, tirx

from ..backend.cuda.warps import WARP_THREADS
from ..ir import Code, collect, constant, local, map_blocks, seq, statements, substitute, variables
from ..ir.build import assign, ptx_result, serial, unrolled, when
from ..ir.powers import powers_up_to
from ..ir.scalars import is_register
from ..tile_ir.ops import as_tile_op, tiles_in
from .kernel import Kernel
from .lower_tiles.memory import from_lane

_LONGEST_RUN = 16  # of one lane, that is worth unrolling


def share_scans(func: tirx.PrimFunc) -> tirx.PrimFunc:
    kernel = Kernel.of(func)
    if 0 < kernel.plan.threads < WARP_THREADS:  # A warp's lanes then have different work items.
        return func
    return kernel.with_device(_share(seq(kernel.device), kernel.lane, [])).to_func()


def _share(
    block: tirx.Stmt, lane: ir.Var, around: list[tuple[tirx.Stmt, list[Code]]]
) -> Iterator[Code]:
    """`around` has the enclosing loops, outermost first, each with the code to put before it."""
    for stmt in statements(block):
        if as_tile_op(stmt):
            yield stmt
        elif scan := _Scan.of(stmt, lane):
            once, rest = scan.code()
            here: list[Code] = []
            places = (code for loop, code in around if scan.inputs.isdisjoint(_assigned(loop)))
            next(places, here).append(once)
            yield here, rest
        else:
            before: list[Code] = []
            inside = (
                [*around, (stmt, before)] if isinstance(stmt, tirx.For | tirx.While) else around
            )
            yield before, map_blocks(stmt, lambda body: _share(body, lane, inside))  # noqa: B023


def _assigned(loop: tirx.Stmt) -> set[ir.Var]:
    names = {inner.loop_var for inner in collect(loop, tirx.For)}
    names |= {bind.var for bind in collect(loop, tirx.Bind)}
    return names | {stmt.buffer for stmt in collect(loop, (tirx.BufferStore, tirx.DeclBuffer))}


@dataclass(frozen=True, eq=False)
class _Scan:
    """A loop that only adds to integers, and has branches that set scalars which it never reads.

    Attributes:
        terms: What an iteration adds to each sum, which depends on nothing that the loop assigns.
        branches: Each has only stores, to scalars of its own.
    """

    loop: tirx.For
    lane: ir.Var
    terms: dict[tirx.Buffer, ir.Expr]
    branches: list[tirx.IfThenElse]

    @classmethod
    def of(cls, loop: tirx.Stmt, lane: ir.Var) -> Self | None:
        if not (isinstance(loop, tirx.For) and isinstance(loop.extent, tirx.IntImm)):
            return None
        stored = [store.buffer for store in collect(loop, tirx.BufferStore)]
        if loop.extent.value < 4 or len(set(stored)) < len(stored) or not all(map(_fits, stored)):
            return None
        bound, terms, branches = dict[ir.Var, ir.Expr](), {}, []
        for stmt in statements(loop.body):
            match stmt:
                case tirx.Bind() if ir.is_prim_expr(stmt.value):
                    bound[stmt.var] = substitute(stmt.value, bound)
                case tirx.BufferStore(value=tirx.Add(a=ir.TensorLoad() as old, b=term)) if (
                    old.source.same_as(stmt.buffer) and "int" in str(stmt.buffer.dtype)
                ):
                    terms[stmt.buffer] = substitute(term, bound)
                case tirx.IfThenElse(else_case=None) if all(
                    isinstance(inner, tirx.BufferStore) for inner in statements(stmt.then_case)
                ):
                    branches.append(stmt)
                case _:
                    return None
        read = {load.source for load in collect(loop, ir.TensorLoad)} - terms.keys()
        is_carried = set(stored) & (read | variables(list(terms.values())))
        return None if is_carried or tiles_in(loop) else cls(loop, lane, terms, branches)

    @property
    def inputs(self) -> set[ir.Var]:
        return variables([self.loop.min, *self.terms.values()]) - {self.loop.loop_var}

    def code(self) -> tuple[Code, Code]:
        """What needs only the `inputs`, and the rest."""
        offsets = {total: local(f"{total.name}_before", total.dtype) for total in self.terms}
        once = [self._sum_before(offsets[total], term) for total, term in self.terms.items()]
        marks = {branch: local("last_lane", "uint32") for branch in self.branches}

        def marked(stmt: tirx.Stmt) -> Code:
            if stmt not in marks:
                return stmt
            return when(stmt.condition, [stmt.then_case, assign(marks[stmt], self.lane)])

        body = seq(map(marked, statements(self.loop.body)))
        rest = (
            [assign(total, total[0] + offset[0]) for total, offset in offsets.items()],
            [(tirx.AllocBuffer(mark), assign(mark, 0)) for mark in marks.values()],
            self._own_run(lambda index: substitute(body, {self.loop.loop_var: index})),
            [_from_last_to_run(branch, mark) for branch, mark in marks.items()],
            [_take(total, self._lanes - 1) for total in self.terms],
        )
        return seq(once), seq(rest)

    @property
    def _run(self) -> int:
        return -(-self.loop.extent.value // WARP_THREADS)

    @property
    def _lanes(self) -> int:
        """How many lanes have iterations."""
        return -(-self.loop.extent.value // self._run)

    def _own_run(self, body: Callable[[ir.Expr], Code]) -> Code:
        def iteration(step: ir.Expr) -> Code:
            index = self.lane * self._run + step
            return when(index < self.loop.extent, body(self.loop.min + index))

        return (unrolled if self._run <= _LONGEST_RUN else serial)(self._run, iteration, "step")

    def _sum_before(self, before: tirx.Buffer, term: ir.Expr) -> Iterator[Code]:
        own = local("own", before.dtype)
        yield tirx.AllocBuffer(before), tirx.AllocBuffer(own), assign(own, 0)
        yield self._own_run(
            lambda i: assign(own, own[0] + substitute(term, {self.loop.loop_var: i}))
        )
        yield assign(before, own[0])
        for distance in powers_up_to(self._lanes - 1):
            fetch, other = from_lane(before[0], "idx", tirx.max(self.lane - distance, 0))
            yield fetch, when(self.lane >= distance, assign(before, before[0] + other))
        yield assign(before, before[0] - own[0])


def _fits(buffer: tirx.Buffer) -> bool:
    """Whether it is one scalar that a shuffle can move."""
    return is_register(buffer) and buffer.dtype.bits in (32, 64)


def _take(scalar: tirx.Buffer, lane: ir.Expr | int) -> Code:
    fetch, value = from_lane(scalar[0], "idx", lane)
    return fetch, assign(scalar, value)


def _from_last_to_run(branch: tirx.IfThenElse, mark: tirx.Buffer) -> Code:
    """If no lane ran the branch, the first lane has the old values as all do."""
    all_lanes = constant(2**WARP_THREADS - 1, "uint32")
    find, last = ptx_result("last", "uint32", "redux_sync.max.u32", mark[0], all_lanes)
    return find, [_take(store.buffer, last) for store in statements(branch.then_case)]
