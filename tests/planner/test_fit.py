"""The script that fits the cost model."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest

from tvm_tirx.planner.machines import H200

sys.path.append(str(Path(__file__).parents[2]))
pytest.importorskip("scipy")

from benchmarks.fit.least_squares import Fit
from benchmarks.fit.samples import Sample, draw


def test_it_finds_the_figures_of_the_machine_that_made_the_timings():
    drawn = [draw("sm_90a", str(seed)) for seed in range(4)]
    fit = Fit([Sample(*x[:4], vars(plan), 1) for x in drawn for plan in x[4]], "sm_90a")
    other = replace(H200, dram_bytes=3e6, launch=3.0)
    fit.measured = fit.estimates(other)
    found = fit.solve(H200, ["dram_bytes", "launch"])
    assert (found.dram_bytes, found.launch) == pytest.approx((3e6, 3.0), rel=0.1)
    assert "takes 1.000 of the best" in fit.judge(other)
