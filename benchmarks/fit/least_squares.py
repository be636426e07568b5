"""Finds the `Machine` whose estimates best match the samples, and says how well they do."""

from collections import defaultdict
from dataclasses import replace
from functools import cache

import numpy as np
from scipy.optimize import least_squares

from tvm_tirx import Plan
from tvm_tirx.planner.cost import estimate_us
from tvm_tirx.planner.machines import Machine
from tvm_tirx.planner.products import ProductSpace
from tvm_tirx.planner.products.describe import describe
from tvm_tirx.problem import recognise

from .samples import Sample, program

_PRIOR = 0.1  # the weight that keeps a figure near its old value, if no sample depends on it
_COMMON = 0.5  # that of an error which all plans of a product share, and which changes no choice


class Fit:
    def __init__(self, samples: list[Sample], arch: str) -> None:
        plans = [Plan(**sample.plan) for sample in samples]
        works = [_space(*x[:4], arch).work(plan) for x, plan in zip(samples, plans, strict=True)]
        self.cases = list(zip(plans, works, strict=True))
        self.measured = np.array([sample.microseconds for sample in samples])
        numbers = defaultdict(list)
        for number, sample in enumerate(samples):
            numbers[sample[:4]].append(number)
        self.products = list(numbers.values())

    def estimates(self, machine: Machine) -> np.ndarray:
        return np.array([estimate_us(plan, work, machine) for plan, work in self.cases])

    def solve(self, start: Machine, names: list[str]) -> Machine:
        """`start` with the named figures fitted."""

        def machine(changes: np.ndarray) -> Machine:
            values = np.exp(changes) * [getattr(start, name) for name in names]
            return replace(start, **dict(zip(names, map(float, values), strict=True)))

        def residuals(changes: np.ndarray) -> np.ndarray:
            errors = np.log(self.estimates(machine(changes)) / self.measured)
            for numbers in self.products:
                times = self.measured[numbers]
                weights = (times.min() / times) ** 2  # Slow plans matter less.
                common = np.average(errors[numbers], weights=weights)
                errors[numbers] = weights * (errors[numbers] - (1 - _COMMON) * common)
            return np.concatenate([errors, _PRIOR * changes])

        zeros = np.zeros(len(names))
        return machine(least_squares(residuals, zeros, loss="soft_l1", f_scale=0.05, ftol=1e-3).x)

    def judge(self, machine: Machine) -> str:
        estimates, measured = self.estimates(machine), self.measured
        error = np.sqrt(np.mean(np.log(estimates / measured) ** 2))
        losses = [measured[x][estimates[x].argmin()] / measured[x].min() for x in self.products]
        mean, worst = np.exp(np.log(losses).mean()), max(losses)
        return (
            f"the error is {error:.1%} (RMS); the plan that it picks takes {mean:.3f} of the best "
            f"one's time, and at worst {worst:.2f}"
        )


@cache
def _space(format: str, m: int, n: int, k: int, arch: str) -> ProductSpace:
    return ProductSpace(describe(_problem(format, n, k), arch, {"m": m}))


@cache
def _problem(format: str, n: int, k: int):
    return recognise(program(format, n, k))
