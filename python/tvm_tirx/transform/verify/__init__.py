"""Check the barriers, fences and waits of a kernel's roles. The kernel is returned unchanged.

`listing` reads it as a list of instructions, and `fences`, `waits` and `counts` each check one set
of rules against that. A kernel that releases a slot while a wgmma still reads it, for one, raises:

    ProtocolError: ... the arrive on operands may disturb a running wgmma on operands_drain

The simulator cannot replace this: it has no Hopper, and finishes asynchronous work early.
"""

from itertools import chain

from tvm import tirx

from ...errors import ProtocolError
from ..kernel import Kernel
from .counts import unbalanced_counts
from .fences import missing_fences
from .listing import Listing
from .waits import missing_waits


def verify(func: tirx.PrimFunc) -> tirx.PrimFunc:
    if (kernel := Kernel.of(func)).plan.threads:  # It has no channel and no asynchronous work.
        return func
    listing = Listing(kernel)
    for fault in chain(missing_fences(listing), missing_waits(listing), unbalanced_counts(listing)):
        raise ProtocolError(f"tvm_tirx generated a faulty kernel, so please report this: {fault}")
    return func
