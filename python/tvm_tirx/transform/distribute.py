"""Distribute the grid loops over clusters, in an order that keeps operands in L2.

Before, and after with `cluster_m=2`:

    for m, n in parallel(32, 16):              clusters = min(256, sm_count() / 2)
        load(a, A, (m * 128, k * 64))          for work in parallel(256):
        load(b, B, (n * 256, k * 64))              m = row_of(work) * 2 + rank; n = column_of(work)
                                                   load(a, A, (m * 128, k * 64))
                                                   load(b, B, (n * 256, k * 64), shared_along="m")

Each work item is a cluster's worth of tiles, and items run through the grid in bands. A load that
several CTAs of a cluster would repeat is marked as shared, and a pair of CTAs halves its B tiles.
A kernel in the blocked layout shares no loads, so it only numbers its work items.
"""

from dataclasses import replace
from math import prod

from tvm import ir, tirx

from ..errors import ScheduleError
from ..ir import (
    Code,
    constant,
    divide,
    proves,
    seq,
    simplify,
    statements,
    substitute,
    variables,
)
from ..ir.host_queries import require
from ..plan import Plan
from ..target import architecture
from ..tile_ir.addressing import gathered_by_threads, row_parts
from ..tile_ir.ops import Dot, Load, Store, TileOp, shape, tile_like, tile_ops
from ..tile_ir.program import Program, map_ops, mapped_tensors
from ..tile_ir.scalars import dependents, runs_in_step
from ..tile_ir.tensors import MAX_EXTENT, all_of
from .kernel import Kernel, defined_id, plan_of, scope_id
from .multicast import multicast_group
from .work_sources import LongestFirst, Pinned, StreamK, WorkSource


def distribute(func: tirx.PrimFunc) -> tirx.PrimFunc:
    plan = plan_of(func)
    program = Program.of(func)
    if plan.threads:
        return _to_teams(program, plan)
    loops, body = program.grid[:], program.body
    split = loops.pop() if plan.split_k > 1 else None
    *batch, m, n = loops

    rank_id = scope_id("rank", plan.cluster_size, "cluster", "cta")
    rank = defined_id(rank_id) if plan.cluster_size > 1 else constant(0)
    # A cluster that overhangs the grid still loads, for its peers' sake, but must not store.
    sizes = (m, plan.cluster_m), (n, plan.cluster_n)
    overhung = [loop for loop, size in sizes if not proves(loop.extent % size == 0)]
    # Only a tensor map that the kernel makes could then point outside a tensor.
    clamped = overhung if mapped_tensors(body) else []
    places = {loop: tirx.Var("place", "int32") for loop in clamped}
    inside = [places.get(loop, loop.loop_var) < loop.extent for loop in overhung]
    if plan.cta_group == 2:
        body = _halve_b_tiles(body, rank % 2)
    body = _share_within_cluster(body, m, n, inside, plan, architecture(func.attrs["target"]))

    rows = simplify(constant(tirx.ceildiv(m.extent, plan.cluster_m)))
    columns = simplify(constant(tirx.ceildiv(n.extent, plan.cluster_n)))
    all_rows = prod((constant(loop.extent) for loop in batch), start=rows)
    items = simplify(prod((constant(loop.extent) for loop in batch), start=rows * columns))
    source = (StreamK if plan.stream_k else WorkSource)(items, body, plan)
    if plan.longest != "none":
        source = LongestFirst(all_rows, columns, body, plan)
    indices: dict[ir.Var, ir.Expr] = {}
    outer, within = divide(source.tile, rows * columns) if batch else (None, source.tile)
    for loop in reversed(batch):
        outer, indices[loop.loop_var] = divide(outer, loop.extent)
    if plan.longest != "none":
        row, column = divide(within, tirx.max(columns, 1))
    elif plan.band_axis == "m":
        row, column = _banded(within, rows, columns, plan.band)
    else:
        column, row = _banded(within, columns, rows, plan.band)
    row = _rotated(row, plan.start_m // (plan.tile_m * plan.cluster_m), rows)
    column = _rotated(column, plan.start_n // (plan.tile_n * plan.cluster_n), columns)
    indices[m.loop_var] = row * plan.cluster_m + rank % plan.cluster_m
    indices[n.loop_var] = column * plan.cluster_n + rank // plan.cluster_m % plan.cluster_n
    if split is not None:
        indices[split.loop_var] = rank // (plan.cluster_m * plan.cluster_n)
    for loop, place in places.items():
        indices[place] = indices.pop(loop.loop_var)
        indices[loop.loop_var] = tirx.min(place, loop.extent - 1)
    binds = [tirx.Bind(index, Pinned(value).call()) for index, value in indices.items()]

    device = rank_id if plan.cluster_size > 1 else None, source.device(binds)
    return Kernel(func, statements([program.views, source.host()]), statements(device)).to_func()


def _to_teams(program: Program, plan: Plan) -> tirx.PrimFunc:
    """A CTA or a cluster for every `items` work items, in the grid's own order."""
    clusters, work = tirx.Var("clusters", "int32"), tirx.Var("work", "int32")
    items = simplify(prod((constant(loop.extent) for loop in program.grid), start=constant(1)))
    body, binds, outer = program.body, [], work
    for loop in reversed(program.grid):
        outer, index = (None, outer) if loop is program.grid[0] else divide(outer, loop.extent)
        binds.append(tirx.Bind(loop.loop_var, Pinned(index).call()))
    if not proves(items % plan.items == 0):  # Those past the end still shuffle and meet the others.
        body = map_ops(
            body, lambda x: replace(x, enabled=work < items) if isinstance(x, Store) else x
        )
    count = tirx.Select(items > 0, (items - 1) // plan.items + 1, 0) if plan.items > 1 else items
    device = (
        scope_id("rank", plan.split_k, "cluster", "cta") if plan.split_k > 1 else None,
        scope_id("cta", clusters * plan.split_k, "kernel", "cta"),
        tirx.For(work, 0, items, tirx.ForKind.PARALLEL, seq(binds, body)),
    )
    exact = prod((constant(loop.extent, "int64") for loop in program.grid), start=plan.split_k)
    fits = require(exact <= MAX_EXTENT, f"The grid has more than {MAX_EXTENT} work items or CTAs.")
    host = statements([program.views, fits, tirx.Bind(clusters, count)])
    return Kernel(program.func, host, statements(device)).to_func()


def _rotated(index: ir.Expr, first: int, count: ir.Expr) -> ir.Expr:
    return divide(index + first, tirx.max(count, 1))[1] if first else index


def _banded(work: ir.Expr, across: ir.Expr, along: ir.Expr, band: int) -> tuple[ir.Expr, ir.Expr]:
    """Walk bands `band` wide, every other one backwards so that it starts on data still in L2."""
    if proves(across <= band):
        step, place = divide(work, tirx.max(across, 1))
        return place, step
    number, within = divide(work, along * band)
    first = number * band
    step, place = divide(within, band)
    if not proves(across % band == 0):
        # Two divisions by what are usually constants cost less than one by a variable.
        narrow = divide(within, tirx.max(across % band, 1))
        whole = first + band <= across
        step, place = tirx.Select(whole, step, narrow[0]), tirx.Select(whole, place, narrow[1])
    return first + place, tirx.Select(number % 2 == 0, step, along - 1 - step)


def _share_within_cluster(
    body: tirx.Stmt, m: tirx.For, n: tirx.For, inside: list[ir.Expr], plan: Plan, arch: str
) -> tirx.Stmt:
    mapped = mapped_tensors(body)
    for loop, size in (m, plan.cluster_m), (n, plan.cluster_n):
        if size > 1 and not runs_in_step(body, loop.loop_var):
            raise ScheduleError(
                f"the CTAs of a cluster must run in step, but a loop or branch depends on "
                f"{loop.loop_var.name}; use a cluster of 1 on that axis"
            )

    def sharing_axis(load: Load) -> str:
        for axis, loop in (("m", m), ("n", n)):
            size = multicast_group(plan, axis).size
            if size > 1 and row_parts(load, size) and not gathered_by_threads(load, arch, mapped):
                varying = dependents(body, loop.loop_var) | mapped
                if varying.isdisjoint(variables(load.statement())):
                    return axis
        return ""

    def mark(op: TileOp) -> Code:
        match op:
            case Load():
                return replace(op, shared_along=sharing_axis(op))
            case Store() if inside:
                return replace(op, enabled=all_of(inside))
        return op

    return map_ops(body, mark)


def _halve_b_tiles(body: tirx.Stmt, half: ir.Expr) -> tirx.Stmt:
    """Each CTA of a pair supplies half of B's columns to their common MMA."""
    dots = [op for op in tile_ops(body) if isinstance(op, Dot)]
    column_axes = {dot.b: 0 if dot.transpose_b else 1 for dot in dots}
    halves = {}
    for tile, axis in column_axes.items():
        rows, columns = (size // 2 if i == axis else size for i, size in enumerate(shape(tile)))
        halves[tile] = tile_like(tile, (rows, columns), scope=tile.scope())

    def shift(op: TileOp) -> Code:
        if not (isinstance(op, Load) and op.tile in halves):
            return op
        axis, origin = column_axes[op.tile], list(op.origin)
        origin[axis - 2] += half * shape(halves[op.tile])[axis]
        return replace(op, origin=tuple(origin), box=replace(op.box, block=()))

    return substitute(map_ops(body, shift), halves)
