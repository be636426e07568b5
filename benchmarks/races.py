"""Compiles, checks and races a table of cases, and writes JSON and Markdown after each one."""

import argparse
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, as_completed, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from matmul import attempt, describe_machine, gpu_is_usable, save
from race_report import failures, markdown
from report import Results
from timing import Launch, race
from tvm import tirx

import tvm_tirx
from tvm_tirx.plan import PLAN_ATTRIBUTE
from tvm_tirx.target import architecture, device_target
from tvm_tirx.tuning import CompilePool

if TYPE_CHECKING:
    from fields import Contender, Field

type Program = Callable[[], tirx.PrimFunc]

_HANG_SECONDS, _LIBRARY_LOAD_SECONDS = 10, 90


@dataclass(frozen=True)
class Case:
    """Our programs and their rivals, on the same inputs.

    Attributes:
        field: Makes the inputs, the reference and the rivals. Only it needs PyTorch.
        programs: By label. Each is called in a worker process.
        tolerance: What an element may be off by, as a part of its row's root mean square.
        family: The cases of a family share a geometric mean.
        searched: The label of the program whose other plans `--candidates` races.
    """

    field: Callable[[], "Field"]
    programs: Mapping[str, Program]
    flops: float
    tolerance: float
    family: str = ""
    searched: str = ""


def basic_parser(description: str | None, seconds: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--out", type=Path, default=Path("build/benchmark"), help="folder (default %(default)s)")
    add("--only", nargs="+", default=[], metavar="NAME", help="the cases or families to run")
    add("--seconds", type=float, default=seconds, help="length of each race (default %(default)s)")
    return parser


def argument_parser(description: str | None, seconds: float) -> argparse.ArgumentParser:
    parser = basic_parser(description, seconds)
    add = parser.add_argument
    add("--candidates", type=int, default=0, metavar="N", help="also race our N best plans")
    add("--resume", action="store_true", help="keep the results in --out, and run the rest")
    return parser


def run(name: str, title: str, cases: Mapping[str, Case], options: argparse.Namespace) -> int:
    """Writes `name`.json and `name`.md, and returns the exit status."""
    cases = chosen(cases, options.only)
    if device_target() is None:
        sys.exit("The benchmark needs a Hopper or Blackwell GPU, and there is none here.")
    path, results = options.out / f"{name}.json", {"title": title, "cases": {}, "fatal": {}}
    if options.resume and path.exists():
        results = json.loads(path.read_text())
    options.out.mkdir(parents=True, exist_ok=True)
    with CompilePool() as pool:
        Meeting(pool, options, results, path).run(cases)
    print(f"\n{markdown(results)}\nThe table and the whole errors are in {options.out}.")
    return 1 if failures(results) else 0


def chosen(cases: Mapping[str, Case], only: list[str]) -> dict[str, Case]:
    known = [*dict.fromkeys(filter(None, [*(case.family for case in cases.values()), *cases]))]
    if unknown := [name for name in only if name not in known]:
        sys.exit(f"There is no case or family {unknown[0]!r}. Choose from: {', '.join(known)}.")
    return {n: case for n, case in cases.items() if not only or n in only or case.family in only}


def planned(program: Program, arch: str, candidates: int) -> dict[str, tirx.PrimFunc]:
    """By plan: the program as it is, then with each other of its best few plans."""
    func = program()
    report = tvm_tirx.explain(func, arch)
    if report.plan is None:
        raise RuntimeError(f"the program takes the fallback, because {report.fallback_reason}")
    best = tvm_tirx.candidate_plans(func, arch, candidates) if candidates else []
    others = {str(p): func.with_attr(PLAN_ATTRIBUTE, p) for p in best if p != report.plan}
    return {str(report.plan): func, **others}


@dataclass(frozen=True)
class Build:
    """The `library` of a program that could not be planned raises that error."""

    plan: str
    library: Future[Any]


class Builds:
    """Plans and compiles in the pool, from the moment that it is made."""

    def __init__(self, pool: CompilePool, cases: Mapping[str, Case], candidates: int) -> None:
        self.pool, self.arch = pool, architecture("cuda")
        self.planning = {
            (name, label): pool.submit(
                planned, program, self.arch, candidates if label == case.searched else 0
            )
            for name, case in cases.items()
            for label, program in case.programs.items()
        }

    def finished(self) -> dict[str, dict[str, Build]]:
        """By case and label. Waits for them all, so that timing has a quiet host."""
        started = {job: self._start(job) for job in as_completed(self.planning.values())}
        wait([build.library for builds in started.values() for build in builds])
        found: dict[str, dict[str, Build]] = {}
        for (name, label), planning in self.planning.items():
            for number, build in enumerate(started[planning], 1):
                found.setdefault(name, {})[f"{label} #{number}" if number > 1 else label] = build
        return found

    def _start(self, planning: Future[dict[str, tirx.PrimFunc]]) -> list[Build]:
        if planning.exception() is not None:
            return [Build("", planning)]
        return [Build(plan, self.pool.build(f, self.arch)) for plan, f in planning.result().items()]


class Meeting:
    """A kernel that faults or hangs ruins the process, which then starts anew without it."""

    def __init__(
        self, pool: CompilePool, options: argparse.Namespace, results: Results, path: Path
    ) -> None:
        self.pool, self.options, self.results, self.path = pool, options, results, path
        self.start = time.perf_counter()

    def run(self, cases: Mapping[str, Case]) -> None:
        cases = {name: case for name, case in cases.items() if name not in self.results["cases"]}
        building = Builds(self.pool, cases, self.options.candidates)
        self.results["machine"] = describe_machine()  # PyTorch loads while the workers start.
        builds = building.finished()
        self._note("Compiled")
        for name, case in cases.items():
            row = attempt(self._run_case, name, case, builds.get(name, {}))
            self.results["cases"][name] = {"family": case.family, "flops": case.flops, **row}
            self._note(name)
            if not gpu_is_usable():
                self._restart()

    def _run_case(self, name: str, case: Case, builds: Mapping[str, Build]) -> dict[str, Any]:
        """Checks each contender, and races those that are right."""
        field, launches = case.field(), dict[str, Launch]()

        def enter(label: str, set_up: Callable[[], "Contender"]) -> dict[str, Any]:
            if error := self.results["fatal"].get(f"{name} with {label}"):
                return {"error": error}
            outcome = attempt(check, label, set_up)
            if not gpu_is_usable():
                self._leave_out(f"{name} with {label}", outcome.get("error", "it faulted"))
            return outcome

        def check(label: str, set_up: Callable[[], "Contender"]) -> dict[str, float]:
            contender = set_up()
            patience = _HANG_SECONDS if label in builds else _LIBRARY_LOAD_SECONDS
            with self._watched(f"{name} with {label}", patience):
                errors = contender.check(case.tolerance)
            launches[label] = contender.launch
            return errors

        def load(build: Build) -> "Contender":
            return field.ours(CompilePool.load(build.library))

        if error := self.results["fatal"].get(name):
            return {"error": error}
        peers = {label: enter(label, set_up) for label, set_up in field.peers.items()}
        ours = {n: {"plan": b.plan, **enter(n, partial(load, b))} for n, b in builds.items()}
        with self._watched(name, _HANG_SECONDS + self.options.seconds + len(launches)):
            times = race(launches, self.options.seconds, least_rounds=20) if launches else {}
        for label, microseconds in times.items():
            (peers | ours)[label]["microseconds"] = microseconds
        return {"peers": peers, "ours": ours}

    @contextmanager
    def _watched(self, culprit: str, seconds: float) -> Iterator[None]:
        timer = threading.Timer(seconds, self._leave_out, (culprit, f"it hung for {seconds:.0f} s"))
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _leave_out(self, culprit: str, error: str) -> NoReturn:
        self.results["fatal"][culprit] = error
        self._note(f"Starting anew without {culprit}")
        self._restart()

    def _restart(self) -> NoReturn:
        self.pool.close()
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:], "--resume"])

    def _note(self, event: str) -> None:
        save(self.results, self.path)
        self.path.with_suffix(".md").write_text(markdown(self.results))
        print(f"[{time.perf_counter() - self.start:5.1f} s] {event}", flush=True)
