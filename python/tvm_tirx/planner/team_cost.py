"""An estimate of the running time of a kernel in the blocked layout.

The figures are fitted so that it ranks plans well, on timings of the kernels of `examples`.
"""

from ..backend.cuda import hardware
from ..backend.cuda.hardware import SM
from ..plan import Plan
from .machines import Machine
from .work import TeamWork, ceil_div

_SM_THREADS, _SM_CTAS = 2048, 32
_STARTING_INSTRUCTIONS = 60
_REGISTER_MARGIN = 1.25  # by which ptxas may exceed our estimate
# In microseconds: of one thread, and of an SM for each of its threads.
_INSTRUCTION, _ISSUE = 0.0006, 2.2e-6
_LAUNCH, _WAIT, _BARRIER, _CLUSTER = 0.8, 0.2, 0.055, 0.35
_LONGEST_TAIL = 3.0  # in which the last CTAs run alone
_CONTENTION = 1.5  # the power of the norm that combines the times of things that overlap
_BY_REGISTER = 0.0012  # the share that each register adds: long code, and few warps to hide it
_UNWANTED = 2  # the penalty for other threads than the tiles were made for
_CTAS_AHEAD = 2  # of one SM
_MUCH_STORED = 0.35  # of the bytes that a work item moves


def spilled_registers(plan: Plan, work: TeamWork, arch: str) -> int:
    shares = hardware.limits(arch).registers // (plan.threads * plan.items)
    most = min(shares, SM.max_thread_registers - 1)
    return max(0, round(work.registers * _REGISTER_MARGIN) - most)


def estimate_team_us(plan: Plan, work: TeamWork, machine: Machine, arch: str) -> float:
    ctas = ceil_div(work.items, plan.items) * plan.split_k
    share = ceil_div(ctas, machine.resident_clusters(plan.split_k) * plan.split_k)
    instructions, resident = work.instructions + _STARTING_INSTRUCTIONS, _resident(plan, work, arch)
    issue = plan.threads * plan.items * instructions * _ISSUE
    life = work.waits * _WAIT + work.barriers * _BARRIER + instructions * _INSTRUCTION + issue / 2
    life += (1 + work.waits) * _CLUSTER * (plan.split_k > 1)
    moving = work.items * work.size_bytes / machine.dram_bytes
    times = max(share / resident, 1) * life, share * issue, moving
    running = sum(time**_CONTENTION for time in times) ** (1 / _CONTENTION)
    running *= _UNWANTED if work.wanted_threads not in (0, plan.threads) else 1
    tail = min(life, _LONGEST_TAIL) * (share > resident)
    return _LAUNCH + running * (1 + _BY_REGISTER * work.registers) + tail


def lookahead(plan: Plan, work: TeamWork, machine: Machine, arch: str) -> int:
    """How far to look, if the work items come in waves, and load nothing for much of their time."""
    resident = _resident(plan, work, arch)
    for_each_sm = machine.resident_clusters(plan.split_k) * plan.items
    # One that mostly loads keeps DRAM busy by itself, if it has a neighbour.
    pauses = work.barriers or resident <= _CTAS_AHEAD
    stores_much = work.stored_bytes >= _MUCH_STORED * work.size_bytes
    idles = work.waits == 1 and (resident == 1 or (pauses and stores_much))
    has_waves = work.items > resident * for_each_sm
    return min(resident, _CTAS_AHEAD) * for_each_sm if idles and has_waves else 0


def _resident(plan: Plan, work: TeamWork, arch: str) -> int:
    """The CTAs of one SM."""
    threads = plan.threads * plan.items
    registers = ceil_div(work.registers, SM.register_step) * SM.register_step
    fitting = hardware.limits(arch).registers // (threads * registers)
    return max(min(_SM_CTAS, _SM_THREADS // threads, fitting), 1)
