import re
import runpy
from pathlib import Path

import pytest

import tvm_tirx

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["README.md", "docs/architecture.md"])
def test_the_first_program_on_a_page_becomes_a_kernel(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text(re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1])
    func = runpy.run_path(str(script))["main"]
    assert "wgmma" in tvm_tirx.explain(func, "sm_90a").ptx
    assert "tcgen05.mma" in tvm_tirx.explain(func, "sm_100a").ptx
