"""Builds all cases at once in worker processes, and then times one at a time on an idle GPU.

A case stays in the worker that built it, and in one more for a baseline. This process gives their
contenders turns, so two checkouts are interleaved like any other contenders.
"""

import sys
import time
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

from .cases import Spec
from .clocks import timing
from .workers import Worker, WorkerError

type Builder = Worker | WorkerError  # where a case was built, or why it was not

_START = time.perf_counter()


def run(specs: Sequence[Spec], options: Namespace) -> Iterator[dict[str, Any]]:
    """A row of results for each case, as soon as it is timed."""
    with ExitStack() as stack:

        def pool(count: int, checkout: Any, peers: bool) -> list[Worker]:
            start = partial(Worker, checkout, options.timeout, options.device, peers, options.skip)
            return [stack.enter_context(closing(start())) for _ in range(max(count, 1))]

        pools = {"ours": pool(options.workers, None, options.peers)}
        if options.baseline:
            pools["baseline"] = pool(options.workers // 2, options.baseline, False)
        with ThreadPoolExecutor() as threads:
            built = dict(
                zip(pools, threads.map(partial(_build, specs), pools.values()), strict=True)
            )

        def measure(spec: Spec, rounds: int) -> dict[str, Any]:
            builders = {side: built[side][spec] for side in pools}
            return _measure(spec, builders, options.seconds, rounds)

        builds = [spec for spec in specs if spec.family == "builds"]
        yield from (measure(spec, rounds=5) for spec in specs if spec not in builds)
        with ThreadPoolExecutor(max(options.workers // 3, 1)) as threads:  # These need no GPU.
            yield from threads.map(partial(measure, rounds=1), builds)


def _build(specs: Sequence[Spec], workers: Sequence[Worker]) -> dict[Spec, Builder]:
    idle: SimpleQueue[Worker] = SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def build(spec: Spec) -> tuple[Spec, Builder]:
        worker = idle.get()
        try:
            worker.call("build", spec)
            return spec, worker
        except WorkerError as error:
            return spec, error
        finally:
            _log(f"built {spec}")
            idle.put(worker)

    with ThreadPoolExecutor(len(workers)) as threads:
        return dict(threads.map(build, reversed(specs)))  # The last families take longest.


def _measure(
    spec: Spec, builders: Mapping[str, Builder], seconds: float, rounds: int
) -> dict[str, Any]:
    row: dict[str, Any] = {"family": spec.family, "case": spec.describe(), "selector": str(spec)}
    row |= {"ours": {}, "peers": {}, "baseline": {}}
    clocks, workers = {}, []
    for side, builder in builders.items():
        try:
            if isinstance(builder, WorkerError):
                raise builder
            entries = builder.call("check", spec)
        except WorkerError as error:
            row[side]["the whole case"] = {"error": str(error)}
            continue
        workers.append(builder)
        for (group, name), entry in entries.items():
            place = group if side == "ours" else side
            row[place][name] = entry
            if "error" not in entry:
                clocks[place, name] = partial(builder.call, "time", spec, (group, name))
    try:
        for (place, name), microseconds in timing.take_turns(clocks, seconds, rounds).items():
            row[place][name]["microseconds"] = microseconds
    except WorkerError as error:
        row["ours"]["the whole case"] = {"error": str(error)}
    for worker in workers:
        with suppress(WorkerError):
            worker.call("release", spec)
    _log(f"timed {spec}")
    return row


def _log(text: str) -> None:
    print(f"{time.perf_counter() - _START:6.1f} s  {text}\n", end="", file=sys.stderr, flush=True)
