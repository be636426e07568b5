"""PyTorch's own samples of its operators, in float32, bf16 and int64."""

import os
import random

import pytest
from database import judge_database, judge_operator, operators, tally

# For each operator and type on a GPU. The database has up to 1,440, and 0 asks for them all.
SAMPLES = int(os.environ.get("TVM_TIRX_OPERATOR_SAMPLES", "3"))
SEED = int(os.environ.get("TVM_TIRX_OPERATOR_SEED", "0"))
WORKERS = min(len(os.sched_getaffinity(0)), 16)


def assert_none_is_wrong(verdicts):
    faults = [x for x in verdicts if x.outcome in ("wrong", "crashed")]
    assert not faults, "\n\n".join(" ".join(map(str, fault)) for fault in faults)


def test_some_operators_on_the_cpu():
    names = random.Random(SEED).sample(sorted(operators()), 24)
    verdicts = [x for name in names for x in judge_operator(name, "cpu", 1, SEED)]
    assert_none_is_wrong(verdicts)
    assert sum(x.outcome == "right" for x in verdicts) >= 0.8 * len(verdicts) > 0


@pytest.mark.gpu
def test_every_operator(capsys):
    verdicts = list(judge_database(operators(), "cuda", SAMPLES or None, SEED, WORKERS))
    with capsys.disabled():
        for outcome in ("refused", "not exported"):
            print(f"\n{outcome}:", *sorted({x.operator for x in verdicts if x.outcome == outcome}))
        for dtype, counts in tally(verdicts).items():
            print(dtype, dict(counts))
    assert_none_is_wrong(verdicts)
    for counts in tally(verdicts).values():
        assert counts["right"] >= 0.9 * counts.total()
