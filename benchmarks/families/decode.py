"""Attention in bf16 with a few queries and many keys."""

import torch

import tvm_tirx.torch as ops

from ..cases import Case, kind
from ..contenders import eager
from .prefill import TOLERANCE, attention_case, by_heads, inputs_of


def _draw(draw):
    batch, *heads = draw.size(1, 256), draw.size(2, 8), draw.choice([1, 4, 8])
    keys = draw.size(512, min(2**18 // batch, 32768))
    return batch, *heads, draw.size(1, 8), keys, draw.choice([64, 128])


@kind((1, 8, 4, 1, 16384, 128), (32, 8, 4, 1, 2048, 128), draw=_draw)
def attention(batch, key_heads, group, queries, keys, head_size):
    return attention_case(batch, key_heads, group, queries, keys, head_size, causal=0)


@kind((32, 8, 4, 1, 2048, 128), draw=_draw)
def paged(batch, key_heads, group, queries, keys, head_size, slots=16):
    """The peer is our own decode, on the same keys end to end."""
    keys = -(-keys // slots) * slots

    def in_pages(q, k, v):
        table = torch.randperm(batch * keys // slots, device=q.device)
        pages = (x.unflatten(2, (-1, slots)).transpose(1, 2).flatten(0, 1) for x in (k, v))
        lengths = table.new_full((batch,), keys)
        return q, *(x[table.argsort()] for x in pages), table.view(batch, -1).int(), lengths.int()

    ours = {"operators": eager(ops.paged_attention).on(in_pages)}
    inputs = inputs_of(batch, key_heads, group, queries, keys, head_size)
    return Case(inputs, by_heads, ours, {"contiguous": eager(ops.attention)}, TOLERANCE)
