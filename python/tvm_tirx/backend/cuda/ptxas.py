"""Keeps integer negation away from ptxas, which miscompiles it.

ptxas folds `neg.s32` into the instructions that use it, as a sign on their operand. For sm_90, CUDA
13.0 then drops the sign when it merges two `max`, so that `max(max(-a, -b), c)` uses `b`. And
where a loop's bound is a negation, it may read the operand before the instruction that sets it.
It treats `0 - x` and `x * -1` in the same way, but leaves `~x + 1` alone.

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
_TARGET = re.compile(r"^\.target (\w+)", re.MULTILINE)


def without_negations(ptx: str) -> str:
    return _NEGATION.sub(_COMPLEMENT, ptx)


def assemble(ptx: str) -> tuple[bytes, str]:
    """The cubin, and ptxas's report."""
    from cuda.pathfinder import find_nvidia_binary_utility

    program = find_nvidia_binary_utility("ptxas") or shutil.which("ptxas")
    if program is None:
        raise RuntimeError("Cannot find ptxas. Run `pip install 'cuda-toolkit[nvcc]==13.*'`.")
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernels.ptx"), Path(folder, "kernels.cubin")
        source.write_text(ptx)
        command = [program, "--verbose", "--gpu-name", _TARGET.findall(ptx)[0], source, "-o", cubin]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"ptxas failed:\n{done.stderr}")
        return cubin.read_bytes(), done.stderr
