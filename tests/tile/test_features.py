"""Each feature of the tile language, on each machine."""

from itertools import cycle, product

import pytest
import triton_cases  # noqa: F401  It adds to the cases.
from machines import ALL_CHECKERS, CPU, GPU, SIMULATOR, InFragments, in_fragments
from tile_cases import CASES

import tvm_tirx

each_case = pytest.mark.parametrize("name", CASES)
# The simulator has no scalars of e5m2, which `casts` needs.
SAMPLE = ["a_python_function", "nan_and_infinity", "run_time_control", "a_product_that_stops_early"]
SIMULATED = sorted(set(CASES) - {"casts"}) if ALL_CHECKERS else SAMPLE
ARCHS = ("sm_90a", "sm_100a")
ASSEMBLED = list(product(CASES, ARCHS) if ALL_CHECKERS else zip(CASES, cycle(ARCHS)))


@each_case
def test_on_llvm(name):
    CASES[name].check(CPU)


@each_case
@pytest.mark.gpu
@pytest.mark.parametrize("machine", [GPU, InFragments(GPU)], ids=["default", "fragments"])
def test_on_the_gpu(machine, name):
    CASES[name].check(machine)


@pytest.mark.parametrize("name", SIMULATED)
def test_in_the_simulator(name):
    CASES[name].check(SIMULATOR)


@pytest.mark.parametrize("name, arch", ASSEMBLED)
def test_it_assembles(name, arch):
    func = CASES[name].func
    assert (report := tvm_tirx.explain(func, arch)).cubin
    assert not report.plan.threads or tvm_tirx.explain(in_fragments(func), arch).cubin
