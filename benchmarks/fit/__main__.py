"""The command line of `python -m benchmarks.fit`."""

import argparse
import dataclasses
import json
import os
from itertools import islice
from pathlib import Path

from tqdm import tqdm

from tvm_tirx.planner.machines import Machine, machine_of
from tvm_tirx.target import architecture, resolve_target

from . import __doc__ as description
from .least_squares import Fit
from .samples import Sample, measure

FIGURES = [x.name for x in dataclasses.fields(Machine) if x.type is float]
# These come from a data sheet, or matter most to kinds of kernel that are not drawn.
_KEPT = "l2_bytes", "macs", "fmas", "fetch", "pause", "handover", "copy", "zero_bytes"

parser = argparse.ArgumentParser("python -m benchmarks.fit", description=description)
add = parser.add_argument
add("samples", type=Path, help="a file of timings, to which new ones are added")
add("--measure", type=int, default=0, metavar="N", help="first time N more, on the GPU")
add("--seed", default="0", help="any text, from which products and plans are drawn")
add("--target", default="cuda", help="where they were timed, if not here")
add(
    "--only",
    nargs="+",
    choices=FIGURES,
    default=[x for x in FIGURES if x not in _KEPT],
    metavar="FIGURE",
    help="fit only these",
)
options = parser.parse_args()

target = resolve_target(options.target)
with options.samples.open("a") as file:
    timed = measure(architecture(target), options.seed, len(os.sched_getaffinity(0)))
    for sample in tqdm(islice(timed, options.measure), total=options.measure):
        print(json.dumps(sample), file=file, flush=True)
    timed.close()

samples = [Sample(*json.loads(line)) for line in options.samples.read_text().splitlines()]
if not samples:
    parser.error(f"{options.samples} has no timings; pass --measure 4000")
fit, old = Fit(samples, architecture(target)), machine_of(architecture(target))
new = fit.solve(old, options.only)
print(f"Before, {fit.judge(old)}.\nAfter, {fit.judge(new)}.\nFor planner/machines.py:")
print(*(f"    {name}={getattr(new, name):.3g}," for name in options.only), sep="\n")
