"""Reads the machine code of a report's cubin."""

import re
import subprocess
import tempfile
from pathlib import Path

import nvidia


def sass_of(report):
    tools = (Path(folder) / "cu13/bin/nvdisasm" for folder in nvidia.__path__)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(report.cubin)
        command = [next(filter(Path.exists, tools)), file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def assert_lean(report):
    """No kernel spills, and ptxas has not had to serialise wgmma or ignore setmaxnreg."""
    spills = re.findall(r"(\d+) bytes spill stores", report.assembler_log)
    assert spills and set(spills) == {"0"}
    assert not re.findall(r"\(C75\d\d\).*", report.assembler_log)
