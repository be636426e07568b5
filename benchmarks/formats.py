"""Races our fp8, tf32, int8 and 2:4 sparse products against PyTorch's, on the GPU present.

Writes formats.json and formats.md after each case.
"""

import argparse
import json
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, as_completed, wait
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from format_cases import BLOCK, CASES, plans_for
from format_report import failures, markdown
from matmul import attempt, describe_machine, gpu_is_usable, save
from report import Results
from suite import Shape
from timing import race

from tvm_tirx.planner.plan import PLAN_ATTRIBUTE
from tvm_tirx.target import architecture, device_target
from tvm_tirx.tuning import CompilePool

if TYPE_CHECKING:
    from format_contenders import Contender


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path("build/benchmark"), help="folder (default %(default)s)")
    add("--only", nargs="+", choices=CASES, default=list(CASES), help="the cases to run")
    add("--candidates", type=int, default=0, metavar="N", help="also race our N best plans")
    add("--shape", type=Shape.parse, default="4096x14336x4096", help="default %(default)s")
    add("--seconds", type=float, default=0.5, help="length of each race (default %(default)s)")
    add("--resume", action="store_true", help="keep the results in --out, and run the rest")
    options = parser.parse_args(argv)
    shape = options.shape
    if shape != Shape(shape.m, shape.n, shape.k) or any(
        s % BLOCK for s in (shape.m, shape.n, shape.k)
    ):
        parser.error(f"--shape must be MxNxK, each a multiple of {BLOCK}, not {shape}")
    return options


class Builds:
    """Plans and compiles in the pool, from the moment that it is made."""

    def __init__(self, pool: CompilePool, names: list[str], options: argparse.Namespace) -> None:
        self.pool, self.arch = pool, architecture("cuda")
        self.funcs = {n: CASES[n].program(options.shape, CASES[n].out_dtype) for n in names}
        self.plans = {
            name: pool.submit(plans_for, func, self.arch, options.candidates)
            for name, func in self.funcs.items()
        }
        self.libraries: dict[str, list[Future[str]]] = {}

    def finish(self) -> None:
        """Waits for them all, so that timing has a quiet host."""
        names = {future: name for name, future in self.plans.items()}
        for planning in as_completed(names):
            if planning.exception() is None:
                func, (_, *others) = self.funcs[names[planning]], planning.result()
                funcs = [func, *(func.with_attr(PLAN_ATTRIBUTE, plan) for plan in others)]
                self.libraries[names[planning]] = [self.pool.build(f, self.arch) for f in funcs]
        wait([library for libraries in self.libraries.values() for library in libraries])

    def of(self, name: str) -> dict[str, Future[str]]:
        """By plan, the default first. Raises if the case could not be planned."""
        plans = self.plans[name].result()
        return dict(zip(map(str, plans), self.libraries[name], strict=True))


def run_case(name: str, builds: Builds, options: argparse.Namespace) -> dict[str, Any]:
    """Checks each contender, and races those that are right."""
    from format_contenders import field_for

    field, launches = field_for(CASES[name], options.shape), {}

    def enter(label: str, set_up: Callable[[], "Contender"]) -> dict[str, float]:
        contender = set_up()
        errors = contender.check(CASES[name].tolerance)
        launches[label] = contender.launch
        return errors

    def load(library: Future[str]) -> "Contender":
        return field.ours(CompilePool.load(library))

    def enter_ours() -> dict[str, Any]:
        ours = {}
        for plan, library in builds.of(name).items():
            ours[plan] = attempt(enter, plan, partial(load, library))
            if not gpu_is_usable():
                break
        return {"ours": ours}

    peers = {label: attempt(enter, label, set_up) for label, set_up in field.peers.items()}
    row = {"peers": peers, "ours": {}, **attempt(enter_ours)}
    if launches and gpu_is_usable():
        for label, microseconds in race(launches, options.seconds, least_rounds=30).items():
            (peers | row["ours"])[label]["microseconds"] = microseconds
    return row


def measure(options: argparse.Namespace, results: Results, write: Callable[[], None]) -> None:
    names = [name for name in dict.fromkeys(options.only) if name not in results["cases"]]
    start = time.perf_counter()
    with CompilePool() as pool:
        builds = Builds(pool, names, options)
        results["machine"] = describe_machine()  # PyTorch loads while the workers start.
        builds.finish()
        print(f"[{time.perf_counter() - start:5.1f} s] Compiled", flush=True)
        for name in names:
            results["cases"][name] = attempt(run_case, name, builds, options)
            write()
            print(f"[{time.perf_counter() - start:5.1f} s] {name}", flush=True)
            if name != names[-1] and not gpu_is_usable():
                pool.close()
                os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:], "--resume"])


def main(argv: list[str]) -> int:
    options = parse_arguments(argv)
    if device_target() is None:
        sys.exit("The benchmark needs a Hopper or Blackwell GPU, and there is none here.")
    path, results = options.out / "formats.json", {"shape": str(options.shape), "cases": {}}
    if options.resume and path.exists():
        results = json.loads(path.read_text())
    options.out.mkdir(parents=True, exist_ok=True)

    def write() -> None:
        save(results, path)
        path.with_suffix(".md").write_text(markdown(results))

    measure(options, results, write)
    print(f"\n{markdown(results)}\nThe table and the whole errors are in {options.out}.")
    return 1 if failures(results) else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
