"""Each kernel's registers and spills, read from the assembler's log."""

import re
from collections.abc import Sequence
from itertools import accumulate

from ..backend.cuda.spills import usage_in
from ..ir.rewrite import operations
from ..tile_ir.repack import Repack
from ..transform.kernel import Kernel


def describe_usage(log: str, symbol: str, kernels: Sequence[Kernel]) -> list[str]:
    """A phrase for each of one function's kernels.

    TVM numbers them in the launcher's order, in which each follows the one that repacks for it.
    """
    found = {_source_name(name): usage for name, usage in usage_in(log).items()}
    ends = list(accumulate(2 if operations(x.host, Repack) else 1 for x in kernels))
    first = f"{symbol.replace('.', '_')}_kernel"
    names = [f"{first}_{end - 1}" if end > 1 else first for end in ends]
    if names[-1] not in found:  # TVM has removed one that can never run.
        return ["registers as in `assembler_log`"] * len(kernels)
    return [
        f"{registers} registers, {f'{spilled} bytes spilled' if spilled else 'no spills'}"
        for spilled, registers in map(found.__getitem__, names)
    ]


def _source_name(name: str) -> str:
    """Undo `name_kernels`, which spells a name that is no identifier in hexadecimal."""
    spelled = re.fullmatch(r"kernel_((?:[0-9a-f]{2})+)", name)
    return bytes.fromhex(spelled[1]).decode(errors="replace") if spelled else name
