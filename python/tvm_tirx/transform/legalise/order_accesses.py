"""Keep one work item's order between a store, and a later store or read of the same element.

For tiles of 64 rows:

    store(C, [0, 0], x)          becomes          meet(); store(C, [0, 0], x, mask=True)
    store(C, [8, 0], y)                           meet(); store(C, [8, 0], y, mask=True)
    z = load(C, [4, 0])                           meet(); z[i, j] = C[4 + i, j]

TMA's stores land in any order, and its loads run ahead. So threads make such copies, which is what
a store's mask asks for, and `meet()`, a `SyncConsumers`, is a barrier among them. Copies that are
proved to be apart, as in a loop that loads a block and stores it back, stay as they are.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product, takewhile

from tvm import ir, sym, tirx

from ...ir import Code, collect, statements, substitute, variables
from ...tile_ir.hazards import TileAccess, accesses
from ...tile_ir.ops import Load, Store, SyncConsumers, as_tile_op, mistake, tiles_in
from ...tile_ir.program import Program, map_statements, mapped_tensors
from ...tile_ir.scalars import reads_mutable_scalar
from .choose_copies import load_by_threads

type Path = tuple[tuple[tirx.Stmt, int], ...]  # the loops and branches around, and which body


@dataclass(frozen=True, eq=False)
class _Site:
    stmt: tirx.Stmt
    access: TileAccess
    path: Path
    is_fixed: bool  # A map that the kernel makes may point elsewhere each time.


def order_accesses(program: Program, arch: str) -> tirx.Stmt:
    if not (contested := program.contested):
        return program.body
    mapped, ordered = mapped_tensors(program.body), set()
    sites = [
        _Site(stmt, access, path, access.tensor not in mapped)
        for stmt, path in _steps(program.body, ())
        for access in accesses(stmt)  # where the reads come before the store
        if access.tensor in contested
    ]
    for (i, first), (j, second) in product(enumerate(sites), repeat=2):
        if not (first.access.written and _may_follow(program, first, second, i < j)):
            continue
        tensor, store, later = second.access.tensor, as_tile_op(first.stmt), as_tile_op(second.stmt)
        assert isinstance(store, Store)
        if second.access.written:
            # Stores through a map that the kernel makes are in order: one warp awaits each.
            commutes = isinstance(later, Store) and store.reduce and store.reduce == later.reduce
            if commutes or tensor in mapped:
                continue
        elif tensor in mapped or tensor.dtype.bits < 8:
            raise mistake(
                store.tile,
                f"{tensor.name} may be read after this store to it. Only TMA can copy it, which "
                "keeps no order, so keep the tile instead, or read it in a second kernel",
            )
        ordered |= {first.stmt, second.stmt}

    def in_order(stmt: tirx.Stmt) -> Code:
        if stmt not in ordered:
            return stmt
        match op := as_tile_op(stmt):
            case Load():
                return SyncConsumers(), load_by_threads(op)
            case Store() if op.mask is None:
                return SyncConsumers(), replace(op, mask=tirx.convert(True))
        return SyncConsumers(), stmt

    return map_statements(program.body, in_order) if ordered else program.body


def _steps(block: tirx.Stmt, path: Path) -> Iterator[tuple[tirx.Stmt, Path]]:
    for stmt in statements(block):
        if as_tile_op(stmt):
            yield stmt, path
        elif isinstance(stmt, tirx.IfThenElse):
            yield from _steps(stmt.then_case, (*path, (stmt, 0)))
            yield from _steps(stmt.else_case, (*path, (stmt, 1)))
        elif isinstance(stmt, tirx.For | tirx.While):
            yield from _steps(stmt.body, (*path, (stmt, 0)))


def _may_follow(program: Program, first: _Site, second: _Site, is_below: bool) -> bool:
    """Whether `second` may touch an element after `first` has.

    That may be in one pass through the code around both, if it `is_below`, or in a later iteration
    of a loop around both.
    """
    one, other = first.access.tensor, second.access.tensor
    if not program.owners.get(one, one).same_as(program.owners.get(other, other)):
        return False
    pairs = list(zip(first.path, second.path, strict=False))
    depth = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    exclusive = depth < len(pairs) and pairs[depth][0][0].same_as(pairs[depth][1][0])
    if is_below and not exclusive and not _apart(first, second, depth, None):
        return True
    loops = (i for i, (s, _) in enumerate(first.path[:depth]) if not isinstance(s, tirx.IfThenElse))
    return not all(_apart(first, second, i + 1, first.path[i][0]) for i in loops)


def _apart(first: _Site, second: _Site, depth: int, repeated: tirx.Stmt | None) -> bool:
    """Whether some axis parts them, over all iterations of the loops from `depth` inwards."""
    if not (first.access.tensor.same_as(second.access.tensor) and first.is_fixed):
        return False
    analyzer, ahead = sym.Analyzer(), tirx.Var("ahead", "int32")
    analyzer.bind(ahead, ir.Range(1, 2**16))
    later = {repeated.loop_var: repeated.loop_var + ahead} if isinstance(repeated, tirx.For) else {}
    inner = [repeated, *(stmt for site in (first, second) for stmt, _ in site.path[depth:])]
    changing = {bind.var for bind in collect(inner, tirx.Bind)}
    for axis in range(len(first.access.indices)):
        start, end = _bounds(first, depth, axis)
        other_start, other_end = substitute(_bounds(second, depth, axis), later)
        bounds = [start, end, other_start, other_end]
        if changing & variables(bounds) or reads_mutable_scalar(bounds) or tiles_in(bounds):
            continue
        if analyzer.can_prove(end < other_start) or analyzer.can_prove(other_end < start):
            return True
    return False


def _bounds(site: _Site, depth: int, axis: int) -> tuple[ir.Expr, ir.Expr]:
    loops = (stmt for stmt, _ in site.path[depth:] if isinstance(stmt, tirx.For))
    return site.access.bounds(
        axis, {s.loop_var: ir.Range.from_min_extent(s.min, s.extent) for s in loops}
    )
