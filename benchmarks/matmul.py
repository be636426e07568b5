"""Races our matrix products against cuBLAS and a tuned Triton kernel, on the GPU present.

Writes results.json after each shape, and results.md and results.png at the end.
"""

import argparse
import json
import os
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import report
import suite
from report import Results
from suite import Shape

_HOST_TIME_SHAPE = Shape(256, 256, 256)


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path("build/benchmark"), help="folder (default %(default)s)")
    add("--tune", action="store_true", help="also race our tuned plan")
    add("--candidates", type=int, default=32, help="plans to tune over (default %(default)s)")
    add("--seconds", type=float, default=0.3, help="length of each race (default %(default)s)")
    add("--suite", action="store_true", help="run the suite as well as --shapes and --random")
    add("--shapes", nargs="+", default=[], metavar="[BATCHx]MxNxK[:LAYOUT][:DTYPE]")
    add(
        "--random",
        type=int,
        default=0,
        metavar="N",
        help=f"N shapes, log-uniform: M in {suite.RANDOM_M}, N and K in {suite.RANDOM_N_AND_K}",
    )
    add("--seed", type=int, default=0, help="of the random shapes")
    add("--clean-l2", action="store_true", help="flush L2 by reading, not by writing")
    add("--speed-only", action="store_true", help="leave out host time and cold builds")
    add("--resume", action="store_true", help="keep the results in --out, and run the rest")
    add("--redraw", action="store_true", help="only redo the table and plot; needs no GPU")
    options = parser.parse_args(argv)
    try:
        chosen = [*map(Shape.parse, options.shapes)]
    except ValueError as error:
        parser.error(str(error))
    chosen += suite.random_shapes(options.random, options.seed)
    options.shapes = [*suite.SUITE, *chosen] if options.suite or not chosen else chosen
    if options.redraw and not (options.out / "results.json").exists():
        parser.error(f"there is no results.json in {options.out}; name its folder with --out")
    return options


def main(argv: list[str]) -> int:
    options = parse_arguments(argv)
    path = options.out / "results.json"
    keep = options.redraw or (options.resume and path.exists())
    results = json.loads(path.read_text()) if keep else {"shapes": {}, "errors": {}}
    if not options.redraw:
        options.out.mkdir(parents=True, exist_ok=True)
        measure(options, results, lambda: save(results, path))
    report.write_report(results, options.out)
    print(f"\n{report.summary(results)}\n\nThe table and the plot are in {options.out}.")
    return 1 if report.failures(results) else 0


def measure(options: argparse.Namespace, results: Results, save: Callable[[], None]) -> None:
    results["machine"] = describe_machine() | {"L2": "clean" if options.clean_l2 else "dirty"}
    from cold_build import measure_cold_builds
    from contenders import Bench

    from tvm_tirx.tuning import CompilePool

    shapes = [s for s in dict.fromkeys(options.shapes) if str(s) not in results["shapes"]]
    candidates, start = options.candidates if options.tune else 0, time.perf_counter()

    def note(name: str, outcome: Any) -> None:
        save()
        print(f"[{time.perf_counter() - start:5.1f} s] {name}: {outcome}", flush=True)

    with CompilePool() as pool:
        bench = Bench([*shapes, _HOST_TIME_SHAPE], pool, options.clean_l2)
        note("Compiled", f"{len(shapes)} shapes")
        for shape in shapes:
            row = attempt(bench.run, shape, options.seconds, candidates)
            results["shapes"][str(shape)] = row
            times = {name: round(time, 1) for name, time in row.get("microseconds", {}).items()}
            note(str(shape), times or row["error"])
            if "error" in row and not gpu_is_usable():
                pool.close()
                os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:], "--resume"])
        overheads = {
            "host_microseconds": lambda: bench.host_times(_HOST_TIME_SHAPE),
            "cold_builds": lambda: measure_cold_builds(bench.arch),
        }
        for name, job in () if options.speed_only else overheads.items():
            outcome = attempt(job)
            if "error" in outcome:
                results["errors"][name] = outcome["error"]
            else:
                results[name] = outcome
            note(name, outcome)


def describe_machine() -> dict[str, str]:
    try:
        import torch
        import triton
    except ImportError as error:
        sys.exit(f"The benchmark needs {error.name}. Run `pip install torch triton matplotlib`.")
    if not torch.cuda.is_available():
        sys.exit("The benchmark needs a GPU. Without one, --redraw redoes a table and a plot.")
    return {
        "GPU": torch.cuda.get_device_name(),
        "CUDA": str(torch.version.cuda),
        "PyTorch": str(torch.__version__),
        "Triton": triton.__version__,
    }


def attempt(job: Callable[..., dict[str, Any]], *args: Any) -> dict[str, Any]:
    """One failure must not lose the rest of a long run."""
    try:
        return job(*args)
    except Exception:
        return {"error": traceback.format_exc()}


def gpu_is_usable() -> bool:
    """After a kernel faults, CUDA refuses all further work in the process."""
    import torch

    return "error" not in attempt(lambda: torch.cuda.synchronize() or {})


def save(results: Results, path: Path) -> None:
    draft = path.with_suffix(".partial")
    draft.write_text(json.dumps(results, indent=1) + "\n")
    draft.replace(path)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
