"""Rewriting floor divisions never changes a value, and a granularity is one that holds."""

import random

import pytest

from tvm_tirx.problem.divisions import granularity, simplified
from tvm_tirx.problem.index import Division, Index, Loop

ROW, K = Loop("i", Index.of(6)), Loop("k", Index.of(48))
POINTS = [{ROW: i, K: k} for i in range(6) for k in range(48)]


def evaluate(index, point):
    total = 0
    for atoms, term in index.terms.items():
        for atom in atoms:
            if isinstance(atom, Division):
                term *= divmod(evaluate(atom.dividend, point), atom.divisor.constant)[
                    atom.is_remainder
                ]
            else:
                term *= point[atom]
        total += term
    return total


def random_index(rng, depth):
    """An index, and its value at each point as Python computes it."""
    if depth == 0:
        loop = rng.choice([ROW, K, K])
        return Index.of(loop), [point[loop] for point in POINTS]
    (a, xs), (b, ys) = random_index(rng, depth - 1), random_index(rng, depth - 1)
    scale, shift = rng.choice([0, 0, 1, 2, 4, -4, 6, 16]), rng.choice([0, 0, 1, -3, 8])
    divisor, part = rng.choice([2, 3, 4, 8, 12, 32]), rng.choice([0, 0, 1])
    values = [divmod(x + y * scale + shift, divisor)[part] for x, y in zip(xs, ys, strict=True)]
    return divmod(a + b * scale + shift, Index.of(divisor))[part], values


@pytest.mark.parametrize("seed", range(4))
def test_random_divisions(seed):
    rng = random.Random(seed)
    for _ in range(50):
        index, values = random_index(rng, rng.randint(1, 3))
        plain = simplified(index)
        step = granularity(plain, K) or 48
        for point, value in zip(POINTS, values, strict=True):
            assert evaluate(index, point) == evaluate(plain, point) == value
            assert evaluate(plain, point | {K: point[K] // step * step}) == value
