"""An estimate of the time of one of attention's kernels, by which its tiles and splits are chosen.

The figures are in microseconds. They are fitted on an H200 to forward kernels, on 190 drawn shapes
with up to 12 tiles and splits each, and choose within about 4% of the best on average.
"""

from typing import NamedTuple

from ...planner.machines import H200, Machine
from ...planner.work import ceil_div
from ...tile_ir.registers import CONSUMER_ROWS

# Of one consumer in a step: its waits, and for each column a unit of its dots' depth and a softmax.
_WAITS, _DOT, _SOFTMAX = 0.33, 1.64e-5, 0.0035
_LOADED_BYTE, _GATHERED_ROW = 7.0e-6, 0.008  # by TMA, and by threads
_ITEM, _STORED_VALUE = 0.83, 1.05e-4
_JOIN, _JOINED_ITEM, _JOINED_VALUE = 2.4, 0.004, 1.2e-6
_OVERLAP = 2.5  # the power of the norm that combines the times of things that overlap
_OF_DRAM = 0.76  # the share of `dram_bytes` that this norm needs
_L2_BYTES = 5e6  # that L2 gives all the SMs in a microsecond


class Work(NamedTuple):
    """Each of `items` has its own `rows`, and takes steps of so many `columns` of the other side.

    Attributes:
        steps, longest: Those of a work item: on average, and at most.
        depth: The multiply-adds for each score.
        loaded: The bytes of a column, which threads copy if it `is_gathered`.
        stored: The values of the results for each row.
        resident: The work items that share an SM.
        size_bytes, values: Of all the tensors, and of the results.
    """

    items: int
    rows: int
    columns: int
    steps: float
    longest: int
    depth: int
    loaded: int
    stored: int
    size_bytes: int
    values: int
    resident: int = 1
    is_gathered: bool = False


def estimate_us(work: Work, splits: int, machine: Machine) -> float:
    """With the steps of each work item shared among so many, whose parts a second kernel joins."""
    items, longest = work.items * splits, ceil_div(work.longest, splits)
    load = items / machine.sms
    each = ceil_div(items, machine.sms)

    def item(steps: float, together: float) -> float:
        return steps * _step(work, together, machine) + _ITEM

    if work.steps < work.longest:  # The long ones start first, and the short ones fill the gaps.
        together = min(each, work.resident)
        beside = together if each > together else max(load * work.steps / work.longest, 1)
        filled = max(load / together, 1) * item(work.steps / splits, together)
        running = max(item(longest, min(beside, together)), filled)
    else:
        waves, rest = divmod(each, work.resident)
        running = waves * item(longest, work.resident) + item(longest, rest) * bool(rest)
    running += each * work.rows * work.stored * _STORED_VALUE * min(splits, 2)  # float32
    joining = _JOIN + items * _JOINED_ITEM + splits * work.values * _JOINED_VALUE
    loading = work.items * work.steps * work.columns * work.loaded / _L2_BYTES
    moving = work.size_bytes / (machine.dram_bytes * _OF_DRAM)
    return max(_overlapped(running, moving), loading) + joining * (splits > 1)


def _step(work: Work, together: float, machine: Machine) -> float:
    """The time in which so many work items of one SM each take a step."""
    consumers, columns = together * work.rows / CONSUMER_ROWS, work.columns
    dots = columns * work.depth * _DOT * H200.macs / machine.macs
    alone = _WAITS + dots + columns * _GATHERED_ROW * work.is_gathered
    loads = together * columns * work.loaded * _LOADED_BYTE
    return _overlapped(alone, consumers * dots, consumers * columns * _SOFTMAX, loads)


def _overlapped(*times: float) -> float:
    return sum([time**_OVERLAP for time in times]) ** (1 / _OVERLAP)
