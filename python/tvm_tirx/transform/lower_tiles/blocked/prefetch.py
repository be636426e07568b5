"""Asks L2 early for what threads will load, which takes no registers.

    for n in range(8):                     for n in range(8):
        x = X[m, n * 512 + j]    becomes       if n + 1 < 8: prefetch(X[m, (n + 1) * 512 + j])
                                               x = X[m, n * 512 + j]

The first CTAs do the same for their first loads, while the previous kernel ends. L2 is coherent, so
that is safe whatever the other kernel writes. With a `lookahead`, each also asks for a later one's.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod

import numpy as np
from tvm import ir, tirx

from ....ir import (
    Code,
    collect,
    constant,
    ptx,
    statements,
    substitute,
    unrolled,
    variables,
    when,
)
from ....ir.build import after_previous_kernel, divide
from ....ir.numeric import evaluate
from ....ir.rewrite import map_operations, operations
from ....tile_ir.copies import is_inside
from ....tile_ir.ops import as_tile_op
from ....tile_ir.tensors import LINE_BYTES, all_of
from ...tensor_runs import VECTOR_BYTES, TensorRun, runs_of
from ...work_sources import Pinned
from .elements import Team

_FIRST_BYTES = 8 << 20  # More would still be on their way when they are loaded.
_MOST_RUNS = 4
_MOST_GAP = 8  # on average, between scattered elements whose lines are all asked for


def next_iteration(loop: tirx.For, team: Team) -> Code:
    following = loop.loop_var + 1
    runs = (x for x in _known_runs(statements(loop.body)) if loop.loop_var in variables(x.element))
    code = [_prefetch(_at(run, loop.loop_var, following), team) for run in runs]
    return when(following < loop.extent, code) if code else None


def with_launch_wait(block: tirx.Stmt, team: Team) -> Code:
    """A work item's body, which waits for the previous kernel before it touches a tensor."""
    body, plan, cta = statements(block), team.kernel.plan, team.kernel.names["cta"]
    start = next(n for n, x in enumerate(body) if not isinstance(x, tirx.Bind) or _reads(x))
    runs = list(_known_runs(body[start:]))
    later = _later_runs(runs, body[:start], cta, plan.lookahead // plan.items * plan.split_k)
    ahead = [_prefetch(run, team) for run in later] if plan.lookahead else None
    if not plan.dependent_launch:
        return body[:start], ahead, body[start:]
    first_ctas = _FIRST_BYTES * plan.split_k // max(plan.items * sum(x.size_bytes for x in runs), 1)
    asked = [when(_is_first_reader(x, body[:start], cta), _prefetch(x, team)) for x in _apart(runs)]
    early = when(cta < first_ctas, asked) if asked else None
    return body[:start], early, after_previous_kernel(), ahead, body[start:]


def _apart(runs: list[TensorRun]) -> Iterator[TensorRun]:
    """Many runs of one tensor are the taps of a window, which share their lines."""
    counts = Counter(run.tensor for run in runs)
    return (run for run in runs if counts[run.tensor] <= _MOST_RUNS)


def _is_first_reader(run: TensorRun, binds: Sequence[tirx.Bind], cta: ir.Var) -> ir.Expr:
    """Of the work items that read the same. Were all to ask for one line, they would queue."""
    places = [bind.var for bind in binds if operations(bind.value, Pinned)]
    for bind in (x for x in reversed(binds) if x.var not in set(places)):
        run = _at(run, bind.var, bind.value)
    firsts = [place == 0 for place in places if place not in variables(run.element)]
    if collect([run.element], (tirx.Mod, tirx.FloorMod)):  # It may come round to the same again.
        elements = prod(constant(size, "int64") for size in run.tensor.shape)
        firsts.append(constant(cta, "int64") <= elements // (run.size_bytes // run.element_bytes))
    return all_of(firsts)


def _later_runs(
    runs: list[TensorRun], binds: Sequence[tirx.Bind], cta: ir.Var, distance: int
) -> Iterator[TensorRun]:
    """Those of the CTA so many later, where they differ. `binds` find a work item's place."""
    for run in runs:
        for bind in reversed(binds):
            run = _at(run, bind.var, map_operations(bind.value, Pinned, lambda op: op.value))
        if cta in variables(run.element):
            yield _at(run, cta, cta + distance)


def _known_runs(block: Sequence[tirx.Stmt]) -> Iterator[TensorRun]:
    """The loads whose places are known before the block runs. Of a loop's, those of its start."""
    bound = {bind.var for bind in collect(list(block), tirx.Bind)}
    covered = set[tirx.Buffer]()
    for stmt in block:
        runs: Iterator[TensorRun] = iter(())
        if op := as_tile_op(stmt):
            runs = filter(_is_worth_asking, (_covering(run, covered) for run in runs_of(op)))
        elif isinstance(stmt, tirx.For):
            runs = (_at(x, stmt.loop_var, constant(0)) for x in _known_runs(statements(stmt.body)))
        for run in runs:
            is_known = not _reads(run.element.indices) and bound.isdisjoint(variables(run.element))
            if is_known and not _may_divide_by_zero(run.element):
                yield run


def _covering(run: TensorRun, covered: set[tirx.Buffer]) -> TensorRun:
    """For a row of scattered elements that lie close, as a pad's do, one that spans them all.

    Its length is that of the first work item's. One is enough for all the taps of a window.
    """
    is_flat = len(run.element.indices) == len(run.axes) == 1 and run.along is None
    if run.store or not is_flat or run.tensor in covered:
        return run
    (index,), (axis,) = run.element.indices, run.axes
    own, count = run.place[axis], run.extents[axis]
    taken = evaluate(index, lambda x: np.arange(count) if x.same_as(own) else 0)
    if not np.ndim(taken) or np.ptp(taken) >= _MOST_GAP * count or 2 * taken.argmin() > count:
        return run
    covered.add(run.tensor)
    first, span = substitute(index, {own: constant(0)}), int(taken.max() - taken[0]) + 1
    extents = (run.extents[0], span) if axis else (span, run.extents[1])
    return TensorRun(run.tensor[first + own.astype(first.ty)], run.place, extents)


def _is_worth_asking(run: TensorRun) -> bool:
    """To ask for each of many short rows takes as long as to load them."""
    is_short = run.extents[run.along or 0] * run.element_bytes <= VECTOR_BYTES
    return bool(run.starts) and not run.store and not (is_short and len(run.axes) > 1)


def _may_divide_by_zero(element: ir.Expr) -> bool:
    """Ahead of an empty loop, that would let NVRTC take the divisor for nonzero."""
    divisions = collect([element], (tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod))
    return any(variables([division.b]) for division in divisions)


def _reads(node: object) -> bool:
    return bool(collect([node], ir.TensorLoad))


def _at(run: TensorRun, variable: ir.Var, value: ir.Expr) -> TensorRun:
    return replace(run, element=substitute(run.element, {variable: value}))


def _prefetch(run: TensorRun, team: Team) -> Code:
    """The team's threads divide the lines among them, whatever the tile's layout."""
    along, threads = run.along or 0, team.kernel.plan.team_threads
    step = LINE_BYTES // run.element_bytes
    pieces = -(-run.extents[along] // step)
    count = pieces * prod(run.extents[axis] for axis in run.axes if axis != along)

    def ask(turn: ir.Expr) -> Code:
        other, piece = divide(number := turn * threads + team.thread, pieces)
        element = substitute(
            run.element, {run.place[along]: piece * step, run.place[1 - along]: other}
        )
        is_wanted = tirx.all(number < count, is_inside(run.tensor, element.indices))
        return when(is_wanted, ptx("prefetch.global.L2", team.memory.pointer(element)))

    return unrolled(-(-count // threads), ask)
