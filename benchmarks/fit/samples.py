"""Draws products and plans, and times each plan at a few numbers of rows."""

import math
import random
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import count, islice
from typing import NamedTuple

import tvm
from tvm import tirx

import tvm_tirx
from tvm_tirx import Plan
from tvm_tirx.tuning.pool import CompilePool
from tvm_tirx.tuning.tensor_kernels import fill_random
from tvm_tirx.tuning.timing import race

from ..programs import FP8, block_scaled, contraction, f32, function, linear, placeholders, product

_FORMATS = ["bf16"] * 5 + ["bf16_nn"] * 2 + ["fp8", "fp8_blocks"]
_PLANS = 14  # of each product
# A plan is timed at these shares of the rows that it was drawn for. Its order suits no more.
_NEARBY = 0.35, 0.6, 1
_MOST_MACS = 2**38


class Sample(NamedTuple):
    format: str
    m: int
    n: int
    k: int
    plan: dict
    microseconds: float


@cache
def program(format: str, n: int, k: int) -> tirx.PrimFunc:
    """A product whose number of rows is the symbolic `m`."""
    m = tirx.Var("m", "int32")
    if format == "bf16_nn":
        a, b = placeholders(A=(m, k), B=(k, n))
        return function([a, b], contraction(m, n, k, lambda i, j, r: f32(a[i, r]) * f32(b[r, j])))
    if format == "fp8":
        operands = placeholders(FP8, A=(m, k), B=(n, k))
        return function(operands, linear(*operands))
    return product(m, n, k) if format == "bf16" else block_scaled(m, n, k)


def measure(arch: str, seed: str, workers: int) -> Iterator[Sample]:
    """Yields samples without end. Later products are built while one is timed."""
    with CompilePool(workers) as pool:

        def start(drawn):
            func = program(drawn[0], *drawn[2:4])
            return drawn, {
                x: pool.build(func.with_attr("tvm_tirx.plan", x), arch) for x in drawn[4]
            }

        draws = (pool.submit(draw, arch, f"{seed} {number}") for number in count())
        drawing, building = deque(islice(draws, workers)), deque()
        while True:
            while len(building) * _PLANS < 6 * workers:
                drawing.append(next(draws))
                building.append(start(drawing.popleft().result()))
            (format, rows, n, k, _), builds = building.popleft()
            kernels = {plan: pool.load(build) for plan, build in builds.items()}
            for m in sorted({math.ceil(rows * factor) for factor in _NEARBY}):
                tensors = _tensors(program(format, n, k), m)
                times = race({x: partial(kernel, *tensors) for x, kernel in kernels.items()}, 0, 5)
                yield from (Sample(format, m, n, k, vars(x), time) for x, time in times.items())


def draw(arch: str, seed: str) -> tuple[str, int, int, int, list[Plan]]:
    """A product, with the plans that the model likes best and some that it likes less."""
    rng = random.Random(seed)
    format = rng.choice(_FORMATS)
    unit = 128 if format == "fp8_blocks" else rng.choice([16 if format == "fp8" else 8, 64, 256])
    m, n, k = _MOST_MACS, 2, 1
    while m * n * k > _MOST_MACS:
        m = round(2 ** rng.triangular(2, 14.5, 10))
        n, k = (round(2 ** rng.uniform(9, 14) / unit) * unit for _ in "nk")
    func = program(format, n, k)
    ranked = tvm_tirx.candidate_plans(func, arch, 500, {"m": m})
    plans = ranked[:2]
    for streams in (False, True, False, False) * _PLANS:
        if among := [x for x in ranked if bool(x.stream_k) == streams]:
            plans.append(_varied(among[int(len(among) * rng.random() ** 3)], rng))
    return format, m, n, k, list(dict.fromkeys(plans))[:_PLANS]


def _varied(plan: Plan, rng: random.Random) -> Plan:
    """Sometimes with a change that the search would not try."""
    if plan.stream_k and rng.random() < 0.4:
        plan = replace(plan, stream_k=-(-plan.stream_k // 3))
    if rng.random() < 0.25:
        plan = replace(plan, stages=max(plan.stages // 2, min(plan.stages, 3)))
    return plan


def _tensors(func: tirx.PrimFunc, m: int) -> list[tvm.runtime.Tensor]:
    tensors = []
    for number, param in enumerate(func.params):
        shape = [x.value if isinstance(x, tirx.IntImm) else m for x in param.shape]
        tensors.append(tvm.runtime.empty(shape, param.dtype, tvm.cuda()))
        fill_random(tensors[-1], number)
    return tensors
