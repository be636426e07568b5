"""Rewrites the PTX that ptxas miscompiles, and assembles it.

ptxas folds `neg.s32` into the instructions that use it, as a sign on their operand. For sm_90, CUDA
13.0 then drops the sign when it merges two `max`, so that `max(max(-a, -b), c)` uses `b`. And
where a loop's bound is a negation, it may read the operand before the instruction that sets it.
It treats `0 - x` and `x * -1` in the same way, but leaves `~x + 1` alone. It also finds negations
by itself, as in `a - x - a`, so we keep it from merging a min or max into the next.

Where the PTX copies the sums of a running wgmma, or converts a lone one's to float16, ptxas adds
waits of its own, and may put a copy ahead of its wait. Such a kernel is assembled again, with each
wgmma awaited at once and its sums then moved.

NVVM makes negations of its own, so they are replaced in the PTX. NVRTC takes none back, and
nvJitLink ignores `setmaxnreg`, so ptxas itself assembles it.
"""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path

_NEGATION = re.compile(r"\bneg\.s(?P<bits>16|32|64)\s+(?P<result>[^,]+), (?P<operand>[^;]+);")
_COMPLEMENT = r"{ not.b\g<bits> \g<result>, \g<operand>; add.s\g<bits> \g<result>, \g<result>, 1; }"
_EXTREME = re.compile(r"\b(?:min|max)\.[su]32\s+([^,]+), [^;]+;")
_OPERANDS = re.compile(r"\b(?:min|max|mov)\.[sub]32\s+[^,]+, ([^;]+);")
_ADDED_WAIT = re.compile(r"\(C7517\).* in function '(\w+)'")
_WGMMA = re.compile(r"wgmma\.mma_async[^{;]*\{(?P<sums>[^}]*)\}[^;]*;")
_AWAITED = (
    r"wgmma.fence.sync.aligned; \g<0> "
    "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
)
_TARGET = re.compile(r"^\.target (\w+)", re.MULTILINE)


def without_hazards(ptx: str) -> str:
    """The PTX with no negation, and with no min or max that is directly an operand of another."""
    operands = {name for names in _OPERANDS.findall(ptx) for name in names.split(", ")}

    def set_apart(extreme: re.Match[str]) -> str:
        return extreme[0] + _identity(extreme[1]) * (extreme[1] in operands)

    return _EXTREME.sub(set_apart, _NEGATION.sub(_COMPLEMENT, ptx))


def assemble(ptx: str, *options: str) -> tuple[bytes, str]:
    """The cubin and ptxas's report, which still names the waits that it first added."""
    cubin, log = _run(ptx, *options)
    if not (unsafe := set(_ADDED_WAIT.findall(log))):
        return cubin, log
    kernels = (
        _WGMMA.sub(_awaited, x) if x.partition("(")[0] in unsafe else x
        for x in ptx.split(".entry ")
    )
    cubin, last_log = _run(".entry ".join(kernels), *options)
    if _ADDED_WAIT.search(last_log):
        raise RuntimeError(f"ptxas cannot assemble a kernel's wgmma safely:\n{last_log}")
    return cubin, "".join(re.findall(r".*\(C7517\).*\n", log)) + last_log


def _awaited(wgmma: re.Match[str]) -> str:
    sums = wgmma["sums"].replace(",", " ").split()
    return wgmma.expand(_AWAITED) + "".join(map(_identity, sums))


def _identity(register: str) -> str:
    """A `prmt` that moves nothing. ptxas drops other identities, or crashes (`lop3`)."""
    return f" prmt.b32 {register}, {register}, 0, 0x3210;"


def _run(ptx: str, *options: str) -> tuple[bytes, str]:
    from cuda.pathfinder import find_nvidia_binary_utility

    program = find_nvidia_binary_utility("ptxas") or shutil.which("ptxas")
    if program is None:
        raise RuntimeError("Cannot find ptxas. Run `pip install 'cuda-toolkit[nvcc]==13.*'`.")
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernels.ptx"), Path(folder, "kernels.cubin")
        source.write_text(ptx)
        command = [program, "--verbose", "--gpu-name", _TARGET.findall(ptx)[0], source, "-o", cubin]
        done = subprocess.run([*command, *options], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"ptxas failed:\n{done.stderr}")
        return cubin.read_bytes(), done.stderr
