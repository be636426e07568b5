import os
import random
from itertools import groupby

import pytest
from hypothesis import settings

from tvm_tirx.target import device_target

# The simulator compiles each kernel with cargo, and ours are too small to repay optimising.
os.environ.setdefault("NUMSIM_GENERATED_OPT_LEVEL", "0")
# Some tests corrupt a pass, and none should find what an earlier run has left.
os.environ["TVM_TIRX_CACHE_MIB"] = "0"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


pytest.register_assert_rewrite("binaries", "machines")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a Hopper or Blackwell GPU")
    config.addinivalue_line("markers", "sampled: slow, so only `./dev test --all` runs every case")


def pytest_collection_modifyitems(items):
    from machines import ALL_CHECKERS

    if device_target() is None:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="there is no GPU"))
    if not ALL_CHECKERS:
        skip_all_but_a_sample(filter(is_slow, items))


def is_slow(item):
    from machines import SIMULATOR

    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    is_simulated = parameters.get("machine") is SIMULATOR or "simulator" in item.originalname
    return is_simulated or item.get_closest_marker("sampled")


def is_rare(item):
    return any(mark.args[0] for mark in item.iter_markers("skipif"))


def skip_all_but_a_sample(items):
    """Keep one case of each test, the same one in every run."""
    for _, group in groupby(items, lambda item: item.function):
        cases = [x for x in group if not is_rare(x)]
        for item in random.Random(0).sample(cases, max(len(cases) - 1, 0)):
            item.add_marker(pytest.mark.skip(reason="runs with `./dev test --all`"))
