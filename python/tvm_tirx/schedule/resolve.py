"""Take a schedule down to a plan, or find the step that no plan can follow."""

from collections.abc import Sequence

from tvm import tirx

from ..errors import ScheduleError, Unsupported
from ..plan import PLAN_ATTRIBUTE, SCHEDULE_ATTRIBUTE, Plan, requested_fields
from ..planner.blocked import asks_for_roles
from ..planner.graphs import one_kernel_of
from ..planner.search import ranked_plans
from ..planner.variants import Source, space_of
from ..problem import Problem, recognise_any
from .fields import Fields, fields_of, loose_ends
from .state import State
from .steps import Refusal, Step, from_json, refused


def with_scheduled_plan(func: tirx.PrimFunc, arch: str) -> tirx.PrimFunc:
    """The function with its schedule turned into the fields of a plan."""
    steps = from_json(str(func.attrs[SCHEDULE_ATTRIBUTE]))
    problem = recognise_any(func)
    if State(problem, steps).devices:
        raise ScheduleError("the schedule has a device mesh; build `for_rank(rank)` of it")
    fields, _ = resolve(problem, steps, arch)
    return func.without_attr(SCHEDULE_ATTRIBUTE).with_attr(PLAN_ATTRIBUTE, fields)


def resolve(problem: Problem, steps: Sequence[Step], arch: str) -> tuple[Fields, Plan]:
    """The fields that a finished schedule fixes, and the best plan that has them."""
    state = State(problem, steps)
    for loop, reason in loose_ends(state):
        number = state.made_by[loop]
        raise refused(number, steps[number], f"{loop.name} is {loop.role}, but {reason}")
    return check(problem, steps, [arch])


def check(
    problem: Problem, steps: Sequence[Step], archs: Sequence[str], known: int = 0
) -> tuple[Fields, Plan]:
    """As `resolve`, for any of `archs` and with loose ends. The first `known` steps are legal."""
    try:
        return _planned(State(problem, steps), archs)
    except Refusal as last:
        reason = last
    # The culprit is the step after the last one that leaves a legal schedule.
    for number in reversed(range(len(steps))):
        try:
            if number > known or not known:
                _planned(State(problem, steps[:number]), archs)
        except Refusal:
            continue
        raise refused(number, steps[number], reason)
    raise ScheduleError(f"the function cannot be scheduled: {reason}")


def _planned(state: State, archs: Sequence[str]) -> tuple[Fields, Plan]:
    refusals: list[Exception] = []
    for arch in archs:
        found = []
        for rows in "m" if state.nest.is_row_kernel else "mn":
            try:
                found.append(_oriented(state, rows, arch))
            except (Refusal, ScheduleError, Unsupported) as reason:
                refusals.append(reason)
        if found:
            return min(found, key=lambda option: option[0])[1:]
    # What the planner says of a whole plan tells more than a clash with the other orientation.
    raise Refusal(min(refusals, key=lambda reason: isinstance(reason, Refusal)))


def _oriented(state: State, rows: str, arch: str) -> tuple[float, Fields, Plan]:
    given = requested_fields((problem := state.problem).func)
    if given.get("swap", rows == "n") != (rows == "n"):
        raise Refusal(f"the function's plan has swap={given['swap']}")
    fields = fields_of(state, rows, arch, given)
    fields |= {} if state.nest.is_row_kernel else {"swap": rows == "n"}
    source: Source = problem
    if state.nest.is_row_kernel and not asks_for_roles(fields):
        source, _ = one_kernel_of(problem.func.without_attr(PLAN_ATTRIBUTE), arch)
    *_, cost, _, plan = ranked_plans(space_of(source, arch, {}, fields), fields, 1)[0]
    for tensor in state.graph.tensors.values():
        if tensor.is_stored and tensor.kind == "tma" and not plan.store_stages:
            raise ScheduleError(
                f"TMA cannot store {tensor.name}, given the outputs' shapes and dtypes"
            )
    return cost, fields, plan
