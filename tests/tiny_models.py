"""Two-layer models from `transformers` with random weights, and their decode steps."""

import copy

import torch
import transformers
from transformers.integrations.executorch import convert_and_export_with_cache

from tvm_tirx.torch import to_relax

WORDS, PATCH, CONTEXT = 264, 4, 48


def model_of(name, width):
    sizes = {"hidden_size": width, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"intermediate_size": 2 * width}
    text = sizes | {"vocab_size": WORDS}
    decoder = text | {"num_key_value_heads": 2}
    config, kind = {
        "llama": (transformers.LlamaConfig(**decoder), transformers.LlamaForCausalLM),
        "qwen3": (transformers.Qwen3Config(**decoder), transformers.Qwen3ForCausalLM),
        "gpt2": (
            transformers.GPT2Config(n_embd=width, n_layer=2, n_head=4, vocab_size=WORDS),
            transformers.GPT2LMHeadModel,
        ),
        "bert": (transformers.BertConfig(**text), transformers.BertModel),
        "vit": (
            transformers.ViTConfig(**sizes, image_size=8 * PATCH, patch_size=PATCH),
            transformers.ViTModel,
        ),
    }[name]
    torch.manual_seed(0)
    model = kind(config)
    # The default weights are so small that attention is uniform, and the biases are zero.
    for weight in model.parameters():
        torch.nn.init.normal_(
            weight, float(weight.ndim == 1) / 2, max(weight.shape[-1], 16) ** -0.5
        )
    return model.bfloat16().eval()


def static_step(model, batch=1, shapes=None):
    sizes = {"batch_size": batch, "max_cache_len": CONTEXT}
    model.generation_config = transformers.GenerationConfig(
        use_cache=True, cache_implementation="static", cache_config=sizes
    )
    count = 3 if shapes else 1
    examples = torch.ones(batch, count, dtype=torch.int64), torch.arange(count)
    return to_relax(convert_and_export_with_cache(model, *examples, shapes, strict=not shapes))


def judge_of(model, tokens):
    """It checks some positions' logits against one pass over all, in float64 with no cache."""
    with torch.no_grad():
        given, truth = (x(tokens).logits for x in (model, copy.deepcopy(model).double()))
    room = 2 * (given - truth).abs().max().item()  # twice PyTorch's own worst error

    def check(logits, places):
        torch.testing.assert_close(logits.cpu().double(), truth[:, places], rtol=0, atol=room)

    return check
