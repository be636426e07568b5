"""The two clocks: device time with a cold L2, which is the tuner's, and host time a call."""

import statistics
import time
from collections.abc import Callable

import tvm

from tvm_tirx.tuning.timing import race

__all__ = ["host_microseconds", "race"]

_CALLS_A_BURST = 100  # Far fewer than the launch queue holds, so that no call waits for the GPU.
_BURSTS = 50


def host_microseconds(launch: Callable[[], object]) -> float:
    """The median, over bursts that each start on an idle GPU, of the time that one call takes."""

    def burst() -> float:
        tvm.cuda().sync()
        start = time.perf_counter()
        for _ in range(_CALLS_A_BURST):
            launch()
        return (time.perf_counter() - start) * 1e6 / _CALLS_A_BURST

    return statistics.median(burst() for _ in range(_BURSTS))
