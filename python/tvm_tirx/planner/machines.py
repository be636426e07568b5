"""What the cost model believes about each kind of GPU. Times are in microseconds.

Hopper's figures are a fit to timings of many plans, with a cold L2. Blackwell's are not measured:
they are Hopper's, scaled by the ratios of the data sheets, for a B200 and for a Jetson AGX Thor.
"""

from dataclasses import dataclass, replace
from functools import cache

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
    store_bytes: float  # from one SM's consumers to their output
    partial_bytes: float  # of one SM's sums, to scratch memory and back
    l2_load_bytes: float  # from L2 into all SMs
    dram_bytes: float
    # Delays.
    latency: float  # from a stage's release to its refill
    step: float  # the least that one stage of the K loop takes
    pause: float  # from the end of a dot that a consumer waits for to the start of its next
    copy: float  # to issue one TMA copy
    zero_row: float  # for TMA to fill a line beyond the tensor's edge, slower than loading it
    subtile: float  # to stage and store one subtile
    cluster: float  # to launch and join a cluster, for each doubling of its size
    exchange: float  # to pass partial sums between splits
    combine: float  # to pass them between the pieces of stream-K
    # Penalties, as factors.
    split_line: float  # for a row that straddles two lines of L2
    shared_miss: float  # for DRAM's data when several clusters wait for it
    lone_consumer: float  # no other consumer fills the gaps between its MMAs
    transposed_store: float
    overlap: float  # the power of the norm that combines times which overlap: high means well

    @property
    def sms(self) -> int:
        return sum(self.sm_groups)

    @cache  # noqa: B019  There are few machines, and they live for ever.
    def resident_clusters(self, size: int) -> int:
        return sum(group // size for group in self.sm_groups)

    def together(self, *times: float) -> float:
        """The time of things that overlap, which is a little more than the longest of them."""
        return sum([time**self.overlap for time in times]) ** (1 / self.overlap)


HOPPER = Machine(
    sm_groups=(18, 18, 16, 16, 16, 16, 16, 8, 2, 2, 2, 2),
    has_tensor_memory=False,
    l2_bytes=30e6,
    macs=3.25e6,
    fmas=200e3,
    shared_bytes=343e3,
    store_bytes=47.7e3,
    l2_load_bytes=25.2e6,
    dram_bytes=3.88e6,
    latency=0.409,
    step=0.0726,
    pause=0.35,
    copy=0.0125,
    zero_row=0.00213,
    subtile=0.214,
    cluster=0.299,
    exchange=0.626,
    combine=2.0,
    partial_bytes=40e3,
    split_line=2.34,
    shared_miss=0.066,
    lone_consumer=1.01,
    transposed_store=1.44,
    overlap=3.38,
)
BLACKWELL = replace(
    HOPPER,
    sm_groups=(20, 20, 20, 18, 18, 18, 18, 16),
    has_tensor_memory=True,
    l2_bytes=2.5 * HOPPER.l2_bytes,
    macs=2 * HOPPER.macs,
    l2_load_bytes=1.5 * HOPPER.l2_load_bytes,
    dram_bytes=1.7 * HOPPER.dram_bytes,
    lone_consumer=1,
)
# Thor has up to 3 groups of 8 SMs, of which 20 work, 32 MiB of L2 and 273 GB/s of LPDDR5X.
THOR = replace(
    BLACKWELL,
    sm_groups=(8, 6, 6),
    l2_bytes=BLACKWELL.l2_bytes * 32 / 126,
    l2_load_bytes=BLACKWELL.l2_load_bytes * 20 / BLACKWELL.sms,
    dram_bytes=HOPPER.dram_bytes * 273 / 4800,
)


def machine_of(arch: str) -> Machine:
    if arch == "sm_110a":
        return THOR
    return BLACKWELL if has_tensor_memory(arch) else HOPPER
