"""The command line of `python -m benchmarks`."""

import argparse
import json
import os
import shlex
from pathlib import Path

import torch

import benchmarks

from . import report
from .cases import select
from .families import FAMILIES
from .run import run


def main(argv: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    try:
        specs = select(options.cases or FAMILIES, options.random, options.seed)
    except ValueError as error:
        parser.error(str(error))
    if options.baseline and not (options.baseline / "tvm_tirx").is_dir():
        parser.error(f"--baseline takes the folder that holds tvm_tirx, and not {options.baseline}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU here; --device cpu checks the cases on llvm")
    drawn = ["--random", str(options.random), "--seed", options.seed] if options.random else []
    skipped = ["--skip", *options.skip] if options.skip else []
    results = {
        "command": shlex.join(["python", "-m", "benchmarks", *options.cases, *drawn, *skipped]),
        "machine": _describe_machine(options.device),
        "cases": [],
    }
    options.out.mkdir(parents=True, exist_ok=True)
    for row in run(specs, options):
        results["cases"].append(row)
        (options.out / "results.json").write_text(json.dumps(results, indent=1))
        (options.out / "results.md").write_text(report.markdown(results))
    print(report.markdown(results))
    return 1 if report.failures(results["cases"]) else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=benchmarks.__doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="FAMILY[.KIND[:ARGUMENTS]]", help=", ".join(FAMILIES))
    add("--random", type=int, default=0, metavar="N", help="draw N shapes for each family")
    add("--seed", default="0", help="any text, from which the shapes are drawn")
    add("--baseline", type=Path, metavar="FOLDER", help="another checkout's python folder")
    add("--no-peers", dest="peers", action="store_false", help="leave PyTorch's kernels out")
    add("--skip", nargs="+", default=[], metavar="FAMILY/CONTENDER", help="patterns to leave out")
    add("--seconds", type=float, default=0.2, help="of timing a case (default %(default)s)")
    add("--timeout", type=float, default=180, help="of building a case (default %(default)s)")
    add("--workers", type=int, default=len(os.sched_getaffinity(0)), help="default: one a core")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--out", type=Path, default=Path("build/benchmarks"), help="default %(default)s")
    return parser


def _describe_machine(device: str) -> str:
    name = torch.cuda.get_device_name() if device == "cuda" else "The CPU"
    return f"{name}, PyTorch {torch.__version__}"
