"""Generates text with a small public model, eagerly and through `backend="tvm_tirx"`.

It needs `transformers`, which compiles the steps of decoding only on a GPU.

    python examples/generate.py [MODEL OR FOLDER]
"""

import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig

PROMPT, TOKENS = "The tensor cores of a GPU are", 64


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device)
    prompt = tokenizer(PROMPT, return_tensors="pt").to(device)
    greedy = {"do_sample": False, "min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    ours = {"cache_implementation": "static", "compile_config": CompileConfig(backend="tvm_tirx")}
    for way, options in ("eager", {}), ("tvm_tirx", ours):
        for _ in range(3):  # The first runs compile the step, and capture its CUDA graph.
            start = time.perf_counter()
            text = tokenizer.decode(model.generate(**prompt, **greedy, **options)[0])
        print(f"{way}: {TOKENS / (time.perf_counter() - start):.0f} tokens a second\n{text}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
