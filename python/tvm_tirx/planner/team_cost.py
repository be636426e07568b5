"""An estimate of the running time of a kernel in the blocked layout.

The figures are a least-squares fit to the kernels of `examples`, under several plans each.
"""

from math import prod

from ..backend.cuda import hardware
from ..backend.cuda.hardware import SM
from ..plan import Plan
from .machines import Machine
from .work import TeamWork, ceil_div

_SM_THREADS, _SM_CTAS = 2048, 32
_STARTING_INSTRUCTIONS = 125
# In microseconds: of one thread, and of an SM for each of its threads.
_INSTRUCTION, _ISSUE = 0.0005, 1e-6
_LAUNCH, _WAIT, _BARRIER, _CLUSTER = 0.8, 0.3, 0.1, 1.2
_LONGEST_TAIL = 2.0  # in which the last CTAs run alone
_CONTENTION = 1.6  # the power of the norm that combines the times of things that overlap


def most_registers(plan: Plan, arch: str) -> int:
    shares = hardware.limits(arch).registers // (plan.threads * plan.items)
    return min(shares, SM.max_thread_registers - 1)


def estimate_team_us(plan: Plan, work: TeamWork, machine: Machine, arch: str) -> float:
    ctas = ceil_div(work.items, plan.items) * plan.split_k
    share = ceil_div(ctas, machine.resident_clusters(plan.split_k) * plan.split_k)
    instructions, resident = work.instructions + _STARTING_INSTRUCTIONS, _resident(plan, work, arch)
    issue = prod((plan.threads, plan.items, instructions, _ISSUE))
    life = work.waits * _WAIT + work.barriers * _BARRIER + _CLUSTER * (plan.split_k > 1)
    life += instructions * _INSTRUCTION + issue / 2
    moving = work.items * work.size_bytes / machine.dram_bytes
    times = max(share / resident, 1) * life, share * issue, moving
    running = sum(time**_CONTENTION for time in times) ** (1 / _CONTENTION)
    return _LAUNCH + running + min(life, _LONGEST_TAIL) * (share > resident)


def lookahead(plan: Plan, work: TeamWork, machine: Machine, arch: str) -> int:
    """A wave of work items, if too few CTAs share an SM for some to load while others compute."""
    resident = _resident(plan, work, arch)
    wave = machine.resident_clusters(plan.split_k) * resident * plan.items
    return wave if resident <= 2 and work.waits == 1 and work.items > wave else 0


def _resident(plan: Plan, work: TeamWork, arch: str) -> int:
    """The CTAs of one SM."""
    threads = plan.threads * plan.items
    registers = ceil_div(work.registers, SM.register_step) * SM.register_step
    fitting = hardware.limits(arch).registers // (threads * registers)
    return max(min(_SM_CTAS, _SM_THREADS // threads, fitting), 1)
