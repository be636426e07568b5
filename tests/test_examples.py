import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
CHECKED = [
    path.stem for path in sorted(EXAMPLES.glob("*.py")) if "from running" in path.read_text()
]


@pytest.mark.parametrize("_", ["here", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_linear_gelu(_, capsys):
    runpy.run_path(str(EXAMPLES / "linear_gelu.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "for sm_90a:" in printed and "for sm_100a:" in printed
    assert "Plan(" in printed and "elements match NumPy" in printed


@pytest.mark.parametrize("_", ["here", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", CHECKED)
def test_an_example_matches_numpy(_, name, capsys, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert "elements match NumPy" in capsys.readouterr().out


@pytest.mark.parametrize("_", ["here", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_schedules(_, capsys):
    runpy.run_path(str(EXAMPLES / "schedules.py"), run_name="__main__")
    assert capsys.readouterr().out.count("elements match NumPy") == 4


@pytest.mark.parametrize("_", ["here", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_generate(_, capsys, tmp_path):
    """With a tiny model of random weights, so that nothing is downloaded."""
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(64)}, "w0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes)
    for part in tokenizer, transformers.LlamaForCausalLM(config):
        part.save_pretrained(tmp_path)
    runpy.run_path(str(EXAMPLES / "generate.py"))["main"](tmp_path)
    printed = capsys.readouterr().out
    assert printed.count("tokens a second") == 2 and printed.count("w") == 2 * 65
