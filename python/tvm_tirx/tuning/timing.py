"""Times launches against one another, each from a cold L2."""

import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tvm
import tvm_ffi

# Several times any L2. Writing it also takes longer than the host needs to queue the next launch.
FLUSH_BYTES = 256 << 20
_FLUSH_MICROSECONDS = 100
_MOST_ROUNDS = 1000

type Launch = Callable[[], object]


def overwrite_l2() -> None:
    """Leaves the cache full of lines that await writing back, as a kernel's output does."""
    from cuda.bindings import driver

    scratch, stream = _flush_buffer().data_ptr(), tvm_ffi.get_raw_stream(tvm.cuda())
    _checked(*driver.cuMemsetD32Async(scratch, 0, FLUSH_BYTES // 4, stream))


def race[Name](
    contenders: Mapping[Name, Launch],
    seconds: float = 0.3,
    least_rounds: int = 5,
    flush: Launch = overwrite_l2,
) -> dict[Name, float]:
    """The median time of each contender, in microseconds, from about `seconds` of launches.

    Contenders take turns launch by launch, so that changes of clock and power touch all alike.
    Each must launch on TVM's current stream of the first GPU, which is CUDA's default unless set.
    """
    names = list(contenders)
    for launch in contenders.values():
        launch()  # The first launch loads the kernel.
    one_round = sum(_time_each([*contenders.values()], flush)) + _FLUSH_MICROSECONDS * len(names)
    rounds = max(least_rounds, min(int(seconds * 1e6 / one_round), _MOST_ROUNDS))
    turns = [name for number in range(rounds) for name in order_of_round(names, number)]
    samples: dict[Name, list[float]] = {name: [] for name in names}
    times = _time_each([contenders[name] for name in turns], flush)
    for name, time in zip(turns, times, strict=True):
        samples[name].append(time)
    return {name: statistics.median(times) for name, times in samples.items()}


def order_of_round[Name](names: list[Name], number: int) -> list[Name]:
    """Rotated, and reversed after each full turn, so that none always follows the same one."""
    turn, shift = divmod(number, len(names))
    order = names[shift:] + names[:shift]
    return order[::-1] if turn % 2 else order


def _time_each(launches: Sequence[Launch], flush: Launch) -> list[float]:
    from cuda.bindings import driver

    tvm.cuda().sync()  # This also makes the GPU's context current on this thread.
    stream = tvm_ffi.get_raw_stream(tvm.cuda())
    events = [_checked(*driver.cuEventCreate(0)) for _ in range(2 * len(launches))]
    spans = list(zip(events[::2], events[1::2], strict=True))
    try:
        flush()  # A head start.
        for launch, (start, end) in zip(launches, spans, strict=True):
            flush()
            _checked(*driver.cuEventRecord(start, stream))
            launch()
            _checked(*driver.cuEventRecord(end, stream))
        _checked(*driver.cuEventSynchronize(events[-1]))
        return [1e3 * _checked(*driver.cuEventElapsedTime(*span)) for span in spans]
    finally:
        for event in events:
            driver.cuEventDestroy(event)


@functools.cache
def _flush_buffer() -> tvm.runtime.Tensor:
    return tvm.runtime.empty((FLUSH_BYTES,), "uint8", tvm.cuda())


def _checked(status: Any, value: Any = None) -> Any:
    if status:
        raise RuntimeError(f"CUDA failed with {status.name} while timing.")
    return value
