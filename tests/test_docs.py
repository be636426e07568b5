import re
import runpy
from pathlib import Path

import pytest

import tvm_tirx

ROOT = Path(__file__).parents[1]


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_first_program_of_the_readme_becomes_a_kernel(tmp_path):
    script = tmp_path / "page.py"
    script.write_text(python_blocks("README.md")[0])
    func = runpy.run_path(str(script))["main"]
    assert "wgmma" in tvm_tirx.explain(func, "sm_90a").ptx
    assert "tcgen05.mma" in tvm_tirx.explain(func, "sm_100a").ptx


def test_the_first_kernel_runs(tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(python_blocks("docs/first_kernel.md")))
    runpy.run_path(str(script))


@pytest.fixture(scope="module")
def guide(tmp_path_factory):
    """Its script checks each kernel's results on llvm."""
    script = tmp_path_factory.mktemp("guide") / "tiles.py"
    script.write_text("\n".join(python_blocks("docs/tiles.md")))
    return runpy.run_path(str(script))


@pytest.mark.parametrize("name", ["matmul", "linear", "attention"])
def test_each_kernel_of_the_guide_uses_the_tensor_cores(guide, name):
    assert "wgmma" in tvm_tirx.explain(guide[name], "sm_90a").ptx
    assert "tcgen05.mma" in tvm_tirx.explain(guide[name], "sm_100a").ptx


def test_the_guide_names_every_function():
    text = (ROOT / "docs/tiles.md").read_text()
    functions = filter(str.islower, tvm_tirx.tile.__all__)
    assert [name for name in functions if not re.search(rf"(tile\.|`){name}\b", text)] == []


def test_the_example_of_host_descriptors_runs(tmp_path):
    script = tmp_path / "descriptors.py"
    script.write_text(python_blocks("docs/descriptors.md")[0])
    assert "cp.async.bulk" in tvm_tirx.explain(runpy.run_path(str(script))["double"], "sm_90a").ptx


def test_the_scheduling_guide_runs(tmp_path, capsys):
    script = tmp_path / "scheduling.py"
    script.write_text("\n".join(python_blocks("docs/scheduling.md")))
    runpy.run_path(str(script))
    printed = capsys.readouterr().out
    for comment in re.findall(r"print\(.*\)  # (.*?)(?: and so on.*)?$", script.read_text(), re.M):
        assert all(piece in printed for piece in comment.split(" ... "))


@pytest.mark.parametrize("page", ["pytorch", "attention", "checkpoints", "relax"])
def test_a_page_that_needs_pytorch_runs(page, tmp_path):
    pytest.importorskip("torch")
    script = tmp_path / "page.py"
    script.write_text("\n".join(python_blocks(f"docs/{page}.md")))
    defined = runpy.run_path(str(script))
    if page == "relax":
        assert defined["built"].mod
    else:
        assert (defined["gate"].grad if page == "pytorch" else defined["out"]).abs().sum() > 0
