"""Whole models of `transformers` and `timm`, unmodified and with random weights.

They go through `torch.compile`. Those that infer also go through Relax, whose memory is not
PyTorch's, and so is not in its peak.

The reference is the model in float32. A row may be off by twice as much as eager PyTorch's is.
An encoder's whole result is one row, since by tokens PyTorch's own attentions fail each other.
"""

from copy import deepcopy
from functools import partial
from itertools import chain

import timm
import torch
import transformers
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

from ..cases import Case, kind, normal
from ..contenders import Contender, machine_of, torch_compile

_CONTEXT, _TOKENS = 1024, 30000
# The width, that of the MLP, the layers, the heads, those of the keys, their size, and the classes.
_DECODERS = {
    "0.6B": ("Qwen3", 1024, 3072, 28, 16, 8, 128, 151936),
    "1B": ("Llama", 2048, 8192, 16, 32, 8, 64, 128256),
    "8B": ("Llama", 4096, 14336, 32, 32, 8, 128, 128256),
}
_FIELDS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "vocab_size"),
)


def _decoder(size, layers):
    """A public model by its name, or a Llama by its width. With 0 `layers` it has its own."""
    family, *sizes = _DECODERS.get(size) or ("Llama", size, 3 * size, 4, size // 64, 2, 64, _TOKENS)
    config = getattr(transformers, f"{family}Config")(
        **dict(zip(_FIELDS, sizes, strict=True)) | ({"num_hidden_layers": layers} if layers else {})
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


class _Calling(torch.nn.Module):
    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs):
        return self.call(self.model, *inputs)


def _relax(model, exportable):
    """`exportable(model)` gives a module of the inputs. It is exported from a copy on the CPU."""

    @torch.no_grad()
    def build(*inputs):
        examples = tuple(x.cpu() for x in inputs)
        program = torch.export.export(exportable(deepcopy(model).cpu()), examples)
        machine = machine_of(program, inputs[0].device)
        has_state = machine.module.implements_function("new_state")
        main, state = machine["main"], list(machine["new_state"]()) if has_state else []
        return lambda *inputs: torch.from_dlpack(main(*inputs, *state))

    return Contender(build)


def _case(model, run, inputs, exportable=None):
    """`run(model, compiled)` gives a function of the inputs."""

    def reference(*inputs):
        narrowed = (x.float() if x.is_floating_point() else x for x in inputs)
        return run(deepcopy(model).float(), _eager)(*narrowed).double()

    def contender(backend):
        return Contender(lambda *_: run(model, partial(torch_compile, backend=backend)))

    ours, peers = {"backend": contender("tvm_tirx")}, {"torch.compile": contender("inductor")}
    ours |= {"Relax": _relax(model, exportable)} if exportable else {}
    return Case(inputs, reference, ours, peers, measures_memory=True, yardstick=run(model, _eager))


def _eager(function):
    return function


def _inference(model, call, inputs):
    def run(model, compiled):
        return torch.no_grad()(compiled(lambda x: call(model, x)))

    return _case(model, run, inputs, partial(_Calling, call=call))


def _next_logits(model, x):
    return model(x, use_cache=False, logits_to_keep=1).logits


def _flattened(model, x):
    return model(x).flatten()


def _encoded(model, x):
    return model(x).last_hidden_state.flatten()


def _width(draw):
    return draw.size(128, 4096, 128)


@kind(
    ("0.6B", 1, 0),
    ("1B", 1, 0),
    ("8B", 1, 0),
    ("1B", 16, 0),
    draw=lambda x: (_width(x), x.size(1, 32), 0),
)
def decode(size, batch, layers):
    """One step with a static cache, which is full of random keys and values."""

    def fill(cache, model):
        config, random = model.config, torch.Generator("cpu").manual_seed(0)
        shape = batch, config.num_key_value_heads, _CONTEXT - 1, config.head_dim
        for layer in range(config.num_hidden_layers):
            pair = torch.randn(2, *shape, generator=random, device="cpu").bfloat16()
            cache.update(*pair.to(model.device, model.dtype), layer)

    def exportable(model):
        model.generation_config.update(use_cache=True, cache_implementation="static")
        cached = TorchExportableModuleWithStaticCache(model, batch, _CONTEXT)
        fill(cached.static_cache, model)
        return _Calling(cached, lambda step, x, at: step(x, cache_position=at[None]))

    def run(model, compiled):
        fill(cache := transformers.StaticCache(config=model.config, max_cache_len=_CONTEXT), model)

        @torch.no_grad()
        @compiled
        def step(tokens, position):
            for layer in cache.layers:
                layer.cumulative_length.copy_(position)
            return model(tokens, past_key_values=cache).logits

        return step

    tokens = torch.randint(_TOKENS, (batch, 1))
    return _case(_decoder(size, layers), run, [tokens, torch.tensor(_CONTEXT - 1)], exportable)


@kind(("1B", 2048, 0), draw=lambda x: (_width(x), x.size(16, 4096), 0))
def prefill(size, length, layers):
    return _inference(_decoder(size, layers), _next_logits, [torch.randint(_TOKENS, (1, length))])


@kind((64, 2048, 4), draw=lambda x: (x.size(8, 128, 8), x.size(16, 4096), 2))
def mixture(experts, length, layers):
    """The prefill of Qwen3's mixture of experts, with its widths at 30 B parameters."""
    config = transformers.Qwen3MoeConfig(num_experts=experts, num_hidden_layers=layers)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return _inference(model.eval(), _next_logits, [torch.randint(_TOKENS, (1, length))])


@kind((32, 512, 12), draw=lambda x: (x.size(1, 64), x.size(16, 512), 4))
def bert(batch, length, layers):
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=layers))
    return _inference(model.bfloat16().eval(), _encoded, [torch.randint(_TOKENS, (batch, length))])


@kind((64, 12, "bfloat16"), (16, 12, "float32"), draw=lambda x: (x.size(1, 128), 4, "bfloat16"))
def vit(batch, layers, dtype):
    model = transformers.ViTModel(transformers.ViTConfig(num_hidden_layers=layers))
    images = normal(batch, 3, 224, 224, dtype=dtype)
    return _inference(model.to(images.dtype).eval(), _encoded, [images])


@kind(
    ("resnet50", 64),
    ("convnext_tiny", 64),
    draw=lambda x: (x.choice(timm.list_models(pretrained=True)), x.size(1, 64)),
)
def images(name, batch):
    """A classifier of `timm`, on images of its own size, with channels last as cuDNN prefers."""
    model = timm.create_model(name).to(torch.bfloat16, memory_format=torch.channels_last)
    batch = normal(batch, *model.pretrained_cfg["input_size"])
    return _inference(model.eval(), _flattened, [batch])


@kind((4096, 2048, 4), draw=lambda x: (x.size(16, 16384), _width(x), 4))
def mlp(tokens, width, layers):
    """In float32."""
    nn, hidden = torch.nn, 4 * width
    blocks = (
        [nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)] for _ in range(layers)
    )
    model = nn.Sequential(*chain.from_iterable(blocks))
    return _inference(model, _flattened, [normal(tokens, width, dtype="float32")])


@kind(("1B", 2, 2048, 0), draw=lambda x: (_width(x), x.size(1, 4), x.size(64, 2048), 0))
def training(size, batch, length, layers):
    """The forward and backward passes. The gradient of the first layer's queries is checked."""

    def run(model, compiled):
        loss = compiled(lambda x: model(x, labels=x, use_cache=False).loss)
        return lambda x: torch.autograd.grad(loss(x), list(model.parameters()))[1]

    tokens = torch.randint(_TOKENS, (batch, length))
    return _case(_decoder(size, layers).train(), run, [tokens])
