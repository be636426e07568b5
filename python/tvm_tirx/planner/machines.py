"""What the cost model believes about each kind of GPU. Times are in microseconds.

`python -m benchmarks.fit` finds the figures from timings of many plans. Blackwell's are not
measured: they are an H200's, scaled by the ratios of the data sheets, for a B200 and for a Jetson
AGX Thor.
"""

from dataclasses import dataclass, replace
from functools import cache
from statistics import geometric_mean

from ..backend.cuda.warps import has_tensor_memory


@dataclass(frozen=True, eq=False)
class Machine:
    sm_groups: tuple[int, ...]  # a cluster must fit in one; chips vary, and this is an unlucky one
    has_tensor_memory: bool
    l2_bytes: float
    # Rates, in a microsecond.
    macs: float  # of one SM, on 16-bit operands
    fmas: float  # of one SM, outside its tensor cores
    shared_bytes: float  # through one SM's shared memory
    powered_bytes: float  # through that of all SMs, that would take all of the chip's power
    powered_macs: float  # of all SMs, on values other than zero, that would do so
    fetched_bytes: float  # from L2 into one SM
    cold_bytes: float  # what those that come from DRAM add to that
    split_bytes: float  # from L2 to all SMs, in rows that straddle its lines
    zero_bytes: float  # that all SMs' TMA fills in beyond the tensors' edges, which is slow
    store_bytes: float  # from one SM's consumers to their output
    exchanged_bytes: float  # of one SM's sums, to the other splits of its cluster
    partial_bytes: float  # of one SM's sums, to scratch memory and back
    dram_bytes: float
    # Delays.
    launch: float  # from the end of one kernel to the first data of the next
    latency: float  # from a stage's release to its refill
    fetch: float  # for a thread to load a value that it needs
    step: float  # the least that one stage of the K loop takes
    pause: float  # from the end of a dot that a consumer waits for to the start of its next
    handover: float  # from a consumer's computing an A to the start of its dot
    copy: float  # to issue one TMA copy
    subtile: float  # to stage and store one subtile
    cluster: float  # to launch and join a cluster, for each doubling of its size
    combine: float  # for the pieces of stream-K to meet
    piece: float  # to load one piece's sums
    tail: float  # by which the clusters that take the tails are late
    # Factors and powers.
    idle: float  # the penalty on DRAM's time, as the share of idle SMs goes to 1
    split_line: float  # the penalty for a row that straddles two lines of L2
    narrow_box: float  # and the further one where the boxes of a tile cut such rows short
    partial_sector: float  # that for a store that splits sectors
    uncrowded: float  # of an SM's loads, where half the SMs are idle and leave it their bandwidth
    multicast: float  # the power of the sharers that divides a load's cost
    shared_miss: float  # that of the clusters that read a tile, which divides their wait for DRAM
    overlap: float  # the power of the norm that combines an SM's times: high means well
    contention: float  # that which combines those with the limits of the whole chip

    @property
    def sms(self) -> int:
        return sum(self.sm_groups)

    @cache  # noqa: B019  There are few machines, and they live for ever.
    def resident_clusters(self, size: int) -> int:
        return sum(group // size for group in self.sm_groups)

    def together(self, *times: float) -> float:
        """The time of things that overlap, which is a little more than the longest of them."""
        return sum([time**self.overlap for time in times]) ** (1 / self.overlap)

    def sharing(self, *times: float) -> float:
        """As `together`, for an SM's time and those that the whole chip needs."""
        return sum([time**self.contention for time in times]) ** (1 / self.contention)


H100 = Machine(
    sm_groups=(18, 18, 16, 16, 16, 16, 16, 8, 2, 2, 2, 2),
    has_tensor_memory=False,
    l2_bytes=30e6,
    macs=4.05e6,
    fmas=200e3,
    shared_bytes=404e3,
    powered_bytes=81e6,
    powered_macs=742e6,
    fetched_bytes=181e3,
    cold_bytes=126e3,
    split_bytes=12.7e6,
    zero_bytes=5.09e6,
    store_bytes=44.2e3,
    exchanged_bytes=27.4e3,
    partial_bytes=665e3,
    dram_bytes=3.44e6,
    launch=1.58,
    latency=0.645,
    fetch=0.409,
    step=0.119,
    pause=0.15,
    handover=0.175,
    copy=0.0125,
    subtile=0.09,
    cluster=0.111,
    combine=2.42,
    piece=0.25,
    tail=1.38,
    idle=0.294,
    split_line=0.709,
    narrow_box=0.8,
    partial_sector=0.412,
    uncrowded=0.687,
    multicast=0.25,
    shared_miss=0.436,
    overlap=7.97,
    contention=2.62,
)
H200 = replace(H100, dram_bytes=4.96e6, split_bytes=16.5e6)
# A target does not say which of the two it is. Plans for the mean suit each as well as its own.
HOPPER = replace(H100, dram_bytes=geometric_mean([H100.dram_bytes, H200.dram_bytes]))
B200 = replace(
    H200,
    sm_groups=(20, 20, 20, 18, 18, 18, 18, 16),
    has_tensor_memory=True,
    l2_bytes=2.5 * H200.l2_bytes,
    macs=2 * H200.macs,
    powered_bytes=2 * H200.powered_bytes,
    powered_macs=2 * H200.powered_macs,
    split_bytes=1.5 * H200.split_bytes,
    fetched_bytes=1.5 * H200.fetched_bytes,
    cold_bytes=1.5 * H200.cold_bytes,
    dram_bytes=H200.dram_bytes * 8000 / 4800,
)
# Thor has up to 3 groups of 8 SMs, of which 20 work, 32 MiB of L2 and 273 GB/s of LPDDR5X.
THOR = replace(
    B200,
    sm_groups=(8, 6, 6),
    l2_bytes=B200.l2_bytes * 32 / 126,
    powered_bytes=B200.powered_bytes * 20 / B200.sms,
    powered_macs=B200.powered_macs * 20 / B200.sms,
    dram_bytes=H200.dram_bytes * 273 / 4800,
)


def machine_of(arch: str) -> Machine:
    if arch == "sm_110a":
        return THOR
    return B200 if has_tensor_memory(arch) else HOPPER
