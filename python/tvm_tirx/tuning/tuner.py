"""Builds candidate plans in parallel, checks each one's result, and times those that are right."""

import os
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, as_completed
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

import tvm
from tvm import tirx

from ..driver.compiler import candidate_plans
from ..plan import PLAN_ATTRIBUTE, Plan
from ..planner.work import Sizes
from ..target import TargetLike, architecture, device_target
from ..transform.normalise import is_tile_program
from .checker import Checker, Inputs, require_plain_tensors
from .pool import CompilePool, Kernel
from .record import TuningRecord, as_record
from .timing import race

_FINALISTS = 5


@dataclass(frozen=True)
class Trial:
    """A plan with its built kernel and its time, or with the reason why it has neither."""

    plan: Plan
    microseconds: float | None = None
    failure: str | None = None
    kernel: Kernel | None = field(default=None, repr=False)


def tune(
    func: tirx.PrimFunc,
    target: TargetLike = "cuda",
    *,
    record: TuningRecord | str | os.PathLike[str] | None = None,
    count: int = 32,
    sizes: Sizes | None = None,
    inputs: Inputs | None = None,
    pool: CompilePool | None = None,
    progress: bool = True,
) -> Plan:
    """The fastest of the planner's `count` best plans on this machine's GPU.

    The winner is stored in `record`, if one is given. `pool` saves starting workers in each call.
    `sizes` has an example of each symbolic size, and `inputs` arrays that must not be random.
    """
    if not isinstance(func, tirx.PrimFunc):
        raise TypeError(f"tune takes one PrimFunc, such as mod['main'], not {type(func).__name__}.")
    if count < 1:
        raise ValueError(f"count is the number of plans to try, so at least 1, not {count}.")
    if record is not None:
        record = as_record(record)
        record.check_writable()
    require_gpu(target)
    require_plain_tensors(func, sizes or {}, inputs or {})
    plans = candidate_plans(func, target, count, sizes)
    trials = measure_plans(
        func, target, plans, sizes=sizes, inputs=inputs, pool=pool, progress=progress
    )
    best = trials[0]
    if best.microseconds is None:
        raise RuntimeError(f"All {len(trials)} plans failed. For {best.plan}: {best.failure}")
    for trial in trials:
        if trial.failure:
            warnings.warn(f"Tuning skipped {trial.plan}: {trial.failure}", stacklevel=2)
    if record is not None:
        record.store(func, target, best.plan, **notes_of(best.microseconds))
    return best.plan


def measure_plans(
    func: tirx.PrimFunc,
    target: TargetLike,
    plans: Sequence[Plan],
    *,
    sizes: Sizes | None = None,
    inputs: Inputs | None = None,
    pool: CompilePool | None = None,
    progress: bool = True,
) -> list[Trial]:
    """A trial for each plan: the fastest first, and those that failed last."""
    require_gpu(target)
    require_plain_tensors(func, sizes or {}, inputs or {})
    checker = Checker(func, tvm.cuda(), sizes or {}, inputs or {})
    with CompilePool() if pool is None else nullcontext(pool) as workers:
        trials = build_and_check(func, target, plans, workers, checker, progress)
    kernels = {trial.plan: trial.kernel for trial in trials if trial.kernel is not None}
    launches = {x: partial(kernels[x], *checker.arguments) for x in plans if x in kernels}
    timed = [Trial(plan, time, kernel=kernels[plan]) for plan, time in rank(launches).items()]
    return timed + [trial for trial in trials if trial.failure]


def build_and_check(
    func: tirx.PrimFunc,
    target: TargetLike,
    plans: Sequence[Plan],
    pool: CompilePool,
    checker: Checker,
    progress: bool,
) -> list[Trial]:
    """Checks each plan as soon as it is built. Nothing is timed yet.

    The reference is the fallback, or for a tile program, which that cannot build, its default plan.
    """
    reference = pool.build(func, target, fallback=not is_tile_program(func))
    builds = {pool.build(func.with_attr(PLAN_ATTRIBUTE, plan), target): plan for plan in plans}
    checker.expect(pool.load(reference))
    kernels, failures = load_and_check(builds, checker, progress)
    return [Trial(x, failure=failures.get(x), kernel=kernels.get(x)) for x in dict.fromkeys(plans)]


def load_and_check[Name](
    builds: Mapping[Future[str], Name], checker: Checker, progress: bool
) -> tuple[dict[Name, Kernel], dict[Name, str]]:
    """The kernels that build, launch and give what `checker` expects, and why the others fail."""
    from tqdm.auto import tqdm

    done = tqdm(as_completed(builds), "Tuning", len(builds), unit="kernel", disable=not progress)
    found = {builds[build]: _check(builds[build], build, checker) for build in done}
    kernels = {name: x for name in builds.values() if not isinstance(x := found[name], str)}
    return kernels, {name: x for name, x in found.items() if isinstance(x, str)}


def _check(name: object, build: Future[str], checker: Checker) -> Kernel | str:
    """The kernel, or the reason why it fails."""
    if (refusal := build.exception()) is not None:
        reason = (str(refusal).strip() or repr(refusal)).splitlines()[-1]
        return f"it does not build: {reason}"
    kernel = CompilePool.load(build)
    try:
        return checker.fault(kernel) or kernel
    except Exception as error:
        error.add_note(f"This happened while running {name}.")
        checker.device.sync()  # A refused launch is survivable. A fault raises again here.
        return f"it does not launch: {error}"


def notes_of(microseconds: float) -> dict[str, object]:
    """What a record keeps beside a winner, for people."""
    return {"device": tvm.cuda().device_name, "microseconds": round(microseconds, 2)}


def rank[Name](launches: Mapping[Name, Kernel]) -> dict[Name, float]:
    """Times all briefly, then the best few and the first for longer. The winner comes first."""
    if not launches:
        return {}
    heats = race(launches, seconds=0.15, least_rounds=3)
    order = sorted(heats, key=heats.__getitem__)
    finalists = {name: launches[name] for name in [next(iter(launches)), *order[:_FINALISTS]]}
    final = race(finalists, seconds=0.25, least_rounds=12)
    winner = min(final, key=final.__getitem__)
    times = heats | final
    return {name: times[name] for name in [winner, *sorted(times, key=times.__getitem__)]}


def require_gpu(target: TargetLike) -> None:
    present = device_target()
    if present is None:
        raise RuntimeError(
            "Tuning times kernels on a GPU, and there is none here. Build with the default plan, "
            "or tune on a machine that has the GPU and bring its record."
        )
    if architecture(present) != architecture(target):
        raise RuntimeError(
            f"The target is {architecture(target)}, but this GPU is {architecture(present)}. "
            'Tune on a GPU of the target\'s kind, or pass target="cuda".'
        )
