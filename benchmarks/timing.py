"""The two clocks: device time with a cold L2, which is the tuner's, and host time a call."""

import functools
import statistics
import time

import tvm

from tvm_tirx.tuning.timing import FLUSH_BYTES, Launch, overwrite_l2, race

__all__ = ["Launch", "flusher", "host_microseconds", "race"]

_CALLS_A_BURST = 100  # Far fewer than the launch queue holds, so that no call waits for the GPU.
_BURSTS = 50


def flusher(clean: bool) -> Launch:
    """A flush that only reads leaves the next kernel nothing to write back."""
    import torch

    if not clean:
        return overwrite_l2
    return functools.partial(torch.max, torch.zeros(FLUSH_BYTES // 4, device="cuda"))


def host_microseconds(launch: Launch) -> float:
    """The median, over bursts that each start on an idle GPU, of the time that one call takes."""

    def burst() -> float:
        tvm.cuda().sync()
        start = time.perf_counter()
        for _ in range(_CALLS_A_BURST):
            launch()
        return (time.perf_counter() - start) * 1e6 / _CALLS_A_BURST

    return statistics.median(burst() for _ in range(_BURSTS))
