"""Reads the machine code of a report's cubin."""

import re
import subprocess
import tempfile
from pathlib import Path

from cuda.pathfinder import find_nvidia_binary_utility


def sass_of(report):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(report.cubin)
        command = [find_nvidia_binary_utility("nvdisasm") or "nvdisasm", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def assert_lean(report):
    """No kernel spills, and ptxas has not had to serialise wgmma or ignore setmaxnreg."""
    spills = re.findall(r"(\d+) bytes spill stores", report.assembler_log)
    assert spills and set(spills) == {"0"}
    assert not re.findall(r"\(C75\d\d\).*", report.assembler_log)


def early_uses_of_sums(report):
    """The instructions that touch a wgmma's sums, on any path from it to its wait."""
    lines = [x.split("*/", 1)[-1].strip() for x in sass_of(report).splitlines()]
    found = set()
    for start, line in enumerate(lines):
        if not (dot := re.search(r"HGMMA.64x(\d+)x\S+ R(\d+),.*gsb0", line)):
            continue
        sums = {f"R{int(dot[2]) + i}" for i in range(int(dot[1]) // 2)}
        pending, seen = [start + 1], set()
        while pending:
            text = lines[at := pending.pop()]
            if at in seen or re.search(r"gsb0, 0x0|HGMMA|^EXIT", text):
                continue
            seen.add(at)
            found |= {text} if sums & set(re.findall(r"\bR\d+", text)) else set()
            if jump := re.search(r"BRA.*\((\.L\w+)\)", text):
                pending.append(lines.index(f"{jump[1]}:"))
            pending += [] if text.startswith("BRA `") else [at + 1]
    return found
