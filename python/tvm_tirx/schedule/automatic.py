"""Spell a plan as the steps of a schedule."""

from collections.abc import Iterator
from typing import Any

from ..plan import Plan
from ..problem import Problem
from ..tiling.row_kernels import fold_of
from .state import State
from .steps import Step
from .tensors import Tensor

type Call = tuple[Any, ...]  # a primitive and its arguments


def steps_of(problem: Problem, plan: Plan) -> list[Step]:
    state = State(problem)
    tensors = list(state.graph.tensors.values())
    outputs = [tensor for tensor in tensors if tensor.is_parameter and tensor.formula]
    anchor = next((tensor for tensor in tensors if tensor.reduces), outputs[0])
    steps = [Step(anchor.name, name, tuple(rest)) for name, *rest in _loops(state, plan)]
    if plan.threads:  # It has no copies to place.
        return steps
    for side, root in zip("ab", "nm" if plan.swap else "mn", strict=True):
        for tensor in [tensor for tensor in tensors if tensor.sides == (root,)][:1]:
            steps += _loads(problem, tensor, plan, side)
    whole = next(tensor for tensor in outputs if not tensor.by_block)
    steps.append(Step(whole.name, "cache_before", ("tma" if plan.store_stages else "plain",)))
    if plan.store_stages:
        steps.append(Step(_last_tensor(problem, steps), "set_stages", (plan.store_stages,)))
    return steps


def _loops(state: State, plan: Plan) -> Iterator[Call]:
    nest = state.nest
    rows, columns = "nm" if plan.swap else "mn"
    tiles, within = {rows: f"{rows}o", columns: f"{columns}o"}, [f"{rows}i", f"{columns}i"]
    yield "split", rows, plan.tile_m
    if nest.reduced == columns:
        del tiles[columns], within[1]
    else:
        yield "split", columns, plan.tile_n
    if plan.threads:
        if plan.tile_k != plan.tile_n:
            yield "split", nest.reduced or within[1], plan.tile_k
        return
    if not plan.ping_pong and not plan.tile_m % plan.consumers:
        yield "split", within[0], plan.consumers, False
        yield "parallelize", f"{within[0]}o", "thread"
        within[:1] = f"{within[0]}o", f"{within[0]}i"

    groups: list[str] = []
    lead, other = (rows, columns) if plan.band_axis == "m" else (columns, rows)
    for root, size, kind in (
        (rows, plan.cta_group, "mma"),
        (rows, plan.cluster_m // plan.cta_group, "cluster"),
        (columns, plan.cluster_n, "cluster"),
        (lead, plan.band, ""),
    ):
        if size > 1 and root in tiles:
            yield "split", tiles[root], size
            groups.insert(0, f"{tiles[root]}i")
            yield from [("parallelize", groups[0], kind)] if kind else []
            tiles[root] += "o"

    summed, parts = nest.reduced or within.pop(), plan.split_k * fold_of(state.problem, plan.tile_n)
    yield "split", summed, plan.tile_k
    steps = [f"{summed}o"] if parts == 1 else [f"{summed}oo", f"{summed}oi"]
    yield from [("split", f"{summed}o", parts, False)] if parts > 1 else []
    grid = [tiles[root] for root in (lead, other) if root in tiles]
    yield "reorder", *grid, *groups, *steps, *within, f"{summed}i"
    if plan.scheduler == "one_shot":
        yield "parallelize", grid[0], "block"
    elif len(grid) > 1:
        yield "merge", *grid
        yield from [("split", "*".join(grid), 2)] if plan.ping_pong else []
    yield from [("set_stages", plan.accumulators)] if plan.accumulators > 1 else []
    yield from [("rfactor", steps[0])] if parts > 1 else []
    yield from [("stream_k", plan.stream_k)] if plan.stream_k else []


def _loads(problem: Problem, tensor: Tensor, plan: Plan, side: str) -> list[Step]:
    copy_kind = plan.copy_kind(side)
    if copy_kind.copy == "none":
        return [Step(tensor.name, "cache_after", ("plain",))]
    if copy_kind.copy == "repack":  # No step names it, so it is left to the planner.
        return []
    by_tma = "tma", vars(plan)[f"eviction_{side}"]
    steps = [Step(tensor.name, "cache_after", by_tma if copy_kind.copy == "tma" else ("plain",))]
    cache = _last_tensor(problem, steps)
    steps += [Step(cache, "set_stages", (plan.stages,))]
    return steps + [Step(cache, "cache_after", (copy_kind.read,))] * (copy_kind.read != "none")


def _last_tensor(problem: Problem, steps: list[Step]) -> str:
    return list(State(problem, steps).graph.tensors)[-1]
