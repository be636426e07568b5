"""Moves registers between a kernel's consumers and its helpers, where that ends a spill.

    setmaxnreg.dec 40; ...; setmaxnreg.inc 232        ->        dec 24; ...; inc 240

Only ptxas knows to within a few registers what each role needs, so it is asked again. The consumers
never gain a larger share of what the helpers give up, so any division that was legal stays so.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from .hardware import SM
from .ptxas import assemble

_USAGE = re.compile(r"properties for (\w+)\n.* (\d+) bytes spill stores.*\n.*Used (\d+) registers")
_REQUEST = re.compile(r"(setmaxnreg\.(inc|dec)\.sync\.aligned\.u32\s+)(\d+)")
_HELPER_REGISTERS = 24, 56
_MOST_BYTES = 256  # A larger spill needs more registers than there are to move.


class Usage(NamedTuple):
    spilled_bytes: int
    registers: int


def usage_in(log: str) -> dict[str, Usage]:
    """That of each kernel in a report of ptxas."""
    return {name: Usage(int(x), int(y)) for name, x, y in _USAGE.findall(log)}


def assemble_without_spills(ptx: str, *options: str) -> tuple[str, bytes, str]:
    """The PTX, its cubin and the report. A kernel that spills in any division is left as it is."""
    cubin, log = assemble(ptx, *options)
    for name, (spilled, registers) in usage_in(log).items():
        for other in _divisions(ptx, name, registers) if 0 < spilled <= _MOST_BYTES else ():
            found = assemble(other, *options)
            if not usage_in(found[1])[name].spilled_bytes:
                ptx, (cubin, log) = other, found
                break
    return ptx, cubin, log


def _divisions(ptx: str, name: str, at_launch: int) -> Iterator[str]:
    """The PTX with each other division of one kernel's registers."""
    before, heading, rest = ptx.partition(f".entry {name}(")
    kernel, *after = rest.partition(".entry ")
    requests = sorted({(way, int(count)) for _, way, count in _REQUEST.findall(kernel)})
    if [way for way, _ in requests] != ["dec", "inc"] or requests[0][1] >= at_launch:
        return
    (_, helper), (_, consumer) = requests
    for kept in (x for x in _HELPER_REGISTERS if x < at_launch):
        gain = (at_launch - kept) * (consumer - at_launch) // (at_launch - helper)
        taken = min(
            at_launch + gain // SM.register_step * SM.register_step, SM.max_thread_registers
        )
        yield "".join([before, heading, _requesting(kernel, {"dec": kept, "inc": taken}), *after])


def _requesting(kernel: str, counts: dict[str, int]) -> str:
    return _REQUEST.sub(lambda request: f"{request[1]}{counts[request[2]]}", kernel)
